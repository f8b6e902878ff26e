"""Inspect an estimator on held-out rows: permutation importance, partial dependence and speed."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from cookoff.objectives.metrics import Metric
from cookoff.report.adapters import PredictionAdapter
from cookoff.report.predictions import Predictions, Stopwatch
from cookoff.report.scoring import compute_error_increase

_MAX_SHUFFLES = 10
# In each round, screening permutes a column in about so many rows, and keeps 1 in 4 columns.
_SCREENING_REPEATS = 16
_SCREENING_REDUCTION = 4

_GRID_SIZE = 12
_MAX_GRID_CATEGORIES = 8
_MAX_GRID_ROWS = 10_000
# The outer 2.5% of the rows are too few to estimate the dependence there.
_GRID_QUANTILES = np.linspace(0.025, 0.975, _GRID_SIZE)
_DEPENDENCE_ROW_LIMITS = 10, 400

_MAX_IMPORTANCE_COLUMNS = 12
_MAX_DEPENDENCE_COLUMNS = 6
# With fewer predictions in total the plots show noise, and more do not improve them.
_PREDICTION_LIMITS = 2500, 60_000
_MAX_CELLS = 10_000_000
# Fewer rows are predicted on one thread, which would understate the speed.
_MIN_TIMED_ROWS = 512


class Importance(NamedTuple):
    column: str
    #: The increase of the error when the column is permuted.
    importance: float
    std_error: float

    @property
    def is_significant(self) -> bool:
        return self.importance > 2 * self.std_error


class PartialDependence(NamedTuple):
    """The mean prediction at each of some `values` of the feature `name`."""

    name: str
    kind: Literal["number", "date", "category"]
    values: list[Any]
    predictions: list[float]
    mean_prediction: float

    @property
    def span(self) -> float:
        return max(self.predictions) - min(self.predictions)


class Speed(NamedTuple):
    rows_per_second: float
    single_row_seconds: float


class Inspection(NamedTuple):
    speed: Speed
    #: For the most important of `column_count` columns, each measured on `row_count` rows.
    importances: Sequence[Importance] = ()
    column_count: int = 0
    row_count: int = 0
    dependences: Sequence[PartialDependence] = ()


def inspect_estimator(
    adapter: PredictionAdapter, predictions: Predictions, metric: Metric, seconds: float
) -> Inspection:
    """Inspect the top columns in about `seconds`. `predictions` must come from `adapter`."""
    rows = predictions.rows
    speed = measure_speed(adapter, rows.encoded, predictions.seconds)
    if len(rows.actual) < 2 or not adapter.columns:
        return Inspection(speed)
    budget = min(seconds * speed.rows_per_second, _MAX_CELLS / len(adapter.features))
    budget = int(np.clip(budget, *_PREDICTION_LIMITS))
    names = list(adapter.columns)
    if len(names) > _MAX_IMPORTANCE_COLUMNS:
        cost = budget // (4 if len(names) < 100 else 2)
        names = screen_columns(adapter, predictions, adapter.columns, _MAX_IMPORTANCE_COLUMNS, cost)
        budget -= cost
    per_column = int(0.7 * budget / len(names))
    importances = compute_importances(adapter, predictions, names, per_column, metric)
    top_columns = [each.column for each in importances if each.importance > 0]
    per_curve = int(0.3 * budget / _MAX_DEPENDENCE_COLUMNS)
    curves = [
        compute_partial_dependence(adapter, predictions, name, per_curve)
        for name in top_columns[:_MAX_DEPENDENCE_COLUMNS]
    ]
    row_count = min(per_column, len(rows.actual))
    return Inspection(speed, importances, len(adapter.columns), row_count, [*filter(None, curves)])


def measure_speed(
    adapter: PredictionAdapter, encoded: np.ndarray, seconds: float | None = None
) -> Speed:
    """Time the predictions for `encoded`. `seconds` is that time, if it is already known."""

    def measure_seconds(matrix: np.ndarray) -> float:
        stopwatch = Stopwatch()
        adapter.predict(matrix)
        return stopwatch.seconds

    single_row_seconds = min(measure_seconds(encoded[:1]) for _ in range(2))
    if seconds is None or len(encoded) < _MIN_TIMED_ROWS:
        encoded = encoded[np.arange(_MIN_TIMED_ROWS) % len(encoded)]
        seconds = measure_seconds(encoded)
    return Speed(len(encoded) / seconds, single_row_seconds)


def compute_importances(
    adapter: PredictionAdapter,
    predictions: Predictions,
    names: Sequence[str],
    budget: int,
    metric: Metric,
) -> list[Importance]:
    """Return the permutation importances of the columns `names`, in descending order.

    Each costs about `budget` predictions, so a small table is permuted several times.
    """
    rows = predictions.rows.take_first(budget)
    n_rows = len(rows.actual)
    n_shuffles = min(max(1, budget // n_rows), _MAX_SHUFFLES)
    recipients = np.tile(np.arange(n_rows), n_shuffles)
    donors = np.concatenate([_draw_donors(rows.weights, seed) for seed in range(n_shuffles)])

    def find_changed_rows(name: str) -> np.ndarray:
        values = rows.encoded[:, adapter.columns[name]]
        return (values[recipients] != values[donors]).any(axis=1)

    def iter_permuted_matrices() -> Iterator[np.ndarray]:
        for name in names:
            is_changed, features = find_changed_rows(name), adapter.columns[name]
            matrix = rows.encoded[recipients[is_changed]]
            matrix[:, features] = rows.encoded[:, features][donors[is_changed]]
            yield matrix

    before, importances = predictions.predicted[:n_rows], []
    for name, changed in zip(names, adapter.predict_each(iter_permuted_matrices()), strict=True):
        after = before[recipients]
        after[find_changed_rows(name)] = changed
        after = after.reshape(-1, n_rows)
        increase = compute_error_increase(metric, rows.actual, before, after, rows.weights)
        importances.append(Importance(name, *increase))
    return sorted(importances, key=lambda each: -each.importance)


def _draw_donors(weights: np.ndarray, seed: int) -> np.ndarray:
    """Draw rows by weight. Systematic resampling gives a permutation if the weights are equal."""
    random, n_rows = np.random.default_rng(seed), len(weights)
    thresholds = (np.arange(n_rows) + random.uniform(0.01, 0.99)) / n_rows * weights.sum()
    return random.permutation(np.searchsorted(np.cumsum(weights), thresholds))


def screen_columns[Key](
    adapter: PredictionAdapter,
    predictions: Predictions,
    candidates: dict[Key, list[int]],
    count: int,
    budget: int,
) -> list[Key]:
    """Return the `count` candidates whose features change the predictions most.

    It makes about `budget` predictions. If that is too few to permute one candidate at a time,
    each row permutes several, and a candidate is scored by the rows that permuted it. Later rounds
    have fewer candidates, which removes false positives.
    """
    keys, random = list(candidates), np.random.default_rng(0)
    encoded = predictions.rows.encoded
    sizes: list[int] = []
    while (size := sizes[-1] if sizes else len(keys)) > count:
        sizes.append(max(count, size // _SCREENING_REDUCTION))
    for size in sizes:
        n_rows = max(budget // len(sizes), 4 * _SCREENING_REPEATS)
        n_repeats = max(min(_SCREENING_REPEATS, n_rows // 16), n_rows // len(keys))
        recipients, donors = random.integers(len(encoded), size=(2, n_rows))
        # Repeated permutations of the candidates, distributed evenly over the rows.
        sequence = np.concatenate([random.permutation(len(keys)) for _ in range(n_repeats)])
        assigned_rows = np.arange(len(sequence)) * n_rows // len(sequence)
        rows_by_key = assigned_rows[np.argsort(sequence, kind="stable")].reshape(-1, n_repeats)
        matrix = encoded[recipients]
        for key, rows in zip(keys, rows_by_key, strict=True):
            matrix[rows[:, None], candidates[key]] = encoded[donors[rows, None], candidates[key]]
        changes = np.abs(adapter.predict(matrix) - predictions.predicted[recipients])
        best = np.argsort(-changes[rows_by_key].mean(axis=1), kind="stable")[:size]
        keys = [keys[index] for index in best]
    return keys


def compute_partial_dependence(
    adapter: PredictionAdapter, predictions: Predictions, column: str, budget: int
) -> PartialDependence | None:
    """Return the dependence on `column` for about `budget` predictions, or None if it is constant.

    For a column with several features, such as a date, the most influential one is varied. The
    features of a text column are replaced together, and plotted against its category or, if it
    has none, against its first learned feature.
    """
    varied = adapter.columns[column]
    if learned := [index for index in varied if adapter.features[index].is_learned]:
        index = varied[0] if adapter.features[varied[0]].name == column else learned[0]
    else:
        varied = screen_columns(adapter, predictions, {i: [i] for i in varied}, 1, budget // 3)
        index = varied[0]
    feature, rows = adapter.features[index], predictions.rows
    cells = feature.decode(np.ascontiguousarray(rows.encoded[:_MAX_GRID_ROWS, index]))
    is_numeric = cells.dtype.is_numeric()
    ranks = cells.rank("dense").to_numpy().astype(float)
    grid_rows = np.array([np.argmax(ranks == rank) for rank in _make_grid(ranks, is_numeric)])
    if len(grid_rows) < 2:
        return None
    sample = rows.take_first(int(np.clip(budget // len(grid_rows), *_DEPENDENCE_ROW_LIMITS)))
    matrix, n_rows = np.tile(sample.encoded, (len(grid_rows), 1)), len(sample.actual)
    matrix[:, varied] = np.repeat(rows.encoded[grid_rows][:, varied], n_rows, axis=0)
    changes = adapter.predict(matrix).reshape(len(grid_rows), -1) - predictions.predicted[:n_rows]
    # Only the changes are estimated from the sample. The mean is known from all rows.
    mean = float(np.average(predictions.predicted, weights=rows.weights))
    return PartialDependence(
        feature.name,
        "date" if feature.is_timestamp else "number" if is_numeric else "category",
        cells.gather(grid_rows).to_list(),
        (mean + np.average(changes, axis=1, weights=sample.weights)).tolist(),
        mean,
    )


def _make_grid(values: np.ndarray, is_numeric: bool) -> np.ndarray:
    """Return quantiles of `values`, or the most frequent ones if they are categories."""
    values = values[~np.isnan(values)]
    distinct, counts = np.unique(values, return_counts=True)
    if not is_numeric:
        return distinct[np.argsort(-counts, kind="stable")[:_MAX_GRID_CATEGORIES]]
    if len(distinct) <= _GRID_SIZE:
        return distinct
    grid = np.unique(np.quantile(values, _GRID_QUANTILES, method="nearest"))
    if len(grid) < _GRID_SIZE // 2:  # Nearly all rows have the same value.
        grid = np.union1d(grid, np.quantile(distinct, _GRID_QUANTILES[::2], method="nearest"))
    return grid
