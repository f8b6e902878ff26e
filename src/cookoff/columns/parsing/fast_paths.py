"""Fast paths for the most common formats. Each returns None to defer to the general parser.

`try_cast_column` handles a column that Polars can cast directly, which is many times faster.
`parse_number_cell` and `parse_date_cell` handle one cell without Polars, to predict a single row.
"""

import re
from datetime import date, datetime
from functools import cache
from typing import cast

import polars as pl

from cookoff.columns.cells import PADDING
from cookoff.columns.parsing.dates import parse_datetime
from cookoff.columns.parsing.formats import ParseFormat, ParseOptions, ParseResult
from cookoff.columns.parsing.numbers import (
    AMBIGUOUS_NUMBER,
    DECIMAL_SEPARATORS,
    DIGITS_PATTERNS,
    MAX_EXACT_INTEGER,
    has_unambiguous_separator,
    strip_grouping,
)

_ISO_FORMATS = {
    re.compile(r"\d{4}-\d\d-\d\d"): "%Y-%m-%d",
    re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d"): "%Y-%m-%d %H:%M",
    re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?"): "%Y-%m-%d %H:%M:%S%.f",
    re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?"): "%Y-%m-%dT%H:%M:%S%.f",
}
_AMOUNT = re.compile(r"-?(?P<prefix>[$€£]?)[0-9][0-9.,]*(?P<suffix> ?[%€]|)")
_SIGNED_NUMBERS = {
    decimal: re.compile(f"-?{pattern}") for decimal, pattern in DIGITS_PATTERNS.items()
}
_MAX_MISSING_MARKERS = 50


def parse_number_cell(cell: str, parse_format: ParseFormat) -> float | None:
    """Parse a number that has the decimal separator and, optionally, the unit of `parse_format`."""
    unit, decimal = parse_format.unit, parse_format.decimal or ""
    digits = cell.removesuffix(unit).rstrip(" ") if cell.endswith(unit) else cell.removeprefix(unit)
    if decimal and not _SIGNED_NUMBERS[decimal].fullmatch(digits):
        return None
    if not decimal and not (digits.isascii() and digits.isdigit()):
        return None
    literal = re.sub(f"[^-0-9{decimal}]", "", digits).replace(",", ".")
    return float(literal + "e-2" if cell.endswith("%") else literal)


def parse_date_cell(cell: str, parse_format: ParseFormat) -> datetime | None:
    """Parse a date that is unambiguous, or has the date order of `parse_format`."""
    return parse_datetime(cell, parse_format.date_order)


def get_iso_format(cell: str) -> str | None:
    """Return the `strptime` format of `cell`, if it is an ISO 8601 date without an offset."""
    return next((value for regex, value in _ISO_FORMATS.items() if regex.fullmatch(cell)), None)


def try_cast_column(
    cells: pl.Series, sample: list[str], options: ParseOptions
) -> ParseResult | None:
    """Parse a column of ISO dates or uniformly formatted numbers. `sample` must not be empty."""
    iso_format = get_iso_format(sample[0])
    is_number = re.fullmatch(r"[-+.,\deE]+", sample[0]) or _AMOUNT.fullmatch(sample[0])
    kind = "date" if iso_format else "number"
    if not (iso_format or is_number) or options.kind not in (None, kind):
        return None
    if (cell := cells[len(cells) // 2]) and cell != cell.strip(PADDING):
        cells = cells.str.strip_chars(PADDING)
    if iso_format:
        return _cast_iso_dates(cells, iso_format, options)
    return (
        _cast_amounts(cells, sample, options)
        or _cast_integers(cells, sample, options)
        or _cast_floats(cells, sample, options)
    )


def _cast_iso_dates(cells: pl.Series, iso_format: str, options: ParseOptions) -> ParseResult | None:
    convert = cells.str.to_datetime if "%H" in iso_format else cells.str.to_date
    values = convert(iso_format, strict=False)
    markers = _find_missing_markers(cells, values, options)
    earliest = values.min()
    # %Y also accepts the 01 of 01-02-03.
    if markers is None or not isinstance(earliest, date) or earliest.year < 1000:
        return None
    if options.na and cells.is_in(options.na).any():
        return None
    return ParseResult("date", lambda _: values, missing_markers=markers)


def _cast_amounts(cells: pl.Series, sample: list[str], options: ParseOptions) -> ParseResult | None:
    """Parse decimals with thousands separators, or with one currency or percent sign throughout."""
    match = _AMOUNT.fullmatch(sample[0])
    if match is None or (match["prefix"] and match["suffix"]):
        return None
    unit = (match["prefix"] + match["suffix"]).strip()
    has_both_separators = any("," in cell and "." in cell for cell in sample)
    if not (unit or has_both_separators) or options.unit not in (None, "", unit):
        return None
    prefix, suffix = re.escape(match["prefix"]), match["suffix"]
    patterns = {d: f"^-?{prefix}{digits}{suffix}$" for d, digits in DIGITS_PATTERNS.items()}
    decimals = [d for d in patterns if all(re.match(patterns[d], cell) for cell in sample)]
    if len(decimals) != 1:
        return None
    decimal, pattern = decimals[0], patterns[decimals[0]]
    if options.required_variant not in (None, decimal) or decimal not in "".join(sample):
        return None
    literal = strip_grouping(pl.first(), decimal)
    number = (literal + "e-2" if unit == "%" else literal).cast(pl.Float64, strict=False)
    values = cells.to_frame().select(pl.when(pl.first().str.contains(pattern)).then(number))[:, 0]
    if (markers := _find_missing_markers(cells, values, options)) is None:
        return None
    return ParseResult("number", lambda _: values, (decimal,), unit, markers)


def _cast_integers(
    cells: pl.Series, sample: list[str], options: ParseOptions
) -> ParseResult | None:
    if not all(cell.lstrip("-+").isdigit() for cell in sample):
        return None
    values = cells.cast(pl.Int64, strict=False)
    if (markers := _find_missing_markers(cells, values, options)) is None:
        return None
    if options.kind is None and (
        cast(int, values.max() or 0) >= MAX_EXACT_INTEGER
        or (cells.str.starts_with("0") & (cells != "0")).any()
    ):
        return ParseResult.from_text(cells, "codes")
    return ParseResult("number", lambda _: values, missing_markers=markers)


def _cast_floats(cells: pl.Series, sample: list[str], options: ParseOptions) -> ParseResult | None:
    decimal = "," if any("," in cell for cell in sample) else "."
    if options.required_variant not in (None, decimal):
        return None
    if decimal == "," and cells.str.contains(".", literal=True).any():
        return None
    literals = cells if decimal == "." else cells.str.replace(",", ".", literal=True)
    values = literals.cast(pl.Float64, strict=False)
    if (markers := _find_missing_markers(cells, values, options)) is None:
        return None
    unambiguous = ParseResult("number", lambda _: values, (decimal,), missing_markers=markers)
    if has_unambiguous_separator(sample, decimal):
        return unambiguous
    if not (values.is_not_null() & cells.str.contains(decimal, literal=True)).any():
        return None
    if (
        options.required_variant
        or not cells.filter(values.is_finite()).str.contains(AMBIGUOUS_NUMBER.pattern).all()
    ):
        return unambiguous

    @cache
    def convert(variant: str) -> pl.Series:
        if variant == decimal:
            return values
        return cells.str.replace(decimal, "", literal=True).cast(pl.Int64, strict=False)

    return ParseResult("number", convert, DECIMAL_SEPARATORS, missing_markers=markers)


def _find_missing_markers(
    cells: pl.Series, values: pl.Series, options: ParseOptions
) -> list[str] | None:
    """Return the distinct `cells` that are null in `values`, or None if any of them is invalid."""
    if values.null_count() == cells.null_count():
        return []
    distinct = cells.filter(values.is_null()).drop_nulls().unique()
    if len(distinct) >= _MAX_MISSING_MARKERS:
        return None
    markers = distinct.to_list()
    return markers if all(map(options.is_missing, markers)) else None
