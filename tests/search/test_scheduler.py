import heapq
import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff import Scheduler, SchedulerOptions, make_rungs
from cookoff.search.scheduler import Step

RUNGS = [50, 150, 500]
SYNCHRONOUS = SchedulerOptions(synchronous=True)


def get_random_loss(step):
    return random.Random(f"{step.trial} {step.rung}").random()


def simulate(
    scheduler,
    get_loss=get_random_loss,
    n_workers=1,
    get_seconds=lambda step: 1.0,
    end_time=math.inf,
):
    """Return the steps in order of completion, and the unused worker-seconds."""
    now, idle_seconds, running, done = 0.0, 0.0, [], []
    while now < end_time:
        while len(running) < n_workers and (step := scheduler.ask()):
            heapq.heappush(running, (now + get_seconds(step), step))
        if not running:
            break
        idle_seconds += (n_workers - len(running)) * (running[0][0] - now)
        now, step = heapq.heappop(running)
        scheduler.tell(step.trial, get_loss(step))
        done.append(step)
    return done, idle_seconds


def count_by_rung(steps):
    return [count for _, count in sorted(Counter(step.rung for step in steps).items())]


def make_started_scheduler(losses, rungs=RUNGS, **kwargs):
    scheduler = Scheduler(rungs, **kwargs)
    for loss in losses:
        scheduler.tell(scheduler.ask("new").trial, loss)
    return scheduler


@pytest.mark.parametrize(
    ("args", "rungs"),
    [
        ((50, 500, 3), [50, 150, 500]),
        ((1, 243, 3), [1, 3, 9, 27, 81, 243]),
        ((10, 200, 3), [10, 30, 90, 200]),
        ((7, 7, 3), [7]),
        ((400, 500, 3), [400, 500]),
    ],
)
def test_make_rungs(args, rungs):
    assert make_rungs(*args) == rungs


@given(st.integers(1, 1000), st.integers(0, 10**6), st.floats(1.2, 10))
def test_rungs_increase_from_the_minimum_to_exactly_the_maximum(low, extra, factor):
    rungs = make_rungs(low, low + extra, factor)
    assert (rungs[0], rungs[-1]) == (low, low + extra)
    assert rungs == sorted(set(rungs))


def test_synchronous_halving_of_27_trials_builds_3300_trees():
    scheduler = Scheduler(RUNGS, 3, 27, SYNCHRONOUS)
    steps, _ = simulate(scheduler)
    assert count_by_rung(steps) == [27, 9, 3]
    assert sum(s.resource - s.previous_resource for s in steps) == scheduler.resource_used == 3300
    assert scheduler.stop_reason == "every trial was decided"


@given(st.integers(1, 60), st.integers(2, 16), st.sampled_from([0, 0.5]), st.integers(0, 99))
def test_synchronous_result_is_the_same_for_any_workers(n_trials, n_workers, survival, seed):
    options = SchedulerOptions(synchronous=True, survival_probability=survival)
    clock = random.Random(seed)

    def get_loss(step):
        return math.nan if get_random_loss(step) > 0.85 else round(get_random_loss(step), 1)

    serial_steps, _ = simulate(Scheduler(RUNGS, 3, n_trials, options), get_loss)
    parallel_steps, _ = simulate(
        Scheduler(RUNGS, 3, n_trials, options), get_loss, n_workers, lambda _: clock.random()
    )
    assert sorted(serial_steps) == sorted(parallel_steps)


def test_synchronous_mode_without_a_limit_runs_in_batches():
    steps, _ = simulate(Scheduler(RUNGS, 3, None, SYNCHRONOUS), end_time=14)
    assert [step.rung for step in steps] == [0] * 9 + [1] * 3 + [2, 0]


@given(st.lists(st.booleans(), min_size=50, max_size=300), st.integers(2, 4))
def test_heaps_match_a_reference_that_sorts_every_rung(asks, factor):
    scheduler = Scheduler([1, 2, 3, 4], factor)
    results, promoted, running, n_started = [[], [], [], []], set(), [], 0
    for should_ask in asks:
        if running and not should_ask:
            step = running.pop(len(results[0]) % len(running))
            results[step.rung].append((round(get_random_loss(step), 1), step.trial))
            scheduler.tell(step.trial, results[step.rung][-1][0])
            continue
        promotable = [
            (trial, rung + 1)
            for rung in (2, 1, 0)
            for _, trial in sorted(results[rung])[: len(results[rung]) // factor]
            if (trial, rung + 1) not in promoted
        ]
        expected = promotable[0] if promotable else (n_started, 0)
        assert scheduler.peek()[:2] == expected
        running.append(scheduler.ask())
        assert running[-1][:2] == expected
        promoted.add(expected)
        n_started += not promotable


def test_straggler_does_not_block_other_workers():
    def get_seconds(step):
        return 1000 if step.trial == 2 else 1

    steps, idle_seconds = simulate(
        Scheduler(RUNGS), n_workers=4, get_seconds=get_seconds, end_time=50
    )
    assert idle_seconds == 0
    assert count_by_rung(steps)[2] > 3
    _, idle_seconds = simulate(
        Scheduler(RUNGS, 3, 27, SYNCHRONOUS), n_workers=4, get_seconds=get_seconds
    )
    assert idle_seconds > 2900


@given(st.integers(1, 30), st.integers(1, 8))
def test_some_trial_always_reaches_the_top(n_trials, n_workers):
    scheduler = Scheduler([1, 3, 9, 27, 81], 3, n_trials)
    simulate(scheduler, n_workers=n_workers)
    assert len(scheduler.trials) == n_trials
    assert scheduler.trials[scheduler.best_trial].status == "completed"


@pytest.mark.parametrize("invalid_loss", [math.nan, math.inf, -math.inf])
def test_failed_trial_is_never_promoted_and_never_best(invalid_loss):
    scheduler = Scheduler(RUNGS, 3, 9)
    steps, _ = simulate(scheduler, lambda step: 1.0 if step.trial == 7 else invalid_loss)
    assert [step.trial for step in steps if step.rung] == [7, 7]
    assert scheduler.best_trial == 7


def test_second_trial_is_promoted_when_the_best_fails_on_the_top_rung():
    scheduler = Scheduler(RUNGS, 3, 9)
    simulate(scheduler, lambda step: math.nan if step[:2] == (0, 2) else step.trial)
    assert scheduler.best_trial == 1
    assert scheduler.trials[1].status == "completed"


def test_ask_respects_only_and_max_rung():
    scheduler = make_started_scheduler([3, 1, 2])
    assert scheduler.peek() == scheduler.peek("promotion") == Step(1, 1, 150, 50)
    assert scheduler.peek("new") == scheduler.peek(max_rung=0) == Step(3, 0, 50, 0)
    assert scheduler.peek("promotion", max_rung=0) is None
    scheduler.ask()
    assert scheduler.ask("promotion") is None
    assert scheduler.ask("best").trial == 2


def test_finish_promotes_the_best_trial_to_the_top_and_starts_no_trial():
    scheduler = make_started_scheduler([3, 1])
    scheduler.finish()
    assert [step[:2] for step in simulate(scheduler)[0]] == [(1, 1), (1, 2)]
    assert scheduler.stop_reason == "finished early"


def test_promote_can_skip_rungs():
    scheduler = make_started_scheduler([3, 1, 2])
    assert scheduler.promote(0, 2) == Step(0, 2, 500, 50)
    with pytest.raises(ValueError, match="trial 0 is running"):
        scheduler.promote(0, 2)
    assert scheduler.tell(0, 5.0) == [0]
    assert scheduler.best_trial == 0


def test_withdrawn_step_is_returned_again_unless_retry_is_false():
    scheduler = make_started_scheduler([3, 1, 2])
    for only in ("promotion", "new"):
        used, step = scheduler.resource_used, scheduler.ask(only)
        scheduler.withdraw(step.trial)
        assert (scheduler.resource_used, scheduler.ask(only)) == (used, step)
        scheduler.withdraw(step.trial, retry=False)
    assert scheduler.ask() == Step(4, 0, 50, 0)


@given(st.integers(0, 60))
def test_replayed_equals_uninterrupted(n_replayed):
    all_steps, _ = simulate(Scheduler(RUNGS, 3, 30))
    resumed = Scheduler(RUNGS, 3, 30)
    for step in all_steps[:n_replayed]:
        resumed.replay(step.trial, step.rung, get_random_loss(step))
    assert simulate(resumed)[0] == all_steps[n_replayed:]


def test_trials_without_a_replayed_result_are_started_again():
    scheduler = Scheduler(RUNGS, 3, 5)
    scheduler.replay(3, 0, 1.0)
    scheduler.replay(1, 0, 2.0)
    assert [scheduler.ask("new").trial for _ in range(3)] == [0, 2, 4]


def test_max_paused_states_retains_the_best_trials():
    scheduler = Scheduler(RUNGS, options=SchedulerOptions(max_paused_states=5))
    losses, trials_with_state = np.random.default_rng(0).random(200), set()
    for loss in losses:
        trial = scheduler.ask("new").trial
        trials_with_state = (trials_with_state | {trial}) - set(scheduler.tell(trial, loss))
        assert len(trials_with_state) <= 5
    assert trials_with_state == set(np.argsort(losses)[:5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Scheduler([3, 3]), "increasing"),
        (lambda: Scheduler([]), "increasing"),
        (lambda: Scheduler(RUNGS, 1), "reduction_factor"),
        (lambda: Scheduler(RUNGS).tell(0, 1.0), "not running"),
        (lambda: make_rungs(10, 5), "above max_resource"),
        (lambda: SchedulerOptions(rank_by="mean"), "rank_by"),
        (lambda: SchedulerOptions(survival_probability=2), "survival_probability"),
        (lambda: SchedulerOptions(plateau_tolerance=1), "plateau_tolerance"),
        (lambda: SchedulerOptions(paired_test_level=0.5), "paired_test_level"),
        (lambda: SchedulerOptions(window=None), "window"),
        (lambda: Scheduler(RUNGS, options=SchedulerOptions(max_total_resource=99)), "least 500"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def find_first_rung_promotions(scheduler):
    return {
        step.trial for step in simulate(scheduler, lambda step: step.trial)[0] if step.rung == 1
    }


def test_survival_applies_only_to_trials_just_below_the_cutoff():
    def find_promotions(probability, n_trials, factor=3, seed=0):
        options = SchedulerOptions(synchronous=True, survival_probability=probability)
        return find_first_rung_promotions(Scheduler(RUNGS, factor, n_trials, options, seed=seed))

    assert find_promotions(0, 9) == {0, 1, 2}
    assert find_promotions(1, 9) == set(range(6))
    assert find_promotions(1, 4, factor=2) == {0, 1, 2}
    assert 0.2 < (len(find_promotions(0.3, 900)) - 300) / 300 < 0.4


def test_paired_test_promotes_only_trials_that_are_not_significantly_worse():
    rng = np.random.default_rng(0)
    shared, noise = rng.exponential(10, 200), rng.normal(size=200)
    rows = [shared, shared + noise - noise.mean() + 0.02, shared + noise / 10 + 0.1]
    for level, expected in ((None, {0}), (0.05, {0, 1})):
        scheduler = Scheduler(RUNGS, 3, 3, SchedulerOptions(paired_test_level=level))
        for losses in rows:
            scheduler.tell(scheduler.ask("new").trial, losses.mean(), losses)
        assert find_first_rung_promotions(scheduler) == expected


@given(st.integers(700, 4000), st.integers(1, 4), st.booleans(), st.booleans())
def test_max_total_resource_is_respected_and_a_trial_reaches_the_top(
    limit, n_workers, synchronous, resumes
):
    options = SchedulerOptions(max_total_resource=limit, synchronous=synchronous)
    scheduler = Scheduler(RUNGS, 3, 81, options, resumes=resumes)
    steps, _ = simulate(scheduler, n_workers=n_workers)
    assert sum(s.resource - resumes * s.previous_resource for s in steps) <= limit
    assert scheduler.trials[scheduler.best_trial].status == "completed"
    assert scheduler.stop_reason == "max_total_resource was reached"


def test_stop_at_one_trial_does_not_promote_the_last_trial():
    options = SchedulerOptions(synchronous=True, stop_at_one_trial=True)
    scheduler = Scheduler(RUNGS, 3, 9, options)
    assert count_by_rung(simulate(scheduler, lambda step: step.trial)[0]) == [9, 3]
    assert (scheduler.best_trial, scheduler.stop_reason) == (0, "one trial is left")
