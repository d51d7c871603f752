"""Whether the density repeats, as that of an angle or a time of day must."""

import math

import numpy as np

from .._domains.named import alias, each_domain, ravel_point
from .probe import Probe
from .sample import Table

# In nats. A smaller mismatch biases no fit, and a wrapped normal law's few terms leave one.
_MISMATCH = 1e-3
_ROWS = 32
_USUAL_PERIODS = (2 * math.pi, math.pi, 1, 2, 7, 12, 24, 52, 60, 168, 180, 360, 365.25, 1440, 86400)


def turned(probe: Probe, points: Table, turns: Table) -> Table:
    """The same points, with each declared angle moved by whole `turns`."""
    domain = probe.rule.domain
    if not any(part._is_periodic for part in each_domain(domain)):
        return points
    moved = probe.for_points(lambda _, v, t: ravel_point(alias(domain, probe.point(v), t))[0])
    found = moved((), points, np.broadcast_to(turns, points.shape).astype(float))
    return np.where(np.isclose(found, points), points, found)


def check_periodicity(probe: Probe) -> None:
    rows, rng = np.arange(_ROWS) % len(probe.table), np.random.default_rng(0)
    points, at = probe.table[rows], probe.problem.parameters.nudged()
    # Each angle turns on its own, since a density of their differences would pass a common turn.
    others = turned(probe, points, rng.integers(-1, 2, points.shape))
    if others is points:
        return
    values, grads = probe.evaluate(at, points, rows)
    moved, slopes = probe.evaluate(at, others, rows)
    if not (values.any() or moved.any()):  # A `from_gradient` model has only its slopes to compare.
        values, moved = grads.sum(1), slopes.sum(1)
    sizes = np.abs(values) + np.abs(grads * others).sum(1)
    differs = ~(np.abs(moved - values) <= _MISMATCH + 100 * np.finfo(probe.dtype).eps * sizes)
    if differs.any():
        # Blame the columns that turned in most of the rows that differ.
        shares, change = (others != points)[differs].mean(0), np.abs(moved - values)[differs].max()
        names = probe.describe(np.flatnonzero(shares == shares.max()))
        raise ValueError(
            f"The log-density is not periodic in {names}: a turn changes it by {change:.3g}, so "
            "it is no density on the `Circle`. Write it in sines and cosines of whole multiples of "
            "the angle, and check `period`: it is 2π by default, and 360 for degrees."
        )
    directions = rng.normal(size=points.shape) * (others != points)
    here, there = (probe.weights(each, directions) for each in (points, others))
    if not np.allclose(here, there, 1e-2, 1e-4, True):
        raise ValueError(
            "The rule's `weight` is not periodic, so it leaves a boundary term on the `Circle`. "
            "Write it in sines and cosines of the angle, or leave it out."
        )


def seems_periodic(probe: Probe, column: int) -> bool:
    """Whether the model has one of the usual periods in a column, which then has no edge."""
    span = np.ptp(probe.table[:, column])
    periods = [p for p in (*_USUAL_PERIODS, math.ceil(span)) if p >= 0.999 * span > 0]
    # The second shift is no period, and shows how much the gradient usually changes.
    shifts = np.array([0, 0.382 * span, *periods])
    rows = np.tile(np.arange(4) % len(probe.table), len(shifts))
    points = probe.table[rows]
    points[:, column] += np.repeat(shifts, 4)
    grads = probe.evaluate(probe.problem.parameters.nudged(), points, rows)[1][:, column]
    changes = np.abs(grads.reshape(-1, 4)[1:] - grads[:4]).max(1)
    return bool(np.any(changes[1:] < 1e-3 * changes[0]))
