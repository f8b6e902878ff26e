"""The records that pass between a planner, the loop and the workers."""

import math
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol, Self


class TrialStatus(StrEnum):
    """The state of a trial. Each member equals its lowercase name."""

    RUNNING = "running"
    #: Waiting on a rung below the top for a promotion.
    PAUSED = "paused"
    #: Has a result on the top rung.
    COMPLETED = "completed"
    FAILED = "failed"
    #: Cancelled by `Scheduler.withdraw` with `retry=False`.
    WITHDRAWN = "withdrawn"
    #: Still paused when the search ended. Used only in `cv_results_`.
    ELIMINATED = "eliminated"

    __repr__ = str.__repr__


class StopReason(StrEnum):
    """Why a search ended. Each member equals the text that is shown to the user."""

    ALL_TRIALS_DECIDED = "every trial was decided"
    ONE_TRIAL_LEFT = "one trial is left"
    FINISHED_EARLY = "finished early"
    RESOURCE_LIMIT = "max_total_resource was reached"
    TIME_BUDGET = "time_budget was reached"
    WORKERS_LOST = "the workers were lost"
    INTERRUPTED = "interrupted"

    __repr__ = str.__repr__


@dataclass(frozen=True)
class Job:
    """A request to train one trial up to one rung.

    Attributes
    ----------
    trial : int
        The trial number.
    rung : int
        The index of the rung.
    resource : int or float
        The amount of the resource at that rung.
    params : dict
        The trial's hyperparameters.
    family : str
        The name of the model family. Empty in `ASHASearchCV`.
    plan : dict
        JSON values that the planner derived from the clock or from earlier jobs.
    n_threads : int
        The number of slots that the job occupies, all on one worker.
    """

    trial: int
    rung: int
    resource: float
    params: dict[str, Any]
    family: str = ""
    plan: dict[str, Any] = field(default_factory=dict)
    n_threads: int = 1


@dataclass
class JobResult:
    """What a trial function returns."""

    loss: float = math.inf
    #: Stays on the worker, and is passed to the trial's next job.
    state: Any = None
    #: Returned to the planner, but not written to the journal.
    payload: Any = None
    #: JSON values that are written to the journal.
    details: dict[str, Any] = field(default_factory=dict)
    #: Fails the job as an exception would, except that `payload` still reaches the planner.
    error: str | None = None
    #: See `JobRecord.stopped`.
    stopped: bool = False

    @classmethod
    def from_exception(cls, error: BaseException, payload: Any = None) -> Self:
        details = {"traceback": "".join(traceback.format_exception(error))}
        return cls(payload=payload, details=details, error=f"{type(error).__name__}: {error}")


@dataclass(frozen=True)
class JobRecord:
    """A job that has ended: one line of the journal.

    Attributes
    ----------
    job : Job
        The job.
    loss : float
        The validation loss. Infinite if the job failed or was stopped.
    start_time, end_time : float
        Seconds since the start of the run.
    error : str or None
        Why the job has no loss.
    details : dict
        JSON values from the trial function, such as the learning curve.
    stopped : bool
        Whether a deadline, an interrupt or a lost worker ended the job. That does not fail the
        trial.
    """

    job: Job
    loss: float
    start_time: float
    end_time: float
    error: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    stopped: bool = False

    @property
    def seconds(self) -> float:
        """The duration of the job."""
        return self.end_time - self.start_time


#: `trial_function(data, job, state, should_stop)` runs on a worker, in `job.n_threads` threads.
#: `state` is None for a new trial or a lost state. Once `should_stop()` is true, the function
#: returns or raises `JobStoppedError`.
type TrialFunction = Callable[[Any, Job, Any, Callable[[], bool]], JobResult]


class JobStoppedError(Exception):
    """Raised by a job that was stopped before it had a result. It does not fail the trial."""


class WorkersLostError(RuntimeError):
    """The cluster or the pool is unavailable, so no further job can run."""


class Planner(Protocol):
    """Chooses the jobs of a run. The loop calls it from one thread."""

    def ask(self, now: float, n_slots: int, /) -> Job | None:
        """Return the next job, or None if there is none until another result arrives."""

    def tell(self, record: JobRecord, payload: Any, /) -> Iterable[int]:
        """Receive a result before it is journalled. Return the trials whose state can be freed."""
