"""The validated configuration of a fit."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from cookoff.automl.data.dataset import Dataset
from cookoff.automl.search.policy import Policy
from cookoff.families.base import Family
from cookoff.families.registry import FAMILIES
from cookoff.objectives.metrics import Metric
from cookoff.objectives.registry import resolve_metric
from cookoff.search.options import SchedulerOptions
lazy from cookoff.families.estimator import build_estimator_families

DEFAULT_TIME_BUDGET = 10.0


@dataclass(frozen=True)
class HoldoutConfig:
    """The test set that is held out before a fit."""

    #: The fraction of the rows. With 0 there is no test set.
    test_size: float
    #: Whether the final model also trains on the test rows. If None, it does with `time`, and
    #: where most rows repeat an inferred key.
    refit: bool | None = None

    def should_refit(self, dataset: Dataset, *, repeats_keys: bool = False) -> bool:
        if self.refit is not None:
            return self.refit
        return dataset.splitter.time is not None or repeats_keys

    def get_identity(self, dataset: Dataset) -> dict[str, Any]:
        """Return the entries of a run directory's header that must match to resume it."""
        return {"refit": self.should_refit(dataset), "test_size": self.test_size}


@dataclass(frozen=True, kw_only=True)
class FitConfig:
    """The options that do not describe the rows. See `AutoRegressor` for the uncommented ones."""

    #: Defaults to `DEFAULT_TIME_BUDGET` unless `max_trials` is set, where None is no limit.
    time_budget: float | None = None
    #: If False, `time_budget` only sizes the work: no job times out, and an overrun is no error.
    has_deadline: bool = True
    max_trials: int | None = None
    #: Names, estimators or `Family` objects. None is all built-in families.
    requested_families: Any = None
    #: The families to train. Defaults to those that `requested_families` names.
    families: tuple[Family, ...] = ()
    metric: Any = "rmse"
    bounds: Any = None
    n_jobs: int | None = None
    executor: Any = None
    run_dir: Path | None = None
    options: SchedulerOptions = field(default_factory=SchedulerOptions)
    policy: Policy = field(default_factory=Policy)
    seed: int = 0
    verbose: bool = False
    #: Target values that are exempt from the outlier check.
    allowed_targets: tuple[float, ...] = ()
    #: None if the caller does not test the model.
    holdout: HoldoutConfig | None = None

    def __post_init__(self) -> None:
        seconds, trials = self.time_budget, self.max_trials
        if seconds is not None and not (_is_number(seconds, Real) and 0 < seconds < math.inf):
            raise ValueError(f"time_budget must be a positive number of seconds, got {seconds!r}.")
        if trials is not None and not (_is_number(trials, Integral) and trials >= 1):
            raise ValueError(f"max_trials must be an integer of at least 1, got {trials!r}.")
        if seconds is None and trials is None:
            object.__setattr__(self, "time_budget", DEFAULT_TIME_BUDGET)
        if not callable(self.metric):
            object.__setattr__(self, "metric", self.base_metric.name)
        if not self.families:
            object.__setattr__(self, "families", _resolve_families(self.requested_families))

    @property
    def base_metric(self) -> Metric:
        """The built-in metric that `metric` names. RMSE stands in for a callable."""
        return resolve_metric(self.metric)

    @property
    def planned_seconds(self) -> float:
        """The duration that folds and rungs are sized for, even without a time budget."""
        return self.time_budget or DEFAULT_TIME_BUDGET


def _resolve_families(requested: Any) -> tuple[Family, ...]:
    """Return the built-in families in the registry's order, followed by the user-defined ones."""
    if requested is None:
        return tuple(FAMILIES.values())
    if isinstance(requested, str):
        requested = [name.strip() for name in requested.split(",")]
    is_single = _is_estimator(requested) or not isinstance(requested, Iterable)
    entries = [requested] if is_single else list(requested)
    names = [entry for entry in entries if isinstance(entry, str)]
    custom: list[Family] = [entry for entry in entries if isinstance(entry, Family)]
    if estimators := [e for e in entries if _is_estimator(e) and not isinstance(e, Family)]:
        custom += build_estimator_families(
            estimators, taken_names=[family.name for family in custom]
        )
    if not entries or len(names) + len(custom) < len(entries) or not set(names) <= set(FAMILIES):
        raise ValueError(
            f"families must be among {', '.join(FAMILIES)}, or scikit-learn regressors, "
            f"(regressor, space) pairs or Family objects; got {entries!r}."
        )
    families = (*(family for name, family in FAMILIES.items() if name in names), *custom)
    if len({family.name for family in families}) < len(families):
        raise ValueError(f"Each family needs its own name, got {[f.name for f in families]}.")
    return families


def _is_estimator(entry: Any) -> bool:
    """Return True for an estimator, or an (estimator, search space) pair."""
    if isinstance(entry, tuple | list) and len(entry) == 2:
        estimator, space = entry
        branches = space if isinstance(space, list) else [space]
        return hasattr(estimator, "get_params") and all(isinstance(b, Mapping) for b in branches)
    return hasattr(entry, "get_params")


def _is_number(value: Any, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)
