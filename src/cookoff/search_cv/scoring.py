"""Computes a trial's score from its predictions where possible, and its per-row losses."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring, get_scorer
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import process_routing

from cookoff.objectives.metrics import MAE, RMSE, Metric, compute_r2
from cookoff.search.resources import accepts_weights, get_final_step

#: By scorer name, the score as a function of the error and the target's standard deviation.
_SCORE_FUNCTIONS = {
    "r2": compute_r2,
    "neg_mean_squared_error": lambda error, _: -error * error,
    "neg_root_mean_squared_error": lambda error, _: -error,
    "neg_mean_absolute_error": lambda error, _: -error,
}
#: The class of what `make_scorer` returns, which scikit-learn does not export.
_METRIC_SCORER = type(get_scorer("r2"))


class _IdentityRegressor(RegressorMixin, BaseEstimator):
    """Passes existing predictions to a scorer."""

    def predict(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


@dataclass(frozen=True)
class Scoring:
    scorer: Any
    #: An equivalent scorer that uses only the predictions, or None if there is none.
    prediction_scorer: Any
    #: Defines the loss of a single row.
    metric: Metric
    #: scikit-learn's name of the scorer. Empty for a callable.
    name: str

    @classmethod
    def from_estimator(cls, estimator: Any, scoring: Any, *, requires_weights: bool) -> Self:
        scorer = check_scorer(estimator, scoring)
        score_method = getattr(type(get_final_step(estimator)[1]), "score", None)
        if isinstance(scorer, _METRIC_SCORER):
            prediction_scorer = function = scorer
        else:
            is_r2 = scoring is None and score_method is RegressorMixin.score
            prediction_scorer = get_scorer("r2") if is_r2 else None
            function = (score_method or estimator.score) if scoring is None else scorer
        if requires_weights and not _accepts_weights(function):
            raise TypeError(
                f"scoring={scoring!r} takes no sample_weight, so the weights would apply to the "
                "fit but not to the score. Use a scorer that accepts them."
            )
        metric = MAE if "absolute" in _get_metric_name(function) else RMSE
        name = "r2" if scoring is None else scoring if isinstance(scoring, str) else ""
        return cls(scorer, prediction_scorer, metric, name)

    def map_metric_params(self, model: Any, keys: Iterable[str]) -> dict[str, str] | None:
        """Map each parameter of `prediction_scorer` to one of the `keys` of the scorer's metadata.

        Return None if the score of `model` cannot be computed from `model.predict(X)`.
        """
        if self.prediction_scorer is None:
            return None
        mapping = {key: key for key in keys}
        if self.prediction_scorer is self.scorer or not get_config()["enable_metadata_routing"]:
            return mapping
        # Follow the routes of `model.score` to the final step.
        while mapping and isinstance(model, Pipeline):
            routes = process_routing(model, "score", **mapping)
            name, model = model.steps[-1]
            if any(any(methods.values()) for step, methods in routes.items() if step != name):
                return None  # A transformer receives metadata that `predict(X)` would not pass.
            mapping = dict(routes[name].score)
        return mapping

    def score_predictions(self, predictions: Any, y: Any, params: dict[str, Any]) -> float:
        weights = _get_weights(params)
        has_weight = weights is None or weights.any()
        is_standard = self.name in _SCORE_FUNCTIONS and params.keys() <= {"sample_weight"}
        if is_standard and np.ndim(predictions) == np.ndim(y) == 1 and has_weight:
            # A fast path: a scorer's input validation takes longer than a small model's whole job.
            target = np.asarray(y, float)
            if target_std := RMSE(target, np.average(target, weights=weights), weights):
                error = self.metric(target, np.asarray(predictions), weights)
                return float(_SCORE_FUNCTIONS[self.name](error, target_std))
        return float(self.prediction_scorer(_IdentityRegressor(), predictions, y, **params))

    def compute_row_losses(self, block: np.ndarray, y: Any, params: dict[str, Any]) -> np.ndarray:
        """Return weighted losses of shape (len(block), len(y)), for a `block` of predictions."""
        y, weights = np.asarray(y, float), _get_weights(params)
        errors = self.metric.compute_errors(y, block.reshape(len(block), *y.shape))
        losses = errors**self.metric.power
        if y.ndim > 1:
            losses = losses.mean(axis=2)
        return losses if weights is None else losses * (weights / weights.mean())


def check_scorer(estimator: Any, scoring: Any) -> Any:
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise ValueError(
            f"scoring must be None, one scorer's name or a callable, got {scoring!r}. "
            "Trials are ranked by a single score."
        )
    return check_scoring(estimator, scoring)


def _get_weights(params: dict[str, Any]) -> np.ndarray | None:
    weights = params.get("sample_weight")
    return None if weights is None else np.asarray(weights, float)


def _get_metric_name(function: Any) -> str:
    try:
        # A scorer's repr starts with "make_scorer(" and the `__name__` of its metric.
        is_scorer = isinstance(function, _METRIC_SCORER)
        return repr(function).partition(",")[0] if is_scorer else function.__name__
    except AttributeError:  # A callable object has no `__name__`.
        return ""


def _accepts_weights(function: Any) -> bool:
    if not isinstance(function, _METRIC_SCORER):
        return accepts_weights(function)
    if "sample_weight" in function.get_metadata_routing().score.requests:
        return True
    # The requests do not show a metric's `**kwargs`, and the metric itself is private.
    values = np.array([1.0, 2.0])
    try:
        function(_IdentityRegressor(), values, values, sample_weight=values)
    except Exception as error:
        return not (isinstance(error, TypeError) and "sample_weight" in str(error))
    return True
