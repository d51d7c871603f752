"""Fill gaps, and test and choose edges, by each column's regression on the others.

The joint fit would need the covariance of p²/2 parameters, and a refit for each graph, of which
many have no finite estimate if a label is rare.
"""

import math

import numpy as np
import scipy.special
from jaxtyping import Bool, Float

from .._tables import Numbers
from .regression import Regression
from .terms import Terms

Pairs = Float[np.ndarray, "columns columns"]
Edges = Bool[np.ndarray, "columns columns"]

# Gaps are drawn again after each round of regressions. Some of the later half are kept.
_ROUNDS, _COPIED_ENTRIES = 20, 2**22
_ROWS_FOR_A_TERM, _FIRST_LEVEL, _MOST_SEARCHES = 3, 0.01, 3


class Neighbours:
    """The regressions of a table.

    Attributes:
        are_seen: whether two different columns are ever seen together.
        filled, weights: the whole rows, and some copies of the others with draws in their gaps.
    """

    def __init__(self, terms: Terms, z: Numbers, rng: np.random.Generator):
        self._each = [Regression(terms, place, x) for place, x in enumerate(z.T)]
        ranks, gaps = [node.rank for node in terms.nodes], np.isnan(z)
        self._terms, self._df = terms, np.outer(ranks, ranks)
        self._all = ~np.eye(len(ranks), dtype=bool)
        design, self._z, self._is_whole = terms.of_rows(z), z.copy(), ~gaps.any(1)
        design = np.where(np.isnan(design), np.nanmean(design, 0), design)
        gappy, self._copies = [place for place in terms.order if gaps[:, place].any()], [z[:0]]
        # Columns take their turns at the random numbers by what they hold, not by place or name.
        gappy.sort(key=lambda place: np.argsort(z[:, place], kind="stable").tobytes())
        most = np.clip(_COPIED_ENTRIES // max(z[~self._is_whole].size, 1), 1, _ROUNDS // 2)
        for _ in range(_ROUNDS * bool(gappy)):
            gram = design.T @ design
            for place in gappy:
                self._each[place].fit(design, gram, self._all[place])
            for place in gappy:
                self._z[gaps[:, place], place] = self._each[place].fill(design, rng)
            self._copies = [*self._copies, self._z[~self._is_whole]][-most:]
        self.filled, self.has_gaps = np.vstack([z[self._is_whole], *self._copies]), bool(gappy)
        self.weights = np.full(len(self.filled), 1 / len(self._copies))
        self.weights[: self._is_whole.sum()] = 1
        self._shares = _informative_shares(terms, design, gaps)
        self.are_seen = (self._shares > 0) & self._all

    def _quadratics(self, edges: Edges) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each regression's G and b with these neighbours, as means over the fillings."""
        sums = [(np.zeros(()), np.zeros(()))] * len(edges)
        for copy in self._copies:
            self._z[~self._is_whole] = copy
            gram = (design := self._terms.of_rows(self._z)).T @ design
            for place, each in enumerate(self._each):
                (g, b), count = each.fit(design, gram, edges[place]), len(self._copies)
                sums[place] = sums[place][0] + g / count, sums[place][1] + b / count
        return sums

    def pvalues(self) -> Pairs:
        """Each pair's, from the regression on all the others that is the better informed."""
        triples = zip(self._each, self._quadratics(self._all), self._all, strict=True)
        deviances, left = np.stack([each.deviances(*own, row) for each, own, row in triples], 1)
        deviances, left = deviances * self._shares, np.where(left > 0, left, np.nan)
        ranks = np.array([[each.information] for each in self._each])
        counts = np.array([[each.count] for each in self._each])
        exact = scipy.special.betainc(left / 2, self._df / 2, np.exp(-deviances / left))
        is_enough = counts >= _ROWS_FOR_A_TERM * (counts - left)
        limit = np.where(is_enough, scipy.special.chdtrc(self._df, deviances), np.nan)
        pvalues = np.where(ranks >= ranks.T, np.where(ranks == math.inf, exact, limit), 0)
        return np.where(self.are_seen, np.maximum(pvalues, pvalues.T), np.nan)

    def chosen(self, pvalues: Pairs) -> Edges:
        """The edges of least extended BIC. Each search expands the regressions at the last's."""
        edges = pvalues < _FIRST_LEVEL
        for _ in range(_MOST_SEARCHES):
            before, edges = edges, self._search(edges.copy())
            if np.array_equal(before, edges):
                break
        return edges

    def _search(self, edges: Edges) -> Edges:
        """Add or drop one edge at a time, while that lowers the criterion.

        That is the deviance + k log n + 2γ log C(pairs, k) for k edges. γ is ¼, or more where the
        pairs are so many that consistency needs it (Chen and Chen 2008). An edge of several
        parameters is held to the same level of significance as one of a single parameter.
        """

        def gains_of(i: int) -> np.ndarray:
            return self._each[i].deviances(*quadratics[i], edges[i])[0] * self._shares[i]

        quadratics, visited, pairs = self._quadratics(edges), set(), self._all.sum() / 2
        gains, log_n = np.array([*map(gains_of, range(len(edges)))]), math.log(len(self._z))
        gamma = max(1 - log_n / math.log(pairs + 2) / 2, 0.25)
        while (state := hash(edges.tobytes())) not in visited:
            visited.add(state)
            odds = max((pairs + 1) / (edges.sum() / 2 + 0.5) - 1, 1)
            level = scipy.special.chdtrc(1, log_n + 2 * gamma * math.log(odds))
            price = scipy.special.chdtri(np.arange(self._df.max() + 1), level)[self._df]
            surplus = np.where(edges, -1, 1) * ((gains + gains.T) / 2 - price)
            if surplus.max() > 0:
                i, j = divmod(int(surplus.argmax()), len(edges))
                edges[i, j] = edges[j, i] = not edges[i, j]
                gains[[i, j]] = gains_of(i), gains_of(j)
        return edges


def _informative_shares(
    terms: Terms, design: Numbers, gaps: Bool[np.ndarray, "rows columns"]
) -> Pairs:
    """The share of what filled rows seem to say of column j in i's regression that is true.

    A row says nothing if j is missing. A gap in a third column costs its squared partial
    correlation with each of the two.
    """
    seen, centred = 1.0 - gaps, design[:, 1:] - design[:, 1:].mean(0)
    precision = np.linalg.inv(centred.T @ centred + centred.shape[1] * np.eye(centred.shape[1]))
    squares = precision**2 / np.outer(*[np.diag(precision)] * 2)
    squares = terms.members @ squares @ terms.members.T / terms.members.sum(1)[:, None]
    kept = 1 - gaps.mean(0) * squares.clip(0, 1) * (1 - np.eye(len(squares)))
    kept = kept.prod(1)[:, None] / kept
    return seen.T @ seen / seen.sum(0)[:, None] * kept * kept.T
