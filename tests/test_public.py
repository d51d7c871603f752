"""The public names and signatures, and every example in the docstrings, docs and `examples/`."""

import doctest
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

import jaxscore as js

ROOT = Path(__file__).parent.parent
SIGNATURES = {
    "Denoising": "(noise_scale)",
    "FitError": "(message, result)",
    "Hyvarinen": "(domain=None, *, weight=None, method='auto')",
    "Interval": "(lower, upper)",
    "Positive": "()",
    "Sliced": "(*, num_slices=1)",
    "fit": "(rule, logdensity, params, data, *, covariates=None, weights=None, key=None, "
    "optimizer=None, batch_size=None, max_steps=None, validation=None, penalty=None, frozen=None, "
    "covariance='auto', progress=None, check=True, throw=True)",
    "hyvarinen_score": "(logdensity, x, *, key=None)",
    "laplacian": "(f, x, *, method='auto')",
    "log_score": "(logdensity, x, *, key=None)",
    "loss": "(rule, logdensity, params, data, *, covariates=None, weights=None, key=None, "
    "chunk_size=None)",
    "score": "(rule, logdensity, params, data, *, covariates=None, key=None, chunk_size=None)",
}


def test_the_public_names():
    assert set(js.__all__) == {*SIGNATURES, "FitResult"}
    assert {name for name in dir(js) if name[0] != "_"} == set(js.__all__)
    members = {*js.FitResult.__annotations__, *dir(js.FitResult)}
    assert " ".join(sorted(name for name in members if name[0] != "_")) == (
        "converged covariance criterion estimate history mean_score num_steps params stderr summary"
    )


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_public_signatures(name):
    public = getattr(js, name)
    parameters = inspect.signature(
        public.__init__ if inspect.isclass(public) else public
    ).parameters
    plain = [p.replace(annotation=p.empty) for p in parameters.values() if p.name != "self"]
    assert str(inspect.Signature(plain)) == SIGNATURES[name]


MODULES = js, js.plot, js.sequential, js.theory
PUBLIC = {
    f"{module.__name__}.{name}": (module, getattr(module, name))
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples(name, float32):
    module, public = PUBLIC[name]
    names = {"jax": jax, "jnp": jnp, "np": np, **vars(js), **vars(module)}
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(public, name, module=False, globs=names):
        runner.run(test)
    assert runner.tries
    assert not runner.failures


PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("page", sorted(name for name in PAGES if "```python" in PAGES[name]))
def test_pages_print_what_they_show(page, float32, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = PAGES[page], {}
    examples = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.DOTALL)
    assert examples
    for code, output in examples:
        exec(code, names)
        assert capsys.readouterr().out == output


def test_importing_changes_no_setting():
    script = "import jax; a = dict(jax.config.values); import jaxscore; assert all(jax.config.values[k] == a[k] for k in a)"  # noqa: E501
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_quick_start_beats_the_gaussian_and_finds_both_modes(float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(ROOT / "examples/quickstart.py"))
    gains, density = found["gains"], found["density"]
    assert gains.mean() > 2 * gains.std() / len(gains) ** 0.5
    peaks = (density == scipy.ndimage.maximum_filter(density, 40)) & (density > density.max() / 5)
    np.testing.assert_allclose(np.sort(found["lengths"][peaks]), [2.0, 4.4], atol=0.3)
    assert (tmp_path / "faithful.png").stat().st_size > 10_000


def test_the_training_loop_nears_the_true_density(float32):
    found = runpy.run_path(str(ROOT / "examples/training_loop.py"))
    assert abs(found["learned"] - found["best"]) < 0.15
