"""What every ready-made model shares."""

import dataclasses
import numbers
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Int, PRNGKeyArray
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import Tags, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted

from .. import FitResult, FitWarning
from ._columns import Values
from ._tables import Numbers, Schema, without_gaps

Seed = int | np.random.RandomState | None
Randomness = tuple[np.random.Generator, PRNGKeyArray]
# Each step fits the estimator anew. It gives the rows' mean log-density, and any warning.
Fits = Iterator[tuple[float, str]]
_MOST_ENTRIES, _NEGLIGIBLE_NATS = 2**26, 0.02


class Estimator(DensityMixin, BaseEstimator):
    """A law of a table's rows. A subclass writes `fit`, `score_samples` and `_draw`.

    A pickled `FitResult` holds no model, so a subclass keeps what it needs to rebuild its own.
    """

    def score_samples(self, X: Any) -> Values:
        raise NotImplementedError

    def _draw(self, count: int, rng: np.random.Generator, key: PRNGKeyArray) -> Numbers:
        raise NotImplementedError

    def score(self, X: Any, y: None = None) -> float:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The mean of `score_samples`. Higher is better."""
        return float(np.mean(self.score_samples(X)))

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Any:
        """Draws from the model, as a table like the one fitted, of at most 2²⁶ entries.

        Without a `random_state` they follow the estimator's, if it has one.
        """
        check_is_fitted(self)
        most = _MOST_ENTRIES // self.n_features_in_
        check_scalar(n_samples, "n_samples", numbers.Integral, min_val=1, max_val=most)
        return self._schema.written(self._draw(n_samples, *self._randomness(random_state)))

    def _randomness(self, seed: Seed = None) -> Randomness:
        seed = getattr(self, "random_state", None) if seed is None else seed
        first, second = check_random_state(seed).randint(2**31 - 1, size=2)
        return np.random.default_rng(first), jax.random.key(second)

    def _remember(self, schema: Any) -> None:
        """Mark the estimator as fitted to a table with this `Schema` or `Header`."""
        self._schema, self.n_features_in_ = schema, len(schema.names)
        vars(self).pop("feature_names_in_", None)
        if schema.has_names:
            self.feature_names_in_ = np.array(schema.names, object)

    def _read(self, X: Any) -> Numbers:
        check_is_fitted(self)
        return self._schema.read(X)

    def _table(
        self, X: Any, fewest_rows: int, most_columns: int, most_whole_labels: int | None = None
    ) -> tuple[Schema, Numbers]:
        """The columns of the table to fit, and its numbers."""
        domains, name = getattr(self, "domains", None), type(self).__name__
        table = (schema := Schema(X, domains, name, most_whole_labels=most_whole_labels)).read(X)
        count, width = np.sum(~np.isnan(table).all(1)), table.shape[1]
        if count < fewest_rows or width > most_columns:
            raise ValueError(
                f"`X` has {count:,} samples of {width:,} columns, but needs at least "
                f"{fewest_rows} rows and at most {most_columns:,} columns."
            )
        return schema, table

    def _likeliest(self, fits: Fits, simple: float, count: int) -> list[str]:
        """Keep the likeliest of `fits` to `count` rows, and return only that one's warnings.

        Score matching sees a law only near the rows, and may put the mass elsewhere. So it goes on
        while the best is below a `simple` law. Under a nat for each parameter may be chance.
        """
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            (best, note), kept = next(fits), vars(self).copy()
            margin = _NEGLIGIBLE_NATS + len(kept["result_"].estimate) / count
            while best + margin < simple and (other := next(fits, None)):
                if other[0] > best + margin:
                    (best, note), kept = other, vars(self).copy()
        vars(self).update(kept)
        return [note, *kept["result_"].findings]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class Imputer(Estimator):
    """A law of any table, gaps and all. A subclass also writes `_complete`."""

    def _complete(self, table: Numbers, rng: np.random.Generator, key: PRNGKeyArray) -> Numbers:
        raise NotImplementedError

    def impute(self, X: Any, random_state: Seed = None) -> Any:
        """A copy of X, with a draw in each gap from the model's law given the rest of the row.

        Without a `random_state` the draws follow the estimator's.
        """
        table = self._read(X)
        return self._schema.filled(X, self._complete(table, *self._randomness(random_state)))


def named(result: FitResult, names: list[str]) -> FitResult:
    """The result with these names for its parameters, in its findings too."""
    own = dict(zip(result.names, names, strict=True))
    texts = (re.sub("`(.*?)`", lambda m: f"`{own.get(m[1], m[1])}`", t) for t in result.findings)
    return dataclasses.replace(result.with_names(names), findings=tuple(texts))


def complete_rows(table: Numbers, schema: Schema) -> Int[np.ndarray, " kept"]:
    """The numbers of the rows with no gap, with the warning of `without_gaps`."""
    return without_gaps(pd.DataFrame(table, columns=schema.names)).index.to_numpy()
