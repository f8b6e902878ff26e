"""The validated hyperparameters of a tree, a forest and a boosted model."""

from dataclasses import dataclass

from cookoff import argument_checks as checks
from cookoff.trees.losses import LOSSES


@dataclass(frozen=True, kw_only=True)
class TreeSettings:
    """The hyperparameters that shape one tree.

    Parameters
    ----------
    max_depth : int or None, default=None
        The maximum depth. None is unlimited.
    min_samples_leaf : int, default=1
        The minimum number of rows in a leaf.
    min_samples_split : int, default=2
        The minimum number of rows in a node that is split.
    max_features : float, default=1.0
        The fraction of the tree's columns that each node tries.
    max_features_per_tree : float, default=1.0
        The fraction of the columns that each tree samples.
    near_root : bool, default=False
        Try all columns in every node. Large nodes then only prefer the `max_features` fraction.
    splitter : {"best", "random"}, default="best"
        "random" tries one random threshold per column.
    penalty : {"multiplicative", "additive"}, default="multiplicative"
        How the two penalties combine with a split's gain.
    lambda_alpha : float, default=0.0
        The penalty on a split's depth.
    lambda_beta : float, default=0.0
        The penalty on a split's imbalance.
    min_gain : float or None, default=None
        The fraction of the target's variance that a split's depth-penalized gain must exceed.
    directions : tuple of int, default=()
        Empty, or one monotonic constraint per column: 1 increasing, -1 decreasing, 0 none.
    """

    max_depth: int | None = None
    min_samples_leaf: int = 1
    min_samples_split: int = 2
    max_features: float = 1.0
    max_features_per_tree: float = 1.0
    near_root: bool = False
    splitter: str = "best"
    penalty: str = "multiplicative"
    lambda_alpha: float = 0.0
    lambda_beta: float = 0.0
    min_gain: float | None = None
    directions: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.max_depth is not None:
            checks.check_count("max_depth", self.max_depth)
        checks.check_count("min_samples_leaf", self.min_samples_leaf)
        checks.check_count("min_samples_split", self.min_samples_split, 2)
        checks.check_fraction("max_features", self.max_features)
        checks.check_fraction("max_features_per_tree", self.max_features_per_tree)
        checks.check_choice("splitter", self.splitter, ("best", "random"))
        checks.check_choice("penalty", self.penalty, ("multiplicative", "additive"))
        checks.check_nonnegative("lambda_alpha", self.lambda_alpha)
        checks.check_nonnegative("lambda_beta", self.lambda_beta)
        if self.min_gain is not None:
            checks.check_nonnegative("min_gain", self.min_gain)


@dataclass(frozen=True, kw_only=True)
class ForestSettings(TreeSettings):
    """The hyperparameters of a forest: those of `TreeSettings`, and the following.

    Parameters
    ----------
    lambda_beta : float, default=0.1
        The penalty on a split's imbalance.
    bootstrap : bool, default=True
        Sample each tree's rows with replacement.
    max_samples : float, default=1.0
        The number of draws per tree, as a fraction of the rows. Without `bootstrap`, the
        probability with which each row is sampled.
    adapt_alpha_to_variance : bool, default=False
        Raise `lambda_alpha` in nodes whose targets have a low variance.
    adapt_beta_to_skew : bool, default=False
        Lower `lambda_beta` in nodes whose targets are skewed.
    """

    lambda_beta: float = 0.1
    bootstrap: bool = True
    max_samples: float = 1.0
    adapt_alpha_to_variance: bool = False
    adapt_beta_to_skew: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check = checks.check_positive if self.bootstrap else checks.check_fraction
        check("max_samples", self.max_samples)


@dataclass(frozen=True, kw_only=True)
class BoostingSettings(TreeSettings):
    """The hyperparameters of a `Booster`. All are keyword-only.

    Parameters
    ----------
    learning_rate : float, default=0.1
        The factor on each leaf value.
    max_depth : int or None, default=6
        The maximum depth of a tree. None is unlimited.
    min_samples_leaf : int, default=20
        The minimum weight of a leaf, in rows of average weight.
    min_samples_split : int, default=2
        The minimum number of rows in a node that is split.
    l2_regularization : float, default=0.0
        Shrinks a leaf as if it had this many more rows of average weight and zero residual.
    subsample : float, default=1.0
        The fraction of the rows that each tree samples.
    max_features : float, default=1.0
        The fraction of the tree's columns that each node tries.
    max_features_per_tree : float, default=1.0
        The fraction of the columns that each tree samples.
    near_root : bool, default=False
        Try all columns in every node. Large nodes then only prefer the `max_features` fraction.
    splitter : {"best", "random"}, default="best"
        "random" tries one random threshold per column.
    loss : str, default="squared_error"
        "squared_error", "absolute_error", "huber", "quantile" or "tweedie". With "tweedie", the
        trees predict the log of the mean.
    quantile : float, default=0.5
        The level of the quantile loss.
    huber_quantile : float, default=0.9
        The quantile of the absolute residuals at which the Huber loss becomes linear.
    power : float, default=1.5
        The power of the Tweedie loss, from 1 (Poisson) to 2 (gamma).
    penalty : {"multiplicative", "additive"}, default="multiplicative"
        How the two penalties combine with a split's gain.
    lambda_alpha : float, default=0.0
        The penalty on a split's depth.
    lambda_beta : float, default=0.0
        The penalty on a split's imbalance.
    min_gain : float or None, default=None
        The fraction of the gradients' variance that a split's depth-penalized gain must exceed.
    directions : tuple of int, default=()
        Empty, or one monotonic constraint per column: 1 increasing, -1 decreasing, 0 none.

    Examples
    --------
    >>> from cookoff.trees.settings import BoostingSettings
    >>> BoostingSettings(loss="quantile", quantile=0.9).max_depth
    6
    """

    learning_rate: float = 0.1
    max_depth: int | None = 6
    min_samples_leaf: int = 20
    l2_regularization: float = 0.0
    subsample: float = 1.0
    loss: str = "squared_error"
    quantile: float = 0.5
    huber_quantile: float = 0.9
    power: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_positive("learning_rate", self.learning_rate)
        checks.check_nonnegative("l2_regularization", self.l2_regularization)
        checks.check_fraction("subsample", self.subsample)
        checks.check_choice("loss", self.loss, LOSSES)
        checks.check_quantile_level("quantile", self.quantile)
        checks.check_fraction("huber_quantile", self.huber_quantile)
        checks.check_between("power", self.power, 1, 2)
