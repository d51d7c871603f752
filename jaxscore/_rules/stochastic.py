"""Rules that replace the Laplacian by a random estimate."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import ArrayLike, PRNGKeyArray

from .._checking import as_point, check_number, checked_count, required_key, scalar_valued
from .._tracing.precision import full_precision
from .._types import LogDensity, Point, Scalar
from .guards import Guard, GuardedRule


class Sliced(GuardedRule):
    """The Hyvärinen score with its Laplacian estimated along random directions.

    S = mean(vᵀ ∇²ℓ v) + ½ |∇ℓ|², over `num_slices` vectors v of independent random signs. It is
    unbiased for `Hyvarinen()` (Song, Garg, Shi and Ermon 2019).

    >>> float(Sliced()(lambda x: -x @ x / 2, jnp.ones(4), key=jax.random.key(0)))  # −4 + 4/2
    -2.0
    """

    num_slices: int = eqx.field(default=1, static=True, kw_only=True)
    _order = 2

    def __check_init__(self) -> None:
        checked_count(self.num_slices, "num_slices")

    def __call__(
        self, logdensity: LogDensity, x: ArrayLike, *, key: PRNGKeyArray | None = None
    ) -> Scalar:
        key, x = required_key(key, "`Sliced` draws random directions"), as_point(x)
        guard, value_and_grad = Guard(x), jax.value_and_grad(scalar_valued(logdensity))
        with full_precision():
            (value, grad), linear = jax.linearize(value_and_grad, x)
            guard.require_density(value)
            directions = jr.rademacher(key, (self.num_slices, *x.shape), x.dtype)
            curvatures = jax.vmap(lambda v: jnp.sum(v * linear(v)[1]))(directions)
        return guard.finish(jnp.mean(curvatures) + jnp.sum(grad**2) / 2)


class Denoising(GuardedRule):
    """Denoising score matching, which fits the data's law smoothed by N(0, σ²I).

    S = ε·(g₊ − g₋)/(2σ) + (|g₊|² + |g₋|²)/4, where g± = ∇ℓ(x ± σε), ε is standard normal and σ is
    `noise_scale`. It takes first derivatives only, so it suits ReLU networks and rounded data.
    Pairing ε with −ε keeps its variance bounded as σ → 0.

    >>> float(Denoising(0.1)(lambda x: 2 * x, 1.0, key=jax.random.key(0)))  # g± = 2
    2.0
    """

    noise_scale: Any
    _order = 1

    def __init__(self, noise_scale: ArrayLike):
        self.noise_scale = noise_scale

    def __check_init__(self) -> None:
        remedy = "Standardise columns that need different scales."
        check_number(self.noise_scale, "noise_scale", "positive", remedy)

    def __call__(
        self, logdensity: LogDensity, x: ArrayLike, *, key: PRNGKeyArray | None = None
    ) -> Scalar:
        key, x = required_key(key, "`Denoising` draws random noise"), as_point(x)
        return self._given_noise(logdensity, x, jr.normal(key, x.shape, x.dtype))

    def _given_noise(self, logdensity: LogDensity, x: Point, noise: Point) -> Scalar:
        guard, logdensity = Guard(x), scalar_valued(logdensity)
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
