"""The contracts of `Objective` and `TargetTransformer`, and a metric that a third party adds."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import cookoff
from cookoff.cli.app import run
from cookoff.objectives.metrics import Metric, compute_weighted_quantile
from cookoff.objectives.objective import fit_objective
from cookoff.objectives.registry import METRIC_TYPES
from cookoff.objectives.transformers import (
    IDENTITY_LINK,
    LOG1P_LINK,
    MemberTransformer,
    PerRowScaler,
    TargetScaler,
)
from cookoff.serialization.component import restore_component

RANDOM = np.random.default_rng(0)
Y, WEIGHTS = RANDOM.gamma(3, 2, 100), RANDOM.uniform(0.5, 2, 100)
TRANSFORMERS = [
    IDENTITY_LINK,
    LOG1P_LINK,
    TargetScaler.fit(Y, WEIGHTS),
    TargetScaler.fit(Y, WEIGHTS, LOG1P_LINK),
    PerRowScaler(RANDOM.normal(size=100), WEIGHTS, LOG1P_LINK),
    *(MemberTransformer.fit(kind, Y, zero=-1.0) for kind in ("plain", "sqrt", "log")),
]


def compute_cubic_error(y_true, y_pred):
    return np.mean(np.abs(y_true - y_pred) ** 3)


METRICS = [key.replace("POWER", "1.2").replace("LEVEL", "0.8") for key in METRIC_TYPES]


@pytest.mark.parametrize("transformer", TRANSFORMERS, ids=lambda t: t.type_name)
def test_transformer_is_inverted_by_its_restored_copy_for_any_number_of_outputs(transformer):
    restored = restore_component(type(transformer), transformer.get_state())
    for y in (Y, Y[:, None], np.column_stack([Y, Y[::-1]])):
        np.testing.assert_allclose(restored.inverse_transform(transformer.transform(y)), y)


@pytest.mark.parametrize("metric", [*METRICS, compute_cubic_error])
def test_objective_contract(metric):
    objective = pickle.loads(pickle.dumps(fit_objective(metric, Y, WEIGHTS)))
    exact = objective.scaler.transform(Y).reshape(len(Y), objective.n_outputs)
    loss = objective.compute_loss(Y, exact + 0.1, WEIGHTS)
    assert objective.compute_loss(Y, exact, WEIGHTS) == pytest.approx(0, abs=1e-9)
    assert 0 < loss == objective.compute_loss(Y, exact[:, 0] + 0.1, WEIGHTS)
    assert objective.compute_row_losses(Y, exact + 0.1).shape == Y.shape

    # Calibration does not worsen predictions that are too high.
    for kind in objective.get_target_transforms(Y):
        transformer = objective.fit_transformer(kind, exact[:, 0])
        biased = transformer.transform(exact) + 0.1
        calibrated = objective.calibrate_transformer(transformer, biased, Y, WEIGHTS)
        before, after = (
            objective.compute_loss(Y, each.inverse_transform(biased), WEIGHTS)
            for each in (transformer, calibrated)
        )
        assert after <= before

    row_scaler = PerRowScaler(np.zeros(len(Y)), WEIGHTS)
    surrogate = objective.fit_surrogate(row_scaler, Y, WEIGHTS, WEIGHTS)
    assert surrogate.name == objective.name
    assert set(surrogate.training_losses) <= set(objective.training_losses)


def test_weighted_quantile_equals_that_of_repeated_rows():
    counts, levels = RANDOM.integers(1, 5, len(Y)), [0.1, 0.5, 0.9]
    expected = np.quantile(Y.repeat(counts), levels, method="inverted_cdf")
    np.testing.assert_array_equal(compute_weighted_quantile(Y, levels, counts), expected)
    assert compute_weighted_quantile(Y, 0.5, counts) == expected[1]


class HuberLoss(Metric):
    name = "huber"
    label = "Huber loss"

    def compute_errors(self, y_true, y_pred):
        errors = np.abs(y_pred - y_true)
        return np.where(errors < 1, errors**2 / 2, errors - 0.5)


class ExpectileLoss(Metric):
    def __init__(self, level):
        self.name, self.level = f"expectile:{level}", level

    def compute_errors(self, y_true, y_pred):
        return np.abs(self.level - (y_true < y_pred)) * (y_true - y_pred) ** 2


def test_metric_without_a_training_loss_is_minimized_and_labeled(monkeypatch):
    monkeypatch.setitem(sys.modules, "expectile", SimpleNamespace(ExpectileLoss=ExpectileLoss))
    monkeypatch.setitem(METRIC_TYPES, "expectile:LEVEL", "expectile:ExpectileLoss")
    random, loss = np.random.default_rng(0), ExpectileLoss(0.9)
    X = random.normal(size=(1000, 1))
    y = 3 * X[:, 0] + random.normal(size=1000)
    model = cookoff.AutoRegressor(
        max_trials=2, families=["linear"], metric=("expectile", 0.9), random_state=0
    ).fit(X, y)
    # The 0.9 expectile of the standard normal distribution is 0.86.
    assert loss(y, model.predict(X)) < 1.03 * loss(y, 3 * X[:, 0] + 0.86)
    assert "EXPECTILE:0.9" in model.report().html


def test_one_class_and_one_registry_line_add_a_metric(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "huber", SimpleNamespace(HuberLoss=HuberLoss))
    monkeypatch.setitem(METRIC_TYPES, "huber", "huber:HuberLoss")
    X = pl.DataFrame({"x": Y + np.random.default_rng(1).normal(size=100), "noise": WEIGHTS})
    X.with_columns(y=Y).write_csv(tmp_path / "rows.csv")
    options = ["--target=y", "--metric=huber", "--families=linear,boosting", "--max-trials=2"]
    assert run(["fit", str(tmp_path / "rows.csv"), *options, f"--out={tmp_path / 'out'}"]) == 0
    assert "Huber loss" in (tmp_path / "out" / "report.html").read_text("utf-8")

    model = cookoff.refit(cookoff.load(tmp_path / "out" / "model.cookoff"), X, Y)
    assert model.history.metric == "huber"
    assert model.evaluate(X, Y)["huber"] == pytest.approx(HuberLoss()(Y, model.predict(X)))
