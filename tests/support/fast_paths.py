"""A case for each fast path, with its definition, and the way that users would run it."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxscore as js
from tests.support.definition import hessian_score, uneven_weight
from tests.support.densities import DENSITIES, LOOPS
from tests.support.random_models import CURVED, POLYNOMIAL, random_model
from tests.support.sparse_densities import ATTENTION, COLOURED, DIRECT, SHAPE, local, take

STATES = (-1, 0, 2)
# XLA chooses its kernels by size, so a few rows are repeated to make a batch of a usual size.
ROWS, COPIES = 2, 16


def on_the_sphere(f, x):
    return hessian_score(lambda y: f(y / jnp.linalg.norm(y)), x)


def on_the_simplex(f, x):
    def flux(x):
        covariance = jnp.diag(x) - jnp.outer(x, x) / x.sum()
        return covariance @ covariance @ jax.grad(f)(x)

    slopes = jax.jacfwd(flux)(x)
    return jnp.trace(slopes) - slopes.sum() / x.size + jax.grad(f)(x) @ flux(x) / 2


def with_alternate_rows_apart(f, x):
    """Where only adjacent rows interact, two products give the Hessian's diagonal."""
    masks = np.broadcast_to(np.tile(np.eye(2), len(x) // 2)[..., None], (2, *x.shape))
    products = jax.vmap(lambda v: jax.jvp(jax.grad(f), (x,), (v,))[1])(masks)
    return jnp.sum(masks * products) + jnp.sum(jax.grad(f)(x) ** 2) / 2


def by_sites(of_conditionals):
    def definition(f, x):
        states, flat = np.array(STATES, float), x.ravel()
        points = jnp.where(np.eye(x.size, dtype=bool)[:, None], states[:, None], flat)
        logs = jax.vmap(jax.vmap(lambda y: f(y.reshape(x.shape))))(points)
        return jnp.sum(of_conditionals(jax.nn.softmax(logs), flat[:, None] == states))

    return definition


def normal(rng, size):
    return rng.normal(size=size) * 0.6


def directions(rng, size):
    return (x := rng.normal(size=size)) / np.linalg.norm(x, axis=1, keepdims=True)


def compositions(rng, size):
    return rng.dirichlet(np.full(size[1], 4), size[0])


def states(rng, size):
    return rng.choice(STATES, size)


# Each is (a function that makes the rule, its definition, how to draw points).
RULES = {
    "plain": (js.Hyvarinen, hessian_score, normal),
    "weighted": (
        lambda: js.Hyvarinen(weight=uneven_weight),
        lambda f, x: hessian_score(f, x, uneven_weight),
        normal,
    ),
    "field": (js.Hyvarinen, with_alternate_rows_apart, normal),
    "sphere": (lambda: js.Hyvarinen(js.Sphere()), on_the_sphere, directions),
    "simplex": (lambda: js.Hyvarinen(js.Simplex()), on_the_simplex, compositions),
    "pseudo": (
        lambda: js.PseudoLikelihood(STATES),
        by_sites(lambda c, own: -jnp.log(c) * own),
        states,
    ),
    "ratio": (
        lambda: js.RatioMatching(STATES),
        by_sites(lambda c, own: (c - own) ** 2 / 2),
        states,
    ),
    "spherical": (
        lambda: js.Sitewise(lambda a: -jnp.linalg.norm(a), STATES),
        by_sites(lambda c, own: -c * own / jnp.linalg.norm(c, axis=1, keepdims=True)),
        states,
    ),
}


class Case(NamedTuple):
    """A model, its point's shape and a name in `RULES`. With `in_blocks`, memory is made scarce."""

    model: Callable
    shape: tuple[int, ...]
    rule: str = "plain"
    in_blocks: bool = False
    chunk_size: int | None = None

    def inputs(self):
        rng = np.random.default_rng(0)
        params, rows = rng.normal(size=(6, 6)) * 0.4, RULES[self.rule][2](rng, (ROWS, *self.shape))
        return np.float32(params), np.float32(rows)


def small(name, *settings, **options):
    return Case(DENSITIES[name], (6,), *settings, **options)


def sparse(name, *settings, **options):
    return Case((DIRECT | ATTENTION | COLOURED)[name], SHAPE, *settings, **options)


def discrete(model, rule="pseudo", **options):
    return Case(lambda p, x: model(take(p, 20, 20) / 4, x), (20,), rule, **options)


def machine(w, x):
    return jax.nn.softplus(x @ w).sum()


def potts(w, x):
    letters = jax.nn.one_hot(x.astype(int), 3).ravel()
    return letters @ take(w, 60, 60) @ letters


def sliced_features(p, x):
    features = ((x[..., None] == np.arange(3.0)) * p[40, :3]).ravel()
    order = np.random.default_rng(0).integers(40, size=(40, 12))
    products = jnp.take_along_axis(jnp.outer(features[:40], features[-12:]), order, 0)
    return jnp.sum(p[:40] * products)


def wide_network(p, x):
    return local(jnp.tanh(jnp.tanh(x @ take(p, 6, 40)) @ take(p.T / 3, 40, 40)))


def field(p, x):
    """A large lattice, with a coupling shared by all sites."""
    return (
        jnp.sum(take(p, 32, 32) * jnp.sin(x) + jnp.full(x.shape, p[0, 0]) * x * jnp.roll(x, 1, 0))
        + jnp.sum(jnp.full(x.shape, p[0, 1])) * x[0, 0] / 1024
    )


def pairs(p, x):
    return jnp.sum(jnp.exp(-jnp.sum((x[:, None] - x) ** 2, -1) * take(p, 12, 12) ** 2))


def repelling(p, x):
    rows = jax.vmap(lambda point: take(p.T, 16, 64) @ jnp.tanh(take(p, 64, 3) @ point))(x)
    return jnp.linalg.slogdet(rows / 16 + 3 * jnp.eye(16))[1]


PATHS = {
    "selections": small("gather into a product"),
    "tables": Case(wide_network, (6,)),
    "rewrites": Case(field, (32, 32), "field"),
    "short sums": Case(pairs, (12, 3)),
    "a product with ones": Case(repelling, (16, 3)),
    "distances": small("distances to centres"),
    "a solve": small("normal with a moving covariance"),
    "a bottleneck": small("two quadratic forms and a skew"),
    "a transform": small("filter bank"),
    "a loop": Case(LOOPS["recurrence, every state"], (6,)),
    "a branch": small("cond with two results"),
    "a span": small("narrow network", chunk_size=12),
    "bundles": sparse("a network on each pair"),
    "convolution": sparse("filters"),
    "cumulative sum": sparse("cumulative sum"),
    "segment sum": sparse("messages on a graph"),
    "pooled features": sparse("pooled determinants"),
    "slabs": sparse("products within rows"),
    "colours": sparse("two convolutions"),
    "hubs": sparse("mean field"),
    "blocks": small("two branches", "weighted", in_blocks=True),
    "a needless loop": sparse("a running total in a scan"),
    "mixture": small("mixture"),
    "two sides": small("custom_jvp into a product"),
    "one equation by products": small("cumulative"),
    "a reverse rule": small("custom_vjp"),
    "sphere": small("curved inner product", rule="sphere"),
    "simplex": small("standardised input", rule="simplex"),
    "couplings": discrete(lambda w, x: x @ w @ x),
    "gradient": discrete(lambda w, x: w[0] @ (x * jnp.roll(x, 1)), "ratio"),
    "features": discrete(
        lambda w, x: x @ w @ (x == 2).astype(x.dtype) + w[0] @ jnp.sin(x),
    ),
    "updates": discrete(machine, "spherical"),
    "neighbours in blocks": discrete(
        lambda w, x: jnp.sum(w * (x[:, None] + jnp.roll(x, 1) > x)),
        in_blocks=True,
    ),
    "one-hot tables": discrete(potts),
    "lookups": discrete(lambda w, x: jnp.sum(w * (x[:, None] == x))),
}


def random_case(seed):
    rng = np.random.default_rng(seed)
    shape, chunk_size = [(3, 4), (6, 5), (9, 8)][rng.integers(3)], [None, 12][rng.integers(2)]
    if seed % 3 == 2:
        layers = POLYNOMIAL + CURVED[: 4 * rng.integers(2)]
        rule, shape, depth = ["pseudo", "ratio", "spherical"][rng.integers(3)], (3, 4), 2
    else:
        layers, rule, depth = POLYNOMIAL + CURVED, ["plain", "weighted"][seed % 3], 4
    return Case(random_model(seed, layers, depth), shape, rule, chunk_size=chunk_size)


CASES = PATHS | {f"random {seed}": random_case(seed) for seed in range(12)}


def as_users_run(name, entry):
    """The mean score, or each row's, and the gradient of the mean. For a process of its own."""
    assert "XLA_FLAGS" not in os.environ
    assert not jax.config.read("jax_disable_most_optimizations")
    assert not jax.config.jax_enable_x64
    case = CASES[name]
    (params, rows), rule = case.inputs(), RULES[case.rule][0]()

    def mean(params, data):
        found = getattr(js, entry)(rule, case.model, params, data, chunk_size=case.chunk_size)
        return found.mean(), found

    with contextlib.ExitStack() as stack:
        for module in (
            ("_compiler.laplacian.strategy", "_compiler.blocks") if case.in_blocks else ()
        ):
            stack.enter_context(mock.patch(f"jaxscore.{module}.working_size", lambda: 100))
        grad, found = jax.jit(jax.grad(mean, has_aux=True))(params, np.concatenate([rows] * COPIES))
    return np.asarray(found), np.asarray(grad)


def scores_as_users_run(name):
    """With no gradient, XLA fuses other operations."""
    case = CASES[name]
    (params, rows), rule = case.inputs(), RULES[case.rule][0]()
    scores = jax.jit(lambda params, data: js.score(rule, case.model, params, data))
    return np.asarray(scores(params, np.concatenate([rows] * COPIES)))


def in_a_grid(x):
    return jax.lax.dynamic_update_slice(x.reshape(8, 8), x[:56].reshape(7, 8), [1, 0]).ravel()


def shifted_as_users_run():
    """Scores of models that shift a point in place, for one row and for several."""

    def shifted(x):
        return x.at[1:].set(x[:-1])

    rng = np.random.default_rng(0)
    weights, rows = rng.normal(size=64).astype(np.float32), rng.integers(2, size=(3, 64))
    smooth = js.Hyvarinen(), lambda move: lambda w, x: w @ move(x) ** 2 / 2
    labels = js.PseudoLikelihood((0, 1)), lambda move: lambda w, x: w @ jnp.arange(2.0)[move(x)]
    found = {
        (step, count): [
            float(js.loss(rule, model(move), weights, rows[:count]))
            for rule, model in (smooth, labels)
        ]
        for step, move in ((1, shifted), (8, in_a_grid))
        for count in (1, 3)
    }
    return weights, rows, found


def shifted_draws_as_users_run():
    """The variances of draws of a normal law, whose density moves rows of a grid in place."""

    def model(weights, x):
        return -(weights @ in_a_grid(x) ** 2 + x @ x) / 2

    weights, guide = np.linspace(0, 1, 64), np.random.default_rng(0).normal(size=(500, 64)) * 0.8
    return weights, np.var(js.sample(model, weights, guide, key=jax.random.key(0), num=1000), 0)


def sliced_as_users_run():
    """The pseudo-likelihood of products of slices, whose table of couplings pads a sum."""
    rng = np.random.default_rng(0)
    params, rows = np.float32(rng.normal(size=(41, 12))), np.float32(rng.normal(size=(33, 8, 8)))
    rule, spins = js.PseudoLikelihood((-1, 1)), np.sign(rows)
    loss = jax.jit(lambda params, spins: js.loss(rule, sliced_features, params, spins))
    return params, spins, float(loss(params, spins))


def definition_as_users_run():
    """Points, and each one's Hessian trace under the user's own `jit` and `vmap`."""
    points = np.random.default_rng(0).normal(size=(16, 32, 3)).astype(np.float32)

    def potential(x):
        return jnp.sum(jnp.exp(-jnp.sum((x[:, None] - x) ** 2, -1)))

    traces = jax.jit(jax.vmap(lambda x: js.laplacian(potential, x, method="hessian")))(points)
    return points, np.asarray(traces)
