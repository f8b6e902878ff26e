"""A training set whose target is scaled per row, and the proxy models that decide to use one."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from cookoff.automl.config import FitConfig
from cookoff.automl.data.dataset import Dataset
from cookoff.automl.data.training_set import FeatureKey, TrainingSet
from cookoff.families.base import Task
from cookoff.families.forecasting import MIN_PENALTIES
from cookoff.families.linear import LinearFamily
from cookoff.objectives.transformers import PerRowScaler
from cookoff.trees.boosting import fit_proxy_booster
from cookoff.trees.settings import BoostingSettings

_PROXY_TREES, _PROXY_COLUMNS = 60, 200
_PROXY_PARAMS = BoostingSettings(learning_rate=0.2, max_depth=4, min_samples_leaf=10)


@dataclass(eq=False, kw_only=True)
class RelativeTrainingSet(TrainingSet):
    """Families train on `y`, `weights` and `objective`. Losses are those of `unscaled`."""

    unscaled: TrainingSet
    row_scaler: PerRowScaler

    @classmethod
    def from_unscaled(
        cls, data: TrainingSet, row_scaler: PerRowScaler, importance: np.ndarray | float = 1.0
    ) -> Self:
        """Scale the target of `data`, and weight each row by its scale times its `importance`."""
        scales = row_scaler.scales * importance
        factors = np.maximum(scales / scales.max(), 1e-100) ** data.objective.metric.scale_exponent
        weights = data.objective.get_loss_weights(data.y, data.weights) * factors
        weights /= weights.mean()
        objective = data.objective.fit_surrogate(row_scaler, data.y, data.weights, weights)
        shared = {field.name: getattr(data, field.name) for field in fields(data) if field.init}
        changes = {"y": row_scaler.transform(data.y), "weights": weights, "objective": objective}
        return cls(**shared | changes, unscaled=data, row_scaler=row_scaler)

    @property
    def original(self) -> TrainingSet:
        return self.unscaled

    def to_original_scale(self, raw_predictions: np.ndarray, rows: np.ndarray) -> np.ndarray:
        relative_predictions = super().to_original_scale(raw_predictions, rows)
        return self.row_scaler.take(rows).inverse_transform(relative_predictions)

    def compute_loss(
        self, raw_predictions: np.ndarray, positions: np.ndarray | slice = slice(None)
    ) -> float:
        rows, data = self.validation_rows[positions], self.unscaled
        predictions = self.to_original_scale(raw_predictions[positions], rows)
        standardized = data.objective.scaler.transform(predictions)
        return data.objective.compute_loss(data.y[rows], standardized, data.weights[rows])


def supports_row_scaling(dataset: Dataset, config: FitConfig) -> bool:
    """Return False if predictions must be positive or monotonic, which scaling can violate."""
    return not (config.base_metric.has_log_link or dataset.monotone)


def compute_proxy_loss(data: TrainingSet) -> float:
    """Return the best loss on the only fold of a small booster, a ridge model or their mean."""
    _, y, weights = data.get_training_rows(0)
    _, X, X_valid, _ = data.get_features(FeatureKey("tree"), 0)
    validation: Any = X_valid, data.y_valid_standardized, data.weights_valid
    booster = fit_proxy_booster(
        X,
        y,
        weights,
        _PROXY_PARAMS,
        n_trees=_PROXY_TREES,
        max_bins=64,
        seed=data.seed,
        validation=validation,
    )
    boosted = booster.validation_predictions

    _, X, X_valid, _ = data.get_features(FeatureKey("dense", unskew=False), 0)
    losses, n_columns = [data.compute_loss(boosted)], min(X.shape[1], _PROXY_COLUMNS)
    for min_penalty in (0, MIN_PENALTIES[0]):
        task = Task(X, y, weights, data.seed, X_valid=X_valid, min_penalty=min_penalty)
        linear: Any = LinearFamily().fit(task, {}, n_columns).predictions
        losses += [data.compute_loss(linear), data.compute_loss((boosted + linear) / 2)]
    return min(losses)
