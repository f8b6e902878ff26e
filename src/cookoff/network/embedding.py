"""The input layer: each column is looked up in a learned, piecewise-linear embedding table.

A column's knots are its quantiles. A table has one row per knot, then one for missing values. A
value's position is its fractional row index, and its embedding interpolates two rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cookoff.compilation import compiled

#: The width of a table. If the input layer is wide enough, a column gets several tables.
CHANNELS = 4
#: Larger values are clipped, so that their squares stay finite.
MAX_VALUE = 1e150
_N_QUANTILES = 64
#: The quantiles, both extremes, and one knot beyond each.
MAX_KNOTS = _N_QUANTILES + 4
# Further outside its training range than this fraction of it, a column's effect is constant.
_EXTRAPOLATION = 0.25
_SAMPLE_ROWS = 4096  # enough to estimate the quantiles
_VALUES_PER_CALL = 250_000  # about 5 ms between checks for cancellation
_TILE_ROWS = 32  # rows that search a column's knots together
# Of the initial Fourier features, relative to scaled values with a standard deviation of 1.
_AMPLITUDE = 0.55


class Knots(NamedTuple):
    #: Ascending within each column.
    values: np.ndarray
    #: Column j has `values[starts[j] : starts[j + 1]]`.
    starts: np.ndarray


class LocatedRows(NamedTuple):
    """The positions of training rows, which any number of networks can share."""

    knots: Knots
    #: Each knot in standard deviations from its column's mean, compressed by arcsinh.
    scaled_knots: np.ndarray
    positions: np.ndarray


class Tables(NamedTuple):
    #: The column of each table, and the row at which the table starts.
    columns: np.ndarray
    starts: np.ndarray
    #: The initial values, flattened from (rows, CHANNELS).
    values: np.ndarray
    #: The coefficient, in [0, 1), that smooths each value's gradient with the previous row's.
    smoothing: np.ndarray


def locate_training_rows(
    X: np.ndarray, check_cancelled: Callable[[], None] = lambda: None
) -> LocatedRows:
    """Fit knots to the columns of `X` and locate its rows. `check_cancelled` may raise to stop."""
    n_rows, n_columns = X.shape
    step = max(1, _VALUES_PER_CALL // n_columns)
    blocks = [slice(start, start + step) for start in range(0, n_rows, step)]
    minima, maxima = np.full((2, n_columns), [[np.inf], [-np.inf]])
    for block in blocks:
        check_cancelled()
        _update_ranges(np.require(X[block], np.float64, ["C", "W"]), minima, maxima)
    minima, maxima = minima.clip(-MAX_VALUE, MAX_VALUE), maxima.clip(-MAX_VALUE, MAX_VALUE)
    # A random sample, since a strided one could alias with a period of the data.
    rows = np.random.default_rng(0).choice(n_rows, min(n_rows, _SAMPLE_ROWS), replace=False)
    columns = []
    for column, low, high in zip(X.T, minima, maxima, strict=True):
        check_cancelled()
        columns.append(_fit_column_knots(column[rows], low, high))
    values, scaled = zip(*columns, strict=True)
    knots = Knots(np.concatenate(values), np.cumsum([0, *map(len, values)], dtype=np.int64))
    positions = np.empty(X.shape, np.float32)
    for block in blocks:
        check_cancelled()
        positions[block] = locate_rows(X[block], knots)
    return LocatedRows(knots, np.concatenate(scaled), positions)


def locate_rows(X: np.ndarray, knots: Knots) -> np.ndarray:
    """Return positions: 2.5 is midway between knots 2 and 3, and NaN is one past the last knot."""
    if X.ndim != 2 or X.shape[1] != len(knots.starts) - 1:
        raise ValueError(f"X must have {len(knots.starts) - 1} columns, but has shape {X.shape}.")
    positions, indices = np.empty(X.shape, np.float32), np.empty(_TILE_ROWS, np.uint64)
    _locate(np.require(X, np.float64, ["C", "W"]), knots.values, knots.starts, indices, positions)
    return positions


def compute_table_starts(knots: Knots, columns: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(np.diff(knots.starts)[columns] + 1))


def init_tables(
    rows: LocatedRows, n_tables: int, frequency: float, smoothing: float, rng: np.random.Generator
) -> Tables:
    """Return tables of each column's scaled value, its rank, and random cosines of its rank.

    A cosine has about `frequency` periods. Gradients are smoothed over the fraction `smoothing` of
    a table.
    """
    knot_counts = np.diff(rows.knots.starts)
    columns = np.resize(np.argsort(-knot_counts, kind="stable"), n_tables).astype(np.int64)
    starts = compute_table_starts(rows.knots, columns)
    table = np.repeat(np.arange(n_tables), np.diff(starts))
    knot, count = np.arange(len(table)) - starts[table], knot_counts[columns[table]]
    rank = 2 * knot / (count - 1) - 1

    periods = frequency * rng.standard_normal((n_tables, CHANNELS))
    phases = rng.uniform(0, 2, (n_tables, CHANNELS))
    values = _AMPLITUDE * np.cos(np.pi * (rank[:, None] * periods[table] + phases[table]))
    is_first = (table < len(knot_counts)) & (knot < count)  # the knots of a column's first table
    values[is_first, 0] = rows.scaled_knots[(rows.knots.starts[columns[table]] + knot)[is_first]]
    values[is_first, 1] = 2 * _AMPLITUDE * rank[is_first]
    # Missing values start at zero, as do constant columns, the only ones with two knots.
    values[(knot == count) | (count == 2)] = 0

    decay = np.exp(-1 / (smoothing * count)) * ((knot > 0) & (knot < count))
    return Tables(columns, starts, values.ravel(), np.repeat(decay, CHANNELS).astype(np.float32))


def _fit_column_knots(sample: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the raw and the scaled knots of a column whose range is [low, high]."""
    sample = np.sort(sample[~np.isnan(sample)]).clip(-MAX_VALUE, MAX_VALUE)
    if low >= high:  # constant, or all missing
        return np.array([0.0, 1.0]), np.zeros(2)
    inner = np.unique(sample)
    if len(inner) > _N_QUANTILES:
        inner = sample[np.arange(_N_QUANTILES) * len(sample) // _N_QUANTILES]
    margin = _EXTRAPOLATION * (high - low)
    knots = np.unique(np.append(inner, [low - margin, low, high, high + margin]))
    # Dividing by the range avoids underflow. The extremes bound the scaled size of a rare value.
    normalized = (np.append(sample, [low, high]) - low) / (high - low)
    scaled = ((knots - low) / (high - low) - normalized.mean()) / normalized.std()
    return knots, 3 * np.arcsinh(scaled / 3)


@compiled(_nrt=False)
def _update_ranges(X: np.ndarray, minima: np.ndarray, maxima: np.ndarray) -> None:
    for row in range(X.shape[0]):
        for column in range(X.shape[1]):
            if X[row, column] < minima[column]:
                minima[column] = X[row, column]
            if X[row, column] > maxima[column]:
                maxima[column] = X[row, column]


@compiled(_nrt=False)
def _locate(
    X: np.ndarray, knots: np.ndarray, starts: np.ndarray, indices: np.ndarray, out: np.ndarray
) -> None:
    """Bisect a tile of rows in lockstep, which avoids mispredicted branches."""
    for first_row in range(0, X.shape[0], len(indices)):
        n_rows = min(len(indices), X.shape[0] - first_row)
        for column in range(X.shape[1]):
            start, stop = starts[column], starts[column + 1]
            for i in range(n_rows):
                indices[i] = start
            span = stop - start - 1
            while span > 1:
                half = np.uint64(span >> 1)
                for i in range(n_rows):
                    value = X[np.uint64(first_row + i), column]
                    indices[i] += half * np.uint64(knots[indices[i] + half] <= value)
                span -= span >> 1
            for i in range(n_rows):
                value, below = X[np.uint64(first_row + i), column], indices[i]
                fraction = (value - knots[below]) / (knots[below + np.uint64(1)] - knots[below])
                fraction = 0.0 if fraction < 0 else 1.0 if fraction > 1 else fraction
                position = np.int64(below) - start + fraction if value == value else stop - start
                out[np.uint64(first_row + i), column] = position
