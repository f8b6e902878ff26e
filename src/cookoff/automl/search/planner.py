"""Which trial runs next, and to which resource.

In the exploration phase, each family gets time in proportion to its priority. The finishing phase
starts when the remaining time just covers it, and promotes the ensemble's members. Without a time
budget, the deadline is infinite and `SimulatedClockPlanner` supplies the time.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from copy import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from cookoff.automl.data.training_set import FeatureKey, TrainingSet
from cookoff.automl.ensemble.selection import Candidate, CandidatePool
from cookoff.automl.search.family_search import FamilySearch
from cookoff.automl.search.finishing import (
    PromotionCandidate,
    allocate_seconds,
    select_promotion_candidates,
)
from cookoff.automl.search.policy import Policy
from cookoff.automl.search.trial import TrialDetails, TrialOutput, TrialPlan
from cookoff.model.history import FitStopReason
from cookoff.search.jobs import Job, JobRecord
from cookoff.search.scheduler import Step

#: The arguments of `Planner.tell`.
type EndedJob = tuple[JobRecord, TrialOutput | None]


class _RunningJob(NamedTuple):
    search: FamilySearch
    start_time: float
    expected_end_time: float


class _Bid(NamedTuple):
    """A family's next job in the exploration phase."""

    #: The family's seconds, including this job, over its priority. The lowest bid runs next.
    virtual_time: float
    search: FamilySearch
    step: Step
    seconds: float
    max_rung: int


class SearchPlanner:
    """Implements `Planner` over the successive halving of all families."""

    def __init__(
        self, data: TrainingSet, searches: list[FamilySearch], policy: Policy, deadline: float
    ) -> None:
        self.searches = {search.family.name: search for search in searches}
        self.pool = CandidatePool(data)
        self.records: list[JobRecord] = []
        #: [seconds, the ensemble's loss] at each improvement.
        self.progress: list[list[float]] = []
        #: By trial id.
        self.running: dict[int, _RunningJob] = {}
        self._data, self._policy, self._deadline = data, policy, deadline
        #: By family name and trial number.
        self._trial_ids: dict[tuple[str, int], int] = {}
        self._built_features: set[tuple[FeatureKey, int]] = set()
        self._released_ids: list[int] = []
        self._is_finishing = self._is_stopping_early = False

    @property
    def stop_reason(self) -> FitStopReason:
        if self._is_stopping_early:
            return FitStopReason.PLATEAU
        return (
            FitStopReason.TIME_BUDGET
            if self._deadline < math.inf
            else FitStopReason.ALL_TRIALS_DECIDED
        )

    def ask(self, now: float, n_slots: int) -> Job | None:
        self._is_stopping_early = self._is_stopping_early or self._has_plateaued(now)
        self._is_finishing = (
            self._is_finishing or self._is_stopping_early or self._should_finish(now, n_slots)
        )
        initial = [s for s in self.searches.values() if s.n_trials < s.n_initial_trials]
        job = self._plan_exploration_job(now, initial)
        if job is None and self._is_finishing:
            job = self._plan_finishing_job(now, n_slots)
        if job is None and not self._is_stopping_early:
            job = self._plan_exploration_job(now, self.searches.values())
        if job is None and not self._is_finishing and not self.running:
            self._is_finishing = True
            job = self._plan_finishing_job(now, n_slots)
        return job

    def tell(self, record: JobRecord, output: TrialOutput | None) -> Iterable[int]:
        search = self.running.pop(record.job.trial).search
        number = TrialPlan.from_job(record.job).number
        if record.stopped:
            search.scheduler.withdraw(number, retry=False)
            self._released_ids.append(record.job.trial)
        else:
            self._report_loss(search, number, record, self._compute_row_losses(output))
        self._record_result(search, number, record, output)
        released_ids, self._released_ids = self._released_ids, []
        return released_ids

    def restore_trial(self, job: Job) -> None:
        """Give a trial the id and the hyperparameters that it had in the resumed run."""
        number = TrialPlan.from_job(job).number
        self._trial_ids[job.family, number] = job.trial
        self.searches[job.family].proposer.started_params[number] = job.params

    def replay(self, record: JobRecord, output: TrialOutput | None) -> None:
        """Record a result of the resumed run, whose family may have had more rungs."""
        search, number = self.searches[record.job.family], TrialPlan.from_job(record.job).number
        rung = min(record.job.rung, len(search.rungs) - 1)
        search.scheduler.replay(number, rung, _get_ranking_loss(record))
        self._record_result(search, number, record, output)

    def _compute_priority(self, search: FamilySearch) -> float:
        """Return the family's ensemble weight, plus a prior that decays with its relative loss."""
        policy, name = self._policy, search.family.name
        prior = policy.prior_weight * search.family.prior_share
        if (family_best := self.pool.get_family_best(name)) is not None:
            best_loss, loss = (abs(c.record.loss) + 1e-300 for c in (self.pool.best, family_best))
            decay = min(1.0, best_loss / loss) ** policy.prior_decay_exponent
            prior *= max(policy.min_prior_factor, decay)
        return prior + sum(self.pool.get_family_weights(name).values())

    def _plan_exploration_job(self, now: float, searches: Iterable[FamilySearch]) -> Job | None:
        remaining, policy = self._deadline - now, self._policy
        bids = [bid for search in searches if (bid := self._make_bid(search, remaining))]
        if not bids:
            return None
        _, search, step, seconds, max_rung = min(bids, key=lambda bid: bid.virtual_time)
        search.scheduler.ask(None, max_rung)
        min_timeout = policy.max_exploration_job_fraction * self._deadline
        timeout = max(policy.timeout_factor * seconds, min_timeout)
        if search.is_black_box and step.trial == step.rung == 0:
            timeout = max(policy.black_box_job_fraction, 1 / len(self.searches)) * self._deadline
        return self._start_job(search, step, step.resource, now, min(remaining, timeout))

    def _make_bid(self, search: FamilySearch, remaining: float) -> _Bid | None:
        """Bid for the family's step at the highest rung that fits into the time and the memory."""
        if search.is_disabled:
            return None
        policy, is_ablation = self._policy, search.has_pending_ablations
        for max_rung in reversed(range(1 if is_ablation else len(search.rungs))):
            if (step := self._peek_step(search, max_rung)) is None:
                continue
            seconds = self._estimate_job_seconds(search, step.trial, step.resource)
            # A new trial may take twice as long: it cannot be shortened, and a family needs one.
            limit = policy.max_exploration_job_fraction * self._deadline * (1 + (step.rung == 0))
            is_only_job = not (self.pool.ranked or self.running)
            has_time = is_only_job or seconds <= min(policy.time_margin * remaining, limit)
            if has_time and search.has_memory_for(step.trial, step.resource):
                running = (job for job in self.running.values() if job.search is search)
                running_seconds = sum(job.expected_end_time - job.start_time for job in running)
                total_seconds = search.spent_seconds + running_seconds + seconds
                virtual_time = (
                    0.0 if is_ablation else total_seconds / self._compute_priority(search)
                )
                return _Bid(virtual_time, search, step, seconds, max_rung)
        return None

    def _list_promotion_candidates(self, now: float) -> list[PromotionCandidate]:
        priorities = {search: self._compute_priority(search) for search in self.searches.values()}
        remaining = self._deadline - now
        return select_promotion_candidates(priorities, self.pool, remaining, self._policy)

    def _should_finish(self, now: float, n_slots: int) -> bool:
        policy, elapsed = self._policy, now / self._deadline
        if not policy.earliest_finishing_fraction <= elapsed < policy.latest_finishing_fraction:
            return elapsed >= policy.latest_finishing_fraction
        seconds = [candidate.top_rung_seconds for candidate in self._list_promotion_candidates(now)]
        required_seconds = max(sum(seconds) / n_slots, *seconds, 0)
        return required_seconds >= policy.time_margin * (self._deadline - now)

    def _plan_finishing_job(self, now: float, n_slots: int) -> Job | None:
        remaining, policy = self._deadline - now, self._policy
        ends = (job.expected_end_time for job in self.running.values())
        free_seconds = n_slots * remaining - sum(min(remaining, max(0.0, t - now)) for t in ends)
        queue = self._list_promotion_candidates(now)
        queue[1:] = [each for each in queue[1:] if each.priority >= policy.min_finishing_priority]
        while queue:
            seconds = allocate_seconds(queue, remaining, free_seconds, policy)
            _, search, number = queue.pop(0)
            resource = search.find_max_resource(number, policy.time_margin * seconds)
            last_resource = int(search.last_records[number].job.resource)
            if resource <= last_resource:
                continue
            last_seconds = search.estimate_seconds(number, last_resource)
            growth = search.estimate_seconds(number, resource) / last_seconds
            if resource == search.rungs[-1] or growth >= policy.min_cost_growth:
                next_rung = search.scheduler.trials[number].rung + 1
                rung = max(next_rung, sum(each <= resource for each in search.rungs) - 1)
                timeout = min(remaining, policy.finishing_timeout_factor * seconds)
                step = search.scheduler.promote(number, rung)
                return self._start_job(search, step, resource, now, timeout)
        return None

    def _has_plateaued(self, now: float) -> bool:
        if not self.progress or self._deadline == math.inf:
            return False
        policy, best_loss = self._policy, self.progress[-1][1]
        is_early = now <= policy.early_plateau_seconds
        n_results, min_gain = policy.early_plateau if is_early else policy.plateau
        threshold = best_loss + min_gain * abs(best_loss)
        plateau_start = next(seconds for seconds, loss in self.progress if loss <= threshold)
        if len(self.records) <= n_results:
            return False
        return plateau_start < min(self.records[-n_results].end_time, now / 3)

    def _get_feature_key(self, search: FamilySearch, number: int) -> tuple[FeatureKey, int]:
        params = search.proposer.get_params(number)
        return FeatureKey.from_params(search.family, params), search.folds[0]

    def _estimate_job_seconds(self, search: FamilySearch, number: int, resource: int) -> float:
        seconds = search.estimate_seconds(number, resource)
        if (key := self._get_feature_key(search, number)) not in self._built_features:
            seconds += search.estimate_preprocessing_seconds(has_crosses=key[0].keys)
        return seconds

    def _start_job(
        self, search: FamilySearch, step: Step, resource: int, now: float, timeout: float
    ) -> Job:
        name, number = search.family.name, step.trial
        plan = search.build_plan(number)
        if self._deadline < math.inf:
            plan = replace(plan, remaining_seconds=self._deadline - now, timeout_seconds=timeout)
        params = search.proposer.started_params[number] = search.proposer.get_params(number)
        if (name, number) not in self._trial_ids:
            used_ids = set(self._trial_ids.values())
            self._trial_ids[name, number] = next(i for i in count() if i not in used_ids)
        trial_id = self._trial_ids[name, number]
        seconds = min(timeout, self._estimate_job_seconds(search, number, resource))
        self.running[trial_id] = _RunningJob(search, now, now + seconds)
        self._built_features.add(self._get_feature_key(search, number))
        n_threads = search.costs.n_threads
        return Job(trial_id, step.rung, resource, params, name, plan.to_json(), n_threads)

    def _record_result(
        self, search: FamilySearch, number: int, record: JobRecord, output: TrialOutput | None
    ) -> None:
        self.records.append(record)
        search.observe(number, record)
        if output is None:
            return
        self.pool.add(Candidate(record, output))
        last_time, last_loss = self.progress[-1] if self.progress else (0.0, math.inf)
        if self.pool.loss < last_loss:
            self.progress.append([max(record.end_time, last_time), self.pool.loss])
        if number < search.proposer.n_ablations and not record.error:
            self._apply_ablations(search)
        for name, other in self.searches.items():
            family_best = self.pool.get_family_best(name)
            family_params = family_best.record.job.params if family_best else {}
            other.proposer.set_incumbents(family_params, self.pool.best.record.job.params)

    def _apply_ablations(self, search: FamilySearch) -> None:
        """Once all ablations have ended, add an initial trial with the best preprocessing."""
        records = map(search.last_records.get, range(search.proposer.n_ablations))
        ablations = [record for record in records if record is not None and record.job.rung == 0]
        if len(ablations) < search.proposer.n_ablations:
            return
        best = min(ablations, key=lambda record: record.loss)
        if ablations[0].loss - best.loss > self._policy.min_ablation_gain * abs(best.loss):
            for other in self.searches.values():
                if other.is_strong and not other.proposer.has_tried_preprocessing(best.job.params):
                    other.n_initial_trials = max(other.n_initial_trials, other.n_trials + 1)

    def _report_loss(
        self,
        search: FamilySearch,
        number: int,
        record: JobRecord,
        row_losses: np.ndarray | None = None,
    ) -> None:
        released = search.scheduler.tell(number, _get_ranking_loss(record), row_losses)
        self._released_ids += [self._trial_ids[search.family.name, each] for each in released]

    def _compute_row_losses(self, output: TrialOutput | None) -> np.ndarray | None:
        data = self._data
        if output is None or data.options.paired_test_level is None:
            return None
        row_losses = data.objective.compute_row_losses(data.y_valid, output.predictions)
        return data.weights_valid * row_losses

    def _peek_step(self, search: FamilySearch, max_rung: int) -> Step | None:
        """Return the family's next step. Converged trials are promoted without a job."""
        while (step := search.scheduler.peek(None, max_rung)) and search.has_converged(step.trial):
            search.scheduler.ask(None, max_rung)
            self._report_loss(search, step.trial, search.last_records[step.trial])
        return step


def _get_ranking_loss(record: JobRecord) -> float:
    return record.loss if record.error else TrialDetails.from_record(record).ranking_loss


class SimulatedClockPlanner:
    """Runs `planner` on `n_slots` simulated cores, on which each job takes its estimated time.

    The real workers run at any speed, and each result waits until its simulated end. A seed thus
    gives the same model on any workers. A job for which `load_result` has the result of an earlier
    run needs no worker, so a resumed search repeats the same decisions.
    """

    def __init__(
        self, planner: SearchPlanner, n_slots: int, load_result: Callable[[Job], EndedJob | None]
    ) -> None:
        self._planner, self._n_slots, self._load_result = planner, n_slots, load_result
        self._now = 0.0
        self._queue: deque[Job] = deque()
        self._pending_results: dict[int, EndedJob] = {}
        self._advance_clock()

    def ask(self, now: float, n_slots: int) -> Job | None:
        return self._queue.popleft() if self._queue else None

    def tell(self, record: JobRecord, output: TrialOutput | None) -> Iterable[int]:
        self._pending_results[record.job.trial] = record, output
        return self._advance_clock()

    def flush(self) -> None:
        """Pass all pending results to the planner, after a search that ended early."""
        while self._pending_results:
            self._planner.tell(*self._pending_results.popitem()[1])

    def _advance_clock(self) -> list[int]:
        planner, running, released_ids = self._planner, self._planner.running, list[int]()
        while True:
            while len(running) < self._n_slots and (job := planner.ask(self._now, self._n_slots)):
                if result := self._load_result(job):
                    self._pending_results[job.trial] = result
                else:
                    self._queue.append(job)
            next_id = min(running, key=lambda i: (running[i].expected_end_time, i), default=None)
            if next_id is None or next_id not in self._pending_results:
                return released_ids
            self._now = running[next_id].expected_end_time
            released_ids += planner.tell(*self._pending_results.pop(next_id))
