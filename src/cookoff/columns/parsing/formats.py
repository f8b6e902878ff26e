"""The records of parsing: its options, its result, and the format that a model stores.

A *variant* is a decimal separator (in a column of numbers) or a date order (in a column of dates):
the part of a format on which the value of a cell such as 1,234 or 03/04/2024 depends.
"""

from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property

import msgspec
import polars as pl

from cookoff.columns.cells import MISSING_WORDS, PADDING
from cookoff.columns.parsing.dates import DATE_ORDERS
from cookoff.columns.parsing.numbers import DECIMAL_SEPARATORS, parse_unitless_number

_SECONDS_PER_DAY = 86_400


class ParseFormat(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """How the values of a column are written. Each `name` is a key of the model file."""

    #: None if no value depended on the decimal separator.
    decimal: str | None = msgspec.field(default=None, name="decimal")
    #: None if no value depended on the date order.
    date_order: str | None = msgspec.field(default=None, name="date_order")
    #: A currency, "%" or a unit of measurement.
    unit: str = msgspec.field(default="", name="unit")
    #: The user's additional missing-value markers.
    na: tuple[str, ...] = msgspec.field(default=(), name="na")
    #: The offset in seconds that applies to timestamps without one.
    utc_offset: int = msgspec.field(default=0, name="utc_offset")

    def __post_init__(self) -> None:
        if not (
            self.decimal in (None, *DECIMAL_SEPARATORS)
            and self.date_order in (None, *DATE_ORDERS)
            and abs(self.utc_offset) < _SECONDS_PER_DAY
        ):
            raise ValueError(f"{self} has an invalid decimal, date_order or utc_offset")

    @cached_property
    def na_numbers(self) -> dict[str, float]:
        """The value of each numeric marker in `na`, so that -200 also matches -200.0 and -200,0."""
        return {
            marker: number
            for marker in self.na
            for decimal in (*DECIMAL_SEPARATORS, self.decimal or ".")  # The last match wins.
            if (number := parse_unitless_number(marker, decimal)) is not None
        }

    def get_variant(self, kind: str) -> str | None:
        """Return `decimal` if `kind` is "number", and otherwise `date_order`."""
        return self.decimal if kind == "number" else self.date_order


def merge_formats(new: ParseFormat, fitted: ParseFormat) -> ParseFormat:
    """Return `new`, with the decimal separator, date order and unit of `fitted` if it has none."""
    return replace(
        new,
        decimal=new.decimal or fitted.decimal,
        date_order=new.date_order or fitted.date_order,
        unit=new.unit or fitted.unit,
    )


@dataclass(frozen=True)
class ParseOptions:
    """What is known about a column before it is parsed. None means "infer from the cells"."""

    #: As in `ParseResult`.
    kind: str | None = None
    #: "" for a column that had no unit at fit time.
    unit: str | None = None
    #: Cells in any other variant are invalid.
    required_variant: str | None = None
    na: tuple[str, ...] = ()
    #: Decides whether a two-digit year is first or last. The cells can still prove another order.
    date_order: str | None = None
    utc_offset: int = 0

    @cached_property
    def missing_markers(self) -> frozenset[str]:
        """The lowercase strings that denote a missing value in a column that is not text."""
        return (
            MISSING_WORDS.union(marker.lower() for marker in self.na) if self.na else MISSING_WORDS
        )

    def is_missing(self, cell: str) -> bool:
        return cell.strip(PADDING).lower() in self.missing_markers


def is_rare(count: int, total_count: int, max_fraction: float = 0.1) -> bool:
    """Return whether `count` cells out of `total_count` are few enough to be data-entry errors."""
    return count <= max_fraction * total_count or (count <= 2 and total_count > 2 * count)


@dataclass(frozen=True)
class InvalidValues:
    """The cells of a column that cannot be parsed in its kind and format."""

    rows: pl.Series
    #: What the first of them should be, such as "a number in kg".
    expected: str
    #: The number of cells in the column that are not missing, including these.
    non_missing_count: int
    #: The number of these that are valid in another variant.
    other_variant_count: int

    @property
    def is_whole_column(self) -> bool:
        return len(self.rows) == self.non_missing_count

    @property
    def has_mixed_formats(self) -> bool:
        """Whether so many cells have another variant that the valid ones may be misread too."""
        return not is_rare(self.other_variant_count, self.non_missing_count)

    def select_rows(self, mask: pl.Series) -> InvalidValues | None:
        """Return those in the rows where `mask` is true, or None if there are none."""
        rows = self.rows.filter(mask.gather(self.rows))
        if rows.is_empty():
            return None
        non_missing_count = self.non_missing_count - (len(self.rows) - len(rows))
        other_variant_count = min(self.other_variant_count, len(rows))
        return InvalidValues(rows, self.expected, non_missing_count, other_variant_count)


@dataclass(frozen=True)
class ParseResult:
    """A parsed column. Its kind is final; `FormatResolver` chooses among its `variants`."""

    #: "number", "date", "time", "boolean" or "text".
    kind: str
    #: Maps a variant to the typed column. If `variants` is empty, the argument is "".
    convert: Callable[[str], pl.Series]
    #: The variants that fit the column. Empty if no value depends on the variant.
    variants: tuple[str, ...] = ()
    unit: str = ""
    #: The strings that were parsed as missing values.
    missing_markers: Sequence[str] = ()
    #: These are null in the typed column.
    invalid: InvalidValues | None = None
    utc_offset: int = 0
    #: Why a column stayed text: "codes", or the kind that too few of its cells have.
    resembles: str = ""
    #: Set if cells such as 1350,2500 are either lists of codes or decimals.
    parse_as_numbers: Callable[[], ParseResult] | None = None

    @classmethod
    def from_text(cls, cells: pl.Series, resembles: str = "") -> ParseResult:
        """Return a result that keeps `cells` as text."""
        return cls("text", lambda _: cells, resembles=resembles)

    @property
    def has_mixed_formats(self) -> bool:
        return self.invalid is not None and self.invalid.has_mixed_formats

    def get_format(self, variant: str) -> ParseFormat:
        """Return the format of the column in `variant`, which is "" if there are no `variants`."""
        decimal = variant if variant in DECIMAL_SEPARATORS else None
        date_order = variant if variant in DATE_ORDERS else None
        return ParseFormat(decimal, date_order, self.unit, utc_offset=self.utc_offset)

    def get_values(self, parse_format: ParseFormat) -> pl.Series:
        """Return the typed column in a resolved format."""
        return self.convert(parse_format.get_variant(self.kind) or "")

    def find_ambiguous_row(self) -> tuple[int, dict[str, object]]:
        """Return a row whose value depends on the variant, and its value in each variant."""
        columns = {variant: self.convert(variant) for variant in self.variants}
        first, *others = columns.values()
        row = max((first.ne_missing(other).arg_max() or 0) for other in others)
        return row, {
            variant: column.slice(row, 1).cast(pl.String)[0] for variant, column in columns.items()
        }


def normalize_strings(cells: pl.Series) -> pl.Series:
    """Strip padding, and convert to Unicode normal form NFC."""
    return cells.str.strip_chars(PADDING).str.normalize("NFC")
