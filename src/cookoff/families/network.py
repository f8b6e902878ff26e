"""The network family: small neural networks with a learned piecewise-linear embedding per column.

The resource is nominal milliseconds of training.
"""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from cookoff.families.base import Capability, Cost, Fit, Params, Shape, Task
from cookoff.families.trees import create_booster
from cookoff.model.network_with_effect import NetworkWithEffect, mask_columns
from cookoff.network.embedding import MAX_KNOTS, locate_training_rows
from cookoff.network.predictor import Network
from cookoff.network.run import NetworkSettings
from cookoff.network.training import (
    ValidationSet,
    compute_row_losses,
    estimate_seconds_per_row,
    scale_to_budget,
    train_network,
    warm_up,
)
from cookoff.search.jobs import JobStoppedError
from cookoff.trees.boosting import fit_proxy_booster
from cookoff.trees.ensemble import TreeEnsemble
from cookoff.trees.settings import BoostingSettings

# The portfolio: defaults for any table, and overrides that each suit one kind of target.
_DEFAULTS: Params = {
    "output": "histogram",
    "depth": 3,
    "learning_rate": 0.018,
    "decay": 0.7,
    "dropout": 0.0,
    "frequency": 1.2,
    "smoothing": 0.08,
}
_SMOOTH: Params = {"output": "value", "frequency": 0.3, "smoothing": 0.8, "decay": 0.4}
_SHARP: Params = {"output": "value", "frequency": 2.0, "smoothing": 0.04, "decay": 0.4, "depth": 2}
_NOISY: Params = {"output": "value", "decay": 6.0, "dropout": 0.1, "depth": 2}
_DEEP: Params = {"frequency": 0.6, "smoothing": 0.2, "decay": 1.5, "depth": 4}
# The limits of the top rung, for a network of typical size.
_MAX_EPOCHS, _MAX_SAMPLES_SEEN = 400, 100_000_000
# After this many epochs, a rung that does not improve on the previous one has converged.
_MIN_EPOCHS_TO_CONVERGE = 50

# The proxy model from which the effect of the monotonic columns is extracted.
_PROXY_PARAMS = {
    "max_depth": 5,
    "min_samples_leaf": 10,
    "l2_regularization": 10.0,
    "max_features": 0.6,
    "subsample": 1.0,
    "splitter": "best",
    "lambda_beta": 0.0,
}
_EFFECT_TREES, _EFFECT_RATE, _EFFECT_ROWS = 60, 0.2, 20_000


class NetworkFamily:
    name = "network"
    view = "tree"
    scores_itself = False
    capabilities = frozenset({Capability.ANY_LOSS, Capability.MONOTONE})
    prior_share = 0.35
    resource_name = "training units"
    warm_up = staticmethod(warm_up)

    def portfolio(self, shape: Shape) -> list[Params]:
        # A large table supports more detail, and a small one needs more regularization.
        is_large = shape.rows > 20_000
        variants = [_SHARP, _SMOOTH, _DEEP] if is_large else [_SMOOTH, _SHARP, _NOISY, _DEEP]
        return [_DEFAULTS | overrides for overrides in ({}, *variants)]

    def space(self, shape: Shape) -> Params:
        return {
            "output": ["value", "histogram"],
            "depth": [2, 3, 4],
            "learning_rate": ("loguniform", 0.008, 0.035),
            "decay": ("loguniform", 0.2, 8.0),
            "dropout": [0.0, 0.02, 0.1],
            "frequency": ("loguniform", 0.2, 4.0),
            "smoothing": ("loguniform", 0.03, 1.0),
        }

    def ladder(self, shape: Shape) -> list[int]:
        min_samples = min(max(400 * math.sqrt(shape.rows), 15_000), 120_000)
        max_samples = max(3 * min_samples, min(_MAX_EPOCHS * shape.rows, _MAX_SAMPLES_SEEN))
        n_rungs = 1 + round(math.log(max_samples / min_samples, 3))
        samples = np.geomspace(min_samples, max_samples, n_rungs)
        milliseconds_per_row = 1000 * estimate_seconds_per_row(shape.columns)
        return [math.ceil(milliseconds_per_row * count) for count in samples]

    def cost(self, shape: Shape, params: Params, resource: int) -> Cost:
        config = _configure_network(shape.rows, shape.columns, params, resource)
        sizes, n_valid = config.get_layer_sizes(shape.columns), shape.validation_rows
        n_weights = int(sizes[:-1] @ sizes[1:])
        preparing = 0.003 + shape.columns * (1e-4 + 7e-9 * (shape.rows + n_valid))
        predicting = 1.5e-11 * n_weights * n_valid
        n_floats = (
            (shape.rows + 2 * n_valid) * (shape.columns + 12)
            + 20 * (n_weights + MAX_KNOTS * sizes[0])
            + 2 * (len(sizes) + 1) * sizes.max() * (config.batch_size + 128)
        )
        return Cost(preparing + resource / 1000 + predicting, 4 * float(n_floats))

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        if not any(task.directions):
            return _fit_network(task, params, resource)
        # A network is not monotonic. Trees model the constrained columns, as its fixed offset.
        columns = np.flatnonzero(task.directions)
        key = "effect", task.loss, params.get("target", "plain")
        effect = task.get_cached(key, lambda: _fit_monotonic_effect(task, columns))
        offset = effect.predict(task.X[:, columns])
        y, weights = _remove_offset(task, task.y, task.weights, offset)
        residual_task = replace(task, X=mask_columns(task.X, columns), y=y, weights=weights)
        if valid := _get_validation_rows(task):
            offset = effect.predict(valid.X[:, columns])
            y, weights = _remove_offset(task, valid.y, valid.weights, offset)
            X = mask_columns(valid.X, columns)
            residual_task = replace(residual_task, X_valid=X, y_valid=y, weights_valid=weights)
        fit = _fit_network(residual_task, params, resource)
        fit.predictor = NetworkWithEffect(cast(Network, fit.predictor), columns, effect)
        if fit.predictions is not None:
            fit.predictions += offset
        return fit


def _configure_network(
    n_rows: int, n_columns: int, params: Params, resource: int, task: Task | None = None
) -> NetworkSettings:
    params = _DEFAULTS | params
    decay = params["decay"] * min(1.5, (15_000 / n_rows) ** 0.7)  # More rows need less decay.
    config = NetworkSettings(
        depth=params["depth"],
        learning_rate=params["learning_rate"],
        dropout=params["dropout"],
        frequency=params["frequency"],
        smoothing=params["smoothing"],
        weight_decay=0.04 * decay,
        table_decay=0.2 * decay,
        gain_decay=0.03 * decay,
    )
    if task is not None and task.loss != "squared":
        config = replace(config, loss=task.loss, quantile=task.quantile, power=task.power)
    elif params["output"] == "histogram":
        config = replace(config, loss="histogram")
    return scale_to_budget(config, n_rows, n_columns, resource / 1000)


def _get_validation_rows(task: Task) -> ValidationSet | None:
    if task.X_valid is None or task.y_valid is None:
        return None
    weights = np.ones(len(task.y_valid)) if task.weights_valid is None else task.weights_valid
    return ValidationSet(task.X_valid, task.y_valid, weights)


def _fit_network(task: Task, params: Params, resource: int) -> Fit:
    inputs = task.get_cached("network", lambda: locate_training_rows(task.X, task.raise_if_stopped))
    valid = _get_validation_rows(task)
    config = _configure_network(len(task.y), task.X.shape[1], params, resource, task)
    network, steps, best_progress, predictions = train_network(
        inputs,
        task.y,
        config,
        weights=task.weights,
        validation=valid,
        max_progress=1.0 if valid else task.previous_details.get("progress", 1.0),
        seed=task.seed,
        seconds=task.seconds,
        should_stop=task.should_stop,
    )
    if not steps:
        raise JobStoppedError
    is_complete = steps == config.steps
    details = {
        "steps": steps,
        "width": config.width,
        "batch_size": config.batch_size,
        "progress": best_progress if is_complete else 1.0,
        "work": steps / config.steps,
    }
    if valid is None or predictions is None:
        return Fit(network, None, details)
    losses = compute_row_losses(valid.y, predictions, config)
    details["loss"] = float(np.average(losses, weights=valid.weights))
    is_long = steps * config.batch_size > _MIN_EPOCHS_TO_CONVERGE * len(task.y)
    has_plateaued = is_long and details["loss"] >= task.previous_details.get("loss", math.inf)
    # If the best weights came early in the run, a longer run would only overfit more.
    converged = is_complete and (best_progress < 0.4 or has_plateaued)
    return Fit(network, predictions, details, converged=converged)


def _fit_monotonic_effect(task: Task, columns: np.ndarray) -> TreeEnsemble:
    """Fit monotonic trees on `columns` to the partial dependence of a monotonic proxy model."""
    proxy = create_booster(replace(task, X_valid=None, state=None), _PROXY_PARAMS, _EFFECT_RATE)
    proxy.grow(_EFFECT_TREES, should_stop=task.should_stop)
    if proxy.n_trees < _EFFECT_TREES:
        raise JobStoppedError
    base_rows, donor_rows = np.random.default_rng(0).integers(len(task.y), size=(2, _EFFECT_ROWS))
    X = task.X[base_rows]
    X[:, columns] = task.X[np.ix_(donor_rows, columns)]
    directions = tuple(task.directions[column] for column in columns)
    settings = BoostingSettings(
        learning_rate=_EFFECT_RATE, max_depth=4, splitter="random", directions=directions
    )
    y = proxy.ensemble().predict(X)
    return fit_proxy_booster(X[:, columns], y, None, settings, n_trees=_EFFECT_TREES).ensemble()


def _remove_offset(
    task: Task, y: np.ndarray, weights: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `y` and `weights` adjusted for a fixed `offset` in the link space of `task.loss`."""
    if task.loss == "tweedie":
        return y * np.exp(-offset), weights * np.exp((2 - task.power) * offset)
    return y - offset, weights
