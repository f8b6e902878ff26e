"""The contracts of `Preparer` and `Strategy`, and the budget that connects the stages."""

import math

import numpy as np
import polars as pl
import pytest

from cookoff.automl import Clock, Dataset, FitConfig, Retrain, Search, fit_model
from cookoff.automl.budget import Budget
from cookoff.automl.strategies import PREPARERS, RetrainWithTestRows

CONFIG = FitConfig(max_trials=1, requested_families="linear", n_jobs=1)


def make_dataset(times=None):
    random = np.random.default_rng(0)
    x, trend = random.random(200), np.arange(200) / 20
    X = pl.DataFrame({"x": x, "t": trend if times is None else times})
    y = np.sin(12 * x) * (times is not None) + trend + random.normal(0, 0.05, 200)
    return Dataset.from_arguments(X, y, time=None if times is None else "t", cv=2)


DATASETS = {
    "prepare_series": make_dataset(np.arange(200)),
    "prepare_trend": make_dataset(np.arange(200) + np.random.default_rng(1).random(200)),
    "prepare_table": make_dataset(),
}


@pytest.mark.parametrize("prepare", PREPARERS, ids=lambda prepare: prepare.__name__)
def test_preparer_contract(prepare):
    dataset = DATASETS[prepare.__name__]
    earlier_preparers = PREPARERS[: PREPARERS.index(prepare)]
    assert all(other(dataset, CONFIG, None, None) is None for other in earlier_preparers)
    prepared = prepare(dataset, CONFIG, None, None)
    data, rows = prepared.data, prepared.data.validation_rows
    assert (prepared.temporal_transformer is None) == (prepare is PREPARERS[-1])

    # Exact predictions of the training target are exact on the original scale too.
    predictions = data.to_original_scale(data.y_valid_standardized, rows)
    np.testing.assert_allclose(predictions, dataset.y[prepared.plan.rows[rows]])
    assert data.compute_loss(data.y_valid_standardized) == pytest.approx(0, abs=1e-9)
    assert prepared.get_background_rows().X.shape[1] == len(prepared.schema.features)
    np.testing.assert_array_equal(prepared.get_calibration_data()[0].weights, 1)

    resumed = prepare(dataset, CONFIG, prepared.plan, None)
    np.testing.assert_array_equal(resumed.data.X, data.X)
    np.testing.assert_array_equal(resumed.data.y, data.y)


@pytest.fixture(scope="module")
def tested_model():
    return fit_model(make_dataset().take(np.arange(0, 200, 2)), CONFIG, Search())


@pytest.mark.parametrize(
    "make_strategy",
    [lambda _: Search(), Retrain, lambda model: RetrainWithTestRows(model, np.arange(1, 200, 2))],
    ids=["search", "retrain", "retrain with test rows"],
)
def test_strategy_contract(tested_model, make_strategy):
    dataset = make_dataset()
    model = fit_model(dataset, CONFIG, make_strategy(tested_model))
    metrics = model.evaluate(dataset.X, dataset.y)
    assert model.history.training_row_count == 200
    assert metrics["rmse"] < 0.07
    assert metrics["intervals"][2]["measured"] > 0.8


def test_reservations_accumulate_and_only_a_strict_budget_has_a_deadline():
    budget = Budget(Clock(), 10).reserve(fraction=0.2).reserve(fraction=0.5, seconds=1)
    assert budget.deadline == budget.planned_end == pytest.approx(3)
    soft = Budget(Clock(100), 10, is_strict=False)
    soft.check_overrun()
    assert (soft.planned_end, soft.deadline) == (10, math.inf)
    with pytest.raises(ValueError, match="whole budget of 10 s"):
        Budget(Clock(100), 10).check_overrun()
