"""Read a table as people hold it into numbers, and give numbers back as a table like it."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Float
from sklearn.utils import check_array

from .. import Domain

Numbers = Float[np.ndarray, "rows columns"]
Values = Float[np.ndarray, " rows"]

_MOST_WHOLE_LABELS, _MOST_LABELS = 10, 1000
# In fewer rows than this, values that all differ are no sign of an identifier.
_ROWS_OF_IDENTIFIER = 20


@dataclasses.dataclass(frozen=True)
class Column:
    """What a column holds: `labels`, which are read as their places, or else numbers.

    Attributes:
        domain: the user's, if one was given.
        least: the least number that may be written, if they are whole.
    """

    name: Any
    labels: tuple[Any, ...] | None = None
    domain: Domain | None = None
    least: float | None = None

    def read(self, values: np.ndarray) -> Values:
        if self.labels is None:
            if values.dtype.kind not in "biuf":
                raise ValueError(f"Column {self.name!r} must hold numbers, as it did in `fit`.")
            return values.astype(float)
        places = {label: place for place, label in enumerate(self.labels)}
        codes = np.array([places.get(value, -1) for value in values.tolist()], float)
        if (unseen := np.flatnonzero(codes < 0)).size:
            raise ValueError(
                f"Row {unseen[0]} of column {self.name!r} holds {values.tolist()[unseen[0]]!r}, "
                "which `fit` did not see. Fit a categorical column that lists every label, or "
                f"pass `domains={{{self.name!r}: None}}` if it is a real number."
            )
        return codes

    def written(self, values: Values) -> np.ndarray:
        if self.labels is not None:
            return np.array(self.labels, object)[values.astype(int)]
        return values if self.least is None else np.maximum(values.round(), self.least).astype(int)


class Schema:
    """The columns of the table that was fitted, and its kind."""

    def __init__(self, table: Any, domains: Mapping[Hashable, Domain | None] | None):
        frame = _as_frame(table)
        arrays = _arrays(table if frame is None else frame)
        names, given = list(arrays), {}
        for key, domain in (domains or {}).items():
            if key not in names and key not in range(len(names)):
                raise ValueError(f"`domains` names {key!r}, but the columns are {names}.")
            if not isinstance(domain, Domain | None):
                raise TypeError(f"`domains[{key!r}]` must be a `Domain` or None, got {domain!r}.")
            given[key if key in names else names[key]] = domain  # pyright: ignore[reportCallIssue, reportArgumentType]
        self.columns = [
            _column(name, values, _categories(frame, name), given)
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
        return np.column_stack([*map(Column.read, self.columns, arrays.values())])

    def written(self, numbers: Numbers) -> Any:
        """A table of the kind that was fitted, with its names, labels and types."""
        arrays = [*map(Column.written, self.columns, numbers.T)]
        if not self.has_names:
            kind = self._like.dtype
            return np.column_stack(arrays).astype(object if kind.kind == "U" else kind)
        like = nw.from_native(self._like, eager_only=True)
        columns = dict(zip(like.columns, (array.tolist() for array in arrays), strict=True))
        table = nw.from_dict(columns, backend=like.implementation).to_native()
        if like.implementation.is_pandas_like():
            return table.astype(self._like.dtypes.to_dict())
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
        items = values.tolist()
        if gaps := [row for row, item in enumerate(items) if item is None or item != item]:
            raise _gap(name, gaps[0])
        if any(isinstance(item, str | bytes) for item in items):
            return np.array(items, object)
        values = np.array(items)
        values = values.astype(float) if values.dtype.kind not in "biuf" else values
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


def _column(
    name: Hashable,
    values: np.ndarray,
    categories: list[Any] | None,
    domains: Mapping[Hashable, Domain | None],
) -> Column:
    seen, kind = set(values.tolist()), values.dtype.kind
    is_text = kind == "O" or (categories is not None and name not in domains)
    is_whole = not is_text and bool(np.all(values == values.round() if kind == "f" else True))
    if len(seen) == 1 and kind != "b" and categories is None:
        raise ValueError(f"Column {name!r} is constant, so it has no density. Leave it out.")
    if name in domains and kind == "O":
        raise ValueError(
            f"Column {name!r} holds text, which is discrete. Leave it out of `domains`."
        )
    span = int(values.max()) - int(values.min()) + 1 if is_whole else 0
    is_identifier = len(seen) == len(values) >= _ROWS_OF_IDENTIFIER and (
        is_text or span == len(seen)
    )
    if name not in domains and (is_identifier or (is_text and len(seen) > _MOST_LABELS)):
        raise ValueError(
            f"Column {name!r} has {len(seen):,} different values in {len(values):,} rows, like an "
            f"identifier. Leave it out. A column of labels may have {_MOST_LABELS:,}."
        )
    if name in domains or not (is_text or len(seen) <= (_MOST_WHOLE_LABELS if is_whole else 2)):
        least = (0 if values.min() >= 0 else -np.inf) if is_whole else None
        return Column(name, None, domains.get(name), least)
    if kind == "b":
        seen = {False, True}
    elif 0 < span <= _MOST_WHOLE_LABELS and len(seen) > 2:  # An absent level of a scale is rare.
        seen |= {*np.arange(values.min(), values.max()).tolist()}
    return Column(
        name, tuple(sorted(seen | {*(categories or ())}, key=lambda x: (str(type(x)), x)))
    )
