"""A quadrature keeps its kind and bounds, and `Custom` and the coverage warnings read them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxscore as js
import jaxscore.sequential as seq
from jaxscore import Quadrature, theory
from jaxscore._quadrature.nodes import extent_of


def location(mean, x):
    return -jnp.sum((x - mean) ** 2) / 2


def log_prob(over, x, logdensity=location, params=0.0):
    predictor = seq.PlugIn(seq.Custom(logdensity, params, over, count=3))
    return predictor.log_prob(predictor.init(), x)


@pytest.mark.parametrize(
    ("lower", "upper", "num"),
    [(-1, 1, 2), (0, 1, 1), (3, 40, 2051), ([0, -2], [1, 5], [3, 4]), ([0, 2], [0.5, 4], 1)],
    ids=["weights of 1", "one node", "panels", "box", "box of one node"],
)
def test_an_interval_keeps_its_bounds(lower, upper, num):
    over, bounds = Quadrature.interval(lower, upper, num), np.reshape([lower, upper], (2, -1))
    assert extent_of(over)[:2] == (False, True)
    np.testing.assert_allclose(extent_of(over).bounds, bounds, 1e-12)
    doubled = jax.tree.map(lambda a: jnp.stack([a, 2 * a]), over)
    found = jax.jit(jax.vmap(lambda over: extent_of(over).bounds))(doubled)
    np.testing.assert_allclose(found, [bounds, 2 * bounds], 1e-12)


def test_new_bounds_are_two_new_leaves_and_nothing_else():
    first, second = Quadrature.interval(0, 1, 9), Quadrature.interval(-3, 5, 9)
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for over in first, Quadrature.finite([0.5, 2]), Quadrature([0, 1], [2, 3]):
        points, weights = jax.tree.leaves(over)
        assert points is over.points and weights is over.weights


@pytest.mark.parametrize(
    "first", [-12.0, *(pytest.param(a, marks=pytest.mark.slow) for a in (-12.5, 0.0))]
)
def test_a_float_grid_of_spacing_one_is_an_integral(first):
    over, mean = Quadrature(first + np.arange(25), np.ones(25)), first + 12
    expected = scipy.stats.norm.logpdf(0.3)
    assert log_prob(over, mean + 0.3, params=mean) == pytest.approx(expected)
    assert np.isnan(log_prob(over, mean + 0.3, lambda m, x: 25 * location(m, x), mean))
    with pytest.raises(ValueError, match="outside the quadrature"):
        log_prob(over, first + 27)


@pytest.mark.slow
def test_outcomes_that_are_floats_stay_outcomes():
    def tilted(a, x):
        return a * x

    listed = Quadrature.finite(np.arange(-4.0, 4))
    for over in listed, Quadrature([0.0, 1.0], [1, 1]), Quadrature([0, 1], [0.5, 0.5]):
        assert log_prob(over, 1, tilted) == pytest.approx(-np.log(over.weights.sum()))
        with pytest.raises(ValueError, match="outside the quadrature"):
            log_prob(over, 0.3, tilted)
    assert np.isnan(jax.jit(lambda over: log_prob(over, 0.3, tilted))(listed))

    def poisson(rate, x):
        return x * jnp.log(rate) - jax.scipy.special.gammaln(x + 1)

    found = log_prob(Quadrature(np.arange(30.0), np.ones(30)), 1, poisson, 0.2)
    assert found == pytest.approx(scipy.stats.poisson.logpmf(1, 0.2))


def test_an_interval_admits_its_bounds_and_nothing_beyond(float32):
    def cut(a, x):
        return jnp.where(x < 3.001, a * x, -jnp.inf)

    @jax.jit
    def traced(upper, points):
        return jax.vmap(lambda x: log_prob(Quadrature.interval(0, upper, 8), x, cut))(points)

    found = traced(3.0, np.array([0, 2.99, 3, 3.0005, -1e-6]))
    np.testing.assert_allclose(found, [-np.log(3)] * 3 + [np.nan] * 2, 1e-5)


@pytest.mark.parametrize(
    "over",
    [
        Quadrature.interval(-1, 1, 2),
        Quadrature(np.arange(-9.0, 2), np.ones(11)),
        Quadrature(np.linspace(-6, 1, 71), np.r_[1, [4, 2] * 34, 4, 1] / 30),
        Quadrature(np.linspace(-6, 1, 71), np.r_[1, [2] * 69, 1]),
    ],
    ids=["weights of 1", "spacing of 1", "simpson", "unscaled trapezoid"],
)
def test_mass_beyond_a_grid_is_reported(over):
    with pytest.warns(UserWarning, match="% of the mass of `p`"):
        theory.entropy(js.log_score, lambda x: -(x**2) / 2, over)
