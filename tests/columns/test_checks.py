import datetime

import numpy as np
import polars as pl
import pytest

from cookoff.columns.checks import find_sentinel_value, list_data_warnings
from cookoff.columns.drift import DriftMonitor
from cookoff.columns.schema import Schema

RANDOM = np.random.default_rng(0)
AMOUNTS = RANDOM.lognormal(2, 0.6, 500).round(1)


def collect_warnings(table, y, has_time=False):
    schema = Schema.infer(table)
    return " ".join(list_data_warnings(schema, schema.encode(table), y, has_time=has_time))


def test_a_column_that_leaks_the_target_is_reported():
    table = pl.DataFrame({"tax": np.log(AMOUNTS), "other": RANDOM.random(500)})
    warnings = collect_warnings(table, AMOUNTS)
    assert "'tax' alone explains" in warnings
    assert "other" not in warnings


def test_many_categories_or_a_sorted_table_are_not_a_leak():
    table = pl.DataFrame({"shop": [f"s{i % 240}" for i in range(500)], "flag": [0, 1] * 250})
    assert collect_warnings(table, np.sort(RANDOM.normal(size=500))) == ""


def test_identifiers_and_dates_are_reported():
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(i % 90) for i in range(500)]
    table = pl.DataFrame({"id": range(500), "day": days})
    assert "'id'" in collect_warnings(table, AMOUNTS)
    assert "not for the future" in collect_warnings(table, AMOUNTS)
    assert "future" not in collect_warnings(table, AMOUNTS, has_time=True)


@pytest.mark.parametrize("code", [-200, -999, 9999, -99])
def test_a_sentinel_value_is_detected(code):
    assert find_sentinel_value(np.r_[AMOUNTS, [code] * 12, np.nan]) == (code, 12)


@pytest.mark.parametrize(
    "values",
    [
        AMOUNTS,
        np.r_[AMOUNTS + 1000, np.zeros(200)],
        np.minimum(AMOUNTS, 12),
        np.r_[AMOUNTS, 1e6],
        np.r_[np.arange(100), [-1] * 9],
    ],
)
def test_real_values_are_not_sentinels(values):
    assert find_sentinel_value(values) is None


def test_drift_accumulates_over_batches():
    fitted = pl.DataFrame({"size": [1.0, 2, 3, 4], "town": ["a", "b", "a", "b"]})
    drift = DriftMonitor(Schema.infer(fitted))
    drift.add(fitted)
    assert drift.findings == []
    for _ in range(2):
        drift.add(pl.DataFrame({"size": [None, 4.5, 90], "town": ["a", "new", None]}))
    assert drift.findings == [
        "Column 'size' has values far outside the training range in 2 rows, such as 90.0.",
        "Column 'size' has new missing values in 2 rows.",
        "Column 'town' has categories not seen in training in 2 rows, such as 'new'.",
        "Column 'town' has new missing values in 2 rows.",
    ]
