"""TimedRegressor searches, on a clock that only the estimator's fits advance."""

import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import FitFailedWarning

from cookoff import ASHASearchCV
from cookoff.search import loop

X, y = np.zeros((160, 1)), np.zeros(160)


class FakeClock:
    def __init__(self):
        self.now = 0.0
        self.released = threading.Event()

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock, receive = FakeClock(), loop._Loop._receive

    def advance_clock_if_all_jobs_block(self, wait_deadline, retry_deadline):
        if all(attempt.job.params.get("kind") == "endless" for attempt in self.running.values()):
            clock.now += max(0.001, wait_deadline - self.get_time())
        receive(self, wait_deadline, retry_deadline)

    monkeypatch.setattr(loop._Loop, "_receive", advance_clock_if_all_jobs_block)
    monkeypatch.setattr(time, "perf_counter", clock)
    existing_threads = set(threading.enumerate())
    yield clock
    clock.released.set()
    # Threads share the warning filters, so a running one could suppress a warning of the next test.
    for thread in set(threading.enumerate()) - existing_threads:
        if thread.name.startswith("cookoff"):
            thread.join(5)


def make_timed_search(clock, space, **params):
    class TimedRegressor(RegressorMixin, BaseEstimator):
        def __init__(self, kind="succeeds", seconds=1.0, steps=9, row_seconds=0.0):
            self.kind = kind
            self.seconds = seconds
            self.steps = steps
            self.row_seconds = row_seconds

        def fit(self, X, y):
            if self.kind == "endless":
                clock.released.wait()
                return self
            clock.now += self.seconds * self.steps + self.row_seconds * len(y) ** 2
            if self.kind == "fails":
                raise ArithmeticError("fit failed")
            self.n_rows_ = len(y)
            return self

        def score(self, X, y):
            return self.seconds

    return ASHASearchCV(
        TimedRegressor(), space, **{"resource": "steps", "random_state": 0, **params}
    )


def test_budget_ends_an_unlimited_search_with_a_fully_trained_model(clock):
    search = make_timed_search(
        clock, {"seconds": ("uniform", 1, 2)}, n_initial_configs=None, time_budget=300
    )
    assert search.fit(X, y).stop_reason_ == "time_budget was reached"
    assert 200 < clock.now <= 300
    assert search.cv_results_["status"][search.best_index_] == "completed"


def test_search_waits_for_the_first_result(clock):
    search = make_timed_search(clock, {"seconds": [5.0]}, time_budget=0.1).fit(X, y)
    assert search.best_estimator_.seconds == 5


def test_refit_that_would_exceed_the_budget_uses_fewer_rows(clock):
    space = {"seconds": [0.0], "row_seconds": [0.01]}
    search = make_timed_search(clock, space, resource="n_samples", rungs=[10, 120], time_budget=20)
    with pytest.warns(UserWarning, match="of the 160 rows"):
        search.fit(X, y)
    assert 10 < search.best_estimator_.n_rows_ == search.n_refit_rows_ < 60
    assert clock.now <= 20
    assert search.set_params(time_budget=1000).fit(X, y).n_refit_rows_ == 160


@pytest.mark.parametrize("seed", range(4))
def test_other_trials_run_beside_a_straggler_and_reach_the_top_rung(clock, seed):
    space = [{"kind": ["endless"]}, {"seconds": [1.0, 2.0]}]
    search = make_timed_search(clock, space, time_budget=400, random_state=seed)
    with pytest.warns(UserWarning, match="abandoned.*endless"):
        search.fit(X, y)
    assert sorted(search.cv_results_["param_seconds"]) == [1, 2]
    assert (search.best_params_["seconds"], search.cv_results_["rung"].max()) == (2, 2)
    assert clock.now <= 400


@pytest.mark.parametrize("seed", range(3))
def test_failure_does_not_end_the_wait_for_a_first_result(clock, seed):
    space = {"kind": ["fails", "succeeds"], "seconds": [5.0]}
    search = make_timed_search(clock, space, time_budget=1, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=FitFailedWarning):
        assert search.fit(X, y).best_params_["kind"] == "succeeds"


def test_unlimited_search_raises_the_cause_if_all_trials_fail(clock):
    space = {"kind": ["fails"], "seconds": ("uniform", 1, 2)}
    with pytest.raises(ValueError, match=r"trials failed.*fit failed"):
        make_timed_search(clock, space, n_initial_configs=None, time_budget=30).fit(X, y)


def test_endless_blas_job_does_not_block_the_interpreter_exit():
    program = """
import sys, threading, numpy as np
from cookoff.search.jobs import Job
from cookoff.search.workers import JobRunner, ThreadWorkers
matrix, started = np.ones((2000, 2000)), threading.Event()

def multiply(*_):
    while True:
        started.set()
        matrix @ matrix

with ThreadWorkers(JobRunner(multiply, None, limit_threads=False), 1) as workers:
    workers.submit(Job(0, 0, 1, {}), 1, print)
    started.wait()
print("process")
sys.exit(3)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (process.returncode, process.stdout.strip()) == (3, b"process")
