"""`NeuralDensity`."""

import math
import numbers
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted

from .. import Domain, Estimate, FitWarning, ReferenceMixture, reference_mixture
from ._columns import Numeric, Values
from ._energies import chosen_energy
from ._points import REAL, Coding, Points
from ._tables import Numbers, Schema
from ._tilted import Tilted, draws_of, for_each

Seed = int | np.random.RandomState | None
_FEWEST_ROWS, _MOST_COLUMNS, _MOST_ENTRIES = 10, 1024, 2**26
_HELD_OUT, _MOST_HELD_OUT = 0.1, 2000
# The price of a knot in nats. A close fit of each column may bend a straight ridge between two.
_PENALTIES = 1e12, 3.0
_SHARES = np.linspace(0, 1, 21)
# In nats: a normaliser with a larger error is warned of.
_TOLERATED = 0.2


class NeuralDensity(DensityMixin, BaseEstimator):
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
        """Fit an array or a pandas, Polars or Arrow table, of 10 rows or more with no gaps.

        It may have 1,024 columns. `y` is ignored.
        """
        if self.max_steps is not None:
            check_scalar(self.max_steps, "max_steps", numbers.Integral, min_val=0, max_val=10**8)
        schema, (rng, keys) = Schema(X, self.domains), _randomness(self.random_state, 5)
        table = schema.read(X)
        if len(table) < _FEWEST_ROWS or table.shape[1] > _MOST_COLUMNS:
            raise ValueError(
                f"`X` has {len(table):,} samples of {table.shape[1]:,} columns, but needs at least "
                f"{_FEWEST_ROWS} rows and at most {_MOST_COLUMNS:,} columns."
            )
        for column, x in zip(schema.columns, table.T, strict=True):
            x[:] = column.unrounded(x, rng) if isinstance(column, Numeric) else x
        table = rng.permutation(table)
        held_out, training = np.split(
            table, [min(math.ceil(_HELD_OUT * len(table)), _MOST_HELD_OUT)]
        )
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
        self._schema, self._coding, self._reference = schema, coding, reference
        self._tilted = tilted if share else None
        self.result_, self.energy_share_, self.n_features_in_ = result, share, table.shape[1]
        self.log_normalizer_ = self._tilted.log_z if self._tilted else Estimate(0.0, 0.0)
        self.log_normalizers_ = self._tilted.estimates if self._tilted else {}
        vars(self).pop("feature_names_in_", None)
        if schema.has_names:
            self.feature_names_in_ = np.array([column.name for column in schema.columns], object)
        if self.log_normalizer_.stderr > _TOLERATED:
            warnings.warn(
                f"The normaliser is uncertain by {self.log_normalizer_.stderr:.2g} nats, and so is "
                "every log-density. `max_steps=0` gives a model whose normaliser is exact.",
                FitWarning,
                stacklevel=2,
            )
        return self

    def score_samples(self, X: Any) -> Values:
        """log p of each row, in the table's own units. A frame's columns are matched by name."""
        check_is_fitted(self)
        table = self._schema.read(X)
        points, volume = self._coding.points(table)
        plain = for_each(self._reference.log_prob, points)
        if self._tilted is None:
            return plain + volume
        return _blend(self._tilted.log_probs(points), plain, self.energy_share_) + volume

    def score(self, X: Any, y: None = None) -> float:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The mean of `score_samples`. Higher is better."""
        return float(np.mean(self.score_samples(X)))

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Any:
        """Draws from p, as a table like the one fitted, of at most 2²⁶ entries.

        Without a `random_state` they follow the estimator's.
        """
        check_is_fitted(self)
        most = _MOST_ENTRIES // self.n_features_in_
        check_scalar(n_samples, "n_samples", numbers.Integral, min_val=1, max_val=most)
        rng, keys = _randomness(self.random_state if random_state is None else random_state, 2)
        table = self._coding.numbers(draws_of(self._reference, n_samples, keys[0]))
        chosen = np.flatnonzero(rng.random(n_samples) < self.energy_share_)
        if self._tilted and len(chosen):
            table[chosen] = self._coding.numbers(self._tilted.draw(len(chosen), keys[1], rng))
        return self._schema.written(table)


def _randomness(seed: Seed, count: int) -> tuple[np.random.Generator, PRNGKeyArray]:
    first, second = check_random_state(seed).randint(2**31 - 1, size=2)
    return np.random.default_rng(first), jax.random.split(jax.random.key(second), count)


def _best_coding(
    schema: Schema, training: Numbers, held_out: Numbers, key: PRNGKeyArray
) -> tuple[Coding, ReferenceMixture]:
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
