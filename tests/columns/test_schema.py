import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff.columns.schema import Schema
from cookoff.serialization.component import restore_component

ROWS = range(60)
TABLE = pl.DataFrame(
    {
        "id": list(ROWS),
        "area": [None if i % 9 == 0 else i * 1.5 for i in ROWS],
        "town": [["a", "b", "c", None][i % 4] for i in ROWS],
        "sold": [datetime.datetime(2020, 1, 1) + datetime.timedelta(hours=301 * i) for i in ROWS],
        "new": [i % 3 == 0 for i in ROWS],
        "remark": [f"{'sunny' if i % 2 else 'dark'} flat number {i}" for i in ROWS],
        "country": ["x"] * 60,
    }
)


def test_kinds():
    kinds = ["identifier", "number", "category", "date", "boolean", "text", "constant"]
    assert list(Schema.infer(TABLE).kinds.values()) == kinds
    changed = Schema.infer(TABLE, {"area": "category", "town": "ignore"}).kinds
    assert (changed["area"], changed["town"]) == ("category", "dropped")


@given(st.integers(0, 59), st.integers(1, 40))
def test_any_rows_in_any_container_encode_equally(start, length):
    schema = restore_component(Schema, Schema.infer(TABLE).get_state())
    expected, rows = Schema.infer(TABLE).encode(TABLE)[start:][:length], TABLE.slice(start, length)
    for table in (rows, rows.to_pandas(), rows.to_arrow(), rows.to_dicts(), rows.drop("id")):
        np.testing.assert_array_equal(schema.encode(table), expected)


def test_a_category_matches_in_any_dtype():
    schema = Schema.infer(pd.DataFrame({"zone": pd.Categorical([1, 2, 3, 1])}))
    for value in (2, 2.0, "2"):
        assert schema.encode(pd.DataFrame({"zone": [value]})) == [[1]]
    assert np.isnan(schema.encode(pd.DataFrame({"zone": [9]})))


def test_text_in_a_column_of_numbers_is_reported():
    with pytest.raises(ValueError, match=r"'area'.*'large'"):
        Schema.infer(TABLE).encode(TABLE.with_columns(area=pl.lit("large")))


def test_too_many_columns_are_rejected():
    with pytest.raises(ValueError, match="limit"):
        Schema.infer(np.zeros((2, 20_001)))
