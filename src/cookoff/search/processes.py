"""Workers in other processes: joblib's pools, or a user's executor. States are sent as bytes."""

import copyreg
import operator
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from functools import lru_cache
from pathlib import Path
from types import LazyImportType
from typing import Any

import cloudpickle
from joblib import ParallelBackendBase
from joblib.externals import loky

from cookoff.machine import get_available_memory, resolve_n_jobs
from cookoff.search.jobs import Job, JobResult, TrialFunction, WorkersLostError
from cookoff.search.workers import BLAS_LIMIT, INTERRUPT_ERROR, JobRunner, WarmUpFunction, Workers

# Starting Python and scikit-learn takes about a second, so later searches reuse the processes.
_POOL_TIMEOUT_SECONDS = 300
# threadpoolctl cannot limit every library at run time: Apple's Accelerate reads only its variable.
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(ParallelBackendBase.MAX_NUM_THREADS_VARS, "1")
# How long a warm-up waits for the other processes of a pool, which may be busy with other work.
_BARRIER_TIMEOUT_SECONDS = 5.0

# cloudpickle sends a script's function with its globals, and fails on an unresolved lazy import.
copyreg.pickle(LazyImportType, lambda name: (operator.getitem, ([name.resolve()], 0)))
_reusable_pools: list[Any] = []
_reusable_pools_lock = threading.Lock()


class ProcessWorkers(Workers):
    """Without an `executor`, each slot is a pool of one process, so a crash affects only one job.

    Those processes never import `__main__`, so scripts need no guard and notebooks work.
    """

    def __init__(
        self,
        trial_function: TrialFunction,
        data: Any,
        n_slots: int,
        executor: Executor | None,
        warm_up: WarmUpFunction | None = None,
    ) -> None:
        self.is_elastic = executor is None
        self._pickled_warm_up = cloudpickle.dumps(warm_up)
        self._n_slots, self._executor = n_slots, executor
        self._states: dict[int, bytes] = {}
        #: The future and the pool of each running trial.
        self._running: dict[int, tuple[Future[tuple[bytes, bytes | None]], Any]] = {}
        self._free_pools: list[Any] = []
        self._context: bytes | Path = serialize_context(trial_function, data)
        self._directory = tempfile.TemporaryDirectory(prefix="cookoff-", ignore_cleanup_errors=True)
        #: Deleting this file stops the jobs that were submitted with it.
        self._cancellation_file: Path | None = None
        self._n_cancellation_files = 0
        # A remote executor cannot read this machine's files, so each of its jobs carries the data.
        if is_local(executor):
            path = Path(self._directory.name, "data")
            path.write_bytes(self._context)
            self._context = path
            self._create_cancellation_file()

    @property
    def n_slots(self) -> int:
        return self._n_slots

    @property
    def job_memory_bytes(self) -> float:
        if is_local(self._executor):
            return super().job_memory_bytes
        # The remote machines are unknown, so assume that they resemble this one.
        return get_available_memory() / min(self._n_slots, resolve_n_jobs(-1))

    def submit(self, job: Job, timeout_seconds: float, on_done: Callable[[], None]) -> None:
        state = self._states.pop(job.trial, None)
        inputs = self._pickled_warm_up, self._context, cloudpickle.dumps(job), state
        while True:
            pool = self._executor or self._acquire_pool()
            try:
                future = pool.submit(_run_job, *inputs, timeout_seconds, self._cancellation_file)
                break
            except RuntimeError as error:
                # A reused pool may have died since its last job. Then try the next one.
                if self._executor is not None or not isinstance(error, BrokenExecutor):
                    raise WorkersLostError(str(error)) from error
        self._running[job.trial] = (future, pool)
        future.add_done_callback(lambda _: on_done())

    def collect(self, job: Job) -> JobResult | None:
        future, pool = self._running.pop(job.trial)
        if future.cancelled():
            raise WorkersLostError("the executor was shut down")
        error = future.exception()
        if isinstance(error, BrokenExecutor):
            if self._executor is not None:
                raise WorkersLostError(str(error)) from error
            return None
        if self._executor is None:
            self._free_pools.append(pool)
        if isinstance(error, KeyboardInterrupt):
            # A terminal sends Ctrl-C to every process of the group.
            return JobResult(error=INTERRUPT_ERROR, stopped=True)
        if error is not None:
            return JobResult.from_exception(error)
        result, state = future.result()
        if state is not None:
            self._states[job.trial] = state
        return pickle.loads(result)

    def release(self, trial: int) -> None:
        self._states.pop(trial, None)
        if trial in self._running:
            _, pool = self._running.pop(trial)
            if self._executor is None:
                pool.shutdown(wait=False, kill_workers=True)

    def stop(self) -> None:
        if self._cancellation_file is not None:
            self._cancellation_file.unlink(missing_ok=True)
            self._create_cancellation_file()

    def close(self) -> None:
        for trial in list(self._running):
            self.release(trial)
        self._states.clear()
        self._cancellation_file = None
        self._directory.cleanup()
        while self._free_pools:
            pool = self._free_pools.pop()
            try:
                pool.submit(_discard_runner)
            except RuntimeError:
                continue
            with _reusable_pools_lock:
                _reusable_pools.append(pool)

    def _create_cancellation_file(self) -> None:
        self._n_cancellation_files += 1
        self._cancellation_file = Path(self._directory.name, f"jobs-{self._n_cancellation_files}")
        self._cancellation_file.touch()

    def _acquire_pool(self) -> Any:
        if self._free_pools:
            return self._free_pools.pop()
        with _reusable_pools_lock:
            if _reusable_pools:
                return _reusable_pools.pop()
        return loky.ProcessPoolExecutor(
            1, timeout=_POOL_TIMEOUT_SECONDS, env=_SINGLE_THREAD_ENVIRONMENT
        )


def is_local(executor: Executor | None) -> bool:
    """Return whether the processes of `executor` are known to run on this machine."""
    return executor is None or isinstance(executor, ProcessPoolExecutor | loky.ProcessPoolExecutor)


def warm_up_pool(executor: Executor, n_processes: int, warm_up: WarmUpFunction) -> None:
    with tempfile.TemporaryDirectory(prefix="cookoff-") as directory:
        barrier_directory = Path(directory) if is_local(executor) else None
        call = _warm_up_after_barrier, barrier_directory, n_processes, cloudpickle.dumps(warm_up)
        for future in [executor.submit(*call) for _ in range(n_processes)]:
            future.result()


def _warm_up_after_barrier(directory: Path | None, n_processes: int, warm_up: bytes) -> None:
    """Wait until `n_processes` have entered this function, so that none takes two of the calls."""
    if directory is not None:
        (directory / str(os.getpid())).touch()
        deadline = time.monotonic() + _BARRIER_TIMEOUT_SECONDS
        while len(list(directory.iterdir())) < n_processes and time.monotonic() < deadline:
            time.sleep(0.002)
    warm_up_process(warm_up)


@lru_cache
def warm_up_process(pickled_warm_up: bytes) -> None:
    """Call the pickled function once per process, unless it is None."""
    if (warm_up := pickle.loads(pickled_warm_up)) is not None:
        warm_up()


def serialize_context(trial_function: TrialFunction, data: Any) -> bytes:
    """Pickle the arguments of `JobRunner`. Classes of a script or a notebook are sent by value."""
    try:
        return cloudpickle.dumps((trial_function, data))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The model or the data cannot be sent to another process ({error}). "
            "Use n_jobs=1, or a ThreadPoolExecutor as the executor."
        ) from error


@lru_cache(maxsize=1)
def _load_runner(context: bytes | Path) -> JobRunner:
    return JobRunner(*pickle.loads(context.read_bytes() if isinstance(context, Path) else context))


def _discard_runner() -> None:
    _load_runner.cache_clear()


def _run_job(
    warm_up: bytes,
    context: bytes | Path,
    job: bytes,
    state: bytes | None,
    timeout_seconds: float,
    cancellation_file: Path | None,
) -> tuple[bytes, bytes | None]:
    deadline = time.perf_counter() + timeout_seconds

    def should_stop() -> bool:
        is_cancelled = cancellation_file is not None and not cancellation_file.exists()
        return is_cancelled or time.perf_counter() >= deadline

    warm_up_process(warm_up)
    runner = _load_runner(context)
    inputs = pickle.loads(job), state and pickle.loads(state)
    with BLAS_LIMIT.acquire(runner.blas):
        result, new_state = runner.run(*inputs, should_stop)
    return cloudpickle.dumps(result), None if new_state is None else cloudpickle.dumps(new_state)
