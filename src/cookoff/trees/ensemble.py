"""Fitted trees as flat arrays, with only what prediction needs."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from cookoff.parallel import map_slices
from cookoff.serialization.component import State, StateReader
from cookoff.trees.binning import Bins, as_matrix
from cookoff.trees.nodes import (
    SCRATCH_SIZE,
    check_code_count,
    get_feature_shift,
    predict_ensemble,
    replace_last_left,
    unpack_nodes,
)
from cookoff.trees.primitives import Struct

_EMPTY = np.empty(0, np.int64)
_UNBOUNDED = (-np.inf, np.inf)


class TreeEnsemble:
    """Predicts `offset + scale * (sum of the trees)`. It is immutable, and so thread-safe.

    Parameters
    ----------
    nodes : ndarray of int64
        The nodes of all trees, in the format of `cookoff.trees.nodes`.
    tree_starts : ndarray of shape (n_trees + 1,)
        Tree t is `nodes[tree_starts[t] : tree_starts[t + 1]]`.
    bins : Bins
        The thresholds to which the splits refer.
    offset, scale : float
        The affine map from the sum of the trees to the prediction.
    bounds : tuple of float, default=(-inf, inf)
        Predictions are clipped to these, since rounding can put a mean outside its targets' range.

    Attributes
    ----------
    n_features : int
        The number of input columns.
    n_trees : int
        The number of trees.
    """

    type_name: ClassVar[str] = "trees"

    def __init__(
        self,
        nodes: np.ndarray,
        tree_starts: np.ndarray,
        bins: Bins,
        offset: float,
        scale: float,
        bounds: tuple[float, float] = _UNBOUNDED,
    ) -> None:
        self.nodes, self.tree_starts, self.bins = nodes, tree_starts, bins
        self.offset, self.scale = float(offset), float(scale)
        self.bounds = float(bounds[0]), float(bounds[1])
        self.n_features, self.n_trees = bins.n_features, len(tree_starts) - 1
        self._struct = Struct(
            nodes=nodes,
            tree_starts=tree_starts,
            n_trees=self.n_trees,
            thresholds=bins.thresholds,
            threshold_starts=bins.starts,
            shift=get_feature_shift(self.n_features),
            offset=self.offset,
            scale=self.scale,
            lower_bound=self.bounds[0],
            upper_bound=self.bounds[1],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        trees = self.nodes, self.tree_starts, self.bins
        return type(self), (*trees, self.offset, self.scale, self.bounds)

    def predict(self, X: np.ndarray, n_threads: int = 1) -> np.ndarray:
        """Predict each row.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)
            Raw values, with NaN for missing ones.
        n_threads : int, default=1
            The number of threads. The result does not depend on it.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions.
        """
        X = as_matrix(X, self.n_features)
        if n_threads == 1 or len(X) == 0:
            return self._traverse(X, _EMPTY)
        step = -(-len(X) // n_threads)
        blocks = map_slices(lambda rows: self.predict(X[rows]), len(X), step, n_threads)
        return np.concatenate(blocks)

    def apply(self, X: np.ndarray) -> np.ndarray:
        """Find the leaf that each row reaches in each tree.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)
            Raw values, with NaN for missing ones.

        Returns
        -------
        ndarray of shape (n_samples, n_trees)
            Node indices, relative to each tree's root.
        """
        X = as_matrix(X, self.n_features)
        leaves = np.empty((len(X), self.n_trees), np.int64)
        self._traverse(X, leaves.reshape(-1))
        return leaves - self.tree_starts[:-1]

    def _traverse(self, X: np.ndarray, leaves: np.ndarray) -> np.ndarray:
        predictions = np.zeros(len(X))
        predict_ensemble(self._struct, X, np.empty(SCRATCH_SIZE, np.int64), predictions, leaves)
        return predictions

    @classmethod
    def from_trees(cls, trees: Sequence[np.ndarray], bins: Bins, scale: float = 1.0) -> Self:
        """Join the node arrays `trees`, which all refer to `bins`."""
        starts = np.cumsum([0, *map(len, trees)], dtype=np.int64)
        return cls(np.concatenate([_EMPTY, *trees]), starts, bins, 0.0, scale)

    @classmethod
    def from_thresholds(
        cls, ensembles: Sequence[Self], thresholds: np.ndarray, offset: float, scale: float
    ) -> Self:
        """Join the trees of `ensembles`, on new bins built from one of `thresholds` per split."""
        n_features = ensembles[0].n_features
        nodes = np.concatenate([ensemble.nodes for ensemble in ensembles])
        sizes = np.concatenate([[0], *(np.diff(ensemble.tree_starts) for ensemble in ensembles)])
        splits = np.flatnonzero(nodes >> get_feature_shift(n_features) < n_features)
        features = nodes[splits] >> get_feature_shift(n_features)
        order = np.lexsort((thresholds, features))
        splits, features, thresholds = splits[order], features[order], thresholds[order]
        is_edge = thresholds < np.inf
        is_edge[1:] &= (thresholds[1:] != thresholds[:-1]) | (features[1:] != features[:-1])
        starts = np.searchsorted(features[is_edge], np.arange(n_features + 1))
        bins = Bins.from_edges(thresholds[is_edge], starts)
        check_code_count(n_features, int(bins.n_codes.max()))
        last_left = np.cumsum(is_edge) - starts[features] + (thresholds == np.inf)
        last_left[np.isnan(thresholds)] = 0
        nodes[splits] = replace_last_left(nodes[splits], last_left, n_features)
        return cls(nodes, np.cumsum(sizes), bins, offset, scale)

    @classmethod
    def concatenate(cls, ensembles: Sequence[Self], offset: float, scale: float) -> Self:
        """Join the trees of `ensembles`, whose bins may differ."""
        if len(ensembles) == 1:
            return ensembles[0].select_trees(0, ensembles[0].n_trees, offset, scale)
        thresholds = np.concatenate([ensemble.get_split_thresholds() for ensemble in ensembles])
        return cls.from_thresholds(ensembles, thresholds, offset, scale)

    def select_trees(self, start: int, stop: int, offset: float = 0.0, scale: float = 1.0) -> Self:
        """Return an unbounded ensemble of the trees `start:stop`, which shares this memory."""
        starts = self.tree_starts[start : stop + 1]
        nodes = self.nodes[starts[0] : starts[-1]]
        return type(self)(nodes, starts - starts[0], self.bins, offset, scale)

    def clip_predictions(self, bounds: tuple[float, float]) -> Self:
        """Return an ensemble of the same trees that predicts within `bounds`."""
        return type(self)(self.nodes, self.tree_starts, self.bins, self.offset, self.scale, bounds)

    def drop_unused_thresholds(self) -> Self:
        """Return an equivalent ensemble, smaller if the thresholds are a large part of its size."""
        thresholds, starts = self.bins.thresholds, self.bins.starts
        if 10 * len(thresholds) < len(self.nodes):
            return self
        fields = unpack_nodes(self.nodes, self.n_features)
        splits = np.flatnonzero(~fields.is_leaf)
        column_starts = starts[fields.feature[splits]]
        indices, is_used = column_starts + fields.last_left[splits], ~(thresholds < np.inf)
        is_used[indices] = True
        new_indices = np.concatenate([[0], np.cumsum(is_used)])
        nodes, last_left = self.nodes.copy(), new_indices[indices] - new_indices[column_starts]
        nodes[splits] = replace_last_left(nodes[splits], last_left, self.n_features)
        bins = Bins(thresholds[is_used], new_indices[starts])
        return type(self)(nodes, self.tree_starts, bins, self.offset, self.scale, self.bounds)

    def get_split_thresholds(self) -> np.ndarray:
        """Return the largest value that goes left in each split; NaN if only missing values do."""
        fields = unpack_nodes(self.nodes, self.n_features)
        features, last_left = fields.feature[~fields.is_leaf], fields.last_left[~fields.is_leaf]
        return self.bins.thresholds[self.bins.starts[features] + last_left]

    def get_state(self) -> State:
        """Return the arrays to store. See `Component`."""
        edges, edge_starts = self.bins.to_edges()
        return {
            "nodes": self.nodes,
            "tree_starts": self.tree_starts,
            "edges": edges,
            "edge_starts": edge_starts,
            "offset_and_scale": np.array([self.offset, self.scale]),
            "bounds": None if self.bounds == _UNBOUNDED else np.array(self.bounds),
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        """Rebuild from untrusted arrays, checking that each traversal stays in bounds and ends."""
        state.require(state.feature_count > 0, "it has no columns")
        nodes = state.read_array("nodes", np.int64, None)
        tree_starts = state.read_offsets("tree_starts", None, len(nodes), min_length=1)
        edges = state.read_array("edges", np.float64, None, within=(-np.inf, state.max_magnitude))
        edge_starts = state.read_offsets("edge_starts", state.feature_count, len(edges), 0)
        descents = np.flatnonzero(edges[1:] <= edges[:-1]) + 1
        state.require(np.isin(descents, edge_starts).all(), "a column's edges do not ascend")
        bins = Bins.from_edges(edges, edge_starts)
        _check_nodes(state, nodes, tree_starts, bins)
        offset, scale = state.read_array("offset_and_scale", np.float64, 2)
        low, high = state.read_array("bounds", np.float64, 2) if state.has("bounds") else _UNBOUNDED
        state.require(low <= high, "its lower bound exceeds its upper bound")
        return cls(nodes, tree_starts, bins, offset, scale, (low, high))


def _check_nodes(state: StateReader, nodes: np.ndarray, starts: np.ndarray, bins: Bins) -> None:
    fields = unpack_nodes(nodes, bins.n_features)
    in_range = (fields.feature >= 0) & (fields.feature <= bins.n_features)
    state.require(in_range.all(), "a node splits on a column that does not exist")
    state.require(np.isfinite(fields.value[fields.is_leaf]).all(), "a leaf's value is not finite")
    splits = np.flatnonzero(~fields.is_leaf)
    has_bin = fields.last_left[splits] < bins.n_codes[fields.feature[splits]]
    state.require(has_bin.all(), "a node splits at a bin that does not exist")
    # Children come after their parent and inside its tree, so every traversal ends at a leaf.
    left = splits + fields.child_offset[splits]
    tree_ends = np.repeat(starts[1:], np.diff(starts))[splits]
    state.require(((left > splits) & (left + 1 < tree_ends)).all(), "a child is outside its tree")
    n_parents = np.bincount(np.concatenate([left, left + 1, starts[:-1]]), None, len(nodes))
    state.require((n_parents == 1).all(), "a node has no parent, or several")
