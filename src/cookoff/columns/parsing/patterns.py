"""Split a cell such as "2h 50m" into its pattern, "0h 0m", its numbers and its embedded date.

Every run of digits belongs to a number, so a 0 in a pattern is always a placeholder. The meaning of
the numbers depends only on the pattern, and is computed once per pattern. The regular expressions
must mean the same in Python, which splits one cell, and in Polars, which splits a column.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from cookoff.columns.cells import MISSING_TEXT, normalize_text
from cookoff.columns.parsing.codes import are_code_lists
from cookoff.columns.parsing.dates import MONTH_NAME, MONTHS, YEAR_LAST_ORDERS, build_date
from cookoff.columns.parsing.formats import (
    ParseFormat,
    ParseOptions,
    ParseResult,
    normalize_strings,
)
from cookoff.columns.parsing.numbers import ASCII_EQUIVALENTS, ASCII_TRANSLATION, CURRENCY_WORDS
from cookoff.columns.parsing.parser import parse_column
from cookoff.data_warning import warn_about_data

#: The date order of a column in which no date depended on the order of day and month.
UNKNOWN_ORDER = "ymd"

# Longer cells are truncated.
_MAX_CELL_LENGTH = 200
_DATE_PLACEHOLDER = "<date>"
_LEADING_POINT = re.compile(r"(^|[-( <>=$€£¥₹])\.([0-9])")
_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6, "千": 1e3, "万": 1e4, "萬": 1e4, "亿": 1e8, "億": 1e8}
# Without a currency in front, these suffixes are meters, bytes or part of an apartment number.
_MONEY_SCALES = _SCALES | {"m": 1e6, "B": 1e9, "bn": 1e9}
_SCALE = re.compile(r" ?([千万萬亿億]|[A-Za-z]+)")
_UNIT = re.compile(r" *([^\W0_]+|.?)")
_SIGN = re.compile(r"(?:^|(?<=[ (\[:=,]))-(?=\W?$)(?! )")
_CURRENCY_WORD = re.compile(rf"\b(?:{CURRENCY_WORDS})$")
_CODE_PREFIX = re.compile(r"(?:[A-Za-z][-_/]*|#|://\S*)$")

_YEAR = "(?:1[6-9]|2[01])[0-9]{2}"
_DAY = "[0-9]{1,2}(?:st|nd|rd|th)?"
# Case-insensitive without a flag, which Python and Polars apply to different characters.
_MONTH = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", MONTH_NAME)
_YEAR_LAST_DATE = f"[0-9]{{1,2}}[-/.][0-9]{{1,2}}[-/.]{_YEAR}"
_DATE_PATTERNS = (
    rf"(?:{_DAY}[- ])?(?:{_MONTH})\.?,?[- ]{_YEAR}",
    rf"(?:{_MONTH})\.? {_DAY},? {_YEAR}",
    f"{_YEAR}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}",
    _YEAR_LAST_DATE,
    f"{_YEAR}年[0-9]{{1,2}}月(?:[0-9]{{1,2}}日)?",
)
_EMBEDDED_DATE = re.compile(
    f"(?P<before>^|[^0-9A-Za-z])(?P<date>{'|'.join(_DATE_PATTERNS)})(?P<after>$|[^0-9])"
)
# In a column with dates, a year that is the only number of a cell is a date too.
_EMBEDDED_YEAR = re.compile(f"^(?P<before>[^0-9]*)(?P<date>{_YEAR})(?P<after>[^0-9]*)$")
_DATE_FIELD = re.compile(f"[0-9]+|{'|'.join(MONTHS)}")
_EPOCH = date(1970, 1, 1)
_MIN_DATE_FRACTION = 0.25


class Amount(NamedTuple):
    """The `index`-th number of a pattern, which is multiplied by `factor` and has `unit`."""

    index: int  # type: ignore[assignment]
    factor: float
    unit: str


class Pattern(NamedTuple):
    #: For display, such as "#h #m". Signs and scale suffixes belong to the numbers.
    label: str
    #: Excludes numbers that are part of a code, as in "A-12".
    amounts: tuple[Amount, ...]


@lru_cache(maxsize=4096)
def parse_pattern(pattern: str) -> Pattern:
    """Return the label of `pattern`, and the sign, scale and unit of each of its numbers."""
    literals = pattern.split("0")
    label, amounts, is_in_code = list(literals), [], False
    for index, (before, after) in enumerate(pairwise(literals)):
        if index == 0 or " " in before:
            is_in_code = bool(_CODE_PREFIX.search(before)) and not _CURRENCY_WORD.search(before)
        if after == "." and index < len(literals) - 2:  # A version, or a network address.
            is_in_code = True
        if is_in_code:
            continue
        factor, scales = 1.0, _MONEY_SCALES if _has_currency_suffix(before) else _SCALES
        if (scale := _SCALE.match(after)) and scale[1] in scales:
            factor, after = scales[scale[1]], after[scale.end() :]
            label[index + 1] = after
        # A dash directly after a number denotes a range.
        if (sign := _SIGN.search(label[index])) and (index == 0 or sign.start()):
            factor = -factor
            label[index] = label[index][: sign.start()] + label[index][sign.end() :]
        amounts.append(Amount(index, factor, _UNIT.findall(after)[0].casefold()))
    return Pattern(" ".join("#".join(label).split()), tuple(amounts))


def _has_currency_suffix(text: str) -> bool:
    text = text.rstrip(" -")
    return bool(text and (unicodedata.category(text[-1]) == "Sc" or _CURRENCY_WORD.search(text)))


def align_numbers(amounts: Sequence[Amount], units: Sequence[str]) -> list[Amount | None]:
    """Return for each of `units` the amount with that unit, or else the next unassigned one."""
    assigned: list[Amount | None] = [None] * len(units)
    unassigned = []
    for amount in amounts:
        if units.count(amount.unit) == 1 and assigned[index := units.index(amount.unit)] is None:
            assigned[index] = amount
        else:
            unassigned.append(amount)
    remaining = iter(unassigned)
    return [amount or next(remaining, None) for amount in assigned]


class SplitCell(NamedTuple):
    pattern: str
    #: The numbers, not yet parsed.
    digits: list[str]
    #: The embedded date in seconds since 1970, or NaN.
    seconds: float


@dataclass(frozen=True)
class PatternSplitter:
    """Splits the cells of one column. It extracts dates only if `parse_format` has a date order."""

    parse_format: ParseFormat
    #: Whether "12 500" is one number.
    has_space_grouping: bool

    @classmethod
    def infer(cls, cells: Sequence[str], fitted: PatternSplitter | None = None) -> PatternSplitter:
        """Infer the format of `cells`. The defaults are those of `fitted`, or a decimal point.

        The date order is provisional: the caller resolves it from the whole column.
        """
        fitted = fitted or cls(ParseFormat("."), has_space_grouping=False)
        cells = [_normalize_cell(cell) for cell in cells]
        date_order = "dmy" if contains_dates(cells) else None
        text = "\n".join(cells)
        if date_order:
            text = _EMBEDDED_DATE.sub(_DATE_PLACEHOLDER, text)
        group_lengths = set(map(len, re.findall(r"[0-9] ([0-9]+)", text)))
        has_space_grouping = group_lengths == {3} if group_lengths else fitted.has_space_grouping
        decimal = _infer_decimal_separator(text, fitted.parse_format.decimal)
        return cls(ParseFormat(decimal, date_order), has_space_grouping)

    @cached_property
    def _number_regex(self) -> re.Pattern[str]:
        decimal = self.parse_format.decimal
        thousands = f"[{'.' if decimal == ',' else ','}'{' ' * self.has_space_grouping}]"
        grouped = rf"[1-9][0-9]{{0,2}}(?:{thousands}[0-9]{{2}})*(?:{thousands}[0-9]{{3}})+"
        return re.compile(rf"((?:{grouped}|[0-9]+)(?:[{decimal}][0-9]+)?)")

    @cached_property
    def _separator_replacements(self) -> dict[str, str]:
        return dict.fromkeys(".,' ", "") | {self.parse_format.decimal or ".": "."}

    @cached_property
    def _missing_markers(self) -> frozenset[str]:
        return frozenset((*MISSING_TEXT, *self.parse_format.na))

    def parse_number(self, digits: str) -> float:
        """Return the value of an item of `SplitCell.digits`."""
        if not digits.isdigit():
            digits = digits.translate(str.maketrans(self._separator_replacements))
        return float(digits)

    def split_cell(self, cell: str) -> SplitCell:
        """Split one cell, without Polars. A missing value has the empty pattern."""
        cell = "" if normalize_text(cell) in self._missing_markers else _normalize_cell(cell)
        seconds = math.nan
        order = self.parse_format.date_order
        if order and (match := _EMBEDDED_DATE.search(cell) or _EMBEDDED_YEAR.search(cell)):
            seconds = _convert_date_to_seconds(match["date"], order)
            cell = cell[: match.start("date")] + _DATE_PLACEHOLDER + cell[match.end("date") :]
        parts = self._number_regex.split(cell)
        return SplitCell("0".join(parts[::2]), parts[1::2], seconds)

    def split_column(self, cells: pl.Series) -> tuple[pl.Series, np.ndarray, np.ndarray]:
        """Return each cell's pattern, all numbers in one flat array, and each cell's date."""
        cells = normalize_strings(cells)
        cells = cells.set(cells.is_in(list(self._missing_markers)), "")
        cells = cells.str.slice(0, _MAX_CELL_LENGTH).str.replace_many(ASCII_EQUIVALENTS)
        cells = cells.str.replace_all(_LEADING_POINT.pattern, "${1}0.$2")
        seconds = np.full(len(cells), np.nan)
        if order := self.parse_format.date_order:
            cells, seconds = _extract_dates(cells, order)
        digits = cells.str.extract_all(self._number_regex.pattern).explode().drop_nulls()
        numbers = digits.str.replace_many(self._separator_replacements).cast(pl.Float64).to_numpy()
        return cells.str.replace_all(self._number_regex.pattern, "0"), numbers, seconds


def _normalize_cell(cell: str) -> str:
    cell = normalize_text(cell)[:_MAX_CELL_LENGTH].translate(ASCII_TRANSLATION)
    return _LEADING_POINT.sub(r"\g<1>0.\2", cell)


def _infer_decimal_separator(text: str, fitted_decimal: str | None) -> str:
    """Return the separator for which the unambiguous numbers in `text` vote."""
    numbers = re.findall(r"[0-9]+(?:[.,][0-9]+)*", text)
    if are_code_lists(numbers):
        return "."
    votes: Counter[str] = Counter()
    integers, ambiguous = [0], []
    for number in numbers:
        first, *others = re.split("[.,]", number)
        separators = re.findall("[.,]", number)
        if not separators:
            integers.append(int(first))
        elif len(separators) > 1 and len(set(separators)) == 1:  # Thousands, a list or a version.
            votes["." if separators[0] == "," else ","] += len(others[-1]) == 3
        elif len(separators) == 1 and len(others[0]) == 3 and len(first) <= 3 and first[0] != "0":
            ambiguous.append((int(first), separators[0]))
        else:
            votes[separators[-1]] += 1
    if votes.total():
        return max(".,", key=votes.__getitem__)
    if fitted_decimal == ",":  # A fitted point may be only the default.
        return fitted_decimal
    # Beside "950 km", "12.500 km" has a thousands separator.
    if ambiguous and max(integers) > max(99, (largest := max(ambiguous))[0]):
        return "." if largest[1] == "," else ","
    return "."


def contains_dates(cells: Sequence[str]) -> bool:
    """Return whether enough of `cells` contain a date that is valid in any order."""
    matches = filter(None, map(_EMBEDDED_DATE.search, cells))
    valid_count = sum(bool(_parse_date_by_order(match["date"])) for match in matches)
    return valid_count > _MIN_DATE_FRACTION * len(cells)


def parse_embedded_dates(cells: pl.Series) -> tuple[pl.Series, ParseResult]:
    """Extract dates such as 3/4/2023 from `cells`, and parse them like a column of dates.

    Return each cell's date as text (null if it has none that depends on the order), and the result.
    """
    strings = cells.cast(pl.String).str.replace_many(ASCII_EQUIVALENTS)
    dates = strings.str.extract(f"(?:^|[^0-9A-Za-z])({_YEAR_LAST_DATE})(?:$|[^0-9])")
    return dates, parse_column(dates, ParseOptions("date"))


def _extract_dates(cells: pl.Series, order: str) -> tuple[pl.Series, np.ndarray]:
    """Return `cells` with a placeholder for each date, and the dates in seconds."""
    dates = cells.clear(len(cells))
    for regex in (_EMBEDDED_DATE, _EMBEDDED_YEAR):
        has_no_date = dates.is_null()
        extracted = cells.str.extract(regex.pattern, regex.groupindex["date"])
        replaced = cells.str.replace(regex.pattern, f"${{before}}{_DATE_PLACEHOLDER}${{after}}")
        dates, cells = extracted.zip_with(has_no_date, dates), replaced.zip_with(has_no_date, cells)
    seconds = {text: _convert_date_to_seconds(text, order) for text in dates.drop_nulls().unique()}
    return cells, dates.replace_strict(seconds, default=None, return_dtype=pl.Float64).to_numpy()


def _parse_date_by_order(text: str) -> dict[str, date]:
    """Return the value of an embedded date in each of `YEAR_LAST_ORDERS` in which it is valid."""
    fields = _DATE_FIELD.findall(text.lower())
    return {order: day for order in YEAR_LAST_ORDERS if (day := build_date(fields, order))}


def _convert_date_to_seconds(text: str, order: str) -> float:
    """Return the seconds since 1970 of an embedded date, or NaN if it is invalid.

    A date that is invalid in `order` is parsed in the other order. With `UNKNOWN_ORDER`, an
    ambiguous date is NaN, with a warning.
    """
    days = _parse_date_by_order(text)
    if order == UNKNOWN_ORDER and len(set(days.values())) > 1:
        warn_about_data(
            "Dates inside strings that could be day first or month first count as missing, since "
            "the training data showed no order. Write them as 2024-01-31."
        )
        return math.nan
    day = days.get(order) or next(iter(days.values()), None)
    return math.nan if day is None else (day - _EPOCH).days * 86_400.0
