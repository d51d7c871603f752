"""Read data, covariates and weights into arrays, and check whatever is at hand."""

import contextlib
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PyTree

from .._checking import is_concrete
from .._rules.discrete.base import DiscreteRule
from .._rules.guards import outside_domain
from .arrays import Stored, as_array, is_on_host
from .sharding import is_spread

_ENTRIES_CHECKED_AT_ONCE = 2**20


class Rows(NamedTuple):
    """Arrays that share axis 0. No row of weight 0 holds its own values, so none can do harm."""

    data: Any
    covariates: PyTree
    weights: Any

    @property
    def size(self) -> int:
        return len(self.data)

    @property
    def is_stored(self) -> bool:
        return any(isinstance(array, Stored) for array in jax.tree.leaves(self))

    @property
    def bytes_each(self) -> int:
        return sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in jax.tree.leaves(self))

    def take(self, index: Any) -> "Rows":
        return jax.tree.map(lambda array: array[index], self)

    def loaded(self) -> "Rows":
        return jax.tree.map(lambda a: a[:] if isinstance(a, Stored) else a, self)

    def select(self, index: Int[np.ndarray, " n"]) -> "Rows":
        """Like `take`, but stored arrays stay where they are."""
        return jax.tree.map(lambda a: a.select(index) if isinstance(a, Stored) else a[index], self)

    def used(self) -> Int[np.ndarray, " n"]:
        """The numbers of the rows that have weight."""
        return np.arange(self.size) if self.weights is None else np.flatnonzero(self.weights)

    def num_used(self) -> int:
        return self.size if self.weights is None else int(np.count_nonzero(self.weights))


def read_rows(
    rule: Any, data: Any, covariates: Any = None, weights: Any = None, *, within: str = ""
) -> Rows:
    """Convert and check the inputs. `within` prefixes their names in messages."""
    name = f"`{within}data`"
    data = as_array(data, name)
    if len(data) == 0 or data.size == 0:
        raise ValueError(f"{name} is empty (shape {data.shape}). Pass at least one point.")

    def aligned(value: Any, label: str) -> Any:
        array = as_array(value, label)
        if len(array) != len(data):
            raise ValueError(
                f"{label} has {len(array)} rows but {name} has {len(data)}. "
                "Give one for each point, along axis 0."
            )
        return array

    def label(path: Any) -> str:
        return f"`{within}covariates{jax.tree_util.keystr(path)}`"

    covariates = jax.tree.map_with_path(
        lambda path, leaf: aligned(leaf, label(path)), covariates, is_leaf=is_list_of_numbers
    )
    if weights is not None:
        # They are rescaled before they are narrowed, or float32 would limit their scale.
        with jax.enable_x64(True) if is_on_host(weights) else contextlib.nullcontext():
            weights = _checked_weights(aligned(weights, f"`{within}weights`"), f"`{within}weights`")
        weights = weights.astype(jax.dtypes.canonicalize_dtype(weights.dtype))

    # Where the values are not at hand, the guards in the rules take over.
    if _is_at_hand(weights):
        _check_finite(data, weights, name)
        for path, leaf in jax.tree.leaves_with_path(covariates):
            _check_finite(leaf, weights, label(path))
        domain: Any = getattr(rule, "domain", None)
        if hasattr(domain, "_contains") and _is_at_hand(data, domain):
            shape, reason = data.shape[1:], outside_domain(domain)
            _require(lambda block: domain._contains(block, shape), data, weights, name, reason)
        if isinstance(rule, DiscreteRule) and _is_at_hand(data):
            _require(rule._admits, data, weights, name, rule._refusal())
    if weights is not None:
        data, covariates = jax.tree.map(lambda a: _replace_unused(a, weights), (data, covariates))
    return Rows(data, covariates, weights)


def row_error(row: int, name: str, reason: str, point: Any, count: int = 1) -> ValueError:
    shown = np.array2string(np.asarray(point), threshold=8, precision=6, max_line_width=200)
    shown = f" ({shown})" if "\n" not in shown else ""
    others = f" This holds for {count} rows in all." if count > 1 else ""
    return ValueError(f"Row {row} of {name}{shown} {reason}{others}")


def is_list_of_numbers(value: Any) -> bool:
    # Any other list is a pytree of covariates.
    while isinstance(value, list) and value:
        value = value[0]
        if isinstance(value, numbers.Number | np.generic):
            return True
    return False


def _is_at_hand(*trees: Any) -> bool:
    """Whether the values can be read without gathering them from several devices."""
    return is_concrete(trees) and not is_spread(trees)


def _checked_weights(weights: Any, name: str) -> Any:
    """The weights over their largest, so that no scale can overflow or vanish in a sum."""
    if weights.ndim != 1:
        raise ValueError(f"{name} must hold one number per row, got shape {weights.shape}.")
    weights = weights[:] if isinstance(weights, Stored) else weights
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        weights = weights.astype(jax.dtypes.canonicalize_dtype(float))
    if not _is_at_hand(weights):
        valid = jnp.all(jnp.isfinite(weights) & (weights >= 0))
        # A replaced row says nothing about its own weight, so that derivative is left at 0.
        weights = jnp.where(weights == 0, 0, weights) * jnp.where(valid, 1, jnp.nan)
        return weights / jax.lax.stop_gradient(jnp.max(weights))
    weights = np.asarray(weights)
    reason = "is negative or not finite. Use weight 0 to leave a row out."
    _require(lambda block: np.isfinite(block) & (block >= 0), weights, None, name, reason)
    if not weights.any():
        raise ValueError(f"{name} are all 0. Give at least one row a positive weight.")
    return weights / weights.max()


def _check_finite(array: Any, weights: Any, name: str) -> None:
    if _is_at_hand(array) and jnp.issubdtype(array.dtype, jnp.inexact):
        reason = f"is not finite in {array.dtype}. Drop or impute it, or give it weight 0."
        _require(np.isfinite, array, weights, name, reason)


def _require(
    test: Callable[[np.ndarray], Any], array: Any, weights: Any, name: str, reason: str
) -> None:
    """Raise for the first row with weight that fails `test` in any entry."""
    array = array if isinstance(array, Stored) else np.asarray(array)
    step, first, count = max(1, _ENTRIES_CHECKED_AT_ONCE * len(array) // max(array.size, 1)), 0, 0
    for start in range(0, len(array), step):
        ok = np.asarray(test(array[start : start + step]))
        if ok.all():
            continue
        counted = weights is None or weights[start : start + step] > 0
        bad = start + np.flatnonzero(~ok.reshape(len(ok), -1).all(1) & counted)
        first, count = bad[0] if len(bad) and not count else first, count + len(bad)
    if count:
        raise row_error(first, name, reason, array[first], count)


def _replace_unused(array: Any, weights: Any) -> Any:
    """Overwrite rows of weight 0 with a real row: masking alone would leave NaN gradients."""
    if _is_at_hand(weights) and weights.all():
        return array
    if _is_at_hand(array, weights):
        index = np.where(weights != 0, np.arange(len(weights)), np.argmax(weights))
        return array.select(index) if isinstance(array, Stored) else np.asarray(array)[index]
    array, column = jnp.asarray(array[:]), (-1, *[1] * (array.ndim - 1))
    # Reductions, unlike indexing, leave sharded rows where they are.
    numbers = jnp.arange(len(array))
    chosen = numbers == jnp.min(jnp.where(weights != 0, numbers, len(array) - 1))
    real = jnp.sum(jnp.where(chosen.reshape(column), array, jnp.zeros((), array.dtype)), 0)
    return jnp.where((weights != 0).reshape(column), array, real.astype(array.dtype))
