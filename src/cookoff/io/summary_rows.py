"""Find totals, subtotals and means by arithmetic, so that their label may be in any language.

A row is a summary if its *p-value* is small: the estimated probability that an ordinary row would
agree as closely with the rows above it. The p-values of the columns are multiplied.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cookoff.columns.cells import PADDING
from cookoff.columns.parsing.numbers import DECIMAL_SEPARATORS, parse_numbers
from cookoff.columns.parsing.parser import cast_to_string
from cookoff.io.cells import get_signature

#: Count, mean, standard deviation, minimum, the quartiles and maximum.
MAX_SUMMARY_ROWS = 8
#: Bounds the cost for a table without summary rows.
SAMPLE_ROWS = 200

# At most about this fraction of ordinary tables may lose their last row.
_SIGNIFICANCE = 1e-3
# Far lower, since every row of every column is tested.
_SUBTOTAL_SIGNIFICANCE = 1e-6
# Each column that disagrees, such as a year or a ratio, multiplies the p-value by this.
_MISMATCH_PENALTY = 5
# Published totals are rounded, and were computed before their terms were rounded.
_TOTAL_RELATIVE_TOLERANCE = 0.01
# A mean of ratios is often weighted. Within this many standard deviations, it is no mismatch.
_MEAN_TOLERANCE_STDS = 0.2
# Without a label, a sum that hardly exceeds one of its terms is only a similar row.
_MAX_TERM_FRACTION = 0.9
# The cosine between a column and a multiple of it with about 5% of noise.
_MIN_PROPORTIONAL_COSINE = 0.999
# The rows between subtotals. The first rows then suffice to show that a table has none.
_MAX_SECTION_ROWS = 2000
_MAX_TESTED_SECTIONS = 20
# The decimal precision of a column is estimated from this many of its last values.
_PRECISION_SAMPLE_SIZE = 20

type FloatArray = NDArray[np.float64]

_STATISTICS: list[Callable[[FloatArray], Any]] = [
    *(np.sum, np.mean, np.min, np.max, np.median, np.std, len),
    partial(np.std, ddof=1),
    *(partial(np.quantile, q=quartile) for quartile in (0.25, 0.75)),
]


@dataclass(frozen=True)
class NumericColumn:
    """An unparsed column whose sample is mostly numbers."""

    cells: pl.Series
    decimal: str
    #: The values of the sample, with NaN for other cells.
    sample: FloatArray

    def parse(self, row_count: int | None = None) -> FloatArray:
        """Return the values of the first `row_count` rows, or of all, with NaN for other cells."""
        cells = self.cells if row_count is None else self.cells.head(row_count)
        if cells.dtype.is_numeric():
            return _to_finite_array(cells)
        strings = cast_to_string(cells).str.strip_chars(PADDING)
        floats = strings.cast(pl.Float64, strict=False)
        if self.decimal != "." or floats.null_count() != strings.null_count():
            floats = parse_numbers(strings)[0][self.decimal]
        return _to_finite_array(floats)


def _to_finite_array(numbers: pl.Series) -> FloatArray:
    values = numbers.cast(pl.Float64).to_numpy()
    return np.where(np.abs(values) < 1e150, values, np.nan)  # Their squares must not overflow.


def find_numeric_columns(
    columns: Sequence[pl.Series], sample: Sequence[pl.Series]
) -> list[dict[int, NumericColumn]]:
    """Return the numeric `columns` by index: once per decimal separator, if any is ambiguous."""
    parsed = parse_numbers(pl.concat(sample))[0]
    values = {d: _to_finite_array(parsed[d]).reshape(len(sample), -1) for d in DECIMAL_SEPARATORS}
    counts = {decimal: np.isfinite(values[decimal]).sum(axis=1) for decimal in values}
    by_point: dict[int, NumericColumn] = {}
    by_comma: dict[int, NumericColumn] = {}
    for index, column in enumerate(columns):
        for numeric, preference in ((by_point, ".,"), (by_comma, ",.")):
            decimal = max(preference, key=lambda decimal: counts[decimal][index])
            if counts[decimal][index] > max(2, sample[index].count() / 2):
                numeric[index] = NumericColumn(column, decimal, values[decimal][index])
    is_unambiguous = all(
        np.array_equal(by_point[index].sample, by_comma[index].sample, equal_nan=True)
        for index in by_point
    )
    return [by_point] if is_unambiguous else [by_point, by_comma]


def _get_precision(value: float) -> float:
    """Return the value of the last decimal digit: 0.01 for 12.34, and 1 for 1200."""
    return 10.0 ** min(0, int(Decimal(f"{value:.12g}").as_tuple().exponent))


def _is_rounded(value: float, statistic: float) -> bool:
    """Return whether `value` equals `statistic` up to rounding."""
    return abs(statistic - value) <= 0.51 * _get_precision(value) + 1e-7 * abs(value)


class _ColumnStatistics:
    """The finite values of one column in the rows that a candidate row may summarize."""

    def __init__(self, values: FloatArray) -> None:
        self.values = values[np.isfinite(values)]
        self._sum = float(self.values.sum())
        self.mean = self._sum / max(1, len(self.values))

    def is_exact_sum(self, value: float) -> bool:
        """Return whether `value` is the sum, up to the rounding of itself and of each term."""
        precision = min(map(_get_precision, self.values[-_PRECISION_SAMPLE_SIZE:].tolist()))
        tolerance = 0.5 * (len(self.values) * precision + _get_precision(value))
        return abs(self._sum - value) <= tolerance + 1e-7 * abs(value)

    def is_proportional_to(self, other: _ColumnStatistics) -> bool:
        if len(self.values) != len(other.values):
            return False
        norms = np.linalg.norm(self.values) * np.linalg.norm(other.values)
        return bool(abs(self.values @ other.values) > _MIN_PROPORTIONAL_COSINE * norms)

    def is_symmetric(self) -> bool:
        """Return whether the mean is the midrange, as for a factor of a designed experiment."""
        low, high = self.values.min(), self.values.max()
        return bool(abs(low + high - 2 * self.mean) <= 1e-9 * (high - low))

    def compute_sum_p_value(self, value: float) -> float | None:
        """Return None unless `value` is the sum. It is small for a precise sum of many terms."""
        error = abs(self._sum - value)
        tolerance = max(_TOTAL_RELATIVE_TOLERANCE * abs(value), 0.51 * _get_precision(value))
        if not value or error > tolerance:
            return None
        magnitudes = np.abs(self.values)
        # In a doubling sequence, every row is about the sum of those before it.
        is_doubling = len(magnitudes) > 3 and all(
            abs(self.values[:row].sum() - self.values[row])
            <= error + _TOTAL_RELATIVE_TOLERANCE * magnitudes[row]
            for row in (-1, -2)
        )
        if np.count_nonzero(magnitudes) < 2 or is_doubling:
            return 1.0
        relative_window = self._compute_window(value, error) / abs(value)
        return min(1.0, relative_window * float(magnitudes.max() / value) ** 2)

    def compute_mean_p_value(self, value: float) -> float | None:
        """Return None unless `value` is the mean. It is small if precise beside the spread."""
        if not _is_rounded(value, self.mean):
            return None
        window = self._compute_window(value, abs(self.mean - value))
        fraction_in_window = float(np.mean(np.abs(self.values - value) <= window / 2))
        # The peak of a normal density is 1 / (2.5 standard deviations).
        return max(fraction_in_window, window / max(window, 2.5 * float(self.values.std())))

    def _compute_window(self, value: float, error: float) -> float:
        """Return the width of the interval that agrees as closely: at least one step of values."""
        values = [*self.values[-_PRECISION_SAMPLE_SIZE:].tolist(), value]
        precision = max(1e-100, min(map(_get_precision, values)))
        step = precision * max(1, math.gcd(*(round(each / precision) for each in values)))
        return max(2 * error, step)


# For each numeric column of a candidate row: the statistics of the other rows, and its value.
type _CandidateRow = list[tuple[_ColumnStatistics, float]]


def count_trailing_summaries(
    numeric: dict[int, NumericColumn], strings: list[list[str]], height: int
) -> int:
    """Count the last rows that are statistics of all others, and include a sum or a mean.

    `strings` is the sample of all columns, and ends with the last rows. Row indices are negative.
    """
    first_candidate = -min(MAX_SUMMARY_ROWS, height - 2)
    get_label_p_value = partial(_compute_label_p_value, numeric, strings)
    if not numeric or (
        height >= 5 * SAMPLE_ROWS and not _has_candidate_rows(numeric, strings, first_candidate)
    ):
        return 0
    columns = [column.parse() for column in numeric.values()]
    for start in range(first_candidate, 0):
        all_statistics = [_ColumnStatistics(values[:start]) for values in columns]
        has_total = has_mean = False
        for row in range(start, 0):
            candidate = [
                (statistics, float(values[row]))
                for statistics, values in zip(all_statistics, columns, strict=True)
                if np.isfinite(values[row]) and len(statistics.values) > 1
            ]
            label_p_value = get_label_p_value(row, start)
            if _is_total(candidate, label_p_value, requires_exact_sums=label_p_value is None):
                has_total = True
            elif label_p_value is None:
                break
            elif _is_mean(candidate, label_p_value):
                has_mean = True
            elif has_total and label_p_value < 1:
                continue  # Such as "Change on last year".
            elif not _is_other_statistic(candidate):
                break
        else:
            if has_total or has_mean:
                return -start
    return 0


def _has_candidate_rows(
    numeric: dict[int, NumericColumn], strings: list[list[str]], start: int
) -> bool:
    """Test the rows from `start` against the sample only, to avoid parsing a long table."""
    central_counts, finite_counts = np.zeros(-start), np.zeros(-start)
    for column in numeric.values():
        values, tail = column.sample[:start], column.sample[start:]
        values = values[np.isfinite(values)]
        if len(values) > 1:
            if (np.abs(tail) > 3 * np.abs(values).max()).any():
                return True
            central_counts += np.abs(tail - values.mean()) <= 0.3 * values.std() + 0.5
            finite_counts += np.isfinite(tail)
    rows = (np.flatnonzero(central_counts > finite_counts / 2) + start).tolist()
    return any(_compute_label_p_value(numeric, strings, row, start) is not None for row in rows)


def _compute_label_p_value(
    numeric: dict[int, NumericColumn], strings: list[list[str]], row: int, start: int
) -> float | None:
    """Return the p-value of the label or blank cell in `row`, or None if it has neither.

    A label is a cell that is no number and does not occur in the rows before `start`.
    """
    p_value = None
    for index, cells in enumerate(strings):
        cell, data_cells = cells[row], cells[:start]
        if cell in data_cells or (index in numeric and np.isfinite(numeric[index].sample[row])):
            continue
        has_digits = any(map(str.isdigit, cell))
        is_new_category = not has_digits and len(set(data_cells)) <= len(data_cells) / 2
        if is_new_category or get_signature(cell) not in map(get_signature, data_cells):
            return max(0.01, 1 / (len(data_cells) + 1))
        if not has_digits:  # Any row may have a new name in a column of unique names.
            p_value = 1.0
    return p_value


def _is_total(
    candidate: _CandidateRow, label_p_value: float | None, *, requires_exact_sums: bool = False
) -> bool:
    if label_p_value is None and all(
        np.abs(column.values).max() > _MAX_TERM_FRACTION * abs(value) for column, value in candidate
    ):
        return False
    matches, mismatch_count = [], 0
    for column, value in candidate:
        p_value = column.compute_sum_p_value(value)
        if p_value is not None and (not requires_exact_sums or column.is_exact_sum(value)):
            matches.append((p_value, column))
        else:
            mismatch_count += not _is_rounded(value, column.mean)
    if label_p_value in (None, 1):
        # Proportional columns, such as a dose and its response, add up in the same rows. Only the
        # weakest of them is evidence.
        matches.sort(key=lambda match: -match[0])
        matches = [
            (p_value, column)
            for index, (p_value, column) in enumerate(matches)
            if not any(column.is_proportional_to(weaker) for _, weaker in matches[:index])
        ]
    p_value = math.prod(p_value for p_value, _ in matches)
    penalty = _MISMATCH_PENALTY**mismatch_count
    return p_value < 1 and p_value * (label_p_value or 1) * penalty < _SIGNIFICANCE


def _is_mean(candidate: _CandidateRow, label_p_value: float) -> bool:
    matches, mismatch_count = [], 0
    for column, value in candidate:
        if (p_value := column.compute_mean_p_value(value)) is not None:
            matches.append((p_value, column))
        elif abs(value - column.mean) > _MEAN_TOLERANCE_STDS * column.values.std():
            mismatch_count += 1
    # The center point of an experiment is the mean of every factor, so only its response counts.
    counts_all = label_p_value < 1 and len(matches) == len(candidate)
    p_values = [p_value for p_value, column in matches if counts_all or not column.is_symmetric()]
    if mismatch_count and (label_p_value == 1 or 3 * mismatch_count > len(p_values)):
        return False
    return math.prod(p_values) * label_p_value * _MISMATCH_PENALTY**mismatch_count < _SIGNIFICANCE


def _is_other_statistic(candidate: _CandidateRow) -> bool:
    """Return whether `candidate` is one of `_STATISTICS`. It counts only beside a total or mean."""
    return bool(candidate) and any(
        all(_is_rounded(value, statistic(column.values)) for column, value in candidate)
        for statistic in _STATISTICS
    )


def find_inner_totals(columns: Sequence[NumericColumn]) -> list[int]:
    """Return the rows of the subtotals, or else a first row that is the total of all others."""
    return _find_subtotals(columns) or ([0] if _has_leading_total(columns) else [])


def _has_leading_total(columns: Sequence[NumericColumn]) -> bool:
    """Return whether the first row sums the others, as "World" does above the countries."""
    samples = (column.sample for column in columns)
    if not any(abs(sample[0]) > 0.9 * abs(np.nansum(sample[1:])) for sample in samples):
        return False
    candidate = [
        (statistics, float(values[0]))
        for values in (column.parse() for column in columns)
        if np.isfinite(values[0])
        and len((statistics := _ColumnStatistics(values[:0:-1])).values) > 1
    ]
    return _is_total(candidate, None)


def _find_subtotals(columns: Sequence[NumericColumn]) -> list[int]:
    """Return the rows that each sum the rows since the previous one, throughout the table."""
    for column in columns:
        height = len(column.cells)
        values = column.parse(2 * _MAX_SECTION_ROWS)
        rows = _find_section_ends(values)
        if rows and len(values) < height and rows[-1] >= _MAX_SECTION_ROWS:
            values = column.parse()
            rows = _find_section_ends(values)
        # Only a grand total and the like may follow the last subtotal.
        if len(rows) < 2 or height - 1 - rows[-1] > min(MAX_SUMMARY_ROWS, height / 4):
            continue
        tested_rows = rows[:_MAX_TESTED_SECTIONS]
        # A sum that recurs, as in rounds 1, 2, 3, is evidence only once.
        p_values = _compute_section_p_values(values, tested_rows)
        by_sum = {values[row]: p_value or 1 for row, p_value in p_values.items()}
        if len(by_sum) > 1 and math.prod(by_sum.values()) < _SUBTOTAL_SIGNIFICANCE:
            return rows if _has_majority_agreement(columns, tested_rows) else []
    return []


def _compute_section_p_values(values: FloatArray, rows: list[int]) -> dict[int, float | None]:
    """Return the p-value of each of `rows` that has a number, as the sum of its section."""
    return {
        row: _ColumnStatistics(values[previous + 1 : row]).compute_sum_p_value(values[row])
        for previous, row in pairwise([-1, *rows])
        if np.isfinite(values[row])
    }


def _has_majority_agreement(columns: Sequence[NumericColumn], rows: list[int]) -> bool:
    """One column is not enough: it may add up by design, as doses of w, 2w and 3w do."""
    p_values = [
        p_value
        for column in columns
        for p_value in _compute_section_p_values(column.parse(rows[-1] + 1), rows).values()
    ]
    return p_values.count(None) < len(p_values) / 2


def _find_section_ends(values: FloatArray) -> list[int]:
    """Return the consecutive rows that equal the sum of the rows since the previous one."""
    values = np.nan_to_num(values)
    precision = min(map(_get_precision, values[:10].tolist()))
    tolerance = 2.5 * precision if precision < 1 else 0  # Decimals may be rounded for display.
    rows: list[int] = []
    start = 0
    while True:
        section = values[start : start + _MAX_SECTION_ROWS]
        magnitudes, errors = np.abs(section[1:]), np.abs(section[1:] - np.cumsum(section)[:-1])
        is_sum = (errors <= tolerance + 1e-9 * magnitudes) & (magnitudes > tolerance)
        if not is_sum.any():
            return rows
        # An earlier match is a coincidence, as in 2, 2, 5, 9.
        rows.append(start + 1 + int(np.flatnonzero(is_sum)[-1]))
        start = rows[-1] + 1
