"""Runs a planner's jobs on workers until there are no more or the deadline has passed."""

import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from queue import Empty, SimpleQueue
from typing import Any, Self

from cookoff.search.jobs import Job, JobRecord, JobResult, Planner, WorkersLostError
from cookoff.search.journal import Journal
from cookoff.search.workers import CRASH_ERROR, INTERRUPT_ERROR, TIMEOUT_ERROR, Workers

# A result wakes the loop immediately. This only bounds the delay in noticing a new worker, or a
# Ctrl-C on Windows.
_POLL_SECONDS = 0.2
# A job fails once this many workers have died while running it.
_MAX_WORKER_DEATHS = 3
_SIGNALS = [getattr(signal, s) for s in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, s)]
# A signal that is repeated after this delay is delivered immediately, in case a step hangs.
_MAX_SIGNAL_DELAY_SECONDS = 1.0


class LoopStatus(StrEnum):
    #: The planner has no more jobs.
    FINISHED = "finished"
    DEADLINE = "deadline"
    WORKERS_LOST = "workers lost"


@dataclass(frozen=True)
class LoopSummary:
    status: LoopStatus
    #: On the run's clock.
    end_time: float
    #: The time spent in the planner, in the journal and on submitting jobs.
    scheduling_seconds: float
    #: The cause of `LoopStatus.WORKERS_LOST`.
    error_message: str = ""


def run_loop(
    planner: Planner,
    workers: Workers,
    journal: Journal,
    *,
    start_time: float = 0.0,
    deadline: float | Callable[[], float] | None = None,
    grace_seconds: float = 0.0,
    on_record: Callable[[JobRecord], None] | None = None,
    count_stragglers: Callable[[float], int] = lambda now: 0,
    max_job_threads: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> LoopSummary:
    """Keep every slot of `workers` busy with the jobs of `planner`.

    The planner is told of each job exactly once, even if the job is abandoned. A KeyboardInterrupt
    is never raised inside `planner`, `journal` or `on_record`. It stops the jobs as the deadline
    does, and is then raised again.

    Parameters
    ----------
    start_time
        The current time on the run's clock.
    deadline
        A time on the run's clock, or a function that recomputes it after each result.
    grace_seconds
        How long stopped jobs have to deliver a result.
    count_stragglers
        Returns the number of running jobs that may never end. If `workers.is_elastic`, those do
        not occupy a slot.
    max_job_threads
        The planner is asked only while this many slots are free, so that jobs with fewer threads
        cannot starve the others. Its `n_slots` is the number of such jobs that can run at once.
    """

    def get_deadline() -> float:
        return deadline() if callable(deadline) else math.inf if deadline is None else deadline

    loop = _Loop(planner, workers, journal, start_time, on_record, clock)
    error_message = ""
    with loop.signals:
        try:
            status = loop.run(get_deadline, count_stragglers, max_job_threads)
        except WorkersLostError as error:
            status, error_message = LoopStatus.WORKERS_LOST, str(error)
            loop.stop_jobs(loop.get_time(), "the workers were lost")
        except KeyboardInterrupt:
            loop.stop_jobs(min(loop.get_time(), get_deadline()) + grace_seconds, INTERRUPT_ERROR)
            raise
        except BaseException:
            workers.stop()
            raise
        else:
            if loop.running:
                loop.stop_jobs(get_deadline() + grace_seconds, TIMEOUT_ERROR)
    return LoopSummary(status, loop.get_time(), loop.scheduling_seconds, error_message)


@dataclass(eq=False)
class _Attempt:
    job: Job
    start_time: float
    end_time: float = math.nan


class _Loop:
    def __init__(
        self,
        planner: Planner,
        workers: Workers,
        journal: Journal,
        start_time: float,
        on_record: Callable[[JobRecord], None] | None,
        clock: Callable[[], float],
    ) -> None:
        self.running: dict[int, _Attempt] = {}
        self.scheduling_seconds = 0.0
        self._planner, self._workers, self._journal = planner, workers, journal
        self._on_record = on_record
        self._clock, self._clock_offset = clock, clock() - start_time
        #: None only wakes the loop.
        self._completed: SimpleQueue[_Attempt | None] = SimpleQueue()
        self.signals = _DeferredSignals(clock, on_signal=lambda: self._completed.put(None))
        self._death_counts: Counter[tuple[int, int]] = Counter()

    def get_time(self) -> float:
        return self._clock() - self._clock_offset

    @property
    def _n_busy_slots(self) -> int:
        return sum(attempt.job.n_threads for attempt in self.running.values())

    def run(
        self,
        get_deadline: Callable[[], float],
        count_stragglers: Callable[[float], int],
        max_job_threads: int,
    ) -> LoopStatus:
        while (start_time := self.get_time()) < (deadline := get_deadline()):
            n_slots = self._workers.n_slots
            capacity = n_slots + (count_stragglers(start_time) if self._workers.is_elastic else 0)
            n_threads = max(1, min(max_job_threads, n_slots))  # A cluster may have shrunk.
            while (
                self._n_busy_slots + n_threads <= capacity and (now := self.get_time()) < deadline
            ):
                if (job := self._planner.ask(now, n_slots // n_threads)) is None:
                    break
                self._submit(job, deadline)
            self.scheduling_seconds += self.get_time() - start_time
            if n_slots and not self.running and self.get_time() < deadline:
                return LoopStatus.FINISHED
            self._receive(min(deadline, self.get_time() + _POLL_SECONDS), retry_deadline=deadline)
            self.signals.dispatch()
        return LoopStatus.DEADLINE

    def stop_jobs(self, deadline: float, error: str) -> None:
        """Collect the results that arrive until `deadline`. Record the other jobs with `error`."""
        self._workers.stop()
        while self.running and (self.get_time() < deadline or not self._completed.empty()):
            try:
                self._receive(min(deadline, self.get_time() + _POLL_SECONDS), -math.inf)
            except WorkersLostError:
                deadline = self.get_time()
        for attempt in list(self.running.values()):
            self._workers.release(attempt.job.trial)
            attempt.end_time = self.get_time()
            self._record(attempt, JobResult(error=error, stopped=True))

    def _submit(self, job: Job, deadline: float) -> None:
        attempt = self.running[job.trial] = _Attempt(job, self.get_time())

        def mark_completed() -> None:
            attempt.end_time = self.get_time()
            self._completed.put(attempt)

        self._workers.submit(job, deadline - attempt.start_time, mark_completed)

    def _receive(self, wait_deadline: float, retry_deadline: float) -> None:
        """Wait for one result, then collect every other that is ready."""
        try:
            attempt = self._completed.get(timeout=max(0.0, wait_deadline - self.get_time()))
            while True:
                if attempt is not None:
                    self._collect(attempt, retry_deadline)
                attempt = self._completed.get_nowait()
        except Empty:
            return

    def _collect(self, attempt: _Attempt, retry_deadline: float) -> None:
        job, start_time = attempt.job, self.get_time()
        result = self._workers.collect(job)
        self.scheduling_seconds += self.get_time() - start_time
        if result is None:
            self._death_counts[job.trial, job.rung] += 1
            if self._death_counts[job.trial, job.rung] >= _MAX_WORKER_DEATHS:
                result = JobResult(error=CRASH_ERROR)
            elif self.get_time() < retry_deadline:
                self._submit(job, retry_deadline)
                return
            else:
                result = JobResult(error="its worker died", stopped=True)
        self._record(attempt, result)

    def _record(self, attempt: _Attempt, result: JobResult) -> None:
        start_time = self.get_time()
        del self.running[attempt.job.trial]
        times = attempt.start_time, attempt.end_time
        record = JobRecord(
            attempt.job, result.loss, *times, result.error, result.details, result.stopped
        )
        for trial in self._planner.tell(record, result.payload):
            if trial not in self.running:
                self._workers.release(trial)
        self._journal.append(record)
        self.scheduling_seconds += self.get_time() - start_time
        if self._on_record is not None:
            self._on_record(record)


class _DeferredSignals:
    """Defers Python's handlers of `_SIGNALS` until `dispatch`, or the end of the `with` block."""

    def __init__(self, clock: Callable[[], float], on_signal: Callable[[], None]) -> None:
        self._clock, self._on_signal = clock, on_signal
        self._handlers: dict[int, Any] = {}
        #: The signal number and the time of its arrival.
        self._pending: tuple[int, float] | None = None

    def __enter__(self) -> Self:
        # Only the main thread receives signals.
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self.dispatch()

    def dispatch(self) -> None:
        if self._pending is not None:
            (number, _), self._pending = self._pending, None
            self._handlers[number](number, None)

    def _handle_signal(self, number: int, frame: Any) -> None:
        if self._pending is None:
            self._pending = number, self._clock()
            self._on_signal()
        elif self._clock() - self._pending[1] > _MAX_SIGNAL_DELAY_SECONDS:
            self.dispatch()
