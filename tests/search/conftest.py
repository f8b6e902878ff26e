import logging
from contextlib import contextmanager

import pytest

from cookoff.search.jobs import Job


class ScriptedPlanner:
    """A planner that returns a job for each (trial, rung, params), in order."""

    def __init__(self, *steps, release=False):
        self.pending_jobs = [Job(trial, rung, 1, params) for trial, rung, params in steps]
        self.running, self.records, self.payloads, self.release = set(), [], [], release

    def ask(self, now, n_slots):
        if not self.pending_jobs or self.pending_jobs[0].trial in self.running:
            return None
        self.running.add(self.pending_jobs[0].trial)
        return self.pending_jobs.pop(0)

    def tell(self, record, payload):
        self.running.remove(record.job.trial)
        self.records.append(record)
        self.payloads.append(payload)
        return [record.job.trial] if self.release else []


@pytest.fixture
def make_planner():
    return ScriptedPlanner


@contextmanager
def _open_local_client(n_workers, **cluster_params):
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            **cluster_params,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def open_local_client():
    return _open_local_client


@pytest.fixture(scope="session")
def shared_client():
    with _open_local_client(2) as client:
        yield client
