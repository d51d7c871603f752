"""What a law supplies, and the quantiles that follow from it."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..._core.types import Point, Shape
from ..._quadrature.floats import nan_unless, real, resolution

# Each entry's own distribution function.
Marginals = Callable[[Point], Point]
Draws = Float[Array, "num *shape"]
# Points that are worked on at once. More are quicker, until they no longer fit the cache.
AT_ONCE = 1024


class NextLaw(abc.ABC):
    """The law of the next point, computed on demand. Every answer is NaN if it is undefined."""

    @abc.abstractmethod
    def moments(self, order: int) -> tuple[Point, Point]:
        """Each entry's mean and variance. If `order` is 1, only the mean need be right."""

    @abc.abstractmethod
    def marginals(self) -> Marginals: ...

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, num: int) -> Draws: ...

    def exists(self, shape: Shape) -> Bool[Array, ""]:
        return ~jnp.isnan(self.marginals()(real(jnp.zeros(shape)))).any()


def least_float(holds: Callable[[Array], Bool[Array, "..."]], shape: Shape) -> Array:
    """The least float at which a rising condition holds, in each entry, or else infinity.

    It halves a range of bit patterns, so it needs no scale, and lands exactly on a jump.
    """
    top = real(jnp.full(shape, jnp.inf))
    bits = 8 * top.dtype.itemsize
    top = top.view(f"int{bits}")

    def value(rank: Array) -> Array:
        size = jnp.abs(rank).view(f"float{bits}")
        return jnp.where(size < jnp.finfo(size.dtype).tiny, 0, jnp.where(rank < 0, -size, size))

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        ok = holds(value(middle))
        return jnp.where(ok, low, middle), jnp.where(ok, middle, high)

    return value(jax.lax.fori_loop(0, bits, halve, (-top, top))[1])


def quantile_of(cdf: Marginals, p: Array) -> Point:
    """The least x with cdf(x) ≥ p, in each entry."""

    def solve(excess: Marginals, start: Array) -> Array:
        return nan_unless(excess(start) > -2, least_float(lambda x: excess(x) >= 0, p.shape))

    def solve_linear(linear: Marginals, change: Array) -> Array:
        # A discrete law has no density, and its quantiles stay where they are.
        density = linear(jnp.ones_like(change))
        return change * jnp.where(density == 0, 0, 1 / jnp.where(density == 0, 1, density))

    return jax.lax.custom_root(lambda x: cdf(x) - p, jnp.zeros_like(p), solve, solve_linear)


def uniforms(key: PRNGKeyArray, num: int) -> Float[Array, " num"]:
    """Levels that a distribution function reaches in spite of rounding."""
    return jax.random.uniform(key, (num,), float, resolution() / 2, 1 - 4 * resolution())


def chosen(key: PRNGKeyArray, weights: Float[Array, " choices"], num: int) -> Array:
    """Indices in proportion to `weights`, without a table of `num` × choices."""
    ends = jnp.cumsum(weights)
    return jnp.searchsorted(ends, ends[-1] * uniforms(key, num))
