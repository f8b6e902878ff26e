"""Shapley values of any function of a matrix, from a few hundred predictions for each row.

A *walk* turns a background row into the explained row, one column at a time in a random order. A
column's Shapley value is its mean step over all orders and background rows. Few walks suffice:

- Each is paired with its reverse (antithetic sampling), which is exact for pairwise interactions.
- What a background row adds to a step is mostly its own effect, which is measured once and
  subtracted (a control variate). Every prefix of the order of the rows is a representative sample.
- After one pair of walks, a column gets more in proportion to the standard deviation of its steps
  (Neyman allocation). Columns that have had their allocation move together, as one step.
"""

from collections.abc import Callable

import numpy as np

type Predict = Callable[[np.ndarray], np.ndarray]

# The target standard error, as a fraction of the predictions' standard deviation.
_TOLERANCE = 0.01
# One pair of walks can agree by chance, so this fraction of a column's effect counts as error too.
_RELATIVE_ERROR_PRIOR = 0.1
# This many background rows show how much the columns' order matters, but understate it for
# outlying rows.
_MIN_ROWS_FOR_ORDER_VARIANCE, _ORDER_SAFETY_FACTOR = 16, 2.0
_MAX_NARROW_COLUMNS = 10
_BLOCK_CELLS = 1 << 20
# A step of this fraction of the prediction is rounding: BLAS sums depend on a row's batch index.
_ROUNDING_TOLERANCE = 1e-13


class ShapleySampler:
    """Estimates each row's Shapley values independently of the other rows.

    `feature_columns` has the index of each feature's column. A column's features change together.
    """

    def __init__(
        self, predict: Predict, feature_columns: np.ndarray, background: np.ndarray
    ) -> None:
        self._feature_columns, self._background = feature_columns, background
        self._n_columns = n_columns = int(feature_columns.max()) + 1
        # The steps for one row, at about one prediction each, and the pairs of walks for one
        # column. With few columns, each value is large and is read closely, so it gets more.
        is_narrow = n_columns <= _MAX_NARROW_COLUMNS
        self._max_steps = 6000 if is_narrow else max(240, 8 * n_columns)
        self._max_pairs = 384 if is_narrow else 64
        self._background_predictions = predictions = predict(background)
        self.base = float(predictions.mean())
        # Steps are divided by this, which keeps their squares finite.
        self._scale = float(np.abs(predictions).max()) or 1.0
        std = float(np.std(predictions / self._scale))
        self._tolerance = max(_TOLERANCE * std, _ROUNDING_TOLERANCE)
        # For each pair of walks: when each column changes and, last, when the grouped columns do.
        self._times = np.random.default_rng(0).random((self._max_pairs, n_columns + 1))

        rows = np.arange(len(background))
        median = np.full(len(rows), np.argsort(predictions)[len(rows) // 2])
        times = np.tile(self._times[0, :-1], (len(rows), 1))
        forward, reverse = self._walk(predict, background, predictions, rows, median, times)
        self._effects = (forward + reverse) / 2 - np.mean((forward + reverse) / 2, axis=0)
        prior_variances = (_RELATIVE_ERROR_PRIOR * self._effects) ** 2
        self._variance = np.mean((forward - reverse) ** 2 / 4 + prior_variances, axis=0)
        self._order_variance = None
        if is_narrow and len(rows) >= _MIN_ROWS_FOR_ORDER_VARIANCE:
            self._order_variance = self._measure_order_variance(predict)
        order = select_by_kernel_herding(self._effects, min(len(rows), self._max_pairs))
        self._start_rows = np.resize(order, self._max_pairs)

    def compute_values(
        self, predict: Predict, X: np.ndarray, predictions: np.ndarray
    ) -> np.ndarray:
        """Return shape (n_samples, n_columns). With `base`, each row sums to its prediction."""
        values = np.empty((len(X), self._n_columns))
        block_rows = max(1, _BLOCK_CELLS // (2 * self._max_pairs * self._n_columns))
        for start in range(0, len(X), block_rows):
            block = slice(start, start + block_rows)
            values[block] = self._compute_block(predict, X[block], predictions[block])
        return values

    def _measure_order_variance(self, predict: Predict) -> np.ndarray:
        """Return the variance of each column's estimate between pairs of walks with equal ends."""
        background, predictions = self._background, self._background_predictions
        rows = np.arange(len(background))
        ends, starts = np.tile(rows, 2), np.tile(np.roll(rows, 1), 2)
        times = self._times[np.arange(len(ends)) % self._max_pairs, :-1]
        steps = self._walk(predict, background, predictions, ends, starts, times)
        first, second = np.split(steps.mean(axis=0), 2)
        return np.mean((first - second) ** 2, axis=0) / 2

    def _compute_block(
        self, predict: Predict, X: np.ndarray, predictions: np.ndarray
    ) -> np.ndarray:
        all_columns = np.ones((len(X), 1, self._n_columns), bool)
        forward, reverse = self._sum_steps(predict, X, predictions, all_columns, 0)
        first = (forward + reverse) / 2
        prior_variance = (_RELATIVE_ERROR_PRIOR * first) ** 2
        variance = self._variance + (forward - reverse) ** 2 / 12 + prior_variance
        pair_counts = self._allocate_pairs(np.sqrt(variance))
        is_requested = np.arange(1, pair_counts.max())[:, None] < pair_counts[:, None]
        later = self._sum_steps(predict, X, predictions, is_requested, 1).mean(axis=0)
        values = (first + later) / pair_counts

        # The residual is distributed by variance, so a column without effect keeps its 0.
        residuals = (predictions - self.base) / self._scale - values.sum(axis=1)
        return self._scale * (values + residuals[:, None] * _normalize_rows(variance / pair_counts))

    def _allocate_pairs(self, stds: np.ndarray) -> np.ndarray:
        """Return the pairs of walks for each row and column, by bisection on the step limit."""
        needed = np.clip(np.ceil((stds / self._tolerance) ** 2), 1, self._max_pairs)
        fractions, row_count = _normalize_rows(stds), len(self._background)
        if self._order_variance is not None:
            # Once every background row has been visited, only the columns' order causes error.
            variance_ratios = np.sum(stds**2, axis=1, keepdims=True) / (self._variance.sum() or 1)
            order_variance = _ORDER_SAFETY_FACTOR * variance_ratios * self._order_variance
            rounds = np.round(order_variance / self._tolerance**2 / row_count)
            needed = np.clip(rounds * row_count, np.minimum(needed, row_count), self._max_pairs)

        def count_pairs(total: np.ndarray) -> np.ndarray:
            pairs = np.clip(np.round(total * fractions), 1, needed)
            # Past one round of the background, only whole rounds weigh its rows evenly.
            return np.where(pairs > row_count, pairs - pairs % row_count, pairs)

        max_total = self._max_steps / 2
        low, high = np.zeros((len(stds), 1)), np.full((len(stds), 1), 8 * max_total)
        for _ in range(12):
            middle = (low + high) / 2
            fits = count_pairs(middle).sum(axis=1, keepdims=True) <= max_total
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        return count_pairs(low)

    def _sum_steps(
        self,
        predict: Predict,
        X: np.ndarray,
        predictions: np.ndarray,
        is_requested: np.ndarray,
        first_pair: int,
    ) -> np.ndarray:
        """Return the sums of the forward and reverse estimates, shape (2, n_samples, n_columns).

        `is_requested` has shape (n_samples, n_pairs, n_columns); its pairs count from `first_pair`.
        """
        rows, pairs = np.nonzero(is_requested.any(axis=2))
        moves_alone, pairs = is_requested[rows, pairs], pairs + first_pair
        times = np.where(moves_alone, self._times[pairs, :-1], self._times[pairs, -1:])
        starts = self._start_rows[pairs]
        steps = self._walk(predict, X, predictions, rows, starts, times)
        sums = np.zeros((2, len(X), self._n_columns))
        for total, direction in zip(sums, steps, strict=True):
            np.add.at(total, rows, moves_alone * (direction + self._effects[starts]))
        return sums

    def _walk(
        self,
        predict: Predict,
        X: np.ndarray,
        predictions: np.ndarray,
        ends: np.ndarray,
        starts: np.ndarray,
        times: np.ndarray,
    ) -> np.ndarray:
        """Return each column's step, from the background's rows `starts` to the rows `ends` of `X`.

        Columns change in the order of their `times`, and then in reverse: the shape is (2, n_walks,
        n_columns). Columns that share a time get no valid step.
        """
        ends, starts, times = np.tile(ends, 2), np.tile(starts, 2), np.vstack([times, -times])
        order = np.argsort(times, axis=1)
        sorted_times = np.take_along_axis(times, order, axis=1)
        path = np.zeros((len(times), self._n_columns + 1))
        path[:, 0], path[:, -1] = self._background_predictions[starts], predictions[ends]
        all_walks, all_positions = np.nonzero(np.diff(sorted_times, axis=1))
        block_rows = max(1, _BLOCK_CELLS // X.shape[1])
        for offset in range(0, len(all_walks), block_rows):
            block = slice(offset, offset + block_rows)
            walks, positions = all_walks[block], all_positions[block]
            is_changed = times[walks] <= sorted_times[walks, positions, None]
            is_changed = is_changed.take(self._feature_columns, axis=1)
            mixed = np.where(is_changed, X[ends[walks]], self._background[starts[walks]])
            path[walks, positions + 1] = predict(mixed)
        sorted_steps, steps = np.diff(path, axis=1), np.empty(times.shape)
        sorted_steps[np.abs(sorted_steps) <= _ROUNDING_TOLERANCE * np.abs(path[:, 1:])] = 0
        np.put_along_axis(steps, order, sorted_steps / self._scale, axis=1)
        return steps.reshape(2, -1, self._n_columns)


def _normalize_rows(values: np.ndarray) -> np.ndarray:
    totals = values.sum(axis=1, keepdims=True)
    return values / np.where(totals > 0, totals, 1)


def select_by_kernel_herding(points: np.ndarray, count: int) -> np.ndarray:
    """Return `count` distinct row indices, every prefix of which has the marginals of `points`.

    The distance is L1: the next row is near all rows, and far from those already selected.
    """
    n, order = len(points), np.argsort(points, axis=0)
    sorted_points, distances = np.take_along_axis(points, order, axis=0), np.empty(points.shape)
    sums = np.cumsum(sorted_points, axis=0)
    to_others = sorted_points * (2 * np.arange(1, n + 1)[:, None] - n) + sums[-1] - 2 * sums
    np.put_along_axis(distances, order, to_others, axis=0)
    to_all, to_selected, selected = distances.sum(axis=1) / n, np.zeros(n), []
    for size in range(1, count + 1):
        selected.append(row := int(np.argmin(size * to_all - to_selected)))
        to_selected += np.abs(points - points[row]).sum(axis=1)
        to_selected[row] = -np.inf
    return np.array(selected)
