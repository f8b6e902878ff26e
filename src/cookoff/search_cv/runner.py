"""Runs the jobs of a search: chooses its workers, opens its journal, and reports its outcome."""

import time
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sklearn.exceptions import FitFailedWarning

from cookoff.search.executors import make_workers
from cookoff.search.fingerprint import compute_fingerprint
from cookoff.search.jobs import JobRecord, Planner, StopReason
from cookoff.search.journal import Header, Journal, open_journal, read_header
from cookoff.search.loop import LoopStatus, LoopSummary, run_loop
from cookoff.search.options import SchedulerOptions
from cookoff.search.resources import get_final_step
from cookoff.search.space import Space, is_from_library
from cookoff.search.workers import JobRunner, ThreadWorkers, Workers
from cookoff.search_cv.migrations import OLD_FORMATS, JournalMigration
from cookoff.search_cv.planners import FullTrainingPlanner, HalvingPlanner
from cookoff.search_cv.task import SearchTask
from cookoff.search_cv.training import ignore_convergence_warnings, run_trial
from cookoff.search_cv.trials import TrialHistory

_JOURNAL_FORMAT = "cookoff search 3"
_DERIVED_HEADER_KEYS = ("cv", "rungs", "resource", "metadata routing")


@dataclass(frozen=True)
class SearchRunner:
    """Runs planners on the workers that the user's `executor` and `n_jobs` select."""

    executor: Any
    n_jobs: int | None

    def run(
        self, task: SearchTask, planner: Planner, journal: Journal, **loop_params: Any
    ) -> LoopSummary:
        # Warning filters are shared by all threads. This outer context restores them at the end.
        with ignore_convergence_warnings(task), self._make_workers(task) as workers:
            return run_loop(planner, workers, journal, clock=time.perf_counter, **loop_params)

    def train_all_rungs(
        self,
        task: SearchTask,
        params_by_trial: dict[int, dict[str, Any]],
        timeout_seconds: float | None = None,
    ) -> dict[int, TrialHistory]:
        task = replace(task, raises_errors=False)
        planner = FullTrainingPlanner(task, params_by_trial)
        summary = self.run(task, planner, Journal(), deadline=timeout_seconds)
        if summary.status is LoopStatus.WORKERS_LOST:
            raise RuntimeError(f"The workers were lost: {summary.error_message}")
        return planner.trials

    def _make_workers(self, task: SearchTask) -> Workers:
        if self.executor is not None:
            return make_workers(run_trial, task, self.executor, self.n_jobs)
        if self.n_jobs is None and not task.options.synchronous:
            # As in scikit-learn: one trial at a time, with as many threads as the estimator uses.
            task = replace(task, is_single_threaded=False)
            return ThreadWorkers(JobRunner(run_trial, task, limit_threads=False), 1)
        releases_gil = is_from_library("cookoff", get_final_step(task.estimator)[1])
        n_jobs = 1 if self.n_jobs is None else self.n_jobs
        return make_workers(run_trial, task, None, n_jobs, use_processes=not releases_gil)


def read_search_header(path: Any) -> Header:
    """Return the header of the search journal at `path`, or {} if there is none."""
    header = read_header(path)
    return header if header.get("format") in (_JOURNAL_FORMAT, *OLD_FORMATS) else {}


def open_search_journal(
    path: Any, task: SearchTask, space: Space, scoring: Any, reduction_factor: float
) -> AbstractContextManager[Journal]:
    """Open the journal at `path`, which must be of this search. With None, it is in memory."""
    if path is None:
        return Journal()
    fit_params, score_params, _, consumers = task.metadata
    options = vars(task.options)
    inputs = {
        "X": task.X,
        "y": task.y,
        "sample_weight": task.score_weights,
        "fit parameters": {k: v for k, v in fit_params.items() if v is not task.score_weights},
        "estimator": task.estimator,
        "param_distributions": space,
        "scoring": scoring,
        # Defaults are omitted, so that adding an option does not invalidate existing journals.
        "options": {k: v for k, v in options.items() if v != getattr(SchedulerOptions, k)},
        "cv": task.folds,
    }
    routing = None if consumers is None else compute_fingerprint(consumers, score_params)
    header = {
        "format": _JOURNAL_FORMAT,
        "seed": task.seed,
        "resource": task.resource,
        "rungs": list(task.rungs),
        "reduction_factor": reduction_factor,
        **{name: compute_fingerprint(value) for name, value in inputs.items()},
        "metadata routing": routing,
    }
    migration = JournalMigration(path, header, _DERIVED_HEADER_KEYS, inputs, task, space)
    return open_journal(path, header, migration=migration, derived_keys=_DERIVED_HEADER_KEYS)


def print_record(planner: HalvingPlanner, verbose: int, record: JobRecord) -> None:
    trial = planner.trials[record.job.trial]
    is_best = trial is planner.best_trial and record.error is None
    if is_best or verbose > 1:
        outcome = f"score {trial.score:.6g}" if record.error is None else repr(record.error)
        print(
            f"{record.end_time:7.1f} s  trial {trial.number} at {record.job.resource}: "
            f"{outcome}{' (best)' if is_best else ''}"
        )


def get_stop_reason(planner: HalvingPlanner, summary: LoopSummary) -> StopReason | None:
    if summary.status is LoopStatus.WORKERS_LOST:
        return StopReason.WORKERS_LOST
    if summary.status is LoopStatus.DEADLINE or planner.is_finishing:
        return StopReason.TIME_BUDGET
    return planner.scheduler.stop_reason


def check_outcome(planner: HalvingPlanner, summary: LoopSummary) -> None:
    """Raise if no trial has a result. Otherwise warn about the trials that have none."""
    warn = partial(warnings.warn, stacklevel=4)
    if summary.status is LoopStatus.WORKERS_LOST:
        cause = f"The workers were lost ({summary.error_message})"
        if planner.best_trial is None:
            raise RuntimeError(f"{cause} before any trial had a result.")
        warn(f"{cause}, so the search ends with its best trial so far.")
    if failed := [trial for trial in planner.trials.values() if trial.error is not None]:
        first = failed[0]
        cause = f"The first was trial {first.number}, with {first.params}: {first.error}"
        if planner.best_trial is None:
            raise ValueError(
                f"All {len(failed)} trials failed. {cause}\n"
                "error_score='raise' shows the traceback."
            )
        warn(f"{len(failed)} trials failed. {cause}", FitFailedWarning)
    if abandoned := planner.abandoned_trials:
        warn(
            f"Trials that exceeded their timeout were abandoned: {len(abandoned)}. The first was "
            f"trial {abandoned[0].number}, with {abandoned[0].params}. On a thread, such a trial "
            "keeps a core busy until it ends, so remove these values from param_distributions."
        )
