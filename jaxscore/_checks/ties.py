"""Whether tied values invite a flexible model to put a spike on each."""

import numpy as np

from .._core.warnings import warn
from .probe import Probe
from .sample import ColumnFlags, Table

# A column is tied if this share of its values, and at least this many, repeat another.
_TIED_SHARE, _FEWEST_TIES = 0.05, 5
# The χ² of a jump must pass this, and this multiple of the χ² a quarter of a unit away.
_LEAST_UNEVENNESS, _OVER_CONTROL = 60, 8


def check_ties(probe: Probe) -> None:
    # Of the continuous rules, only those of order 1 smooth the law before they fit it.
    if not ((exact := probe.is_continuous & (probe.orders != 1)).any() and probe.is_flexible):
        return
    if len(columns := np.flatnonzero(exact & is_tied(probe.table))):
        warn(
            f"There are many ties in {probe.describe(columns)}, as from rounding or exact zeros. "
            "A flexible model puts a spike on each tied value, and held-out data do not reveal it. "
            "Add Gaussian noise, or use `Denoising` or a discrete rule."
        )
    elif len(columns := np.flatnonzero((probe.orders >= 2) & has_steps(probe.table))):
        warn(
            f"The density of {probe.describe(columns)} has steps one unit apart, as when ties "
            "are broken by uniform noise. A flexible model chases the steps. Add Gaussian noise "
            "instead, or use `Denoising` or a discrete rule."
        )


def is_tied(table: Table) -> ColumnFlags:
    repeats = np.sum(np.diff(np.sort(table, 0), axis=0) == 0, 0)
    return repeats >= max(_FEWEST_TIES, _TIED_SHARE * len(table))


def has_steps(table: Table) -> ColumnFlags:
    """Whether the density jumps at whole or half numbers, as for counts plus uniform noise."""
    found = np.zeros(table.shape[1], bool)
    for number in np.flatnonzero((np.ptp(table, axis=0) > 1.5) & (np.ptp(table, axis=0) < 64)):
        column = table[:, number]
        eighths = np.floor(8 * (column - np.floor(column.min())) + 1).astype(int)
        counts = np.bincount(eighths, minlength=8 * (eighths.max() // 8 + 1))
        # Each pair of bins straddles a quarter, and a smooth density fills both about equally.
        below, above = counts.reshape(-1, 4, 2).T
        unevenness = np.sum((above - below) ** 2 / np.maximum(above + below, 1), 1)
        control = max(unevenness[1], unevenness[3], below.shape[1])
        found[number] = max(unevenness[0], unevenness[2]) > max(
            _LEAST_UNEVENNESS, _OVER_CONTROL * control
        )
    return found
