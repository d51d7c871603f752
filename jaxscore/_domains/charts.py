"""Unconstrained coordinates for each continuous domain, in which one sampler serves them all."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.types import Scalar
from .base import Domain
from .circle import Circle
from .interval import Interval, Positive
from .region import Region
from .simplex import Simplex
from .sphere import Sphere

Table = Float[np.ndarray, "rows columns"]
Coordinates = Float[Array, " coordinates"]
# The entries of x, the term that turns ℓ into a density of the coordinates, and whether floats
# can tell x from the boundary.
Charted = tuple[Float[Array, " entries"], Scalar | float, Bool[Array, ""] | bool]
# In units of the last place. Any nearer to a bound, the model sees mostly rounding.
_ROUNDINGS = 8


class Chart:
    """x itself, on the whole space. ∫ exp(ℓ + term) over the coordinates is Z in every chart."""

    has_tails: ClassVar[bool] = True

    def __init__(self, entries: int):
        self.size = entries

    def point(self, u: Coordinates) -> Charted:
        return u, 0.0, True

    def coordinates(self, x: Table) -> Table:
        """They may be infinite for a point on the boundary."""
        return x


class BoxChart(Chart):
    """The logarithm of the distance to one bound, or the logit between two."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray):
        super().__init__(len(lower))
        self._has_lower, self._has_upper = np.isfinite(lower), np.isfinite(upper)
        self._lower = np.where(self._has_lower, lower, 0)
        self._upper = np.where(self._has_upper, upper, 0)

    def point(self, u: Coordinates) -> Charted:
        both, one = self._has_lower & self._has_upper, self._has_lower ^ self._has_upper
        lower, upper = jnp.asarray(self._lower, u.dtype), jnp.asarray(self._upper, u.dtype)
        distance, term, rises = jnp.exp(jnp.where(one, u, 0)), jnp.where(one, u, 0), self._has_lower
        if both.any():
            # Measuring from the nearer bound keeps the digits at both ends.
            width, inward = jnp.where(both, upper - lower, 1), jnp.where(u < 0, u, -u)
            log_share = inward - jnp.log1p(jnp.exp(inward))
            distance = jnp.where(both, width * jnp.exp(log_share), distance)
            term = jnp.where(both, jnp.log(width) + 2 * log_share - inward, term)
            rises = jnp.where(both, u < 0, rises)
        bound, limits = jnp.where(rises, lower, upper), jnp.finfo(u.dtype)
        least = jnp.maximum(_ROUNDINGS * limits.eps * jnp.abs(bound), limits.tiny / limits.eps)
        x = jnp.where(both | one, bound + jnp.where(rises, distance, -distance), u)
        return x, term.sum(), jnp.all(~(both | one) | ((distance > least) & (distance < jnp.inf)))

    def coordinates(self, x: Table) -> Table:
        with np.errstate(divide="ignore", invalid="ignore"):
            above = np.log(np.maximum(x - self._lower, 0))
            below = np.log(np.maximum(self._upper - x, 0))
            kinds = [self._has_lower & self._has_upper, self._has_lower, self._has_upper]
            return np.select(kinds, [above - below, above, below], x)


class SimplexChart(Chart):
    """The logarithms of each part over the last."""

    def __init__(self, entries: int):
        super().__init__(entries - 1)

    def point(self, u: Coordinates) -> Charted:
        logs, limits = jax.nn.log_softmax(jnp.append(u, 0)), jnp.finfo(u.dtype)
        return jnp.exp(logs), logs.sum(), logs.min() > math.log(limits.tiny / limits.eps)

    def coordinates(self, x: Table) -> Table:
        least = x[x > 0].min()
        return np.log(np.maximum(x[:, :-1], least) / np.maximum(x[:, -1:], least))


class SphereChart(Chart):
    """A vector in the direction of x, whose squared length has the law Gamma(n, rate n).

    Unlike angles, this has no seam and no pole.
    """

    has_tails = False

    def point(self, u: Coordinates) -> Charted:
        return u * jax.lax.rsqrt(u @ u), _log_radial(u @ u, self.size), True

    def coordinates(self, x: Table) -> Table:
        return x * _some_lengths((len(x), 1), self.size)


class CircleChart(Chart):
    """The same, with a vector of two entries for each angle."""

    has_tails = False

    def __init__(self, entries: int, period: float):
        super().__init__(2 * entries)
        self._unit = period / (2 * math.pi)

    def point(self, u: Coordinates) -> Charted:
        first, second = u.reshape(2, -1)
        term = _log_radial(first**2 + second**2, 2) + math.log(self._unit)
        return (jnp.arctan2(-second, -first) + math.pi) * self._unit, term.sum(), True

    def coordinates(self, x: Table) -> Table:
        lengths = _some_lengths(x.shape, 2)
        return np.hstack([np.cos(x / self._unit) * lengths, np.sin(x / self._unit) * lengths])


def _log_radial(square: Array, n: int) -> Array:
    """The density of the length, over the rⁿ⁻¹ by which volume exceeds surface measure."""
    return math.log(2) + n * math.log(n) - math.lgamma(n) + n / 2 * jnp.log(square) - n * square


def _some_lengths(shape: tuple[int, ...], n: int) -> np.ndarray:
    return np.sqrt(np.random.default_rng(0).gamma(n, 1 / n, shape))


def chart_of(domain: Domain | None, shape: tuple[int, ...]) -> Chart | None:
    """None for a domain whose measure is not known. A `Region` masks the whole space."""
    size = math.prod(shape)
    if isinstance(domain, Positive | Interval):
        bounds = (np.asarray(bound, float) for bound in domain._bounds(shape))
        return BoxChart(*(np.broadcast_to(bound, shape).ravel() for bound in bounds))
    if isinstance(domain, Circle):
        return CircleChart(size, domain.period)
    if isinstance(domain, Sphere):
        return SphereChart(size)
    if isinstance(domain, Simplex):
        return SimplexChart(size)
    return Chart(size) if isinstance(domain, Region | None) else None
