"""Turn what a user passes into one array: in memory or, if it is large, left where it is."""

import dataclasses
import math
import numbers
from typing import Any, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Int

from .._compiler.footprint import accelerator_memory
from .._core.settings import is_concrete, overflows, unmasked
from . import frames
from .sharding import gather_rows, in_any_process

Index = int | slice | Int[np.ndarray, "..."]
RowNumbers = Int[np.ndarray, " rows"]

# A CPU works on an array in place, but converting a larger one would double too much memory.
_MOST_BYTES_ON_CPU = 2**30
# The rest of an accelerator's memory is left to the model and its derivatives.
_SHARE_OF_MEMORY = 1 / 8


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """A host array whose rows are converted to `dtype` only as they are read.

    Row i is `array[places[i]]`, or just `array[i]`. With `owners` it is distributed: row i is in
    the `array` of process `owners[i]`, and only that process can index it. `is_large` says that
    the devices cannot hold all the rows at once.
    """

    array: np.ndarray
    dtype: np.dtype
    places: RowNumbers | None = None
    owners: RowNumbers | None = None
    is_large: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.array.shape[1:]

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.array if self.places is None else self.places)

    def __getitem__(self, index: Index) -> np.ndarray:
        places = index if self.places is None else self.places[index]
        return _narrowed(np.asarray(self.array[places]), self.dtype)

    def select(self, index: RowNumbers) -> Self:
        """Some of the rows, without reading them."""
        places = index if self.places is None else self.places[index]
        owners = None if self.owners is None else self.owners[index]
        return dataclasses.replace(self, places=places, owners=owners)


AnyArray = Array | np.ndarray | Stored


def is_distributed(array: object) -> TypeGuard[Stored]:
    return isinstance(array, Stored) and array.owners is not None


def take(array: AnyArray, index: Index) -> Array | np.ndarray:
    """`array[index]`. If the array is distributed, every process must ask for the same rows."""
    if not isinstance(array, Stored) or array.owners is None:
        return array[index]
    wanted = np.arange(*index.indices(len(array))) if isinstance(index, slice) else index
    owners = array.owners[np.ravel(wanted)]
    own = array[np.ravel(wanted)[owners == jax.process_index()]]
    return gather_rows(own, owners).reshape((*np.shape(wanted), *own.shape[1:]))


def piece_bytes() -> int:
    """How much of a stored array to move to a device at once."""
    return 2**24 if accelerator_memory() is None else 2**28


def _stays_on_host(array: np.ndarray, is_mapped: bool) -> bool:
    if array.nbytes <= piece_bytes():
        return False
    if (memory := accelerator_memory()) is None:
        return is_mapped or array.nbytes > _MOST_BYTES_ON_CPU
    return array.nbytes > memory * _SHARE_OF_MEMORY


def as_array(value: Any, name: str) -> AnyArray:
    """An array, list, frame or series as rows of numbers, in JAX's current precision."""
    if is_distributed(value):
        dtype = float if in_any_process(overflows(value.array)) else value.dtype
        return dataclasses.replace(value, dtype=jax.dtypes.canonicalize_dtype(dtype))
    if not isinstance(value, jax.Array):
        value = _from_host(value, name) if is_on_host(value) else jnp.asarray(value)
    if value.ndim == 0:
        raise ValueError(f"{name} is a single value. Stack the rows along axis 0, as in `[x]`.")
    return value


def is_on_host(value: object) -> bool:
    if isinstance(value, list | tuple):
        return is_concrete(value)
    return not isinstance(value, jax.Array)


def _from_host(value: Any, name: str) -> np.ndarray | Stored:
    value = unmasked(value)
    if isinstance(value, list | tuple):
        parts = [_to_numpy(part, name) for part in value]
    else:
        parts = _to_numpy(value, name)
    try:
        array = np.asarray(parts)
        if array.dtype == object and array.ndim == 1 and all(map(np.ndim, array)):
            array = np.asarray(list(array))  # A column of vectors comes as an array of arrays.
    except ValueError:
        raise ValueError(
            f"The rows of {name} differ in shape. Give them all one shape."
            + " A tuple is read as rows: pass columns as a dict." * isinstance(value, tuple)
        ) from None
    if array.dtype == object and array.ndim:
        array = _from_objects(array, name, frames.frame_columns(value))
    if not (array.dtype.kind in "biufc" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(
            f"{name} must hold numbers, but is a {type(value).__name__} of {array.dtype}. "
            "Pass an array, a list of rows, or a frame of numeric columns."
            + " Call `.collect()` on a lazy frame."
            * hasattr(value, "collect")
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
    return _narrowed(array, dtype)


def _to_numpy(value: Any, name: str) -> Any:
    """Something that `np.asarray` reads rightly, or an error."""
    if isinstance(value, float | int | list | tuple):
        return value
    if frames.is_frame_or_series(value):
        return frames.to_numpy(value, name)
    if hasattr(value, "todense"):
        raise TypeError(
            f"{name} is a sparse matrix. Make it dense with `.toarray()` or `.todense()`, a batch "
            "of rows at a time if it is large."
        )
    if getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M"):
        remedy = frames.REMEDY_FOR_TIMES
        raise TypeError(f"{name} must hold numbers, but holds {value.dtype}. {remedy}.")
    return value


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return isinstance(array, np.memmap)


def _narrowed(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def _is_number(item: object) -> bool:
    # NumPy counts a duration as an integer.
    return isinstance(item, numbers.Number | np.bool_) and not isinstance(item, np.timedelta64)


def is_missing(item: object) -> bool:
    """Whether one value is None, NaN, masked, or pandas' NA."""
    equal = item == item  # NA answers a comparison with NA.
    return item is None or not (isinstance(equal, bool | np.bool_) and equal)


def _from_objects(array: np.ndarray, name: str, columns: list[Any] | None) -> np.ndarray:
    """Mixed or nullable columns in one type. Missing values become NaN, to be reported by row."""
    is_number = np.asarray(np.frompyfunc(_is_number, 1, 1)(array), bool)
    for position in map(tuple, np.argwhere(~is_number)):
        if isinstance(item := array[position], np.ndarray) or not is_missing(item):
            column = "" if columns is None else f", column {columns[position[1]]!r},"
            raise TypeError(
                f"Row {position[0]}{column} of {name} holds {item!r}, which is not a number. "
                "Select the numeric columns, or encode this one, as `get_dummies` or "
                "`to_dummies` does."
            )
    values = np.reshape(np.where(is_number, array, np.nan).tolist(), array.shape)
    return values.astype(float) if values.dtype == object else values
