"""Base forecasts by exponential smoothing: levels, trends, and seasons times recent growth.

One pass over a series answers all requests for it, each when the pass reaches its origin. So no
forecast can depend on a later value.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cookoff.compilation import compiled

# The smoothing rates of the levels, of the seasonal profiles, and of the growth estimates.
_LEVEL_RATES = (1.0, 0.5, 0.2, 0.06, 0.01)
_PROFILE_RATES = (1.0, 0.3, 0.1)
_GROWTH_RATES = (1.0, 0.3, 0.07)
_SLOPE_RATE, _DAMPING, _DRIFT_RATE = 0.15, 0.9, 0.02
# The smoothing rates of the typical error and of the recent change.
_SLOW_RATE, _FAST_RATE = 0.03, 0.25
# A forecast is weighted by this power of the inverse of its error.
_WEIGHT_EXPONENT = 12
# Growth is a ratio of values to which this fraction of the magnitude is added, so that it stays
# bounded near zero.
_RATIO_OFFSET_FRACTION, _MAX_GROWTH = 0.1, 4.0

_N_LEVELS, _N_PROFILES, _N_GROWTHS = len(_LEVEL_RATES), len(_PROFILE_RATES), len(_GROWTH_RATES)
_N_NONSEASONAL = _N_LEVELS + 2
# Each profile, and the mean of a profile's adjacent periods: unchanged, and with each growth.
_N_PER_SEASON = (_N_PROFILES + 1) * (_N_GROWTHS + 1)
# Among those, the index of the middle profile with the middle growth.
_SEASON_AND_GROWTH = _N_GROWTHS + 3

#: The columns of a series' statistics at an origin. `ERRORS` is the first of the typical one-step
#: errors of the last value, of a level, and of each season.
COUNT, LEAD_TIME, MAGNITUDE, RECENT_CHANGE, ERRORS = range(5)


def count_base_forecasts(seasons: Sequence[int]) -> int:
    """The last base forecast is a mean of the others, weighted by their errors on that series."""
    return _N_NONSEASONAL + _N_PER_SEASON * len(seasons) + 1


def get_named_forecasts(seasons: Sequence[int]) -> dict[str, int]:
    """Return the indices of the well-known forecasts. The seasonal ones use the longest season."""
    indices = {"last value": 0, "trend": _N_LEVELS}
    if seasons:
        first = _N_NONSEASONAL + _N_PER_SEASON * (len(seasons) - 1)
        indices |= {"last season": first, "season and growth": first + _SEASON_AND_GROWTH}
    return indices


def compute_base_forecasts(
    starts: np.ndarray,
    periods: np.ndarray,
    values: np.ndarray,
    seasons: Sequence[int],
    series: np.ndarray,
    origins: np.ndarray,
    targets: np.ndarray,
    *,
    proportional: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each request's base forecasts and statistics. All are 0 before a series' first value.

    Series `i` has the ascending `periods[starts[i]:starts[i + 1]]`, and -1 is one with none. With
    `proportional`, a series that has never been negative grows by ratios, else by differences.
    """
    forecasts = np.zeros((len(series), count_base_forecasts(seasons)))
    statistics = np.zeros((len(series), ERRORS + 2 + len(seasons)))
    order = np.lexsort([origins, series])
    lengths = np.array(seasons, np.int64)
    requests = np.column_stack([order, series[order], origins[order], targets[order]])
    _smooth_series(starts, periods, values, lengths, proportional, requests, forecasts, statistics)
    return forecasts, statistics


class _SmoothingState(NamedTuple):
    """The smoothed estimates of one series, after its observations so far."""

    levels: np.ndarray
    #: The recent slope, and the long-run one.
    slopes: np.ndarray
    #: By season, phase and profile. One more entry is the middle profile before the latest visit.
    profiles: np.ndarray
    visits: np.ndarray
    #: By season and growth: recent values, and what each profile had held for their periods.
    actual: np.ndarray
    expected: np.ndarray
    matches: np.ndarray
    #: Each forecast's mean absolute error one step ahead.
    errors: np.ndarray


@compiled()
def _smooth_series(
    starts: np.ndarray,
    periods: np.ndarray,
    values: np.ndarray,
    seasons: np.ndarray,
    proportional: bool,
    requests: np.ndarray,
    forecasts: np.ndarray,
    statistics: np.ndarray,
) -> None:
    n_seasons, max_season = len(seasons), seasons.max() if len(seasons) else 0
    one_step_forecasts = np.zeros(forecasts.shape[1])
    state = _SmoothingState(
        np.zeros(_N_LEVELS),
        np.zeros(2),
        np.zeros((n_seasons, max_season, _N_PROFILES + 1)),
        np.zeros((n_seasons, max_season)),
        np.zeros((n_seasons, _N_GROWTHS)),
        np.zeros((n_seasons, _N_PROFILES + 1, _N_GROWTHS)),
        np.zeros(n_seasons),
        np.zeros(len(one_step_forecasts) - 1),
    )
    levels, slopes, profiles, visits, actual, expected, matches, errors = state
    current, index, count, last = -1, 0, 0, 0
    magnitude = recent_change = ratio_offset = 0.0
    is_multiplicative = proportional

    for request in range(len(requests)):
        row, series = requests[request, 0], requests[request, 1]
        origin, target = requests[request, 2], requests[request, 3]
        if series < 0:
            continue
        if series != current:
            current, index, count, is_multiplicative = series, starts[series], 0, proportional
            magnitude = recent_change = 0.0
            levels[:], slopes[:], profiles[:], visits[:] = 0, 0, 0, 0
            actual[:], expected[:], matches[:], errors[:] = 0, 0, 0, 0

        while index < starts[series + 1] and periods[index] <= origin:
            period, value = periods[index], values[index]
            index += 1
            if np.isnan(value):
                continue
            if count:
                _write_forecasts(
                    state, seasons, period, period - last, count, ratio_offset, one_step_forecasts
                )
                rate, change = max(_SLOW_RATE, 1 / count), value - levels[0]
                for k in range(len(errors)):
                    errors[k] += rate * (abs(value - one_step_forecasts[k]) - errors[k])
                recent_change += max(_FAST_RATE, 1 / count) * (abs(change) - recent_change)
                slopes[0] += _SLOPE_RATE * (change / (period - last) - slopes[0])
                slopes[1] += max(_DRIFT_RATE, 1 / (count + 3)) * (
                    change / (period - last) - slopes[1]
                )
            for s in range(n_seasons):
                phase = period % seasons[s]
                if visits[s, phase]:
                    matches[s] += 1
                    for g in range(_N_GROWTHS):
                        rate = max(_GROWTH_RATES[g], 1 / matches[s])
                        actual[s, g] += rate * (value - actual[s, g])
                        for b in range(_N_PROFILES + 1):  # The forecast without growth is first.
                            column = _N_NONSEASONAL + s * _N_PER_SEASON + b * (_N_GROWTHS + 1)
                            base = one_step_forecasts[column]
                            expected[s, b, g] += rate * (base - expected[s, b, g])
                visits[s, phase] += 1
                profiles[s, phase, _N_PROFILES] = profiles[s, phase, 1]
                for p in range(_N_PROFILES):
                    rate = max(_PROFILE_RATES[p], 1 / visits[s, phase])
                    profiles[s, phase, p] += rate * (value - profiles[s, phase, p])
            count, last, is_multiplicative = count + 1, period, is_multiplicative and value >= 0
            magnitude += max(_SLOW_RATE, 1 / count) * (abs(value) - magnitude)
            ratio_offset = _RATIO_OFFSET_FRACTION * magnitude * is_multiplicative
            for k in range(_N_LEVELS):
                levels[k] += max(_LEVEL_RATES[k], 1 / count) * (value - levels[k])
        if not count:
            continue

        out, min_error = forecasts[row], errors.min()
        _write_forecasts(state, seasons, target, target - last, count, ratio_offset, out)
        total = 0.0
        for k in range(len(errors)):
            weight = (min_error / errors[k]) ** _WEIGHT_EXPONENT if errors[k] else 1.0
            out[-1], total = out[-1] + weight * out[k], total + weight
        out[-1] /= total
        statistics[row, COUNT], statistics[row, LEAD_TIME] = count, target - last
        statistics[row, MAGNITUDE], statistics[row, RECENT_CHANGE] = magnitude, recent_change
        statistics[row, ERRORS], statistics[row, ERRORS + 1] = errors[0], errors[2]
        for s in range(n_seasons):
            statistics[row, ERRORS + 2 + s] = errors[
                _N_NONSEASONAL + s * _N_PER_SEASON + _SEASON_AND_GROWTH
            ]


@compiled(inline="always")
def _write_forecasts(
    state: _SmoothingState,
    seasons: np.ndarray,
    period: int,
    lead_time: int,
    count: int,
    ratio_offset: float,
    out: np.ndarray,
) -> None:
    """Write all base forecasts but the last to `out`. Growth is additive if `ratio_offset` is 0."""
    levels, slopes, profiles, visits, actual, expected, _, _ = state
    for k in range(_N_LEVELS):
        out[k] = levels[k]
    out[_N_LEVELS] = levels[0] + slopes[0] * _DAMPING * (1 - _DAMPING**lead_time) / (1 - _DAMPING)
    # A drift is extrapolated for no longer than it was observed.
    out[_N_LEVELS + 1] = levels[0] + slopes[1] * min(lead_time, count)
    for s in range(len(seasons)):
        phase, first = period % seasons[s], _N_NONSEASONAL + s * _N_PER_SEASON
        if not visits[s, phase]:  # Fall back to the shorter season, or else to a level.
            for k in range(first, first + _N_PER_SEASON):
                out[k] = out[k - _N_PER_SEASON] if s else levels[2]
            continue
        before, after = (phase - 1) % seasons[s], (phase + 1) % seasons[s]
        for b in range(_N_PROFILES + 1):
            base = profiles[s, phase, b if b < _N_PROFILES else 1]
            if b == _N_PROFILES and visits[s, before] and visits[s, after]:
                # If the preceding phase was updated in this cycle, use its previous value.
                earlier = _N_PROFILES if visits[s, before] > visits[s, phase] else 1
                base = (profiles[s, before, earlier] + base + profiles[s, after, 1]) / 3
            column = first + b * (_N_GROWTHS + 1)
            out[column] = base
            for g in range(_N_GROWTHS):
                out[column + 1 + g] = base + actual[s, g] - expected[s, b, g]
                if ratio_offset > 0:
                    growth = (actual[s, g] + ratio_offset) / (expected[s, b, g] + ratio_offset)
                    out[column + 1 + g] = (base + ratio_offset) * min(
                        growth, _MAX_GROWTH
                    ) - ratio_offset


def warm_up() -> None:
    zero, starts = np.zeros(1, np.int64), np.arange(2)
    compute_base_forecasts(starts, zero, np.zeros(1), (), zero, zero, zero + 1, proportional=True)
