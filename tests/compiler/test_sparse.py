"""Sparse Jacobians give the trace of `jax.hessian`, at a cost in proportion to the model's size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscore as js
from jaxscore._compiler import blocks
from jaxscore._compiler.laplacian import strategy
from jaxscore._compiler.laplacian.derivatives import derivatives
from jaxscore._compiler.program import trace
from tests.support.definition import assert_matches_definition, hessian_score, uneven_weight
from tests.support.interpreter import interpret
from tests.support.optional import given, settings, st
from tests.support.sparse_densities import (
    ATTENTION,
    COLOURED,
    DIRECT,
    POOLED,
    SHAPE,
    conv,
    features,
    local,
    random_layer,
    standardised,
    take,
)

RNG = np.random.default_rng(0)
PARAMS = jnp.array(RNG.normal(size=(6, 6)) * 0.4)
X = jnp.array(RNG.normal(size=SHAPE) * 0.6)
SPARSE = DIRECT | ATTENTION | COLOURED


@pytest.mark.slow(keep_every=5)
@pytest.mark.parametrize("name", SPARSE)
def test_score_and_two_parameter_derivatives(name):
    assert_matches_definition(SPARSE[name], PARAMS, X)


@pytest.mark.parametrize("name", SPARSE)
def test_weights_of_either_sign(name):
    def second_derivatives(f):
        return jnp.diagonal(jax.hessian(f)(X).reshape(X.size, X.size))

    f, weights = lambda x: SPARSE[name](PARAMS, x), jnp.round(2 * X)
    (got,) = interpret(lambda: derivatives(f, X, weights).laplacian)
    (diagonal,) = interpret(lambda: second_derivatives(f))
    assert got == pytest.approx(diagonal @ np.ravel(weights), rel=1e-9)


@pytest.mark.parametrize("name", POOLED)
def test_a_pooled_determinant_needs_no_matrix_for_each_coordinate(name):
    program = trace(lambda x: js.laplacian(lambda x: POOLED[name](PARAMS, x), x), X)
    matrices = 4 if "split" in name else 1
    assert max(map(program.size, program.makers)) < X.size * matrices * 9 * 9


@pytest.mark.parametrize("name", ["two convolutions", "global pool and a head", "mean field"])
def test_colours_and_hubs_taken_in_blocks(name, monkeypatch):
    monkeypatch.setattr(strategy, "working_size", lambda: 0)
    monkeypatch.setattr(blocks, "even_split", lambda count, largest: (2, count // 2 + 1))
    assert_matches_definition(SPARSE[name], PARAMS, X, uneven_weight, 1)


def test_a_graph_of_traced_edges_with_two_rounds_of_messages():
    def model(p, x):
        for _ in range(2):
            x = jax.ops.segment_sum(jnp.sin(p[0, 0] * x), jnp.argsort(p.ravel())[:9] % 9, 9)
        return local(x)

    assert_matches_definition(model, PARAMS, X, order=0)


@pytest.mark.slow
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32))
def test_random_stacks_of_convolutions_and_pools(seed):
    def model(p, x):
        rng, h = np.random.default_rng(seed), x.reshape(2, 6, 6)
        return local(random_layer(rng, p.T, jnp.sin(random_layer(rng, p, h))))

    assert_matches_definition(model, PARAMS, X, order=0)


def test_chunks_of_images_have_the_gradient_of_their_mean():
    # Large enough for the sums over rows and over colours to be rewritten as products.
    data = jnp.array(RNG.normal(size=(5, 24, 24)))
    gains = jnp.array(RNG.normal(size=(2, 24, 24)))

    def model(params, x):
        p, gains = params
        return local(p[0, 0] * conv(take(p, 2, 2, 1, 2), gains * features(p, x)))

    def by_definition(params):
        def score(x):
            f = lambda x: model(params, x)  # noqa: E731
            # Entries that are four apart do not interact, so 16 products give the diagonal.
            cells = jnp.tile(jnp.eye(16).reshape(16, 4, 4), (1, 6, 6))
            products = jax.vmap(lambda v: jax.jvp(jax.grad(f), (x,), (v,))[1])(cells)
            return jnp.sum(cells * products) + jnp.sum(jax.grad(f)(x) ** 2) / 2

        return jax.vmap(score)(data).mean()

    def loss(params):
        return js.loss(js.Hyvarinen(), model, params, data, chunk_size=2)

    got, wanted = (jax.jit(jax.value_and_grad(f))((PARAMS, gains)) for f in (loss, by_definition))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-9, 1e-10), got, wanted)


def test_a_new_graph_is_not_given_the_colours_of_the_last():
    for step in (1, 2):

        def model(p, x, step=step):
            h = jnp.sin(x @ p[:2, :4].reshape(8, 1))
            return local(h * h[(np.arange(9) + step) % 9])

        (wanted,) = interpret(lambda: hessian_score(lambda x: model(PARAMS, x), X))
        assert js.loss(js.Hyvarinen(), model, PARAMS, X[None]) == pytest.approx(wanted, rel=1e-10)


def on_a_graph(x):
    senders, receivers = np.random.default_rng(0).integers(x.size, size=(2, 3 * x.size))
    return local(jax.ops.segment_sum(jnp.sin(x.ravel()[senders]), receivers, x.size))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: local(features(PARAMS, x)),
        lambda x: local(conv(take(PARAMS, 1, 2, 3, 3), features(PARAMS, x))),
        lambda x: local(conv(take(PARAMS, 1, 2, 3, 3), standardised(features(PARAMS, x)))),
        lambda x: jax.nn.logsumexp(features(PARAMS, x), 0, b=2.0).sum(),
        lambda x: local(jax.nn.softmax(features(PARAMS, x), 0)),
        lambda x: local(jnp.roll(x, 1) * jnp.cumsum(x).reshape(x.shape)),
        on_a_graph,
        lambda x: lax.scan(lambda old, new: (new, jnp.sin(old * new)), 0.0, x.ravel())[1].sum(),
    ],
    ids=[
        "filters",
        "two convolutions",
        "normalised network",
        "mixtures",
        "softmax",
        "cumulative sum",
        "graph",
        "chain",
    ],
)
def test_work_is_in_proportion_to_size(f):
    def entries(side):
        """Counted, not timed: the entries of every array that the traced program makes."""
        jaxpr = jax.make_jaxpr(lambda x: js.laplacian(f, x))(np.zeros((side, side)))
        assert "scan" not in {eqn.primitive.name for eqn in jaxpr.eqns}
        return sum(result.aval.size for eqn in jaxpr.eqns for result in eqn.outvars)

    assert entries(40) < 4.5 * entries(20)
