"""Whether the data pile up at an edge where the rule's weight has not vanished.

Near an edge a density is like distanceᵅ⁻¹, and the plain rule is biased unless α > 2.
"""

import numpy as np
import scipy.special
from jaxtyping import Float

from .._warnings import warn
from .periodicity import seems_periodic, turned
from .probe import MOST_COLUMNS, Probe
from .sample import ColumnFlags, Table, as_table
from .ties import is_tied

# The chance of a false alarm, over all the columns, that each test allows itself.
_FALSE_ALARM = 1e-4
# Estimates of α below which an edge at 0 counts: from all the lowest rows, and from a third of
# them, which is noisier. The test is against the smooth α = 3.
_STEEP, _STEEP_NEARBY, _SMOOTH = 1.8, 2.6, 3
# An edge where the rule keeps less than this share of its weight adds little bias.
_HEEDED = 1 / 4


def check_edges(probe: Probe) -> None:
    table = probe.table
    watched = (probe.orders >= 2) & probe.knows_domain
    watched &= turned(probe, table[:1], np.ones(1))[0] == table[0]
    for sign in (1, -1) if watched.any() else ():
        flipped = sign * table
        found, least = piles_up_at_zero(flipped) & watched, flipped.min(0)
        # With covariates, an edge elsewhere may be theirs and not the conditional density's.
        if probe.rows.covariates is None:
            found |= piles_up_at_least(flipped) & watched
        elif found.any():
            found &= least < _residual_spread(probe) / 2
        # At a declared bound there is no need to ask the rule, which spares a compilation.
        bound = probe.lower if sign > 0 else -probe.upper
        found &= least - bound > (np.median(flipped, 0) - least) / 2
        columns = [
            column
            for column in np.flatnonzero(found)[:MOST_COLUMNS]
            if _is_heeded(probe, column, sign) and not seems_periodic(probe, column)
        ]
        if columns:
            warn(
                f"The values in {probe.describe(columns)} pile up at an edge, near "
                f"{sign * least[columns[0]]:.4g}. The rule needs the density to fade out before "
                "any boundary that it has not been told of, and is biased otherwise. Give it the "
                "true support, as in `Hyvarinen(Positive())`, `Hyvarinen(Interval(lower, upper))` "
                "or `Hyvarinen(Region(inside))`, or transform the data."
            )
            return


def _is_heeded(probe: Probe, column: int, sign: int) -> bool:
    """Compare the rule's weight at the outermost row with that from there to the median."""
    order = np.argsort(sign * probe.table[:, column])
    points = probe.table[order[np.linspace(0, len(order) // 2, 16).astype(int)]]
    weights = probe.weights(points, probe.axis(column))
    return bool(weights[0] > _HEEDED * weights.max())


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


def piles_up_at_least(table: Table) -> ColumnFlags:
    """The same for an edge that may be anywhere, which takes more rows to see."""
    rows, count = len(table), min(len(table) // 4, 400)
    if count < 20:
        return np.zeros(table.shape[1], bool)
    lowest = _untied(np.sort(table, 0))[: count + 1]
    # A skewed law looks like an edge from afar. Near 0, the other test tells them apart.
    steepest = np.where((lowest[0] > 0) & (lowest[0] < lowest[-1] / 4), 2.25, 2.6)
    lowest = lowest - lowest[0]
    with np.errstate(all="ignore"):
        # For the power law, the stretch's length over its mean depth is 1 + α.
        ratio, nearer = (lowest[k] / (lowest[k] - lowest[:k].mean(0)) for k in (count, count // 4))
        shares = np.linspace(0, 1, count + 1)[:, None]
        misfit = np.abs((lowest / lowest[-1]) ** (ratio - 1) - shares).max(0)
    # How many rows a normal tail of that depth would put beyond the least.
    start = -scipy.special.ndtri(count / rows)
    depth = np.exp(-(start**2) / 2) / np.sqrt(2 * np.pi) * rows / count - start
    missing = rows * scipy.special.ndtr(-start - ratio * depth)
    # 1.3/√n is the 5% point of the Kolmogorov distance. A quarter of the rows gets more slack.
    is_power_law = (ratio < steepest) & (nearer < 2.8) & (misfit < 1.3 / count**0.5)
    return is_power_law & (missing > np.log(table.shape[1] / _FALSE_ALARM)) & _moves(table)


def _moves(table: Table) -> ColumnFlags:
    return np.ptp(table, axis=0) > 0


def _untied(ordered: Table) -> Table:
    """Spread rounded values over the intervals that they stand for."""
    noise = np.random.default_rng(0).uniform(size=ordered.shape)
    return np.sort(ordered + _grain(ordered) * noise, 0)


def _grain(ordered: Table) -> Float[np.ndarray, " columns"]:
    gaps = np.diff(ordered, axis=0)
    return np.where(is_tied(ordered), np.where(gaps > 0, gaps, np.ptp(ordered)).min(0), 0)
