"""What a solver cannot see of why it failed: a start far from the data, or a constant column."""

import numpy as np

from .._core.types import Vector
from .._scoring.density import ColumnFlags, Columns, Density

# The share of E[(∂ℓ)²] that is the same on all rows. A normal law has it one spread from the data.
_OFF_CENTRE = 0.5
# E[(∂ℓ)²] var(x) is about 1 for a right model. A normal law 10 times too wide or narrow has these.
_TOO_WIDE, _TOO_NARROW = 1e-4, 1e4
_MOST_ROWS, _MOST_SHOWN = 256, 6
# A density has narrowed if its curvature has grown by this many e-folds.
_NARROWED = 3
# Each parameter that might have narrowed it costs an evaluation.
_MOST_SUSPECTS = 500


def columns_on_lines(density: Density) -> tuple[ColumnFlags, ColumnFlags]:
    """The continuous columns whose domain is the whole line, and those on a half-line."""
    is_free = density.by_column(lambda part: part.declared.domain is None)
    known = density.is_continuous & density.knows_domain
    return known & is_free, known & (np.isfinite(density.lower) != np.isfinite(density.upper))


@np.errstate(all="ignore")
def far_start(density: Density) -> str | None:
    """Where the data lie, if the density is somewhere else."""
    on_line, _ = columns_on_lines(density)
    rows = np.arange(len(density.table))[:: len(density.table) // _MOST_ROWS + 1]
    points, spreads = density.table[rows], density.table.std(0)
    values, grads = density.evaluate(points, rows)
    # For a right model E[w ∂ℓ + w′] = 0, with any weight w that is 0 at the bounds.
    has_lower, has_upper = np.isfinite(density.lower), np.isfinite(density.upper)
    above = np.where(has_lower, points - density.lower, 1)
    below = np.where(has_upper, density.upper - points, 1)
    pulls = above * below * grads + has_lower * below - has_upper * above
    is_finite = np.isfinite(values) & np.isfinite(pulls).all(1)
    if is_finite.mean() > 0.5:
        power = np.mean(pulls[is_finite] ** 2, 0)
        steepness = power * spreads**2
        is_far = pulls[is_finite].mean(0) ** 2 > _OFF_CENTRE * power
        is_far |= on_line & (power > 0) & ((steepness < _TOO_WIDE) | (steepness > _TOO_NARROW))
    else:
        # A density that is nowhere finite is invalid, rather than far away.
        standard = (points - points.mean(0)) / np.where(spreads > 0, spreads, 1)
        there = np.where(on_line, standard, points)
        is_far = np.isfinite(density.evaluate(there, rows)[0]).all()
    is_judged = on_line | (density.is_continuous & (has_lower | has_upper))
    if not len(columns := np.flatnonzero(is_far & is_judged & (spreads > 0))):
        return None

    def listed(numbers: Vector) -> str:
        return ", ".join(f"{number:.6g}" for number in numbers[columns[:_MOST_SHOWN]])

    return (
        f"the start is far from the data: the values in {density.describe(columns)} have location "
        f"(mean) {listed(density.table.mean(0))} and scale (standard deviation) {listed(spreads)}. "
        "Start from those"
    )


@np.errstate(all="ignore")
def constant_columns(density: Density, message: str) -> str | None:
    """The `message` of a failure at these parameters, put right if a column has only one value."""
    is_constant = (np.ptp(density.table, axis=0) == 0) & (density.orders >= 2)
    if len(density.table) < 2 or not len(columns := np.flatnonzero(is_constant)):
        return None
    fact = f"the values in {density.describe(columns)} are constant"
    along = ""
    if density.degree <= 2 and density.parameters:
        if not len(narrowing := _narrowing(density, density.parameters.start, columns)):
            return f"{message}. Note that {fact}"
        along = f", along {density.parameters.describe(narrowing)}"
    return (
        f"{fact}, so there is no finite estimate: the score falls without limit as the density "
        f"narrows onto them{along}. Drop what is constant, freeze its scale, or add a `penalty`"
    )


def _narrowing(density: Density, start: Vector, columns: Columns) -> Columns:
    """The parameters that have made a quadratic log-density far more curved in these columns."""
    at, step = density.vector, np.zeros(density.table.shape[1])
    step[columns] = 1 + np.abs(density.table[0, columns])

    def log_curvatures(at: Vector) -> Vector:
        grads = density.at(at).evaluate(density.table[0] + np.array([step, -step]))[1]
        return np.log(np.abs(grads[0] - grads[1])[columns])

    suspects, now = np.argsort(-np.abs(at - start))[:_MOST_SUSPECTS], log_curvatures(at)
    undone = (np.where(np.arange(len(at)) == entry, start, at) for entry in suspects)
    return np.sort(suspects[[np.any(now - log_curvatures(v) > _NARROWED) for v in undone]])
