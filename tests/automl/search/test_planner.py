"""The real planner and the real families' cost estimates, on a simulated clock."""

import heapq
import math
from typing import NamedTuple

import numpy as np
import pytest

from cookoff.automl import Dataset, FitConfig
from cookoff.automl.data.preparation import prepare_table
from cookoff.automl.search.family_search import build_family_searches
from cookoff.automl.search.planner import SearchPlanner, SimulatedClockPlanner
from cookoff.automl.search.trial import TrialDetails, TrialOutput, TrialPlan
from cookoff.families.linear import LinearFamily
from cookoff.model.history import FitStopReason
from cookoff.search.jobs import JobRecord

STRONG_FAMILIES = {"boosting", "network", "gp"}


class Simulation(NamedTuple):
    planner: SearchPlanner
    records: list[JobRecord]

    def sum_seconds(self, family):
        return sum(record.seconds for record in self.records if record.job.family == family)


def simulate(n_rows=5000, n_slots=2, runtime_ratio=1.0, best="boosting", improves=True, **limits):
    """Errors fall as jobs grow, `best` has the lowest, and a job that times out has no result."""
    rng, config = np.random.default_rng(0), FitConfig(**limits)
    dataset = Dataset.from_arguments(rng.normal(size=(n_rows, 10)), rng.normal(size=n_rows))
    data = prepare_table(dataset, config).data
    reserved_seconds = config.policy.get_postprocessing_seconds(config.planned_seconds)
    deadline = (config.time_budget or math.inf) - reserved_seconds
    planner = SearchPlanner(data, build_family_searches(data, config), config.policy, deadline)
    driver = planner if config.time_budget else SimulatedClockPlanner(planner, 4, lambda job: None)
    common_noise = rng.normal(size=len(data.validation_rows))

    def run_job(job, now):
        search, timeout = planner.searches[job.family], TrialPlan.from_job(job).timeout_seconds
        estimate = search.costs.estimate(job.params, job.resource).seconds
        seconds = estimate * (runtime_ratio() if callable(runtime_ratio) else runtime_ratio)
        if seconds > (timeout or math.inf):
            return JobRecord(job, math.inf, now, now + timeout, "timed out", stopped=True), None
        job_noise = np.random.default_rng([job.trial, job.rung]).normal(size=len(common_noise))
        scale = (0.5 if job.family == best else 1) * (1 + improves * estimate**-0.2)
        residuals = scale * (common_noise + improves * 0.3 * job_noise)
        predictions = (data.y_valid_standardized + residuals)[:, None]
        loss = data.compute_loss(predictions)
        details = TrialDetails([{}] * len(search.folds), False, seconds, [loss], loss).to_json()
        record = JobRecord(job, loss, now, now + seconds, None, details)
        return record, TrialOutput(None, predictions)

    now, running, records = 0.0, [], []
    while True:
        while len(running) < n_slots and now < deadline and (job := driver.ask(now, n_slots)):
            record, output = run_job(job, now)
            heapq.heappush(running, (record.end_time, job.trial, record, output))
        if not running:
            return Simulation(planner, records)
        now, _, record, output = heapq.heappop(running)
        records.append(record)
        driver.tell(record, output)


@pytest.mark.parametrize("runtime_ratio", [0.2, 1, 5])
@pytest.mark.parametrize(
    ("n_rows", "budget", "n_slots"), [(500, 1, 2), (5000, 10, 2), (5000, 3, 8), (60_000, 10, 2)]
)
def test_budget_is_met_and_used_despite_wrong_estimates(n_rows, budget, n_slots, runtime_ratio):
    _, records = simulate(n_rows, n_slots, runtime_ratio, time_budget=budget)
    assert max(record.end_time for record in records) <= budget
    assert sum(record.seconds for record in records) >= 0.9 * budget * n_slots
    useful_seconds = sum(record.seconds for record in records if not record.stopped)
    assert useful_seconds >= 0.5 * budget * n_slots
    assert {record.job.family for record in records} >= STRONG_FAMILIES | {"linear"}


@pytest.mark.parametrize("best", sorted(STRONG_FAMILIES))
def test_best_family_gets_the_most_time_and_is_promoted(best):
    simulation = simulate(time_budget=10, best=best)
    searches, record = simulation.planner.searches, simulation.planner.pool.best.record
    assert max(searches, key=simulation.sum_seconds) == record.job.family == best
    assert record.seconds > 2 or record.job.resource == searches[best].rungs[-1]


def test_search_without_improvement_stops_early():
    planner, records = simulate(time_budget=600, improves=False)
    assert planner.stop_reason == FitStopReason.PLATEAU
    assert records[-1].end_time < 150


@pytest.mark.parametrize("limits", [{"time_budget": 10}, {"max_trials": 3}])
def test_each_requested_family_gets_a_trial(limits):
    names = ["svr", "smoother", "boosting"]
    _, records = simulate(requested_families=names, **limits)
    assert {record.job.family for record in records} == set(names)


def test_untimed_search_is_independent_of_the_number_and_speed_of_workers():
    def list_jobs(n_slots, seed):
        rng = np.random.default_rng(seed)
        planner, _ = simulate(5000, n_slots, lambda: rng.lognormal(0, 2), max_trials=24)
        return [record.job for record in planner.records]

    expected = list_jobs(1, 0)
    assert len({job.trial for job in expected}) == 24
    assert list_jobs(3, 1) == expected == list_jobs(16, 2)


def test_trial_ids_are_unique_among_many_families():
    families = [type("Custom", (LinearFamily,), {"name": f"custom {k}"})() for k in range(25)]
    _, records = simulate(requested_families=families, max_trials=25)
    assert len({(r.job.trial, r.job.family) for r in records}) == 25
    assert len({r.job.trial for r in records}) == len({r.job.family for r in records}) == 25


def test_time_that_the_best_trials_cannot_use_goes_to_more_long_jobs():
    planner, records = simulate(12_000, runtime_ratio=0.5, time_budget=10, best="gp")
    top_rung = planner.searches["gp"].rungs[-1]
    assert sum(r.job.family == "gp" and r.job.resource > 0.7 * top_rung for r in records) >= 5
