"""The chef tree and the chef forest, whose splits are penalized for depth and imbalance."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from cookoff.argument_checks import check_choice, check_positive
from cookoff.trees.binning import BinnedTable, bin_table
from cookoff.trees.diagnostics import Tree
from cookoff.trees.ensemble import TreeEnsemble
from cookoff.trees.estimator import Samples, TreeRegressor
from cookoff.trees.forest import Forest, GrownTree
from cookoff.trees.nodes import unpack_nodes
from cookoff.trees.settings import ForestSettings

ADAPTATIONS = ("alpha_by_variance", "beta_by_skew", "beta_by_importance", "gain_by_importance")
_MIN_FEATURE_FACTOR = 0.25  # so that no column is excluded
_N_PROXY_TREES = 10
# The fitted attributes that the members of `estimators_` take from their forest.
_SHARED_ATTRIBUTES = ("_schema", "_preprocessor", "n_features_in_", "feature_names_in_")


class _Cache:
    """Holds a lazily built value, without changing the estimator's attributes or its pickle."""

    value: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()


class ChefDecisionTreeRegressor(TreeRegressor):
    """A regression tree whose splits are penalized for depth and imbalance.

    With `lambda_alpha=0` and `lambda_beta=0`, it is CART.

    Parameters
    ----------
    max_depth : int, default=None
        The maximum depth of a tree. None is unlimited.
    min_samples_split : int or float, default=2
        The minimum number, or fraction, of rows in a node that is split.
    min_samples_leaf : int or float, default=1
        The minimum number, or fraction, of distinct rows in a leaf.
    max_features : int, float, {"near_root", "auto", "sqrt", "log2"} or None, default=None
        The number, or fraction, of the columns that each node tries. None is all. See
        `ChefRandomForestRegressor` for "near_root" and "auto".
    lambda_alpha : float, default=0.0
        The penalty on a split's depth. Larger values give a shallower tree.
    lambda_beta : float, default=0.1
        The penalty on a split's imbalance. Larger values give more even splits.
    penalty : {"multiplicative", "additive"}, default="multiplicative"
        Whether the gain is multiplied by the exponentials of the negated penalties, or the
        penalties are subtracted from it.
    min_gain : float, default=None
        A split is made only if its depth-penalized gain, as a fraction of the variance that the
        tree is fitted to, exceeds this. None derives the threshold from `lambda_alpha`.
    splitter : {"best", "random"}, default="best"
        "random" tries one random threshold per column.
    max_bins : int or None, default=None
        The maximum number of bins per column. None searches every threshold.
    monotonic_cst : array-like of shape (n_features,) or dict, default=None
        A monotonic constraint for each column, or by column name: 1 increasing, -1 decreasing,
        0 none.
    random_state : int, RandomState, Generator or None, default=None
        Seeds all sampling. NumPy's global generator is never used.

    Attributes
    ----------
    tree_ : Tree
        The nodes, with the attribute names of scikit-learn's `tree_`.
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
    >>> from cookoff import ChefDecisionTreeRegressor
    >>> tree = ChefDecisionTreeRegressor().fit([[0], [1], [2], [3]], [1, 1, 5, 5])
    >>> tree.predict([[0.5], [2.5]])
    array([1., 5.])
    >>> tree.get_n_leaves()
    2
    """

    def __init__(
        self,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        max_features: float | str | None = None,
        lambda_alpha: float = 0.0,
        lambda_beta: float = 0.1,
        penalty: str = "multiplicative",
        min_gain: float | None = None,
        splitter: str = "best",
        max_bins: int | None = None,
        monotonic_cst: Any = None,
        random_state: Any = None,
    ) -> None:
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.lambda_alpha = lambda_alpha
        self.lambda_beta = lambda_beta
        self.penalty = penalty
        self.min_gain = min_gain
        self.splitter = splitter
        self.max_bins = max_bins
        self.monotonic_cst = monotonic_cst
        self.random_state = random_state

    @property
    def tree_(self) -> Tree:
        """The nodes, with the attribute names of scikit-learn's `tree_`."""
        check_is_fitted(self)
        if self._tree.value is None and self._leaf_statistics is not None:
            self._tree.value = Tree(self.ensemble_, self._leaf_statistics)
        return self._tree.value

    def apply(self, X: Any) -> np.ndarray:
        """Find the leaf that each row reaches.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            Rows with the columns seen in `fit`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Node indices into the arrays of `tree_`.
        """
        return super().apply(X)[:, 0]

    def get_depth(self) -> int:
        """Return the depth of the tree.

        Returns
        -------
        int
            The largest number of splits between the root and a leaf.
        """
        return self.tree_.max_depth

    def get_n_leaves(self) -> int:
        """Return the number of leaves.

        Returns
        -------
        int
            The number of leaves.
        """
        return self.tree_.n_leaves

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        samples = self._encode_categories(self._prepare_samples(X, y, sample_weight))
        settings = ForestSettings(bootstrap=False, **self._resolve_tree_params(samples))
        forest = Forest(
            bin_table(samples.X, self.max_bins),
            *samples[1:],
            settings,
            self._seed,
            store_statistics=True,
            store_margins=self.max_bins is None,
        )
        forest.grow(1)
        tree = _build_ensemble(forest, samples.X).select_trees(0, 1, self._y_offset, self._y_scale)
        self._set_tree(tree.clip_predictions(self._target_range), forest.trees[0])

    def _set_tree(self, ensemble: TreeEnsemble, tree: GrownTree) -> None:
        self.ensemble_, self._tree = ensemble, _Cache()
        self._gains, self._leaf_statistics = tree.gains, tree.leaf_statistics


class ChefRandomForestRegressor(TreeRegressor):
    """A random forest whose splits are penalized for depth and imbalance.

    It takes missing values, and DataFrames with text, categorical and date columns.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    max_depth : int, default=None
        The maximum depth of a tree. None is unlimited.
    min_samples_split : int or float, default=2
        The minimum number, or fraction, of rows in a node that is split.
    min_samples_leaf : int or float, default=1
        The minimum number, or fraction, of distinct rows in a leaf.
    max_features : int, float, {"near_root", "auto", "sqrt", "log2"} or None, default="near_root"
        The number, or fraction, of the columns that each node tries. "auto" is two thirds,
        rounded up. With "near_root", every node tries every column, large nodes prefer a random
        half, and bins are finer near a column's extremes. scikit-learn's default is 1.0.
    bootstrap : bool, default=True
        Sample each tree's rows with replacement, with probabilities proportional to the weights.
    max_samples : int or float, default=None
        The number of draws per tree, or that number as a fraction of the rows. None is 1.0.
        Requires `bootstrap`.
    oob_score : bool or callable, default=False
        Score the out-of-bag predictions, by R² or by `oob_score(y_true, y_pred)`. Requires
        `bootstrap`.
    lambda_alpha : float, list of float or callable, default=0.0
        The penalty on a split's depth. Larger values give shallower trees. A list is interpolated
        over the trees, and a callable takes the progress from 0 to 1.
    lambda_beta : float, list of float or callable, default=0.1
        The penalty on a split's imbalance. Larger values give more even splits. It takes the same
        schedules as `lambda_alpha`.
    penalty : {"multiplicative", "additive"}, default="multiplicative"
        Whether the gain is multiplied by the exponentials of the negated penalties, or the
        penalties are subtracted from it.
    min_gain : float, default=None
        A split is made only if its depth-penalized gain, as a fraction of the variance that the
        tree is fitted to, exceeds this. None derives the threshold from `lambda_alpha`.
    splitter : {"best", "random"}, default="best"
        "random" tries one random threshold per column.
    max_bins : int or None, default=512
        The maximum number of bins per column. None searches every threshold.
    monotonic_cst : array-like of shape (n_features,) or dict, default=None
        A monotonic constraint for each column, or by column name: 1 increasing, -1 decreasing,
        0 none.
    adaptive : str or list of str, default=None
        Penalties that vary by node or by column: any of "alpha_by_variance", "beta_by_skew",
        "beta_by_importance" and "gain_by_importance".
    importances : array-like of shape (n_features,), default=None
        The column importances for "beta_by_importance" and "gain_by_importance". None estimates
        them with a forest of 10 trees.
    warm_start : bool, default=False
        Add trees to the previous fit.
    n_jobs : int, default=None
        The number of threads. None is 1, and -1 is all cores. The model does not depend on it.
    verbose : int, default=0
        If not 0, show a progress bar on standard error.
    random_state : int, RandomState, Generator or None, default=None
        Seeds all sampling. NumPy's global generator is never used.

    Attributes
    ----------
    estimators_ : list of ChefDecisionTreeRegressor
        The trees, as fitted estimators that share the forest's memory.
    oob_score_ : float
        With `oob_score`, the score of the out-of-bag predictions.
    oob_prediction_ : ndarray of shape (n_samples,)
        With `oob_score`, each row's out-of-bag prediction; NaN if it is in every tree's sample.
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
    >>> from cookoff import ChefRandomForestRegressor
    >>> X, y = make_friedman1(500, random_state=0)
    >>> forest = ChefRandomForestRegressor(50, oob_score=True, random_state=0).fit(X, y)
    >>> forest.oob_score_ > 0.75
    True
    """

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        max_features: float | str | None = "near_root",
        bootstrap: bool = True,
        max_samples: float | None = None,
        oob_score: Any = False,
        lambda_alpha: Any = 0.0,
        lambda_beta: Any = 0.1,
        penalty: str = "multiplicative",
        min_gain: float | None = None,
        splitter: str = "best",
        max_bins: int | None = 512,
        monotonic_cst: Any = None,
        adaptive: Any = None,
        importances: Any = None,
        warm_start: bool = False,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.bootstrap = bootstrap
        self.max_samples = max_samples
        self.oob_score = oob_score
        self.lambda_alpha = lambda_alpha
        self.lambda_beta = lambda_beta
        self.penalty = penalty
        self.min_gain = min_gain
        self.splitter = splitter
        self.max_bins = max_bins
        self.monotonic_cst = monotonic_cst
        self.adaptive = adaptive
        self.importances = importances
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    @property
    def estimators_(self) -> list[ChefDecisionTreeRegressor]:
        """The trees, as fitted estimators that share the forest's memory."""
        check_is_fitted(self)
        if self._estimators.value is None:
            self._estimators.value = list(map(self._make_estimator, range(len(self._trees))))
        return self._estimators.value

    def _make_estimator(self, index: int) -> ChefDecisionTreeRegressor:
        estimator = ChefDecisionTreeRegressor()
        for name in [*vars(estimator), *_SHARED_ATTRIBUTES]:
            if hasattr(self, name):
                setattr(estimator, name, getattr(self, name))
        tree = self.ensemble_.select_trees(index, index + 1, self._y_offset, self._y_scale)
        estimator._set_tree(tree.clip_predictions(self.ensemble_.bounds), self._trees[index])
        return estimator

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        n_existing = self._count_existing_trees()
        samples = self._encode_categories(self._prepare_samples(X, y, sample_weight))
        forest, n_new = self._make_forest(samples, n_existing), self.n_estimators - n_existing
        with self._track_progress("Growing trees", n_new) as update:
            forest.grow(n_new, n_threads=self._n_threads, on_tree=lambda: update(forest.n_trees))
        if n_new == 0 and not self.oob_score:
            warnings.warn("A warm start with the same n_estimators adds no tree.", stacklevel=3)

        parts = [self.ensemble_] if n_existing else []
        if n_new:
            parts.append(_build_ensemble(forest, samples.X))
        scale = self._y_scale / self.n_estimators
        ensemble = TreeEnsemble.concatenate(parts, self._y_offset, scale)
        self.ensemble_ = ensemble.clip_predictions(self._target_range)
        # Only gains and leaf statistics are needed, since `ensemble_` holds the nodes.
        trees = [tree._replace(nodes=np.empty(0), margins=None) for tree in forest.trees]
        self._trees: list[GrownTree] = self._trees + trees if n_existing else trees
        self._gains = np.sum([tree.gains / (tree.gains.sum() or 1) for tree in self._trees], 0)
        self._estimators = _Cache()
        self._score_out_of_bag(forest, samples, n_existing)

    def _make_forest(self, samples: Samples, n_existing: int) -> Forest:
        adaptations = _parse_adaptations(self.adaptive)
        params = self._resolve_tree_params(samples)
        schedules = {
            name: params.pop(name)
            for name in ("lambda_alpha", "lambda_beta")
            if callable(params[name]) or isinstance(params[name], list | tuple | np.ndarray)
        }
        settings = ForestSettings(
            bootstrap=bool(self.bootstrap),
            max_samples=self._resolve_max_samples(int(np.count_nonzero(samples.weights))),
            adapt_alpha_to_variance="alpha_by_variance" in adaptations,
            adapt_beta_to_skew="beta_by_skew" in adaptations,
            **params,
        )
        binned = bin_table(
            samples.X, self.max_bins, fine_tails=settings.near_root, n_threads=self._n_threads
        )
        factors = None
        if adaptations & {"beta_by_importance", "gain_by_importance"}:
            factors = _compute_feature_factors(self._get_importances(binned, samples), adaptations)
        elif self.importances is not None:
            raise ValueError(
                "importances has no effect unless adaptive contains 'gain_by_importance' or "
                "'beta_by_importance'."
            )
        return Forest(
            binned,
            *samples[1:],
            settings,
            self._seed,
            out_of_bag=bool(self.oob_score),
            store_statistics=True,
            store_margins=self.max_bins is None,
            feature_factors=factors,
            schedule=_make_schedule(settings, schedules, self.n_estimators) if schedules else None,
            first_tree=n_existing,
        )

    def _resolve_max_samples(self, n_rows: int) -> float:
        """Return `max_samples` as a fraction of `n_rows`."""
        if not self.bootstrap and (self.max_samples is not None or self.oob_score):
            raise ValueError("max_samples and oob_score need bootstrap=True.")
        if self.max_samples is None:
            return 1.0
        check_positive("max_samples", self.max_samples)
        return self.max_samples / (n_rows if isinstance(self.max_samples, Integral) else 1)

    def _get_importances(self, binned: BinnedTable, samples: Samples) -> np.ndarray:
        """Return one importance per encoded feature: the user's, or those of a proxy forest."""
        if self.importances is None:
            settings = ForestSettings(min_samples_leaf=5, max_features=0.5)
            proxy = Forest(binned, *samples[1:], settings, self._seed + 1, out_of_bag=False)
            proxy.grow(_N_PROXY_TREES, n_threads=self._n_threads)
            return np.sum([tree.gains for tree in proxy.trees], axis=0)
        values, n_columns = np.asarray(self.importances, np.float64), self.n_features_in_
        if values.shape != (n_columns,) or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(
                f"importances must be {n_columns} finite, non-negative numbers, one for each "
                f"column, got {self.importances!r}."
            )
        return values[self._get_source_columns()]

    def _score_out_of_bag(self, forest: Forest, samples: Samples, n_existing: int) -> None:
        self.__dict__.pop("oob_score_", None)
        self.__dict__.pop("oob_prediction_", None)
        if not self.oob_score:
            return
        sums, counts = np.nan_to_num(forest.oob_predictions) * forest.oob_counts, forest.oob_counts
        for index in range(n_existing):
            rows = forest.find_oob_rows(index)
            sums[rows] += self.ensemble_.select_trees(index, index + 1).predict(samples.X[rows])
            counts[rows] += 1
        if not counts.all():
            warnings.warn(
                f"{np.sum(counts == 0)} rows were in every tree's sample, so their oob_prediction_ "
                "is NaN and oob_score_ excludes them. Use more trees.",
                stacklevel=4,
            )
        scaled = np.array([samples.y, sums / np.where(counts, counts, np.nan)])
        y, self.oob_prediction_ = (self._y_offset + self._y_scale * scaled).clip(
            *self._target_range
        )
        mask = (counts > 0) & (samples.weights > 0)
        y_true, y_pred = y[mask], self.oob_prediction_[mask]
        if not mask.any():
            self.oob_score_ = np.nan
        elif callable(self.oob_score):
            self.oob_score_ = self.oob_score(y_true, y_pred)
        else:
            self.oob_score_ = r2_score(y_true, y_pred, sample_weight=samples.weights[mask])


def _parse_adaptations(adaptive: Any) -> set[str]:
    names = adaptive if isinstance(adaptive, list | tuple | set | frozenset) else [adaptive]
    for name in names:
        check_choice("adaptive", name, (*ADAPTATIONS, None))
    return set(names) - {None}


def _compute_feature_factors(
    importances: np.ndarray, adaptations: set[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors on each column's gain and on its `lambda_beta`."""
    ones = np.ones(len(importances))
    relative = importances / importances.max() if importances.any() else ones
    gain_factors = relative**0.25 if "gain_by_importance" in adaptations else ones
    beta_factors = 1 - relative if "beta_by_importance" in adaptations else ones
    return gain_factors.clip(_MIN_FEATURE_FACTOR), beta_factors.clip(_MIN_FEATURE_FACTOR)


def _make_schedule(
    settings: ForestSettings, schedules: dict[str, Any], n_trees: int
) -> Callable[[int], ForestSettings]:
    """Return a function from a tree's index to its settings.

    Each of `schedules` is a function of the progress from 0 to 1, or a list to interpolate.
    """

    def get_settings(tree: int) -> ForestSettings:
        progress = tree / max(n_trees - 1, 1)
        values: dict[str, Any] = {}
        for name, schedule in schedules.items():
            if callable(schedule):
                values[name] = schedule(progress)
            elif np.ndim(schedule) != 1 or len(schedule) == 0:
                raise ValueError(f"A schedule for {name} must list numbers, got {schedule!r}.")
            else:
                values[name] = np.interp(progress, np.linspace(0, 1, len(schedule)), schedule)
        return replace(settings, **values)

    return get_settings


def _build_ensemble(forest: Forest, X: np.ndarray) -> TreeEnsemble:
    """With one bin per value, move each threshold midway between its node's nearest values."""
    if forest.trees[0].margins is None:
        return forest.ensemble()
    ensemble = TreeEnsemble.from_trees([tree.nodes for tree in forest.trees], forest.binned.bins)
    fields, thresholds = unpack_nodes(ensemble.nodes, X.shape[1]), ensemble.get_split_thresholds()
    is_split = ~fields.is_leaf
    margins = np.concatenate([tree.margins for tree in forest.trees])[is_split].astype(np.int64)
    codes = ensemble.bins.starts[fields.feature[is_split]]
    codes = (codes + fields.last_left[is_split] - (margins - 1) // 2)[margins > 1]
    values = np.empty(len(ensemble.bins.thresholds))
    values[forest.binned.by_row[:, :-1] + ensemble.bins.starts[:-1]] = X
    low, high = values[codes], values[codes + margins[margins > 1]]
    with np.errstate(invalid="ignore"):
        midpoints = low / 2 + high / 2
    thresholds[margins > 1] = np.where(midpoints < high, midpoints, low)
    return TreeEnsemble.from_thresholds([ensemble], thresholds, 0.0, 1.0)
