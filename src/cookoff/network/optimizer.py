"""The compiled training loop: AdamW in the eigenbases of each layer's inputs and deltas.

A layer's inputs are strongly correlated, which Adam's per-weight scaling cannot undo. Rotating the
gradient first does (SOAP, Vyas et al., 2024; the bases are those of EKFAC, George et al., 2018).
"""

from typing import NamedTuple

import numpy as np

from cookoff.compilation import compiled
from cookoff.network.embedding import CHANNELS
from cookoff.network.layers import (
    N_BINS,
    WeightLayout,
    compute_cross_entropy_gradient,
    run_backward,
    run_forward,
)
from cookoff.network.primitives import allocate_zeros, multiply

#: A wider side is not rotated: its eigendecomposition would be slow, and cannot be interrupted.
MAX_ROTATED_WIDTH = 256
#: The dropout masks are one random array, which each step reads from an offset below this.
N_MASK_OFFSETS = 8192
# Added to each gradient, so that the moments of an unused weight never become denormal.
_TINY = np.float32(1e-15)
_EPSILON = np.float32(1e-6)


class Moments(NamedTuple):
    #: Moving averages of the rotated gradient and of its square.
    first: np.ndarray
    second: np.ndarray
    #: Per layer, flat: the eigenvectors of the inputs, of the deltas, and the latter's transpose.
    bases: np.ndarray
    #: Per layer: whether its inputs and its deltas are rotated.
    is_rotated: np.ndarray


class TrainingExamples(NamedTuple):
    positions: np.ndarray
    #: Standardized; for a deviance, divided by their mean; for a histogram, grid positions.
    targets: np.ndarray
    weights: np.ndarray
    #: The labels from `make_histogram`, or empty without a histogram.
    labels: np.ndarray


class OutputLoss(NamedTuple):
    """The gradient of the loss by a scalar output."""

    #: The residual is clipped to this range, which gives the absolute and the quantile loss.
    low: float
    high: float
    #: If not 0, the output, clipped to that range, is a log mean under this Tweedie deviance.
    power: float


class Buffers(NamedTuple):
    positions: np.ndarray
    outputs: np.ndarray
    masks: np.ndarray
    activations: np.ndarray
    deltas: np.ndarray
    scratch: np.ndarray
    gradient: np.ndarray


def init_moments(layout: WeightLayout) -> Moments:
    sizes, n_weights = layout.sizes, layout.n_weights
    is_rotated = np.column_stack([sizes[:-1], sizes[1:]]) <= MAX_ROTATED_WIDTH
    bases = allocate_zeros(len(is_rotated), 3, min(int(sizes.max()), MAX_ROTATED_WIDTH) ** 2)
    return Moments(allocate_zeros(n_weights), allocate_zeros(n_weights), bases, is_rotated)


def set_basis(
    moments: Moments, layout: WeightLayout, layer: int, side: int, scatter: np.ndarray
) -> None:
    """Rotate one side of a layer (0: inputs, 1: deltas) to the eigenvectors of `scatter`."""
    size = len(scatter)
    eigenvectors = np.linalg.eigh(scatter)[1].astype(np.float32)
    eigenvectors[np.abs(eigenvectors) < 1e-6] = 0  # their products would be denormal
    basis = moments.bases[layer, side, : size * size].reshape(size, size)
    rotation = eigenvectors.T @ basis
    basis[:] = eigenvectors
    if side:
        moments.bases[layer, 2, : size * size] = eigenvectors.T.ravel()
    for moment, factor in ((moments.first, rotation), (moments.second, rotation * rotation)):
        block = moment[layout.offsets[layer] : layout.offsets[layer + 1]]
        block = block.reshape(layout.sizes[layer], -1)
        block[:] = block @ factor.T if side else factor @ block


@compiled(_nrt=False, fastmath={"contract"})
def _apply_adam(
    gradient: np.ndarray, first: np.ndarray, second: np.ndarray, count: int, rates: tuple
) -> None:
    """Replace `gradient` by Adam's direction. `rates` are its weights in the two moments."""
    for i in range(count):
        value = gradient[i] + _TINY
        mean = first[i] + rates[0] * (value - first[i])
        square = second[i] + rates[1] * (value * value - second[i])
        first[i], second[i] = mean, square
        gradient[i] = mean / (np.sqrt(square) + _EPSILON)


@compiled(_nrt=False, fastmath={"contract"})
def apply_preconditioner(
    gradient: np.ndarray,
    layout: WeightLayout,
    smoothing: np.ndarray,
    moments: Moments,
    rates: tuple,
    scratch: np.ndarray,
) -> None:
    """Replace `gradient` by the direction of the step, and update `moments`."""
    sizes, offsets = layout.sizes, layout.offsets
    first, second, bases, is_rotated = moments
    # A forward-backward filter along each table lets neighboring knots share their gradients.
    for i in range(CHANNELS, len(smoothing)):
        index, below = np.uint64(i), np.uint64(i - CHANNELS)
        gradient[index] += smoothing[index] * gradient[below] + _TINY
    for i in range(len(smoothing) - 1, CHANNELS - 1, -1):
        index, below = np.uint64(i), np.uint64(i - CHANNELS)
        gradient[below] += smoothing[index] * (gradient[index] - smoothing[index] * gradient[below])
    _apply_adam(gradient, first, second, offsets[0], rates)
    for layer in range(len(is_rotated)):
        n_in, n_out, start = sizes[layer], sizes[layer + 1], offsets[layer]
        block, spare = gradient[start:], scratch[0]
        if is_rotated[layer, 0]:
            multiply(bases[layer, 0], (1, n_in), block, spare, (n_in, n_in, n_out))
            block, spare = spare, block
        if is_rotated[layer, 1]:
            multiply(block, (n_out, 1), bases[layer, 1], spare, (n_in, n_out, n_out))
            block, spare = spare, block
        _apply_adam(block, first[start:], second[start:], n_in * n_out, rates)
        if is_rotated[layer, 1]:
            multiply(block, (n_out, 1), bases[layer, 2], spare, (n_in, n_out, n_out))
            block, spare = spare, block
        if is_rotated[layer, 0]:
            multiply(bases[layer, 0], (n_in, 1), block, spare, (n_in, n_in, n_out))
    start = offsets[-1]
    _apply_adam(gradient[start:], first[start:], second[start:], sizes[-1], rates)


@compiled(_nrt=False, fastmath={"contract"})
def run_steps(
    parameters: np.ndarray,
    layout: WeightLayout,
    smoothing: np.ndarray,
    moments: Moments,
    examples: TrainingExamples,
    buffers: Buffers,
    batches: np.ndarray,
    mask_offsets: np.ndarray,
    schedule: np.ndarray,
    loss: OutputLoss,
) -> None:
    """Take one step per row of `batches`, which holds indices into `examples`.

    `parameters` has five rows: the weights, their moving average, the values to which they decay,
    their learning rates and their decay rates. A row of `schedule` holds the factor on both rates,
    then the step's weight in Adam's two moments and in the moving average.
    """
    positions, outputs, masks, activations, deltas, scratch, gradient = buffers
    weights, average, prior = parameters[0], parameters[1], parameters[2]
    rates, decays = parameters[3], parameters[4]
    targets, row_weights = scratch[0], scratch[1]  # free until the backward pass
    for step in range(len(batches)):
        # In a loop this short, the cache misses of several rows overlap.
        for i in range(len(outputs)):
            row = np.uint64(batches[step, i])
            targets[i], row_weights[i] = examples.targets[row], examples.weights[row]
        for i in range(len(outputs)):
            source, copy = examples.positions[np.uint64(batches[step, i])], positions[i]
            for column in range(len(copy)):
                copy[column] = source[column]
        step_masks = masks[mask_offsets[step] :]
        run_forward(weights, layout, positions, step_masks, activations, deltas, outputs)
        for i in range(len(outputs)):
            target, weight = targets[i], row_weights[i]
            if layout.has_histogram:
                probabilities, out = activations[-1][i * N_BINS :], deltas[-1][i * N_BINS :]
                compute_cross_entropy_gradient(probabilities, examples.labels, target, weight, out)
            elif loss.power:
                log_mean = max(loss.low, min(loss.high, outputs[i]))
                slope = (np.exp(log_mean) - target) * np.exp((1 - loss.power) * log_mean)
                # Without this bound, a zero target would lower its output forever.
                outputs[i] = weight * (min(slope, 0.0) if log_mean == loss.low else slope)
            else:
                outputs[i] = weight * max(loss.low, min(loss.high, outputs[i] - target))
        run_backward(weights, layout, positions, outputs, activations, deltas, scratch, gradient)
        moment_rates = (schedule[step, 1], schedule[step, 2])
        apply_preconditioner(gradient, layout, smoothing, moments, moment_rates, scratch)
        factor, average_rate = schedule[step, 0], schedule[step, 3]
        for i in range(len(weights)):
            weights[i] -= factor * (rates[i] * gradient[i] + decays[i] * (weights[i] - prior[i]))
        for i in range(len(weights)):
            average[i] += average_rate * (weights[i] - average[i])
