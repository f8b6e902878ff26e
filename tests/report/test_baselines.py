import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from cookoff import AutoRegressor, DataWarning
from cookoff.objectives.metrics import RMSE
from cookoff.report.evaluation import predict_test_rows
from cookoff.report.model_report import summarize_model
from cookoff.report.predictions import Baseline
from cookoff.report.scoring import compare_with_baseline
from cookoff.report.terminal import render_text


def render_test_summary(case, y, baselines=None):
    tested = predict_test_rows(case.model, case.X, y, baselines=baselines)
    return render_text(summarize_model(case.model, tested))


def test_a_column_a_vector_and_an_estimator_are_the_same_baseline(case):
    X, y = case.X.to_pandas(), case.y.to_numpy()
    ridge = Ridge().fit(X[case.names[:1]], y)
    X["today"] = baseline = ridge.predict(X[case.names[:1]])
    for baselines, names in [
        ("today", ["today"]),
        (ridge, ["Ridge"]),
        (baseline.tolist(), ["baseline 1"]),
        (X[["today"]], ["today"]),
        ([X["today"], baseline, ridge, ridge], ["today", "baseline 2", "Ridge", "Ridge (yours)"]),
        ({"linear": "today"}, ["linear (yours)"]),
    ]:
        result = case.model.evaluate(X, y, baselines=baselines)
        assert list(result["baselines"]) == [*names, "linear", "mean"]
        for name in names:
            assert result["baselines"][name]["rmse"] == pytest.approx(RMSE(y, baseline))
            assert result["comparisons"][name]["verdict"] == "better"


def test_baseline_with_missing_values_is_compared_on_the_other_rows(case):
    y, weights = case.y.to_numpy(), np.arange(400) % 3
    baseline = np.where(np.arange(400) < 150, y + 0.1, np.nan)
    result = case.model.evaluate(case.X, y, weights, baselines={"old": baseline})
    model_rmse = RMSE(y[:150], case.model.predict(case.X[:150]), weights[:150])
    comparison = result["comparisons"]["old"]
    assert [comparison["rows"], comparison["error"], comparison["change"]] == pytest.approx(
        [100, model_rmse, model_rmse / 0.1 - 1]
    )
    assert result["rmse"] == case.model.evaluate(case.X, y, weights)["rmse"]
    text = render_test_summary(case, y, {"old": baseline})
    assert "The model is worse than old" in text and "old has a value in 150 of" in text
    assert "no value in any test row" in render_test_summary(
        case, np.where(baseline > -99, np.nan, y), baseline
    )


def test_a_perfect_and_an_identical_baseline(case):
    baselines = {"truth": case.y, "twin": case.model}
    result = case.model.evaluate(case.X, case.y, baselines=baselines)
    json.dumps(result, allow_nan=False)
    assert [result["comparisons"][name]["verdict"] for name in baselines] == ["worse", "unclear"]
    assert "worse than truth" in case.model.report(None, case.X, case.y, baselines=baselines).html


@pytest.mark.parametrize("size", [1, 10])
def test_equal_models_rarely_differ_significantly(size):
    random, clusters, verdicts = np.random.default_rng(0), np.arange(300) // size, []
    for _ in range(100):
        actual, one, other = random.laplace(size=(3, 300))[:, clusters]
        verdicts.append(
            compare_with_baseline(
                RMSE, actual, one, Baseline(other), np.ones(300), clusters
            ).verdict
        )
    assert verdicts.count("unclear") >= 88


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([1e-150, 1.0, 1e150]))
def test_paired_test_finds_a_gain_far_smaller_than_the_noise(seed, scale):
    actual, rows = (
        scale * np.random.default_rng(seed).normal(size=100),
        (np.ones(100), np.arange(100)),
    )
    near, far = 0.01 * actual, np.zeros(100)
    assert compare_with_baseline(RMSE, actual, near, Baseline(far), *rows).verdict == "better"
    assert compare_with_baseline(RMSE, actual, far, Baseline(near), *rows).verdict == "worse"


@pytest.mark.parametrize(("role", "n_clusters"), [("groups", 40), ("time", 12)])
def test_group_or_time_block_is_one_cluster(role, n_clusters):
    X = pl.DataFrame({"key": np.arange(200) // 5, "size": np.arange(200) % 7})
    regressor = AutoRegressor(max_trials=1, families=["linear"], n_jobs=1, random_state=0)
    model = regressor.fit(X, X["size"], **{role: "key"}).model_
    assert len(set(predict_test_rows(model, X, X["size"]).rows.clusters)) == n_clusters


def test_relative_error_needs_non_negative_targets(case):
    assert "of the mean value" not in render_test_summary(case, case.y)
    y = np.abs(case.y.to_numpy())
    errors, typical = (
        np.abs(case.model.predict(case.X) - y),
        case.model.evaluate(case.X, y)["typical"],
    )
    assert typical["relative"] == pytest.approx(errors.sum() / y.sum())
    assert np.mean(errors <= typical["nine_in_ten_within"]) == pytest.approx(0.9, abs=0.003)
    assert (
        f"{typical['relative']:.0%} of the mean value"
        in render_test_summary(case, y).splitlines()[0]
    )


def test_invalid_baselines_raise(case):
    for baselines, message in [
        ("todya", "baselines names 'todya'"),
        ([1.0, 2.0], "has 2 values"),
        (case.names[1], "must hold numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            case.model.evaluate(case.X, case.y, baselines=baselines)
    with pytest.raises(ValueError, match="X_test and y_test"):
        case.model.report(baselines="noise")
    X, y = case.X.to_pandas(), case.y.to_pandas()
    with pytest.warns(DataWarning, match="different orders") as caught:
        case.model.evaluate(X, y, baselines=y.sort_values())
    assert caught[0].filename == __file__
