"""The base class of the scikit-learn tree estimators: input encoding and common arguments."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple, Self

import narwhals as nw
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
lazy from rich.console import Console
lazy from rich.progress import MofNCompleteColumn, Progress

from cookoff.argument_checks import check_count, check_fraction, resolve_seed
from cookoff.columns.polars_pool import check_polars_input
from cookoff.columns.schema import Schema
from cookoff.columns.table import Table
from cookoff.features.matrices import plan_tree_matrix
from cookoff.features.monotone import MonotoneConstraints, resolve_directions
from cookoff.features.preprocessor import Preprocessor
from cookoff.machine import resolve_n_jobs
from cookoff.splits.splitter import InnerFolds
from cookoff.trees.ensemble import TreeEnsemble
from cookoff.trees.workspace import compute_target_range, validate_targets

_MIN_TRAVERSALS_FOR_THREADS = 50_000  # about a millisecond
_ARRAY_FORMAT: dict[str, Any] = {"dtype": np.float64, "order": "C", "ensure_all_finite": False}


class Samples(NamedTuple):
    """Numeric rows, with their targets and weights."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> Samples:
        return Samples(self.X[rows], self.y[rows], self.weights[rows])


class TreeRegressor(RegressorMixin, BaseEstimator):
    """Base class. A subclass implements `_fit`, which sets `ensemble_` and `_gains`."""

    ensemble_: TreeEnsemble
    #: The unpenalized gain of each encoded feature.
    _gains: np.ndarray
    #: The minimum and maximum training target, in the original scale and over all warm starts.
    _target_range: tuple[float, float]
    monotonic_cst: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "ensemble_")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. If this fails or is interrupted, the previous fit stays intact.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The training rows. NaN is a missing value. A DataFrame may have text, categorical and
            date columns.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative weights. Rows of weight 0 are ignored.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        with self._restore_on_error():
            self._fit(X, y, sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each row.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            Rows with the columns seen in `fit`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions.
        """
        X = self._encode_features(X)
        is_large = len(X) * self.ensemble_.n_trees >= _MIN_TRAVERSALS_FOR_THREADS
        return self._invert_link(self.ensemble_.predict(X, self._n_threads if is_large else 1))

    def apply(self, X: Any) -> np.ndarray:
        """Find the leaf that each row reaches in each tree.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            Rows with the columns seen in `fit`.

        Returns
        -------
        ndarray of shape (n_samples, n_trees)
            The index of each leaf among the nodes of its tree.
        """
        X = self._encode_features(X)
        return self.ensemble_.apply(X)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each input column's fraction of the total unpenalized gain."""
        check_is_fitted(self)
        gains = np.bincount(self._get_source_columns(), self._gains, self.n_features_in_)
        return gains / gains.sum() if gains.any() else gains

    @property
    def encoded_feature_names_(self) -> list[str]:
        """The names of the features that the trees split on. A date or text column has several."""
        check_is_fitted(self)
        if self._schema is not None:
            return [feature.name for feature in self._schema.features]
        return self._get_input_names()

    @property
    def _n_threads(self) -> int:
        return resolve_n_jobs(getattr(self, "n_jobs", None))

    @property
    def _is_warm_start(self) -> bool:
        return bool(getattr(self, "warm_start", False)) and self.__sklearn_is_fitted__()

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        raise NotImplementedError

    def _invert_link(self, raw_predictions: np.ndarray) -> np.ndarray:
        return raw_predictions

    @contextmanager
    def _restore_on_error(self) -> Iterator[None]:
        attributes = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = attributes
            raise

    def _count_existing_trees(self) -> int:
        """Validate `n_estimators`, and return the number of trees that a warm start reuses."""
        check_count("n_estimators", self.n_estimators)
        n_existing = self.ensemble_.n_trees if self._is_warm_start else 0
        if self.n_estimators < n_existing:
            raise ValueError(
                f"With warm_start, n_estimators={self.n_estimators} must be at least the "
                f"{n_existing} trees that the model has."
            )
        return n_existing

    def _prepare_samples(self, X: Any, y: Any, sample_weight: Any) -> Samples:
        """Return the training rows with scaled targets, and with categories still as codes.

        A warm start reuses the schema, the target scale and the seed of the first fit.
        """
        if self._is_warm_start:
            if self._parse_monotonic_cst() != self._directions:
                raise ValueError("With warm_start, monotonic_cst must not change between fits.")
            samples = self._validate_samples(X, y, sample_weight)
            extremes = *self._target_range, *compute_target_range(samples.y, samples.weights)
            self._target_range = min(extremes), max(extremes)
            return self._scale_targets(samples)
        self._schema = Schema.infer(X) if _has_non_numeric_columns(X) else None
        self._preprocessor: Preprocessor | None = None
        self._seed = resolve_seed(self.random_state, n_bits=62)
        if self._schema is not None:
            validate_data(self, X, y, skip_check_array=True)
            self._schema = self._schema.make_ordinal(Table.wrap(X), self._parse_monotonic_cst())
        samples = self._validate_samples(X, y, sample_weight, reset=True)
        self._directions: dict[str, int] = self._parse_monotonic_cst()
        self._target_range = compute_target_range(samples.y, samples.weights)
        self._y_offset, self._y_scale = self._choose_target_scale(samples.y[samples.weights > 0])
        return self._scale_targets(samples)

    def _validate_samples(
        self, X: Any, y: Any, sample_weight: Any, *, reset: bool = False
    ) -> Samples:
        if self._schema is None:
            check_polars_input(X)
            X, y = validate_data(self, X, y, reset=reset, y_numeric=True, **_ARRAY_FORMAT)
        else:
            X, y = self._schema.encode(X), column_or_1d(y, dtype=np.float64, warn=True)
            check_consistent_length(X, y)
        if np.isscalar(sample_weight):
            sample_weight = np.full(len(y), sample_weight)
        return Samples(X, *validate_targets(y, sample_weight, len(X)))

    def _choose_target_scale(self, y: np.ndarray) -> tuple[float, float]:
        """Return an offset and a scale. With a median, an outlier costs other rows no precision."""
        sample = np.sort(y[:: 1 + len(y) // 1000])
        median = float(sample[len(sample) // 2])
        return median, float(abs(y - median).max()) or 1.0

    def _scale_targets(self, samples: Samples) -> Samples:
        return samples._replace(y=(samples.y - self._y_offset) / self._y_scale)

    def _encode_categories(self, samples: Samples) -> Samples:
        """Replace category codes by a cross-fitted target encoding, so no row sees its target."""
        if self._schema is None:
            return samples
        X, y, weights = samples
        folds = InnerFolds.shuffle(len(y), self._seed)
        constraints = MonotoneConstraints.from_schema(self._schema, self._directions)
        n_categories = constraints.mask_categories(self._schema.n_categories)
        preprocessor, features = plan_tree_matrix(X, n_categories, y, weights, folds).build()
        if self._preprocessor is None:
            self._preprocessor = preprocessor
        elif preprocessor.digest != self._preprocessor.digest:  # a warm start on other rows
            features = self._preprocessor.transform(X)
        return Samples(features, y, weights)

    def _encode_features(self, X: Any) -> np.ndarray:
        """Return the matrix that `ensemble_` takes for new rows `X`."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if self._schema is not None and self._preprocessor is not None:
            return self._preprocessor.transform(self._schema.encode(X))
        # Fast path: for one row, `validate_data` takes ten times as long as the trees.
        is_matrix = type(X) is np.ndarray and X.dtype == np.float64 and X.size > 0
        has_names = hasattr(self, "feature_names_in_")
        if is_matrix and X.shape[1:] == (self.n_features_in_,) and not has_names:
            return X
        check_polars_input(X)
        return validate_data(self, X, reset=False, **_ARRAY_FORMAT)

    def _get_input_names(self) -> list[str]:
        if self._schema is not None:
            return self._schema.columns
        default_names = (f"x{index}" for index in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", default_names))

    def _get_source_columns(self) -> np.ndarray:
        """Return the index of the input column of each encoded feature."""
        if self._schema is None:
            return np.arange(self.n_features_in_)
        indices = {name: index for index, name in enumerate(self._schema.columns)}
        return np.array([indices[feature.column] for feature in self._schema.features])

    def _parse_monotonic_cst(self) -> dict[str, int]:
        if (constraints := self.monotonic_cst) is None:
            return {}
        names = self._get_input_names()
        if not isinstance(constraints, Mapping):
            if np.shape(constraints) != (len(names),):
                raise ValueError(
                    f"monotonic_cst must be a dict, or hold 1, -1 or 0 for each of the "
                    f"{len(names)} columns, got {constraints!r}."
                )
            constraints = dict(zip(names, constraints, strict=True))
        return resolve_directions("monotonic_cst", constraints, names)

    def _get_feature_directions(self) -> tuple[int, ...]:
        if not self._directions:
            return ()
        if self._schema is not None and self._preprocessor is not None:
            constraints = MonotoneConstraints.from_schema(self._schema, self._directions)
            return constraints.get_directions(self._preprocessor)
        return tuple(self._directions.get(name, 0) for name in self._get_input_names())

    def _resolve_tree_params(self, samples: Samples) -> dict[str, Any]:
        """Return the arguments of `TreeSettings`, from the estimator's parameters."""
        n_rows, n_features = int(np.count_nonzero(samples.weights)), samples.X.shape[1]
        return {
            "max_depth": self.max_depth,
            "min_samples_leaf": self._resolve_row_count("min_samples_leaf", n_rows, 1),
            "min_samples_split": self._resolve_row_count("min_samples_split", n_rows, 2),
            "max_features": _resolve_max_features(self.max_features, n_features) / n_features,
            "near_root": self.max_features == "near_root",
            "splitter": self.splitter,
            "penalty": self.penalty,
            "lambda_alpha": self.lambda_alpha,
            "lambda_beta": self.lambda_beta,
            "min_gain": self.min_gain,
            "directions": self._get_feature_directions(),
        }

    def _resolve_row_count(self, name: str, n_rows: int, minimum: int) -> int:
        """Return the parameter `name`: an integer, or a fraction of `n_rows` rounded up."""
        if isinstance(value := getattr(self, name), Integral):
            check_count(name, value, minimum)
            return int(value)
        check_fraction(f"{name}, unless it is an integer,", value)
        return max(minimum, math.ceil(value * n_rows))

    @contextmanager
    def _track_progress(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes the completed count, and shows it if `verbose` is set."""
        if not self.verbose:
            yield lambda n_completed: None
            return
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task(title, total=total)
            yield lambda n_completed: progress.update(task, completed=n_completed)


def _resolve_max_features(max_features: Any, n_features: int) -> int:
    if max_features is None:
        return n_features
    if isinstance(max_features, Integral):
        check_count("max_features", max_features)
        return min(int(max_features), n_features)
    if max_features == "near_root":
        return math.ceil(n_features / 2)
    if max_features == "auto":
        return math.ceil(2 * n_features / 3)
    if max_features in ("sqrt", "log2"):
        return max(1, int(getattr(math, max_features)(n_features)))
    others = "an integer, 'near_root', 'auto', 'sqrt', 'log2' or None"
    check_fraction(f"max_features, unless {others},", max_features)
    return max(1, int(max_features * n_features + 1e-9))  # k / n * n may round to just below k


def _has_non_numeric_columns(X: Any) -> bool:
    if isinstance(X, np.ndarray):
        return False
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return False
    return not all(dtype.is_numeric() or dtype == nw.Boolean for dtype in frame.schema.dtypes())
