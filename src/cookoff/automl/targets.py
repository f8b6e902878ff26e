"""The one loop over targets: each is fitted in turn, with an equal part of the time budget."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from cookoff.automl.budget import Budget, Clock
from cookoff.automl.config import FitConfig
from cookoff.automl.data.dataset import Dataset
from cookoff.automl.data.holdout import Holdout, split_holdout
from cookoff.automl.forecasting.series import get_forecast_arguments
from cookoff.automl.pipeline import check_dataset, fit_model
from cookoff.automl.search.run_directory import get_target_directory, restore_holdout
from cookoff.automl.strategies import Retrain, RetrainWithTestRows, Search, Strategy, list_members
from cookoff.columns.cells import quote_values
from cookoff.model.history import FitStopReason
from cookoff.model.model import Model, name_target_in_errors
from cookoff.search.jobs import WorkersLostError

# With less, preprocessing and calibration would consume all of a target's time.
_MIN_SECONDS_PER_TARGET = 0.2
# The folds are unknown when time is reserved for the test rows. Most large tables have two.
_TYPICAL_FOLD_COUNT = 2


@dataclass(eq=False)
class TargetFit:
    """The inputs of one target's fit, and the models that `fit_targets` has stored so far."""

    dataset: Dataset
    config: FitConfig
    strategy: Strategy = field(default_factory=Search)
    holdout: Holdout | None = None
    #: `dataset` without the test rows.
    training_dataset: Dataset = field(init=False)
    #: The model of `training_dataset`.
    tested_model: Model | None = None
    #: The model to save, which may have trained on the test rows too.
    model: Model | None = None

    def __post_init__(self) -> None:
        self._set_holdout(self.holdout)

    def restore_holdout(self) -> None:
        """Switch to the test rows of the run that this one resumes, if they differ."""
        if self.holdout is not None:
            stored = restore_holdout(self.dataset, self.config, self.holdout)
            if not np.array_equal(stored.test, self.holdout.test):
                self._set_holdout(stored)

    def get_refit_rows(self) -> np.ndarray | None:
        """Return the test rows if the final model is to train on them too."""
        holdout, options = self.holdout, self.config.holdout
        if holdout is None or options is None:
            return None
        should_refit = options.should_refit(self.dataset, repeats_keys=holdout.repeats_keys)
        return holdout.test if should_refit else None

    def _set_holdout(self, holdout: Holdout | None) -> None:
        self.holdout = holdout
        self.training_dataset = self.dataset.take(holdout.train) if holdout else self.dataset


def plan_targets(datasets: Mapping[str, Dataset], config: FitConfig) -> dict[str, TargetFit]:
    """Validate each target, and assign its time budget, run directory and test rows."""
    n_targets, seconds, run_dir = len(datasets), config.time_budget, config.run_dir
    if n_targets > 1 and seconds is not None and seconds < _MIN_SECONDS_PER_TARGET * n_targets:
        raise ValueError(
            f"{n_targets} targets share one budget, which must be at least "
            f"{math.ceil(_MIN_SECONDS_PER_TARGET * n_targets)} s. Give that, or fewer targets."
        )
    if n_targets > 1 and seconds is not None:
        config = replace(config, time_budget=seconds / n_targets)
    test_size, targets = config.holdout and config.holdout.test_size, {}
    for index, (name, dataset) in enumerate(datasets.items()):
        with name_target_in_errors(name if n_targets > 1 else ""):
            check_dataset(dataset, config)
            holdout = split_holdout(dataset, test_size) if test_size else None
        target_config = replace(config, run_dir=run_dir and get_target_directory(run_dir, index))
        targets[name] = TargetFit(dataset, target_config, holdout=holdout)
    return targets


def fit_targets(
    targets: Mapping[str, TargetFit], clock: Clock, *, raise_on_worker_loss: bool = False
) -> None:
    """Fit each target, and store its models in it. `clock` times the first target.

    KeyboardInterrupt and WorkersLostError are raised after storing the best model so far, if any.
    """
    datasets: list[Dataset] = []
    for target in targets.values():
        target.restore_holdout()
        config, refit_rows = target.config, target.get_refit_rows()
        budget = Budget(clock, config.time_budget, config.has_deadline)
        if refit_rows is not None:
            budget = budget.reserve(fraction=config.policy.get_refit_fraction(_TYPICAL_FOLD_COUNT))
        datasets.append(_reuse_schema(target.training_dataset, datasets))
        model = fit_model(datasets[-1], config, target.strategy, budget)
        target.model = target.tested_model = model
        if model.history.stop_reason == FitStopReason.INTERRUPTED:
            raise KeyboardInterrupt
        if model.history.stop_reason == FitStopReason.WORKERS_LOST and raise_on_worker_loss:
            raise WorkersLostError("The workers were lost.")
        if refit_rows is not None:
            target.model = refit_with_test_rows(model, target.dataset, refit_rows, config, budget)
        # The next target compensates for an overrun, with up to half of its time.
        seconds = config.time_budget or 0.0
        clock = Clock(min(max(0.0, clock.get_time() - seconds), seconds / 2))


def get_fitted_models(targets: Mapping[str, TargetFit]) -> dict[str, Model]:
    """Return the model of each target that has one so far."""
    return {name: target.model for name, target in targets.items() if target.model}


def describe_covered_targets(fitted: Collection[str], requested: Collection[str]) -> str:
    """Return a sentence that lists the targets which the model of an interrupted fit predicts."""
    missing = [name for name in requested if name not in fitted]
    exception = f", but not {quote_values(missing)}" if missing else ""
    return f"It covers {quote_values(fitted)}{exception}."


def refit_with_test_rows(
    model: Model, dataset: Dataset, test_rows: np.ndarray, config: FitConfig, budget: Budget
) -> Model:
    """Retrain `model` on all of `dataset`, in the time that its fit's `budget` had reserved.

    The result has the history of `model`. If retraining fails, it is `model` with a warning.
    """
    if not list_members(model.ensemble):  # No trial finished.
        return model
    refitted, warnings = model, []
    for arguments in _plan_refit_attempts(model, dataset, test_rows, config, budget):
        try:
            refitted = fit_model(*arguments)
        except (RuntimeError, ValueError) as error:
            warnings = [f"The saved model has not seen the test rows: {error}"]
        else:
            warnings = refitted.history.notes
            break
    if refitted.history.stop_reason == FitStopReason.INTERRUPTED:
        raise KeyboardInterrupt
    warnings = list(dict.fromkeys([*model.history.notes, *warnings]))
    history = replace(model.history, seconds=budget.get_time(), notes=warnings)
    return replace(refitted, history=history)


def _plan_refit_attempts(
    model: Model, dataset: Dataset, test_rows: np.ndarray, config: FitConfig, budget: Budget
) -> Iterator[tuple[Dataset, FitConfig, Strategy, Budget | None]]:
    """Yield the arguments of `fit_model`, until one call succeeds."""
    seconds, reserved_seconds = budget.seconds, math.inf
    if seconds is not None:
        reserved_seconds = seconds - budget.planned_end
        reserved_seconds += config.policy.get_postprocessing_seconds(seconds)
    if model.temporal_transformer is None and not model.history.inferred_groups:
        strategy = RetrainWithTestRows(model, test_rows, reserved_seconds / 2)
        yield dataset, config, strategy, Budget(budget.clock, seconds, is_strict=False)
        return
    # Forecasters and inferred groups depend on the rows, so they need new folds.
    retrain, dataset = Retrain(model), replace(dataset, **get_forecast_arguments(model))
    config = retrain.make_config(
        config.families,
        time_budget=seconds and max(seconds - budget.get_time(), reserved_seconds),
        metric=config.metric,
        n_jobs=config.n_jobs,
        executor=config.executor,
    )
    yield dataset, config, retrain, None
    if model.history.inferred_groups:  # It would mispredict every row of a group that it lacks.
        yield dataset, replace(config, has_deadline=False), retrain, None


def _reuse_schema(dataset: Dataset, earlier: list[Dataset]) -> Dataset:
    """Reuse the table and the schema of an earlier target with the same rows and column kinds."""
    for other in earlier:
        has_same_rows = np.array_equal(other.row_numbers, dataset.row_numbers)
        if has_same_rows and other.columns == dataset.columns:
            return replace(dataset, X=other.X, known_schema=other.schema)
    return dataset
