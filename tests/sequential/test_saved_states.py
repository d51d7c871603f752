"""A state of every layout, saved in format 1 and in float32, is what the same points give now."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
    loaded, fresh = seq.load(SAVED / f"{name}-1.npz", CASES[name][0]), learned(*CASES[name])
    assert loaded.count == 6
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), loaded, fresh)
