"""The numbers and the date inside strings such as "2h 50m", and the pattern around them.

`inference` looks for a pattern after it has classified the whole cell. The pattern either replaces
that *primary* encoder, or is *embedded* beside it.
"""

import copy
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace

from cookoff.columns.cells import MISSING_TEXT, to_label
from cookoff.columns.kinds.base import (
    MIN_UNIQUE_FRACTION,
    MISSING_LABEL,
    CellGetter,
    ColumnEncoder,
    DriftResult,
    DriftType,
    Exclusion,
    Feature,
    TrainingColumn,
    summarize_drift,
)
from cookoff.columns.kinds.category import UnseenRate, estimate_unseen_rate
from cookoff.columns.kinds.date import compute_date_parts, make_date_features
from cookoff.columns.parsing.codes import are_codes, are_tokens
from cookoff.columns.parsing.formats import ParseFormat
from cookoff.columns.parsing.parser import CATEGORY_THRESHOLD
from cookoff.columns.parsing.patterns import (
    UNKNOWN_ORDER,
    Amount,
    PatternSplitter,
    SplitCell,
    align_numbers,
    parse_embedded_dates,
    parse_pattern,
)
from cookoff.columns.parsing.resolver import FormatResolver
from cookoff.columns.series import describe_ambiguity, is_text, sample_strings
from cookoff.columns.table import Table
from cookoff.serialization.component import FiniteFloat

# With fewer distinct cells, their numbers add nothing to a category.
_MIN_DISTINCT_CELLS = 6
# Longer cells are prose, whose numbers have no fixed meaning.
_MAX_MEAN_LENGTH = 100
_MAX_SLOTS = 6
_MIN_SLOT_FRACTION = 0.02
# The pattern becomes a categorical feature with this many distinct cells per pattern.
_MIN_CELLS_PER_PATTERN = 4
# Random integers that almost never collide have a range of five times their count or more.
_MAX_SERIAL_RANGE_RATIO = 3
_MIN_CODE_DIGITS = 5
# The interquartile range is 0.5 of the range of a uniform sample, and 0.29 of that of a normal one.
_MAX_PEAKED_IQR_RATIO, _MIN_PEAK_SAMPLE_SIZE = 0.37, 100
# "Floor 12" is a quantity, but this many distinct numbers are more likely orders than floors.
_MIN_SERIAL_COUNT = 200
# "1200 sqft" and "$1200+" are measurements; "Order 1200", "1200A" and "1200.jpg" may be names.
_MEASUREMENT = re.compile(r"[^\w#]*#(?:\+|$| ?(?![A-Z]$)[^\W_])")
_PHONE_NUMBER = re.compile(r"[-+() ]*(?:#[-() ]+){2,}#")


class Slot(msgspec.Struct, frozen=True):
    """A position for a number: the word or sign that usually follows it, and its training range."""

    unit: str
    low: FiniteFloat
    high: FiniteFloat

    @property
    def default(self) -> float:
        """The hours of "50m". Only a count that starts at 0 or 1 is omitted when it is zero."""
        return 0.0 if 0 <= self.low <= 1 else math.nan


class _SplitColumn(NamedTuple):
    #: Shape (n_slots, n_rows). NaN where a cell has no number for a slot.
    numbers: np.ndarray
    seconds: np.ndarray
    #: The label of each cell's pattern, which is empty for a missing value.
    labels: pl.Series


class PatternEncoder(ColumnEncoder, frozen=True):
    """The number in each slot, then the parts of the date, then the pattern as a category.

    A constant slot, like the 5 of "4.0 out of 5", only serves to align the others.
    """

    type_name = "pattern"
    is_selectable = False

    slots: tuple[Slot, ...]
    #: By descending frequency, with "" for a missing value last. Empty if patterns seldom repeat.
    patterns: tuple[str, ...]
    format: ParseFormat = msgspec.field(name="spelling")
    has_space_grouping: bool = msgspec.field(name="spaced")
    #: The expected fraction of new rows with a pattern outside `patterns`.
    unseen_rate: UnseenRate = 0.0

    @classmethod
    def fit(cls, column: TrainingColumn) -> Self:
        raise NotImplementedError("A pattern depends on a primary encoder: call infer_pattern.")

    def fit_date_order(self, date_order: str) -> Self:
        return self.replace_format(copy.replace(self.format, date_order=date_order))

    def fit_unseen_rate(self, series: pl.Series) -> Self:
        counts = len(self.patterns), len(series)
        return replace(
            self, unseen_rate=estimate_unseen_rate(*counts, lambda: self._split(series).labels)
        )

    def fit_slots(self, cells: pl.Series, *, has_patterns: bool) -> Self | None:
        """Return an encoder with the ranges and patterns of `cells`, or None if nothing varies."""
        numbers, _, labels = self._split(cells)
        numbers[np.isnan(numbers).all(axis=1)] = 0.0  # No cell fills this slot.
        slots = tuple(
            Slot(slot.unit, float(np.nanmin(values)), float(np.nanmax(values)))
            for slot, values in zip(self.slots, numbers, strict=True)
        )
        counts = labels.alias("label").value_counts()
        counts = counts.sort(pl.col("label") == "", -pl.col("count").cast(pl.Int64), "label")
        patterns = tuple(counts["label"]) if has_patterns else ()
        encoder = replace(self, slots=slots, patterns=patterns)
        return encoder if encoder._is_informative else None

    @property
    def refit_kind(self) -> str:
        return "category"

    def refit(
        self, table: Table, primary: ColumnEncoder, date_order: str | None
    ) -> tuple[ColumnEncoder | None, bool]:
        """Infer the pattern anew. Ambiguous cells follow `date_order`, and then `format`.

        Typed numbers, and cells that are too few for inference, keep `slots`.
        """
        series, has_patterns = table.get_column(self.column), bool(self.patterns)
        if not is_text(series):
            encoder = self.fit_slots(series.unique(), has_patterns=has_patterns)
            return encoder and encoder.fit_unseen_rate(series), False
        strings = series.cast(pl.String)
        column = TrainingColumn(self.column, strings, strings)
        encoder, is_complete = infer_pattern(column, primary, self._splitter)
        if encoder is None:
            sample = sample_strings(column.distinct.drop_nulls())
            splitter = PatternSplitter.infer(sample, self._splitter)
            unfitted = _make_encoder(self.column, self.slots, splitter)
            encoder = unfitted.fit_slots(column.distinct, has_patterns=has_patterns)
        if encoder and encoder.has_date:
            encoder = encoder.fit_date_order(self._resolve_refit_order(strings, date_order))
        return encoder and encoder.fit_unseen_rate(series), is_complete

    def _resolve_refit_order(self, strings: pl.Series, date_order: str | None) -> str:
        dates, result = parse_embedded_dates(strings)
        preferred = ParseFormat(date_order=date_order), self.format
        resolved = FormatResolver().resolve_format(result, *preferred)
        if resolved is None or result.has_mixed_formats:
            hint = "" if result.has_mixed_formats else " On the command line, give --date-order."
            raise ValueError(f"Column {self.column!r}: {describe_ambiguity(dates, result)}{hint}")
        return resolved.date_order or self.format.date_order or UNKNOWN_ORDER

    @property
    def features(self) -> list[Feature]:
        features = []
        for index in self._varying_slots:
            slot, name = self.slots[index], f"number {index + 1}"
            name = name if len(self._varying_slots) > 1 else "number"
            features.append(Feature(f"{self.column} ({name})", self.column, 0, slot.low, slot.high))
        features += make_date_features(self.column, self._date_parts, allows_missing=True)
        if labels := tuple(label or MISSING_LABEL for label in self.patterns):
            name = f"{self.column} (pattern)"
            features.append(
                Feature(name, self.column, len(labels), allows_missing=False, labels=labels)
            )
        return features

    def transform(self, series: pl.Series) -> list[np.ndarray]:
        numbers, seconds, labels = self._split(series)
        is_missing = np.isnan(numbers)
        is_omitted = is_missing & ~is_missing.all(axis=0)
        features = [
            np.where(is_omitted[index], self.slots[index].default, numbers[index])
            for index in self._varying_slots
        ]
        if self.has_date:
            features += compute_date_parts(seconds, self._date_parts)
        if self.patterns:
            codes = labels.replace_strict(self._codes, default=None, return_dtype=pl.Float64)
            features.append(codes.to_numpy())
        return features

    def transform_cell(self, value: Any) -> Sequence[float]:
        numbers, seconds, label = self._split_cell(value)
        if not all(map(math.isnan, numbers)):
            pairs = zip(self.slots, numbers, strict=True)
            numbers = [slot.default if math.isnan(number) else number for slot, number in pairs]
        features = [numbers[index] for index in self._varying_slots]
        if self.has_date:
            parts = compute_date_parts(np.array([seconds]), self._date_parts)
            features += [part[0] for part in parts]
        if self.patterns:
            features.append(self._codes.get(label, math.nan))
        return features

    def detect_drift(self, features: np.ndarray, get_cells: CellGetter) -> Iterator[DriftResult]:
        is_suspect = np.isnan(features[:, -1]) | self._find_out_of_range(features, get_cells)
        counts = Counter(get_cells(np.flatnonzero(is_suspect)))
        cells = {value: self._split_cell(value) for value in counts}
        slot_features = list(zip(self._varying_slots, self.features, strict=False))

        def is_unseen(value: Any) -> bool:
            label = cells[value][2]
            return bool(self.patterns and label) and label not in self._codes

        def is_out_of_range(value: Any) -> bool:
            return any(feature.is_out_of_range(cells[value][0][i]) for i, feature in slot_features)

        yield summarize_drift(DriftType.UNSEEN_PATTERN, counts, is_unseen, self.unseen_rate)
        yield summarize_drift(DriftType.OUT_OF_RANGE, counts, is_out_of_range)
        if not self.has_missing:
            yield summarize_drift(DriftType.MISSING, counts, lambda value: not cells[value][2])

    def describe(self) -> str:
        return f"read as {self.describe_parsing()}"

    def describe_parsing(self) -> str:
        count = len(self._varying_slots)
        parts = ["a number" if count == 1 else f"{count} numbers"] * (count > 0)
        parts += ["a date"] * self.has_date
        if (pattern_count := len(self.patterns) - self.has_missing) > 1:
            parts.append(f"one of {pattern_count:,} patterns")
        example = f", as in {self.patterns[0]!r}" if self.patterns else ""
        return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1]))) + example

    @property
    def has_missing(self) -> bool:
        return "" in self._codes

    @property
    def has_date(self) -> bool:
        return self.format.date_order is not None

    @property
    def is_valid(self) -> bool:
        return (
            len(set(self.patterns)) == len(self.patterns)
            and all(slot.low <= slot.high for slot in self.slots)
            and self.format.decimal is not None
            and self._is_informative
        )

    def is_complete(self, sample: Sequence[str], *, has_repeats: bool) -> bool:
        """Return whether the whole cell, as text or as a category, adds nothing to `features`."""
        if not self.patterns or len(sample) < CATEGORY_THRESHOLD:
            return False
        if not (self._varying_slots or self.has_date):  # Only a serial number is discarded.
            return True
        discarded, decimal_count = set(), 0
        for pattern, digits, _ in map(self._splitter.split_cell, sample):
            used = {amount.index for amount in parse_pattern(pattern).amounts}
            discarded |= {number for index, number in enumerate(digits) if index not in used}
            decimal_count += any(str(self.format.decimal) in number for number in digits)
        if len(discarded) > 1:  # The pattern of "X200 16GB" has lost the 200.
            return False
        # Integers that repeat may be names, as in "Store 12".
        return not has_repeats or self.has_date or decimal_count > len(sample) / 2

    @property
    def _is_informative(self) -> bool:
        has_several_patterns = len(self.patterns) - self.has_missing > 1
        return bool(self._varying_slots) or self.has_date or has_several_patterns

    @property
    def _date_parts(self) -> tuple[str, ...]:
        return ("epoch", "month") if self.has_date else ()

    @cached_property
    def _varying_slots(self) -> list[int]:
        return [index for index, slot in enumerate(self.slots) if slot.low < slot.high]

    @cached_property
    def _splitter(self) -> PatternSplitter:
        return PatternSplitter(self.format, self.has_space_grouping)

    @cached_property
    def _codes(self) -> dict[str, int]:
        """By label. A bare number is assumed to have the most frequent pattern."""
        return {"#": 0} | {label: code for code, label in enumerate(self.patterns)}

    def _assign_slots(self, pattern: str) -> list[Amount | None]:
        return align_numbers(parse_pattern(pattern).amounts, [slot.unit for slot in self.slots])

    def _to_string(self, value: Any) -> str:
        text = to_label(value) or ""
        return text if isinstance(value, str) else text.replace(".", self.format.decimal or ".")

    def _split_cell(self, value: Any) -> tuple[list[float], float, str]:
        """Return the fields of `_SplitColumn` for one value."""
        pattern, digits, seconds = self._splitter.split_cell(self._to_string(value))
        numbers = [
            self._splitter.parse_number(digits[each.index]) * each.factor if each else math.nan
            for each in self._assign_slots(pattern)
        ]
        return numbers, seconds, parse_pattern(pattern).label

    def _split(self, series: pl.Series) -> _SplitColumn:
        if not is_text(series):
            series = pl.Series(list(map(self._to_string, series.to_list())), dtype=pl.String)
        cells = series.cast(pl.String).fill_null("")
        if cells.n_unique() > len(cells) / 2:
            return self._split_strings(cells)
        distinct, codes = _factorize_strings(cells)
        numbers, seconds, labels = self._split_strings(distinct)
        return _SplitColumn(numbers[:, codes], seconds[codes], labels.gather(codes))

    def _split_strings(self, cells: pl.Series) -> _SplitColumn:
        patterns, numbers, seconds = self._splitter.split_column(cells)
        distinct, codes = _factorize_strings(patterns)
        indices = np.zeros((len(self.slots), len(distinct)), np.int64)
        factors = np.full(indices.shape, np.nan)
        labels = []
        for code, pattern in enumerate(distinct):
            labels.append(parse_pattern(pattern).label)
            for slot, amount in enumerate(self._assign_slots(pattern)):
                if amount:
                    indices[slot, code], factors[slot, code] = amount.index, amount.factor
        # `numbers` holds the numbers of all cells, concatenated.
        counts = np.array([pattern.count("0") for pattern in distinct], np.int64)[codes]
        positions = np.cumsum(counts) - counts + indices[:, codes]
        values = np.append(numbers, np.nan)[positions] * factors[:, codes]
        return _SplitColumn(values, seconds, pl.Series(labels, dtype=pl.String).gather(codes))


def _factorize_strings(strings: pl.Series) -> tuple[pl.Series, np.ndarray]:
    distinct = strings.unique()
    return distinct, strings.cast(pl.Enum(distinct)).to_physical().to_numpy()


def _make_encoder(name: str, slots: Sequence[Slot], splitter: PatternSplitter) -> PatternEncoder:
    parse_format, has_space_grouping = splitter.parse_format, splitter.has_space_grouping
    return PatternEncoder(name, tuple(slots), (), parse_format, has_space_grouping)


def infer_pattern(
    column: TrainingColumn,
    primary: ColumnEncoder | Exclusion,
    fitted: PatternSplitter | None = None,
) -> tuple[PatternEncoder | None, bool]:
    """Return an encoder for the contents of a column of strings, and whether it replaces `primary`.

    Its date order is provisional. `fitted` resolves the number formats that are ambiguous.
    """
    is_identifier = primary == Exclusion.IDENTIFIER
    kind = primary if isinstance(primary, Exclusion) else primary.kind
    if column.has_identifier_name or not (is_identifier or kind in ("category", "text")):
        return None, False
    distinct, row_count = column.distinct, column.series.count()
    if not isinstance(primary, Exclusion) and primary.categories:
        distinct = pl.Series([*primary.categories, *[None] * primary.has_missing], dtype=pl.String)
    sample = sample_strings(distinct.filter(~distinct.is_in(MISSING_TEXT)))
    encoder = _infer_from_sample(column.name, distinct, sample, row_count, fitted)
    if encoder is None:
        return None, False
    has_repeats = len(distinct) < row_count / 2
    return encoder, is_identifier or encoder.is_complete(sample, has_repeats=has_repeats)


def _infer_from_sample(
    name: str,
    distinct: pl.Series,
    sample: Sequence[str],
    row_count: int,
    fitted: PatternSplitter | None,
) -> PatternEncoder | None:
    """`sample` is drawn from the `distinct` cells, and `row_count` excludes missing values."""
    if len(sample) < _MIN_DISTINCT_CELLS or sum(map(len, sample)) > _MAX_MEAN_LENGTH * len(sample):
        return None
    if sum(any(map(str.isdecimal, cell)) for cell in sample) < len(sample) / 2:
        return None
    splitter = PatternSplitter.infer(sample, fitted)
    cells = [splitter.split_cell(cell) for cell in sample]
    labels = {parse_pattern(cell.pattern).label for cell in cells}
    has_patterns = len(labels) * _MIN_CELLS_PER_PATTERN <= len(cells)
    if not has_patterns and len(cells) < CATEGORY_THRESHOLD:
        return None
    are_unique = len(distinct) >= max(MIN_UNIQUE_FRACTION * row_count, CATEGORY_THRESHOLD)
    units = _select_units(cells, has_dates=bool(splitter.parse_format.date_order))
    are_hashes = len(labels) > len(cells) / 2 and are_codes(sample)
    serial_count = len(distinct) if are_unique or len(distinct) >= _MIN_SERIAL_COUNT else 0
    if are_hashes or _are_serial_numbers(cells, serial_count, are_unique=are_unique):
        units = ()
        splitter = PatternSplitter(copy.replace(splitter.parse_format, date_order=None), False)
    # Codes such as "RED-0042" still have a word, but words between spaces are better as text.
    if not (units or splitter.parse_format.date_order) and not (
        has_patterns and are_unique and are_tokens(sample) and not are_codes(sample)
    ):
        return None
    encoder = _make_encoder(name, [Slot(unit, 0.0, 0.0) for unit in units], splitter)
    return encoder.fit_slots(
        distinct if has_patterns else pl.Series(sample), has_patterns=has_patterns
    )


def _select_units(cells: Sequence[SplitCell], *, has_dates: bool) -> tuple[str, ...]:
    """Return the most frequent units among the cells with the most numbers, except outliers."""
    cell_units = [
        tuple(amount.unit for amount in parse_pattern(cell.pattern).amounts[:_MAX_SLOTS])
        for cell in cells
    ]
    lengths = sorted(map(len, cell_units), reverse=True)
    if not (has_dates or lengths[len(lengths) // 2]):
        return ()
    slot_count = lengths[int(_MIN_SLOT_FRACTION * len(lengths))]
    counts = Counter(units for units in cell_units if len(units) == slot_count)
    return max(sorted(counts), key=counts.__getitem__)


def _are_serial_numbers(cells: Sequence[SplitCell], serial_count: int, *, are_unique: bool) -> bool:
    """Return whether the numbers only identify rows, and so leak the target of a sorted table.

    `serial_count` is the number of distinct cells, or 0 if they are too few to be serial numbers.
    """
    zero_padded_count, phone_count = 0, 0
    unit_counts: Counter[str] = Counter()
    numbers_by_slot: dict[tuple[int, bool], list[str]] = defaultdict(list)
    for pattern, digits, _ in cells:
        label, amounts = parse_pattern(pattern)
        integers = {
            a.index: digits[a.index] for a in amounts if digits[a.index].isdigit() and a.factor == 1
        }
        zero_padded_count += any(len(text) > 2 and text[0] == "0" for text in integers.values())
        phone_count += bool(_PHONE_NUMBER.fullmatch(label))
        unit_counts.update(amount.unit for amount in amounts[:1])
        for index, text in integers.items():
            numbers_by_slot[index, bool(_MEASUREMENT.match(label))].append(text)
    if zero_padded_count > _MIN_SLOT_FRACTION * len(cells) or phone_count > len(cells) / 2:
        return True
    # In "17 red", "18 blue" and so on, the words are not units.
    min_count = MIN_UNIQUE_FRACTION * len(cells)
    may_lack_unit = are_unique and max(unit_counts.values(), default=0) < min_count
    for (_, is_measurement), numbers in numbers_by_slot.items():
        if len(set(numbers)) >= min_count:
            is_dense = np.ptp(np.array(numbers, float)) < _MAX_SERIAL_RANGE_RATIO * serial_count
            if is_dense and (may_lack_unit or not is_measurement):
                return True
            if not is_measurement and _are_fixed_width_codes(numbers, serial_count):
                return True
    return False


def _are_fixed_width_codes(numbers: list[str], serial_count: int) -> bool:
    """Codes are uniform or consecutive, whereas amounts concentrate around a typical value."""
    widths = set(map(len, numbers))
    if len(widths) > 1 or min(widths) < _MIN_CODE_DIGITS:
        return False
    low, lower, upper, high = np.quantile(np.array(numbers, float), [0.01, 0.25, 0.75, 0.99])
    is_peaked = serial_count < upper - lower < _MAX_PEAKED_IQR_RATIO * (high - low)
    return len(numbers) < _MIN_PEAK_SAMPLE_SIZE or not is_peaked
