"""A forest that grows incrementally. Tree t depends only on the seed and t, not on the threads."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np

from cookoff.trees.binning import BinnedTable, as_read_only
from cookoff.trees.ensemble import TreeEnsemble
from cookoff.trees.loops import add_binned_predictions, grow_forest_tree
from cookoff.trees.nodes import SCRATCH_SIZE, get_feature_shift
from cookoff.trees.primitives import Struct, wrap_to_int64
from cookoff.trees.settings import ForestSettings
from cookoff.trees.workspace import (
    compute_target_range,
    make_grower,
    rescale_weights,
    resolve_penalties,
    validate_targets,
)

_VALUES_PER_TASK = 50_000  # on a small table, one thread pool task grows several trees


class GrownTree(NamedTuple):
    nodes: np.ndarray
    gains: np.ndarray
    #: Each leaf's row count, weight and variance, in node order.
    leaf_statistics: np.ndarray | None
    #: For each split node, the distance between the nearest codes of its two children.
    margins: np.ndarray | None


class Forest:
    """A random forest on a binned table, with the interface of `Booster`.

    `validation` starts with unbinned rows, which are predicted as the forest grows. With
    `settings.bootstrap`, `weights` are sampling probabilities, as in scikit-learn.
    `feature_factors` multiply each column's gain and its `lambda_beta`. `schedule(t)` returns the
    settings of tree t, of which only the penalties may differ from `settings`. `first_tree` is the
    index of the first tree to grow, for a warm start.
    """

    def __init__(
        self,
        binned: BinnedTable,
        y: np.ndarray,
        weights: np.ndarray | None,
        settings: ForestSettings,
        seed: int,
        validation: tuple[np.ndarray, ...] | None = None,
        *,
        out_of_bag: bool = True,
        store_statistics: bool = False,
        store_margins: bool = False,
        feature_factors: tuple[np.ndarray, np.ndarray] | None = None,
        schedule: Callable[[int], ForestSettings] | None = None,
        first_tree: int = 0,
    ) -> None:
        self._y, self._weights = validate_targets(y, weights, binned.n_rows)
        self._target_range = compute_target_range(self._y, self._weights)
        self.binned, self.settings, self.seed = binned, settings, wrap_to_int64(seed)
        self.trees: list[GrownTree] = []
        self._out_of_bag, self._store_statistics = out_of_bag, store_statistics
        self._feature_factors, self._schedule = feature_factors, schedule
        self._first_tree, self._store_margins = first_tree, store_margins
        self._oob_sums, self._oob_squares = np.zeros(binned.n_rows), np.zeros(binned.n_rows)
        #: For each row, the number of trees for which it is out of bag.
        self.oob_counts = np.zeros(binned.n_rows, np.int64)
        X_valid = np.empty((0, binned.n_features)) if validation is None else validation[0]
        self._valid_codes = binned.bins.encode(X_valid)
        self._valid_sums = np.zeros(len(X_valid))

    @property
    def n_trees(self) -> int:
        return len(self.trees)

    @property
    def oob_predictions(self) -> np.ndarray:
        """Each row's mean out-of-bag prediction; NaN where it has none."""
        means = self._oob_sums / np.where(self.oob_counts > 0, self.oob_counts, np.nan)
        return means.clip(*self._target_range)

    @property
    def oob_variances(self) -> np.ndarray:
        """The variance of each row's out-of-bag predictions; NaN where it has fewer than two."""
        squares = np.maximum(self._oob_squares - self._oob_sums * self.oob_predictions, 0)
        return squares / np.where(self.oob_counts > 1, self.oob_counts - 1, np.nan)

    @property
    def validation_predictions(self) -> np.ndarray:
        means = self._valid_sums * (1 / self.n_trees if self.trees else np.nan)
        return means.clip(*self._target_range)

    def ensemble(self) -> TreeEnsemble:
        """Return the mean of the trees as a predictor. There must be at least one tree."""
        nodes = [tree.nodes for tree in self.trees]
        ensemble = TreeEnsemble.from_trees(nodes, self.binned.bins, 1 / self.n_trees)
        return ensemble.drop_unused_thresholds().clip_predictions(self._target_range)

    def find_oob_rows(self, tree: int) -> np.ndarray:
        """Return the out-of-bag rows of `tree`, by drawing its sample again."""
        grower, state = self._make_structs()
        n_in_bag = grow_forest_tree(grower, state, tree, False)[1]
        return grower.oob_rows[: grower.n_rows - n_in_bag]

    def grow(
        self,
        n_trees_total: int,
        should_stop: Callable[[], bool] | None = None,
        *,
        n_threads: int = 1,
        on_tree: Callable[[], object] | None = None,
    ) -> None:
        """Add trees until there are `n_trees_total` or `should_stop()`, calling `on_tree()`."""
        if should_stop is not None and should_stop():
            return
        valid_rows = np.arange(len(self._valid_sums), dtype=np.uint32)
        layout = Struct(
            n_features=self.binned.n_features,
            shift=get_feature_shift(self.binned.n_features),
            traversal_scratch=np.empty(SCRATCH_SIZE, np.int64),
        )
        codes, valid_codes = as_read_only(self.binned.by_row), as_read_only(self._valid_codes)
        with closing(self._iter_trees(range(self.n_trees, n_trees_total), n_threads)) as trees:
            for tree, oob_rows in trees:
                if len(oob_rows):
                    predictions = np.zeros(self.binned.n_rows)
                    add_binned_predictions(layout, tree.nodes, codes, oob_rows, predictions)
                    self._oob_sums += predictions
                    self._oob_squares += predictions * predictions
                    self.oob_counts[oob_rows] += 1
                if len(valid_rows):
                    sums = self._valid_sums
                    add_binned_predictions(layout, tree.nodes, valid_codes, valid_rows, sums)
                self.trees.append(tree)
                if on_tree is not None:
                    on_tree()
                if should_stop is not None and should_stop():
                    return

    def _iter_trees(self, trees: range, n_threads: int) -> Generator[tuple[GrownTree, np.ndarray]]:
        """Yield each of `trees` with its out-of-bag rows, in order."""
        local = threading.local()

        def grow_batch(batch: range) -> list[tuple[GrownTree, np.ndarray]]:
            if not hasattr(local, "structs"):
                local.structs = self._make_structs()
            return [self._grow_tree(index, *local.structs) for index in batch]

        if n_threads == 1 or len(trees) <= 1:
            for index in trees:
                yield from grow_batch(range(index, index + 1))
            return
        step = max(1, min(_VALUES_PER_TASK // self.binned.by_row.size, len(trees) // n_threads))
        batches = (trees[start : start + step] for start in range(0, len(trees), step))
        pool = ThreadPoolExecutor(n_threads)
        try:
            for results in pool.map(grow_batch, batches):
                yield from results
        finally:
            pool.shutdown(cancel_futures=True)

    def _make_structs(self) -> tuple[Struct, Struct]:
        """Return one thread's `grower` and `state` arguments of `grow_forest_tree`."""
        settings, rescaled = self.settings, rescale_weights(self._weights)
        n_draws = max(1, round(settings.max_samples * np.count_nonzero(rescaled)))
        if settings.bootstrap:
            weights, total_weight, min_weight = np.empty(len(rescaled)), float(n_draws), 1.0
        else:
            weights, total_weight = rescaled, float(np.ceil(rescaled).sum())
            min_weight = np.ceil(rescaled[rescaled > 0].min())
        is_sampled = settings.bootstrap or settings.max_samples != 1
        grower = make_grower(
            self.binned,
            settings,
            weights,
            total_weight,
            is_cart=True,
            uses_all_rows=not is_sampled and bool(rescaled.all()),
            min_leaf_weight=min_weight * settings.min_samples_leaf,
            min_leaf_rows=settings.min_samples_leaf,
            adapts_alpha=settings.adapt_alpha_to_variance,
            adapts_beta=settings.adapt_beta_to_skew,
            feature_factors=self._feature_factors,
        )
        state = Struct(
            y=self._y,
            seed=self.seed,
            n_draws=n_draws if settings.bootstrap else 0,
            subsample=1.0 if settings.bootstrap else float(settings.max_samples),
            is_uniform=bool((rescaled == 1).all()),
            cumulative_weights=np.cumsum(rescaled),
            weight_scale=1.0 if settings.bootstrap else float(self._weights.max() / rescaled.max()),
            nodes=np.empty(grower.max_nodes, np.int64),
            gains=np.empty(self.binned.n_features),
            store_statistics=self._store_statistics,
            statistics=np.empty((grower.max_nodes, 3), np.float32),
        )
        return grower, state

    def _grow_tree(self, index: int, grower: Struct, state: Struct) -> tuple[GrownTree, np.ndarray]:
        index += self._first_tree
        if self._schedule is not None:
            grower.penalties[:] = resolve_penalties(self._schedule(index), is_cart=True)
        state.gains[:] = 0
        n_leaves, n_in_bag = grow_forest_tree(grower, state, index, True)
        nodes = state.nodes[: 2 * n_leaves - 1].copy()
        statistics = _compress(state.statistics[:n_leaves]) if self._store_statistics else None
        margins = grower.margins[: len(nodes)].copy() if self._store_margins else None
        oob_rows = grower.oob_rows[: grower.n_rows - n_in_bag if self._out_of_bag else 0].copy()
        return GrownTree(nodes, state.gains.copy(), statistics, margins), oob_rows


def _compress(statistics: np.ndarray) -> np.ndarray:
    """Return a copy, as uint16 if that is lossless, as it is for a fully grown tree."""
    with np.errstate(invalid="ignore"):
        integers = statistics.astype(np.uint16)
    return integers if (integers == statistics).all() else statistics.copy()
