"""Summarize a fit as the `History` that its model stores."""

from typing import cast

import numpy as np

from cookoff.automl.config import FitConfig
from cookoff.automl.data.folds import describe_folds
from cookoff.automl.data.preparation import PreparedData, RowPlan
from cookoff.automl.ensemble.selection import EnsembleFit
from cookoff.automl.search.runner import SearchResult
from cookoff.automl.search.trial import TrialPlan
from cookoff.columns.cells import quote_values
from cookoff.model.history import (
    FamilyRecord,
    FitStopReason,
    GroupRecord,
    History,
    JobSummary,
    Roles,
    StoredConfig,
    TrialOutcome,
    TrialRecord,
)
from cookoff.model.model import Model
from cookoff.objectives.bounds import check_bounds, resolve_bounds, to_float_bounds
from cookoff.search.jobs import JobRecord


def build_history(
    prepared: PreparedData,
    config: FitConfig,
    trials: SearchResult,
    fit: EnsembleFit,
    baseline: EnsembleFit,
    known_group_loss: float | None,
    previous: Model | None,
) -> History:
    """Return the history, except for its `seconds`. `previous` is the model that was refitted."""
    dataset, data, n_used = prepared.dataset, prepared.data, int(prepared.plan.counts.sum())
    bounds = to_float_bounds(resolve_bounds(config.bounds, dataset.y))
    predictions, linear_predictions = (
        np.clip(data.to_original_scale(each.predictions[:, 0], each.rows), *bounds)
        for each in (fit, baseline)
    )
    positions = data.get_sample_positions()
    # If no trial finished, `fit` is the baseline, which has predicted only the sample.
    sample = predictions if len(predictions) == len(positions) else predictions[positions]

    warnings = [*prepared.warnings, *trials.warnings, *fit.warnings]
    if unused := [n for n in dataset.expected_columns if n not in prepared.schema.encoders]:
        warnings.append(
            "Left out of this refit, as empty, constant or identifiers in its rows: "
            f"{quote_values(unused)}. A later refit will consider them again."
        )
    # Every refit is sized by the budget of the first fit, so that repeated ones do not shrink.
    first_budget = previous.history.config.time_budget if previous else None
    stored_config = StoredConfig(
        time_budget=first_budget or config.time_budget,
        metric=None if callable(config.metric) else config.metric,
        bounds=None if config.bounds is None else check_bounds(config.bounds),
        allowed_targets=config.allowed_targets,
        seed=config.seed,
        monotone=dict(dataset.monotone),
        cv=dataset.splitter.n_folds,
        series=dataset.series,
        unused_columns={name: dataset.columns.get(name) for name in unused},
        has_user_splits=dataset.splitter.is_user_defined,
    )
    history = History(
        metric=data.objective.name,
        time_budget=config.time_budget,
        seconds=0.0,
        slots=trials.n_slots,
        stop_reason=FitStopReason.INTERRUPTED if fit.is_interrupted else trials.stop_reason,
        row_count=dataset.n_input_rows,
        missing_target_count=dataset.n_missing_targets,
        training_row_count=n_used,
        validation_row_count=len(data.validation_rows),
        sampled=n_used < len(dataset.y),
        target_mean=float(np.average(dataset.y, weights=dataset.weights)),
        validation=describe_folds(data.splitter, data.folds, len(data.y)),
        notes=warnings,
        validation_loss=data.compute_loss(fit.predictions) if trials.weights else None,
        validation_sample={
            "actual": data.original.y_valid[positions].tolist(),
            "predicted": sample.tolist(),
            "linear": linear_predictions.tolist(),
            "weight": data.original.weights_valid[positions].tolist(),
        },
        families=_summarize_families(trials),
        jobs=list(map(_summarize_job, trials.records)),
        trials=_summarize_trials(trials),
        progress=trials.progress,
        roles=cast(Roles, dict(dataset.roles)),
        config=stored_config,
        inferred_groups=_summarize_groups(prepared.plan, known_group_loss),
        extras=previous.history.extras if previous else {},
    )
    return prepared.extend_history(history, fit.rows, predictions)


def _summarize_groups(plan: RowPlan, known_group_loss: float | None) -> GroupRecord:
    if (groups := plan.groups) is None:
        return {}
    return {
        "rows": int(plan.counts.sum()),
        "count": groups.count,
        "key_columns": list(groups.key_columns),
        "known_loss": known_group_loss,
    }


def _summarize_job(record: JobRecord) -> JobSummary:
    return {
        "trial": record.job.trial,
        "family": record.job.family,
        "rung": record.job.rung,
        "resource": int(record.job.resource),
        "loss": None if record.error else record.loss,
        "started": round(record.start_time, 4),
        "finished": round(record.end_time, 4),
        "error": record.error,
        "stopped": record.stopped,
    }


def _summarize_trials(trials: SearchResult) -> list[TrialRecord]:
    """Return the leaderboard: each trial at its best job, by ascending loss."""
    by_trial: dict[int, list[JobRecord]] = {}
    for record in trials.records:
        by_trial.setdefault(record.job.trial, []).append(record)
    weights = {candidate.record.job.trial: weight for candidate, weight in trials.weights.items()}
    rows = []
    for trial, records in by_trial.items():
        best, last = min(records, key=lambda record: record.loss), records[-1]
        search, number = trials.searches[best.job.family], TrialPlan.from_job(last.job).number
        status: TrialOutcome = "eliminated"
        is_top_rung = last.job.rung == len(search.rungs) - 1
        if last.error and not last.stopped:
            status = "failed"
        elif best.error:
            status = "out of time"
        elif trial in weights:
            status = "blended"
        elif not last.error and (is_top_rung or search.has_converged(number)):
            status = "finished"
        row = TrialRecord(
            trial=trial,
            family=best.job.family,
            rung=best.job.rung,
            resource=int(best.job.resource),
            loss=None if best.error else best.loss,
            status=status,
            weight=weights.get(trial, 0.0),
            seconds=sum(record.seconds for record in records),
            settings=best.job.params,
            error=last.error if status == "failed" else None,
        )
        rows.append(row)
    return sorted(rows, key=lambda row: (row["loss"] is None, row["loss"] or 0, row["trial"]))


def _summarize_families(trials: SearchResult) -> dict[str, FamilyRecord]:
    return {
        name: {
            "resource": search.family.resource_name,
            "rungs": search.rungs,
            "seconds": float(sum(r.seconds for r in trials.records if r.job.family == name)),
            "weight": float(sum(w for c, w in trials.weights.items() if c.family == name)),
        }
        for name, search in trials.searches.items()
    }
