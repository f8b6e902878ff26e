"""Fit `QuantileTrees` to the ensemble's residuals, with cross-validation.

Each row has predicted quantiles, its knots. Its class is the number of knots below its residual.
If the knots are calibrated, each class has a known probability. A tree finds regions where the
class frequencies deviate from those, and each leaf moves the knots to correct that.
"""

from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from cookoff.compilation import compiled
from cookoff.model.quantile_trees import (
    DEPTH,
    KNOT_LEVELS,
    MAX_STEP,
    N_KNOTS,
    N_LEAVES,
    QuantileTrees,
    move_knots,
)
from cookoff.objectives.metrics import compute_weighted_quantile
from cookoff.trees.binning import bin_table

_MAX_BINS = 32
_N_CODES = _MAX_BINS + 1  # Including the code for a missing value.
_MAX_COLUMNS_PER_TREE = 8
_TREES_PER_ROUND = 10
_PATIENCE_ROUNDS = 2
# Later trees correct narrow distributions, which hardly affect the loss. It may rise this much.
_LOSS_TOLERANCE = 0.002
_MIN_TRAINING_ROWS = 50
_MIN_LEAF_ROWS = 15
# Regularization: each leaf counts this many additional rows with calibrated knots.
_PRIOR_ROWS = 100
# The learning rate is this total over the number of trees, clipped to the range.
_TOTAL_RATE, _RATE_RANGE = 24, (0.15, 0.5)
# Steps are proportional to the spacing of the knots, so equal knots could never separate.
_MIN_KNOT_SPACING = 1e-12

_CLASS_PROBABILITIES = np.diff(KNOT_LEVELS, prepend=0, append=1)


def _build_contrasts() -> np.ndarray:
    """Return orthonormal polynomials of the classes: for weight, location, scale and skewness."""
    roots = np.sqrt(_CLASS_PROBABILITIES)[:, None]
    midpoints = np.cumsum(_CLASS_PROBABILITIES) - _CLASS_PROBABILITIES / 2
    contrasts = np.linalg.qr(np.vander(midpoints, 4, increasing=True) * roots)[0] / roots
    return np.ascontiguousarray(contrasts * np.sign(contrasts[-1]))


_CONTRASTS = _build_contrasts()


def fit_quantile_trees(
    inputs: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    fold_ids: np.ndarray,
    max_trees: int,
    executor: Executor,
) -> tuple[QuantileTrees, np.ndarray]:
    """Return the model, and the out-of-fold knots, shape (N_KNOTS, n_samples).

    The first column of `inputs` is the prediction. At least every second tree may split on it.
    """
    binned, weights = bin_table(inputs, _MAX_BINS), weights / weights.mean()
    masks = [fold_ids == fold for fold in np.unique(fold_ids)]
    if min(np.count_nonzero(~is_valid) for is_valid in masks) < _MIN_TRAINING_ROWS:
        masks, max_trees = [np.zeros(len(residuals), np.bool_)], 0
    boosters = [_FoldBooster(binned.by_row, residuals, weights, mask, max_trees) for mask in masks]

    knots = np.repeat(boosters[0].initial_knots[:, None], len(residuals), axis=1)
    best_loss, n_trees = np.inf, 0
    for n_grown in range(0, max_trees + 1, _TREES_PER_ROUND):
        loss = sum(executor.map(_FoldBooster.grow, boosters, [n_grown] * len(boosters)))
        if loss < best_loss * (1 + _LOSS_TOLERANCE):
            best_loss, n_trees = min(loss, best_loss), n_grown
            for is_valid, booster in zip(masks, boosters, strict=True):
                knots[:, is_valid] = booster.validation_knots
        elif n_grown - n_trees >= _PATIENCE_ROUNDS * _TREES_PER_ROUND:
            break

    columns = np.array([booster.columns[:n_trees] for booster in boosters])
    split_codes = np.array([booster.split_codes[:n_trees] for booster in boosters])
    split_codes = np.minimum(split_codes, binned.bins.n_codes[columns] - 1)
    thresholds = binned.bins.thresholds[binned.bins.starts[columns] + split_codes]
    thresholds[np.isnan(thresholds)] = -np.inf  # Only missing values go left.
    initial_knots = np.array([booster.initial_knots for booster in boosters])
    steps = np.array([booster.steps[:n_trees] for booster in boosters])
    return QuantileTrees(initial_knots, columns, thresholds, steps), knots


def warm_up() -> None:
    values = np.arange(2.0 * _MIN_TRAINING_ROWS)
    inputs = np.zeros((len(values), 1))
    with ThreadPoolExecutor(1) as executor:
        trees, _ = fit_quantile_trees(inputs, values, values + 1, values % 2, 0, executor)
    trees.predict_errors(inputs, np.ones(1))


class _FoldBooster:
    """The trees of one fold. Its arrays hold the training rows first, then the validation rows."""

    def __init__(
        self,
        codes: np.ndarray,
        residuals: np.ndarray,
        weights: np.ndarray,
        is_valid: np.ndarray,
        max_trees: int,
    ) -> None:
        order, self._n_train = np.argsort(is_valid, kind="stable"), np.count_nonzero(~is_valid)
        self._codes, self._residuals, self._weights = codes[order], residuals[order], weights[order]
        self._n_trees, self._rate = 0, float(np.clip(_TOTAL_RATE / max(max_trees, 1), *_RATE_RANGE))
        quantiles = compute_weighted_quantile(residuals[~is_valid], KNOT_LEVELS, weights[~is_valid])
        self.initial_knots = _MIN_KNOT_SPACING * np.arange(N_KNOTS) + quantiles
        self._knots = np.repeat(self.initial_knots[:, None], len(residuals), axis=1)
        self.validation_knots = self._knots[:, self._n_train :]

        n_inputs = codes.shape[1] - 1
        n_candidates = min(max(3, -(-n_inputs // 2)), _MAX_COLUMNS_PER_TREE)
        sort_keys = np.random.default_rng(is_valid.argmax()).random((max_trees, n_inputs))
        sort_keys[::2, 0] = -1
        self._candidates = np.argsort(sort_keys)[:, :n_candidates].copy()
        self.columns = np.zeros((max_trees, N_LEAVES), np.int64)
        #: The largest code that goes left.
        self.split_codes = np.full((max_trees, N_LEAVES), _N_CODES)
        self.steps = np.zeros((max_trees, N_KNOTS, N_LEAVES))

    def grow(self, n_trees: int) -> float:
        """Grow to a total of `n_trees`, and return the pinball loss of the validation rows."""
        new, self._n_trees = slice(self._n_trees, n_trees), n_trees
        trees = self._candidates[new], self.columns[new], self.split_codes[new], self.steps[new]
        rows = self._codes, self._residuals, self._weights, self._knots
        _grow_trees(*rows, self._n_train, self._rate, *trees)
        errors = self._residuals[self._n_train :] - self.validation_knots
        losses = (errors * (KNOT_LEVELS[:, None] - (errors < 0))).sum(axis=0)
        return float(np.sum(losses * self._weights[self._n_train :]))


@compiled()
def _grow_trees(
    codes: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    knots: np.ndarray,
    n_train: int,
    rate: float,
    candidates: np.ndarray,
    columns: np.ndarray,
    split_codes: np.ndarray,
    steps: np.ndarray,
) -> None:
    n_rows = len(residuals)
    classes, nodes = np.empty(n_train, np.uint8), np.empty(n_rows, np.uint8)
    spacings = np.empty(n_rows)
    for tree in range(len(candidates)):
        for row in range(n_train):
            classes[row] = 0
        for knot in range(N_KNOTS):
            for row in range(n_train):
                classes[row] += residuals[row] > knots[knot, row]
        for row in range(n_rows):
            nodes[row] = 0
        for depth in range(DEPTH):
            n_nodes = 1 << depth
            sums = _build_histograms(codes, classes, weights, nodes, n_nodes, candidates[tree])
            column, split_code = columns[tree, n_nodes:], split_codes[tree, n_nodes:]
            for node in range(n_nodes):
                candidate, split_code[node] = _find_best_split(sums[node])
                column[node] = candidates[tree, candidate]
            for row in range(n_rows):
                node = nodes[row]
                nodes[row] = 2 * node + (codes[row, np.uint32(column[node])] > split_code[node])
        _compute_leaf_steps(classes, weights, nodes, rate, steps[tree])
        move_knots(knots, n_rows, nodes, steps[tree], spacings)


@compiled()
def _build_histograms(
    codes: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    nodes: np.ndarray,
    n_nodes: int,
    candidates: np.ndarray,
) -> np.ndarray:
    """Return the sums of the contrasts by node, candidate column and code."""
    sums = np.zeros((n_nodes, len(candidates), _N_CODES, 4))
    for row in range(len(classes)):
        node, row_class, weight = nodes[row], classes[row], weights[row]
        location, scale = weight * _CONTRASTS[row_class, 1], weight * _CONTRASTS[row_class, 2]
        skewness = weight * _CONTRASTS[row_class, 3]
        for candidate in range(len(candidates)):
            code = codes[row, np.uint32(candidates[candidate])]
            sums[node, candidate, code, 0] += weight
            sums[node, candidate, code, 1] += location
            sums[node, candidate, code, 2] += scale
            sums[node, candidate, code, 3] += skewness
    return sums


@compiled()
def _find_best_split(sums: np.ndarray) -> tuple[int, int]:
    """Return the candidate and the largest code that goes left. Without a gain, all go left."""
    for candidate in range(len(sums)):
        for code in range(1, _N_CODES):
            for contrast in range(4):
                sums[candidate, code, contrast] += sums[candidate, code - 1, contrast]
    best_gain, best_split = 0.0, (0, _N_CODES)
    for candidate in range(len(sums)):
        for code in range(_N_CODES):
            n_left = sums[candidate, code, 0]
            n_right = sums[0, -1, 0] - n_left
            if min(n_left, n_right) >= _MIN_LEAF_ROWS:
                left = right = parent = 0.0
                for contrast in range(1, 4):
                    left_sum, total = sums[candidate, code, contrast], sums[0, -1, contrast]
                    left, right = left + left_sum**2, right + (total - left_sum) ** 2
                    parent += total**2
                gain = left / (n_left + _PRIOR_ROWS) + right / (n_right + _PRIOR_ROWS)
                gain -= parent / (n_left + n_right + _PRIOR_ROWS)
                if gain > best_gain:
                    best_gain, best_split = gain, (candidate, code)
    return best_split


@compiled()
def _compute_leaf_steps(
    classes: np.ndarray, weights: np.ndarray, leaves: np.ndarray, rate: float, steps: np.ndarray
) -> None:
    """Write a Newton step on the pinball loss to `steps`, with the density that the knots imply."""
    counts = np.zeros((N_LEAVES, N_KNOTS + 1))
    for row in range(len(classes)):
        counts[leaves[row], classes[row]] += weights[row]
    for leaf in range(N_LEAVES):
        for knot in range(N_KNOTS):
            counts[leaf, knot + 1] += counts[leaf, knot]
        total = counts[leaf, N_KNOTS]
        for knot in range(N_KNOTS):
            deficit = KNOT_LEVELS[knot] * total - counts[leaf, knot]
            gradient = rate * deficit / (total + _PRIOR_ROWS)
            step = gradient / _CLASS_PROBABILITIES[knot + (gradient > 0)]
            steps[knot, leaf] = min(max(step, -MAX_STEP), MAX_STEP)
