"""`ASHASearchCV` and the scheduler."""

import heapq
import random
from statistics import median
from typing import Any

import numpy as np

from benchmarks import search_peers
from benchmarks.output import compute_geometric_mean
from benchmarks.runner import Options, Rows
from benchmarks.tables import Split, load_splits
from benchmarks.timing import time_call
from cookoff import BoostedTreesRegressor, Scheduler, SchedulerOptions, make_rungs

_SMALL_TABLES = "concrete", "insurance", "airfoil", "ames_housing", "abalone", "wine_white"
_SAFEGUARDS: list[dict[str, Any]] = [
    {},
    {"rank_by": "best"},
    {"plateau_patience": 1},
    {"rank_by": "best", "plateau_patience": 2, "eval_interval": 50},
    {"rank_by": "window", "eval_interval": 25},
    {"survival_probability": 0.2},
    {"paired_test_level": 0.05},
    {"validation_subset": 0.5},
    {"sampler": "sobol"},
]
_SIMULATED_RUNGS = [1, 3, 9, 27, 81, 243]


def _run_search(search: Any, split: Split) -> tuple[float, float]:
    """Return the seconds and the test MSE."""
    X, X_test = split.to_arrays()
    model, seconds, _ = time_call(search.fit, X, split.y_train)
    return seconds, split.compute_rmse(model.predict(X_test)) ** 2


def _yield_relative(results: Any, columns: tuple[str, str]) -> Rows:
    """Yield the geometric means of each variant's pairs of values, over those of the first."""
    baseline = None
    for label, pairs in results:
        means = np.array([compute_geometric_mean(values) for values in zip(*pairs, strict=True)])
        baseline = means if baseline is None else baseline
        yield label, dict(zip(columns, means / baseline, strict=True))


def measure_searches(options: Options) -> Rows:
    """Time and test MSE of seven searches, over those of the first: by default grid search."""
    search_peers.start_workers()
    splits = list(load_splits(options, _SMALL_TABLES[:3]))
    results = (
        (name, [_run_search(search_peers.SEARCHES[name](split.seed), split) for split in splits])
        for name in options.variants or search_peers.SEARCHES
    )
    yield from _yield_relative(results, ("time", "test MSE"))


def measure_safeguards(options: Options) -> Rows:
    """Test MSE and trees built with each of `SchedulerOptions`, over those with none."""
    splits = list(load_splits(options, _SMALL_TABLES))

    def run_variant(variant: dict[str, Any], split: Split) -> tuple[float, int]:
        search = search_peers.make_asha_with_cookoff_trees(split.seed)
        search.set_params(options=SchedulerOptions(**variant), n_jobs=1)
        return _run_search(search, split)[1], search.cv_results_["n_resources"].sum()

    results = ((str(v), [run_variant(v, split) for split in splits]) for v in _SAFEGUARDS)
    yield from _yield_relative(results, ("test MSE", "trees"))


def measure_scheduler(options: Options) -> Rows:
    """Microseconds for one `ask` and `tell`, by the number of trials so far."""
    generator, scheduler = random.Random(0), Scheduler(make_rungs(1, 81, 3))

    def run_steps(count: int) -> None:
        for _ in range(count):
            scheduler.tell(scheduler.ask().trial, generator.random())

    for trial_count in (1_000, 100_000):
        while len(scheduler.trials) < trial_count:
            run_steps(1)
        yield f"{trial_count:,} trials", {"µs": time_call(run_steps, 1000).seconds * 1e3}


def measure_dask(options: Options) -> Rows:
    """Throughput of a search on two local Dask worker processes, beside two threads."""
    from distributed import Client, LocalCluster

    X = np.random.default_rng(0).random((20_000, 20))
    search = search_peers.make_asha(0, BoostedTreesRegressor(random_state=0))
    search.set_params(rungs=[300, 900], n_initial_configs=18, refit=False)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        for label, executor in {"two threads": None, "two Dask workers": client}.items():
            search.set_params(executor=executor).fit(X[:200, 1:], X[:200, 0])
            seconds = time_call(search.fit, X[:, 1:], X[:, 0]).seconds
            yield label, {"trees per second": search.cv_results_["n_resources"].sum() / seconds}


def measure_stragglers(options: Options) -> Rows:
    """Simulated time to fully train a top-0.1% trial, asynchronously and synchronously."""
    for worker_count in (1, 4, 16, 64, 256):
        times = {
            name: median(_simulate_search(worker_count, synchronous, seed) for seed in range(15))
            for name, synchronous in {"asynchronous": False, "synchronous": True}.items()
        }
        yield f"{worker_count} workers", times


def _simulate_search(worker_count: int, synchronous: bool, seed: int) -> float:
    """Return the time in full trainings. The scheduler is real; the clock and losses are not.

    Final losses are uniform on [0, 1]. One job in 20 takes ten times as long.
    """
    top = _SIMULATED_RUNGS[-1]
    scheduler = Scheduler(_SIMULATED_RUNGS, 3, options=SchedulerOptions(synchronous=synchronous))
    durations, now = random.Random(-seed), 0.0
    running: list[tuple[float, Any]] = []
    while True:
        while len(running) < worker_count and (step := scheduler.ask()):
            delay_factor = 10 if durations.random() < 0.05 else 1
            work = (step.resource - step.previous_resource) * durations.lognormvariate(0, 0.3)
            heapq.heappush(running, (now + delay_factor * work, step))
        now, step = heapq.heappop(running)
        curve = random.Random(seed * 10**9 + step.trial)
        loss = curve.random() + 0.2 * curve.random() * (1 / step.resource - 1 / top)
        scheduler.tell(step.trial, loss)
        if step.resource == top and loss <= 0.001:
            return now / top
