"""The results of each trial, and `cv_results_`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import msgspec
import numpy as np

from cookoff.search.jobs import Job, JobRecord, TrialStatus
from cookoff.search_cv.task import SearchTask


class CurvePoint(msgspec.Struct, array_like=True):
    resource: int
    #: The mean over the folds.
    score: float


class FoldScores(msgspec.Struct, frozen=True):
    resource: int = 0
    #: One per fold.
    scores: list[float] = []

    @property
    def mean_score(self) -> float:
        return fmean(self.scores) if self.scores else -math.inf


class TrialProgress(msgspec.Struct):
    """The `JobRecord.details` of a successful job, and the `Job.plan` of the trial's next job.

    The encoded field names are part of the journal format. The defaults describe a new trial.
    """

    #: Scores on one set of validation rows.
    curve: list[CurvePoint] = []
    best: FoldScores = FoldScores()
    #: The amount of the resource that the trial has been trained with.
    resource: int = msgspec.field(default=0, name="trained")
    converged: bool = False
    #: Whether the model continues its training when it is promoted.
    resumes: bool = False
    #: The `random_state` parameters that the search has set.
    seeds: dict[str, int] = {}
    #: Of this job, for all folds.
    fit_seconds: float = 0.0
    score_seconds: float = 0.0
    #: The time to train all folds from the start up to `resource`.
    full_fit_seconds: float = msgspec.field(default=0.0, name="seconds_from_nothing")


@dataclass
class TrialHistory:
    """The accumulated job records of one trial."""

    number: int
    params: dict[str, Any]
    #: The highest rung at which a job ended without being stopped, or -1.
    rung: int = -1
    #: After the last successful job.
    progress: TrialProgress = field(default_factory=TrialProgress)
    #: Every (resource, score) of all jobs.
    curve: list[tuple[int, float]] = field(default_factory=list)
    error: str | None = None
    fit_seconds: float = 0.0
    score_seconds: float = 0.0

    @property
    def succeeded(self) -> bool:
        return self.rung >= 0 and self.error is None

    @property
    def score(self) -> float:
        return self.progress.best.mean_score if self.succeeded else math.nan

    @property
    def rank_key(self) -> tuple[float, float]:
        """Sorts the best trial first: by rung, then by score, with failed trials last."""
        return (-self.rung, -self.score) if self.succeeded else (math.inf, math.inf)

    def make_job(self, task: SearchTask, rung: int) -> Job:
        plan = msgspec.to_builtins(self.progress)
        return Job(self.number, rung, task.rungs[rung], self.params, plan=plan)

    def add(self, record: JobRecord) -> None:
        if record.stopped:
            return
        self.rung, self.error = record.job.rung, record.error
        if record.error is None:
            previous, self.progress = self.progress, msgspec.convert(record.details, TrialProgress)
            points = (point for point in self.progress.curve if point.resource > previous.resource)
            self.curve += [(point.resource, point.score) for point in points]
            self.fit_seconds += self.progress.fit_seconds
            self.score_seconds += self.progress.score_seconds

    def get_best_params(self, task: SearchTask) -> dict[str, Any]:
        """Return all parameters that are needed to rebuild the trial's best model."""
        params = self.params | self.progress.seeds
        if self.succeeded and not task.has_row_resource:
            params[task.resource] = self.progress.best.resource
        return params

    def get_status(self, task: SearchTask) -> TrialStatus:
        """Return the status after the search has ended."""
        if not self.succeeded:
            return TrialStatus.FAILED
        return TrialStatus.COMPLETED if self.rung == task.top_rung else TrialStatus.ELIMINATED


def build_cv_results(
    task: SearchTask, trials: list[TrialHistory], error_score: float
) -> dict[str, Any]:
    n_folds = len(task.folds)
    params = [trial.get_best_params(task) for trial in trials]
    scores = np.array(
        [t.progress.best.scores if t.succeeded else [error_score] * n_folds for t in trials],
        dtype=float,
    )
    ranks: dict[tuple[float, float], int] = {}
    for rank, rank_key in enumerate(sorted(trial.rank_key for trial in trials), start=1):
        ranks.setdefault(rank_key, rank)
    with np.errstate(invalid="ignore"):
        score_stds = scores.std(axis=1)
    param_names = sorted(set().union(*params))
    return {
        "trial": np.array([trial.number for trial in trials]),
        "rung": np.array([trial.rung for trial in trials]),
        "n_resources": np.array([trial.progress.resource for trial in trials]),
        "status": _to_object_array(trial.get_status(task).value for trial in trials),
        "converged": np.array([trial.progress.converged for trial in trials]),
        "error": _to_object_array(trial.error for trial in trials),
        "curve": _to_object_array(trial.curve for trial in trials),
        "mean_fit_time": np.array([trial.fit_seconds / n_folds for trial in trials]),
        "mean_score_time": np.array([trial.score_seconds / n_folds for trial in trials]),
        **{f"param_{name}": _build_param_column(name, params) for name in param_names},
        "params": params,
        **{f"split{fold}_test_score": scores[:, fold] for fold in range(n_folds)},
        "mean_test_score": scores.mean(axis=1),
        "std_test_score": score_stds,
        "rank_test_score": np.array([ranks[trial.rank_key] for trial in trials], dtype=np.int32),
    }


def _to_object_array(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(values, dtype=object)


def _build_param_column(name: str, params: list[dict[str, Any]]) -> np.ma.MaskedArray:
    is_missing = [name not in row for row in params]
    if {type(row[name]) for row in params if name in row} <= {int, float}:
        return np.ma.MaskedArray([row.get(name, 0) for row in params], mask=is_missing)
    return np.ma.MaskedArray(_to_object_array(row.get(name) for row in params), mask=is_missing)
