"""Standard errors that rest on too few independent terms are named, and sound ones are not."""

import numpy as np
import pytest
import scipy.stats

import jaxscore as js
from jaxscore._inference import effective

ROWS = np.arange(500)
GROUP = ROWS // 10
NOISE = np.random.default_rng(0).normal(size=500)


def linear(slopes, y, z):
    return -((y - z @ slopes) ** 2) / 2


def fit(column, y=NOISE, **options):
    design = np.column_stack([np.ones(len(y)), column])
    return js.fit(
        js.Hyvarinen(), linear, np.zeros(design.shape[1]), y, covariates=design, **options
    )


@pytest.mark.parametrize("screened", [False, True])
@pytest.mark.parametrize(
    ("column", "options", "terms"),
    [
        (ROWS == 0, {}, ROWS),
        (ROWS < 3, {}, ROWS),
        (GROUP == 0, {"clusters": GROUP}, GROUP),
        (ROWS % 50 < 2, {"clusters": ROWS % 50}, ROWS % 50),
        (GROUP == 0, {"weights": np.r_[1e6, np.ones(499)]}, ROWS),
        (GROUP == 0, {"lags": 9}, GROUP),
    ],
    ids=["one row", "three rows", "one cluster", "two clusters", "one weight", "one stretch"],
)
def test_a_thin_coefficient_is_named_with_its_count(column, options, terms, screened, monkeypatch):
    if screened:
        monkeypatch.setattr(effective, "_CHEAP_ENTRIES", 0)
    # The coefficient is a difference of two weighted means, so each row's variance is known.
    weights = options.get("weights", np.ones(500))
    shares = weights / np.where(column, weights @ column, weights @ ~column)
    count = np.exp(scipy.stats.entropy(np.bincount(terms, shares**2)))
    with pytest.warns(js.FitWarning, match=rf"error of `params\[1\]` rests .* as {count:.1f}\)"):
        fit(column, **options)
    fit(column, **options, check=False)


@pytest.mark.parametrize("options", [{"lags": 499}, {"lags": 200}, {"clusters": ROWS % 4}])
def test_long_windows_and_few_clusters_leave_every_parameter_thin(options):
    with pytest.warns(js.FitWarning, match=r"standard error of `params\[.\]`, `params\[.\]`"):
        fit(np.sin(ROWS), **options)


@pytest.mark.slow
def test_sound_fits_are_quiet():
    for rng in map(np.random.default_rng, range(10)):
        fit(rng.normal(size=30), rng.normal(size=30))
        fit(rng.normal(size=30)[ROWS % 30], clusters=ROWS % 30)
        fit(rng.standard_t(3, 500), rng.standard_cauchy(500))
        fit(rng.normal(size=500), weights=rng.lognormal(size=500))
        fit(rng.normal(size=500), lags=20)
        js.compare(*rng.standard_t(3, (2, 500)) ** 2, lags=10)


def test_a_comparison_on_few_terms_is_flagged():
    with pytest.warns(js.FitWarning, match=r"standard error .* 2\.0\).*fewer `lags`"):
        js.compare(np.sign(NOISE), np.zeros(500), lags=249)
    with pytest.warns(js.FitWarning, match=r"standard error .* 1\.0\)"):
        js.compare(NOISE + (ROWS == 7), NOISE)
