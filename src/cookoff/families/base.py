"""The `Family` protocol, through which `AutoRegressor` searches a kind of model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from cookoff.model.ensemble import Predictor
from cookoff.objectives.metrics import TrainingLoss
from cookoff.objectives.objective import Capability
from cookoff.objectives.transformers import TargetScaler
from cookoff.search.jobs import JobStoppedError

#: The hyperparameters of one trial. Values must be JSON-serializable.
type Params = dict[str, Any]

_IDENTITY_SCALER = TargetScaler(0.0, 1.0)
_CAPABILITY_ATTRIBUTES = {
    Capability.ANY_LOSS: "trains_on_any_loss",
    Capability.MONOTONE: "can_be_monotone",
    Capability.LEAVE_ONE_OUT: "leaves_one_out",
    Capability.HOMOSCEDASTIC: "assumes_even_noise",
    Capability.BLACK_BOX: "runs_as_given",
}


class Shape(NamedTuple):
    """The size of the feature matrix of one fit.

    Attributes
    ----------
    rows : int
        Number of training rows.
    columns : int
        Number of columns, after the preprocessing that `Family.view` selects.
    validation_rows : int
        Number of rows to predict: those of `Task.X_valid` or `Task.left_out`.
    """

    rows: int
    columns: int
    validation_rows: int


class Cost(NamedTuple):
    """The estimated cost of one fit on one core.

    Attributes
    ----------
    seconds : float
        Run time. The search rescales it by the run times that it measures.
    bytes : float
        Peak memory. A job that exceeds the available memory is not started.
    """

    seconds: float
    bytes: float


@dataclass
class Task:
    """The input of `Family.fit`: the data of one trial on one fold.

    Arrays are float64, C-contiguous and shared between trials, so never write to them. There are
    three cases:

    - `X_valid` is set: train on a fold and predict `X_valid`, which may serve for early stopping.
    - `left_out` is set: train on all rows, and make leave-one-out predictions for those rows.
    - Neither is set: refit the model that `previous_details` describes, and predict nothing.

    Attributes
    ----------
    X : ndarray of shape (n_samples, n_features)
        Training features, preprocessed as `Family.view` selects.
    y : ndarray of shape (n_samples,)
        Standardized training targets.
    weights : ndarray of shape (n_samples,)
        Positive sample weights, with a mean near 1.
    seed : int
        Seed for all randomness in the fit.
    X_valid, y_valid, weights_valid : ndarray or None
        The same for the validation rows of the fold.
    left_out : ndarray of int or None
        Indices into `X` of the rows that need leave-one-out predictions. Set only if
        `Family.scores_itself` is True.
    can_train_on_valid : bool
        Whether the model may include the validation rows, provided that it predicts each of them
        leave-one-out. True only for a family with `Capability.LEAVE_ONE_OUT`.
    loss : {"squared", "quantile", "tweedie"}
        The training loss; always "squared" for a family without `Capability.ANY_LOSS`. With
        "tweedie", `y` is the target divided by its mean, and predictions are on the log scale.
    quantile : float
        The level of the quantile loss.
    power : float
        The power of the Tweedie loss.
    directions : tuple of int
        The monotonic constraint of each column: 1 for increasing, -1 for decreasing, 0 for none.
        Empty if there is no constraint.
    y_original : ndarray of shape (n_samples,)
        Training targets on the original scale.
    target_scaler : TargetScale
        The transform from the original scale to the standardized one.
    min_penalty : float
        Lower bound on the penalty of a ridge regression, per training row.
    seconds : float or None
        Time limit of the fit. If None, the result must not depend on the clock.
    should_stop : callable
        Returns True once `seconds` have passed or the search has ended.
    is_cancelled : callable
        Returns True once the search has ended. Use it in steps that have no partial result.
    previous_details : dict
        `Fit.details` of the trial's previous fit; in a refit, those of its first fold.
    state : object
        `Fit.state` of the trial's previous fit on this fold, or None if it is unavailable.
    get_cached : callable
        `get_cached(key, build)` returns `build()`, computed once for all trials on this `X`.
    n_threads : int
        Number of tasks that `fit_together` may process in parallel.
    """

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    seed: int
    X_valid: np.ndarray | None = None
    y_valid: np.ndarray | None = None
    weights_valid: np.ndarray | None = None
    left_out: np.ndarray | None = None
    can_train_on_valid: bool = False
    loss: TrainingLoss = "squared"
    quantile: float = 0.5
    power: float = 1.5
    directions: tuple[int, ...] = ()
    y_original: np.ndarray = field(default_factory=lambda: np.empty(0))
    target_scaler: TargetScaler = _IDENTITY_SCALER
    min_penalty: float = 0.0
    seconds: float | None = None
    should_stop: Callable[[], bool] = lambda: False
    is_cancelled: Callable[[], bool] = lambda: False
    previous_details: dict[str, Any] = field(default_factory=dict)
    state: Any = None
    get_cached: Callable[[Any, Callable[[], Any]], Any] = lambda key, build: build()
    n_threads: int = 1

    def sample_rows(self, row_count: int) -> np.ndarray:
        """Sample training rows without replacement.

        Parameters
        ----------
        row_count : int
            Maximum size of the sample. A smaller sample is a prefix of a larger one.

        Returns
        -------
        rows : ndarray of int
            Indices into `X`, in an order that `seed` determines.
        """
        return np.random.default_rng(self.seed).permutation(len(self.y))[:row_count]

    def raise_if_stopped(self) -> None:
        """Raise `OutOfTime` if `should_stop()` is True. The job is then stopped, not failed."""
        if self.should_stop():
            raise JobStoppedError


@dataclass
class Fit:
    """The output of `Family.fit`.

    Attributes
    ----------
    predictor : Predictor
        The fitted model, such as a `cookoff.model.linear.LinearPredictor`.
    predictions : ndarray of shape (n_samples,) or (n_samples, n_outputs), or None
        Predictions for `Task.X_valid` or `Task.left_out`; None in a refit.
    details : dict
        A few JSON values, which are written to the journal. If the fit was resumed or stopped
        early, the key "work" holds the fraction of `Family.cost` that it spent.
    state : object
        A picklable state from which the fit at the next rung can resume.
    converged : bool
        Whether a larger resource cannot improve the model. The trial is then not trained further.
    """

    predictor: Predictor
    predictions: np.ndarray | None
    details: dict[str, Any] = field(default_factory=dict)
    state: Any = None
    converged: bool = False


@runtime_checkable
class Family(Protocol):
    """A kind of model: its search space, its rungs, its cost and its fit.

    Pass an instance in `AutoRegressor(families=[...])`. It must be stateless and picklable.

    Attributes
    ----------
    name : str
        Unique name, shown in the leaderboard.
    view : {"tree", "dense"}
        The preprocessing. "tree" target-encodes categories and keeps missing values as NaN.
        "dense" also imputes, one-hot encodes small categories and standardizes.
    scores_itself : bool
        Whether a fit on all rows can make leakage-free predictions for `Task.left_out`.
    prior_share : float
        The fraction of the time that the family gets before it has a weight in the ensemble.
    resource_name : str
        What the resource counts, such as "trees".

    Notes
    -----
    The search applies these preprocessing parameters before `fit`, and chooses their values unless
    `portfolio` or `space` does: `target` (the target transform: "plain", "sqrt" or "log"),
    `formulas` (arithmetic features) and `keys` (categorical crosses). `unskew=False` turns off the
    transform of skewed columns in the "dense" view.

    A family declares optional behavior in `capabilities`, a set of `Capability` members, or by
    setting the corresponding attribute to True:

    - `ANY_LOSS` or `trains_on_any_loss`: it minimizes `Task.loss`.
    - `MONOTONE` or `can_be_monotone`: it obeys `Task.directions`. Other families are excluded from
      a fit with `monotone=`.
    - `LEAVE_ONE_OUT` or `leaves_one_out`: it supports `Task.can_train_on_valid`, and therefore gets
      fewer, larger folds.
    - `HOMOSCEDASTIC` or `assumes_even_noise`: it assumes a constant noise variance, so its first
      trial takes the square root of a skewed target.
    - `BLACK_BOX` or `runs_as_given`: its cost is unknown, and it gets no preprocessing parameters.

    It may also define `fit_together(tasks, params, resource)`, which takes the tasks of all folds
    and returns a list of `Fit`. The search then calls that instead of `fit`.

    Examples
    --------
    >>> from cookoff.families.base import Cost, Family, Fit
    >>> from cookoff.model.linear import LinearPredictor
    >>> from sklearn.linear_model import Lasso
    >>> import cookoff, numpy as np
    >>> class LassoFamily(Family):
    ...     name, view, resource_name = "lasso", "dense", "iterations"
    ...     scores_itself, prior_share = False, 0.05
    ...     def portfolio(self, shape):
    ...         return [{"alpha": 0.01}]
    ...     def space(self, shape):
    ...         return {"alpha": ("loguniform", 1e-4, 0.3)}
    ...     def ladder(self, shape):
    ...         return [300, 900]
    ...     def cost(self, shape, params, resource):
    ...         cell_count = shape.rows * shape.columns
    ...         return Cost(seconds=1e-9 * cell_count * resource, bytes=16 * cell_count)
    ...     def fit(self, task, params, resource):
    ...         lasso = Lasso(params["alpha"], max_iter=resource).fit(task.X, task.y, task.weights)
    ...         model = LinearPredictor(np.append(lasso.coef_, lasso.intercept_))
    ...         return Fit(model, None if task.X_valid is None else model.predict(task.X_valid))
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> regressor = cookoff.AutoRegressor(max_trials=1, families=[LassoFamily()], random_state=0)
    >>> regressor.fit(X, X.sum(axis=1)).leaderboard_["family"].to_list()
    ['lasso']
    """

    name: str
    view: str
    scores_itself: bool
    prior_share: float
    resource_name: str

    def portfolio(self, shape: Shape) -> list[Params]:
        """Return the hyperparameters to try before any are sampled.

        Parameters
        ----------
        shape : Shape
            The size of one fit.

        Returns
        -------
        portfolio : list of dict
            At least one configuration, the best default first.
        """

    def space(self, shape: Shape) -> dict[str, Any]:
        """Return the search space.

        Parameters
        ----------
        shape : Shape
            The size of one fit.

        Returns
        -------
        space : dict
            For each hyperparameter, a list of values or a tuple such as
            `("loguniform", low, high)`, as in `ASHASearchCV`. If empty, only the portfolio runs.
        """

    def ladder(self, shape: Shape) -> list[int]:
        """Return the resource of each rung.

        The search may skip rungs, and may request a resource between two rungs or below the first.

        Parameters
        ----------
        shape : Shape
            The size of one fit.

        Returns
        -------
        rungs : list of int
            Increasing resources, from the smallest that can rank trials to the largest that can
            improve a model. Each should cost about three times as much as the previous one.
        """

    def cost(self, shape: Shape, params: Params, resource: int) -> Cost:
        """Estimate the cost of one fit from scratch, on a core of about 100 GFLOPS in float32.

        Parameters
        ----------
        shape : Shape
            The size of the fit.
        params : dict
            The trial's hyperparameters.
        resource : int
            The amount of training.

        Returns
        -------
        cost : Cost
            Must increase with `resource`.
        """

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        """Train one model.

        A long fit should check `task.should_stop()` and return the model so far, or call
        `task.raise_if_stopped()` if it has none yet.

        Parameters
        ----------
        task : Task
            The data, the loss and the time limit.
        params : dict
            The trial's hyperparameters, including the search's preprocessing parameters.
        resource : int
            The amount of training.

        Returns
        -------
        fit : Fit
            The model and its validation predictions.
        """

    def warm_up(self) -> None:
        """Import and compile what `fit` and its predictor need, before the time budget starts."""
        return None


def has_capability(family: Family, capability: Capability) -> bool:
    """Return whether a family declares a capability.

    Parameters
    ----------
    family : Family
        A boolean attribute such as `can_be_monotone` takes precedence over its `capabilities`.
    capability : Capability
        The capability to look up.

    Returns
    -------
    is_declared : bool
    """
    is_in_set = capability in getattr(family, "capabilities", ())
    return bool(getattr(family, _CAPABILITY_ATTRIBUTES.get(capability, ""), is_in_set))
