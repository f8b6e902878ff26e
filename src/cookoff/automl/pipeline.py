"""The fit of one target: prepare, train, postprocess, validate and calibrate, within a budget."""

from dataclasses import replace

from cookoff.automl.budget import Budget, Clock
from cookoff.automl.config import FitConfig
from cookoff.automl.data.dataset import Dataset, check_target_range
from cookoff.automl.data.preparation import PreparedData
from cookoff.automl.ensemble.baseline import fit_linear_baseline
from cookoff.automl.ensemble.calibration import calibrate_intervals
from cookoff.automl.ensemble.postprocessing import (
    FitContext,
    estimate_postprocessing_seconds,
    postprocess_ensemble,
)
from cookoff.automl.groups.validation import fit_known_groups, validate_new_groups
from cookoff.automl.history import build_history
from cookoff.automl.search.runner import create_workers
from cookoff.automl.strategies import Strategy
from cookoff.automl.warm_up import warm_up_schema
from cookoff.families.registry import describe_capabilities, filter_families
from cookoff.model.explanation import select_background
from cookoff.model.model import Model
from cookoff.objectives.bounds import resolve_bounds
from cookoff.objectives.objective import check_metric, get_objective_type


def fit_model(
    dataset: Dataset, config: FitConfig, strategy: Strategy, budget: Budget | None = None
) -> Model:
    """Fit a model with the ensemble that `strategy` trains. `budget` defaults to that of `config`.

    After a KeyboardInterrupt or the loss of the workers, return the best model so far, whose
    `history.stop_reason` names the cause.
    """
    budget = budget or Budget(Clock(), config.time_budget, config.has_deadline)
    check_dataset(dataset, config)
    config, warnings = _exclude_unsupported_families(config, dataset)
    budget.clock.add_seconds(-warm_up_schema(dataset.schema))
    prepared = strategy.prepare_data(dataset, config)
    prepared.warnings.extend(warnings)
    budget.check_overrun()

    data = prepared.data
    training_budget, validation_budget = _split_budget(budget, prepared, config)
    with create_workers(data, config) as workers:
        baseline = fit_linear_baseline(data)
        fit, trials = strategy.fit_ensemble(prepared, config, workers, training_budget)
        may_retrain = bool(trials.weights) and trials.is_complete
        context = FitContext(data, config, workers, training_budget, may_retrain)
        fit = postprocess_ensemble(fit or baseline, context)

    known_groups, known_group_loss = fit_known_groups(prepared, fit, config)
    background = select_background(*prepared.get_background_rows())
    if prepared.plan.splits_groups:
        prepared, fit, baseline = validate_new_groups(
            prepared, fit, baseline, config, validation_budget, may_retrain=may_retrain
        )
    groups = None if prepared.validates_on_test_rows else prepared.data.splitter.groups
    intervals = calibrate_intervals(*prepared.get_calibration_data(), fit, config, groups=groups)
    history = build_history(
        prepared, config, trials, fit, baseline, known_group_loss, strategy.previous_model
    )
    return Model(
        schema=prepared.schema,
        target_scaler=data.objective.scaler,
        ensemble=fit.ensemble,
        intervals=intervals,
        linear_baseline=baseline.ensemble,
        history=replace(history, seconds=budget.get_time()),
        bounds=resolve_bounds(config.bounds, dataset.y),
        background=background,
        temporal_transformer=prepared.temporal_transformer,
        known_groups=known_groups,
    )


def check_dataset(dataset: Dataset, config: FitConfig) -> None:
    """Raise every error in the targets or the families that is detectable before training."""
    label, numbers = dataset.row_label, dataset.row_numbers
    check_metric(config.metric, dataset.y, label, numbers, is_weighted=dataset.is_weighted)
    _exclude_unsupported_families(config, dataset)
    check_target_range(dataset, config.base_metric, config.bounds, config.allowed_targets)


def _exclude_unsupported_families(
    config: FitConfig, dataset: Dataset
) -> tuple[FitConfig, list[str]]:
    """Return `config` without the families that lack a required capability, and any warning."""
    requirements = get_objective_type(config.metric).requirements | dataset.requirements
    families, excluded = filter_families(config.families, requirements)
    if not excluded:
        return config, []
    capabilities, names = describe_capabilities(requirements), ", ".join(excluded)
    warning = f"These families do not support {capabilities}, and were excluded: {names}."
    return replace(config, families=families), [warning]


def _split_budget(
    budget: Budget, prepared: PreparedData, config: FitConfig
) -> tuple[Budget, Budget]:
    """Return the budgets for training the ensemble, and for then validating it on new groups."""
    plan, policy = prepared.plan, config.policy
    n_calibrations = 1 + plan.has_known_groups
    seconds = n_calibrations * policy.get_postprocessing_seconds(config.planned_seconds)
    seconds += estimate_postprocessing_seconds(config, prepared.data.objective)
    budget = budget.reserve(seconds=seconds)
    return budget.reserve(fraction=plan.splits_groups * policy.new_groups_fraction), budget
