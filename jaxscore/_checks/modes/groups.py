"""Find two sets of rows with nearly empty space between them."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.spatial
from jaxtyping import Bool, Float

from ..._scoring.density import Table

Side = Bool[np.ndarray, " rows"]

# More principal axes, or more columns, would find fainter groups and slow every fit.
_AXES, _MOST_COLUMNS = 8, 64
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


def separations(table: Table, rows_each: float) -> Iterator[Side]:
    """Ways to split the rows across a gap. Each stands for `rows_each` rows of the whole data."""
    spread = table.std(0)
    if len(table) <= 2 * _NEIGHBOURS or not spread.any():
        return
    standard = (table - table.mean(0))[:, spread > 0] / spread[spread > 0]
    reduced = _principal_parts(standard)
    lines = [*standard.T[:_MOST_COLUMNS], *(reduced.T if standard.shape[1] > 1 else ())]
    for line in lines:
        if (cut := _valley(line, rows_each)) is not None:
            yield line > cut
    # Groups that no plane parts, such as one ring within another.
    if (side := _island(reduced)) is not None:
        yield side


def _principal_parts(standard: Table) -> Table:
    if standard.shape[1] > _AXES:
        # A few powers find the axes that stand out, in a time that is linear in the width.
        basis = np.random.default_rng(0).normal(size=(standard.shape[1], _AXES))
        for _ in range(4):
            basis = np.linalg.qr(standard.T @ (standard @ basis))[0]
        standard = standard @ basis
    return standard @ np.linalg.eigh(standard.T @ standard)[1][:, ::-1]


def _valley(line: Float[np.ndarray, " rows"], rows_each: float) -> float | None:
    low, high = np.quantile(line, [_LEAST_SHARE / 2, 1 - _LEAST_SHARE / 2])
    if not high - low > np.sqrt(np.finfo(float).eps):  # Collinear columns leave only rounding.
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
