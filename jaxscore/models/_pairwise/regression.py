"""One column's regression on the terms of the others."""

import math

import numpy as np
import scipy.special
from jaxtyping import Bool, Float

from .._columns import Values
from .terms import ANGLE, BOUNDED, REAL, Matrix, Terms

Design = Float[np.ndarray, "rows terms"]
Columns = Bool[np.ndarray, " columns"]

_NEWTON_STEPS, _SETTLED, _PROHIBITIVE = 100, 1e-12, 1e12
# Shares of a column's variance: one that makes a matrix invertible, and one that leaves nothing.
_JITTER, _DETERMINED = 1e-9, 1e-7
_FEWEST_LEFT = 3


class Regression:
    """The log-likelihood of the rows where a column was seen, as bᵀβ − βᵀGβ/2.

    For a real column this is least squares. Any other is a choice among its cells, expanded at a
    fit that a prior keeps finite.

    Attributes:
        information: how much the column varies given the others. A real one's test is exact.
    """

    def __init__(self, terms: Terms, place: int, z: Values):
        self._node = node = terms.nodes[place]
        self._own, self.is_seen, self.information = terms.owners == place, ~np.isnan(z), math.inf
        self.count, z = int(self.is_seen.sum()), z[self.is_seen]
        self._ranks = node.rank * np.array([other.rank for other in terms.nodes])
        self._values, self._free = node.terms(node.grid), np.tile(~self._own, (len(node.names), 1))
        if node.kind == BOUNDED:  # Its square has a coefficient, but no edges.
            self._values = np.c_[self._values, -(self._values**2) / 2]
            self._free = np.vstack([self._free, terms.owners < 0])
        self._cells = np.searchsorted(node.edges[1:-1], z % math.tau if node.kind == ANGLE else z)
        self._owners = np.broadcast_to(terms.owners, self._free.shape)[self._free]
        are_labels = np.array([n.is_discrete & node.is_discrete for n in terms.nodes])
        self._are_labels = are_labels[self._owners]
        self._coefs = np.zeros(self._free.shape)
        self._coefs[len(node.names) :, 0] = 1
        widths = np.append(np.bincount(self._owners + 1)[1:], 0)[self._owners]
        order = np.argsort(self._owners, kind="stable")
        self._blocks = [order[widths[order] == w].reshape(-1, w) for w in {*widths.tolist()} - {0}]

    def fit(self, design: Design, gram: Matrix, is_neighbour: Columns) -> tuple[Matrix, Values]:
        """G and b for all the columns, at the fit to these. `gram` is that of all the design."""
        inside, free = np.append(is_neighbour, True)[self._owners], self._free
        # The prior fades as rows outnumber terms, but for pairs of labels, which often separate.
        prior = (inside.sum() / len(free)) ** 2 / 4 / self.count + self._are_labels
        prior = np.where(self._owners < 0, 0.01, np.where(inside, prior, _PROHIBITIVE))
        if self._node.kind != REAL:
            self._coefs[free] *= inside
            return self._expanded(design[self.is_seen], prior)
        gram = gram - design[~self.is_seen].T @ design[~self.is_seen]
        gram, target = gram[~self._own][:, ~self._own], gram[~self._own, self._own]
        self._coefs[free] = np.linalg.solve(gram + np.diag(prior), target)
        self._variance = 1 - self._coefs[free] @ target / self.count
        return gram, target

    def _logs(self, coefs: np.ndarray, design: Design) -> Float[np.ndarray, "rows cells"]:
        logs = design @ coefs.T @ self._values.T + np.log(self._node.widths)
        return scipy.special.log_softmax(logs, 1)

    def _expanded(self, design: Design, prior: Values) -> tuple[Matrix, Values]:
        def objective(coefs: np.ndarray) -> float:
            own = self._logs(coefs, design)[np.arange(self.count), self._cells]
            return own.sum() - prior @ coefs[self._free] ** 2 / 2

        values, free, step = self._values, self._free, np.zeros(self._free.shape)
        for _ in range(_NEWTON_STEPS):
            shares, beta = np.exp(self._logs(self._coefs, design)), self._coefs[free]
            means = shares @ values
            spreads = np.tensordot(shares, values[:, :, None] * values[:, None], 1)
            spreads -= means[:, :, None] * means[:, None]
            gram = np.block([[(design.T * w) @ design for w in row] for row in spreads.T])
            gram = gram[free.ravel()][:, free.ravel()]
            slope = ((values[self._cells] - means).T @ design)[free]
            step[free] = np.linalg.solve(gram + np.diag(prior), slope - prior * beta)
            if step[free] @ (slope - prior * beta) < _SETTLED * self.count:
                break
            level = objective(self._coefs)
            while objective(self._coefs + step) < level:
                step /= 2
            self._coefs += step
        self.information = np.trace(spreads.mean(0))  # pyright: ignore[reportPossiblyUnboundVariable]
        return gram, gram @ beta + slope  # pyright: ignore[reportPossiblyUnboundVariable, reportOperatorIssue]

    def fill(self, design: Design, rng: np.random.Generator) -> Values:
        """Draw the column's gaps from the last fit, and put their terms in the design."""
        rows = design[~self.is_seen]
        if self._node.kind == REAL:
            drawn = rng.normal(rows @ self._coefs[0], math.sqrt(self._variance))
        else:
            drawn = self._node.grid[np.argmax(rng.gumbel(self._logs(self._coefs, rows)), 1)]
        design[np.ix_(~self.is_seen, self._own)] = self._node.terms(drawn)
        return drawn

    def deviances(
        self, gram: Matrix, target: Values, is_neighbour: Columns
    ) -> tuple[Values, Values]:
        """What each column adds to the other neighbours, and the rows left over once it is in."""
        gram = gram + _JITTER * self.count * np.eye(len(gram))
        inside = np.append(is_neighbour, True)[self._owners]
        inverse = np.linalg.inv(gram[inside][:, inside])
        # For a neighbour, its coefficients and their covariance. For another, the slopes'.
        values = target - gram[:, inside] @ (beta := inverse @ target[inside])
        spread = gram - gram[:, inside] @ inverse @ gram[inside]
        values[inside], spread[np.ix_(inside, inside)] = beta, inverse
        gains = np.zeros(len(is_neighbour))
        for block in self._blocks:
            solved = np.linalg.solve(spread[block[..., None], block[:, None]], values[block, None])
            gains[self._owners[block[:, 0]]] = np.sum(values[block] * solved[..., 0], 1).clip(0)
        used = self._node.rank + self._ranks @ is_neighbour + self._ranks * ~is_neighbour
        left = np.maximum(self.count - used, 0)
        if self._node.kind != REAL:  # Coefficients grow too large as they use up the rows.
            return gains * left / self.count, left
        squares = self.count - beta @ target[inside] - gains * ~is_neighbour
        if np.any((squares < _DETERMINED * self.count) & (left > _FEWEST_LEFT)):
            raise ValueError(
                f"Column {self._node.name!r} is a linear function of other columns, such as a copy "
                "or a total, so the rows have no density. Leave it, or one of those, out."
            )
        return left * np.log1p(gains / np.maximum(squares, _DETERMINED * self.count)), left
