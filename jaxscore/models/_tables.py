"""Read a table as people hold it into numbers, and give numbers back as a table like it."""

import numbers
import warnings
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.utils import check_array

from .. import Domain, FitWarning
from ._columns import Known, Numeric, column_of

Numbers = Float[np.ndarray, "rows columns"]


class Header:
    """The columns of the table that was fitted, by which those of later tables are found.

    Attributes:
        names: an array's are 0, 1 and so on.
        categories: those that each categorical column lists.
    """

    def __init__(self, table: Any, model: str = "the model"):
        frame = as_frame(table)
        names = range(_as_array(table).shape[1]) if frame is None else frame.columns
        self.names: list[Any] = [*names]
        self.categories = {
            column.name: _categories(column)
            for column in (() if frame is None else frame.iter_columns())
            if column.dtype in (nw.Categorical, nw.Enum)
        }
        self.has_names, self._model = frame is not None, model

    def known(self, table: Any, names: Collection[Any]) -> tuple[int, list[Known]]:
        """The number of rows, and these columns: by name if both tables have names, or in order."""
        frame = as_frame(table)
        count, width = (table := _as_array(table) if frame is None else frame).shape
        if not count * width:
            raise ValueError(
                f"`X` is empty (shape {table.shape}). Pass at least one row and column."
            )
        own = frame.columns if frame is not None and self.has_names else self.names
        if names and width != len(own):
            raise ValueError(
                f"X has {width} features, but {self._model} is expecting {len(own)} features as "
                "input: the columns that `fit` was given."
            )
        if absent := [name for name in names if name not in own]:
            raise ValueError(f"`X` lacks the columns {absent}, which {self._model} reads.")
        return count, [_known(name, table[:, own.index(name)]) for name in names]


class Schema(Header):
    """The kind of each column too, which turns its values into numbers and back. A gap is NaN.

    Args:
        most_whole_labels: a column of at most so many whole numbers is discrete. With None, every
            column holds numbers, with no kind to find, and they are written as floats.
    """

    def __init__(
        self,
        table: Any,
        domains: Mapping[Hashable, Domain | None] | None = None,
        model: str = "the model",
        *,
        most_whole_labels: int | None = 10,
    ):
        super().__init__(table, model)
        frame, names, given = as_frame(table), self.names, {}
        if not isinstance(domains, Mapping | None):
            raise TypeError(f"`domains` must be a dict from columns to domains, got {domains!r}.")
        for key, domain in (domains or {}).items():
            if key not in names and key not in range(len(names)):
                raise ValueError(f"`domains` names {key!r}, but the columns are {names}.")
            if not isinstance(domain, Domain | None):
                raise TypeError(f"`domains[{key!r}]` must be a `Domain` or None, got {domain!r}.")
            given[key if key in names else names[key]] = domain  # pyright: ignore[reportCallIssue, reportArgumentType]
        like: Any = _as_array(table)[:0].copy() if frame is None else frame.head(0)
        if most_whole_labels is None:
            self.columns = [*map(Numeric, names)]
            like = np.zeros(0) if frame is None else like.select(nw.all().cast(nw.Float64))
        else:
            self.columns = [
                column_of(x, self.categories.get(x.name), given, most_whole_labels)
                for x in self.known(table, names)[1]
            ]
        self._like = nw.to_native(like, pass_through=True)
        self.floors = [getattr(column, "floor", -np.inf) for column in self.columns]

    def read(self, table: Any) -> Numbers:
        count, columns = self.known(table, self.names)
        rows = np.full((count, len(columns)), np.nan)
        for x, column, values in zip(rows.T, self.columns, columns, strict=True):
            x[values.index] = column.read(values) if len(values) else np.nan
        return rows

    def written(self, rows: Numbers) -> Any:
        """A table of the kind that was fitted, with its names, labels and types."""
        arrays = [column.written(x) for column, x in zip(self.columns, rows.T, strict=True)]
        if not self.has_names:
            kind = self._like.dtype
            return np.column_stack(arrays).astype(object if kind.kind == "U" else kind)
        return _frame(dict(zip(self.names, arrays, strict=True)), as_frame(self._like))

    def filled(self, table: Any, rows: Numbers) -> Any:
        """A copy of a table that was read, with the entries of `rows` in its gaps."""
        gaps = np.isnan(self.read(table))
        if (frame := as_frame(table)) is None:
            found = _as_array(table.data if np.ma.isMA(table) else table).copy()
            for column, out, x, own in zip(self.columns, found.T, rows.T, gaps.T, strict=True):
                out[own] = column.written(x[own])
            return found
        names = self.names if self.has_names else frame.columns
        fitted: Any = as_frame(self._like)
        is_kin = self.has_names and fitted.implementation == frame.implementation
        for name, column, x, is_gap in zip(names, self.columns, rows.T, gaps.T, strict=True):
            if is_gap.any():
                whole, values = np.empty(len(x), object), _known(name, frame.get_column(name))
                whole[~is_gap], whole[is_gap] = values, column.written(x[is_gap])
                is_alike = is_kin and fitted.schema[name] == frame.schema[name]
                whole = whole if is_alike or column.dtype == object else np.array(whole.tolist())
                own = _frame({name: whole}, fitted if is_alike else frame, casts=is_alike)
                frame = frame.with_columns(nw.from_native(own, eager_only=True).get_column(name))
        return frame.clone().to_native()


def warn(*texts: str) -> None:
    """Give each text that is not empty as a `FitWarning`, from the caller of the caller."""
    for text in filter(None, texts):
        warnings.warn(text, FitWarning, stacklevel=3)


def without_gaps(table: pd.DataFrame) -> pd.DataFrame:
    """The complete rows, with a warning that counts the others and their gaps."""
    rows, gaps = table.dropna(), {name: n for name, n in table.isna().sum().items() if n}
    if not len(rows):
        raise ValueError(f"Every row has a gap. The columns have these numbers of them: {gaps}.")
    if gaps:
        warn(
            f"{len(table) - len(rows):,} of the {len(table):,} rows are left out, since this model "
            f"cannot use a row with a gap. The columns have these numbers of gaps: {gaps}. To keep "
            "those rows, fill them first, as `impute` of `Graph` or `NeuralDensity` does."
        )
    return rows


def refusing_gaps(table: pd.DataFrame, advice: str) -> pd.DataFrame:
    """The table, which must be complete."""
    for row, place in np.argwhere(table.isna())[:1]:
        raise ValueError(f"Row {row} of column {table.columns[place]!r} is missing. {advice}")
    return table


def _frame(arrays: dict[Any, np.ndarray], like: Any, casts: bool = True) -> Any:
    """A native table of the kind of `like`, with the types that these columns have there."""
    columns = {name: array.tolist() for name, array in arrays.items()}
    kind = like.implementation
    table = nw.from_dict(columns, backend=kind).to_native()
    like = like[:, [*map(like.columns.index, columns)]].to_native()
    if not casts:
        return table
    if kind.is_pandas_like():
        return table.astype(like.dtypes.to_dict())
    for place, field in enumerate(like.schema if kind.is_pyarrow() else ()):
        if hasattr(field.type, "index_type"):  # Arrow casts only text to a dictionary.
            table = table.set_column(place, field.name, table[place].dictionary_encode())
    return table.cast(like.schema)


def as_frame(table: Any) -> nw.DataFrame[Any] | None:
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


def _known(name: Hashable, column: Any) -> Known:
    """The values in a column of an array or a frame, without those that are missing."""
    rows = np.arange(len(column))
    if isinstance(column, nw.Series):
        if column.dtype.is_temporal() or column.dtype.is_nested():
            raise ValueError(
                f"Column {name!r} holds {column.dtype}. Leave it out, or convert it to numbers, "
                "such as days since the first."
            )
        # A null would change the type of the other values.
        rows = rows[~column.is_null().to_numpy().astype(bool)]
        column = column.drop_nulls().to_numpy()
    rows, values = rows[kept := ~pd.isna(column)], column[kept]
    if values.dtype.kind not in "biuf":
        items = list(values) if values.dtype.kind in "mM" else values.tolist()
        if odd := [item for item in items if not isinstance(item, Hashable)]:
            raise TypeError(
                f"Column {name!r} holds {odd[0]!r}, but the argument must be a table of strings, "
                "numbers or categories. Leave it out."
            )
        values = np.fromiter(items, object)
        if all(isinstance(item, numbers.Number | np.bool_) for item in items):
            values = np.array(items)
            values = values if values.dtype.kind in "biuf" else values.astype(float)
    if values.dtype.kind == "f" and np.isinf(values).any():
        row = rows[np.argmax(np.isinf(values))]
        raise ValueError(f"Row {row} of column {name!r} is infinite. Drop or mend such rows.")
    return pd.Series(values, rows, values.dtype, name)


def _categories(column: Any) -> list[Any]:
    """In Polars only an `Enum` has a list of its own."""
    is_shared = column.implementation.is_polars() and column.dtype == nw.Categorical
    return [] if is_shared else column.cat.get_categories().to_list()
