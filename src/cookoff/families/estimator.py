"""A user's scikit-learn regressor as a family. Its resource is chosen as in `ASHASearchCV`."""

import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

from cookoff.families.base import Capability, Cost, Fit, Params, Shape, Task
from cookoff.objectives.transformers import TargetScaler
from cookoff.search import resources
from cookoff.search.costs import PowerLawCost
from cookoff.search.jobs import JobStoppedError
from cookoff.search.resources import ROW_RESOURCE
from cookoff.search.space import Choice, Space, parse_space
from cookoff.search.workers import DaemonThreadExecutor, get_openmp_controller

#: `fit_sample(task, fraction)` trains on that fraction of the task's rows.
type FitSample = Callable[[Task, float], Fit]

# As in `cv_results_`. It separates a parameter such as `loss` from the preprocessing parameters.
_PREFIX = "param_"
# Less than any estimator takes, so that each gets a first job, which is then measured.
_SECONDS_PER_CELL = 2e-9
# The exponent of the cost in the rows: between a linear model's and a kernel method's.
_ROW_EXPONENT = 1.5
_MEMORY_ADDRESS = re.compile(r" at 0x\w+")
# Even a cubic method fits this many rows quickly.
_INITIAL_ROWS = 500
# The factor by which a sample grows. A cost estimate is unreliable beyond the maximum, and below
# the minimum another fit is not worth its time.
_MIN_GROWTH, _MAX_GROWTH = 1.3, 5.0
# Run times vary, so a job plans for this fraction of its time limit.
_TIME_MARGIN = 0.75
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class EstimatorPredictor:
    """A fitted estimator. It can be pickled, but not stored in a model file."""

    name: str
    estimator: Any
    scaler: TargetScaler

    def predict(self, X: np.ndarray) -> np.ndarray:
        if not len(X):
            return np.empty(0)
        # Other members read `X` too, and a step with `copy=False` would write to it.
        y = np.asarray(self.estimator.predict(X.copy()), np.float64).reshape(len(X))
        return self.scaler.transform(np.maximum(y, self.scaler.link.min_target))


class EstimatorFamily:
    """Trains on the original target scale. The first trial keeps the estimator's parameters."""

    scores_itself = False
    capabilities = frozenset({Capability.BLACK_BOX})
    prior_share = 0.2

    def __init__(self, name: str, estimator: Any, space: Any = None) -> None:
        self.name, self._estimator = name, _silence_lightgbm(clone(estimator))
        self._space = parse_space(space or {})
        for params in self._space.decode_points(np.full((1, self._space.n_quantiles), 0.5)):
            self._clone_estimator(params)  # Raises for an unknown name, before the search starts.
        self.view = "tree" if _accepts_missing_values(self._estimator) else "dense"
        self._resource = resources.choose_resource("auto", self._estimator, self._space)
        self.resource_name = self._resource.rpartition("__")[2].replace(ROW_RESOURCE, "% of rows")
        self._max_resource = resources.resolve_max_resource(
            self._estimator, self._resource, None, 100
        )

    @property
    def identity(self) -> tuple[Any, ...]:
        """The values whose fingerprint identifies this family in a run directory."""
        declined = ["sample_weight declined"] if _declines_weights(self._estimator) else []
        return self._estimator, self._space, *declined

    def portfolio(self, shape: Shape) -> list[Params]:
        return [{}]

    def space(self, shape: Shape) -> Any:
        branches = (
            {
                _PREFIX + name: Choice(tuple(self._encode_value(name, v) for v in values.values))
                if isinstance(values, Choice)
                else values
                for name, values in branch.items()
            }
            for branch in self._space.branches
        )
        return Space(tuple(branches)) if self._space.names else {}

    def ladder(self, shape: Shape) -> list[int]:
        if not self._space.names:  # With a single trial, a lower rung is of no use.
            return [self._max_resource]
        top = shape.rows if self._resource == ROW_RESOURCE else self._max_resource
        rungs = resources.make_geometric_rungs(self._resource, None, top, 3)
        return [round(rung * self._max_resource / top) for rung in rungs]

    def cost(self, shape: Shape, params: Params, resource: int) -> Cost:
        n_cells, fraction = shape.rows * shape.columns, resource / self._max_resource
        exponent = _ROW_EXPONENT if self._resource == ROW_RESOURCE else 1
        return Cost(_SECONDS_PER_CELL * n_cells * fraction**exponent, 16 * n_cells)

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        return self.fit_together([task], params, resource)[0]

    def fit_together(self, tasks: list[Task], params: Params, resource: int) -> list[Fit]:
        estimator_params = {
            name: self._decode_value(name, params[_PREFIX + name])
            for name in self._space.names
            if _PREFIX + name in params
        }

        def fit_sample(task: Task, fraction: float) -> Fit:
            # Indexing copies the rows, so the estimator may write to them.
            rows = np.sort(task.sample_rows(math.ceil(fraction * len(task.y))))
            model, weights = self._clone_estimator(estimator_params), task.weights[rows]
            model.set_params(**resources.get_unset_seeds(model, task.seed))
            model.set_params(**resources.get_single_thread_params(model))
            is_weighted = np.ptp(weights) and not _declines_weights(model)
            keyword = _find_weight_keyword(model) if is_weighted else None
            # Routing rejects a keyword like `step__sample_weight`, and is on only in some threads.
            with config_context(enable_metadata_routing=False):
                fit_params = {keyword: weights} if keyword else {}
                model.fit(task.X[rows], task.y_original[rows], **fit_params)
            predictor = EstimatorPredictor(self.name, model, task.target_scaler)
            return Fit(predictor, None if task.X_valid is None else predictor.predict(task.X_valid))

        if self._resource == ROW_RESOURCE:
            return fit_within_time_limit(fit_sample, tasks, resource / self._max_resource)
        estimator_params[self._resource] = resource
        return fit_within_time_limit(fit_sample, tasks, 1.0, n_iterations=resource)

    def warm_up(self) -> None:
        get_openmp_controller()

    def _clone_estimator(self, params: Params) -> Any:
        return clone(self._estimator).set_params(**clone(params, safe=False))

    def _list_choices(self, name: str) -> list[Any]:
        domains = (branch.get(name) for branch in self._space.branches)
        return [value for each in domains if isinstance(each, Choice) for value in each.values]

    def _encode_value(self, name: str, value: Any) -> Any:
        """Return `value` as JSON. An object, such as a kernel, becomes its index and its repr."""
        if value is None or isinstance(value, int | float | str):
            return value
        index = next(i for i, choice in enumerate(self._list_choices(name), 1) if choice is value)
        return f"#{index} {_MEMORY_ADDRESS.sub('', repr(value))}"

    def _decode_value(self, name: str, encoded: Any) -> Any:
        matches = (v for v in self._list_choices(name) if self._encode_value(name, v) == encoded)
        return next(matches, encoded)


def build_estimator_families(
    entries: Iterable[Any], taken_names: Iterable[str]
) -> list[EstimatorFamily]:
    """Wrap each estimator or `(estimator, space)` pair, and name it after its regressor."""
    families, name_counts = [], Counter(taken_names)
    for entry in entries:
        estimator, space = entry if isinstance(entry, tuple | list) else (entry, None)
        if isinstance(estimator, type):
            raise TypeError(f"families takes an instance: write {estimator.__name__}().")
        regressor = _get_regressor(estimator)
        regressor_type = type(estimator if regressor is None else regressor)
        name, has_tags = regressor_type.__name__, hasattr(estimator, "__sklearn_tags__")
        # Inspect the class, since an unfitted stacking estimator has no `predict` yet.
        if not hasattr(regressor_type, "predict") or (has_tags and is_classifier(estimator)):
            raise TypeError(f"families takes regressors, and {name} is not one.")
        name += " pipeline" * isinstance(estimator, Pipeline)
        name_counts[name] += 1
        name += f" {name_counts[name]}" * (name_counts[name] > 1)
        families.append(EstimatorFamily(name, estimator, space))
    return families


def fit_within_time_limit(
    fit_sample: FitSample, tasks: list[Task], fraction: float, n_iterations: int = 1
) -> list[Fit]:
    """Fit each task on `fraction` of its rows, or on as many as `Task.seconds` allows.

    The cost is unknown and a fit cannot be interrupted. The first fold is therefore fitted on
    growing samples, for as long as the next fit is estimated to end in time.
    """
    first, started = tasks[0], time.perf_counter()
    if first.seconds is None:
        return [_fit_in_background(fit_sample, task, fraction) for task in tasks]
    deadline, requested_rows = started + _TIME_MARGIN * first.seconds, fraction * len(first.y)
    stored_cost = first.previous_details.get("timing")
    cost = stored_cost and PowerLawCost(*stored_cost)  # Per iteration.
    # A refit is not validated, so it needs at least the rows of the fit that was.
    min_rows = min(cost.size, requested_rows) if cost and first.X_valid is None else _INITIAL_ROWS
    fit, rows = None, 0.0
    while rows < requested_rows:
        max_seconds = (deadline - time.perf_counter()) / len(tasks) / n_iterations
        max_rows = min(cost.estimate_size(max_seconds), _MAX_GROWTH * cost.size) if cost else 0.0
        if fit is not None and max_rows < min(requested_rows, _MIN_GROWTH * rows):
            break
        rows, fit_started = min(requested_rows, max(max_rows, min_rows)), time.perf_counter()
        fit = _fit_in_background(fit_sample, first, rows / len(first.y))
        seconds = (time.perf_counter() - fit_started) / n_iterations
        cost = cost.update(rows, seconds, _MIN_GROWTH) if cost else PowerLawCost(rows, seconds)
    if fit is None or cost is None:
        raise JobStoppedError

    fits = [fit, *(_fit_in_background(fit_sample, task, rows / len(first.y)) for task in tasks[1:])]
    full_seconds = len(tasks) * n_iterations * cost.estimate_seconds(requested_rows)
    work = (time.perf_counter() - started) / full_seconds
    for fit in fits:
        fit.details = {"timing": list(cost), "work": work, "rows_reached": rows / requested_rows}
    return fits


def _fit_in_background(fit_sample: FitSample, task: Task, fraction: float) -> Fit:
    """Fit in a daemon thread, which is abandoned once `task.should_stop()` is True."""

    def fit_single_threaded() -> Fit:
        with get_openmp_controller().limit(limits=1):  # OpenMP's limit is thread-local.
            return fit_sample(task, fraction)

    task.raise_if_stopped()
    with DaemonThreadExecutor() as executor:
        future = executor.submit(fit_single_threaded)
    while wait([future], _POLL_SECONDS).not_done:
        task.raise_if_stopped()
    return future.result()


def _get_regressor(estimator: Any) -> Any:
    return resources.get_final_step(estimator, through_target_transform=True)[1]


def _accepts_missing_values(estimator: Any) -> bool:
    if isinstance(estimator, Pipeline):
        steps = (step for _, step in estimator.steps if step not in (None, "passthrough"))
        return all(map(_accepts_missing_values, steps))
    if isinstance(estimator, TransformedTargetRegressor):
        return _accepts_missing_values(estimator.regressor)
    return hasattr(estimator, "__sklearn_tags__") and get_tags(estimator).input_tags.allow_nan


def _find_weight_keyword(estimator: Any) -> str | None:
    """Return the keyword of `fit` for sample weights, or None if it accepts none."""
    prefix, regressor = resources.get_final_step(estimator)
    if isinstance(regressor, TransformedTargetRegressor) and regressor.regressor is not None:
        keyword = _find_weight_keyword(regressor.regressor)
        return keyword and prefix + keyword
    return f"{prefix}sample_weight" if resources.accepts_weights(regressor.fit) else None


def _declines_weights(estimator: Any) -> bool:
    """Return whether the regressor's `set_fit_request` set `sample_weight` to False or an alias."""
    request = get_routing_for_object(_get_regressor(estimator))
    is_consumer = isinstance(request, MetadataRequest)
    return is_consumer and request.fit.requests.get("sample_weight") not in (True, None)


def _silence_lightgbm(estimator: Any) -> Any:
    """Set `verbose=-1` unless the user set a verbosity, since LightGBM logs every fit."""
    regressor = _get_regressor(estimator)
    is_lightgbm = resources.is_from_library("lightgbm", regressor)
    if is_lightgbm and not {"verbose", "verbosity"} & regressor.get_params().keys():
        regressor.set_params(verbose=-1)
    return estimator
