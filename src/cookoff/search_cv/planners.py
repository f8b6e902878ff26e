"""The planners of `ASHASearchCV`: successive halving under a time budget, and full training."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from statistics import median
from typing import Any

from cookoff.search.costs import MAX_EXPONENT, PowerLawCost
from cookoff.search.jobs import Job, JobRecord
from cookoff.search.scheduler import Scheduler, Step
from cookoff.search.space import Sampler
from cookoff.search_cv.task import SearchTask
from cookoff.search_cv.trials import TrialHistory, TrialProgress

#: The key of `Sampler.get_state` in the `Job.plan` of a trial's first job.
SAMPLER_STATE_KEY = "sampler"

# The following fractions are of the time budget.
# Spent on exploration, however long the best trial's promotions and refit would take.
_MIN_EXPLORATION_FRACTION = 0.5
# Spent on the search, even if the refit alone would exceed the budget.
_MIN_SEARCH_FRACTION = 0.25
# The time that stopped jobs have to deliver a result.
_GRACE_FRACTION = 0.02
# The lower bound of a job's timeout, after which it counts as a straggler.
_MIN_TIMEOUT_FRACTION = 0.05
# The timeout before the first result, when there is no runtime estimate.
_INITIAL_TIMEOUT_FRACTION = 0.25
# Reserved if there is a straggler, which uses up the grace period and slows down the refit.
_STRAGGLER_RESERVE_FRACTION = 0.1

# A job's timeout is this many times its estimated runtime.
_TIMEOUT_FACTOR = 10
# After the budget is spent without a result, this many failed trials end the search.
_MAX_FAILURES = 10
# Timings vary between runs by about this factor.
_RUNTIME_MARGIN = 1.2
# Fixed costs hide the true exponent on small subsets of the rows, so it has a lower bound.
_MIN_ROW_EXPONENT = 1.5
# The exponent is the median over this many recent promotions.
_EXPONENT_WINDOW = 9


class HalvingPlanner:
    """Follows the scheduler. Under a time budget, it reserves time to finish the best trial."""

    def __init__(
        self,
        task: SearchTask,
        scheduler: Scheduler,
        sampler: Sampler,
        time_budget: float | None,
        refit: bool,
    ) -> None:
        self.scheduler = scheduler
        self.trials: dict[int, TrialHistory] = {}
        self.best_trial: TrialHistory | None = None
        #: The trials that had exceeded their timeout when the search ended.
        self.abandoned_trials: list[TrialHistory] = []
        #: Whether the time budget has ended the exploration.
        self.is_finishing = False
        self.grace_seconds = _GRACE_FRACTION * (time_budget or 0)
        #: The time on the journal's clock at which this run's budget starts.
        self.budget_start_time = 0.0
        self._task, self._sampler = task, sampler
        self._budget, self._refit = time_budget, refit
        #: By trial, when its running job started. The oldest is first.
        self._start_times: dict[int, float] = {}
        self._stragglers: set[int] = set()
        self._runtimes = _RuntimeEstimator(task)
        #: Finite if the refit can use a subset of the rows to meet the budget.
        self._max_refit_seconds = math.inf
        if time_budget is not None and task.has_row_resource and not task.is_pairwise:
            self._max_refit_seconds = (1 - _MIN_EXPLORATION_FRACTION) * time_budget

    def resume(self, records: Iterable[JobRecord]) -> None:
        """Replay the `records` of an earlier run. The time budget starts at that run's end."""
        for record in records:
            job = record.job
            self.budget_start_time = max(self.budget_start_time, record.end_time)
            params = self._sampler.restore(job.trial, job.plan.get(SAMPLER_STATE_KEY, {}))
            if not record.stopped:
                self.trials.setdefault(job.trial, TrialHistory(job.trial, params))
                self.scheduler.replay(job.trial, job.rung, record.loss)
                self._add_record(record)

    def ask(self, now: float, n_slots: int) -> Job | None:
        step = self._ask_untimed() if self._budget is None else self._ask_timed(self._budget, now)
        if step is None:
            return None
        self._start_times[step.trial] = now
        if step.rung > 0:
            return self.trials[step.trial].make_job(self._task, step.rung)
        trial = TrialHistory(step.trial, self._sampler.settings(step.trial))
        self.trials[step.trial] = trial
        state = self._sampler.get_state(step.trial)
        plan = {SAMPLER_STATE_KEY: state} if state else {}
        return replace(trial.make_job(self._task, 0), plan=plan)

    def tell(self, record: JobRecord, payload: Any) -> Iterable[int]:
        number = record.job.trial
        del self._start_times[number]
        if record.stopped:
            if record.seconds > self._get_timeout(number):
                self.abandoned_trials.append(self.trials[number])
            self.scheduler.withdraw(number)
            return [number]
        if isinstance(payload, Exception):
            if payload.__traceback__ is None:  # It was pickled by another process.
                payload.add_note(record.details["traceback"])
            raise payload
        self._add_record(record)
        return self.scheduler.tell(number, record.loss, payload)

    def count_stragglers(self, now: float) -> int:
        """Return the number of running jobs that have exceeded their timeout.

        Each straggler doubles the timeout of the next job, in case all trials are simply slow.
        """
        self._stragglers = set()
        for number, start_time in self._start_times.items():
            if now - start_time > self._get_timeout(number) * 2 ** len(self._stragglers):
                self._stragglers.add(number)
        return len(self._stragglers)

    def get_deadline(self) -> float:
        """There is no deadline before the first result, since `fit` could return no model."""
        if self._budget is None or self.best_trial is None:
            return math.inf
        reserve = self._estimate_refit(self.best_trial, self.best_trial.rung)
        if self._stragglers:
            reserve += _STRAGGLER_RESERVE_FRACTION * self._budget
        search_seconds = max(_MIN_SEARCH_FRACTION * self._budget, self._budget - reserve)
        return self.budget_start_time + search_seconds

    def count_refit_rows(self, elapsed_seconds: float) -> int:
        """Return all rows, unless they are the resource and would exceed the remaining budget."""
        if self._budget is None or self.best_trial is None or self._max_refit_seconds == math.inf:
            return self._task.n_rows
        return self._runtimes.count_refit_rows(self.best_trial, self._budget - elapsed_seconds)

    def _add_record(self, record: JobRecord) -> None:
        trial = self.trials[record.job.trial]
        previous_progress = trial.progress
        trial.add(record)
        if record.job.rung == 0:
            self._sampler.observe(trial.number, record.loss)
        if record.error is None:
            self._runtimes.update(record.job.rung, previous_progress, trial.progress)
        candidates: Iterable[TrialHistory] = (trial, self.best_trial or trial)
        if trial is self.best_trial and not trial.succeeded:
            candidates = self.trials.values()
        successful = (candidate for candidate in candidates if candidate.succeeded)
        self.best_trial = min(successful, key=lambda t: (t.rank_key, t.number), default=None)

    def _ask_untimed(self) -> Step | None:
        """Start every trial first, and then fill the rungs from the bottom.

        No worker waits, and few promotions go to trials that later ones push below the cutoff.
        """
        scheduler, options = self.scheduler, self._task.options
        n_promotions = (scheduler.max_trials or math.inf) / scheduler.reduction_factor
        if n_promotions <= options.max_paused_states and options.max_total_resource is None:
            if (step := scheduler.ask("new")) is not None:
                return step
            for rung in range(1, self._task.top_rung):
                if (step := scheduler.ask("promotion", rung)) is not None:
                    return step
        return scheduler.ask()

    def _ask_timed(self, budget: float, now: float) -> Step | None:
        scheduler, best_trial, top_rung = self.scheduler, self.best_trial, self._task.top_rung
        remaining_seconds = self.budget_start_time + budget - now
        if best_trial is None:
            n_failed = sum(trial.error is not None for trial in self.trials.values())
            return None if remaining_seconds <= 0 and n_failed >= _MAX_FAILURES else scheduler.ask()

        def is_affordable(step: Step, max_seconds: float) -> bool:
            """The step must also leave time for the refit, in case its trial wins."""
            seconds = self._estimate_step(step)
            refit = self._estimate_refit(self.trials[step.trial], step.rung) if step.rung else 0.0
            return seconds <= max_seconds and seconds + refit <= remaining_seconds

        if not self.is_finishing:
            reserve = self._runtimes.estimate_promotion(best_trial, top_rung)
            reserve += self._estimate_refit(best_trial, top_rung)
            max_seconds = remaining_seconds - min(reserve, (1 - _MIN_EXPLORATION_FRACTION) * budget)
            if (step := scheduler.peek()) is None:
                # Wait for the running jobs, unless all are stragglers, which may never end.
                if not self._start_times or self._start_times.keys() - self._stragglers:
                    return None
            elif is_affordable(step, max_seconds):
                return scheduler.ask()
            elif (step := scheduler.peek("new")) and is_affordable(step, max_seconds):
                return scheduler.ask("new")
            self.is_finishing = True
            scheduler.finish()
        # A trial from a lower rung must not take the time that the best trial needs.
        step = scheduler.peek("best") if best_trial.rung < top_rung else None
        if step and step.rung > best_trial.rung and is_affordable(step, remaining_seconds):
            return scheduler.ask("best")
        for rung in range(top_rung, 0, -1):
            step = scheduler.peek("promotion", rung)
            if step and is_affordable(step, self.get_deadline() - now):
                return scheduler.ask("promotion", rung)
        return None

    def _get_timeout(self, number: int) -> float:
        if self._budget is None or self.best_trial is None:
            return _INITIAL_TIMEOUT_FRACTION * (self._budget or math.inf)
        seconds = self._estimate_step(self.scheduler.running[number])
        return max(_MIN_TIMEOUT_FRACTION * self._budget, _TIMEOUT_FACTOR * seconds)

    def _estimate_step(self, step: Step) -> float:
        if step.rung == 0:
            return self._runtimes.estimate_new_trial()
        return self._runtimes.estimate_promotion(self.trials[step.trial], step.rung)

    def _estimate_refit(self, trial: TrialHistory, rung: int) -> float:
        seconds = self._runtimes.estimate_refit(trial, rung) if self._refit else 0.0
        return min(seconds, self._max_refit_seconds)


class _RuntimeEstimator:
    """Estimates seconds from a trial's last job: linear in iterations, a power law in rows."""

    def __init__(self, task: SearchTask) -> None:
        self._task = task
        self._measured_exponents: deque[float] = deque(maxlen=_EXPONENT_WINDOW)
        # Until the exponent of the rows is measured, assume a kernel method.
        self._exponent = 2.0 if task.has_row_resource else 1.0
        self._n_first_jobs = 0
        self._first_job_seconds = 0.0

    def update(self, rung: int, previous: TrialProgress, current: TrialProgress) -> None:
        if rung == 0:
            self._n_first_jobs += 1
            self._first_job_seconds += current.fit_seconds + current.score_seconds
        elif self._task.has_row_resource and current.resource > previous.resource:
            cost = PowerLawCost(previous.resource, previous.full_fit_seconds)
            exponents = self._measured_exponents
            exponents.append(cost.compute_exponent(current.resource, current.full_fit_seconds))
            self._exponent = min(MAX_EXPONENT, max(_MIN_ROW_EXPONENT, median(exponents)))

    def estimate_new_trial(self) -> float:
        return _RUNTIME_MARGIN * self._first_job_seconds / max(1, self._n_first_jobs)

    def estimate_promotion(self, trial: TrialHistory, rung: int) -> float:
        """Return the seconds to take a paused trial to `rung`, through all rungs between."""
        amounts, progress = self._task.rungs[trial.rung + 1 : rung + 1], trial.progress
        if not amounts or progress.converged:
            return 0.0
        cost = self._get_fit_cost(trial)
        if progress.resumes:
            fit_seconds = cost.estimate_seconds(amounts[-1]) - cost.seconds
        else:
            fit_seconds = sum(map(cost.estimate_seconds, amounts))
        return fit_seconds + amounts[-1] / progress.resource * progress.score_seconds

    def estimate_refit(self, trial: TrialHistory, rung: int) -> float:
        """Return the seconds to fit on all rows, if `trial` wins on `rung`."""
        task, cost = self._task, self._get_fit_cost(trial)
        if task.has_row_resource:
            return cost.estimate_seconds(task.n_rows) / len(task.folds)
        amount = task.rungs[rung] if rung > trial.rung else trial.progress.best.resource
        return cost.estimate_seconds(amount) * task.n_rows / sum(len(f.train) for f in task.folds)

    def count_refit_rows(self, trial: TrialHistory, seconds: float) -> int:
        """Return the rows that a refit can use in `seconds`: at least those of the last job."""
        n_rows = self._task.n_rows
        cost = PowerLawCost(n_rows, self.estimate_refit(trial, trial.rung), self._exponent)
        if cost.seconds <= _RUNTIME_MARGIN * seconds:
            return n_rows
        return max(trial.progress.resource, int(cost.estimate_size(seconds)))

    def _get_fit_cost(self, trial: TrialHistory) -> PowerLawCost:
        seconds = _RUNTIME_MARGIN * trial.progress.full_fit_seconds
        return PowerLawCost(trial.progress.resource, seconds, self._exponent)


class FullTrainingPlanner:
    """Trains each of `params_by_trial` through every rung, without elimination."""

    def __init__(self, task: SearchTask, params_by_trial: dict[int, dict[str, Any]]) -> None:
        self.trials = {n: TrialHistory(n, params) for n, params in params_by_trial.items()}
        self._task = task
        self._queue = deque(self.trials.values())

    def ask(self, now: float, n_slots: int) -> Job | None:
        if not self._queue:
            return None
        trial = self._queue.popleft()
        return trial.make_job(self._task, trial.rung + 1)

    def tell(self, record: JobRecord, payload: Any) -> Iterable[int]:
        trial = self.trials[record.job.trial]
        trial.add(record)
        if record.error is not None or trial.rung == self._task.top_rung:
            return [trial.number]
        # Finishing one trial before the next keeps few models in memory.
        self._queue.appendleft(trial)
        return []
