"""The ways in which a fit obtains its ensemble: by a search, or from an earlier model's members."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from cookoff.automl.budget import Budget
from cookoff.automl.config import FitConfig
from cookoff.automl.data.dataset import Dataset
from cookoff.automl.data.preparation import PreparedData, Preparer, RowPlan, prepare_table
from cookoff.automl.ensemble.postprocessing import build_ensemble
from cookoff.automl.ensemble.selection import EnsembleFit
from cookoff.automl.forecasting.series import prepare_series
from cookoff.automl.forecasting.trend import prepare_trend
from cookoff.automl.search.retraining import refit_ensemble, retrain_members
from cookoff.automl.search.run_directory import RunDirectory
from cookoff.automl.search.runner import SearchResult, run_search
from cookoff.families.base import Family
from cookoff.families.forecasting import SimpleForecastFamily
from cookoff.families.registry import FAMILIES
from cookoff.model.ensemble import Ensemble, MemberSpec
from cookoff.model.history import FitStopReason
from cookoff.model.model import Model
from cookoff.search.workers import Workers
from cookoff.splits.splitter import Fold

#: The first that accepts a dataset prepares it.
PREPARERS: tuple[Preparer, ...] = (prepare_series, prepare_trend, prepare_table)
# Retraining needs no search, so by default it is sized for this fraction of the fit's budget.
_RETRAIN_BUDGET_FRACTION = 0.5


class Strategy(Protocol):
    """What differs between a fit and a refit. `fit_model` calls each method once, in order."""

    @property
    def previous_model(self) -> Model | None:
        """The model that is refitted, if any."""

    def prepare_data(self, dataset: Dataset, config: FitConfig) -> PreparedData:
        """Return the training set and its folds."""

    def fit_ensemble(
        self, prepared: PreparedData, config: FitConfig, workers: Workers, budget: Budget
    ) -> tuple[EnsembleFit | None, SearchResult]:
        """Return the validated ensemble, or None if no trial finished, and the trials' records."""


class Search:
    """Search for the members, resuming from `config.run_dir` if it holds a run."""

    previous_model = None

    def prepare_data(self, dataset: Dataset, config: FitConfig) -> PreparedData:
        self._run_directory = RunDirectory(dataset, config)
        return _apply_preparers(dataset, config, self._run_directory.load_row_plan(), None)

    def fit_ensemble(
        self, prepared: PreparedData, config: FitConfig, workers: Workers, budget: Budget
    ) -> tuple[EnsembleFit | None, SearchResult]:
        with self._run_directory.open(prepared):
            trials = run_search(prepared.data, config, workers, self._run_directory, budget)
        return build_ensemble(trials, prepared.data) if trials.weights else None, trials


@dataclass(frozen=True)
class Retrain:
    """Train the members of `previous_model` on new folds, with the same hyperparameters."""

    previous_model: Model

    def make_config(self, custom_families: Iterable[Family] = (), **overrides: Any) -> FitConfig:
        """Return the stored configuration, with those `FitConfig` fields that are not None.

        Only an overridden `time_budget` is a deadline.
        """
        history, members = self.previous_model.history, list_members(self.previous_model.ensemble)
        stored = history.config
        overrides = {name: value for name, value in overrides.items() if value is not None}
        if stored.metric is None and "metric" not in overrides:
            raise ValueError(
                f"The model's metric was the function {history.metric}, which a model does not "
                "store. Pass it as metric=."
            )
        if not members:
            raise ValueError("No trial finished in this model's search, so fit a new one instead.")
        families = FAMILIES | {family.name: family for family in custom_families}
        names = dict.fromkeys(spec.family for spec, _ in members)
        names.pop(SimpleForecastFamily.name, None)  # `prepare_series` adds that family.
        if unknown := [name for name in names if name not in families]:
            raise ValueError(
                f"The family {unknown[0]} is not cookoff's, so refit the AutoRegressor that holds "
                "it."
            )
        defaults: dict[str, Any] = {
            "time_budget": stored.time_budget and _RETRAIN_BUDGET_FRACTION * stored.time_budget,
            "metric": stored.metric,
            "bounds": stored.bounds,
            "allowed_targets": stored.allowed_targets,
            "seed": stored.seed,
        }
        return FitConfig(
            **defaults | overrides,
            has_deadline="time_budget" in overrides,
            max_trials=len(members),
            requested_families=[families[name] for name in names] or ["linear"],
        )

    def prepare_data(self, dataset: Dataset, config: FitConfig) -> PreparedData:
        return _apply_preparers(dataset, config, None, self.previous_model)

    def fit_ensemble(
        self, prepared: PreparedData, config: FitConfig, workers: Workers, budget: Budget
    ) -> tuple[EnsembleFit | None, SearchResult]:
        members = list_members(self.previous_model.ensemble)
        trials = retrain_members(members, prepared.data, config, workers, budget)
        return build_ensemble(trials, prepared.data), trials


@dataclass(frozen=True)
class RetrainWithTestRows:
    """Train each member of `previous_model` once, on its training rows and its `test_rows`.

    This needs no folds, because the model's errors on the test rows calibrate the intervals.
    """

    previous_model: Model
    test_rows: np.ndarray
    #: The training time, even if the search has overrun the budget.
    min_seconds: float = math.inf

    def prepare_data(self, dataset: Dataset, config: FitConfig) -> PreparedData:
        prepared = prepare_table(dataset, config)
        is_test = np.isin(prepared.plan.rows, self.test_rows)
        if not is_test.any():
            raise RuntimeError("time or memory allowed training on no more rows.")
        folds = [Fold(np.flatnonzero(~is_test), np.flatnonzero(is_test))]
        return replace(
            prepared,
            plan=replace(prepared.plan, folds=folds, groups=None),
            data=replace(prepared.data, folds=folds),
            warnings=[],  # The first fit gave them.
            validates_on_test_rows=True,
        )

    def fit_ensemble(
        self, prepared: PreparedData, config: FitConfig, workers: Workers, budget: Budget
    ) -> tuple[EnsembleFit | None, SearchResult]:
        model, data, rows = self.previous_model, prepared.data, prepared.data.validation_rows
        encoded = model.schema.encode(prepared.dataset.X.take(prepared.plan.rows[rows]))
        predictions, _, disagreement = model.estimate_encoded(encoded, n_jobs=config.n_jobs).T
        scaler = data.objective.scaler
        disagreement = disagreement * model.target_scaler.std / scaler.std
        fit = EnsembleFit(
            model.ensemble, scaler.transform(predictions)[:, None], rows, disagreement
        )
        deadline = max(budget.planned_end, budget.get_time() + self.min_seconds)
        fit = refit_ensemble(fit, data, config, workers, budget, deadline, has_new_rows=True)
        if fit.ensemble is model.ensemble:
            raise RuntimeError(fit.warnings[0])
        return fit, SearchResult({}, [], {}, [], workers.n_slots, FitStopReason.RETRAINED, [])


def list_members(ensemble: Ensemble) -> list[tuple[MemberSpec, float]]:
    """Return the specification and weight of each member. The linear baseline has none."""
    pairs = zip(ensemble.members, ensemble.weights, strict=True)
    return [(member.spec, weight) for member, weight in pairs if member.spec]


def _apply_preparers(
    dataset: Dataset, config: FitConfig, plan: RowPlan | None, previous: Model | None
) -> PreparedData:
    return next(filter(None, (prepare(dataset, config, plan, previous) for prepare in PREPARERS)))
