"""Numbers and booleans, and the handling of unparsable strings that dates share with them."""

import math
import re
import sys
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import polars as pl
from msgspec import field

from cookoff.columns.cells import format_cell, quote_values, to_number
from cookoff.columns.kinds.base import (
    MIN_UNIQUE_FRACTION,
    CellGetter,
    ColumnEncoder,
    Exclusion,
    Feature,
    TrainingColumn,
)
from cookoff.columns.parsing.fast_paths import parse_number_cell
from cookoff.columns.parsing.formats import ParseFormat, ParseOptions, is_rare
from cookoff.columns.parsing.numbers import CURRENCY_WORDS, MAX_EXACT_INTEGER
from cookoff.columns.parsing.parser import CATEGORY_THRESHOLD
from cookoff.columns.polars_pool import require_polars
from cookoff.columns.series import DEFAULT_FORMAT, is_numeric, read_numbers
from cookoff.data_warning import warn_about_data
from cookoff.serialization.component import FiniteFloat

_DIGIT = re.compile(r"[\d∞]")
_NUMBER_WITH_UNIT = re.compile(r"-?[0-9][0-9.,]* (?P<unit>[A-Za-z][A-Za-z/.]*)")


class ParsedEncoder(ColumnEncoder, frozen=True):
    """A kind whose values lie on one axis, and may arrive as strings that need parsing."""

    #: The finite training range.
    low: FiniteFloat
    high: FiniteFloat
    has_missing: bool = field(name="gaps")
    allows_invalid: bool = field(name="stray_text")
    #: None restricts parsing to Python's float syntax and to ISO 8601.
    format: ParseFormat | None = field(name="spelling")

    @abstractmethod
    def _convert(self, series: pl.Series) -> tuple[np.ndarray, pl.Series]:
        """Return the values on the axis, with NaN for missing, and the invalid values."""

    def _read(self, series: pl.Series, *, warns: bool) -> np.ndarray:
        try:
            values, invalid = self._convert(series)
        except ValueError as error:
            raise ValueError(f"Column {self.column!r}: {error}") from None
        self._check_invalid_values(invalid, values, warns=warns)
        return values

    def transform_cells(self, values: Sequence[Any]) -> np.ndarray:
        """Raise RuntimeError for a value that only the Polars parsers can read."""
        encoded, invalid = super().transform_cells(values), []
        options = ParseOptions(na=(self.format or DEFAULT_FORMAT).na)
        for value in (values[row] for row in np.flatnonzero(np.isnan(encoded[:, 0])).tolist()):
            is_marker = isinstance(value, str) and options.is_missing(value)
            if is_marker or self.transform_cell(value) is not None:
                continue
            if self._needs_parser(str(value)):
                require_polars(
                    f"Parsing {quote_values([value])} in column {self.column!r}",
                    "Or pass plain numbers and ISO 8601 dates.",
                )
            invalid.append(value)
        self._check_invalid_values(invalid, encoded[:, 0], warns=True)
        return encoded

    def _needs_parser(self, cell: str) -> bool:
        """Return whether a string that `transform_cell` rejected might still be valid."""
        return bool(_DIGIT.search(cell))

    def _check_invalid_values(
        self, invalid: Sequence[Any] | pl.Series, values: np.ndarray, *, warns: bool
    ) -> None:
        """Accept a few invalid values as missing. More suggest that this is the wrong column."""
        if not len(invalid) or self.allows_invalid:
            return
        problem = (
            f"Column {self.column!r} held {self.parsed_kind}s at fit time, but now has "
            f"{quote_values(dict.fromkeys(invalid), 3)}."
        )
        if not is_rare(len(invalid), len(invalid) + int(np.sum(~np.isnan(values)))):
            raise ValueError(f"{problem} Correct such values, or mark them as missing.")
        if warns:
            warn_about_data(f"{problem} Such cells count as missing.")

    @property
    def is_valid(self) -> bool:
        return self.low <= self.high


class NumberEncoder(ParsedEncoder, frozen=True):
    """One feature: the number itself."""

    type_name = "number"
    parsed_kind = "number"

    @classmethod
    def infer_encoder(cls, column: TrainingColumn) -> ColumnEncoder | Exclusion | None:
        if not is_numeric(column.values):
            return None
        if column.has_identifier_name and _are_unique_integers(column.values):
            return Exclusion.IDENTIFIER
        return None if _are_long_codes(column.values) else cls.fit(column)

    @classmethod
    def fit(cls, column: TrainingColumn) -> ColumnEncoder | Exclusion:
        summary = summarize_values(read_numbers(column.values)[0])
        if isinstance(summary, Exclusion):
            return summary
        encoder_type = BooleanEncoder if column.values.dtype == pl.Boolean else NumberEncoder
        return encoder_type(column.name, *summary, column.has_invalid, column.format)

    def make_ordinal(self, series: pl.Series) -> Self:
        return self

    @property
    def features(self) -> list[Feature]:
        return [Feature(self.column, self.column, 0, self.low, self.high, self.has_missing)]

    @property
    def is_passthrough(self) -> bool:
        return not (self.format and self.format.na)

    def transform(self, series: pl.Series) -> list[np.ndarray]:
        """Leave infinities in place: the schema replaces them in all columns at once."""
        return [self._read(series, warns=True)]

    def transform_cell(self, value: Any) -> Sequence[float] | None:
        parse_format = self.format
        number = value if type(value) is float else self._parse_cell(value)
        if number is None:
            return None
        if parse_format and parse_format.na and number in parse_format.na_numbers.values():
            return (math.nan,)
        return (self._infinity_substitutes[number > 0] if math.isinf(number) else number,)

    def parse(self, series: pl.Series) -> pl.Series:
        return pl.Series(self._read(series, warns=False), nan_to_null=True)

    def describe(self) -> str:
        return f"{format_cell(self.low)} to {format_cell(self.high)}"

    @cached_property
    def _infinity_substitutes(self) -> tuple[float, float]:
        return compute_infinity_substitutes(self.low, self.high)

    def _convert(self, series: pl.Series) -> tuple[np.ndarray, pl.Series]:
        return read_numbers(series, self.format)

    def _parse_cell(self, value: Any) -> float | None:
        parse_format = self.format
        if parse_format and isinstance(value, str) and _DIGIT.search(value):
            number = None if parse_format.decimal == "," else to_number(value)
            return parse_number_cell(value, parse_format) if number is None else number
        number = to_number(value)
        return math.nan if number is None and self.allows_invalid else number

    def _needs_parser(self, cell: str) -> bool:
        """A number in a unit that the column does not accept is invalid for any parser."""
        if not (match := _NUMBER_WITH_UNIT.fullmatch(cell)):
            return super()._needs_parser(cell)
        unit = (self.format or DEFAULT_FORMAT).unit
        return match["unit"] == unit if unit else bool(re.fullmatch(CURRENCY_WORDS, match["unit"]))

    def _find_out_of_range(self, features: np.ndarray, get_cells: CellGetter) -> np.ndarray:
        """Include infinity, which is encoded as a number just outside the range."""
        is_out_of_range = super()._find_out_of_range(features, get_cells)
        rows = np.flatnonzero(np.isin(features[:, 0], self._infinity_substitutes))
        for row, value in zip(rows, get_cells(rows), strict=True):
            is_out_of_range[row] |= "∞" in str(value) or math.isinf(to_number(value) or 0)
        return is_out_of_range


class BooleanEncoder(NumberEncoder, frozen=True):
    """A number that was false or true in training. `NumberEncoder.fit` creates it."""

    type_name = "boolean"
    is_selectable = False

    @property
    def features(self) -> list[Feature]:
        return [feature._replace(labels=("false", "true")) for feature in super().features]

    def describe(self) -> str:
        return "true or false"


def compute_infinity_substitutes(low: float, high: float) -> tuple[float, float]:
    """Return finite values for -inf and inf, just outside the range so that the order is kept."""
    margin = (high / 100 - low / 100) or 1.0
    return max(low - margin, -sys.float_info.max), min(high + margin, sys.float_info.max)


def summarize_values(values: np.ndarray) -> tuple[float, float, bool] | Exclusion:
    """Return the finite range of `values` and whether any is NaN, or why they are unusable."""
    low, high = float(values.min()), float(values.max())
    if low == high:
        return Exclusion.CONSTANT
    has_missing = math.isnan(low)
    if has_missing and np.isnan(values).all():
        return Exclusion.EMPTY
    if not (math.isfinite(low) and math.isfinite(high)):
        low, high = _compute_finite_range(values)
    return low, high, has_missing


def fit_matrix_encoders(names: list[str], X: np.ndarray) -> list[NumberEncoder]:
    """Return an encoder for every column of a numeric array, including constant ones."""
    # NumPy reduces a narrow array slowly, so groups of rows are first reshaped into one wide row.
    group_size = max(1, 512 // X.shape[1]) if X.flags.c_contiguous and len(X) > 512 else 1
    grouped_count = len(X) - len(X) % group_size
    wide = X[:grouped_count].reshape(-1, group_size * X.shape[1])

    def reduce(function: np.ufunc) -> list[float]:
        partial = function.reduce(wide).reshape(group_size, -1)
        return function.reduce(np.vstack([partial, X[grouped_count:]])).astype(np.float64).tolist()

    lows, highs = reduce(np.fmin), reduce(np.fmax)
    for index in np.flatnonzero(~(np.isfinite(lows) & np.isfinite(highs))):
        lows[index], highs[index] = _compute_finite_range(X[:, index])
    summaries = zip(names, lows, highs, np.isnan(reduce(np.minimum)).tolist(), strict=True)
    return [NumberEncoder(*summary, False, DEFAULT_FORMAT) for summary in summaries]


def _compute_finite_range(values: np.ndarray) -> tuple[float, float]:
    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)


def _are_unique_integers(numbers: pl.Series) -> bool:
    if numbers.dtype.is_float():
        numbers = numbers.drop_nans()
        if not (numbers == numbers.floor()).all():
            return False
    min_distinct_count = max(MIN_UNIQUE_FRACTION * numbers.count(), CATEGORY_THRESHOLD)
    return numbers.drop_nulls().n_unique() >= min_distinct_count


def _are_long_codes(numbers: pl.Series) -> bool:
    """Return whether float64 would merge these integers. Round ones are amounts or timestamps."""
    if numbers.dtype not in (pl.Int64, pl.UInt64):
        return False
    extremes = cast(tuple[int, int], (numbers.min(), numbers.max()))
    return max(map(abs, extremes)) >= MAX_EXACT_INTEGER and (numbers % 1000 != 0).any()
