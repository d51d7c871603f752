"""Rules that replace the Laplacian by a random estimate."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import scipy.special
from jaxtyping import Array, ArrayLike, PyTree

from .._checking import as_point, check_number, checked_count, required_key, scalar_valued
from .._domains.named import ravel_point
from .._tracing.precision import full_precision
from .._tracing.program import varying_like
from .._tracing.restating.singular_points import mended
from .._types import Key, LogDensity, Point, Scalar
from .base import Declared, GuardedRule
from .guards import Guard
from .hyvarinen import Hyvarinen

# Nodes along each axis, by dimension: their product is the cost of one score.
_HERMITE_NODES = {1: 32, 2: 12, 3: 6}


class Sliced(GuardedRule):
    """The Hyvärinen score with its Laplacian estimated along random directions.

    S = mean(vᵀ ∇²ℓ v) + ½ |∇ℓ|², over `num_slices` vectors v of independent random signs. It is
    unbiased for `Hyvarinen()` (Song, Garg, Shi and Ermon 2019).

    >>> float(Sliced()(lambda x: -x @ x / 2, jnp.ones(4), key=jax.random.key(0)))  # −4 + 4/2
    -2.0
    """

    num_slices: int = eqx.field(default=1, static=True, kw_only=True)
    order, is_stochastic = 2, True

    def __check_init__(self) -> None:
        checked_count(self.num_slices, "num_slices")

    def __call__(self, logdensity: LogDensity, x: PyTree, *, key: Key = None) -> Scalar:
        key = required_key(key, "`Sliced` draws random directions")
        logdensity, x = _on_one_array(logdensity, x)
        guard, value_and_grad = Guard(x), jax.value_and_grad(logdensity)
        with full_precision():
            (value, grad), linear = jax.linearize(value_and_grad, x)
            guard.require_density(value)
            directions = jr.rademacher(key, (self.num_slices, *x.shape), x.dtype)
            curvatures = jax.vmap(lambda v: jnp.sum(v * linear(varying_like(v, x))[1]))(directions)
        return guard.finish(jnp.mean(curvatures) + jnp.sum(grad**2) / 2)

    def _without_noise(self) -> Hyvarinen:
        return Hyvarinen()


class Denoising(GuardedRule):
    """Denoising score matching, which fits the data's law smoothed by N(0, σ²I).

    S = ε·(g₊ − g₋)/(2σ) + (|g₊|² + |g₋|²)/4, where g± = ∇ℓ(x ± σε), ε is standard normal and σ is
    `noise_scale`. It takes first derivatives only, so it suits ReLU networks and rounded data.
    Pairing ε with −ε keeps its variance bounded as σ → 0.

    >>> float(Denoising(0.1)(lambda x: 2 * x, 1.0, key=jax.random.key(0)))  # g± = 2
    2.0
    """

    noise_scale: ArrayLike
    order, is_stochastic = 1, True

    def __init__(self, noise_scale: ArrayLike):
        self.noise_scale = noise_scale

    def __check_init__(self) -> None:
        remedy = "Standardise columns that need different scales."
        check_number(self.noise_scale, "noise_scale", "positive", remedy)

    def __call__(self, logdensity: LogDensity, x: PyTree, *, key: Key = None) -> Scalar:
        key = required_key(key, "`Denoising` draws random noise")
        logdensity, x = _on_one_array(logdensity, x, noisy=True)
        return self._given_noise(logdensity, x, jr.normal(key, x.shape, x.dtype))

    def _declared(self) -> Declared:
        return super()._declared()._replace(noise_scale=self.noise_scale)

    def _without_noise(self) -> "_MeanDenoising":
        return _MeanDenoising(self)

    def _given_noise(self, logdensity: Callable[[Array], Scalar], x: Point, noise: Point) -> Scalar:
        guard = Guard(x)
        scale = jnp.asarray(self.noise_scale, x.dtype)
        guard.require(
            scale > jnp.finfo(x.dtype).eps * jnp.abs(x),
            f"is so large that {x.dtype} rounds its noise away. Centre the data, raise "
            "`noise_scale`, or use float64.",
        )
        with full_precision():
            guard.require_density(logdensity(x))
            pair = jnp.stack([x + scale * noise, x - scale * noise])
            values, (plus, minus) = jax.vmap(jax.value_and_grad(logdensity))(pair)
        guard.require(
            jnp.isfinite(values),
            "has a log-density that is not finite once noise is added. `Denoising` needs a "
            "density on the whole space: transform the data, or use `Hyvarinen` with a domain.",
        )
        curvature = jnp.sum(noise * (plus - minus)) / (2 * scale)
        return guard.finish(curvature + jnp.sum(plus**2 + minus**2) / 4)


class _MeanDenoising(GuardedRule):
    rule: Denoising
    order = 1

    def __call__(self, logdensity: LogDensity, x: PyTree, *, key: Key = None) -> Scalar:
        logdensity, x = _on_one_array(logdensity, x, noisy=True)
        noise, weights = (jnp.asarray(part, x.dtype) for part in _normal_nodes(x.size))
        given = functools.partial(self.rule._given_noise, logdensity, x)
        return jnp.sum(weights * jax.vmap(given)(noise.reshape(-1, *x.shape)))


def _normal_nodes(size: int) -> tuple[np.ndarray, np.ndarray]:
    """A quadrature for the standard normal law, for integrands that are even."""
    if size in _HERMITE_NODES:
        nodes, weights = scipy.special.roots_hermitenorm(_HERMITE_NODES[size])
        places = np.indices([len(nodes)] * size).reshape(size, -1).T[: len(nodes) ** size // 2]
        weights = weights[places].prod(1)
        return nodes[places], weights / weights.sum()
    # A fixed sample with its covariance made exact, and with it the result for Gaussian models.
    count = max(512, 2 * size)
    frame = np.linalg.qr(np.random.default_rng(0).normal(size=(count, size)))[0]
    return frame * count**0.5, np.full(count, 1 / count)


def _on_one_array(
    logdensity: LogDensity, x: PyTree, *, noisy: bool = False
) -> tuple[Callable[[Array], Scalar], Point]:
    """`noisy` points never lie on a tie."""
    logdensity = mended(scalar_valued(logdensity), in_x=not noisy)
    if not isinstance(x, dict):
        return logdensity, as_point(x)
    vector, unravel = ravel_point(x)
    return lambda v: logdensity(unravel(v)), vector
