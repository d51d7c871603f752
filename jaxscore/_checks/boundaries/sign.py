"""Whether the rows all have one sign, though the model puts many on the other side of 0."""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from ..._compiler.inspection import has_sinusoids
from ..._core.types import Vector
from ..._scoring.density import Density, Table
from ..findings import Finding
from ..weight import axis, weights

# The model's share of the rows beyond 0, and their number, that chance does not explain.
_SHARE, _FEWEST = 0.07, 7
# A boundary where the rule keeps less than this share of its weight adds little bias.
_WEIGHT = 1 / 4
# In standard deviations: how far the model's mean on the rows' side of 0 may be from theirs.
_MISFIT = 0.4
# A column with so few values holds ratings or scores.
_MOST_LEVELS = 32
_MOST_COLUMNS, _ROWS, _GRID = 16, 8, 32


def check_sign(density: Density, draws: Table | None = None) -> Iterator[Finding]:
    """An undeclared boundary, which is most often at 0, biases a rule and lets `draws` past it."""
    table, is_solid = density.table, ~density.by_column(lambda part: part.is_on_surface)
    watched = density.orders >= 2 if draws is None else density.is_continuous.copy()
    watched &= density.knows_domain & is_solid & (density.lower < 0) & (density.upper > 0)
    has_one_sign = (table.min(0) >= 0) | (table.max(0) <= 0)
    watched &= has_one_sign & (np.abs(table).min(0) < table.std(0))
    if watched.any() and density.degree == 2:
        # Least squares, and a Gaussian graph of ratings or counts, need no density at the rows.
        levels = 1 + np.count_nonzero(np.diff(np.sort(table, 0), axis=0), 0)
        watched &= np.any(table % 1 != 0, 0) & (levels > min(_MOST_LEVELS, len(table) / 4))
        inputs = [*density.estimated, *density.variables(watched)]
        fits_only_means = draws is None and density.degree_in(inputs) == 2
        watched &= density.guide.rows.covariates is None and not fits_only_means
    if not watched.any() or has_sinusoids(density.program, density.variables(watched)):
        return
    # The columns that lie nearest to 0 for their spread are the likeliest.
    columns = np.flatnonzero(watched)
    distances = np.abs(table.mean(0)[columns] / table.std(0)[columns])
    least, found = max(_SHARE, (_FEWEST + np.log(table.shape[1])) / len(table)), []
    for distance, column in sorted(zip(distances, columns.tolist(), strict=True))[:_MOST_COLUMNS]:
        values = table[:, column]
        places, masses = _law(density, column) if draws is None else (draws[:, column], 1)
        within = masses * (places * values.sum() >= 0)
        # A law that is too wide or off centre says nothing of rows that keep away from 0.
        misfit = abs(within @ places - values.mean() * within.sum()) / values.std()
        is_off = density.degree > 1 and misfit > _MISFIT * within.sum() and ndtr(-distance) < least
        if within.mean() < (1 - least) * np.mean(masses) and not is_off:
            found += [column] * (draws is not None or _has_weight(density, column))
    if found:
        remedy = (
            "The rule is biased at a boundary that it has not been told of. Use "
            "`Hyvarinen(Positive())`, or `Hyvarinen(Interval(lower, upper))` with the true bounds."
            if draws is None
            else "If its support ends there, pass `domain=Positive()`, or an `Interval`."
        )
        yield Finding(
            f"The values in {density.describe(sorted(found))} pile up at an edge: none is beyond "
            f"0, where the model puts many. {remedy}"
        )


def _law(density: Density, column: int) -> tuple[Vector, Vector]:
    """A grid about 0, and the column's masses on it given the rest of a row, over some rows."""
    rows = np.linspace(0, len(density.table) - 1, _ROWS).astype(int)
    # No point of the grid is at 0 itself, where a model may have a pole.
    grid = np.quantile(np.abs(density.table[:, column]), 0.99) * np.linspace(-1, 1, _GRID)
    points = np.repeat(density.table[rows], _GRID, 0)
    points[:, column] = np.tile(grid, _ROWS)
    logs = density.evaluate(points, np.repeat(rows, _GRID))[0]
    logs = np.where(np.isfinite(logs) & density.contains(points), logs, -np.inf).reshape(_ROWS, -1)
    masses = np.exp(logs - logs.max(1, keepdims=True))
    return grid, np.nan_to_num(masses / masses.sum(1, keepdims=True)).mean(0)


def _has_weight(density: Density, column: int) -> bool:
    """Compare the rule's weight at the row nearest to 0 with that from there to the median."""
    order = np.argsort(np.abs(density.table[:, column]))
    points = density.table[order[np.linspace(0, len(order) // 2, 16).astype(int)]]
    found = weights(density, points, axis(density, column))
    return bool(found[0] > _WEIGHT * found.max())
