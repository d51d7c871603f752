"""The models that the benchmark times, each with its data and a Laplacian derived by hand."""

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
    return Workload(logdensity, params, normal(rng, rows, dim), laplacian)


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


def recurrent(rng):
    """Everything happens inside a `scan`, where structure does not help."""

    def logdensity(weight, x):
        step = lambda h, _: (jnp.tanh(weight @ h + x), None)  # noqa: E731
        return jnp.sum(jax.lax.scan(step, x, length=4)[0]) - jnp.sum(x * x) / 2

    return Workload(logdensity, normal(rng, 32, 32, scale=0.15), normal(rng, 256, 32))


def reverse_rule(rng):
    """A `custom_vjp` activation, which sends the whole density to Hessian-vector products."""
    activation = jax.custom_vjp(jnp.tanh)
    activation.defvjp(lambda z: (jnp.tanh(z),) * 2, lambda y, g: (g * (1 - y * y),))
    return mlp(rng, 32, [64] * 2, 256, activation)._replace(laplacian=None)


WORKLOADS = {
    "mlp-2": partial(mlp, dim=2, widths=[128] * 3, rows=1024),
    "mlp-64": partial(mlp, dim=64, widths=[128] * 3, rows=256),
    "mlp-784": partial(mlp, dim=784, widths=[128] * 2, rows=64),
    "experts": partial(mlp, dim=256, widths=[512], rows=256),
    "mlp-2-gelu": partial(mlp, dim=2, widths=[128] * 3, rows=1024, activation=jax.nn.gelu),
    "mlp-64-mish": partial(mlp, dim=64, widths=[128] * 3, rows=256, activation=jax.nn.mish),
    "experts-tanh": partial(mlp, dim=256, widths=[512], rows=256, activation=jnp.tanh),
    "equinox-2": partial(equinox_mlp, dim=2, width=128, depth=3, rows=1024),
    "equinox-64": partial(equinox_mlp, dim=64, width=128, depth=3, rows=256),
    "equinox-784": partial(equinox_mlp, dim=784, width=128, depth=2, rows=64),
    "scan": recurrent,
    "custom-vjp": reverse_rule,
}

# These test the fallback, whose peer is the Hessian trace. folx is not timed on them.
UNSTRUCTURED = {"scan", "custom-vjp"}
