"""Grow the splits of one tree, depth first. Forests and boosting assign leaf values afterwards."""

import math

import numpy as np
from numba import typeof, types

from cookoff.simd import REGISTERS
from cookoff.trees.histograms import add_histogram, add_rows, build_histogram, pack_rows
from cookoff.trees.nodes import pack_split
from cookoff.trees.primitives import (
    Pointer,
    Struct,
    advance,
    call_indirect,
    compile_indirect,
    draw_bits,
    draw_integer,
    indirect,
    inlined,
    is_greater_unsigned,
    maximum,
    minimum,
    partition_eight_rows,
    select,
    shift_right_unsigned,
    subroutine,
)
from cookoff.trees.splitting import NO_CODE, NO_SPLIT, compute_gain, find_split, make_criterion

# The fields of a pending node on the stack; a leaf has the first four. Its rows are
# `grower.rows[START:][:N_ROWS]`, and TOTAL is their packed sum.
NODE, START, N_ROWS, TOTAL, DEPTH, SEED, HAS_HISTOGRAM = range(7)
LEAF_FIELDS, STACK_FIELDS = 4, 7
STACK_SIZE = 40  # the smaller child is split first, so the stack is at most log2(n_rows) deep

# Counters in a node's random stream. Non-negative counters belong to its features.
_LEFT, _RIGHT, _FEATURES = -2, -3, -4
# Adaptive penalties change a lambda by at most this factor.
_MAX_ADAPTATION = 4.0
_CAN_PERMUTE = REGISTERS.can_permute


@subroutine
def sample_rows(grower: Struct, fraction: float, seed: int) -> int:
    """Sample each row of positive weight with probability `fraction`, and at least one row.

    Put the sample in `grower.rows` and the other rows in `grower.oob_rows`. Return the sample size.
    """
    if grower.uses_all_rows:
        for row in range(grower.n_rows):
            grower.rows[row] = row
        return grower.n_rows
    limit, n_sampled, attempt = np.int64(fraction * 2**32), 0, 0
    while n_sampled == 0:
        for row in range(grower.n_rows):
            bound = limit << attempt
            is_drawn = fraction >= 1 or shift_right_unsigned(draw_bits(seed, row), 32) < bound
            grower.rows[n_sampled] = grower.oob_rows[row - n_sampled] = row
            n_sampled += is_drawn & (grower.weights[row] > 0)
        limit, attempt = maximum(limit, 1), attempt + 1
    return n_sampled


@subroutine
def grow_tree(
    grower: Struct, targets: Pointer, n_rows: int, seed: int, nodes: Pointer, gains: Pointer
) -> int:
    """Split the `n_rows` rows from `sample_rows`, and return the number of leaves.

    Write the splits to `nodes` and the leaves to `grower.leaves`. Add each feature's decrease in
    the weighted sum of squares to `gains`.
    """
    packing_scale, variance, total = pack_rows(grower, targets)
    grower.packing_scale[0] = packing_scale
    gain_scale = 1 / packing_scale / packing_scale / variance
    for i in range(grower.n_rows - n_rows):
        total -= grower.packed[grower.oob_rows[i]]
    _sample_tree_features(grower, draw_bits(seed, _FEATURES))
    _push(grower.stack, 0, 0, n_rows, total, 0, draw_bits(seed, _LEFT))

    top, n_nodes, n_leaves = 0, 1, 0
    while top >= 0:
        entry = advance(grower.stack, top * STACK_FIELDS)
        rows = advance(grower.rows, entry[START])
        if _can_split(grower, entry) and _has_distinct_targets(targets, rows, entry[N_ROWS]):
            arguments = (grower, targets, nodes, gains, top, n_nodes, gain_scale, variance)
            if call_indirect(grower.split_address[0], arguments):
                n_nodes += 2
                top += 1
                continue
        for field in range(LEAF_FIELDS):
            grower.leaves[n_leaves * LEAF_FIELDS + field] = entry[field]
        n_leaves += 1
        top -= 1
    return n_leaves


@inlined
def _push(
    entry: Pointer, node: int, start: int, n_rows: int, total: int, depth: int, seed: int
) -> None:
    entry[NODE], entry[START], entry[N_ROWS], entry[TOTAL] = node, start, n_rows, total
    entry[DEPTH], entry[SEED], entry[HAS_HISTOGRAM] = depth, seed, False


@inlined
def _can_split(grower: Struct, entry: Pointer) -> bool:
    has_weight = (entry[TOTAL] & grower.weight_mask) >= 2 * grower.min_leaf_weight
    return (entry[DEPTH] < grower.max_depth) & (entry[N_ROWS] >= grower.min_split_rows) & has_weight


@inlined
def _has_distinct_targets(targets: Pointer, rows: Pointer, n_rows: int) -> bool:
    i = 1
    while i < n_rows and targets[rows[i]] == targets[rows[0]]:
        i += 1
    return i < n_rows


@subroutine
def _shuffle_range(items: Pointer, start: int, stop: int, n_items: int, seed: int) -> None:
    """Fill `items[start:stop]` with a random sample of `items[start:n_items]`, by swaps."""
    for i in range(start, stop):
        j = i + draw_integer(seed, i, n_items - i)
        items[i], items[j] = items[j], items[i]


@subroutine
def _sample_tree_features(grower: Struct, seed: int) -> None:
    """List the tree's features in `grower.features`: sorted, for locality, then shuffled twice.

    The two shuffled copies are equal, so that any rotation of them is contiguous.
    """
    features, size = grower.features, grower.n_tree_features
    n_sampled = 0
    for feature in range(grower.n_features):
        if draw_integer(seed, -2 - feature, grower.n_features - feature) < size - n_sampled:
            features[n_sampled] = features[size + n_sampled] = feature
            n_sampled += 1
    _shuffle_range(advance(features, size), 0, size, size, seed)
    for i in range(size):
        features[2 * size + i] = features[size + i]


@inlined
def _sample_node_features(grower: Struct, n_tried: int, n_features: int, seed: int) -> int:
    """Return the offset in `grower.features` of `n_features` that the node has not yet tried."""
    size = grower.n_tree_features
    if n_features == size:  # a random rotation breaks ties and chooses the preferred features
        return size + draw_integer(seed, 0, size)
    _shuffle_range(advance(grower.features, size), n_tried, n_tried + n_features, size, seed)
    return size + n_tried


@subroutine
def compute_moments(
    grower: Struct, targets: Pointer, rows: Pointer, n_rows: int
) -> tuple[float, ...]:
    """Return the rows' total weight, and their targets' mean, variance and third central moment."""
    origin, total, first, second, third = targets[rows[0]], 0.0, 0.0, 0.0, 0.0
    for i in range(n_rows):
        weight, offset = grower.weights[rows[i]], targets[rows[i]] - origin
        total += weight
        first += weight * offset
        second += weight * offset * offset
        third += weight * offset * offset * offset
    inverse = 1 / total
    mean = first * inverse
    variance = maximum(second * inverse - mean * mean, 0.0)
    return total, origin + mean, variance, third * inverse - mean * (3 * variance + mean * mean)


@inlined
def _compute_penalties(
    grower: Struct, targets: Pointer, rows: Pointer, n_rows: int, depth: int, variance: float
) -> tuple[float, float]:
    """Return the gain that a split of this node must exceed, and the node's `lambda_beta`."""
    penalties = grower.penalties
    lambda_alpha, lambda_beta, min_gain = penalties[0], penalties[1], penalties[2]
    if grower.adapts_alpha or grower.adapts_beta:
        _, _, node_variance, third = compute_moments(grower, targets, rows, n_rows)
        std = math.sqrt(node_variance) + 1e-100
        if grower.adapts_alpha:
            purity = math.sqrt(variance) / std
            lambda_alpha *= minimum(maximum(purity, 1 / _MAX_ADAPTATION), _MAX_ADAPTATION)
        if grower.adapts_beta:
            lambda_beta /= minimum(1 + abs(third) / (std * std * std), _MAX_ADAPTATION)
    if lambda_alpha > 0:
        cost = lambda_alpha * minimum(1.0, depth / grower.depth_scale)
        if grower.is_additive:
            min_gain += cost
        else:
            min_gain *= math.exp(minimum(cost, 700.0))
    return min_gain, lambda_beta


@inlined
def _partition_rows(
    codes: Pointer, stride: int, rows: Pointer, n_rows: int, wrap: int, cut: int, out: Pointer
) -> int:
    """Write left rows to the front of `out` and right rows to its back. Return the left count.

    A row's code is `codes[row * stride]`, which serves both layouts of the table. It goes right if
    `code - wrap > cut` as unsigned integers, so `wrap` is 1 if missing values go right.
    """
    front, back, n_done = 0, n_rows, 0
    while _CAN_PERMUTE and stride == 1 and n_done + 16 <= n_rows:  # each end gets a whole vector
        n_left = partition_eight_rows(
            codes, advance(rows, n_done), wrap, cut, advance(out, front), advance(out, back)
        )
        front, back, n_done = front + n_left, back - 8 + n_left, n_done + 8
    for i in range(n_done, n_rows):
        row = rows[i]
        is_right = is_greater_unsigned(codes[row * stride] - wrap, cut)
        out[front] = out[back - 1] = row
        front += 1 - is_right
        back -= is_right
    return front


@inlined
def _measure_margin(codes: Pointer, stride: int, rows: Pointer, n_rows: int, last_left: int) -> int:
    """Return the lowest code of the right child's `rows` minus `last_left`; 0 if all missing."""
    min_code, i = NO_CODE, 0
    while i < n_rows and min_code > last_left + 1:
        code = codes[rows[i] * stride]
        min_code = select((code > 0) & (code < min_code), code, min_code)
        i += 1
    return min_code - last_left if min_code < NO_CODE else 0


@inlined
def _has_missing(codes: Pointer, stride: int, rows: Pointer, n_rows: int) -> bool:
    i = 0
    while i < n_rows and codes[rows[i] * stride] != 0:
        i += 1
    return i < n_rows


def link_split_function(grower: Struct) -> None:
    """Compile `_split_node` for the code dtype of `grower`, and store its address there."""
    floats, words = types.CPointer(types.float64), types.CPointer(types.int64)
    scalars = types.int64, types.int64, types.float64, types.float64
    argument_types = typeof(grower), floats, words, floats, *scalars
    grower.split_address[0] = compile_indirect(_split_node, *argument_types)


@indirect
def _split_node(
    grower: Struct,
    targets: Pointer,
    nodes: Pointer,
    gains: Pointer,
    top: int,
    n_nodes: int,
    gain_scale: float,
    variance: float,
) -> int:
    """Replace the top of the stack with its children and return 1, or return 0 for a leaf."""
    entry = advance(grower.stack, top * STACK_FIELDS)
    node, start, n_rows, total = entry[NODE], entry[START], entry[N_ROWS], entry[TOTAL]
    depth, seed = entry[DEPTH], entry[SEED]
    rows, histogram = advance(grower.rows, start), advance(grower.histograms, top * grower.n_bins)
    # The children's rows go to the other half of `grower.rows`, so a split can be undone.
    start += select(start < grower.n_rows, grower.n_rows, -grower.n_rows)
    out = advance(grower.rows, start)
    min_gain, lambda_beta = _compute_penalties(grower, targets, rows, n_rows, depth, variance)
    criterion = make_criterion(grower, total, gain_scale, lambda_beta)

    is_large = n_rows > grower.max_rows_without_histogram
    if is_large and grower.uses_subtraction and not entry[HAS_HISTOGRAM]:
        build_histogram(grower, histogram, 0, grower.n_tree_features, entry[START], n_rows)
    check_counts = grower.min_leaf_rows > 1 and not is_large
    n_tried, n_features, needs_features = 0, 0, True
    features = grower.features
    while True:
        if needs_features:
            if n_tried == grower.n_tree_features or (n_tried > 0 and not grower.is_cart):
                return 0
            n_features = minimum(grower.n_node_features, grower.n_tree_features - n_tried)
            first = _sample_node_features(grower, n_tried, n_features, draw_bits(seed, _FEATURES))
            features = advance(grower.features, first)
            n_tried += n_features
            if is_large and not grower.uses_subtraction:
                build_histogram(grower, histogram, first, n_features, entry[START], n_rows)
        tag, left_sum = find_split(
            grower,
            criterion,
            rows,
            n_rows,
            features,
            n_features,
            histogram,
            is_large and not check_counts,
            check_counts,
            seed,
        )
        needs_features = tag == NO_SPLIT
        if needs_features:
            continue
        feature = features[tag >> (grower.code_bits + 1)]
        last_left = tag & ((1 << grower.code_bits) - 1)
        missing_right = (tag >> grower.code_bits) & 1
        gain = compute_gain(grower, criterion, left_sum)
        if gain * grower.gain_factors[feature] <= min_gain:
            return 0
        if n_rows > grower.max_rows_pairwise:
            codes, stride = advance(grower.by_column, feature * grower.n_rows), 1
        else:  # these rows are still in cache
            codes, stride = advance(grower.by_row, feature), grower.n_features + 1
        cut = last_left - missing_right
        n_left = _partition_rows(codes, stride, rows, n_rows, missing_right, cut, out)
        if minimum(n_left, n_rows - n_left) >= grower.min_leaf_rows:
            break
        check_counts = True  # histograms hold weights, which hid a child with too few rows

    n_right, right_sum = n_rows - n_left, total - left_sum
    margin = 1
    if last_left > 0 and not grower.is_random:  # cut in the middle of the empty bins
        margin = _measure_margin(codes, stride, advance(out, n_left), n_right, last_left)
        last_left = last_left + ((margin - 1) >> 1) if margin > 0 else grower.n_codes[feature] - 1
    grower.margins[node] = margin
    if not missing_right and not (
        grower.has_missing[feature] and _has_missing(codes, stride, out, n_left)
    ):  # the node has no missing values, so future ones go to the heavier child
        missing_right = (right_sum & grower.weight_mask) >= (left_sum & grower.weight_mask)
    nodes[node] = pack_split(feature, last_left, missing_right, n_nodes - node, grower.shift)

    larger, smaller = entry, advance(entry, STACK_FIELDS)
    offset = select(n_left <= n_right, STACK_FIELDS, 0)
    left, right = advance(entry, offset), advance(entry, STACK_FIELDS - offset)
    left_seed, right_seed = draw_bits(seed, _LEFT), draw_bits(seed, _RIGHT)
    _push(left, n_nodes, start, n_left, left_sum, depth + 1, left_seed)
    _push(right, n_nodes + 1, start + n_left, n_right, right_sum, depth + 1, right_seed)
    if is_large and grower.uses_subtraction:
        _subtract_sibling(grower, histogram, larger, smaller)
    gains[feature] += gain * criterion.weight * variance
    return 1


@inlined
def _needs_histogram(grower: Struct, entry: Pointer) -> bool:
    return (entry[N_ROWS] > grower.max_rows_without_histogram) & _can_split(grower, entry)


@inlined
def _subtract_sibling(
    grower: Struct, histogram: Pointer, larger: Pointer, smaller: Pointer
) -> None:
    """Turn the parent's `histogram` into the larger child's, by subtracting the smaller child."""
    if not _needs_histogram(grower, larger):
        return
    features, n_features = grower.features, grower.n_tree_features
    rows, n_rows = advance(grower.rows, smaller[START]), smaller[N_ROWS]
    larger[HAS_HISTOGRAM] = True
    if _needs_histogram(grower, smaller):
        smaller[HAS_HISTOGRAM] = True
        sibling = advance(histogram, grower.n_bins)
        build_histogram(grower, sibling, 0, n_features, smaller[START], n_rows)
        add_histogram(grower, histogram, features, n_features, sibling, True)
    else:
        add_rows(grower, histogram, features, n_features, rows, n_rows, -1)
