"""Asynchronous successive halving (Li et al., 2020), without a clock, I/O or a model."""

import heapq
import math
import random
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from cookoff.argument_checks import check_count
from cookoff.search.jobs import StopReason, TrialStatus
from cookoff.search.options import SchedulerOptions, resolve_options

type StepKind = Literal["new", "promotion", "best"] | None
#: (loss, trial). The trial number breaks ties, so the order of arrival does not matter.
type _Entry = tuple[float, int]


class Step(NamedTuple):
    """An instruction from `Scheduler.ask` to train one trial up to one rung.

    Attributes
    ----------
    trial : int
        The trial number, counted from 0.
    rung : int
        The index of the rung to reach.
    resource : int or float
        The amount of the resource at that rung.
    previous_resource : int or float
        The amount that the trial has already been trained with. 0 for a new trial.
    """

    trial: int
    rung: int
    resource: Any
    previous_resource: Any


@dataclass(slots=True)
class Trial:
    """The state of one trial in `Scheduler.trials`.

    Attributes
    ----------
    status : {"running", "paused", "completed", "failed", "withdrawn"}
        A `TrialStatus`, which is a string enum.
    losses : dict of int to float
        The loss at each rung that the trial has reached.
    rung : int
        The index of the highest rung with a loss, or -1.
    """

    status: TrialStatus = TrialStatus.RUNNING
    losses: dict[int, float] = field(default_factory=dict)
    rung: int = -1


def make_rungs(min_resource: int, max_resource: int, reduction_factor: float = 3) -> list[int]:
    """Return a geometric resource schedule that ends exactly at `max_resource`.

    Parameters
    ----------
    min_resource : int
        The resource of the first rung, at least 1.
    max_resource : int
        The resource of the top rung, at least `min_resource`.
    reduction_factor : float, default=3
        The ratio of consecutive rungs, above 1. An intermediate rung within a factor
        `sqrt(reduction_factor)` of the top is omitted, since it would add little information.

    Returns
    -------
    rungs : list of int
        The increasing amounts of the resource.

    Examples
    --------
    >>> from cookoff import make_rungs
    >>> make_rungs(50, 500)
    [50, 150, 500]
    """
    check_reduction_factor(reduction_factor)
    check_count("min_resource", min_resource)
    check_count("max_resource", max_resource)
    if min_resource > max_resource:
        raise ValueError(f"min_resource={min_resource} is above max_resource={max_resource}.")
    rungs = [int(min_resource)]
    while (next_rung := max(rungs[-1] + 1, int(rungs[-1] * reduction_factor))) < max_resource:
        rungs.append(next_rung)
    if len(rungs) > 1 and rungs[-1] ** 2 * reduction_factor > max_resource**2:
        rungs.pop()
    return rungs if rungs[-1] == max_resource else [*rungs, int(max_resource)]


def check_reduction_factor(value: float) -> None:
    if not isinstance(value, Real) or not 1 < value < math.inf:
        raise ValueError(f"reduction_factor must be a number above 1, such as 3, got {value!r}.")


class Scheduler:
    """Asynchronous successive halving with an ask-and-tell interface, for your own training loop.

    `ask` returns the trial to train next and the rung to train it to, and `tell` reports the
    loss. Lower losses are better. Several steps may be running at once.

    Parameters
    ----------
    rungs : sequence of float
        The positive, increasing amounts of the resource at which trials pause and are compared.
        See `make_rungs`.
    reduction_factor : float, default=3
        The best `1 / reduction_factor` of each rung's trials are promoted.
    max_trials : int, default=None
        The number of trials to start. If None, `ask` starts trials until `finish` is called, and
        `options.synchronous` starts them in batches of `reduction_factor ** (len(rungs) - 1)`.
    options : SchedulerOptions, default=None
        The scheduler applies `synchronous`, `survival_probability`, `paired_test_level`,
        `max_total_resource`, `stop_at_one_trial` and `max_paused_states`. The other options
        concern the training loop. If None, the defaults are used.
    seed : int, default=0
        The seed for `options.survival_probability`.
    resumes : bool, default=True
        Whether a promoted trial continues its training, or restarts. This determines how much of
        `options.max_total_resource` a promotion uses.

    Attributes
    ----------
    trials : dict of int to Trial
        The state of each started trial, by trial number.
    running : dict of int to Step
        The steps that `ask` has returned and that have not been reported, by trial number.
    resource_used : float
        The total resource of all steps that were started and not withdrawn.

    Examples
    --------
    >>> from cookoff import Scheduler
    >>> scheduler = Scheduler([1, 3, 9], max_trials=9)
    >>> while step := scheduler.ask():
    ...     _ = scheduler.tell(step.trial, abs(step.trial - 4) + 1 / step.resource)
    >>> scheduler.best_trial, scheduler.stop_reason
    (4, 'every trial was decided')
    """

    def __init__(
        self,
        rungs: Sequence[float],
        reduction_factor: float = 3,
        max_trials: int | None = None,
        options: SchedulerOptions | None = None,
        *,
        seed: int = 0,
        resumes: bool = True,
    ) -> None:
        check_reduction_factor(reduction_factor)
        self.rungs = tuple(rungs)
        if not self.rungs or not all(low < high for low, high in pairwise((0, *self.rungs))):
            raise ValueError(f"rungs must be positive and increasing, got {list(rungs)!r}.")
        if max_trials is not None:
            check_count("max_trials", max_trials, 0)
        self.reduction_factor = reduction_factor
        self.max_trials = max_trials
        self.options = resolve_options(options)
        self.trials: dict[int, Trial] = {}
        self.running: dict[int, Step] = {}
        self.resource_used: float = 0
        self._seed = seed
        self._resumes = resumes
        self._top_rung = len(self.rungs) - 1
        self._rankings = [
            _RungRanking(reduction_factor, self.options, self._get_max_states(rung))
            for rung in range(len(self.rungs))
        ]
        self._next_new_trial = 0
        #: A heap of the numbers below `_next_new_trial` that were skipped or withdrawn.
        self._unstarted_trials: list[int] = []
        self._is_finishing = False
        self._batch_size = (
            math.ceil(reduction_factor**self._top_rung) if max_trials is None else max_trials
        )
        limit = self.options.max_total_resource
        if limit is not None and limit < (required := self._get_cost_to_top(-1)):
            raise ValueError(
                f"max_total_resource={limit!r} cannot take one trial to the top rung. "
                f"Raise it to at least {required}."
            )

    def ask(self, only: StepKind = None, max_rung: int | None = None) -> Step | None:
        """Start the next step. A promotion is preferred to a new trial.

        Parameters
        ----------
        only : {"new", "promotion", "best"}, default=None
            Restrict the step to a new trial, to a regular promotion, or to the best paused trial
            of the highest rung, even if that is below the cutoff.
        max_rung : int, default=None
            The index of the highest rung that the step may lead to.

        Returns
        -------
        step : Step or None
            None if no step is available until another result is reported, or the search has ended.
        """
        step = self.peek(only, max_rung)
        return None if step is None else self._start_step(step)

    def peek(self, only: StepKind = None, max_rung: int | None = None) -> Step | None:
        """Return the step that `ask` would return, without starting it.

        Parameters
        ----------
        only : {"new", "promotion", "best"}, default=None
            As in `ask`.
        max_rung : int, default=None
            As in `ask`.

        Returns
        -------
        step : Step or None
            As in `ask`.
        """
        if only not in (None, "new", "promotion", "best"):
            raise ValueError(f"only must be None, 'new', 'promotion' or 'best', got {only!r}.")
        max_rung = self._top_rung if max_rung is None else min(max_rung, self._top_rung)
        if max_rung < 0:
            return None
        if only == "best":
            return self._find_best_paused_step(max_rung)
        step = None if only == "new" else self._find_promotion(max_rung)
        if step is None and only != "promotion":
            step = self._find_new_trial_step(max_rung)
        if step is None and only != "new":
            step = self._find_forced_promotion(max_rung)
        return step

    def tell(self, trial: int, loss: float, row_losses: np.ndarray | None = None) -> list[int]:
        """Report the loss of a running step.

        Parameters
        ----------
        trial : int
            The trial number of the step.
        loss : float
            The validation loss. NaN or an infinite value fails the trial.
        row_losses : ndarray of shape (n_validation_samples,), default=None
            The loss of each validation row, for `options.paired_test_level`.

        Returns
        -------
        released : list of int
            The trials whose models can be discarded to bound memory. If one is promoted later,
            train it from the start.
        """
        loss = float(loss) if math.isfinite(loss) else math.inf
        step = self._end_step(trial)
        state, ranking = self.trials[trial], self._rankings[step.rung]
        state.rung, state.losses[step.rung] = step.rung, loss
        ranking.add((loss, trial), row_losses if step.rung < self._top_rung else None)
        if loss == math.inf or step.rung == self._top_rung:
            state.status = TrialStatus.FAILED if loss == math.inf else TrialStatus.COMPLETED
            return [trial]
        self._pause(trial)
        return ranking.keep_state((loss, trial))

    def promote(self, trial: int, rung: int) -> Step:
        """Start a step for a paused trial, regardless of its rank.

        Parameters
        ----------
        trial : int
            The number of a paused trial.
        rung : int
            The index of any rung above the trial's current one.

        Returns
        -------
        step : Step
            The running step. Report it with `tell`.
        """
        state = self.trials.get(trial)
        if state is None or state.status != TrialStatus.PAUSED:
            status = "unknown" if state is None else state.status
            raise ValueError(f"Only a paused trial can be promoted; trial {trial} is {status}.")
        if not state.rung < rung <= self._top_rung:
            raise ValueError(
                f"rung must be from {state.rung + 1} to {self._top_rung}, got {rung!r}."
            )
        return self._start_step(self._make_step(trial, rung))

    def withdraw(self, trial: int, *, retry: bool = True) -> None:
        """Cancel a running step without failing its trial.

        Parameters
        ----------
        trial : int
            The trial number of the step.
        retry : bool, default=True
            Whether `ask` may return the step again. If False, the trial gets no further step.
        """
        self.resource_used -= self._get_cost(self._end_step(trial))
        if not retry:
            self.trials[trial].status = TrialStatus.WITHDRAWN
        elif self.trials[trial].rung >= 0:
            self._pause(trial)
        else:
            del self.trials[trial]
            heapq.heappush(self._unstarted_trials, trial)

    def finish(self) -> None:
        """Start no more trials. `ask` then promotes the best ones until one is on the top rung."""
        self._is_finishing = True

    def replay(
        self, trial: int, rung: int, loss: float, row_losses: np.ndarray | None = None
    ) -> None:
        """Enter a result of an earlier run, to resume that run.

        `ask` later starts the lower trial numbers for which no result was replayed.

        Parameters
        ----------
        trial : int
            The trial number.
        rung : int
            The index of the rung.
        loss : float
            As in `tell`.
        row_losses : ndarray of shape (n_validation_samples,), default=None
            As in `tell`.
        """
        self._start_step(self._make_step(trial, rung))
        self.tell(trial, loss, row_losses)

    @property
    def best_trial(self) -> int | None:
        """The trial with the lowest loss on the highest rung, excluding failed trials, or None."""
        for rung in reversed(range(len(self.rungs))):
            best = self._rankings[rung].best
            if best is not None and self.trials[best[1]].status == TrialStatus.FAILED:
                entries = (
                    (state.losses[rung], trial)
                    for trial, state in self.trials.items()
                    if state.status != TrialStatus.FAILED and rung in state.losses
                )
                best = min(entries, default=None)
            if best is not None:
                return best[1]
        return None

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the search has ended, as a string enum. None while a step is running or available."""
        if self.running or self.peek() is not None:
            return None
        if self._has_one_trial_left():
            return StopReason.ONE_TRIAL_LEFT
        if self._is_finishing:
            return StopReason.FINISHED_EARLY
        if _has_promotable_trial(self._rankings) or self._get_next_trial() is not None:
            return StopReason.RESOURCE_LIMIT
        return StopReason.ALL_TRIALS_DECIDED

    def _get_max_states(self, rung: int) -> int:
        if self.max_trials is None:
            return self.options.max_paused_states
        # Twice the final quota allows for early promotions and for the safeguards.
        n_promotable = math.ceil(2 * self.max_trials / self.reduction_factor ** (rung + 1))
        return min(self.options.max_paused_states, n_promotable + 1)

    def _make_step(self, trial: int, rung: int) -> Step:
        previous = self.trials[trial].rung if trial in self.trials else -1
        return Step(trial, rung, self.rungs[rung], self.rungs[previous] if previous >= 0 else 0)

    def _start_step(self, step: Step) -> Step:
        if (state := self.trials.get(step.trial)) is not None:
            self._rankings[state.rung].resume((state.losses[state.rung], step.trial))
            state.status = TrialStatus.RUNNING
        else:
            self.trials[step.trial] = Trial()
            if step.trial >= self._next_new_trial:
                self._unstarted_trials.extend(range(self._next_new_trial, step.trial))
                self._next_new_trial = step.trial + 1
            else:
                self._unstarted_trials.remove(step.trial)
                heapq.heapify(self._unstarted_trials)
        self.running[step.trial] = step
        self._rankings[step.rung].n_running += 1
        self.resource_used += self._get_cost(step)
        return step

    def _end_step(self, trial: int) -> Step:
        if trial not in self.running:
            raise ValueError(f"Trial {trial!r} is not running. Report each step of ask() once.")
        step = self.running.pop(trial)
        self._rankings[step.rung].n_running -= 1
        return step

    def _pause(self, trial: int) -> None:
        state, probability = self.trials[trial], self.options.survival_probability
        state.status = TrialStatus.PAUSED
        # One draw per trial and rung, however often the trial is paused there.
        survives = (
            probability > 0
            and random.Random(f"{self._seed} {trial} {state.rung}").random() < probability
        )
        self._rankings[state.rung].pause((state.losses[state.rung], trial), survives=survives)

    def _get_next_trial(self) -> int | None:
        if self._is_finishing:
            return None
        if self._unstarted_trials:
            return self._unstarted_trials[0]
        is_exhausted = self.max_trials is not None and self._next_new_trial >= self.max_trials
        return None if is_exhausted else self._next_new_trial

    def _can_start_trial(self) -> bool:
        trial = self._get_next_trial()
        return trial is not None and self._is_within_limit(self._make_step(trial, 0))

    def _is_batch_full(self) -> bool:
        if not self.options.synchronous or self._unstarted_trials:
            return False
        return self._next_new_trial % max(1, self._batch_size) == 0

    def _find_new_trial_step(self, max_rung: int) -> Step | None:
        trial = self._get_next_trial()
        if trial is None or not self._can_start_trial():
            return None
        if self._is_batch_full() and (self.running or self._find_promotion(max_rung)):
            return None
        return self._make_step(trial, 0)

    def _find_promotion(self, max_rung: int) -> Step | None:
        """Return the regular promotion from the highest rung that has one."""
        if self._has_one_trial_left():
            return None
        promotion = None
        # A rung is complete when no further trial can arrive at it.
        is_complete = self._is_batch_full() or not self._can_start_trial()
        for rung in range(max_rung):
            ranking = self._rankings[rung]
            is_complete = is_complete and promotion is None and not ranking.n_running
            if self.options.synchronous and not is_complete:
                break
            trial = ranking.find_promotable_trial(is_complete=is_complete)
            if trial is not None and self._is_within_limit(
                step := self._make_step(trial, rung + 1)
            ):
                promotion = step
        return promotion

    def _find_best_paused_step(self, max_rung: int) -> Step | None:
        for rung in reversed(range(max_rung)):
            if (entry := self._rankings[rung].get_best_paused()) is not None:
                step = self._make_step(entry[1], rung + 1)
                return step if self._is_within_limit(step) else None
        return None

    def _find_forced_promotion(self, max_rung: int) -> Step | None:
        """Return a promotion from below the cutoff if no trial would otherwise reach `max_rung`."""
        is_reached = any(ranking.best is not None for ranking in self._rankings[max_rung:])
        if is_reached or self._can_start_trial() or self._has_one_trial_left():
            return None
        step = self._find_best_paused_step(max_rung)
        if step is None or not self.running:
            return step
        can_skip_wait = self._is_finishing and not self.options.synchronous
        is_running_above = any(ranking.n_running for ranking in self._rankings[step.rung :])
        return step if can_skip_wait and not is_running_above else None

    def _has_one_trial_left(self) -> bool:
        if not self.options.stop_at_one_trial or self.running or self._can_start_trial():
            return False
        rankings = [ranking for ranking in self._rankings if ranking.n_results]
        if not rankings:
            return False
        return rankings[-1].has_one_survivor() and not _has_promotable_trial(rankings[:-1])

    def _get_cost(self, step: Step) -> float:
        return step.resource - (step.previous_resource if self._resumes else 0)

    def _get_cost_to_top(self, rung: int) -> float:
        if self._resumes:
            return self.rungs[-1] - (self.rungs[rung] if rung >= 0 else 0)
        return sum(self.rungs[rung + 1 :])

    def _is_within_limit(self, step: Step) -> bool:
        """Return whether `max_total_resource` covers `step` and one trial's path to the top."""
        limit = self.options.max_total_resource
        if limit is None:
            return True
        highest_rung = max(
            rung
            for rung, ranking in enumerate(self._rankings)
            if rung == step.rung or ranking.n_running or ranking.best is not None
        )
        # A new trial may be the best one, so it needs the resource for all of its promotions.
        reserve = self._get_cost_to_top(highest_rung if step.rung else 0)
        return self.resource_used + self._get_cost(step) + reserve <= limit


class _TopK:
    """Tracks the k best entries of a stream in two heaps. k must not decrease."""

    def __init__(self) -> None:
        self._top: list[_Entry] = []  # A max-heap.
        self._rest: list[_Entry] = []

    def add(self, entry: _Entry, k: int) -> None:
        heapq.heappush(self._rest, heapq.heappushpop_max(self._top, entry))
        while len(self._top) < k and self._rest:
            heapq.heappush_max(self._top, heapq.heappop(self._rest))

    @property
    def cutoff(self) -> _Entry | None:
        """The worst of the k best entries."""
        return self._top[0] if self._top else None


class _RungRanking:
    """The results of one rung. Heaps make each promotion decision logarithmic in their number."""

    def __init__(self, reduction_factor: float, options: SchedulerOptions, max_states: int) -> None:
        self.n_results = 0
        self.n_running = 0
        self.best: _Entry | None = None
        self._n_failed = 0
        self._reduction_factor = reduction_factor
        self._options = options
        self._max_states = max_states
        self._promotion_range = _TopK()
        self._survival_range = _TopK()
        self._paused_trials: set[int] = set()
        # Both heaps may hold trials that are no longer paused. `_get_first_paused` removes those.
        self._paused_heap: list[_Entry] = []
        self._survivor_heap: list[_Entry] = []
        self._entries_with_state: list[_Entry] = []
        self._row_losses: dict[int, np.ndarray] = {}
        #: The last paired test: ((trial, cutoff trial), whether the trial is not worse).
        self._cached_test: tuple[tuple[int, int], bool] | None = None

    @property
    def _quota(self) -> int:
        return int(self.n_results / self._reduction_factor)

    def add(self, entry: _Entry, row_losses: np.ndarray | None) -> None:
        self.n_results += 1
        if not math.isfinite(entry[0]):
            self._n_failed += 1
        elif self.best is None or entry < self.best:
            self.best = entry
        self._promotion_range.add(entry, self._quota)
        if self._options.survival_probability:
            n_succeeded = self.n_results - self._n_failed
            self._survival_range.add(entry, min(2 * self._quota, n_succeeded - 1))
        if row_losses is not None and self._options.paired_test_level is not None:
            self._row_losses[entry[1]] = np.asarray(row_losses)

    def pause(self, entry: _Entry, *, survives: bool) -> None:
        """`survives` is the outcome of the trial's draw for `survival_probability`."""
        self._paused_trials.add(entry[1])
        heapq.heappush(self._paused_heap, entry)
        if survives:
            heapq.heappush(self._survivor_heap, entry)

    def keep_state(self, entry: _Entry) -> list[int]:
        """Register a paused trial's state. Return the trials whose state exceeds the limit."""
        entries = self._entries_with_state
        insort(entries, entry)
        return [entries.pop()[1]] if len(entries) > self._max_states else []

    def resume(self, entry: _Entry) -> None:
        self._paused_trials.discard(entry[1])
        if entry in self._entries_with_state:
            self._entries_with_state.remove(entry)

    def get_best_paused(self) -> _Entry | None:
        return self._get_first_paused(self._paused_heap)

    def find_promotable_trial(self, *, is_complete: bool) -> int | None:
        """Return the next trial to promote. A complete rung promotes at least its best trial."""
        entry = self.get_best_paused()
        cutoff = self._promotion_range.cutoff or (self.best if is_complete else None)
        if entry is None or cutoff is None:
            return None
        if entry <= cutoff or self._is_tied_by_paired_test(entry[1], cutoff[1]):
            return entry[1]
        survivor, cutoff = self._get_first_paused(self._survivor_heap), self._survival_range.cutoff
        return survivor[1] if survivor and cutoff and survivor <= cutoff else None

    def has_one_survivor(self) -> bool:
        """Return whether only the best trial would be promoted if the rung were complete."""
        if self._quota > 1 or self.best is None or self.get_best_paused() != self.best:
            return False
        heaps = self._paused_heap.copy(), self._survivor_heap.copy()
        self._paused_trials.remove(self.best[1])
        runner_up = self.find_promotable_trial(is_complete=True)
        self._paused_trials.add(self.best[1])
        self._paused_heap, self._survivor_heap = heaps
        return runner_up is None

    def _get_first_paused(self, heap: list[_Entry]) -> _Entry | None:
        while heap and heap[0][1] not in self._paused_trials:
            heapq.heappop(heap)
        return heap[0] if heap else None

    def _is_tied_by_paired_test(self, trial: int, cutoff_trial: int) -> bool:
        level, row_losses = self._options.paired_test_level, self._row_losses
        if level is None or trial not in row_losses or cutoff_trial not in row_losses:
            return False
        if self._cached_test is None or self._cached_test[0] != (trial, cutoff_trial):
            is_worse = _is_significantly_worse(row_losses[trial], row_losses[cutoff_trial], level)
            self._cached_test = (trial, cutoff_trial), not is_worse
        return self._cached_test[1]


def _has_promotable_trial(rankings: list[_RungRanking]) -> bool:
    return any(ranking.find_promotable_trial(is_complete=True) is not None for ranking in rankings)


def _is_significantly_worse(row_losses: np.ndarray, reference: np.ndarray, level: float) -> bool:
    """Run a one-sided paired t-test at the significance `level`."""
    differences = row_losses.astype(np.float64) - reference
    n_rows = len(differences)
    if n_rows < 2:
        return True
    standard_error = differences.std(ddof=1) / math.sqrt(n_rows)
    # Identical losses count as worse, since a duplicate of the cutoff trial adds nothing.
    return not differences.mean() < stdtrit(n_rows - 1, 1 - level) * standard_error
