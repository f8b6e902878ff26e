"""Target encoding: of one category by its shrunk means, and of several large ones jointly.

The mean target of a customer's few rows is confounded by the products and amounts in those rows.
The joint encoding removes that by backfitting, which converges to a ridge regression on the one-hot
columns. Training rows get cross-fitted values, so that none sees its own target.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cookoff.splits.splitter import InnerFolds

#: With fewer categories, each has so many rows that the confounding averages out.
MIN_JOINT_CATEGORIES = 100

# One row barely moves the mean of a category this large. It is not cross-fitted, so that it has one
# exact value that trees can isolate.
_EXACT_MIN_ROWS, _EXACT_MIN_FRACTION = 30, 1 / 64
_MIN_SMOOTHING, _MAX_SMOOTHING = 1.0, 100.0
# Crossed categories converge in three sweeps. Nested ones never quite do, and need not.
_SWEEPS = 4
# A covariate that correlates with a category first absorbs part of its effect, and each refit
# returns some of that.
_COVARIATE_REFITS = 2
# The reduction of held-out squared error that the joint encoding needs over the means, and that
# subtracting the covariates needs again, since trees use what a mean says about those.
_MIN_JOINT_GAIN, _MIN_COVARIATE_GAIN = 0.02, 0.2
_MIN_STANDARD_ERRORS = 2.0
_MIN_HELD_OUT_ROWS = 50


class TargetEncoding(NamedTuple):
    #: By code, for new rows. Centered on the mean of the target.
    coefficients: np.ndarray
    #: By training row.
    cross_fitted: np.ndarray


def fit_target_encoding(
    codes: np.ndarray, n_codes: int, y: np.ndarray, weights: np.ndarray, folds: InnerFolds
) -> TargetEncoding:
    """Encode each code by its mean of the centered `y`, shrunk toward 0."""
    weights = weights / weights.mean()
    centered = y - np.average(y, weights=weights)
    weighted = centered * weights
    sums: np.ndarray = np.bincount(codes, weighted, n_codes)
    counts: np.ndarray = np.bincount(codes, weights, n_codes)
    smoothing = _estimate_smoothing(sums, counts, float(weighted @ centered))
    means = sums / (counts + smoothing)

    is_exact = folds.is_independent & (counts >= max(_EXACT_MIN_ROWS, _EXACT_MIN_FRACTION * len(y)))
    if is_exact[counts > 0].all():
        return TargetEncoding(means, means[codes])

    # Updating the sums takes one pass over the rows, where `folds.cross_fit` takes one per fold.
    values = np.empty(len(y))
    if folds.is_ordered:
        sums, counts = np.zeros(n_codes), np.zeros(n_codes)
    for rows in folds.rows:
        fold_codes = codes[rows]
        fold_sums = np.bincount(fold_codes, weighted[rows], n_codes)
        fold_counts = np.bincount(fold_codes, weights[rows], n_codes)
        if folds.is_ordered:
            values[rows] = (sums / (counts + smoothing))[fold_codes]
            sums, counts = sums + fold_sums, counts + fold_counts
        else:
            out_of_fold_means = (sums - fold_sums) / (counts - fold_counts + smoothing)
            values[rows] = np.where(is_exact, means, out_of_fold_means)[fold_codes]
    return TargetEncoding(means, values)


def _estimate_smoothing(sums: np.ndarray, counts: np.ndarray, sum_of_squares: float) -> float:
    """Return the variance within categories over that between them, by one-way ANOVA."""
    is_present = counts > 0
    n_present, n_rows = int(is_present.sum()), counts.sum()
    explained = float(np.sum(sums[is_present] ** 2 / counts[is_present]))
    within = (sum_of_squares - explained) / max(n_rows - n_present, 1.0)
    between = (explained - (n_present - 1) * within) / max(n_rows - counts @ counts / n_rows, 1.0)
    if between > 0:
        return float(np.clip(within / between, _MIN_SMOOTHING, _MAX_SMOOTHING))
    return _MAX_SMOOTHING


def fit_joint_encodings(
    codes: Sequence[np.ndarray],
    n_codes: Sequence[int],
    y: np.ndarray,
    weights: np.ndarray,
    folds: InnerFolds,
    fit_covariates: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> list[TargetEncoding]:
    """Return an encoding for each of `codes`, or none if `fit_target_encoding` does as well.

    `fit_covariates(y, weights)` returns the fitted values of the table's other columns. It has so
    few coefficients that, like the mean of `y`, it is not cross-fitted.
    """
    if len(folds.rows) < 2 or len(held_out := folds.rows[-1]) < _MIN_HELD_OUT_ROWS:
        return []
    weights = weights / weights.mean()
    y = y - np.average(y, weights=weights)
    selection = _select_smoothing(codes, n_codes, y, weights, held_out, fit_covariates)
    if selection is None:
        return []
    smoothing, offsets = selection
    for _ in range(_COVARIATE_REFITS if offsets.any() else 0):
        effects = _backfit(codes, n_codes, y - offsets, weights, smoothing)
        offsets = fit_covariates(y - sum(map(np.take, effects, codes, strict=True)), weights)
    y = y - offsets

    def fit_predict(is_training: np.ndarray, rows: np.ndarray) -> np.ndarray:
        # Each fit starts from zero, since a warm start would leak the held-out targets.
        effects = _backfit(codes, n_codes, y, weights * is_training, smoothing)
        return _look_up_effects(effects, codes, rows).T

    coefficients = _backfit(codes, n_codes, y, weights, smoothing)
    return list(map(TargetEncoding, coefficients, folds.cross_fit(fit_predict).T, strict=True))


def _backfit(
    codes: Sequence[np.ndarray],
    n_codes: Sequence[int],
    y: np.ndarray,
    weights: np.ndarray,
    smoothing: np.ndarray,
) -> list[np.ndarray]:
    counts = [np.bincount(column, weights, n) for column, n in zip(codes, n_codes, strict=True)]
    effects = [np.zeros(n) for n in n_codes]
    residuals = y * weights
    for _ in range(_SWEEPS):
        for column, count, effect, penalty in zip(codes, counts, effects, smoothing, strict=True):
            sums = np.bincount(column, residuals, len(effect))
            step = (sums - penalty * effect) / (count + penalty)
            effect += step
            residuals -= step[column] * weights
    return effects


def _look_up_effects(
    effects: Sequence[np.ndarray], codes: Sequence[np.ndarray], rows: np.ndarray
) -> np.ndarray:
    """Return an array of shape (len(codes), len(rows))."""
    return np.array([effect[column[rows]] for effect, column in zip(effects, codes, strict=True)])


def _select_smoothing(
    codes: Sequence[np.ndarray],
    n_codes: Sequence[int],
    y: np.ndarray,
    weights: np.ndarray,
    held_out: np.ndarray,
    fit_covariates: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each category's penalty and the offsets of `y`, if the `held_out` rows show a gain."""
    training_weights = weights.copy()
    training_weights[held_out] = 0
    offsets, sqrt_weights = fit_covariates(y, training_weights), np.sqrt(weights[held_out])

    def compute_errors(*columns: np.ndarray) -> np.ndarray:
        """Return the squared errors of the best linear combination, which any model can find."""
        X = np.column_stack([np.ones(len(held_out)), *columns]) * sqrt_weights[:, None]
        target = y[held_out] * sqrt_weights
        return (target - X @ np.linalg.lstsq(X, target, rcond=None)[0]) ** 2

    def fit(target: np.ndarray, *covariates: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the separate and the joint encodings of the held-out rows, and the penalties."""
        weighted, means, smoothing = target * training_weights, [], np.empty(len(codes))
        for index, (column, n) in enumerate(zip(codes, n_codes, strict=True)):
            sums, counts = (
                np.bincount(column, weighted, n),
                np.bincount(column, training_weights, n),
            )
            smoothing[index] = _estimate_smoothing(sums, counts, float(weighted @ target))
            means.append(sums / (counts + smoothing[index]))
        effects = _backfit(codes, n_codes, target, training_weights, smoothing)
        separate, joint = (_look_up_effects(each, codes, held_out) for each in (means, effects))
        # A penalty is proportional to the noise, of which the other categories now explain a part.
        errors = np.array([compute_errors(column, *covariates).mean() for column in separate])
        noise_ratios = compute_errors(*joint, *covariates).mean() / (errors + np.finfo(float).tiny)
        return separate, joint, smoothing * np.clip(noise_ratios, 0.1, 1)

    separate, joint, smoothing = fit(y)
    if (covariate := offsets[held_out]).any():
        _, adjusted, adjusted_smoothing = fit(y - offsets, covariate)
        before, after = compute_errors(*joint, covariate), compute_errors(*adjusted, covariate)
        if _is_improvement(before, after, _MIN_COVARIATE_GAIN):
            return adjusted_smoothing, offsets
    if _is_improvement(compute_errors(*separate), compute_errors(*joint), _MIN_JOINT_GAIN):
        return smoothing, np.zeros(len(y))
    return None


def _is_improvement(before: np.ndarray, after: np.ndarray, min_fraction: float) -> bool:
    noise = _MIN_STANDARD_ERRORS * np.std(before - after) / np.sqrt(len(before))
    return bool(np.mean(before - after) > max(min_fraction * before.mean(), noise))
