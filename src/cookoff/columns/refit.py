"""Carry the formats that a fit resolved over to a refit, whose rows may leave them ambiguous."""

from collections.abc import Collection, Mapping
from copy import replace
from typing import Any

import polars as pl

from cookoff.columns.cells import quote_values
from cookoff.columns.kinds.base import ColumnEncoder, Exclusion
from cookoff.columns.parsing.formats import ParseFormat, ParseOptions, merge_formats
from cookoff.columns.parsing.parser import parse_column
from cookoff.columns.schema import Schema
from cookoff.columns.series import (
    describe_ambiguity,
    get_invalid_values,
    is_text,
    to_series,
    to_strings,
)
from cookoff.columns.table import Table, read_vector


class FittedFormats:
    """Infer a schema from the result of `parse_table`, and pass it to `restore_formats`."""

    def __init__(self, schema: Schema, name_of: Mapping[str, str]) -> None:
        """`name_of` maps each column of the fitted `schema` to its name in the new table."""
        self._encoders: dict[str, ColumnEncoder] = {}
        self._embedded: dict[str, ColumnEncoder] = {}
        for each in filter(None, (schema, schema.inactive)):
            for old, new in ((each.encoders, self._encoders), (each.embedded, self._embedded)):
                new |= {name_of[n]: replace(e, column=name_of[n]) for n, e in old.items()}
        formats = (encoder.format for encoder in schema.all_encoders)
        self._na: tuple[str, ...] = next((each.na for each in formats if each and each.na), ())
        # What `parse_table` found, by column: the format, and a warning on invalid values.
        self._parsed_formats: dict[str, ParseFormat] = {}
        self._warnings: dict[str, str] = {}

    @property
    def kinds(self) -> dict[str, str]:
        """The kind as which to encode each column."""
        return {name: encoder.refit_kind for name, encoder in self._encoders.items()}

    def parse_table(self, table: Table, names: Collection[str]) -> Table:
        """Return `table` with the columns `names` parsed in their fitted formats."""
        parsed, has_changed = {}, False
        for index, name in enumerate(table.names):
            if name in names and table.sparse is None and (self._na or table.matrix is None):
                series = table.get_series(index)
                parsed[name] = self._clear_missing_markers(self._parse_column(name, series))
                has_changed |= parsed[name] is not series
        if not has_changed:
            return table
        unused = pl.Series(dtype=pl.Float64).clear(table.n_rows)
        return Table(pl.DataFrame({name: parsed.get(name, unused) for name in table.names}))

    def parse_target(self, y: Any) -> Any:
        return self._clear_missing_markers(read_vector(y, "y")) if self._na else y

    def restore_formats(
        self, schema: Schema, table: Table, *, has_names: bool, date_order: str | None
    ) -> Schema:
        """Return `schema`, inferred from `table`, with encoders that read the fitted formats.

        `date_order` takes precedence over the fitted order of ambiguous dates inside strings.
        """
        decisions, embedded = dict(schema.decisions), dict(schema.embedded)
        for name, primary in schema.encoders.items():
            if fitted := self._embedded.get(name) or self._encoders.get(name):
                encoder, is_complete = fitted.refit(table, primary, date_order)
                if encoder and name in self._embedded and not is_complete:
                    embedded[name] = encoder
                elif encoder:
                    decisions[name] = encoder
        unused = {
            n: e for n, e in self._encoders.items() if isinstance(decisions.get(n), Exclusion)
        }
        unused_embedded = {name: e for name, e in self._embedded.items() if name in unused}
        inactive = Schema(dict(unused), True, unused_embedded) if unused else None
        warnings = (*schema.warnings, *self._warnings.values())
        schema = Schema(decisions, has_names, embedded, warnings, inactive=inactive)
        return schema.replace_encoders(map(self._restore_format, schema.all_encoders))

    def _restore_format(self, encoder: ColumnEncoder) -> ColumnEncoder:
        if encoder.format is None:
            return encoder
        name, fitted = encoder.column, self._encoders.get(encoder.column)
        parse_format = replace(self._parsed_formats.get(name, encoder.format), na=self._na)
        if not (fitted and fitted.parsed_kind and encoder.parsed_kind):
            return encoder.replace_format(parse_format)
        return encoder.replace_format(
            merge_formats(parse_format, fitted.format or parse_format),
            allows_invalid=encoder.allows_invalid
            or fitted.allows_invalid
            or name in self._warnings,
        )

    def _parse_column(self, name: str, series: pl.Series) -> pl.Series:
        """Return `series` unchanged unless it holds strings that the fitted format can read."""
        encoder = self._encoders.get(name)
        if not (encoder and encoder.parsed_kind and (fitted := encoder.format) and is_text(series)):
            return series
        if (variant := fitted.decimal or fitted.date_order) is None:
            return series
        text = to_strings(series)
        options = ParseOptions(encoder.parsed_kind, na=self._na, date_order=fitted.date_order)
        if variant not in (result := parse_column(text, options)).variants:
            return series
        if result.has_mixed_formats:
            raise ValueError(f"Column {name!r}: {describe_ambiguity(text, result)}")
        if len(invalid := get_invalid_values(text, result)):
            self._warnings[name] = (
                f"Column {name!r} has {len(invalid):,} unparsable cells, which count as "
                f"missing: {quote_values(invalid.unique(maintain_order=True), 3)}."
            )
        self._parsed_formats[name] = result.get_format(variant)
        return to_series(result.get_values(self._parsed_formats[name]))

    def _clear_missing_markers(self, series: pl.Series) -> pl.Series:
        if self._na and series.dtype.is_numeric():
            numbers = list(ParseFormat(na=self._na).na_numbers.values())
            return series.set(series.cast(pl.Float64).is_in(numbers).fill_null(False), None)
        if self._na and series.dtype == pl.String:
            return series.replace(list(self._na), None)
        return series
