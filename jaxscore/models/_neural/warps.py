"""Monotone maps that make each real column about standard normal."""

from typing import NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float

from .._columns import Values

# The distance between the places that may become knots, in normal scores.
_STEP = 0.1


class Warp(NamedTuple):
    """The map that is linear between some quantiles of a column and their normal scores.

    Beyond them it grows as slope × d/(1 − d/room), for the distance d and the room up to a bound.
    """

    knots: Float[np.ndarray, " knots"]
    scores: Float[np.ndarray, " knots"]
    tail_slopes: Float[np.ndarray, "2"]
    rooms: Float[np.ndarray, "2"]

    def forward(self, x: Values) -> tuple[Values, Values]:
        """The image, and the logarithm of the map's slope."""
        beyond = x - np.clip(x, self.knots[0], self.knots[-1])
        slopes, rooms = self._tails(beyond)
        left = 1 - np.abs(beyond) / rooms
        inner = (np.diff(self.scores) / np.diff(self.knots))[np.searchsorted(self.knots[1:-1], x)]
        image = np.interp(x, self.knots, self.scores) + slopes * beyond / left
        return image, np.log(np.where(beyond == 0, inner, slopes / left**2))

    def inverse(self, z: Values) -> Values:
        beyond = z - np.clip(z, self.scores[0], self.scores[-1])
        slopes, rooms = self._tails(beyond)
        return np.interp(z, self.scores, self.knots) + beyond / (slopes + np.abs(beyond) / rooms)

    def _tails(self, beyond: Values) -> tuple[Values, Values]:
        side = (beyond > 0).astype(int)
        return self.tail_slopes[side], self.rooms[side]


def fitted_warp(x: Values, penalty: float, bounds: tuple[float, float]) -> Warp:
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
        costs = counts * (level**2 / 2 - np.log(slopes))
        costs += slopes * (level * sums + slopes * squares / 2)
        costs += least[start] + penalty
        before[later] = np.where(costs < least[later], start, before[later])
        least[later] = np.minimum(costs, least[later])
    kept = [len(knots) - 1]
    while kept[0]:
        kept.insert(0, before[kept[0]])
    middle = 2 / np.ptp(np.interp([-1, 1], scores, knots))
    knots, scores = knots[kept], scores[kept]
    # A sharp edge's own slope would put a new row just beyond it very far out.
    slopes = np.minimum((np.diff(scores) / np.diff(knots))[[0, -1]], middle)
    return Warp(knots, scores, slopes, np.abs(knots[[0, -1]] - bounds))
