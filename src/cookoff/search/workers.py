"""The `Workers` interface, its implementation on threads, and the limits on native thread pools."""

import atexit
import ctypes
import math
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from queue import SimpleQueue
from typing import Any, Self

from threadpoolctl import ThreadpoolController

from cookoff.machine import get_available_memory
from cookoff.search.jobs import Job, JobResult, JobStoppedError, TrialFunction, WorkersLostError

#: Prepares a worker's process, for instance by compiling. It is picklable, and cheap to repeat.
type WarmUpFunction = Callable[[], object]

# Values of `JobRecord.error` that several kinds of workers report.
TIMEOUT_ERROR = "ran out of time"
INTERRUPT_ERROR = "was interrupted"
CRASH_ERROR = "its worker kept dying, from a crash or a lack of memory"

# Long enough for most jobs that were asked to stop.
_EXIT_TIMEOUT_SECONDS = 0.5
_pending_futures: set[Future[Any]] = set()


class Workers(ABC):
    """Runs jobs on one dataset, and holds the state of each trial between its jobs."""

    #: Whether a job that is submitted beyond `n_slots` starts immediately.
    is_elastic = False

    @property
    def job_memory_bytes(self) -> float:
        """The memory that is available to one job when every slot is busy."""
        return get_available_memory() / max(1, self.n_slots)

    @property
    @abstractmethod
    def n_slots(self) -> int:
        """The current number of threads for jobs. Raises `WorkersLostError` if it stays zero."""

    @abstractmethod
    def submit(self, job: Job, timeout_seconds: float, on_done: Callable[[], None]) -> None:
        """Start `job`. When it has ended, `on_done` is called from any thread."""

    @abstractmethod
    def collect(self, job: Job) -> JobResult | None:
        """Return the result of an ended job, or None if its worker died and it can be retried."""

    @abstractmethod
    def release(self, trial: int) -> None:
        """Discard the state of `trial`, and abandon its job if one is running."""

    @abstractmethod
    def stop(self) -> None:
        """Make `should_stop` return True in the jobs that have been submitted so far."""

    @abstractmethod
    def close(self) -> None:
        """Stop the jobs and free the states, without waiting. A user's executor stays open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class JobRunner:
    """Calls a trial function in the current process. Every kind of workers runs jobs through it."""

    def __init__(
        self, trial_function: TrialFunction, data: Any, *, limit_threads: bool = True
    ) -> None:
        self._trial_function, self._data = trial_function, data
        # Created after `data` is loaded, since its classes may load further thread pools.
        controller = ThreadpoolController()
        self.blas = controller.select(user_api="blas" if limit_threads else [])
        self._openmp = controller.select(user_api="openmp" if limit_threads else [])

    def run(self, job: Job, state: Any, should_stop: Callable[[], bool]) -> tuple[JobResult, Any]:
        """Return the result and, separately, the new state. A failed job has no state.

        OpenMP's limit belongs to the calling thread, so it is set here. That of BLAS is global:
        the caller sets it, with `BLAS_LIMIT.acquire(runner.blas)`.
        """
        try:
            with self._openmp.limit(limits=1):
                result = self._trial_function(self._data, job, state, should_stop)
            loss = float(result.loss)
        except JobStoppedError:
            return JobResult(error=TIMEOUT_ERROR, stopped=True), None
        except (Exception, SystemExit) as error:
            return JobResult.from_exception(error), None
        if result.error is not None:
            return replace(result, loss=math.inf, state=None), None
        if not math.isfinite(loss):
            return JobResult(error=f"the loss was {loss}", details=result.details), None
        return replace(result, loss=loss, state=None), result.state


class ThreadWorkers(Workers):
    """Runs jobs on threads of this process, without copying the data or the states."""

    def __init__(self, runner: JobRunner, n_slots: int, executor: Executor | None = None) -> None:
        self._runner, self._n_slots = runner, n_slots
        self._states: dict[int, Any] = {}
        self._futures: dict[int, Future[tuple[JobResult, Any]]] = {}
        self._stop_event = threading.Event()
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(BLAS_LIMIT.acquire(runner.blas))
        self.is_elastic = executor is None
        self._executor = executor or self._exit_stack.enter_context(DaemonThreadExecutor())

    @property
    def n_slots(self) -> int:
        return self._n_slots

    def submit(self, job: Job, timeout_seconds: float, on_done: Callable[[], None]) -> None:
        stop_event, deadline = self._stop_event, time.perf_counter() + timeout_seconds

        def should_stop() -> bool:
            return stop_event.is_set() or time.perf_counter() >= deadline

        state = self._states.pop(job.trial, None)
        try:
            future = self._executor.submit(self._runner.run, job, state, should_stop)
        except RuntimeError as error:
            raise WorkersLostError(str(error)) from error
        self._futures[job.trial] = future
        future.add_done_callback(lambda _: on_done())

    def collect(self, job: Job) -> JobResult:
        future = self._futures.pop(job.trial)
        if future.cancelled():
            raise WorkersLostError("the executor was shut down")
        result, state = future.result()
        if state is not None:
            self._states[job.trial] = state
        return result

    def release(self, trial: int) -> None:
        self._states.pop(trial, None)
        self._futures.pop(trial, None)

    def stop(self) -> None:
        self._stop_event.set()
        self._stop_event = threading.Event()

    def close(self) -> None:
        self.stop()
        self._states.clear()
        self._futures.clear()
        self._exit_stack.close()


class DaemonThreadExecutor(Executor):
    """An executor with one daemon thread per running call.

    Python joins the threads of a `ThreadPoolExecutor` at exit, so one endless job would block it.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._free_threads = threading.Semaphore(0)
        self._n_threads = 0

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not self._free_threads.acquire(blocking=False):
            threading.Thread(target=self._process_calls, name="cookoff", daemon=True).start()
            self._n_threads += 1
        future: Future[Any] = Future()
        _pending_futures.add(future)
        future.add_done_callback(_pending_futures.discard)
        self._calls.put((future, lambda: function(*args, **kwargs)))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Let each thread end after its current call. This never waits."""
        for _ in range(self._n_threads):
            self._calls.put(None)

    def _process_calls(self) -> None:
        for future, call in iter(self._calls.get, None):
            try:
                complete, value = future.set_result, call()
            except BaseException as error:
                complete, value = future.set_exception, error
            self._free_threads.release()
            complete(value)
            # A waiting thread must not keep a model alive.
            del future, call, complete, value


@atexit.register
def _skip_library_unloading() -> None:
    """If a job is still running, end the process before OpenBLAS is unloaded, which can hang.

    Python still finalizes completely. glibc then passes the exit status directly to `_exit`.
    """
    if wait(_pending_futures.copy(), _EXIT_TIMEOUT_SECONDS).not_done and sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.fflush(None)
            libc.on_exit(libc._exit, None)


class _BlasLimit:
    """Limits BLAS to one thread. Its thread count is global, so the last holder restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_holders = 0
        #: Each limited library, with its previous thread count.
        self._limited_libraries: list[tuple[Any, int]] = []

    @contextmanager
    def acquire(self, blas: ThreadpoolController) -> Iterator[None]:
        with self._lock:
            self._n_holders += 1
            for library in blas.lib_controllers:
                # A library that is built on OpenMP follows the job's OpenMP limit.
                uses_openmp = getattr(library, "threading_layer", None) == "openmp"
                if not uses_openmp and (n_threads := library.num_threads) != 1:
                    self._limited_libraries.append((library, n_threads))
                    _set_thread_count(library, 1)
        try:
            yield
        finally:
            with self._lock:
                self._n_holders -= 1
                while self._limited_libraries and not self._n_holders:
                    _set_thread_count(*self._limited_libraries.pop())


def _set_thread_count(library: Any, n_threads: int) -> None:
    # threadpoolctl ignores every thread but the one that last set OpenBLAS's count, and the last
    # holder of the limit may be on another thread than the first.
    clear_controlling_thread = getattr(library, "clear_controlling_thread", lambda force: None)
    clear_controlling_thread(force=True)
    library.set_num_threads(n_threads)
    clear_controlling_thread(force=True)


BLAS_LIMIT = _BlasLimit()


def limit_openmp_threads() -> None:
    """Limit OpenMP to one thread in a thread that a job started, which inherits no limit."""
    get_openmp_controller().limit(limits=1)


@cache
def get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
