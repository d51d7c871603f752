"""Whether the density has spikes on the rows, where a second-order score falls without limit."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PyTree

from .._core.types import Vector
from .._core.warnings import warn
from .._data.rows import Rows
from .probe import Probe
from .sample import Table, as_table

# Finding each row's nearest neighbour takes the square of this.
_MOST_FOR_NEIGHBOURS = 5000
# Multiples of a Gaussian's score, −½ Σ 1/variance, that no density as wide as the data reaches.
_SUSPECT, _EXTREME = 10, 20
# A density has collapsed if this few rows make this share of its gain.
_FEW_ROWS, _SHARE = 10, 0.9


def has_collapsed(probe: Probe, at: Vector, mean_score: float) -> bool:
    """A density that can narrow freely scores best, without limit, with a spike on one row."""
    problem, columns = probe.problem, np.flatnonzero(probe.orders >= 2)
    if not len(columns) or probe.degree <= 2 or problem.rows.num_used() < 2 * _FEW_ROWS:
        return False
    # Only a suspect score is worth a pass over the rows.
    low, high = np.quantile(probe.table[:, columns], [0.25, 0.75], 0)
    if not mean_score < -_SUSPECT / 2 * np.sum((high - low) ** -2.0):
        return False
    if not (probe.knows_domain[columns].all() and probe.is_unweighted(columns)):
        return False
    params = problem.parameters.combine(problem.parameters.unravel(jnp.asarray(at, probe.dtype)))
    scores = problem.scorer.over_pieces(params, problem.rows, problem.key, each=True)
    gains = np.sort(np.maximum(-scores[problem.rows.used()], 0))
    return bool(gains[-min(len(gains) // 10, _FEW_ROWS) :].sum() > _SHARE * gains.sum())


def check_overfitting(probe: Probe, mean_score: float, rescore: Callable[[Rows], float]) -> None:
    """Points partway to each row's nearest neighbour stand in for held-out data."""
    rows, curved = probe.problem.rows, probe.orders >= 2
    size = probe.problem.parameters.size * (10 if rows.covariates is None else 1)
    if not curved.any() or rows.size > min(size, _MOST_FOR_NEIGHBOURS) or rows.is_large:
        return
    if not (mean_score < 0 and probe.is_flexible):
        return
    rows = rows.loaded()
    points, rng, scores = as_table(rows.data), np.random.default_rng(0), []
    steps = (points[_nearest_others(points)] - points) * curved
    for _ in range(3):
        moved = probe.on_surfaces(points + rng.uniform(0.2, 0.8, (rows.size, 1)) * steps)
        moved = np.where(probe.contains(moved)[:, None] & curved, moved, points)
        scores.append(rescore(rows._replace(data=_as_rows(probe, moved))))
    # Spikes on tight groups of rows pass that test, but nothing honest beats a Gaussian so far.
    is_extreme = probe.knows_domain.all() and rows.covariates is None and 50 * rows.size < size
    if is_extreme:
        precision = np.linalg.pinv(np.atleast_2d(np.cov(points[:, curved].T)), hermitian=True)
        is_extreme = mean_score < -_EXTREME / 2 * np.trace(precision)
    if np.median(scores) > mean_score / 2 or (
        is_extreme and probe.is_unweighted(np.flatnonzero(curved))
    ):
        warn(
            f"The score is running away: it is {mean_score:.4g} on the {rows.num_used()} training "
            f"rows, and {np.median(scores):.4g} just beside them. The model is overfitting, with "
            "spikes on the rows. Pass `validation=0.2` to stop early, or use a smaller model."
        )


def _as_rows(probe: Probe, table: Table) -> PyTree:
    leaves, tree = jax.tree.flatten(probe.problem.rows.data)
    starts = np.cumsum([0, *(leaf.size // len(leaf) for leaf in leaves)])[:-1]
    return tree.unflatten(
        piece.reshape(leaf.shape).astype(
            probe.dtype if probe.orders[start] and leaf.dtype.kind != "f" else leaf.dtype
        )
        for piece, leaf, start in zip(np.split(table, starts[1:], 1), leaves, starts, strict=True)
    )


def _nearest_others(points: Table) -> Int[np.ndarray, " rows"]:
    scaled = (points - points.mean(0)) / np.where(points.std(0) > 0, points.std(0), 1)
    squares, found = np.sum(scaled**2, 1), []
    for start in range(0, len(points), 256):
        own = squares[start : start + 256, None]
        distances = own + squares - 2 * scaled[start : start + 256] @ scaled.T
        found.append(np.where(distances > 1e-13 * own, distances, np.inf).argmin(1))
    return np.concatenate(found)
