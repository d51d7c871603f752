"""Features of a sample that make a continuous rule go wrong. Columns are the entries of a point."""

import numpy as np
import scipy.special
from jaxtyping import Bool, Float

Table = Float[np.ndarray, "rows columns"]
Flags = Bool[np.ndarray, " columns"]


def lies_on_sphere(table: Table) -> bool:
    norms = np.linalg.norm(table, axis=1)
    is_constant = np.ptp(norms) < 2e-3 * min(norms.mean(), _spread(table))
    is_rounded = np.abs(norms - 1).max() < min(0.02, _spread(table) / 20)
    return _varies(table) and bool(is_constant or is_rounded)


def lies_on_simplex(table: Table) -> bool:
    sums = table.sum(1)
    is_constant = np.ptp(sums) < 1e-2 * min(sums.mean(), _spread(table))
    errors = (np.abs(sums - whole).max() for whole in (1, 100))
    is_rounded = min(errors) < min(0.05 * sums.mean(), _spread(table) / 5)
    return _varies(table) and bool((is_constant or is_rounded) and table.min() >= 0)


def _varies(table: Table) -> bool:
    return len(table) >= 5 and int(np.count_nonzero(np.ptp(table, axis=0))) >= 2


def _spread(table: Table) -> float:
    return float(np.linalg.norm(table.std(0)))


def is_tied(table: Table) -> Flags:
    repeats = np.sum(np.diff(np.sort(table, 0), axis=0) == 0, 0)
    return repeats >= max(5, len(table) / 20)


def has_steps(table: Table) -> Flags:
    """Whether the density jumps at whole or half numbers, as for counts plus uniform noise."""
    found = np.zeros(table.shape[1], bool)
    for number in np.flatnonzero((np.ptp(table, axis=0) > 1.5) & (np.ptp(table, axis=0) < 64)):
        eighths = np.floor(8 * (table[:, number] - np.floor(table[:, number].min())) + 1).astype(
            int
        )
        counts = np.bincount(eighths, minlength=8 * (eighths.max() // 8 + 1))
        # Each pair of bins straddles a quarter, and a smooth density fills both about equally.
        below, above = counts.reshape(-1, 4, 2).T
        unevenness = np.sum((above - below) ** 2 / np.maximum(above + below, 1), 1)
        control = max(unevenness[1], unevenness[3], below.shape[1])
        found[number] = max(unevenness[0], unevenness[2]) > max(60, 8 * control)
    return found


def piles_up_at_zero(table: Table) -> Flags:
    """Whether the density falls toward 0 no faster than x^(α − 1), for an α below 2."""
    count = min(len(table) // 4, int(3 * len(table) ** 0.5))
    if count < 8:
        return np.zeros(table.shape[1], bool)
    ordered = np.sort(table, 0)
    lowest = _untied(ordered)[: count + 1]
    with np.errstate(all="ignore"):
        # Each has a gamma distribution with mean 1/α (Hill 1975).
        wide, near = (np.log(lowest[k] / lowest[:k]).mean(0) for k in (count, count // 3))
    is_significant = scipy.special.gammaincc(count, 3 * count * wide) < 1e-4 / table.shape[1]
    # A lone zero is more likely the least value subtracted, which is no boundary.
    is_positive = (table.min(0) >= 0) & (np.sum(table == 0, 0) != 1) & _moves(table)
    # Counts have some zeros without having an edge.
    is_coarse = _grain(ordered) > table.std(0) / 4
    is_positive &= ~is_coarse | (np.mean(table == 0, 0) > 0.08)
    return is_positive & (wide > 1 / 1.8) & (near > 1 / 2.6) & is_significant


def piles_up_at_least(table: Table) -> Flags:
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
    is_power_law = (ratio < steepest) & (nearer < 2.8) & (misfit < 1.3 / count**0.5)
    return is_power_law & (missing > np.log(10_000 * table.shape[1])) & _moves(table)


def _moves(table: Table) -> Flags:
    return np.ptp(table, axis=0) > 0


def _untied(ordered: Table) -> Table:
    """Spread rounded values over the intervals that they stand for."""
    noise = np.random.default_rng(0).uniform(size=ordered.shape)
    return np.sort(ordered + _grain(ordered) * noise, 0)


def _grain(ordered: Table) -> Float[np.ndarray, " columns"]:
    gaps = np.diff(ordered, axis=0)
    return np.where(is_tied(ordered), np.where(gaps > 0, gaps, np.ptp(ordered)).min(0), 0)
