"""Refit a model on new rows, and check that the result can replace it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cookoff.automl.data.dataset import Dataset
from cookoff.automl.forecasting.series import describe_lost_history, get_forecast_arguments
from cookoff.automl.pipeline import check_dataset
from cookoff.automl.strategies import Retrain
from cookoff.automl.targets import TargetFit, fit_targets, get_fitted_models
from cookoff.automl.warm_up import start_clock
from cookoff.columns.refit import FittedFormats
from cookoff.columns.rows import warn_if_reordered
from cookoff.columns.schema import get_selectable_kinds
from cookoff.columns.table import Table
from cookoff.families.base import Family
from cookoff.model.model import Model, name_target_in_errors
from cookoff.objectives.metrics import Metric, MetricKind
from cookoff.objectives.registry import get_report_metric
from cookoff.report.evaluation import get_validation_sample
from cookoff.report.formatting import format_metric, format_number

# (ratio of errors, fraction of resamples that exceed it): the growth is large, and is not chance.
_DEGRADATION_LIMITS = ((1.5, 0.5), (1.15, 0.99))
# With `time`, the two models are validated on different periods, and some periods are harder.
_RATIO_FACTOR_IN_TIME = 2.0
# As a fraction of a constant prediction's error. Two nearly exact fits differ by any factor.
_NEGLIGIBLE_ERROR = 0.03
_RESAMPLE_COUNT = 200
_CONSTANT_LEVELS = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)


class TargetRows(NamedTuple):
    """The new rows of one target."""

    X: Any
    y: Any
    #: Those of the rows in their file, for error messages.
    line_numbers: np.ndarray | None = None


def refit_targets(
    models: Mapping[str, Model],
    rows: Sequence[TargetRows],
    roles: Mapping[str, Any],
    *,
    history_loss_remedy: str | None,
    date_order: str | None = None,
    time_budget: float | None = None,
    custom_families: Iterable[Family] = (),
    **overrides: Any,
) -> dict[str, Model]:
    """Retrain the members of each target's model on its `rows`.

    `roles` holds `sample_weight`, `groups`, `time`, `series`, `horizon` or `cv`, and `overrides`
    holds fields of `FitConfig`. In both, None selects the value of the fit. Rows that lack some of
    a forecaster's history raise ValueError with `history_loss_remedy`, unless that is None.
    `date_order` takes precedence over the fitted order, for ambiguous dates inside strings.
    """
    overrides["time_budget"] = time_budget and time_budget / len(models)
    configs = [Retrain(m).make_config(custom_families, **overrides) for m in models.values()]
    clock, targets = start_clock(configs[0]), {}
    for (name, model), config, target_rows in zip(models.items(), configs, rows, strict=True):
        with name_target_in_errors(name):
            dataset = _build_dataset(model, target_rows, roles, configs[0].seed, date_order)
            if history_loss_remedy and (message := describe_lost_history(model, dataset)):
                raise ValueError(f"{message} To discard them, {history_loss_remedy}.")
            check_dataset(dataset, config)
        targets[name] = TargetFit(dataset, config, Retrain(model))
    fit_targets(targets, clock)
    return get_fitted_models(targets)


def _build_dataset(
    model: Model, rows: TargetRows, roles: Mapping[str, Any], seed: int, date_order: str | None
) -> Dataset:
    """Read the model's columns as the same kinds. Only categories and ranges are learned again."""
    warn_if_reordered(rows.X, y=rows.y, **roles)
    table, schema, stored = Table.wrap(rows.X), model.schema, model.history.config
    schema.locate_columns(table)  # Raises if a column is missing.
    if schema.has_names and not table.has_names:  # The new model must match columns by name too.
        table = Table({name: table.get_series(i) for i, name in enumerate(schema.columns)})
    names = schema.columns if schema.has_names else table.names
    new_names = dict(zip(schema.columns, names, strict=False))
    arguments = _resolve_roles(model, table, roles)
    if forecast := get_forecast_arguments(model):
        forecast["series"] = [new_names[name] for name in forecast["series"]]
        arguments = forecast | arguments

    formats = FittedFormats(schema, new_names)
    kinds = {new_names[n]: kind for n, kind in stored.unused_columns.items()} | formats.kinds
    expected = tuple(name for name in table.names if name in kinds)
    all_kinds = {name: kinds.get(name, "ignore") for name in table.names}
    monotone = {new_names[name]: sign for name, sign in stored.monotone.items()}
    role_columns = [name for name in arguments.values() if isinstance(name, str)]
    dataset = Dataset.from_arguments(
        formats.parse_table(table, {*expected, *role_columns, *arguments.get("series", ())}),
        formats.parse_target(rows.y),
        columns={name: kind for name, kind in all_kinds.items() if kind in get_selectable_kinds()},
        monotone={name: sign for name, sign in monotone.items() if name in table.names},
        seed=seed,
        line_numbers=rows.line_numbers,
        **arguments,
    )
    schema = formats.restore_formats(
        dataset.schema, dataset.X, has_names=table.has_names, date_order=date_order
    )
    return replace(dataset, known_schema=schema, expected_columns=expected)


def _resolve_roles(model: Model, table: Table, roles: Mapping[str, Any]) -> dict[str, Any]:
    """Return `roles` with those of the fit in place of None."""
    roles = {role: value for role, value in roles.items() if value is not None}
    stored = {role: name for role, name in model.history.roles.items() if role not in roles}
    for role, name in stored.items():
        if name is None:
            raise ValueError(
                f"The model was fitted with {role} as a vector, so pass {role}= for the new rows "
                "too."
            )
        if name not in table.names:
            raise ValueError(
                f"The model was fitted with {role} from the column {name!r}, which the new rows "
                "lack."
            )
    if "cv" not in roles and model.history.config.has_user_splits:
        raise ValueError(
            "The model was validated on your own splits, which it does not store. Pass them to "
            "cookoff.refit as cv=, or a number of folds."
        )
    return {"cv": model.history.config.cv} | stored | roles


def describe_degradation(old: Model, new: Model) -> str | None:
    """Return a message if `new` has a much larger validation error than `old`.

    The error must have grown both absolutely and relative to a constant prediction's, which rules
    out a change in the target's scale or range. It must have grown in nearly all bootstrap
    resamples of the validation rows, which rules out sampling noise and single outliers.
    """
    if _has_constant_target(new) and not _has_constant_target(old):  # Its own error is then 0.
        return f"The target is {format_number(new.history.target_mean)} in every new row."
    if old.history.metric != new.history.metric:
        return None
    # An old model that split the groups was validated on known ones.
    known_loss = new.history.inferred_groups.get("known_loss")
    max_known_loss = _DEGRADATION_LIMITS[0][0] * (old.history.validation_loss or 0)
    if known_loss is not None and known_loss <= max_known_loss and not old.history.inferred_groups:
        return None
    # RMSE stands in for a custom loss, whose zero and scale are unknown.
    metric, random = get_report_metric(new.history.metric), np.random.default_rng(0)
    old_loss, old_errors, old_relative = _compute_bootstrap_errors(old, metric, random)
    new_loss, new_errors, new_relative = _compute_bootstrap_errors(new, metric, random)
    factor = _RATIO_FACTOR_IN_TIME if "time" in new.history.roles else 1.0
    for ratio, min_fraction in _DEGRADATION_LIMITS:
        is_worse = new_errors > factor * ratio * old_errors
        is_worse &= new_relative > factor * ratio * old_relative + _NEGLIGIBLE_ERROR
        if is_worse.mean() < min_fraction:
            return None
    return (
        f"The refitted model is much worse: its validation {format_metric(metric.name)} is about "
        f"{format_number(new_loss)}, and was {format_number(old_loss)}. Check that the targets "
        "match their rows."
    )


def _has_constant_target(model: Model) -> bool:
    actual = get_validation_sample(model)["actual"]
    return not np.ptp(actual) and math.isclose(actual[0], model.history.target_mean)


def _compute_bootstrap_errors(
    model: Model, metric: Metric, random: np.random.Generator
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the loss on the stored validation rows, and its absolute and relative resamples."""
    rows = get_validation_sample(model)
    actual, weights = rows["actual"], rows["weight"]
    constants = [np.average(actual, weights=weights), *np.quantile(actual, _CONSTANT_LEVELS)]
    constant = min(
        constants, key=lambda value: metric(actual, np.full_like(actual, value), weights)
    )
    resamples = random.integers(len(actual), size=(_RESAMPLE_COUNT, len(actual)))

    def compute_losses(predicted: np.ndarray) -> np.ndarray:
        row_errors = metric.compute_errors(actual, predicted)
        losses = np.array([metric.aggregate_errors(row_errors[i], weights[i]) for i in resamples])
        # A deviance grows with the square of the errors.
        return np.sqrt(losses) if metric.kind is MetricKind.DEVIANCE else losses

    errors = compute_losses(rows["predicted"])
    baseline = compute_losses(np.full_like(actual, constant))
    relative = np.divide(errors, baseline, out=np.ones_like(errors), where=baseline > 0)
    return metric(actual, rows["predicted"], weights), errors, relative
