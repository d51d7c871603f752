"""Measure the mass that a quadrature misses, beyond its bounds and between its points."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.settings import scalar_valued
from .._core.types import AnyRule, LogDensity, Numbers
from .._domains.base import Domain
from .._domains.named import contains
from .._quadrature.nodes import Quadrature, extent_of, gauss_legendre, product
from .._rules.base import declared
from .law import at_each

# The share of the mass beyond the bounds, and the change under a finer rule, that earn a warning.
# Smaller ones would warn of float32's rounding.
VISIBLE_MASS, _VISIBLE_ERROR = 1e-4, 1e-3
# One point among eight or more may hold this share before the rule counts as too coarse.
_HEAVIEST_POINT = 0.6
# A survey with more numbers than this would cost far more than the integral, and is left out.
_MOST_ENTRIES = 3 * 10**7
# A shorter run of integers is taken to list labels, not the first few counts.
_FEWEST_COUNTS = 5

Line = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Axis:
    """One factor of a product rule. It is `regular` if its weights are lengths between bounds."""

    nodes: np.ndarray
    weights: np.ndarray
    bounds: tuple[float, float]
    regular: bool = False
    counts: bool = False

    @property
    def width(self) -> float:
        return self.bounds[1] - self.bounds[0]

    @property
    def horizon(self) -> int:
        """How many widths the look beyond a bound covers."""
        return 100 if self.counts else 1000

    def beyond(self, side: int, num: int) -> Line:
        """Ever sparser points from a bound to the horizon, the nearest first."""
        first = 1 if self.counts else 1e-5 * self.width
        ends = np.geomspace(first, self.horizon * self.width, num)
        ends = np.concatenate([[0], np.unique(np.round(ends)) if self.counts else ends])
        middles = (ends[1:] + ends[:-1]) / 2
        middles = np.floor(middles) + 0.5 if self.counts else middles
        return self.bounds[side] + (2 * side - 1) * middles, np.diff(ends)

    def at_horizon(self, side: int) -> Line:
        return self.nodes + (2 * side - 1) * self.horizon * self.width, self.weights

    def refined(self) -> Line:
        """Three Gauss points in each gap."""
        if not self.regular:
            return self.nodes, self.weights
        ends, (nodes, weights) = np.unique([*self.bounds, *self.nodes]), gauss_legendre(3)
        gaps = np.diff(ends)[:, None]
        return (ends[:-1, None] + gaps * nodes).ravel(), (gaps * weights).ravel()

    def improved(self, reaches: np.ndarray) -> Line:
        """The refined rule, extended past each bound by its reach."""
        lines = [self.refined()]
        for side in np.flatnonzero(reaches):
            if self.counts:
                offsets = np.arange(0.5, reaches[side])
                weights = np.ones_like(offsets)
            else:
                offsets, weights = reaches[side] * np.array(
                    gauss_legendre(len(self.nodes) // 2 + 8)
                )
            lines.append((self.bounds[side] + (2 * side - 1) * offsets, weights))
        nodes, weights = map(np.concatenate, zip(*lines, strict=True))
        return nodes, weights


class Coverage(NamedTuple):
    """What a quadrature misses of one density. Arrays are indexed by axis and bound."""

    outside: Float[np.ndarray, "axes 2"]  # The mass beyond the bound, over the mass within.
    decays: Bool[np.ndarray, "axes 2"]  # If not, the formula cannot be a density out there.
    reach: Float[np.ndarray, "axes 2"]  # How far the support goes on, up to half the width.
    is_resolved: bool
    peak: float  # The highest normalised log-density.


class MassSurvey:
    """The points at which to look for mass that `over` misses. It needs concrete values."""

    def __init__(self, rule: AnyRule, over: Quadrature):
        self._rule, self._like = rule, np.asarray(over.points)
        points, weights = self._like.reshape(len(self._like), -1), np.asarray(over.weights, float)
        extent = extent_of(over)
        self.is_sum = declared(rule).is_discrete or bool(extent.is_sum)
        self._axes = _axes_of(points.astype(float), weights, extent.bounds, self.is_sum)
        domain = declared(rule).domain
        on_counts = isinstance(domain, Domain) and domain._is_discrete and domain._states is None
        if self.is_sum and not on_counts:
            short = any(len(axis.nodes) < _FEWEST_COUNTS for axis in self._axes)
            self._axes = [] if short or declared(rule).is_discrete else self._axes
        self._depth = 96 if len(self._axes) == 1 else 32
        slabs = sum(6 + 2 * self._depth / len(axis.nodes) for axis in self._axes)
        if slabs * points.size > _MOST_ENTRIES:
            self._axes = []
        pieces = [(points, weights)]
        if self._axes:
            pieces = [product([(axis.nodes, axis.weights) for axis in self._axes])]
        for number, axis in enumerate(self._axes):
            near = [axis.beyond(side, self._depth) for side in (0, 1)]
            lines = [axis.refined(), *near, axis.at_horizon(0), axis.at_horizon(1)]
            pieces += [self._slab(number, line) for line in lines]
        points, weights = map(np.concatenate, zip(*pieces, strict=True))
        self.points, self._ends = self._as_points(points), np.cumsum([len(w) for _, w in pieces])
        with np.errstate(divide="ignore"):
            self._log_weights = np.log(weights)
        if self.is_sum and self._axes:
            self._log_weights[(points < 0).any(1)] = -np.inf

    def heights(self, logdensity: LogDensity, points: Array) -> Float[Array, " num"]:
        """The log-density at `self.points`, which is −inf wherever it or the rule is undefined."""
        domain, logdensity = declared(self._rule).domain, scalar_valued(logdensity)
        values = at_each(lambda x: jnp.where(contains(domain, x), logdensity(x), -jnp.inf), points)
        return jnp.where(jnp.isnan(values), -jnp.inf, values)

    @np.errstate(all="ignore")
    def coverage(self, heights: Numbers) -> Coverage:
        # The clip stands in for +inf, which would turn a weight of 0 into NaN.
        heights = np.minimum(np.asarray(heights, float), 1e300)
        own, *pieces = np.split(heights + self._log_weights, self._ends[:-1])
        total = _log_sum(own)
        is_resolved = self.is_sum or len(own) < 8 or own.max() - total < np.log(_HEAVIEST_POINT)
        outside, decays, reach = np.zeros((3, len(self._axes), 2))
        for number, axis in enumerate(self._axes):
            refined, *sides = pieces[5 * number : 5 * number + 5]
            is_resolved &= abs(_log_sum(refined) - total) < _VISIBLE_ERROR
            for side in (0, 1):
                distances = np.abs(axis.beyond(side, self._depth)[0] - axis.bounds[side])
                layers = _log_sum(sides[side].reshape(len(distances), -1), 1)
                near, far = _log_sum(layers), _log_sum(sides[2 + side])
                outside[number, side] = np.exp(min(near - total, 100))
                decays[number, side] = far + np.log(100 * axis.horizon) < near
                supported = np.logical_and.accumulate(layers > -np.inf)
                reach[number, side] = min(distances[supported].max(initial=0), axis.width / 2)
        peak = np.max(heights[: len(own)]) - total
        return Coverage(outside, decays > 0, reach, bool(is_resolved), float(peak))

    def warning(self, coverage: Coverage, name: str) -> str | None:
        """What to tell the user, if the quadrature visibly misses mass."""
        missed = np.where(coverage.decays, coverage.outside, 0)
        if missed.sum() > VISIBLE_MASS:
            number, side = np.unravel_index(missed.argmax(), missed.shape)
            axis = self._axes[number]
            bound = axis.nodes[-side] if axis.counts else np.round(axis.bounds[side], 9) + 0
            where = f" in entry {number}" if self._like.ndim > 1 else ""
            percent = float(f"{100 * missed.sum() / (1 + missed.sum()):.2g}")
            return (
                f"The quadrature misses about {percent:g}% of the mass of {name}, such as that "
                f"{('below', 'above')[side]} {bound:.4g}{where}. The result is for the truncated "
                "law. Widen the quadrature or, if the support ends there, have the log-density "
                "return -inf beyond it."
            )
        if not coverage.is_resolved:
            return (
                f"The quadrature misses mass of {name} between its points, which are too far "
                "apart for a peak, a jump or a singularity. Use more points, or narrower bounds."
            )
        return None

    def improved(self, reach: Float[np.ndarray, "axes 2"]) -> Quadrature | None:
        """A finer and wider quadrature, if the form of this one allows it."""
        if not self._axes or not all(axis.regular or axis.counts for axis in self._axes):
            return None
        lines = [axis.improved(each) for axis, each in zip(self._axes, reach, strict=True)]
        if np.prod([len(nodes) for nodes, _ in lines], dtype=float) * len(lines) > _MOST_ENTRIES:
            return None
        points, weights = product(lines)
        return Quadrature(self._as_points(points), weights)

    def _slab(self, number: int, line: Line) -> Line:
        """The product rule with one axis replaced by `line`, along which it varies slowest."""
        others = [(axis.nodes, axis.weights) for axis in self._axes]
        del others[number]
        points, weights = product([line, *others])
        return np.insert(points[:, 1:], number, points[:, 0], axis=1), weights

    def _as_points(self, points: np.ndarray) -> np.ndarray:
        dtype = int if self._axes and self._like.dtype.kind in "iu" else self._like.dtype
        return points.astype(dtype).reshape(-1, *self._like.shape[1:])


def _axes_of(points: np.ndarray, weights: np.ndarray, bounds: Numbers, is_sum: bool) -> list[_Axis]:
    """The factors of a quadrature that is a product of rules on the line. Other ones have none."""
    axes, size = [], 1
    for column, (lower, upper) in zip(points.T, bounds.T.tolist(), strict=True):
        nodes, positions = np.unique(column, return_inverse=True)
        size *= len(nodes)
        if lower == upper or size > len(points):
            return []
        if not is_sum:
            shares = np.bincount(positions, weights) / weights.sum()
            axes.append(_continuous_axis(nodes, shares * (upper - lower), lower, upper))
        elif nodes[0] >= 0 and nodes[0] % 1 == 0 and np.all(np.diff(nodes) == 1):
            axes.append(
                _Axis(nodes, np.ones_like(nodes), (nodes[0] - 0.5, nodes[-1] + 0.5), counts=True)
            )
        else:
            return []
    return axes if size == len(points) else []


def _continuous_axis(nodes: np.ndarray, weights: np.ndarray, lower: float, upper: float) -> _Axis:
    # Weights that are lengths tile the interval, with each node on or near its own tile.
    drift = lower + np.cumsum(weights) - weights / 2 - nodes
    if np.all(np.abs(drift) <= 0.6 * weights):
        return _Axis(nodes, weights, (lower, upper), regular=True)
    gaps = np.gradient(nodes)
    return _Axis(nodes, gaps, (nodes[0] - gaps[0] / 2, nodes[-1] + gaps[-1] / 2))


def _log_sum(masses: np.ndarray, axis: int | None = None) -> np.ndarray:
    # SciPy's `logsumexp` is several times slower, and a search calls this thousands of times.
    peak = np.maximum(masses.max(axis, keepdims=True), -1e300)
    return np.log(np.exp(masses - peak).sum(axis)) + peak.squeeze(axis)
