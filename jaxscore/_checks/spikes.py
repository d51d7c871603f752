"""Whether the density has spikes on the rows, where a second-order score falls without limit."""

from collections.abc import Iterator

import jax
import numpy as np

from .._scoring.density import RowNumbers, Table, as_table, from_table
from .findings import Finding, Fit, Severity
from .modes.groups import spreads
from .weight import is_unweighted

# Finding each row's nearest neighbour takes the square of this.
_MOST_FOR_NEIGHBOURS = 5000
# A multiple of a Gaussian's score, −½ Σ 1/variance, that no density as wide as the data reaches.
_SUSPECT = 10
# A density has collapsed if this few rows make this share of its gain.
_FEW_ROWS, _SHARE = 10, 0.9


def check_collapse(fit: Fit) -> Iterator[Finding]:
    """A density that can narrow freely scores best, without limit, with a spike on one row."""
    density, problem = fit.density, fit.problem
    columns = np.flatnonzero(density.orders >= 2)
    if not len(columns) or density.degree <= 2 or density.guide.total < 2 * _FEW_ROWS:
        return
    # Only a suspect score is worth a pass over the rows.
    low, high = np.quantile(density.table[:, columns], [0.25, 0.75], 0)
    if fit.may_be_undertrained or not fit.mean_score < -_SUSPECT / 2 * np.sum((high - low) ** -2.0):
        return
    if not (density.knows_domain[columns].all() and is_unweighted(density, columns)):
        return
    scores = problem.scorer.over_pieces(density.params(), problem.rows, problem.key, each=True)
    gains = np.sort(np.maximum(-scores[problem.rows.used()], 0))
    if gains[-min(len(gains) // 10, _FEW_ROWS) :].sum() > _SHARE * gains.sum():
        yield Finding(
            "The density collapsed to a spike on a few rows, where the score falls without limit. "
            "Start from the data's own location and scale, or bound the scale from below.",
            Severity.ERROR,
        )


def check_overfitting(fit: Fit) -> Iterator[Finding]:
    """Score points partway to each row's nearest neighbour, which stand in for held-out data."""
    density, rows, moves = fit.density, fit.problem.rows, fit.density.orders >= 2
    # With many more rows than parameters, a model cannot give each its own spike.
    most = min(len(density.vector) * (10 if rows.covariates is None else 1), _MOST_FOR_NEIGHBOURS)
    if fit.is_validated or not moves.any() or rows.size > most or rows.is_large:
        return
    if not (fit.mean_score < 0 and density.degree > 2 and rows.size > _FEW_ROWS):
        return
    rows = rows.loaded()
    points, rng, scores = as_table(rows.data), np.random.default_rng(0), []
    steps = (points[_nearest_others(points)] - points) * moves
    for _ in range(3):
        moved = density.on_surfaces(points + rng.uniform(0.2, 0.8, (rows.size, 1)) * steps)
        moved = np.where(density.contains(moved)[:, None] & moves, moved, points)
        data = jax.tree.map(_like, from_table(moved, rows.data), rows.data)
        scores.append(fit.rescore(rows._replace(data=data)))
    if np.median(scores) > fit.mean_score / 2:
        yield Finding(
            f"The score is running away: it is {fit.mean_score:.4g} on the {rows.num_used()} "
            f"training rows, and {np.median(scores):.4g} just beside them. The model is "
            "overfitting, with spikes on the rows. Pass `validation=0.2` to stop early, or use a "
            "smaller model."
        )


def _like(moved: np.ndarray, given: np.ndarray) -> np.ndarray:
    """In the type that was given, unless that would undo the move."""
    keeps = given.dtype.kind == "f" or np.array_equal(moved, given)
    return moved.astype(given.dtype) if keeps else moved


def _nearest_others(points: Table) -> RowNumbers:
    scaled = (points - points.mean(0)) / spreads(points)
    squares, found = np.sum(scaled**2, 1), []
    for start in range(0, len(points), 256):
        own = squares[start : start + 256, None]
        distances = own + squares - 2 * scaled[start : start + 256] @ scaled.T
        found.append(np.where(distances > 1e-13 * own, distances, np.inf).argmin(1))
    return np.concatenate(found)
