"""Resolve ambiguous decimal separators and date orders, for files and frames alike."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import polars as pl

from cookoff.columns.parsing.formats import ParseFormat, ParseResult

# These currencies are written with a decimal point: $81,000 is not 81 dollars.
_DECIMAL_POINT_CURRENCIES = ("$", "US$", "£", "¥", "₹", "円", "元")


class FormatResolver:
    """Chooses the format of a column that several formats fit, from evidence in its table.

    Parameters
    ----------
    results : mapping of str to ParseResult, optional
        The table's parsed columns. One that only a single variant fits *proves* that variant.
    typed_columns : collection of Series, optional
        The columns of a frame. Floats with a fractional part suggest a decimal point.
    fitted : mapping of str to ParseFormat, optional
        The format of each column at fit time.
    locale_decimal : {".", ",", None}, default="."
        The decimal separator that a file's field separator suggests.
    has_native_numbers : bool, default=False
        Whether a cell such as 1.234 may have been stored as a number, as in a spreadsheet.
    """

    def __init__(
        self,
        results: Mapping[str, ParseResult] | None = None,
        *,
        typed_columns: Collection[pl.Series] = (),
        fitted: Mapping[str, ParseFormat] | None = None,
        locale_decimal: str | None = ".",
        has_native_numbers: bool = False,
    ) -> None:
        self._typed_columns = typed_columns
        self._fitted = fitted or {}
        self._locale_decimal = locale_decimal
        self._has_native_numbers = has_native_numbers
        # By kind, then by column name.
        self._proven_variants: dict[str, dict[str, str]] = {"number": {}, "date": {}}
        for name, result in (results or {}).items():
            if len(result.variants) == 1:
                self._proven_variants[result.kind][name] = result.variants[0]

    def resolve_format(
        self, result: ParseResult, *preferred: ParseFormat, name: str | None = None
    ) -> ParseFormat | None:
        """Return the format of `result`, or None if it remains ambiguous.

        The first of these that determines one of `result.variants` decides: each of `preferred`,
        the fitted format of the column `name`, the table's other columns, all fitted formats, and
        finally a default decimal point.
        """
        if len(result.variants) < 2:
            return result.get_format("".join(result.variants))
        for hint in self._iterate_hints(result, preferred, name):
            if len(hint) == 1 and (variant := hint.pop()) in result.variants:
                return result.get_format(variant)
        return None

    def resolve_code_lists(self, result: ParseResult, decimal: str | None = None) -> ParseResult:
        """Return `result` as numbers or as codes, if it has cells such as 1350,2500.

        `decimal` is the user's separator. If nothing decides, `parse_as_numbers` stays set.
        """
        if result.parse_as_numbers is None:
            return result
        proven = set(self._proven_variants["number"].values())
        decimal = decimal or (proven.pop() if len(proven) == 1 else self._locale_decimal)
        if decimal == ",":
            return result.parse_as_numbers()
        return replace(result, parse_as_numbers=None) if decimal else result

    def _iterate_hints(
        self, result: ParseResult, preferred: Collection[ParseFormat], name: str | None
    ) -> Iterator[set[str | None]]:
        """Yield the variants that each source of evidence suggests, the strongest first."""
        kind = result.kind
        for parse_format in preferred:
            yield {parse_format.get_variant(kind)}

        proven = self._proven_variants[kind]
        table_variants: set[str | None] = set(proven.values())
        fitted = {column: each.get_variant(kind) for column, each in self._fitted.items()}
        fitted_variants = set(fitted.values()) - {None}
        is_like_fitted_table = table_variants <= fitted_variants and all(
            fitted.get(column) in (None, variant) for column, variant in proven.items()
        )
        if name in fitted and is_like_fitted_table:
            yield {fitted[name]}

        # A native number is independent of the locale of the strings in other columns.
        is_native = self._has_native_numbers and _has_decimal_points(result)
        yield table_variants - {","} if is_native else set(table_variants)
        if not proven and kind == "number" and self._has_fractional_floats:
            yield {"."}
        yield fitted_variants

        has_decimal_commas = self._locale_decimal == "," or "," in table_variants
        if not has_decimal_commas and (
            result.unit in _DECIMAL_POINT_CURRENCIES or _has_decimal_points(result)
        ):
            yield {"."}

    @cached_property
    def _has_fractional_floats(self) -> bool:
        floats = (column for column in self._typed_columns if column.dtype.is_float())
        return any((column.drop_nans() % 1 > 0).any() for column in floats)


def _has_decimal_points(result: ParseResult) -> bool:
    """Return whether the ambiguous cells are like 1.234, and not like 1,234."""
    return (
        result.kind == "number" and (result.convert(".").abs() <= result.convert(",").abs()).all()
    )
