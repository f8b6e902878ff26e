"""A trained network, as flat arrays."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from cookoff.network.embedding import (
    CHANNELS,
    MAX_KNOTS,
    MAX_VALUE,
    Knots,
    compute_table_starts,
    locate_rows,
)
from cookoff.network.layers import WeightLayout, allocate_layer_buffers, make_layout, run_forward
from cookoff.network.primitives import COLUMN_MULTIPLE, ROW_MULTIPLE, round_up
from cookoff.serialization.component import State, StateReader

_BLOCK_ROWS = 128  # per forward pass, so that the activations stay in cache


@dataclass(frozen=True)
class Network:
    """The predictor of the network family."""

    type_name: ClassVar[str] = "network"

    knots: Knots
    layout: WeightLayout
    weights: np.ndarray
    #: The offset and the scale of the output, then the minimum and the maximum prediction.
    output_transform: np.ndarray

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.predict_positions(locate_rows(X, self.knots))

    def predict_positions(self, positions: np.ndarray) -> np.ndarray:
        """Predict rows that `locate_rows` has already mapped to `knots`."""
        n_rows, layout = len(positions), self.layout
        padded = np.zeros((round_up(n_rows, ROW_MULTIPLE), positions.shape[1]), np.float32)
        padded[:n_rows] = positions
        outputs = np.empty(len(padded), np.float32)
        step = max(ROW_MULTIPLE, min(len(padded), _BLOCK_ROWS))
        activations, slopes = (allocate_layer_buffers(layout, step) for _ in range(2))
        masks = np.ones(activations.size, np.float32)
        for start in range(0, n_rows, step):
            block, out = padded[start : start + step], outputs[start : start + step]
            run_forward(self.weights, layout, block, masks, activations, slopes, out)
        offset, scale, low, high = self.output_transform
        return np.clip(offset + scale * outputs[:n_rows].astype(np.float64), low, high)

    def get_state(self) -> State:
        return {
            "knots": self.knots.values,
            "knot_starts": self.knots.starts,
            "table_columns": self.layout.table_columns,
            "sizes": self.layout.sizes,
            "histogram": np.array([self.layout.has_histogram]),
            "weights": self.weights,
            "target": self.output_transform,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        n_features = state.feature_count
        values = state.read_array("knots", np.float64, None, within=(-2 * MAX_VALUE, 2 * MAX_VALUE))
        knots = Knots(values, state.read_offsets("knot_starts", n_features, len(values), 2))
        is_sorted = np.all(np.delete(np.diff(values), knots.starts[1:-1] - 1) > 0)
        state.require(is_sorted and np.diff(knots.starts).max() <= MAX_KNOTS, "malformed knots")
        columns = state.read_array("table_columns", np.int64, None, within=(0, n_features - 1))
        weights = state.read_array("weights", np.float32, None)
        sizes = state.read_array("sizes", np.int64, None, within=(1, len(weights) - 1))
        fits_tables = len(sizes) >= 2 and sizes[0] >= CHANNELS * len(columns)
        state.require(fits_tables and not (sizes % COLUMN_MULTIPLE).any(), "malformed layers")
        has_histogram = state.read_array("histogram", np.bool_, 1).item()
        layout = make_layout(columns, compute_table_starts(knots, columns), sizes, has_histogram)
        state.require(len(weights) == layout.n_weights, "its weights do not fit its layers")
        transform = state.read_array("target", np.float64, 4)
        state.require(transform[2] <= transform[3], "its range of predictions is empty")
        return cls(knots, layout, weights, transform)
