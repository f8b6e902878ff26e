"""Gradient-boosted trees as a scikit-learn estimator."""

import copy
import hashlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from cookoff.argument_checks import check_between, check_choice, check_count, check_fraction
from cookoff.machine import resolve_n_jobs
from cookoff.objectives.metrics import Metric
from cookoff.objectives.registry import parse_metric
from cookoff.trees.binning import bin_table
from cookoff.trees.boosting import Booster
from cookoff.trees.ensemble import TreeEnsemble
from cookoff.trees.estimator import Samples, TreeRegressor
from cookoff.trees.losses import LOSSES
from cookoff.trees.nodes import unpack_nodes
from cookoff.trees.settings import BoostingSettings

# The `BoostingSettings.loss` that implements each loss of the estimator.
_BOOSTER_LOSSES = {loss: loss for loss in LOSSES} | {
    "poisson": "tweedie",
    "gamma": "tweedie",
    "mape": "absolute_error",
}


class BoostedTreesRegressor(TreeRegressor):
    """Histogram-based gradient boosting, with trees grown to `max_depth`.

    It takes missing values, and DataFrames with text, categorical and date columns.

    Parameters
    ----------
    n_estimators : int, default=100
        The maximum number of trees.
    learning_rate : float, default=0.1
        The factor on each leaf value.
    max_depth : int or None, default=6
        The maximum depth of a tree. None is unlimited.
    min_samples_leaf : int or float, default=20
        The minimum number, or fraction, of rows in a leaf. With sample weights, a leaf needs the
        weight of that many average rows.
    l2_regularization : float, default=0.0
        Shrinks each leaf as if it had this many more rows with a zero residual.
    max_features : int, float, {"sqrt", "log2"} or None, default=1.0
        The number, or fraction, of the tree's columns that each node tries.
    subsample : float, default=1.0
        The fraction of the rows that each tree samples.
    splitter : {"best", "random"}, default="best"
        "random" tries one random threshold per column.
    loss : str, default="squared_error"
        "squared_error", "absolute_error", "huber", "quantile", "mape", "poisson", "tweedie" or
        "gamma". The last three model the log of the mean, so predictions are positive.
    quantile : float, default=0.5
        The level of the quantile loss.
    huber_quantile : float, default=0.9
        The fraction of the residuals in the quadratic part of the Huber loss.
    power : float, default=1.5
        The power of the Tweedie loss, from 1 (Poisson) to 2 (gamma).
    min_samples_split : int or float, default=2
        The minimum number, or fraction, of rows in a node that is split.
    max_features_per_tree : float, default=1.0
        The fraction of the columns that each tree samples.
    lambda_alpha : float, default=0.0
        The penalty on a split's depth.
    lambda_beta : float, default=0.0
        The penalty on a split's imbalance.
    penalty : {"multiplicative", "additive"}, default="multiplicative"
        Whether the gain is multiplied by the exponentials of the negated penalties, or the
        penalties are subtracted from it.
    min_gain : float, default=None
        A split is made only if its depth-penalized gain, as a fraction of the variance that the
        tree is fitted to, exceeds this. None derives the threshold from `lambda_alpha`.
    max_bins : int or None, default=256
        The maximum number of bins per column. None searches every threshold.
    monotonic_cst : array-like of shape (n_features,) or dict, default=None
        A monotonic constraint for each column, or by column name: 1 increasing, -1 decreasing,
        0 none.
    early_stopping : bool, default=False
        Hold out `validation_fraction` of the rows, and keep the trees up to the lowest loss on
        them. Passing `X_val` and `y_val` to `fit` stops early regardless of this parameter.
    validation_fraction : float, default=0.1
        The fraction of the rows that `early_stopping` holds out.
    n_iter_no_change : int, default=20
        Stop after this many trees without a lower validation loss.
    warm_start : bool, default=False
        Add trees to the previous fit. The model then stores its binned training rows.
    n_jobs : int, default=None
        The number of threads. None is 1, and -1 is all cores. The model does not depend on it.
    verbose : int, default=0
        If not 0, show a progress bar on standard error.
    random_state : int, RandomState, Generator or None, default=None
        Seeds all sampling. NumPy's global generator is never used.

    Attributes
    ----------
    n_estimators_ : int
        The number of trees in the model.
    validation_losses_ : ndarray
        With early stopping, the validation loss with 0, 1, 2, ... trees, in the original scale.
    feature_importances_ : ndarray of shape (n_features,)
        Each input column's fraction of the total unpenalized gain.
    encoded_feature_names_ : list of str
        The features that the trees split on. A date or text column gives several.
    ensemble_ : TreeEnsemble
        The fitted trees, which take the encoded features.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of str
        Their names, if `X` had any.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from cookoff import BoostedTreesRegressor
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> model = BoostedTreesRegressor(max_depth=4, random_state=0).fit(X[:800], y[:800])
    >>> model.score(X[800:], y[800:]) > 0.9
    True
    """

    #: Whether the fitted trees sum to the log of the prediction.
    _has_log_link = False

    def __init__(
        self,
        n_estimators: int = 100,
        learning_rate: float = 0.1,
        max_depth: int | None = 6,
        min_samples_leaf: float = 20,
        l2_regularization: float = 0.0,
        max_features: float | str | None = 1.0,
        subsample: float = 1.0,
        splitter: str = "best",
        *,
        loss: str = "squared_error",
        quantile: float = 0.5,
        huber_quantile: float = 0.9,
        power: float = 1.5,
        min_samples_split: float = 2,
        max_features_per_tree: float = 1.0,
        lambda_alpha: float = 0.0,
        lambda_beta: float = 0.0,
        penalty: str = "multiplicative",
        min_gain: float | None = None,
        max_bins: int | None = 256,
        monotonic_cst: Any = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 20,
        warm_start: bool = False,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.learning_rate = learning_rate
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.l2_regularization = l2_regularization
        self.max_features = max_features
        self.subsample = subsample
        self.splitter = splitter
        self.loss = loss
        self.quantile = quantile
        self.huber_quantile = huber_quantile
        self.power = power
        self.min_samples_split = min_samples_split
        self.max_features_per_tree = max_features_per_tree
        self.lambda_alpha = lambda_alpha
        self.lambda_beta = lambda_beta
        self.penalty = penalty
        self.min_gain = min_gain
        self.max_bins = max_bins
        self.monotonic_cst = monotonic_cst
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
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
        X_val : array-like or DataFrame of shape (n_val, n_features), default=None
            Validation rows for early stopping. The model then trains on all of `X`.
        y_val : array-like of shape (n_val,), default=None
            The validation targets, required with `X_val`.
        sample_weight_val : float or array-like of shape (n_val,), default=None
            The validation weights.

        Returns
        -------
        self : BoostedTreesRegressor
            The fitted estimator.
        """
        with self._restore_on_error():
            self._check_params()
            samples, validation = self._prepare_samples(X, y, sample_weight), None
            if X_val is not None and y_val is not None:
                validation = self._validate_samples(X_val, y_val, sample_weight_val)
                validation = self._scale_targets(validation)
            elif not (X_val is None and y_val is None and sample_weight_val is None):
                raise ValueError("Validation rows need both X_val and y_val.")
            booster = self._get_booster(*self._split_and_encode(samples, validation))
            self._grow(booster)
            self._store_result(booster)
        return self

    def staged_predict(self, X: Any) -> Iterator[np.ndarray]:
        """Predict after each tree.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            Rows with the columns seen in `fit`.

        Yields
        ------
        ndarray of shape (n_samples,)
            The predictions of the first 1, 2, ..., `n_estimators_` trees.
        """
        X = self._encode_features(X)
        sums, trees = np.zeros(len(X)), self.ensemble_
        for index in range(trees.n_trees):
            sums += trees.select_trees(index, index + 1).predict(X)
            yield self._invert_link(trees.offset + trees.scale * sums)

    def _predict_stage(self, X: Any, n_trees: int) -> np.ndarray:
        """Return the predictions of the first `n_trees` trees, for `ASHASearchCV`."""
        X, trees = self._encode_features(X), self.ensemble_
        first = trees.select_trees(0, min(n_trees, trees.n_trees), trees.offset, trees.scale)
        return self._invert_link(first.predict(X))

    def _iter_stage_blocks(
        self, X: Any, block_size: int, n_stages: int
    ) -> Iterator[tuple[range, np.ndarray]]:
        """Yield tree counts up to `n_stages`, with one row of predictions for each.

        `ASHASearchCV` uses this, since `staged_predict` makes one call per tree, which costs as
        much as growing it.
        """
        X, trees = self._encode_features(X), self.ensemble_
        sums, n_stages = np.zeros(len(X)), min(n_stages, trees.n_trees)
        for start in range(0, n_stages, block_size):
            part = trees.select_trees(start, min(n_stages, start + block_size))
            leaves = part.apply(X) + part.tree_starts[:-1]
            block = sums + np.cumsum(unpack_nodes(part.nodes, part.n_features).value[leaves].T, 0)
            sums, counts = block[-1], range(start + 1, start + 1 + len(block))
            yield counts, self._invert_link(trees.offset + trees.scale * block)

    def _invert_link(self, raw_predictions: np.ndarray) -> np.ndarray:
        return np.exp(raw_predictions) if self._has_log_link else raw_predictions

    def _check_params(self) -> None:
        """Check the parameters that `BoostingSettings` does not, and set `_has_log_link`."""
        check_choice("loss", self.loss, _BOOSTER_LOSSES)
        check_between("power", self.power, 1, 2)
        check_count("n_iter_no_change", self.n_iter_no_change)
        check_fraction("validation_fraction", self.validation_fraction)
        self._count_existing_trees()
        has_log_link = _BOOSTER_LOSSES[self.loss] == "tweedie"
        if self._is_warm_start and has_log_link != self._has_log_link:
            raise ValueError(
                f"With warm_start, loss cannot change to {self.loss!r}: the trees of a "
                "Poisson, Tweedie or gamma loss predict logarithms, and the others do not."
            )
        self._has_log_link = has_log_link

    def _get_metric(self) -> Metric:
        """Return a metric with the target domain and the Tweedie power of `loss`."""
        if self.loss == "tweedie":
            return parse_metric(("tweedie", self.power))
        return parse_metric(self.loss if self.loss in ("poisson", "gamma", "mape") else "rmse")

    def _validate_samples(
        self, X: Any, y: Any, sample_weight: Any, *, reset: bool = False
    ) -> Samples:
        samples = super()._validate_samples(X, y, sample_weight, reset=reset)
        self._get_metric().check_targets(np.where(samples.weights > 0, samples.y, np.nan))
        return samples

    def _choose_target_scale(self, y: np.ndarray) -> tuple[float, float]:
        if self._has_log_link and not y.any():
            raise ValueError(f"loss={self.loss!r} needs a target above 0, but all are 0.")
        if self._has_log_link or self.loss == "mape":  # ratios do not allow an offset
            return 0.0, float(abs(y).mean())
        return super()._choose_target_scale(y)

    def _apply_loss_weights(self, samples: Samples) -> Samples:
        """The percentage error is the absolute error, weighted by the inverse of the target."""
        if self.loss != "mape":
            return samples
        # The offset is not 0 after a warm start from another loss.
        y = self._y_offset / self._y_scale + samples.y
        return samples._replace(weights=samples.weights / abs(y))

    def _compute_loss_scale(self, validation: Samples | None) -> float:
        """Return the factor from the booster's validation losses to those in the original scale."""
        scale = self._y_scale
        if self.loss == "mape" and validation is not None:
            weighted = self._apply_loss_weights(validation)
            return float(weighted.weights.sum() / validation.weights.sum())
        if self._has_log_link:
            return float(scale ** (2 - self._get_metric().tweedie_power))
        return scale * scale if self.loss in ("squared_error", "huber") else scale

    def _split_and_encode(
        self, samples: Samples, validation: Samples | None
    ) -> tuple[Samples, Samples | None]:
        """Split before encoding, so that validation targets never enter the target encoding."""
        samples = _drop_zero_weights(samples)
        if validation is None and self.early_stopping:
            n_rows = len(samples.y)
            n_valid = max(1, round(self.validation_fraction * n_rows))
            if n_valid >= n_rows:
                raise ValueError(
                    f"validation_fraction={self.validation_fraction} leaves none of the {n_rows} "
                    "sample(s) to train on. Lower it, or set early_stopping=False."
                )
            is_valid = np.random.default_rng(self._seed).permutation(n_rows) < n_valid
            samples, validation = samples.take(~is_valid), samples.take(is_valid)
        training = self._encode_categories(samples)
        if validation is not None and self._preprocessor is not None:
            validation = validation._replace(X=self._preprocessor.transform(validation.X))
        return training, validation and _drop_zero_weights(validation)

    def _get_booster(self, training: Samples, validation: Samples | None) -> Booster:
        """Return a copy of the last booster if its rows and loss are the same, else a new one."""
        settings = BoostingSettings(
            learning_rate=self.learning_rate,
            l2_regularization=self.l2_regularization,
            subsample=self.subsample,
            max_features_per_tree=self.max_features_per_tree,
            loss=_BOOSTER_LOSSES[self.loss],
            power=self._get_metric().tweedie_power,
            quantile=self.quantile,
            huber_quantile=self.huber_quantile,
            **self._resolve_tree_params(training),
        )
        self._loss_scale = self._compute_loss_scale(validation)
        training = self._apply_loss_weights(training)
        validation = validation and self._apply_loss_weights(validation)
        key = self._make_booster_key(*training, *(validation or ())) if self.warm_start else None
        if self._is_warm_start and self._booster is not None and key == self._booster_key:
            booster = copy.deepcopy(self._booster, {id(self._booster.binned): self._booster.binned})
            booster.settings = settings
            return booster

        self._booster_key: Any = key
        # The trees and gains of earlier boosters, which the new one continues.
        self._init_trees: list[TreeEnsemble] = []
        self._init_gains, init = np.zeros(training.X.shape[1]), None
        if self._is_warm_start:
            trees = self.ensemble_.select_trees(0, self.n_estimators_, self._baseline)
            self._init_trees, self._init_gains = [trees], self._gains
            init = trees, trees.predict(training.X)
        binned = bin_table(training.X, self.max_bins, n_threads=self._n_threads)
        return Booster(binned, *training[1:], settings, self._seed, validation, init=init)

    def _make_booster_key(self, *arrays: np.ndarray) -> tuple[Any, ...]:
        digests = [hashlib.sha256(np.ascontiguousarray(array).data).digest() for array in arrays]
        return digests, self.loss, self.quantile, self.huber_quantile, self.power, self.max_bins

    def _grow(self, booster: Booster) -> None:
        n_trees = self.n_estimators - sum(trees.n_trees for trees in self._init_trees)
        if (n_threads := self._n_threads) > 1:
            # Idle threads spin, so more threads than cores would slow down the fit.
            n_threads = min(n_threads, resolve_n_jobs(-1))
        with self._track_progress("Boosting", n_trees) as update_progress:

            def report_progress() -> bool:
                update_progress(booster.n_trees)
                return False

            booster.grow(n_trees, self.n_iter_no_change, report_progress, n_threads=n_threads)
            report_progress()

    def _store_result(self, booster: Booster) -> None:
        parts = [*self._init_trees, booster.ensemble()]
        self._baseline: float = parts[0].offset
        offset, scale = self._y_offset + self._y_scale * self._baseline, self._y_scale
        if self._has_log_link:
            offset, scale = np.log(self._y_scale) + self._baseline, 1.0
        self.ensemble_ = TreeEnsemble.concatenate(parts, offset, scale)
        self.n_estimators_: int = self.ensemble_.n_trees
        self._gains = self._init_gains + booster.compute_feature_gains()
        self._booster: Booster | None = booster if self.warm_start else None
        self.validation_losses_ = booster.validation_losses * self._loss_scale


def _drop_zero_weights(samples: Samples) -> Samples:
    return samples if samples.weights.all() else samples.take(samples.weights > 0)
