"""Validate an ensemble on both cases of dependent rows: known groups and new groups."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cookoff.automl.budget import Budget
from cookoff.automl.config import FitConfig
from cookoff.automl.data.preparation import PreparedData, prepare_table
from cookoff.automl.data.training_set import ALL_ROWS, TrainingSet
from cookoff.automl.ensemble.baseline import fit_linear_baseline
from cookoff.automl.ensemble.calibration import calibrate_intervals
from cookoff.automl.ensemble.postprocessing import build_ensemble
from cookoff.automl.ensemble.selection import EnsembleFit
from cookoff.automl.groups.keys import label_equal_rows
from cookoff.automl.groups.selection import RowGroups, restrict_splitter
from cookoff.automl.search.retraining import retrain_members
from cookoff.automl.search.runner import SearchResult, create_workers
from cookoff.automl.strategies import list_members
from cookoff.families.linear import LinearFamily
from cookoff.model.ensemble import MemberSpec
from cookoff.model.known_groups import GroupMeans, KnownGroups, shrink_means
from cookoff.objectives.metrics import compute_weighted_quantile
from cookoff.splits.row_keys import hash_rows
from cookoff.splits.splitter import Splitter

# The last one means that the ensemble's prediction is not changed.
_PRIOR_SIZES = 0.0, 1e-4, *2.0 ** np.arange(-5, 5), 1e12
_MAX_VALIDATION_ROWS = 10_000
_NEW_GROUP_FOLDS = 5


class _SiblingPredictions(NamedTuple):
    """For validation rows: the mean and the count of their group's other rows, and the ensemble."""

    rows: np.ndarray
    means: np.ndarray
    sizes: np.ndarray
    ensemble: np.ndarray


def fit_known_groups(
    prepared: PreparedData, fit: EnsembleFit, config: FitConfig
) -> tuple[KnownGroups | None, float | None]:
    """Return the predictor for rows that match a training group, and its validation loss."""
    data, groups = prepared.data, prepared.plan.groups
    if groups is None or not groups.key_columns:
        return None, None
    if groups.has_lookup and data.requirements:  # A group's mean satisfies no constraint.
        return None, None
    is_key = np.isin([each.column for each in prepared.schema.features], groups.key_columns)
    keys, labels = np.unique(hash_rows(data.get_inference_rows()[:, is_key]), return_inverse=True)
    known = KnownGroups(np.flatnonzero(is_key), keys, np.bincount(labels, prepared.plan.counts))
    if groups.has_lookup:
        return _fit_lookup(known, labels, groups, prepared, fit, config)
    # The search's folds split the groups, so its validation was of this case.
    known = replace(known, intervals=calibrate_intervals(data, prepared.schema, fit, config))
    rows = fit.rows
    return known, data.objective.compute_loss(data.y[rows], fit.predictions, data.weights[rows])


def _fit_lookup(
    known: KnownGroups,
    labels: np.ndarray,
    groups: RowGroups,
    prepared: PreparedData,
    fit: EnsembleFit,
    config: FitConfig,
) -> tuple[KnownGroups | None, float | None]:
    """Fit the group means, shrunk towards the ensemble, by predicting rows from their siblings."""
    data, objective = prepared.data, prepared.data.objective
    # Large groups get their full weight back: new rows will match them the most often.
    weights = prepared.dataset.weights[prepared.plan.rows] * prepared.plan.counts
    weights /= weights.mean()
    rows, means, sizes, ensemble = _predict_from_siblings(prepared, fit, groups, labels)
    if not len(rows):
        return None, None
    shift = 0.0
    if "quantile" in objective.training_losses:
        errors, level = data.y_standardized[rows] - means, objective.quantile_level
        shift = compute_weighted_quantile(errors, level, weights[rows])

    def compute_loss(prior_size: float) -> float:
        predictions = shrink_means(means + shift, sizes, ensemble, prior_size)
        return objective.compute_loss_or_inf(data.y[rows], predictions, weights[rows])

    # With a prior, a group of zeros still gets the positive prediction that a deviance needs.
    candidates = _PRIOR_SIZES[objective.is_positive :]
    loss, prior_size = min((compute_loss(size), float(size)) for size in candidates)
    if groups.has_chance_matches:  # The intervals must also hold for a match by chance.
        ties = label_equal_rows(data.y[:, None], within=labels)
        rows, means, sizes, ensemble = _predict_from_siblings(prepared, fit, groups, labels, ties)
    if prior_size == _PRIOR_SIZES[-1] or not len(rows):
        return None, None
    predictions = shrink_means(means + shift, sizes, ensemble, prior_size)
    validated = replace(fit, predictions=predictions[:, None], rows=rows, disagreement=0.0)
    # Rows of one group may fall into different inner folds here, since new rows will join it too.
    matching = replace(data, weights=weights, splitter=Splitter())
    sums = np.bincount(labels, data.weights * data.y_standardized)
    max_error = float(np.abs(data.y_standardized[rows] - predictions).max())
    lookup = GroupMeans(sums / np.bincount(labels, data.weights) + shift, prior_size, max_error)
    intervals = calibrate_intervals(matching, None, validated, config, widens=False)
    return replace(known, lookup=lookup, intervals=intervals), loss


def _predict_from_siblings(
    prepared: PreparedData,
    fit: EnsembleFit,
    groups: RowGroups,
    labels: np.ndarray,
    ties: np.ndarray | None = None,
) -> _SiblingPredictions:
    """Average the other rows of each group: with duplicates, unless `ties` labels those."""
    data, counts = prepared.data, prepared.plan.counts

    def sum_siblings(terms: np.ndarray) -> np.ndarray:
        excluded = terms / counts if ties is None else np.bincount(ties, terms)[ties]
        return np.bincount(labels, terms)[labels] - excluded

    sizes, weights = sum_siblings(counts), sum_siblings(data.weights)
    has_siblings = (sizes > 0) & (weights > 0)
    sums = sum_siblings(data.weights * data.y_standardized)
    means = sums / np.where(has_siblings, weights, np.inf)
    # A common row was never held out, and has enough siblings to need no ensemble.
    ensemble = np.where(groups.is_common, means, np.nan)
    ensemble[fit.rows] = fit.predictions[:, 0]
    rows = np.flatnonzero(has_siblings & ~np.isnan(ensemble))
    rows = rows[:: 1 + len(rows) // _MAX_VALIDATION_ROWS]
    return _SiblingPredictions(rows, means[rows], sizes[rows], ensemble[rows])


def validate_new_groups(
    prepared: PreparedData,
    fit: EnsembleFit,
    baseline: EnsembleFit,
    config: FitConfig,
    budget: Budget,
    *,
    may_retrain: bool,
) -> tuple[PreparedData, EnsembleFit, EnsembleFit]:
    """Return `prepared` with folds of whole groups, and `fit` and `baseline` validated on them.

    The members are retrained only to measure their errors, so the ensemble does not change.
    Without `may_retrain`, or after an interrupt, the errors of a linear model are used instead.
    """
    plan, dataset = prepared.plan, prepared.dataset
    groups = plan.groups and replace(plan.groups, has_lookup=True)
    splitter = restrict_splitter(dataset.splitter, plan.rows, len(dataset.y), groups)
    folds = splitter.make_folds(len(plan.rows), _NEW_GROUP_FOLDS)[: len(plan.folds)]
    data = prepare_table(dataset, config, replace(plan, folds=folds, groups=groups)).data
    members = list_members(fit.ensemble)
    trials = None
    if members and may_retrain and not fit.is_interrupted:
        try:
            trials = _retrain_members(members, data, config, budget)
        except KeyboardInterrupt:
            fit = replace(fit, is_interrupted=True)
    if trials is None:
        family = LinearFamily()
        resource = family.ladder(data.get_shape(family, ALL_ROWS))[0]
        members = [(MemberSpec(family.name, {}, resource, {}, 1.0), 1.0)]
        data = replace(data, families={family.name: family})
        trials = _retrain_members(members, data, replace(config, executor=None), budget)
    # The learned features contain the targets of a row's siblings, which intervals must not see.
    regrouped = replace(prepared.data.mask_learned_features(), splitter=splitter, folds=folds)
    validated = replace(build_ensemble(trials, data), ensemble=fit.ensemble)
    return (
        replace(prepared, data=regrouped),
        replace(validated, warnings=fit.warnings, is_interrupted=fit.is_interrupted),
        replace(fit_linear_baseline(data), ensemble=baseline.ensemble),
    )


def _retrain_members(
    members: list[tuple[MemberSpec, float]], data: TrainingSet, config: FitConfig, budget: Budget
) -> SearchResult:
    options = {"reserve_refit_time": False, "keeps_weights": True}
    with create_workers(data, config) as workers:
        with suppress(RuntimeError):
            return retrain_members(members, data, config, workers, budget, **options)
        # Without this validation the error would be far too low, so it may overrun the budget.
        budget = replace(budget, is_strict=False)
        return retrain_members(members, data, config, workers, budget, **options)
