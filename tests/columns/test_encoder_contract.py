"""The behavior that every registered column kind must have."""

import datetime as dt
import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from cookoff.columns.drift import DriftMonitor, DriftScreen
from cookoff.columns.kinds import ENCODERS
from cookoff.columns.schema import Schema
from cookoff.columns.table import Table
from cookoff.serialization.component import restore_component

ROWS = range(60)
WORDS = ["red", "big", "old", "new", "fast"]
COLUMNS = {
    "number": [i * 1.5 for i in ROWS],
    "boolean": [i % 3 == 0 for i in ROWS],
    "category": [WORDS[i % 5] for i in ROWS],
    "date": [dt.datetime(2020, 1, 1) + dt.timedelta(hours=301 * i) for i in ROWS],
    "text": [f"{WORDS[i % 5]} {WORDS[i // 5 % 5]} and {WORDS[i // 25]} car" for i in ROWS],
    "pattern": [f"{i % 7}h {i}m" for i in ROWS],
}
# A change to these keys changes the file format.
RANGE_KEYS = "column low high gaps stray_text spelling"
STORED_KEYS = {
    "number": RANGE_KEYS,
    "boolean": RANGE_KEYS,
    "date": f"{RANGE_KEYS} parts zone",
    "category": "column levels gaps ordered spelling unseen_rate",
    "text": "column words gaps serial",
    "pattern": "column slots patterns spelling spaced unseen_rate",
    "sparse": "column width",
}
INVALID_FIELDS = [
    ("number", {"low": 1e9}),
    ("number", {"high": float("inf")}),
    ("number", {"low": float("nan")}),
    ("date", {"low": 1e12}),
    ("date", {"parts": ()}),
    ("date", {"parts": ("epoch", "epoch")}),
    ("date", {"parts": ("year",)}),
    ("date", {"zone": "Nowhere/Land"}),
    ("category", {"levels": ()}),
    ("category", {"levels": ("a", "a")}),
    ("category", {"levels": ("a", "")}),
    ("category", {"unseen_rate": 1.0}),
    ("text", {"words": ("a", "a")}),
    ("text", {"serial": "third"}),
    ("sparse", {"width": 100}),
]


def fit_column(kind):
    """Return a table of one column, its schema and its encoder."""
    is_sparse = kind == "sparse"
    table = Table(sparse.eye(60, 200) if is_sparse else pl.DataFrame({"c": COLUMNS[kind]}))
    schema = Schema.infer(table)
    (encoder,) = schema.all_encoders
    assert encoder.kind == kind
    return table, schema, encoder


@pytest.fixture(params=[each.type_name for each in ENCODERS])
def fitted(request):
    return fit_column(request.param)


def test_all_transforms_agree_with_each_other_and_with_the_features(fitted):
    table, _, encoder = fitted
    series = pl.concat([table.get_series(0), table.get_series(0).clear(int(table.sparse is None))])
    encoded = np.column_stack(encoder.transform(series))
    assert encoded.shape == (len(series), len(encoder.features))
    assert_array_equal(encoder.transform_cells(series.to_list()), encoded)
    assert_array_equal([encoder.transform_cell(value) for value in series.to_list()], encoded)
    for feature, values in zip(encoder.features, encoded[:60].T, strict=True):
        assert feature.column == encoder.column
        assert feature.low <= values.min() <= values.max() <= feature.high
        assert not feature.n_categories or values.max() < feature.n_categories


def test_training_rows_have_no_drift(fitted):
    table, schema, _ = fitted
    monitor = DriftMonitor(schema)
    monitor.add(table)
    assert monitor.findings == []
    assert DriftScreen(schema).describe_drift(table, schema.encode(table)) == ""


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_new_missing_value_is_drift(kind):
    schema, table = fit_column(kind)[1], Table([{"c": None}])
    finding = DriftScreen(schema).describe_drift(table, schema.encode(table))
    assert finding == "Column 'c' has new missing values in 1 row."


@pytest.mark.parametrize(
    ("kind", "expected"),
    {
        "number": "0 to 88.5",
        "boolean": "true or false",
        "category": "5 categories: big, fast, new, old, red",
        "date": "2020-01-01 to 2022-01-09 23:00:00; used as time, month, day, weekday, day of year",
        "text": "used as 6 features",
        "pattern": "read as 2 numbers, as in '#h #m'",
        "sparse": "a sparse matrix of 200 columns",
    }.items(),
)
def test_description(kind, expected):
    _, schema, encoder = fit_column(kind)
    assert schema.describe_column(encoder.column).startswith(expected)


def test_state_and_pickle_round_trip(fitted):
    encoder = fitted[2]
    assert " ".join(encoder.get_state()["fields"]) == STORED_KEYS[encoder.kind]
    assert restore_component(type(encoder), encoder.get_state()) == encoder
    assert pickle.loads(pickle.dumps(encoder)) == encoder


def test_every_stored_field_is_required_and_typed(fitted):
    encoder = fitted[2]
    fields = encoder.get_state()["fields"]
    for key in fields:
        without_key = {other: value for other, value in fields.items() if other != key}
        for damaged in (without_key, fields | {key: [3]}):
            with pytest.raises(ValueError, match="component is damaged"):
                restore_component(type(encoder), {"fields": damaged})


@pytest.mark.parametrize(("kind", "change"), INVALID_FIELDS)
def test_an_invalid_stored_value_is_rejected(kind, change):
    encoder = fit_column(kind)[2]
    with pytest.raises(ValueError, match=f"{kind} component is damaged"):
        restore_component(type(encoder), {"fields": encoder.get_state()["fields"] | change})
