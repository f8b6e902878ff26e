"""Inspect fitted trees: their nodes, and the distributions of depth, size and imbalance."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes

from cookoff.argument_checks import check_choice
from cookoff.trees.ensemble import TreeEnsemble
from cookoff.trees.nodes import unpack_nodes

# scikit-learn's markers for the children of a leaf, and for its feature and threshold.
_LEAF, _UNDEFINED = -1, -2
_LABELS = {
    "leaf_depth": "Depth of a leaf",
    "node_size": "Rows in a node (weighted)",
    "split_imbalance": "Imbalance of a split, |left − right| / (left + right)",
}
_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}
_BATCH_ROWS = 4096


class Tree:
    """One fitted tree as arrays over its nodes, with the names of scikit-learn's `tree_`.

    Node 0 is the root. Only leaf statistics are stored, so those of the other nodes are rebuilt
    from them, to seven digits.

    Parameters
    ----------
    tree : TreeEnsemble
        An ensemble of one tree.
    leaf_statistics : ndarray of shape (n_leaves, 3)
        Each leaf's row count, weight and variance.

    Attributes
    ----------
    node_count, n_leaves, max_depth, n_features, n_outputs : int
        The dimensions of the tree.
    children_left, children_right : ndarray of shape (node_count,)
        Node indices, or -1 for a leaf.
    feature : ndarray of shape (node_count,)
        An index into the estimator's `encoded_feature_names_`, or -2 for a leaf.
    threshold : ndarray of shape (node_count,)
        A row goes left if its value is at most this. It is -inf if only missing values go left.
    missing_go_to_left : ndarray of shape (node_count,)
        1 where missing values go left.
    n_node_samples, weighted_n_node_samples : ndarray of shape (node_count,)
        The number of distinct training rows in each node, and their weight.
    value : ndarray of shape (node_count, 1, 1)
        Each node's mean target.
    impurity : ndarray of shape (node_count,)
        The variance of each node's targets.
    """

    def __init__(self, tree: TreeEnsemble, leaf_statistics: np.ndarray) -> None:
        fields, roots = unpack_nodes(tree.nodes, tree.n_features), np.zeros(1, np.int64)
        is_leaf, (left, right) = fields.is_leaf, _get_children(tree)
        self.children_left, self.children_right = left, right
        self.node_count, self.n_leaves = len(left), int(is_leaf.sum())
        self.n_features, self.n_outputs = tree.n_features, 1
        self.max_depth = sum(1 for _ in _iter_by_depth(left, right, roots)) - 1
        self.feature = np.where(is_leaf, _UNDEFINED, fields.feature)
        self.threshold = np.full(len(left), float(_UNDEFINED))
        self.threshold[~is_leaf] = np.fmax(tree.get_split_thresholds(), -np.inf)
        self.missing_go_to_left = (~is_leaf & (fields.missing_right == 0)).astype(np.uint8)

        counts, weights, variances = leaf_statistics.T.astype(np.float64)
        means = fields.value[is_leaf]
        self.n_node_samples = _sum_subtrees(left, right, roots, counts.astype(np.int64))
        total, first, second = (
            _sum_subtrees(left, right, roots, weights * moment)
            for moment in (1.0, means, variances + means**2)
        )
        with np.errstate(invalid="ignore"):  # a weight may have underflowed in float32
            value, impurity = first / total, np.maximum(second / total - (first / total) ** 2, 0)
        value[is_leaf], impurity[is_leaf] = means, variances
        self.weighted_n_node_samples = total
        self.value = (tree.offset + tree.scale * value).clip(*tree.bounds).reshape(-1, 1, 1)
        self.impurity = impurity * tree.scale * tree.scale


def shape_distributions(model: Any, X: Any = None) -> dict[str, np.ndarray]:
    """Measure the depth of each leaf, the size of each node and the imbalance of each split.

    Parameters
    ----------
    model : estimator or TreeEnsemble
        A fitted tree or forest of cookoff or scikit-learn, a `BoostedTreesRegressor`, or a
        `TreeEnsemble`.
    X : array-like or DataFrame of shape (n_samples, n_features), default=None
        Rows to count in each node, for the last two kinds of model, which store no node sizes.

    Returns
    -------
    dict of str to ndarray
        "leaf_depth" and, if node sizes are known, "node_size" and "split_imbalance".
    """
    if hasattr(model, "tree_") or hasattr(model, "estimators_"):
        estimators = [model] if hasattr(model, "tree_") else np.ravel(model.estimators_)
        trees = [estimator.tree_ for estimator in estimators]
        starts = np.cumsum([0, *(tree.node_count for tree in trees)])
        offsets = np.repeat(starts[:-1], np.diff(starts))
        left, right, sizes = (
            np.concatenate([getattr(tree, name) for tree in trees])
            for name in ("children_left", "children_right", "weighted_n_node_samples")
        )
        left, right = (np.where(side == _LEAF, _LEAF, side + offsets) for side in (left, right))
        return _measure_shapes(left, right, starts[:-1], sizes)

    ensemble = getattr(model, "ensemble_", model)
    if not isinstance(ensemble, TreeEnsemble):
        raise TypeError(f"model must be a fitted tree, forest or boosted model, got {model!r}.")
    (left, right), roots = _get_children(ensemble), ensemble.tree_starts[:-1]
    if X is None:
        return _measure_shapes(left, right, roots, None)
    counts = np.zeros(len(left))
    for start in range(0, len(X), _BATCH_ROWS):
        leaves = model.apply(X[start : start + _BATCH_ROWS]) + roots
        counts += np.bincount(leaves.ravel(), minlength=len(left))
    sizes = _sum_subtrees(left, right, roots, counts[left == _LEAF])
    return _measure_shapes(left, right, roots, sizes)


def shape_table(model: Any, X: Any = None) -> pl.DataFrame:
    """Summarize the leaf depths, node sizes and split imbalances of a model's trees.

    Parameters
    ----------
    model : estimator or TreeEnsemble
        A fitted tree or forest of cookoff or scikit-learn, a `BoostedTreesRegressor`, or a
        `TreeEnsemble`.
    X : array-like or DataFrame of shape (n_samples, n_features), default=None
        Rows to count in each node, for the last two kinds of model. Without rows, they have only
        "leaf_depth".

    Returns
    -------
    polars.DataFrame
        One row per measure, with the columns `measure`, `count`, `mean`, `min`, `p10`, `median`,
        `p90` and `max`.

    Examples
    --------
    >>> from cookoff import ChefDecisionTreeRegressor, shape_table
    >>> tree = ChefDecisionTreeRegressor().fit([[0], [1], [2], [3]], [0, 1, 10, 100])
    >>> shape_table(tree).select("measure", "max").rows()
    [('leaf_depth', 3.0), ('node_size', 4.0), ('split_imbalance', 0.5)]
    """
    rows = []
    for measure, values in shape_distributions(model, X).items():
        sample = values if len(values) else np.array([np.nan])
        percentiles = np.percentile(sample, list(_PERCENTILES.values())).tolist()
        summary = {"measure": measure, "count": len(values), "mean": float(sample.mean())}
        rows.append(summary | dict(zip(_PERCENTILES, percentiles, strict=True)))
    return pl.DataFrame(rows)


def plot_shapes(
    model: Any,
    measure: str = "leaf_depth",
    *,
    X: Any = None,
    ax: Axes | None = None,
    label: str | None = None,
) -> Axes:
    """Plot the histogram of one measure of a model's trees.

    Parameters
    ----------
    model : estimator or TreeEnsemble
        A fitted tree or forest of cookoff or scikit-learn, a `BoostedTreesRegressor`, or a
        `TreeEnsemble`.
    measure : {"leaf_depth", "node_size", "split_imbalance"}, default="leaf_depth"
        What to plot.
    X : array-like or DataFrame of shape (n_samples, n_features), default=None
        Rows to count in each node. The last two kinds of model need them, except for "leaf_depth".
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on; None creates a figure. Pass the same axes again to compare models.
    label : str, default=None
        The model's name in the legend.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from cookoff import ChefDecisionTreeRegressor, plot_shapes
    >>> tree = ChefDecisionTreeRegressor().fit([[0], [1], [2], [3]], [0, 1, 10, 100])
    >>> plot_shapes(tree, ax=Figure().subplots()).get_xlabel()
    'Depth of a leaf'
    """
    check_choice("measure", measure, tuple(_LABELS))
    values = shape_distributions(model, X).get(measure)
    if values is None:
        raise ValueError(f"This model stores no node sizes. Pass rows as X to plot {measure!r}.")
    if ax is None:
        ax = pyplot.subplots()[1]
    if measure == "leaf_depth":
        edges = np.arange(values.max(initial=0) + 2) - 0.5
    elif measure == "node_size":
        powers = np.floor(np.log2([values.min(initial=1), values.max(initial=1)]))
        edges = 2 ** np.arange(powers[0], powers[1] + 2)
        ax.set_xscale("log")
    else:
        edges = np.linspace(0, 1, 21)
    ax.stairs(np.histogram(values, edges)[0] / max(len(values), 1), edges, label=label, linewidth=2)
    ax.set(xlabel=_LABELS[measure], ylabel="Fraction")
    if label is not None:
        ax.legend()
    return ax


def _measure_shapes(
    left: np.ndarray, right: np.ndarray, roots: np.ndarray, sizes: np.ndarray | None
) -> dict[str, np.ndarray]:
    depths = np.zeros(len(left), np.int64)
    for depth, nodes in enumerate(_iter_by_depth(left, right, roots)):
        depths[nodes] = depth
    distributions = {"leaf_depth": depths[left == _LEAF]}
    if sizes is not None:
        splits = (left != _LEAF) & (sizes > 0)
        left_size, right_size = sizes[left[splits]], sizes[right[splits]]
        distributions["node_size"] = sizes[sizes > 0]
        distributions["split_imbalance"] = abs(left_size - right_size) / (left_size + right_size)
    return distributions


def _get_children(trees: TreeEnsemble) -> tuple[np.ndarray, np.ndarray]:
    fields = unpack_nodes(trees.nodes, trees.n_features)
    left = np.arange(len(trees.nodes)) + fields.child_offset
    return np.where(fields.is_leaf, _LEAF, left), np.where(fields.is_leaf, _LEAF, left + 1)


def _iter_by_depth(left: np.ndarray, right: np.ndarray, roots: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the nodes at each depth, starting with `roots`."""
    nodes = roots
    while len(nodes):
        yield nodes
        splits = nodes[left[nodes] != _LEAF]
        nodes = np.concatenate([left[splits], right[splits]])


def _sum_subtrees(
    left: np.ndarray, right: np.ndarray, roots: np.ndarray, leaf_values: np.ndarray
) -> np.ndarray:
    """Return each node's sum of `leaf_values`, which are in node order, over its subtree."""
    sums = np.zeros(len(left), leaf_values.dtype)
    sums[left == _LEAF] = leaf_values
    for nodes in reversed(list(_iter_by_depth(left, right, roots))):
        splits = nodes[left[nodes] != _LEAF]
        sums[splits] = sums[left[splits]] + sums[right[splits]]
    return sums
