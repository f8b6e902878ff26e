"""Find equal rows, and keys: columns that dependent rows share, such as an order's after a join."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cookoff.splits.row_keys import hash_rows

#: With fewer rows that share a key of some columns, the leak is small, and the key may be chance.
MIN_SHARED_FRACTION = 0.25
# The number of equal pairs in a sample grows with its square, so this many times the square root
# of the row count finds about 300 pairs where every row has one sibling.
_SAMPLE_SCALE = 25
_MIN_PAIRS, _MAX_COMPARED_PAIRS = 10, 1000
_START_COLUMNS = 4
_MAX_REFINEMENTS = 5
# Those with the highest cardinality. Further columns seldom distinguish more rows.
_MAX_HASHED_COLUMNS = 12
# A key's column is equal in this fraction of the pairs, beyond chance. The others are unrelated.
_MIN_AGREEMENT = 0.7
# For a coarser key: with more, unrelated rows would often share it.
_MAX_DENSITY = 0.02
# Below it, a key is not worth measuring on all rows.
_MIN_EXPLAINED = 0.1

# Values are equal within what float32 or seven digits lose, but never beyond a small fraction of
# the column's range, so that large numbers such as timestamps stay apart.
_RELATIVE_TOLERANCE = 1e-6
_TOLERANCE_IN_RANGES = 1e-7, 1e-4
_RANGE_SAMPLE_ROWS = 1000
_BLOCK_CELLS = 1 << 17


class _KeyCandidate(NamedTuple):
    key: tuple[int, ...]
    pair_count: int
    #: The fraction of the target's variance that lies between the key's groups.
    explained: float
    #: The fraction of the possible keys that occur: how often a new row would match by chance.
    density: float

    def compute_score(self) -> float:
        """A coarser key has more pairs, so the score falls steeply with the variance in them."""
        return self.pair_count * self.explained**6 * (1 - self.density / 2)


def label_equal_rows(X: np.ndarray, within: np.ndarray | None = None) -> np.ndarray:
    """Return labels from 0 that rows share if they are equal in `X`, and exactly so in `within`.

    The labels do not depend on the order of the rows, as long as the columns' ranges do not.
    """
    row_count = len(X)
    sample = np.sort(np.nan_to_num(X[:: -(-row_count // _RANGE_SAMPLE_ROWS)]), axis=0)
    ranges = _estimate_ranges(sample)
    # High-cardinality columns come first, since they eliminate the most pairs.
    columns = np.argsort(np.count_nonzero(sample[1:] == sample[:-1], axis=0))
    # Along a random direction, equal rows are adjacent, whichever way they were rounded.
    direction = np.random.default_rng(0).uniform(1, 2, X.shape[1]) / ranges
    projection, step = np.empty(row_count), max(1, _BLOCK_CELLS // X.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, row_count, step):
            block = X[start : start + step] * direction
            block[np.isnan(block)] = -np.pi
            projection[start : start + step] = np.einsum("ij->i", block)
    order = np.argsort(projection) if within is None else np.lexsort([projection, within])

    def find_equal_pairs(first: np.ndarray, second: np.ndarray, is_tolerant: bool) -> np.ndarray:
        """Return the indices at which the rows `first` and `second` are equal."""
        pairs = np.arange(len(first))
        if within is not None:
            pairs = pairs[within[first] == within[second]]
        for column in columns:
            if not len(pairs):
                break
            a, b = X[first[pairs], column], X[second[pairs], column]
            low, high = np.multiply(_TOLERANCE_IN_RANGES, ranges[column])
            tolerance = is_tolerant * np.minimum(_RELATIVE_TOLERANCE * np.abs(a) + low, high)
            pairs = pairs[(np.abs(a - b) <= tolerance) | (np.isnan(a) & np.isnan(b))]
        return pairs

    is_first = np.ones(row_count, bool)
    linked = find_equal_pairs(order[:-1], order[1:], is_tolerant=True) + 1
    is_first[linked] = False
    # Close values can chain along a dense column. In such a run, only exact equality counts.
    run = np.cumsum(is_first) - 1
    distant = np.delete(linked, find_equal_pairs(order[is_first][run[linked]], order[linked], True))
    chained = linked[np.isin(run[linked], run[distant])]
    is_first[np.delete(chained, find_equal_pairs(order[chained - 1], order[chained], False))] = True
    labels = np.empty(row_count, np.int64)
    labels[order] = np.cumsum(is_first) - 1
    return labels


def select_first_rows(labels: np.ndarray) -> np.ndarray:
    """Return the first row of each label."""
    rows = np.full(labels.max() + 1, len(labels))
    np.minimum.at(rows, labels, np.arange(len(labels)))
    return rows


def _estimate_ranges(ordered: np.ndarray) -> np.ndarray:
    """Return half of each sorted column's range without its tails, else with them, else 1."""
    ordered, tail = ordered / 2, len(ordered) // 20
    inner, whole = ordered[-1 - tail] - ordered[tail], ordered[-1] - ordered[0]
    return np.where(inner > 0, inner, np.where(whole > 0, whole, 1.0))


def find_partial_keys(
    values: np.ndarray, y: np.ndarray, distinct_rows: np.ndarray
) -> list[tuple[int, ...]]:
    """Return the column indices of up to two promising keys of only some columns, coarser first.

    The search starts from the pairs of rows that are equal in the target, or in one of the columns
    with the most distinct values.
    """
    rows = _sample_rows(values, y, distinct_rows)
    table = np.column_stack([values[rows], y[rows]])
    table = np.ascontiguousarray(np.where(np.isnan(table), np.inf, table).T)
    ordered = np.sort(table, axis=1)
    value_counts = 1 + np.count_nonzero(ordered[:, 1:] != ordered[:, :-1], axis=1)
    by_count = np.argsort(-value_counts[:-1], kind="stable")
    starts = by_count[value_counts[by_count] <= len(rows) - _MIN_PAIRS][:_START_COLUMNS]
    chance = (np.count_nonzero(table[:, 1:] == table[:, :-1], axis=1) + 1) / (len(rows) + 1)

    candidates = []
    keys = {key for start in [*starts, len(table) - 1] for key in _refine_key(table, start, chance)}
    for key in sorted(keys):
        columns = np.array(key)[np.argsort(-value_counts[[*key]])][:_MAX_HASHED_COLUMNS]
        first, second = _find_pairs(table[columns])
        possible_keys = np.prod(value_counts[columns], dtype=float)
        # The sample holds a pair if it holds both rows. Half of the expected count suffices.
        is_frequent = len(first) > MIN_SHARED_FRACTION / 4 * len(rows) ** 2 / len(y)
        if is_frequent and possible_keys**2 > len(y):  # With fewer, new rows repeat the keys.
            variance = np.mean((table[-1, first] - table[-1, second]) ** 2) / 2
            explained = max(0.0, 1 - variance / (table[-1].var() or 1))
            density = (len(rows) - len(first)) / possible_keys
            candidates.append(_KeyCandidate(key, len(first), explained, density))
    if not any(each.explained > _MIN_EXPLAINED for each in candidates):
        return []
    best = max(candidates, key=_KeyCandidate.compute_score)
    # The best may include a column that varies within the groups and moves the target.
    coarser = [
        each
        for each in candidates
        if set(each.key) < set(best.key) and each.explained > 0.5 and each.density < _MAX_DENSITY
    ]
    chosen = [*sorted(coarser, key=_KeyCandidate.compute_score)[-1:], best]
    return [each.key for each in chosen if len(each.key) < values.shape[1]]


def _sample_rows(values: np.ndarray, y: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return a random sample of `rows` that does not depend on their order."""
    hashes = hash_rows(values)[rows] ^ hash_rows(y[rows, None])
    count = min(len(rows), int(_SAMPLE_SCALE * len(rows) ** 0.5))
    sample = np.argpartition(hashes, count - 1)[:count]
    return rows[sample[np.argsort(hashes[sample])]]


def _find_pairs(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of pairs of rows that are equal in `columns`: n - 1 for n equal rows."""
    hashes = hash_rows(columns.T)
    order = np.argsort(hashes)
    indices = np.flatnonzero(hashes[order[1:]] == hashes[order[:-1]])
    return order[indices], order[indices + 1]


def _refine_key(table: np.ndarray, start: int, chance: np.ndarray) -> Iterator[tuple[int, ...]]:
    """Yield the columns that pairs agree in, while requiring them to agree in ever more columns.

    `table` has one row for each column, and the target last. `chance` is each one's agreement in
    random pairs.
    """
    columns = [start]
    for _ in range(_MAX_REFINEMENTS):
        first, second = (rows[:_MAX_COMPARED_PAIRS] for rows in _find_pairs(table[columns]))
        if len(first) < _MIN_PAIRS:
            return
        agreement = (table.take(first, axis=1) == table.take(second, axis=1)).mean(axis=1)
        is_shared = agreement - chance >= _MIN_AGREEMENT * (1 - chance)
        key = np.flatnonzero(is_shared[:-1])
        if len(key):
            yield tuple(key.tolist())
        can_refine = ~is_shared & (agreement * len(first) >= _MIN_PAIRS)
        if not can_refine.any():
            return
        columns.append(int(np.argmax(can_refine * agreement / chance)))
