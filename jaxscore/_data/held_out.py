"""Which rows are held out: those of `fit`'s `validation`, and of each of `fit_path`'s `folds`."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from .._core.settings import checked_count, host_generator
from .._core.types import AnyRule
from .arrays import RowNumbers
from .labels import with_columns_of
from .rows import Rows, read_labels, read_rows, with_names


class Split(NamedTuple):
    """Training and held-out rows. `kept` numbers the former among those given, if not all."""

    training: Rows
    held_out: Rows | None
    kept: RowNumbers | None = None


def named_validation(rule: AnyRule, validation: object, data: object, covariates: object) -> Any:
    """`validation` as None, a fraction, or a dict of `data`, `covariates` and `weights`."""
    if validation is None or isinstance(validation, numbers.Real):
        return validation
    is_wrapper = isinstance(validation, Mapping) and (
        "data" in validation or not isinstance(data, dict)
    )
    return named_rows(rule, validation, is_wrapper, data, covariates, "validation")


def named_rows(
    rule: AnyRule, rows: Any, is_wrapper: bool, data: object, covariates: object, role: str
) -> dict[str, Any]:
    """More rows, as such a dict, with their columns in the order of `data` and `covariates`."""
    given = dict(rows) if is_wrapper else {"data": rows}
    if "data" not in given or not set(given) <= {"data", "covariates", "weights"}:
        raise ValueError(
            f"A `{role}` dict has the key 'data', and may have 'covariates' and 'weights', "
            f"but this one has {list(given)}."
        )
    given["data"] = with_names(rule, given["data"], f"`{role} data`")
    training = {"data": data, "covariates": covariates}
    return {name: with_columns_of(training.get(name), given[name], name, role) for name in given}


def split_rows(rule: AnyRule, rows: Rows, validation: Any, key: PRNGKeyArray | None) -> Split:
    """Hold out a random fraction of `rows`, or read the other rows that `validation` gives."""
    if validation is None:
        return Split(rows, None)
    if isinstance(validation, numbers.Real):
        return _split_at_random(rows, float(validation), key)
    held_out = read_rows(rule, **validation, within="validation ")
    for part, name in ((0, "points"), (1, "covariates")):
        shapes = [jax.tree.map(lambda array: array.shape[1:], r[part]) for r in (held_out, rows)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The validation {name} have shape {shapes[0]}, but those for training have "
                f"{shapes[1]}. Pass a fraction, rows like `data`, or a dict of `data`, "
                "`covariates` and `weights`."
            )
    return Split(rows, held_out)


def _split_at_random(rows: Rows, fraction: float, key: PRNGKeyArray | None) -> Split:
    if not 0 < fraction < 1:
        raise ValueError(f"A `validation` fraction must lie between 0 and 1, got {fraction}.")
    order = host_generator(key, 1).permutation(rows.used())
    count = round(fraction * len(order))
    if not 0 < count < len(order):
        raise ValueError(
            f"`validation={fraction}` holds out {count} of {len(order)} rows. Choose a fraction "
            "that leaves some on each side."
        )
    kept = np.sort(order[count:])
    return Split(rows.select(kept), rows.select(np.sort(order[:count])), kept)


def read_folds(
    folds: int | ArrayLike, rows: Rows, key: PRNGKeyArray | None
) -> Int[np.ndarray, " rows"]:
    """Each row's fold, from 0 up. A row of weight 0 is in none, and gets −1."""
    used, codes = rows.used(), np.full(rows.size, -1)
    if isinstance(folds, numbers.Number):
        if (count := checked_count(folds, "folds", least=2)) > len(used):
            raise ValueError(f"`folds` must be at most the {len(used)} rows, got {count}.")
        codes[host_generator(key, 2).permutation(used)] = np.arange(len(used)) % count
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
