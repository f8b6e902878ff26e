import json
from copy import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from cookoff.objectives.metrics import RMSE
from cookoff.report.evaluation import predict_test_rows
from cookoff.report.formatting import format_number
from cookoff.report.model_report import summarize_model
from cookoff.report.predictions import HeldOutRows, Stopwatch, predict_rows
from cookoff.report.scoring import compute_confidence_interval, compute_scores
from cookoff.report.summary import BudgetAdvice, to_json
from cookoff.report.terminal import render_text


def test_test_scores_equal_those_of_scikit_learn(case):
    weights = np.random.default_rng(0).integers(0, 4, len(case.y)).astype(float)
    y = case.y.to_numpy().copy()
    y[:10] = np.nan
    test = case.model.evaluate(case.X, y, weights)

    X, y, weights = case.X[10:], y[10:], weights[10:]
    assert (test["rows"], test["rows_without_target"]) == (np.count_nonzero(weights), 10)
    for scores, predicted in [
        (test, case.model.predict(X)),
        (test["baselines"]["linear"], case.model.predict_linear_baseline(X)),
        (test["baselines"]["mean"], np.full(len(y), case.make_table(500, 0)[1].mean())),
    ]:
        for name, metric in [
            ("rmse", metrics.root_mean_squared_error),
            ("mae", metrics.mean_absolute_error),
            ("r2", metrics.r2_score),
        ]:
            assert scores[name] == pytest.approx(metric(y, predicted, sample_weight=weights))
    assert len(test["intervals"]) == 4
    for interval in test["intervals"]:
        low, high = case.model.predict_interval(X, interval["coverage"]).T
        coverage = np.average((low <= y) & (y <= high), weights=weights)
        assert interval["measured"] == pytest.approx(coverage)
        assert interval["mean_width"] == pytest.approx(np.average(high - low, weights=weights))


@pytest.mark.parametrize("n_rows", [0, 1, 3, 400])
def test_the_summary_is_strict_json(case, n_rows):
    predictions = (
        predict_test_rows(case.model, case.X[:n_rows], case.y[:n_rows]) if n_rows else None
    )
    summary = summarize_model(case.model, predictions)
    data = replace(summary.data, rows=np.int64(900), target_mean=np.nan)
    document = to_json(replace(summary, data=data))
    assert json.loads(json.dumps(document, allow_nan=False)) == document
    assert (document["rows"], document["target_mean"]) == (900, None)
    assert document["columns"]["day"] == "date"
    assert ("used to select" in render_text(summary)) == (n_rows == 0)


def test_json_keys_are_the_documented_ones(case):
    document = to_json(summarize_model(case.model, predict_test_rows(case.model, case.X, case.y)))
    assert " ".join(sorted(document)) == (
        "columns file inferred_groups metric race reading refitted rows rows_trained "
        "rows_without_target seconds split target target_mean test validation warnings"
    )
    assert " ".join(sorted(document["test"])) == (
        "baselines comparisons confidence empty_baselines groups intervals mae r2 rmse rows "
        "rows_without_target sampled_from typical weighted"
    )
    assert " ".join(sorted(document["race"])) == (
        "failures families leaderboard loss metric more_time seconds slots statuses stop_reason "
        "time_budget trials"
    )
    assert document["test"]["comparisons"]["mean"]["given"] is False
    assert "settings" in document["race"]["leaderboard"][0]


def test_only_a_time_limit_samples_the_test_rows(case):
    X, y = case.make_table(6000, 2)
    assert len(predict_test_rows(case.model, X, y).predicted) == 6000
    summary = summarize_model(case.model, predict_test_rows(case.model, X, y, seconds=0))
    assert "a sample of 1,000 of the 6,000 test rows" in render_text(summary)


@pytest.mark.parametrize(("seconds", "n_sampled"), [(0.5, 1000), (3.5, 3000), (5.5, 10_000)])
def test_a_sample_fits_the_time_unless_all_rows_nearly_do(monkeypatch, seconds, n_sampled):
    row_counts = []

    def predict_slowly(X):
        row_counts.append(len(X))
        return X[:, 0]

    monkeypatch.setattr(Stopwatch, "clock", lambda: sum(row_counts) / 1000)
    rows = HeldOutRows.from_table(X := np.ones((10_000, 1)), X, np.ones(10_000))
    assert len(predict_rows(predict_slowly, rows, seconds).predicted) == n_sampled


def test_shifted_test_rows_cause_warnings(case):
    def join_warnings(y):
        return " ".join(
            summarize_model(case.model, predict_test_rows(case.model, case.X, y)).warnings
        )

    assert "intervals covered only" not in join_warnings(case.y)
    assert "intervals covered only" in join_warnings(case.y + 5)
    assert "no better than predicting the mean" in join_warnings(-case.y)


def test_terminal_text_escapes_control_characters(case):
    model = replace(case.model, history=replace(case.model.history, notes=["[red]\x1b]0;x\x07"]))
    text = render_text(summarize_model(model, target="a\nb"))
    assert "\x1b" not in text
    for escaped in (r"a\nb", r"[red]\x1b]0;x\x07", r"same\x1b[2J (constant)"):
        assert escaped in text


@given(st.integers(0, 1000), st.sampled_from([1e-200, 1.0, 1e200]))
def test_weights_equal_repeats_at_any_scale(seed, scale):
    random = np.random.default_rng(seed)
    (actual, predicted), repeats = random.normal(size=(2, 20)), random.integers(1, 4, 20)
    weighted = compute_scores(RMSE, actual * scale, predicted * scale, repeats)
    repeated = compute_scores(
        RMSE, actual.repeat(repeats), predicted.repeat(repeats), np.ones(repeats.sum())
    )
    assert [weighted["rmse"] / scale, weighted["mae"] / scale, weighted["r2"]] == pytest.approx(
        list(repeated.values())
    )


@pytest.mark.parametrize("grouped", [False, True])
def test_the_confidence_interval_covers_the_true_error(grouped):
    random, groups = np.random.default_rng(0), np.arange(200) // (5 if grouped else 1)
    coverage = []
    for _ in range(150):
        errors = random.laplace(size=200)[groups]
        bounds = compute_confidence_interval(RMSE, errors, np.zeros(200), np.ones(200), groups)
        assert bounds[0] < RMSE(errors, np.zeros(200), np.ones(200)) < bounds[1]
        coverage.append(bounds[0] <= 2**0.5 <= bounds[1])
    assert 0.88 <= np.mean(coverage) < 1


def test_more_time_follows_the_late_gain():
    assert BudgetAdvice.from_progress([[1, 10], [9, 9]], 10, 10_000).likely
    assert not BudgetAdvice.from_progress([[1, 10], [4, 9], [9, 8.99]], 10, 10_000).likely
    assert not BudgetAdvice.from_progress([[1, 10], [9, 9.8]], 10, 100).likely
    assert BudgetAdvice.from_progress([[1, 10]], 10, 100, is_sampled=True).likely
    assert BudgetAdvice.from_progress([], 10, 100).likely


@given(st.floats(-1e300, 1e300, allow_subnormal=False))
def test_a_formatted_number_keeps_four_digits(value):
    assert float(format_number(value).replace(",", "")) == pytest.approx(value, rel=6e-4, abs=0)
