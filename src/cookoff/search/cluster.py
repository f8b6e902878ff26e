"""Workers on a Dask cluster.

The data and the states are held by a worker plugin instead of by futures. Dask sends a plugin to
each worker once, including those that join later, and never recomputes or moves it.
"""

import asyncio
import math
import pickle
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import dask
from distributed import KilledWorker, WorkerPlugin, get_client, get_worker

from cookoff.machine import get_available_memory, resolve_n_jobs
from cookoff.search.jobs import Job, JobResult, TrialFunction, WorkersLostError
from cookoff.search.processes import serialize_context, warm_up_process
from cookoff.search.workers import BLAS_LIMIT, CRASH_ERROR, JobRunner, WarmUpFunction, Workers

# How long a cluster may have no worker before it counts as lost. A restart takes a few seconds.
_EMPTY_TIMEOUT_SECONDS = 30.0
# An adaptive cluster may have to start a machine first.
_ADAPTIVE_EMPTY_TIMEOUT_SECONDS = 600.0
# Workers that are already warmed up register well within this.
_REGISTRATION_TIMEOUT_SECONDS = 1.0
# Dask's default would wait 30 s for a worker that has just died.
_FETCH_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.25
# Dask pauses a worker at this fraction of its memory limit.
_USABLE_MEMORY_FRACTION = 0.8
_DEMAND_TASK_NAME = "cookoff-demand"
_DISCONNECTED = "the connection to the Dask scheduler closed"

#: By client id, the placeholders that `_Demand.keep` leaves for the client's next demand.
_retained_placeholders: dict[str, list[Any]] = {}


class _JobLocation(NamedTuple):
    """The worker of a job, and the id under which that worker holds the resulting state."""

    address: str
    job_id: int


class _SubmittedJob(NamedTuple):
    future: Future[tuple[bytes, str]]
    location: _JobLocation
    n_threads: int


class _WorkerCapacity(NamedTuple):
    n_threads: int
    host: str
    #: Free memory below the worker's limit.
    worker_memory_bytes: float
    #: Free memory of the host, which all of its workers share.
    host_memory_bytes: float


class DaskWorkers(Workers):
    """Has one slot per thread of the cluster's warmed-up workers, up to `max_slots`."""

    def __init__(
        self,
        trial_function: TrialFunction,
        data: Any,
        client: Any,
        max_slots: int | None = None,
        warm_up: WarmUpFunction | None = None,
    ) -> None:
        _check_client(client)
        self._client = client
        self._max_slots = max_slots or math.inf
        self._plugin_name = f"cookoff-{uuid.uuid4().hex}"
        self._state_locations: dict[int, _JobLocation] = {}
        self._running: dict[int, _SubmittedJob] = {}
        self._last_job_id = 0
        plugin = _SearchPlugin(serialize_context(trial_function, data))
        client.register_plugin(plugin, name=self._plugin_name)
        self._pickled_warm_up = cloudpickle.dumps(warm_up)
        # These two dicts, by address, are replaced and never mutated, since two threads use them.
        self._ready_workers: dict[str, _WorkerCapacity] = {}
        self._warm_up_errors: dict[str, str] = {}
        self._warming_up: set[str] = set()
        self._demand = _Demand(client)
        self._last_seen_time = time.monotonic()
        self._is_open = True
        wait(self._register_new_workers(client.nthreads()), timeout=_REGISTRATION_TIMEOUT_SECONDS)
        self._call_in_background(self._poll_cluster)

    @property
    def n_slots(self) -> int:
        if self._client.status != "running":
            raise WorkersLostError(_DISCONNECTED)
        cause = next(iter(self._warm_up_errors.values()), "")
        _check_empty_timeout(self._client, self._last_seen_time, cause)
        return int(min(self._count_threads().total(), self._max_slots))

    @property
    def job_memory_bytes(self) -> float:
        """The minimum over the workers, or this machine's value while there is no worker."""
        workers, max_slots = self._ready_workers.values(), self._max_slots
        host_threads: Counter[str] = Counter()
        for worker in workers:
            host_threads[worker.host] += worker.n_threads
        limits = [w.worker_memory_bytes / min(w.n_threads, max_slots) for w in workers]
        limits += [w.host_memory_bytes / min(host_threads[w.host], max_slots) for w in workers]
        return min(limits) if limits else get_available_memory() / resolve_n_jobs(-1)

    def submit(self, job: Job, timeout_seconds: float, on_done: Callable[[], None]) -> None:
        state_location = self._state_locations.pop(job.trial, None)
        free_threads = self._count_threads()
        for running_job in self._running.values():
            free_threads[running_job.location.address] -= running_job.n_threads
        address = max(free_threads, key=free_threads.__getitem__, default="")
        if state_location is not None and free_threads[state_location.address] >= job.n_threads:
            address = state_location.address
        job_id = self._last_job_id = self._last_job_id + 1
        try:
            # If that worker dies, Dask runs the job on another.
            executor = self._client.get_executor(
                workers=[address] if address else None,
                allow_other_workers=bool(address),
                pure=False,
            )
            request = cloudpickle.dumps((job, state_location))
            future = executor.submit(_run_job, self._plugin_name, job_id, request, timeout_seconds)
        except Exception as error:
            raise WorkersLostError(str(error)) from error
        self._running[job.trial] = _SubmittedJob(
            future, _JobLocation(address, job_id), job.n_threads
        )
        future.add_done_callback(lambda _: on_done())

    def collect(self, job: Job) -> JobResult:
        future, location, _ = self._running.pop(job.trial)
        try:
            result, address = future.result()
        except (CancelledError, OSError) as error:
            raise WorkersLostError(_DISCONNECTED) from error
        except KilledWorker:
            return JobResult(error=CRASH_ERROR)
        except Exception as error:
            return JobResult.from_exception(error)
        if address:
            self._state_locations[job.trial] = _JobLocation(address, location.job_id)
        return pickle.loads(result)

    def release(self, trial: int) -> None:
        self._running.pop(trial, None)
        location = self._state_locations.pop(trial, None)
        if location is not None and location.address in self._ready_workers:
            self._broadcast(_discard_state, location.job_id, workers=[location.address])

    def stop(self) -> None:
        self._broadcast(_stop_jobs, self._last_job_id)

    def close(self) -> None:
        self._running.clear()
        self._state_locations.clear()
        self._is_open = False
        if self._client.status == "running":
            unregister = self._client.unregister_worker_plugin
            # Long enough for a healthy cluster, so that a script which exits now leaves no plugin.
            wait([self._call_in_background(unregister, self._plugin_name)], timeout=0.25)

    def _count_threads(self) -> Counter[str]:
        return Counter({address: w.n_threads for address, w in self._ready_workers.items()})

    def _broadcast(self, function: Callable[..., None], job_id: int, **kwargs: Any) -> None:
        if self._client.status == "running":
            self._call_in_background(
                self._client.run, function, self._plugin_name, job_id, on_error="ignore", **kwargs
            )

    def _call_in_background(self, function: Any, *args: Any, **kwargs: Any) -> Future[None]:
        """Await `function` on the client's event loop: a call to a closing cluster can block."""

        async def call() -> None:
            # The calls fail only if a worker or the scheduler is gone, which `n_slots` reports.
            with suppress(Exception):
                await function(*args, **kwargs)

        return asyncio.run_coroutine_threadsafe(call(), self._client.loop.asyncio_loop)

    async def _poll_cluster(self) -> None:
        while self._is_open and self._client.status == "running":
            with suppress(OSError):
                present = await self._client.nthreads()
                self._ready_workers = {a: w for a, w in self._ready_workers.items() if a in present}
                if present.keys() - self._warm_up_errors.keys():
                    self._last_seen_time = time.monotonic()
                self._register_new_workers(present)
                self._demand.set(self._count_extra_threads())
            await asyncio.sleep(_POLL_SECONDS)
        self._demand.set(0)

    def _count_extra_threads(self) -> int:
        """Return the threads to request: the cluster doubles for as long as every slot is busy."""
        job_threads = [job.n_threads for job in list(self._running.values())]
        n_busy, max_threads = sum(job_threads), self._max_slots
        if max_threads == math.inf and _get_adaptive_maximum(self._client) in (None, math.inf):
            # A timed search always has more work, and machines cost money.
            max_threads = resolve_n_jobs(-1)
        if not n_busy:
            return 1
        is_saturated = n_busy + max(job_threads) > self._count_threads().total()
        return int(min(n_busy, max_threads - n_busy)) if is_saturated else 0

    def _register_new_workers(self, present: dict[str, int]) -> list[Future[None]]:
        addresses = set(present).difference(
            self._ready_workers, self._warming_up, self._warm_up_errors
        )
        self._warming_up |= addresses
        return [self._call_in_background(self._register_worker, address) for address in addresses]

    async def _register_worker(self, address: str) -> None:
        try:
            reply = await self._client.run(_warm_up, self._pickled_warm_up, workers=[address])
            self._ready_workers = self._ready_workers | reply
        except OSError:
            pass  # An unreachable worker is tried again by the next poll, if it is still present.
        except Exception as error:
            cause = f" ({address} failed to start: {error!r})"
            self._warm_up_errors = self._warm_up_errors | {address: cause}
        finally:
            self._warming_up.discard(address)


class _Demand:
    """Tells an adaptive cluster how many more threads a run could use.

    Such a cluster grows with the number of queued tasks, but the loop submits a job only when a
    thread is free. So it queues placeholders that can never run. A fixed cluster ignores them.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._placeholders = _retained_placeholders.pop(client.id, [])
        # Dask requests one thread per queued task only if it expects the tasks to be long.
        config = {f"distributed.scheduler.default-task-durations.{_DEMAND_TASK_NAME}": "1h"}
        client.run_on_scheduler(lambda: dask.config.set(config) and None)

    def set(self, n_threads: int) -> None:
        """Request `n_threads` in addition to the busy ones."""
        while len(self._placeholders) > max(0, n_threads):
            self._placeholders.pop().release()
        for _ in range(len(self._placeholders), n_threads):
            key, resources = (_DEMAND_TASK_NAME, uuid.uuid4().hex), {_DEMAND_TASK_NAME: 1}
            self._placeholders.append(self._client.submit(int, key=key, resources=resources))

    def keep(self, seconds: float) -> None:
        """Keep the request for `seconds`, or until the client's next demand takes it over."""
        client, loop = self._client, self._client.loop
        _retained_placeholders[client.id] = self._placeholders
        # Dask cancels a task once nothing refers to it.
        loop.add_callback(loop.call_later, seconds, _retained_placeholders.pop, client.id, None)


def warm_up_cluster(client: Any, warm_up: WarmUpFunction) -> None:
    _check_client(client)
    demand, start_time = _Demand(client), time.monotonic()
    demand.set(1)
    try:
        while not client.nthreads():
            _check_empty_timeout(client, start_time)
            time.sleep(_POLL_SECONDS)
        for reply in client.run(_warm_up, cloudpickle.dumps(warm_up), on_error="return").values():
            # An OSError means that the worker died, and not that `warm_up` failed.
            if isinstance(reply, Exception) and not isinstance(reply, OSError):
                raise reply
    finally:
        # This prevents the cluster from retiring the worker while the data is being prepared.
        demand.keep(_EMPTY_TIMEOUT_SECONDS)


def _check_client(client: Any) -> None:
    if client.asynchronous or client.status != "running":
        raise ValueError(f"executor must be a connected, synchronous Client, got {client!r}.")


def _check_empty_timeout(client: Any, last_seen_time: float, cause: str = "") -> None:
    is_adaptive = _get_adaptive_maximum(client) is not None
    timeout = _ADAPTIVE_EMPTY_TIMEOUT_SECONDS if is_adaptive else _EMPTY_TIMEOUT_SECONDS
    if time.monotonic() - last_seen_time > timeout:
        raise WorkersLostError(f"the cluster has had no worker for {timeout:g} s{cause}")


def _get_adaptive_maximum(client: Any) -> float | None:
    """Return the maximum number of workers, or None if the cluster is not known to be adaptive."""
    adaptive = getattr(client.cluster, "_adaptive", None)
    return None if adaptive is None else getattr(adaptive, "maximum", math.inf)


# The remaining definitions run on the workers. Dask supplies the argument `dask_worker`.


class _SearchPlugin(WorkerPlugin):
    """The data and the trial states of one search on one worker."""

    def __init__(self, context: bytes) -> None:
        self._context = context

    def setup(self, worker: Any) -> None:
        #: By the id of the job that produced them.
        self.states: dict[int, Any] = {}
        #: Jobs with an id up to this one must stop.
        self.last_stopped_id: float = 0
        self._lock = threading.Lock()
        self._runner: JobRunner | None = None

    def teardown(self, worker: Any) -> None:
        self.last_stopped_id = math.inf
        self.states.clear()

    def load_runner(self) -> JobRunner:
        """Unpickle in the first job. In `setup`, imports would block the worker's event loop."""
        with self._lock:
            if self._runner is None:
                self._runner, self._context = JobRunner(*pickle.loads(self._context)), b""
            return self._runner


async def _warm_up(pickled_warm_up: bytes, dask_worker: Any) -> _WorkerCapacity:
    # On another thread, so that the worker keeps responding to its scheduler.
    await asyncio.to_thread(warm_up_process, pickled_warm_up)
    limit = _USABLE_MEMORY_FRACTION * (dask_worker.memory_manager.memory_limit or math.inf)
    free_bytes = max(0, limit - dask_worker.monitor.get_process_memory())
    n_threads = dask_worker.state.nthreads
    return _WorkerCapacity(n_threads, dask_worker.ip, free_bytes, get_available_memory())


def _run_job(plugin_name: str, job_id: int, request: bytes, timeout: float) -> tuple[bytes, str]:
    """Return the pickled result, and this worker's address if it now holds the trial's state."""
    deadline, worker = time.perf_counter() + timeout, get_worker()
    plugin: _SearchPlugin = worker.plugins[plugin_name]

    def should_stop() -> bool:
        return job_id <= plugin.last_stopped_id or time.perf_counter() >= deadline

    runner = plugin.load_runner()
    job, location = pickle.loads(request)
    if location is None:
        state = None
    elif location.address == worker.address:
        state = plugin.states.pop(location.job_id, None)
    else:
        state = _fetch_state(plugin_name, location)
    with BLAS_LIMIT.acquire(runner.blas):
        result, state = runner.run(job, state, should_stop)
    if state is not None:
        plugin.states[job_id] = state
    return cloudpickle.dumps(result), "" if state is None else worker.address


def _fetch_state(plugin_name: str, location: _JobLocation) -> Any:
    """Move a state here from another worker. Return None if it is lost, so the trial restarts."""
    client, (address, job_id) = get_client(), location
    if address not in client.nthreads():
        return None
    try:
        options = {"workers": [address], "callback_timeout": _FETCH_TIMEOUT_SECONDS}
        replies = client.run(_pop_state, plugin_name, job_id, **options)
    except OSError, KeyError:
        return None
    return pickle.loads(replies[address])


def _pop_state(plugin_name: str, job_id: int, dask_worker: Any) -> bytes:
    return cloudpickle.dumps(dask_worker.plugins[plugin_name].states.pop(job_id, None))


def _discard_state(plugin_name: str, job_id: int, dask_worker: Any) -> None:
    dask_worker.plugins[plugin_name].states.pop(job_id, None)


def _stop_jobs(plugin_name: str, last_job_id: int, dask_worker: Any) -> None:
    dask_worker.plugins[plugin_name].last_stopped_id = last_job_id
