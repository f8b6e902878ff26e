"""Find the best split of a node: list its candidates, then score them in batches.

A candidate is the packed sum of the rows that go left, in `grower.left_sums`, and a tag, in
`grower.tags`. A tag has three bit fields: the position among the node's features, whether missing
values go right, and the last code that goes left (`grower.code_bits` wide). It fits in 31 bits.
Among equal scores the lowest tag wins, however the candidates were listed.

The `_append_*` functions write candidates from index `end` on, with missing values (code 0) on the
left, and return the new end. They load and store whole vectors, so every buffer is padded by one.
"""

from typing import NamedTuple

import numpy as np

from cookoff.simd import Vector, where
from cookoff.trees.primitives import (
    LANES,
    Pointer,
    Struct,
    advance,
    append,
    broadcast,
    broadcast_last,
    convert_counts,
    count_from,
    count_trailing_zeros,
    cumsum,
    draw_integer,
    fabs,
    inlined,
    load,
    maximum,
    minimum,
    reduce_any,
    reduce_max,
    reduce_min,
    reduce_sum,
    select,
    store,
    subroutine,
    to_floats,
)

NO_SPLIT = 2**63 - 1
NO_CODE = 2**40  # above any code
BATCH_SIZE = 1024  # candidates scored at once; they stay in the L1 cache
_TIE_TOLERANCE = 1e-9  # relative, so that rounding never decides between splits
_NO_SCORE = -1e300


class SplitCriterion(NamedTuple):
    """A node's constants in the gain of a split.

    With a = left weight + l2 and b = right weight + l2, the gain is
    factor * (left sum - a * mean)**2 / (a * b) - shrinkage.
    """

    weight: float
    mean: float
    factor: float
    shrinkage: float
    lambda_beta: float


@inlined
def make_criterion(
    grower: Struct, total: int, gain_scale: float, lambda_beta: float
) -> SplitCriterion:
    """`gain_scale` converts a squared packed sum per weight to a fraction of the variance."""
    weight, l2 = np.float64(total & grower.weight_mask), grower.l2
    mean, scale = total / (weight + 2 * l2), gain_scale / weight
    shrinkage = scale * mean * total * l2 / (weight + l2) if l2 > 0 else 0.0
    return SplitCriterion(weight, mean, scale * (weight + 2 * l2), shrinkage, lambda_beta)


@inlined
def compute_gain(grower: Struct, criterion: SplitCriterion, left_sum: int) -> float:
    a = (left_sum & grower.weight_mask) + grower.l2
    b = criterion.weight + 2 * grower.l2 - a
    excess = left_sum - a * criterion.mean
    return criterion.factor * excess * excess / (a * b) - criterion.shrinkage


@inlined
def _find_occupied_range(bins: Pointer, n_bins: int) -> tuple[int, int]:
    """Return the offsets of the first and the last vector of `bins` that contain a row."""
    first, last = 0, (n_bins - 1) & -LANES
    while not reduce_any(load(bins, first) != 0):
        first += LANES
    while not reduce_any(load(bins, last) != 0):
        last -= LANES
    return first, last


@inlined
def _append_from_bins(
    bins: Pointer, n_bins: int, tag: int, left_sums: Pointer, tags: Pointer, end: int
) -> int:
    code, last = _find_occupied_range(bins, n_bins)
    carry, block_tags = broadcast(0), count_from(tag + code)
    while code <= last:
        block = load(bins, code)
        sums, is_occupied = cumsum(block), block != 0
        # An empty bin would only repeat the previous candidate.
        append(tags, end, block_tags, is_occupied)
        end = append(left_sums, end, carry + sums, is_occupied)
        carry, block_tags = carry + broadcast_last(sums), block_tags + LANES
        code += LANES
    return end


@inlined
def _append_pairwise(
    grower: Struct, codes: Pointer, packed: Pointer, n_rows: int, tag: int, out: Pointer, end: int
) -> int:
    """Compare all pairs of rows, which is branch-free and so beats sorting in a small node."""
    start = 0
    while start < n_rows:
        cuts, even, odd = load(codes, start), broadcast(0), broadcast(0)
        row = 0
        while row < n_rows:  # `packed` is padded with zeros
            even = where(cuts >= codes[row], even + packed[row], even)
            odd = where(cuts >= codes[row + 1], odd + packed[row + 1], odd)
            row += 2
        store(out, end + start, even + odd)
        store(grower.tags, end + start, cuts + tag)
        start += LANES
    return end + n_rows


@inlined
def _append_sparse(
    grower: Struct, codes: Pointer, packed: Pointer, n_rows: int, tag: int, out: Pointer, end: int
) -> int:
    """For many more bins than rows: mark occupied bins in a bitset, and visit only those."""
    bins, bitset = grower.sparse_bins, grower.occupied_bins
    first, last = NO_CODE, 0
    for row in range(n_rows):
        code = codes[row]
        bins[code] += packed[row]
        bitset[code >> 6] |= 1 << (code & 63)
        first, last = minimum(first, code), maximum(last, code)
    left_sum = 0
    for word in range(first >> 6, (last >> 6) + 1):
        bits, bitset[word] = bitset[word], 0
        while bits != 0:
            code = (word << 6) + count_trailing_zeros(bits)
            bits &= bits - 1
            left_sum += bins[code]
            bins[code] = 0
            out[end], grower.tags[end] = left_sum, tag + code
            end += 1
    return end


@inlined
def _append_missing_right(grower: Struct, out: Pointer, start: int, end: int, missing: int) -> int:
    """Repeat the candidates from `start` on, with the packed sum `missing` moved to the right."""
    index = start
    while index < end:
        store(out, index + end - start, load(out, index) - missing)
        store(grower.tags, index + end - start, load(grower.tags, index) + (1 << grower.code_bits))
        index += LANES
    return 2 * end - start


@inlined
def _sum_left(codes: Pointer, packed: Pointer, n_rows: int, last_left: int) -> int:
    sums, row = broadcast(0), 0
    while row < n_rows:
        sums = where(load(codes, row) <= last_left, sums + load(packed, row), sums)
        row += LANES
    return reduce_sum(sums)


@inlined
def _draw_cut(min_code: int, max_code: int, has_missing: bool, seed: int, feature: int) -> int:
    """Draw a cut between the node's extreme codes, or just below them to isolate missing values."""
    min_code = minimum(min_code, max_code + 1) - has_missing
    return min_code + draw_integer(seed, feature, maximum(max_code - min_code, 0))


@inlined
def _draw_from_rows(
    codes: Pointer, packed: Pointer, n_rows: int, missing: int, seed: int, feature: int
) -> tuple[int, int]:
    """Return one random cut, and the packed sum on its left."""
    min_codes, negated_max, row = broadcast(NO_CODE), broadcast(0), 0
    while row < n_rows:
        block = where(count_from(row) < n_rows, load(codes, row), 0)
        min_codes = where((block > 0) & (block < min_codes), block, min_codes)
        negated_max = where(0 - block < negated_max, 0 - block, negated_max)
        row += LANES
    cut = _draw_cut(reduce_min(min_codes), -reduce_min(negated_max), missing != 0, seed, feature)
    return cut, _sum_left(codes, packed, n_rows, cut)


@inlined
def _draw_from_bins(bins: Pointer, n_bins: int, seed: int, feature: int) -> tuple[int, int]:
    """Return one random cut, and the packed sum on its left."""
    code, last = _find_occupied_range(bins, n_bins)
    max_code = -reduce_min(where(load(bins, last) != 0, 0 - count_from(last), 0))
    min_code = maximum(code, 1)
    while min_code < max_code and bins[min_code] == 0:
        min_code += 1
    cut = _draw_cut(min_code, max_code, bins[0] != 0, seed, feature)
    sums = broadcast(0)
    while code <= cut:
        sums = where(count_from(code) <= cut, sums + load(bins, code), sums)
        code += LANES
    return cut, reduce_sum(sums)


@subroutine
def _list_from_histogram(
    grower: Struct, histogram: Pointer, features: Pointer, position: int, stop: int, seed: int
) -> tuple[int, int]:
    """List `features[position:stop]` until a batch is full. Return the next position and count."""
    left_sums, tags, end = grower.left_sums, grower.tags, 0
    while position < stop and end < BATCH_SIZE:
        feature, tag, start = features[position], position << (grower.code_bits + 1), end
        bins, n_bins = advance(histogram, feature * grower.bin_stride), grower.n_codes[feature]
        if grower.is_random:
            cut, left_sums[end] = _draw_from_bins(bins, n_bins, seed, feature)
            tags[end] = tag + cut
            end += 1
        else:
            end = _append_from_bins(bins, n_bins, tag, left_sums, tags, end)
        if bins[0] != 0:
            end = _append_missing_right(grower, left_sums, start, end, bins[0])
        position += 1
    return position, end


@subroutine
def _list_from_rows(
    grower: Struct,
    packed: Pointer,
    n_rows: int,
    features: Pointer,
    first: int,
    stop: int,
    seed: int,
    out: Pointer,
) -> int:
    """List `features[first:stop]` from `grower.node_codes`, with left sums in `out`."""
    codes, end = grower.node_codes, 0
    for position in range(first, stop):
        feature, tag, start = features[position], position << (grower.code_bits + 1), end
        missing = _sum_left(codes, packed, n_rows, 0) if grower.has_missing[feature] else 0
        if grower.is_random:
            cut, out[end] = _draw_from_rows(codes, packed, n_rows, missing, seed, feature)
            grower.tags[end] = tag + cut
            end += 1
        elif n_rows <= grower.max_rows_pairwise:
            end = _append_pairwise(grower, codes, packed, n_rows, tag, out, end)
        else:
            end = _append_sparse(grower, codes, packed, n_rows, tag, out, end)
        if missing != 0:
            end = _append_missing_right(grower, out, start, end, missing)
        codes = advance(codes, n_rows)
    return end


@inlined
def _gather_codes(
    grower: Struct, rows: Pointer, n_rows: int, features: Pointer, n_features: int
) -> None:
    for i in range(n_rows):
        codes = advance(grower.by_row, rows[i] * (grower.n_features + 1))
        out = advance(grower.node_codes, i)
        for position in range(n_features):
            out[position * n_rows] = codes[features[position]]


@subroutine
def _discard_small_leaves(
    grower: Struct, n_rows: int, features: Pointer, first: int, stop: int, seed: int
) -> None:
    """List the same candidates with row counts, and zero those that violate `min_leaf_rows`."""
    for row in range(n_rows):
        grower.node_ones[row] = 1
    store(grower.node_ones, n_rows, broadcast(0))
    ones, counts = grower.node_ones, grower.left_counts
    n_candidates = _list_from_rows(grower, ones, n_rows, features, first, stop, seed, counts)
    index, min_rows = 0, grower.min_leaf_rows
    while index < n_candidates:
        is_allowed = (load(counts, index) >= min_rows) & (load(counts, index) <= n_rows - min_rows)
        store(grower.left_sums, index, where(is_allowed, load(grower.left_sums, index), 0))
        index += LANES


@subroutine
def _discard_nonmonotonic(
    grower: Struct, criterion: SplitCriterion, n_candidates: int, direction: int
) -> None:
    """Zero the candidates whose children's means are ordered against `direction`."""
    index = 0
    while index < n_candidates:
        left_sums = load(grower.left_sums, index)
        weights = convert_counts(left_sums & grower.weight_mask) + grower.l2
        excess = to_floats(left_sums) - weights * criterion.mean
        store(grower.left_sums, index, where(excess * direction <= 0, left_sums, 0))
        index += LANES


@inlined
def _find_direction_change(grower: Struct, features: Pointer, first: int, stop: int) -> int:
    """Return the first position after `first` with another monotonic direction, or `stop`."""
    position, direction = first + 1, grower.directions[features[first]]
    while position < stop and grower.directions[features[position]] == direction:
        position += 1
    return position


@inlined
def _compute_exp_16x(x: Vector) -> Vector:
    """Approximate exp(16 x) monotonically: within 2e-7 up to exp(1), and 4e-4 up to exp(5)."""
    power = 1.0 + x * (1.0 + x * (0.5 + x * (1 / 6 + x * (1 / 24))))
    power = power * power
    power = power * power
    power = power * power
    return power * power


@inlined
def _score_candidates(
    grower: Struct,
    criterion: SplitCriterion,
    n_candidates: int,
    feature: int,
    discount: float,
    has_beta: bool,
) -> float:
    """Fill `grower.scores`, with gains multiplied by `discount`, and return the maximum."""
    weight, mean, factor, shrinkage, lambda_beta = criterion
    factor, shrinkage = factor * discount, shrinkage * discount
    if grower.has_feature_factors:
        factor *= grower.gain_factors[feature]
        shrinkage *= grower.gain_factors[feature]
        lambda_beta *= grower.beta_factors[feature]
    total_weight = weight + 2 * grower.l2
    min_weight, slope = grower.min_leaf_weight + grower.l2, lambda_beta / weight
    best, index = broadcast(_NO_SCORE), 0
    while index < n_candidates:
        left_sums = load(grower.left_sums, index)
        # The weight bits stay in the sum: they add the same tiny constant to every target.
        a = convert_counts(left_sums & grower.weight_mask) + grower.l2
        b = total_weight - a
        excess, product = to_floats(left_sums) - a * mean, a * b
        gains = excess * excess * factor - product * shrinkage
        if not has_beta:
            scores = gains / product
        elif grower.is_additive:
            scores = gains / product - fabs(a - b) * slope
        else:
            scores = gains / (product * _compute_exp_16x(fabs(a - b) * (slope / 16)))
        scores = where((a >= min_weight) & (b >= min_weight), scores, _NO_SCORE)
        store(grower.scores, index, scores)
        best = where(scores > best, scores, best)
        index += LANES
    return reduce_max(best)


@inlined
def _find_lowest_tag(
    grower: Struct, n_candidates: int, min_score: float, unsorted_span: int
) -> tuple[int, int]:
    """Return the lowest tag among the candidates that reach `min_score`, and its left sum.

    Candidates that are more than `unsorted_span` apart are listed in the order of their tags.
    """
    min_keys, index = broadcast(NO_SPLIT), 0
    while index + LANES < n_candidates and not reduce_any(load(grower.scores, index) >= min_score):
        index += LANES
    stop = minimum(n_candidates, index + LANES + unsorted_span)
    while index < stop:
        keys = (load(grower.tags, index) << 32) + count_from(index)
        keys = where(load(grower.scores, index) >= min_score, keys, NO_SPLIT)
        min_keys = where(keys < min_keys, keys, min_keys)
        index += LANES
    key = reduce_min(min_keys)
    return key >> 32, grower.left_sums[key & (2**32 - 1)]


@inlined
def _split_two_rows(
    grower: Struct, rows: Pointer, features: Pointer, n_features: int
) -> tuple[int, int]:
    """Two rows have only one partition, so the first feature that separates them is optimal."""
    a, b, mask = rows[0], rows[1], grower.weight_mask
    if minimum(grower.packed[a] & mask, grower.packed[b] & mask) >= grower.min_leaf_weight:
        for position in range(n_features):
            code_a = grower.by_row[a * (grower.n_features + 1) + features[position]]
            code_b = grower.by_row[b * (grower.n_features + 1) + features[position]]
            if code_a != code_b:
                tag = (position << (grower.code_bits + 1)) + minimum(code_a, code_b)
                return tag, grower.packed[select(code_a < code_b, a, b)]
    return NO_SPLIT, 0


@subroutine
def find_split(
    grower: Struct,
    criterion: SplitCriterion,
    rows: Pointer,
    n_rows: int,
    features: Pointer,
    n_features: int,
    histogram: Pointer,
    has_histogram: bool,
    check_counts: bool,
    seed: int,
) -> tuple[int, int]:
    """Return the best candidate's tag, or `NO_SPLIT`, and the packed sum of its left child.

    `check_counts` enforces `grower.min_leaf_rows`, and needs `has_histogram` to be false.
    """
    if n_rows == 2 and not (grower.has_feature_factors or grower.is_random or grower.is_monotonic):
        return _split_two_rows(grower, rows, features, n_features)
    if not has_histogram:
        for i in range(n_rows):
            grower.node_packed[i] = grower.packed[rows[i]]
        store(grower.node_packed, n_rows, broadcast(0))
    if grower.has_feature_factors:
        step = 1
    elif has_histogram or n_features * n_rows <= BATCH_SIZE:
        step = n_features
    else:
        step = maximum(1, BATCH_SIZE // n_rows)

    is_near_root = criterion.weight >= grower.min_weight_near_root
    n_preferred = select(is_near_root, grower.n_preferred, n_features)
    unsorted_span = select(n_rows <= grower.max_rows_pairwise, n_rows, 0)
    best_score, best_tag, best_left, first = _NO_SCORE, NO_SPLIT, 0, 0
    while first < n_features:
        stop = minimum(first + step, n_features)
        if first < n_preferred:
            stop = minimum(stop, n_preferred)
        if grower.is_monotonic:
            stop = _find_direction_change(grower, features, first, stop)
        if has_histogram:
            stop, n_listed = _list_from_histogram(grower, histogram, features, first, stop, seed)
        else:
            _gather_codes(grower, rows, n_rows, advance(features, first), stop - first)
            n_listed = _list_from_rows(
                grower, grower.node_packed, n_rows, features, first, stop, seed, grower.left_sums
            )
            if check_counts:
                _discard_small_leaves(grower, n_rows, features, first, stop, seed)
        if grower.is_monotonic and grower.directions[features[first]] != 0:
            _discard_nonmonotonic(grower, criterion, n_listed, grower.directions[features[first]])
        store(grower.left_sums, n_listed, broadcast(0))
        feature, discount = features[first], 1.0 if first < n_preferred else grower.discount
        # One specialization of the loop per case: a combined loop spills with 16 registers.
        if criterion.lambda_beta == 0:
            score = _score_candidates(grower, criterion, n_listed, feature, discount, False)
        else:
            score = _score_candidates(grower, criterion, n_listed, feature, discount, True)
        if score > best_score:
            margin = _TIE_TOLERANCE * abs(score)
            best_tag, best_left = _find_lowest_tag(grower, n_listed, score - margin, unsorted_span)
            best_score = score + margin
        first = stop
    return best_tag, best_left
