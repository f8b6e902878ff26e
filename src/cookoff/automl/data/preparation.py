"""The first stage of a fit: select the rows and the folds, encode the table and learn from text."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from cookoff.automl.config import DEFAULT_TIME_BUDGET, FitConfig
from cookoff.automl.data.dataset import Dataset
from cookoff.automl.data.folds import MEMORY_FRACTION, count_job_threads, plan_folds, sample_rows
from cookoff.automl.data.training_set import TrainingRows, TrainingSet
from cookoff.automl.groups.selection import RowGroups, restrict_splitter, select_rows, split_rows
from cookoff.columns.checks import list_data_warnings
from cookoff.columns.schema import Schema
from cookoff.columns.table import Table
from cookoff.features.monotone import MonotoneConstraints
from cookoff.features.text.features import EFFECTS
from cookoff.features.text.learning import (
    BYTES_PER_SECOND,
    TextTrainingData,
    count_components,
    estimate_seconds_per_row,
    find_token_columns,
    fit_text_features,
)
from cookoff.forecasting.temporal import TemporalTransformer
from cookoff.machine import get_total_memory, resolve_n_jobs
from cookoff.model.history import History
from cookoff.model.model import Model
from cookoff.objectives.bounds import resolve_bounds
from cookoff.objectives.objective import fit_objective
from cookoff.splits.splitter import Fold, Splitter

# The fractions of the budget that text gets by default, and before rows are dropped for it.
_TEXT_BUDGET_FRACTION, _MAX_TEXT_BUDGET_FRACTION = 0.2, 0.35
# A large matrix product is split in two, so more cores seldom help.
_MAX_TEXT_CORES = 2
# Several folds need three batches of regressions, and a single fold needs one.
_TEXT_FOLDS_COST_FACTOR = 2
# Frequent categories gain nothing from the tokens of their names, which are slow in a large table.
_FREQUENT_CATEGORY_ROWS, _LARGE_TABLE_ROWS = 200, 50_000
# Above this skewness, a few large targets would determine the coefficient of every word.
_MAX_TEXT_TARGET_SKEWNESS = 1.5


@dataclass(frozen=True)
class RowPlan:
    """Every choice that a checkpoint depends on. A run directory stores it."""

    schema: Schema
    #: The dataset's rows that are trained on, the duplicate count of each, and its weight.
    rows: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    #: Their indices are positions in `rows`.
    folds: list[Fold]
    #: The core-seconds for learning from text, which a resumed run must not change.
    text_seconds: float = 0.0
    #: For series, where a row may recur: the periods from its forecast origin to each of `rows`.
    lead_times: np.ndarray | None = None
    #: The seconds that the folds were planned for, times the threads per job.
    core_seconds: float = DEFAULT_TIME_BUDGET
    #: None if the rows are independent.
    groups: RowGroups | None = None

    @property
    def has_known_groups(self) -> bool:
        """Whether new rows can match an inferred group by its key."""
        return self.groups is not None and bool(self.groups.key_columns)

    @property
    def splits_groups(self) -> bool:
        """Whether `folds` split those groups, so that new groups need a validation of their own."""
        return self.has_known_groups and self.groups is not None and not self.groups.has_lookup


@dataclass(frozen=True)
class PreparedData:
    """A training set, with what the stages after the search need to know about its origin.

    This class is for a table whose rows are the training examples. A `Preparer` that transforms
    the rows or the target returns a subclass, so that the pipeline treats all tables alike.
    """

    dataset: Dataset
    plan: RowPlan
    #: The plan's schema, with the features that were learned from text.
    schema: Schema
    data: TrainingSet
    warnings: list[str]
    #: What the model applies to encoded rows and to its members' predictions.
    temporal_transformer: TemporalTransformer | None = None
    #: Whether the validation rows are a test set, and so had no part in selecting the ensemble.
    validates_on_test_rows: bool = field(default=False, kw_only=True)

    def get_calibration_data(self) -> tuple[TrainingSet, Schema | None]:
        """Return the rows that calibrate the intervals, and the schema of their `X`, if any."""
        return self.data, self.schema

    def get_background_rows(self) -> TrainingRows:
        """Return encoded rows from which to sample the background of explanations."""
        original = self.data.original
        return TrainingRows(original.X, original.y_standardized, original.weights)

    def extend_history(
        self, history: History, rows: np.ndarray, predictions: np.ndarray
    ) -> History:
        """Return `history` with what is specific to this preparation.

        `predictions` are the out-of-fold predictions for `rows`, on the original scale.
        """
        return history


class Preparer(Protocol):
    """Prepares one kind of table, such as series."""

    def __call__(
        self, dataset: Dataset, config: FitConfig, plan: RowPlan | None, previous: Model | None
    ) -> PreparedData | None:
        """Return None if `dataset` is not of that kind.

        `plan` is that of a resumed run, and `previous` the model whose members will be retrained.
        """


class _TextPlan(NamedTuple):
    seconds: float = 0.0
    max_rows: float = math.inf
    #: An estimate of the number of features that text adds.
    n_features: int = 0
    allows_several_folds: bool = True


def prepare_table(
    dataset: Dataset, config: FitConfig, plan: RowPlan | None = None, previous: Model | None = None
) -> PreparedData:
    """Use the rows as they are. This is the `Preparer` that accepts every dataset."""
    if plan is None:
        plan, X = _plan_rows(dataset, config)
    else:
        X = plan.schema.encode(dataset.X.take(plan.rows))
    data = build_training_set(dataset, config, plan, X)
    warnings = list_data_warnings(
        plan.schema, X, data.y, has_time=dataset.splitter.time is not None
    )
    prepared = PreparedData(dataset, plan, plan.schema, data, warnings)
    if plan.text_seconds:
        prepared = _add_text_features(prepared, config.n_jobs)
    if (n_used := int(plan.counts.sum())) < len(dataset.y):
        prepared.warnings.append(
            f"Time or memory allowed training on {n_used:,} of {len(dataset.y):,} rows."
        )
    return prepared


def build_training_set(
    dataset: Dataset, config: FitConfig, plan: RowPlan, X: np.ndarray
) -> TrainingSet:
    """Return the training set of `plan`, whose encoded rows are `X`."""
    y, weights = dataset.y[plan.rows], plan.weights / plan.weights.mean()
    bounds = resolve_bounds(config.bounds, dataset.y)
    objective = fit_objective(
        config.metric, y, weights, is_weighted=dataset.is_weighted, bounds=bounds
    )
    return TrainingSet(
        X,
        plan.schema.n_categories,
        y,
        weights,
        objective,
        restrict_splitter(dataset.splitter, plan.rows, len(dataset.y), plan.groups),
        plan.folds,
        {family.name: family for family in config.families},
        config.seed,
        config.options,
        monotone=MonotoneConstraints.from_schema(plan.schema, dataset.monotone),
        requirements=objective.requirements | dataset.requirements,
        core_seconds=plan.core_seconds,
        n_threads=count_job_threads(config),
    )


def _plan_rows(dataset: Dataset, config: FitConfig) -> tuple[RowPlan, np.ndarray]:
    """Return a new plan, and its encoded rows."""
    schema, n_rows = dataset.schema, len(dataset.y)
    text = _plan_text(schema, dataset.X, config)
    n_features = len(schema.features) + text.n_features
    sample = sample_rows((n_rows, n_features), dataset.splitter, config.time_budget, text.max_rows)
    subset = dataset if len(sample) == n_rows else dataset.take(sample)
    X = schema.encode(subset.X)
    rows, indices, weights, groups = select_rows(
        subset, X, always_sorted=config.time_budget is None
    )
    if not np.array_equal(rows, np.arange(len(X))):
        X = X[rows]
    n_threads = count_job_threads(config)
    seconds = config.planned_seconds if text.allows_several_folds else 0.0
    rarity = config.base_metric.estimate_rarity(subset.y, subset.weights)

    def make_folds(splitter: Splitter, row_count: int) -> list[Fold]:
        return plan_folds((row_count, n_features), splitter, seconds, rarity, n_threads)

    splitter = restrict_splitter(subset.splitter, rows, len(sample), groups)
    plan = RowPlan(
        schema,
        sample[rows],
        np.bincount(indices),
        weights,
        split_rows(splitter, len(rows), groups, make_folds),
        text.seconds,
        core_seconds=n_threads * config.planned_seconds,
        groups=groups,
    )
    return plan, X


def _plan_text(schema: Schema, table: Table, config: FitConfig) -> _TextPlan:
    names = find_token_columns(schema)
    category_counts = (len(schema.encoders[name].categories) for name in names)
    if all(
        count and table.n_rows > max(_LARGE_TABLE_ROWS, _FREQUENT_CATEGORY_ROWS * count)
        for count in category_counts
    ):
        return _TextPlan()
    row_seconds = estimate_seconds_per_row(schema, table)
    required_seconds = row_seconds * table.n_rows
    # Without a time budget, only memory limits the rows, and `n_jobs` must not change the result.
    max_seconds, n_cores = MEMORY_FRACTION * get_total_memory() / BYTES_PER_SECOND, _MAX_TEXT_CORES
    if config.time_budget is not None:
        n_cores = min(n_cores, resolve_n_jobs(config.n_jobs, default=-1))
        max_seconds = min(max_seconds, _MAX_TEXT_BUDGET_FRACTION * n_cores * config.time_budget)
    default_seconds = _TEXT_BUDGET_FRACTION * n_cores * config.planned_seconds
    seconds = max(default_seconds, min(required_seconds, max_seconds))
    return _TextPlan(
        seconds,
        max_rows=max_seconds / row_seconds,
        n_features=len(names) * (len(EFFECTS) + count_components(len(names))),
        allows_several_folds=_TEXT_FOLDS_COST_FACTOR * required_seconds <= seconds,
    )


def _add_text_features(prepared: PreparedData, n_jobs: int | None) -> PreparedData:
    data, plan, y = prepared.data, prepared.plan, prepared.data.y_standardized
    is_skewed = np.average(y**3, weights=data.weights) > _MAX_TEXT_TARGET_SKEWNESS
    y_unskewed = data.objective.fit_transformer("log", y).transform(y) if is_skewed else None
    table = prepared.dataset.X.take(plan.rows)
    rows = TextTrainingData(
        plan.schema, table, data.X, data.y, y, y_unskewed, data.weights, data.splitter, data.folds
    )
    schema, X, effects, warnings = fit_text_features(
        rows, plan.text_seconds, resolve_n_jobs(n_jobs, default=-1)
    )
    data = replace(data, X=X, n_categories=schema.n_categories, text_effects=effects)
    return replace(prepared, schema=schema, data=data, warnings=[*prepared.warnings, *warnings])
