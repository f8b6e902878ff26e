import datetime as dt
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from cookoff.columns.kinds.sparse import SparseEncoder
from cookoff.columns.schema import Schema
from cookoff.columns.table import read_target, read_weights
from cookoff.serialization.component import (
    deserialize_component,
    restore_component,
    serialize_component,
)

ROWS = range(60)
WHEN = pl.Series([dt.datetime(2020, 1, 1) + dt.timedelta(hours=37 * i) for i in ROWS])
COLUMNS = {
    "id": ("identifier", list(ROWS)),
    "code": ("identifier", [f"A-{i}" for i in ROWS]),
    "price_index": ("number", list(ROWS)),
    "same": ("constant", [1] * 60),
    "ratio": ("number", [np.inf, None, -np.inf, 0.5, 2.0] * 12),
    "money": ("number", [Decimal(i) / 4 for i in ROWS]),
    "wait": ("number", [dt.timedelta(minutes=i) for i in ROWS]),
    "clock": ("number", [dt.time(3, i) for i in ROWS]),
    "colour": ("category", ["red", None, "blue"] * 20),
    "postcode": ("category", ["01234", "99999"] * 30),
    "flag": ("boolean", [True, False, None] * 20),
    "iso": ("date", WHEN.cast(pl.String)),
    "zoned": ("date", WHEN.dt.replace_time_zone("Asia/Tokyo")),
    "remark": ("text", [f"a {['Red', 'big', 'old'][i % 3]} car {i}" for i in ROWS]),
}
FRAME = pl.DataFrame({name: values for name, (_, values) in COLUMNS.items()})
SCHEMA = Schema.infer(FRAME)


@pytest.mark.parametrize(
    "X",
    [
        FRAME,
        FRAME.to_arrow(),
        FRAME.to_pandas(),
        FRAME.to_pandas().astype(object),
        FRAME.to_pandas().convert_dtypes(),
        FRAME.to_pandas(use_pyarrow_extension_array=True),
        FRAME.to_dicts(),
    ],
)
def test_every_container_and_batch_size_gives_the_same_numbers(X):
    assert Schema.infer(X).kinds == {name: kind for name, (kind, _) in COLUMNS.items()}
    expected = SCHEMA.encode(FRAME)
    assert not np.isinf(expected).any()
    assert_array_equal(SCHEMA.encode(X), expected)
    for row in range(5):
        assert_array_equal(SCHEMA.encode(X[row : row + 1])[0], expected[row])


def test_row_order_and_serialization_change_nothing():
    assert Schema.infer(FRAME.reverse()) == SCHEMA
    document = json.loads(json.dumps(serialize_component(SCHEMA)[0]))
    loaded = deserialize_component(document, {}, Schema)
    assert loaded == SCHEMA
    assert_array_equal(loaded.encode(FRAME), SCHEMA.encode(FRAME))


@pytest.mark.parametrize(
    "change",
    [
        {"named": 1},
        {"columns": [3]},
        {"columns": [*SCHEMA.columns, "id"]},
        {"columns": SCHEMA.columns[1:]},
        {"excluded": {"id": "number", "code": "identifier", "same": "constant"}},
        {"excluded": dict.fromkeys(["id", "code", "same", "money"], "constant")},
        {"excluded": dict.fromkeys(SCHEMA.columns, "constant"), "encoders": []},
        {"embedded": list(Schema.infer({"money": [f"{i}h 5m" for i in ROWS]}).encoders.values())},
        {"inactive": Schema.infer(FRAME.select("money"))},
        {"columns": ["X"], "excluded": {}, "encoders": [SparseEncoder("X", 200)]},
    ],
)
def test_an_inconsistent_stored_schema_is_rejected(change):
    with pytest.raises(ValueError, match="schema component is damaged"):
        restore_component(Schema, SCHEMA.get_state() | change)


@pytest.mark.parametrize("n_rows", [1, 40])
@pytest.mark.parametrize(
    ("value", "code"), [(10, 1), (10.0, 1), ("10", 1), ("10.0", 1), (None, 2), (7, np.nan)]
)
def test_a_category_matches_in_any_type(value, code, n_rows):
    schema = Schema.infer(pl.DataFrame({"k": [10, 9, None]}), {"k": "category"})
    assert_array_equal(schema.encode(pl.DataFrame({"k": [value] * n_rows})), code)


def test_an_ordered_category_keeps_its_order():
    X = pd.DataFrame({0: pd.Categorical(["high", "low"], ["low", "high"], ordered=True)})
    assert_array_equal(Schema.infer(X).encode(X), [[1], [0]])


def test_columns_are_matched_by_name():
    shuffled = FRAME.select(SCHEMA.used_columns[::-1]).with_columns(extra=1)
    assert_array_equal(SCHEMA.encode(shuffled), SCHEMA.encode(FRAME))
    with pytest.raises(ValueError, match="'money'"):
        SCHEMA.encode(FRAME.drop("money"))


def test_a_numeric_array_keeps_every_column():
    X = np.column_stack([np.arange(5000.0), np.ones(5000), np.full(5000, np.nan)])
    schema = Schema.infer(X)
    assert_array_equal(schema.encode(X), X)
    assert schema.encoders["x0"].high == 4999


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (sparse.eye(3).tocsr(), "Sparse"),
        (np.eye(3) * 1j, "Complex"),
        (np.ones(3), "Reshape"),
        (np.ones((0, 3)), "no rows"),
        (np.ones((1, 20_001)), "limit"),
        (pd.DataFrame(np.eye(2), columns=["a", "a"]), "repeats 'a'"),
    ],
)
def test_bad_tables_are_rejected(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Schema.infer(X)


def test_targets_and_weights():
    for y in ([1, None], [[1], [np.nan]], pd.Series([1, None], dtype="Int64"), ["1", "NA"]):
        assert_array_equal(read_target(y, 2), [1, np.nan])
    for y, message in ((["a", "b"], "text"), ([1, np.inf], "infinity"), ([1], "inconsistent")):
        with pytest.raises(ValueError, match=message):
            read_target(y, 2)
    with pytest.raises(ValueError, match="negative"):
        read_weights([1, -1], 2)
