"""A table's rows as named points: labels by their number of levels, and real columns warped."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.stats
from jaxtyping import ArrayLike, Float

from ... import Finite
from .._columns import Column, Labels, Values
from .._tables import Numbers
from .warps import Warp, fitted_warp

Points = dict[str, Float[ArrayLike, "... columns"]]
REAL = "real"
_SWEEPS, _DONORS, _MARGIN = 20, 3, 0.1


class Coding:
    """The way between a table's numbers and points.

    Attributes:
        domain: that of each part of a point.
        levels: the number of labels in each part that holds labels.
    """

    def __init__(self, columns: Sequence[Column], numbers: Numbers, penalty: float):
        self.domain: dict[str, Any] = {}
        self.levels, self._places = {}, collections.defaultdict(list)
        self._warps: dict[int, Warp] = {}
        for place, column in enumerate(columns):
            if isinstance(column, Labels):
                count = max(len(column.labels), 2)
                name, domain = f"{count} labels", Finite(range(count))
                self.levels[name] = count
            elif (domain := column.domain) is None:
                name = REAL
                self._warps[place] = fitted_warp(numbers[:, place], penalty, column.bounds)
            else:
                name = f"column {place}"
            self.domain[name] = domain
            self._places[name].append(place)

    def points(self, numbers: Numbers) -> tuple[Points, Values]:
        """The points, and what turns their log-density into that of the rows."""
        numbers, volume = numbers.copy(), np.zeros(len(numbers))
        for place, warp in self._warps.items():
            numbers[:, place], slopes = warp.forward(numbers[:, place])
            volume += np.nan_to_num(slopes)
        kind = jax.dtypes.canonicalize_dtype(float)
        return {k: numbers[:, places].astype(kind) for k, places in self._places.items()}, volume

    def numbers(self, points: Points) -> Numbers:
        parts = [np.reshape(points[k], (-1, len(p))) for k, p in self._places.items()]
        table = np.hstack(parts, dtype=float)
        table = table[:, np.argsort(np.concatenate([*self._places.values()]))]
        for place, warp in self._warps.items():
            table[:, place] = warp.inverse(table[:, place])
        return table

    def tamed(self, numbers: Numbers) -> Numbers:
        """Real columns held near their range, since a warp's tail may magnify a far draw."""
        ends = np.repeat([[-np.inf], [np.inf]], numbers.shape[1], 1)
        for place, warp in self._warps.items():
            margins = np.ptp(warp.knots) * np.array([-_MARGIN, _MARGIN])
            ends[:, place] = warp.knots[[0, -1]] + margins
        return np.clip(numbers, *ends)


def matched(table: Numbers, rng: np.random.Generator) -> Numbers:
    """A first filling: each gap takes the value of a row for which the other columns predict alike.

    This is predictive mean matching (Little 1988), by linear regressions of normal scores.
    """
    table, gaps = table.copy(), np.isnan(table)
    ranks = scipy.stats.rankdata(table, axis=0, nan_policy="omit")
    scores = scipy.stats.norm.ppf(ranks / (np.sum(~gaps, 0) + 1))
    scores, size = np.nan_to_num(scores - np.nanmean(scores, 0)), table.shape[1]
    for _ in range(_SWEEPS):
        precision = np.linalg.inv(scores.T @ scores + size**2 / len(table) * np.eye(size))
        for j in np.flatnonzero(gaps.any(0)):
            guesses, own = scores[:, j] - scores @ precision[j] / precision[j, j], gaps[:, j]
            order = rng.permutation(np.flatnonzero(~own))
            order = order[np.argsort(guesses[order], kind="stable")]
            low = np.searchsorted(guesses[order], guesses[own], "left") - _DONORS
            high = np.searchsorted(guesses[order], guesses[own], "right") + _DONORS
            donors = order[rng.integers(np.maximum(low, 0), np.minimum(high, len(order)))]
            table[own, j], scores[own, j] = table[donors, j], scores[donors, j]
    return table
