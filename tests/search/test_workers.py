"""The loop, and one contract for every kind of workers."""

import itertools
import math
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from joblib.externals import loky
from threadpoolctl import threadpool_info, threadpool_limits

from cookoff.search.executors import make_workers, warm_up_workers
from cookoff.search.jobs import JobResult, JobStoppedError
from cookoff.search.journal import Journal
from cookoff.search.loop import run_loop
from cookoff.search.workers import JobRunner, ThreadWorkers


def make_trial_function():
    """A local function, so that other processes receive it by value."""

    def run_trial(data, job, state, should_stop):
        action = job.params.get("action")
        if action == "raise":
            raise ValueError("invalid value")
        if action == "crash":
            os._exit(1)
        while action in ("wait", "deliver") and not should_stop():
            time.sleep(0.002)
        if action == "wait":
            raise JobStoppedError
        threads = max(library["num_threads"] for library in threadpool_info())
        state = [*(state or []), job.rung]
        return JobResult(job.params.get("loss", data.sum()), state, state, {"threads": threads})

    return run_trial


class RemoteExecutor(Executor):
    """An executor class that is not known to run on this machine."""

    def __init__(self):
        self.submit = (pool := ThreadPoolExecutor(1)).submit
        self.shutdown = pool.shutdown


@pytest.fixture(scope="module", params=["threads", "thread pool", "processes", "pool", "dask"])
def open_workers(request):
    if request.param == "dask":
        executor = request.getfixturevalue("shared_client")
    else:
        pools = {"thread pool": ThreadPoolExecutor, "pool": loky.ProcessPoolExecutor}
        executor = pools[request.param](2) if request.param in pools else None
        if executor is not None:
            request.addfinalizer(executor.shutdown)
    processes = request.param == "processes"

    def make_ready_workers():
        workers = make_workers(
            make_trial_function(), np.ones(3), executor, 2, use_processes=processes
        )
        while request.param == "dask" and workers.n_slots < 2:
            time.sleep(0.002)
        return workers

    return make_ready_workers


def run_and_close(workers, planner, **loop_params):
    with workers:
        return run_loop(planner, workers, Journal(), **loop_params)


def test_trial_resumes_from_its_state_and_uses_one_thread(open_workers, make_planner):
    planner, observed, journal = make_planner((0, 0, {}), (0, 1, {}), (0, 2, {})), [], Journal()
    with threadpool_limits(2), open_workers() as workers:
        summary = run_loop(
            planner,
            workers,
            journal,
            start_time=100,
            on_record=observed.append,
            clock=itertools.count().__next__,
        )
    assert planner.payloads == [[0], [0, 1], [0, 1, 2]]
    assert observed == journal.records == planner.records
    assert all(r.loss == 3 and r.details == {"threads": 1} for r in observed)
    assert all(100 <= r.start_time < r.end_time <= summary.end_time for r in observed)
    assert summary.status == "finished"
    assert 0 < summary.scheduling_seconds < summary.end_time - 100


def test_released_state_is_discarded(open_workers, make_planner):
    run_and_close(open_workers(), planner := make_planner((0, 0, {}), (0, 1, {}), release=True))
    assert planner.payloads == [[0], [1]]


def test_failures_are_recorded_with_their_errors(open_workers, make_planner):
    planner = make_planner((0, 0, {"action": "raise"}), (1, 0, {"loss": math.nan}), (2, 0, {}))
    run_and_close(open_workers(), planner)
    assert {r.job.trial: (r.loss, r.error, r.stopped) for r in planner.records} == {
        0: (math.inf, "ValueError: invalid value", False),
        1: (math.inf, "the loss was nan", False),
        2: (3, None, False),
    }


def test_deadline_accepts_results_in_the_grace_period_and_marks_others_stopped(
    open_workers, make_planner
):
    planner = make_planner((0, 0, {"action": "wait"}), (1, 0, {"action": "deliver"}), (2, 0, {}))
    clock_calls = itertools.count()
    # The deadline passes as soon as two jobs have started.
    summary = run_and_close(
        open_workers(),
        planner,
        deadline=1000,
        grace_seconds=30,
        clock=lambda: 1000.0 * (len(planner.pending_jobs) < 2 and next(clock_calls) > 0),
    )
    assert summary.status == "deadline"
    assert {r.job.trial: (r.loss, r.stopped) for r in planner.records} == {
        0: (math.inf, True),
        1: (3, False),
    }


def test_interrupt_stops_and_collects_jobs_and_leaves_the_workers_usable(
    open_workers, make_planner
):
    def interrupt(record):
        if record.job.trial == 1:
            raise KeyboardInterrupt

    planner, next_planner = (
        make_planner((0, 0, {"action": "deliver"}), (1, 0, {})),
        make_planner((0, 1, {})),
    )
    with open_workers() as workers:
        with pytest.raises(KeyboardInterrupt):
            run_loop(planner, workers, Journal(), grace_seconds=30, on_record=interrupt)
        run_loop(next_planner, workers, Journal())
    assert [(r.job.trial, r.error) for r in planner.records] == [(1, None), (0, None)]
    assert next_planner.payloads == [[0, 1]]


def test_job_that_ignores_the_deadline_is_abandoned(make_planner):
    release = threading.Event()
    workers = make_workers(lambda *_: JobResult(release.wait()), None, n_jobs=1)
    planner = make_planner((0, 0, {}))
    run_and_close(
        workers,
        planner,
        deadline=1,
        grace_seconds=1,
        clock=lambda: 0.0 if planner.pending_jobs else 2.0,
    )
    release.set()
    assert [record.stopped for record in planner.records] == [True]


def test_threads_copy_nothing_and_restore_the_blas_limit(make_planner):
    data, state = np.ones(3), object()

    def run_trial(job_data, job, previous, should_stop):
        return JobResult(0, state, (job_data is data, previous is state))

    with threadpool_limits(2):
        before = threadpool_info()
        first, second = (make_workers(run_trial, data, n_jobs=2) for _ in range(2))
        run_and_close(first, planner := make_planner((0, 0, {}), (0, 1, {})))
        second.close()
        assert threadpool_info() == before
    assert planner.payloads == [(True, False), (True, True)]


def test_overlapping_runs_on_two_threads_restore_the_blas_limit():
    def open_workers():
        return make_workers(make_trial_function(), None, n_jobs=1)

    before = threadpool_info()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        first, second = (thread.submit(open_workers).result() for thread in (one, other))
        one.submit(first.close).result()
        assert {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"} == {1}
        other.submit(second.close).result()
    assert threadpool_info() == before


@pytest.mark.parametrize("step", ["ask", "tell", "append"])
def test_ctrl_c_inside_a_step_loses_no_result(make_planner, monkeypatch, step):
    planner, journal = make_planner((0, 0, {}), (1, 0, {})), Journal()
    owner = journal if step == "append" else planner
    original, handler = getattr(owner, step), signal.getsignal(signal.SIGINT)

    def call_after_interrupt(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return original(*args)

    monkeypatch.setattr(owner, step, call_after_interrupt)
    workers = make_workers(make_trial_function(), np.ones(3), n_jobs=1)
    with workers, pytest.raises(KeyboardInterrupt):
        run_loop(planner, workers, journal, grace_seconds=30, clock=lambda: 0.0)
    assert journal.records == planner.records
    assert [(record.job.trial, record.loss) for record in journal.records] == [(0, 3)]
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(("free_bytes", "n_slots"), [(2**29, 2), (3 * 2**30, 3), (2**50, 512)])
def test_oversubscription_is_limited_by_free_memory(monkeypatch, free_bytes, n_slots):
    monkeypatch.setattr("cookoff.search.workers.get_available_memory", lambda: free_bytes)
    monkeypatch.setattr("cookoff.search.executors.get_available_memory", lambda: free_bytes)
    monkeypatch.setattr("cookoff.search.executors.resolve_n_jobs", lambda n: 2 if n == -1 else n)
    with make_workers(make_trial_function(), None, n_jobs=512) as workers:
        assert (workers.n_slots, workers.job_memory_bytes) == (n_slots, free_bytes / n_slots)


@pytest.mark.parametrize("kind", ["pool", "dask"])
def test_each_process_is_warmed_up_once(request, tmp_path, make_planner, kind):
    def warm_up():
        with (tmp_path / "warmed_pids").open("a") as file:
            print(os.getpid(), file=file)

    if kind == "pool":
        request.addfinalizer((executor := loky.ProcessPoolExecutor(2)).shutdown)
    else:
        executor = request.getfixturevalue("shared_client")
    warm_up_workers(executor, None, warm_up)
    warmed_pids = (tmp_path / "warmed_pids").read_text().split()
    assert len(warmed_pids) == len(set(warmed_pids)) == 2
    run_and_close(
        make_workers(make_trial_function(), np.ones(3), executor, warm_up=warm_up),
        make_planner((0, 0, {})),
    )
    assert (tmp_path / "warmed_pids").read_text().split() == warmed_pids
    with pytest.raises(ZeroDivisionError):
        warm_up_workers(executor, None, lambda: 1 / 0)


def test_crash_fails_only_the_trial_that_caused_it(make_planner):
    planner = make_planner((0, 0, {"action": "crash"}), (1, 0, {}), (1, 1, {}))
    run_and_close(
        make_workers(make_trial_function(), np.ones(3), n_jobs=2, use_processes=True), planner
    )
    errors = {record.job.trial: record.error for record in planner.records}
    assert errors[1] is None
    assert "kept dying" in errors[0]


@pytest.mark.parametrize("kind", [lambda: ThreadPoolExecutor(1), RemoteExecutor])
def test_executor_shutdown_ends_the_run(make_planner, kind):
    executor, planner = kind(), make_planner((0, 0, {}), (0, 1, {}))
    workers = make_workers(make_trial_function(), np.ones(3), executor)
    summary = run_and_close(workers, planner, on_record=lambda _: executor.shutdown())
    assert summary.status == "workers lost"
    assert [(r.loss, r.stopped) for r in planner.records] == [(3, False), (math.inf, True)]


def test_unknown_executor_is_rejected():
    with pytest.raises(TypeError, match="executor must be"):
        make_workers(make_trial_function(), None, "tcp://127.0.0.1:8786")


def test_search_package_does_not_import_scikit_learn():
    modules = ", ".join(f"cookoff.search.{m}" for m in ("loop", "scheduler", "space", "executors"))
    program = f"import sys, {modules}; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("n_slots", "max_running", "expected_slots"), [(8, 2, 2), (9, 3, 2), (3, 1, 1)]
)
def test_job_starts_only_while_max_job_threads_slots_are_free(
    make_planner, n_slots, max_running, expected_slots
):
    planner, observed = make_planner(*((trial, 0, {}) for trial in range(6))), []
    planner.pending_jobs = [
        replace(job, n_threads=4 if job.trial else 1) for job in planner.pending_jobs
    ]
    ask = planner.ask

    def ask_and_record(now, n_slots):
        job = ask(now, n_slots)
        observed.append((len(planner.running), n_slots))
        return job

    planner.ask = ask_and_record
    run_and_close(
        ThreadWorkers(JobRunner(make_trial_function(), np.ones(3)), n_slots),
        planner,
        max_job_threads=4,
    )
    assert max(observed) == (max_running, expected_slots) and len(planner.records) == 6
