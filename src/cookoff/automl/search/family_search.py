"""The successive halving of one family, and the cost of its jobs."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from cookoff.automl.config import FitConfig
from cookoff.automl.data.training_set import TrainingSet
from cookoff.automl.search.proposals import TrialProposer
from cookoff.automl.search.trial import TrialDetails, TrialPlan
from cookoff.families.base import Capability, Cost, Family, Params, Shape, has_capability
from cookoff.search.jobs import JobRecord, TrialStatus
from cookoff.search.scheduler import Scheduler


@dataclass(frozen=True)
class JobCostModel:
    """`Family.cost` for a job of `n_fits` fits, of which `n_threads` run in parallel."""

    family: Family
    shape: Shape
    n_fits: int
    n_threads: int
    max_bytes: float = math.inf

    @property
    def n_rounds(self) -> int:
        return -(-self.n_fits // self.n_threads)

    def estimate(self, params: Params, resource: int) -> Cost:
        cost = self.family.cost(self.shape, params, resource)
        return Cost(self.n_rounds * cost.seconds, self.n_fits * cost.bytes)

    def find_max_resource(self, params: Params, seconds: float, limit: int) -> int:
        """Return the largest resource up to `limit` within `seconds` and `max_bytes`, or 0."""

        def is_affordable(resource: int) -> bool:
            cost = self.estimate(params, resource)
            return cost.seconds <= seconds and cost.bytes <= self.max_bytes

        if is_affordable(limit):
            return limit
        low, high = 0, limit
        while high - low > max(1, low // 32):  # Bisect to within 3%.
            middle = (low + high) // 2
            low, high = (middle, high) if is_affordable(middle) else (low, middle)
        return low


class FamilySearch:
    """Its trials are numbered from 0. `Job.trial` is a separate id, unique across families.

    `first_budget` is the time budget of the run that is being continued, if any.
    """

    def __init__(
        self,
        family: Family,
        data: TrainingSet,
        config: FitConfig,
        bytes_per_slot: float = math.inf,
        first_budget: float | None = None,
    ) -> None:
        self.family, self._config, self._policy = family, config, config.policy
        self.is_black_box = has_capability(family, Capability.BLACK_BOX)
        self.is_strong = family.prior_share >= config.policy.min_strong_prior
        self.folds = data.get_fold_indices(family)
        shape, n_threads = data.get_shape(family, self.folds[0]), data.count_threads(family)
        max_bytes = n_threads * bytes_per_slot
        self.costs = JobCostModel(family, shape, len(self.folds), n_threads, max_bytes)
        self.proposer = TrialProposer(
            family, shape, data, config.policy, runs_ablations=family is config.families[0]
        )
        self.rungs = self._choose_rungs(first_budget)
        #: This many of its trials start before any later trial of another family.
        self.n_initial_trials = self.proposer.n_ablations
        self.spent_seconds = 0.0
        #: Each trial's last successful job, by trial number.
        self.last_records: dict[int, JobRecord] = {}
        self._n_ended_jobs = 0
        self._converged_trials: set[int] = set()
        #: For each promotion, its resource and the fraction by which it lowered the loss.
        self._promotions: list[tuple[float, float]] = []
        #: Measured over estimated seconds: of each trial's last job, and their moving average.
        self._runtime_ratios: dict[int, float] = {}
        self._mean_runtime_ratio = 1.0
        self.set_max_trials(None)

    def set_max_trials(self, max_trials: int | None) -> None:
        if (n_distinct := self.proposer.max_distinct_trials) is not None:
            max_trials = n_distinct if max_trials is None else min(n_distinct, max_trials)
        config, factor = self._config, self._policy.reduction_factor
        self.scheduler = Scheduler(self.rungs, factor, max_trials, config.options, seed=config.seed)

    @property
    def n_trials(self) -> int:
        return len(self.scheduler.trials)

    @property
    def has_pending_ablations(self) -> bool:
        max_trials = self.scheduler.max_trials or sys.maxsize
        return self.n_trials < min(self.proposer.n_ablations, max_trials)

    @property
    def is_disabled(self) -> bool:
        """Whether it is a black box without a result, after several failures or a long one."""
        max_seconds = self._policy.first_job_fraction * (self._config.time_budget or math.inf)
        has_failed_often = self._n_ended_jobs >= self._policy.max_failures
        is_exhausted = has_failed_often or self.spent_seconds > max_seconds
        return self.is_black_box and not self.last_records and is_exhausted

    @property
    def benefits_from_promotion(self) -> bool:
        """Whether the promotions to the highest resources lowered the loss. True before any."""
        gains = [gain for _, gain in sorted(self._promotions)[-self._policy.n_top_promotions :]]
        return not gains or sum(gains) / len(gains) > self._policy.min_promotion_gain

    def build_plan(self, number: int) -> TrialPlan:
        if (record := self.last_records.get(number)) is None:
            return TrialPlan(number, len(self.rungs))
        details = TrialDetails.from_record(record)
        return TrialPlan(
            number,
            len(self.rungs),
            previous_resource=int(record.job.resource),
            previous_details=details.fold_details,
            loss_curve=details.loss_curve,
        )

    def get_runtime_ratio(self, number: int) -> float:
        return self._runtime_ratios.get(number, self._mean_runtime_ratio)

    def estimate_seconds(self, number: int, resource: int) -> float:
        """Estimate the duration of a job, without building its feature matrices."""
        cost = self.costs.estimate(self.proposer.get_params(number), resource)
        return self.get_runtime_ratio(number) * cost.seconds

    def estimate_preprocessing_seconds(self, *, has_crosses: bool = False) -> float:
        row_seconds = self.costs.shape.columns * self._policy.preprocessing_seconds_per_cell
        row_seconds += has_crosses * self._policy.crosses_seconds_per_row
        return self.costs.n_rounds * self.costs.shape.rows * row_seconds

    def find_max_resource(self, number: int, seconds: float) -> int:
        """Return the largest resource that fits into `seconds` and the memory, or 0."""
        params, ratio = self.proposer.get_params(number), self.get_runtime_ratio(number)
        return self.costs.find_max_resource(params, seconds / ratio, self.rungs[-1])

    def has_memory_for(self, number: int, resource: int) -> bool:
        cost = self.costs.estimate(self.proposer.get_params(number), resource)
        return cost.bytes <= self.costs.max_bytes

    def has_converged(self, number: int) -> bool:
        return number in self._converged_trials

    def can_promote(self, number: int, seconds: float) -> bool:
        """Return whether the trial is paused, and a job within `seconds` can improve it."""
        if self.scheduler.trials[number].status != TrialStatus.PAUSED or self.has_converged(number):
            return False
        last_seconds = self.estimate_seconds(number, int(self.last_records[number].job.resource))
        max_seconds = min(self.estimate_seconds(number, self.rungs[-1]), seconds)
        return max_seconds >= self._policy.min_cost_growth * last_seconds

    def observe(self, number: int, record: JobRecord) -> None:
        """Record the end of a job. Without a time budget, measured times must have no effect."""
        is_timed = self._config.time_budget is not None
        estimated_seconds = self.costs.estimate(record.job.params, int(record.job.resource)).seconds
        self.spent_seconds += record.seconds if is_timed else estimated_seconds
        self._n_ended_jobs += 1
        if record.error is not None:
            return
        if previous := self.last_records.get(number):
            gain = (previous.loss - record.loss) / (abs(previous.loss) or 1)
            self._promotions.append((record.job.resource, gain))
        elif self.proposer.sampler is not None:
            self.proposer.sampler.observe(number, record.loss)
        self.last_records[number], details = record, TrialDetails.from_record(record)
        self._converged_trials.discard(number)
        if details.converged:
            self._converged_trials.add(number)
        if is_timed:
            # A job of a resumed run may have had other folds or threads.
            n_rounds = -(-len(details.fold_details) // record.job.n_threads)
            work = details.work_fraction * n_rounds / self.costs.n_rounds
            ratio = details.fit_seconds / (estimated_seconds * work)
            rate = self._policy.runtime_learning_rate if self._runtime_ratios else 1.0
            self._mean_runtime_ratio = self._mean_runtime_ratio ** (1 - rate) * ratio**rate
            self._runtime_ratios[number] = ratio

    def _choose_rungs(self, first_budget: float | None) -> list[int]:
        """Lower the first rung of `Family.ladder`, and drop the rungs beyond the time budget."""
        rungs, budget = self.family.ladder(self.costs.shape), self._config.planned_seconds
        costs, params = replace(self.costs, max_bytes=math.inf), self.proposer.get_params(0)
        # A continued run keeps its first rung, so that its records remain comparable.
        first_seconds = self._policy.first_job_fraction * (first_budget or budget)
        first = max(costs.find_max_resource(params, first_seconds, rungs[0]), rungs[0] // 4, 1)
        if first > 0.6 * rungs[0]:
            first = rungs[0]
        top = costs.find_max_resource(params, self._policy.max_job_fraction * budget, rungs[-1])
        higher = [resource for resource in rungs if resource > first]
        # The estimate may be too high, so a timed search keeps one more rung.
        n_extra = self._config.time_budget is not None
        return [first, *higher[: sum(resource <= top for resource in higher) + n_extra]]


def build_family_searches(
    data: TrainingSet,
    config: FitConfig,
    bytes_per_slot: float = math.inf,
    first_budget: float | None = None,
    resumed_records: Iterable[JobRecord] = (),
) -> list[FamilySearch]:
    """Give an initial trial to each family that is strong, cheap or named by the user."""
    searches = [
        FamilySearch(family, data, config, bytes_per_slot, first_budget)
        for family in data.families.values()
    ]

    def is_cheap(search: FamilySearch) -> bool:
        seconds = search.estimate_seconds(0, search.rungs[0])
        seconds += search.estimate_preprocessing_seconds()
        return seconds <= config.policy.cheap_job_fraction * config.planned_seconds

    ranked = sorted(
        searches, key=lambda s: (not s.is_strong, not is_cheap(s), -s.family.prior_share)
    )
    are_named = config.requested_families is not None
    initial = [search for search in ranked if are_named or search.is_strong or is_cheap(search)]
    for search in initial:
        search.n_initial_trials = max(search.n_initial_trials, 1)
    if config.max_trials is not None:
        started = {(record.job.family, record.job.trial) for record in resumed_records}
        counts = np.array([sum(name == s.family.name for name, _ in started) for s in searches])
        _allocate_trials(counts, searches, initial, config.max_trials)
        for search, count in zip(searches, counts.tolist(), strict=True):
            search.set_max_trials(count)
    return [search for search in searches if search.scheduler.max_trials != 0]


def _allocate_trials(
    counts: np.ndarray, searches: list[FamilySearch], initial: list[FamilySearch], total: int
) -> None:
    """Raise the sum of `counts` to `total`: 1 for each of `initial`, then by Sainte-Laguë."""
    untried = [index for index in map(searches.index, initial) if not counts[index]]
    counts[untried[: max(0, total - counts.sum())]] = 1
    weights = np.sqrt([search.family.prior_share for search in searches])
    limits = [search.scheduler.max_trials or total for search in searches]
    for _ in range(min(total, sum(limits)) - counts.sum()):
        counts[np.argmax(np.where(counts < limits, weights / (2 * counts + 1), -1))] += 1
