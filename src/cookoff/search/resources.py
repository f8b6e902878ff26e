"""The resource of a scikit-learn estimator: which parameter it is, and its amount at each rung."""

import inspect
import math
from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import AdaBoostRegressor, BaggingRegressor, HistGradientBoostingRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import Pipeline

from cookoff.search.scheduler import make_rungs
from cookoff.search.space import Space, is_from_library

#: The name of the resource when it is the number of training rows.
ROW_RESOURCE = "n_samples"
#: With fewer rows, the ranking on the first rung is mostly noise.
MIN_RUNG_ROWS = 30

_EPOCH_PARAMS = ("max_iter", "n_epochs", "epochs", "max_epochs")
_THREAD_PARAMS = ("n_jobs", "nthread", "num_threads", "thread_count")
# XGBoost's default n_estimators is None, which builds this many trees.
_DEFAULT_N_ESTIMATORS = 100
# A third reduction would start boosting at 1/27 of its trees, where the highest learning rate wins.
_DEFAULT_N_REDUCTIONS = 2


class ResumeMethod(Enum):
    """How a paused model continues its training."""

    WARM_START = auto()
    PARTIAL_FIT = auto()


def get_final_step(estimator: Any, *, through_target_transform: bool = False) -> tuple[str, Any]:
    """Return the regressor at the end of any nested pipelines, after its parameter prefix."""
    prefix = ""
    while True:
        if isinstance(estimator, Pipeline):
            name, estimator = estimator.steps[-1]
        elif through_target_transform and isinstance(estimator, TransformedTargetRegressor):
            name, estimator = "regressor", estimator.regressor
        else:
            return prefix, estimator
        prefix += f"{name}__"


def accepts_weights(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters)


def get_unset_seeds(estimator: Any, seed: int) -> dict[str, int]:
    """Map each `random_state` parameter that is None, at any depth, to `seed`."""
    return {
        name: seed
        for name, value in estimator.get_params().items()
        if value is None and name.rpartition("__")[2] == "random_state"
    }


def get_single_thread_params(estimator: Any) -> dict[str, int]:
    """Return the parameters that limit `estimator` and its nested estimators to one thread."""
    names = estimator.get_params()
    return {name: 1 for name in names if name.rpartition("__")[2] in _THREAD_PARAMS}


def choose_resource(resource: Any, estimator: Any, space: Space) -> str:
    """Resolve `resource="auto"`, or validate any other value."""
    if resource == "auto":
        return _infer_resource(estimator, space)
    if resource == ROW_RESOURCE:
        return ROW_RESOURCE
    params = estimator.get_params()
    if not isinstance(resource, str) or resource not in params:
        integer_names = [name for name, value in params.items() if type(value) is int]
        nested_names = [name for name in params if name.endswith(f"__{resource}")]
        raise ValueError(
            f"resource must be 'auto', 'n_samples' or an integer parameter of the estimator, "
            f"got {resource!r}. Perhaps one of {nested_names or integer_names}?"
        )
    if resource in space.names:
        raise ValueError(
            f"{resource!r} is the resource, so it cannot be searched too. Remove it from "
            "param_distributions, and give its range as min_resource and max_resource."
        )
    return resource


def _infer_resource(estimator: Any, space: Space) -> str:
    prefix, regressor = get_final_step(estimator, through_target_transform=True)
    has_max_iter = isinstance(regressor, HistGradientBoostingRegressor | MLPRegressor)
    name = "max_iter" if has_max_iter else "n_estimators"
    has_param = hasattr(regressor, "get_params") and name in regressor.get_params(deep=False)
    # The space may search this parameter, or replace the regressor with one that lacks it.
    is_searched = any(f"{prefix}{name}__".startswith(f"{other}__") for other in space.names)
    return prefix + name if has_param and not is_searched else ROW_RESOURCE


def _get_regressor_param(model: Any, resource: str) -> str | None:
    """Return `resource` as a parameter of the final regressor, if that can be fitted in place."""
    prefix, _ = get_final_step(model)
    while isinstance(model, Pipeline):
        # A subclass, such as one that resamples rows, may fit its steps differently.
        if type(model) is not Pipeline:
            return None
        model = model.steps[-1][1]
    name = resource.removeprefix(prefix)
    is_regressor_param = resource.startswith(prefix) and "__" not in name
    return name if is_regressor_param and resource != ROW_RESOURCE else None


def get_resume_method(model: Any, resource: str) -> ResumeMethod | None:
    """Return how `model` continues with more of `resource`, or None if it must be fitted again.

    A `warm_start` parameter is not sufficient: in linear models it only sets the starting point.
    """
    name, regressor = _get_regressor_param(model, resource), get_final_step(model)[1]
    if name is None:
        return None
    params = regressor.get_params(deep=False)
    if isinstance(regressor, HistGradientBoostingRegressor):
        return ResumeMethod.WARM_START if name == "max_iter" else None
    if name == "n_estimators" and "warm_start" in params:
        # A warm start resets the early stopping, and bagging rejects one if `oob_score` is set.
        has_early_stopping = params.get("early_stopping", params.get("n_iter_no_change"))
        has_oob_score = isinstance(regressor, BaggingRegressor) and regressor.oob_score
        return None if has_early_stopping or has_oob_score else ResumeMethod.WARM_START
    if name in _EPOCH_PARAMS and hasattr(regressor, "partial_fit"):
        return None if params.get("early_stopping") else ResumeMethod.PARTIAL_FIT
    return None


def supports_staged_predictions(model: Any, resource: str) -> bool:
    """Return whether the fitted `model` can cheaply predict as it would with fewer iterations."""
    regressor = get_final_step(model)[1]
    if _get_regressor_param(model, resource) not in ("n_estimators", "max_iter"):
        return False
    # DART rescales earlier trees, and each of AdaBoost's stages takes a median over all before it.
    if is_from_library("lightgbm", regressor):
        return regressor.get_params().get("boosting", regressor.boosting_type) != "dart"
    if is_from_library("xgboost", regressor):
        return regressor.booster in (None, "gbtree") and "RF" not in type(regressor).__name__
    return hasattr(regressor, "staged_predict") and not isinstance(regressor, AdaBoostRegressor)


def resolve_max_resource(estimator: Any, resource: str, max_resource: Any, n_train: int) -> int:
    """Return `max_resource` as a count. The default is `n_train` or the estimator's value."""
    if max_resource is not None and max_resource != "auto":
        total = n_train if resource == ROW_RESOURCE else None
        return _parse_amount("max_resource", max_resource, total)
    if resource == ROW_RESOURCE:
        return n_train
    value = estimator.get_params()[resource]
    if value is None and resource.endswith("n_estimators"):
        return _DEFAULT_N_ESTIMATORS
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"The estimator's {resource} is {value!r}, so give max_resource.")
    return int(value)


def parse_rungs(rungs: Any, max_resource: int) -> list[int]:
    """Return the user's `rungs`, which are counts or fractions of `max_resource`, as counts."""
    if isinstance(rungs, str) or not hasattr(rungs, "__len__") or len(rungs) == 0:
        raise ValueError(f"rungs must be a list of counts or of fractions, got {rungs!r}.")
    amounts: Sequence[Any] = list(rungs)
    # In [0.25, 0.5, 1], the 1 is a fraction too.
    are_fractions = len(amounts) > 1 and all(isinstance(a, Real) and a <= 1 for a in amounts)
    amounts = [float(amount) for amount in amounts] if are_fractions else amounts
    counts = [_parse_amount("Each of rungs", amount, max_resource) for amount in amounts]
    if not all(low < high for low, high in pairwise(amounts if are_fractions else counts)):
        raise ValueError(f"rungs must increase, got {list(rungs)!r}.")
    # Different fractions may round to the same count.
    return sorted(set(counts))


def make_geometric_rungs(
    resource: str, min_resource: Any, max_resource: int, reduction_factor: float
) -> list[int]:
    """Return rungs from `min_resource`, which is a count, a fraction, or None for the default."""
    if min_resource is not None:
        first_rung = _parse_amount("min_resource", min_resource, max_resource)
        return make_rungs(first_rung, max_resource, reduction_factor)
    min_amount = MIN_RUNG_ROWS if resource == ROW_RESOURCE else 1
    exponents = range(1, _DEFAULT_N_REDUCTIONS + 1)
    amounts = (math.floor(max_resource / reduction_factor**exponent) for exponent in exponents)
    return sorted({max_resource, *(amount for amount in amounts if amount >= min_amount)})


def _parse_amount(name: str, amount: Any, total: int | None) -> int:
    """An integer `amount` is a count, and a float up to 1 is a fraction of `total`."""
    if isinstance(amount, Real) and not isinstance(amount, bool):
        if isinstance(amount, Integral) and int(amount) >= 1:
            return int(amount)
        if total is not None and 0 < float(amount) <= 1:
            return max(1, round(float(amount) * total))
    alternative = "" if total is None else ", or a fraction above 0 and at most 1.0"
    raise ValueError(f"{name} must be an integer of at least 1{alternative}, got {amount!r}.")
