"""Turn `fit_path`'s `folds` into a fold for each row, and a fold into weighted rows."""

import numbers

import numpy as np
from jaxtyping import Bool, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from .._core.settings import checked_count
from .batches import shuffler
from .rows import Rows, read_labels


def read_folds(
    folds: int | ArrayLike, rows: Rows, key: PRNGKeyArray | None
) -> Int[np.ndarray, " rows"]:
    """Each row's fold, from 0 up. A row of weight 0 is in none, and gets −1."""
    used, codes = rows.used(), np.full(rows.size, -1)
    if isinstance(folds, numbers.Number):
        if (count := checked_count(folds, "folds", least=2)) > len(used):
            raise ValueError(f"`folds` must be at most the {len(used)} rows, got {count}.")
        codes[shuffler(key, 2).permutation(used)] = np.arange(len(used)) % count
        return codes
    codes[used] = np.unique(read_labels(folds, rows, "`folds`")[used], return_inverse=True)[1]
    if not codes.max():
        raise ValueError("`folds` puts all the rows in one fold. Use two or more labels.")
    return codes


def only(rows: Rows, kept: Bool[np.ndarray, " rows"]) -> Rows:
    """`rows` with weight 0 for all but the `kept`, so that every fold has the same shapes."""
    weights = kept * (1.0 if rows.weights is None else rows.weights)
    if not weights.all():
        rows = rows.select(np.where(weights > 0, np.arange(rows.size), np.argmax(weights)))
    return rows._replace(weights=weights)
