"""A worker's job: train one trial up to one rung, on each of its folds."""

import math
import time
import zlib
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from msgspec import field

from cookoff.automl.data.training_set import ALL_ROWS, FeatureKey, FoldFeatures, TrainingSet
from cookoff.families.base import Capability, Fit, Task, has_capability
from cookoff.model.ensemble import Ensemble, FoldModel, Member
from cookoff.parallel import map_in_threads
from cookoff.search.jobs import Job, JobRecord, JobResult, JobStoppedError
from cookoff.search.options import (
    compute_ranking_loss,
    get_evaluation_points,
    has_plateaued,
    select_validation_rows,
)
from cookoff.search.workers import limit_openmp_threads
from cookoff.serialization.component import State, StateReader

# Folds differ in cost, so one may exceed its equal part of the job's remaining time by this factor.
_FOLD_SLACK = 1.15
# A job that did less of its work says little about the run time of a complete one.
_MIN_WORK_FRACTION = 0.05
_REFIT_CHECK_ROWS = 32


class _JournalEntry(msgspec.Struct, frozen=True):
    """A record that the journal stores as a JSON object, under each field's `name`."""

    def to_json(self) -> dict[str, Any]:
        return dict(zip(self.__struct_encode_fields__, msgspec.structs.astuple(self), strict=True))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        # Not `msgspec.convert`, which rejects the NumPy scalars that families may return.
        names = zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True)
        return cls(**{name: stored[key] for name, key in names if key in stored})


class TrialPlan(_JournalEntry, frozen=True):
    """The planner's instructions to a worker: the content of `Job.plan`."""

    #: The index of the trial within its family.
    number: int = field(name="number")
    n_rungs: int = field(name="n_rungs", default=1)
    #: The time until the deadline. If None, the result must not depend on the clock.
    remaining_seconds: float | None = field(name="seconds", default=None)
    #: The limit on training. It excludes building the feature matrices, which jobs share.
    timeout_seconds: float | None = field(name="allowance", default=None)
    #: The resource, each fold's `Fit.details`, and the losses of the trial's previous job.
    previous_resource: int = field(name="start", default=0)
    previous_details: list[dict[str, Any]] = field(name="previous", default=[])
    loss_curve: list[float] = field(name="curve", default=[])
    #: Train once on all rows, without validation.
    is_refit: bool = field(name="refit", default=False)
    #: If less time remains for training, the resource is reduced in proportion, to `min_resource`.
    expected_seconds: float | None = field(name="expected", default=None)
    min_resource: float = field(name="least_resource", default=1.0)

    @classmethod
    def from_job(cls, job: Job) -> Self:
        return cls.from_json(job.plan)


class TrialDetails(_JournalEntry, frozen=True):
    """A worker's report to the planner: the content of `JobRecord.details`."""

    #: Each fold's `Fit.details`.
    fold_details: list[dict[str, Any]] = field(name="folds")
    converged: bool = field(name="converged")
    #: Excludes building the feature matrices.
    fit_seconds: float = field(name="fit_seconds")
    loss_curve: list[float] = field(name="curve", default=[])
    #: The loss that the scheduler compares. See `SchedulerOptions.rank_by`.
    ranking_loss: float = field(name="ranking_loss", default=0.0)

    @classmethod
    def from_record(cls, record: JobRecord) -> Self:
        return cls.from_json(record.details)

    @property
    def work_fraction(self) -> float:
        """The work of this job, relative to training from scratch."""
        fractions = [details.get("work", 1.0) for details in self.fold_details]
        return max(float(np.mean(fractions)), _MIN_WORK_FRACTION)


@dataclass(frozen=True, eq=False)
class TrialOutput:
    """A job's models and predictions: the content of `JobResult.payload` and of a checkpoint."""

    type_name: ClassVar[str] = "checkpoint"
    member: Member
    #: Standardized out-of-fold predictions, shape (n_validation_rows, n_outputs). Empty in a refit.
    predictions: np.ndarray

    def get_state(self) -> State:
        return {"member": self.member, "predictions": self.predictions}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        predictions = state.read_array("predictions", np.float64, *state.context["shape"])
        return cls(state.read_child("member", Member), predictions)


def run_trial(
    data: TrainingSet, job: Job, state: Any, should_stop: Callable[[], bool]
) -> JobResult:
    trainer = _TrialTrainer(data, job, should_stop)
    return trainer.refit() if trainer.plan.is_refit else trainer.cross_validate(state)


class _TrialTrainer:
    def __init__(self, data: TrainingSet, job: Job, should_stop: Callable[[], bool]) -> None:
        self.plan = TrialPlan.from_job(job)
        seconds = self.plan.remaining_seconds
        self._deadline = math.inf if seconds is None else time.perf_counter() + seconds
        self._data, self._job, self._should_stop = data, job, should_stop
        self._family = data.families[job.family]
        self._transformer = data.get_target_transformer(self._family, job.params)
        self._folds = [ALL_ROWS] if self.plan.is_refit else data.get_fold_indices(self._family)

    def refit(self) -> JobResult:
        member, _, details = self._fit_folds(int(self._job.resource), None)
        # There is no validation loss. The error on a few training rows detects a model of NaNs.
        predictions = Ensemble([member], [1.0]).predict_raw(self._data.X[:_REFIT_CHECK_ROWS])
        loss = np.abs(predictions - self._data.y_standardized[:_REFIT_CHECK_ROWS, None]).mean()
        return JobResult(loss, None, TrialOutput(member, predictions[:0]), details.to_json())

    def cross_validate(self, states: list[Any] | None) -> JobResult:
        data, job, options = self._data, self._job, self._data.options
        n_valid = len(data.validation_rows)
        rung_rows = select_validation_rows(n_valid, job.rung, self.plan.n_rungs, data.seed, options)
        # With `validation_subset`, the previous rung's losses are on other rows.
        curve = [] if options.validation_subset else [*self.plan.loss_curve]
        for point in get_evaluation_points(self.plan.previous_resource, int(job.resource), options):
            member, fits, details = self._fit_folds(int(point), states)
            output, states = self._calibrate_member(member, fits), [fit.state for fit in fits]
            curve.append(data.compute_loss(output.predictions, rung_rows))
            timeout = self.plan.timeout_seconds and self.plan.timeout_seconds - details.fit_seconds
            self.plan = replace(
                self.plan, previous_details=details.fold_details, timeout_seconds=timeout
            )
            converged = details.converged or has_plateaued(curve, options)
            if converged or self._should_stop() or (timeout is not None and timeout <= 0):
                break
        if self._deadline == math.inf:  # A partial result would not be reproducible.
            self._raise_if_stopped()
        ranking_loss = compute_ranking_loss(curve, options)
        details = replace(details, converged=converged, loss_curve=curve, ranking_loss=ranking_loss)
        return JobResult(data.compute_loss(output.predictions), states, output, details.to_json())

    def _calibrate_member(self, member: Member, fits: list[Fit]) -> TrialOutput:
        """Fit the bias corrections of the target transformer to the out-of-fold predictions."""
        data = self._data
        raw_predictions = np.concatenate([f.predictions for f in fits if f.predictions is not None])
        # A single-output family may return shape (n,).
        raw_predictions = raw_predictions.reshape(-1, data.objective.n_outputs)
        transformer = data.objective.calibrate_transformer(
            self._transformer, raw_predictions, data.y_valid, data.weights_valid
        )
        predictions = transformer.inverse_transform(raw_predictions)
        return TrialOutput(Member(member.models, transformer), predictions)

    def _fit_folds(
        self, resource: int, states: list[Any] | None
    ) -> tuple[Member, list[Fit], TrialDetails]:
        plan, features = self.plan, self._build_features()
        start = time.perf_counter()
        timeout = math.inf if plan.timeout_seconds is None else plan.timeout_seconds
        end = min(self._deadline, start + timeout)
        if plan.expected_seconds is not None and end - start < plan.expected_seconds:
            resource = int(resource * (end - start) / plan.expected_seconds)
            if resource < plan.min_resource:
                raise JobStoppedError
        tasks = [self._build_task(fold, features[fold]) for fold in self._folds]
        for index, task in enumerate(tasks):
            # The previous job may have had fewer folds, if an earlier release ran it.
            previous = plan.previous_details
            task.previous_details = previous[index % len(previous)] if previous else {}
            task.state = states[index] if states else None
        fits = self._fit_tasks(tasks, resource, start, end)
        converged, seconds = all(fit.converged for fit in fits), time.perf_counter() - start
        models = tuple(
            FoldModel(features[fold].preprocessor, fit.predictor)
            for fold, fit in zip(self._folds, fits, strict=True)
        )
        details = TrialDetails([fit.details for fit in fits], converged, seconds)
        return Member(models, self._transformer), fits, details

    def _fit_tasks(self, tasks: list[Task], resource: int, start: float, end: float) -> list[Fit]:
        family, params, n_threads = self._family, self._job.params, self._job.n_threads
        if hasattr(family, "fit_together"):
            tasks = [_limit_time(task, _get_seconds_until(end)) for task in tasks]
            return family.fit_together(tasks, params, resource)
        rounds = [tasks[index : index + n_threads] for index in range(0, len(tasks), n_threads)]
        fits: list[Fit] = []
        for index, round_tasks in enumerate(rounds):
            self._raise_if_stopped()
            fraction = min(1, _FOLD_SLACK / (len(rounds) - index))
            # After a fold has overrun, the next still gets an equal part if the deadline allows.
            seconds = max(fraction * _get_seconds_until(end), (end - start) / len(rounds))
            seconds = min(seconds, fraction * _get_seconds_until(self._deadline))
            fits += map_in_threads(
                lambda task: family.fit(task, params, resource),
                [_limit_time(task, seconds) for task in round_tasks],
                n_threads,
                limit_openmp_threads,
            )
        return fits

    def _build_features(self) -> dict[int, FoldFeatures]:
        key = FeatureKey.from_params(self._family, self._job.params)

        def build_fold_features(fold: int) -> FoldFeatures:
            self._raise_if_stopped()
            return self._data.get_features(key, fold, self._should_stop)

        # Jobs start at different folds, so that they seldom wait for the same matrix.
        folds, n_threads = np.roll(self._folds, self._job.trial).tolist(), self._job.n_threads
        features = map_in_threads(build_fold_features, folds, n_threads, limit_openmp_threads)
        return dict(zip(folds, features, strict=True))

    def _build_task(self, fold: int, features: FoldFeatures) -> Task:
        data, job, transformer = self._data, self._job, self._transformer
        objective, y_standardized = data.objective, data.get_training_rows(fold).y_standardized
        task = Task(
            features.X,
            data.cache.get(
                ("y", transformer.kind, fold), lambda: transformer.transform(y_standardized)
            ),
            data.get_recency_weights(fold, job.params.get("half_life")),
            seed=zlib.crc32(f"{data.seed} {job.family} {self.plan.number} {fold}".encode()) >> 1,
            directions=data.get_directions(features.preprocessor),
            y_original=data.cache.get(
                ("y_original", fold), lambda: data.y[data.get_training_indices(fold)]
            ),
            target_scaler=objective.scaler,
            should_stop=self._should_stop,
            is_cancelled=self._should_stop,
            get_cached=features.cache.get,
            n_threads=job.n_threads,
        )
        if fold != ALL_ROWS:
            train, valid = data.all_folds[fold]
            task.X_valid, task.weights_valid = features.X_valid, data.weights[valid]
            task.y_valid = transformer.transform(data.y_standardized[valid])
            task.can_train_on_valid = data.joins_validation_rows(self._family)
            if task.can_train_on_valid:  # Normalize like the training weights.
                task.weights_valid = task.weights_valid / data.weights[train].mean()
        elif not self.plan.is_refit:
            task.left_out = data.validation_rows
        # The "loss" parameter chooses between the default and the objective's last training loss.
        uses_default_loss = job.params.get("loss") == task.loss
        if has_capability(self._family, Capability.ANY_LOSS) and not uses_default_loss:
            task.loss, task.quantile = objective.training_losses[-1], objective.quantile_level
            task.power = objective.metric.tweedie_power
            task.weights = objective.get_loss_weights(task.y_original, task.weights)
            if task.weights_valid is not None:
                task.weights_valid = objective.get_loss_weights(data.y[valid], task.weights_valid)
        return task

    def _raise_if_stopped(self) -> None:
        if self._should_stop():
            raise JobStoppedError


def _get_seconds_until(end: float) -> float:
    return max(0.0, end - time.perf_counter())


def _limit_time(task: Task, seconds: float) -> Task:
    if seconds == math.inf:
        return task
    end, is_cancelled = time.perf_counter() + seconds, task.should_stop
    return replace(
        task, seconds=seconds, should_stop=lambda: time.perf_counter() > end or is_cancelled()
    )
