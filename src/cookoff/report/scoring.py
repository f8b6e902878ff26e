"""Weighted errors of predictions, their confidence intervals, and comparisons with baselines."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import structs

from cookoff.objectives.metrics import (
    MAE,
    RMSE,
    Metric,
    MetricKind,
    compute_coverage,
    compute_r2,
    compute_weighted_quantile,
)
from cookoff.objectives.registry import list_report_metrics
from cookoff.report import summary
from cookoff.report.predictions import Baseline, Predictions

CONFIDENCE_LEVEL = 0.95
_MIN_CLUSTERS = 5
# Clusters are pooled into at most this many, so that the bootstrap's cost is bounded.
_MAX_CLUSTERS = 400
_RESAMPLE_COUNT = 1000


def evaluate_predictions(
    metric: Metric,
    actual: np.ndarray,
    predicted: np.ndarray,
    weights: np.ndarray,
    baselines: Mapping[str, Baseline],
    sampled_from: int,
    clusters: np.ndarray | None = None,
) -> summary.Evaluation:
    """Score `predicted` and `baselines`. Without `clusters`, the differences are not tested."""
    baseline_scores, comparisons = {}, {}
    for name, baseline in baselines.items():
        if (mask := np.isfinite(baseline.predicted)).any():
            baseline = baseline._replace(predicted=baseline.predicted[mask])
            y, w, c = actual[mask], weights[mask], None if clusters is None else clusters[mask]
            baseline_scores[name] = compute_scores(metric, y, baseline.predicted, w)
            comparisons[name] = compare_with_baseline(metric, y, predicted[mask], baseline, w, c)
    quantiles = compute_weighted_quantile(np.abs(predicted - actual), [0.5, 0.9], weights)
    relative = compute_relative_error(MAE(actual, predicted, weights), actual, weights)
    fraction_at_or_below = calibration = None
    if metric.kind is MetricKind.QUANTILE:
        fraction_at_or_below = float(np.average(actual <= predicted, weights=weights))
    elif metric.kind is MetricKind.DEVIANCE:
        calibration = _measure_calibration(metric, actual, predicted, weights)
    return summary.Evaluation(
        scores=compute_scores(metric, actual, predicted, weights),
        typical=summary.TypicalErrors(relative, *quantiles),
        rows=len(actual),
        weighted=bool(np.ptp(weights) > 0),
        baselines=baseline_scores,
        comparisons=comparisons,
        empty_baselines=[name for name in baselines if name not in baseline_scores],
        fraction_at_or_below=fraction_at_or_below,
        calibration=calibration,
        sampled_from=sampled_from,
    )


def evaluate_holdout(predictions: Predictions, metric: Metric) -> summary.HoldoutEvaluation:
    rows = predictions.rows
    arrays = rows.actual, predictions.predicted, rows.weights
    evaluation = evaluate_predictions(
        metric, *arrays, predictions.baselines, rows.n_usable, rows.clusters
    )
    by_group_match = None
    if (is_known := predictions.is_known_group) is not None and is_known.any():
        by_group_match = {
            name: score_segment(predictions, np.flatnonzero(mask), metric)
            for name, mask in (("new", ~is_known), ("known", is_known))
            if mask.any()
        }
    return summary.HoldoutEvaluation(
        **structs.asdict(evaluation),
        rows_without_target=rows.n_without_target,
        groups=None if rows.groups is None else len(np.unique(rows.groups)),
        confidence={
            each.name: compute_confidence_interval(each, *arrays, rows.clusters)
            for each in list_report_metrics(metric)
        },
        intervals=[
            summary.IntervalCoverage(
                coverage,
                compute_coverage(rows.actual, bounds, rows.weights),
                MAE(bounds[:, 0], bounds[:, 1], rows.weights),
            )
            for coverage, bounds in predictions.intervals.items()
        ],
        by_group_match=by_group_match,
    )


def score_segment(
    predictions: Predictions, indices: np.ndarray, metric: Metric
) -> summary.SegmentScores:
    actual, weights = predictions.rows.actual[indices], predictions.rows.weights[indices]
    predicted = predictions.predicted[indices]
    bounds = predictions.intervals.get(summary.DEFAULT_COVERAGE)
    return summary.SegmentScores(
        rows=len(indices),
        errors={m.name: m(actual, predicted, weights) for m in list_report_metrics(metric)},
        bias=np.average(predicted - actual, weights=weights),
        coverage=None if bounds is None else compute_coverage(actual, bounds[indices], weights),
    )


def compute_scores(
    metric: Metric, actual: np.ndarray, predicted: np.ndarray, weights: np.ndarray
) -> summary.Scores:
    errors = {each.name: each(actual, predicted, weights) for each in list_report_metrics(metric)}
    std = RMSE(actual, np.average(actual, weights=weights), weights)
    return {**errors, "r2": compute_r2(errors["rmse"], std) if np.ptp(actual) > 0 else None}


def compute_relative_error(error: float, actual: np.ndarray, weights: np.ndarray) -> float | None:
    """Return `error` over the mean target. With negative targets that mean is not a scale."""
    mean = float(np.average(actual, weights=weights))
    return error / mean if actual.min() >= 0 and mean > 0 else None


def _measure_calibration(
    metric: Metric, actual: np.ndarray, predicted: np.ndarray, weights: np.ndarray
) -> summary.Calibration:
    def compute_means(rows: np.ndarray) -> Any:
        return np.average([actual[rows], predicted[rows]], axis=1, weights=weights[rows])

    order = np.argsort(predicted, kind="stable")
    mean_actual, mean_predicted = compute_means(order)
    null_deviance = metric(actual, np.full(len(actual), mean_actual), weights)
    explained = 1 - metric(actual, predicted, weights) / null_deviance if np.ptp(actual) else None
    deciles = (10 * (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()).astype(int)
    decile_means = [
        summary.DecileMeans(decile + 1, *compute_means(order[deciles == decile]))
        for decile in np.unique(deciles)
    ]
    return summary.Calibration(explained, mean_actual, mean_predicted, decile_means)


def compare_with_baseline(
    metric: Metric,
    actual: np.ndarray,
    predicted: np.ndarray,
    baseline: Baseline,
    weights: np.ndarray,
    clusters: np.ndarray | None,
) -> summary.Comparison:
    """Compare the two errors on the same rows and, given `clusters`, test the difference.

    The bootstrap is paired, so the difficulty of a row for both predictors cancels out.
    """
    both = np.vstack([predicted, baseline.predicted])
    error, baseline_error = (metric(actual, values, weights) for values in both)
    change = error / baseline_error - 1 if baseline_error else None if error else 0.0
    confidence = verdict = None
    if clusters is not None:
        losses = metric.compute_scaled_losses(actual, both)[0] * (weights / weights.max())
        if (ratios := _bootstrap_ratio(losses[0], losses[1], clusters)) is not None:
            low, high = confidence = (ratios ** (1 / metric.power) - 1).tolist()
            verdict = summary.Verdict("better" if high < 0 else "worse" if low > 0 else "unclear")
    return summary.Comparison(
        baseline.is_user_defined, len(actual), error, change, confidence, verdict
    )


def compute_confidence_interval(
    metric: Metric,
    actual: np.ndarray,
    predicted: np.ndarray,
    weights: np.ndarray,
    clusters: np.ndarray | None = None,
) -> list[float] | None:
    """Return the confidence interval of the error, or None with too few rows or `clusters`."""
    losses, scale = metric.compute_scaled_losses(actual, predicted)
    clusters = np.arange(len(losses)) if clusters is None else clusters
    weights = weights / weights.max()
    ratios = _bootstrap_ratio(weights * losses, weights, clusters)
    if ratios is None or not np.isfinite(bounds := scale * ratios ** (1 / metric.power)).all():
        return None
    return bounds.tolist()


def _bootstrap_ratio(
    numerators: np.ndarray, denominators: np.ndarray, clusters: np.ndarray
) -> np.ndarray | None:
    """Return the confidence interval of `sum(numerators) / sum(denominators)`.

    Losses are skewed, so a symmetric interval would be too low too often. This is a studentized
    bootstrap of the log ratio, which resamples whole clusters.
    """
    clusters = np.unique(clusters, return_inverse=True)[1]
    if clusters.max() + 1 < _MIN_CLUSTERS:
        return None
    clusters = np.random.default_rng(0).permutation(clusters.max() + 1)[clusters] % _MAX_CLUSTERS
    a, b = np.bincount(clusters, numerators), np.bincount(clusters, denominators)
    if not b.any():
        return np.full(2, np.inf if a.any() else 1.0)
    if not a.any():
        return np.zeros(2)
    ratio, a, b = a.sum() / b.sum(), a / a.sum(), b / b.sum()
    # Five sums give each resample's log ratio and its delta-method standard error.
    moments = np.column_stack([a, b, a**2, a * b, b**2])
    sum_a, sum_b, sum_aa, sum_ab, sum_bb = (_draw_resample_counts(len(a)) @ moments).T
    with np.errstate(all="ignore"):
        std_errors = np.sqrt(sum_aa / sum_a**2 - 2 * sum_ab / (sum_a * sum_b) + sum_bb / sum_b**2)
        pivots = np.log(sum_a / sum_b) / std_errors
        pivots = np.append(pivots[np.isfinite(pivots)], 0)
        tails = np.quantile(pivots, [(1 + CONFIDENCE_LEVEL) / 2, (1 - CONFIDENCE_LEVEL) / 2])
        return ratio * np.exp(-tails * np.linalg.norm(a - b))


@lru_cache(maxsize=1)
def _draw_resample_counts(n_clusters: int) -> np.ndarray:
    """Return how often each resample draws each cluster, with shape (resamples, `n_clusters`)."""
    draws = np.random.default_rng(1).integers(n_clusters, size=(_RESAMPLE_COUNT, n_clusters))
    cells = draws + n_clusters * np.arange(_RESAMPLE_COUNT)[:, None]
    return np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape).astype(float)


def compute_error_increase(
    metric: Metric, actual: np.ndarray, before: np.ndarray, after: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Return the error of `after` minus that of `before`, and its standard error.

    `after` has shape (repeats, n).
    """
    losses, scale = metric.compute_scaled_losses(actual, np.vstack([before, after]))
    weights, row_increases = weights / weights.sum(), (losses[1:] - losses[0]).mean(axis=0)
    old_loss, loss_increase = weights @ losses[0], weights @ row_increases
    std_error = np.linalg.norm(weights * (row_increases - loss_increase))
    new_losses = np.maximum(old_loss + loss_increase + np.array([-std_error, 0, std_error]), 0)
    low, new_error, high = new_losses ** (1 / metric.power)
    increase = new_error - old_loss ** (1 / metric.power) if loss_increase else 0.0
    return scale * float(increase), scale * float(high - low) / 2
