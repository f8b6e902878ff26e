"""Choose the kind of each column of a table, and fit its encoder.

Strings that hold numbers, dates or booleans are parsed first, as in a file. Each column then goes
to the kind that the user chose, or else to the first kind in the registry that accepts it.
"""

from collections.abc import Mapping
from typing import NamedTuple

import polars as pl

from cookoff.columns.cells import quote_values
from cookoff.columns.kinds import ENCODERS, IGNORE, get_encoder_type
from cookoff.columns.kinds.base import ColumnEncoder, Exclusion, TrainingColumn
from cookoff.columns.kinds.number import fit_matrix_encoders
from cookoff.columns.kinds.pattern import infer_pattern
from cookoff.columns.parsing.formats import ParseFormat, ParseOptions, ParseResult
from cookoff.columns.parsing.parser import parse_column
from cookoff.columns.parsing.patterns import UNKNOWN_ORDER, parse_embedded_dates
from cookoff.columns.parsing.resolver import FormatResolver
from cookoff.columns.series import (
    describe_ambiguity,
    get_invalid_values,
    is_numeric,
    to_series,
    to_strings,
)
from cookoff.columns.table import Table

type Decision = ColumnEncoder | Exclusion


class InferredColumns(NamedTuple):
    decisions: dict[str, Decision]
    #: Additional encoders, for the numbers and dates inside text and categories.
    embedded: dict[str, ColumnEncoder]
    warnings: list[str]


def infer_encoders(
    table: Table, kinds: Mapping[str, str], date_orders: Mapping[str, str] | None = None
) -> InferredColumns:
    """Return the encoder of each column of `table`, or the reason to exclude it.

    `kinds` holds the user's choices. `date_orders` holds, by column, the order of ambiguous dates.
    """
    decisions: dict[str, Decision] = dict.fromkeys(table.names, Exclusion.DROPPED)
    if table.matrix is not None:
        numbers = fit_matrix_encoders(table.names, table.matrix)
        decisions |= {e.column: e for e in numbers if kinds.get(e.column, e.kind) == e.kind}
    remaining = {
        name: index
        for index, name in enumerate(table.names)
        if decisions[name] is Exclusion.DROPPED and kinds.get(name) != IGNORE
    }
    inference = _TableInference(table, remaining, kinds, date_orders or {})
    decisions |= {name: inference.infer_column(name, index) for name, index in remaining.items()}
    return InferredColumns(decisions, inference.embedded, inference.warnings)


def has_embedded_dates(series: pl.Series) -> bool:
    """Return whether a model would read dates inside the strings of `series`."""
    decisions, embedded, _ = infer_encoders(Table(series.to_frame()), {}, {series.name: "dmy"})
    decision = (decisions | embedded)[series.name]
    return not isinstance(decision, Exclusion) and reads_embedded_dates(decision)


def reads_embedded_dates(encoder: ColumnEncoder) -> bool:
    return not encoder.parsed_kind and bool(encoder.format and encoder.format.date_order)


def parse_series(series: pl.Series, encoder: ColumnEncoder | None = None) -> pl.Series:
    """Return `series` as numbers or dates if `encoder`, or else an inferred one, reads it so."""
    decision = encoder or infer_encoders(Table({"": series}), {}).decisions[""]
    return series if isinstance(decision, Exclusion) else decision.parse(series)


class _TableInference:
    """Parses all columns up front, since one column can resolve the format of another."""

    def __init__(
        self,
        table: Table,
        indices: Mapping[str, int],
        kinds: Mapping[str, str],
        date_orders: Mapping[str, str],
    ) -> None:
        self.embedded: dict[str, ColumnEncoder] = {}
        self.warnings: list[str] = []
        self._table, self._kinds, self._date_orders = table, kinds, date_orders
        columns = {name: table.get_series(index) for name, index in indices.items()}
        results = {
            name: parse_column(to_strings(series), options)
            for name, series in columns.items()
            if (options := self._get_parse_options(name, series))
        }
        self._resolver = FormatResolver(results, typed_columns=columns.values())
        self._results = {n: self._resolver.resolve_code_lists(each) for n, each in results.items()}

    def infer_column(self, name: str, index: int) -> Decision:
        series, result = self._table.get_series(index), self._results.get(name)
        if result and result.kind != "text":
            return self._fit_encoder(self._apply_parse_result(name, series, result))
        column = TrainingColumn(
            name,
            series,
            series,
            ParseFormat(utc_offset=self._table.get_utc_offset(index)),
            sparse_width=0 if self._table.sparse is None else self._table.width,
        )
        decision = self._fit_encoder(column)
        if result and name not in self._kinds and result.resembles != "codes":
            return self._add_pattern(column, decision)
        return decision

    def _get_parse_options(self, name: str, series: pl.Series) -> ParseOptions | None:
        """Return None if the column needs no parsing."""
        encoder_type = get_encoder_type(self._kinds.get(name))
        kind = encoder_type.parsed_kind if encoder_type else None
        needs_parsing = {
            "number": not is_numeric(series),
            "date": series.dtype != pl.Datetime,
            None: encoder_type is None and series.dtype == pl.String,
        }
        options = ParseOptions(kind, date_order=self._date_orders.get(name))
        return options if needs_parsing[kind] else None

    def _resolve_format(self, name: str, result: ParseResult) -> ParseFormat | None:
        preferred = ParseFormat(date_order=self._date_orders.get(name))
        return (
            None if result.has_mixed_formats else self._resolver.resolve_format(result, preferred)
        )

    def _apply_parse_result(
        self, name: str, series: pl.Series, result: ParseResult
    ) -> TrainingColumn:
        """Return the parsed column, or the unparsed one if its format is ambiguous."""
        text, kind = to_strings(series), self._kinds.get(name)
        invalid = get_invalid_values(text, result)
        examples = quote_values(invalid.unique(maintain_order=True), 3)
        if result.invalid and result.invalid.is_whole_column:
            raise ValueError(f"columns calls {name!r} a {kind}, but it holds only {examples}.")
        if (parse_format := self._resolve_format(name, result)) is None:
            if kind:
                raise ValueError(f"Column {name!r}: {describe_ambiguity(text, result)}")
            self._warn_of_ambiguity(name, text, result)
            return TrainingColumn(name, series, series)
        if len(invalid):
            self.warnings.append(
                f"Invalid values of {name!r} count as missing in {len(invalid):,} of "
                f"{len(text):,} rows: {examples}."
            )
        values = to_series(result.get_values(parse_format))
        return TrainingColumn(name, series, values, parse_format, has_invalid=len(invalid) > 0)

    def _fit_encoder(self, column: TrainingColumn) -> Decision:
        if not column.values.count():
            return Exclusion.EMPTY
        if encoder_type := get_encoder_type(self._kinds.get(column.name)):
            return encoder_type.fit(column)
        return next(filter(None, (each.infer_encoder(column) for each in ENCODERS)))

    def _add_pattern(self, column: TrainingColumn, primary: Decision) -> Decision:
        """Return a pattern that replaces `primary`, or else `primary`. Record an embedded one."""
        pattern, is_complete = infer_pattern(column, primary)
        if pattern is None:
            return primary
        if pattern.has_date:
            dates, result = parse_embedded_dates(column.series)
            if (parse_format := self._resolve_format(column.name, result)) is None:
                self._warn_of_ambiguity(column.name, dates, result)
                return primary
            pattern = pattern.fit_date_order(parse_format.date_order or UNKNOWN_ORDER)
        pattern = pattern.fit_unseen_rate(column.series)
        if is_complete:
            return pattern
        self.embedded[column.name] = pattern
        return primary

    def _warn_of_ambiguity(self, name: str, text: pl.Series, result: ParseResult) -> None:
        self.warnings.append(
            f"Column {name!r} stays text, since {describe_ambiguity(text, result)}"
        )
