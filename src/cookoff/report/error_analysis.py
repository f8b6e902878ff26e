"""Find the segments of the test rows with unusually large errors, and the worst rows."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import polars as pl

from cookoff.columns.cells import format_cell
from cookoff.columns.table import Table
from cookoff.objectives.metrics import MAE
from cookoff.report.adapters import FeatureInfo, PredictionAdapter
from cookoff.report.inspection import Inspection
from cookoff.report.predictions import Predictions
from cookoff.report.scoring import compute_relative_error

_MAX_SEARCHED_ROWS = 20_000
_MAX_SEARCHED_FEATURES = 60
_MAX_CATEGORIES = 50
# A numeric feature with more distinct values than this is split into `_QUANTILE_RANGES`.
_MAX_DISTINCT_VALUES = 12
# The quintiles, and the outer 5%, where a model has the fewest training rows.
_QUANTILE_RANGES = (0, 0.05), (0, 0.2), (0.2, 0.4), (0.4, 0.6), (0.6, 0.8), (0.8, 1), (0.95, 1)
_MIN_SEGMENT_ROWS = 10
# The probability of reporting any segment for a model that is equally accurate everywhere.
_FAMILYWISE_ERROR_RATE = 0.05
# With many rows any difference is significant, so a segment also needs an effect size: its MAE
# over the overall MAE, or its bias over its MAE.
_MIN_ERROR_RATIO = 1.25
_MIN_BIAS_RATIO = 0.4
# A segment is redundant if a costlier one contains this fraction of its rows.
_MAX_OVERLAP = 0.6
_MAX_SEGMENTS = 6
_WORST_ROW_COUNT = 10
_WORST_ROW_COLUMNS = 5


class WeakSegment(NamedTuple):
    """A value or range of one feature where the error is large or biased."""

    column: str
    label: str
    #: Of the total weight of the rows.
    fraction: float
    #: The MAE: absolute, over the segment's mean target, and over the overall MAE.
    error: float
    relative_error: float | None
    error_ratio: float
    #: The mean of predicted minus actual, if it is significant.
    bias: float | None


class WorstRow(NamedTuple):
    label: str
    actual: float
    predicted: float
    #: Formatted values by column name.
    cells: dict[str, str]


class ErrorAnalysis(NamedTuple):
    segments: list[WeakSegment]
    worst_rows: list[WorstRow]
    #: What the labels of `worst_rows` are, such as "line".
    label_kind: str


def analyze_errors(
    adapter: PredictionAdapter,
    predictions: Predictions,
    inspection: Inspection,
    default_names: Sequence[str],
    key_columns: Sequence[str] = (),
) -> ErrorAnalysis:
    """Analyze the errors. The worst rows show `key_columns`, then the most important columns."""
    top_columns = [each.column for each in inspection.importances]
    return ErrorAnalysis(
        find_weak_segments(adapter, predictions, top_columns),
        _find_worst_rows(predictions, [*key_columns, *top_columns], default_names),
        predictions.rows.row_labels.kind,
    )


def find_weak_segments(
    adapter: PredictionAdapter, predictions: Predictions, top_columns: Sequence[str]
) -> list[WeakSegment]:
    """Return the weak segments, sorted by their contribution to the error.

    Only the first features of a wide table are searched, starting with those of `top_columns`.
    """
    rows = predictions.rows.take_first(_MAX_SEARCHED_ROWS)
    actual, weights = rows.actual, rows.weights
    predicted = predictions.predicted[:_MAX_SEARCHED_ROWS]
    errors, overall_mae = predicted - actual, MAE(actual, predicted, weights)
    indices = [
        index
        for name in dict.fromkeys([*top_columns, *adapter.columns])
        for index in adapter.columns[name]
        if not adapter.features[index].is_learned
    ]
    candidates = [
        (adapter.features[index].name, label, mask)
        for index in indices[:_MAX_SEARCHED_FEATURES]
        for label, mask in _iter_segments(adapter.features[index], rows.encoded[:, index])
        if _MIN_SEGMENT_ROWS <= np.count_nonzero(mask) <= len(actual) - _MIN_SEGMENT_ROWS
    ]
    if not candidates or not overall_mae:
        return []
    # Bonferroni correction for three tests of each candidate: larger, too high and too low.
    min_z = -NormalDist().inv_cdf(_FAMILYWISE_ERROR_RATE / (3 * len(candidates)))
    absolute_ranks, signed_ranks = _rank_centered(np.abs(errors)), _rank_centered(errors)
    significant = []
    for name, label, mask in candidates:
        inside = np.flatnonzero(mask)
        mae = MAE(actual[inside], predicted[inside], weights[inside])
        bias = float(np.average(errors[inside], weights=weights[inside]))
        is_larger = mae > _MIN_ERROR_RATIO * overall_mae and (
            _compute_z_score(absolute_ranks, mask, rows.clusters) > min_z
        )
        is_biased = abs(bias) > _MIN_BIAS_RATIO * max(mae, overall_mae) and (
            np.sign(bias) * _compute_z_score(signed_ranks, mask, rows.clusters) > min_z
        )
        if is_larger or is_biased:
            fraction = weights[inside].sum() / weights.sum()
            relative = compute_relative_error(mae, actual[inside], weights[inside])
            segment = WeakSegment(
                name, label, fraction, mae, relative, mae / overall_mae, bias if is_biased else None
            )
            cost = fraction * max(mae - overall_mae, abs(bias) * is_biased)
            significant.append((cost, segment, mask))
    selected: list[tuple[WeakSegment, np.ndarray]] = []
    for _, segment, mask in sorted(significant, key=lambda entry: -entry[0]):
        if all(np.sum(mask & other) < _MAX_OVERLAP * mask.sum() for _, other in selected):
            selected.append((segment, mask))
        if len(selected) == _MAX_SEGMENTS:
            break
    return [segment for segment, _ in selected]


def _find_worst_rows(
    predictions: Predictions, columns: Sequence[str], default_names: Sequence[str]
) -> list[WorstRow]:
    """Return the rows with the largest absolute errors, with their cells in the first `columns`.

    `default_names` are the column names for a table that has none.
    """
    rows, predicted = predictions.rows, predictions.predicted
    errors = np.abs(predicted - rows.actual)
    worst = np.argsort(-errors)[:_WORST_ROW_COUNT]
    worst = worst[errors[worst] > 0]
    values = {}
    if len(worst) and columns:
        table = Table.wrap(rows.table).take(rows.indices[worst])
        names = table.names if table.has_names else default_names
        shown = [name for name in dict.fromkeys(columns) if name in names][:_WORST_ROW_COLUMNS]
        values = {name: table.get_series(names.index(name)).to_list() for name in shown}
    return [
        WorstRow(
            str(rows.row_labels.labels[rows.indices[row]]),
            rows.actual[row],
            predicted[row],
            {name: format_cell(column[rank]) for name, column in values.items()},
        )
        for rank, row in enumerate(worst)
    ]


def _iter_segments(feature: FeatureInfo, codes: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the label and the row mask of each segment of one feature."""
    cells = feature.decode(np.ascontiguousarray(codes))
    yield "missing or new", cells.is_null().to_numpy()
    if not cells.dtype.is_numeric():
        counts = cells.drop_nulls().alias("value").value_counts()
        for category in counts.sort("count", "value", descending=True)["value"][:_MAX_CATEGORIES]:
            yield category, cells.eq_missing(category).to_numpy()
        return
    values = cells.to_numpy()
    present = np.sort(values[~np.isnan(values)])
    ranges = [(value, value) for value in np.unique(present)[: _MAX_DISTINCT_VALUES + 1]]
    if len(ranges) > _MAX_DISTINCT_VALUES:
        ranks = (np.array(_QUANTILE_RANGES) * (len(present) - 1)).astype(int)
        ranges = list(map(tuple, present[ranks]))
    for low, high in dict.fromkeys(ranges):
        ends = [low, high]
        if feature.is_timestamp:
            ends = [datetime(1970, 1, 1) + timedelta(seconds=end) for end in ends]
        yield " to ".join(dict.fromkeys(map(format_cell, ends))), (low <= values) & (values <= high)


def _rank_centered(values: np.ndarray) -> np.ndarray:
    """Return ranks with mean 0. A rank test keeps one outlier from flagging its whole segment."""
    return pl.Series(values).rank().to_numpy() - (len(values) + 1) / 2


def _compute_z_score(ranks: np.ndarray, mask: np.ndarray, clusters: np.ndarray) -> float:
    """Return the rank-sum statistic of `mask`, over the larger of two standard errors."""
    contrast = mask - mask.mean()
    permutation_error = np.linalg.norm(contrast) * ranks.std()
    clustered_error = np.linalg.norm(np.bincount(clusters, contrast * ranks))
    return float(contrast @ ranks / (max(permutation_error, clustered_error) or np.inf))
