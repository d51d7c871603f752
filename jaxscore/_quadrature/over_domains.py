"""The total of a function over a whole domain, with nodes placed by the data seen so far."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.nn import log_sigmoid, logsumexp, sigmoid
from jaxtyping import Array, Bool, Float

from .._core.types import Scalar, Shape
from .._domains.base import Domain
from .._domains.circle import Circle
from .._domains.discrete import Finite, Naturals
from .._domains.interval import Interval, Positive
from .adaptive import MOST_DIMENSIONS, log_integral, log_sum_over_naturals
from .cumulative import Table, table_on_line, table_on_naturals
from .floats import by_precision, real

OfPoint = Callable[[Array], Scalar]
# Each outcome costs a refit at every step.
_MOST_OUTCOMES = 2**16
# In units of a law's width. Rounding may spoil the farthest, and a tail may start late.
_TAIL = 30 * 10.0 ** np.arange(6)
# The widths that a law may have, and the distances from its centre at which its tails are seen.
_WIDTHS = 4.0 ** np.arange(-25, 26)
_DISTANCES = np.sinh(np.arange(0.5, 16.5, 0.5))


def why_not_integrable(domain: Domain | None, shape: Shape) -> str | None:
    """The rest of a sentence about the total, if it cannot be found."""
    size = math.prod(shape)
    if isinstance(domain, Finite):
        many = len(domain.states) ** size > _MOST_OUTCOMES
        return f"is a sum over more than {_MOST_OUTCOMES} outcomes" if many else None
    if not isinstance(domain, Naturals | Positive | Interval | Circle | None):
        return f"is an integral over {domain!r}, which is not a box"
    if size > MOST_DIMENSIONS:
        return f"is an integral in {size} dimensions, and at most {MOST_DIMENSIONS} can be done"
    return None


def outcomes_of(domain: Finite, shape: Shape) -> Float[Array, "outcomes ..."]:
    return real(list(itertools.product(domain.states, repeat=math.prod(shape)))).reshape(-1, *shape)


class Space:
    """A domain that `why_not_integrable` accepts. `guide` is a log-density of the right width.

    `landmarks` are the mean, the last and the largest of the data, each shaped like a point.
    """

    def __init__(self, domain: Domain | None, landmarks: Sequence[Array], guide: OfPoint):
        self._domain, self._shape = domain, landmarks[0].shape
        self.is_finite = isinstance(domain, Finite)
        mean, last, self._largest = (stop_gradient(a).ravel() for a in landmarks)
        self._centre, self._axes = mean, np.concatenate([np.eye(len(mean)), -np.eye(len(mean))])
        if domain is not None and domain._is_discrete:
            return
        self._box = _Box.around(domain, self._shape)
        if isinstance(domain, Circle):
            # The mean of angles says nothing, and a cut through the peak would be hard to follow.
            self._box, mean = _Box(last - domain.period / 2, last + domain.period / 2), last
        self._centre, self._width = self._box.coordinates(mean), real(1)
        masses = self._along_axes(self._charted(guide), _WIDTHS).reshape(2, len(mean), -1)
        self._width = real(_WIDTHS)[jnp.argmax(_known(masses).max(0), 1)]

    def log_total(self, log_f: OfPoint) -> Scalar:
        """log ∫ f, or log Σ f. It is NaN unless it converged."""
        size = len(self._centre)
        if isinstance(self._domain, Finite):
            return logsumexp(jax.vmap(log_f)(outcomes_of(self._domain, self._shape)))
        if isinstance(self._domain, Naturals):

            def summed(*first: Scalar) -> Scalar:
                if len(first) == size:
                    return log_f(jnp.stack(first).reshape(self._shape))
                past = self._largest[len(first)]
                return log_sum_over_naturals(lambda count: summed(*first, count), past)

            return summed()

        return log_integral(self._forgiving(log_f), size) + jnp.log(self._width).sum()

    def lines(self) -> list["Space"]:
        """The space of each entry alone, whose points are scalars."""

        def line(axis: int) -> Space:
            space = copy.copy(self)
            space._shape, space._axes = (), np.array([[1.0], [-1.0]])
            for name in vars(self).keys() & {"_centre", "_largest", "_box", "_width"}:
                setattr(space, name, jax.tree.map(lambda a: a[axis, None], getattr(self, name)))
            return space

        return [line(axis) for axis in range(len(self._centre))]

    def table(self, log_f: OfPoint) -> Table:
        """The running total of f on one of the `lines`."""
        if isinstance(self._domain, Naturals):
            return table_on_naturals(log_f, self._largest[0])
        below, z, shares, total = table_on_line(self._forgiving(log_f))
        nodes = self._box.point(self._centre + self._width * z)[0]
        below = jax.tree_util.Partial(_in_chart, below, self._box, self._centre, self._width)
        return Table(below, nodes, shares, total + jnp.log(self._width[0]))

    def _forgiving(self, log_f: OfPoint) -> OfPoint:
        # Far out a formula may overflow. That is forgiven only where f has been seen to die away.
        charted = self._charted(log_f)
        masses = self._along_axes(charted, _DISTANCES)
        matters = _known(masses) > _known(masses).max() + math.log(by_precision(1e-4, 1e-8))
        is_past = (jnp.cumsum(matters[:, ::-1], 1)[:, ::-1] == 0) & (masses < jnp.inf)
        reach = jnp.where(is_past, real(_DISTANCES), jnp.inf).min(1)

        def forgiving(z: Array) -> Scalar:
            value = charted(z)
            return jnp.where(jnp.any(real(self._axes) @ z > reach), _known(value), value)

        return forgiving

    def has_heavy_tail(self, log_f: OfPoint) -> Bool[Array, ""]:
        """Whether ten times as far out, along some axis, there is still half as much mass."""
        if self.is_finite:
            return jnp.array(False)

        def over_counts(z: Array) -> Scalar:
            x = jnp.round(self._centre + (1 + self._largest) * z)
            return jnp.where(z.sum() > 0, log_f(x.reshape(self._shape)), -jnp.inf)

        def over_box(z: Array) -> Scalar:
            # Beside a bound the chart is logarithmic already. A narrow law's tail is still far off.
            slow = 1.5 * jnp.maximum(1 / self._width, 1) * jnp.arcsinh(z)
            log_slope = jnp.where(self._box.is_bounded, -jnp.log1p(z**2) / 2, 0).sum()
            return self._charted(log_f)(jnp.where(self._box.is_bounded, slow, z)) + log_slope

        along = over_counts if isinstance(self._domain, Naturals) else over_box
        changes = jnp.diff(self._along_axes(along, _TAIL))
        return jnp.any(jnp.isfinite(changes) & (changes > math.log(0.5)))

    def _charted(self, log_f: OfPoint) -> OfPoint:
        """f as a function on the whole line or plane, in widths from the centre."""

        def charted(z: Array) -> Scalar:
            x, log_slope = self._box.point(self._centre + self._width * z)
            value = log_f(x.reshape(self._shape))
            return jnp.where(jnp.isfinite(x).all(), value, jnp.nan) + log_slope

        return charted

    def _along_axes(self, log_f: OfPoint, distances: np.ndarray) -> Float[Array, "rays distances"]:
        """The log of the mass for each unit of log distance."""
        rays = real(self._axes[:, None] * distances[:, None])
        return stop_gradient(jax.vmap(jax.vmap(log_f))(rays)) + real(np.log(distances))


class _Box(NamedTuple):
    """A chart of the line onto each side: a logistic function, an exponential or the identity."""

    lower: Array
    upper: Array

    @classmethod
    def around(cls, domain: Domain | None, shape: Shape) -> "_Box":
        bounds = (-np.inf, np.inf) if domain is None else domain._bounds(shape)
        return cls(*(jnp.broadcast_to(real(bound), shape).ravel() for bound in bounds))

    @property
    def is_bounded(self) -> Array:
        return jnp.isfinite(self.lower) | jnp.isfinite(self.upper)

    def point(self, u: Array) -> tuple[Array, Scalar]:
        """x, and log |dx/du|."""
        has_lower, has_upper = jnp.isfinite(self.lower), jnp.isfinite(self.upper)
        lower, upper = jnp.where(has_lower, self.lower, 0), jnp.where(has_upper, self.upper, 0)
        both, one = has_lower & has_upper, has_lower ^ has_upper
        width, away = jnp.where(both, upper - lower, 1), jnp.exp(jnp.where(one, u, 0))
        x = jnp.select(
            [both, has_lower, one], [lower + width * sigmoid(u), lower + away, upper - away], u
        )
        log_slope = jnp.select([both, one], [jnp.log(width) + log_sigmoid(u) + log_sigmoid(-u), u])
        return x, log_slope.sum()

    def coordinates(self, x: Array) -> Array:
        has_lower, has_upper = jnp.isfinite(self.lower), jnp.isfinite(self.upper)
        above, below = jnp.log(x - self.lower), jnp.log(self.upper - x)
        return jnp.select(
            [has_lower & has_upper, has_lower, has_upper], [above - below, above, below], x
        )


def _in_chart(below: OfPoint, box: _Box, centre: Array, width: Array, x: Scalar) -> Scalar:
    inside = (x > box.lower) & (x < box.upper)
    z = (box.coordinates(jnp.where(inside, x, box.point(centre)[0])) - centre) / width
    return below(jnp.where(inside, z, jnp.where(x > box.lower, jnp.inf, -jnp.inf))[0])


def scattered_points(domain: Domain | None, shape: Shape) -> Float[Array, "points ..."]:
    """Fixed points of every size from 10⁻⁸ to 10⁸, inside the box around a domain."""
    rng, size = np.random.default_rng(0), math.prod(shape)
    count = 512 + 4 * size**2
    if isinstance(domain, Finite):
        states = np.resize(domain.states, max(count, len(domain.states)))
        points = real(np.stack([rng.permutation(states) for _ in range(size)], 1))
    else:
        draws = rng.normal(size=(count, size)) * np.logspace(-8, 8, count)[:, None]
        box = _Box.around(domain, shape)
        points = jax.vmap(box.point)(real(jnp.where(box.is_bounded, np.log(abs(draws)), draws)))[0]
    return (jnp.floor(points) if isinstance(domain, Naturals) else points).reshape(-1, *shape)


def _known(values: Array) -> Array:
    return jnp.where(values < jnp.inf, values, -jnp.inf)
