"""The hyperparameters and the mutable state of one training run."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cookoff.network import optimizer
from cookoff.network.embedding import CHANNELS, LocatedRows, Tables, init_tables
from cookoff.network.layers import N_BINS, WeightLayout, allocate_layer_buffers, make_layout
from cookoff.network.optimizer import N_MASK_OFFSETS, Buffers, OutputLoss, TrainingExamples
from cookoff.network.primitives import COLUMN_MULTIPLE, ROW_MULTIPLE, allocate_zeros, round_up

# Tuned on public tables. Accuracy is flat around each of these.
_INITIAL_SCALE = 1.15
_OUTPUT_RATE = 0.4
_LOGIT_RATE = 2.0
_WARM_UP_FRACTION = 0.05
_ADAM_BETAS = (0.85, 0.99)
_SCATTER_DECAY = 0.5
# The final weights are a moving average over about this fraction of the steps.
_AVERAGING_FRACTION = 0.04
# `learning_rate` is for a layer of this many inputs, and falls with the square root of the count.
_REFERENCE_INPUTS = 64
# The quantile loss is smoothed over this many standard deviations of the target.
_QUANTILE_SMOOTHING = 0.006
# How far a log mean may lie below and above the logs of the positive targets.
_LOG_MARGINS = (6.0, 0.5)
# The histogram's grid interpolates between even spacing (0) and the target's quantiles (1).
_QUANTILE_WEIGHT = 0.35
# Steps of the random walk that smooths a label, over about four bins in each direction.
_LABEL_SMOOTHING_STEPS = 28


@dataclass(frozen=True)
class NetworkSettings:
    """The hyperparameters of a network. Each decay is relative to its rate, as in AdamW."""

    steps: int = 1000
    batch_size: int = 128
    width: int = 64
    depth: int = 3
    learning_rate: float = 0.018
    weight_decay: float = 0.03
    dropout: float = 0.0
    #: The embedding tables decay towards their initial values.
    table_rate: float = 0.03
    table_decay: float = 0.2
    #: See `init_tables`.
    frequency: float = 1.0
    smoothing: float = 0.1
    #: The input gains decay towards zero, which disables uninformative columns.
    gain_rate: float = 0.03
    gain_decay: float = 0.03
    #: "histogram" predicts the mean, as "squared" does. "tweedie" predicts the log of the mean.
    loss: Literal["squared", "quantile", "tweedie", "histogram"] = "squared"
    quantile: float = 0.5
    power: float = 1.5

    def get_layer_sizes(self, n_columns: int) -> np.ndarray:
        """Return the units per layer. The input has at least a table per column and a constant."""
        width = round_up(self.width, COLUMN_MULTIPLE)
        n_inputs = round_up(max(CHANNELS * (n_columns + 1), width * 3 // 4), COLUMN_MULTIPLE)
        histogram = [N_BINS] if self.loss == "histogram" else []
        return np.array([n_inputs] + [width] * self.depth + histogram, np.int64)


class TrainingRun:
    """The weights, optimizer state and batch order of a network in training."""

    def __init__(
        self,
        located: LocatedRows,
        targets: np.ndarray,
        weights: np.ndarray,
        settings: NetworkSettings,
        rng: np.random.Generator,
    ) -> None:
        n_columns = located.positions.shape[1]
        sizes = settings.get_layer_sizes(n_columns)
        n_tables, has_histogram = sizes[0] // CHANNELS - 1, settings.loss == "histogram"
        tables = init_tables(located, n_tables, settings.frequency, settings.smoothing, rng)
        self.layout = make_layout(tables.columns, tables.starts, sizes, has_histogram)
        self.parameters = _init_parameters(tables, self.layout, settings, rng)
        self.buffers = _allocate_buffers(self.layout, n_columns, settings, rng)
        self.moments = optimizer.init_moments(self.layout)
        self.step, self._loss = 0, _make_output_loss(settings, targets)
        labels = np.empty((0, 0), np.float32)
        if has_histogram:
            grid, labels = make_histogram(targets)
            self._init_histogram_output(grid)
            targets = np.interp(targets, grid, np.arange(N_BINS))
        self._examples = TrainingExamples(
            located.positions, targets.astype(np.float32), weights.astype(np.float32), labels
        )
        self._smoothing, self._rng = tables.smoothing, rng
        self._scatters: dict[tuple[int, int], np.ndarray] = {}
        self._row_queue = np.empty(0, np.int64)

    @property
    def averaged_weights(self) -> np.ndarray:
        return self.parameters[1]

    def train(self, progress: np.ndarray, total_steps: int) -> None:
        """Take a step at each value of `progress`, which runs from 0 to 1 in `total_steps`."""
        counts = self.step + 1 + np.arange(len(progress))
        factors = np.minimum((progress + 1 / total_steps) / _WARM_UP_FRACTION, 1 - progress)
        betas = np.array([*_ADAM_BETAS, 1 - 1 / (1 + _AVERAGING_FRACTION * total_steps)])
        rates = (1 - betas) / (1 - betas ** counts[:, None])  # with bias correction
        optimizer.run_steps(
            self.parameters,
            self.layout,
            self._smoothing,
            self.moments,
            self._examples,
            self.buffers,
            self._draw_batches(len(progress)),
            self._rng.integers(N_MASK_OFFSETS, size=len(progress)),
            np.column_stack([factors, rates]).astype(np.float32),
            self._loss,
        )
        self.step += len(progress)

    def update_basis(self, layer: int, side: int) -> None:
        """Add the last batch to one side's scatter matrix, and rotate to its eigenvectors."""
        size, batch_size = self.layout.sizes[layer + side], len(self.buffers.outputs)
        units = (self.buffers.deltas if side else self.buffers.activations)[layer + side]
        units = units[: batch_size * size].reshape(batch_size, size).astype(np.float64)
        scatter = units.T @ units
        scatter /= np.trace(scatter) or 1
        scatter += _SCATTER_DECAY * self._scatters.get((layer, side), 0)
        self._scatters[layer, side] = scatter
        optimizer.set_basis(self.moments, self.layout, layer, side, scatter)

    def _init_histogram_output(self, grid: np.ndarray) -> None:
        """Freeze the output vector at `grid`, and start from nearly uniform probabilities."""
        weights, rates = self.parameters[:2], self.parameters[3:]
        weights[:, -N_BINS:], rates[:, -N_BINS:] = grid, 0
        logits = slice(*self.layout.offsets[-2:])
        weights[:, logits] *= 0.1
        rates[:, logits] *= _LOGIT_RATE

    def _draw_batches(self, n_steps: int) -> np.ndarray:
        n_needed, n_rows = n_steps * len(self.buffers.outputs), len(self._examples.targets)
        if len(self._row_queue) < n_needed:
            epochs = np.tile(np.arange(n_rows), (-(-n_needed // n_rows), 1))
            self._row_queue = np.append(self._row_queue, self._rng.permuted(epochs, axis=1))
        batches, self._row_queue = self._row_queue[:n_needed], self._row_queue[n_needed:]
        return batches.reshape(n_steps, -1)


def make_histogram(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid over the standardized `targets`, and a smoothed label for each grid value.

    Label i is a distribution over the grid whose mean is `grid[i]`.
    """
    ranks = np.linspace(0, 1, 8 * N_BINS)
    quantiles = np.sort(targets)[np.rint(ranks * (len(targets) - 1)).astype(int)]
    quantiles += 1e-3 * ranks  # breaks ties
    linear = (quantiles - quantiles[0]) / (quantiles[-1] - quantiles[0])
    mixed = _QUANTILE_WEIGHT * ranks + (1 - _QUANTILE_WEIGHT) * linear
    grid = np.interp(np.linspace(0, 1, N_BINS), mixed, quantiles)
    # Half of each inner bin's mass moves to its neighbors, in the ratio that preserves the mean.
    widths, inner = np.diff(grid), np.arange(1, N_BINS - 1)
    transition = np.eye(N_BINS)
    transition[inner, inner] = 0.5
    transition[inner, inner - 1] = 0.5 * widths[1:] / (widths[:-1] + widths[1:])
    transition[inner, inner + 1] = 0.5 - transition[inner, inner - 1]
    labels = np.linalg.matrix_power(transition, _LABEL_SMOOTHING_STEPS)
    labels[labels < 1e-9] = 0  # avoids denormals
    return grid, labels.astype(np.float32)


def compute_log_mean_range(targets: np.ndarray) -> tuple[float, float]:
    """Return the range of log means that a network may predict for `targets` with a mean of 1."""
    low, high = targets[targets > 0].min(initial=1), targets.max(initial=1)
    return float(np.log(low)) - _LOG_MARGINS[0], float(np.log(high)) + _LOG_MARGINS[1]


def _make_output_loss(settings: NetworkSettings, targets: np.ndarray) -> OutputLoss:
    if settings.loss == "tweedie":
        return OutputLoss(*compute_log_mean_range(targets), float(settings.power))
    if settings.loss == "quantile":
        level = float(settings.quantile)
        return OutputLoss(-level * _QUANTILE_SMOOTHING, (1 - level) * _QUANTILE_SMOOTHING, 0.0)
    return OutputLoss(-np.inf, np.inf, 0.0)


def _init_parameters(
    tables: Tables, layout: WeightLayout, settings: NetworkSettings, rng: np.random.Generator
) -> np.ndarray:
    """Return the `parameters` argument of `run_steps`."""
    sizes, offsets = layout.sizes, layout.offsets
    parameters = allocate_zeros(5, layout.n_weights)
    weights, average, prior, rates, decays = parameters
    embedding, gains = slice(len(tables.values)), slice(offsets[0] - sizes[0], offsets[0])
    weights[embedding] = prior[embedding] = tables.values
    rates[embedding], decays[embedding] = settings.table_rate, settings.table_decay
    weights[gains], rates[gains], decays[gains] = 1, settings.gain_rate, settings.gain_decay
    for n_inputs, start, stop in zip(sizes, offsets, [*offsets[1:], None], strict=True):
        rates[start:stop] = settings.learning_rate * np.sqrt(_REFERENCE_INPUTS / n_inputs)
        if stop:  # the output vector starts at zero
            draws = rng.standard_normal(stop - start, np.float32)
            weights[start:stop] = draws * _INITIAL_SCALE / np.sqrt(n_inputs)
    decays[offsets[0] :] = settings.weight_decay
    rates[offsets[-1] :] *= _OUTPUT_RATE
    decays *= rates
    average[:] = weights
    return parameters


def _allocate_buffers(
    layout: WeightLayout, n_columns: int, settings: NetworkSettings, rng: np.random.Generator
) -> Buffers:
    batch_size, sizes = round_up(settings.batch_size, ROW_MULTIPLE), layout.sizes
    draws = rng.random(N_MASK_OFFSETS + (batch_size + len(sizes)) * sizes[1], np.float32)
    return Buffers(
        positions=allocate_zeros(batch_size, n_columns),
        outputs=allocate_zeros(batch_size),
        masks=(draws >= settings.dropout) / np.float32(1 - settings.dropout),
        activations=allocate_layer_buffers(layout, batch_size),
        deltas=allocate_layer_buffers(layout, batch_size),
        scratch=allocate_zeros(2, sizes.max() * max(batch_size, sizes[1])),
        gradient=allocate_zeros(layout.n_weights),
    )
