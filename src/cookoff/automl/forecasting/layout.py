"""Detect whether a table holds series, and infer their time grid, key columns and seasons."""

from typing import NamedTuple

import numpy as np

from cookoff.automl.data.dataset import Dataset
from cookoff.columns.cells import quote_values
from cookoff.columns.schema import Schema
from cookoff.forecasting.series import SeriesLayout, TimeGrid
from cookoff.splits.row_keys import factorize, hash_rows

# Of the history: the length of one of three temporal folds.
_DEFAULT_HORIZON_FRACTION = 0.12
_MIN_PERIODS = 4
# The end of daylight saving time repeats an hour, and a few rows may be entered twice.
_MAX_REPEAT_FRACTION = 0.01
# Series that the user did not request need this mean length, this many rows in all, and a value in
# this fraction of their periods.
_MIN_LENGTH, _MIN_ROWS, _MIN_DENSITY = 8, 30, 0.5
# The number of columns that are tried as the series key: alone, and in pairs.
_MAX_KEY_CANDIDATES, _MAX_PAIRED_CANDIDATES = 20, 5
_SAMPLE_ROWS = 500
_MAX_INFERRED_SEASON = 400
_MIN_AUTOCORRELATION = 0.2


class SeriesTable(NamedTuple):
    layout: SeriesLayout
    #: All rows, encoded by the schema.
    X: np.ndarray
    periods: np.ndarray


class _NotSeriesError(ValueError):
    """The table cannot be read as series."""


def find_series(dataset: Dataset) -> SeriesTable | None:
    """Return the series in `dataset`, or None. Raise ValueError if requested ones are invalid."""
    splitter, is_requested = dataset.splitter, dataset.is_forecast_requested
    if splitter.time is None or splitter.groups is not None or splitter.is_user_defined:
        return None
    if not is_requested and "text" in dataset.schema.kinds.values():
        return None  # Only a tabular fit learns from the whole vocabulary.
    try:
        return _build_series_table(dataset, splitter.time)
    except _NotSeriesError as error:
        if is_requested:
            raise ValueError(str(error)) from None
        return None


def find_time_feature(dataset: Dataset) -> int | None:
    """Return the feature that holds the times, whether `time` was a name or a vector."""
    schema, times, name = dataset.schema, dataset.splitter.time, dataset.roles.get("time")
    if times is None:
        return None
    rows = np.arange(0, len(times), -(-len(times) // _SAMPLE_ROWS))
    sample, ranks = schema.encode(dataset.X.take(rows)), factorize(times[rows])
    for kind in ("date", "number"):
        for column, feature in _get_first_features(schema).items():
            is_eligible = schema.kinds[column] == kind and not schema.encoders[column].has_missing
            if not is_eligible or name not in (None, column):
                continue
            if name or np.array_equal(factorize(sample[:, feature]), ranks):
                return feature
    return None


def describe_groups_as_series(dataset: Dataset) -> list[str]:
    """Return a warning if `groups` looks like the key of series that the user means to forecast."""
    groups, times = dataset.splitter.groups, dataset.splitter.time
    if groups is None or times is None or len(groups) < _MIN_LENGTH * (groups.max() + 1):
        return []
    periods = factorize(times)
    if np.bincount(periods).mean() < 2 or _count_repeats(groups, periods) > len(groups) / 100:
        return []
    name = quote_values([column]) if (column := dataset.roles.get("groups")) else "group"
    return [
        f"groups= (--group) measures the error on a {name} that the model has never seen, so the "
        "model cannot use that column or its history. To forecast the known ones, give series= "
        "(--series) instead."
    ]


def _build_series_table(dataset: Dataset, time_keys: np.ndarray) -> SeriesTable:
    schema = dataset.schema
    if (n_times := len(np.unique(time_keys))) < _MIN_PERIODS:
        raise _NotSeriesError(
            f"Series need at least {_MIN_PERIODS} periods, but the times have {n_times}. Give the "
            "whole history, also to a refit."
        )
    if (time_feature := find_time_feature(dataset)) is None:
        raise _NotSeriesError(
            "To forecast series, the times must be a column of X that holds dates or numbers, so "
            "that future rows can give theirs. Name that column as the time, and do not drop it. "
            "Convert text such as 2024-W01 to dates first."
        )
    name = schema.features[time_feature].column
    encoder = schema.encoders[name]
    times = encoder.transform(dataset.X.get_series(dataset.X.names.index(name)))[0].astype(
        np.float64
    )
    distinct_times = np.unique(times)
    if (grid := TimeGrid.infer(distinct_times, are_dates=encoder.kind == "date")) is None:
        raise _NotSeriesError(
            f"The times in {quote_values([name])} are not evenly spaced, even allowing for "
            "missing periods. Round them to a period, such as the day, and give one row for each "
            "series and period."
        )
    periods = grid.to_periods(times)
    end = int(periods.max())
    is_sparse = len(distinct_times) < _MIN_DENSITY * end or len(times) < _MIN_ROWS
    if is_sparse and not dataset.is_forecast_requested:
        raise _NotSeriesError

    X = schema.encode(dataset.X)
    key = _find_series_key(dataset, X, periods, name)
    key_columns = {schema.features[index].column for index in (time_feature, *key)}
    if conflicts := dataset.monotone.keys() & key_columns:
        raise _NotSeriesError(
            f"A forecast cannot be monotone in {quote_values(sorted(conflicts))}, since it "
            "follows the history of each series. Drop that constraint, or the series and the "
            "horizon."
        )
    horizon = dataset.horizon or max(1, round(_DEFAULT_HORIZON_FRACTION * end))
    seasons = [season for season in grid.seasons if season < end][:2]
    if grid.unit == "number":
        seasons = _infer_seasons(_encode_series(X, key), periods, dataset.y)
    return SeriesTable(SeriesLayout(grid, time_feature, key, tuple(seasons), horizon), X, periods)


def _find_series_key(
    dataset: Dataset, X: np.ndarray, periods: np.ndarray, time_column: str
) -> tuple[int, ...]:
    """Return the features that identify a series: the user's, or else up to two inferred ones."""
    schema, features = dataset.schema, _get_first_features(dataset.schema)
    max_repeats = max(1, _MAX_REPEAT_FRACTION * len(X))
    if dataset.series is not None:
        key = tuple(index for column, index in features.items() if column in dataset.series)
        if (n_repeats := _count_repeats(_encode_series(X, key), periods)) > max_repeats:
            raise _NotSeriesError(
                f"{n_repeats:,} rows repeat the series and the {quote_values([time_column])} of "
                "another row. Name every column that identifies a series (series= or --series), "
                "or sum the rows of each period first."
            )
        return key

    sample = X[:: -(-len(X) // _SAMPLE_ROWS)]
    categorical = [i for column, i in features.items() if schema.kinds[column] == "category"]
    integer = [
        index
        for column, index in features.items()
        if schema.kinds[column] in ("number", "boolean")
        and column != time_column
        and not (sample[:, index] % 1).any()
    ]
    candidates = [*categorical, *integer][:_MAX_KEY_CANDIDATES]
    paired = candidates[:_MAX_PAIRED_CANDIDATES]
    pairs = [(a, b) for a in paired for b in paired if a < b]
    for key in [(), *((index,) for index in candidates), *pairs]:
        series = _encode_series(X, key)
        n_series = int(series.max()) + 1
        if len(X) * (1 - _MAX_REPEAT_FRACTION) > n_series * (int(periods.max()) + 1) + 1:
            continue
        first, last = np.full(n_series, periods.max()), np.zeros(n_series, np.int64)
        np.minimum.at(first, series, periods)
        np.maximum.at(last, series, periods)
        is_dense = len(X) >= max(_MIN_LENGTH * n_series, _MIN_DENSITY * (last - first + 1).sum())
        is_plausible = is_dense or (dataset.is_forecast_requested and not key)
        if is_plausible and _count_repeats(series, periods) <= max_repeats:
            return key
    raise _NotSeriesError(
        f"Several rows share a {quote_values([time_column])}, and no column identifies their "
        "series. Name the columns that do (series= or --series), or sum the rows of each period "
        "first."
    )


def _get_first_features(schema: Schema) -> dict[str, int]:
    """Return each column's first feature: its number, category code or timestamp."""
    features: dict[str, int] = {}
    for index, feature in enumerate(schema.features):
        features.setdefault(feature.column, index)
    return features


def _encode_series(X: np.ndarray, key: tuple[int, ...]) -> np.ndarray:
    return factorize(hash_rows(X[:, key])) if key else np.zeros(len(X), np.int64)


def _count_repeats(series: np.ndarray, periods: np.ndarray) -> int:
    """Count the rows whose series and period equal those of an earlier row."""
    cells = np.sort(factorize(periods) * (series.max() + 1) + series)
    return int(np.count_nonzero(cells[1:] == cells[:-1]))


def _infer_seasons(series: np.ndarray, periods: np.ndarray, y: np.ndarray) -> list[int]:
    """For times without a calendar, return the lag at which the differences of `y` repeat, if any.

    Only the periods before any backtest are used.
    """
    n_periods = min(int(0.6 * periods.max()), 10 * _MAX_INFERRED_SEASON)
    is_used = (periods < n_periods) & (series < 200)
    if (max_lag := min(_MAX_INFERRED_SEASON, 2 * n_periods // 3)) < 2 or not is_used.any():
        return []
    values = np.full((series[is_used].max() + 1, n_periods), np.nan)
    values[series[is_used], periods[is_used]] = y[is_used]
    changes = np.diff(values)
    is_known = ~np.isnan(changes)
    counts = np.maximum(is_known.sum(axis=1, keepdims=True), 1)
    changes = np.nan_to_num(changes - np.nansum(changes, axis=1, keepdims=True) / counts)
    changes /= np.abs(changes).max(axis=1, keepdims=True) + 1e-300
    changes /= np.sqrt(np.sum(changes**2, axis=1, keepdims=True) / counts) + 1e-300

    def sum_lagged_products(rows: np.ndarray) -> np.ndarray:
        power = np.abs(np.fft.rfft(rows, 2 * n_periods)) ** 2
        return np.fft.irfft(power.sum(axis=0))[: max_lag + 2]

    n_pairs = np.maximum(sum_lagged_products(is_known), 1)
    autocorrelation = sum_lagged_products(changes) / n_pairs
    lags = np.arange(2, max_lag + 1)
    heights = autocorrelation[lags]
    is_peak = (heights > autocorrelation[lags - 1]) & (heights >= autocorrelation[lags + 1])
    is_peak &= heights > np.maximum(_MIN_AUTOCORRELATION, 3 / np.sqrt(n_pairs[lags]))
    if not is_peak.any():
        return []
    # The multiples of a season correlate as well as it does, and by chance slightly better.
    return [int(lags[is_peak & (heights >= 0.8 * heights[is_peak].max())][0])]
