"""A chef forest that tunes its hyperparameters on the out-of-bag error of small forests."""

from collections.abc import Iterator
from functools import cmp_to_key
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from sklearn.utils.validation import check_is_fitted

from cookoff.argument_checks import check_count, check_probability
from cookoff.trees.binning import bin_table
from cookoff.trees.chef import ChefDecisionTreeRegressor, ChefRandomForestRegressor
from cookoff.trees.estimator import Samples, TreeRegressor
from cookoff.trees.forest import Forest
from cookoff.trees.settings import ForestSettings

# Parameters in the order in which they are tried, with values from least to most regularized.
_GRID: dict[str, tuple[Any, ...]] = {
    "max_features": (1.0, 0.67, 0.45, 0.3, 0.2, 0.1),
    "min_samples_leaf": (1, 3, 6, 12, 25, 50, 100),
    "lambda_beta": (0.0, 0.1, 0.6, 2.0, 5.0),
    "max_samples": (2.0, 1.0, 0.5, 0.25),
    "lambda_alpha": (0.0, 0.5, 2.0, 4.0),
    "max_depth": (None, 16, 11, 8, 5),
    "splitter": ("best", "random"),
}
#: An index into `_GRID` for each parameter.
type GridPoint = dict[str, int]

_DEFAULT_POINT = dict.fromkeys(_GRID, 0) | {"max_features": 1, "lambda_beta": 1, "max_samples": 1}
# No single move leads from the first start to the other two. Random thresholds help only with more
# columns and rows, and on a noisy target the gain of a slightly larger leaf is lost in the noise.
_START_POINTS = (
    _DEFAULT_POINT,
    _DEFAULT_POINT | {"splitter": 1, "max_features": 0, "max_samples": 0},
    _DEFAULT_POINT | {"min_samples_leaf": 3},
)
_SEARCH_TREES_PER_TREE = 7  # about what fits in the time of one scikit-learn forest
# A forest overfits if its training error is below this fraction of its out-of-bag error.
_OVERFIT_RATIO = 0.7
_MAX_TRAINING_ERROR_ROWS = 500


class ChefRandomForestRegressorCV(TreeRegressor):
    """A `ChefRandomForestRegressor` that chooses its hyperparameters by out-of-bag error.

    It evaluates `n_steps` small forests, changing one parameter at a time, and fits the best
    parameters in full. Out-of-bag error assumes independent rows.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees of the final forest.
    n_steps : int, default=None
        The number of small forests. None spends `7 * n_estimators` trees on them.
    n_step_estimators : int, default=None
        The number of trees of each small forest. None is 40% of `n_estimators`, and at least 8.
    exploration : float, default=0.1
        The probability that a step is random, instead of countering overfitting or underfitting.
    max_bins : int or None, default=512
        The maximum number of bins per column. None searches every threshold.
    monotonic_cst : array-like of shape (n_features,) or dict, default=None
        A monotonic constraint for each column, or by column name: 1 increasing, -1 decreasing,
        0 none.
    n_jobs : int, default=None
        The number of threads. None is 1, and -1 is all cores. The model does not depend on it.
    verbose : int, default=0
        If not 0, show a progress bar on standard error.
    random_state : int, RandomState, Generator or None, default=None
        Seeds all sampling. NumPy's global generator is never used.

    Attributes
    ----------
    steps_ : polars.DataFrame
        One row per small forest: `reason`, its parameters, `oob_rmse`, `training_rmse`, and
        `kept`, which marks a new best forest.
    best_params_ : dict
        The chosen arguments of `ChefRandomForestRegressor`.
    best_estimator_ : ChefRandomForestRegressor
        The final forest.
    estimators_ : list of ChefDecisionTreeRegressor
        The trees of the final forest.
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
    >>> from cookoff import ChefRandomForestRegressorCV
    >>> X, y = make_friedman1(300, random_state=0)
    >>> forest = ChefRandomForestRegressorCV(20, n_steps=5, random_state=0).fit(X, y)
    >>> forest.steps_.height
    5
    """

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        n_steps: int | None = None,
        n_step_estimators: int | None = None,
        exploration: float = 0.1,
        max_bins: int | None = 512,
        monotonic_cst: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.n_steps = n_steps
        self.n_step_estimators = n_step_estimators
        self.exploration = exploration
        self.max_bins = max_bins
        self.monotonic_cst = monotonic_cst
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    @property
    def estimators_(self) -> list[ChefDecisionTreeRegressor]:
        """The trees of the final forest."""
        check_is_fitted(self)
        return self.best_estimator_.estimators_

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        check_count("n_estimators", self.n_estimators)
        check_probability("exploration", self.exploration)
        n_trees, n_steps = self.n_step_estimators, self.n_steps
        n_trees = max(self.n_estimators * 2 // 5, 8) if n_trees is None else n_trees
        check_count("n_step_estimators", n_trees, 2)
        if n_steps is None:
            n_steps = max(len(_START_POINTS), _SEARCH_TREES_PER_TREE * self.n_estimators // n_trees)
        check_count("n_steps", n_steps)
        samples = self._encode_categories(self._prepare_samples(X, y, sample_weight))
        params = self._search(_LocalSearch(self, samples, n_trees), n_steps)
        if params["splitter"] == "random" and params["max_samples"] > 1:
            # Such trees are diverse without bagging, which served only to score them.
            params = params | {"bootstrap": False, "max_samples": None}
        self.best_params_ = params
        self.best_estimator_ = forest = ChefRandomForestRegressor(
            self.n_estimators,
            max_bins=self.max_bins,
            monotonic_cst=self.monotonic_cst,
            n_jobs=self.n_jobs,
            verbose=self.verbose,
            random_state=self._seed,
            **params,
        ).fit(X, y, sample_weight)
        self.ensemble_, self._gains = forest.ensemble_, forest._gains

    def _search(self, search: _LocalSearch, n_steps: int) -> dict[str, Any]:
        """Set `steps_`, and return the parameters of the best trial."""
        steps: list[dict[str, Any]] = []
        best: Any = None
        with self._track_progress("Tuning", n_steps) as update_progress:
            for trial, reason in islice(search.iter_trials(), n_steps):
                if is_best := best is None or search.is_better(trial, best):
                    best = trial
                rmses = self._y_scale * np.sqrt(np.maximum([trial.loss, trial.training_loss], 0))
                errors = {"oob_rmse": float(rmses[0]), "training_rmse": float(rmses[1])}
                steps.append({"reason": reason, **trial.params, **errors, "kept": is_best})
                update_progress(len(steps))
        self.steps_ = pl.DataFrame(steps, infer_schema_length=None)
        return best.params


class _Trial(NamedTuple):
    point: GridPoint
    params: dict[str, Any]
    #: Each row's expected squared error in the full-size forest; NaN if unknown.
    row_losses: np.ndarray
    loss: float
    training_loss: float


class _LocalSearch:
    """Hill climbing on `_GRID`. A move is a parameter and a direction, where 1 regularizes more."""

    def __init__(self, model: ChefRandomForestRegressorCV, samples: Samples, n_trees: int) -> None:
        self._model, self._samples, self._n_trees = model, samples, n_trees
        self._binned = bin_table(samples.X, model.max_bins, n_threads=model._n_threads)
        self._rng = np.random.default_rng(model._seed)
        self._evaluated: list[dict[str, Any]] = []

    def iter_trials(self) -> Iterator[tuple[_Trial, str]]:
        """Yield each trial and its reason: the starts, then a search from each, best first."""
        starts = []
        for point in _START_POINTS:
            starts.append(self._evaluate(point))
            yield starts[-1], "start"

        def compare(trial: _Trial, other: _Trial) -> int:
            return -1 if self.is_better(trial, other) else 1

        for start in sorted(starts, key=cmp_to_key(compare)):
            yield from self._search_from(start)

    def is_better(self, trial: _Trial, other: _Trial) -> bool:
        """Compare the trials on the rows for which both have a loss."""
        return _compute_nanmean(trial.row_losses - other.row_losses, self._samples.weights) < 0

    def _search_from(self, current: _Trial) -> Iterator[tuple[_Trial, str]]:
        failures = {(name, direction): 0 for name in _GRID for direction in (1, -1)}
        last_success = None
        while neighbors := {
            move: point
            for move in failures
            if (point := self._find_neighbor(current.point, *move)) is not None
            and self._get_params(point) not in self._evaluated
        }:
            overfits = current.training_loss < _OVERFIT_RATIO * current.loss
            direction, diagnosis = (1, "overfits") if overfits else (-1, "underfits")
            if last_success is not None and last_success in neighbors:
                move, reason = last_success, "it helped"
            elif self._rng.random() < self._model.exploration:
                move, reason = list(neighbors)[self._rng.integers(len(neighbors))], "exploration"
            else:  # follow the diagnosis, unless those moves have failed more often than others
                move = min(neighbors, key=lambda move: (failures[move], move[1] != direction))
                reason = diagnosis if move[1] == direction else "exploration"
            trial = self._evaluate(neighbors[move])
            yield trial, reason
            if self.is_better(trial, current):
                current, last_success = trial, move
                failures[move[0], -move[1]] += 1
            else:
                last_success = None
                failures[move] += 1

    def _evaluate(self, point: GridPoint) -> _Trial:
        (X, y, weights), model, params = self._samples, self._model, self._get_params(point)
        self._evaluated.append(params)
        settings = ForestSettings(directions=model._get_feature_directions(), **params)
        forest = Forest(self._binned, y, weights, settings, model._seed)  # the same bags each time
        forest.grow(self._n_trees, n_threads=model._n_threads)
        # A mean of few trees has more variance than the final one, which would favor biased trees.
        excess = 1 / np.maximum(forest.oob_counts, 1) - 1 / model.n_estimators
        losses = (forest.oob_predictions - y) ** 2 - forest.oob_variances * excess
        rows = slice(None, None, 1 + len(y) // _MAX_TRAINING_ERROR_ROWS)
        training_losses = (forest.ensemble().predict(X[rows]) - y[rows]) ** 2
        training_loss = _compute_nanmean(training_losses, weights[rows])
        return _Trial(point, params, losses, _compute_nanmean(losses, weights), training_loss)

    def _get_params(self, point: GridPoint) -> dict[str, Any]:
        params = {name: _GRID[name][index] for name, index in point.items()}
        n_columns = max(1, round(params["max_features"] * self._binned.n_features))
        return params | {"max_features": n_columns / self._binned.n_features}

    def _find_neighbor(self, point: GridPoint, name: str, direction: int) -> GridPoint | None:
        """Return the nearest point along this move whose parameters differ, if there is one."""
        stop = len(_GRID[name]) if direction > 0 else -1
        for index in range(point[name] + direction, stop, direction):
            if self._get_params(point | {name: index}) != self._get_params(point):
                return point | {name: index}
        return None


def _compute_nanmean(values: np.ndarray, weights: np.ndarray) -> float:
    mask = ~np.isnan(values) & (weights > 0)
    return float(np.average(values[mask], weights=weights[mask])) if mask.any() else np.nan
