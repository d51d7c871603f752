"""Monotone maps that make each real column about standard normal."""

from typing import NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float

from ._tables import Values

# The distance between the places that may become knots, in normal scores.
_STEP = 0.1
# Beyond the rows the map grows like this times a logarithm, so that no new row is too far out.
_TAIL = 0.5


class Warp(NamedTuple):
    """The map that is linear between some quantiles of a column and their normal scores."""

    knots: Float[np.ndarray, " knots"]
    scores: Float[np.ndarray, " knots"]

    @property
    def slopes(self) -> np.ndarray:
        return np.diff(self.scores) / np.diff(self.knots)

    def forward(self, x: Values) -> tuple[Values, Values]:
        """The image, and the logarithm of the map's slope."""
        slopes = self.slopes[np.searchsorted(self.knots[1:-1], x)]
        beyond = x - np.clip(x, self.knots[0], self.knots[-1])
        growth = np.log1p(slopes * np.abs(beyond) / _TAIL)
        image = np.interp(x, self.knots, self.scores) + np.sign(beyond) * _TAIL * growth
        return image, np.log(slopes) - growth

    def inverse(self, z: Values) -> Values:
        slopes = self.slopes[np.searchsorted(self.scores[1:-1], z)]
        beyond = z - np.clip(z, self.scores[0], self.scores[-1])
        growth = np.expm1(np.minimum(np.abs(beyond) / _TAIL, 20))
        return np.interp(z, self.scores, self.knots) + np.sign(beyond) * _TAIL * growth / slopes


def fitted_warp(x: Values, penalty: float) -> Warp:
    """The likeliest map, where each knot costs `penalty` nats, by dynamic programming."""
    x, top = np.sort(x), scipy.special.ndtri(len(x) / (len(x) + 1))
    shares = scipy.special.ndtr(np.linspace(-top, top, 2 + int(2 * top / _STEP)))
    ranks = np.round(shares * (len(x) + 1) - 1).astype(int)
    ranks = ranks[np.unique(x[ranks], return_index=True)[1]]
    knots, scores = x[ranks], scipy.special.ndtri((ranks + 1) / (len(x) + 1))
    least, before = np.append(0, np.full(len(knots) - 1, np.inf)), np.zeros(len(knots), int)
    for start in range(len(knots) - 1):
        later, level = slice(start + 1, None), scores[start]
        offsets, counts = x[ranks[start] :] - knots[start], ranks[later] - ranks[start]
        sums, squares = (np.cumsum(offsets**power)[counts - 1] for power in (1, 2))
        slopes = (scores[later] - level) / (knots[later] - knots[start])
        costs = counts * (level**2 / 2 - np.log(slopes)) + slopes * (
            level * sums + slopes * squares / 2
        )
        costs += least[start] + penalty
        before[later] = np.where(costs < least[later], start, before[later])
        least[later] = np.minimum(costs, least[later])
    kept = [len(knots) - 1]
    while kept[0]:
        kept.insert(0, before[kept[0]])
    return Warp(knots[kept], scores[kept])
