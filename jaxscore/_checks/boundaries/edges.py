"""Whether the data pile up at an edge where the rule's weight has not vanished.

Near an edge a density is like distanceᵅ⁻¹. If α ≤ 1 the plain rule is biased. Up to α = 2 it is
biased for a model whose gradient is infinite there. A curved edge shows as α = 1.5 in each column.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.spatial
import scipy.special
from jaxtyping import Float

from ..._core.types import Vector
from ..._core.warnings import warn
from ..._domains.surface import Surface
from ..periodicity import seems_periodic, turned
from ..probe import MOST_COLUMNS, Probe
from ..sample import ColumnFlags, Table, as_table
from ..ties import is_tied

# The chance of a false alarm, over all the columns, that each test allows itself.
_FALSE_ALARM = 1e-4
# Estimates of α below which an edge at 0 counts: from all the lowest rows, and from a third of
# them, which is noisier. The test is against the smooth α = 3.
_STEEP, _STEEP_NEARBY, _SMOOTH = 1.8, 2.6, 3
# 1 + α below which an edge elsewhere is a jump in the density, and below which it is any edge.
_JUMP, _EDGE = 2.2, 2.6
# Above this ratio of α at the outermost rows to α further in, the edge is blurred. Lowering it
# misses more true edges, of which about one in twenty is lost here.
_SOFTENING = 1.13
# An edge where the rule keeps less than this share of its weight adds little bias. A slanted one
# gets less slack, since the weight of a box around it is lowered there without vanishing.
_HEEDED, _HEEDED_IF_SLANTED = 1 / 4, 1 / 10
# Slanted edges are sought in each pair of this many columns, in this many directions.
_MOST_PAIRED, _DIRECTIONS = 6, 16
# A column with this few values, in this many rows or more, holds labels.
_MOST_LABELS, _FEWEST_ROWS = 3, 20

_BIASED = (
    "The rule needs the density to fade out before any boundary that it has not been told of, and "
    "is biased otherwise."
)


class Edge(NamedTuple):
    """The lower end of `sign` times a column."""

    column: int
    sign: int


def find_edges(probe: Probe) -> list[Edge] | None:
    """Those that lie along one column. Labels and slanted edges are reported, and give None."""
    table, edges = probe.table, []
    watched = (probe.orders >= 2) & probe.knows_domain
    watched &= turned(probe, table[:1], np.ones(1))[0] == table[0]
    for rule, columns in probe.parts:
        # A column's law on a sphere or a simplex is no guide to the power at an edge.
        watched[columns] &= not isinstance(rule.domain, Surface)
    if not watched.any():
        return []
    if _has_labels(probe, watched):
        return None
    suspects = watched & (watched.sum() <= _MOST_PAIRED)
    for sign in (1, -1):
        flipped = sign * table
        found, least = piles_up_at_zero(flipped), flipped.min(0)
        # With covariates, an edge elsewhere may be theirs and not the conditional density's.
        if probe.rows.covariates is None:
            suspects |= (soft := piles_up_at_least(flipped) & watched)
            # One of many columns is often skewed enough to look like a soft edge.
            are_few = watched.sum() <= 2
            found |= soft if are_few or not soft.any() else piles_up_at_least(flipped, _JUMP)
        elif found.any():
            found &= least < _residual_spread(probe) / 2
        # At a declared bound there is no need to ask the rule, which spares a compilation.
        bound = probe.lower if sign > 0 else -probe.upper
        found &= watched & (least - bound > (np.median(flipped, 0) - least) / 2)
        edges += [
            Edge(column, sign)
            for column in np.flatnonzero(found)[:MOST_COLUMNS]
            if _is_heeded(probe, sign * probe.axis(column), _HEEDED)
            and not seems_periodic(probe, column)
        ]
    pairs = itertools.combinations(np.flatnonzero(suspects)[:_MOST_PAIRED], 2)
    if probe.rows.covariates is None and any(_has_slanted_edge(probe, [*pair]) for pair in pairs):
        return None
    return edges


def report_edges(probe: Probe, edges: list[Edge]) -> None:
    (column, sign), columns = min(edges), sorted({edge.column for edge in edges})
    warn(
        f"The values in {probe.describe(columns)} pile up at an edge, near "
        f"{sign * np.min(sign * probe.table[:, column]):.4g}. {_BIASED} Use "
        "`Hyvarinen(Positive())` or `Hyvarinen(Interval(lower, upper))` with the true bounds, or "
        "`Hyvarinen(Region(inside))` if they depend on other columns."
    )


def _has_labels(probe: Probe, watched: ColumnFlags) -> bool:
    counts = 1 + np.count_nonzero(np.diff(np.sort(probe.table, 0), axis=0), 0)
    columns = np.flatnonzero(watched & (counts > 1) & (counts <= _MOST_LABELS))
    if len(probe.table) < _FEWEST_ROWS or not len(columns):
        return False
    warn(
        f"There are only {counts[columns].max()} values in {probe.describe(columns)}. Such data "
        "are discrete, and have no density to differentiate. Score them with `PseudoLikelihood("
        "states)`, in a `Product` with the continuous columns, or pass them as `covariates`."
    )
    return True


def _has_slanted_edge(probe: Probe, pair: list[int]) -> bool:
    """A straight one is a long side of the convex hull. A curved one shows in many directions."""
    points = probe.table[:, pair] - probe.table[:, pair].mean(0)
    _, spreads, axes = np.linalg.svd(points / (scales := points.std(0) + 1e-300), False)
    if len(points) < 80 or spreads[1] < 1e-3 * spreads[0] or is_tied(points).any():
        return False
    whiten = (axes / spreads[:, None] / scales).T
    hull = scipy.spatial.ConvexHull(points @ whiten)
    lengths = np.linalg.norm(np.diff(hull.points[hull.simplices], axis=1), axis=(1, 2))
    angles = np.arange(_DIRECTIONS) * 2 * np.pi / _DIRECTIONS
    sides = whiten @ -hull.equations[np.argsort(-lengths)[:3], :2].T
    around = whiten @ [np.cos(angles), np.sin(angles)]
    curved = around[:, piles_up_at_least(points @ around)]
    straight = sides[:, piles_up_at_least(points @ sides, _JUMP)]
    # Within about 8° of a column's axis, it is that column's own edge.
    straight, curved = (
        [n for n in normals.T if 7 * min(abs(n * scales)) > max(abs(n * scales))]
        for normals in (straight, curved)
    )
    for normal in straight + (curved if len(curved) >= 3 else []):
        direction = np.zeros(probe.table.shape[1])
        direction[pair] = normal / np.std(points @ normal)
        if _is_heeded(probe, direction, _HEEDED_IF_SLANTED):
            if any(seems_periodic(probe, column) for column in pair):
                return False
            warn(
                f"The points pile up at a curved or slanted edge in {probe.describe(pair)}. "
                f"{_BIASED} No `Interval` describes it: use `Hyvarinen(Region(inside))`, where "
                "`inside(x)` is 0 on the edge and positive within."
            )
            return True
    return False


def _is_heeded(probe: Probe, inward: Vector, share: float) -> bool:
    """Compare the rule's weight at the outermost row with that from there to the median."""
    order = np.argsort(probe.table @ inward)
    points = probe.table[order[np.linspace(0, len(order) // 2, 16).astype(int)]]
    weights = probe.weights(points, inward)
    return bool(weights[0] > share * weights.max())


def _residual_spread(probe: Probe) -> Float[np.ndarray, " columns"]:
    """Each column's spread about its linear regression on the covariates."""
    table, design = probe.table, as_table(probe.rows.covariates)
    design = (design - design.mean(0))[:, : min(100, len(table) // 10)]
    return np.std(table - design @ np.linalg.lstsq(design, table)[0], 0)


def piles_up_at_zero(table: Table) -> ColumnFlags:
    """Whether the density falls toward 0 no faster than x^(α − 1), for an α below 2."""
    count = min(len(table) // 4, int(3 * len(table) ** 0.5))
    if count < 8:
        return np.zeros(table.shape[1], bool)
    ordered = np.sort(table, 0)
    lowest = _untied(ordered)[: count + 1]
    with np.errstate(all="ignore"):
        # Each has a gamma distribution with mean 1/α (Hill 1975).
        wide, near = (np.log(lowest[k] / lowest[:k]).mean(0) for k in (count, count // 3))
    is_significant = (
        scipy.special.gammaincc(count, _SMOOTH * count * wide) < _FALSE_ALARM / table.shape[1]
    )
    # A lone zero is more likely the least value subtracted, which is no boundary.
    is_positive = (table.min(0) >= 0) & (np.sum(table == 0, 0) != 1) & _moves(table)
    # Counts have some zeros without having an edge.
    is_coarse = _grain(ordered) > table.std(0) / 4
    is_positive &= ~is_coarse | (np.mean(table == 0, 0) > 0.08)
    return is_positive & (wide > 1 / _STEEP) & (near > 1 / _STEEP_NEARBY) & is_significant


def piles_up_at_least(table: Table, softest: float = _EDGE) -> ColumnFlags:
    """The same for an edge that may be anywhere, which takes more rows to see."""
    rows, count = len(table), min(len(table) // 4, 400)
    if count < 20:
        return np.zeros(table.shape[1], bool)
    lowest = _untied(np.sort(table, 0))[: count + 1]
    # A skewed law looks like an edge from afar. Near 0, the other test tells them apart.
    steepest = np.where((lowest[0] > 0) & (lowest[0] < lowest[-1] / 4), min(2.25, softest), softest)
    lowest = lowest - lowest[0]
    with np.errstate(all="ignore"):
        # For the power law, the stretch's length over its mean depth is 1 + α.
        ratio, nearer = (lowest[k] / (lowest[k] - lowest[:k].mean(0)) for k in (count, count // 4))
        # A noisy ring looks like an edge too, but its α rises towards the outermost rows.
        wide, near = (np.log(lowest[k] / lowest[1:k]).mean(0) for k in (count, min(count // 4, 40)))
        softens = wide > _SOFTENING * near
        shares = np.linspace(0, 1, count + 1)[:, None]
        misfit = np.abs((lowest / lowest[-1]) ** (ratio - 1) - shares).max(0)
    # How many rows a normal tail of that depth would put beyond the least.
    start = -scipy.special.ndtri(count / rows)
    depth = np.exp(-(start**2) / 2) / np.sqrt(2 * np.pi) * rows / count - start
    missing = rows * scipy.special.ndtr(-start - ratio * depth)
    # 1.3/√n is the 5% point of the Kolmogorov distance. A quarter of the rows gets more slack.
    is_power_law = (ratio < steepest) & (nearer < 2.8) & (misfit < 1.3 / count**0.5)
    return (
        is_power_law & ~softens & (missing > np.log(table.shape[1] / _FALSE_ALARM)) & _moves(table)
    )


def _moves(table: Table) -> ColumnFlags:
    return np.ptp(table, axis=0) > 0


def _untied(ordered: Table) -> Table:
    """Spread rounded values over the intervals that they stand for."""
    noise = np.random.default_rng(0).uniform(size=ordered.shape)
    return np.sort(ordered + _grain(ordered) * noise, 0)


def _grain(ordered: Table) -> Float[np.ndarray, " columns"]:
    gaps = np.diff(ordered, axis=0)
    return np.where(is_tied(ordered), np.where(gaps > 0, gaps, np.ptp(ordered)).min(0), 0)
