"""The law of a fitted pairwise model: its density, its draws and those of a row's gaps."""

import functools
import math
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ... import log_likelihood, log_normalizer, sample
from .._columns import Values
from .._tables import Numbers
from .terms import REAL, Matrix, Terms, integrated

_GUIDE_ROWS, _MOST_CELLS = 2000, 2**16


class Law:
    """exp(vᵀMv/2)/Z. The real columns are normal given the others, so only those are simulated."""

    def __init__(self, terms: Terms, matrix: Matrix, z: Numbers, rng: np.random.Generator):
        self._terms, self._matrix, self._seed = terms, matrix, rng.integers(2**31)
        self._is_real = terms.are(lambda node: node.kind == REAL)
        self._guide = rng.permutation(z)[:_GUIDE_ROWS]
        self._domain = {kind: domain for kind, domain in terms.domain.items() if kind != REAL}

    @property
    def _marginal(self) -> tuple:
        guide = self._terms.points(self._guide)
        matrix = integrated(self._matrix, self._is_real)
        return self._terms.logdensity, matrix, {kind: guide[kind] for kind in self._domain}

    @functools.cached_property
    def _log_z(self) -> float:
        if not self._domain:
            return self._marginal[1].item() / 2
        key = jax.random.key(self._seed)
        return log_normalizer(*self._marginal, key=key, domain=self._domain).value

    def draw(self, count: int, rng: np.random.Generator, key: PRNGKeyArray) -> Numbers:
        z = np.full((count, len(self._terms.nodes)), np.nan)
        if self._domain:
            drawn = sample(*self._marginal, key=key, num=count, domain=self._domain)
            for kind, part in drawn.items():
                z[:, self._terms.places[kind]] = part
        return self.completed(z, rng, key)

    def completed(self, z: Numbers, rng: np.random.Generator, key: PRNGKeyArray) -> Numbers:
        """The rows, with a draw in each gap."""
        terms, matrix, z = self._terms, self._matrix, z.copy()
        is_hard = np.isnan(z[:, terms.owners[~self._is_real][1:]]).any(1)
        if is_hard.any():
            model = terms.logdensity, matrix, terms.points(self._guide)
            given = terms.points(z[is_hard])
            drawn = sample(*model, key=key, num=1, domain=terms.domain, given=given)
            for kind, part in drawn.items():
                z[np.ix_(is_hard, terms.places[kind])] = part[:, 0]
        for _, gone, rows in self._patterns(z):
            precision, v = -matrix[gone][:, gone], terms.of_rows(z[rows])[:, ~gone]
            noise = rng.normal(size=(len(rows), gone.sum())) @ np.linalg.cholesky(precision).T
            drawn = np.linalg.solve(precision, (v @ matrix[~gone][:, gone] + noise).T).T
            z[np.ix_(rows, terms.owners[gone])] = drawn
        return z

    def log_probs(self, z: Numbers) -> Values:
        """The marginal density of what each row holds. Few gaps that are not real are listed."""
        terms, found, hard = self._terms, np.zeros(len(z)), []
        for gaps, gone, rows in self._patterns(z):
            nodes = [terms.nodes[p] for p in terms.order if gaps[p] and terms.nodes[p].kind != REAL]
            if math.prod(len(node.grid) for node in nodes) > _MOST_CELLS:
                hard += rows.tolist()
                continue
            cells, logs = np.zeros((1, 0)), np.zeros(1)
            for node in nodes:
                old, new = np.divmod(np.arange(len(cells) * len(node.grid)), len(node.grid))
                cells = np.c_[cells[old], node.terms(node.grid)[new]]
                logs = logs[old] + np.log(node.widths)[new]
            kept = ~(gone & self._is_real)
            v = terms.of_rows(z[rows])[:, ~gone]
            matrix, gone = integrated(self._matrix, ~kept), gone[kept]
            logs += np.sum(cells @ matrix[gone][:, gone] * cells, 1) / 2
            found[rows] = np.sum(v @ matrix[~gone][:, ~gone] * v, 1) / 2
            blocks = math.ceil(len(rows) * len(cells) / _MOST_CELLS)
            for part in np.array_split(np.arange(len(rows)), blocks):
                crossed = v[part] @ matrix[~gone][:, gone] @ cells.T
                found[rows[part]] += np.logaddexp.reduce(crossed + logs, 1)
        found -= self._log_z
        if hard:
            options = {"guide": terms.points(self._guide), "domain": terms.domain}
            model = terms.logdensity, self._matrix, terms.points(z[hard])
            found[hard] = log_likelihood(*model, key=jax.random.key(self._seed), **options).value
        return found

    def _patterns(self, z: Numbers) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The columns and the terms that each pattern of gaps lacks, and its rows."""
        packed = np.packbits(gaps := np.isnan(z), 1)
        _, kinds, counts = np.unique(packed, return_inverse=True, return_counts=True, axis=0)
        for rows in np.split(np.argsort(kinds.ravel(), kind="stable"), np.cumsum(counts)[:-1]):
            yield gaps[rows[0]], np.append(gaps[rows[0]], False)[self._terms.owners], rows
