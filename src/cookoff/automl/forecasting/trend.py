"""Prepare a table that has times but no series: remove its trend, if a backtest shows a gain."""

from dataclasses import dataclass, replace

import numpy as np

from cookoff.automl.config import FitConfig
from cookoff.automl.data.dataset import Dataset
from cookoff.automl.data.preparation import PreparedData, RowPlan, prepare_table
from cookoff.automl.data.training_set import FeatureKey, TrainingSet, compute_proxy_residuals
from cookoff.automl.forecasting.layout import describe_groups_as_series, find_time_feature
from cookoff.automl.forecasting.relative import (
    RelativeTrainingSet,
    compute_proxy_loss,
    supports_row_scaling,
)
from cookoff.columns.schema import Schema
from cookoff.forecasting.temporal import Trend
from cookoff.model.history import History
from cookoff.model.model import Model
from cookoff.splits.splitter import Fold

# A slope is tried above this t-statistic, and is used if it scales the loss by less than this.
_MIN_T_STATISTIC, _MAX_LOSS_RATIO = 4.0, 0.98
_MIN_ROWS, _MAX_SAMPLE_ROWS = 30, 4000


@dataclass(frozen=True)
class PreparedTrend(PreparedData):
    def get_calibration_data(self) -> tuple[TrainingSet, Schema | None]:
        # Intervals must cover rows of a small scale as often as those of a large one.
        return replace(self.data, weights=self.data.original.weights), self.schema

    def extend_history(
        self, history: History, rows: np.ndarray, predictions: np.ndarray
    ) -> History:
        return replace(history, validation=f"{history.validation} The trend in time is continued.")


def prepare_trend(
    dataset: Dataset, config: FitConfig, plan: RowPlan | None, previous: Model | None
) -> PreparedData | None:
    """The `Preparer` for any table with `time`."""
    if dataset.splitter.time is None:
        return None
    prepared = prepare_table(dataset, config, plan)
    data, warnings = prepared.data, [*describe_groups_as_series(dataset), *prepared.warnings]
    may_detrend = supports_row_scaling(dataset, config) and not data.splitter.is_user_defined
    feature = find_time_feature(dataset) if may_detrend else None
    if feature is None or (trend := _select_trend(_sample_backtest(data), feature)) is None:
        return replace(prepared, warnings=warnings)
    relative = RelativeTrainingSet.from_unscaled(data, trend.get_row_scaler(data.X))
    return PreparedTrend(dataset, prepared.plan, prepared.schema, relative, warnings, trend)


def _sample_backtest(data: TrainingSet) -> TrainingSet:
    """Return one fold, whose training rows precede the validation rows of all folds of `data`."""
    random = np.random.default_rng(0)
    oldest = min((fold.train for fold in data.folds), key=len)
    train, valid = (
        np.sort(random.permutation(rows)[:_MAX_SAMPLE_ROWS])
        for rows in (oldest, data.validation_rows)
    )
    rows = np.concatenate([train, valid])
    return replace(
        data,
        X=data.X[rows],
        y=data.y[rows],
        weights=data.weights[rows],
        splitter=data.splitter.select_rows(rows),
        folds=[Fold(np.arange(len(train)), np.arange(len(train), len(rows)))],
        text_effects=None,
    )


def _select_trend(data: TrainingSet, feature: int) -> Trend | None:
    if not (trends := _fit_trends(data, feature)):
        return None
    candidates = (
        RelativeTrainingSet.from_unscaled(data, trend.get_row_scaler(data.X)) for trend in trends
    )
    losses = list(map(compute_proxy_loss, candidates))
    is_better = min(losses) < _MAX_LOSS_RATIO * compute_proxy_loss(data)
    return trends[int(np.argmin(losses))] if is_better else None


def _fit_trends(data: TrainingSet, feature: int) -> list[Trend]:
    """Fit an additive and, if valid, a multiplicative trend to the other features' residuals.

    Return neither unless the slope is significant.
    """
    X, y, weights = data.get_training_rows(0)
    times, scaler = X[:, feature], data.objective.scaler
    if len(y) < _MIN_ROWS or not np.ptp(times):
        return []
    origin, span = float(times.mean()), float(np.ptp(times))
    time = (times - origin) / span
    others = data.get_features(FeatureKey("tree"), 0).X[:, : X.shape[1]].copy()
    # Over less than two years, the month and the day of the year determine the time too.
    others[:, [i for i in range(X.shape[1]) if _is_autocorrelated(others[:, i], time)]] = 0
    residuals = compute_proxy_residuals(others, y, weights, data.seed)[0]
    slope = (weights * time) @ residuals / ((weights * time) @ time)
    if abs(slope) * np.sqrt(time @ time) <= _MIN_T_STATISTIC * np.std(residuals - slope * time):
        return []
    # The proxy model has absorbed part of the trend, which a second pass on detrended `y` finds.
    residuals = compute_proxy_residuals(others, y - slope * time, weights, data.seed)[0]
    slope += (weights * time) @ residuals / ((weights * time) @ time)
    slope = float(slope * scaler.std / span)
    trends = [Trend(feature, origin, slope, False, scaler.link)]
    if scaler.link.is_linear and (y_original := data.y[data.folds[0].train]).min() >= 0:
        growth_rate = slope / float(np.average(y_original, weights=weights))
        trends.append(Trend(feature, origin, growth_rate, True, scaler.link))
    return trends


def _is_autocorrelated(column: np.ndarray, time: np.ndarray) -> bool:
    """Return whether `column` changes little between rows that are adjacent in `time`."""
    ordered = np.nan_to_num(column[np.argsort(time, kind="stable")])
    ordered = ordered / (np.abs(ordered).max() or 1)
    return bool(np.mean(np.diff(ordered) ** 2) < 0.2 * ordered.var())
