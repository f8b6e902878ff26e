import numpy as np
import polars as pl

from cookoff.report.adapters import FeatureInfo, PredictionAdapter
from cookoff.report.error_analysis import find_weak_segments
from cookoff.report.predictions import HeldOutRows, predict_rows


def find_segments(X, y, groups=None):
    """Return the weak segments of a model that always predicts 0."""
    names = "abcdefgh"[: X.shape[1]]
    columns = {name: [index] for index, name in enumerate(names)}
    adapter = PredictionAdapter(
        lambda rows: np.zeros(len(rows)), columns, list(map(FeatureInfo, names))
    )
    return find_weak_segments(
        adapter, predict_rows(adapter.predict, HeldOutRows.from_table(X, X, y, None, groups)), []
    )


def test_planted_segments_are_found_once_each():
    random = np.random.default_rng(0)
    X = random.integers(5, size=(2000, 4)).astype(float)
    X[:, 3], X[:100, 2] = X[:, 0], np.nan
    y = random.normal(size=2000) * np.where(X[:, 0] == 2, 3, 1) + 2 * np.isnan(X[:, 2])
    noisy, biased = find_segments(X, y)
    assert (noisy.column, noisy.label, noisy.bias) == ("a", "2", None)
    assert np.isclose(noisy.error, np.abs(y[X[:, 0] == 2]).mean())
    assert (biased.column, biased.label, biased.fraction) == ("c", "missing or new", 0.05)
    assert np.isclose(biased.bias, -y[:100].mean())


def test_chance_makes_no_segment_even_with_heavy_tails_or_groups():
    random, false_positives = np.random.default_rng(0), 0
    for size in [1, 10] * 20:
        groups = np.arange(300) // size
        X, y = random.normal(size=(300, 8))[groups], random.standard_t(2, 300)[groups]
        false_positives += bool(find_segments(X, y, groups))
    assert false_positives <= 3


def test_the_worst_rows_are_labeled_by_position_or_index(case):
    y = case.y.to_numpy().copy()
    y[:5], y[17], y[300] = np.nan, 90, -200
    errors = case.model.report(None, case.X, y).parts[0].errors
    assert [errors.label_kind, *(row.label for row in errors.worst_rows[:2])] == [
        "position",
        "300",
        "17",
    ]
    city = case.names[1]
    assert errors.worst_rows[0].cells[city] == case.X[city][300]

    X = case.X.to_pandas().set_axis([f"<u>{n}" for n in range(400)])
    page = case.model.report(None, X, y).html
    assert "&lt;u&gt;300" in page and "<u>" not in page


def test_dates_in_any_format_are_binned(case):
    formatted = case.X.with_columns(sold=pl.col("day").dt.to_string("%m/%d/%Y"))
    by_day, by_text = (case.model.evaluate(formatted, case.y, by=by) for by in ("day", "sold"))
    assert len(by_text["segments"]) == 10 and by_text == by_day
