"""The inputs that all trials of a search share: the estimator, the data, the folds and metadata."""

import math
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, GroupShuffleSplit, ShuffleSplit, check_cv
from sklearn.utils import get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter, process_routing
from sklearn.utils.validation import check_array

from cookoff.columns.rows import check_sample_weight, take_rows
from cookoff.search.options import SchedulerOptions
from cookoff.search.resources import ROW_RESOURCE, accepts_weights, get_final_step
from cookoff.search_cv.scoring import Scoring

_HOLDOUT_FRACTION = 0.25
#: As in scikit-learn, these hold other rows than X, even if their length is the same.
_VALIDATION_SET_PARAMS = ("X_val", "y_val", "sample_weight_val")
#: The methods through which a search can pass metadata to a consumer.
_CONSUMER_METHODS = ("fit", "transform", "fit_transform", "predict", "score", "split")


class CVSplit(NamedTuple):
    train: np.ndarray
    validation: np.ndarray


class RoutedMetadata(NamedTuple):
    fit_params: dict[str, Any]
    score_params: dict[str, Any]
    split_params: dict[str, Any]
    #: Which nested object receives which metadata. None without routing or without metadata.
    consumers: dict[str, Any] | None = None


@dataclass(frozen=True)
class SearchTask:
    #: An unfitted clone of the user's estimator.
    estimator: Any
    X: Any
    y: Any
    metadata: RoutedMetadata
    folds: list[CVSplit]
    scoring: Scoring
    resource: str
    options: SchedulerOptions
    seed: int
    #: scikit-learn's configuration is thread-local, so each job applies the caller's.
    sklearn_config: dict[str, Any]
    rungs: tuple[int, ...] = ()
    #: Whether the estimator's `n_jobs` and similar parameters are set to 1.
    is_single_threaded: bool = True
    #: Whether jobs train in chunks, so that they can stop in time.
    has_deadline: bool = False
    #: Whether a failed job returns its exception as the payload, for the planner to raise.
    raises_errors: bool = False

    @property
    def n_rows(self) -> int:
        return _get_length(self.X) or 0

    @property
    def n_train(self) -> int:
        """The number of training rows of the largest fold."""
        return max(len(fold.train) for fold in self.folds)

    @property
    def top_rung(self) -> int:
        return len(self.rungs) - 1

    @property
    def has_row_resource(self) -> bool:
        return self.resource == ROW_RESOURCE

    @property
    def score_weights(self) -> Any:
        """The `sample_weight` of the scorer, or None."""
        return self.metadata.score_params.get("sample_weight")

    @cached_property
    def is_pairwise(self) -> bool:
        return get_tags(self.estimator).input_tags.pairwise

    def make_model(self, params: dict[str, Any]) -> Any:
        # Copying an unfitted estimator is faster than cloning it.
        return deepcopy(self.estimator).set_params(**clone(params, safe=False))

    def get_training_rows(self, fold: int, amount: int) -> np.ndarray:
        """Return the fold's training rows. If rows are the resource, the subsets are nested."""
        train = self.folds[fold].train
        if not self.has_row_resource or amount >= self.n_train:
            return train
        order = np.random.default_rng([self.seed, fold, 1]).permutation(len(train))
        return train[np.sort(order[: math.ceil(len(train) * amount / self.n_train)])]

    def get_fit_inputs(self, rows: np.ndarray) -> tuple[Any, Any, dict[str, Any]]:
        """Return X, y and the keyword arguments of `fit` for `rows`."""
        return self._take_rows(rows, rows, self.metadata.fit_params)

    def get_score_inputs(
        self, rows: np.ndarray, training_rows: np.ndarray
    ) -> tuple[Any, Any, dict[str, Any]]:
        """Return X, y and the keyword arguments of the scorer for `rows`."""
        return self._take_rows(rows, training_rows, self.metadata.score_params)

    def _take_rows(
        self, rows: np.ndarray, training_rows: np.ndarray, params: dict[str, Any]
    ) -> tuple[Any, Any, dict[str, Any]]:
        X = take_rows(self.X, rows)
        if self.is_pairwise:  # A precomputed kernel has one column per training row.
            X = _take_columns(X, training_rows)
        row_params = {
            name: take_rows(value, rows)
            for name, value in params.items()
            if _get_length(value) == self.n_rows and name not in _VALIDATION_SET_PARAMS
        }
        return X, take_rows(self.y, rows), params | row_params


def check_inputs(X: Any, y: Any, groups: Any) -> list[Any]:
    """Return `X`, `y` and `groups` as indexable objects of equal length."""
    if y is None:
        raise ValueError("ASHASearchCV requires y to be passed, but the target y is None.")
    inputs = indexable(*map(_convert_array_like, (X, y, groups)))
    # A missing target would otherwise fail each trial separately.
    check_array(inputs[1], ensure_2d=False, input_name="y")
    return inputs


def make_folds(cv: Any, X: Any, y: Any, params: dict[str, Any], seed: int) -> list[CVSplit]:
    """Split once for all rungs, so that no trial is scored on rows that it has trained on."""
    groups = params.get("groups")
    if cv is None:
        splitter_class = ShuffleSplit if groups is None else GroupShuffleSplit
        cv = splitter_class(n_splits=1, test_size=_HOLDOUT_FRACTION, random_state=seed)
    elif isinstance(cv, Integral) and groups is not None:
        cv = GroupKFold(cv)
    indices = np.arange(_get_length(X) or 0)
    splits = check_cv(cv).split(X, y, **params)
    folds = [CVSplit(indices[train], indices[validation]) for train, validation in splits]
    if not folds or not all(len(fold.train) and len(fold.validation) for fold in folds):
        raise ValueError(
            f"cv gave no split, or an empty one: {cv!r}. A generator of splits can be used only "
            "once, so pass a list or a splitter."
        )
    return folds


def route_fit_metadata(
    search: Any, sample_weight: Any, groups: Any, params: dict[str, Any], n_rows: int
) -> RoutedMetadata:
    """Distribute the metadata of `search.fit` among the estimator, the scorer and the splitter."""
    if not get_config()["enable_metadata_routing"]:
        routed_params = _route_by_name(search.estimator, sample_weight, params, n_rows)
        return RoutedMetadata(*routed_params, {"groups": groups})
    metadata = dict(params)
    if sample_weight is not None:
        metadata["sample_weight"] = check_sample_weight(sample_weight, n_rows)
    if groups is not None:
        metadata["groups"] = groups
    if not metadata:
        return RoutedMetadata({}, {}, {})
    router = search.get_metadata_routing()
    routes = process_routing(router, "fit", **metadata)
    return RoutedMetadata(
        dict(routes.estimator.fit),
        dict(routes.scorer.score),
        dict(routes.splitter.split),
        _list_consumers(router, list(metadata)),
    )


def _route_by_name(
    estimator: Any, sample_weight: Any, params: dict[str, Any], n_rows: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fit and score parameters without routing: both receive the weights."""
    prefix, regressor = get_final_step(estimator)
    name = f"{prefix}sample_weight"
    if sample_weight is not None and name in params:
        raise ValueError(f"Pass either sample_weight or {name}, not both.")
    sample_weight = params.get(name, sample_weight)
    if sample_weight is None:
        return params, {}
    if hasattr(regressor, "fit") and not accepts_weights(regressor.fit):
        raise TypeError(
            f"{type(regressor).__name__}.fit takes no sample_weight. Omit the weights, or use a "
            "regressor that accepts them."
        )
    weights = check_sample_weight(sample_weight, n_rows)
    return {**params, name: weights}, {"sample_weight": weights}


def _list_consumers(routing: Any, names: list[str]) -> dict[str, Any]:
    """Return, nested like `routing`, the `names` that each consumer's methods request."""
    if isinstance(routing, MetadataRouter):
        children = {name: _list_consumers(route.router, names) for name, route in routing}
    else:
        children = {method: routing.consumes(method, names) for method in _CONSUMER_METHODS}
    return {name: child for name, child in children.items() if child}


def _take_columns(kernel: Any, indices: np.ndarray) -> Any:
    if hasattr(kernel, "iloc"):
        return kernel.iloc[:, indices]
    return (kernel if hasattr(kernel, "tocsr") else np.asarray(kernel))[:, indices]


def _get_length(value: Any) -> int | None:
    if hasattr(value, "shape"):
        return value.shape[0] if value.shape else None
    return len(value) if isinstance(value, list | tuple) else None


def _convert_array_like(value: Any) -> Any:
    is_array_like = _get_length(value) is None and hasattr(value, "__array__")
    return np.asarray(value) if is_array_like else value
