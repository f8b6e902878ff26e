"""The linear family: ridge regression with its penalty from generalized cross-validation (GCV).

Other losses use iteratively reweighted least squares (IRLS), which gives a GLM or a quantile
regression. The resource is the number of columns.
"""

from dataclasses import replace

import numpy as np

from cookoff.families.base import Capability, Cost, Family, Fit, Params, Shape, Task
from cookoff.model.linear import LinearPredictor

# For standardized columns, these range from ordinary least squares to nearly the mean.
_PENALTIES = np.logspace(-6, 5, 23)
# A slope with this t-statistic is significant, even as the largest of thousands.
_MIN_T_STATISTIC = 5.0
# A larger eigendecomposition takes seconds, and cannot be interrupted.
_MAX_COLUMNS = 2000
# IRLS stops once the predictions change by less than this fraction of their standard deviation.
_IRLS_TOLERANCE, _MAX_IRLS_STEPS = 0.02, 12
# On a long table, IRLS starts from a fit on a sample. It then costs about this many ridge fits.
_WARM_START_ROWS, _IRLS_COST_FACTOR = 8000, 4
# The quantile loss is smoothed within this fraction of the mean absolute residual.
_QUANTILE_SMOOTHING = 0.05
# A larger log mean would overflow the weights of the next IRLS step.
_MAX_LOG_MEAN = 30.0
# With this many rows per column, the training error is as good as a validation error.
_AMPLE_ROWS_PER_COLUMN = 100


class LinearFamily(Family):
    name = "linear"
    view = "dense"
    scores_itself = True
    capabilities = frozenset({Capability.ANY_LOSS, Capability.MONOTONE})
    prior_share = 0.01
    resource_name = "columns"

    def portfolio(self, shape: Shape) -> list[Params]:
        return [{"formulas": False, "keys": False, "unskew": False, "target": "plain"}, {}]

    def space(self, shape: Shape) -> Params:
        return {}

    def ladder(self, shape: Shape) -> list[int]:
        # The cost depends on min(rows, columns), so few rows allow many columns. Spectra need that:
        # columns that are uncorrelated with the target cancel the drift of the correlated ones.
        top = min(shape.columns, max(_MAX_COLUMNS, _MAX_COLUMNS**2 // shape.rows))
        return [columns for columns in (200, 600) if 2 * columns < min(shape.rows, top)] + [top]

    def cost(self, shape: Shape, params: Params, resource: int) -> Cost:
        rank = min(shape.rows, resource)
        seconds = shape.rows * (3e-9 * shape.columns + resource * (1e-8 + 5e-11 * rank))
        seconds += 3e-10 * rank**3 + 1e-7 * rank**2 + 3e-4
        seconds *= 1 if params.get("loss", "squared") == "squared" else _IRLS_COST_FACTOR
        is_cross_fitted = resource < shape.columns and 2 * shape.validation_rows > shape.rows
        return Cost((1 + 2 * is_cross_fitted) * seconds, 24 * resource * (shape.rows + rank))

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        rows = task.left_out
        predictions: np.ndarray | None
        # Column selection would leak a row's target into its leave-one-out prediction.
        if rows is not None and resource < task.X.shape[1] and 2 * len(rows) > len(task.y):
            ridge, halves = _fit_ridge(task, resource), np.array_split(rows, 2)
            predictions = np.hstack([_predict_left_out(task, resource, half) for half in halves])
        else:
            ridge = _fit_ridge(task, resource, rows)
            predictions = None if rows is None else _predict_left_out(task, resource, rows, ridge)
        predictor = ridge.build_predictor()
        if task.X_valid is not None:
            predictions = predictor.predict(task.X_valid)
        is_ordinary_ridge = task.loss == "squared" and not task.directions
        return Fit(predictor, predictions, {"alpha": ridge.penalty} if is_ordinary_ridge else {})


def _fit_ridge(task: Task, n_columns: int, held_out: np.ndarray | None = None) -> _GCVRidge:
    if task.loss == "squared":
        return _GCVRidge(task, n_columns, held_out)
    if len(task.y) > 4 * _WARM_START_ROWS:
        sample = _take_rows(task, slice(None, None, len(task.y) // _WARM_START_ROWS))
        fitted = _fit_ridge(sample, n_columns).build_predictor().predict(task.X)
    elif task.loss == "tweedie":
        # A step lowers a log mean by at most 1, so start at the targets, offset to avoid log(0).
        fitted = np.log(task.y + np.mean(task.y == 0) * (task.y.mean() or 1))
    else:
        fitted = np.full(len(task.y), np.quantile(task.y, task.quantile))
    for _ in range(_MAX_IRLS_STEPS):
        ridge = _GCVRidge(_build_irls_task(task, fitted), n_columns, held_out)
        previous, fitted = fitted, ridge.predict_training_rows()
        if np.std(fitted - previous) <= _IRLS_TOLERANCE * np.std(fitted) or task.should_stop():
            break
    return ridge


def _take_rows(task: Task, rows: np.ndarray | slice) -> Task:
    return replace(task, X=task.X[rows], y=task.y[rows], weights=task.weights[rows])


def _build_irls_task(task: Task, fitted: np.ndarray) -> Task:
    """Return the least-squares task whose gradient at `fitted` is that of `task.loss`."""
    if task.loss == "tweedie":
        fitted = fitted.clip(-_MAX_LOG_MEAN, _MAX_LOG_MEAN)
        means = np.exp(fitted)
        y, weights = fitted + task.y / means - 1, means ** (2 - task.power)
    else:
        y, absolute_residuals = task.y, np.abs(task.y - fitted)
        weights = np.where(y > fitted, task.quantile, 1 - task.quantile)
        min_residual = _QUANTILE_SMOOTHING * absolute_residuals.mean() or 1
        weights /= np.maximum(absolute_residuals, min_residual)
    weights *= task.weights
    return replace(task, y=y, weights=weights / weights.mean())


def _predict_left_out(
    task: Task, n_columns: int, rows: np.ndarray, ridge: _GCVRidge | None = None
) -> np.ndarray:
    """Return predictions for the training `rows` that do not depend on their own targets."""
    if task.loss != "quantile" or len(task.y) >= _AMPLE_ROWS_PER_COLUMN * n_columns:
        return (ridge or _fit_ridge(task, n_columns, rows)).predict_left_out(rows)
    # The IRLS weights of a quantile loss leak each row's target, so use cross-validation instead.
    predictions, n_folds = np.empty(len(rows)), min(4, len(rows))
    for fold in range(n_folds):
        valid = rows[fold::n_folds]
        fold_task = _take_rows(task, np.delete(np.arange(len(task.y)), valid))
        predictor = _fit_ridge(fold_task, n_columns).build_predictor()
        predictions[fold::n_folds] = predictor.predict(task.X[valid])
    return predictions


def _compute_principal_axes(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of XᵀX, from the smaller Gram matrix."""
    if len(X) >= X.shape[1]:
        spectrum, axes = np.linalg.eigh(X.T @ X)
        return np.maximum(spectrum, 0), axes
    spectrum, vectors = np.linalg.eigh(X @ X.T)
    is_nonzero = spectrum > 1e-13 * spectrum[-1]  # Smaller values are rounding errors.
    return spectrum[is_nonzero], X.T @ (vectors[:, is_nonzero] / np.sqrt(spectrum[is_nonzero]))


class _GCVRidge:
    """A fit on the `n_columns` columns that covary most with `y` outside the rows `held_out`."""

    def __init__(self, task: Task, n_columns: int, held_out: np.ndarray | None = None) -> None:
        weights = task.weights.copy()
        if held_out is not None and n_columns < task.X.shape[1]:
            weights[held_out] = 0
        scores = np.abs((weights * (task.y - np.average(task.y, weights=weights))) @ task.X)
        self._task, self._columns = task, np.sort(np.argsort(-scores, kind="stable")[:n_columns])

        self._normalized_weights = task.weights / task.weights.sum()
        X, sqrt_weights = task.X[:, self._columns], np.sqrt(task.weights)
        self._min, self._max = X.min(axis=0), X.max(axis=0)
        x_mean, y_mean = self._normalized_weights @ X, self._normalized_weights @ task.y
        X, y = (X - x_mean) * sqrt_weights[:, None], (task.y - y_mean) * sqrt_weights
        self._directions = np.array(task.directions or [0] * task.X.shape[1])[self._columns]
        self._solve(X, y)
        # Fix the slopes that violate their monotonic constraint at 0, the largest violation first.
        while (violations := -self._directions * self._slopes).max() > 0:
            X[:, violations.argmax()] = 0
            self._solve(X, y)
            self._slopes[~X.any(axis=0)] = 0
        self._intercept = y_mean - x_mean @ self._slopes

    def _solve(self, X: np.ndarray, y: np.ndarray) -> None:
        spectrum, axes = _compute_principal_axes(X)
        projected = axes.T @ (X.T @ y)
        inverses = 1 / (spectrum + _PENALTIES[:, None])
        squared_errors = y @ y - (2 * inverses - spectrum * inverses**2) @ projected**2
        residual_dof = np.maximum(len(y) - 2 - 1.2 * inverses @ spectrum, 1e-6)
        gcv_scores = len(y) * np.maximum(squared_errors, 1e-12 * (y @ y)) / residual_dof**2
        is_too_small = min(self._task.min_penalty * len(y), _PENALTIES[-1]) > _PENALTIES
        best = int(np.argmin(np.where(is_too_small, np.inf, gcv_scores)))

        self.penalty = float(_PENALTIES[best])
        self._X, self._y, self._axes, self._inverse = X, y, axes, inverses[best]
        self._slopes = axes @ (self._inverse * projected)
        self._slope_variances = gcv_scores[best] * axes**2 @ (spectrum * self._inverse**2)

    def predict_training_rows(self) -> np.ndarray:
        return self._task.y - (self._y - self._X @ self._slopes) / np.sqrt(self._task.weights)

    def predict_left_out(self, rows: np.ndarray) -> np.ndarray:
        X, task = self._X[rows], self._task
        leverages = (X @ self._axes) ** 2 @ self._inverse + self._normalized_weights[rows]
        residuals = (self._y[rows] - X @ self._slopes) / np.sqrt(task.weights[rows])
        return task.y[rows] - residuals / np.maximum(1 - leverages, 1e-9)

    def build_predictor(self) -> LinearPredictor:
        """Extrapolate significant slopes without limit, and others by one training range.

        Otherwise an extreme value in an uninformative column would dominate the prediction. The
        test omits each column's most extreme row, which may be an outlier. Monotonic columns are
        not extrapolated, since an infinite input is encoded as a value just outside their range.
        """
        squares = np.einsum("ij,ij->j", self._X, self._X)
        trimmed_squares = squares - np.maximum(self._X.max(axis=0), -self._X.min(axis=0)) ** 2
        thresholds = _MIN_T_STATISTIC**2 * self._slope_variances * squares
        is_significant = self._slopes**2 * trimmed_squares > thresholds
        margins = np.where(is_significant, np.inf, self._max - self._min)
        margins[self._directions != 0] = 0
        n_features = self._task.X.shape[1]
        coefficients, limits = np.zeros(n_features + 1), np.zeros((2, n_features))
        coefficients[self._columns], coefficients[-1] = self._slopes, self._intercept
        limits[:, self._columns] = self._min - margins, self._max + margins
        return LinearPredictor(coefficients, limits)
