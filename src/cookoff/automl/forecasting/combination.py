"""Fit the weights of the simple forecasts, by lead time, at several checkpoints of the history."""

import numpy as np

from cookoff.automl.ensemble.selection import select_squared_error_weights
from cookoff.forecasting.forecaster import ForecastCombiner
from cookoff.forecasting.series import ForecastRequests, SeriesHistory, SeriesLayout
from cookoff.forecasting.smoothing import COUNT, count_base_forecasts

_EVEN_CHECKPOINTS = 16
_ROWS_PER_LEAD_TIME = 5000
_POOLED_VALUES = 100_000
_MIN_ERRORS = 8
# A row's errors are winsorized at this multiple of the typical error.
_MAX_RELATIVE_ERROR = 4.0
# From an origin within the first of the longest season, the seasonal forecasts are fallbacks.
_FIRST_SEASON_WEIGHT = 0.02
_MIN_ERROR_STD = 1e-3


def fit_combination(
    history: SeriesHistory, layout: SeriesLayout, *, proportional: bool
) -> ForecastCombiner:
    """Fit each checkpoint to the errors before it, so that no forecast depends on later targets."""
    end = int(history.periods.max())
    early = 2 ** np.arange(max(1, (end // _EVEN_CHECKPOINTS).bit_length()))
    checkpoints = np.union1d(np.linspace(0, end, _EVEN_CHECKPOINTS + 1).astype(np.int64), early)
    lead_times = 2 ** np.arange(max(2, min(end // 2, 16 * layout.horizon).bit_length()))
    shape, size = (len(checkpoints), len(lead_times)), count_base_forecasts(layout.seasons)
    weights, stds = np.full((*shape, size), 1 / size), np.ones(shape)
    pooled = _compute_pooled_statistics(history, checkpoints)
    combination = ForecastCombiner(checkpoints, pooled, weights, stds)
    products, counts = np.zeros((*shape, size, size)), np.zeros(shape)
    for lead, lead_time in enumerate(lead_times.tolist()):
        periods, errors, row_weights = _sample_errors(
            history, layout, combination, lead_time, proportional
        )
        counts[:, lead] = ends = np.searchsorted(periods, checkpoints, side="right")
        for stage, rows in enumerate(map(slice, [0, *ends], ends, strict=False)):
            products[stage, lead] = errors[rows].T @ (errors[rows] * row_weights[rows, None])
        totals = np.maximum(np.append(0, row_weights.cumsum())[ends], 1e-300)
        products[:, lead] = products[:, lead].cumsum(axis=0) / totals[:, None, None]

    for stage, lead in np.ndindex(shape):
        gram, count = products[stage, lead], int(counts[stage, lead])
        if count >= _MIN_ERRORS and gram.any():
            # Adjacent lead times have similar optimal weights, so averaging reduces the variance.
            nearby = products[stage, max(lead - 1, 0) : lead + 2]
            nearby = np.vstack([nearby[nearby.any(axis=(1, 2))], gram[None]])
            mean = np.mean(nearby / np.trace(nearby, axis1=1, axis2=2)[:, None, None], axis=0)
            weights[stage, lead] = solution = select_squared_error_weights(mean, count)
            stds[stage, lead] = max(solution @ gram @ solution, 0) ** 0.5
        elif lead:  # No errors at this lead time yet: extrapolate as for a random walk.
            weights[stage, lead] = weights[stage, lead - 1]
            stds[stage, lead] = stds[stage, lead - 1] * 2**0.5
    stds = np.maximum.accumulate(np.maximum(stds, _MIN_ERROR_STD), axis=1)
    return ForecastCombiner(checkpoints, pooled, weights, stds)


def _sample_errors(
    history: SeriesHistory,
    layout: SeriesLayout,
    combination: ForecastCombiner,
    lead_time: int,
    proportional: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ascending periods, scaled forecast errors and weights of sampled observations."""
    n_entries = len(history.periods)
    random = np.random.default_rng(lead_time)
    entries = random.choice(n_entries, min(n_entries, _ROWS_PER_LEAD_TIME), replace=False)
    entries = entries[np.argsort(history.periods[entries], kind="stable")]
    periods = history.periods[entries]
    series = np.searchsorted(history.starts, entries, side="right") - 1
    requests = ForecastRequests(series, periods - lead_time, periods)
    forecasts, statistics = history.forecast(requests, layout.seasons, proportional=proportional)
    scales = combination.compute_series_scales(
        combination.find_checkpoints(requests.origins), statistics
    )
    has_history = statistics[:, COUNT] > 1
    errors = (forecasts - history.values[0, entries, None])[has_history] / scales[has_history, None]
    periods = periods[has_history]

    norms = np.sqrt(np.mean(errors**2, axis=1))
    typical_norms = np.exp(np.log(norms + 0.1).cumsum() / np.arange(1, len(norms) + 1))
    errors /= np.maximum(norms / (_MAX_RELATIVE_ERROR * typical_norms), 1)[:, None]
    is_early = periods - lead_time <= max(layout.seasons, default=0)
    return periods, errors, (periods + 1.0) * np.where(is_early, _FIRST_SEASON_WEIGHT, 1)


def _compute_pooled_statistics(history: SeriesHistory, checkpoints: np.ndarray) -> np.ndarray:
    """Return the mean, std, mean magnitude and mean change of all series up to each checkpoint."""
    changes = np.abs(np.diff(history.values[0], prepend=np.nan))
    changes[history.starts[:-1]] = np.nan
    mask = np.random.default_rng(0).random(len(changes)) * len(changes) < _POOLED_VALUES
    mask[history.periods.argmin()] = True
    periods, values, changes = history.periods[mask], history.values[0, mask], changes[mask]
    rows = []
    for checkpoint in checkpoints:
        is_known = periods <= checkpoint
        known_values, known_changes = values[is_known], changes[is_known & ~np.isnan(changes)]
        magnitude = np.abs(known_values).mean() or 1.0
        change = known_changes.sum() / max(len(known_changes), 1) or 0.01 * magnitude
        std = max(magnitude * (known_values / magnitude).std(), change)
        rows.append([known_values.mean(), std, magnitude, change])
    return np.array(rows)
