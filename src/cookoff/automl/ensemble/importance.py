"""Fast estimates of which features affect the target, and by how much."""

import numpy as np

from cookoff.automl.data.training_set import TrainingSet
from cookoff.features.ridge import solve_ridge
from cookoff.features.target_encoding import fit_target_encoding
from cookoff.trees.boosting import fit_proxy_booster
from cookoff.trees.settings import BoostingSettings

# These limit the work to milliseconds, for a table of any size.
_MAX_SCREENING_CELLS, _MIN_SCREENING_ROWS = 500_000, 100
_MAX_FEATURES = 32
_MAX_PROXY_ROWS, _PROXY_TREES = 3000, 30
# Column subsampling shares the gain among redundant features.
_PROXY = BoostingSettings(learning_rate=0.25, max_depth=4, min_samples_leaf=5, max_features=0.8)
# A feature is uninformative unless its gain is this multiple of the best shadow (noise) feature's.
_MIN_GAIN_RATIO, _N_SHADOW_FEATURES = 2.0, 6
# Not reached by chance, even by the best of thousands of columns, given this many extra rows.
_MIN_F_STATISTIC, _MIN_EXTRA_ROWS = 30.0, 10


def estimate_importances(
    data: TrainingSet, rows: np.ndarray, validation_rmse: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the informative features, and the standard deviation of the target due to each.

    Two proxy models on `rows`, a sample in random order, replace the ensemble. Querying that would
    take one prediction per feature and row.
    """
    y = data.y_standardized[rows]
    y_winsorized = np.clip(y, *np.quantile(y, [0.005, 0.995]))
    features = select_top_features(data, rows, y_winsorized, _MAX_FEATURES)
    X = data.X[np.ix_(rows[:_MAX_PROXY_ROWS], features)]
    if len(categorical := np.flatnonzero(data.n_categories[features] > 2)):
        inner_folds, weights = data.splitter.make_inner_folds(rows, 4), np.ones(len(rows))
        for index in categorical:
            n_categories = data.n_categories[features[index]]
            codes = np.nan_to_num(data.X[rows, features[index]], nan=n_categories).astype(np.int64)
            means = fit_target_encoding(codes, n_categories + 1, y_winsorized, weights, inner_folds)
            X[:, index] = means[1][: len(X)]

    variances = _estimate_boosted_variances(X, y_winsorized[: len(X)], y.var() - validation_rmse**2)
    variances = np.maximum(variances, _estimate_linear_variances(X, y[: len(X)]))
    return features[variances > 0], np.sqrt(variances[variances > 0])


def _estimate_boosted_variances(
    X: np.ndarray, y: np.ndarray, ensemble_variance: float
) -> np.ndarray:
    """Divide the explained variance among the columns, by their gains in a proxy booster."""
    shadows = np.random.default_rng(0).random((len(X), _N_SHADOW_FEATURES))
    booster = fit_proxy_booster(
        np.hstack([X, shadows]), y, None, _PROXY, n_trees=_PROXY_TREES, max_bins=32
    )
    gains, shadow_gains = np.split(booster.compute_feature_gains(), [X.shape[1]])
    gains[gains <= _MIN_GAIN_RATIO * shadow_gains.max()] = 0
    # A shrunken step realizes rate * (2 - rate) of its gain. The ensemble often explains more, but
    # under a trend that it cannot extrapolate, its error hides the features' effects.
    rate = _PROXY.learning_rate
    explained_variance = max(rate * (2 - rate) * gains.sum() / len(X), ensemble_variance)
    return explained_variance * gains / (gains.sum() or 1)


def _estimate_linear_variances(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the variance that least squares loses without each column, where that is significant.

    With little noise, this finds effects that are far too small for a few trees.
    """
    n_rows, n_columns = X.shape
    if n_rows < 2 * n_columns + _MIN_EXTRA_ROWS:
        return np.zeros(n_columns)
    X, y = _center_columns(X.copy()), y - y.mean()
    X /= np.linalg.norm(X, axis=0) + 1e-300
    ridge = solve_ridge(X, y, 1e-9)  # The penalty allows collinear columns.
    noise_variance = np.sum((y - X @ ridge.coefficients) ** 2) / (n_rows - n_columns - 1)
    squares = ridge.coefficients**2 / np.diag(ridge.covariance)
    return np.where(squares > _MIN_F_STATISTIC * noise_variance, squares / n_rows, 0)


def select_top_features(
    data: TrainingSet, rows: np.ndarray, y: np.ndarray, count: int
) -> np.ndarray:
    """Return the `count` features that individually explain most of `y`, a value per row."""
    n_features, n_categories = data.X.shape[1], data.n_categories
    if n_features <= count:
        return np.arange(n_features, dtype=np.int64)
    step = -(-len(rows) * n_features // _MAX_SCREENING_CELLS)
    step = min(step, len(rows) // _MIN_SCREENING_ROWS) or 1
    X, y = data.X[rows[::step]], y[::step] - y[::step].mean()
    scores, is_category = np.empty(n_features), n_categories > 2
    scores[is_category] = _score_categorical(X[:, is_category], n_categories[is_category], y)
    scores[~is_category] = _score_numeric(X[:, ~is_category], y)
    return np.sort(np.argsort(-scores, kind="stable")[:count]).astype(np.int64)


def _score_numeric(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the sum of squares that each column, or its absolute deviation, explains."""
    X = _center_columns(X)
    squares = np.einsum("ij,ij->j", X, X) + 1e-300
    return np.maximum((y @ X) ** 2, (y @ np.abs(X)) ** 2) / squares


def _score_categorical(codes: np.ndarray, n_categories: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the sum of squares that each column's category means explain beyond chance."""
    offsets = np.cumsum(n_categories) - n_categories
    keys = (np.nan_to_num(codes).astype(np.int64) + offsets).ravel()
    counts = np.bincount(keys, minlength=n_categories.sum())
    sums = np.bincount(keys, np.repeat(y, len(n_categories)), n_categories.sum())
    excess = sums**2 / np.maximum(counts, 1) - y.var() * (counts > 0)
    # Add back two degrees of freedom: the overall mean's, and the one that `_score_numeric` keeps.
    return np.add.reduceat(excess, offsets) + 2 * y.var()


def _center_columns(X: np.ndarray) -> np.ndarray:
    """Scale and center `X` in place, and impute missing values with the mean."""
    is_missing = np.isnan(X)
    X[is_missing] = 0
    X /= np.abs(X).max(axis=0) + 1e-300  # Keeps the squares finite.
    X -= X.sum(axis=0) / np.maximum(len(X) - is_missing.sum(axis=0), 1)
    X[is_missing] = 0
    return X
