"""Prepare series as a table of forecasts: each example is a row as seen from an earlier origin."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cookoff.automl.config import FitConfig
from cookoff.automl.data.dataset import Dataset
from cookoff.automl.data.folds import count_affordable_folds, get_max_cells
from cookoff.automl.data.preparation import PreparedData, RowPlan, build_training_set
from cookoff.automl.data.training_set import TrainingRows, TrainingSet
from cookoff.automl.forecasting.backtests import (
    MAX_ORIGINS,
    get_backtest_horizon,
    get_first_origin,
    plan_examples,
)
from cookoff.automl.forecasting.combination import fit_combination
from cookoff.automl.forecasting.layout import SeriesTable, find_series
from cookoff.automl.forecasting.relative import (
    RelativeTrainingSet,
    compute_proxy_loss,
    supports_row_scaling,
)
from cookoff.columns.cells import quote_values
from cookoff.columns.checks import list_data_warnings
from cookoff.columns.schema import Schema
from cookoff.families.base import Family
from cookoff.families.forecasting import SeriesLinearFamily, SimpleForecastFamily
from cookoff.families.linear import LinearFamily
from cookoff.forecasting.forecaster import Forecaster, ForecastFeatures
from cookoff.forecasting.series import SeriesHistory
from cookoff.forecasting.temporal import build_timeline
from cookoff.model.history import History
from cookoff.model.model import Model
from cookoff.objectives.transformers import Link
from cookoff.report.formatting import format_count
from cookoff.splits.splitter import Splitter

_EXAMPLES_PER_SECOND = 6000
_MIN_EXAMPLES, _MAX_EXAMPLES, _PROXY_EXAMPLES = 6000, 1_000_000, 9000
_MAX_BACKTESTS = 3
_MAX_LAGGED_COVARIATES = 8
_LEAKAGE_CHECK_ROWS = 4000
_CALIBRATION_TIME_BLOCKS = 8
# A model of the unscaled target cannot follow a drift, so it must have a clearly lower loss.
_MAX_ABSOLUTE_LOSS_RATIO = 0.95


@dataclass(frozen=True, kw_only=True)
class PreparedSeries(PreparedData):
    temporal_transformer: Forecaster
    features: ForecastFeatures
    #: The row of each example, encoded by the schema.
    encoded: np.ndarray

    def get_calibration_data(self) -> tuple[TrainingSet, Schema | None]:
        # Each forecast starts from the recent values of its series, so errors do not accumulate
        # drift. As groups, the time blocks stay whole without calibration adding any.
        data, blocks = self.data, np.zeros(len(self.data.y), np.int64)
        rows = data.validation_rows
        blocks[rows] = data.splitter.make_inner_folds(rows, _CALIBRATION_TIME_BLOCKS).ids
        # With the user's weights, intervals cover a small series as often as a large one.
        splitter = Splitter(blocks, seed=data.seed)
        return replace(data, weights=data.original.weights, splitter=splitter), None

    def get_background_rows(self) -> TrainingRows:
        data = self.data.original
        X = self.encoded[data.validation_rows]
        return TrainingRows(X, data.y_valid_standardized, data.weights_valid)

    def extend_history(
        self, history: History, rows: np.ndarray, predictions: np.ndarray
    ) -> History:
        forecaster, data = self.temporal_transformer, self.data.original
        times = self.encoded[:, forecaster.layout.time_feature]
        naive = forecaster.select_naive_forecasts(self.features.baselines)
        sample = data.validation_rows[data.get_sample_positions()]
        naive_sample = {name: values[sample].tolist() for name, values in naive.items()}
        naive = {name: values[rows] for name, values in naive.items()}
        return replace(
            history,
            validation_sample=history.validation_sample | naive_sample,
            training_row_count=len(self.dataset.y),
            sampled=False,
            validation=self._describe_backtests(times[data.validation_rows]),
            timeline=build_timeline(
                times[rows], data.weights[rows], data.y[rows], predictions, naive
            ),
        )

    def _describe_backtests(self, times: np.ndarray) -> str:
        forecaster, layout = self.temporal_transformer, self.temporal_transformer.layout
        describe, n_periods = layout.grid.format_duration, forecaster.last_period + 1
        text = f"The rows {'are' if self.dataset.is_forecast_requested else 'were taken for'} "
        text += f"{len(forecaster.history.keys):,} series"
        if layout.series_features:
            text += f", one for each {quote_values(_get_key_columns(self.schema, forecaster))},"
        text += f" over {describe(n_periods)}"
        if layout.seasons:
            text += f", with a season of {' and one of '.join(map(describe, layout.seasons))}"
        return (
            f"{text}. Backtests scored {len(times):,} forecasts of the last "
            f"{describe(n_periods - int(layout.grid.to_periods(times).min()))}, each made up to "
            f"{describe(get_backtest_horizon(layout.horizon, forecaster.last_period))} ahead."
        )


def prepare_series(
    dataset: Dataset, config: FitConfig, plan: RowPlan | None, previous: Model | None
) -> PreparedData | None:
    """The `Preparer` for series, whether requested or inferred."""
    fitted = _get_forecaster(previous)
    if previous is not None and fitted is None:
        if dataset.is_forecast_requested:
            raise ValueError("This model's members did not learn from series. Fit a new one.")
        return None
    if (table := find_series(dataset)) is None:
        return None
    forecaster = fit_forecaster(dataset, table, config.base_metric.link)
    prefers_covariates = _should_prefer_covariates(dataset, table, forecaster, config)
    # If most targets are zero, per-row scaling would disperse that point mass.
    may_scale = supports_row_scaling(dataset, config) and np.mean(dataset.y == 0) <= 0.5
    if not (may_scale and (fitted.is_relative if fitted else not prefers_covariates)):
        forecaster = _to_absolute(forecaster, table)
    if plan is None:
        uses_all_rows = prefers_covariates and not forecaster.is_relative
        start = 0 if uses_all_rows else get_first_origin(table.layout, forecaster.last_period)
        max_examples, n_folds = _plan_size(dataset, table, forecaster.feature_count, config)
        plan = _plan_rows(dataset, table, max_examples, n_folds, config.seed, start, start)
    data, features = _build_examples(dataset, table, forecaster, plan, config)
    if forecaster.is_relative:
        data.families = _add_forecast_families(data.families, forecaster)
    return PreparedSeries(
        dataset,
        plan,
        plan.schema,
        data,
        _list_warnings(dataset, table, forecaster),
        temporal_transformer=forecaster,
        features=features,
        encoded=table.X[plan.rows],
    )


def fit_forecaster(dataset: Dataset, table: SeriesTable, link: Link) -> Forecaster:
    """Store the history of each series, and fit the combination of its simple forecasts."""
    layout, X, schema = table.layout, table.X, dataset.schema
    keys = layout.compute_keys(X)
    _, first_rows, series = np.unique(keys, return_index=True, return_inverse=True)
    lagged = [
        feature
        for feature in _list_covariates(schema, table)
        if schema.kinds[schema.features[feature].column] in ("number", "boolean", "category")
        and schema.features[feature].n_categories <= 2
        and (np.abs(X[:, feature] - X[first_rows, feature][series]) > 0).any()
    ][:_MAX_LAGGED_COVARIATES]
    values = np.vstack([link.transform(dataset.y), X[:, lagged].T])
    history = SeriesHistory.from_rows(keys, table.periods, values)
    combiner = fit_combination(history, layout, proportional=link.is_linear)
    # With the time as an input, families would memorize the shocks that all series share.
    inputs = tuple(feature for feature in range(X.shape[1]) if feature != layout.time_feature)
    return Forecaster(layout, history, combiner, inputs, tuple(lagged), link, True)


def get_forecast_arguments(model: Model) -> dict[str, Any]:
    """Return the `series` and `horizon` of a forecaster, even if inferred, and else nothing."""
    if (forecaster := _get_forecaster(model)) is None:
        return {}
    # A requested column has no feature while it holds a single series.
    series = model.history.config.series or _get_key_columns(model.schema, forecaster)
    return {"series": tuple(series), "horizon": forecaster.layout.horizon}


def describe_lost_history(model: Model, dataset: Dataset) -> str | None:
    """Return a message if `dataset` lacks some of the observations that a forecaster stores."""
    if (forecaster := _get_forecaster(model)) is None:
        return None
    history, layout, encoded = forecaster.history, forecaster.layout, model.schema.encode(dataset.X)
    series = history.find_series(layout.compute_keys(encoded))
    periods = layout.grid.to_periods(np.nan_to_num(encoded[:, layout.time_feature]))
    is_stored = (series >= 0) & (periods >= 0) & (periods <= forecaster.last_period)
    n_periods = forecaster.last_period + 1
    is_lost = ~np.isin(
        history.series * n_periods + history.periods, (series * n_periods + periods)[is_stored]
    )
    if not is_lost.any():
        return None
    n_lost_series = len(np.unique(history.series[is_lost]))
    return (
        f"The new rows lack {is_lost.sum():,} of the {format_count(len(is_lost), 'observation')} "
        f"that the model forecasts from, in {n_lost_series:,} of its {len(history.keys):,} series. "
        "A refit needs the old rows as well as the new ones."
    )


def _get_forecaster(model: Model | None) -> Forecaster | None:
    transformer = model and model.temporal_transformer
    return transformer if isinstance(transformer, Forecaster) else None


def _get_key_columns(schema: Schema, forecaster: Forecaster) -> list[str]:
    return [schema.features[feature].column for feature in forecaster.layout.series_features]


def _list_covariates(schema: Schema, table: SeriesTable) -> list[int]:
    """Return the features of the columns that identify neither the time nor the series."""
    keys = table.layout.time_feature, *table.layout.series_features
    columns = {schema.features[feature].column for feature in keys}
    return [i for i, feature in enumerate(schema.features) if feature.column not in columns]


def _plan_size(
    dataset: Dataset, table: SeriesTable, n_inputs: int, config: FitConfig
) -> tuple[int, int]:
    """Return the maximum number of examples, and the number of backtests."""
    seconds = config.planned_seconds
    limit = min(_EXAMPLES_PER_SECOND * seconds, _MAX_EXAMPLES, get_max_cells() / n_inputs / 2)
    max_examples = max(_MIN_EXAMPLES, int(limit))
    n_examples = min(max_examples, len(table.X) * min(table.layout.horizon, MAX_ORIGINS))
    n_folds = min(count_affordable_folds((n_examples, n_inputs), seconds), _MAX_BACKTESTS)
    return max_examples, dataset.splitter.n_folds or n_folds


def _plan_rows(
    dataset: Dataset,
    table: SeriesTable,
    max_examples: int,
    n_folds: int,
    seed: int,
    first_origin: int,
    backtest_start: int,
) -> RowPlan:
    layout = table.layout
    # The plan must not depend on the order of the table.
    order = np.lexsort([layout.compute_keys(table.X), table.periods])
    starts = {"first_origin": first_origin, "backtest_start": backtest_start}
    positions, lead_times, folds = plan_examples(
        table.periods[order], layout, max_examples, n_folds, seed, **starts
    )
    rows, counts = order[positions], np.ones(len(positions), np.int64)
    return RowPlan(
        dataset.schema, rows, counts, dataset.weights[rows], folds, lead_times=lead_times
    )


def _build_examples(
    dataset: Dataset, table: SeriesTable, forecaster: Forecaster, plan: RowPlan, config: FitConfig
) -> tuple[TrainingSet, ForecastFeatures]:
    lead_times, horizon = 1 if plan.lead_times is None else plan.lead_times, table.layout.horizon
    features = forecaster.build_features(table.X[plan.rows], lead_times)
    n_categories = np.zeros(forecaster.feature_count, np.int64)
    passthrough = list(forecaster.passthrough_features)
    n_categories[: len(passthrough)] = plan.schema.n_categories[passthrough]
    data = build_training_set(dataset, config, plan, features.X)
    data = replace(data, n_categories=n_categories)
    # The few examples beyond the horizon have large errors, which must not dominate the loss.
    importance = np.sqrt(horizon / np.maximum(features.lead_times, horizon))
    importance[data.validation_rows] = 1
    return RelativeTrainingSet.from_unscaled(data, features.row_scaler, importance), features


def _add_forecast_families(
    families: dict[str, Family], forecaster: Forecaster
) -> dict[str, Family]:
    """Add the simple forecasts as a family, and regularize the linear family for series."""
    inputs = {
        name: len(forecaster.passthrough_features) + index
        for name, index in forecaster.baseline_indices.items()
    }
    simple = SimpleForecastFamily({"combined": None, **inputs})
    return {
        name: SeriesLinearFamily() if type(family) is LinearFamily else family
        for name, family in families.items()
    } | {simple.name: simple}


def _to_absolute(forecaster: Forecaster, table: SeriesTable) -> Forecaster:
    """Return the forecaster with which families learn the unscaled target from all features."""
    history = replace(forecaster.history, values=forecaster.history.values[:1])
    features = tuple(range(table.X.shape[1]))
    return replace(
        forecaster,
        history=history,
        passthrough_features=features,
        lagged_features=(),
        is_relative=False,
    )


def _should_prefer_covariates(
    dataset: Dataset, table: SeriesTable, forecaster: Forecaster, config: FitConfig
) -> bool:
    """Return whether the covariates predict the target so well that its history only adds noise."""
    if not _list_covariates(dataset.schema, table):
        return False
    if config.base_metric.has_log_link:  # A relative target can be negative.
        config = replace(config, metric="rmse")
    start = get_first_origin(table.layout, forecaster.last_period)

    def compute_loss(candidate: Forecaster, first_origin: int) -> float:
        plan = _plan_rows(dataset, table, _PROXY_EXAMPLES, 1, config.seed, first_origin, start)
        return compute_proxy_loss(_build_examples(dataset, table, candidate, plan, config)[0])

    absolute_loss = compute_loss(_to_absolute(forecaster, table), 0)
    return absolute_loss < _MAX_ABSOLUTE_LOSS_RATIO * compute_loss(forecaster, start)


def _list_warnings(dataset: Dataset, table: SeriesTable, forecaster: Forecaster) -> list[str]:
    schema, horizon = dataset.schema, table.layout.horizon
    describe = table.layout.grid.format_duration
    # A column that identifies the series or the time may explain the target without leakage.
    is_covariate = np.isin(np.arange(table.X.shape[1]), _list_covariates(schema, table))
    rows = np.random.default_rng(0).permutation(len(table.X))[:_LEAKAGE_CHECK_ROWS]
    covariates = np.where(is_covariate, table.X[rows], 0)
    warnings = list_data_warnings(schema, covariates, dataset.y[rows], has_time=True)
    if not dataset.is_forecast_requested:
        columns = _get_key_columns(schema, forecaster)
        series = f"one series for each {quote_values(columns)}" if columns else "one series"
        warnings.append(
            f"The rows are evenly spaced in time, so they were taken for {series}, to be forecast "
            f"up to {describe(horizon)} ahead. To choose, give series= and horizon= (--series "
            "and --horizon)."
        )
    if (backtest_horizon := get_backtest_horizon(horizon, forecaster.last_period)) < horizon:
        warnings.append(
            f"The history is too short to backtest {describe(horizon)} ahead, so the validation "
            f"error is that of up to {describe(backtest_horizon)}."
        )
    return warnings
