"""The law of one or two numbers from its density alone. It is NaN unless its integrals converge."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, PRNGKeyArray

from ..._core.types import Point, Scalar, Shape
from ..._quadrature.adaptive import LogFunction
from ..._quadrature.cumulative import Table
from ..._quadrature.floats import by_precision, nan_unless
from ..._quadrature.over_domains import BoxSpace, CountSpace
from .base import AT_ONCE, Draws, Marginals, NextLaw, quantile_of, uniforms

# How far the log of the total may be from 0. A density with a normaliser of its own errs by less,
# and mass that the nodes have missed, or a negative part that was cut off, shows as more.
_MOST_IMBALANCE = 0.01
# Nodes with less of the heaviest one's share are left out of a first guess at the law's place.
_CORE = 1e-3


class Tabulated(NextLaw):
    """A law found by integrating its density. `known` is its mean and variance, if those are."""

    def __init__(
        self,
        log_prob: LogFunction,
        space: BoxSpace | CountSpace,
        known: tuple[Point, Point] | None = None,
    ):
        self._log_prob, self._shape, self._known = log_prob, space.centre.shape, known
        # The space of each entry alone.
        self._lines = [type(space)(*entry) for entry in zip(*map(jnp.ravel, space), strict=True)]

    def _joint(self, *entries: Scalar) -> Scalar:
        return self._log_prob(jnp.stack(entries).reshape(self._shape))

    def _marginal(self, axis: int) -> LogFunction:
        if len(self._lines) == 1:
            return self._joint
        order, other = (-1 if axis else 1), self._lines[1 - axis]
        return lambda x: other.log_total(lambda y: self._joint(*(x, y)[::order]))

    def _table(self, axis: int) -> tuple[Table, Array]:
        table = self._lines[axis].table(self._marginal(axis))
        return table, jnp.abs(table.log_total) < _MOST_IMBALANCE

    def moments(self, order: int) -> tuple[Point, Point]:
        if self._known is not None:
            return self._known
        each = [self._moments_along(axis, order) for axis in range(len(self._lines))]
        mean, variance = jnp.array(each).T.reshape(2, *self._shape)
        return mean, variance

    def _moments_along(self, axis: int, order: int) -> tuple[Scalar, Scalar]:
        """They have nodes of their own, for f (1 + z²)^(order/2), whose tails must converge too."""
        plain, ok = self._table(axis)
        core = stop_gradient(jnp.where(plain.shares > _CORE * plain.shares.max(), plain.shares, 0))
        nodes, core = stop_gradient(jnp.where(core > 0, plain.nodes, 0)), core / core.sum()
        centre = jnp.sum(core * nodes)
        scale = jnp.sum(core * jnp.abs(nodes - centre))
        scale, log_f = jnp.where(scale > 0, scale, 1), self._marginal(axis)
        tilted = self._lines[axis].table(
            lambda x: log_f(x) + order * jnp.log(jnp.hypot(1, (x - centre) / scale))
        )
        z = jnp.where(tilted.shares > 0, (tilted.nodes - centre) / scale, 0)
        # A divergent integral can seem to end where its integrand overflows.
        ok &= jnp.sum(tilted.shares * (jnp.abs(z) > by_precision(1e6, 1e12))) < _CORE
        weights = nan_unless(ok, tilted.shares * jnp.exp(tilted.log_total - plain.log_total))
        shift = jnp.sum(weights * z / jnp.hypot(1, z) ** order)
        squares = jnp.sum(weights * (z / jnp.hypot(1, z)) ** 2)
        return centre + scale * shift, scale**2 * (squares - shift**2)

    def marginals(self) -> Marginals:
        tables = [self._table(axis) for axis in range(len(self._lines))]

        def cdf(x: Point) -> Point:
            pairs = zip(tables, x.ravel(), strict=True)
            each = [nan_unless(ok, table.below(entry)) for (table, ok), entry in pairs]
            return jnp.stack(each).reshape(self._shape)

        return cdf

    def draw(self, key: PRNGKeyArray, num: int) -> Draws:
        """By inverting the law of the first entry, and then that of the second given the first."""
        table, ok = self._table(0)

        def point(levels: Array) -> Point:
            first = quantile_of(table.below, levels[0])
            if len(levels) == 1:
                return first.reshape(self._shape)
            given = self._lines[1].table(lambda y: self._joint(first, y))
            return jnp.stack([first, quantile_of(given.below, levels[1])]).reshape(self._shape)

        size = len(self._lines)
        levels = uniforms(key, num * size).reshape(num, size)
        return nan_unless(ok, jax.lax.map(point, levels, batch_size=AT_ONCE if size == 1 else None))


class Unlisted(NextLaw):
    """A law that cannot be tabulated, for this `reason`. Some other law may have its moments."""

    def __init__(self, reason: str, like: NextLaw | None = None):
        self._like, self._error = like, ValueError(f"This forecast {reason}.")

    def moments(self, order: int) -> tuple[Point, Point]:
        if self._like is None:
            raise self._error
        return self._like.moments(order)

    def exists(self, shape: Shape) -> Array:
        # With nothing to look at, only the points that are asked about can show a fault.
        return jnp.array(True) if self._like is None else self._like.exists(shape)

    def marginals(self) -> Marginals:
        raise self._error

    def draw(self, key: PRNGKeyArray, num: int) -> Draws:
        raise self._error
