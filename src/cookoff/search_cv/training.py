"""The trial function of a search: train one trial up to one rung on every fold, and score it."""

import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import joblib
import msgspec
import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline

from cookoff.search.jobs import Job, JobResult, JobStoppedError
from cookoff.search.options import (
    compute_ranking_loss,
    get_evaluation_points,
    has_plateaued,
    select_validation_rows,
)
from cookoff.search.resources import (
    ResumeMethod,
    get_final_step,
    get_resume_method,
    get_single_thread_params,
    get_unset_seeds,
    supports_staged_predictions,
)
from cookoff.search.space import is_from_library
from cookoff.search_cv.task import SearchTask
from cookoff.search_cv.trials import CurvePoint, FoldScores, TrialProgress

# Under a deadline, a warm start trains a rung in this many chunks and can stop between them.
_N_CHUNKS = 4
# LightGBM and XGBoost predict each stage from the first tree on, so only this many are evaluated.
_MAX_TRUNCATED_STAGES = 25
# Stages are evaluated in blocks of about this many predictions, to amortize NumPy's overhead.
_BLOCK_SIZE = 2**16


@contextmanager
def ignore_convergence_warnings(task: SearchTask) -> Iterator[None]:
    """If iterations are the resource, a low rung is meant to stop before it converges."""
    with warnings.catch_warnings():
        if not task.has_row_resource:
            warnings.simplefilter("ignore", ConvergenceWarning)
        yield


def run_trial(
    task: SearchTask, job: Job, models: list[FoldEstimator] | None, should_stop: Callable[[], bool]
) -> JobResult:
    """Run `job`. If the trial's `models` were discarded, they are trained again from the start.

    The result's details are a `TrialProgress`. Its payload is the per-row losses for the paired
    test, or the exception of a failure.
    """
    try:
        with config_context(**task.sklearn_config), ignore_convergence_warnings(task):
            return _train_and_score(task, job, models, should_stop)
    except JobStoppedError:
        raise
    except Exception as error:
        return JobResult.from_exception(error, error if task.raises_errors else None)


def _train_and_score(
    task: SearchTask, job: Job, models: list[FoldEstimator] | None, should_stop: Callable[[], bool]
) -> JobResult:
    start_time, options = time.perf_counter(), task.options
    models = models or [FoldEstimator(task, job.params, fold) for fold in range(len(task.folds))]
    previous = msgspec.convert(job.plan, TrialProgress)
    progress = TrialProgress(resource=previous.resource, converged=previous.converged)
    if options.validation_subset is None:  # Scores on different rows are never compared.
        progress.curve, progress.best = previous.curve, previous.best
    amounts = [previous.resource]
    if not previous.converged:
        amounts = get_evaluation_points(previous.resource, int(job.resource), options)

    for amount in amounts:
        scores, row_losses = [], []
        for model in models:
            if should_stop():
                raise JobStoppedError
            model.train(task, amount, amounts[-1], should_stop)
            if amount == amounts[-1]:
                model.release_data()
            score_start_time = time.perf_counter()
            score, fold_row_losses = _FoldScorer(task, job.rung, model).score()
            progress.score_seconds += time.perf_counter() - score_start_time
            scores.append(score)
            row_losses.append(fold_row_losses)
        if not math.isfinite(mean_score := sum(scores) / len(scores)):
            return JobResult(error=f"the score was {mean_score}")
        progress.resource = max(model.evaluated_amount for model in models)
        if not progress.curve or progress.curve[-1].resource != progress.resource:
            progress.curve.append(CurvePoint(progress.resource, mean_score))
        # The refit uses all rows, so a better score on fewer rows would not describe it.
        if task.has_row_resource or mean_score > progress.best.mean_score:
            progress.best = FoldScores(progress.resource, scores)
        losses = [-point.score for point in progress.curve]
        if has_plateaued(losses, options) or all(model.has_stopped_early for model in models):
            progress.converged = True
            break

    if job.rung == task.top_rung and models[0].can_score_stages:
        best_stage = _find_best_stage([_FoldScorer(task, job.rung, model) for model in models])
        if best_stage.mean_score > progress.best.mean_score:
            progress.best = best_stage
    for model in models:
        model.release_data()
    progress.resumes, progress.seeds = models[0].resume_method is not None, models[0].seeds
    progress.fit_seconds = time.perf_counter() - start_time - progress.score_seconds
    progress.full_fit_seconds = sum(model.full_fit_seconds for model in models)
    is_reusable = job.rung < task.top_rung and (progress.resumes or progress.converged)
    return JobResult(
        compute_ranking_loss(losses, options),
        state=models if is_reusable else None,
        payload=None if options.paired_test_level is None else np.concatenate(row_losses),
        details=msgspec.to_builtins(progress),
    )


class FoldEstimator:
    """One trial's estimator on one fold. It holds no data between jobs."""

    def __init__(self, task: SearchTask, params: dict[str, Any], fold: int) -> None:
        self.fold = fold
        self.estimator = estimator = task.make_model(params)
        self.seeds = get_unset_seeds(estimator, task.seed)
        thread_params = get_single_thread_params(estimator) if task.is_single_threaded else {}
        estimator.set_params(**self.seeds, **thread_params)
        # Only `Pipeline.fit` can route metadata to the steps, so they cannot be fitted separately.
        is_routed = task.metadata.fit_params and task.sklearn_config["enable_metadata_routing"]
        must_refit = is_routed and isinstance(estimator, Pipeline)
        self.resume_method = None if must_refit else get_resume_method(estimator, task.resource)
        self._has_stages = supports_staged_predictions(estimator, task.resource)
        #: See `Scoring.map_metric_params`.
        self.metric_keys = task.scoring.map_metric_params(estimator, task.metadata.score_params)
        self.can_score_stages = self._has_stages and self.metric_keys is not None
        #: The amount of the resource that `estimator` has been fitted with.
        self._fitted_amount = 0
        #: The amount at which it is scored. It is less than that if the fit ran ahead.
        self.evaluated_amount = 0
        #: The time to reach `_fitted_amount` from the start.
        self.full_fit_seconds = 0.0
        self._is_fit_final = False
        self._regressor_inputs: tuple[Any, Any, dict[str, Any]] | None = None
        self._transformed_X_hash: str | None = None

    @property
    def has_stopped_early(self) -> bool:
        """Whether the estimator's early stopping has ended its training."""
        return self._is_fit_final and self.evaluated_amount == self._fitted_amount

    def train(
        self, task: SearchTask, amount: int, final_amount: int, should_stop: Callable[[], bool]
    ) -> None:
        """Prepare to score at `amount`, in a job that will end at `final_amount`.

        A model that cannot resume but can score its stages is fitted once, to `final_amount`.
        """
        if amount > self._fitted_amount and not self._is_fit_final:
            start_time = time.perf_counter()
            if self.resume_method is None:
                self._fit_from_start(task, final_amount if self.can_score_stages else amount)
            else:
                self._resume_fit(task, amount, should_stop)
            self.full_fit_seconds += time.perf_counter() - start_time
        self.evaluated_amount = min(amount, self._fitted_amount)

    def release_data(self) -> None:
        self._regressor_inputs = None

    def predict(self, X: Any, amount: int) -> np.ndarray:
        """Predict as the model would if it had been fitted with `amount`."""
        if amount >= self._fitted_amount:
            return self.estimator.predict(X)
        return predict_stage(self.estimator, X, amount)

    def _fit_from_start(self, task: SearchTask, amount: int) -> None:
        if self._fitted_amount:
            # A user's `warm_start=True` must not carry one rung's fit into the next.
            self.estimator, self.full_fit_seconds = clone(self.estimator), 0.0
        if not task.has_row_resource:
            self.estimator.set_params(**{task.resource: amount})
        X, y, fit_params = task.get_fit_inputs(task.get_training_rows(self.fold, amount))
        self.estimator.fit(X, y, **fit_params)
        self._update_fitted_amount(amount)

    def _resume_fit(self, task: SearchTask, amount: int, should_stop: Callable[[], bool]) -> None:
        self._regressor_inputs = self._regressor_inputs or self._fit_transformers(task)
        X, y, fit_params = self._regressor_inputs
        regressor, name = get_final_step(self.estimator)[1], task.resource.rpartition("__")[2]
        chunk_size = amount - self._fitted_amount
        if task.has_deadline and self._fitted_amount:
            chunk_size = math.ceil(chunk_size / _N_CHUNKS)
        while self._fitted_amount < amount and not self._is_fit_final:
            if should_stop():
                raise JobStoppedError
            if self.resume_method is ResumeMethod.PARTIAL_FIT:
                next_amount = self._fitted_amount + 1
                regressor.partial_fit(X, y, **fit_params)
            else:
                next_amount = min(amount, self._fitted_amount + chunk_size)
                regressor.set_params(warm_start=True, **{name: next_amount}).fit(X, y, **fit_params)
            self._update_fitted_amount(next_amount)

    def _fit_transformers(self, task: SearchTask) -> tuple[Any, Any, dict[str, Any]]:
        """Fit a pipeline's transformers, and return the arguments of its regressor's `fit`."""
        X, y, params = task.get_fit_inputs(task.folds[self.fold].train)
        step, pipeline = self.estimator, None
        while isinstance(step, Pipeline):
            pipeline, (name, step) = step, step.steps[-1]
            prefix = f"{name}__"
            if len(pipeline.steps) > 1:
                transformers = clone(pipeline[:-1])
                transformer_params = {k: v for k, v in params.items() if not k.startswith(prefix)}
                X = transformers.fit_transform(X, y, **transformer_params)
                pipeline.steps[:-1] = transformers.steps
            params = {k.removeprefix(prefix): v for k, v in params.items() if k.startswith(prefix)}
        if pipeline is not None:
            X_hash = joblib.hash(X)
            if self._fitted_amount and X_hash != self._transformed_X_hash:
                # A transformer has unseeded randomness, so the regressor's state is invalid.
                pipeline.steps[-1] = (name, clone(step))
                self._fitted_amount, self.full_fit_seconds = 0, 0.0
            self._transformed_X_hash = X_hash
        return X, y, params

    def _update_fitted_amount(self, requested_amount: int) -> None:
        self._fitted_amount = requested_amount
        if self._has_stages:
            regressor = get_final_step(self.estimator)[1]
            n_iter = getattr(regressor, "n_estimators_", getattr(regressor, "n_iter_", 0))
            # cookoff's booster truncates to its best iteration even before its patience runs out.
            is_cookoff = is_from_library("cookoff", regressor)
            patience = getattr(regressor, "n_iter_no_change", 1) if is_cookoff else 1
            if 0 < n_iter <= requested_amount - patience:
                self._fitted_amount, self._is_fit_final = int(n_iter), True


class _FoldScorer:
    """Scores one `FoldEstimator` on the validation rows of one rung."""

    def __init__(self, task: SearchTask, rung: int, model: FoldEstimator) -> None:
        rows, n_rungs = task.folds[model.fold].validation, len(task.rungs)
        rows = rows[select_validation_rows(len(rows), rung, n_rungs, task.seed, task.options)]
        training_rows = task.get_training_rows(model.fold, model.evaluated_amount)
        self._X, self._y, self._params = task.get_score_inputs(rows, training_rows)
        if model.metric_keys is not None:
            self._params = {name: self._params[key] for name, key in model.metric_keys.items()}
        self._scoring, self._model = task.scoring, model
        self._needs_row_losses = task.options.paired_test_level is not None

    def score(self) -> tuple[float, np.ndarray]:
        """Return the score, and the per-row losses if the paired test needs them."""
        scoring, model = self._scoring, self._model
        if self._needs_row_losses or model.metric_keys is not None:
            predictions = model.predict(self._X, model.evaluated_amount)
        if model.metric_keys is None:
            score = float(scoring.scorer(model.estimator, self._X, self._y, **self._params))
        else:
            score = scoring.score_predictions(predictions, self._y, self._params)
        if not self._needs_row_losses:
            return score, np.empty(0)
        block = np.asarray(predictions)[None]
        return score, scoring.compute_row_losses(block, self._y, self._params)[0]

    def compute_stage_losses(self) -> dict[int, float]:
        """Return the mean loss by iteration count."""
        losses: dict[int, float] = {}
        estimator, n_stages = self._model.estimator, self._model.evaluated_amount
        for stages, block in iterate_stage_blocks(estimator, self._X, len(self._y), n_stages):
            row_losses = self._scoring.compute_row_losses(block, self._y, self._params)
            losses.update(zip(stages, row_losses.mean(axis=1).tolist(), strict=True))
        return losses

    def score_stage(self, stage: int) -> float:
        predictions = self._model.predict(self._X, stage)
        return self._scoring.score_predictions(predictions, self._y, self._params)


def _find_best_stage(scorers: list[_FoldScorer]) -> FoldScores:
    """Select the iteration count by the per-row losses, and then score it with the scorer."""
    fold_losses = [scorer.compute_stage_losses() for scorer in scorers]
    stages = sorted(set().union(*fold_losses))
    total_losses = np.zeros(len(stages))
    for losses in fold_losses:
        # A fold that stopped early keeps the loss of its last stage.
        fold_stages = sorted(losses)
        total_losses += np.interp(stages, fold_stages, [losses[stage] for stage in fold_stages])
    stage = stages[total_losses.argmin()]
    return FoldScores(stage, [scorer.score_stage(stage) for scorer in scorers])


def iterate_stage_blocks(
    estimator: Any, X: Any, n_rows: int, n_stages: int
) -> Iterator[tuple[range, np.ndarray]]:
    """Yield iteration counts up to `n_stages`, with one row of predictions for each count."""
    regressor, X = _apply_transformers(estimator, X)
    block_length = max(1, _BLOCK_SIZE // n_rows)
    if hasattr(regressor, "_iter_stage_blocks"):  # cookoff's booster.
        yield from regressor._iter_stage_blocks(X, block_length, n_stages)
    elif hasattr(regressor, "staged_predict"):
        predictions, start = islice(regressor.staged_predict(X), n_stages), 1
        while block := [np.array(stage) for stage in islice(predictions, block_length)]:
            yield range(start, start + len(block)), np.array(block)
            start += len(block)
    else:
        for stage in range(n_stages, 0, -n_stages // _MAX_TRUNCATED_STAGES):
            yield range(stage, stage + 1), predict_stage(regressor, X, stage)[None]


def predict_stage(estimator: Any, X: Any, stage: int) -> np.ndarray:
    """Predict with the first `stage` iterations of a fitted booster, or of a pipeline's booster."""
    regressor, X = _apply_transformers(estimator, X)
    if hasattr(regressor, "_predict_stage"):  # cookoff's booster.
        return regressor._predict_stage(X, stage)
    if is_from_library("lightgbm", regressor):
        return regressor.predict(X, num_iteration=stage)
    if is_from_library("xgboost", regressor):
        return regressor.predict(X, iteration_range=(0, stage))
    return deque(islice(regressor.staged_predict(X), stage), maxlen=1)[0]


def _apply_transformers(estimator: Any, X: Any) -> tuple[Any, Any]:
    """Return the final step of any nested pipelines, and its input."""
    while isinstance(estimator, Pipeline):
        for _, step in estimator.steps[:-1]:
            X = X if step in (None, "passthrough") else step.transform(X)
        estimator = estimator.steps[-1][1]
    return estimator, X
