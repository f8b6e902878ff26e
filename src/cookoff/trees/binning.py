"""Map each column to small integer codes, once, for any number of trees.

Code 0 is a missing value. Any other value gets 1 plus the number of its column's edges below it.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import Self

import numpy as np

from cookoff.parallel import map_slices
from cookoff.trees.primitives import (
    Pointer,
    advance,
    entry_point,
    get_pointer,
    inlined,
    minimum,
    select,
    subroutine,
)

_MAX_SORTED_VALUES = 2**20  # bounds the memory of the transposed copy
_MIN_VALUES_PER_THREAD = 2**16
# With a sample of this size, a bin's fraction of the rows is off by a tenth at most.
_MIN_SAMPLE_SIZE, _SAMPLES_PER_BIN = 2**16, 100
_ROWS_PER_BLOCK = 128  # a block stays in cache while its columns are encoded in turn


@dataclass(frozen=True, eq=False)
class Bins:
    """The bin thresholds of all columns.

    Attributes
    ----------
    thresholds : ndarray
        `thresholds[starts[j] + code]` is the largest value of column j with at most that code. So
        a column has NaN, then its ascending edges, then infinity.
    starts : ndarray of shape (n_features + 1,)
        The offset of each column in `thresholds`.
    """

    thresholds: np.ndarray
    starts: np.ndarray

    @classmethod
    def from_edges(cls, edges: np.ndarray, edge_starts: np.ndarray) -> Self:
        """Build the bins in which column j has `edges[edge_starts[j] : edge_starts[j + 1]]`."""
        starts = edge_starts + 2 * np.arange(len(edge_starts))
        thresholds = np.zeros(starts[-1])
        thresholds[starts[:-1]], thresholds[starts[1:] - 1] = np.nan, np.inf
        thresholds[thresholds == 0] = edges
        return cls(as_read_only(thresholds), as_read_only(starts))

    def to_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the arguments of `from_edges`."""
        edges = self.thresholds[self.thresholds < np.inf]
        return edges, self.starts - 2 * np.arange(len(self.starts))

    @property
    def n_features(self) -> int:
        """The number of columns."""
        return len(self.starts) - 1

    @property
    def n_codes(self) -> np.ndarray:
        """The number of codes of each column, including the missing code."""
        return self.starts[1:] - self.starts[:-1]

    @property
    def code_dtype(self) -> type:
        """The unsigned integer type of the codes."""
        return np.uint16 if self.n_codes.max() <= 2**16 else np.uint32

    def encode(self, X: np.ndarray) -> np.ndarray:
        """Return the codes of `X` in the layout of `BinnedTable.by_row`."""
        X = as_matrix(X, self.n_features)
        codes: np.ndarray = np.empty((len(X), self.n_features + 1), self.code_dtype)
        _encode(X, as_read_only(self.thresholds), as_read_only(self.starts), codes, codes[:0], 0)
        return codes


@dataclass(frozen=True, eq=False)
class BinnedTable:
    """The bin codes of a matrix, as returned by `bin_table`.

    Attributes
    ----------
    bins : Bins
        The thresholds that define the codes.
    by_row : ndarray of shape (n_samples, n_features + 1)
        Row-major codes, for histograms. The last column is zero padding that leaves may index.
    by_column : ndarray of shape (n_features, n_samples)
        Column-major codes, for partitioning.
    has_missing : ndarray of shape (n_features,)
        Whether each column has a missing value.
    """

    bins: Bins
    by_row: np.ndarray
    by_column: np.ndarray
    has_missing: np.ndarray

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return len(self.by_row)

    @property
    def n_features(self) -> int:
        """The number of columns."""
        return self.bins.n_features


def bin_table(
    X: np.ndarray, max_bins: int | None = 256, *, fine_tails: bool = False, n_threads: int = 1
) -> BinnedTable:
    """Bin each column of a matrix by its quantiles.

    Parameters
    ----------
    X : ndarray of shape (n_samples, n_features)
        Numeric values, with NaN for missing ones.
    max_bins : int or None, default=256
        The maximum number of bins per column. A column with at most this many distinct values
        gets one bin per value, as does every column with None.
    fine_tails : bool, default=False
        Put fewer rows in the bins near a column's extremes, where values are far apart.
    n_threads : int, default=1
        The number of threads. The result does not depend on it.

    Returns
    -------
    BinnedTable
        The input of `Booster`. Any number of models can share it.

    Examples
    --------
    >>> import numpy as np
    >>> from cookoff.trees.binning import bin_table
    >>> bin_table(np.array([[7.0], [np.nan], [0.5], [7.0]])).by_column.tolist()
    [[2, 0, 1, 2]]
    """
    if max_bins is not None and (not isinstance(max_bins, Integral) or max_bins < 2):
        raise ValueError(f"max_bins must be None or an integer of at least 2, got {max_bins!r}.")
    X = as_matrix(X)
    n_rows, n_features = X.shape
    if not 0 < n_rows < 2**30 or n_features == 0:
        raise ValueError(f"X needs a column and 1 to 2**30 - 1 rows, got shape {X.shape}.")
    max_bins = n_rows if max_bins is None else min(int(max_bins), n_rows)
    n_threads = max(1, min(n_threads, X.size // _MIN_VALUES_PER_THREAD))
    sample, sample_size = X, max(_MIN_SAMPLE_SIZE, _SAMPLES_PER_BIN * max_bins)
    if n_rows > 2 * sample_size:
        sample = X[np.sort(np.random.default_rng(0).integers(n_rows, size=sample_size))]

    def find_edges(columns: slice) -> list[np.ndarray]:
        edges, is_exact = _compute_edges(sample[:, columns], max_bins, fine_tails)
        if sample is not X:  # the sample may have missed a column's rare values
            for index in np.flatnonzero(is_exact):
                column = X[:, columns][:, index, None]
                edges[index] = _compute_edges(column, max_bins, fine_tails)[0][0]
        return edges

    step = max(1, min(_MAX_SORTED_VALUES // len(sample), n_features // n_threads))
    blocks = map_slices(find_edges, n_features, step, n_threads)
    edges = [column_edges for block in blocks for column_edges in block]
    bins = Bins.from_edges(np.concatenate(edges), np.cumsum([0, *map(len, edges)]))
    by_row = np.empty((n_rows, n_features + 1), bins.code_dtype)
    by_column: np.ndarray = np.empty((n_features, n_rows), bins.code_dtype)

    def encode_rows(rows: slice) -> None:
        _encode(X[rows], bins.thresholds, bins.starts, by_row[rows], by_column, rows.start)

    map_slices(encode_rows, n_rows, -(-n_rows // n_threads), n_threads)
    has_missing = (by_column.min(axis=1) == 0).astype(np.uint8)
    return BinnedTable(bins, *map(as_read_only, (by_row, by_column, has_missing)))


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view, so that compiled code sees one array type."""
    view = array.view()
    view.setflags(write=False)
    return view


def as_matrix(X: np.ndarray, n_features: int | None = None) -> np.ndarray:
    """Return `X` as the one matrix type that compiled code takes: float64, C order, read-only."""
    X = np.ascontiguousarray(X, dtype=np.float64)
    if X.ndim != 2 or n_features not in (None, X.shape[1]):
        columns = "" if n_features is None else f" with {n_features} columns"
        raise ValueError(f"X must be a matrix{columns}, got shape {X.shape}.")
    return as_read_only(X if X.flags.aligned else X.copy())


def _compute_edges(
    X: np.ndarray, max_bins: int, fine_tails: bool
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each column's edges, and whether they separate all of its distinct values."""
    columns = X.T.copy()
    columns.sort()
    edges, sizes = np.empty((len(columns), max_bins)), np.empty((len(columns), 2), np.int64)
    _fill_edges(columns, np.empty(len(X)), bool(fine_tails), edges, sizes)
    return [row[:size] for row, size in zip(edges, sizes[:, 0], strict=True)], sizes[:, 1]


@entry_point
def _fill_edges(
    columns: np.ndarray, counts: np.ndarray, fine_tails: bool, edges: np.ndarray, sizes: np.ndarray
) -> None:
    n_rows, max_bins, out = columns.shape[1], edges.shape[1], get_pointer(sizes)
    for column in range(len(columns)):
        values = advance(get_pointer(columns), column * n_rows)
        column_edges = advance(get_pointer(edges), column * max_bins)
        out[2 * column], out[2 * column + 1] = _fill_column_edges(
            values, n_rows, max_bins, fine_tails, get_pointer(counts), column_edges
        )


@subroutine
def _fill_column_edges(
    values: Pointer, n_rows: int, max_bins: int, fine_tails: bool, counts: Pointer, out: Pointer
) -> tuple[int, int]:
    """Overwrite the sorted `values`. Return the edge count, and whether the binning is exact."""
    while n_rows > 0 and values[n_rows - 1] != values[n_rows - 1]:  # NaN sorts last
        n_rows -= 1
    last, run_start, previous = 0, 0, values[0]
    for row in range(n_rows):
        value = values[row]
        is_new = value != previous
        last += is_new
        run_start = select(is_new, row, run_start)
        values[last], counts[last], previous = value, row + 1 - run_start, value

    # A frequent value counts as one full bin, so that the other values get all remaining bins.
    is_exact = last < max_bins
    bin_size = n_rows / max_bins
    for _ in range(0 if is_exact else 20):
        n_frequent, n_other_rows = 0, 0.0
        for index in range(last + 1):
            n_frequent += counts[index] > bin_size
            n_other_rows += counts[index] if counts[index] <= bin_size else 0.0
        previous_size, bin_size = bin_size, n_other_rows / (max_bins - n_frequent)
        if bin_size > 0.99 * previous_size:
            break

    n_edges, rank, next_rank = 0, 0.0, _get_edge_rank(1, max_bins, fine_tails) * bin_size
    for index in range(last):
        rank += minimum(counts[index], bin_size)
        next_half = 0.5 * minimum(counts[index + 1], bin_size)
        if (is_exact or rank + next_half >= next_rank) and n_edges < max_bins - 1:
            low, high = values[index], values[index + 1]
            midpoint = 0.5 * low + 0.5 * high
            out[n_edges] = midpoint if low <= midpoint < high else low
            n_edges += 1
            next_rank = _get_edge_rank(n_edges + 1, max_bins, fine_tails) * bin_size
    return n_edges, is_exact


@inlined
def _get_edge_rank(edge: int, max_bins: int, fine_tails: bool) -> float:
    """Return it in average bin sizes. With `fine_tails`, central bins are 1.5 times the average."""
    fraction = edge / max_bins
    return edge * (fraction * (3 - 2 * fraction) if fine_tails else 1.0)


@entry_point
def _encode(
    X: np.ndarray,
    thresholds: np.ndarray,
    starts: np.ndarray,
    by_row: np.ndarray,
    by_column: np.ndarray,
    first_row: int,
) -> None:
    """Fill `by_row` and, unless it is empty, `by_column[:, first_row:]`."""
    n_features, start = X.shape[1], 0
    while start < len(X):
        size = minimum(_ROWS_PER_BLOCK, len(X) - start)
        codes = advance(get_pointer(by_row), start * (n_features + 1))
        values = advance(get_pointer(X), start * n_features)
        _encode_block(values, size, n_features, get_pointer(thresholds), get_pointer(starts), codes)
        for feature in range(len(by_column)):
            out = advance(get_pointer(by_column), feature * by_column.shape[1] + first_row + start)
            for row in range(size):
                out[row] = codes[row * (n_features + 1) + feature]
        start += size


@subroutine
def _encode_block(
    X: Pointer, n_rows: int, n_features: int, thresholds: Pointer, starts: Pointer, codes: Pointer
) -> None:
    width, last = n_features + 1, n_rows - 1
    for feature in range(n_features):
        edges = advance(thresholds, starts[feature] + 1)
        n_edges = starts[feature + 1] - starts[feature] - 2
        column, out, a = advance(X, feature), advance(codes, feature), 0
        while a < n_rows:  # four interleaved searches; the last row may repeat
            b, c, d = minimum(a + 1, last), minimum(a + 2, last), minimum(a + 3, last)
            out[a * width], out[b * width], out[c * width], out[d * width] = _search_four(
                edges,
                n_edges,
                column[a * n_features],
                column[b * n_features],
                column[c * n_features],
                column[d * n_features],
            )
            a += 4
    for row in range(n_rows):
        codes[row * width + n_features] = 0


@inlined
def _search_four(
    edges: Pointer, size: int, a: float, b: float, c: float, d: float
) -> tuple[int, int, int, int]:
    """Return the codes of four values, by branchless binary searches."""
    index_a = index_b = index_c = index_d = 0
    while size > 0:
        step = (size + 1) >> 1
        pivots = advance(edges, step - 1)
        index_a = select(pivots[index_a] < a, index_a + step, index_a)
        index_b = select(pivots[index_b] < b, index_b + step, index_b)
        index_c = select(pivots[index_c] < c, index_c + step, index_c)
        index_d = select(pivots[index_d] < d, index_d + step, index_d)
        size >>= 1
    return index_a + (a == a), index_b + (b == b), index_c + (c == c), index_d + (d == d)
