"""Locally weighted constant and linear fits, which a kernel smoother computes for each query."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.spatial import KDTree

from cookoff.kernels.functions import (
    as_points,
    compute_covariance,
    compute_squared_distances,
    split_rows,
)

WINDOWS = ("gaussian", "epanechnikov", "tricube")

# A row beyond this many bandwidths has a Gaussian weight below 1e-14, and is skipped. If a query's
# total weight is below the minimum, that is inexact, so it is summed again over all rows.
_GAUSSIAN_RADIUS, _MIN_GAUSSIAN_WEIGHT = 8.0, 1e-2
# The number of queries that are solved together, and that share one range of training rows.
_SOLVE_BATCH_SIZE, _SUM_BATCH_SIZE = 2048, 96


def count_moments(n_columns: int, degree: int) -> int:
    """Return the number of weighted sums that a local fit needs."""
    return 2 + degree * n_columns * (n_columns + 5) // 2


class LocalFit:
    """Training rows `Z`, centered and divided by the bandwidth, for queries on the same scale.

    With `n_neighbors`, each query's window is instead just wide enough for that many rows. `ridge`
    is the penalty on the slopes, in squared window widths.
    """

    def __init__(
        self,
        Z: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        window: str,
        degree: int,
        n_neighbors: int | None = None,
        ridge: float = 0.0,
    ) -> None:
        self.window, self.degree, self.n_neighbors, self.ridge = window, degree, n_neighbors, ridge
        # When sorted by the widest column, the rows within a window's radius are contiguous.
        self._axis = int(np.argmax(Z.std(axis=0)))
        order = np.argsort(Z[:, self._axis], kind="stable")
        self._ranks = np.r_[np.argsort(order), -1]
        self._points = as_points(Z[order])
        self._y_mean = float(np.average(y, weights=weights))
        self._y, self._weights = y[order] - self._y_mean, weights[order] / weights.mean()
        self._limits = 2 * self._y.min() - self._y.max(), 2 * self._y.max() - self._y.min()
        self._pairs = np.triu_indices(Z.shape[1])

    @cached_property
    def _kd_tree(self) -> Any:
        return KDTree(self._points.T)

    @cached_property
    def _moments(self) -> np.ndarray:
        """Each row's weight times 1 and y and, for degree 1, times z, zy and the products of z."""
        Z, y = self._points.T, self._y[:, None]
        terms = [np.ones_like(y), y]
        if self.degree:
            terms += [Z, Z * y, Z[:, self._pairs[0]] * Z[:, self._pairs[1]]]
        return np.ascontiguousarray(np.hstack(terms) * self._weights[:, None])

    def predict(self, Z: np.ndarray, leave_out: np.ndarray | None = None) -> np.ndarray:
        """Predict the queries `Z`. `leave_out` has a training row to exclude for each, or -1."""
        Z = np.clip(Z, -1e100, 1e100)  # so that squares stay finite
        out, order = np.empty(len(Z)), np.argsort(Z[:, self._axis])
        excluded = self._ranks[np.full(len(Z), -1) if leave_out is None else leave_out]
        step = max(1, min(_SOLVE_BATCH_SIZE, 2**22 // self._moments.shape[1]))
        for start in range(0, len(Z), step):
            rows = order[start : start + step]
            out[rows] = self._predict_sorted(Z[rows], excluded[rows])
        return out + self._y_mean

    def _predict_sorted(self, Z: np.ndarray, excluded: np.ndarray) -> np.ndarray:
        if self.n_neighbors is None:
            sums, widths = self._sum_within_radius(Z, excluded), np.ones(len(Z))
            is_far = sums[:, 0] <= (_MIN_GAUSSIAN_WEIGHT if self.window == "gaussian" else 0)
        else:
            sums, widths = self._sum_over_neighbors(Z, excluded, self.n_neighbors)
            is_far = sums[:, 0] <= 0
        out = np.empty(len(Z))
        out[~is_far] = self._solve(Z[~is_far], sums[~is_far] / sums[~is_far, :1], widths[~is_far])
        if is_far.any():
            out[is_far] = self._predict_far(Z[is_far], excluded[is_far])
        return out

    def _sum_within_radius(self, Z: np.ndarray, excluded: np.ndarray) -> np.ndarray:
        radius, z = _GAUSSIAN_RADIUS if self.window == "gaussian" else 1.0, Z[:, self._axis]
        starts, stops = np.searchsorted(self._points[self._axis], [z - radius, z + radius])
        sums = np.zeros((len(Z), self._moments.shape[1]))
        for index in range(0, len(Z), _SUM_BATCH_SIZE):
            batch = slice(index, index + _SUM_BATCH_SIZE)
            queries, offset, skipped = as_points(Z[batch]), starts[index], excluded[batch]
            for block in split_rows(stops[batch][-1] - offset, _SUM_BATCH_SIZE):
                rows = slice(offset + block.start, offset + block.stop)
                if self.window == "gaussian":
                    weights = compute_covariance("rbf", queries, self._points[:, rows])
                else:
                    squared = compute_squared_distances(queries, self._points, rows)
                    weights = _compute_window_weights(self.window, squared)
                affected = np.flatnonzero((skipped >= rows.start) & (skipped < rows.stop))
                weights[affected, skipped[affected] - rows.start] = 0
                sums[batch] += weights @ self._moments[rows]
        return sums

    def _sum_over_neighbors(
        self, Z: np.ndarray, excluded: np.ndarray, n_neighbors: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's weighted moments, and the width of its window."""
        # One more neighbor replaces an excluded row.
        counts = np.minimum(n_neighbors + (excluded >= 0), len(self._y))
        ranks = np.arange(counts.max())
        sums, widths = np.empty((len(Z), self._moments.shape[1])), np.empty(len(Z))
        for block in split_rows(len(Z), len(ranks) * sums.shape[1] // 8):
            distances, rows = self._kd_tree.query(Z[block], ranks + 1)
            # Slightly beyond the last neighbor, which would otherwise have zero weight.
            farthest = distances[np.arange(len(rows)), counts[block] - 1]
            widths[block] = np.maximum(1.001 * farthest, 1e-100)
            if self.window != "gaussian":
                squared = (distances / widths[block, None]) ** 2
                weights = _compute_window_weights(self.window, squared)
                weights[(rows == excluded[block, None]) | (ranks >= counts[block, None])] = 0
                sums[block] = np.matmul(weights[:, None], self._moments[rows])[:, 0]
        if self.window == "gaussian":
            for block, squared in self._iter_squared_distances(Z, excluded):
                weights = _compute_window_weights(self.window, squared / widths[block, None] ** 2)
                sums[block] = weights @ self._moments
        return sums, widths

    def _iter_squared_distances(
        self, Z: np.ndarray, excluded: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield blocks of queries with their squared distances to all training rows."""
        for block in split_rows(len(Z), len(self._y)):
            squared = compute_squared_distances(as_points(Z[block]), self._points)
            affected = np.flatnonzero(excluded[block] >= 0)
            squared[affected, excluded[block][affected]] = np.inf
            yield block, squared

    def _predict_far(self, Z: np.ndarray, excluded: np.ndarray) -> np.ndarray:
        """Average the nearest rows of queries with an empty window, where slopes are unreliable."""
        out = np.empty(len(Z))
        for block, squared in self._iter_squared_distances(Z, excluded):
            sums = _compute_window_weights("gaussian", squared) @ self._moments
            means = sums / sums[:, :1]
            out[block] = means[:, 1]
            if self.window == "gaussian":
                near = squared.min(axis=1) < _GAUSSIAN_RADIUS**2
                out[block][near] = self._solve(Z[block][near], means[near], np.ones(near.sum()))
        return out

    def _solve(self, Z: np.ndarray, means: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """Return each query's weighted least-squares prediction, from its mean moments."""
        mean_y, d = means[:, 1], Z.shape[1]
        if not self.degree:
            return mean_y
        mean_z, mean_zy = means[:, 2 : 2 + d], means[:, 2 + d : 2 + 2 * d]
        covariance = np.empty((len(Z), d, d))
        covariance[:, *self._pairs] = covariance[:, *self._pairs[::-1]] = means[:, 2 + 2 * d :]
        diagonal = np.einsum("ijj->ij", covariance)
        # A direction in which the rows are constant holds only rounding error, and gets no slope.
        diagonal += 1e-13 * diagonal + (1e-13 + self.ridge) * widths[:, None] ** 2
        covariance -= mean_z[:, :, None] * mean_z[:, None, :]
        cross_covariance = mean_zy - mean_z * mean_y[:, None]
        slopes = np.linalg.solve(covariance, cross_covariance[..., None])[..., 0]
        # A plane through a few close rows can be arbitrarily steep.
        return np.clip(mean_y + (slopes * (Z - mean_z)).sum(axis=1), *self._limits)


def _compute_window_weights(window: str, squared: np.ndarray) -> np.ndarray:
    """Return the weights at the distances `squared`, which are in squared bandwidths."""
    if window == "gaussian":
        # Only ratios matter, and relative to the nearest row the weights cannot all underflow.
        return np.exp((squared.min(axis=1, keepdims=True) - squared) / 2)
    if window == "epanechnikov":
        return np.maximum(1 - squared, 0)
    base = np.maximum(1 - squared * np.sqrt(squared), 0)
    return base * base * base
