"""Read a table as people hold it into numbers, and give numbers back as a table like it."""

import math
import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Float
from sklearn.utils import check_array

from .. import Domain
from ._columns import column_of

Numbers = Float[np.ndarray, "rows columns"]


class Schema:
    """The columns of the table that was fitted, and its kind."""

    def __init__(self, table: Any, domains: Mapping[Hashable, Domain | None] | None):
        frame = _as_frame(table)
        arrays = _arrays(table if frame is None else frame)
        names, given = list(arrays), {}
        if not isinstance(domains, Mapping | None):
            raise TypeError(f"`domains` must be a dict from columns to domains, got {domains!r}.")
        for key, domain in (domains or {}).items():
            if key not in names and key not in range(len(names)):
                raise ValueError(f"`domains` names {key!r}, but the columns are {names}.")
            if not isinstance(domain, Domain | None):
                raise TypeError(f"`domains[{key!r}]` must be a `Domain` or None, got {domain!r}.")
            given[key if key in names else names[key]] = domain  # pyright: ignore[reportCallIssue, reportArgumentType]
        self.columns = [
            column_of(name, values, _categories(frame, name), given)
            for name, values in arrays.items()
        ]
        self._like: Any = _as_array(table)[:0] if frame is None else frame.head(0).to_native()
        self.has_names = frame is not None

    def read(self, table: Any) -> Numbers:
        """Rows with the same columns: by name if both tables have names, or else in order."""
        frame, names = _as_frame(table), [column.name for column in self.columns]
        if frame is not None and self.has_names:
            if absent := [name for name in names if name not in frame.columns]:
                raise ValueError(f"`X` lacks the columns {absent}, which `fit` was given.")
            frame = frame[:, [frame.columns.index(name) for name in names]]
        arrays = _arrays(table if frame is None else frame)
        if len(arrays) != len(names):
            raise ValueError(
                f"X has {len(arrays)} features, but the model is expecting {len(names)} features "
                "as input: the columns that `fit` was given."
            )
        return np.column_stack(
            [c.read(a) for c, a in zip(self.columns, arrays.values(), strict=True)]
        )

    def written(self, rows: Numbers) -> Any:
        """A table of the kind that was fitted, with its names, labels and types."""
        arrays = [column.written(x) for column, x in zip(self.columns, rows.T, strict=True)]
        if not self.has_names:
            kind = self._like.dtype
            return np.column_stack(arrays).astype(object if kind.kind == "U" else kind)
        like = nw.from_native(self._like, eager_only=True)
        columns = dict(zip(like.columns, (array.tolist() for array in arrays), strict=True))
        table = nw.from_dict(columns, backend=like.implementation).to_native()
        if like.implementation.is_pandas_like():
            return table.astype(self._like.dtypes.to_dict())
        for place, field in enumerate(
            self._like.schema if like.implementation.is_pyarrow() else ()
        ):
            if hasattr(field.type, "index_type"):  # Arrow casts only text to a dictionary.
                table = table.set_column(place, field.name, table[place].dictionary_encode())
        return table.cast(self._like.schema)


def _as_frame(table: Any) -> nw.DataFrame[Any] | None:
    if nw.dependencies.is_into_series(table):
        return nw.from_native(table, series_only=True).to_frame()
    if nw.dependencies.is_into_dataframe(table):
        return nw.from_native(table, eager_only=True)
    return nw.from_arrow(table, backend="pyarrow") if hasattr(table, "__arrow_c_stream__") else None


def _as_array(table: Any) -> np.ndarray:
    if np.ma.is_masked(table):
        table = np.where(table.mask, None, table.data)  # pyright: ignore[reportCallIssue, reportArgumentType]
    elif isinstance(table, list | tuple) and np.asarray(table).dtype.kind == "U":
        table = np.array(table, object)  # NumPy would turn the numbers into text.
    return check_array(table, dtype=None, ensure_all_finite=False)  # pyright: ignore[reportArgumentType]


def _arrays(table: Any) -> dict[Hashable, np.ndarray]:
    """Each column's values, as booleans, numbers or objects, once none is found to be missing."""
    if not isinstance(table, nw.DataFrame):
        return {name: _checked(name, values) for name, values in enumerate(_as_array(table).T)}
    if not math.prod(table.shape):
        raise ValueError(f"`X` is empty (shape {table.shape}). Pass at least one row and column.")
    arrays = {}
    for column in table.iter_columns():
        if column.dtype.is_temporal() or column.dtype.is_nested():
            raise ValueError(
                f"Column {column.name!r} holds {column.dtype}. Leave it out, or convert it to "
                "numbers, such as days since the first."
            )
        if column.null_count():
            raise _gap(column.name, int(np.argmax(column.is_null().to_numpy())))
        arrays[column.name] = _checked(column.name, column.to_numpy())
    return arrays


def _checked(name: Hashable, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        items = list(values) if values.dtype.kind in "mM" else values.tolist()
        # NaN differs from itself, and pandas' NA does not know.
        is_known = [item is not None and str(item == item) == "True" for item in items]
        if not all(is_known):
            raise _gap(name, is_known.index(False))
        if not all(isinstance(item, numbers.Number | np.bool_) for item in items):
            return np.fromiter(items, object)
        values = np.array(items)
        values = values if values.dtype.kind in "biuf" else values.astype(float)
    if not np.isfinite(values).all():
        raise _gap(name, int(np.argmin(np.isfinite(values))))
    return values


def _gap(name: Hashable, row: int) -> ValueError:
    return ValueError(
        f"Row {row} of column {name!r} is missing, NaN or infinite. Drop or fill such rows."
    )


def _categories(frame: nw.DataFrame[Any] | None, name: Any) -> list[Any] | None:
    """Those that a categorical column lists. In Polars only an `Enum` has a list of its own."""
    column = None if frame is None else frame.get_column(name)
    if column is None or column.dtype not in (nw.Categorical, nw.Enum):
        return None
    is_shared = column.implementation.is_polars() and column.dtype == nw.Categorical
    return [] if is_shared else column.cat.get_categories().to_list()
