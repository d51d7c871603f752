"""Build the manual as a static site in `build/site`. Any warning fails the build.

The pages are plain Markdown, written for a git host. They are gathered in `build/pages`, in the
repository's own layout so that their links hold, with the pages that only the site has.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import gallery
import reference
from sphinx.cmd.build import build_main

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PAGES, SITE = ROOT / "build/pages", ROOT / "build/site"
PICTURES = ".png", ".svg", ".jpg", ".gif"
LINK = re.compile(r"(?<=\]\()[^()\s#:]+(?=(#[^()\s]*)?\))")
# Where the site has what a git host shows at these paths.
MOVED = {"README.md": "index.md", "examples": "docs/gallery.md"}


def write(name: str, text: str) -> None:
    (PAGES / name).parent.mkdir(parents=True, exist_ok=True)
    (PAGES / name).write_text(text, "utf-8")


def toctree(entries: Iterable[str], caption: str = "") -> str:
    options = [":hidden:", *[f":caption: {caption}"] * bool(caption)]
    return "\n".join(["\n```{toctree}", *options, "", *entries, "```\n"])


def navigation(readme: str) -> str:
    """The README's table of pages, in which each row is a group."""
    table, trees = readme.partition("\n## Documentation\n")[2], []
    for group, cell in re.findall(r"^\| (.*?) \| (\[.*) \|$", table, re.MULTILINE):
        links = re.findall(r"\[(.*?)\]\((.*?)\)", cell)
        trees.append(toctree((f"{title} <{path}>" for title, path in links), group))
    return "".join(trees)


def add_listing(name: str) -> None:
    """A page that shows a file or a folder of the repository, as a git host would."""
    path = ROOT / name
    if path.is_dir():
        inside = [p.name for p in sorted(path.iterdir()) if p.suffix == ".py"]
        text = relinked("".join(f"- [{n}]({path.name}/{n})\n" for n in inside), name)
    else:
        language = {".py": "python", ".json": "json", ".toml": "toml"}.get(path.suffix, "text")
        text = f"``````{language}\n{path.read_text('utf-8')}``````\n"
    write(f"{name}.md", f"---\norphan: true\nnosearch: true\n---\n# `{name}`\n\n{text}")


def relinked(text: str, page: str) -> str:
    """Point links at the site's pages. One that leads nowhere is left for Sphinx to report."""

    def target(link: re.Match[str]) -> str:
        path = ((ROOT / page).parent / link[0]).resolve()
        if not (path.exists() and path.is_relative_to(ROOT)):
            return link[0]
        name = path.relative_to(ROOT).as_posix()
        if name in MOVED:
            return Path(os.path.relpath(ROOT / MOVED[name], (ROOT / page).parent)).as_posix()
        if path.suffix in (".md", *PICTURES):
            return link[0]
        if not (PAGES / f"{name}.md").exists():
            add_listing(name)
        return link[0].rstrip("/") + ".md"

    return LINK.sub(target, text)


def gather() -> list[str]:
    """Fill `PAGES`, and return the faults that Sphinx cannot see."""
    api = reference.Reference()
    for module in reference.MODULES:
        write(f"reference/{module}.md", api.page(module))
    if api.faults:
        return api.faults

    paths = [ROOT / "README.md", *ROOT.glob("C*.md"), *ROOT.glob("docs/**/*.md")]
    texts = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths}
    texts["README.md"] += navigation(texts["README.md"])
    texts["docs/api.md"] += toctree(f"{m} </reference/{m}.md>" for m in reference.MODULES)
    index, shown = gallery.add_examples(texts["docs/gallery.md"], PAGES)
    texts["docs/gallery.md"] = index + toctree(f"/examples/{name}.md" for name in shown)
    for name, text in texts.items():
        write(MOVED.get(name, name), relinked(text, name))
    for picture in (path for path in ROOT.glob("docs/**/*") if path.suffix in PICTURES):
        (copy := PAGES / picture.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(picture, copy)
    missing = sorted({path.name for path in ROOT.glob("examples/*.py")} - {*shown})
    return [f"examples/{name} is not in docs/gallery.md" for name in missing]


def main() -> None:
    # Sphinx warns only of pages that it reads, so nothing is kept from an earlier build.
    for folder in PAGES, SITE:
        shutil.rmtree(folder, ignore_errors=True)
    if faults := gather():
        sys.exit("\n".join(faults))
    options = ["--fail-on-warning", "--quiet", "-c", HERE, "-d", PAGES / ".doctrees"]
    if build_main([*map(str, [*options, PAGES, SITE])]):
        sys.exit("The site has the faults above. Mend each page in the repository, not in build/.")
    print(f"Open {(SITE / 'index.html').as_uri()}")


if __name__ == "__main__":
    main()
