"""Per-bin sums of targets and weights, built by one thread or several.

A row's weighted target and its weight are packed into one integer, the weight in the low bits. So
a bin is eight bytes and one addition, and sums are exact: they do not depend on the order of the
rows or on the threads, and a node's histogram is exactly its parent's minus its sibling's.

A node takes a fraction of a millisecond, too little to dispatch through Python, so worker threads
spin on a mailbox. The grower takes back any chunk that a worker has not started, so a worker that
is not scheduled delays nothing.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from cookoff.trees.primitives import (
    LANES,
    Pointer,
    Struct,
    advance,
    broadcast,
    compare_and_swap,
    entry_point,
    load,
    load_acquire,
    maximum,
    minimum,
    prefetch,
    reduction,
    store,
    subroutine,
)

_FEATURES_PER_PASS = 20  # their histograms, at 256 bins, about fill the L1 cache
_PREFETCH_DISTANCE = 24
_MAX_CACHED_CODES = 2**18

# A mailbox fills two cache lines, to avoid false sharing.
MAILBOX_SIZE = 16
_STATUS, _START, _N_ROWS, _FIRST_FEATURE, _N_FEATURES, _SHOULD_EXIT = range(6)
_EMPTY, _POSTED, _TAKEN = range(3)
# A chunk must amortize clearing and merging a histogram, and moving it between caches.
MIN_ROWS_PER_THREAD = 2048


@reduction
def pack_rows(grower: Struct, targets: Pointer) -> tuple[float, float, int]:
    """Fill `grower.packed`. Return the scale of packed targets, their variance, and the sum."""
    weights, packed = grower.weights, grower.packed
    total_weight, sum_y, sum_squares, sum_abs = 0.0, 0.0, 0.0, 0.0
    for row in range(grower.n_rows):
        weighted = np.ceil(weights[row]) * targets[row]
        total_weight += np.ceil(weights[row])
        sum_y += weighted
        sum_squares += weighted * targets[row]
        sum_abs += abs(weighted)
    # No sum of rows exceeds `sum_abs`, which maps to half of the range above the weight bits.
    scale = (1 << (62 - grower.weight_bits)) / maximum(sum_abs, 1e-200)
    total = 0
    for row in range(grower.n_rows):
        weight = np.ceil(weights[row])
        target = np.int64(np.rint(weight * targets[row] * scale))
        packed[row] = (target << grower.weight_bits) + np.int64(weight)
        total += packed[row]
    mean = sum_y / total_weight
    variance = maximum(sum_squares / total_weight - mean * mean, 1e-200)
    return scale * (1 << grower.weight_bits), variance, total


@subroutine
def _clear(grower: Struct, histogram: Pointer, features: Pointer, n_features: int) -> None:
    for position in range(n_features):
        index = features[position] * grower.bin_stride
        stop = index + grower.n_codes[features[position]]
        while index < stop:
            store(histogram, index, broadcast(0))
            index += LANES


@subroutine
def add_histogram(
    grower: Struct,
    histogram: Pointer,
    features: Pointer,
    n_features: int,
    other: Pointer,
    subtract: bool,
) -> None:
    """Add `other` to `histogram`, or subtract it, for the listed `features`."""
    for position in range(n_features):
        index = features[position] * grower.bin_stride
        stop = index + grower.n_codes[features[position]]
        while index < stop:
            sums, terms = load(histogram, index), load(other, index)
            store(histogram, index, sums - terms if subtract else sums + terms)
            index += LANES


@subroutine
def add_rows(
    grower: Struct,
    histogram: Pointer,
    features: Pointer,
    n_features: int,
    rows: Pointer,
    n_rows: int,
    sign: int,
) -> None:
    """Add `sign` times the packed `rows` to `histogram`, four rows at a time."""
    codes, packed, width = grower.by_row, grower.packed, grower.n_features + 1
    stride = grower.bin_stride
    # The hardware prefetcher handles dense rows, and a small table is in cache anyway.
    is_scattered = 2 * n_rows < grower.n_rows and grower.n_rows * width > _MAX_CACHED_CODES
    last_prefetch = n_rows - _PREFETCH_DISTANCE - 4 if is_scattered else -1
    while n_features > 0:
        n_in_pass = n_features if n_features <= _FEATURES_PER_PASS * 3 // 2 else _FEATURES_PER_PASS
        first_feature, i = features[0], 0
        while i + 4 <= n_rows:
            if i <= last_prefetch:
                for distance in range(_PREFETCH_DISTANCE, _PREFETCH_DISTANCE + 4):
                    prefetch(advance(codes, rows[i + distance] * width + first_feature))
                    prefetch(advance(packed, rows[i + distance]))
            a, b, c, d = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
            codes_a, term_a = advance(codes, a * width), sign * packed[a]
            codes_b, term_b = advance(codes, b * width), sign * packed[b]
            codes_c, term_c = advance(codes, c * width), sign * packed[c]
            codes_d, term_d = advance(codes, d * width), sign * packed[d]
            for position in range(n_in_pass):
                feature = features[position]
                bins = advance(histogram, feature * stride)
                bins[codes_a[feature]] += term_a
                bins[codes_b[feature]] += term_b
                bins[codes_c[feature]] += term_c
                bins[codes_d[feature]] += term_d
            i += 4
        while i < n_rows:
            codes_a, term_a = advance(codes, rows[i] * width), sign * packed[rows[i]]
            for position in range(n_in_pass):
                feature = features[position]
                histogram[feature * stride + codes_a[feature]] += term_a
            i += 1
        features, n_features = advance(features, n_in_pass), n_features - n_in_pass


@subroutine
def build_histogram(
    grower: Struct, histogram: Pointer, first_feature: int, n_features: int, start: int, n_rows: int
) -> None:
    """Sum `grower.rows[start:][:n_rows]` for `grower.features[first_feature:][:n_features]`."""
    features = advance(grower.features, first_feature)
    n_workers = maximum(0, minimum(grower.n_workers, n_rows // MIN_ROWS_PER_THREAD - 1))
    chunk_size = n_rows // (n_workers + 1) if n_workers else 0
    for worker in range(n_workers):
        mailbox = advance(grower.mailboxes, worker * MAILBOX_SIZE)
        mailbox[_START], mailbox[_N_ROWS] = start + worker * chunk_size, chunk_size
        mailbox[_FIRST_FEATURE], mailbox[_N_FEATURES] = first_feature, n_features
        compare_and_swap(mailbox, _EMPTY, _POSTED)
    _clear(grower, histogram, features, n_features)
    rows = advance(grower.rows, start + n_workers * chunk_size)
    add_rows(grower, histogram, features, n_features, rows, n_rows - n_workers * chunk_size, 1)
    for worker in range(n_workers):
        mailbox = advance(grower.mailboxes, worker * MAILBOX_SIZE)
        if compare_and_swap(mailbox, _POSTED, _EMPTY):
            rows = advance(grower.rows, mailbox[_START])
            add_rows(grower, histogram, features, n_features, rows, chunk_size, 1)
        else:
            while load_acquire(mailbox) != _EMPTY:
                pass
            partial = advance(grower.worker_histograms, worker * grower.n_bins)
            add_histogram(grower, histogram, features, n_features, partial, False)


@entry_point
def _run_worker(grower: Struct, worker: int) -> None:
    mailbox = advance(grower.mailboxes, worker * MAILBOX_SIZE)
    histogram = advance(grower.worker_histograms, worker * grower.n_bins)
    while worker >= 0 and not load_acquire(advance(mailbox, _SHOULD_EXIT)):
        if load_acquire(mailbox) == _POSTED and compare_and_swap(mailbox, _POSTED, _TAKEN):
            features = advance(grower.features, mailbox[_FIRST_FEATURE])
            _clear(grower, histogram, features, mailbox[_N_FEATURES])
            rows = advance(grower.rows, mailbox[_START])
            add_rows(grower, histogram, features, mailbox[_N_FEATURES], rows, mailbox[_N_ROWS], 1)
            compare_and_swap(mailbox, _TAKEN, _EMPTY)


@contextmanager
def run_histogram_workers(grower: Struct) -> Iterator[None]:
    """Run `grower.n_workers` worker threads for the duration of the block."""
    if grower.n_workers == 0:
        yield
        return
    with ThreadPoolExecutor(grower.n_workers) as pool:
        _run_worker(grower, np.int64(-1))  # compile once, before the threads start
        try:
            for worker in range(grower.n_workers):
                pool.submit(_run_worker, grower, worker)
            yield
        finally:
            grower.mailboxes[:, _SHOULD_EXIT] = 1
