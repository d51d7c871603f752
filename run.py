"""Run one of the project's tasks, in a `.venv` that this script sets up. It needs only Python.

python run.py quickstart        fit the density of a real table, and save a picture
python run.py test [OPTIONS]    run the tests; OPTIONS go to pytest
python run.py benchmark [NAME]  time a training step against its peers
python run.py docs              build the manual as a site, in build/site
python run.py lint              run ruff and pyright

Set JAXSCORE_VENV to keep another environment, for another Python, beside that one.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / os.getenv("JAXSCORE_VENV", ".venv")
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# The extra that each task needs, and what it then runs with the environment's Python.
TASKS = {
    "quickstart": ("examples", [["examples/quickstart.py"]]),
    "test": ("test", [["-m", "pytest", "--dist=worksteal", f"-n{min(os.cpu_count() or 1, 8)}"]]),
    "benchmark": ("benchmarks", [["benchmarks/speed.py"]]),
    "docs": ("docs", [["docs/site/build.py"]]),
    "lint": (
        "lint",
        [
            ["-m", "ruff", "check", "."],
            ["-m", "ruff", "format", "--check", "."],
            ["-m", "pyright", "--pythonpath", str(PYTHON), "jaxscore"],
        ],
    ),
}


def python(*arguments: str) -> None:
    if status := subprocess.call([PYTHON, *arguments], cwd=ROOT):
        sys.exit(status)


def install(extra: str) -> None:
    """Install the checkout with `extra`, unless that was done for this `pyproject.toml`."""
    stamp = ENVIRONMENT / f"installed-{extra}"
    wanted = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing jaxscore[{extra}] into {ENVIRONMENT} ...", flush=True)
    if not PYTHON.with_stem("pip").exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    python("-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    stamp.write_text(wanted)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"jaxscore needs Python 3.11 or later, but this is {sys.version.split()[0]}.")
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extra, commands = TASKS[sys.argv[1]]
    if extra == "test":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The workers already fill the cores.
    install(extra)
    for command in commands:
        python(*command, *sys.argv[2:])


if __name__ == "__main__":
    main()
