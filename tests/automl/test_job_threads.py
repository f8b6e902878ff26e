"""More cores give each job more threads."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_info

import cookoff
from cookoff.automl import Dataset, FitConfig
from cookoff.automl.data.folds import count_job_threads, plan_folds
from cookoff.automl.data.preparation import prepare_table
from cookoff.automl.search.family_search import FamilySearch
from cookoff.automl.search.run_directory import JOURNAL_NAME
from cookoff.automl.search.trial import TrialPlan, run_trial
from cookoff.families.kernels import SmootherFamily
from cookoff.families.registry import FAMILIES
from cookoff.search import executors
from cookoff.search.jobs import Job
from cookoff.search.journal import read_journal
from cookoff.search.workers import get_openmp_controller
from cookoff.splits.splitter import Splitter


@pytest.fixture
def set_core_count(monkeypatch):
    def set_count(count):
        monkeypatch.setattr(
            executors, "resolve_n_jobs", lambda n_jobs: count if n_jobs < 0 else n_jobs
        )

    return set_count


@pytest.mark.parametrize(
    ("count", "threads"),
    [(1, 1), (2, 1), (4, 2), (5, 1), (6, 2), (8, 2), (16, 4), (18, 4), (64, 8)],
)
def test_cores_are_divided_between_jobs_and_threads(set_core_count, count, threads):
    set_core_count(count)
    assert count_job_threads(FitConfig(time_budget=5)) == threads


def test_only_usable_cores_count(set_core_count):
    set_core_count(16)
    assert count_job_threads(FitConfig(time_budget=5, n_jobs=4)) == 2
    assert count_job_threads(FitConfig(max_trials=5)) == 1
    assert count_job_threads(FitConfig(requested_families=["gp", Ridge()])) == 1
    set_core_count(2)
    assert count_job_threads(FitConfig(n_jobs=16)) == 1


@pytest.mark.parametrize(
    ("worker_cores", "n_jobs", "threads"),
    [([4, 4, 4, 4], None, 4), ([1] * 16, None, 1), ([16, 2], None, 2), ([16], 4, 2), ([], None, 1)],
)
def test_a_job_must_fit_on_any_worker_of_a_cluster(monkeypatch, worker_cores, n_jobs, threads):
    monkeypatch.setattr(executors, "_is_dask_client", lambda executor: True)
    client = SimpleNamespace(nthreads=lambda: dict(enumerate(worker_cores)))
    assert count_job_threads(FitConfig(executor=client, n_jobs=n_jobs)) == threads


@given(st.integers(100, 200_000), st.floats(0.3, 30), st.sampled_from([2, 4, 8]))
def test_threads_add_folds_in_whole_rounds(n_rows, seconds, threads):
    single_threaded, multi_threaded = (
        len(plan_folds((n_rows, 9), Splitter(), seconds, 1, t)) for t in (1, threads)
    )
    assert single_threaded <= multi_threaded
    assert multi_threaded < threads or multi_threaded % threads == 0
    assert math.ceil(multi_threaded / threads) <= single_threaded


def make_first_job(houses, name):
    config = FitConfig(max_trials=1)
    data = prepare_table(Dataset.from_arguments(*houses), config).data
    search = FamilySearch(FAMILIES[name], data, config)
    params = search.proposer.get_params(0)
    return data, Job(3, 0, search.rungs[0], params, name, TrialPlan(0).to_json())


@pytest.mark.parametrize("name", FAMILIES)
def test_predictions_do_not_depend_on_the_thread_count(houses, name):
    data, job = make_first_job(houses, name)
    multi_threaded, single_threaded = (
        run_trial(data, replace(job, n_threads=t), None, bool) for t in (3, 1)
    )
    np.testing.assert_array_equal(
        multi_threaded.payload.predictions, single_threaded.payload.predictions
    )


def test_a_multithreaded_run_refits_and_resumes_with_fewer_cores(
    set_core_count, tmp_path, houses, new_houses
):
    def fit(max_trials):
        limits = {"time_budget": 600, "max_trials": max_trials, "families": "boosting"}
        model = cookoff.AutoRegressor(run_dir=tmp_path, random_state=0, **limits).fit(*houses)
        assert model.score(*new_houses) > 0.9
        return model, [record.job.n_threads for record in read_journal(tmp_path / JOURNAL_NAME)[1]]

    set_core_count(16)
    model, first = fit(2)
    assert set(first) == {4}
    refitted = cookoff.refit(model, *new_houses, time_budget=600)
    assert np.corrcoef(refitted.predict(houses[0]), houses[1])[0, 1] > 0.95
    set_core_count(2)
    assert set(fit(3)[1][len(first) :]) == {1}


def test_a_jobs_threads_start_no_openmp_threads(houses, monkeypatch):
    counts, fit = [], SmootherFamily.fit

    def count_and_fit(*arguments):
        counts.extend(
            library["num_threads"]
            for library in threadpool_info()
            if library["user_api"] == "openmp"
        )
        return fit(*arguments)

    monkeypatch.setattr(SmootherFamily, "fit", count_and_fit)
    get_openmp_controller.cache_clear()
    data, job = make_first_job(houses, "smoother")
    run_trial(data, replace(job, n_threads=2), None, bool)
    assert set(counts) == {1}
