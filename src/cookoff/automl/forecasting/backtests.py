"""Choose the examples of a forecaster, each a row and a lead time, and their rolling backtests."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cookoff.forecasting.forecaster import MAX_HORIZON_MULTIPLE
from cookoff.forecasting.series import SeriesLayout
from cookoff.splits.splitter import Fold

# Of the history. Series are correlated, so ranking trials needs many periods, not many rows.
_BACKTEST_FRACTION = 0.35
_MAX_VALIDATION_EXAMPLES = 20_000
#: The number of examples that one row can give. More would add time, but little information.
MAX_ORIGINS = 4
_BEYOND_HORIZON_FRACTION = 0.1
# The first season is skipped only if this fraction of the history remains.
_MIN_REMAINING_FRACTION = 0.3


class Examples(NamedTuple):
    rows: np.ndarray
    lead_times: np.ndarray
    #: Their indices are positions in `rows`. The newest comes first.
    folds: list[Fold]


def get_backtest_horizon(horizon: int, end: int) -> int:
    """Limit `horizon`, so that a backtest leaves at least as many periods to train on."""
    return max(1, min(horizon, end // 2))


def get_first_origin(layout: SeriesLayout, end: int) -> int:
    """Skip the origins without a previous season, from which families would relearn the season."""
    min_periods = max(
        _MIN_REMAINING_FRACTION * end, 2 * get_backtest_horizon(layout.horizon, end) + 4
    )
    return max([season for season in layout.seasons if end - season >= min_periods], default=0)


def plan_examples(
    periods: np.ndarray,
    layout: SeriesLayout,
    max_examples: int,
    n_folds: int,
    seed: int,
    *,
    first_origin: int = 0,
    backtest_start: int = 0,
) -> Examples:
    """Plan folds that train up to a cutoff, and validate whole horizons from origins after it.

    Backtests cover the last part of the history since `backtest_start`. No target is read.
    """
    random, end = np.random.default_rng(seed), int(periods.max())
    horizon = get_backtest_horizon(layout.horizon, end)
    span = max(horizon, int(_BACKTEST_FRACTION * (end - backtest_start)))
    n_folds = min(n_folds, span // horizon)
    cutoffs = end - span * np.arange(n_folds + 1) // n_folds

    backtests: list[tuple[np.ndarray, np.ndarray]] = []
    fold_size = min(max_examples // 3, _MAX_VALIDATION_EXAMPLES) // n_folds
    for last, cutoff in pairwise(cutoffs.tolist()):
        rows = np.flatnonzero((cutoff < periods) & (periods <= last))
        # Evenly spaced origins validate every lead time equally often, and reach the last row.
        n_origins = min(last - horizon - cutoff + 1, MAX_ORIGINS * (last - cutoff) // horizon)
        origins = np.linspace(last - horizon, cutoff, n_origins).round().astype(np.int64)[::-1]
        starts = np.searchsorted(origins, periods[rows] - horizon)
        counts = np.searchsorted(origins, periods[rows]) - starts
        offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        rows, origins = np.repeat(rows, counts), origins[np.repeat(starts, counts) + offsets]
        sample = _sample_indices(len(rows), fold_size, random)
        backtests.append((rows[sample], (periods[rows] - origins)[sample]))

    n_origins = min(horizon, MAX_ORIGINS)
    rows = np.flatnonzero((first_origin < periods) & (periods <= cutoffs[-1]))
    if not len(rows):  # All periods between the first season and the backtests are missing.
        rows = np.flatnonzero(periods <= cutoffs[-1])
    # The backtests hold the newest rows, so they are sampled at least as densely as the others.
    n_remaining = max_examples - sum(len(part) for part, _ in backtests)
    sample = _sample_indices(len(rows) * n_origins, n_remaining, random)
    rows, strata = rows[sample // n_origins], sample % n_origins
    lead_times = 1 + ((strata + random.random(len(rows))) * horizon / n_origins).astype(np.int64)
    is_beyond = random.random(len(rows)) < _BEYOND_HORIZON_FRACTION
    lead_times[is_beyond] = (
        random.integers(horizon, MAX_HORIZON_MULTIPLE * horizon, is_beyond.sum()) + 1
    )
    lead_times = np.minimum(lead_times, np.maximum(periods[rows] - first_origin, 1))

    parts = [(rows, lead_times), *reversed(backtests)]
    ends = np.cumsum([len(part) for part, _ in parts])
    folds = [Fold(np.arange(start), np.arange(start, stop)) for start, stop in pairwise(ends)]
    rows, lead_times = map(np.concatenate, zip(*parts, strict=True))
    return Examples(rows, lead_times, [fold for fold in reversed(folds) if len(fold.valid)])


def _sample_indices(count: int, max_count: int, random: np.random.Generator) -> np.ndarray:
    if count <= max_count:
        return np.arange(count)
    return np.sort(random.choice(count, max_count, replace=False))
