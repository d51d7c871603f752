"""A state of every layout, saved in format 1 and in float32, holds what its points taught."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxscore as js
import jaxscore.sequential as seq
from tests.sequential.test_family import Geometric

SAVED = Path(__file__).parent / "saved"
BITS, COUNTS = np.array([0, 1, 1, 0, 1, 0]), np.array([2, 0, 3, 1, 4, 1])
ROWS, LINE = np.c_[np.ones(6), [0.5, -1, 2, 1, 0, -2]], js.Quadrature.interval(-14, 14, 120)


def regression(params, x, z):
    return -((x - params @ z) ** 2) / 2


def location_and_scale(params, x):
    return -((x - params[0]) ** 2) / 2 * jnp.exp(-2 * params[1])


def flat(params):
    return 0.0


CUSTOM = seq.Custom(regression, np.zeros(2), LINE, count=5)
CASES = {
    "bernoulli": (seq.SNML(seq.Bernoulli()), BITS, None),
    "categorical": (seq.Additive(seq.Categorical(5), 0.5), COUNTS, None),
    "markov": (seq.JointSNML(seq.Markov(2, order=2)), BITS, None),
    "exponential": (seq.Bayes(seq.Exponential(), log_prior=flat), COUNTS, None),
    "normal": (seq.Averaged(seq.Normal(variance=2.0)), COUNTS, None),
    "multivariate": (seq.Flattened(seq.MultivariateNormal(2)), np.c_[BITS, COUNTS], None),
    "linear": (seq.JointSNML(seq.LinearRegression(2)), COUNTS, ROWS),
    "logistic": (seq.SNML(seq.LogisticRegression(2, capacity=8)), BITS, ROWS),
    "own-family": (seq.PlugIn(Geometric()), COUNTS, None),
    "custom": (seq.PlugIn(CUSTOM), COUNTS, ROWS),
    "custom-prior": (seq.SNML(CUSTOM, log_prior=flat), COUNTS, ROWS),
    "switching": (seq.Switching(seq.Bayes(seq.Poisson()), hazard=0.1, capacity=8), COUNTS, None),
    "mixture": (seq.Mixture([seq.SNML(seq.Bernoulli()), seq.Bayes(seq.Markov(2))]), BITS, None),
    "minimum": (seq.MinimumScore(js.Hyvarinen(), location_and_scale, np.ones(2)), COUNTS, None),
}


def learned(predictor, data, rows):
    def step(state, row):
        return predictor.update(state, row[0], covariates=row[1]), None

    return jax.lax.scan(step, predictor.init(), (data, rows))[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_saved_state_opens_whole(name, float32):
    loaded = seq.load(path := SAVED / f"{name}-1.npz", CASES[name][0])
    assert loaded.count == 6
    # Every array is there, in its order, among any fields that were added later.
    with np.load(path) as file:
        leaves = iter(jax.tree.leaves(loaded))
        for array in (file[key] for key in file if key.startswith("state/")):
            assert any(np.array_equal(array, leaf) for leaf in leaves)
    if name not in ("switching", "minimum"):  # These now weigh and damp their first points anew.
        fresh = learned(*CASES[name])
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), loaded, fresh)


@pytest.mark.slow
def test_a_saved_switching_state_forecasts_as_it_did_and_goes_on(float32):
    predictor = CASES["switching"][0]
    state = seq.load(SAVED / "switching-1.npz", predictor)
    # A new segment borrows the forecast of the one that starts at 0.
    starts, weights = (np.asarray(a)[:6] for a in predictor.segments(state))
    starts, weights = np.append(starts, 0), np.append(0.9 * weights, 0.1)
    sums, t = np.array([COUNTS[start:].sum() for start in starts]), 6 - starts
    expected = weights @ scipy.stats.nbinom.pmf(3, sums + 0.5, t / (t + 1))
    assert np.exp(predictor.log_prob(state, 3)) == pytest.approx(expected, 1e-5)
    run = seq.prequential(predictor, [2, np.nan, 1, 90, 110, 95], state=state, missing="skip")
    assert predictor.segments(run.state)[0][0] == 9 and np.isfinite(run.total)


@pytest.mark.slow
def test_a_saved_minimum_score_state_goes_on_to_the_estimate(float32):
    predictor, data = CASES["minimum"][0], np.random.default_rng(0).normal(2, 1.5, 3000)
    state = seq.load(SAVED / "minimum-1.npz", predictor)
    state = seq.prequential(predictor, data, state=state, rule=js.Hyvarinen()).state
    np.testing.assert_allclose(predictor.params(state), [data.mean(), np.log(data.std())], 0, 0.02)
