"""The rows that trials train on, and each fold's feature matrices, which are built on first use."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from cookoff.automl.data.folds import merge_folds
from cookoff.families.base import Capability, Family, Params, Shape, has_capability
from cookoff.features.derived import add_arithmetic_features, add_categorical_crosses
from cookoff.features.matrices import (
    MatrixBuilder,
    build_dense_matrix,
    plan_dense_matrix,
    plan_tree_matrix,
    select_one_hot,
)
from cookoff.features.monotone import MonotoneConstraints
from cookoff.features.preprocessor import RANGE_SUM, Preprocessor
from cookoff.features.text.learning import FoldEffects
from cookoff.objectives.objective import Objective
from cookoff.objectives.transformers import MemberTransformer
from cookoff.search.options import SchedulerOptions
from cookoff.splits.splitter import Fold, InnerFolds, Splitter
from cookoff.trees.boosting import fit_proxy_booster
from cookoff.trees.settings import BoostingSettings

#: The fold index of a fit on all rows.
ALL_ROWS = -1
_INNER_FOLDS = 8
# Training on a smaller holdout too is not worth a second set of feature matrices.
_MIN_HOLDOUT_FRACTION = 0.06
# With this many target-encoded categories per row, a leave-one-out RMSE is too low by about the
# same fraction.
_MAX_CATEGORIES_PER_ROW = 0.004
# Never training on a tenth of the rows costs less accuracy than reserving time for a refit.
_MAX_UNSEEN_FRACTION = 0.11
_REPORT_SAMPLE_ROWS = 2000
_PROXY_ROWS, _PROXY_TREES = 30_000, 30
# Shallow, so that the proxy model neither memorizes rows nor finds the interactions itself.
_PROXY_PARAMS = BoostingSettings(learning_rate=0.3, max_depth=3, min_samples_leaf=10)


class Cache:
    """Builds each value once, even if threads request it concurrently. Pickles as empty."""

    def __init__(self) -> None:
        self._locks: dict[Any, threading.Lock] = {}
        self._values: dict[Any, Any] = {}

    def get(self, key: Any, build: Callable[[], Any]) -> Any:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = build()
        return self._values[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()


class FeatureKey(NamedTuple):
    """`Family.view`, and the preprocessing parameters of a trial under their names in it."""

    kind: str
    formulas: bool = False
    keys: bool = False
    unskew: bool = True

    @classmethod
    def from_params(cls, family: Family, params: Params) -> Self:
        if has_capability(family, Capability.BLACK_BOX):
            return cls(family.view, unskew=False)
        return cls(family.view, **{k: params[k] for k in cls._fields[1:] if k in params})


class FoldFeatures(NamedTuple):
    preprocessor: Preprocessor
    X: np.ndarray
    X_valid: np.ndarray | None
    #: For what families derive from `X`.
    cache: Cache


class TrainingRows(NamedTuple):
    X: np.ndarray
    y_standardized: np.ndarray
    weights: np.ndarray


@dataclass(eq=False)
class TrainingSet:
    """The encoded rows and the folds that all trials of a fit share.

    The learned features in `X` are cross-fitted, so none depends on its own row's target. They do
    depend on the validation targets of a fold, so get the rows of a fold with `get_rows`.
    """

    X: np.ndarray
    #: For each feature, or 0 if it is numeric.
    n_categories: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    objective: Objective
    splitter: Splitter
    folds: list[Fold]
    families: dict[str, Family]
    seed: int
    options: SchedulerOptions
    text_effects: FoldEffects | None = None
    monotone: MonotoneConstraints = field(default_factory=MonotoneConstraints)
    #: What the objective and the dataset require of the families and of the ensemble.
    requirements: frozenset[Capability] = frozenset()
    #: As in `RowPlan`.
    core_seconds: float = math.inf
    #: The maximum for one job.
    n_threads: int = 1
    #: A copy made by `dataclasses.replace` starts with an empty one.
    cache: Cache = field(default_factory=Cache, init=False)

    def __post_init__(self) -> None:
        self.n_categories = self.monotone.mask_categories(self.n_categories)
        self.y_standardized = self.objective.scaler.transform(self.y)
        #: Every trial predicts these rows, in this order.
        self.validation_rows = rows = np.concatenate([fold.valid for fold in self.folds])
        self.y_valid, self.y_valid_standardized = self.y[rows], self.y_standardized[rows]
        self.weights_valid = self.weights[rows]
        #: `folds`, followed by the merged folds for families with leave-one-out predictions.
        self.all_folds = self.folds
        if self.splitter.is_independent and not self.text_effects:
            self.all_folds = self.folds + merge_folds(self.folds, len(self.y), self.core_seconds)

    @property
    def original(self) -> TrainingSet:
        """The same rows with the user's target, weights and objective."""
        return self

    def to_original_scale(self, raw_predictions: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the standardized predictions for `rows` on the scale of the user's target."""
        return self.objective.scaler.inverse_transform(raw_predictions)

    def compute_loss(
        self, raw_predictions: np.ndarray, positions: np.ndarray | slice = slice(None)
    ) -> float:
        """Return the metric of the predictions for `validation_rows`, at `positions` in those."""
        y, weights = self.y_valid[positions], self.weights_valid[positions]
        return self.objective.compute_loss(y, raw_predictions[positions], weights)

    def get_sample_positions(self) -> np.ndarray:
        """Return the positions in `validation_rows` that a model stores for its report."""
        n_rows = len(self.validation_rows)
        return np.arange(0, n_rows, -(-n_rows // _REPORT_SAMPLE_ROWS))

    @property
    def needs_refit(self) -> bool:
        """Whether no fold model trains on the newest rows, or on too many others."""
        is_seen = np.zeros(len(self.y), bool)
        for fold in self.folds:
            is_seen[fold.train] = True
        return self.splitter.time is not None or 1 - float(is_seen.mean()) > _MAX_UNSEEN_FRACTION

    def get_fold_indices(self, family: Family) -> list[int]:
        """Return the indices in `all_folds` that `family` trains on, or `[ALL_ROWS]`."""
        n_rows, n_folds = len(self.y), len(self.folds)
        if has_capability(family, Capability.LEAVE_ONE_OUT) and len(self.all_folds) > n_folds:
            return list(range(n_folds, len(self.all_folds)))
        if not (family.scores_itself and self.splitter.is_independent) or self.text_effects:
            return list(range(n_folds))
        # Leaving a row out does not remove its target from the target encodings.
        is_one_hot = select_one_hot(self.n_categories) & (family.view == "dense")
        n_encoded = self.n_categories[(self.n_categories > 2) & ~is_one_hot].sum()
        has_leakage = n_encoded > _MAX_CATEGORIES_PER_ROW * n_rows
        is_small = n_folds == 1 and len(self.validation_rows) < _MIN_HOLDOUT_FRACTION * n_rows
        return list(range(n_folds)) if has_leakage or is_small else [ALL_ROWS]

    def count_threads(self, family: Family) -> int:
        """Return the smallest thread count that minimizes the rounds of the family's folds."""
        n_folds = len(self.get_fold_indices(family))
        return math.ceil(n_folds / math.ceil(n_folds / self.n_threads))

    @property
    def max_job_threads(self) -> int:
        return max(map(self.count_threads, self.families.values()))

    def joins_validation_rows(self, family: Family) -> bool:
        """Return whether the family's fold models include their validation rows."""
        return has_capability(family, Capability.LEAVE_ONE_OUT) and self.splitter.is_independent

    def trains_on_all_rows(self, family: Family) -> bool:
        return self.joins_validation_rows(family) or self.get_fold_indices(family) == [ALL_ROWS]

    def get_shape(self, family: Family, fold: int) -> Shape:
        n_columns = self.X.shape[1]
        if family.view == "dense":
            n_columns += int((self.n_categories[select_one_hot(self.n_categories)] - 1).sum())
        if fold == ALL_ROWS:
            return Shape(len(self.y), n_columns, len(self.validation_rows))
        return Shape(len(self.all_folds[fold].train), n_columns, len(self.all_folds[fold].valid))

    def uses_link(self, family: Family) -> bool:
        return self.objective.metric.has_log_link and has_capability(family, Capability.ANY_LOSS)

    def get_target_transformer(self, family: Family, params: Params) -> MemberTransformer:
        kind = "link" if self.uses_link(family) else params.get("target", "plain")
        return self.cache.get(
            ("target", kind), lambda: self.objective.fit_transformer(kind, self.y_standardized)
        )

    def get_directions(self, preprocessor: Preprocessor) -> tuple[int, ...]:
        """Return the monotonic constraints of the output of `preprocessor`, as in `Task`."""
        return self.monotone.get_directions(preprocessor)

    def get_training_indices(self, fold: int) -> np.ndarray | slice:
        return slice(None) if fold == ALL_ROWS else self.all_folds[fold].train

    def get_rows(self, fold: int, rows: np.ndarray | slice) -> np.ndarray:
        """Return `rows` of `X`, with text features independent of the fold's validation targets."""
        if self.text_effects is None or fold == ALL_ROWS:
            return self.X[rows]
        X = self.X[rows].copy()
        X[:, self.text_effects.features] = self.text_effects.values[fold, rows]
        return X

    def get_inference_rows(self) -> np.ndarray:
        """Return `X` as the fitted schema encodes it at prediction time."""
        return self.get_rows(len(self.folds), slice(None))

    def mask_learned_features(self) -> Self:
        """Return the training set with zeros in the features that were learned from targets."""
        if self.text_effects is None:
            return self
        X = self.X.copy()
        X[:, self.text_effects.features] = 0
        return replace(self, X=X, text_effects=None)

    def get_training_rows(self, fold: int) -> TrainingRows:
        def gather_rows() -> TrainingRows:
            rows = self.get_training_indices(fold)
            weights = self.weights[rows] / self.weights[rows].mean()
            return TrainingRows(self.get_rows(fold, rows), self.y_standardized[rows], weights)

        return self.cache.get(("rows", fold), gather_rows)

    def get_recency_weights(self, fold: int, half_life: float | None) -> np.ndarray:
        """Return the training weights, halved for each fraction `half_life` of newer rows."""
        weights, time = self.get_training_rows(fold).weights, self.splitter.time
        if half_life is None or time is None:
            return weights

        def apply_decay() -> np.ndarray:
            times = time[self.get_training_indices(fold)]
            newer_fraction = 1 - np.searchsorted(np.sort(times), times, side="right") / len(times)
            decayed = weights * 0.5 ** (newer_fraction / half_life)
            return decayed / decayed.mean()

        return self.cache.get(("recency", half_life, fold), apply_decay)

    def get_features(
        self, key: FeatureKey, fold: int, should_stop: Callable[[], bool] = lambda: False
    ) -> FoldFeatures:
        builder = self.cache.get((key.kind, fold), lambda: self._build_columns(key.kind, fold))
        for name in ("formulas", "keys"):
            if getattr(key, name):
                builder = builder.concatenate(self._get_derived_columns(name, fold, should_stop))

        def build_features() -> FoldFeatures:
            is_dense = key.kind == "dense"
            preprocessor, X = (
                build_dense_matrix(builder, unskew=key.unskew) if is_dense else builder.build()
            )
            if fold == ALL_ROWS:
                return FoldFeatures(preprocessor, X, None, Cache())
            X_valid = preprocessor.transform(self.get_rows(fold, self.all_folds[fold].valid))
            return FoldFeatures(preprocessor, X, X_valid, Cache())

        # Keyed by the columns, so that a search that derives none reuses the base matrix.
        return self.cache.get((key.kind, key.unskew, tuple(builder.columns), fold), build_features)

    def _get_inner_folds(self, fold: int) -> InnerFolds:
        rows = np.arange(len(self.y)) if fold == ALL_ROWS else self.all_folds[fold].train
        return self.cache.get(
            ("inner folds", fold), lambda: self.splitter.make_inner_folds(rows, _INNER_FOLDS)
        )

    def _build_columns(self, kind: str, fold: int) -> MatrixBuilder:
        X, y, weights = self.get_training_rows(fold)
        build = plan_dense_matrix if kind == "dense" else plan_tree_matrix
        learned = text.features.tolist() if (text := self.text_effects) else ()
        builder = build(X, self.n_categories, y, weights, self._get_inner_folds(fold), learned)
        if text and text.n_columns > 1:  # Trees need many splits to approximate a sum.
            first = int(text.features[0])
            builder.columns.append((RANGE_SUM, first, first + text.n_columns - 1))
        builder.columns += self.monotone.missing_indicators
        return builder

    def _get_derived_columns(
        self, name: str, fold: int, should_stop: Callable[[], bool]
    ) -> MatrixBuilder:
        """Return the arithmetic features ("formulas") or the categorical crosses ("keys")."""
        X, y, weights = self.get_training_rows(fold)

        def fit_proxy() -> tuple[np.ndarray, np.ndarray]:
            features = self.get_features(FeatureKey("tree"), fold, should_stop).X[:, : X.shape[1]]
            return compute_proxy_residuals(features, y, weights, self.seed, should_stop)

        def search_columns() -> MatrixBuilder:
            residuals, ranking = self.cache.get(("proxy", fold), fit_proxy)
            ranking = self.monotone.select_unconstrained(ranking)
            builder = MatrixBuilder(X, weights, self._get_inner_folds(fold))
            if name == "formulas":
                add_arithmetic_features(builder, ranking, self.n_categories, residuals)
            else:
                add_categorical_crosses(builder, ranking, self.n_categories, residuals, should_stop)
            return builder

        return self.cache.get((name, fold), search_columns)


def compute_proxy_residuals(
    X: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    seed: int,
    should_stop: Callable[[], bool] = lambda: False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals of a shallow boosted model, and the columns by descending gain."""
    rows = slice(None, None, -(-len(y) // _PROXY_ROWS))
    booster = fit_proxy_booster(
        X[rows],
        y[rows],
        weights[rows],
        _PROXY_PARAMS,
        n_trees=_PROXY_TREES,
        max_bins=128,
        seed=seed,
        should_stop=should_stop,
    )
    ranking = np.argsort(-booster.compute_feature_gains(), kind="stable")
    return (y - booster.ensemble().predict(X) if booster.n_trees else y), ranking
