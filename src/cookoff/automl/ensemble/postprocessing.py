"""Build the selected ensemble, and improve it by the `Postprocessor` steps of the objective."""

import math
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from cookoff.automl.budget import Budget
from cookoff.automl.config import FitConfig
from cookoff.automl.data.training_set import TrainingSet
from cookoff.automl.ensemble.calibration import select_calibration_rows
from cookoff.automl.ensemble.selection import EnsembleFit, average_predictions
from cookoff.automl.search.retraining import refit_ensemble
from cookoff.automl.search.runner import SearchResult
from cookoff.automl.search.trial import TrialDetails, TrialPlan
from cookoff.features.ridge import solve_ridge
from cookoff.model.ensemble import Ensemble, MemberSpec, Stacker, compute_disagreement
from cookoff.objectives.objective import Objective, PostprocessingStep
from cookoff.search.workers import Workers

# A member with less weight keeps only some of its fold models, since each slows every prediction.
_MIN_WEIGHT_FOR_ALL_FOLDS = 0.3
# Models that each hold all rows are large and similar, so the members share about this many.
_FULL_MODEL_COUNT = 6

# The stacker's prior standard deviations: of the ensemble's slope, of a change in a family's
# weight, and of all random Fourier features together, relative to the ensemble's RMSE.
_SLOPE_PRIOR, _REWEIGHTING_PRIOR, _FOURIER_PRIOR = 0.03, 0.1, 0.1
_N_FREQUENCIES = 32
# The minimum scale of an input, relative to the RMSE. A smaller difference between a family and
# the ensemble can be the trace of a row's own target in a leave-one-out mean.
_MIN_INPUT_SCALE = 0.2
# With more rows the stacker would overrun the budget, so it uses only the calibration rows.
_MIN_STACKING_ROWS, _MAX_STACKING_ROWS = 100, 20_000
# A lower RMSE is the shrinkage or rounding of an exact fit, which differs in the final models.
_MIN_STACKING_RMSE = 1e-4
# The weights were selected on the validation rows, so the stacker may appear this much worse.
_STACKING_TOLERANCE = 0.005

_RESCALING_BATCH_ROWS = 4096


def build_ensemble(result: SearchResult, data: TrainingSet) -> EnsembleFit:
    members, weights = [], list(result.weights.values())
    for candidate, weight in result.weights.items():
        job, member = candidate.record.job, candidate.output.member
        n_models = max(2, math.ceil(len(member.models) * weight / _MIN_WEIGHT_FOR_ALL_FOLDS))
        if data.trains_on_all_rows(data.families[job.family]):
            n_models = max(1, round(_FULL_MODEL_COUNT * weight))
        first = job.trial % len(member.models)  # So that members keep different folds.
        models = (member.models[first:] + member.models[:first])[:n_models]
        details = TrialDetails.from_record(candidate.record).fold_details[0]
        ratio = result.searches[job.family].get_runtime_ratio(TrialPlan.from_job(job).number)
        spec = MemberSpec(job.family, job.params, int(job.resource), details, ratio)
        members.append(replace(member, models=models, spec=spec))
    member_predictions = np.array([candidate.output.predictions for candidate in result.weights])
    return EnsembleFit(
        Ensemble(members, weights),
        average_predictions(result.weights),
        data.validation_rows,
        compute_disagreement(member_predictions, weights),
        member_predictions=member_predictions,
    )


class FitContext(NamedTuple):
    data: TrainingSet
    config: FitConfig
    workers: Workers
    budget: Budget
    #: If False, no job may run on `workers`: the search was aborted, or has refitted already.
    can_refit: bool


class Postprocessor(Protocol):
    """A step after ensemble selection. Add one to `POSTPROCESSORS`."""

    #: It runs if this is in `Objective.postprocessing_steps`. If None, it always runs.
    step: PostprocessingStep | None

    def estimate_seconds(self, config: FitConfig) -> float:
        """Return the time to reserve for it in `config.time_budget`."""
        return 0.0

    def apply(self, fit: EnsembleFit, context: FitContext) -> EnsembleFit:
        """Return the improved fit, or `fit` itself if the step does not apply to it."""


class Stacking(Postprocessor):
    """Learn the ensemble's residuals from its members' out-of-fold predictions.

    The stacker is a smooth Bayesian regression with fixed priors. Trees, or a tuned penalty, could
    recover a row's own residual from its leave-one-out predictions.
    """

    step = PostprocessingStep.STACKING

    def apply(self, fit: EnsembleFit, context: FitContext) -> EnsembleFit:
        data, members = context.data, fit.ensemble.members
        # It obeys no constraint. With dependent rows the residuals correlate, and it would overfit.
        if fit.member_predictions is None or data.requirements or not data.splitter.is_independent:
            return fit
        n_rows, member_weights = len(fit.rows), np.array(fit.ensemble.weights)
        rows = slice(None) if n_rows <= _MAX_STACKING_ROWS else select_calibration_rows(n_rows)
        predictions = np.ascontiguousarray(fit.member_predictions[:, rows, 0])
        residuals = data.y_valid_standardized[rows] - member_weights @ predictions
        weights = data.weights_valid[rows]
        weights = weights * weights.sum() / (weights @ weights)  # The sum is Kish's effective size.
        rmse = np.average(residuals**2, weights=weights) ** 0.5
        if weights.sum() < _MIN_STACKING_ROWS or rmse < _MIN_STACKING_RMSE:
            return fit

        # The inputs are the ensemble's prediction, and each family's difference from it.
        families = np.array([member.spec and member.spec.family for member in members])
        by_family = (np.unique(families)[:, None] == families) * member_weights
        by_family = by_family / by_family.sum(axis=1, keepdims=True)
        mixing = np.vstack([member_weights, by_family - member_weights])
        inputs = mixing @ predictions
        scales = np.maximum(inputs.std(axis=1), _MIN_INPUT_SCALE * rmse)
        limits = np.array([inputs.min(axis=1), inputs.max(axis=1)]) / scales
        frequencies = np.random.default_rng(data.seed).normal(size=(_N_FREQUENCIES, len(mixing)))
        stacker = Stacker(mixing / scales[:, None], limits, frequencies, np.empty(0))
        fourier_priors = [_FOURIER_PRIOR * rmse / _N_FREQUENCIES**0.5] * 2 * _N_FREQUENCIES
        priors = np.r_[_SLOPE_PRIOR * scales[0], _REWEIGHTING_PRIOR * scales[1:], fourier_priors]

        X, precisions = stacker.compute_features(predictions) * priors, weights / rmse**2
        ridge = solve_ridge(X, residuals, 1.0, precisions)
        leverages = precisions * np.einsum("ij,ij->i", X @ ridge.covariance, X)
        corrections = residuals - (residuals - X @ ridge.coefficients) / (1 - leverages)
        leave_one_out_rmse = np.average((residuals - corrections) ** 2, weights=weights) ** 0.5
        if leave_one_out_rmse > (1 + _STACKING_TOLERANCE) * rmse:
            return fit
        stacker = replace(stacker, coefficients=ridge.coefficients * priors)
        corrected = fit.predictions.copy()
        corrected[rows, 0] += corrections
        ensemble = Ensemble(members, fit.ensemble.weights, stacker)
        return replace(fit, ensemble=ensemble, predictions=corrected)


class Refit(Postprocessor):
    """Train the members on all rows, if the folds omit the newest rows or too many others.

    Its time depends on the folds, so `get_search_fraction` reserves it.
    """

    step = None

    def apply(self, fit: EnsembleFit, context: FitContext) -> EnsembleFit:
        data, config, workers, budget, can_refit = context
        if not (can_refit and data.needs_refit and fit.ensemble.members[0].spec):
            return fit
        return refit_ensemble(fit, data, config, workers, budget, budget.deadline)


class Rescaling(Postprocessor):
    """Scale the predictions, so that those of the training rows sum to the target total.

    If time runs out, the total is estimated from the rows that were predicted.
    """

    step = PostprocessingStep.RESCALING

    def estimate_seconds(self, config: FitConfig) -> float:
        return (config.time_budget or math.inf) * config.policy.rescaling_fraction

    def apply(self, fit: EnsembleFit, context: FitContext) -> EnsembleFit:
        data, budget, zero = context.data, context.budget, context.data.objective.scaler.zero
        deadline = budget.get_time() + self.estimate_seconds(context.config)
        X, batches = data.get_inference_rows(), []
        order = np.random.default_rng(data.seed).permutation(len(X))
        for start in range(0, len(order), _RESCALING_BATCH_ROWS):
            rows = order[start : start + _RESCALING_BATCH_ROWS]
            batches.append(fit.ensemble.predict_raw(X[rows])[:, 0] - zero)
            if budget.get_time() > deadline:
                break
        predictions, y = np.concatenate(batches), data.y_standardized - zero
        factor = estimate_rescaling_factor(predictions, y, data.weights, order[: len(predictions)])
        members = []
        for member in fit.ensemble.members:
            transformer = member.target_transformer
            transformer = replace(transformer, gain=transformer.gain * factor)
            members.append(replace(member, target_transformer=transformer))
        return replace(fit, ensemble=Ensemble(members, fit.ensemble.weights))


def estimate_rescaling_factor(
    predictions: np.ndarray, y: np.ndarray, weights: np.ndarray, rows: np.ndarray
) -> float:
    """Return the mean of `y` over the mean prediction, from `predictions` for only `rows`.

    `y` is a control variate: if the sample's targets are high by chance, so are its predictions.
    """
    sample_weights, mean = weights[rows] / weights[rows].sum(), np.average(y, weights=weights)
    sample_mean, mean_prediction = sample_weights @ y[rows], sample_weights @ predictions
    centered = y[rows] - sample_mean
    slope = (sample_weights * centered) @ predictions / (sample_weights @ centered**2 or 1)
    slope = np.clip(slope, 0, mean_prediction / (sample_mean or mean))  # Keeps the factor positive.
    return float(mean / (mean_prediction + slope * (mean - sample_mean)))


#: In the order of application.
POSTPROCESSORS: tuple[Postprocessor, ...] = Stacking(), Refit(), Rescaling()


def _select_postprocessors(objective: Objective) -> list[Postprocessor]:
    return [each for each in POSTPROCESSORS if each.step in {None, *objective.postprocessing_steps}]


def postprocess_ensemble(fit: EnsembleFit, context: FitContext) -> EnsembleFit:
    for postprocessor in _select_postprocessors(context.data.objective):
        fit = postprocessor.apply(fit, context)
    return fit


def estimate_postprocessing_seconds(config: FitConfig, objective: Objective) -> float:
    return sum(each.estimate_seconds(config) for each in _select_postprocessors(objective))
