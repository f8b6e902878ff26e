"""The forward and backward passes over one batch.

All weights are in one flat array: the embedding tables, a gain per input, a matrix per hidden
layer, and the output vector. A layer's last unit is the constant 1, so the next matrix also holds
the biases.

With a histogram output, the last layer is a softmax over a grid of target values, and its mean is
the prediction. Cross-entropy against smoothed labels (Imani and White, 2018) also teaches the
network the target's variance and modes, which helps with heteroscedastic or non-Gaussian noise.
"""

from typing import NamedTuple

import numpy as np

from cookoff.compilation import compiled
from cookoff.network.embedding import CHANNELS
from cookoff.network.primitives import (
    COLUMN_MULTIPLE,
    allocate_zeros,
    make_loader,
    multiply,
    reduce_sum,
    round_up,
    sqrt,
    store,
)
from cookoff.simd import where

#: The size of a histogram output.
N_BINS = COLUMN_MULTIPLE
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
# Gives the activation the curvature of GELU at zero.
_SOFTNESS = np.float32(1.5)
_load_entry, _load_block = make_loader(CHANNELS), make_loader(COLUMN_MULTIPLE)


class WeightLayout(NamedTuple):
    #: The column of each embedding table, and the row at which the table starts.
    table_columns: np.ndarray
    table_starts: np.ndarray
    #: The number of units of the input and of each later layer.
    sizes: np.ndarray
    #: The offset of each layer's matrix in the weights, and lastly that of the output vector.
    offsets: np.ndarray
    #: Whether the output is a histogram. The output vector then holds its grid.
    has_histogram: bool

    @property
    def n_weights(self) -> int:
        return int(self.offsets[-1] + self.sizes[-1])


def make_layout(
    table_columns: np.ndarray, table_starts: np.ndarray, sizes: np.ndarray, has_histogram: bool
) -> WeightLayout:
    # The tables have one row of padding, because a lookup always reads two rows.
    n_table_weights = round_up(CHANNELS * (table_starts[-1] + 1), COLUMN_MULTIPLE)
    offsets = np.cumsum([n_table_weights + sizes[0], *(sizes[:-1] * sizes[1:])])
    return WeightLayout(table_columns, table_starts, sizes, offsets, has_histogram)


def allocate_layer_buffers(layout: WeightLayout, n_rows: int) -> np.ndarray:
    """Return one flat buffer per layer, filled with ones, which the input's padding retains."""
    buffers = allocate_zeros(len(layout.sizes), n_rows * int(layout.sizes.max()))
    buffers.fill(1)
    return buffers


@compiled(_nrt=False, fastmath={"contract"})
def _apply_activation(values: np.ndarray, slopes: np.ndarray, mask: np.ndarray, count: int) -> None:
    """Multiply x by an algebraic sigmoid of x: like GELU, with no exponential and no denormals."""
    for i in range(count):
        x = values[i]
        inverse = _ONE / np.sqrt(_SOFTNESS + x * x)
        half = _HALF * x * inverse
        gate = _HALF + half
        values[i] = mask[i] * x * gate
        slopes[i] = mask[i] * (gate + half * _SOFTNESS * inverse * inverse)


@compiled(_nrt=False, fastmath={"contract"})
def _apply_softmax(values: np.ndarray, n_rows: int) -> None:
    """Work in place, and replace exp(x) by exp(16 asinh(x / 16)), which needs only a sqrt."""
    # Three loops, since in one loop each row's long dependency chain would stall the next rows.
    for start in range(0, n_rows * N_BINS, N_BINS):
        logits = _load_block(values, start)
        store(values, start, (logits - reduce_sum(logits) * np.float32(1 / N_BINS)) * (1 / 16))
    for start in range(0, n_rows * N_BINS, N_BINS):
        x = _load_block(values, start)
        power = x + sqrt(1 + x * x)
        # Within these bounds, no probability overflows or is denormal.
        power = where(power > 0.3, power, np.float32(0.3))
        power = where(power < 10, power, np.float32(10))
        for _ in range(4):
            power = power * power
        store(values, start, power)
    for start in range(0, n_rows * N_BINS, N_BINS):
        powers = _load_block(values, start)
        store(values, start, powers * (_ONE / reduce_sum(powers)))


@compiled(_nrt=False, fastmath={"contract"})
def compute_cross_entropy_gradient(
    probabilities: np.ndarray, labels: np.ndarray, position: float, weight: float, out: np.ndarray
) -> None:
    """Write the gradient by one row's logits. `position` is its target's fractional grid index."""
    below = min(int(position), len(labels) - 2)
    fraction = position - np.float32(below)
    low, high = _load_block(labels, below * N_BINS), _load_block(labels, (below + 1) * N_BINS)
    store(out, 0, weight * (_load_block(probabilities, 0) - low - fraction * (high - low)))


@compiled(_nrt=False, fastmath={"contract"})
def _compute_dot(a: np.ndarray, b: np.ndarray, count: int) -> np.float32:
    sums = _load_block(a, 0) * _load_block(b, 0)
    for start in range(COLUMN_MULTIPLE, count, COLUMN_MULTIPLE):
        sums = sums + _load_block(a, start) * _load_block(b, start)
    return reduce_sum(sums)


@compiled(_nrt=False, fastmath={"contract"})
def run_forward(
    weights: np.ndarray,
    layout: WeightLayout,
    positions: np.ndarray,
    masks: np.ndarray,
    activations: np.ndarray,
    slopes: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Fill `activations`, their derivatives `slopes`, and `outputs`.

    The row count must be a multiple of `ROW_MULTIPLE`. Activations are multiplied by the dropout
    `masks`, which each layer reads from a different offset.
    """
    columns, starts, sizes, offsets, has_histogram = layout
    n_rows, depth = len(positions), len(sizes) - 1
    inputs, n_inputs, gains = activations[0], sizes[0], weights[offsets[0] - sizes[0] :]
    for table in range(len(columns)):
        column, start = np.uint64(columns[table]), starts[table]
        gain = _load_entry(gains, CHANNELS * table)
        for row in range(n_rows):
            position = positions[row, column]
            knot = np.int32(position)
            fraction, source = position - np.float32(knot), CHANNELS * (start + knot)
            low, high = _load_entry(weights, source), _load_entry(weights, source + CHANNELS)
            store(inputs, row * n_inputs + CHANNELS * table, gain * (low + fraction * (high - low)))
    for layer in range(depth):
        n_in, n_out, matrix = sizes[layer], sizes[layer + 1], weights[offsets[layer] :]
        units, slope = activations[layer + 1], slopes[layer + 1]
        multiply(activations[layer], (n_in, 1), matrix, units, (n_rows, n_in, n_out))
        if has_histogram and layer == depth - 1:
            _apply_softmax(units, n_rows)
            break
        _apply_activation(units, slope, masks[layer * n_out :], n_rows * n_out)
        for row in range(n_rows):
            units[(row + 1) * n_out - 1] = _ONE
            slope[(row + 1) * n_out - 1] = _ZERO
    last, head, width = activations[depth], weights[offsets[depth] :], sizes[depth]
    for row in range(n_rows):
        outputs[row] = _compute_dot(last[row * width :], head, width)


@compiled(_nrt=False, fastmath={"contract"})
def run_backward(
    weights: np.ndarray,
    layout: WeightLayout,
    positions: np.ndarray,
    output_deltas: np.ndarray,
    activations: np.ndarray,
    deltas: np.ndarray,
    scratch: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Fill `gradient` with that of `output_deltas @ outputs`, after `run_forward`.

    `deltas` holds the forward `slopes` on entry, and the gradient by each layer's pre-activations
    on return. With a histogram, its last layer must already hold that gradient, and
    `output_deltas` is unused.
    """
    columns, starts, sizes, offsets, has_histogram = layout
    n_rows, depth = len(positions), len(sizes) - 1
    width, head, head_gradient = sizes[depth], weights[offsets[depth] :], gradient[offsets[depth] :]
    for unit in range(width):
        head_gradient[unit] = _ZERO
    for row in range(0 if has_histogram else n_rows):
        units, delta = activations[depth][row * width :], deltas[depth][row * width :]
        output_delta = output_deltas[row]
        for unit in range(width):
            head_gradient[unit] += output_delta * units[unit]
            delta[unit] *= output_delta * head[unit]
    transposed, incoming = scratch[0], scratch[1]
    for layer in range(depth - 1, -1, -1):
        n_in, n_out, next_delta = sizes[layer], sizes[layer + 1], deltas[layer + 1]
        matrix, delta, out = weights[offsets[layer] :], deltas[layer], gradient[offsets[layer] :]
        multiply(activations[layer], (1, n_in), next_delta, out, (n_in, n_rows, n_out))
        for block in range(0, n_in, 8):
            for j in range(n_out):
                for i in range(8):
                    source = np.uint64((block + i) * n_out + j)
                    transposed[np.uint64(j * n_in + block + i)] = matrix[source]
        multiply(next_delta, (n_out, 1), transposed, incoming, (n_rows, n_out, n_in))
        for i in range(n_rows * n_in if layer else 0):
            delta[i] *= incoming[i]
    for i in range(offsets[0]):
        gradient[i] = _ZERO
    n_inputs = sizes[0]
    for row in range(n_rows):
        for table in range(len(columns)):
            position = positions[row, np.uint64(columns[table])]
            knot = np.int32(position)
            fraction, low = position - np.float32(knot), CHANNELS * (starts[table] + knot)
            term, high = _load_entry(incoming, row * n_inputs + CHANNELS * table), low + CHANNELS
            store(gradient, low, _load_entry(gradient, low) + (term - fraction * term))
            store(gradient, high, _load_entry(gradient, high) + fraction * term)
    for table in range(len(columns)):
        gain_offset = offsets[0] - n_inputs + CHANNELS * table
        gain, total = _load_entry(weights, gain_offset), _load_entry(gradient, gain_offset)
        for offset in range(CHANNELS * starts[table], CHANNELS * starts[table + 1], CHANNELS):
            entry = _load_entry(gradient, offset)
            total = total + entry * _load_entry(weights, offset)
            store(gradient, offset, entry * gain)
        store(gradient, gain_offset, total)
