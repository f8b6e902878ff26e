from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

from cookoff import plots
from cookoff.model.known_groups import GroupMeans, KnownGroups
from cookoff.objectives.metrics import RMSE
from cookoff.report.adapters import FeatureInfo, PredictionAdapter, make_estimator_adapter
from cookoff.report.evaluation import make_model_adapter, predict_test_rows
from cookoff.report.inspection import (
    compute_importances,
    compute_partial_dependence,
    screen_columns,
)
from cookoff.report.model_report import build_report_part, summarize_model
from cookoff.report.predictions import HeldOutRows, predict_rows
from cookoff.splits.row_keys import hash_rows


def make_adapter_and_predictions(function, X, weights=None):
    names = [f"x{j}" for j in range(X.shape[1])]
    adapter = PredictionAdapter(
        function, {name: [j] for j, name in enumerate(names)}, [FeatureInfo(n) for n in names]
    )
    return adapter, predict_rows(function, HeldOutRows.from_table(X, X, function(X), weights))


def test_importance_is_by_original_column(case):
    table = case.regressor.importance(case.X, case.y)
    assert table["column"][:4].to_list() == [*case.names, "day"]
    assert sorted(table["column"]) == sorted(case.X.columns)
    assert dict(table.select("column", "importance").rows())["same\x1b[2J"] == 0
    assert table.equals(case.regressor.importance(case.X.to_pandas(), case.y.to_list()))


def test_importance_equals_shuffling_the_table(case):
    def compute_rmse(X):
        return np.sqrt(np.mean((case.model.predict(X) - case.y.to_numpy()) ** 2))

    for name, value, _ in case.model.importance(case.X, case.y).head(4).rows():
        shuffled = [
            compute_rmse(case.X.with_columns(pl.col(name).shuffle(seed))) for seed in range(10)
        ]
        assert value == pytest.approx(np.mean(shuffled) - compute_rmse(case.X), rel=0.08)


def test_importance_of_a_known_function_with_weights():
    X = np.random.default_rng(0).normal(size=(4000, 3))
    X[2000:, 0] *= 50
    weights = np.repeat([1, 1e-9], 2000)
    adapter, predictions = make_adapter_and_predictions(lambda X: 3 * X[:, 0] + X[:, 1], X, weights)
    importances = compute_importances(adapter, predictions, list(adapter.columns), 8000, RMSE)
    assert [row.importance for row in importances] == pytest.approx([18**0.5, 2**0.5, 0], rel=0.06)


def test_screening_finds_a_few_columns_among_two_thousand():
    X, informative = np.random.default_rng(0).normal(size=(300, 2000)), [3, 700, 1234, 1999]
    adapter, predictions = make_adapter_and_predictions(
        lambda X: np.abs(X[:, informative]) @ [4, 3, 2, 1] + 0.01 * X.sum(axis=1), X
    )
    assert {f"x{j}" for j in informative} <= set(
        screen_columns(adapter, predictions, adapter.columns, 12, 2500)
    )


def test_dependence_equals_the_brute_force_mean():
    X = np.random.default_rng(0).normal(size=(200, 2))
    adapter, predictions = make_adapter_and_predictions(lambda X: X[:, 0] ** 2 * np.abs(X[:, 1]), X)
    curve = compute_partial_dependence(adapter, predictions, "x0", 5000)
    assert curve.predictions == pytest.approx(np.square(curve.values) * abs(X[:, 1]).mean())


def test_a_date_shows_the_part_that_matters(case):
    adapter = make_model_adapter(case.model)
    predictions = predict_rows(
        adapter.predict, HeldOutRows.from_table(case.X, case.model.schema.encode(case.X), case.y)
    )
    curve = compute_partial_dependence(adapter, predictions, "day", 5000)
    assert curve.name == "day (weekday)"
    by_day = dict(zip(curve.values, curve.predictions, strict=True))
    # The table's day 0 is a Monday.
    assert by_day["Sunday"] - by_day["Tuesday"] > 1.5


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.set_axis([9, 9, 3, 1]).astype({"b": "category"}),
        lambda frame: frame[["a", "c"]].astype(float),
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda frame: frame.to_numpy(),
    ],
)
def test_estimator_receives_the_table_type_of_its_input(convert):
    X = convert(pd.DataFrame({"a": [2.5, np.nan, 1, 2.5], "b": ["y", "x", None, "z"], "c": 7}))

    class Recorder:
        def predict(self, X):
            self.seen = X
            return np.zeros(len(X))

    adapter, encoded = make_estimator_adapter(recorder := Recorder(), X)
    adapter.predict(encoded)
    assert type(recorder.seen) is type(X)
    if isinstance(X, pd.DataFrame):
        pd.testing.assert_frame_equal(recorder.seen, X.reset_index(drop=True))
    else:
        assert str(recorder.seen) == str(X)


def test_known_group_lookup_affects_errors_but_not_inspection(case):
    y, encoded = case.y.to_numpy(), case.model.schema.encode(case.X)
    keys = hash_rows(encoded)
    means = case.model.target_scaler.transform(y)[np.argsort(keys)]
    groups = KnownGroups(
        np.arange(encoded.shape[1]), np.sort(keys), np.ones(len(y)), GroupMeans(means, 0.0, 0.0)
    )
    model = replace(case.model, known_groups=groups)

    assert model.importance(case.X, y).equals(case.model.importance(case.X, y))
    with_lookup, without = (
        build_report_part(each, summarize_model(each), predict_test_rows(each, case.X, y), 0)
        for each in (model, case.model)
    )
    assert with_lookup.inspection.importances == without.inspection.importances
    assert with_lookup.inspection.dependences == without.inspection.dependences
    assert with_lookup.points.predicted == pytest.approx(with_lookup.points.actual)
    residuals = plots.residuals(model, case.X, y, ax=Figure().subplots()).lines[0].get_ydata()
    assert residuals == pytest.approx(0, abs=1e-9)
