"""Smooth functions written with pieces, at the points where the pieces meet."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import betaln, gammaln
from scipy.special import polygamma

import jaxscore as js
from jaxscore._compiler.rewrites.singular_points import with_ties_broken

H, KEY = js.Hyvarinen(), jax.random.key(0)


def tail(x):
    return jnp.log1p(jnp.exp(-jnp.abs(x)))


def softplus(x):
    return jnp.log(1 + jnp.exp(x))


# Each function, and the same without pieces.
PIECED = {
    "max": (lambda x: jnp.maximum(x, 0) + tail(x), softplus),
    "min": (lambda x: tail(x) - jnp.minimum(-x, 0), softplus),
    "where": (lambda x: jnp.where(x > 0, x, 0) + tail(x), softplus),
    "where, reversed": (lambda x: jnp.where(x <= 0, 0, x) + tail(-x), softplus),
    "clip": (lambda x: jnp.clip(x, 0, None) + tail(x), softplus),
    "clamp": (lambda x: lax.clamp(0.0, x, 50.0) + tail(x), softplus),
    "relu": (lambda x: jax.nn.relu(x) + tail(x), softplus),
    "two abs": (lambda x: (x + jnp.abs(-x)) / 2 + tail(x), softplus),
    "sign": (lambda x: jnp.sign(x) * jnp.tanh(jnp.abs(x)), jnp.tanh),
    "lone max": (lambda x: (2 * jnp.maximum(x, 0) - x) ** 2, jnp.square),
    "betaln": (lambda x: betaln(x + 2, 2.0), lambda x: gammaln(x + 2) - gammaln(x + 4)),
    "powers": (lambda x: jnp.sum(x ** np.arange(4)), lambda x: x + x * x + x * x * x),
    "float powers": (lambda x: jnp.sum(x ** jnp.arange(3.0)) + x**1.0, lambda x: 2 * x + x * x),
}
QUICK = {"max", "where", "relu", "sign", "powers"}


def by_definition(f, x):
    return jnp.trace(jnp.atleast_2d(jax.hessian(f)(x))) + jnp.sum(jax.grad(f)(x) ** 2) / 2


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in PIECED],
)
def test_a_score_at_a_tie_is_that_of_the_smooth_function(name):
    def loss(p):
        return js.loss(H, lambda p, x: p * pieced(x), p, [0.0, 0.5])

    def expected(p):
        return sum(by_definition(lambda x: p * smooth(x), x) for x in (0.0, 0.5)) / 2

    pieced, smooth = PIECED[name]
    found, wanted = (jax.jit(jax.value_and_grad(f))(1.5) for f in (loss, expected))
    np.testing.assert_allclose(found, wanted, 1e-6)


@pytest.mark.parametrize(
    "rule",
    [
        js.Sliced(),
        js.SecondOrder(lambda x, u: u**2 / 2),
        js.Generated(lambda x, q0, q1: q1**2 / (2 * q0), order=2),
        lambda f, x, key=None: by_definition(f, x),
    ],
    ids=["sliced", "second order", "generated", "own"],
)
def test_other_rules_settle_ties_too(rule):
    scores = js.score(rule, lambda _, x: PIECED["max"][0](x), 0.0, [0.0], key=KEY)
    assert scores[0] == pytest.approx(1 / 4 + 1 / 8)


def test_a_tie_between_two_coordinates():
    found = js.laplacian(lambda x: jnp.maximum(x[0], x[1]) + tail(x[1] - x[0]), jnp.ones(2))
    assert found == pytest.approx(1 / 2)


def test_a_jump_keeps_its_value():
    def f(x):
        return jnp.where(x > 0, 1.0, 3.0) + jnp.sign(x) * (2 + x) + jnp.maximum(x, 0)

    assert with_ties_broken(f)(0.0) == 3


@pytest.mark.slow
def test_the_curvature_of_betaln_in_equal_parameters():
    def loss(p):
        return js.loss(js.log_score, lambda p, x: -betaln(*p), p, [0.5])

    expected = polygamma(1, 2) * np.eye(2) - polygamma(1, 4)
    np.testing.assert_allclose(jax.jit(jax.hessian(loss))(jnp.full(2, 2.0)), expected, 1e-6)


def test_a_float_power_of_a_residual_of_zero():
    def loss(mean):
        return js.loss(H, lambda mean, x: -((x - mean) ** 2.0) / 2, mean, [0.0])

    assert jax.jit(jax.hessian(loss))(0.0) == pytest.approx(1)


@pytest.mark.parametrize(
    "f", [jax.nn.logsumexp, jax.nn.softplus, jnp.abs, jax.nn.elu, jax.nn.log_softmax]
)
def test_a_function_that_jax_gets_right_is_left_alone(f):
    def total(x):
        return f(x).sum() + jax.nn.logsumexp(-x)

    x = jnp.ones(3)
    assert str(jax.make_jaxpr(with_ties_broken(total))(x)) == str(jax.make_jaxpr(total)(x))


def test_rows_that_cannot_be_mended_are_named():
    def model(p, x):
        safe = jnp.where(x == 0, 1, x)
        return -p * jnp.log(jnp.where(x == 0, 1, jnp.sinh(safe) / safe))

    x = np.random.default_rng(0).logistic(size=200)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        js.fit(H, model, 1.0, x)
    x[[3, 17]] = 0
    with pytest.warns(UserWarning, match="derivatives are wrong at rows 3, 17 of"):
        js.fit(H, model, 1.0, x)
