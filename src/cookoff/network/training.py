"""Train one network: its size for a time budget, its schedule, checkpoints and deadline."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from cookoff.network.embedding import MAX_KNOTS, LocatedRows, locate_rows, locate_training_rows
from cookoff.network.optimizer import MAX_ROTATED_WIDTH
from cookoff.network.predictor import Network
from cookoff.network.primitives import COLUMN_MULTIPLE
from cookoff.network.run import NetworkSettings, TrainingRun, compute_log_mean_range
from cookoff.objectives.metrics import compute_deviance, compute_pinball_loss

_WORK_PER_CALL = 1e8  # weights times rows between two calls of `should_stop`: about 5 ms
# Predictions may leave the target's training range by this fraction of it.
_TARGET_MARGIN = 0.1
# A shorter run cannot overfit, so it needs no checkpoints.
_MIN_EPOCHS_TO_OVERFIT = 4
_CHECKPOINTS = (0.03, 0.06, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8)
_MAX_CHECKPOINT_ROWS = 4096
# The factor on the final loss, so that noise alone does not select an earlier checkpoint.
_FINAL_LOSS_FACTOR = 0.995
# The fraction of `seconds` that a compressed schedule plans to use.
_DEADLINE_FRACTION = 0.9
# The optimizer's bases change fastest at first, so the k-th update comes after this times k² steps.
# More frequent updates cost more than they gain.
_BASIS_UPDATE_SPACING = 8
_REFERENCE_SETTINGS = NetworkSettings(width=64, depth=3, batch_size=128, loss="histogram")


class ValidationSet(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray


class TrainedNetwork(NamedTuple):
    network: Network
    #: The number of steps taken, which is less than `settings.steps` if time ran out.
    steps: int
    #: The position of the returned weights in the schedule, up to 1.
    progress: float
    #: For each validation row, by the checkpoint that the other rows would select.
    predictions: np.ndarray | None


def train_network(
    located: LocatedRows,
    y: np.ndarray,
    settings: NetworkSettings,
    *,
    weights: np.ndarray | None = None,
    validation: ValidationSet | None = None,
    max_progress: float = 1.0,
    seed: int = 0,
    seconds: float | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> TrainedNetwork:
    """Train through the fraction `max_progress` of the schedule, or until `should_stop()`.

    With `validation`, return the checkpoint with the lowest loss on it. With `seconds`, compress a
    schedule that would take longer, since its last, smallest steps matter most.
    """
    if len(y) != len(located.positions) or (weights is not None and len(weights) != len(y)):
        raise ValueError(f"y and weights need one value for each of {len(located.positions)} rows.")
    start_time, rng = perf_counter(), np.random.default_rng(seed)
    weights = np.ones(len(y)) if weights is None else weights / weights.mean()
    targets, output_transform = _standardize_targets(y, weights, settings)
    run = TrainingRun(located, targets, weights, settings, rng)

    pending_checkpoints: list[float] = []
    can_overfit = settings.steps * settings.batch_size > _MIN_EPOCHS_TO_OVERFIT * len(y)
    if validation is not None and can_overfit:
        pending_checkpoints = list(_CHECKPOINTS)
        rows = rng.permutation(len(validation.y))[:_MAX_CHECKPOINT_ROWS]
        positions = locate_rows(validation.X[rows], located.knots)

    def copy_network() -> Network:
        return Network(located.knots, run.layout, run.averaged_weights.copy(), output_transform)

    # The output vector starts at zero, so deltas reach every layer only from the second step on.
    basis_updates = [2 + _BASIS_UPDATE_SPACING * k * k for k in range(math.isqrt(settings.steps))]
    max_steps = math.ceil(_WORK_PER_CALL / (run.layout.n_weights * (settings.batch_size + 128)))
    progress, checkpoints = 0.0, []
    while progress < max_progress and not should_stop():
        n_remaining, elapsed = settings.steps - run.step, perf_counter() - start_time
        if seconds is not None and run.step > 2 and elapsed > 0.15 * seconds:
            n_affordable = int(run.step * (_DEADLINE_FRACTION * seconds / elapsed - 1))
            n_remaining = max(1, min(n_remaining, n_affordable))
        stride = (1 - progress) / n_remaining
        to_pause = math.ceil((min([max_progress, *pending_checkpoints]) - progress) / stride - 1e-6)
        to_update = basis_updates[0] - run.step if basis_updates else n_remaining
        n_steps = max(1, min(max_steps, n_remaining, to_pause, to_update))
        run.train(progress + stride * np.arange(n_steps), run.step + n_remaining)
        progress = 1.0 if n_steps == n_remaining else progress + stride * n_steps
        if _pop_reached(basis_updates, run.step):
            for layer, side in np.argwhere(run.moments.is_rotated):
                if progress < max_progress and not should_stop():
                    run.update_basis(layer, side)
        if _pop_reached(pending_checkpoints, progress):
            network = copy_network()
            checkpoints.append((progress, network, network.predict_positions(positions)))

    network = copy_network()
    if validation is None or not checkpoints:
        predictions = None if validation is None else network.predict(validation.X)
        return TrainedNetwork(network, run.step, progress, predictions)

    checkpoints.append((progress, network, network.predict_positions(positions)))
    candidates = np.array([outputs for _, _, outputs in checkpoints])
    losses = compute_row_losses(validation.y[rows], candidates, settings) * validation.weights[rows]
    losses[-1] *= _FINAL_LOSS_FACTOR
    totals = losses.sum(axis=1, keepdims=True)
    progress, network, _ = checkpoints[totals.argmin()]
    predictions = np.empty(len(validation.y))
    other_rows = np.delete(np.arange(len(predictions)), rows)
    predictions[other_rows] = network.predict(validation.X[other_rows])
    # Leave each row out of the selection of its checkpoint, which would bias its error downwards.
    predictions[rows] = candidates[(totals - losses).argmin(axis=0), np.arange(len(rows))]
    return TrainedNetwork(network, run.step, progress, predictions)


def compute_row_losses(
    y: np.ndarray, predictions: np.ndarray, settings: NetworkSettings
) -> np.ndarray:
    if settings.loss == "tweedie":
        return compute_deviance(y, np.exp(predictions), settings.power)
    if settings.loss == "quantile":
        return compute_pinball_loss(y, predictions, settings.quantile)
    return (predictions - y) ** 2


def scale_to_budget(
    settings: NetworkSettings, n_rows: int, n_columns: int, seconds: float
) -> NetworkSettings:
    """Return `settings` with the width, batch size and step count that best use `seconds`.

    The power laws are tuned on public tables.
    """
    n_examples = seconds / estimate_seconds_per_row(n_columns)
    width = min(64 * (n_examples / 230_000) ** 0.23, 64 * (n_rows / 500) ** 0.33, MAX_ROTATED_WIDTH)
    batch_size = min(128 * (n_examples / 100_000) ** 0.25, n_rows / 6, 512)
    settings = replace(settings, width=_round_size(width), batch_size=_round_size(batch_size))
    step_seconds, update_seconds = _estimate_seconds(settings, n_columns)
    # Basis updates grow as the square root of the steps, so that root solves a quadratic.
    half = update_seconds / math.sqrt(_BASIS_UPDATE_SPACING) / step_seconds / 2
    steps = math.ceil((math.sqrt(half * half + seconds / step_seconds) - half) ** 2)
    input_rate = min(0.07, 1.2 / math.sqrt(steps))
    return replace(settings, steps=steps, table_rate=input_rate, gain_rate=input_rate)


def estimate_seconds_per_row(n_columns: int) -> float:
    """Return the nominal training time per example of a network of typical size."""
    return _estimate_seconds(_REFERENCE_SETTINGS, n_columns)[0] / _REFERENCE_SETTINGS.batch_size


def warm_up() -> None:
    """Compile the network's loops, or load them from the disk cache."""
    X = np.arange(8.0).reshape(4, 2)
    settings = NetworkSettings(steps=1, batch_size=8, width=32, depth=1)
    train_network(locate_training_rows(X), X[:, 0], settings).network.predict(X)


def _estimate_seconds(settings: NetworkSettings, n_columns: int) -> tuple[float, float]:
    """Return the time of a step and of a basis update, as measured on one AMD EPYC core."""
    sizes = settings.get_layer_sizes(n_columns).tolist()
    step = sizes[0] * (1.8e-9 * settings.batch_size + 2.6e-9 * MAX_KNOTS)  # the embedding
    update = 0.0
    for n_in, n_out in itertools.pairwise(sizes):
        rotated = [size for size in (n_in, n_out) if size <= MAX_ROTATED_WIDTH]
        step += settings.batch_size * n_out * (2.4e-11 * n_in + 4.5e-10)  # both passes
        step += n_in * n_out * (1.6e-11 * sum(rotated) + 7e-10)  # the optimizer
        update += 6e-8 * sum(size * size for size in rotated)
    return step, update


def _round_size(size: float) -> int:
    return COLUMN_MULTIPLE * max(1, round(size / COLUMN_MULTIPLE))


def _standardize_targets(
    y: np.ndarray, weights: np.ndarray, settings: NetworkSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training targets and `Network.output_transform`, where 0 is the best constant."""
    offset = np.average(y, weights=weights)
    if settings.loss == "tweedie":
        targets, log_mean = y / (offset or 1), np.log(offset or 1)
        limits = log_mean + np.array(compute_log_mean_range(targets))
        return targets, np.array([log_mean, 1, *limits])
    scale = np.sqrt(np.average((y - offset) ** 2, weights=weights)) or 1.0
    if settings.loss == "quantile":
        offset = np.quantile(y, settings.quantile, weights=weights, method="inverted_cdf")
    margin = _TARGET_MARGIN * np.ptp(y)
    return (y - offset) / scale, np.array([offset, scale, y.min() - margin, y.max() + margin])


def _pop_reached(milestones: list[Any], position: float) -> bool:
    """Remove the sorted `milestones` up to `position`, and return whether there were any."""
    is_reached = bool(milestones) and milestones[0] <= position
    milestones[:] = [milestone for milestone in milestones if milestone > position]
    return is_reached
