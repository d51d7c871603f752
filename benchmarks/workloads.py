"""The models that the benchmark times, each with its data and, for most, a Laplacian by hand."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np


class Workload(NamedTuple):
    logdensity: Callable
    params: Any
    data: jax.Array
    laplacian: Callable | None = None
    # The multiplications and additions in the matrix products that one step cannot avoid.
    flops: float | None = None


def normal(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(rng.normal(size=shape) * scale, jnp.float32)


def mlp(rng, dim, widths, rows, activation=jax.nn.silu):
    sizes = [dim, *widths]
    layers = [
        (normal(rng, m, n, scale=n**-0.5), normal(rng, m, scale=0.1))
        for n, m in zip(sizes, widths, strict=False)
    ]

    def logdensity(params, x):
        h = x
        for weight, bias in params[0]:
            h = activation(weight @ h + bias)
        return params[1] @ h - jnp.sum(x * x) / 2

    def derivatives(z):
        one = jnp.ones_like(z)
        first = lambda z: jax.jvp(activation, (z,), (one,))  # noqa: E731
        (value, slope), (_, curvature) = jax.jvp(first, (z,), (one,))
        return value, slope, curvature

    def laplacian(params, x):
        (first, bias), *rest = params[0]
        h, slope, curvature = derivatives(first @ x + bias)
        lap = curvature * jnp.sum(first**2, 1)
        jacobian = first.T
        for weight, bias in rest:
            if len(rest) == 1 and dim > 2 * widths[0]:
                relative = weight * slope
                norms = jnp.sum((relative @ (first @ first.T)) * relative, 1)
            else:
                jacobian = (jacobian * slope) @ weight.T
                norms = jnp.sum(jacobian**2, 0)
            h, slope, curvature = derivatives(weight @ h + bias)
            lap = slope * (weight @ lap) + curvature * norms
        return params[1] @ lap - x.size

    params = layers, normal(rng, widths[-1], scale=widths[-1] ** -0.5)
    # Value, gradient and, after the first layer, the Jacobian; each has two products in reverse.
    products = 2 * dim * widths[0] + (2 + dim) * sum(m * n for m, n in itertools.pairwise(widths))
    return Workload(logdensity, params, normal(rng, rows, dim), laplacian, 6 * rows * products)


def equinox_mlp(rng, dim, width, depth, rows, activation=jax.nn.softplus):
    network = eqx.nn.MLP(dim, "scalar", width, depth, activation, key=jax.random.key(0))
    params, settings = eqx.partition(network, eqx.is_array)
    by_hand = mlp(rng, dim, [width] * depth, rows, activation)

    def logdensity(params, x):
        return eqx.combine(params, settings)(x) - jnp.sum(x * x) / 2

    def laplacian(params, x):
        *hidden, last = params.layers
        return by_hand.laplacian(([(h.weight, h.bias) for h in hidden], last.weight[0]), x)

    return Workload(logdensity, params, by_hand.data, laplacian)


def mixture(rng):
    def whiten(params, x):
        logits, means, factors = params
        z = jnp.einsum("kij,kj->ki", factors, x - means)
        return z, logits - jnp.sum(z**2, 1) / 2

    def logdensity(params, x):
        return jax.nn.logsumexp(whiten(params, x)[1])

    def laplacian(params, x):
        z, logits = whiten(params, x)
        share, grads = jax.nn.softmax(logits), -jnp.einsum("kij,ki->kj", params[2], z)
        within = jnp.sum(grads**2, 1) - jnp.sum(params[2] ** 2, (1, 2))
        return share @ within - jnp.sum((share @ grads) ** 2)

    params = normal(rng, 16), normal(rng, 16, 64), normal(rng, 16, 64, 64, scale=0.1)
    return Workload(logdensity, params, normal(rng, 256, 64), laplacian)


def lattice(rng, side=32, rows=64):
    def logdensity(params, x):
        bonds = (jnp.roll(x, 1, 0) - x) ** 2 + (jnp.roll(x, 1, 1) - x) ** 2
        return -jnp.sum(params[0] * bonds + params[1] * x**2 + params[2] * x**4)

    def laplacian(params, x):
        return -jnp.sum(8 * params[0] + 2 * params[1] + 12 * params[2] * x**2)

    params = jnp.array([0.5, 0.3, 0.1])
    return Workload(logdensity, params, normal(rng, rows, side, side), laplacian)


def filters(rng, side=16, rows=16):
    def respond(kernels, x):
        return jax.lax.conv(x[None, None], kernels, (1, 1), "VALID")[0]

    def logdensity(kernels, x):
        return -jnp.sum(jnp.log1p(respond(kernels, x) ** 2))

    def laplacian(kernels, x):
        square = respond(kernels, x) ** 2
        curvature = jnp.sum(2 * (1 - square) / (1 + square) ** 2, (1, 2))
        return -curvature @ jnp.sum(kernels**2, (1, 2, 3))

    kernels = normal(rng, 8, 1, 5, 5, scale=0.2)
    return Workload(logdensity, kernels, normal(rng, rows, side, side), laplacian)


def layer_norm(h):
    return (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)


def residual_network(rng, dim=32, width=64):
    def logdensity(params, x):
        first, blocks, last = params
        h = first @ x
        for gain, inner, outer in blocks:
            h = h + outer @ jax.nn.gelu(inner @ (gain * layer_norm(h)))
        return last @ jnp.tanh(layer_norm(h)) - jnp.sum(x * x) / 2

    square = partial(normal, rng, width, width, scale=width**-0.5)
    blocks = [(1 + normal(rng, width, scale=0.1), square(), square()) for _ in range(2)]
    params = normal(rng, width, dim, scale=dim**-0.5), blocks, normal(rng, width, scale=0.1)
    return Workload(logdensity, params, normal(rng, 128, dim))


def convolutional_network(rng, side=16, rows=16):
    def logdensity(params, x):
        h = x[None, None]
        for kernels, bias in params:
            h = jax.nn.silu(jax.lax.conv(h, kernels, (1, 1), "SAME") + bias[:, None, None])
        return jnp.sum(h) / 8 - jnp.sum(x * x) / 2

    params = [(normal(rng, 8, n, 3, 3, scale=n**-0.5 / 3), normal(rng, 8)) for n in (1, 8)]
    return Workload(logdensity, params, normal(rng, rows, side, side))


def attention(rng, tokens=16, features=4, width=32):
    def logdensity(params, x):
        embedding, query, key, value, last = params
        h = x @ embedding
        h = h + jax.nn.softmax((h @ query) @ (h @ key).T / width**0.5) @ (h @ value)
        return jnp.sum(jnp.tanh(h) @ last) - jnp.sum(x * x) / 2

    squares = (normal(rng, width, width, scale=width**-0.5) for _ in range(3))
    params = normal(rng, features, width, scale=0.5), *squares, normal(rng, width, scale=0.2)
    return Workload(logdensity, params, normal(rng, 32, tokens, features))


def particles(rng, count=32, rows=64):
    """A learned potential between each pair of points in three dimensions."""

    def potential(params, square):
        rates, strengths = params
        return jnp.exp(-square[..., None] * rates**2) @ strengths

    def squares(x):
        return jnp.sum((x[:, None] - x) ** 2, -1)

    def logdensity(params, x):
        return -jnp.sum(jnp.triu(potential(params, squares(x)), 1)) - jnp.sum(x * x) / 2

    def laplacian(params, x):
        square = squares(x)
        one = jnp.ones_like(square)
        slope = lambda square: jax.jvp(partial(potential, params), (square,), (one,))[1]  # noqa: E731
        first, second = jax.jvp(slope, (square,), (one,))
        return -jnp.sum(jnp.triu(12 * first + 8 * square * second, 1)) - x.size

    params = normal(rng, 8), normal(rng, 8, scale=0.3)
    return Workload(logdensity, params, normal(rng, rows, count, 3), laplacian)


def volatility(rng, length=10_000):
    """The point holds the steps of a random walk, which is the log-variance of some returns."""
    squares = normal(rng, length) ** 2

    def level(params, x):
        return params[0] + jnp.cumsum(params[1] * x)

    def logdensity(params, x):
        return -jnp.sum(x**2 + level(params, x) + squares * jnp.exp(-level(params, x))) / 2

    def laplacian(params, x):
        norms = params[1] ** 2 * jnp.arange(1, length + 1)
        return -length - jnp.sum(squares * jnp.exp(-level(params, x)) * norms) / 2

    return Workload(logdensity, jnp.array([0.1, 0.01]), normal(rng, 16, length), laplacian)


def graph(rng, nodes=10_000, edges=50_000):
    """One round of messages along the edges of a random graph."""
    senders, receivers = rng.integers(nodes, size=(2, edges))

    def logdensity(params, x):
        messages = jnp.tanh(params[0] * x[senders] - params[1] * x[receivers])
        received = jax.ops.segment_sum(messages, receivers, nodes)
        return -jnp.sum(jax.nn.softplus(params[2] * received + x) + x**2 / 2)

    return Workload(logdensity, jnp.array([0.7, 0.4, 0.3]), normal(rng, 16, nodes))


COMPARED = {
    "mlp-2": partial(mlp, dim=2, widths=[128] * 3, rows=1024),
    "mlp-64": partial(mlp, dim=64, widths=[128] * 3, rows=256),
    "mlp-784": partial(mlp, dim=784, widths=[128] * 2, rows=64),
    "experts": partial(mlp, dim=256, widths=[512], rows=256),
    "mixture": mixture,
    "lattice": lattice,
    "filters": filters,
    "resnet": residual_network,
    "convnet": convolutional_network,
    "attention": attention,
    "particles": particles,
}

# A Jacobian of these would fill the memory, so their only peer is a Laplacian by hand.
LARGE = {
    "lattice-256": partial(lattice, side=256, rows=16),
    "filters-256": partial(filters, side=256, rows=4),
    "convnet-256": partial(convolutional_network, side=256, rows=4),
    "walk-10k": volatility,
    "graph-10k": graph,
}

VARIANTS = {
    "mlp-2-gelu": partial(mlp, dim=2, widths=[128] * 3, rows=1024, activation=jax.nn.gelu),
    "mlp-64-mish": partial(mlp, dim=64, widths=[128] * 3, rows=256, activation=jax.nn.mish),
    "experts-tanh": partial(mlp, dim=256, widths=[512], rows=256, activation=jnp.tanh),
    "equinox-2": partial(equinox_mlp, dim=2, width=128, depth=3, rows=1024),
    "equinox-64": partial(equinox_mlp, dim=64, width=128, depth=3, rows=256),
    "equinox-784": partial(equinox_mlp, dim=784, width=128, depth=2, rows=64),
}
