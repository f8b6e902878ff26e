"""How a row maps to a series and a period, and the values of each series so far."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from msgspec import Meta

from cookoff.forecasting.smoothing import compute_base_forecasts
from cookoff.serialization.component import FiniteFloat, State, StateReader
from cookoff.splits.row_keys import hash_rows

_HOUR, _DAY, _WEEK = 3600, 86_400, 604_800
# By the unit of a grid, the steps that have a name.
_STEP_NAMES: dict[str, dict[float, str]] = {
    "second": {1: "second", 60: "minute", _HOUR: "hour", _DAY: "day", _WEEK: "week"},
    "business day": {1: "business day"},
    "month": {1: "month", 3: "quarter", 12: "year"},
    "number": {},
}
# A year of 52 weeks keeps the weekday, which matters more than the date.
_CYCLES = {"second": (_DAY, _WEEK, 52 * _WEEK), "business day": (5, 52 * 5), "month": (12,)}
# Times that were rounded, as 2001.083 is for February, lie this many periods off the grid.
_TOLERANCE = 0.05
# Beyond this, periods would no longer be exact as floats, nor their sums as integers.
MAX_PERIOD = 2**50
MAX_SEASON_LENGTH = 20_000
_MAX_SEASON_COUNT = 4


@dataclass(frozen=True)
class TimeGrid:
    """Evenly spaced times, numbered as periods from 0. Dates are seconds since 1970."""

    type_name: ClassVar[str] = "time_grid"

    unit: str
    #: Both are in `unit`.
    start: float
    step: float

    @classmethod
    def infer(cls, times: np.ndarray, *, are_dates: bool) -> Self | None:
        """Return the grid of at least two distinct, ascending `times`, or None if there is none."""
        unit = _infer_unit(times) if are_dates else "number"
        times = _convert_to_unit(times, unit)
        differences = np.diff(times)
        single_steps = differences[differences < 1.5 * differences.min()]
        step_counts = np.rint(differences / single_steps.mean())
        deviation = np.abs(differences / single_steps.mean() - step_counts).max()
        if deviation > _TOLERANCE or step_counts.sum() >= MAX_PERIOD:
            return None
        # The median comes first: in UTC, daylight saving time makes the mean day differ from a day.
        mean_step = (times[-1] - times[0]) / step_counts.sum()
        for step in [np.median(single_steps), mean_step] if are_dates else [mean_step]:
            if np.abs((times[1:] - times[0]) / step - step_counts.cumsum()).max() <= 2 * _TOLERANCE:
                return cls(unit, float(times[0]), float(step))
        return None

    def to_periods(self, times: np.ndarray) -> np.ndarray:
        """Return the nearest period of each of `times`, which have no missing values."""
        steps = (_convert_to_unit(times, self.unit) - self.start) / self.step
        return np.rint(steps.clip(-MAX_PERIOD, MAX_PERIOD)).astype(np.int64)

    @property
    def seasons(self) -> list[int]:
        """The day, the week and the year in periods, shortest first, where they fit the grid."""
        lengths = [cycle / self.step for cycle in _CYCLES.get(self.unit, ())]
        return [int(n) for n in lengths if n == int(n) and 1 < n <= MAX_SEASON_LENGTH]

    def format_duration(self, period_count: int) -> str:
        """Return a text such as "13 weeks"."""
        name = _STEP_NAMES[self.unit].get(self.step, "period")
        return f"{period_count:,} {name}{'s' * (period_count != 1)}"

    def get_state(self) -> State:
        return {"unit": self.unit, "start": self.start, "step": self.step}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        start, step = (state.read_field(key, FiniteFloat) for key in ("start", "step"))
        unit = state.read_field("unit", str)
        state.require(unit in _STEP_NAMES and step > 0, "its unit or its step is invalid")
        return cls(unit, start, step)


def _infer_unit(seconds: np.ndarray) -> str:
    differences = np.diff(seconds)
    is_weekly = len(differences) > 1 and not (differences % _WEEK).any()
    is_monthly = differences.min() >= 28 * _DAY and not is_weekly
    if is_monthly and np.diff(_convert_to_unit(seconds, "month")).all():
        return "month"
    is_daily = round(differences.min() / _DAY, 1) == 1 and np.ptp(seconds) > _WEEK
    return "business day" if is_daily and np.is_busday(_to_days(seconds)).all() else "second"


def _convert_to_unit(times: np.ndarray, unit: str) -> np.ndarray:
    if unit == "month":
        return _to_days(times).astype("datetime64[M]").astype(np.float64)
    if unit == "business day":
        return np.busday_count(np.datetime64(0, "D"), _to_days(times)).astype(np.float64)
    return times


def _to_days(seconds: np.ndarray) -> np.ndarray:
    return (seconds.clip(-MAX_PERIOD, MAX_PERIOD) // _DAY).astype(np.int64).view("datetime64[D]")


@dataclass(frozen=True)
class SeriesLayout:
    """Where the schema's matrix holds the time and the series, and what is forecast."""

    type_name: ClassVar[str] = "series_layout"

    grid: TimeGrid
    time_feature: int
    series_features: tuple[int, ...]
    #: In periods, shortest first.
    seasons: tuple[int, ...]
    horizon: int

    def compute_keys(self, encoded: np.ndarray) -> np.ndarray:
        """Return the hash that identifies each row's series."""
        if not self.series_features:
            return np.zeros(len(encoded), np.uint64)
        return hash_rows(encoded[:, self.series_features])

    def get_state(self) -> State:
        return {
            "grid": self.grid,
            "time_feature": self.time_feature,
            "series_features": self.series_features,
            "seasons": self.seasons,
            "horizon": self.horizon,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        return cls(
            state.read_child("grid", TimeGrid),
            state.read_field("time_feature", state.feature_index_type),
            read_feature_tuple(state, "series_features"),
            state.read_field("seasons", _Seasons),
            state.read_field("horizon", Annotated[int, Meta(ge=1, le=MAX_PERIOD)]),
        )


_SeasonLength = Annotated[int, Meta(ge=2, le=MAX_SEASON_LENGTH)]
_Seasons = Annotated[tuple[_SeasonLength, ...], Meta(max_length=_MAX_SEASON_COUNT)]


def read_feature_tuple(state: StateReader, key: str) -> tuple[int, ...]:
    """Return the stored list `key` of feature indices, which may be empty."""
    features = state.read_field(key, tuple[int, ...])
    is_valid = all(0 <= feature < state.feature_count for feature in features)
    state.require(is_valid and len(features) <= state.feature_count, f"{key!r} is out of range")
    return features


class ForecastRequests(NamedTuple):
    """For each row: the series, the last period that is known, and the period to forecast."""

    series: np.ndarray
    origins: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True)
class SeriesHistory:
    """The observations of all series, sorted by series and then by period."""

    type_name: ClassVar[str] = "series_history"

    #: `SeriesLayout.compute_keys` of the series, ascending.
    keys: np.ndarray
    #: Series `i` has the observations from `starts[i]` up to `starts[i + 1]`.
    starts: np.ndarray
    periods: np.ndarray
    #: One row for the target, then one for each lagged covariate.
    values: np.ndarray

    @classmethod
    def from_rows(cls, keys: np.ndarray, periods: np.ndarray, values: np.ndarray) -> Self:
        """Rows with the same series and period, as at the end of daylight saving, are averaged."""
        keys, series = np.unique(keys, return_inverse=True)
        order = np.lexsort([values[0], periods, series])
        series, periods = series[order], periods[order]
        first_rows = np.flatnonzero(np.diff(series, prepend=-1) | np.diff(periods, prepend=-1))
        sums = np.add.reduceat(values[:, order], first_rows, axis=1)
        means = np.ascontiguousarray(sums / np.diff(first_rows, append=len(order)))
        starts = np.searchsorted(series[first_rows], np.arange(len(keys) + 1))
        return cls(keys, starts, periods[first_rows], means)

    @property
    def series(self) -> np.ndarray:
        """The index of each observation's series."""
        return np.repeat(np.arange(len(self.keys)), np.diff(self.starts))

    def find_series(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of each key's series, or -1 for a new series."""
        indices = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[indices] == keys, indices, -1)

    def forecast(
        self,
        requests: ForecastRequests,
        seasons: tuple[int, ...],
        row: int = 0,
        *,
        proportional: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `compute_base_forecasts` of `values[row]`."""
        observations = self.starts, self.periods, self.values[row]
        return compute_base_forecasts(*observations, seasons, *requests, proportional=proportional)

    def get_state(self) -> State:
        return {
            "keys": self.keys,
            "starts": self.starts,
            "periods": self.periods,
            "values": self.values,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        keys = state.read_array("keys", np.uint64, None)
        periods = state.read_array("periods", np.int64, None, within=(0, MAX_PERIOD))
        state.require(len(keys) and (keys[1:] > keys[:-1]).all(), "its series are out of order")
        starts = state.read_offsets("starts", len(keys), len(periods), min_length=1)
        steps = np.delete(np.diff(periods), starts[1:-1] - 1)
        state.require((steps > 0).all(), "its periods are out of order")
        values = state.read_array_with_nan("values", np.float64, None, len(periods))
        # Only a lagged covariate may have missing values.
        is_valid = len(values) and not (np.isinf(values).any() or np.isnan(values[0]).any())
        state.require(is_valid, "its values are not finite")
        return cls(keys, starts, periods, values)
