import json
import sys
from dataclasses import replace
from datetime import date, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from cookoff import AutoRegressor, DataWarning
from cookoff.cli.predict import RunningScores
from cookoff.objectives.metrics import Metric
from cookoff.objectives.registry import METRIC_TYPES
from cookoff.report.evaluation import predict_test_rows
from cookoff.report.model_report import summarize_model
from cookoff.report.summary import to_json
from cookoff.report.terminal import render_text


def list_segment_labels(case, by, X=None):
    segments = case.model.evaluate(case.X if X is None else X, case.y, by=by)["segments"]
    assert json.loads(json.dumps(segments, allow_nan=False)) == segments
    assert sum(segment["rows"] for segment in segments) == len(case.y)
    return [segment["segment"] for segment in segments]


def test_evaluate_equals_the_test_part_of_the_summary(case):
    weights = np.arange(len(case.y)) % 3
    summary = summarize_model(case.model, predict_test_rows(case.model, case.X, case.y, weights))
    assert case.model.evaluate(case.X, case.y, weights) == to_json(summary.test)


def test_segment_scores_equal_those_of_its_rows(case):
    city, weights = case.X[case.names[1]], np.arange(len(case.y)) % 3
    y = case.y.to_numpy() + 2 * (city == "北京").to_numpy()
    y[:10] = np.nan
    segments = case.model.evaluate(case.X, y, weights, by=city.name)["segments"]
    assert [segment["segment"] for segment in segments] == sorted(set(city))
    assert segments[-1]["bias"] < -1
    for segment in segments:
        mask = (city == segment["segment"]).to_numpy() & (weights > 0) & ~np.isnan(y)
        predicted, bounds = case.model.predict_with_interval(case.X.filter(mask))
        inside = (bounds[:, 0] <= y[mask]) & (y[mask] <= bounds[:, 1])
        pair, weighted = (y[mask], predicted), {"sample_weight": weights[mask]}
        assert segment == {
            "segment": segment["segment"],
            "rows": mask.sum(),
            "rmse": pytest.approx(metrics.root_mean_squared_error(*pair, **weighted)),
            "mae": pytest.approx(metrics.mean_absolute_error(*pair, **weighted)),
            "bias": pytest.approx(np.average(predicted - y[mask], weights=weights[mask])),
            "coverage": pytest.approx(np.average(inside, weights=weights[mask])),
        }


def test_few_distinct_values_are_not_binned(case):
    row = np.arange(len(case.y))
    assert list_segment_labels(case, "store", case.X.with_columns(store=row % 45)) == list(
        range(45)
    )
    assert list_segment_labels(case, np.where(row % 3, row % 2 + 0.5, np.nan)) == [0.5, 1.5, None]
    assert list_segment_labels(case, row < 9) == [False, True]
    assert list_segment_labels(case, [None] * len(row)) == [None]
    sizes = pd.Series(pd.Categorical.from_codes(row % 3, ["S", "M", "L"], ordered=True))
    assert list_segment_labels(case, sizes) == ["S", "M", "L"]
    assert list_segment_labels(
        case, pl.Series([datetime(2024, 1, 1, 9 * int(i % 2)) for i in row])
    ) == [
        "2024-01-01",
        "2024-01-01T09:00:00",
    ]
    assert len(list_segment_labels(case, [f"shop {chr(256 + i % 100)}" for i in row])) == 100


def test_many_numbers_or_dates_are_binned(case):
    row = np.arange(len(case.y))
    assert list_segment_labels(case, row[::-1]) == [[low, low + 39] for low in range(0, 400, 40)]
    days = [date(2024, 1, 1) + timedelta(int(i)) for i in row]
    assert list_segment_labels(case, days)[0] == ["2024-01-01", "2024-02-09"]
    assert list_segment_labels(case, list(map(str, days))) == list_segment_labels(case, days)
    assert list_segment_labels(case, "day", case.X.cast({"day": pl.String})) == list_segment_labels(
        case, "day"
    )


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(0, 0.7), st.floats(0, 0.1))
def test_bins_contain_each_row_once(case, seed, zero_fraction, missing_fraction):
    values, draws = np.random.default_rng(seed).random((2, len(case.y)))
    values = np.where(
        draws < zero_fraction, 0, np.where(draws > 1 - missing_fraction, np.nan, values)
    )
    for segment in case.model.evaluate(case.X, case.y, by=values)["segments"]:
        bounds = segment["segment"]
        mask = np.isnan(values) if bounds is None else (bounds[0] <= values) & (values <= bounds[1])
        assert segment["rows"] == mask.sum()


def test_codes_that_the_model_reads_as_a_category_are_not_binned():
    X = pd.DataFrame({"zip": np.arange(400) % 80, "size": np.arange(400) % 7})
    regressor = AutoRegressor(max_trials=1, families=["linear"], n_jobs=1)
    model = regressor.fit(X.astype({"zip": "category"}), X["size"]).model_
    for table in (X, X.to_numpy()):
        segments = model.evaluate(table, X["size"], by="zip")["segments"]
        assert [segment["segment"] for segment in segments] == list(map(str, range(80)))


def test_invalid_by_raises(case):
    with pytest.raises(ValueError, match=r"by names 'days'.*'day'"):
        case.model.evaluate(case.X, case.y, by="days")
    with pytest.raises(ValueError, match="by has 2 values"):
        case.model.evaluate(case.X, case.y, by=["day", "noise"])


def test_a_pandas_vector_in_another_order_warns(case):
    X, y = case.X.to_pandas(), case.y.to_pandas()
    for measure in (case.model.evaluate, case.model.importance):
        with pytest.warns(DataWarning, match="X and y hold the same index"):
            measure(X, y.sort_values())
    with pytest.warns(DataWarning, match="X and by hold the same index"):
        case.model.evaluate(X, y, by=X["noise"].sort_values())


class Shortfall(Metric):
    name, label, unit_phrase = "short", "mean shortfall", "Short of"

    def compute_errors(self, y_true, y_pred):
        return np.maximum(y_true - y_pred, 0)


def test_registered_metric_appears_in_every_output(case, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "custom_metrics", SimpleNamespace(Shortfall=Shortfall))
    monkeypatch.setitem(METRIC_TYPES, "short", "custom_metrics:Shortfall")
    model = replace(case.model, history=replace(case.model.history, metric="short"))
    y, predicted = case.y.to_numpy(), model.predict(case.X)
    expected = np.maximum(y - predicted, 0).mean()

    result = model.evaluate(case.X, y, by=np.ones(len(y)))
    assert [result["short"], result["segments"][0]["short"]] == pytest.approx([expected] * 2)
    assert result["confidence"]["short"][0] < expected < result["confidence"]["short"][1]
    text = render_text(summarize_model(model, predict_test_rows(model, case.X, y)))
    assert f"Test mean shortfall: {expected:#.4g}" in text
    model.report(page := tmp_path / "report.html", case.X, y)
    for expected_text in (
        "Test error (mean shortfall)",
        "Short of the target",
        "rise in mean shortfall",
    ):
        assert expected_text in page.read_text("utf-8")
    running = RunningScores("short")
    for rows in (slice(100), slice(100, None)):
        running.add(y[rows], predicted[rows], np.ones(len(y))[rows])
    assert f"mean shortfall {expected:#.4g}" in running.describe()
