"""The boosting and forest families. The resource of both is the number of trees."""

import math
from operator import methodcaller

import numpy as np

from cookoff.families.base import Capability, Cost, Fit, Params, Shape, Task
from cookoff.objectives.metrics import compute_rarity
from cookoff.parallel import map_in_threads
from cookoff.search.jobs import JobStoppedError
from cookoff.trees.binning import BinnedTable, bin_table
from cookoff.trees.boosting import Booster
from cookoff.trees.forest import Forest
from cookoff.trees.settings import BoostingSettings, ForestSettings
from cookoff.trees.warm_up import warm_up

# The cost estimates were measured with this many bins, at which the histograms stay in cache.
_MAX_BINS = 256

# With this learning rate and tree count, the first rung converges far enough to rank trials.
_INITIAL_RATE, _INITIAL_TREES = 0.15, 100
# A lower learning rate makes the model larger, and hardly better.
_MIN_RATE = 0.01
# Early stopping: the sum of the learning rates of the trees since the best iteration.
_PATIENCE = 4.0
_BOOSTING_PARAMS = (
    "max_depth",
    "min_samples_leaf",
    "l2_regularization",
    "max_features",
    "subsample",
    "splitter",
    "lambda_beta",
)
# Learned by `benchmarks/portfolio.py`. The cheapest is first, since it runs the ablations.
_BOOSTING_PORTFOLIO = [
    (7, 1, 0.8, 0.38, 0.95, "random", 0.0),
    (11, 1, 25.0, 0.8, 0.8, "random", 0.0),
    (10, 1, 3.4, 0.2, 0.83, "best", 0.2),
    (6, 5, 0.44, 0.75, 0.93, "best", 0.6),
    (12, 6, 1.0, 0.58, 0.82, "best", 0.2),
    (10, 1, 1.3, 0.27, 0.63, "best", 0.0),
]

# A forest is rarely the best member, so it must not make the model large or slow.
_MAX_FOREST_NODES = 1_000_000
_MAX_BOOTSTRAP_ROWS = 50_000
_FOREST_PARAMS = ("max_features", "min_samples_leaf", "splitter", "lambda_alpha", "lambda_beta")
# Extremely randomized trees, a classic random forest, and large leaves for noisy targets.
_FOREST_PORTFOLIO = [
    (0.6, 1, "random", 0.0, 0.2),
    (0.35, 2, "best", 0.0, 0.2),
    (0.5, 10, "best", 0.0, 0.5),
]


class BoostingFamily:
    """Gradient-boosted trees. The learning rate decreases as the resource increases."""

    name = "boosting"
    view = "tree"
    scores_itself = False
    capabilities = frozenset({Capability.ANY_LOSS, Capability.MONOTONE})
    prior_share = 0.25
    resource_name = "trees"
    warm_up = staticmethod(warm_up)

    def portfolio(self, shape: Shape) -> list[Params]:
        return [dict(zip(_BOOSTING_PARAMS, values, strict=True)) for values in _BOOSTING_PORTFOLIO]

    def space(self, shape: Shape) -> Params:
        return {
            "max_depth": ("int", 3, 12),
            "min_samples_leaf": ("logint", 1, 60),
            "l2_regularization": ("loguniform", 0.3, 50.0),
            "max_features": ("uniform", 0.15, 0.9),
            "subsample": ("uniform", 0.6, 1.0),
            "splitter": ["best", "random"],
            "lambda_beta": [0.0, 0.0, 0.2, 0.6],
        }

    def ladder(self, shape: Shape) -> list[int]:
        return [_INITIAL_TREES, 300, 900, 2700] + [8100] * (shape.rows > 20_000)

    def cost(self, shape: Shape, params: Params, resource: int) -> Cost:
        leaves = min(2 ** params["max_depth"], shape.rows / params["min_samples_leaf"]) / 2
        seconds = resource * _estimate_tree_seconds(shape, params, params["max_depth"], leaves)
        return Cost(seconds + 3e-4, 32 * leaves * resource + shape.rows * (64 + 4 * shape.columns))

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        return self.fit_together([task], params, resource)[0]

    def fit_together(self, tasks: list[Task], params: Params, resource: int) -> list[Fit]:
        """Stop all folds at one tree count, since a count per fold would overfit a small fold."""
        rate, max_trees = _choose_rate_and_tree_count(tasks[0], resource)
        n_threads, should_stop = tasks[0].n_threads, tasks[0].should_stop
        boosters = map_in_threads(lambda task: create_booster(task, params, rate), tasks, n_threads)
        fold_weights = [1.0 if t.weights_valid is None else t.weights_valid.sum() for t in tasks]
        patience = int(_PATIENCE / rate) + 5
        n_resumed = n_grown = n_best = boosters[0].n_trees
        while True:
            # A timeout discards the trees that only some folds have, so the steps are short.
            step = max(n_best + patience - n_grown, n_grown // 5)
            goal = min(max_trees, n_grown + min(step, max(max_trees // 8, 4)))
            map_in_threads(methodcaller("grow", goal, should_stop=should_stop), boosters, n_threads)
            n_grown = n_best = min(booster.n_trees for booster in boosters)
            if tasks[0].X_valid is not None:
                curves = [booster.validation_losses[: n_grown + 1] for booster in boosters]
                n_best = int(np.argmin(np.average(curves, axis=0, weights=fold_weights)))
            stopped_early = n_grown - n_best >= patience
            if stopped_early or n_grown >= max_trees or n_grown < goal:
                break
        if not n_grown:
            raise JobStoppedError
        work = (n_grown - n_resumed) / resource
        details = {"learning_rate": rate, "trees": n_best, "grown": n_grown, "work": work}

        def finish_fold(index: int) -> Fit:
            booster, X_valid = boosters[index], tasks[index].X_valid
            trees, predictions = booster.ensemble(n_best), None
            if X_valid is not None and n_best == booster.best_iteration:
                predictions = booster.validation_predictions
            elif X_valid is not None:
                predictions = trees.predict(X_valid)
            state = None if stopped_early else booster
            return Fit(trees, predictions, details, state, stopped_early and rate <= _MIN_RATE)

        return map_in_threads(finish_fold, range(len(tasks)), n_threads)


class ForestFamily:
    """The chef forest, validated on its out-of-bag rows."""

    name = "forest"
    view = "tree"
    scores_itself = True
    capabilities = frozenset({Capability.MONOTONE})
    prior_share = 0.04
    resource_name = "trees"
    warm_up = staticmethod(warm_up)

    def portfolio(self, shape: Shape) -> list[Params]:
        return [dict(zip(_FOREST_PARAMS, values, strict=True)) for values in _FOREST_PORTFOLIO]

    def space(self, shape: Shape) -> Params:
        return {
            "max_features": ("uniform", 0.15, 1.0),
            "min_samples_leaf": ("logint", 1, 20),
            "splitter": ["best", "random"],
            "lambda_alpha": [0.0, 0.0, 0.0, 0.5],
            "lambda_beta": [0.0, 0.2, 0.5, 1.0],
        }

    def ladder(self, shape: Shape) -> list[int]:
        # A bootstrap sample holds 63% of the rows, and a full tree has two nodes for each.
        max_trees = _MAX_FOREST_NODES / (1.26 * min(shape.rows, _MAX_BOOTSTRAP_ROWS))
        return [30] + [n_trees for n_trees in (90, 270) if n_trees <= 1.5 * max_trees]

    def cost(self, shape: Shape, params: Params, resource: int) -> Cost:
        in_bag = shape._replace(rows=math.ceil(0.63 * min(shape.rows, _MAX_BOOTSTRAP_ROWS)))
        leaves = max(1, in_bag.rows / params["min_samples_leaf"])
        tree_seconds = _estimate_tree_seconds(in_bag, params, 2 + 1.3 * math.log2(leaves), leaves)
        tree_seconds += 20e-9 * shape.rows
        return Cost(resource * tree_seconds + 5e-4, 32 * leaves * resource + 100 * shape.rows)

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        forest = task.state or Forest(
            _get_binned_features(task),
            task.y,
            task.weights,
            ForestSettings(
                max_samples=min(1.0, _MAX_BOOTSTRAP_ROWS / len(task.y)),
                directions=task.directions,
                **{name: params[name] for name in _FOREST_PARAMS},
            ),
            task.seed,
            None if task.X_valid is None else (task.X_valid,),
            out_of_bag=task.left_out is not None,
        )
        n_resumed = forest.n_trees
        forest.grow(resource, task.should_stop)
        if not forest.n_trees:
            raise JobStoppedError
        predictions = None if task.X_valid is None else forest.validation_predictions
        if task.left_out is not None:
            predictions = np.nan_to_num(forest.oob_predictions[task.left_out])
        details = {"trees": forest.n_trees, "work": (forest.n_trees - n_resumed) / resource}
        return Fit(forest.ensemble(), predictions, details, state=forest)


def create_booster(task: Task, params: Params, learning_rate: float) -> Booster:
    """Return `task.state` if it has this `learning_rate`, and otherwise a new booster."""
    if task.state is not None and task.state.settings.learning_rate == learning_rate:
        return task.state
    params = {name: params[name] for name in _BOOSTING_PARAMS}
    # A node with a single candidate column would split on noise.
    params["max_features"] = min(1.0, max(params["max_features"], 2 / task.X.shape[1]))
    if task.loss == "tweedie":
        rows_per_event = task.get_cached("rarity", lambda: compute_rarity(task.y, task.weights))
        params["min_samples_leaf"] = round(rows_per_event * params["min_samples_leaf"])
        params["l2_regularization"] *= rows_per_event
    settings = BoostingSettings(
        learning_rate=learning_rate,
        loss="squared_error" if task.loss == "squared" else task.loss,
        quantile=task.quantile,
        power=task.power,
        directions=task.directions,
        **params,
    )
    validation = None
    if task.X_valid is not None and task.y_valid is not None:
        validation = task.X_valid, task.y_valid, task.weights_valid
    X_binned = _get_binned_features(task)
    return Booster(X_binned, task.y, task.weights, settings, task.seed, validation)


def _choose_rate_and_tree_count(task: Task, resource: int) -> tuple[float, int]:
    """Choose the learning rate at which the validation loss is lowest near `resource` trees."""
    if not (previous := task.previous_details):
        return min(0.5, _INITIAL_RATE * max(1, _INITIAL_TREES / resource) ** 0.5), resource
    rate, n_best, n_grown = previous["learning_rate"], previous["trees"], previous["grown"]
    if task.X_valid is None:
        # A refit has no early stopping. It matches the fold, at a higher rate if trees are fewer.
        n_trees = min(resource, int(1.1 * n_best) + 1)
        return min(0.5, rate * max(1, n_best / n_trees) ** 0.7), n_trees
    is_improving = n_best > 0.9 * n_grown
    rate_sum = rate * (3.0 * n_grown if is_improving else 1.3 * n_best + 0.3 * _PATIENCE / rate)
    lower_rate = float(np.clip(rate_sum / resource, _MIN_RATE, rate))
    # An unchanged rate reuses the existing trees, which is worth a slightly higher loss.
    return (rate if is_improving and lower_rate > 0.7 * rate else lower_rate), resource


def _get_binned_features(task: Task) -> BinnedTable:
    return task.get_cached("binned", lambda: bin_table(task.X, _MAX_BINS))


def _estimate_tree_seconds(shape: Shape, params: Params, depth: float, leaves: float) -> float:
    """Sum a pass over the rows at each depth, and a scan of the histograms in each node."""
    columns = shape.columns * params["max_features"]
    passes = shape.rows * params.get("subsample", 1.0) * depth * (1.8e-9 + 0.2e-9 * shape.columns)
    passes *= 1 + shape.rows / (shape.rows + 200_000)  # A large table does not fit in the cache.
    scans = leaves * columns * min(_MAX_BINS, 3 * shape.rows / leaves) * 1.5e-9
    return passes + scans + shape.validation_rows * depth * 1e-9 + 2e-6
