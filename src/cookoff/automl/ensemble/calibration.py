"""Learn the distribution of the ensemble's residuals from its out-of-fold predictions."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from cookoff.automl.config import FitConfig
from cookoff.automl.data.training_set import TrainingSet
from cookoff.automl.ensemble.importance import select_top_features
from cookoff.automl.ensemble.novelty import estimate_missing_stds, fit_novelty
from cookoff.automl.ensemble.quantile_boosting import fit_quantile_trees
from cookoff.automl.ensemble.selection import EnsembleFit
from cookoff.columns.schema import Schema
from cookoff.machine import resolve_n_jobs
from cookoff.model.intervals import CalibratedIntervals, standardize_bounds
from cookoff.model.quantile_trees import compute_scores, invert_scores
from cookoff.objectives.bounds import Bounds
from cookoff.splits.row_keys import factorize
from cookoff.trees.boosting import fit_proxy_booster
from cookoff.trees.settings import BoostingSettings

_MAX_ROWS = 10_000
_MAX_FEATURES = 24
# Weights are capped at this quantile. A row that stands for many duplicates is still one sample of
# the residual, and must not determine the intervals of all others.
_MAX_WEIGHT_QUANTILE = 0.99
# The minimum or maximum target is a point mass if this many rows, and this fraction, have it.
_POINT_MASS_ROWS, _POINT_MASS_FRACTION = 10, 0.01
# Discrete targets are jittered by this fraction of their spacing. A quantile exactly on a value
# would have all of that value's rows on one side, by chance.
_JITTER_FRACTION = 0.25
# A leave-one-out prediction moves away from its row's target, so the last digits of the prediction
# and of the disagreement leak the residual. Noise of these fractions of the local error hides that.
_NOISE_FRACTIONS = 0.3, 0.1
_ROWS_PER_BIN = 100
# The throughput of two cores, in rows times trees per second.
_TREE_ROWS_PER_SECOND = 6e7
_MIN_TREES, _MIN_TREES_FOR_FOUR_FOLDS, _MAX_TREES = 30, 80, 120
_MIN_TREE_OBSERVATIONS = 50
# The search overfits the validation groups like a model with this many parameters.
_SELECTION_PARAMETERS = 6
# The direction of the next period's drift is unknown. Its standard deviation is this multiple of
# the drift in validation, since the ensemble was selected on those periods.
_FUTURE_DRIFT_FACTOR = 2.0
_DRIFT_TREES = 40
# The candidates for the fraction of an interval's miscoverage that lies below it, equal tails
# first. Another must shorten 90% intervals by a minimum gain, and by more than noise / sqrt(rows).
_LOWER_TAIL_FRACTIONS = np.array([0.5, 0.3, 0.7, 0.1, 0.9])
_MIN_WIDTH_GAIN, _WIDTH_NOISE = 0.04, 2.5


def calibrate_intervals(
    data: TrainingSet,
    schema: Schema | None,
    fit: EnsembleFit,
    config: FitConfig,
    *,
    widens: bool = True,
    groups: np.ndarray | None = None,
) -> CalibratedIntervals:
    """Fit quantile trees to the residuals, and conformalize them on their out-of-fold scores.

    `schema` is the one that encoded `data.X`, if any. With `widens`, rows unlike the training rows
    get wider intervals. `groups` has the group of each row of `data`.
    """
    sample = select_calibration_rows(len(fit.rows))
    rows, point_masses = fit.rows[sample], _find_point_masses(data.y)
    low, high = standardize_bounds(point_masses, data.objective.scaler)
    predictions = np.clip(fit.predictions.reshape(len(fit.rows))[sample], low, high)
    y, weights = data.y_standardized[rows], data.weights[rows]
    weights = np.minimum(weights, np.quantile(weights, _MAX_WEIGHT_QUANTILE, method="lower"))
    residuals, rng = y - predictions, np.random.default_rng(0)
    rmse = float(np.average(residuals**2, weights=weights)) ** 0.5
    features = select_top_features(data, rows, np.abs(residuals), _MAX_FEATURES)
    disagreement = np.broadcast_to(np.ravel(fit.disagreement), len(fit.rows))[sample]
    inputs = np.column_stack([predictions, disagreement, data.X[np.ix_(rows, features)]])
    inputs[:, :2] += _draw_input_noise(predictions, np.abs(residuals), rng)
    # 1 on the upper point mass, -1 on the lower, and otherwise 0.
    side = (y >= high) * 1.0 - (y <= low)
    if (time := data.splitter.time) is not None:
        timed_inputs = np.column_stack([inputs, time[rows]])
        drift = _estimate_drift(data, rows, timed_inputs, residuals, weights)
        residuals += (side == 0) * drift * (rng.normal(0, _FUTURE_DRIFT_FACTOR, len(rows)) - 1)
    n_effective = float(len(rows))
    if groups is not None:
        residuals, n_effective = _inflate_group_residuals(residuals, factorize(groups[rows]))
    # Rows on a point mass are moved beyond it, so that quantiles pass it and are clipped to it.
    mae = float(np.abs(residuals).mean())
    jitter = np.minimum(_JITTER_FRACTION * _compute_spacings(y), mae) * rng.uniform(-1, 1, len(y))
    residuals += np.where(side == 0, jitter, side * mae * rng.random(len(rows)))

    seconds = config.policy.get_calibration_seconds(config.planned_seconds)
    n_folds, n_trees = _choose_fold_and_tree_counts(len(rows), seconds)
    n_trees *= n_effective >= _MIN_TREE_OBSERVATIONS
    fold_ids = data.splitter.make_inner_folds(rows, n_folds).ids
    with ThreadPoolExecutor(min(resolve_n_jobs(config.n_jobs, default=-1), n_folds)) as executor:
        future = executor.submit(fit_novelty, data, schema, rows, rmse) if widens else None
        trees, knots = fit_quantile_trees(inputs, residuals, weights, fold_ids, n_trees, executor)
    novelty, row_scores = future.result() if future else None, compute_scores(residuals, knots)
    scores, levels = _sort_scores(row_scores, weights)

    def predict_residual_quantiles(quantile_levels: list[float] | np.ndarray) -> np.ndarray:
        return invert_scores(np.interp(quantile_levels, levels, scores), knots)

    if novelty is not None and np.isfinite(novelty.missing_codes).any():
        is_missing = novelty.find_missing(data.X[rows])

        def estimate_stds() -> np.ndarray:
            quantiles = predict_residual_quantiles([0.05, 0.5, 0.95])
            return estimate_missing_stds(is_missing, residuals, quantiles)

        # Rows that are widened for a missing value must not widen the others too.
        is_complete = ~is_missing[:, estimate_stds() > 0].any(axis=1)
        if is_complete.mean() >= 0.5:
            scores, levels = _sort_scores(row_scores[is_complete], weights[is_complete])
        novelty = replace(novelty, missing_stds=estimate_stds())
    bound_levels = np.r_[0.1 * _LOWER_TAIL_FRACTIONS, 0.9 + 0.1 * _LOWER_TAIL_FRACTIONS]
    bounds = np.clip(predictions[:, None] + predict_residual_quantiles(bound_levels), low, high)
    lower_tail_fraction = _choose_lower_tail_fraction(bounds, weights, n_effective)
    return CalibratedIntervals(
        trees, features, scores, levels, point_masses, novelty, lower_tail_fraction
    )


def select_calibration_rows(n_validation_rows: int) -> slice:
    return slice(None, None, -(-n_validation_rows // _MAX_ROWS))


def _inflate_group_residuals(residuals: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return `residuals` with their group means enlarged, and their effective sample size."""
    sizes, n_rows = np.bincount(labels), len(residuals)
    means = (np.bincount(labels, residuals) / sizes)[labels]
    n_effective = len(sizes) * (residuals @ residuals) / (means @ means) if means.any() else n_rows
    return residuals + _SELECTION_PARAMETERS / len(sizes) * means, min(n_effective, n_rows)


def _sort_scores(scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted conformity scores, and the quantile level of each."""
    order = np.argsort(scores, kind="stable")
    return scores[order], np.cumsum(weights[order]) / (weights.sum() + weights.mean())


def _choose_lower_tail_fraction(
    bounds: np.ndarray, weights: np.ndarray, n_effective: float
) -> float:
    """`bounds` has each row's lower bounds for `_LOWER_TAIL_FRACTIONS`, then its upper bounds."""
    lower, upper = np.split(np.average(bounds, axis=0, weights=weights), 2)
    widths = upper - lower
    widths[1:] *= 1 + max(_MIN_WIDTH_GAIN, _WIDTH_NOISE / n_effective**0.5)
    return float(_LOWER_TAIL_FRACTIONS[widths.argmin()])


def _estimate_drift(
    data: TrainingSet, rows: np.ndarray, X: np.ndarray, residuals: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the part of each residual that is common to its period, and will not recur."""
    objective = data.objective
    # With another loss or other weights, the metric's intended bias would be mistaken for drift.
    weights = objective.get_loss_weights(data.y[rows], weights)
    settings = BoostingSettings(
        learning_rate=0.2,
        max_depth=3,
        min_samples_leaf=max(30, len(rows) // 50),
        loss="quantile" if "quantile" in objective.training_losses else "squared_error",
        quantile=objective.quantile_level,
    )
    booster = fit_proxy_booster(X, residuals, weights, settings, n_trees=_DRIFT_TREES, max_bins=32)
    return booster.ensemble().predict(X)


def _draw_input_noise(
    predictions: np.ndarray, absolute_errors: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw two columns of noise, in proportion to the mean error of similar predictions."""
    # The bins are noisy too, or each would collect rows with a similar residual.
    n_rows = len(predictions)
    keys = predictions + np.median(absolute_errors) * rng.normal(0, _NOISE_FRACTIONS[0], n_rows)
    bins = np.searchsorted(np.sort(keys)[_ROWS_PER_BIN:-_ROWS_PER_BIN:_ROWS_PER_BIN], keys)
    local_errors = np.bincount(bins, absolute_errors)[bins] / np.bincount(bins)[bins]
    return local_errors[:, None] * rng.normal(0, _NOISE_FRACTIONS, (n_rows, 2))


def _compute_spacings(y: np.ndarray) -> np.ndarray:
    """Return the distance to the nearest other value for a repeated target, and otherwise 0."""
    values, inverse, counts = np.unique(y, return_inverse=True, return_counts=True)
    distances = np.diff(values, prepend=-np.inf, append=np.inf)
    return np.where(counts > 1, np.minimum(distances[:-1], distances[1:]), 0)[inverse]


def _find_point_masses(y: np.ndarray) -> Bounds:
    extremes = float(y.min()), float(y.max())
    min_count = max(_POINT_MASS_ROWS, _POINT_MASS_FRACTION * len(y))
    low, high = (value if np.count_nonzero(y == value) >= min_count else None for value in extremes)
    return low, None if extremes[0] == extremes[1] else high


def _choose_fold_and_tree_counts(n_rows: int, seconds: float) -> tuple[int, int]:
    """Return the folds, and the trees per fold, that fit into `seconds` at a nominal speed."""
    n_trees = int(seconds * _TREE_ROWS_PER_SECOND / n_rows)
    n_folds = 4 if n_trees >= 4 * _MIN_TREES_FOR_FOUR_FOLDS else 2
    return n_folds, min(max(n_trees // n_folds, _MIN_TREES), _MAX_TREES)
