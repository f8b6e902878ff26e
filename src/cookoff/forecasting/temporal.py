"""The protocol of the transformations of a table in time, and the simplest of them, a trend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from cookoff.objectives.transformers import Link, PerRowScaler
from cookoff.serialization.component import Component, FiniteFloat, State, StateReader

#: The naive forecasts that summaries compare a model with.
NAIVE_FORECASTS = ("last value", "last season")
_MAX_TIMELINE_POINTS = 400
# Compound growth stops at this exponent, so that a mistyped year gives a finite prediction.
_MAX_LOG_GROWTH = 5.0


class TimeAxis(NamedTuple):
    #: The column of the schema's matrix that holds the time.
    feature: int
    is_date: bool
    series_count: int


@runtime_checkable
class TemporalTransformer(Component, Protocol):
    """Stands between the schema and the ensemble. `encoded` is always the schema's matrix."""

    def transform_features(self, encoded: np.ndarray) -> tuple[np.ndarray, PerRowScaler]:
        """Return the matrix that the members take, and the scaler of these rows' targets."""

    def count_features(self, schema_feature_count: int) -> int:
        """Return the number of columns of the matrix that the members take."""

    def predict_naive(self, encoded: np.ndarray) -> dict[str, np.ndarray]:
        """Return the available `NAIVE_FORECASTS` by name, on the original scale."""

    @property
    def time_axis(self) -> TimeAxis | None:
        """What a plot of the forecasts needs, or None if the rows are no series."""


@dataclass(frozen=True)
class Trend:
    """A trend that is removed from the target for training, and extrapolated in predictions."""

    type_name: ClassVar[str] = "trend"
    time_axis: ClassVar[None] = None

    time_feature: int
    #: The time at which the trend is 0.
    origin: float
    slope: float
    #: `slope` is a rate of growth, by which the target is multiplied.
    is_multiplicative: bool
    link: Link

    def transform_features(self, encoded: np.ndarray) -> tuple[np.ndarray, PerRowScaler]:
        return encoded, self.get_row_scaler(encoded)

    def get_row_scaler(self, encoded: np.ndarray) -> PerRowScaler:
        trend = np.nan_to_num(self.slope * (encoded[:, self.time_feature] - self.origin))
        if self.is_multiplicative:
            growth = np.exp(trend.clip(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH))
            return PerRowScaler(np.zeros(len(trend)), growth, self.link)
        return PerRowScaler(trend, np.ones(len(trend)), self.link)

    def count_features(self, schema_feature_count: int) -> int:
        return schema_feature_count

    def predict_naive(self, encoded: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def get_state(self) -> State:
        return {
            "time_feature": self.time_feature,
            "centre": self.origin,
            "slope": self.slope,
            "compounds": self.is_multiplicative,
            "link": self.link,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        return cls(
            state.read_field("time_feature", state.feature_index_type),
            state.read_field("centre", FiniteFloat),
            state.read_field("slope", FiniteFloat),
            state.read_field("compounds", bool),
            state.read_child("link", Link),
        )


def build_timeline(
    times: np.ndarray,
    weights: np.ndarray,
    actual: np.ndarray,
    predicted: np.ndarray,
    baselines: Mapping[str, np.ndarray],
) -> dict[str, list[float]]:
    """Return means over the series at the latest times.

    The keys are `time`, `actual`, `predicted` and the last of `NAIVE_FORECASTS` in `baselines`.
    """
    has_time = ~np.isnan(times)
    distinct_times, indices = np.unique(times[has_time], return_inverse=True)
    naive = [(name, baselines[name]) for name in NAIVE_FORECASTS if name in baselines][-1:]
    total_weights, lines = np.bincount(indices, weights[has_time]), {"time": distinct_times}
    for name, values in [("actual", actual), ("predicted", predicted), *naive]:
        lines[name] = np.bincount(indices, (weights * values)[has_time]) / total_weights
    return {name: values[-_MAX_TIMELINE_POINTS:].tolist() for name, values in lines.items()}
