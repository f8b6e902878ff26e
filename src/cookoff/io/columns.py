"""Parse the columns of a `RawTable`, and report invalid and ambiguous values with their lines."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import polars as pl

from cookoff.columns.cells import PADDING
from cookoff.columns.parsing.formats import (
    InvalidValues,
    ParseFormat,
    ParseOptions,
    ParseResult,
    is_rare,
)
from cookoff.columns.parsing.parser import (
    cast_to_string,
    get_dtype_kind,
    get_parser_kind,
    mask_missing_markers,
    normalize_text_result,
    parse_column,
    parse_typed_column,
)
from cookoff.columns.parsing.resolver import FormatResolver
from cookoff.data_warning import warn_about_data
from cookoff.io.cells import (
    BLANK_CHARACTERS,
    RawTable,
    ReadContext,
    find_column,
    is_blank,
    match_names,
)
from cookoff.io.formats import ColumnFormat, FileFormat
from cookoff.io.messages import (
    TableFileError,
    escape_for_terminal,
    format_list,
    format_names,
    format_quoted,
)

_MIN_ROWS_FOR_THREADS = 20_000
# An invalid value in these first rows may belong to the real header.
_MAX_HEADER_ROWS = 10
_MAX_ERRORS = 20
_MAX_LISTED_CELLS = 5
# By field separator. A sheet has none, and would store a decimal as a number.
_LOCALE_DECIMALS = {";": ",", ",": ".", None: "."}
_VARIANT_OPTIONS = {"number": "--decimal", "date": "--date-order"}
# By `ParseResult.resembles` or by variant.
_LOG_TOPICS = {
    "codes": "Read as text, to keep leading zeros, long ids or code lists (--numeric overrides)",
    **{
        kind: f"Read as text, since many cells are not a {kind} (--na marks missing values)"
        for kind in ("number", "date", "time", "boolean")
    },
    ",": "Read with a decimal comma",
    "dmy": "Read dates day first",
    "mdy": "Read dates month first",
    "ymd": "Read dates year first",
}
# The rest of a cell after a number and a wrong separator.
_MERGED_CELL_SUFFIX = r"(?:\d[\s;,]+|\.\d+\.)(\S.*)"
_NUMBER_OR_DATE = r"^[-+]?\d[-\d.,/:]*$"


@dataclass(frozen=True)
class _Column:
    """One column to parse, and what the options and the fitted format require of it."""

    #: For prediction, the model's name, which may differ from the file's in case or spacing.
    name: str
    table: RawTable
    index: int
    #: A `ParseOptions.kind`, or "empty" for a column that had no values at fit time.
    kind: str | None = None
    fitted: ColumnFormat | None = None
    is_target: bool = False
    #: Whether any invalid value is an error, unless `is_forced_numeric`.
    is_strict: bool = False
    is_forced_numeric: bool = False

    @property
    def cells(self) -> pl.Series:
        return self.table.columns[self.index]

    def format_cell(self, row: int) -> str:
        return format_quoted(cast_to_string(self.cells.slice(row, 1))[0].strip(PADDING))

    def format_location(self, row: int) -> str:
        """Return the line, the column and the cell, as the start of an error message."""
        line = f"{self.table.line_label} {self.table.line_numbers[row]}"
        return f"{line}, column {format_quoted(self.name)}: {self.format_cell(row)}"

    def format_cells(self, rows: pl.Series) -> str:
        """Return the first few cells in `rows`, each with its line."""
        label, lines = self.table.line_label.lower(), self.table.line_numbers
        cells = [f"{self.format_cell(r)} ({label} {lines[r]})" for r in rows[:_MAX_LISTED_CELLS]]
        return format_list(cells, len(rows))


class TableParser:
    """Parses the batches of one file. A format that one batch resolves binds all later ones.

    Columns in `optional` are omitted from a batch where they are absent or have errors. With
    `has_dtypes`, the file stores types, so its string columns stay text unless an option says so.
    """

    def __init__(
        self,
        file_format: FileFormat,
        context: ReadContext,
        *,
        optional: Collection[str],
        has_dtypes: bool,
    ) -> None:
        self._options, self._fitted, self._log = context.options, context.fitted, context.log
        self._optional, self._has_dtypes = optional, has_dtypes
        markers = (str(marker).strip(PADDING).replace("−", "-") for marker in self._options.na)
        na = tuple(dict.fromkeys([*(self._fitted.na if self._fitted else ()), *markers]))
        self._file_format = replace(file_format, na=na)
        self._user_format = ParseFormat(self._options.decimal, self._options.date_order, na=na)
        self._resolved_variants: dict[str, str] = {}

    def parse_table(self, table: RawTable) -> tuple[pl.DataFrame, FileFormat]:
        """Return the typed frame and its format, or raise one `TableFileError` for all errors."""
        columns = self._select_columns(table)
        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            mapper = pool.map if len(table.line_numbers) >= _MIN_ROWS_FOR_THREADS else map
            results = dict(zip(columns, mapper(self._parse, columns.values()), strict=True))
        resolver = self._create_resolver(results)
        parsed_columns, formats, errors = [], {}, []
        for name, column in columns.items():
            result = resolver.resolve_code_lists(results[name], self._options.decimal)
            parse_format = resolver.resolve_format(result, self._user_format, name=name)
            # In a row that is not data, a label such as "Total" among dates is no error.
            invalid = result.invalid and result.invalid.select_rows(table.is_data)
            error = self._find_error(column, result, invalid)
            if parse_format and not error:
                values = self._finalize_values(column, result, parse_format)
                is_empty = column.kind in (None, "empty") and not values.count()
                kind = "empty" if is_empty else get_dtype_kind(values.dtype)
                parsed_columns.append(values.alias(name))
                formats[name] = ColumnFormat(kind, parse_format, invalid is not None)
                if invalid:
                    self._report_invalid_as_missing(column, invalid)
            elif name in self._optional:
                self._log.add(
                    f"Could not read {format_quoted(name)}, which predictions do not need"
                )
            else:
                errors.append(error or _describe_variants(column, result))
        if (omitted_count := len(errors) - _MAX_ERRORS) > 0:
            errors[_MAX_ERRORS:] = [f"And {omitted_count:,} more columns have errors."]
        if errors:
            raise TableFileError(*errors)
        height = len(table.line_numbers)
        frame = pl.DataFrame(parsed_columns) if parsed_columns else pl.DataFrame(height=height)
        return frame, replace(self._file_format, columns=formats)

    def _select_columns(self, table: RawTable) -> dict[str, _Column]:
        """Return the model's columns, or without a model those that are not dropped."""
        options, fitted = self._options, self._fitted.columns if self._fitted else {}
        if self._fitted:
            file_names = match_names(fitted, table.names)
            if absent := [n for n in fitted if n not in file_names and n not in self._optional]:
                raise TableFileError(
                    f"The model needs the column{'s' * (len(absent) > 1)} {format_names(absent)}, "
                    f"but the file has only {format_names(table.names)}; add or rename columns."
                )
            kinds: dict[str, str | None] = {n: get_parser_kind(fitted[n].kind) for n in file_names}
        else:
            kinds = self._get_requested_kinds(table.names)
            file_names = {name: name for name in kinds}
        requested_names = [*options.numeric, *options.targets, *options.strict_columns]
        matches = match_names(requested_names, list(kinds))
        numeric = {matches.get(name) for name in options.numeric}
        targets = {matches.get(name) for name in options.targets}
        strict = targets | {matches.get(name) for name in options.strict_columns}
        file_indices = {name: index for index, name in enumerate(table.names)}
        indices = {name: file_indices[file_names[name]] for name in kinds}
        masked = list(table.columns)
        for name, index in indices.items():
            if name in targets or name in self._optional:
                masked[index] = self._mask_markers(name, masked[index])
        table = replace(table, columns=masked)
        return {
            name: _Column(
                name,
                table,
                indices[name],
                kind,
                fitted.get(name),
                is_target=name in targets,
                is_strict=name in strict,
                is_forced_numeric=name in numeric,
            )
            for name, kind in kinds.items()
        }

    def _get_requested_kinds(self, names: list[str]) -> dict[str, str | None]:
        options = self._options
        kinds: dict[str, str | None] = dict.fromkeys(names)
        absent = set(options.may_be_absent).difference(match_names(options.may_be_absent, names))
        for option, kind, requested_names in (
            ("--numeric", "number", options.numeric),
            ("--categorical", "text", options.categorical),
            ("--text", "text", options.text),
        ):
            for name in requested_names:
                if name not in absent:
                    kinds[find_column(name, names, option)] = kind
        for name in options.drop:
            kinds.pop(find_column(name, names, "--drop"), None)
        return kinds

    def _mask_markers(self, name: str, cells: pl.Series) -> pl.Series:
        """Replace the cells of a target that have no digit with null."""
        cells, markers = mask_missing_markers(cells, self._file_format.na)
        if len(markers):
            self._log.add(
                f"Read cells of {format_quoted(name)} without a digit as missing",
                *map(format_quoted, markers.unique(maintain_order=True)),
                row_count=len(markers),
            )
        return cells

    def _parse(self, column: _Column) -> ParseResult:
        table, kind, cells = column.table, column.kind, column.cells.alias("")
        is_float = kind in (None, "number") and table.names[column.index] in table.float_columns
        fitted_format = column.fitted.parse_format if column.fitted else ParseFormat()
        options = ParseOptions(
            # A model has learned nothing from an empty column, so any cell is valid.
            kind="number" if is_float else "text" if kind == "empty" else kind,
            unit=fitted_format.unit if column.fitted else None,
            required_variant=self._resolved_variants.get(column.name),
            na=self._file_format.na,
            date_order=self._options.date_order or fitted_format.date_order,
            utc_offset=fitted_format.utc_offset,
        )
        parse = parse_typed_column if self._has_dtypes or cells.dtype != pl.String else parse_column
        result = parse(cells, options)
        if result.kind == "text" and column.is_target:
            numbers = parse(cells, replace(options, kind="number"))
            result = result if numbers.invalid and numbers.invalid.is_whole_column else numbers
        if result.kind == "text":
            return normalize_text_result(result, options.na)
        return replace(result, variants=(".",)) if is_float else result

    def _create_resolver(self, results: dict[str, ParseResult]) -> FormatResolver:
        fitted, separator = self._fitted or FileFormat({}), self._file_format.separator
        formats = {name: column.parse_format for name, column in fitted.columns.items()}
        # Another separator suggests another program or locale, whose numbers may differ.
        if fitted.separator != separator and (fitted.separator or fitted.sheet):
            formats = {name: ParseFormat(date_order=f.date_order) for name, f in formats.items()}
        return FormatResolver(
            results,
            fitted=formats,
            locale_decimal=_LOCALE_DECIMALS.get(separator),
            has_native_numbers=self._file_format.sheet is not None,
        )

    def _find_error(
        self, column: _Column, result: ParseResult, invalid: InvalidValues | None
    ) -> str | None:
        """Return the message for invalid values or ambiguous code lists, if they are an error."""
        if invalid and (merged_rows := _find_merged_cells(column, invalid.rows)):
            first, *others = column.table.get_lines(merged_rows)
            return (
                f"{column.format_location(merged_rows[0])} looks like two cells in one, and the "
                "row ends a cell early"
                + (f" (likewise {format_list(others)})" if others else "")
                + f"; add the missing separator, or leave the row out with --skip-lines {first}."
            )
        if invalid and not self._can_treat_as_missing(column, invalid):
            return self._describe_invalid_values(column, result.kind, invalid)
        if result.parse_as_numbers:
            location = column.format_location(column.cells.str.contains(",").arg_true()[0])
            return (
                f"{location} could be a decimal or a list of codes; give --decimal ',' or "
                f"--categorical {format_quoted(column.name)}."
            )
        return None

    def _can_treat_as_missing(self, column: _Column, invalid: InvalidValues) -> bool:
        if column.is_forced_numeric:
            return not invalid.is_whole_column
        if column.is_strict or invalid.has_mixed_formats:
            return False
        if column.fitted is None or column.fitted.has_invalid_values:
            return True
        is_rare_error = is_rare(len(invalid.rows), invalid.non_missing_count)
        return is_rare_error and not self._is_contradiction(column, invalid)

    def _is_contradiction(self, column: _Column, invalid: InvalidValues) -> bool:
        """Return whether `invalid` suggests that an earlier batch was read in the wrong variant."""
        return column.name in self._resolved_variants and invalid.other_variant_count > 0

    def _describe_invalid_values(self, column: _Column, kind: str, invalid: InvalidValues) -> str:
        row, other_rows = invalid.rows[0], invalid.rows[1:]
        line, cell = column.table.line_numbers[row], column.format_cell(row)
        name, is_training = format_quoted(column.name), self._fitted is None
        remedies = f"--na {cell} if it means missing, --skip-lines {line} if the row is not data"
        is_only_word = other_rows.is_empty() and cell.strip("'").isalpha()
        if is_training and row < _MAX_HEADER_ROWS and is_only_word:
            remedies += f", --header-line {line} if it holds the names"
        if self._is_contradiction(column, invalid):
            remedies = f"{_VARIANT_OPTIONS[kind]} if the rows above were misread"
        elif is_training and kind == "number" and not invalid.is_whole_column:
            remedies += f", --numeric {name} to read all such cells as missing"
        if is_training and not column.is_target:
            remedies += f", --categorical {name} to read the column as text"
        others = (
            f", nor {'is' if len(other_rows) == 1 else 'are'} {column.format_cells(other_rows)}"
        )
        return (
            f"{column.format_location(row)} is not {invalid.expected}"
            f"{others if len(other_rows) else ''}; fix the cell, or give {remedies}."
        )

    def _report_invalid_as_missing(self, column: _Column, invalid: InvalidValues) -> None:
        topic = f"Read invalid values of {format_quoted(column.name)} as missing"
        cells = column.format_cells(invalid.rows)
        self._log.add(topic, cells)
        if not (self._fitted or self._options.targets):  # `read_table` does not return the log.
            warn_about_data(escape_for_terminal(f"{topic}: {cells}."))

    def _finalize_values(
        self, column: _Column, result: ParseResult, parse_format: ParseFormat
    ) -> pl.Series:
        """Return the typed column, with nulls for all missing values, and log how it was read."""
        values, name = result.get_values(parse_format), format_quoted(column.name)
        markers = {marker.strip(PADDING) for marker in result.missing_markers} - {""}
        if column.kind == "empty" or (column.kind is None and not values.count()):
            values = pl.repeat(None, len(values), dtype=pl.Float64, eager=True)
        if values.dtype.is_float() and values.is_nan().any():
            values = values.fill_nan(None)
            markers.add("NaN")
        if result.kind == "number":
            for marker, number in self._user_format.na_numbers.items():
                if (is_marker := values == number).any():
                    values = values.set(is_marker.fill_null(False), None)
                    markers.add(marker)
        if column.fitted:
            values = _cast_to_fitted_kind(values, column.fitted.kind)
            if column.fitted.parse_format.unit == "%" and not result.unit and values.count():
                self._log.add("Read numbers without % as fractions (0.5 is 50%)", name)
        if variant := parse_format.get_variant(result.kind) or "":
            self._resolved_variants[column.name] = variant
        topics = [f"Read {format_quoted(marker)} as missing in" for marker in sorted(markers)]
        topics += [_LOG_TOPICS[key] for key in (result.resembles, variant) if key in _LOG_TOPICS]
        if result.unit == "%":
            topics.append("Read percentages as fractions (50% is 0.5)")
        elif result.unit:
            topics.append(f"Read as numbers in {format_quoted(result.unit)}")
        for topic in topics:
            self._log.add(topic, name)
        return values


def _cast_to_fitted_kind(values: pl.Series, kind: str) -> pl.Series:
    """Widen the dtype of `values`, which a few rows alone may make narrower than at fit time."""
    if kind == "number":
        return values.cast(pl.Float64)
    if kind == "datetime" and values.dtype == pl.Date:
        return values.cast(pl.Datetime("us"))
    return values


def _find_merged_cells(column: _Column, invalid_rows: pl.Series) -> list[int]:
    """Return the `invalid_rows` whose cell ends with a value that fits the next column.

    Such a line lacks a separator, and was padded to the full width.
    """
    table = column.table
    suffixes = cast_to_string(column.cells.gather(invalid_rows)).str.extract(_MERGED_CELL_SUFFIX)
    if not suffixes.count() or table.line_label != "Line" or column.index + 1 == len(table.columns):
        return []
    next_cells = cast_to_string(table.columns[column.index + 1])
    next_cells = next_cells.str.strip_chars(BLANK_CHARACTERS).drop_nulls().unique()
    fits_next_column = suffixes.is_in(next_cells.implode())
    if next_cells.str.contains(_NUMBER_OR_DATE).any():
        fits_next_column |= suffixes.str.contains(_NUMBER_OR_DATE)
    rows, ends_early = invalid_rows.filter(fits_next_column), is_blank(table.columns[-1])
    if not is_rare(int(ends_early.sum()), len(ends_early)):
        return []
    return rows.filter(ends_early.gather(rows)).to_list()


def _describe_variants(column: _Column, result: ParseResult) -> str:
    row, values = result.find_ambiguous_row()
    option = _VARIANT_OPTIONS[result.kind]
    choices = [f"{value} ({option} {format_quoted(variant)})" for variant, value in values.items()]
    return (
        f"{column.format_location(row)} could be {' or '.join(choices)}, and no other cell "
        f"determines the format; give {option}."
    )


def describe_ambiguity(
    name: str, result: ParseResult, cells: pl.Series, line_numbers: pl.Series
) -> str:
    """Return the error message for the column `name`, whose `cells` fit several variants."""
    table = RawTable([name], [cells], line_numbers)
    return _describe_variants(_Column(name, table, 0), result)
