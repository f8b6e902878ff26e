"""The features and the target scale that a model of series derives from their history."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from cookoff.forecasting.series import (
    MAX_PERIOD,
    ForecastRequests,
    SeriesHistory,
    SeriesLayout,
    read_feature_tuple,
)
from cookoff.forecasting.smoothing import (
    COUNT,
    ERRORS,
    LEAD_TIME,
    MAGNITUDE,
    RECENT_CHANGE,
    count_base_forecasts,
    get_named_forecasts,
)
from cookoff.forecasting.temporal import NAIVE_FORECASTS, TimeAxis
from cookoff.objectives.transformers import Link, PerRowScaler
from cookoff.serialization.component import State, StateReader

#: Families also train on a few rows up to this many horizons ahead.
MAX_HORIZON_MULTIPLE = 4
#: The columns of `ForecastCombiner.pooled`: statistics of all series' values and changes.
MEAN, DEVIATION, MEAN_MAGNITUDE, MEAN_CHANGE = range(4)

_BLOCK_ROWS = 50_000
# The features of a relative forecaster that depend on neither the seasons nor the covariates.
_N_SUMMARY_FEATURES = 6
# A feature says how new a series is. Any larger count of observations would only tell the time.
_MAX_OBSERVATION_COUNT = 6
# In expected errors. A peak may first occur in the forecast, where a slope would be extrapolated.
_MAX_DEVIATION = 3.0
# A series of zeros is expected to move like one of this fraction of the mean magnitude.
_MIN_MAGNITUDE_FRACTION = 0.02
# A forecast keeps half of its weight at this many expected errors from the others.
_HALF_WEIGHT_DISTANCE = 5.0


@dataclass(frozen=True)
class ForecastCombiner:
    """The base forecasts' weights and the error of their combination, by origin and lead time.

    The first axis of each array follows `checkpoints`, and holds only what was known by then. The
    second axis of `weights` and `relative_errors` follows the lead times 1, 2, 4, 8 and so on.
    """

    type_name: ClassVar[str] = "forecast_combiner"

    #: Ascending periods, from 0.
    checkpoints: np.ndarray
    pooled: np.ndarray
    weights: np.ndarray
    #: The RMSE of the combined forecast, in units of `compute_series_scales`.
    relative_errors: np.ndarray

    def find_checkpoints(self, origins: np.ndarray) -> np.ndarray:
        """Return the index of the last checkpoint at or before each of `origins`."""
        return np.maximum(np.searchsorted(self.checkpoints, origins, side="right") - 1, 0)

    def compute_series_scales(self, checkpoints: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        """Return each series' typical one-step error, shrunk to the pooled one if it is short."""
        pooled, count = self.pooled[checkpoints], statistics[:, COUNT]
        series_errors = (statistics[:, ERRORS] + statistics[:, ERRORS:].min(axis=1)) / 2
        ratios = statistics[:, MAGNITUDE] / pooled[:, MEAN_MAGNITUDE]
        prior = np.maximum(ratios, _MIN_MAGNITUDE_FRACTION) * pooled[:, MEAN_CHANGE]
        return (np.maximum(count - 1, 0) * series_errors + prior) / np.maximum(count, 1)

    def interpolate_weights(self, checkpoints: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        below, above, fraction = self._locate_lead_times(statistics[:, LEAD_TIME])
        lower, upper = self.weights[checkpoints, below], self.weights[checkpoints, above]
        return lower + np.minimum(fraction, 1)[:, None] * (upper - lower)

    def interpolate_errors(self, checkpoints: np.ndarray, lead_times: np.ndarray) -> np.ndarray:
        """Return `relative_errors`, which beyond the last lead time grow as they last did."""
        below, above, fraction = self._locate_lead_times(lead_times)
        lower = self.relative_errors[checkpoints, below]
        growth = self.relative_errors[checkpoints, above] / lower
        extrapolation = np.minimum(growth, 2) ** (fraction - 1).clip(0)
        return lower * growth ** np.minimum(fraction, 1) * extrapolation

    def _locate_lead_times(self, lead_times: np.ndarray) -> tuple[np.ndarray, ...]:
        position = np.log2(np.maximum(lead_times, 1))
        below = np.minimum(position.astype(np.int64), self.relative_errors.shape[1] - 2)
        return below, below + 1, position - below

    def get_state(self) -> State:
        return {
            "checkpoints": self.checkpoints,
            "pooled": self.pooled,
            "weights": self.weights,
            "spreads": self.relative_errors,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        checkpoints = state.read_array("checkpoints", np.int64, None, within=(0, MAX_PERIOD))
        pooled = state.read_array("pooled", np.float64, len(checkpoints), 4)
        errors = state.read_array("spreads", np.float64, len(checkpoints), None)
        state.require(len(checkpoints) and errors.shape[1] >= 2, "it has too few lead times")
        state.require(min(errors.min(), pooled[:, DEVIATION:].min()) > 0, "a scale is not positive")
        shape = *errors.shape, state.context["forecast_count"]
        weights = state.read_array("weights", np.float64, *shape, within=(0, 1))
        return cls(checkpoints, pooled, weights, errors)


def downweight_outliers(
    weights: np.ndarray, forecasts: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Return `weights`, reduced for the base forecasts that lie far from their combination.

    The weights were learned on ordinary periods. At a peak, a flat forecast would cut it short.
    """
    robust_weights = weights
    for _ in range(2):
        combined = np.einsum("ij,ij->i", robust_weights, forecasts)
        distances = np.abs((forecasts - combined[:, None]) / scales[:, None])
        penalties = np.square(np.minimum(distances / _HALF_WEIGHT_DISTANCE, 1e6))
        robust_weights = weights / (1 + penalties)
        robust_weights /= robust_weights.sum(axis=1, keepdims=True)
    return robust_weights


class ForecastFeatures(NamedTuple):
    X: np.ndarray
    row_scaler: PerRowScaler
    #: In periods after the series' last observation; 0 if it has none.
    lead_times: np.ndarray
    #: The base forecasts that `Forecaster.baseline_indices` names, after the link.
    baselines: np.ndarray


@dataclass(frozen=True, eq=False)
class Forecaster:
    """The `TemporalTransformer` of series: it derives each row's features from their history."""

    type_name: ClassVar[str] = "forecaster"

    layout: SeriesLayout
    history: SeriesHistory
    combiner: ForecastCombiner
    #: The schema's features that the members take unchanged, and those whose history is stored.
    passthrough_features: tuple[int, ...]
    lagged_features: tuple[int, ...]
    link: Link
    #: The families learn the target's deviation from the combined forecast, on the series' scale.
    #: Otherwise they learn the target itself, and that forecast is one more feature.
    is_relative: bool

    @property
    def baseline_indices(self) -> dict[str, int]:
        """By name, the index among the base forecasts, which follow `passthrough_features`."""
        return get_named_forecasts(self.layout.seasons)

    @cached_property
    def last_period(self) -> int:
        return int(self.history.periods.max())

    @property
    def time_axis(self) -> TimeAxis:
        layout = self.layout
        return TimeAxis(layout.time_feature, layout.grid.unit != "number", len(self.history.keys))

    @property
    def feature_count(self) -> int:
        if not self.is_relative:
            return len(self.passthrough_features) + 2
        seasons, covariates = self.layout.seasons, self.passthrough_features + self.lagged_features
        return len(covariates) + count_base_forecasts(seasons) + _N_SUMMARY_FEATURES + len(seasons)

    def count_features(self, schema_feature_count: int) -> int:
        return self.feature_count

    def transform_features(self, encoded: np.ndarray) -> tuple[np.ndarray, PerRowScaler]:
        return self.build_features(encoded)[:2]

    def predict_naive(self, encoded: np.ndarray) -> dict[str, np.ndarray]:
        return self.select_naive_forecasts(self.build_features(encoded).baselines)

    def select_naive_forecasts(self, baselines: np.ndarray) -> dict[str, np.ndarray]:
        """Return the `NAIVE_FORECASTS` in `ForecastFeatures.baselines`, on the original scale."""
        by_name = dict(zip(self.baseline_indices, baselines.T, strict=True))
        names = (name for name in NAIVE_FORECASTS if name in by_name)
        return {name: self.link.inverse_transform(by_name[name]) for name in names}

    def build_features(
        self, encoded: np.ndarray, lead_times: np.ndarray | int | None = None
    ) -> ForecastFeatures:
        """Return the features as of `lead_times` periods before each row, or of `last_period`.

        Whichever is earlier counts. Training examples pass `lead_times`; without it, each row is
        forecast from as late as the history allows.
        """
        times, layout, history = encoded[:, self.layout.time_feature], self.layout, self.history
        is_undated = np.isnan(times)
        targets = layout.grid.to_periods(np.where(is_undated, 0, times))
        targets[is_undated] = self.last_period + layout.horizon
        series = history.find_series(layout.compute_keys(encoded))
        if (
            lead_times is None
        ):  # Nothing precedes a series' first period, so it counts as the second.
            second_periods = history.periods[history.starts[series.clip(0)]] + 1
            targets = np.where(series < 0, targets, np.maximum(targets, second_periods))
            lead_times = 1
        origins = np.minimum(targets - lead_times, self.last_period)
        blocks = []
        for start in range(0, len(times) or 1, _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            requests = ForecastRequests(series[rows], origins[rows], targets[rows])
            blocks.append(self._build_block(encoded[rows], requests))
        X, offsets, scales, *rest = map(np.concatenate, zip(*blocks, strict=True))
        return ForecastFeatures(X, PerRowScaler(offsets, scales, self.link), *rest)

    def _build_block(
        self, encoded: np.ndarray, requests: ForecastRequests
    ) -> tuple[np.ndarray, ...]:
        """Return the features, offsets, scales, lead times and baselines of some rows."""
        combiner, history, seasons = self.combiner, self.history, self.layout.seasons
        forecasts, statistics = history.forecast(
            requests, seasons, proportional=self.link.is_linear
        )
        checkpoints = combiner.find_checkpoints(requests.origins)
        lead_times, is_new = statistics[:, LEAD_TIME], statistics[:, COUNT] == 0
        forecasts[is_new] = combiner.pooled[checkpoints[is_new], MEAN, None]
        series_scales = combiner.compute_series_scales(checkpoints, statistics)
        scales = series_scales * combiner.interpolate_errors(checkpoints, lead_times)
        scales[is_new] = combiner.pooled[checkpoints[is_new], DEVIATION]
        weights = combiner.interpolate_weights(checkpoints, statistics)
        weights = downweight_outliers(weights, forecasts, scales)
        combined = np.einsum("ij,ij->i", weights, forecasts)
        log_lead_times = np.log1p(
            np.minimum(lead_times, MAX_HORIZON_MULTIPLE * self.layout.horizon)
        )
        columns = [encoded[:, self.passthrough_features]]
        baselines = forecasts[:, [*self.baseline_indices.values()]]
        if not self.is_relative:
            X = np.column_stack([*columns, combined, log_lead_times])
            return X, np.zeros(len(X)), np.ones(len(X)), lead_times, baselines

        deviations = (forecasts - combined[:, None]) / scales[:, None]
        columns += [
            deviations.clip(-_MAX_DEVIATION, _MAX_DEVIATION),
            log_lead_times,
            np.arcsinh(combined / scales),
            np.minimum(statistics[:, COUNT], _MAX_OBSERVATION_COUNT),
            statistics[:, RECENT_CHANGE] / series_scales,
            statistics[:, ERRORS:] / series_scales[:, None],
        ]
        # The combined forecast includes a covariate's past effect, so only its innovation counts.
        for row, feature in enumerate(self.lagged_features, 1):
            expected, observed = history.forecast(requests, seasons, row, proportional=False)
            innovations = encoded[:, feature] - np.einsum("ij,ij->i", weights, expected)
            columns.append(np.where(observed[:, COUNT] > 0, innovations, 0))
        return np.column_stack(columns), combined, scales, lead_times, baselines

    def get_state(self) -> State:
        return {
            "layout": self.layout,
            "history": self.history,
            "combiner": self.combiner,
            "kept": self.passthrough_features,
            "followed": self.lagged_features,
            "link": self.link,
            "relative": self.is_relative,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        layout = state.read_child("layout", SeriesLayout)
        history = state.read_child("history", SeriesHistory)
        lagged_features = read_feature_tuple(state, "followed")
        state.require(len(history.values) == 1 + len(lagged_features), "a covariate has no history")
        forecast_count = count_base_forecasts(layout.seasons)
        return cls(
            layout,
            history,
            state.read_child("combiner", ForecastCombiner, forecast_count=forecast_count),
            read_feature_tuple(state, "kept"),
            lagged_features,
            state.read_child("link", Link),
            state.read_field("relative", bool),
        )
