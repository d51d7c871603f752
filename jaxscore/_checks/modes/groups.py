"""Cluster rows, by cutting across their columns and principal axes.

`find_groups` cuts wherever the two sides are far apart for their spreads, which suits a mixture.
`separations` keeps to cuts through nearly empty space, which a local rule cannot see across.
"""

import heapq
from collections.abc import Iterator

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.spatial
from jaxtyping import Bool, Float

from ..._scoring.density import Columns, RowNumbers, Table

Side = Bool[np.ndarray, " rows"]

# More principal axes, or more columns, would find fainter groups and slow every fit.
_AXES, _MOST_COLUMNS = 8, 64
_LEAST_GROUP = 6
# Ashman's D for the two halves of a normal law is 2.65, and for those of a uniform one 3.46.
_APART, _CHANCE = 3.2, 8
# The middle 98% of the rows along an axis fill this many bins, which are added up in windows.
_BINS, _WINDOWS = 48, (4, 8, 16)
# A valley holds less than this share of the lower peak beside it. The rows within it are what a
# local rule weighs the sides by, so a shallow one with many rows is no obstacle, and a deep one is.
_SHALLOW, _FEW_ROWS, _DEEP = 0.2, 30, 0.02
# Chance cuts a line of n rows in two in proportion to n/2ᵏ, if each has k neighbours. So a row
# has one more for each so many rows. The search is of no more than the last number.
_NEIGHBOURS, _ROWS_PER_NEIGHBOUR, _MOST_LINKED = 16, 125, 1000
# A smaller group is a matter of outliers, and not of weights.
_LEAST_SHARE = 0.02


def spreads(table: Table) -> Float[np.ndarray, " columns"]:
    """Standard deviations, with 1 for a column that does not vary."""
    found = table.std(0)
    return np.where(found > 1e-12 * np.abs(table).max(0, initial=0), found, 1)


def find_groups(table: Table, most: int) -> list[RowNumbers]:
    """Split the rows in two, again and again, where the two sides lie furthest apart."""
    queue, done = [], []

    def offer(rows: RowNumbers) -> None:
        if len(rows) >= 2 * _LEAST_GROUP and (views := np.hstack(_views(table[rows]))).size:
            distances, cuts, _ = _best_cuts(views)
            if distances[best := np.argmax(distances)] > _APART:
                side = views[:, best] <= cuts[best]
                return heapq.heappush(queue, (-distances[best], rows[0], rows[side], rows[~side]))
        done.append(rows)

    offer(np.arange(len(table)))
    while queue and len(queue) + len(done) < most:
        for rows in heapq.heappop(queue)[2:]:
            offer(rows)
    return done + [np.sort(np.concatenate(entry[2:])) for entry in queue]


def bimodal_columns(table: Table) -> tuple[Columns, Float[np.ndarray, " chosen"]]:
    """The columns that each have two modes, and the point half-way between them."""
    if len(table) < 2 * _LEAST_GROUP or table.shape[1] < 2:
        return np.zeros(0, int), np.zeros(0)
    centre = table.mean(0)
    distances, _, middles = _best_cuts(table - centre)
    columns = np.flatnonzero(distances > _APART)
    return columns, (centre + middles)[columns]


def separations(table: Table, rows_each: float) -> Iterator[Side]:
    """Ways to split the rows across a gap. Each stands for `rows_each` rows of the whole data."""
    if len(table) <= 2 * _NEIGHBOURS or not np.ptp(table, axis=0).any():
        return
    columns, principal, _ = _views(table)
    for line in [*columns.T, *principal.T] if table.shape[1] > 1 else principal.T:
        if (cut := _valley(line, rows_each)) is not None:
            yield line > cut
    # Groups that no plane parts, such as one ring within another.
    if principal.size and (side := _island(principal)) is not None:
        yield side


def _views(table: Table) -> tuple[Table, Table, Table]:
    """The standardised rows along their columns, their principal axes, and the furthest of them."""
    standard = reduced = (table - table.mean(0)) / spreads(table)
    basis = furthest = standard[np.argsort(-np.sum(standard**2, 1))[:_AXES]].T
    if standard.shape[1] > _AXES:
        # A few powers find the axes that stand out, in a time that is linear in the width.
        for _ in range(6):
            basis = np.linalg.qr(standard.T @ (standard @ basis))[0]
        reduced = standard @ basis
    principal = reduced @ np.linalg.eigh(reduced.T @ reduced)[1][:, ::-1]
    # A column with few values always has gaps. Collinear ones leave an axis of only rounding.
    has_many = np.mean(np.diff(np.sort(standard[:_MOST_LINKED], 0), axis=0) != 0, 0) > 0.1
    columns, varies = standard[:, has_many][:, :_MOST_COLUMNS], principal.std(0) > 1e-6
    return columns, principal[:, varies], standard @ furthest[:, : int(varies.any())]


def _best_cuts(views: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
    discounted = distances[best] / (1 + _CHANCE / count**0.75)
    return discounted, ordered[best], (means[0][best] + means[1][best]) / 2


def _valley(line: Float[np.ndarray, " rows"], rows_each: float) -> float | None:
    low, high = np.quantile(line, [_LEAST_SHARE / 2, 1 - _LEAST_SHARE / 2])
    if not high - low > np.sqrt(np.finfo(float).eps):
        return None
    counts, edges = np.histogram(line, _BINS, (low, high))
    for width in _WINDOWS:
        sums = np.convolve(counts, np.ones(width), "valid")
        peaks = np.minimum(np.maximum.accumulate(sums), np.maximum.accumulate(sums[::-1])[::-1])
        # About the most that a Poisson count's mean could be.
        depths = (sums + 2 * np.sqrt(sums) + 3) / np.maximum(peaks, 1)
        limits = np.where(sums * rows_each < _FEW_ROWS, _SHALLOW, _DEEP)
        if len(found := np.flatnonzero((depths < limits) & (peaks > _LEAST_SHARE * len(line)))):
            # The middle of the first stretch that is deepest.
            deepest = found[depths[found] == depths[found].min()]
            run = deepest[deepest - deepest[0] == np.arange(len(deepest))]
            return float(edges[run[0]] + edges[run[-1] + width]) / 2
    return None


def _island(points: Table) -> Side | None:
    """One part of the graph that links each row to its nearest, if it has several large ones."""
    chosen = np.random.default_rng(0).permutation(len(points))[:_MOST_LINKED]
    tree, count = scipy.spatial.KDTree(points[chosen]), len(chosen)
    each = 1 + _NEIGHBOURS + count // _ROWS_PER_NEIGHBOUR  # The nearest is the row itself.
    others = np.ravel(tree.query(points[chosen], each)[1])
    links = np.ones(len(others)), (np.repeat(np.arange(count), each), others)
    graph = scipy.sparse.coo_array(links, shape=(count, count))
    labels = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    sizes = np.bincount(labels)
    if count - sizes.max() < _LEAST_SHARE * count:
        return None
    return labels[tree.query(points)[1]] == np.argmax(sizes)
