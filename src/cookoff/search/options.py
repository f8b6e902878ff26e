"""`SchedulerOptions`, and the functions through which a training loop applies them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np

from cookoff.argument_checks import (
    check_choice,
    check_count,
    check_fraction,
    check_positive,
    check_probability,
)


@dataclass(frozen=True, kw_only=True)
class SchedulerOptions:
    """Options of successive halving, including safeguards against eliminating a good trial.

    Pass an instance as `options` to `ASHASearchCV`, `AutoRegressor` or `Scheduler`. The *cutoff*
    of a rung is the worst trial within the best `1 / reduction_factor` of its results.

    Parameters
    ----------
    synchronous : bool, default=False
        Wait for all results of a rung before promoting from it. The result of the search is then
        the same for any `n_jobs`.
    sampler : {"random", "sobol", "tpe"}, default="random"
        How hyperparameters are sampled. See `make_sampler`. "tpe" cannot be `synchronous`.
    eval_interval : int, default=None
        Also evaluate a trial at every multiple of this amount of the resource. If None, evaluate
        it only at each rung.
    rank_by : {"last", "best", "window"}, default="last"
        Rank a trial by its last loss, its lowest loss, or the mean of its last `window` losses.
    window : int, default=3
        The number of losses that `rank_by="window"` averages.
    plateau_patience : int, default=None
        Stop training a trial after this many evaluations without improvement. The trial can still
        be promoted and win. If None, there is no early stopping.
    plateau_tolerance : float, default=0.001
        The relative decrease of the loss that counts as an improvement, in [0, 1).
    survival_probability : float, default=0.0
        The probability of promoting a trial just below the cutoff: if k trials are within the
        cutoff, it applies to the next k. It never applies to the worst trial.
    paired_test_level : float, default=None
        Also promote the trials below the cutoff, best first, until a one-sided paired t-test at
        this significance level finds one's per-row losses worse than the cutoff's. In (0, 0.5).
    validation_subset : float, default=None
        Score each rung on a new random subset with this fraction of the validation rows. The top
        rung uses all rows.
    max_total_resource : float, default=None
        The limit on the resource that all trials use together.
    stop_at_one_trial : bool, default=False
        End the search as soon as only one trial can still be promoted.
    max_paused_states : int, default=64
        The maximum number of paused models that are kept per rung. A discarded model is trained
        again if its trial is promoted.

    Examples
    --------
    >>> from cookoff import SchedulerOptions
    >>> options = SchedulerOptions(synchronous=True, rank_by="best")
    >>> options.rank_by
    'best'
    """

    # Journals store these names, and version-1 journals a hash of the repr.
    synchronous: bool = False
    sampler: Literal["random", "sobol", "tpe"] = "random"
    eval_interval: int | None = None
    rank_by: Literal["last", "best", "window"] = "last"
    window: int = 3
    plateau_patience: int | None = None
    plateau_tolerance: float = 1e-3
    survival_probability: float = 0.0
    paired_test_level: float | None = None
    validation_subset: float | None = None
    max_total_resource: float | None = None
    stop_at_one_trial: bool = False
    max_paused_states: int = 64

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            if (value := getattr(self, name)) is not getattr(SchedulerOptions, name):
                check(name, value)
        if self.synchronous and self.sampler == "tpe":
            raise ValueError(
                "sampler='tpe' depends on the order in which results arrive, so it cannot be "
                "synchronous. Use sampler='sobol' or synchronous=False."
            )


def _check_plateau_tolerance(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value!r}.")


def _check_significance_level(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 0.5:
        raise ValueError(f"{name} must be between 0 and 0.5, such as 0.05, got {value!r}.")


_CHECKS: dict[str, Callable[[str, Any], None]] = {
    "synchronous": partial(check_choice, choices=(False, True)),
    "sampler": partial(check_choice, choices=("random", "sobol", "tpe")),
    "eval_interval": check_count,
    "rank_by": partial(check_choice, choices=("last", "best", "window")),
    "window": check_count,
    "plateau_patience": check_count,
    "plateau_tolerance": _check_plateau_tolerance,
    "survival_probability": check_probability,
    "paired_test_level": _check_significance_level,
    "validation_subset": check_fraction,
    "max_total_resource": check_positive,
    "stop_at_one_trial": partial(check_choice, choices=(False, True)),
    "max_paused_states": lambda name, value: check_count(name, value, 0),
}


def resolve_options(options: SchedulerOptions | None) -> SchedulerOptions:
    """Return the user's `options`, or the defaults for None."""
    if options is None:
        return SchedulerOptions()
    if not isinstance(options, SchedulerOptions):
        raise TypeError(f"options must be a cookoff.SchedulerOptions or None, got {options!r}.")
    return options


def get_evaluation_points(start: int, end: int, options: SchedulerOptions) -> list[int]:
    """Return the amounts of the resource in (`start`, `end`) to evaluate at, followed by `end`."""
    interval = options.eval_interval
    if interval is None:
        return [end]
    return [*range((start // interval + 1) * interval, end, interval), end]


def compute_ranking_loss(losses: Sequence[float], options: SchedulerOptions) -> float:
    """Return the loss to tell the scheduler, from a trial's `losses` on one set of rows."""
    if options.rank_by == "last" or not math.isfinite(losses[-1]):
        return losses[-1]
    if options.rank_by == "best":
        return min(losses)
    recent_losses = losses[-options.window :]
    return sum(recent_losses) / len(recent_losses)


def has_plateaued(losses: Sequence[float], options: SchedulerOptions) -> bool:
    """Return whether none of the last `plateau_patience` losses improved on the earlier ones."""
    patience = options.plateau_patience
    if patience is None or len(losses) <= patience:
        return False
    best_loss = min(losses[:-patience])
    return min(losses[-patience:]) >= best_loss - options.plateau_tolerance * abs(best_loss)


def select_validation_rows(
    n_rows: int, rung: int, n_rungs: int, seed: int, options: SchedulerOptions
) -> np.ndarray:
    """Return the indices, among `n_rows` validation rows, on which all trials of `rung` score."""
    if options.validation_subset is None or rung == n_rungs - 1:
        return np.arange(n_rows)
    # R² needs two rows.
    n_selected = min(n_rows, max(2, math.ceil(options.validation_subset * n_rows)))
    return np.sort(np.random.default_rng([seed, rung]).choice(n_rows, n_selected, replace=False))
