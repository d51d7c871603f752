"""Dependent rows, intervals, derived quantities and comparisons, against textbook formulas."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import jaxscore as js
from tests.support.optional import given, load, settings, st

pd = load("pandas")
RULE = js.Hyvarinen()
RNG = np.random.default_rng(5)
DESIGN = np.column_stack([np.ones(90), RNG.normal(size=90)])
RESPONSE = DESIGN @ [1.0, 2.0] + np.convolve(RNG.normal(size=92), np.ones(3), "valid")
WEIGHTS = RNG.uniform(0.5, 2, 90) * (np.arange(90) % 11 > 0)
LABELS = RNG.choice(list("abcdefghijkl"), 90)
THIRDS = np.arange(90) % 3 == 2


def regression(slopes, y, z):
    return -((y - z @ slopes) ** 2) / 2


def fit(**options):
    options = {"covariance": "sandwich"} | options
    return js.fit(RULE, regression, np.zeros(2), RESPONSE, covariates=DESIGN, **options)


def least_squares(kernel, weights):
    """The estimate, its covariance and the optimism, when `kernel` weights each pair of rows."""
    bread = np.linalg.inv(DESIGN.T * weights @ DESIGN)
    slopes = bread @ (DESIGN.T * weights) @ RESPONSE
    terms = DESIGN * (weights * (RESPONSE - DESIGN @ slopes))[:, None]
    meat = terms.T @ kernel @ terms
    return slopes, bread @ meat @ bread, np.trace(bread @ meat) / weights.sum()


def bartlett(size, lags):
    return scipy.linalg.toeplitz(np.maximum(1 - np.arange(size) / (lags + 1), 0))


@pytest.fixture(params=["one block", "blocks of 7"])
def blocks(request, monkeypatch):
    if request.param != "one block":
        monkeypatch.setattr("jaxscore._inference.rows.working_size", lambda: 56)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"clusters": LABELS}, LABELS[:, None] == LABELS),
        ({"clusters": pd.Series(LABELS, dtype="category")}, LABELS[:, None] == LABELS),
        ({"clusters": np.array([0, np.int64(0), 1.0] * 30, object)}, THIRDS[:, None] == THIRDS),
        ({"clusters": np.arange(90)}, np.eye(90)),
        ({"lags": 3}, bartlett(90, 3)),
        ({"lags": 20}, bartlett(90, 20)),
    ],
    ids=["strings", "categories", "mixed types", "singletons", "3 lags", "20 lags"],
)
def test_dependent_rows_get_cluster_and_newey_west_errors(options, kernel, blocks):
    result = fit(weights=WEIGHTS, **options)
    slopes, covariance, optimism = least_squares(kernel, WEIGHTS)
    np.testing.assert_allclose(result.estimate, slopes)
    np.testing.assert_allclose(result.covariance, covariance)
    assert result.criterion - result.mean_score == pytest.approx(optimism)


@pytest.mark.parametrize(("lags", "terms"), [(0, 90), (5, 15)])
def test_without_the_jackknife_the_default_scales_the_sandwich(lags, terms, monkeypatch):
    monkeypatch.setattr("jaxscore._fit.uncertainty._JACKKNIFE_ENTRIES", 100)
    result = fit(covariance="auto", lags=lags)
    slopes, covariance, _ = least_squares(bartlett(90, lags), np.ones(90))
    np.testing.assert_allclose(result.covariance, covariance := covariance * 90 / 88)
    expected = scipy.stats.t(terms - 1, slopes, np.diag(covariance) ** 0.5).interval(0.95)
    np.testing.assert_allclose(result.confidence_interval(), expected)
    assert result.test(lambda p: p).denominator_df == terms - 2


def test_nothing_after_a_float32_fit_is_in_float64(tmp_path):
    seen = []

    def model(slopes, y, z):
        seen.append(slopes.dtype)
        return regression(slopes, y, z)

    given, options = (
        (RULE, model, np.zeros(2), RESPONSE),
        {"covariates": DESIGN, "dtype": "float32"},
    )
    js.fit(*given, **options).save(tmp_path / "fit")
    found = js.FitResult.load(tmp_path / "fit", np.zeros(2)).derived(lambda p: model(p, 0, p))
    path = js.fit_path(*given, penalized=1, strengths=[9, 0], folds=2, **options)
    slopes = least_squares(np.eye(90), np.ones(90))[0]
    np.testing.assert_allclose(path.select("bic").params, slopes, rtol=1e-4)
    assert found.value == pytest.approx(-((slopes @ slopes) ** 2) / 2, 1e-4)
    assert set(seen) == {np.dtype("float32")}


def test_held_out_rows_leave_gaps_in_a_series():
    marks = lambda means, x, row: -((x - means[row]) ** 2) / 2  # noqa: E731
    options = {"covariates": np.arange(90), "validation": 0.2, "check": False}
    kept = js.fit(RULE, marks, np.zeros(90), RESPONSE, **options).estimate != 0
    covariance = least_squares(bartlett(90, 4), 1.0 * kept)[1]
    np.testing.assert_allclose(fit(lags=4, validation=0.2).covariance, covariance)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"clusters": LABELS, "lags": 1}, ValueError, "not both"),
        ({"clusters": LABELS[1:]}, ValueError, "each of the 90 rows"),
        ({"clusters": np.zeros(90)}, ValueError, "one cluster"),
        ({"clusters": [*range(89), np.nan]}, ValueError, "Row 89 of `clusters`"),
        ({"clusters": pd.array([None, *LABELS[1:]])}, ValueError, "Row 0 of `clusters`"),
        ({"lags": -1}, ValueError, "at least 0"),
        ({"lags": 90}, ValueError, "below the 90 rows"),
        ({"lags": 1.5}, TypeError, "integer"),
    ],
)
def test_bad_dependence_is_named(options, error, message):
    with pytest.raises(error, match=message):
        fit(**options)


def test_intervals_and_the_delta_method(float32):
    slopes, covariance, _ = least_squares(np.eye(90), np.ones(90))
    result = fit()
    expected = scipy.stats.norm.interval(0.8, slopes, np.diag(covariance) ** 0.5)
    np.testing.assert_allclose(result.confidence_interval(0.8), expected, rtol=1e-6)

    value, stderr = result.derived(lambda p: {"root": -p[0] / p[1], "squares": p**2})
    gradient = np.array([-1 / slopes[1], slopes[0] / slopes[1] ** 2])
    assert value["root"] == pytest.approx(-slopes[0] / slopes[1], 1e-12)
    assert stderr["root"] == pytest.approx((gradient @ covariance @ gradient) ** 0.5, 1e-10)
    np.testing.assert_allclose(stderr["squares"], 2 * slopes * np.diag(covariance) ** 0.5)

    with pytest.raises(ValueError, match="between 0 and 1"):
        result.confidence_interval(95)
    with pytest.raises(ValueError, match="`covariance` is False"):
        fit(covariance=False).derived(jnp.sum)


def test_a_sum_is_determined_though_its_terms_are_not():
    with pytest.warns(UserWarning, match="do not determine"):
        result = js.fit(RULE, lambda p, x: -((x - p[0] - 2 * p[1]) ** 2) / 2, [0, 0], RESPONSE)
    value, stderr = result.derived(lambda p: jnp.array([p[0] + 2 * p[1], p[0] + p[1]]))
    np.testing.assert_allclose(
        [value[0], stderr[0]], [RESPONSE.mean(), RESPONSE.std() * 90**0.5 / 89]
    )
    assert np.isnan(stderr[1])


@settings(max_examples=30)
@given(st.integers(0, 99), st.integers(2, 40), st.integers(0, 39))
def test_a_comparison_is_a_diebold_mariano_test(seed, size, lags):
    lags, (a, b) = lags % size, np.random.default_rng(seed).normal(size=(2, size))
    centred = a - b - np.mean(a - b)
    stderr = (centred @ bartlett(size, lags) @ centred / size / (size - 1)) ** 0.5
    law = scipy.stats.t(max(np.ceil(size / (lags + 1)) - 1, 1))
    expected = np.mean(a - b), stderr, 2 * law.sf(abs(np.mean(a - b)) / stderr)
    np.testing.assert_allclose(js.compare(a, b, lags=lags), expected, atol=1e-14)
    assert js.compare(a, b).pvalue == pytest.approx(scipy.stats.ttest_rel(a, b).pvalue)


def test_comparisons_with_no_variance():
    assert js.compare(jnp.asarray(RESPONSE), pd.Series(RESPONSE), lags=2) == (0, 0, 1)
    assert js.compare([1, 2], [0, 1]) == (1, 0, 0)


@pytest.mark.parametrize(
    ("a", "message"),
    [([1, 2], "has 2 rows"), ([1, np.inf, 3], "Row 1 of `scores_a`"), (0.5, "single"), ([], "two")],
)
def test_bad_scores_are_named(a, message):
    with pytest.raises(ValueError, match=message):
        js.compare(a, [1, 2, 3])
