import os
import time

import numpy as np
import pytest
from distributed import Client
from sklearn.datasets import make_friedman1
from sklearn.ensemble import GradientBoostingRegressor

from cookoff.search import cluster
from cookoff.search.executors import make_workers, warm_up_workers
from cookoff.search.jobs import JobResult
from cookoff.search.journal import Journal
from cookoff.search.loop import run_loop
from cookoff.search.options import SchedulerOptions
from cookoff.search_cv.estimator import ASHASearchCV

X, y = make_friedman1(120, random_state=0)


def make_search(**params):
    return ASHASearchCV(
        GradientBoostingRegressor(n_estimators=18, subsample=0.8),
        {"learning_rate": ("loguniform", 0.01, 1), "max_depth": [1, 2, 3]},
        n_initial_configs=9,
        options=SchedulerOptions(synchronous=True),
        random_state=0,
        **params,
    )


def get_results(search):
    return search.best_params_, search.cv_results_["curve"].tolist()


def make_trial_function():
    def run_trial(data, job, state, should_stop):
        while job.params.get("blocks") and not should_stop():
            time.sleep(0.005)
        state = [*(state or []), os.getpid()]
        return JobResult(0, state, (state, id(data)))

    return run_trial


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("Timed out waiting for the cluster.")


def count_plugins(client):
    def count_on_worker(dask_worker):
        return sum(name.startswith("cookoff") for name in dask_worker.plugins)

    return sum(client.run(count_on_worker).values())


def test_promotion_runs_on_the_worker_with_its_state_and_data_is_loaded_once(
    shared_client, make_planner
):
    first_planner, data_ids = make_planner((0, 0, {}), (1, 0, {})), set()
    with make_workers(make_trial_function(), np.ones(3), shared_client) as workers:
        wait_until(lambda: workers.n_slots == 2)
        run_loop(first_planner, workers, Journal())
        for trial in (1, 0):
            run_loop(planner := make_planner((trial, 1, {}), (trial, 2, {})), workers, Journal())
            assert planner.payloads[-1][0] == [planner.payloads[0][0][0]] * 3
            data_ids |= {(pids[0], data_id) for pids, data_id in planner.payloads}
    assert len(data_ids) == 2
    assert data_ids == {(pids[0], data_id) for pids, data_id in first_planner.payloads}
    wait_until(lambda: not count_plugins(shared_client))


def test_state_moves_when_its_worker_is_busy(shared_client, make_planner):
    with make_workers(make_trial_function(), np.ones(3), shared_client) as workers:
        wait_until(lambda: workers.n_slots == 2)
        run_loop(make_planner((0, 0, {}), (1, 0, {})), workers, Journal())
        run_loop(make_planner((2, 0, {})), workers, Journal())
        planner = make_planner((0, 1, {"blocks": True}), (2, 1, {}))
        run_loop(planner, workers, Journal(), on_record=lambda _: workers.stop())
    (first, second), _ = planner.payloads[0]
    assert first != second


def test_killed_worker_does_not_change_the_results(shared_client, tmp_path):
    marker = tmp_path / "killed"

    def score_or_exit(model, X, y):
        if model.n_estimators > 2 and not marker.exists():
            marker.touch()
            os._exit(1)
        return model.score(X, y)

    cluster_search = make_search(executor=shared_client, scoring=score_or_exit).fit(X, y)
    assert marker.exists()
    assert get_results(cluster_search) == get_results(make_search(scoring=score_or_exit).fit(X, y))
    shared_client.wait_for_workers(2)


def test_lost_cluster_keeps_the_best_trial_and_a_resumable_journal(
    shared_client, tmp_path, monkeypatch
):
    client = Client(shared_client.scheduler.address, set_as_default=False)
    append = Journal.append

    def append_then_disconnect(journal, record):
        append(journal, record)
        if len(journal.records) == 5:
            client.close()

    disconnected_search = make_search(executor=client, journal=tmp_path / "journal")
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="workers were lost"):
        patch.setattr(Journal, "append", append_then_disconnect)
        disconnected_search.fit(X, y)
    assert disconnected_search.stop_reason_ == "the workers were lost"
    assert len(disconnected_search.cv_results_["params"]) < 9
    assert disconnected_search.predict(X).shape == y.shape
    resumed = make_search(journal=tmp_path / "journal").fit(X, y)
    assert get_results(resumed) == get_results(make_search().fit(X, y))


def test_adaptive_cluster_scales_up_and_warms_up_each_new_worker(open_local_client, make_planner):
    def warm_up():
        os.environ["COOKOFF_TEST_WARM"] = "yes"

    def run_trial(data, job, state, should_stop):
        while job.params.get("blocks") and not should_stop():
            time.sleep(0.005)
        return JobResult(0, payload=(os.getpid(), os.environ.get("COOKOFF_TEST_WARM")))

    with open_local_client(0, memory_limit=2**30) as client:
        client.cluster.adapt(maximum=5, interval="100ms")
        warm_up_workers(client, None, warm_up)
        assert len(client.nthreads()) == 1
        planner = make_planner((0, 0, {"blocks": True}), (1, 0, {}))
        with make_workers(run_trial, None, client, warm_up=warm_up) as workers:
            run_loop(planner, workers, Journal(), on_record=lambda _: workers.stop())
            assert 0 < workers.job_memory_bytes < 0.8 * 2**30
        assert len(client.cluster.plan) <= 3
    pids, flags = zip(*planner.payloads, strict=True)
    assert (len(set(pids)), flags) == (2, ("yes", "yes"))


def test_worker_whose_warm_up_fails_gets_no_job_and_is_reported(
    shared_client, monkeypatch, make_planner
):
    with make_workers(make_trial_function(), None, shared_client, warm_up=lambda: 1 / 0) as workers:
        wait_until(lambda: len(workers._warm_up_errors) == 2)
        monkeypatch.setattr(cluster, "_EMPTY_TIMEOUT_SECONDS", 0)
        summary = run_loop(planner := make_planner((0, 0, {})), workers, Journal())
    assert "ZeroDivisionError" in summary.error_message
    assert not planner.records


def test_empty_cluster_times_out_unless_workers_join(shared_client, monkeypatch, make_planner):
    shared_client.cluster.scale(0)
    wait_until(lambda: not shared_client.nthreads())
    planner = make_planner((0, 0, {"blocks": True}), (1, 0, {}))
    with make_workers(make_trial_function(), np.ones(3), shared_client) as workers:
        with monkeypatch.context() as patch:
            patch.setattr(cluster, "_EMPTY_TIMEOUT_SECONDS", 0)
            summary = run_loop(planner, workers, Journal())
        shared_client.cluster.scale(2)
        run_loop(planner, workers, Journal(), on_record=lambda _: workers.stop())
    assert (summary.status, summary.error_message[-4:]) == ("workers lost", " 0 s")
    assert [(record.job.trial, record.loss) for record in planner.records] == [(1, 0), (0, 0)]
