"""Infer the kind of one column, and parse it in every format that fits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_

import polars as pl

from cookoff.columns.cells import BOOLEAN_WORDS, MISSING_TEXT, PADDING
from cookoff.columns.parsing.codes import (
    CODE_LIST,
    NUMERIC_CODE_PATTERN,
    are_code_lists,
    split_code_lists,
)
from cookoff.columns.parsing.dates import (
    MONTHS,
    YEAR_LAST_ORDERS,
    expand_periods,
    parse_dates,
    parse_durations,
    parse_times,
    select_year_position,
)
from cookoff.columns.parsing.fast_paths import try_cast_column
from cookoff.columns.parsing.formats import (
    InvalidValues,
    ParseOptions,
    ParseResult,
    is_rare,
    normalize_strings,
)
from cookoff.columns.parsing.numbers import (
    DECIMAL_SEPARATORS,
    MAX_EXACT_INTEGER,
    is_currency,
    parse_numbers,
)

#: With fewer distinct values than this, a column loses nothing as a category.
CATEGORY_THRESHOLD = 20

_MONTH = "|".join(MONTHS)
# Permissive tests on a sample, which skip the parsers that cannot fit a column.
_KIND_PREFILTERS = {
    "date": re.compile(rf"\d[-/.年] ?\d+[-/.月] ?\d|\d.*(?:{_MONTH})|(?:{_MONTH}).*\d", re.I),
    "time": re.compile(r"^\d\d?(?::\d\d|\.\d\d\.\d\d)"),
    "duration": re.compile(r"^\d+:\d\d"),
    "number": re.compile(r"^\W*(?:[A-Za-z]{1,3}[^\w-]+)?\d|^.?inf", re.I),
    "boolean": re.compile("^(?:true|false)$", re.I),
}
# Such as "<5", "1.2k" or "2 days".
_QUALIFIED_NUMBER = r"^[<>≤≥~]|^\W*[0-9][0-9.,]* ?-?[\p{L}+]"
# Accepted only in a column that is known to be boolean.
_EXTRA_BOOLEANS = {"1": 1.0, "yes": 1.0, "t": 1.0, "0": 0.0, "no": 0.0, "f": 0.0}
_VARIANT_DESCRIPTIONS = {
    ".": "with a decimal point",
    ",": "with a decimal comma",
    "dmy": "day first",
    "mdy": "month first",
    "ymd": "year first",
}
_SAMPLE_SIZE = 60
_MAX_SAMPLE_CELL_LENGTH = 80
# From this length, it pays to try each parser on the sample before the whole column.
_MIN_ROWS_FOR_SAMPLE_PARSE = 20_000
# So few distinct strings are checked faster in Python than by Polars, which matters in wide tables.
_MAX_PYTHON_CHECKED_STRINGS = 500
# A target that is mostly words is numeric only with this many distinct numbers per distinct word.
_MIN_NUMBERS_PER_WORD = 2


def parse_column(cells: pl.Series, options: ParseOptions) -> ParseResult:
    """Parse a column of strings. One that has no other kind is returned unchanged, as text."""
    if options.kind == "text":
        return ParseResult.from_text(cells)
    sample = _sample_cells(cells, options)
    fast_result = try_cast_column(cells, sample, options) if sample else None
    result = fast_result or _parse_distinct_cells(cells, sample, options)
    # The test on the sample avoids converting a column of ordinary decimals to a list.
    if (
        options.kind is not None
        or result.variants != (",",)
        or not all(CODE_LIST.fullmatch(cell) for cell in sample if "," in cell)
    ):
        return result
    distinct = normalize_strings(cells.drop_nulls().unique()).to_list()
    codes = ParseResult.from_text(cells, "codes")
    if are_code_lists(distinct):
        return codes
    code_lists = split_code_lists(distinct)
    if not 0 < len(code_lists) <= sum(map(str.isdigit, distinct)):
        return result
    if max(map(len, code_lists)) > 2:
        return codes
    parse_as_numbers = partial(parse_column, cells, replace(options, kind="number"))
    return replace(codes, parse_as_numbers=parse_as_numbers)


def _sample_cells(cells: pl.Series, options: ParseOptions) -> list[str]:
    """Return evenly spaced cells that are not missing."""
    if cells.has_nulls():
        cells = cells.drop_nulls()
    rows = range(0, len(cells), len(cells) // _SAMPLE_SIZE + 1)
    sample = [cell for row in rows if not options.is_missing(cell := cells[row])]
    if len(sample) < len(rows) / 4:  # All values may lie between the sampled rows.
        distinct = cells.unique(maintain_order=True).head(_SAMPLE_SIZE).to_list()
        sample = [cell for cell in distinct if not options.is_missing(cell)]
    return [cell.strip(PADDING)[:_MAX_SAMPLE_CELL_LENGTH] for cell in sample]


def _parse_distinct_cells(
    cells: pl.Series, sample: list[str], options: ParseOptions
) -> ParseResult:
    distinct_sample = set(sample)
    kinds = [
        kind
        for kind, regex in _KIND_PREFILTERS.items()
        if sum(bool(regex.search(cell)) for cell in distinct_sample) > len(distinct_sample) / 4
    ]
    if options.kind == "number":
        kinds = ["number", *(kind for kind in kinds if kind not in ("number", "date"))]
    elif options.kind:
        kinds = [options.kind]
    elif kinds and len(cells) >= _MIN_ROWS_FOR_SAMPLE_PARSE:
        sample_parser = _DistinctCellParser(pl.Series(sample), options)
        kinds = [kind for kind in kinds if sample_parser.parse(kind).is_valid.any()]
    if not kinds:
        return ParseResult.from_text(cells)
    parser = _DistinctCellParser(cells, options)
    best = max(map(parser.parse, kinds), key=parser.count_valid_rows)
    if options.kind is None:
        valid_count, total_count = parser.count_valid_rows(best), parser.non_missing_count
        if best.kind == "number" and parser.has_numeric_codes():
            return ParseResult.from_text(cells, "codes")
        if valid_count < total_count and not parser.are_failures_incidental(best):
            return ParseResult.from_text(cells, best.kind if valid_count >= total_count / 2 else "")
    return parser.build_result(best)


@dataclass(frozen=True)
class _Candidate:
    """The distinct cells of a column, parsed as one kind."""

    kind: str
    #: By variant, or under "" for a kind that has none.
    values: dict[str, pl.Series]
    unit: str = ""
    utc_offset: int = 0

    @property
    def is_valid(self) -> pl.Series:
        """The mask of the cells that are valid in any variant."""
        return reduce(or_, (values.is_not_null() for values in self.values.values()))


class _DistinctCellParser:
    """The general parser. It parses each distinct cell once, and weights it by its row count."""

    def __init__(self, cells: pl.Series, options: ParseOptions) -> None:
        self._cells, self._options = cells, options
        counts = cells.alias("cell").drop_nulls().value_counts()
        normalized = normalize_strings(counts["cell"])
        is_missing = normalized.str.to_lowercase().is_in(list(options.missing_markers))
        self._missing_markers = normalized.filter(is_missing).to_list()
        self._distinct, self._row_counts = counts.filter(~is_missing).get_columns()
        self._normalized = normalized.filter(~is_missing)
        self.non_missing_count = int(self._row_counts.sum())

    def parse(self, kind: str) -> _Candidate:
        """If `options.kind` is "number", times become seconds, and booleans 0 and 1."""
        if kind == "number":
            return self._parse_numbers()
        if kind == "date":
            return self._parse_dates()
        if kind == "duration":
            return _Candidate("number", {"": parse_durations(self._normalized)})
        is_numeric = self._options.kind == "number"
        if kind == "time":
            times = parse_times(self._normalized)
            values = times.to_physical() // 1000 / 1e6 if is_numeric else times
        else:
            booleans = BOOLEAN_WORDS | (_EXTRA_BOOLEANS if self._options.kind == kind else {})
            values = self._normalized.str.to_lowercase().replace_strict(booleans, default=None)
            values = values.cast(pl.Float64 if is_numeric else pl.Boolean)
        return _Candidate("number" if is_numeric else kind, {"": values})

    def _parse_numbers(self) -> _Candidate:
        """Cells in any but the column's unit are invalid: 12 kg and 500 g are not comparable."""
        values, units = parse_numbers(self._normalized, any_unit=self._options.kind == "number")
        counts = pl.DataFrame({"unit": units, "rows": self._row_counts})
        counts = counts.filter(_Candidate("number", values).is_valid).group_by("unit").sum()
        ranked_units = counts.sort("rows", "unit", descending=True)["unit"].to_list()
        top_unit = next(filter(None, ranked_units), "")
        # A currency sign is often written in some cells only.
        is_column_unit = top_unit and (ranked_units[0] or is_currency(top_unit))
        unit = self._options.unit or (top_unit if is_column_unit else "")
        if self._options.unit == "" and not (unit == "%" or is_currency(unit)):
            unit = ""  # The unit of the training data is unknown, so this one may differ.
        is_unitless = units == ""
        if unit == "%" and unit in ranked_units:  # Beside 50%, a bare 5 may be 5% or 500%.
            is_unitless &= values["."].eq_missing(0) | values[","].eq_missing(0)
        has_other_unit = ~(is_unitless | (units == unit))
        values = {decimal: numbers.set(has_other_unit, None) for decimal, numbers in values.items()}
        return _Candidate("number", values, unit)

    def _parse_dates(self) -> _Candidate:
        cells = expand_periods(self._normalized) if self._options.kind else self._normalized
        dates_by_order, offsets = parse_dates(cells, self._options.utc_offset)
        candidate = _Candidate("date", self._resolve_year_position(dates_by_order))
        offsets = offsets.filter(candidate.is_valid)
        if offsets.has_nulls() or offsets.is_empty():
            return candidate
        return replace(candidate, utc_offset=offsets.mode().sort()[0])

    def _resolve_year_position(self, dates_by_order: dict[str, pl.Series]) -> dict[str, pl.Series]:
        """Keep the plausible orders. 21.04.08 may have the year first or last."""
        year_first = dates_by_order["ymd"]
        year_last = {order: dates_by_order[order] for order in YEAR_LAST_ORDERS}
        failure_count = year_first.null_count()
        ymd_advantage = min(dates.null_count() for dates in year_last.values()) - failure_count
        is_unambiguous = all(map(year_first.equals, year_last.values()))
        if ymd_advantage > 0 or is_unambiguous or self._options.date_order == "ymd":
            return dates_by_order
        if ymd_advantage < 0:
            return year_last
        orders: Sequence[str] = YEAR_LAST_ORDERS
        if self._options.date_order is None:
            cells = self._cells.unique(maintain_order=True)
            orders = select_year_position(
                {
                    order: cells.replace_strict(self._distinct, dates, default=None)
                    for order, dates in dates_by_order.items()
                    if dates.null_count() == failure_count
                }
            )
        # Rejected orders stay, as nulls, so that the choice is reported and stored.
        return {
            order: dates if order in orders else dates.clear(len(dates))
            for order, dates in dates_by_order.items()
        }

    def _count_rows(self, mask: pl.Series) -> int:
        return int(self._row_counts.filter(mask).sum())

    def count_valid_rows(self, candidate: _Candidate) -> int:
        return self._count_rows(candidate.is_valid)

    def has_numeric_codes(self) -> bool:
        """Return whether a cell is like 007, and none is a decimal."""
        contains = self._normalized.str.contains
        return contains(NUMERIC_CODE_PATTERN).any() and not contains(r"^-?\d*[.,]\d+$").any()

    def are_failures_incidental(self, candidate: _Candidate) -> bool:
        """Return whether the invalid cells look like errors, rather than categories."""
        if candidate.kind == "boolean":
            return False
        is_valid = candidate.is_valid
        invalid_count = self._count_rows(~is_valid)
        if is_valid.sum() < CATEGORY_THRESHOLD:  # Beside 1, 2 and 3, a common "4+" is a category.
            return is_rare(invalid_count, self.non_missing_count, max_fraction=0.02)
        # "1.2k" beside "950", or "1 day" beside "2 days", is left to `patterns`.
        is_qualified = ~is_valid & self._normalized.str.contains(_QUALIFIED_NUMBER)
        if candidate.kind == "number" and not is_rare(
            self._count_rows(is_qualified), self.non_missing_count, max_fraction=0.01
        ):
            return False
        # One or two words among many distinct values are missing-value markers, however frequent.
        return is_rare(invalid_count, self.non_missing_count) or (~is_valid).sum() <= 2

    def build_result(self, candidate: _Candidate) -> ParseResult:
        """Return the column in the variants that leave the fewest rows invalid."""
        values = candidate.values
        first, *others = values.values()
        depends_on_variant = not all(map(first.equals, others))
        if (required := self._options.required_variant) in values:
            values = {required: values[required]}
        invalid_counts = {
            variant: self._count_rows(values[variant].is_null()) for variant in values
        }
        min_count = min(invalid_counts.values())
        variants = tuple(variant for variant in values if invalid_counts[variant] == min_count)

        def convert(variant: str) -> pl.Series:
            distinct_values = values[variant if variant in variants else variants[0]]
            if variants[0] in DECIMAL_SEPARATORS and candidate.unit != "%":
                distinct_values = self._cast_if_integers(distinct_values, variant or variants[0])
            return self._cells.replace_strict(
                self._distinct, distinct_values, default=None, return_dtype=distinct_values.dtype
            )

        return ParseResult(
            candidate.kind,
            convert,
            variants if depends_on_variant else (),
            candidate.unit,
            self._missing_markers,
            self._collect_invalid_values(candidate, variants[0]) if min_count else None,
            candidate.utc_offset,
        )

    def _cast_if_integers(self, values: pl.Series, decimal: str) -> pl.Series:
        """Return `values` as Int64 if no cell has a fractional part or an exponent."""
        has_floats = self._normalized.str.contains(rf"[{decimal}]\d|\d[{decimal}eE．]").any()
        if has_floats or not (values.abs() < MAX_EXACT_INTEGER).all():
            return values
        return values.cast(pl.Int64) if (values == values.floor()).all() else values

    def _collect_invalid_values(self, candidate: _Candidate, variant: str) -> InvalidValues:
        is_invalid, is_valid_in_any = candidate.values[variant].is_null(), candidate.is_valid
        rows = self._cells.is_in(self._distinct.filter(is_invalid).implode()).arg_true()
        expected = "true or false" if candidate.kind == "boolean" else f"a {candidate.kind}"
        if is_valid_in_any.filter(self._distinct == self._cells[rows[0]]).all():
            expected += f" written like the others ({_VARIANT_DESCRIPTIONS[variant]})"
        elif candidate.unit:
            expected += f" in {candidate.unit}"
        other_variant_count = self._count_rows(is_invalid & is_valid_in_any)
        return InvalidValues(rows, expected, self.non_missing_count, other_variant_count)


def parse_typed_column(cells: pl.Series, options: ParseOptions) -> ParseResult:
    """Like `parse_column`, but keep the kind of `cells.dtype` unless `options.kind` is another."""
    if cells.dtype == pl.Duration:
        cells = pl.Series(cells.dt.total_microseconds().to_numpy() / 1e6, nan_to_null=True)
    elif cells.dtype == pl.Decimal and options.kind != "text":
        cells = cells.cast(pl.String).cast(pl.Float64)
    if options.kind is None and cells.dtype in (pl.Categorical, pl.Enum):
        return ParseResult.from_text(cells)
    if options.kind is None and cells.dtype.is_integer() and (cells.cast(float) >= 2**53).any():
        return ParseResult.from_text(cast_to_string(cells), "codes")
    kind = get_parser_kind(get_dtype_kind(cells.dtype))
    has_markers = kind != "number" and options.na and cast_to_string(cells).is_in(options.na).any()
    if kind == "text" or options.kind not in (None, kind) or has_markers:
        return parse_column(cast_to_string(cells), replace(options, kind=options.kind or kind))
    return ParseResult(kind, lambda _: cells)


def get_dtype_kind(dtype: pl.DataType) -> str:
    """Return a `ParseResult.kind`, or "integer" or "datetime", which refine two of them."""
    if dtype.is_numeric():
        return "integer" if dtype.is_integer() else "number"
    kinds = {pl.Boolean: "boolean", pl.Date: "date", pl.Datetime: "datetime", pl.Time: "time"}
    return next((kind for base_type, kind in kinds.items() if dtype == base_type), "text")


def get_parser_kind(dtype_kind: str) -> str:
    """Return the `ParseResult.kind` for a result of `get_dtype_kind`."""
    return {"integer": "number", "datetime": "date"}.get(dtype_kind, dtype_kind)


def cast_to_string(cells: pl.Series) -> pl.Series:
    """Format a column of any dtype as CSV cells. 12.0 becomes "12", as in a spreadsheet."""
    if cells.dtype == pl.String:
        return cells
    if cells.dtype.is_float():
        return cells.cast(pl.String).str.strip_suffix(".0")
    if isinstance(cells.dtype, pl.Datetime):
        return cells.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + ("%:z" if cells.dtype.time_zone else ""))
    if cells.dtype == pl.Duration:
        return cells.dt.to_string("iso")
    if cells.dtype.is_nested() or cells.dtype == pl.Binary:
        values = [None if cell is None else str(cell) for cell in cells.to_list()]
        return pl.Series(cells.name, values, pl.String)
    return cells.cast(pl.String)


def normalize_text_result(result: ParseResult, na: Sequence[str]) -> ParseResult:
    """Apply `normalize_strings` to a text `result`, and replace missing-value markers with null."""
    cells, known_markers = result.convert(""), [*MISSING_TEXT, *na]
    distinct = cells.unique()
    if len(distinct) < _MAX_PYTHON_CHECKED_STRINGS and all(
        cell.isascii() and cell == cell.strip(PADDING) and cell not in known_markers
        for cell in distinct.to_list()
        if cell is not None
    ):
        return result
    distinct = distinct.drop_nulls().cast(pl.String)
    normalized = normalize_strings(distinct)
    is_missing = normalized.is_in(known_markers)
    markers = normalized.filter(is_missing).to_list()
    if markers or not normalized.equals(distinct):
        replacements = normalized.set(is_missing, None)
        strings = cells.cast(pl.String).replace_strict(distinct, replacements, default=None)
        cells = strings if cells.dtype == pl.String else strings.cast(pl.Categorical)
    return replace(result, convert=lambda _: cells, missing_markers=markers)


def mask_missing_markers(cells: pl.Series, na: tuple[str, ...] = ()) -> tuple[pl.Series, pl.Series]:
    """Replace the cells of a numeric target that have no digit, such as ":" or "(S)", with null.

    Return the new column and the replaced cells. The standard markers and those in `na` are left to
    the parser. A column of class labels is returned unchanged.
    """
    no_markers = cells.clear()
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return cells, no_markers
    strings = cells.cast(pl.String)
    if strings.cast(pl.Float64, strict=False).null_count() == strings.null_count():
        return cells, no_markers
    stripped = strings.str.strip_chars(PADDING)
    is_number = stripped.str.contains(r"(?i)\p{N}|^[-+]?(?:inf|infinity|∞)$")
    is_known = stripped.str.to_lowercase().is_in(list(ParseOptions(na=na).missing_markers))
    is_marker = ~(is_number | is_known).fill_null(True)
    numbers, markers = stripped.filter(is_number), stripped.filter(is_marker)
    has_class_labels = (
        len(markers) > len(numbers)
        and numbers.n_unique() < _MIN_NUMBERS_PER_WORD * markers.n_unique()
    )
    if has_class_labels or markers.is_empty():
        return cells, no_markers
    return strings.set(is_marker, None), markers
