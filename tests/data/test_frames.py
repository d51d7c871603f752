"""Frames and series of pandas, Polars and Arrow, as people hold them."""

import decimal

import jax.numpy as jnp
import numpy as np
import pytest

import jaxscore as js
from jaxscore._data import frames
from tests.support.optional import load

pd, pl, pa = load("pandas"), load("polars"), load("pyarrow")
A, B = [1, 0, 3], [2.0, 5.0, 4.0]
TABLE = np.column_stack([A, B])
KINDS = {
    "pandas": lambda columns: pd.DataFrame(columns),
    "nullable pandas": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas on arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda columns: pl.DataFrame(columns),
    "arrow table": lambda columns: pa.table(columns),
    "arrow batch": lambda columns: pa.record_batch(columns),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=list(KINDS))
ODD = {
    "integer names": lambda: pd.DataFrame(TABLE),
    "repeated names": lambda: pd.DataFrame(TABLE, columns=["a", "a"]),
    "repeated arrow names": lambda: pa.table([A, B], names=["a", "a"]),
    "two levels": lambda: pd.DataFrame({("a", 1): A, ("a", 2): B}),
    "numeric categories": lambda: pd.DataFrame({"a": pd.Categorical(A), "b": B}),
    "arrow dictionary": lambda: pa.table({"a": pa.array(A).dictionary_encode(), "b": B}),
    "decimals": lambda: pa.table({"a": [*map(decimal.Decimal, A)], "b": B}),
    "polars vectors": lambda: pl.Series(TABLE),
    "polars lists": lambda: pl.Series(TABLE.tolist()),
    "pandas lists": lambda: pd.Series(TABLE.tolist()),
    "arrow lists": lambda: pa.array(TABLE.tolist()),
    "an index in arrow": lambda: pa.table(pd.DataFrame({"a": A, "b": B}, [5, 9, 8])),
    "an index in polars": lambda: pl.DataFrame({"a": A, "b": B, "__index_level_0__": [*"xyz"]}),
    "arrow vectors": lambda: pa.chunked_array([TABLE.tolist()], pa.list_(pa.float64(), 2)),
}
SERIES = {
    "pandas": lambda values: pd.Series(values, ["columns", "name", "x"], "Int64", name="dose"),
    "categorical": lambda values: pd.Series(values, dtype="category", name=0),
    "polars": lambda values: pl.Series("dose", values),
    "arrow column": lambda values: pa.chunked_array([values]),
    "arrow dictionary": lambda values: pa.chunked_array([values]).dictionary_encode(),
    "arrow array": lambda values: pa.array(values),
}


def first_plus_ten_times_second(data):
    return js.score(js.log_score, lambda _, x: -(x[0] + 10 * x[1]), 0.0, data).tolist()


def location(mean, x):
    return -jnp.sum((x - mean) ** 2) / 2


@each_kind
def test_columns_may_be_called_after_attributes(make):
    frame = make({"name": A, "columns": B})
    assert frames.column_names(frame) == ["name", "columns"]
    assert first_plus_ten_times_second(frame) == [21, 50, 43]


@pytest.mark.parametrize("make", ODD.values(), ids=list(ODD))
def test_odd_columns_are_read_by_position(make):
    assert first_plus_ten_times_second(make()) == [21, 50, 43]


@each_kind
def test_a_product_takes_columns_by_name(make):
    rule = js.Product({"name": js.Hyvarinen(), "b": js.Hyvarinen()})
    frame = make({"b": B, "place": [*"xyz"], "name": A})
    scores = js.score(rule, lambda _, x: x["name"] * x["b"] ** 2, 0.0, frame)
    a, b = TABLE.T
    np.testing.assert_allclose(scores, b**4 / 2 + 2 * a + 2 * (a * b) ** 2)


@each_kind
def test_held_out_columns_are_put_in_order(make):
    frame, held_out = make({"a": A, "b": B}), make({"b": B, "a": A})
    result = js.fit(js.Hyvarinen(), location, np.zeros(2), frame, validation=held_out, check=False)
    np.testing.assert_allclose(result.estimate, TABLE.mean(0))


@each_kind
def test_a_gap_is_named_by_its_row(make):
    with pytest.raises(ValueError, match=r"Row 1 of `data`.*not finite"):
        first_plus_ten_times_second(make({"a": [True, None, False], "b": B}))


@each_kind
def test_a_column_that_holds_no_numbers_is_named(make):
    days = np.arange(3).astype("datetime64[ms]")
    for values, message in ([*"xyz"], "column 'c'.*encode"), (days, "Column 'c'.*days since"):
        with pytest.raises(TypeError, match=message):
            first_plus_ten_times_second(make({"b": B, "c": values}))


def test_a_missing_category_in_an_arrow_table_is_a_gap():
    with pytest.raises(ValueError, match=r"Row 1 of `data`.*not finite"):
        codes = pa.array([1, None, 3]).dictionary_encode()
        first_plus_ten_times_second(pa.table({"a": codes, "b": B}))


def test_a_column_of_polars_labels_is_not_read_as_its_codes():
    for dtype in pl.Categorical, pl.Enum([*"xyz"]):
        with pytest.raises(TypeError, match=r"column 'c'.*to_dummies"):
            first_plus_ten_times_second(
                pl.DataFrame({"b": B, "c": pl.Series([*"xyz"], dtype=dtype)})
            )


def test_a_series_is_called_by_its_name():
    found = {kind: frames.column_names(make(A)) for kind, make in SERIES.items()}
    assert found == dict.fromkeys(SERIES) | {"pandas": ["dose"], "polars": ["dose"]}


@pytest.mark.parametrize("make", SERIES.values(), ids=list(SERIES))
def test_a_series_is_one_column(make):
    assert js.loss(js.log_score, lambda _, x: -x, 0.0, make(A), weights=make(A)) == 10 / 4
    with pytest.raises(ValueError, match=r"Row 1 of `data`.*not finite"):
        js.score(js.Hyvarinen(), location, 0.0, make([1, None, 3]))
