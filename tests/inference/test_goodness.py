"""`goodness_of_fit`, and the pictures of a test and of draws."""

import runpy

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import scipy.stats

import jaxscore as js
from jaxscore._core.parameters import Parameters
from jaxscore._data.rows import read_rows
from jaxscore._inference.goodness.signs import judge
from jaxscore._inference.goodness.tilting import Tilting
from jaxscore._scoring.scoring import Scorer
from tests import ROOT
from tests.support.optional import load

pd, pyplot = load("pandas"), load("matplotlib.pyplot")
MODELS = runpy.run_path(str(ROOT / "benchmarks/true_models.py"))["MODELS"]
KEY, RULE, slow = jr.key(0), js.Hyvarinen(), pytest.mark.slow
DATA = np.random.default_rng(0).normal(size=200)


def normal(p, x):
    return -jnp.sum(p[1] * (x - p[0]) ** 2) / 2


def estimate(data):
    return np.array([data.mean(), 1 / data.var()])


@pytest.fixture(scope="module")
def tilting():
    start, rows = estimate(DATA), read_rows(RULE, DATA)
    return Tilting(Scorer(RULE, normal), start, Parameters(start), rows, KEY, float)


def test_the_terms_are_stein_s_operator_and_the_curvature_its_slope(tilting):
    rows, (mean, precision) = read_rows(RULE, DATA), (0.3, 2.0)
    features, at = tilting.features(rows, np.random.default_rng(0)), np.array([mean, precision])
    (frequencies,), x = features.frequencies, DATA[:, None]
    waves = np.exp(1j * (x - features.centre) * frequencies)
    stein = waves * (-(frequencies**2) - 1j * frequencies * precision * (x - mean))
    (terms,) = tilting.terms(at, features, rows, KEY)
    np.testing.assert_allclose(terms[:, 2:-1], np.hstack([stein.real, stein.imag]), atol=1e-10)
    slope = np.mean(1j * frequencies * precision * waves, 0)
    columns = tilting.curvature(at, features, rows, KEY, np.arange(200))
    np.testing.assert_allclose(columns[2:-1, 0], np.append(slope.real, slope.imag), atol=1e-10)


def test_p_values_after_a_fit_are_uniform_and_a_skewed_law_is_caught(tilting):
    rng = np.random.default_rng(1)

    def pvalue(data):
        return judge(tilting, estimate(data), read_rows(RULE, data), KEY, rng).pvalue

    true = [pvalue(rng.normal(3, 2, 200)) for _ in range(80)]
    assert scipy.stats.kstest(true, "uniform").pvalue > 0.01
    assert np.mean([pvalue(rng.gamma(5, size=200)) < 0.05 for _ in range(20)]) >= 0.9


def test_the_witness_points_at_a_bump_and_can_be_drawn(float32):
    rng = np.random.default_rng(0)
    data = np.concatenate(
        [rng.normal(size=(2600, 3)), rng.normal([0, 1, 0], [1, 0.1, 1], (400, 3))]
    )
    frame = pd.DataFrame(data, columns=["a", "b", "c"])
    test = js.goodness_of_fit(RULE, normal, [0.0, 1.0], frame, key=KEY, fitted=False)
    assert isinstance(test, js.Test)
    assert (test.pvalue, test.df, repr(test)[:15]) == (0.001, None, "Test(statistic=")
    line = np.outer(np.linspace(-3, 3, 61), [0, 1, 0])
    assert line[np.argmax(test.witness(line)), 1] == pytest.approx(1, abs=0.3)
    with pytest.raises(ValueError, match="shapes that were tested"):
        test.witness(line[:, :2])

    ax = js.plot.witness(test, frame)
    assert "b" in (ax.get_xlabel(), ax.get_ylabel())
    spots = js.plot.witness(test, frame, columns=["b"]).collections[0].get_offsets()
    np.testing.assert_allclose(np.sort(spots[:, 1]), np.sort(test.witness(frame)), atol=1e-6)
    with pytest.raises(TypeError, match="result of `goodness_of_fit`"):
        js.plot.witness(js.Test(1.0, 0.3, 1), frame)
    pyplot.close("all")


def test_pairs_match_the_variables_by_name():
    frame = pd.DataFrame({"size": DATA, "label": DATA > 0, "unused": 1})
    axes = js.plot.pairs(frame, {"label": np.ones(50), "size": 5 + DATA[:50]})
    assert (axes[1, 0].get_xlabel(), axes[1, 0].get_ylabel()) == ("size", "label")
    drawn, real = (points.get_offsets() for points in axes[1, 0].collections)
    np.testing.assert_allclose(np.sort(drawn[:, 0]), np.sort(5 + DATA[:50]))
    np.testing.assert_array_equal(real[:, 1].round(), real[:, 0] > 0)
    assert axes[1, 1].patches[0].get_data().values.tolist() == [0, 1]
    drawn, real = js.plot.pairs(frame, frame.iloc[:, ::-1])[1, 0].collections
    np.testing.assert_array_equal(*(np.sort(each.get_offsets()[:, 0]) for each in (drawn, real)))
    for other in np.ones((5, 2)), frame.rename(columns={"size": "weight"}):
        with pytest.raises(ValueError, match="has the variables"):
            js.plot.pairs(frame, other)
    with pytest.raises(ValueError, match="`columns` must list"):
        js.plot.pairs(frame, frame, columns=["weight"])
    pyplot.close("all")


@slow
@pytest.mark.parametrize("name", [*MODELS][2:])
def test_each_domain_passes_its_true_model_and_fails_a_wrong_one(name):
    rule, model, truth, draw = MODELS[name]
    data, covariates = [*draw(np.random.default_rng(0), 1000), None][:2]
    options, truth = {"key": KEY, "covariates": covariates}, np.array(truth, float)
    assert js.goodness_of_fit(rule, model, truth, data, **options).pvalue > 0.01
    assert js.goodness_of_fit(rule, model, 1.5 * truth, data, fitted=False, **options).pvalue < 0.01


@slow
def test_a_curved_regression_is_caught_and_frozen_parameters_are_not_refitted():
    rule, model, _, _ = MODELS["regression, with covariates"]
    rng = np.random.default_rng(0)
    z = rng.normal(size=400)
    x, frozen = z + 0.5 * (z**2 - 1) + rng.normal(size=400), np.array([True, False, False])
    options = {"covariates": z, "frozen": frozen}
    params = js.fit(rule, model, np.array([0.0, 1, 1]), x, **options).params
    test = js.goodness_of_fit(rule, model, params, x, key=KEY, **options)
    assert test.pvalue < 0.01
    above, below = test.witness([4.0, 0.5], covariates=[2.0, 2.0])
    assert above > below
    params = js.fit(rule, model, np.array([1.0, 1, 1]), x, **options).params
    with pytest.raises(ValueError, match="do not minimise"):
        js.goodness_of_fit(rule, model, params, x, key=KEY, covariates=z)


@slow
@pytest.mark.parametrize(
    ("rule", "model", "variance"),
    [
        (js.Denoising(1.0), normal, 2),
        (js.Sliced(), js.from_gradient(lambda p, x: p[1] * (p[0] - x)), 1),
        (js.Contrastive(1.0), normal, 1),
        (js.Transformed(RULE, jnp.arcsinh, jnp.sinh), normal, 1),
    ],
    ids=["smoothed", "from_gradient", "contrastive", "transformed"],
)
def test_other_rules_test_the_law_that_they_fit(rule, model, variance):
    data = np.random.default_rng(1).normal(size=1000)

    def pvalue(variance):
        params = np.array([0, 1 / variance])
        return js.goodness_of_fit(rule, model, params, data, key=KEY, fitted=False).pvalue

    assert pvalue(variance) > 0.01 > pvalue(variance / 2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rule": js.log_score}, ValueError, "not homogeneous.*`Hyvarinen"),
        ({"rule": lambda f, x, key=None: -f(x)}, ValueError, "not homogeneous"),
        ({"params": np.array([1.0, 1.0])}, ValueError, "do not minimise.*`fitted=False`"),
        ({"params": np.ones(300)}, ValueError, "fewer than the 200 rows"),
        ({"params": None}, ValueError, "`fitted=False`"),
        ({"data": DATA[:5]}, ValueError, "at least 10 rows"),
        ({"data": np.append(DATA, np.nan)}, ValueError, "Row 200"),
        ({"fitted": False, "frozen": False}, ValueError, "leave it out"),
        ({"fitted": "no"}, TypeError, "True or False"),
        ({"key": None}, ValueError, "needs a key"),
        pytest.param(
            {"logdensity": lambda p, x: p[0] * jnp.log(x)}, ValueError, "Row 1 ", marks=slow
        ),
    ],
)
def test_bad_requests_are_refused(changes, error, message):
    arguments = {"rule": RULE, "logdensity": normal, "params": estimate(DATA), "data": DATA}
    with pytest.raises(error, match=message):
        js.goodness_of_fit(**(arguments | {"key": KEY} | changes))


def test_a_whole_result_is_not_taken_for_its_parameters():
    result = js.fit(RULE, normal, estimate(DATA), DATA, check=False)
    for function, rule in (js.goodness_of_fit, [RULE]), (js.sample, []), (js.log_normalizer, []):
        with pytest.raises(TypeError, match=r"Pass `result\.params`"):
            function(*rule, normal, result, DATA, key=KEY)


def test_a_trace_is_refused():
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.vmap(lambda p: js.goodness_of_fit(RULE, normal, p, DATA, key=KEY))(np.ones((2, 2)))
