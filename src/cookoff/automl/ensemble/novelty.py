"""Record the training range of each informative feature, so that intervals can widen beyond it."""

from statistics import NormalDist

import numpy as np

from cookoff.automl.data.training_set import TrainingSet
from cookoff.automl.ensemble.importance import estimate_importances
from cookoff.columns.schema import Schema
from cookoff.model.novelty import NoveltyModel, compute_category_keys, match_codes

_SAMPLE_ROWS = 10_000
# Fewer validation rows with a missing value cannot calibrate a 90% interval for it.
_MIN_MISSING_ROWS = 10
# Validation covers a row's missing values if their variance is below this quantile of its rows'.
_COVERED_MISSING_QUANTILE = 0.995
# A model does worse on a new value than one fitted without the feature, and nonlinear effects and
# interactions locally exceed their average.
_SAFETY_FACTOR = 1.25


def fit_novelty(
    data: TrainingSet, schema: Schema | None, validation_rows: np.ndarray, validation_rmse: float
) -> NoveltyModel | None:
    """Return None if no feature is informative. `missing_stds` is left at 0."""
    n_rows = len(data.y)
    rows = np.random.default_rng(0).choice(n_rows, min(n_rows, _SAMPLE_ROWS), replace=False)
    features, importances = estimate_importances(data, rows, validation_rmse)
    if not len(features):
        return None
    importances, values = _SAFETY_FACTOR * importances, data.X[np.ix_(rows, features)]

    low, high = _compute_range(values)
    magnitudes = np.maximum(np.abs(low), np.abs(high)) + 1e-300  # Keeps the squares finite.
    stds = np.nanstd(values / magnitudes, axis=0) * magnitudes
    has_slope = (data.n_categories[features] == 0) & (stds > 1e-300)
    slopes = np.divide(importances, stds, out=np.zeros(len(features)), where=has_slope)
    # If validation rows lay outside their training range, as later dates do, the residuals already
    # include that extrapolation: uniformly, up to twice its mean. It also bounds the slope.
    below, above = _measure_extrapolation(data, rows, features, values)
    slopes = np.minimum(slopes, validation_rmse / np.maximum(below + above, 1e-290))

    indicators, codes = features.copy(), np.full(len(features), np.inf)
    if schema is not None:
        for index, feature in enumerate(features.tolist()):
            indicators[index], codes[index] = schema.get_missing_indicator(feature)
        codes[np.isnan(codes)] = np.inf
    indicator_values = data.X[np.ix_(validation_rows, indicators)]
    missing_codes = np.where(data.n_categories[indicators] == 0, -1, codes)
    is_calibrated = match_codes(indicator_values, missing_codes).sum(axis=0) >= _MIN_MISSING_ROWS
    has_missing = is_calibrated & (missing_codes < 0)
    missing_variances = (np.isnan(indicator_values) & has_missing) @ importances**2
    return NoveltyModel(
        features=features,
        importances=importances,
        low=low - 2 * below,
        high=high + 2 * above,
        slopes=slopes,
        indicator_features=indicators,
        unknown_codes=np.where(is_calibrated, np.inf, codes),
        has_missing=has_missing,
        max_missing_variance=np.array(np.quantile(missing_variances, _COVERED_MISSING_QUANTILE)),
        untrained_category_keys=_find_untrained_categories(data, features),
        missing_codes=np.where(is_calibrated, missing_codes, np.inf),
        missing_stds=np.zeros(len(features)),
    )


def estimate_missing_stds(
    is_missing: np.ndarray, residuals: np.ndarray, quantiles: np.ndarray
) -> np.ndarray:
    """Return for each feature the extra standard deviation that covers 90% of its missing rows.

    `quantiles` has each row's predicted 0.05, 0.5 and 0.95 quantiles of `residuals`. The trees
    behind them need about a hundred rows to learn that a missing value matters.
    """
    lower, median, upper = quantiles.T
    limits = np.where(residuals < median, lower, upper)
    shortfalls = np.sqrt(np.maximum((residuals - median) ** 2 - (limits - median) ** 2, 0))
    half_widths = [
        np.quantile(shortfalls[mask], 0.9, method="weibull") if mask.any() else 0.0
        for mask in is_missing.T
    ]
    return np.array(half_widths) / NormalDist().inv_cdf(0.95)


def _compute_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's minimum and maximum, which are NaN only if all its values are."""
    return np.fmin.reduce(values, initial=np.nan), np.fmax.reduce(values, initial=np.nan)


def _measure_extrapolation(
    data: TrainingSet, rows: np.ndarray, features: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean distance of a fold's validation rows below and above its training range."""
    if data.splitter.is_independent:
        return np.zeros(len(features)), np.zeros(len(features))
    train, valid = data.folds[0]
    is_training = np.zeros(len(data.y), np.bool_)
    is_training[train] = True
    low, high = _compute_range(values[is_training[rows]])
    X_valid = data.X[np.ix_(valid[:: -(-len(valid) // _SAMPLE_ROWS)], features)]
    return np.fmax(low - X_valid, 0).mean(axis=0), np.fmax(X_valid - high, 0).mean(axis=0)


def _find_untrained_categories(data: TrainingSet, features: np.ndarray) -> np.ndarray:
    """Find the categories that occur only in rows without a target, or outside the sample."""
    keys = [np.empty(0, np.int64)]
    for index in np.flatnonzero(data.n_categories[features]).tolist():
        codes, n_categories = data.X[:, features[index]], data.n_categories[features[index]]
        # The first rows usually contain every category, which saves a pass over the table.
        for part in (codes[:_SAMPLE_ROWS], codes):
            counts = np.bincount(part[~np.isnan(part)].astype(np.int64), minlength=n_categories)
            if counts.all():
                break
        keys.append(compute_category_keys(np.flatnonzero(counts == 0), index, len(features)))
    return np.sort(np.concatenate(keys))
