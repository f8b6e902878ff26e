"""Train known members again without a search: on the folds, or once on all rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cookoff.automl.budget import Budget
from cookoff.automl.config import FitConfig
from cookoff.automl.data.training_set import ALL_ROWS, TrainingSet
from cookoff.automl.ensemble.selection import (
    Candidate,
    CandidatePool,
    EnsembleFit,
    average_predictions,
)
from cookoff.automl.search.family_search import FamilySearch, JobCostModel
from cookoff.automl.search.policy import Policy
from cookoff.automl.search.runner import SearchResult, get_search_fraction, list_errors
from cookoff.automl.search.trial import TrialOutput, TrialPlan
from cookoff.model.ensemble import Ensemble, Member, MemberSpec
from cookoff.model.history import FitStopReason
from cookoff.search.jobs import Job, JobRecord
from cookoff.search.journal import Journal
from cookoff.search.loop import run_loop
from cookoff.search.workers import Workers


def retrain_members(
    members: Sequence[tuple[MemberSpec, float]],
    data: TrainingSet,
    config: FitConfig,
    workers: Workers,
    budget: Budget,
    *,
    reserve_refit_time: bool = True,
    keeps_weights: bool = False,
) -> SearchResult:
    """Cross-validate the weighted `members`. Raise RuntimeError if most of the weight fails.

    Unless `keeps_weights`, the weights are selected anew if that clearly lowers the loss.
    """
    policy, members = config.policy, sorted(members, key=lambda member: -member[1])
    fraction = get_search_fraction(data, policy) if reserve_refit_time else 1.0
    specs, end = {i: spec for i, (spec, _) in enumerate(members)}, budget.planned_end * fraction
    planner = _RetrainPlanner(specs, data, policy, end, is_refit=False, is_strict=budget.is_strict)
    run_loop(
        planner,
        workers,
        Journal(),
        start_time=budget.get_time(),
        deadline=budget.deadline * fraction,
        grace_seconds=policy.get_grace_seconds(config.planned_seconds),
        max_job_threads=data.max_job_threads,
    )
    total_weight, warnings = sum(members[index][1] for index in planner.results), []
    failed_fraction = 1 - total_weight / sum(weight for _, weight in members)
    if len(planner.results) < len(members):
        warnings.append(planner.describe_failure(failed_fraction, "retrained"))
    if failed_fraction > 0.5:
        raise RuntimeError(warnings[0])

    searches = {name: FamilySearch(family, data, config) for name, family in data.families.items()}
    pool, weights = CandidatePool(data), {}
    for index, candidate in sorted(planner.results.items()):
        searches[candidate.family].observe(index, candidate.record)
        pool.add(candidate)
        weights[candidate] = min(1.0, members[index][1] / total_weight)
    loss = data.compute_loss(average_predictions(weights))
    if not keeps_weights:
        new_weights = pool.compute_final_weights()
        new_loss = data.compute_loss(average_predictions(new_weights))
        if new_loss < (1 - policy.min_reweighting_gain) * loss:
            weights, loss = new_weights, new_loss
    progress, stop_reason = [[budget.get_time(), loss]], FitStopReason.RETRAINED
    return SearchResult(
        weights, planner.records, searches, progress, workers.n_slots, stop_reason, warnings
    )


def refit_ensemble(
    fit: EnsembleFit,
    data: TrainingSet,
    config: FitConfig,
    workers: Workers,
    budget: Budget,
    deadline: float,
    *,
    has_new_rows: bool = False,
) -> EnsembleFit:
    """Train each member on all rows of `data`.

    A member that misses `deadline` keeps its fold models or, with `has_new_rows`, is dropped. If
    most of the weight would be dropped, `fit.ensemble` is kept.
    """
    ensemble, weights = fit.ensemble, fit.ensemble.weights
    specs = {
        index: spec
        for index in sorted(range(len(weights)), key=lambda index: -weights[index])
        if (spec := ensemble.members[index].spec)
        and (has_new_rows or not data.trains_on_all_rows(data.families[spec.family]))
    }
    planner = _RetrainPlanner(specs, data, config.policy, deadline, is_refit=True)
    is_interrupted = False
    try:
        run_loop(planner, workers, Journal(), start_time=budget.get_time(), deadline=deadline)
    except KeyboardInterrupt:
        if has_new_rows:
            raise
        is_interrupted = True

    members = {} if has_new_rows else dict(enumerate(ensemble.members))
    for index, candidate in planner.results.items():
        old, new = ensemble.members[index], candidate.output.member
        transformer = new.target_transformer.copy_corrections(old.target_transformer)
        members[index] = Member(new.models, transformer, old.spec)
    total_weight, warnings = sum(weights[index] for index in members), []
    if failed_weight := sum(weights[index] for index in specs.keys() - planner.results.keys()):
        outcome = "are dropped" if has_new_rows else "keep their fold models"
        outcome = outcome if total_weight > 0.5 else "so the tested model is kept"
        action = f"refitted on all rows, and {outcome}"
        warnings.append(planner.describe_failure(failed_weight, action))
    if total_weight > 0.5:
        indices = sorted(members)
        ensemble = Ensemble(
            [members[index] for index in indices],
            [min(1.0, weights[index] / total_weight) for index in indices],
            ensemble.stacker if len(members) == len(weights) else None,
        )
    return replace(fit, ensemble=ensemble, warnings=warnings, is_interrupted=is_interrupted)


class _RetrainPlanner:
    """Runs `specs` in order, and scales the time of all by one factor to end at `deadline`.

    With `is_refit` they train on all rows, and otherwise on the folds. Unless `is_strict`, no
    resource is reduced, and jobs may run past `deadline`.
    """

    def __init__(
        self,
        specs: dict[int, MemberSpec],
        data: TrainingSet,
        policy: Policy,
        deadline: float,
        *,
        is_refit: bool,
        is_strict: bool = True,
    ) -> None:
        self.records: list[JobRecord] = []
        self.results: dict[int, Candidate] = {}
        self._queue, self._data, self._policy = dict(specs), data, policy
        self._deadline, self._is_refit, self._is_strict = deadline, is_refit, is_strict
        self._expected_end_times: dict[int, float] = {}

    def describe_failure(self, weight: float, action: str) -> str:
        cause = [*list_errors(self.records), "the budget was too short. Give a larger one"][0]
        return f"Members with {weight:.0%} of the ensemble's weight could not be {action}: {cause}."

    def ask(self, now: float, n_slots: int) -> Job | None:
        while self._queue:
            busy_seconds = sum(max(0.0, end - now) for end in self._expected_end_times.values())
            specs = self._queue.values()
            queued_seconds = sum(self._estimate_seconds(spec, spec.resource) for spec in specs)
            time_factor = (n_slots * (self._deadline - now) - busy_seconds) / queued_seconds
            index = next(iter(self._queue))
            if job := self._plan_job(index, self._queue.pop(index), now, time_factor):
                return job
        return None

    def tell(self, record: JobRecord, output: TrialOutput | None) -> Iterable[int]:
        index = TrialPlan.from_job(record.job).number
        del self._expected_end_times[index]
        self.records.append(record)
        # A refit that the deadline cut short is worse than the fold models that it would replace.
        if output is not None and (not self._is_refit or record.end_time < self._deadline):
            self.results[index] = Candidate(record, output)
        return [record.job.trial]

    def _plan_job(self, index: int, spec: MemberSpec, now: float, time_factor: float) -> Job | None:
        remaining, policy, costs = self._deadline - now, self._policy, self._build_cost_model(spec)
        min_resource, max_resource = 1.0, spec.resource
        if self._is_refit:
            # A refit is not validated, so it must resemble the member that was. The heaviest come
            # first, and get half of their time even if that leaves none for the others.
            time_factor = max(time_factor, 0.5)
            min_resource = policy.min_refit_resource_fraction * spec.resource
        elif remaining < math.inf:  # More rows can use a larger resource.
            top_rung = costs.family.ladder(costs.shape)[-1]
            max_resource = max(spec.resource, min(2 * spec.resource, top_rung))
        seconds = min(remaining, time_factor * self._estimate_seconds(spec, spec.resource))
        nominal_seconds = policy.refit_time_margin * seconds / spec.runtime_ratio
        resource = costs.find_max_resource(spec.params, nominal_seconds, max_resource)
        if not self._is_strict:
            resource = max(resource, spec.resource)
        if resource < min_resource:
            return None
        expected_seconds = self._estimate_seconds(spec, resource)
        self._expected_end_times[index] = now + expected_seconds
        plan = TrialPlan(
            index,
            remaining_seconds=remaining if self._is_strict and remaining < math.inf else None,
            previous_details=[spec.details] * costs.n_fits,
            is_refit=self._is_refit,
            expected_seconds=expected_seconds / policy.refit_time_margin,
            min_resource=max(1.0, min_resource),
        )
        # The workers may still run a job of the search, so the ids of a refit are negative.
        trial_id = -1 - index if self._is_refit else index
        return Job(trial_id, 0, resource, spec.params, spec.family, plan.to_json(), costs.n_threads)

    def _build_cost_model(self, spec: MemberSpec) -> JobCostModel:
        data, family = self._data, self._data.families[spec.family]
        if self._is_refit:
            shape = data.get_shape(family, ALL_ROWS)._replace(validation_rows=0)
            return JobCostModel(family, shape, n_fits=1, n_threads=1)
        folds = data.get_fold_indices(family)
        shape = data.get_shape(family, folds[0])
        return JobCostModel(family, shape, len(folds), data.count_threads(family))

    def _estimate_seconds(self, spec: MemberSpec, resource: int) -> float:
        cost = self._build_cost_model(spec).estimate(spec.params, resource)
        return spec.runtime_ratio * cost.seconds
