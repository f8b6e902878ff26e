"""Convert the group, the time and the contents of each row to numeric keys."""

from typing import Any

import numpy as np
import polars as pl

from cookoff.columns.cells import quote_values
from cookoff.columns.parsing.dates import are_periods
from cookoff.columns.polars_pool import require_polars
from cookoff.columns.series import is_text, read_numbers, read_seconds, to_strings
from cookoff.columns.table import read_vector

# Strings such as 2024-W01 or 2024-H1 sort chronologically, if they all have the same layout.
_YEAR_FIRST = r"^\d{4}[-/_ ]?[QWMH]?\d{1,2}$"
_MAX_PERIODS = 100_000


def factorize(values: np.ndarray) -> np.ndarray:
    """Return the rank of each value among the distinct values, from 0."""
    are_natural = values.dtype.kind in "iu" and len(values) and values.min() >= 0
    if are_natural and values.max() < 4 * len(values):  # Counting is much faster than sorting.
        values = values.astype(np.int64, copy=False)
        return (np.cumsum(np.bincount(values) > 0) - 1)[values]
    return np.unique(values, return_inverse=True)[1].astype(np.int64, copy=False)


def encode_groups(groups: Any) -> np.ndarray:
    """Return codes from 0, in the order of the values. Missing values form one more group."""
    series = read_vector(groups, "groups")
    if series.dtype.is_integer() and not series.has_nulls():
        return factorize(series.to_numpy())
    require_polars("Processing groups", "Or pass groups as integers.")
    if is_text(series):
        series = series.cast(pl.String)
        series = series.cast(pl.Enum(series.drop_nulls().unique().sort())).to_physical()
    elif series.dtype.is_float():
        series = series.fill_nan(None)
    if series.has_nulls():
        series = series.rank("dense").fill_null(0)
    return factorize(series.to_physical().to_numpy())


def encode_times(time: Any) -> np.ndarray:
    """Return numbers that have the order of `time`."""
    series = read_vector(time, "time")
    if series.dtype in (pl.Enum, pl.Datetime):
        series = series.to_physical()
    keys = _parse_times(series.cast(pl.String)) if is_text(series) else read_numbers(series)[0]
    if (is_missing := ~np.isfinite(keys)).any():
        raise ValueError(
            f"time is missing in {is_missing.sum():,} of {len(keys):,} rows (the first at position "
            f"{is_missing.argmax()}), so they cannot be ordered. Fill in or remove those rows."
        )
    return np.array(keys)


def has_period_labels(time: pl.Series) -> bool:
    """Return whether `time` has values such as 202401 or 2024-Q1, which are then dates."""
    # Periods have few distinct values, and the limit avoids parsing timestamps a second time.
    distinct = time.drop_nulls().unique()
    return 0 < len(distinct) <= _MAX_PERIODS and are_periods(to_strings(distinct))


def _parse_times(text: pl.Series) -> np.ndarray:
    keys, non_dates = read_seconds(text, "UTC")
    if len(non_dates) == 0:
        return keys
    keys, non_numbers = read_numbers(text)
    if len(non_numbers) == 0:
        return keys
    layouts = text.drop_nulls().str.replace_all(r"\d", "0")
    if text.str.contains(_YEAR_FIRST).all() and layouts.n_unique() == 1:
        return text.rank("dense").cast(pl.Float64).to_numpy()
    example = min(non_dates, non_numbers, key=len)[0]
    raise ValueError(
        f"time holds text whose order is not certain, such as {quote_values([example])}. Pass "
        "dates, numbers, text such as 2024-12-31, or an ordered category."
    )


def hash_rows(X: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row. Model files store these, so it may never change."""
    factors = np.arange(1, X.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    factors = (factors ^ factors >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9) | np.uint64(1)
    hashes = np.empty(len(X), dtype=np.uint64)
    step = max(1, 2**15 // X.shape[1])
    for start in range(0, len(X), step):
        block = np.add(X[start : start + step], 0.0, dtype=np.float64, order="C")  # No -0.0.
        block[np.isnan(block)] = np.nan
        bits = block.view(np.uint64)
        bits ^= bits >> np.uint64(32)  # Round numbers differ only in their high bits.
        bits *= factors
        bits ^= bits >> np.uint64(29)
        hashes[start : start + step] = bits @ factors
    return hashes
