"""Dense ridge regression, and a small additive model that is fitted with it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_KNOT_QUANTILES = np.linspace(0, 1, 13)
# The additive model has few coefficients, so a sample of rows determines them.
_SELECTION_ROWS, _FITTING_ROWS = 4000, 16_000
_MIN_R2 = 0.005
_MAX_COEFFICIENTS = 200
# In rows. It resolves collinear columns, and shrinks a category that has one or two rows.
_PENALTY = 0.1


class RidgeSolution(NamedTuple):
    coefficients: np.ndarray
    #: XᵀWX + penalty · I
    gram: np.ndarray

    @property
    def covariance(self) -> np.ndarray:
        """The posterior covariance of the coefficients, if the weights are precisions."""
        return np.linalg.inv(self.gram)


def solve_ridge(
    X: np.ndarray, y: np.ndarray, penalty: float, sample_weight: np.ndarray | None = None
) -> RidgeSolution:
    """Solve the normal equations of a ridge regression without an intercept."""
    weighted = X.T if sample_weight is None else X.T * sample_weight
    gram = weighted @ X + penalty * np.eye(X.shape[1])
    return RidgeSolution(np.linalg.solve(gram, weighted @ y), gram)


def fit_additive_model(
    X: np.ndarray,
    n_categories: np.ndarray,
    columns: Sequence[int],
    y: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return the fitted values of a centered `y`, from the most informative of `columns`.

    A number gets a linear spline with knots at its quantiles, and a category one value per code.
    """
    weighted_rows = np.flatnonzero(weights)
    sample, rows = (
        weighted_rows[:: -(-len(weighted_rows) // size)]
        for size in (_SELECTION_ROWS, _FITTING_ROWS)
    )
    knots = {j: _choose_knots(X[sample, j], n_categories[j]) for j in columns}
    r2 = {
        j: _estimate_r2(locate_in_knots(X[sample, j], knots[j]), y[sample], weights[sample])
        for j in columns
    }
    ranked = sorted((j for j in columns if r2[j] > _MIN_R2), key=lambda j: -r2[j])
    ends = np.cumsum([len(knots[j]) + 1 for j in ranked], dtype=np.int64)
    selected = ranked[: int(sum(ends <= _MAX_COEFFICIENTS))]
    if not selected:
        return np.zeros(len(y))
    positions = [locate_in_knots(X[:, j], knots[j]) for j in selected]

    # A row's weight is divided between the adjacent knots. The last coefficient is padding.
    starts, sqrt_weights = [0, *ends[: len(selected)]], np.sqrt(weights[rows])
    design, design_rows = np.zeros((len(rows), starts[-1] + 1)), np.arange(len(rows))
    for position, start in zip(positions, starts, strict=False):
        lower, fraction = np.divmod(start + position[rows], 1)
        design[design_rows, lower.astype(np.int64)] += (1 - fraction) * sqrt_weights
        design[design_rows, lower.astype(np.int64) + 1] += fraction * sqrt_weights
    coefficients = solve_ridge(design, y[rows] * sqrt_weights, _PENALTY).coefficients
    slopes, fitted = np.diff(coefficients), np.zeros(len(y))
    for position, start in zip(positions, starts, strict=False):
        lower = position.astype(np.int64)
        fitted += coefficients[start:][lower] + (position - lower) * slopes[start:][lower]
    return fitted


def locate_in_knots(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the fractional index of each value among `knots`, and `len(knots)` for NaN."""
    return np.where(np.isnan(values), len(knots), np.interp(values, knots, range(len(knots))))


def _choose_knots(values: np.ndarray, n_categories: int) -> np.ndarray:
    if n_categories or not len(present := np.sort(values[~np.isnan(values)])):
        return np.arange(max(n_categories, 1))
    return np.unique(present[(_KNOT_QUANTILES * (len(present) - 1)).astype(np.int64)])


def _estimate_r2(positions: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """Return the R² of the means at the nearest knots, less its expectation under chance."""
    nearest, weighted = np.rint(positions).astype(np.int64), y * weights
    sums, counts = np.bincount(nearest, weighted), np.bincount(nearest, weights)
    is_present = counts > 0
    r2 = np.sum(sums[is_present] ** 2 / counts[is_present]) / (weighted @ y or 1.0)
    return float(r2 - is_present.sum() / len(y))
