"""Gradient boosting that can stop after any tree, be pickled, and resume with identical results."""

import time
from collections.abc import Callable

import numpy as np

from cookoff.trees.binning import BinnedTable, bin_table
from cookoff.trees.ensemble import TreeEnsemble
from cookoff.trees.histograms import run_histogram_workers
from cookoff.trees.loops import NODES_PER_CALL, grow_boosted_trees
from cookoff.trees.losses import LOSSES, compute_deviance_offset, compute_validation_loss
from cookoff.trees.primitives import Struct, wrap_to_int64
from cookoff.trees.settings import BoostingSettings
from cookoff.trees.workspace import (
    get_max_total_weight,
    make_grower,
    rescale_weights,
    validate_targets,
)

type Validation = tuple[np.ndarray, np.ndarray, np.ndarray | None]

_SECONDS_PER_CALL = 0.005  # the longest delay of a deadline or Ctrl-C
_MAX_TREES_PER_CALL = 256
_MIN_MEAN = 1e-9  # replaces a mean of 0 under the log link: a fold of rare events may have none
_MAX_GAIN = 1e38  # about the float32 limit, which only a diverging fit reaches


class Booster:
    """Gradient-boosted trees on a binned table, grown incrementally.

    It imports no scikit-learn and releases the GIL. With the Tweedie loss, every prediction is the
    log of a mean.

    Parameters
    ----------
    binned : BinnedTable
        The training rows, from `bin_table`.
    y : ndarray of shape (n_samples,)
        The targets.
    weights : ndarray of shape (n_samples,) or None
        Non-negative sample weights. None weights all rows equally.
    settings : BoostingSettings
        The hyperparameters.
    seed : int
        Seeds the sampling of rows, columns and thresholds.
    validation : tuple of (X, y, weights or None), default=None
        Unbinned validation rows, which are scored after each tree.
    init : tuple of (TreeEnsemble, ndarray), default=None
        A model to continue, and its predictions for the training rows. The new trees then
        predict what to add to it.

    Attributes
    ----------
    n_trees : int
        The number of trees grown so far.
    baseline : float
        The prediction before the first tree, or 0 with `init`.

    Examples
    --------
    >>> import numpy as np
    >>> from cookoff.trees.binning import bin_table
    >>> from cookoff.trees.boosting import Booster
    >>> from cookoff.trees.settings import BoostingSettings
    >>> X = np.arange(100.0).reshape(-1, 1)
    >>> booster = Booster(bin_table(X), 1.0 + (X[:, 0] >= 50), None, BoostingSettings(), seed=0)
    >>> booster.grow(100)
    >>> booster.ensemble().predict(np.array([[10.0], [90.0]])).round(2)
    array([1., 2.])
    """

    def __init__(
        self,
        binned: BinnedTable,
        y: np.ndarray,
        weights: np.ndarray | None,
        settings: BoostingSettings,
        seed: int,
        validation: Validation | None = None,
        *,
        init: tuple[TreeEnsemble, np.ndarray] | None = None,
    ) -> None:
        y, weights = validate_targets(y, weights, binned.n_rows)
        self.binned, self.settings, self.seed = binned, settings, wrap_to_int64(seed)
        self._weights = rescale_weights(weights)
        self._quantile = float(settings.quantile) if settings.loss == "quantile" else 0.5
        self._y, self._has_log_link = y, settings.loss == "tweedie"
        self._first_tree = 0 if init is None else init[0].n_trees
        self.baseline = self._compute_baseline() if init is None else 0.0
        predictions = np.full(len(y), self.baseline) if init is None else init[1]
        self._residuals = -predictions if self._has_log_link else y - predictions
        # Training updates Huber's delta for each tree, but validation losses need a fixed one.
        self._huber_delta = 0.0
        if settings.loss == "huber":
            errors = abs(self._residuals)
            self._huber_delta = self._compute_quantile(errors, settings.huber_quantile)

        self._valid_codes, self._valid_y, self._valid_weights = binned.by_row[:0], y[:0], y[:0]
        self._valid_predictions, self._loss_offset = np.empty(0), 0.0
        if validation is not None:
            self._init_validation(*validation, init and init[0])
        self._best_predictions = self._valid_predictions.copy()
        self._best = np.zeros(2)  # iteration and loss
        if validation is not None:
            self._best[1] = compute_validation_loss(self._make_state(0))

        self.n_trees = 0
        self._nodes = [np.empty(0, np.int64)]
        self._node_counts = [np.empty(0, np.int64)]
        self._gains = [np.empty((0, binned.n_features), np.float32)]
        self._losses = [self._best[1:].copy()]
        self._trees_per_call = 1

    @property
    def best_iteration(self) -> int:
        """The number of trees with the lowest validation loss, or `n_trees` without validation."""
        return int(self._best[0]) if len(self._valid_y) else self.n_trees

    @property
    def validation_losses(self) -> np.ndarray:
        """The validation loss with 0, 1, ..., `n_trees` trees. It is empty without validation."""
        if not len(self._valid_y):
            return np.empty(0)
        return np.concatenate(self._losses) + self._loss_offset

    @property
    def validation_predictions(self) -> np.ndarray:
        """The predictions for the validation rows at `best_iteration`."""
        return self._best_predictions.copy()

    def grow(
        self,
        n_trees_total: int,
        patience: int | None = None,
        should_stop: Callable[[], bool] | None = None,
        *,
        n_threads: int = 1,
    ) -> None:
        """Add trees. Several calls give the same trees as one.

        Parameters
        ----------
        n_trees_total : int
            Stop when the model has this many trees.
        patience : int, default=None
            Stop after this many trees without a lower validation loss.
        should_stop : callable, default=None
            Called about every 5 ms, between trees. Stop when it returns True.
        n_threads : int, default=1
            The number of threads that build large histograms. The trees do not depend on it.
        """
        grower = self._make_grower(n_threads)
        state = self._make_state(grower.max_nodes)
        patience = 2**62 if patience is None or not state.n_valid else max(int(patience), 1)
        with run_histogram_workers(grower):
            while self.n_trees < n_trees_total and self.n_trees - self.best_iteration < patience:
                if should_stop is not None and should_stop():
                    return
                max_trees = min(self._trees_per_call, int(n_trees_total) - self.n_trees)
                start_time = time.perf_counter()
                n_grown = grow_boosted_trees(grower, state, self.n_trees, max_trees, patience)
                rate = n_grown / max(time.perf_counter() - start_time, 1e-6)
                self._trees_per_call = int(
                    min(max(_SECONDS_PER_CALL * rate, 1), _MAX_TREES_PER_CALL)
                )
                self._store_trees(state, n_grown)

    def ensemble(self, n_trees: int | None = None) -> TreeEnsemble:
        """Return the first trees as a predictor.

        Parameters
        ----------
        n_trees : int, default=None
            The number of trees. None is `best_iteration`.

        Returns
        -------
        TreeEnsemble
            An immutable model, which later growth does not change.
        """
        n_trees = self.best_iteration if n_trees is None else n_trees
        if not 0 <= n_trees <= self.n_trees:
            raise ValueError(f"n_trees must be from 0 to {self.n_trees}, got {n_trees}.")
        starts = np.concatenate([[0], np.concatenate(self._node_counts)[:n_trees].cumsum()])
        nodes = np.concatenate(self._nodes)
        nodes = nodes if n_trees == self.n_trees else nodes[: starts[-1]].copy()
        ensemble = TreeEnsemble(nodes, starts, self.binned.bins, self.baseline, 1.0)
        return ensemble.drop_unused_thresholds()

    def compute_feature_gains(self) -> np.ndarray:
        """Sum the unpenalized gains of the splits on each column, up to `best_iteration`.

        Returns
        -------
        ndarray of shape (n_features,)
            The decrease in the weighted sum of squared gradients.
        """
        return np.concatenate(self._gains)[: self.best_iteration].sum(axis=0, dtype=np.float64)

    def _compute_baseline(self) -> float:
        if self.settings.loss not in ("squared_error", "tweedie"):
            return self._compute_quantile(self._y, self._quantile)
        mean = float(np.average(self._y, weights=self._weights))
        return float(np.log(mean or _MIN_MEAN)) if self._has_log_link else mean

    def _compute_quantile(self, values: np.ndarray, quantile: float) -> float:
        return float(np.quantile(values, quantile, weights=self._weights, method="inverted_cdf"))

    def _init_validation(
        self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None, init: TreeEnsemble | None
    ) -> None:
        self._valid_codes = self.binned.bins.encode(X)
        y, weights = validate_targets(y, weights, len(self._valid_codes))
        self._valid_y, self._valid_weights = y, weights / weights.sum()
        self._valid_predictions = init.predict(X) if init else np.full(len(y), self.baseline)
        if self._has_log_link:
            self._loss_offset = compute_deviance_offset(y, self._valid_weights, self.settings.power)

    def _store_trees(self, state: Struct, n_grown: int) -> None:
        self._nodes.append(state.nodes[: state.node_counts[:n_grown].sum()].copy())
        self._node_counts.append(state.node_counts[:n_grown].copy())
        self._losses.append(state.losses[:n_grown].copy())
        gains = state.gains[:n_grown]
        if not gains.max() < _MAX_GAIN:
            rate = self.settings.learning_rate
            raise ValueError(f"Boosting diverged. Lower learning_rate={rate}.")
        self._gains.append(gains.astype(np.float32))
        self.n_trees += n_grown

    def _make_grower(self, n_threads: int) -> Struct:
        settings, total_weight = self.settings, float(np.ceil(self._weights).sum())
        n_rows, weights = int(np.count_nonzero(self._weights)), self._weights
        if self._has_log_link:  # each tree writes its hessians there, rounded up
            total_weight, weights = get_max_total_weight(n_rows) + n_rows, np.empty(len(weights))
        mean_weight, min_rows = total_weight / n_rows, settings.min_samples_leaf
        return make_grower(
            self.binned,
            settings,
            weights,
            total_weight,
            is_cart=False,
            uses_all_rows=settings.subsample == 1 and bool(self._weights.all()),
            n_threads=n_threads,
            min_leaf_weight=min_rows * mean_weight if min_rows > 1 else 1,
            l2=settings.l2_regularization * mean_weight,
        )

    def _make_state(self, max_nodes: int) -> Struct:
        """Return the `state` argument of `grow_boosted_trees` and of the losses."""
        settings, n_rows, weights = self.settings, self.binned.n_rows, self._weights
        return Struct(
            seed=self.seed,
            first_tree=self._first_tree,
            learning_rate=float(settings.learning_rate),
            subsample=float(settings.subsample),
            has_integer_weights=self._has_log_link or bool((weights == np.rint(weights)).all()),
            loss=LOSSES.index(settings.loss),
            quantile=self._quantile,
            huber_quantile=float(settings.huber_quantile),
            power=float(settings.power),
            y=self._y,
            sample_weight=weights,
            max_total_weight=get_max_total_weight(int(np.count_nonzero(weights))),
            residuals=self._residuals,
            gradients=self._residuals if settings.loss == "squared_error" else np.empty(n_rows),
            scratch_values=np.empty(n_rows),
            scratch_weights=np.empty(n_rows),
            n_valid=len(self._valid_y),
            valid_codes=self._valid_codes,
            valid_rows=np.arange(len(self._valid_y), dtype=np.uint32),
            valid_y=self._valid_y,
            valid_weights=self._valid_weights,
            valid_predictions=self._valid_predictions,
            valid_huber_delta=self._huber_delta,
            best=self._best,
            best_predictions=self._best_predictions,
            nodes=np.empty(NODES_PER_CALL + max_nodes, np.int64),
            node_counts=np.empty(_MAX_TREES_PER_CALL, np.int64),
            losses=np.empty(_MAX_TREES_PER_CALL),
            gains=np.empty((_MAX_TREES_PER_CALL, self.binned.n_features)),
        )


def fit_proxy_booster(
    X: np.ndarray,
    y: np.ndarray,
    sample_weight: np.ndarray | None,
    settings: BoostingSettings,
    *,
    n_trees: int,
    max_bins: int = 256,
    seed: int = 0,
    validation: Validation | None = None,
    should_stop: Callable[[], bool] | None = None,
) -> Booster:
    """Fit a small, untuned boosted model in one call, as a cheap proxy for a tuned one.

    Parameters
    ----------
    X : ndarray of shape (n_samples, n_features)
        Numeric values, with NaN for missing ones.
    y : ndarray of shape (n_samples,)
        The targets.
    sample_weight : ndarray of shape (n_samples,) or None
        Non-negative weights.
    settings : BoostingSettings
        The hyperparameters.
    n_trees : int
        The number of trees to grow.
    max_bins : int, default=256
        As in `bin_table`.
    seed : int, default=0
        As in `Booster`.
    validation : tuple of (X, y, weights or None), default=None
        As in `Booster`.
    should_stop : callable, default=None
        As in `Booster.grow`.

    Returns
    -------
    Booster
        The fitted booster.
    """
    booster = Booster(bin_table(X, max_bins), y, sample_weight, settings, seed, validation)
    booster.grow(n_trees, should_stop=should_stop)
    return booster
