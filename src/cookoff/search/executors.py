"""Chooses the workers for a user's `executor` and `n_jobs`."""

import multiprocessing
from concurrent.futures import Executor, ThreadPoolExecutor
from copy import copy
from typing import Any, Self

from cookoff.machine import get_available_memory, resolve_n_jobs
from cookoff.search.jobs import TrialFunction
from cookoff.search.workers import JobRunner, ThreadWorkers, WarmUpFunction, Workers
lazy from cookoff.search.processes import ProcessWorkers, is_local, warm_up_pool

# More jobs than cores are no faster, so they run only while each still has this much memory.
_MIN_OVERSUBSCRIBED_JOB_BYTES = 2**30


class SharedExecutorMixin:
    """Makes an estimator with an `executor` parameter clonable and picklable.

    An executor cannot be copied, so clones share it and a pickle omits it. List this class before
    `BaseEstimator` among the bases.
    """

    executor: Any

    def __sklearn_clone__(self) -> Self:
        # `copy` calls `__getstate__`, which omits the executor.
        clone = super(SharedExecutorMixin, copy(self)).__sklearn_clone__()  # type: ignore[misc]
        clone.executor = self.executor
        return clone

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {**state, "executor": None}


def make_workers(
    trial_function: TrialFunction,
    data: Any,
    executor: Any = None,
    n_jobs: int | None = None,
    *,
    use_processes: bool = False,
    warm_up: WarmUpFunction | None = None,
) -> Workers:
    """Return the workers for `executor`: None, a `concurrent.futures.Executor` or a Dask `Client`.

    `n_jobs=None` means every core, or every worker of the executor. Without an executor, jobs run
    on threads, or with `use_processes` in joblib's pools, which suit code that holds the GIL.
    A worker calls `warm_up` before its first job. `warm_up_workers` does that in advance.
    """
    if _is_dask_client(executor):
        from cookoff.search.cluster import DaskWorkers

        max_slots = None if n_jobs in (None, -1) else resolve_n_jobs(n_jobs)
        return DaskWorkers(trial_function, data, executor, max_slots, warm_up)
    n_slots = _count_slots(executor, n_jobs)
    # A daemon process cannot have children.
    use_threads = not use_processes or n_slots == 1 or multiprocessing.current_process().daemon
    if isinstance(executor, ThreadPoolExecutor) or (executor is None and use_threads):
        if warm_up is not None:
            warm_up()
        return ThreadWorkers(JobRunner(trial_function, data), _limit_local_slots(n_slots), executor)
    n_slots = _limit_local_slots(n_slots) if is_local(executor) else n_slots
    return ProcessWorkers(trial_function, data, n_slots, executor, warm_up)


def warm_up_workers(executor: Any, n_jobs: int | None, warm_up: WarmUpFunction) -> None:
    """Call `warm_up` once in each process that will run jobs, and wait for the calls.

    An empty cluster is asked for one worker. Raises `WorkersLostError` if none joins.
    """
    if _is_dask_client(executor):
        from cookoff.search.cluster import warm_up_cluster

        warm_up_cluster(executor, warm_up)
        return
    # Any process of a pool may get a job, whatever `n_jobs` is.
    n_processes = _count_slots(executor, None if executor else n_jobs)
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        warm_up()
    else:
        warm_up_pool(executor, n_processes, warm_up)


def count_cores(executor: Any, n_jobs: int | None) -> tuple[int, int]:
    """Return the number of cores for all jobs, and the number that any one job can use."""
    if _is_dask_client(executor):
        thread_counts = executor.nthreads().values()
        n_cores = sum(thread_counts)
        if n_jobs not in (None, -1):
            n_cores = min(n_cores, resolve_n_jobs(n_jobs))
        return n_cores, min(n_cores, min(thread_counts, default=0))
    n_slots = _count_slots(executor, n_jobs)
    if not (executor is None or isinstance(executor, ThreadPoolExecutor) or is_local(executor)):
        return n_slots, 1
    n_cores = min(n_slots, resolve_n_jobs(-1))
    return n_cores, n_cores


def _is_dask_client(executor: Any) -> bool:
    return any(cls.__module__ == "distributed.client" for cls in type(executor).__mro__)


def _count_slots(executor: Any, n_jobs: int | None) -> int:
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            "executor must be None, a concurrent.futures.Executor or a Dask Client, "
            f"got {executor!r}."
        )
    n_workers = getattr(executor, "_max_workers", None) or resolve_n_jobs(-1)
    return n_workers if n_jobs in (None, -1) else resolve_n_jobs(n_jobs)


def _limit_local_slots(n_slots: int) -> int:
    n_cores = resolve_n_jobs(-1)
    if n_slots <= n_cores:
        return n_slots
    return min(n_slots, max(n_cores, get_available_memory() // _MIN_OVERSUBSCRIBED_JOB_BYTES))
