"""Read data, covariates and weights into arrays, and check whatever is concrete."""

import contextlib
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from .._rules import is_concrete, outside_domain

AnyArray = Array | np.ndarray


class Rows(NamedTuple):
    """Arrays that share axis 0. No row of weight 0 holds its own values, so none can do harm."""

    data: Shaped[AnyArray, "rows ..."]
    covariates: PyTree
    weights: Float[AnyArray, " rows"] | None

    @property
    def size(self) -> int:
        return len(self.data)

    def take(self, index: Any) -> "Rows":
        return jax.tree.map(lambda array: array[index], self)

    def used(self) -> np.ndarray:
        """The numbers of the rows that have weight."""
        return np.arange(self.size) if self.weights is None else np.flatnonzero(self.weights)


def read_rows(
    rule: Any, data: Any, covariates: Any = None, weights: Any = None, *, within: str = ""
) -> Rows:
    """Convert and check the inputs. `within` prefixes their names in messages."""
    name = f"`{within}data`"
    data = _as_array(data, name)
    if len(data) == 0 or data.size == 0:
        raise ValueError(f"{name} is empty (shape {data.shape}). Pass at least one point.")

    def aligned(value: Any, label: str) -> Any:
        array = _as_array(value, label)
        if len(array) != len(data):
            raise ValueError(
                f"{label} has {len(array)} rows but {name} has {len(data)}. "
                "Give one for each point, along axis 0."
            )
        return array

    def label(path: Any) -> str:
        return f"`{within}covariates{jax.tree_util.keystr(path)}`"

    covariates = jax.tree.map_with_path(
        lambda path, leaf: aligned(leaf, label(path)), covariates, is_leaf=_is_list_of_numbers
    )
    if weights is not None:
        on_host = not isinstance(weights, jax.Array) and is_concrete(_tracers_in(weights))
        # They are rescaled before they are narrowed, or float32 would limit their scale.
        with jax.enable_x64(True) if on_host else contextlib.nullcontext():
            weights = _checked_weights(aligned(weights, f"`{within}weights`"), f"`{within}weights`")
        weights = weights.astype(jax.dtypes.canonicalize_dtype(weights.dtype))

    # With traced weights it is not known which rows count, so the guards in the rules take over.
    if is_concrete(weights):
        counted = True if weights is None else np.asarray(weights) > 0
        _check_finite(data, counted, name)
        for path, leaf in jax.tree.leaves_with_path(covariates):
            _check_finite(leaf, counted, label(path))
        domain = getattr(rule, "domain", None)
        if hasattr(domain, "_contains") and is_concrete(data, domain) and _is_local(data):
            inside = domain._contains(np.asarray(data), data.shape[1:])  # pyright: ignore[reportOptionalMemberAccess]
            _require(inside, data, counted, name, outside_domain(domain))
    if weights is not None:
        data, covariates = jax.tree.map(lambda a: _replace_unused(a, weights), (data, covariates))
    return Rows(data, covariates, weights)


def row_error(row: int, name: str, reason: str, point: Any, count: int = 1) -> ValueError:
    shown = np.array2string(np.asarray(point), threshold=8, precision=6, max_line_width=200)
    shown = f" ({shown})" if "\n" not in shown else ""
    others = f" This holds for {count} rows in all." if count > 1 else ""
    return ValueError(f"Row {row} of {name}{shown} {reason}{others}")


def _is_list_of_numbers(value: Any) -> bool:
    # Any other list is a pytree of covariates.
    while isinstance(value, list) and value:
        value = value[0]
        if isinstance(value, numbers.Number | np.generic):
            return True
    return False


def _as_array(value: Any, name: str) -> Any:
    if not isinstance(value, jax.Array):
        value = _from_host(value, name) if is_concrete(_tracers_in(value)) else jnp.asarray(value)
    if value.ndim == 0:
        raise ValueError(f"{name} is a single value. Stack the rows along axis 0, as in `[x]`.")
    return value


def _tracers_in(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else None


def _from_host(value: Any, name: str) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan) if np.ma.is_masked(value) else value.data
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"The rows of {name} differ in shape. Give them all one shape.") from None
    if array.dtype == object and array.ndim:
        array = _from_objects(value, array, name)
    if not (array.dtype.kind in "biufc" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(
            f"{name} must hold numbers, but is a {type(value).__name__} of {array.dtype}. "
            "Pass an array, a list of rows, or a frame of numeric columns."
        )
    # JAX narrows to 32 bits without a word. Overflow is made visible to the checks that follow.
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype != array.dtype and array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            dtype = jax.dtypes.canonicalize_dtype(float)
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def _from_objects(value: Any, array: np.ndarray, name: str) -> np.ndarray:
    """Mixed or nullable columns. Missing values become NaN, to be reported by row."""
    missing = np.asarray(value.isna()) if hasattr(value, "isna") else np.equal(array, None)  # pyright: ignore
    numeric = np.frompyfunc(lambda item: isinstance(item, numbers.Number | np.bool_), 1, 1)
    wrong = np.argwhere(~(missing | np.asarray(numeric(array), bool)))
    if len(wrong):
        position, columns = tuple(wrong[0]), getattr(value, "columns", None)
        column = "" if columns is None else f", column {columns[int(position[1])]!r},"
        raise TypeError(
            f"Row {position[0]}{column} of {name} holds {array[position]!r}, which is not a "
            "number. Select the numeric columns, or encode this one."
        )
    return np.where(missing, np.nan, array).astype(float)


def _checked_weights(weights: Any, name: str) -> Any:
    """The weights over their largest, so that no scale can overflow or vanish in a sum."""
    if weights.ndim != 1:
        raise ValueError(f"{name} must hold one number per row, got shape {weights.shape}.")
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        weights = weights.astype(jax.dtypes.canonicalize_dtype(float))
    if not is_concrete(weights):
        valid = jnp.all(jnp.isfinite(weights) & (weights >= 0))
        # A replaced row says nothing about its own weight, so that derivative is left at 0.
        weights = jnp.where(weights == 0, 0, weights) * jnp.where(valid, 1, jnp.nan)
        return weights / jax.lax.stop_gradient(jnp.max(weights))
    weights = np.asarray(weights)
    reason = "is negative or not finite. Use weight 0 to leave a row out."
    _require(np.isfinite(weights) & (weights >= 0), weights, True, name, reason)
    if not weights.any():
        raise ValueError(f"{name} are all 0. Give at least one row a positive weight.")
    return weights / weights.max()


def _is_local(array: Any) -> bool:
    return getattr(array, "is_fully_addressable", True)


def _check_finite(array: Any, counted: Any, name: str) -> None:
    if is_concrete(array) and jnp.issubdtype(array.dtype, jnp.inexact) and _is_local(array):
        reason = f"is not finite in {array.dtype}. Drop or impute it, or give it weight 0."
        _require(np.isfinite(array), array, counted, name, reason)


def _require(
    ok: Bool[AnyArray, "rows ..."], array: Any, counted: Any, name: str, reason: str
) -> None:
    bad = np.flatnonzero(~np.all(ok, axis=tuple(range(1, ok.ndim))) & counted)
    if len(bad):
        raise row_error(bad[0], name, reason, np.asarray(array)[bad[0]], len(bad))


def _replace_unused(array: Any, weights: Any) -> Any:
    """Overwrite rows of weight 0 with a real row: masking alone would leave NaN gradients."""
    if is_concrete(weights) and weights.all():
        return array
    xp: Any = np if is_concrete(array, weights) else jnp
    array, keep = xp.asarray(array), (weights != 0).reshape(-1, *[1] * (array.ndim - 1))
    return xp.where(keep, array, array[xp.argmax(weights)])
