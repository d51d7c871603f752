"""`missing="impute"`, against the estimating equation solved by other means."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import jaxscore as js
from tests.support.optional import load

KEY, NAN, H = jax.random.key(0), np.nan, js.Hyvarinen()
IMPUTE = {"missing": "impute", "key": KEY}
pd = load("pandas")
SPINS, PAIRS = np.array([*itertools.product((-1.0, 1.0), repeat=3)]), np.triu_indices(3, 1)
START = {"links": np.zeros(3), "own": np.ones(3), "pull": np.zeros(3)}
PRECISION = np.array([[1, -0.6, 0], [-0.6, 1, -0.5], [0, -0.5, 1]])


def normal(p, x):
    return p["pull"] @ x - x @ js.symmetric(p["links"], diagonal=p["own"]) @ x / 2


def ising(theta, x):
    return theta[:3] @ x + theta[3:] @ (x[PAIRS[0]] * x[PAIRS[1]])


def hidden(rows, rng):
    """The other columns go missing where the first is high."""
    chances = np.where(rows[:, :1] > 0, 0.6, 0.1) * [0, 1, 1]
    return np.where(rng.random(rows.shape) < chances, NAN, rows)


def normal_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    return hidden(rng.multivariate_normal(np.zeros(3), np.linalg.inv(PRECISION), count), rng)


def normal_likelihood_estimate(rows):
    """By expectation and maximisation. On complete rows, score matching gives the same."""
    missing, mean, covariance = np.isnan(rows), np.zeros(3), np.eye(3)
    for _ in range(100):
        filled, spread, precision = rows - mean, np.zeros((3, 3)), np.linalg.inv(covariance)
        for gap in np.unique(missing, axis=0):
            own, within = (missing == gap).all(1), np.linalg.inv(precision[gap][:, gap])
            filled[np.ix_(own, gap)] = -filled[own][:, ~gap] @ precision[~gap][:, gap] @ within
            spread[np.ix_(gap, gap)] += own.sum() * within
        mean, covariance = mean + filled.mean(0), np.cov(filled.T, bias=True) + spread / len(rows)
    precision = np.linalg.inv(covariance)
    return np.r_[precision[PAIRS], precision.diagonal(), precision @ mean]


def errors(result):
    return np.sqrt(result.covariance.diagonal())


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["plain", pytest.param("weighted clusters", marks=pytest.mark.slow)]
)
def test_spins_solve_the_estimating_equation_and_have_its_sandwich(kind):
    rng, statistics = (
        np.random.default_rng(0),
        np.c_[SPINS, SPINS[:, PAIRS[0]] * SPINS[:, PAIRS[1]]],
    )
    rows = hidden(
        rng.choice(SPINS, 400, p=scipy.special.softmax(statistics @ [0.2, 0, 0, 0.5, 0, 0.4])), rng
    )
    weights, clusters = np.ones(400), np.arange(400)
    options = {}
    if kind != "plain":
        options = {"weights": (weights := rng.random(400)), "clusters": (clusters := clusters // 4)}
    matches = np.all(np.isnan(rows[:, None]) | (rows[:, None] == SPINS), 2)
    changes = statistics[np.arange(8)[:, None] ^ [4, 2, 1]] - statistics[:, None]

    def terms(theta):
        gradients = np.einsum("si,sip->sp", scipy.special.expit(changes @ theta), changes)
        chances = matches * np.exp(statistics @ theta)
        return weights[:, None] * chances / chances.sum(1, keepdims=True) @ gradients

    root = scipy.optimize.fsolve(lambda theta: terms(theta).sum(0), np.zeros(6), xtol=1e-12)
    slopes = scipy.optimize.approx_fprime(root, lambda theta: terms(theta).sum(0), 1e-7)
    influences = np.linalg.solve(slopes, terms(root).T @ (clusters[:, None] == np.unique(clusters)))
    rule = js.PseudoLikelihood((-1, 1))
    result = js.fit(rule, ising, np.zeros(6), rows, covariance="sandwich", **IMPUTE, **options)
    np.testing.assert_allclose(result.estimate, root, atol=1e-4)
    np.testing.assert_allclose(result.covariance, influences @ influences.T, atol=2e-5)


def test_a_normal_law_gets_the_likelihood_s_estimate_and_an_empty_row_is_left_out():
    rows = normal_rows(600)
    frame = pd.DataFrame(np.vstack([rows, [NAN] * 3]), columns=list("abc")).astype("Float64")
    result = js.fit(H, normal, START, frame, **IMPUTE)
    assert result.summary().startswith("600 rows")
    assert np.all(np.abs(result.estimate - normal_likelihood_estimate(rows)) < 0.4 * errors(result))


@pytest.mark.slow
def test_intervals_cover_for_a_normal_law():
    truth, scores = np.r_[PRECISION[PAIRS], 1, 1, 1, 0, 0, 0], []
    for seed in range(30):
        result = js.fit(H, normal, START, normal_rows(400, seed), check=False, **IMPUTE)
        scores.append((result.estimate - truth) / errors(result))
    assert 0.85 < np.std(scores) < 1.15 and np.all(np.abs(np.mean(scores, 0)) < 0.65)


@pytest.mark.slow
def test_a_product_of_a_flag_and_a_positive_column():
    def model(p, x):
        return p[0] * x["flag"] + p[1] * jnp.log(x["size"]) - (p[2] + p[3] * x["flag"]) * x["size"]

    rng = np.random.default_rng(0)
    flag = rng.random(3000) < 0.5
    size = rng.gamma(3, 1 / (1 + flag))
    gaps = rng.random(3000)
    data = {
        "flag": np.where((gaps < 0.5) & (size > 2), NAN, flag),
        "size": np.where(gaps > 0.7, NAN, size),
    }
    rule = js.Product({"flag": js.PseudoLikelihood((0, 1)), "size": js.Hyvarinen(js.Positive())})
    result = js.fit(rule, model, np.ones(4), data, **IMPUTE)
    assert np.all(np.abs(result.estimate - [3 * np.log(2), 2, 1, 1]) < 3 * errors(result))


@pytest.mark.slow
@pytest.mark.parametrize("validation", [None, 0.2])
def test_minibatch_training_is_not_biased_by_the_gaps(validation):
    rows, options = (
        normal_rows(3000),
        {"batch_size": 256, "max_steps": 2500, "validation": validation},
    )
    result = js.fit(H, normal, START, rows, **IMPUTE, **options)
    np.testing.assert_allclose(result.estimate, normal_likelihood_estimate(rows), atol=0.08)


@pytest.mark.slow
def test_a_path_ends_at_the_fit_and_finds_the_missing_link():
    rows, penalized = normal_rows(1000, seed=1), {"links": 1, "own": 0, "pull": 0}
    path = js.fit_path(H, normal, START, rows, penalized=penalized, folds=2, **IMPUTE)
    np.testing.assert_allclose(
        path.params["links"][-1], normal_likelihood_estimate(rows)[:3], atol=0.02
    )
    assert (path.select("bic").params["links"] != 0).tolist() == [True, False, True]
    assert path.held_out[-1] < path.held_out[0] - 0.3


@pytest.mark.slow
def test_a_stopped_fit_resumes_from_its_checkpoint(tmp_path):
    rows, options = normal_rows(600), IMPUTE | {"checkpoint": tmp_path / "fit.npz"}
    first = js.fit(H, normal, START, rows, callback=lambda now: True, **options)
    result = js.fit(H, normal, START, rows, **options)
    assert first.num_steps == 1 < result.num_steps and result.history[0] == first.history[0]
    assert np.all(np.abs(result.estimate - normal_likelihood_estimate(rows)) < 0.4 * errors(result))


def test_rows_without_gaps_are_fitted_as_usual():
    result = js.fit(H, lambda mean, x: -((x - mean) ** 2) / 2, 0.0, [1.0, NAN, 2.0, 6.0], **IMPUTE)
    assert result.estimate == pytest.approx(3)


@pytest.mark.slow
def test_two_columns_never_seen_together_are_named_and_their_link_has_no_error():
    rows = np.random.default_rng(0).multivariate_normal(np.zeros(3), np.linalg.inv(PRECISION), 1000)
    rows[:500, 0] = rows[500:, 2] = NAN
    with pytest.warns(js.FitWarning) as said:
        result = js.fit(H, normal, START, pd.DataFrame(rows, columns=list("abc")), **IMPUTE)
    assert "both of columns 'a', 'c'" in str(said[0].message)
    assert np.isnan(errors(result)[1])


ROWS = normal_rows(20)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        pytest.param(ROWS, {}, 'missing="impute"', id="by default"),
        pytest.param(ROWS, {"missing": "impute"}, "key", id="no key"),
        pytest.param(ROWS, {"missing": "drop"}, "impute", id="no such option"),
        pytest.param(
            ROWS * [1, NAN, 1], IMPUTE, "Nothing is observed in column 1", id="empty column"
        ),
        pytest.param(ROWS * NAN, IMPUTE, "Every entry", id="empty table"),
        pytest.param(ROWS, IMPUTE | {"covariates": ROWS}, "of `covariates`", id="covariates"),
        pytest.param(ROWS, IMPUTE | {"lags": 2}, "no `lags`", id="lags"),
        pytest.param(iter([ROWS]), IMPUTE | {"max_steps": 1}, "Pass them as an array", id="loader"),
    ],
)
def test_what_cannot_be_imputed_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        js.fit(H, normal, START, data, **options)


@pytest.mark.parametrize(
    ("domain", "message"),
    [(js.Positive(), "Row 1 .* outside"), (js.Sphere(), "Row 2 .* separately")],
)
def test_observed_entries_are_checked_against_the_domain(domain, message):
    with pytest.raises(ValueError, match=message):
        js.fit(js.Hyvarinen(domain), normal, START, [[1, 0, 0], [-1, 0, 0], [NAN, 0, 1]], **IMPUTE)


def line_estimate(rows):
    """That of maximum likelihood, for two columns of which the first is complete."""
    x, y = rows[~np.isnan(rows[:, 1])].T
    (slope, level), mean = np.polyfit(x, y, 1), rows[:, 0].mean()
    covariance = rows[:, 0].var() * np.outer([1, slope], [1, slope])
    precision = np.linalg.inv(covariance + np.diag([0, np.var(y - slope * x)]))
    return np.r_[precision[0, 1], precision.diagonal(), precision @ [mean, level + slope * mean]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "errs_by"),
    [({}, 0.01), ({"batch_size": 128, "max_steps": 500}, 0.4)],
    ids=["solved", "trained"],
)
def test_gaps_that_hide_nearly_all_the_information_leave_no_bias(options, errs_by):
    rows = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 1000)
    rows[rows[:, 0] > -0.5, 1] = NAN
    start = {"links": np.zeros(1), "own": np.ones(2), "pull": np.zeros(2)}
    result = js.fit(H, normal, start, rows, **IMPUTE, **options)
    np.testing.assert_allclose(result.estimate, line_estimate(rows), atol=errs_by)


def test_a_blank_row_may_lack_its_covariates_which_are_matched_by_name():
    z = pd.DataFrame({"a": [1, 2, 3, NAN], "b": [1, 0, 1, NAN]})

    def model(slope, y, z):
        return -((y - slope * z[0]) ** 2) / 2

    result = js.fit(H, model, 0.0, [3, 6, 9, NAN], covariates=z, check=False, **IMPUTE)
    found = result.log_likelihood([3, 6], covariates=z[["b", "a"]][:2], key=KEY)
    np.testing.assert_allclose(found.value, -np.log(2 * np.pi) / 2, atol=1e-6)


@pytest.mark.slow
def test_a_gap_in_a_region_may_need_a_value_that_no_row_has():
    low, high = np.sort(np.random.default_rng(0).normal(size=(2, 300)), 0)
    data = {"low": np.append(low, 3.5), "high": np.r_[[NAN] * 20, high[20:], NAN]}

    def model(mean, x):
        return -((x["low"] - mean) ** 2 + (x["high"] - mean) ** 2) / 2

    rule = js.Hyvarinen(js.Region(lambda x: x["high"] - x["low"]))
    result = js.fit(rule, model, 1.0, data, **IMPUTE)
    assert abs(result.estimate) < 3 * errors(result) < 0.4


@pytest.mark.slow
def test_folds_label_rows_that_have_counts():
    options = {"penalized": 1, "strengths": [0.1], "folds": np.arange(20) % 2} | IMPUTE

    def model(mean, x):
        return -jnp.sum((x - mean) ** 2) / 2

    path = js.fit_path(H, model, np.zeros(3), ROWS + 5, counts=np.full(20, 2), **options)
    assert path.params[0, 0] == pytest.approx(ROWS[:, 0].mean() + 4.9)


def test_a_model_with_no_values_or_no_domain_to_draw_from_is_refused():
    field = js.from_gradient(lambda mean, x: mean)
    with pytest.raises(TypeError, match="from_gradient"):
        js.fit(H, lambda mean, x: field(mean, x) - x @ x / 2, np.zeros(3), ROWS, **IMPUTE)
    with pytest.raises(ValueError, match="which values can fill the gaps"):
        js.fit(js.log_score, lambda p, x: p * x.sum(), 0.0, np.abs(ROWS).round(), **IMPUTE)


@pytest.mark.parametrize("kind", [np.int8, bool, np.float32])
def test_draws_have_the_type_of_masked_data(kind):
    data = np.ma.masked_array(np.tri(4, 2, -1, kind)[[0, 1, 2, 2]], np.eye(4, 2, -2))
    rule, options = js.PseudoLikelihood((0, 1)), IMPUTE | {"check": False, "covariance": False}
    draws = js.fit(rule, lambda odds, x: odds * x.sum(), 0.0, data, **options).sample(key=KEY)
    assert draws.dtype == kind and draws.mean() == pytest.approx(1 / 2, abs=0.05)


@pytest.mark.parametrize(("nullable", "kind"), [("Int64", "i"), ("boolean", "b"), ("Float64", "f")])
def test_draws_have_the_type_of_nullable_columns(nullable, kind):
    data = pd.DataFrame(np.tri(3, 2, -1)).astype(nullable)
    result = js.fit(js.PseudoLikelihood((0, 1)), lambda odds, x: odds * x.sum(), 0.0, data)
    draws = result.sample(key=KEY)
    assert draws.dtype.kind == kind and draws.mean() == pytest.approx(1 / 2, abs=0.05)


@pytest.mark.slow
def test_clusters_may_come_in_any_order():
    rng = np.random.default_rng(0)
    rows, clusters = hidden(rng.choice(SPINS, 400), rng), np.arange(400) % 100
    options = IMPUTE | {"check": False, "covariance": "sandwich"}
    rule, order = js.PseudoLikelihood((-1, 1)), np.argsort(clusters)
    mixed, together = (
        js.fit(rule, ising, np.zeros(6), rows[at], clusters=clusters[at], **options)
        for at in (slice(None), order)
    )
    np.testing.assert_allclose(mixed.covariance, together.covariance, atol=1e-6)
