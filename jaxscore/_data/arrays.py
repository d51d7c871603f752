"""Turn what a user passes into one array: in memory or, if it is large, left where it is."""

import copy
import math
import numbers
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Int, PyTree

from .._compiler.footprint import accelerator_memory
from .._core.settings import is_concrete, overflows, unmasked

Index = int | slice | Int[np.ndarray, "..."]

# A CPU works on an array in place, but converting a larger one would double too much memory.
_MOST_BYTES_ON_CPU = 2**30
# The rest of an accelerator's memory is left to the model and its derivatives.
_SHARE_OF_MEMORY = 1 / 8


class Stored:
    """A host array that is read and converted only a piece at a time."""

    is_large = True

    def __init__(self, array: np.ndarray, dtype: DTypeLike):
        self._array, self.dtype, self.shape = array, np.dtype(dtype), array.shape
        self._index: Int[np.ndarray, " n"] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Index) -> np.ndarray:
        return narrowed(np.asarray(self._array[self._source_rows(index)]), self.dtype)

    def select(self, index: Int[np.ndarray, " n"]) -> Self:
        other = copy.copy(self)
        other._index = np.asarray(self._source_rows(index))
        other.shape = (len(index), *self.shape[1:])
        return other

    def _source_rows(self, index: Index) -> Index:
        return index if self._index is None else self._index[index]


AnyArray = Array | np.ndarray | Stored


def piece_bytes() -> int:
    """How much of a stored array to move to a device at once."""
    return 2**24 if jax.default_backend() == "cpu" else 2**28


def _stays_on_host(array: np.ndarray, is_mapped: bool) -> bool:
    if array.nbytes <= piece_bytes():
        return False
    if (memory := accelerator_memory()) is None:
        return is_mapped or array.nbytes > _MOST_BYTES_ON_CPU
    return array.nbytes > memory * _SHARE_OF_MEMORY


def as_array(value: PyTree, name: str) -> AnyArray:
    if not isinstance(value, jax.Array):
        value = _from_host(value, name) if is_on_host(value) else jnp.asarray(value)
    if value.ndim == 0:
        raise ValueError(f"{name} is a single value. Stack the rows along axis 0, as in `[x]`.")
    return value


def is_on_host(value: PyTree) -> bool:
    if isinstance(value, list | tuple):
        return is_concrete(value)
    return not isinstance(value, jax.Array)


def _from_host(value: PyTree, name: str) -> np.ndarray | Stored:
    value = unmasked(value)
    for part in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(part, float | int | list):
            _check_container(part, name)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(
            f"The rows of {name} differ in shape. Give them all one shape."
            + " A tuple is read as rows: pass columns as a dict." * isinstance(value, tuple)
        ) from None
    if array.dtype == object and array.ndim:
        array = _from_objects(value, array, name)
    if not (array.dtype.kind in "biufc" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(
            f"{name} must hold numbers, but is a {type(value).__name__} of {array.dtype}. "
            "Pass an array, a list of rows, or a frame of numeric columns."
        )
    # In 64 bits, as in a fit by a solver, it is rounded no further than any other number.
    if (is_long := array.dtype.char == "g") and not jax.enable_x64.value:
        raise TypeError(
            f"{name} holds `longdouble` numbers, which JAX lacks. Convert them with "
            "`.astype(np.float64)`, after centring them if their last digits matter."
        )
    dtype = float if is_long or overflows(array) else array.dtype.newbyteorder("=")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if _stays_on_host(array, _is_mapped(array)):
        return Stored(array, dtype)
    return narrowed(array, dtype)


def _check_container(value: PyTree, name: str) -> None:
    """Refuse what NumPy would misread: beside a column of numbers, a date becomes one."""
    if hasattr(value, "todense"):
        raise TypeError(
            f"{name} is a sparse matrix. Make it dense with `.toarray()` or `.todense()`, a batch "
            "of rows at a time if it is large."
        )
    is_frame = hasattr(value, "columns") and not hasattr(value, "collect")
    columns = zip(value.columns, getattr(value, "dtypes", ()), strict=False) if is_frame else ()
    for column, dtype in columns or [(None, getattr(value, "dtype", None))]:
        if remedy := _remedy_for(dtype):
            where = f"Column {column!r} of {name}" if is_frame else name
            raise TypeError(f"{where} must hold numbers, but holds {dtype}. {remedy}.")


def _remedy_for(dtype: PyTree) -> str:
    """What to do with a column of this NumPy, pandas or polars type, unless it holds numbers."""
    kind = type(dtype).__name__
    if getattr(dtype, "kind", "") in ("m", "M") or kind in ("Date", "Datetime", "Duration", "Time"):
        return "Leave it out, or convert it to a unit of your choice, such as days since the first"
    if kind in ("Categorical", "Enum"):
        return "Leave it out, or encode it with `.to_physical()` or `.to_dummies()`"
    if kind == "List":
        return "Pass `np.array(column.to_list())`, or convert it with `.list.to_array(width)`"
    if kind == "Struct":
        return next(filter(None, (_remedy_for(field.dtype) for field in dtype.fields)), "")
    return _remedy_for(dtype.inner) if kind == "Array" else ""


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return isinstance(array, np.memmap)


def narrowed(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def _is_number(item: object) -> bool:
    # NumPy counts a duration as an integer.
    return isinstance(item, numbers.Number | np.bool_) and not isinstance(item, np.timedelta64)


def _from_objects(value: PyTree, array: np.ndarray, name: str) -> np.ndarray:
    """Mixed or nullable columns. Missing values become NaN, to be reported by row."""
    missing = np.asarray(value.isna()) if hasattr(value, "isna") else np.equal(array, None)  # pyright: ignore
    numeric = np.frompyfunc(_is_number, 1, 1)
    wrong = np.argwhere(~(missing | np.asarray(numeric(array), bool)))
    if len(wrong):
        position, columns = tuple(wrong[0]), getattr(value, "columns", None)
        column = "" if columns is None else f", column {columns[int(position[1])]!r},"
        raise TypeError(
            f"Row {position[0]}{column} of {name} holds {array[position]!r}, which is not a "
            "number. Select the numeric columns, or encode this one."
        )
    return np.where(missing, np.nan, array).astype(float)
