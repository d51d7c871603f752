"""Whether the rows all have one sign, though the fitted model puts many on the other side of 0."""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from ..._compiler.inspection import has_sinusoids
from ..._scoring.density import Density
from ..findings import Finding
from ..weight import axis, weights

# The model's share of the rows beyond 0, and their number, that chance does not explain.
_SHARE, _FEWEST = 0.07, 7
# A boundary where the rule keeps less than this share of its weight adds little bias.
_WEIGHT = 1 / 4
# In standard deviations: how far the model's mean on the rows' side of 0 may be from theirs.
_MISFIT = 0.4
_MOST_COLUMNS, _ROWS, _GRID = 16, 8, 32


def check_sign(density: Density) -> Iterator[Finding]:
    """The rule is biased at an undeclared boundary, which is most often at 0."""
    table, is_solid = density.table, ~density.by_column(lambda part: part.is_on_surface)
    watched = (density.orders >= 2) & density.knows_domain & is_solid & (np.ptp(table, axis=0) > 0)
    watched &= (density.lower < 0) & (density.upper > 0)
    has_one_sign = (table.min(0) >= 0) | (table.max(0) <= 0)
    watched &= has_one_sign & (np.abs(table).min(0) < table.std(0))
    distances = np.abs(table.mean(0) / table.std(0))
    least = max(_SHARE, (_FEWEST + np.log(table.shape[1])) / len(table))
    if watched.any() and density.degree == 2:
        # Least squares, and a Gaussian graph of ratings or counts, need no density at the rows.
        watched &= (density.guide.rows.covariates is None) & np.any(table % 1 != 0, 0)
    if not watched.any() or has_sinusoids(density.program, density.variables(watched)):
        return
    # The columns that lie nearest to 0 for their spread are the likeliest.
    columns = np.flatnonzero(watched)
    columns = columns[np.argsort(distances[columns])[:_MOST_COLUMNS]]
    shares, misfits = np.array([_beyond_zero(density, column) for column in columns]).T
    # A normal law that is held too wide or off centre says nothing of rows that keep away from 0.
    is_off = (density.degree == 2) & (misfits > _MISFIT) & (ndtr(-distances[columns]) < least)
    found = [c for c in columns[(shares > least) & ~is_off] if _has_weight(density, c)]
    if found:
        yield Finding(
            f"The values in {density.describe(sorted(found))} pile up at an edge: none is beyond "
            "0, where the fitted model puts many. The rule is biased at a boundary that it has not "
            "been told of. Use `Hyvarinen(Positive())`, or `Hyvarinen(Interval(lower, upper))` "
            "with the true bounds."
        )


def _beyond_zero(density: Density, column: int) -> tuple[float, float]:
    """The mass past 0 of the column's law given the rest of a row, and the misfit of the rest."""
    values = density.table[:, column]
    rows = np.linspace(0, len(values) - 1, _ROWS).astype(int)
    # No point of the grid is at 0 itself, where a model may have a pole.
    grid = np.quantile(np.abs(values), 0.99) * np.linspace(-1, 1, _GRID) * np.sign(values.sum())
    points = np.repeat(density.table[rows], _GRID, 0)
    points[:, column] = np.tile(grid, _ROWS)
    logs = density.evaluate(points, np.repeat(rows, _GRID))[0]
    logs = np.where(np.isfinite(logs) & density.contains(points), logs, -np.inf).reshape(_ROWS, -1)
    masses = np.exp(logs - logs.max(1, keepdims=True))
    beyond, within = np.split(np.nan_to_num(masses / masses.sum(1, keepdims=True)).mean(0), 2)
    mean = within @ grid[_GRID // 2 :] / within.sum()
    return beyond.sum(), abs(mean - values.mean()) / values.std()


def _has_weight(density: Density, column: int) -> bool:
    """Compare the rule's weight at the row nearest to 0 with that from there to the median."""
    order = np.argsort(np.abs(density.table[:, column]))
    points = density.table[order[np.linspace(0, len(order) // 2, 16).astype(int)]]
    found = weights(density, points, axis(density, column))
    return bool(found[0] > _WEIGHT * found.max())
