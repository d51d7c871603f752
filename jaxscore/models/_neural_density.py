"""`NeuralDensity`."""

import math
import numbers
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
import scipy.special
from jaxtyping import PRNGKeyArray
from sklearn.utils import check_scalar

from .. import Domain, Estimate, ReferenceMixture, reference_mixture
from ._base import Imputer, Seed
from ._columns import Numeric, Values
from ._neural.energies import chosen_energy
from ._neural.points import REAL, Coding, Points, matched
from ._neural.tilted import Tilted, draws_of, for_each
from ._tables import Numbers, Schema, warn

_Mixture = tuple[Coding, ReferenceMixture]
_FEWEST_ROWS, _MOST_COLUMNS = 10, 1024
_HELD_OUT, _MOST_HELD_OUT = 0.1, 2000
# The price of a knot in nats. A close fit of each column may bend a straight ridge between two.
_PENALTIES = 1e12, 3.0
_SHARES = np.linspace(0, 1, 21)
# In nats: a normaliser with a larger error is warned of.
_TOLERATED = 0.2
# Rounds of drawing a fit's gaps, and the draws that the energy weighs for a row with gaps.
_ROUNDS, _FOR_A_DRAW, _FOR_A_MARGINAL, _AT_ONCE = 4, 32, 256, 2**22


class NeuralDensity(Imputer):
    """The density of any table: p = w r exp(f)/Z + (1 − w) r, an energy f over a mixture r.

    A tenth of the rows are held out. They choose how the real columns are warped, when training
    stops, and w, which is 0 if the energy adds nothing. A table of labels gets a Boltzmann machine,
    by pseudo-likelihood, and any other a network, by noise contrast. Z is found twice: from
    draws of r, and from the rows.

    A column of text, booleans or categories, or with two values or at most 10 whole numbers, is
    discrete. Any other is real, and its ties are taken as rounding.

    Args:
        domains: a `Domain` for some columns, by name or position. None makes a column real.
        max_steps: the length of training. By default it suits the table. 0 gives r alone.
        random_state: a seed, as in scikit-learn.

    Attributes:
        energy_share_: w.
        log_normalizer_: log Z with its standard error, which every log-density shares.
        log_normalizers_: the `Estimate` of each method, by name.
        result_: the `FitResult` of the energy, or None with `max_steps=0`.

    >>> rows = np.random.default_rng(0).normal(size=(1500, 2))
    >>> model = NeuralDensity(max_steps=0, random_state=0).fit(rows[:1000])
    >>> print(f"{model.score(rows[1000:]):.1f}", model.sample(5).shape)  # −log 2πe
    -2.8 (5, 2)
    """

    def __init__(
        self,
        *,
        domains: Mapping[Hashable, Domain | None] | None = None,
        max_steps: int | None = None,
        random_state: Seed = None,
    ):
        self.domains, self.max_steps, self.random_state = domains, max_steps, random_state

    def fit(self, X: Any, y: None = None) -> Self:
        """Fit an array or a pandas, Polars or Arrow table, of 10 rows or more, gaps and all.

        It may have 1,024 columns. `y` is ignored.
        """
        if self.max_steps is not None:
            check_scalar(self.max_steps, "max_steps", numbers.Integral, min_val=0, max_val=10**8)
        schema, table = self._table(X, _FEWEST_ROWS, _MOST_COLUMNS, most_whole_labels=10)
        table = table[~np.isnan(table).all(1)]
        rng, key = self._randomness()
        keys = jax.random.split(key, 5)
        for column, x in zip(schema.columns, table.T, strict=True):
            x[:] = column.unrounded(x, rng) if isinstance(column, Numeric) else x
        table, halves = rng.permutation(table), []
        if np.isnan(table).any():
            table, halves = _filled(schema, table, rng, keys[4])
        held_out, training = _split(table)
        coding, first = _best_coding(schema, training, held_out, keys[0])
        rows, held_out = coding.points(training)[0], coding.points(held_out)[0]
        reference = reference_mixture(coding.points(table)[0], key=keys[0], domain=coding.domain)
        result, tilted, share = None, None, 0.0
        if self.max_steps != 0:
            energy = chosen_energy(coding, first, rows)
            result = energy.trained(rows, held_out, self.max_steps, keys[1])
            tilted = Tilted(energy, result.params, rows, keys[2])
            rival = for_each(first.log_prob, held_out)
            rival += _gain_of_refitting(first, rows, rival)
            # A normaliser that errs low flatters the energy, so one that loses needs no check.
            if _best_share(tilted.log_probs(held_out), rival):
                tilted.anneal(keys[3])
                share = _best_share(tilted.log_probs(held_out), rival)
        self._remember(schema)
        self._coding, self._reference, self._halves = coding, reference, halves
        self._tilted = tilted if share else None
        self.result_, self.energy_share_ = result, share
        self.log_normalizer_ = self._tilted.log_z if self._tilted else Estimate(0.0, 0.0)
        self.log_normalizers_ = self._tilted.estimates if self._tilted else {}
        if self.log_normalizer_.stderr > _TOLERATED:
            warn(
                f"The normaliser is uncertain by {self.log_normalizer_.stderr:.2g} nats, and so is "
                "every log-density. `max_steps=0` gives a model whose normaliser is exact."
            )
        return self

    def score_samples(self, X: Any) -> Values:
        """log p of each row, in the table's own units. A frame's columns are matched by name.

        For a row with gaps it is the marginal of the rest, in which f is averaged over 256 draws.
        """
        table = self._read(X)
        points, found = self._coding.points(table)
        if (is_whole := ~np.isnan(table).any(1)).any():
            points = jax.tree.map(lambda part: part[is_whole], points)
            logs = for_each(self._reference.log_prob, points)
            if self._tilted:
                logs = _blend(self._tilted.log_probs(points), logs, self.energy_share_)
            found[is_whole] += logs
        for rows, _, logs in self._candidates(table, _FOR_A_MARGINAL, jax.random.key(0)):
            found[rows] += scipy.special.logsumexp(logs, 1)
        return found

    def _complete(self, table: Numbers, rng: np.random.Generator, key: PRNGKeyArray) -> Numbers:
        """A fit clings to the draws in its own gaps, so the fits to its halves share the rows."""
        found, turns = table.copy(), rng.integers(len(self._halves) + 1, size=len(table))
        for turn, half in enumerate(self._halves):
            if (rows := turns == turn).any():
                found[rows] = _drawn(*half, table[rows], jax.random.key(rng.integers(2**31)))
        for rows, draws, logs in self._candidates(found, _FOR_A_DRAW, key):
            found[rows] = draws[np.arange(len(rows)), np.argmax(rng.gumbel(logs), 1)]
        return np.maximum(self._coding.tamed(found), self._schema.floors)

    def _candidates(self, table: Numbers, num: int, key: PRNGKeyArray) -> Iterator[tuple]:
        """Blocks of the rows with gaps, with draws from each term of p and their log weights."""
        gappy, width = np.flatnonzero(np.isnan(table).any(1)), table.shape[1]
        for start in range(0, len(gappy), step := max(_AT_ONCE // (num * width), 1)):
            rows = gappy[start : start + step]
            keys = jax.random.split(jax.random.fold_in(key, start))
            given = self._coding.points(table[rows])[0]
            draws, logs = self._reference.complete(given, key=keys[0])
            draws, logs = self._coding.numbers(draws).reshape(-1, 1, width), logs[:, None]
            if self._tilted:
                others, weights = self._tilted.complete(given, num, keys[1])
                draws = np.hstack([draws, self._coding.numbers(others).reshape(-1, num, width)])
                shares = np.repeat([1 - self.energy_share_ + 1e-300, self.energy_share_], [1, num])
                logs = np.c_[logs, weights] + np.log(shares)
            yield rows, draws, logs

    def _draw(self, count: int, rng: np.random.Generator, key: PRNGKeyArray) -> Numbers:
        keys = jax.random.split(key)
        table = self._coding.numbers(draws_of(self._reference, count, keys[0]))
        chosen = np.flatnonzero(rng.random(count) < self.energy_share_)
        if self._tilted and len(chosen):
            table[chosen] = self._coding.numbers(self._tilted.draw(len(chosen), keys[1], rng))
        return np.maximum(table, self._schema.floors)


def _split(table: Numbers) -> list[Numbers]:
    return np.split(table, [min(math.ceil(_HELD_OUT * len(table)), _MOST_HELD_OUT)])


def _filled(
    schema: Schema, table: Numbers, rng: np.random.Generator, key: PRNGKeyArray
) -> tuple[Numbers, list[_Mixture]]:
    """The rows with a draw in each gap, by stochastic EM, and the last two mixtures.

    A mixture of each half of the rows draws the other's gaps. Its own would teach it its own noise.
    """
    filled, halves = matched(table, rng), np.array_split(np.arange(len(table)), 2)
    held_out, training = _split(filled)
    coding, fits = _best_coding(schema, training, held_out, key)[0], []
    for number, own in enumerate(jax.random.split(key, _ROUNDS)):
        rows, points = halves[number % 2], coding.points(filled[halves[1 - number % 2]])[0]
        fits.append((coding, reference_mixture(points, key=own, domain=coding.domain)))
        filled[rows] = _drawn(coding, fits[-1][1], table[rows], own)
    return filled, fits[-2:]


def _drawn(
    coding: Coding, reference: ReferenceMixture, rows: Numbers, key: PRNGKeyArray
) -> Numbers:
    drawn = coding.numbers(reference.complete(coding.points(rows)[0], key=key)[0])
    return np.where(np.isnan(rows), coding.tamed(drawn), rows)


def _best_coding(
    schema: Schema, training: Numbers, held_out: Numbers, key: PRNGKeyArray
) -> _Mixture:
    """The warps under which a mixture best predicts the held-out rows, and that mixture."""
    tried = []
    for penalty in _PENALTIES:
        coding = Coding(schema.columns, training, penalty)
        reference = reference_mixture(coding.points(training)[0], key=key, domain=coding.domain)
        if REAL not in coding.domain:
            return coding, reference
        points, volume = coding.points(held_out)
        tried.append((np.mean(for_each(reference.log_prob, points) + volume), coding, reference))
    return max(tried, key=lambda each: each[0])[1:]


def _gain_of_refitting(reference: ReferenceMixture, rows: Points, held_out: Values) -> float:
    """What r gains from fitting the held-out rows too, given their log r.

    With k parameters and n rows, r loses k/2n, and its own rows score k/n above others (Akaike).
    """
    own = for_each(reference.log_prob, jax.tree.map(lambda part: part[:_MOST_HELD_OUT], rows))
    share = len(held_out) / (len(held_out) + len(jax.tree.leaves(rows)[0]))
    return share * max(float(np.mean(own) - np.mean(held_out)), 0) / 2


def _blend(tilted: Values, plain: Values, share: Any) -> Values:
    with np.errstate(divide="ignore"):
        return np.logaddexp(np.log(share) + tilted, np.log1p(-share) + plain)


def _best_share(tilted: Values, plain: Values) -> float:
    return float(_SHARES[np.argmax(_blend(tilted, plain, _SHARES[:, None]).mean(1))])
