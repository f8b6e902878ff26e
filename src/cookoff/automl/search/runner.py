"""Run the planner's jobs until the time budget or the trials are exhausted."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from cookoff.automl.budget import Budget
from cookoff.automl.config import FitConfig
from cookoff.automl.data.folds import MEMORY_FRACTION
from cookoff.automl.data.training_set import TrainingSet
from cookoff.automl.ensemble.selection import Candidate, CandidatePool
from cookoff.automl.search.family_search import FamilySearch, build_family_searches
from cookoff.automl.search.planner import SearchPlanner, SimulatedClockPlanner
from cookoff.automl.search.policy import Policy
from cookoff.automl.search.run_directory import RunDirectory
from cookoff.automl.search.trial import TrialDetails, TrialOutput, TrialPlan, run_trial
from cookoff.automl.warm_up import warm_up
from cookoff.model.history import FitStopReason
from cookoff.search.executors import make_workers
from cookoff.search.jobs import Job, JobRecord, Planner
from cookoff.search.loop import LoopStatus, run_loop
from cookoff.search.workers import Workers
lazy from cookoff.report.progress import show_progress


@dataclass(frozen=True)
class SearchResult:
    #: The ensemble's members. Empty if no trial finished.
    weights: dict[Candidate, float]
    records: list[JobRecord]
    searches: dict[str, FamilySearch]
    #: [seconds, the ensemble's loss] at each improvement.
    progress: list[list[float]]
    n_slots: int
    stop_reason: FitStopReason
    warnings: list[str]

    @property
    def is_complete(self) -> bool:
        return self.stop_reason not in (FitStopReason.INTERRUPTED, FitStopReason.WORKERS_LOST)


def create_workers(data: TrainingSet, config: FitConfig) -> Workers:
    warm_up_worker = partial(warm_up, config.families)
    return make_workers(run_trial, data, config.executor, config.n_jobs, warm_up=warm_up_worker)


def get_search_fraction(data: TrainingSet, policy: Policy) -> float:
    """Return the fraction of the training time that the refit on all rows leaves."""
    n_rounds = math.ceil(len(data.folds) / data.n_threads)
    return 1 - data.needs_refit * policy.get_refit_fraction(n_rounds)


def run_search(
    data: TrainingSet, config: FitConfig, workers: Workers, directory: RunDirectory, budget: Budget
) -> SearchResult:
    """After Ctrl-C or the loss of the workers, return the results so far if there are any."""
    policy, n_slots = config.policy, max(1, workers.n_slots)
    deadline = budget.deadline * get_search_fraction(data, policy)
    bytes_per_slot = MEMORY_FRACTION * workers.job_memory_bytes
    searches = build_family_searches(
        data, config, bytes_per_slot, directory.first_budget, directory.journal.records
    )
    planner, simulated = SearchPlanner(data, searches, policy, deadline), None
    budget.clock.add_seconds(_resume(planner, directory, replays_results=deadline < math.inf))
    if deadline == math.inf:
        per_slot = policy.trials_per_slot
        n_simulated_slots = max(per_slot, (config.max_trials or 0) // per_slot)
        simulated = SimulatedClockPlanner(planner, n_simulated_slots, directory.load_result)

    abort_reason, warnings = None, [*directory.warnings]
    try:
        with _report_progress(planner, config, data, budget) as on_record:
            summary = run_loop(
                _Checkpointer(simulated or planner, directory, None if simulated else planner.pool),
                workers,
                directory.journal,
                start_time=budget.get_time(),
                deadline=None if simulated else deadline,
                grace_seconds=policy.get_grace_seconds(config.planned_seconds),
                on_record=on_record,
                max_job_threads=data.max_job_threads,
            )
        if summary.status == LoopStatus.WORKERS_LOST:
            abort_reason = FitStopReason.WORKERS_LOST
            cause = summary.error_message
            warnings.append(f"The workers were lost ({cause}), so the search ended early.")
    except KeyboardInterrupt:
        abort_reason = FitStopReason.INTERRUPTED
    if simulated is not None:
        simulated.flush()

    if not (weights := planner.pool.compute_final_weights()):
        if abort_reason == FitStopReason.INTERRUPTED:
            raise KeyboardInterrupt
        if errors := list_errors(planner.records):
            raise RuntimeError(f"Every trial failed. The first: {errors[0]}")
        if abort_reason == FitStopReason.WORKERS_LOST:
            raise RuntimeError(f"No trial finished. {warnings[-1]}")
    warnings += _describe_missing_trials(planner)
    stop_reason = abort_reason or planner.stop_reason
    return SearchResult(
        weights, planner.records, planner.searches, planner.progress, n_slots, stop_reason, warnings
    )


def list_errors(records: Iterable[JobRecord]) -> list[str]:
    """Return the errors of the jobs that failed, as opposed to those that were stopped."""
    return [record.error for record in records if record.error and not record.stopped]


@dataclass(frozen=True)
class _Checkpointer:
    """A `Planner` that saves each result before the loop writes it to the journal."""

    planner: Planner
    directory: RunDirectory
    #: Only its shortlist is retained. If None, all results are, so that a rerun is identical.
    pool: CandidatePool | None

    def ask(self, now: float, n_slots: int) -> Job | None:
        return self.planner.ask(now, n_slots)

    def tell(self, record: JobRecord, output: TrialOutput | None) -> Iterable[int]:
        released_ids = self.planner.tell(record, output)
        if output is not None and self.pool is None:
            self.directory.save_checkpoint(record.job, output)
        elif output is not None and self.pool is not None:
            self.directory.retain_checkpoints(self.pool.list_checkpoint_candidates())
        return released_ids


def _resume(planner: SearchPlanner, directory: RunDirectory, *, replays_results: bool) -> float:
    """Restore the journal's trials, and return the seconds that their usable results took.

    A trial without a usable result runs again, as an initial trial.
    """
    records = [r for r in directory.journal.records if r.job.family in planner.searches]
    results: dict[int, list[JobRecord]] = {}
    for record in records:
        planner.restore_trial(record.job)
        if not TrialPlan.from_job(record.job).previous_resource:  # It (re)started from scratch.
            results[record.job.trial] = []
        if not record.stopped:
            results.setdefault(record.job.trial, []).append(record)

    # A family's best result has a checkpoint unless that was deleted. Discard any better trial.
    successes = [record for each in results.values() for record in each if not record.error]
    families_with_checkpoint = set()
    for job in (record.job for record in sorted(successes, key=lambda record: record.loss)):
        if results[job.trial] and directory.has_checkpoint(job):
            families_with_checkpoint.add(job.family)
        elif job.family not in families_with_checkpoint:
            results[job.trial] = []
    for job in (record.job for record in records if not results.get(record.job.trial)):
        search = planner.searches[job.family]
        search.n_initial_trials = max(search.n_initial_trials, TrialPlan.from_job(job).number + 1)

    usable = [r for r in records if any(r is other for other in results.get(r.job.trial, []))]
    if replays_results:
        for record in usable:
            planner.replay(record, directory.load_checkpoint(record.job))
    total_seconds = sum(record.seconds for record in records if not record.stopped)
    elapsed = max((record.end_time for record in records), default=0.0)
    return total_seconds and elapsed * sum(record.seconds for record in usable) / total_seconds


def _describe_missing_trials(planner: SearchPlanner) -> Iterator[str]:
    too_large = [
        search
        for search in planner.searches.values()
        if not search.n_trials and not search.has_memory_for(0, search.rungs[0])
    ]
    if too_large:
        yield (
            f"These families need more than the {too_large[0].costs.max_bytes / 2**20:,.0f} MB of "
            f"memory per job, and were excluded: {', '.join(s.family.name for s in too_large)}. "
            "Free some memory, or use fewer threads."
        )
    for name, search in planner.searches.items():
        if search.is_black_box and not search.last_records:
            errors = list_errors(record for record in planner.records if record.job.family == name)
            yield f"{name} gave no result: {errors[0] if errors else 'time_budget was too short'}"
        if best := planner.pool.get_family_best(name):
            fraction = TrialDetails.from_record(best.record).fold_details[0].get("rows_reached", 1)
            if fraction < 0.99:
                yield f"Within time_budget, {name} could train on only {fraction:.1%} of its rows."
    if not planner.pool.ranked:
        if len(too_large) == len(planner.searches):
            cause = "no family fits into the memory"
        elif planner.records:
            cause = f"all {len(planner.records)} jobs timed out. Give a larger budget"
        else:
            cause = "the budget was spent before one could start. Give a larger budget"
        yield f"NO TRIAL FINISHED, so the model is only the linear baseline: {cause}."


@contextmanager
def _report_progress(
    planner: SearchPlanner, config: FitConfig, data: TrainingSet, budget: Budget
) -> Iterator[Callable[[JobRecord], None] | None]:
    if not config.verbose:
        yield None
        return
    with show_progress(config.time_budget, data.objective.name, budget.get_time()) as update:

        def update_progress(record: JobRecord) -> None:
            if planner.progress:
                n_trials = sum(search.n_trials for search in planner.searches.values())
                best_family = planner.pool.best.family
                update(budget.get_time(), n_trials, planner.progress[-1][1], best_family)

        yield update_progress
