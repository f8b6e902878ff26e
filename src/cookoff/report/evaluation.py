"""Evaluate a `Model` on held-out rows: `Model.evaluate` and `Model.importance`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from cookoff.columns.cells import quote_values
from cookoff.columns.inference import parse_series
from cookoff.columns.rows import warn_if_reordered
from cookoff.columns.series import is_text
from cookoff.columns.table import Table, read_vector
from cookoff.model.base import BaseModel
from cookoff.objectives.metrics import MetricKind, compute_weighted_quantile
from cookoff.objectives.registry import get_report_metric
from cookoff.report.adapters import FeatureInfo, PredictionAdapter, to_nullable_series
from cookoff.report.inspection import Importance, compute_importances
from cookoff.report.predictions import (
    HeldOutRows,
    Predictions,
    RowLabels,
    predict_rows,
    read_baselines,
)
from cookoff.report.scoring import evaluate_holdout, score_segment
from cookoff.report.summary import to_json

_COVERAGES = (0.5, 0.8, 0.9, 0.95)
_TIME_BLOCK_COUNT = 12
# The number of predictions for `Model.importance`: in total, and its limits for one column.
_IMPORTANCE_BUDGET = 100_000
_COLUMN_BUDGET_LIMITS = 200, 5000
_IMPORTANCE_SCHEMA = {"column": pl.String, "importance": pl.Float64, "std_error": pl.Float64}
_BIN_COUNT = 10
# Up to this many distinct values, with a few rows each, are more likely codes than quantities.
_MAX_UNBINNED_VALUES = 60
_MIN_ROWS_PER_VALUE = 3


def evaluate_model(
    model: BaseModel,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    by: Any = None,
    baselines: Any = None,
) -> dict[str, Any]:
    values = None if by is None else _read_segment_values(model, X, by)
    predictions = predict_test_rows(model, X, y, sample_weight, baselines=baselines)
    metric = get_report_metric(model.history.metric)
    result = to_json(evaluate_holdout(predictions, metric))
    if values is not None:
        result["segments"] = [
            {"segment": to_json(label), **to_json(score_segment(predictions, indices, metric))}
            for label, indices in _iter_segments(values.gather(predictions.rows.indices))
        ]
    return result


def compute_importance_table(
    model: BaseModel, X: Any, y: Any, sample_weight: Any = None
) -> pl.DataFrame:
    """Return every column's permutation importance, in descending order. It is 0 if unused."""
    adapter, metric = make_model_adapter(model), get_report_metric(model.history.metric)
    budget = int(np.clip(_IMPORTANCE_BUDGET // len(adapter.columns), *_COLUMN_BUDGET_LIMITS))
    rows = HeldOutRows.from_table(X, model.schema.encode(X), y, sample_weight)
    _check_targets(model, rows)
    if rows.n_usable < 2:
        raise ValueError("Importance needs at least 2 rows with a target, to shuffle among.")
    predictions = predict_rows(adapter.predict, rows.take_first(budget))
    importances = compute_importances(adapter, predictions, list(adapter.columns), budget, metric)
    importances += [Importance(n, 0, 0) for n in model.schema.columns if n not in adapter.columns]
    table = pl.DataFrame(list(map(tuple, importances)), _IMPORTANCE_SCHEMA, orient="row")
    return table.sort("importance", descending=True, maintain_order=True)


def predict_test_rows(
    model: BaseModel,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    groups: Any = None,
    *,
    baselines: Any = None,
    row_labels: RowLabels | None = None,
    seconds: float | None = None,
    n_jobs: int | None = None,
) -> Predictions:
    """Return `predict_rows` with intervals, the built-in baselines and the user's `baselines`.

    Each of `groups` is one cluster. The default is the group column of the fit or else blocks of
    its time column, if `X` has that column.
    """
    table = model.schema.open_table(X)
    groups = _get_role_column(model, table, "groups") if groups is None else groups
    rows = HeldOutRows.from_table(X, model.schema.encode(table), y, sample_weight, groups)
    rows = replace(rows, table=table, row_labels=row_labels or rows.row_labels)
    _check_targets(model, rows)
    if groups is None and (times := _get_role_column(model, table, "time")) is not None:
        rows = replace(rows, clusters=_assign_time_blocks(model, times)[rows.indices])
    user_baselines = read_baselines(baselines, X, table.n_rows)
    estimates = []

    def predict(encoded: np.ndarray) -> np.ndarray:
        estimates.append(model.estimate_encoded(encoded, n_jobs=n_jobs))
        return estimates[-1][:, 0]

    predictions = predict_rows(predict, rows, seconds)
    encoded, is_known_group = predictions.rows.encoded, None
    intervals = _predict_intervals(model, encoded, np.concatenate(estimates[1:]), n_jobs)
    transformer = model.temporal_transformer
    built_in = {
        **({} if transformer is None else transformer.predict_naive(encoded)),
        "linear": model.predict_linear_encoded(encoded, n_jobs=n_jobs),
        **get_constant_baselines(model),
    }
    if model.known_groups is not None:
        is_known_group = model.known_groups.find_groups(model.transform_features(encoded)[0]) >= 0
    predictions = replace(predictions, intervals=intervals, is_known_group=is_known_group)
    return predictions.add_baselines(user_baselines, built_in)


def get_constant_baselines(model: BaseModel) -> dict[str, Any]:
    """Return the training mean and, for a quantile metric, that quantile of the targets."""
    metric, constants = get_report_metric(model.history.metric), {"mean": model.history.target_mean}
    if metric.kind is MetricKind.QUANTILE:
        sample, level = get_validation_sample(model), metric.quantile_level
        quantile = compute_weighted_quantile(sample["actual"], level, sample["weight"])
        constants["quantile"] = float(quantile)
    return constants


def get_validation_sample(model: BaseModel) -> dict[str, np.ndarray]:
    return {key: np.array(values, float) for key, values in model.history.validation_sample.items()}


def make_model_adapter(model: BaseModel, n_jobs: int | None = None) -> PredictionAdapter:
    """Return an adapter over the matrix of `model.schema.encode`, without the group lookup."""
    columns: dict[str, list[int]] = {}
    features = []
    for index, feature in enumerate(model.schema.features):
        columns.setdefault(feature.column, []).append(index)
        name = feature.column if feature.is_timestamp else feature.name
        decode = partial(_decode_labels, feature.labels) if feature.labels else to_nullable_series
        features.append(FeatureInfo(name, decode, feature.is_timestamp, feature.is_learned))
    predict = partial(model.drop_known_groups().predict_encoded, n_jobs=n_jobs)
    return PredictionAdapter(predict, columns, features)


def _decode_labels(labels: Sequence[str], codes: np.ndarray) -> pl.Series:
    valid_codes = list(np.arange(len(labels), dtype=float))
    return to_nullable_series(codes).replace_strict(valid_codes, labels, default=None)


def _predict_intervals(
    model: BaseModel, encoded: np.ndarray, estimates: np.ndarray, n_jobs: int | None
) -> dict[float, np.ndarray]:
    levels = {}
    with suppress(ValueError):  # A model validated on few rows rejects the higher coverages.
        for coverage in _COVERAGES:
            levels[coverage] = model.get_interval_levels(coverage)
    if not levels:
        return {}
    all_levels = np.ravel([*levels.values()])
    quantiles = model.predict_quantiles_encoded(encoded, estimates, all_levels, n_jobs=n_jobs)
    return dict(zip(levels, np.hsplit(quantiles, len(levels)), strict=True))


def _check_targets(model: BaseModel, rows: HeldOutRows) -> None:
    """Raise ValueError, naming the first such row, if a target is outside the metric's domain."""
    metric, order = get_report_metric(model.history.metric), np.argsort(rows.indices)
    if not metric.clips_targets and metric.find_invalid_targets(rows.actual).any():
        kind, labels = rows.row_labels
        metric.check_targets(rows.actual[order], kind, np.asarray(labels)[rows.indices[order]])


def _get_role_column(model: BaseModel, table: Table, role: str) -> pl.Series | None:
    name: Any = model.history.roles.get(role)
    return table.get_column(name).alias(name) if name in table.names else None


def _assign_time_blocks(model: BaseModel, times: pl.Series) -> np.ndarray:
    """Return each row's block of consecutive times. Errors within a block are correlated."""
    encoder = model.schema.encoders.get(times.name)
    if encoder is not None and encoder.parsed_kind == "date":
        times = encoder.parse(times)
    ranks = times.rank("dense").fill_null(0).to_numpy().astype(np.int64)
    return ranks * _TIME_BLOCK_COUNT // (ranks.max() + 1)


def _read_segment_values(model: BaseModel, X: Any, by: Any) -> pl.Series:
    """Resolve `by` to numbers or dates if it may be binned, and to text otherwise."""
    table, encoder = Table.wrap(X), None
    if isinstance(by, str | int):
        names = table.names if table.has_names else model.schema.columns[: len(table.names)]
        if str(by) not in names:
            raise ValueError(
                f"by names {by!r}, which is not a column of X. Give one of {quote_values(names)}, "
                "or one value for each row."
            )
        values, encoder = table.get_series(names.index(str(by))), model.schema.encoders.get(str(by))
    else:
        warn_if_reordered(X, by=by)
        values = read_vector(by, "by", table.n_rows)
    if is_text(values) and _has_many_values(values):
        values = parse_series(values, encoder)
    values = values.fill_nan(None) if values.dtype.is_float() else values
    if encoder is not None and encoder.categories and not is_text(values):
        return values.cast(pl.String).cast(pl.Enum(values.drop_nulls().unique().sort().cast(str)))
    return values


def _has_many_values(values: pl.Series) -> bool:
    max_count = np.clip(len(values) // _MIN_ROWS_PER_VALUE, _BIN_COUNT, _MAX_UNBINNED_VALUES)
    return bool(values.drop_nulls().n_unique() > max_count)


def _iter_segments(values: pl.Series) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield each segment's value or [min, max], and its row indices. Missing values come last."""
    keys, is_binned = values, not is_text(values) and _has_many_values(values)
    if is_binned:
        keys = (values.rank("min").cast(pl.Int64) - 1) * _BIN_COUNT // values.count()
    segments = (
        pl.DataFrame({"key": keys, "value": values})
        .with_row_index("rows")
        .group_by("key")
        .agg("rows", low=pl.col("value").min(), high=pl.col("value").max())
        .sort("key", nulls_last=True)
        .with_columns(
            pl.selectors.datetime().dt.to_string("%FT%T%.f").str.strip_suffix("T00:00:00")
        )
    )
    for key, rows, low, high in segments.iter_rows():
        yield [low, high] if is_binned and key is not None else low, np.array(rows)
