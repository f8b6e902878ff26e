"""The eight-byte node format, and the traversal from a root to a leaf.

    split   0 | feature    | cut | missing goes right (1 bit) | offset of the left child (32 bits)
    leaf    0 | n_features | the leading bits of the float64 value

The feature field is just wide enough for `n_features`, and starts at bit `shift`. The right child
follows the left one. A row goes right if `code - missing_right > cut` as unsigned integers, which
wraps the missing code, 0, around to the maximum when missing values go right.
"""

from typing import NamedTuple

import numpy as np

from cookoff.simd import where
from cookoff.trees.primitives import (
    LANES,
    Pointer,
    Struct,
    advance,
    broadcast,
    cast_from_bits,
    cast_to_bits,
    entry_point,
    gather,
    get_pointer,
    inlined,
    load,
    maximum,
    minimum,
    shift_right_unsigned,
    store,
    subroutine,
)

# A cursor is a (row, tree) pair. Many descend together, so that their memory loads overlap.
_CURSOR_BITS = 8
_MAX_CURSORS = 2**_CURSOR_BITS
# The traversal's scratch buffer has six parts: each cursor's leaf, then these.
_INDICES, _KEYS, _NODES, _CELLS, _CUTS, SCRATCH_SIZE = (
    part * (_MAX_CURSORS + LANES) for part in range(1, 7)
)
_STEPS_PER_PASS = 3  # more steps waste time on finished cursors; fewer, on removing them
# Each tree is applied to a chunk of rows while both are in cache.
_VALUES_PER_CHUNK = 2**17
_OFFSET_MASK = 2**32 - 1
_CUT_SHIFT = 33


class NodeFields(NamedTuple):
    """Unpacked nodes. Codes up to `last_left` go left. For a leaf, only `value` is meaningful."""

    is_leaf: np.ndarray
    feature: np.ndarray
    last_left: np.ndarray
    missing_right: np.ndarray
    child_offset: np.ndarray
    value: np.ndarray


def get_feature_shift(n_features: int) -> int:
    return 63 - int(n_features).bit_length()


def check_code_count(n_features: int, n_codes: int) -> None:
    """Raise ValueError if the cut field of a node cannot hold `n_codes` codes."""
    limit = 2 ** (get_feature_shift(n_features) - _CUT_SHIFT)
    if n_codes > limit:
        raise ValueError(
            f"With {n_features} columns a column may have {limit - 1} bins, got {n_codes - 1}. "
            "Lower max_bins."
        )


def replace_last_left(splits: np.ndarray, last_left: np.ndarray, n_features: int) -> np.ndarray:
    """Return the split nodes `splits` with the cuts that correspond to `last_left`."""
    cut_mask = 2 ** get_feature_shift(n_features) - 2**_CUT_SHIFT
    return (splits & ~cut_mask) | ((last_left - ((splits >> 32) & 1)) << _CUT_SHIFT)


def unpack_nodes(nodes: np.ndarray, n_features: int) -> NodeFields:
    shift = get_feature_shift(n_features)
    feature, missing_right = nodes >> shift, (nodes >> 32) & 1
    return NodeFields(
        is_leaf=feature == n_features,
        feature=feature,
        last_left=((nodes & (2**shift - 1)) >> _CUT_SHIFT) + missing_right,
        missing_right=missing_right,
        child_offset=nodes & _OFFSET_MASK,
        value=(nodes << (64 - shift)).view(np.float64),
    )


@inlined
def pack_split(feature: int, last_left: int, missing_right: int, offset: int, shift: int) -> int:
    cut = last_left - missing_right
    return (feature << shift) | (cut << _CUT_SHIFT) | (missing_right << 32) | offset


@inlined
def unpack_split(node: int, shift: int) -> tuple[int, int, int]:
    """Return the feature, the last code that goes left, and the offset of the left child."""
    cut = (node & ((1 << shift) - 1)) >> _CUT_SHIFT
    return node >> shift, cut + ((node >> 32) & 1), node & _OFFSET_MASK


@inlined
def pack_leaf(value: float, n_features: int, shift: int) -> int:
    rounded = cast_to_bits(value) + (1 << (63 - shift))
    return (n_features << shift) | shift_right_unsigned(rounded, 64 - shift)


@inlined
def unpack_leaf(node: int, shift: int) -> float:
    return cast_from_bits(node << (64 - shift))


@inlined
def _move_cursors(
    nodes: Pointer,
    table: Pointer,
    bins: Struct | None,
    n_features: int,
    shift: int,
    n_cursors: int,
    scratch: Pointer,
) -> None:
    """Move every cursor that is not at a leaf to a child.

    Each loop's loads are independent, and the previous loop has stored their addresses.
    """
    indices, keys = advance(scratch, _INDICES), advance(scratch, _KEYS)
    current, cells = advance(scratch, _NODES), advance(scratch, _CELLS)
    cuts = advance(scratch, _CUTS)
    cut_mask, n_vectors = (1 << (shift - _CUT_SHIFT)) - 1, (n_cursors + LANES - 1) // LANES
    for vector in range(n_vectors):
        start = vector * LANES
        node = gather(nodes, indices, start)
        node = where(node < (n_features << shift), node, 0)  # a leaf: feature 0 and offset 0
        store(current, start, node)
        store(cuts, start, node >> shift)
        store(cells, start, (load(keys, start) >> _CURSOR_BITS) + (node >> shift))
    if bins is not None:
        for vector in range(n_vectors):
            start = vector * LANES
            node = load(current, start)
            last_left = ((node >> _CUT_SHIFT) & cut_mask) + ((node >> 32) & 1)
            store(cuts, start, gather(bins.threshold_starts, cuts, start) + last_left)
    for vector in range(n_vectors):
        start = vector * LANES
        node, value = load(current, start), gather(table, cells, start)
        missing_right = (node >> 32) & 1
        if bins is None:
            last_left = ((node >> _CUT_SHIFT) & cut_mask) + missing_right
            side = where(value != 0, where(value <= last_left, broadcast(0), 1), missing_right)
        else:
            side = where(value <= gather(bins.thresholds, cuts, start), broadcast(0), 1)
            side = where(value == value, side, missing_right)
        step = where(node != 0, (node & _OFFSET_MASK) + side, 0)
        store(indices, start, load(indices, start) + step)


@inlined
def _init_cursor(scratch: Pointer, cursor: int, root: int, row_offset: int) -> None:
    """Start a cursor at the node `root`, for the row that starts at `row_offset` in the table."""
    key = (row_offset << _CURSOR_BITS) + cursor
    scratch[_INDICES + cursor], scratch[_KEYS + cursor] = root, key


@subroutine
def _find_leaves(
    nodes: Pointer,
    table: Pointer,
    bins: Struct | None,
    n_features: int,
    shift: int,
    n_cursors: int,
    scratch: Pointer,
) -> None:
    """Move the initialized cursors to their leaves, and store each leaf in `scratch[cursor]`.

    `table` holds codes if `bins` is None, and otherwise raw values to compare with its thresholds.
    """
    indices, keys = advance(scratch, _INDICES), advance(scratch, _KEYS)
    while n_cursors > 0:
        store(indices, n_cursors, broadcast(0))  # padding lanes take row 0 through tree 0
        store(keys, n_cursors, broadcast(0))
        for _ in range(_STEPS_PER_PASS):
            _move_cursors(nodes, table, bins, n_features, shift, n_cursors, scratch)
        n_active = 0
        for position in range(n_cursors):
            index, key = indices[position], keys[position]
            scratch[key & (_MAX_CURSORS - 1)] = indices[n_active] = index
            keys[n_active] = key
            n_active += nodes[index] < (n_features << shift)
        n_cursors = n_active


@subroutine
def add_tree_predictions(
    grower: Struct,
    nodes: Pointer,
    codes: Pointer,
    rows: Pointer,
    n_rows: int,
    factor: float,
    sums: Pointer,
) -> None:
    """Add `factor` times one tree's predictions for the binned `rows` to `sums[rows]`."""
    n_features, shift, scratch = grower.n_features, grower.shift, grower.traversal_scratch
    while n_rows > 0:
        n_cursors = minimum(_MAX_CURSORS, n_rows)
        for cursor in range(n_cursors):
            _init_cursor(scratch, cursor, 0, rows[cursor] * (n_features + 1))
        _find_leaves(nodes, codes, None, n_features, shift, n_cursors, scratch)
        for cursor in range(n_cursors):
            sums[rows[cursor]] += factor * unpack_leaf(nodes[scratch[cursor]], shift)
        rows, n_rows = advance(rows, n_cursors), n_rows - n_cursors


@entry_point
def predict_ensemble(
    model: Struct, X: np.ndarray, buffer: np.ndarray, predictions: np.ndarray, leaves: np.ndarray
) -> None:
    """Fill the zeroed `predictions` and, unless it is empty, the flat (row, tree) array `leaves`.

    Trees are added in order, so a row's prediction does not depend on the other rows of `X`.
    """
    n_rows, n_features = X.shape
    scratch, sums = get_pointer(buffer), get_pointer(predictions)
    start = 0
    while start < n_rows:
        size = minimum(_MAX_CURSORS + _VALUES_PER_CHUNK // n_features, n_rows - start)
        values = advance(get_pointer(X), start * n_features)
        tree = 0
        while tree < model.n_trees:
            # A small chunk traverses several trees at once.
            n_trees = minimum(maximum(1, _MAX_CURSORS // size), model.n_trees - tree)
            first = 0
            while first < size:
                block = minimum(_MAX_CURSORS, size - first)
                for t in range(n_trees):
                    root = model.tree_starts[tree + t]
                    for i in range(block):
                        _init_cursor(scratch, t * block + i, root, (first + i) * n_features)
                _find_leaves(
                    model.nodes, values, model, n_features, model.shift, n_trees * block, scratch
                )
                for t in range(n_trees):
                    for i in range(block):
                        leaf, row = scratch[t * block + i], start + first + i
                        sums[row] += unpack_leaf(model.nodes[leaf], model.shift)
                        if len(leaves) > 0:
                            get_pointer(leaves)[row * model.n_trees + tree + t] = leaf
                first += block
            tree += n_trees
        start += size
    for row in range(n_rows):
        prediction = model.offset + model.scale * sums[row]
        sums[row] = minimum(maximum(prediction, model.lower_bound), model.upper_bound)
