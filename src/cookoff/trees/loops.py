"""The compiled training loops of `Booster` and `Forest`: sample, grow, and assign leaf values.

`grower` is the struct of `make_grower`, and `state` that of the calling class.
"""

import numpy as np

from cookoff.trees.growing import (
    LEAF_FIELDS,
    N_ROWS,
    NODE,
    START,
    TOTAL,
    compute_moments,
    grow_tree,
    sample_rows,
)
from cookoff.trees.losses import (
    SQUARED,
    TWEEDIE,
    compute_robust_leaf_value,
    compute_validation_loss,
    fill_newton_steps,
    fill_robust_gradients,
)
from cookoff.trees.nodes import add_tree_predictions, pack_leaf, unpack_leaf, unpack_split
from cookoff.trees.primitives import (
    Pointer,
    Struct,
    advance,
    draw_bits,
    draw_integer,
    entry_point,
    get_pointer,
    inlined,
    maximum,
    minimum,
    select,
    shift_right_unsigned,
    subroutine,
)

#: `grow_boosted_trees` starts no tree after it has written this many nodes.
NODES_PER_CALL = 2**15
# A Newton step overshoots where a leaf's mean is far from the prediction, so it is clipped.
_MAX_NEWTON_STEP = 2.0
# Any boundary gives a monotonic tree, and this many Newton steps nearly always find the best one.
_BOUNDARY_STEPS = 6


@entry_point
def grow_boosted_trees(
    grower: Struct, state: Struct, n_existing: int, max_trees: int, patience: int
) -> int:
    """Grow up to `max_trees` more trees into `state.nodes`, and return how many."""
    n_grown, n_nodes, n_features = 0, 0, grower.n_features
    while n_grown < max_trees and n_nodes < NODES_PER_CALL:
        seed = draw_bits(state.seed, state.first_tree + n_existing + n_grown)
        nodes = advance(state.nodes, n_nodes)
        gains = advance(state.gains, n_grown * n_features)
        for feature in range(n_features):
            gains[feature] = 0.0
        huber_delta = 0.0
        if state.loss == TWEEDIE:
            fill_newton_steps(state, grower.weights, grower.n_rows)
        elif state.loss != SQUARED:
            huber_delta = fill_robust_gradients(state, grower.weights, grower.n_rows)
        n_sampled = sample_rows(grower, state.subsample, seed)
        n_leaves = grow_tree(grower, state.gradients, n_sampled, seed, nodes, gains)
        _assign_leaf_values(grower, state, n_leaves, huber_delta, nodes)
        if grower.is_monotonic:
            _make_monotonic(grower, nodes, n_leaves)
        _update_residuals(grower, state, n_leaves, nodes)
        oob_rows, n_oob = grower.oob_rows, grower.n_rows - n_sampled
        add_tree_predictions(grower, nodes, grower.by_row, oob_rows, n_oob, -1.0, state.residuals)
        codes, predictions = state.valid_codes, state.valid_predictions
        add_tree_predictions(
            grower, nodes, codes, state.valid_rows, state.n_valid, 1.0, predictions
        )
        loss = compute_validation_loss(state)
        state.node_counts[n_grown], state.losses[n_grown] = 2 * n_leaves - 1, loss
        n_nodes += 2 * n_leaves - 1
        n_grown += 1
        if loss < state.best[1]:
            state.best[0], state.best[1] = n_existing + n_grown, loss
            for row in range(state.n_valid):
                state.best_predictions[row] = predictions[row]
        elif n_existing + n_grown - state.best[0] >= patience:
            break
    return n_grown


@subroutine
def _assign_leaf_values(
    grower: Struct, state: Struct, n_leaves: int, huber_delta: float, nodes: Pointer
) -> None:
    for index in range(n_leaves):
        leaf = advance(grower.leaves, index * LEAF_FIELDS)
        rows, n_rows = advance(grower.rows, leaf[START]), leaf[N_ROWS]
        weight = np.float64(leaf[TOTAL] & grower.weight_mask)
        if state.loss != SQUARED and state.loss != TWEEDIE:
            value = compute_robust_leaf_value(state, grower.weights, rows, n_rows, huber_delta)
        elif state.has_integer_weights:
            value = (leaf[TOTAL] & ~grower.weight_mask) / (grower.packing_scale[0] * weight)
        else:
            value = compute_moments(grower, state.residuals, rows, n_rows)[1]
        if state.loss == TWEEDIE:
            value = minimum(maximum(value, -_MAX_NEWTON_STEP), _MAX_NEWTON_STEP)
        value *= state.learning_rate * weight / (weight + grower.l2)
        nodes[leaf[NODE]] = pack_leaf(value, grower.n_features, grower.shift)


@subroutine
def _update_residuals(grower: Struct, state: Struct, n_leaves: int, nodes: Pointer) -> None:
    """Subtract each leaf's value from the residuals of its in-sample rows."""
    for index in range(n_leaves):
        leaf = advance(grower.leaves, index * LEAF_FIELDS)
        rows = advance(grower.rows, leaf[START])
        value = unpack_leaf(nodes[leaf[NODE]], grower.shift)
        for i in range(leaf[N_ROWS]):
            state.residuals[rows[i]] -= value


@entry_point
def grow_forest_tree(grower: Struct, state: Struct, tree: int, grow: bool) -> tuple[int, int]:
    """Sample the rows of `tree` and, if `grow`, grow it. Return the leaf and in-bag row counts."""
    seed, nodes = draw_bits(state.seed, tree), state.nodes
    if state.n_draws > 0:
        _draw_bootstrap(grower, state, seed)
    n_sampled = sample_rows(grower, state.subsample, seed)
    if not grow:
        return 0, n_sampled
    n_leaves = grow_tree(grower, state.y, n_sampled, seed, nodes, state.gains)
    for index in range(n_leaves):
        leaf = advance(grower.leaves, index * LEAF_FIELDS)
        rows = advance(grower.rows, leaf[START])
        weight, mean, variance, _ = compute_moments(grower, state.y, rows, leaf[N_ROWS])
        nodes[leaf[NODE]] = pack_leaf(mean, grower.n_features, grower.shift)
        if state.store_statistics:
            out = advance(state.statistics, 3 * leaf[NODE])
            out[0], out[1], out[2] = leaf[N_ROWS], weight * state.weight_scale, variance
    if grower.is_monotonic:
        _make_monotonic(grower, nodes, n_leaves)
    if state.store_statistics:  # compact them to one row per leaf
        n_written = 0
        for node in range(2 * n_leaves - 1):
            for field in range(3):
                state.statistics[3 * n_written + field] = state.statistics[3 * node + field]
            n_written += (nodes[node] >> grower.shift) == grower.n_features
    return n_leaves, n_sampled


@subroutine
def _draw_bootstrap(grower: Struct, state: Struct, seed: int) -> None:
    """Set each row's weight to the number of times that it is drawn."""
    n_rows, cumulative = grower.n_rows, state.cumulative_weights
    for row in range(n_rows):
        grower.weights[row] = 0.0
    for counter in range(state.n_draws):
        if state.is_uniform:
            row = draw_integer(seed, counter, n_rows)
        else:
            uniform = (shift_right_unsigned(draw_bits(seed, counter), 11) + 1) * 2.0**-53
            point, row, size = uniform * cumulative[n_rows - 1], 0, n_rows - 1
            while size > 0:  # find the first row whose cumulative weight reaches `point`
                step = (size + 1) >> 1
                row = select(cumulative[row + step - 1] < point, row + step, row)
                size >>= 1
        grower.weights[row] += 1.0


@entry_point
def add_binned_predictions(
    layout: Struct, nodes: np.ndarray, codes: np.ndarray, rows: np.ndarray, sums: np.ndarray
) -> None:
    """Call `add_tree_predictions` from Python. `layout` has the fields that it reads."""
    tree, table, out = get_pointer(nodes), get_pointer(codes), get_pointer(sums)
    add_tree_predictions(layout, tree, table, get_pointer(rows), len(rows), 1.0, out)


@subroutine
def _make_monotonic(grower: Struct, nodes: Pointer, n_leaves: int) -> None:
    """Clip the leaf values of a grown tree so that it satisfies `grower.directions`.

    A tree is increasing in a feature if, at each split on it, no left leaf exceeds a right leaf.
    From the bottom up, the two subtrees are clipped at the boundary that changes them least.
    Clipping preserves order, so it never breaks the constraints below.
    """
    # A subtree's leaves are contiguous in `grower.leaves`, since trees grow depth first.
    starts, stops = grower.leaf_starts, grower.leaf_stops
    for index in range(n_leaves):
        node = grower.leaves[index * LEAF_FIELDS + NODE]
        starts[node], stops[node] = index, index + 1
    for node in range(2 * n_leaves - 2, -1, -1):
        feature, last_left, child_offset = unpack_split(nodes[node], grower.shift)
        if feature == grower.n_features:
            continue
        left, right = node + child_offset, node + child_offset + 1
        starts[node] = minimum(starts[left], starts[right])
        stops[node] = maximum(stops[left], stops[right])
        # A split that only isolates the missing values is unconstrained.
        if grower.directions[feature] != 0 and 0 < last_left < grower.n_codes[feature] - 1:
            low = left + (grower.directions[feature] < 0)
            _clip_subtrees(grower, nodes, starts[node], stops[node], starts[low], stops[low])


@inlined
def _clip_subtrees(
    grower: Struct, nodes: Pointer, start: int, stop: int, low_start: int, low_stop: int
) -> None:
    """Clip the leaves `start:stop` so that none in `low_start:low_stop` exceeds one outside it."""
    leaves, shift = grower.leaves, grower.shift
    max_low, min_high = -1e308, 1e308
    for index in range(start, stop):
        value = unpack_leaf(nodes[leaves[index * LEAF_FIELDS + NODE]], shift)
        if low_start <= index < low_stop:
            max_low = maximum(max_low, value)
        else:
            min_high = minimum(min_high, value)
    if max_low <= min_high:
        return
    boundary = max_low / 2 + min_high / 2
    for step in range(_BOUNDARY_STEPS + 1):
        total_weight, total = 0.0, 0.0
        for index in range(start, stop):
            node = leaves[index * LEAF_FIELDS + NODE]
            value = unpack_leaf(nodes[node], shift)
            if value >= boundary if low_start <= index < low_stop else value <= boundary:
                weight = leaves[index * LEAF_FIELDS + TOTAL] & grower.weight_mask
                total_weight, total = total_weight + weight, total + weight * value
                if step == _BOUNDARY_STEPS:
                    nodes[node] = pack_leaf(boundary, grower.n_features, shift)
        boundary = total / total_weight
