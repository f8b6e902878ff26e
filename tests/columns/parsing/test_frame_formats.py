"""A column means the same in a frame as in a file, and a schema reads it raw or typed."""

import datetime as dt
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cookoff import DataWarning, read_table
from cookoff.columns.checks import list_data_warnings
from cookoff.columns.migration import migrate_schema
from cookoff.columns.schema import Schema
from cookoff.columns.table import read_target
from cookoff.serialization.component import deserialize_component, restore_component

DAY = dt.datetime(2019, 3, 25)
FORMATTERS = {
    "dollars": ("number", lambda k: f"${k * 1000 + 1000:,}"),
    "euros": ("number", lambda k: f"{k}.{k % 7}00,50 €" if k else "0,50 €"),
    "percent": ("number", lambda k: f"{k / 4}%"),
    "comma": ("number", lambda k: f"{k},5"),
    "kilos": ("number", lambda k: f"{k} kg"),
    "time": ("number", lambda k: f"{k % 12 + 1}:05 pm"),
    "duration": ("number", lambda k: f"{k + 24}:30"),
    "american": ("date", lambda k: f"{DAY + dt.timedelta(k):%m/%d/%Y}"),
    "german": ("date", lambda k: f"{DAY + dt.timedelta(k, 977 * k):%d.%m.%Y %H:%M}"),
    "named": ("date", lambda k: f"{DAY + dt.timedelta(k):%b %d, %Y}"),
    "zoned": ("date", lambda k: f"{DAY + dt.timedelta(k):%Y-%m-%dT%H:%M:%S}+05:30"),
    "boolean": ("boolean", lambda k: ["TRUE", "false"][k % 2]),
    "postcode": ("category", lambda k: f"0{k % 5}067"),
    "card": ("category", lambda k: str(9_300_000_000_000_000 + k % 5)),
}


def round_trip(schema):
    return restore_component(Schema, schema.get_state())


def collect_warnings(X):
    schema = Schema.infer(X)
    return " ".join(list_data_warnings(schema, schema.encode(X), np.zeros(len(X)), has_time=True))


@pytest.mark.parametrize("name", FORMATTERS)
@settings(max_examples=4)
@given(st.lists(st.integers(0, 300) | st.none(), max_size=25))
def test_a_frame_is_read_like_its_file(tmp_path_factory, name, keys):
    kind, format_value = FORMATTERS[name]
    raw = pl.DataFrame(
        {"x": [None if k is None else format_value(k) for k in [0, 1, *keys]], "k": "a"}
    )
    path = tmp_path_factory.mktemp("formats") / "table.csv"
    raw.write_csv(path)
    typed, schema = read_table(path, encoding="utf-8"), round_trip(Schema.infer(raw))
    assert schema.kinds["x"] == Schema.infer(typed).kinds["x"] == kind
    expected = Schema.infer(typed).encode(typed)
    for table in (raw, typed, raw.to_pandas()):
        assert_array_equal(schema.encode(table), expected)
    assert_array_equal(schema.encode(raw[-1]), expected[-1:])


def test_one_row_uses_the_fitted_format():
    X = pl.DataFrame({"day": ["31/01/2020", "01/02/2020"], "size": ["1,5", "2.000,25"]})
    schema = round_trip(Schema.infer(X))
    assert_array_equal(
        schema.encode([{"day": "03/04/2020", "size": "1.234"}]),
        schema.encode([{"day": dt.date(2020, 4, 3), "size": 1234}]),
    )


CELL_PATTERNS = {
    "amount": r"[$]?-?[0-9]{1,4}([., ][0-9]{1,3}){0,2}( ?[%$€])?",
    "date": r"[0-3]?[0-9][-/.][01]?[0-9][-/.]20[0-9]{2}( [0-2]?[0-9]:[0-6]0)?",
}


@pytest.mark.parametrize("name", ["dollars", "euros", "percent", "comma", "american", "german"])
@settings(max_examples=15)
@given(st.data())
def test_single_cell_fast_path_equals_the_general_parser(name, data):
    kind, format_value = FORMATTERS[name]
    encoder = Schema.infer({"x": [format_value(k) for k in range(3)]}).encoders["x"]
    cell = data.draw(
        st.from_regex(CELL_PATTERNS.get(kind, CELL_PATTERNS["amount"]), fullmatch=True)
    )
    assert encoder.transform_cell(format_value(9)) is not None
    if (fast_result := encoder.transform_cell(cell)) is not None:
        assert list(fast_result) == [part[0] for part in encoder.transform(pl.Series([cell]))]


def test_ambiguous_column_stays_text_unless_another_resolves_it():
    X = pl.DataFrame({"day": ["01/02/2020", "01/03/2020"] * 2, "size": ["1,234", "5"] * 2})
    assert Schema.infer(X).kinds == {"day": "category", "size": "category"}
    assert "'day' stays text, since it is not certain whether '01/0" in collect_warnings(X)
    assert "'1,234' is 1234 or 1.234" in collect_warnings(X)
    X_with_evidence = X.with_columns(due=pl.lit("31/12/2020"), share=0.5)
    assert list(Schema.infer(X_with_evidence).kinds.values())[:2] == ["date", "number"]
    with pytest.raises(ValueError, match=r"'day'.*not certain"):
        Schema.infer(X, {"day": "date"})
    with pytest.raises(ValueError, match=r"'day'.*not certain"):
        Schema.infer(X.with_columns(day=pl.date(2020, 1, pl.int_range(1, 5)))).encode(X)


@pytest.mark.parametrize("name", ["dollars", "american"])
def test_invalid_values_are_missing(name):
    clean = pl.DataFrame({"x": [FORMATTERS[name][1](k) for k in range(40)]})
    X = pl.concat([clean, pl.DataFrame({"x": ["ask", "1 - 2"]})])
    schema = round_trip(Schema.infer(X))
    assert "in 2 of 42 rows: 'ask', '1 - 2'" in collect_warnings(X)
    assert_array_equal(np.isnan(schema.encode(X)[:, 0]), [False] * 40 + [True] * 2)
    assert np.isnan(schema.encode(X[-1])).all()
    with pytest.warns(DataWarning, match="'x'.*'ask'"):
        assert_array_equal(Schema.infer(clean).encode(X), schema.encode(X))
    with pytest.raises(ValueError, match=r"'x'.*'ask'"):
        Schema.infer(clean).encode(X[-2:])


@pytest.mark.parametrize(("template", "kind"), [("{} - 999", "number"), ("{}k", "pattern")])
def test_rare_ranges_are_invalid_but_numbers_with_suffixes_are_a_pattern(template, kind):
    cells = [*map(str, range(300, 1260, 10)), *map(template.format, range(1, 5))]
    assert Schema.infer({"x": cells}).kinds == {"x": kind}


def test_version_1_schema_reads_amounts_as_invalid():
    entry = {"column": "x", "kind": "number", "low": 0.0, "high": 9.0, "gaps": True}
    entry |= {"boolean": False, "stray_text": True}
    document = migrate_schema({"named": True, "columns": [entry]})
    schema = round_trip(deserialize_component(document, {}, Schema))
    for repeat_count in (1, 20):
        X = pl.DataFrame({"x": ["$5", "true", "3"] * repeat_count})
        assert_array_equal(schema.encode(X)[:3, 0], [np.nan, 1, 3])


def test_user_specified_kinds_override_inference():
    X = pd.DataFrame(
        {
            "id": range(30),
            "zip": [10, 20, 30] * 10,
            "day": [20240131, None, 20240301] * 10,
            "area": ["12m²", "ask", "30m²"] * 10,
            "tag": ["red", "blue", None] * 10,
            "code": [f"A{k}" for k in range(30)],
            "old": [[1]] * 30,
        }
    )
    kinds = {"id": "number", 1: "category", "day": "date", "area": "number", "tag": "text"}
    schema = round_trip(Schema.infer(X, kinds | {"code": "text", -1: "ignore"}))
    assert list(schema.kinds.values()) == [*kinds.values(), "text", "dropped"]
    encoded = dict(zip((f.name for f in schema.features), schema.encode(X)[2], strict=True))
    assert (encoded["day (month)"], encoded["area"]) == (3, 30)
    assert_array_equal(schema.encode(X[:3]), schema.encode(X)[:3])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"twon": "text"}, "Is 'town' meant"),
        ({2: "text"}, "not a column"),
        ({"town": "categorical"}, "'categorical'. The kinds are 'category', 'date', 'number'"),
        ({"town": "text", 0: "ignore"}, "two kinds"),
        ({"town": "number"}, "holds only 'a', 'b'"),
        ({"town": "date"}, "holds only 'a', 'b'"),
        (["town"], "must be a dict"),
    ],
)
def test_invalid_columns_argument_raises(columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Schema.infer({"town": ["a", "b"], "size": [1, 2]}, columns)


@pytest.mark.parametrize("repeat_count", [1, 10])
def test_category_matches_in_another_case_padding_or_width(repeat_count):
    schema = Schema.infer({"k": ["Mg", "New York", "mg"]})
    X = {"k": ["new  york ", "ＮＥＷ　ＹＯＲＫ", "Mg\xa0", " mg", "MG"] * repeat_count}
    assert_array_equal(schema.encode(X)[:5, 0], [1, 1, 0, 2, np.nan])


def test_long_integers_are_codes_unless_they_are_round():
    cards = 9_300_000_000_000_000 + np.arange(60) % 6
    X = pd.DataFrame({"card": cards, "nanoseconds": np.arange(1600, 1660) * 10**15})
    assert Schema.infer(X).kinds == {"card": "category", "nanoseconds": "number"}
    assert len(np.unique(Schema.infer(X).encode(X)[:, 0])) == 6


def test_target_is_parsed_in_any_consistent_format():
    assert_array_equal(read_target(["5.3万円", "***", "12万円"]), [5.3, np.nan, 12])
    assert_array_equal(read_target(["$81,000", "$950"]), [81000, 950])
    with pytest.raises(ValueError, match=r"'2kg'.*position 2"):
        read_target(["5g", "6g", "2kg"])
    with pytest.raises(ValueError, match="not certain"):
        read_target(["1,234", "5"])


def test_a_pandas_column_may_be_called_column_names():
    X = pd.DataFrame({"column_names": ["a", "b", "c"], "x": [1, 2, 3]})
    assert Schema.infer(X).columns == ["column_names", "x"]


@pytest.mark.parametrize("convert", [lambda X: X, lambda X: X.astype(str), pa.Table.from_pandas])
@pytest.mark.parametrize("n_rows", [1, 30])
def test_times_without_an_offset_keep_the_fitted_one(convert, n_rows):
    naive = pd.DataFrame({"at": pd.date_range("2024-01-01", periods=30, freq="7h")})
    zoned = convert(
        naive.apply(lambda column: column.dt.tz_localize(dt.timezone(dt.timedelta(hours=5.5))))
    )
    schema = round_trip(Schema.infer(zoned))
    for table in (naive, naive.astype(str), zoned):
        assert_array_equal(schema.encode(table[:n_rows]), schema.encode(zoned)[:n_rows])


def test_one_zoned_row_needs_no_system_time_zone_database():
    script = """
import polars as pl
from cookoff.columns.schema import Schema
at = pl.int_range(30, eager=True).cast(pl.Date).cast(pl.Datetime).dt.replace_time_zone("UTC")
X = pl.DataFrame({"at": at.dt.convert_time_zone("Asia/Tokyo")})
schema = Schema.infer(X)
for row in (X[:1], [{"at": "1970-01-01T00:00:00Z"}]):
    assert (schema.encode(row) == schema.encode(X)[:1]).all()
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONTZPATH": ""}
    )
