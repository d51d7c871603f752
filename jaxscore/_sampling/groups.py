"""Covariances from few rows, and the groups that rows fall into."""

import heapq

import numpy as np
from jaxtyping import Float, Int

from .._domains.charts import Table

Index = Int[np.ndarray, " rows"]
# A square root of a covariance: a matrix whose columns are axes, or a vector if it is diagonal.
Factor = Float[np.ndarray, "..."]
# Beyond this, a few hundred particles say little about correlations, and products dominate a move.
MOST_DENSE = 256
_SHRINKAGES = np.array([1e-12, 1e-9, 1e-6, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.6, 1])
_LEAST_GROUP = 6
# Ashman's D for the two halves of a normal law is 2.65, and for those of a uniform one 3.46.
_APART, _CHANCE = 3.2, 8
_MOST_AXES_TRIED = 32


def spreads(table: Table) -> Float[np.ndarray, " columns"]:
    """Standard deviations, with 1 for a column that does not vary."""
    found = table.std(0)
    return np.where(found > 1e-12 * np.abs(table).max(0, initial=0), found, 1)


def covariance_factor(centred: Table, floor: Float[np.ndarray, " columns"] | float = 0) -> Factor:
    """Correlations shrink by as much as best predicts one half of the rows from the other.

    A fixed shrinkage would ruin the thin directions of an ill-conditioned law.
    """
    count, size = centred.shape
    scales = np.maximum(np.sqrt(np.mean(centred**2, 0)), floor)
    scales = np.where(scales > 0, scales, 1)
    if size > MOST_DENSE:
        return scales
    if count < _LEAST_GROUP or size < 2:
        return np.diag(scales)

    def spectrum(rows: Table) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = np.linalg.eigh(rows.T @ rows / len(rows))
        return np.outer(1 - _SHRINKAGES, np.maximum(values, 0)) + _SHRINKAGES[:, None], vectors

    standard = centred / scales
    variances, vectors = spectrum(standard[: count // 2])
    held_out = np.mean((standard[count // 2 :] @ vectors) ** 2, 0)
    best = np.argmin(np.sum(np.log(variances) + held_out / variances, 1))
    # A column that is held at its floor has no correlations to trust.
    best = best if np.all(np.mean(standard**2, 0) > 0.99) else max(best, len(_SHRINKAGES) - 3)
    variances, vectors = spectrum(standard)
    return scales[:, None] * vectors * np.sqrt(variances[best])


def find_groups(table: Table, most: int) -> list[Index]:
    """Split the rows in two, again and again, where the two sides lie furthest apart."""
    whole, queue, done = np.arange(len(table)), [], []

    def offer(rows: Index) -> None:
        distance, side = _best_split(table[rows])
        if distance > _APART:
            heapq.heappush(queue, (-distance, int(rows[0]), rows[side], rows[~side]))
        else:
            done.append(rows)

    offer(whole)
    while queue and len(queue) + len(done) < most:
        for rows in heapq.heappop(queue)[2:]:
            offer(rows)
    return done + [np.sort(np.concatenate(entry[2:])) for entry in queue]


def in_bands(
    groups: list[Index], levels: Float[np.ndarray, " rows"], size: int, most: int
) -> list[Index]:
    """Halve groups by their log-densities, the `levels`, while those vary far more than a normal's.

    A funnel or a heavy tail has many scales, and each band then has about one.
    """

    def spread(rows: Index) -> float:
        if len(rows) < 8 * _LEAST_GROUP or not np.isfinite(levels[rows]).all():
            return 0
        # The range counts too, because a few far rows can set the width of a component.
        bulk = np.subtract(*np.quantile(levels[rows], [0.95, 0.05]))
        return max(bulk / 3.3, np.ptp(levels[rows]) / (5 + np.log2(size)))

    groups = sorted(groups, key=spread)
    # A normal's log-density has the variance size/2.
    while len(groups) < most and spread(groups[-1]) > 1 + 1.3 * (size / 2) ** 0.5:
        rows = groups.pop()
        is_low = levels[rows] < np.mean(np.quantile(levels[rows], [0.05, 0.95]))
        if min(is_low.sum(), (~is_low).sum()) < 2 * _LEAST_GROUP:
            is_low = levels[rows] < np.median(levels[rows])
        if not is_low.any():
            return [*groups, rows]
        groups = sorted([*groups, rows[is_low], rows[~is_low]], key=spread)
    return groups


def _best_split(table: Table) -> tuple[float, np.ndarray]:
    """The best cut across a column, a principal axis or the line to the furthest row."""
    count = len(table)
    if count < 2 * _LEAST_GROUP:
        return 0, np.zeros(count, bool)
    standard = (table - table.mean(0)) / spreads(table)
    axes = standard[np.argsort(-np.sum(standard**2, 1))[:4]].T
    for _ in range(6):
        axes = np.linalg.qr(standard.T @ (standard @ axes))[0]
    furthest = standard[np.argmax(np.sum(standard**2, 1))]
    columns = standard[:, _have_many_values(standard)][:, :_MOST_AXES_TRIED]
    views = np.column_stack([standard @ axes, standard @ furthest, columns])
    distances, cuts, _ = _cuts(views)
    best = np.argmax(distances)
    return float(distances[best]), views[:, best] <= cuts[best]


def mirrors_of(table: Table) -> tuple[Index, Float[np.ndarray, " mirrors"]]:
    """The columns that each have two modes, and the point half-way between them."""
    if len(table) < 2 * _LEAST_GROUP or table.shape[1] < 2:
        return np.zeros(0, int), np.zeros(0)
    centre = table.mean(0)
    distances, _, middles = _cuts(table - centre)
    columns = np.flatnonzero(distances > _APART)
    return columns, (centre + middles)[columns]


def _have_many_values(table: Table) -> np.ndarray:
    """A column with few values always has gaps, which the reference law of a site allows for."""
    return np.mean(np.diff(np.sort(table, 0), axis=0) > 0, 0) > 0.1


def _cuts(views: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each column's best cut: Ashman's D, the last value below it, and the sides' midpoint."""
    count = len(views)
    ordered, left = np.sort(views, 0), np.arange(1, count)[:, None]
    sums, squares = np.cumsum(ordered, 0), np.cumsum(ordered**2, 0)
    means = sums[:-1] / left, (sums[-1] - sums[:-1]) / (count - left)
    variances = squares[:-1] / left + (squares[-1] - squares[:-1]) / (count - left)
    within = np.maximum(variances - means[0] ** 2 - means[1] ** 2, 0) / 2
    distances = (means[1] - means[0]) / np.sqrt(within + 1e-6 * views.var(0) + 1e-300)
    # A tail has a large D too, but no room between itself and the rest.
    steps, smaller = np.diff(ordered, axis=0), np.minimum(left, count - left)
    allowed = (smaller >= _LEAST_GROUP) & ((steps > np.sqrt(within)) | (smaller > count / 5))
    distances = np.where(allowed & (steps > 0), distances, 0)
    best = np.argmax(distances, 0), np.arange(views.shape[1])
    # Among few rows a large D comes by chance.
    return (
        distances[best] / (1 + _CHANCE / count**0.75),
        ordered[best],
        (means[0][best] + means[1][best]) / 2,
    )
