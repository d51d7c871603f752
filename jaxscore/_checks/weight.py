"""The weight that a rule gives to curvature at a point, measured from the rule's own scores.

It tells a real boundary, surface or kink from one that the rule has weighted away.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._core.types import Vector
from .._domains.named import ravel_point
from .._rules.base import without_noise
from .._rules.guards import guarded
from .._scoring.density import Columns, Density, PerPoint, Table

# Distances from the data's centre, in standard deviations, at which a column is followed outwards.
_DISTANCES = np.append(0, np.geomspace(0.1, 100, 30))


def weights(density: Density, points: Table, directions: Table) -> PerPoint:
    """The weight along each direction v, which is vᵀWv for the Hyvärinen rule.

    It is the change in score when a flat density is given curvature there, and NaN without one.
    """
    unknown = np.full(len(points), np.nan)
    if (rule := density.rule) is None:
        return unknown

    def of_point(_: PyTree, row: Array, direction: Array) -> Array:
        def score(curvature: Array) -> Array:
            def parabola(y: PyTree) -> Array:
                return -curvature * jnp.sum(direction * (ravel_point(y)[0] - row)) ** 2 / 2

            return guarded(without_noise(rule), parabola, density.point(row), jax.random.key(0))

        return jnp.diff(jax.vmap(score)(jnp.arange(2, dtype=row.dtype)))[0]

    measure = density.for_points("weights", of_point)
    try:
        return np.abs(measure((), points, np.broadcast_to(directions, points.shape)))
    except (TypeError, ValueError):
        return unknown  # The rule needs more of a density than a parabola has.


def axis(density: Density, column: int) -> Vector:
    """The direction along one column whose curvature is that of a law of the column's spread."""
    table = density.table
    return (np.arange(table.shape[1]) == column) / (table[:, column].std() or 1)


def is_unbounded(density: Density, column: int, sign: float) -> bool:
    """Whether the support has no end that way along a column.

    A rule with no domain may still weight a boundary away, so its weight must not fall.
    """
    values = sign * density.table[:, column]
    middle = np.argsort(values)[len(values) // 2]
    # The outermost row may lie in a dip of the weight that the other distances would pass over.
    moves = sign * np.sort([*_DISTANCES * (values.std() or 1), values.max() - values[middle]])
    path = np.tile(density.table[middle], (len(moves), 1))
    path[:, column] += np.round(moves) if density.is_discrete[column] else moves
    if not density.contains(path).all():
        return False
    if density.orders[column] < 2:
        return True
    found = weights(density, path, axis(density, column))
    return bool(np.all(found >= 0.9 * np.maximum.accumulate(found)))


def is_unweighted(density: Density, columns: Columns) -> bool:
    """Whether the score is in the plain Hyvärinen rule's units, going by a few columns."""
    points = density.table[:: len(density.table) // 16 + 1]
    axes = (axis(density, column) for column in columns[:4])
    return all(np.allclose(weights(density, points, v), v @ v, 1e-2, 0) for v in axes)
