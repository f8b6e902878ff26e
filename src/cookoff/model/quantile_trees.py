"""Boosted trees that give each row's error a whole distribution, as its quantiles at fixed levels.

These quantiles are the *knots*. A leaf moves each knot less than half of the way to a neighbor. So
knots cannot cross, and one step suits both a wide distribution and a narrow one.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from cookoff.compilation import compiled
from cookoff.serialization.component import State, StateReader

KNOT_LEVELS = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98])
N_KNOTS = len(KNOT_LEVELS)
DEPTH = 3
N_LEAVES = 2**DEPTH
MAX_STEP = 0.45
_LAST, _MEDIAN = N_KNOTS - 1, N_KNOTS // 2
# Rows go through each tree together, so that the work on a knot is one vector loop.
_BLOCK_ROWS = 128


@dataclass(frozen=True)
class QuantileTrees:
    """The mean of a few models, which the first axis of each array indexes."""

    type_name: ClassVar[str] = "quantile_trees"

    #: The knots before the first tree, ascending.
    starts: np.ndarray
    #: By tree and node. The root is node 1, and values above node n's threshold go to 2n + 1.
    columns: np.ndarray
    thresholds: np.ndarray
    #: By tree, knot and leaf: the fraction of the way to the next knot (if negative, backward).
    steps: np.ndarray

    def predict_errors(self, inputs: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return each row's error at each of `scores`, shape (n_samples, n_scores)."""
        knots = np.zeros((N_KNOTS, len(inputs)))
        _add_knots(inputs, self.starts, self.columns, self.thresholds, self.steps, knots)
        return invert_scores(scores, knots / len(self.starts))

    def get_state(self) -> State:
        return {
            "starts": self.starts,
            "columns": self.columns,
            "thresholds": self.thresholds,
            "steps": self.steps,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        starts = state.read_array("starts", np.float64, None, N_KNOTS, within=(-1e100, 1e100))
        state.require(len(starts) and (np.diff(starts) >= 0).all(), "its quantiles cross")
        columns = state.read_array(
            "columns", np.int64, len(starts), None, N_LEAVES, within=(0, state.feature_count - 1)
        )
        steps_shape = (*columns.shape[:2], N_KNOTS, N_LEAVES)
        return cls(
            starts,
            columns,
            state.read_array("thresholds", np.float64, *columns.shape, within=(-np.inf, np.inf)),
            state.read_array("steps", np.float64, *steps_shape, within=(-MAX_STEP, MAX_STEP)),
        )


def compute_scores(errors: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return each error's position in its column of `knots`: 1 at the first, 2 at the second."""
    below, rows = (errors > knots).sum(axis=0), np.arange(len(errors))
    knots = _add_tail_knots(knots)
    low, high = knots[below, rows], knots[below + 1, rows]
    return below + (errors - low) / np.maximum(high - low, 1e-30)


def invert_scores(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return each row's error at each score: the inverse of `compute_scores`."""
    knots, below = _add_tail_knots(knots), np.clip(np.floor(scores), 0, N_KNOTS).astype(np.int64)
    low, high, fraction = knots[below], knots[below + 1], (scores - below)[:, None]
    errors = low + fraction * (high - low)
    # Rounding must not carry an error past the next knot.
    return np.where(fraction <= 1, np.minimum(errors, high), errors).T


def _add_tail_knots(knots: np.ndarray) -> np.ndarray:
    """Return `knots` with one more at each end, twice as far from the median."""
    return np.vstack([2 * knots[0] - knots[_MEDIAN], knots, 2 * knots[_LAST] - knots[_MEDIAN]])


@compiled()
def move_knots(
    knots: np.ndarray, n_rows: int, leaves: np.ndarray, steps: np.ndarray, spacings: np.ndarray
) -> None:
    """Apply one tree to the first `n_rows` columns of `knots`. `spacings` is scratch space."""
    for row in range(n_rows):
        spacings[row] = knots[1, row] - knots[0, row]
    for knot in range(N_KNOTS):
        current, following, leaf_steps = knots[knot], knots[min(knot + 1, _LAST)], steps[knot]
        for row in range(n_rows):
            step, below = leaf_steps[leaves[row]], spacings[row]
            above = following[row] - current[row] if knot < _LAST else below
            current[row] += step * (above if step > 0 else below)
            spacings[row] = above


@compiled()
def _add_knots(
    inputs: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    thresholds: np.ndarray,
    steps: np.ndarray,
    totals: np.ndarray,
) -> None:
    knots, spacings = np.empty((N_KNOTS, _BLOCK_ROWS)), np.empty(_BLOCK_ROWS)
    leaves = np.empty(_BLOCK_ROWS, np.uint8)
    for first in range(0, len(inputs), _BLOCK_ROWS):
        n_rows = min(_BLOCK_ROWS, len(inputs) - first)
        for model in range(len(starts)):
            for knot in range(N_KNOTS):
                for row in range(n_rows):
                    knots[knot, row] = starts[model, knot]
            for tree in range(columns.shape[1]):
                for row in range(n_rows):
                    node = 1
                    for _ in range(DEPTH):
                        value = inputs[first + row, columns[model, tree, node]]
                        node = 2 * node + (value > thresholds[model, tree, node])
                    leaves[row] = node - N_LEAVES
                move_knots(knots, n_rows, leaves, steps[model, tree], spacings)
            for knot in range(N_KNOTS):
                for row in range(n_rows):
                    totals[knot, first + row] += knots[knot, row]
