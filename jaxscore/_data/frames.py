"""Data frames and series of pandas, Polars and Arrow. No other module asks which it was given."""

from collections.abc import Sequence
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2 import dependencies

REMEDY_FOR_TIMES = (
    "Leave it out, or convert it to a unit of your choice, such as days since the first"
)
# Asking narwhals about each of these would add to the time of every batch.
_USUAL = (np.ndarray, type(None), dict, list, tuple, np.generic, jax.Array)


def is_frame_or_series(value: object) -> bool:
    return is_frame(value) or _is_series(value)


def is_frame(value: object) -> bool:
    return not isinstance(value, _USUAL) and (
        dependencies.is_into_dataframe(value) or _is_arrow_frame(value)
    )


def _is_series(value: object) -> bool:
    return not isinstance(value, _USUAL) and dependencies.is_into_series(value)


def frame_columns(data: Any) -> list[Any] | None:
    """The names of a frame's columns, which may be of any type and may repeat. Otherwise None."""
    if not is_frame(data):
        return None
    # Arrow and Parquet keep a pandas index, such as `dropna` leaves, as a column of this name.
    return [name for name in _all_columns(data) if not str(name).startswith("__index_level_")]


def _all_columns(frame: Any) -> list[Any]:
    return list(frame.column_names if _is_arrow_frame(frame) else frame.columns)


def column_names(data: Any) -> list[Any] | None:
    """For messages: a frame's columns, or a series' name if it has one. Otherwise None."""
    if not _is_series(data):
        return frame_columns(data)
    name = nw.from_native(data, series_only=True).name
    return [name] if isinstance(name, str) and name else None


def select_columns(frame: Any, names: list[Any]) -> Any:
    """A frame of the same kind with these columns, in this order."""
    return frame.select(names) if _is_arrow_frame(frame) else frame[names]


def in_order(data: Any, names: Sequence[object] | None) -> Any:
    """A frame that has just these columns, in their order. Anything else, as it is."""
    own, names = frame_columns(data) or [], list(names or ())
    is_shuffled = own != names and len(own) == len(set(own)) and set(own) == set(names)
    return select_columns(data, names) if is_shuffled else data


def pandas_index(value: Any) -> Any:
    """The row labels of a pandas frame or series. Otherwise None."""
    return nw.maybe_get_index(_in_narwhals(value)) if is_frame_or_series(value) else None


def to_numpy(value: Any, name: str) -> np.ndarray:
    """The values of a frame or series, unless a column is of a type that NumPy would misread.

    Beside a column of numbers, for example, a date would become one.
    """
    if (columns := frame_columns(value)) is not None and columns != _all_columns(value):
        value = select_columns(value, columns)
    dtypes = (frame := _in_narwhals(value)).schema.dtypes()
    for place, dtype in enumerate(dtypes):
        if remedy := _remedy_for(dtype):
            where = name if columns is None else f"Column {columns[place]!r} of {name}"
            raise TypeError(f"{where} must hold numbers, but holds {dtype}. {remedy}.")
    array = np.asarray(value)
    if nw.Categorical in dtypes:  # Arrow turns a missing category into one of the others.
        missing = np.column_stack([column.is_null() for column in frame.iter_columns()])
        if missing.any():
            array = np.where(missing.reshape(array.shape), np.array(None), array)
    return array


def _is_arrow_frame(value: object) -> bool:
    # Narwhals does not know the record batch, which is what Arrow's readers yield.
    arrow = dependencies.get_pyarrow()
    return arrow is not None and isinstance(value, arrow.Table | arrow.RecordBatch)


def _in_narwhals(value: Any) -> nw.DataFrame[Any]:
    """A frame with its columns numbered where their names may repeat, which narwhals refuses."""
    value = nw.to_native(value, pass_through=True)
    if not is_frame(value):
        return nw.from_native(value, series_only=True).alias("values").to_frame()
    names = _all_columns(value)
    if _is_arrow_frame(value):
        value = dependencies.get_pyarrow().table(value.columns, list(map(str, range(len(names)))))
    elif len(set(names)) < len(names):
        value = value.set_axis(range(len(names)), axis=1)
    return nw.from_native(value, eager_only=True)


def _remedy_for(dtype: Any) -> str:
    """What to do with a column of this type. Nothing, if it may hold numbers."""
    if dtype.is_temporal():
        return REMEDY_FOR_TIMES
    if dtype == nw.Struct:
        return next(filter(None, (_remedy_for(field.dtype) for field in dtype.fields)), "")
    return _remedy_for(dtype.inner) if dtype in (nw.Array, nw.List) else ""
