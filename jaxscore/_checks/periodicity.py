"""Whether a density on a `Circle` repeats, as that of an angle or a time of day must."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Array, PyTree

from .._domains.named import alias, each_domain, ravel_point
from .._scoring.density import Density, Table
from .findings import Finding, Severity
from .weight import weights

# In nats. A smaller mismatch biases no fit, and a wrapped normal law's few terms leave one.
_MISMATCH = 1e-3
_ROWS = 32
# Angles in radians stay within the first, and degrees, hours, months and days within the second.
_RADIANS, _OTHER_UNITS = 3 * np.pi, 366


def turned(density: Density, points: Table, turns: Table) -> Table:
    """The same points, with each declared angle moved by whole `turns`."""
    if not any(domain._is_periodic for domain in each_domain(density.domain)):
        return points

    def of_point(_: PyTree, row: Array, turns: Array) -> Array:
        return ravel_point(alias(density.domain, density.point(row), turns))[0]

    turns = np.broadcast_to(turns, points.shape).astype(float)
    found = density.for_points("turned", of_point)((), points, turns)
    return np.where(np.isclose(found, points), points, found)


def check_turns(density: Density) -> Iterator[Finding]:
    """Rows in another unit go round a circle of radians many times, and seem uniform on it."""
    is_angle = density.by_column(lambda part: bool(part.domain and part.domain._is_periodic))
    columns = np.flatnonzero(is_angle & (density.upper == 2 * np.pi))
    table = density.table[:, columns]
    # Radians with whole turns added keep their direction. This is Rayleigh's statistic.
    keeps = (len(table) * np.abs(np.exp(1j * table).mean(0)) ** 2 > 10) & (table.std(0) > np.pi)
    sizes, is_whole = np.abs(table).max(0), np.all(table % 1 == 0, 0)
    if (found := (sizes > _RADIANS) & (sizes <= _OTHER_UNITS) & (is_whole | ~keeps)).any():
        yield Finding(
            f"The angles in {density.describe(columns[found])} reach {sizes[found].max():.4g}, but "
            "the `Circle` has the period 2π. If they are degrees, convert them with `np.radians`, "
            "and hours with `2 * np.pi / 24`. If they are radians, pass `x % (2 * np.pi)`."
        )


def check_periodicity(density: Density) -> Iterator[Finding]:
    """The log-density, and any rule's weight, must be the same a whole turn away."""
    rows, rng = np.arange(_ROWS) % len(density.table), np.random.default_rng(0)
    points = density.table[rows]
    # Each angle turns on its own, since a density of their differences would pass a common turn.
    others = turned(density, points, rng.integers(-1, 2, points.shape))
    if others is points:
        return
    values, grads = density.evaluate(points, rows)
    moved, slopes = density.evaluate(others, rows)
    if not (values.any() or moved.any()):  # A `from_gradient` model has only its slopes to compare.
        values, moved = grads.sum(1), slopes.sum(1)
    sizes = np.abs(values) + np.abs(np.nan_to_num(grads) * others).sum(1)
    tolerance = _MISMATCH + 100 * np.finfo(density.dtype).eps * sizes
    if (differs := np.isfinite(values) & ~(np.abs(moved - values) <= tolerance)).any():
        # Blame the columns that turned in most of the rows that differ.
        shares, change = (others != points)[differs].mean(0), np.abs(moved - values)[differs].max()
        names = density.describe(np.flatnonzero(shares == shares.max()))
        yield Finding(
            f"The log-density is not periodic in {names}: a turn changes it by {change:.3g}, so "
            "it is no density on the `Circle`. Write it in sines and cosines of whole multiples of "
            "the angle, and check `period`: it is 2π by default, and 360 for degrees.",
            Severity.ERROR,
        )
    directions = rng.normal(size=points.shape) * (others != points)
    here, there = (weights(density, each, directions) for each in (points, others))
    if not np.allclose(here, there, 1e-2, 1e-4, True):
        yield Finding(
            "The rule's `weight` is not periodic, so it leaves a boundary term on the `Circle`. "
            "Write it in sines and cosines of the angle, or leave it out.",
            Severity.ERROR,
        )
