"""A second start for a solve that failed, found by carrying the data to the first and back.

Zeros and ones suit standardised data. So the model is fitted to those, and its minimum is followed
while the data regain first their scale and then their location.
"""

import dataclasses

import jax
import numpy as np

from .._checks.probe import Probe
from .._checks.start import columns_on_lines
from .._core.types import Vector
from .._scoring.objective import Objective
from .._solvers.continuation import follow, minimum_from
from .._solvers.curvature import FEW_PARAMETERS

# The path only has to end near the minimum, so it is followed on at most this many rows.
_MOST_ROWS = 5000
# Data within this many spreads of 0, and this many e-folds of spread 1, are as good as standard.
_NEARLY_STANDARD = 0.5
# The interquartile range of a standard normal law.
_NORMAL_RANGE = 1.349


def start_near_data(objective: Objective, probe: Probe) -> Vector | None:
    """None if the data are standard already, or cannot be moved, or the minimum is lost."""
    problem, (on_line, on_half) = objective.problem, columns_on_lines(probe)
    if objective.is_quadratic or len(objective.start) > FEW_PARAMETERS:
        return None
    # A half-line can only be stretched from its end.
    pivot = np.where(on_half, np.where(np.isfinite(probe.lower), probe.lower, probe.upper), 0)
    low, middle, high = np.quantile(probe.table - pivot, [0.25, 0.5, 0.75], 0)
    spread = np.where(high > low, (high - low) / _NORMAL_RANGE, probe.table.std(0))
    scale = np.select([on_line, on_half], [spread, np.abs(middle)], 1.0)
    if not scale.all():
        return None
    centre = np.where(on_line, middle, 0)
    stretches, shifts = np.abs(np.log(scale)).max(), np.abs(centre / scale).max()
    if max(stretches, shifts) < _NEARLY_STANDARD:
        return None

    rows = problem.rows
    if rows.size > _MOST_ROWS:
        chosen = np.random.default_rng(0).permutation(rows.used())[:_MOST_ROWS]
        rows = rows.take(np.sort(chosen))
    rows = rows.loaded()
    leaves, tree = jax.tree.flatten(rows.data)
    ends = np.cumsum([leaf[0].size for leaf in leaves])[:-1]

    def moved(stretched: float, shifted: float) -> Objective:
        factor = scale ** (stretched - 1)
        offset = pivot + shifted * centre - factor * (pivot + centre)
        parts = zip(leaves, np.split(factor, ends), np.split(offset, ends), strict=True)
        data = tree.unflatten(
            np.asarray(leaf, float) * a.reshape(leaf.shape[1:]) + b.reshape(leaf.shape[1:])
            if (a != 1).any() or b.any()
            else leaf
            for leaf, a, b in parts
        )
        there = dataclasses.replace(problem, rows=rows._replace(data=data), held_out=None)
        return Objective(there, objective.dtype)

    at = minimum_from(moved(0, 0), problem.parameters.start)
    at = None if at is None else follow(lambda time: moved(time, 0), at, stretches)
    return None if at is None else follow(lambda time: moved(1, time), at, shifts)
