"""The definition that every fast path must equal, written without jaxscore."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxscore as js
from tests.support.interpreter import interpret


def hessian_score(f, x, weight=None):
    grad = jax.grad(f)(x).ravel()
    diagonal = jnp.diagonal(jax.hessian(f)(x).reshape(x.size, x.size))
    if weight is None:
        return jnp.sum(diagonal + grad**2 / 2)
    drift = jnp.diagonal(jax.jacfwd(weight)(x).reshape(x.size, x.size))
    return jnp.sum(weight(x).ravel() * (diagonal + grad**2 / 2) + drift * grad)


def uneven_weight(x):
    return 1 + jnp.sin(x + jnp.sum(x)) ** 2


def assert_matches_definition(model, params, x, weight=None, order=2):
    """Compare the score, its parameter gradient, and a Hessian-vector product of that."""
    rule = js.Hyvarinen(weight=weight)
    direction = jnp.cos(jnp.arange(params.size) + 1.0).reshape(params.shape)

    def derivatives(score):
        def of_params(params):
            return score(lambda x: model(params, x), x)

        if order == 0:
            return interpret(of_params, params)
        first = jax.value_and_grad(of_params)
        both = first if order == 1 else lambda p: jax.jvp(first, (p,), (direction,))
        return interpret(both, params)

    expected = derivatives(lambda f, x: hessian_score(f, x, weight))
    for got, wanted in zip(derivatives(rule), expected, strict=True):
        assert np.all(np.isfinite(wanted))
        np.testing.assert_allclose(got, wanted, rtol=1e-8, atol=1e-9 * (1 + np.abs(wanted).max()))
