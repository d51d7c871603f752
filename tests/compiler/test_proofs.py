"""Shortcuts that rest on a proof or a cache give what the long way gives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscore as js
from jaxscore._compiler.degree import polynomial_degree
from jaxscore._compiler.program import trace
from jaxscore._compiler.ratios.updates import is_regular

H, X = js.Hyvarinen(), np.random.default_rng(0).normal(size=50)


def barrier(x):
    return jnp.log(1 - x[0] * x[1])


@jax.custom_jvp
def threshold(total):
    return jnp.where(total > 0.3, -jnp.inf, total)


threshold.defjvps(lambda tangent, *_: tangent)

MODELS = {
    "isfinite": lambda x: jnp.where(jnp.isfinite(barrier(x)), x.sum(), -jnp.inf),
    "isinf": lambda x: jnp.where(jnp.isinf(barrier(x)), -jnp.inf, x.sum()),
    "equals": lambda x: jnp.where(barrier(x) == -jnp.inf, -3.0, x.sum()),
    "as a number": lambda x: x.sum() + 2 * jnp.isfinite(1 / (x[0] - x[1])),
    "apply": lambda x: x.at[0].apply(jnp.exp) @ x,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_discrete_rule_sees_every_constraint(name):
    model, x = MODELS[name], jnp.array([1.0, 0.0, 1.0])
    expected = sum(np.logaddexp(0, model(x.at[i].set(1 - x[i])) - model(x)) for i in range(3))
    found = js.score(js.PseudoLikelihood((0, 1)), lambda _, x: model(x), 0.0, x[None])
    assert found[0] == pytest.approx(expected)


def test_a_test_for_finiteness_is_a_constant_only_where_it_chooses_nan():
    def degree(otherwise, **options):
        program = trace(lambda p: p * jnp.where(jnp.isfinite(jnp.log(p)), 1, otherwise), 1.0)
        return polynomial_degree(program, [1], **options)[0]

    assert (degree(jnp.nan), degree(0.0), degree(jnp.nan, strict=True)) == (1, np.inf, np.inf)


def test_a_threshold_inside_a_custom_derivative_is_not_updated_with_rounding():
    assert not is_regular(trace(lambda x: threshold(x.sum()), X))
    for f in jax.nn.softplus, jax.nn.log_sigmoid, jax.nn.relu:
        assert is_regular(trace(lambda x, f=f: f(x.sum()), X))


def with_jvp(slope):
    link = jax.custom_jvp(lambda p: p)
    link.defjvps(lambda tangent, *_: slope * tangent)
    return link


def with_vjp(slope):
    link = jax.custom_vjp(lambda p: p)
    link.defvjp(lambda p: (p, None), lambda _, adjoint: (slope * adjoint,))
    return link


def in_the_second_derivative(slope):
    link, inner = jax.custom_jvp(lambda p: p), with_jvp(slope)
    link.defjvp(lambda p, tangents: (inner(*p), *tangents))
    return link


@pytest.mark.parametrize(
    ("make", "place"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (number not in (0, 5)))
        for number, case in enumerate(
            itertools.product([with_jvp, with_vjp, in_the_second_derivative], ["model", "penalty"])
        )
    ],
)
def test_a_corrected_derivative_is_used_and_a_repeated_one_is_not_compiled(
    make, place, compilations
):
    links = {"model": lambda p: p, "penalty": lambda p: p}

    def model(p, x):
        return -((x - links["model"](p)) ** 2) / 2

    def penalty(p):
        return links["penalty"](p) ** 2 / 2

    for slope in 3.0, 1.0, 1.0:
        links[place] = make(slope)
        compilations.clear()
        result = js.fit(H, model, 0.0, X, penalty=penalty, covariance="sandwich", throw=False)
    assert not compilations
    assert result.params == pytest.approx(X.mean() / 2)
    assert result.stderr == pytest.approx(X.std() / 2 / 50**0.5, rel=1e-5)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
@pytest.mark.parametrize("draw", ["normal", pytest.param("gamma", marks=pytest.mark.slow)])
def test_each_row_draws_from_its_own_key_of_any_kind(impl, draw):
    def rule(logdensity, x, *, key):
        noise = jax.random.normal(key) if draw == "normal" else jax.random.gamma(key, 2 + x**2)
        return noise * logdensity(x)

    def loss(p):
        return js.loss(rule, lambda p, x: p, p, X[:6], key=key, chunk_size=4)

    key = jax.random.key(0, impl=impl)
    expected = [rule(lambda x: 1, x, key=jax.random.fold_in(key, i)) for i, x in enumerate(X[:6])]
    np.testing.assert_allclose(js.score(rule, lambda p, x: p, 1.0, X[:6], key=key), expected)
    assert jax.jit(jax.grad(loss))(1.0) == pytest.approx(np.mean(expected))
