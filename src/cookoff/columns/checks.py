"""Check a training table against its target: for row numbers and other sources of leakage."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
lazy from scipy.fft import dct

from cookoff.columns.cells import quote_values
from cookoff.columns.kinds.base import Exclusion
from cookoff.columns.rows import sample_rows
from cookoff.columns.schema import Schema, resolve_kinds
from cookoff.columns.table import Table

_MAX_LISTED_COLUMNS = 8
_MIN_LEAK_R2 = 0.95
_MIN_LEAK_ROWS, _MAX_LEAK_ROWS, _MAX_LEAK_CELLS = 40, 4_000, 400_000
_MIN_SENTINEL_ROWS = 3
_MIN_OTHER_VALUES = 10

# Splits, samples and rows without a target skip some row numbers.
_MIN_DENSITY = 0.1
# Duplicate rows repeat their numbers.
_MIN_DISTINCT_FRACTION = 0.9
# With a quarter of the collisions that chance predicts, less this margin, a column of independent
# draws passes in under one table of 1,000.
_COLLISION_MARGIN = 7
# The rows that may be absent at the start of a numbering, in units of its mean step.
_MAX_START_OFFSET = 10
_MIN_YEAR, _MAX_YEAR = 1600, 2199
# As fractions of the descents in a shuffled target: all descents of a target that is sorted in
# runs (of 10 rows, on average), and those that are too small to start a run.
_MAX_DESCENT_FRACTION, _MAX_SMALL_DESCENT_FRACTION = 0.2, 0.02
# `_measure_irregularity` is about 1 in a sorted sample, and up to 0.5 in a monotone noisy trend.
_MIN_SORTED_IRREGULARITY = 0.6
# A bound on the probability that `_has_signal` is true for an independent target.
_SIGNIFICANCE_LEVEL = 0.05
# Fewer rows cannot rule out a season. The maximum shows a trend that explains 0.2% of the variance.
_MIN_SIGNAL_ROWS, _MAX_SIGNAL_ROWS = 100, 5000
_MAX_COVARIATES = 20


def infer_training_schema(
    table: Table,
    y: np.ndarray,
    columns: Mapping[Any, str],
    date_orders: Mapping[str, str],
    *,
    time: np.ndarray | None,
    monotone: Collection[str],
    learns_tokens: bool,
) -> Schema:
    """Return `Schema.infer`, without row-number columns, and adapted to the fit.

    `monotone` names the constrained columns. See `ColumnEncoder.select_features` for the rest.
    """
    schema = Schema.infer(table, columns, date_orders)
    exempt = {*resolve_kinds(columns, table.names), *monotone}
    if names := find_row_number_columns(schema, table, y, time, exempt):
        schema = schema.mark_identifiers(names)
    schema = schema.make_ordinal(table, monotone)
    return schema.replace_encoders(
        encoder.select_features(has_time=time is not None, learns_tokens=learns_tokens)
        for encoder in schema.encoders.values()
    )


def list_data_warnings(
    schema: Schema, X: np.ndarray, y: np.ndarray, *, has_time: bool
) -> list[str]:
    """Return what the user should know about the encoded training rows `X` and their target."""

    def find_columns(kind: str) -> list[str]:
        return [name for name, actual in schema.kinds.items() if actual == kind]

    warnings = [*schema.warnings[:_MAX_LISTED_COLUMNS]]
    if omitted_count := len(schema.warnings) - len(warnings):
        warnings.append(f"{omitted_count:,} more columns have invalid or ambiguous values.")
    if names := find_columns(Exclusion.IDENTIFIER):
        warnings.append(
            f"Excluded as identifiers, with nearly one value per row: {quote_values(names)}. To "
            "use one as a feature, give its kind, as in columns={name: 'number'} or --numeric NAME."
        )
    warnings += [
        f"{quote_values([name])} alone explains {r2:.1%} of the target's variance. "
        "Is it known at prediction time? If not, drop it."
        for name, r2 in _find_dominant_columns(schema, X, y).items()
    ]
    if (names := find_columns("date")) and not has_time:
        warnings.append(
            f"The table has dates ({quote_values(names)}) but no time order was given (time= or "
            "--time), so the error holds for rows mixed in time, not for the future."
        )
    return warnings


def _find_dominant_columns(schema: Schema, X: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Return the R² of each column that alone explains almost all of the variance of `y`."""
    n_rows = min(len(y), _MAX_LEAK_ROWS, max(_MAX_LEAK_CELLS // X.shape[1], 200))
    if n_rows < _MIN_LEAK_ROWS or not np.ptp(y):
        return {}
    rows = np.random.default_rng(0).choice(len(y), n_rows, replace=False)
    X, y = np.ascontiguousarray(X[rows].T), (y[rows] - y.mean()) / np.ptp(y)
    # The squared difference of neighbors in a feature's order is twice the unexplained variance.
    unexplained = np.mean(np.diff(y[np.argsort(X, axis=1)], axis=1) ** 2, axis=1) / 2
    neighbor_r2 = 1 - unexplained / max(y.var(), 1e-300) if y.var() else np.zeros(len(X))
    # A linear fit is more accurate where a few rows are extreme.
    centered = np.nan_to_num(X - np.nanmin(X, axis=1, keepdims=True, initial=np.finfo(float).max))
    centered /= np.abs(centered).max(axis=1, keepdims=True) + 1e-300
    centered -= centered.mean(axis=1, keepdims=True)
    linear_r2 = (centered @ y) ** 2 / (np.sum(centered**2, axis=1) * n_rows * y.var() + 1e-300)
    r2 = np.maximum(neighbor_r2, linear_r2)
    r2_by_column: dict[str, float] = {}
    for index in np.argsort(-r2)[: min(np.count_nonzero(r2 > _MIN_LEAK_R2), _MAX_LISTED_COLUMNS)]:
        r2_by_column.setdefault(schema.features[index].column, float(min(r2[index], 1.0)))
    return r2_by_column


def find_sentinel_value(values: np.ndarray) -> tuple[float, int] | None:
    """Return a value such as -200 or 9999 that repeats far from all others, and its count."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) <= _MIN_OTHER_VALUES:
        return None
    for end, others in ((0, distinct[1:]), (-1, distinct[:-1])):
        value = float(distinct[end])
        digits = f"{abs(value):.10g}".replace(".", "")
        is_nines = len(digits) >= 2 and set(digits[:-1]) == {"9"} and digits[-1] in "789"
        is_round_negative = value < 0 <= others[0] and (is_nines or len(digits.rstrip("0")) == 1)
        # The more a value looks like a sentinel, the closer to the others it may be.
        min_distance = (0.25 if is_round_negative else 0.5 if is_nines else 3) * np.ptp(others)
        if value and abs(others[end] - value) > min_distance and counts[end] >= _MIN_SENTINEL_ROWS:
            return value, int(counts[end])
    return None


def find_row_number_columns(
    schema: Schema, table: Table, y: np.ndarray, time: np.ndarray | None, exempt: Collection[str]
) -> list[str]:
    """Return the columns of `table` that only number its rows, whatever the order of the rows.

    Such a column counts the rows. Either the target `y` is sorted by it, or it starts like a
    numbering and has no signal about `y`. In a numeric array, which holds prepared features, only
    the former counts. Never returned are years, columns that increase with `time`, the columns in
    `exempt`, and a table's only features.
    """
    names, numberings = [], {}
    for index, encoder in schema.locate_encoders(table):
        if encoder.parsed_kind != "number" or encoder.column in exempt:
            continue
        feature = encoder.features[0]
        is_year = feature.low >= _MIN_YEAR and feature.high <= _MAX_YEAR
        if is_year or not _is_plausible_range(feature.low, feature.high, len(y)):
            continue
        values = encoder.parse(table.get_series(index)).to_numpy().astype(np.float64)
        rows = np.flatnonzero(np.isfinite(values))
        rows = rows[np.argsort(values[rows])]
        numbers = values[rows]
        if len(rows) < _MIN_DISTINCT_FRACTION * len(y) or not _is_counter(numbers):
            continue
        if time is not None and _is_time_index(numbers, time[rows]):
            continue
        distinct, first_rows = np.unique(numbers, return_index=True)
        if any(_is_sorted_sample(distinct, sign * y[rows[first_rows]]) for sign in (1, -1)):
            names.append(encoder.column)
        elif table.matrix is None and len(y) >= _MIN_SIGNAL_ROWS and _has_round_start(numbers):
            numberings[encoder.column] = values
    if numberings:
        rows = sample_rows(len(y), _MAX_SIGNAL_ROWS)
        covariates = schema.mark_identifiers([*names, *numberings]).encode(table.take(rows))
        # Strong features would hide a trend in the target itself.
        responses = y[rows], _compute_residuals(covariates, y[rows])
        for name, values in numberings.items():
            if not any(_has_signal(values[rows], response) for response in responses):
                names.append(name)
    return names if len(names) < len(schema.encoders) else []


def _is_plausible_range(low: float, high: float, row_count: int) -> bool:
    """Rule out most columns by their range, without reading them."""
    width = high - low + 1
    return (
        low >= 0 and low % 1 == high % 1 == 0 and row_count / 2 < width <= row_count / _MIN_DENSITY
    )


def _is_counter(numbers: np.ndarray) -> bool:
    """Return whether sorted `numbers` are integers that collide too seldom to be measurements."""
    steps, count = np.diff(numbers), len(numbers)
    collisions = np.count_nonzero(steps == 0)
    expected_collisions = count * (count - 1) / (2 * (numbers[-1] - numbers[0] + 1))
    return bool(
        (steps % 1 == 0).all()
        and (steps == 1).any()
        and collisions <= (1 - _MIN_DISTINCT_FRACTION) * count
        and 4 * collisions <= expected_collisions - _COLLISION_MARGIN
    )


def _is_time_index(numbers: np.ndarray, time: np.ndarray) -> bool:
    """Return whether each of the sorted `numbers` has its own, later `time`."""
    return bool((np.sign(np.diff(time)) == np.sign(np.diff(numbers))).all())


def _has_round_start(numbers: np.ndarray) -> bool:
    """Return whether sorted `numbers` start near 0, or near a round number such as 1000."""
    first = int(numbers[0])
    offset = first if first < 1000 else first % 10 ** (len(str(first)) - 1)
    return bool(offset <= _MAX_START_OFFSET * np.diff(numbers).mean())


def _is_sorted_sample(numbers: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `y`, at increasing `numbers`, consists of runs of a sorted random sample.

    A trend differs: its noise gives small descents, and without those its increments are regular.
    """
    increments = np.diff(y)
    ascents, descents = increments[increments > 0], -increments[increments < 0]
    if not len(ascents):
        return False
    tie_probability = np.square(np.unique_counts(y).counts / len(y)).sum()
    shuffled_descent_count = len(y) * (1 - tie_probability) / 2
    small_descent_count = np.count_nonzero(descents < 2 * np.median(ascents))
    return bool(
        len(descents) <= _MAX_DESCENT_FRACTION * shuffled_descent_count
        and small_descent_count <= _MAX_SMALL_DESCENT_FRACTION * shuffled_descent_count
        and _measure_irregularity(np.diff(numbers), increments) >= _MIN_SORTED_IRREGULARITY
    )


def _measure_irregularity(steps: np.ndarray, increments: np.ndarray) -> float:
    """Return the variance of successive `increments` within runs, relative to a sorted sample's.

    If two increments of a sorted sample span j and k `steps`, the first one's fraction of their sum
    has the distribution Beta(j, k), whatever the distribution of the sample.
    """
    first, second = increments[:-1], increments[1:]
    pairs = np.flatnonzero((first >= 0) & (second >= 0) & (first + second > 0))
    spans = steps[pairs] + steps[pairs + 1]
    means = steps[pairs] / spans
    deviations = first[pairs] / (first + second)[pairs] - means
    return float(np.sum(deviations**2 * (spans + 1) / (means * (1 - means))) / max(1, len(pairs)))


def _compute_residuals(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the residuals of a linear fit of `y` on the columns of `X` that correlate most."""
    X, y = _standardize(X), _standardize(y)
    X = X[:, np.argsort(-np.abs(y @ X))[:_MAX_COVARIATES]]
    return y - X @ np.linalg.lstsq(X, y)[0]


def _standardize(values: np.ndarray) -> np.ndarray:
    """Return each column with mean 0 and norm 1, and with 0 for missing values."""
    is_present, filled = ~np.isnan(values), np.nan_to_num(values)
    filled /= np.abs(filled).max(axis=0, initial=1.0)  # Squares must not overflow.
    centered = is_present * (filled - filled.sum(axis=0) / is_present.sum(axis=0).clip(1))
    return centered / np.linalg.norm(centered, axis=0).clip(1e-100)


def _has_signal(numbers: np.ndarray, response: np.ndarray) -> bool:
    """Return whether the ranks of `response` have a trend or any season along `numbers`."""
    is_present = np.isfinite(numbers)
    numbers = numbers[is_present]
    _, indices, counts = np.unique(response[is_present], return_inverse=True, return_counts=True)
    ranks = _standardize((np.cumsum(counts) - counts / 2)[indices])
    # Without a signal, each cosine's coefficient is normal with variance 2. The first is the trend.
    coefficients = dct(np.bincount((numbers - numbers.min()).astype(np.int64), ranks))[1:]
    frequencies = np.arange(1.0, len(coefficients) + 1)
    thresholds = _SIGNIFICANCE_LEVEL / (frequencies * (frequencies + 1))
    return bool((coefficients**2 / 4 > -np.log(thresholds)).any())
