"""Fit a mixture by expectation and maximisation, doubling it while held-out rows gain.

Few rows get several mixtures, its members, that are grown by different splits and then averaged.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ..._checks.modes.groups import spreads
from ..._domains.charts import Table
from ..layout import ChartedPart, Layout
from ..reference import Reference, mixture_of, site_laws

# A row's share in each component. Those of each member add up to 1.
_Shares = Float[np.ndarray, "rows components"]

_HELD_OUT, _ROWS_AT_ONCE = 0.2, 512
# The members together fit about so many rows.
_ROWS_OF_MEMBERS, _MOST_MEMBERS = 2**16, 8
# Each component costs a product with its matrix for every draw, and a share of every row.
_MOST_ENTRIES, _MOST_SHARES, _FEWEST_ALLOWED, _MOST_ALLOWED = 2**19, 5 * 2**20, 16, 256
# A step of the fit takes at most about so many multiplications for each component.
_MOST_WORK, _MOST_ROWS = 2**27, 2**15
_STEPS, _STEPS_BETWEEN_TUNINGS, _LAST_STEPS = 16, 4, 6
# In nats for each row: a doubling that gains less is not worth its cost.
_WORTH, _EARLY_DOUBLINGS = 0.003, 4
# The last component is three times as wide as the rows, and covers any that the others miss.
_WIDE, _WIDE_DEGREES = 3.0, 4.0
# A value so many widths out is brought in, or sums of squares would lose the other rows.
_WILD = 1e3
# Degrees of freedom are even, so that a χ² variable is a sum of exponential ones.
MOST_DEGREES = 64


class _Settings(NamedTuple):
    """What the held-out rows choose.

    Attributes:
        pull: the number of rows for which the pooled covariance counts in a component's own.
        ridge: the share of each column's variance that is added to every component's.
        degrees: Student's degrees of freedom.
        smoothing: the number of rows for which a site's overall law counts in a component's.
    """

    pull: float = 8.0
    ridge: float = 1e-3
    degrees: float = 16.0
    smoothing: float = 2.0


_LEAST, _MOST = _Settings(0.1, 1e-8, 2, 0.01), _Settings(1e5, 1, MOST_DEGREES, 1e3)
_FACTORS = _Settings(2, 4, 2, 2)


class _Sums(NamedTuple):
    """Each component's sufficient statistics. `moments` are those of 1 and the smooth columns."""

    counts: Float[np.ndarray, " components"]
    moments: Float[np.ndarray, "components terms terms"]
    sites: list[Float[np.ndarray, "components sites values"]]


def fitted_mixture(layout: Layout, table: Table, rng: np.random.Generator) -> Reference:
    """A mixture for these particles."""
    cost = layout.smooth**2 + sum(_statistics(p, table[:1]).size for p in layout.sites)
    table = table[rng.permutation(len(table))[: np.clip(_MOST_WORK // cost, 2**10, _MOST_ROWS)]]
    smooth = table[:, : layout.smooth]
    low, centre, high = np.quantile(smooth, [0.01, 0.5, 0.99], 0)
    scales = np.where(high > low, (high - low) / 4, spreads(smooth))
    smooth[:] = np.clip((smooth - centre) / scales, -_WILD, _WILD)
    most = int(
        np.clip(
            min(_MOST_ENTRIES // cost, _MOST_SHARES // len(table)), _FEWEST_ALLOWED, _MOST_ALLOWED
        )
    )
    members = 2 ** int(math.log2(min(_ROWS_OF_MEMBERS / len(table), _MOST_MEMBERS, most / 16)))
    found = _Fitter(layout, table, members).grown(most, rng)
    means, factors = centre + scales * found.means, scales[:, None] * found.factors
    return mixture_of(np.exp(found.log_weights), means, factors, found.degrees, found.sites)


class _Fitter:
    """It works on rows in random order, whose smooth columns are standardised."""

    def __init__(self, layout: Layout, table: Table, members: int):
        self._layout, self._table, self._members = layout, table, members
        self._held_out, self._training = np.split(table, [math.ceil(_HELD_OUT * len(table))])
        self._overall = [_statistics(part, self._training).mean(0) for part in layout.sites]
        self._wide = [site_laws(p, table[:, p.columns], is_wide=True) for p in layout.sites]

    def grown(self, most: int, rng: np.random.Generator) -> Reference:
        """The best mixture of at most so many components, refitted to all the rows."""
        rows, settings, tried = self._training, _Settings(), []
        shares, weights = np.ones((2, len(rows), self._members))
        while True:
            for step in range(_STEPS):
                sums = self._sums(rows, shares, weights)
                if (step + 1) % _STEPS_BETWEEN_TUNINGS == 0:
                    score, settings = self._tuned(sums, settings)
                shares, weights = self._expected(mixture := self._maximised(sums, settings), rows)
            tried.append((score - _WORTH * len(tried), settings, mixture))  # pyright: ignore[reportPossiblyUnboundVariable]
            best = int(np.argmax([each[0] for each in tried]))
            # An early doubling may gain nothing before the next does, as for modes on a ring.
            has_peaked = best < len(tried) - 1 - (len(tried) <= _EARLY_DOUBLINGS)
            if has_peaked or 2 * shares.shape[1] > min(most, self._members * len(rows)):
                break
            shares, weights = self._split(shares, rng), np.repeat(weights, 2, 1)
        _, settings, mixture = tried[best]
        for _ in range(_LAST_STEPS):
            sums = self._sums(self._table, *self._expected(mixture, self._table))
            mixture = self._maximised(sums, settings)
        return mixture

    def _expected(self, mixture: Reference, rows: Table) -> tuple[_Shares, _Shares]:
        """The rows' shares, and the weights that Student's law gives them, in each component."""
        (mixture, rows), size, found = _single(mixture, rows), self._layout.smooth, []
        for block in _blocks(rows):
            squares = mixture.squares(block[:, :size], np)
            logs = mixture.components(self._layout, block, np, squares)[:, :-1]
            logs = logs.reshape(len(block), self._members, -1)
            # The floor keeps products out of the slow subnormal range.
            shares = np.exp(np.maximum(logs - logs.max(2, keepdims=True), -40))
            shares = (shares / shares.sum(2, keepdims=True)).reshape(len(block), -1)
            found.append((shares, ((mixture.degrees + size) / (mixture.degrees + squares))[:, :-1]))
        shares, weights = zip(*found, strict=True)
        return np.concatenate(shares), np.concatenate(weights)

    def _sums(self, rows: Table, shares: _Shares, weights: _Shares) -> _Sums:
        terms, parts = self._layout.smooth + 1, self._layout.sites
        moments, sites = 0, [np.zeros(())] * len(parts)
        for block, own, scaled in zip(*map(_blocks, (rows, shares, shares * weights)), strict=True):
            u = np.c_[np.ones(len(block)), block[:, : terms - 1]]
            moments += np.tensordot(scaled, u[:, :, None] * u[:, None], (0, 0))
            for place, part in enumerate(parts):
                sites[place] = sites[place] + np.tensordot(own, _statistics(part, block), (0, 0))
        return _Sums(shares.sum(0, float), np.asarray(moments), sites)

    def _maximised(self, sums: _Sums, settings: _Settings) -> Reference:
        """Each component's covariance is shrunk to the pooled one, and its sites' laws likewise."""
        counts, size = sums.counts[:, None, None], self._layout.smooth
        totals, firsts = sums.moments[:, :1, :1] + 1e-9, sums.moments[:, 1:, :1]
        scatters = sums.moments[:, 1:, 1:] - firsts * firsts.swapaxes(1, 2) / totals
        # Dividing by the weights, and not by the counts, has the same limit and is quicker.
        pooled = scatters.sum(0) / totals.sum()
        matrices = (scatters + settings.pull * pooled) / (totals + settings.pull)
        factors = np.linalg.cholesky(matrices + settings.ridge * np.eye(size))
        sites = []
        for part, *own in zip(self._layout.sites, sums.sites, self._overall, strict=True):
            means = (own[0] + settings.smoothing * own[1]) / (counts + settings.smoothing)
            sites.append(_site_laws(part, means, len(self._training)))
        shares = np.append(sums.counts / self._members + 1e-3, 1)
        return mixture_of(
            shares / shares.sum(),
            np.vstack([(firsts / totals)[..., 0], np.zeros(size)]),
            np.concatenate([factors, _WIDE * np.eye(size)[None]]),
            np.append(np.full(len(factors), settings.degrees), _WIDE_DEGREES),
            tuple(np.concatenate([a, b[None]]) for a, b in zip(sites, self._wide, strict=True)),
        )

    def _tuned(self, sums: _Sums, settings: _Settings) -> tuple[float, _Settings]:
        """The held-out log-likelihood, after moving each setting for as long as that gains."""

        def score(settings: _Settings) -> float:
            mixture, rows = _single(self._maximised(sums, settings), self._held_out)
            return mixture.logs(self._layout, rows).mean(dtype=float)

        best, layout = score(settings), self._layout
        for name in _Settings._fields[0 if layout.smooth else 3 : 4 if layout.sites else 3]:
            least, most, factor = (getattr(each, name) for each in (_LEAST, _MOST, _FACTORS))
            for change in factor, 1 / factor:
                start = settings
                while least <= (value := change * getattr(settings, name)) <= most:
                    if not (found := score(moved := settings._replace(**{name: value}))) > best:
                        break
                    best, settings = found, moved
                if settings is not start:
                    break
        return best, settings

    def _split(self, shares: _Shares, rng: np.random.Generator) -> _Shares:
        """Cut each component in two, across a random direction that leans to its widest."""
        rows, weights = self._training, shares / shares.sum(0)
        parts = (_statistics(part, rows).reshape(len(rows), -1) for part in self._layout.sites)
        # A wild value must not decide the direction.
        table = np.hstack([np.clip(rows[:, : self._layout.smooth], -6, 6), *parts])
        along = rng.normal(size=shares.shape)
        for _ in range(3):
            along = table @ (table.T @ (weights * (along - np.sum(weights * along, 0))))
        side = np.where(along > np.sum(weights * along, 0), 0.999, 0.001)
        return np.stack([shares * side, shares * (1 - side)], 2).reshape(len(rows), -1)


def _single(mixture: Reference, rows: Table) -> tuple[Reference, Table]:
    """Shares and scores need few digits, and take half the time in float32."""
    return jax.tree.map(lambda array: array.astype(np.float32), (mixture, rows))


def _blocks(rows: Table) -> list[Table]:
    return np.array_split(rows, math.ceil(len(rows) / _ROWS_AT_ONCE))


def _statistics(part: ChartedPart, rows: Table) -> Float[np.ndarray, "rows sites values"]:
    """An indicator of each state or, for a count, its logarithm and the square of that."""
    x = rows[:, part.columns, None]
    if part.chart.states is None:
        return np.log(x + 0.5) ** np.array([1, 2])
    return (x == part.chart.states).astype(float)


def _site_laws(part: ChartedPart, means: np.ndarray, count: int) -> np.ndarray:
    """The tables of `Reference.sites` that have these mean `_statistics`, over `count` rows."""
    if part.chart.states is not None:
        # Half a row for each state leaves none impossible.
        return np.log((means + 0.5 / count) / (1 + 0.5 * means.shape[-1] / count))
    location = means[..., 0]
    spread = np.hypot(np.sqrt(np.maximum(means[..., 1] - location**2, 0)), 0.2 * np.exp(-location))
    return np.stack([location, 0.55 * spread], -1)
