"""Read one sheet of a workbook.

fastexcel reads an uncalculated formula as 0 or as empty, and rejects a sheet with one of Excel's
newer error values. Such cells are therefore replaced in a copy of the workbook.
"""

import io
import logging
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, time
from functools import cache
from typing import Literal

import polars as pl
lazy import fastexcel
lazy from fastexcel import ExcelReader, ExcelSheet

from cookoff.columns.parsing.parser import cast_to_string
from cookoff.io.cells import RawTable, ReadContext, Record, match_names
from cookoff.io.formats import FileFormat
from cookoff.io.header import HEAD_ROWS, find_header
from cookoff.io.messages import TableFileError, format_list, format_names, format_quoted
from cookoff.io.rows import SKIPPED_SUMMARY_ROWS, remove_non_data
from cookoff.io.sources import Source, check_memory

# fastexcel logs each empty column, which Python prints unless the logger has a handler.
logging.getLogger("fastexcel").addHandler(logging.NullHandler())

# A time of day is stored as a fraction of the epoch's day.
_EPOCHS = [date(1899, 12, 30), date(1899, 12, 31), date(1904, 1, 1)]
_TIME_OF_DAY, _LONG_DURATION = r"^1899-12-3[01] ", r"^1900-\d\d-\d\d "

_UNCALCULATED = "(formula with no value)"
_UNCALCULATED_TOTAL = "(total with no value)"
_UNSUPPORTED_ERROR_CELL = re.compile(
    rb'( t="e"[^>]*>(?:<f\b[^>]*?(?:/>|>[^<]*</f>))?<v>)'
    rb"#(?!N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)[^<]*"
)
_FORMULA_CELL = re.compile(
    rb'<c r="(?P<column>[A-Z]+)(?P<row>\d+)"(?P<attributes>[^>/]*)>'
    rb"<f\b[^>]*?(?:/>|>(?P<formula>[^<]*)</f>)(?:<v ?/>|<v>(?P<value>[^<]*)</v>)?</c>"
)
# The totals row of an Excel table, or a function of a range in the cell's column.
_TOTAL_FORMULA = rb"SUBTOTAL\(\d+,\w*\[[^\[@]+\)|[A-Z]+\((\d+,)?\$?%b\$?\d+:\$?%b\$?\d+\)"


def read_excel(source: Source, context: ReadContext) -> tuple[FileFormat, Iterator[RawTable]]:
    """Return the format of a workbook, without columns, and its sheet as one batch."""
    try:
        book = fastexcel.read_excel(_prepare_workbook(source.read_all()))
        sheet = _select_sheet(book, context)
        if len(book.sheet_names) > 1:
            sheet_names = format_names(book.sheet_names)
            context.log.add(f"Read sheet {format_quoted(sheet.name)} of {sheet_names}")
        strings = sheet.to_polars()
        head = strings.head((context.options.header_line or 0) + HEAD_ROWS).fill_null("").rows()
        records = [Record(line, line, list(row)) for line, row in enumerate(head, 1)]
        header = find_header(records, context)
        columns = _load_typed_columns(book, sheet.name, strings, header.last_line)
    except (fastexcel.FastExcelError, zipfile.BadZipFile) as error:
        raise TableFileError(
            f"The file is not a readable workbook ({str(error).splitlines()[0]}); if it has a "
            "password, save it without one."
        ) from error
    line_numbers = pl.int_range(header.last_line + 1, strings.height + 1, eager=True)
    table = _remove_uncalculated_totals(
        RawTable(header.names, columns, line_numbers, "Row"), context
    )
    table = remove_non_data(table, header, context, is_whole=True)
    file_format = FileFormat({}, sheet=sheet.name, expects_subheader=header.has_subheader)
    return file_format, iter([_mask_uncalculated_formulas(table, context)])


def _select_sheet(book: ExcelReader, context: ReadContext) -> ExcelSheet:
    """Return the requested sheet, the one used at fit time, or the only one with a table."""

    def load_sheet(name: str) -> ExcelSheet:
        # Without `skip_rows`, leading empty rows are dropped and the row numbers are wrong.
        return book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")

    names = book.sheet_names
    if context.options.sheet is not None:
        requested = str(context.options.sheet)
        names_by_number = {str(number): name for number, name in enumerate(names, 1)}
        name = (names_by_number | match_names([requested], names)).get(requested)
        if name is None:
            raise TableFileError(
                f"--sheet {format_quoted(requested)} is not among {format_names(names)}."
            )
        return load_sheet(name)
    if context.fitted and context.fitted.sheet in names:
        return load_sheet(context.fitted.sheet)
    sheets = [load_sheet(name) for name in names]
    tables = [s for s in sheets if s.visible == "visible" and s.height > 1 and s.width > 1]
    first, *others = tables or [max(sheets, key=lambda sheet: sheet.height)]
    # A smaller sheet of another width is assumed to hold comments or a lookup table.
    if any(other.width == first.width or other.height > first.height for other in others):
        raise TableFileError(
            f"Several sheets hold a table: {format_names([sheet.name for sheet in tables])}; "
            "choose one with --sheet."
        )
    return first


def _load_typed_columns(
    book: ExcelReader, sheet_name: str, strings: pl.DataFrame, skip_rows: int
) -> list[pl.Series]:
    """Return the columns below `skip_rows`: typed if their cells share a type, else as strings."""
    strings = strings.slice(skip_rows)
    if strings.is_empty():
        return strings.get_columns()
    inferred = book.load_sheet(
        sheet_name, header_row=None, skip_rows=skip_rows, schema_sample_rows=None
    )

    @cache
    def load_as(dtype: Literal["float", "duration"]) -> pl.DataFrame:
        sheet = book.load_sheet(sheet_name, header_row=None, skip_rows=skip_rows, dtypes=dtype)
        return sheet.to_polars()

    columns = []
    for index, (typed, cells) in enumerate(zip(inferred.to_polars(), strings, strict=True)):
        if typed.dtype != pl.String and typed.null_count() == cells.null_count():
            columns.append(_narrow_dtype(typed))
            continue
        # As a string, fastexcel rounds a number to nine decimals, and formats a duration as a date.
        if (is_rounded := cells.str.contains(r"^-?(0|(0|[1-9]\d*)\.\d*[1-9])$")).any():
            cells = _replace_cells(cells, is_rounded, load_as("float").to_series(index))
        if typed.dtype == pl.Duration:
            cells = _replace_cells(cells, cells.is_not_null(), typed.dt.total_milliseconds() / 1000)
        elif cells.str.contains(_LONG_DURATION).any() and cells.str.contains(_TIME_OF_DAY).any():
            seconds = load_as("duration").to_series(index).dt.total_milliseconds() / 1000
            is_duration = cells.str.contains(f"{_TIME_OF_DAY}|{_LONG_DURATION}")
            cells = _replace_cells(cells, is_duration, seconds)
        columns.append(cells.str.replace(rf"{_TIME_OF_DAY}|^(\d{{4}}-\d\d-\d\d) 00:00:00$", "$1"))
    return columns


def _replace_cells(cells: pl.Series, mask: pl.Series, numbers: pl.Series) -> pl.Series:
    return cast_to_string(numbers).zip_with((mask & numbers.is_not_null()).fill_null(False), cells)


def _narrow_dtype(column: pl.Series) -> pl.Series:
    """Recover the dtype: Excel has one type for all numbers, and one for dates and times."""
    if column.dtype == pl.Float64 and ((column == column.floor()) & (column.abs() < 2**53)).all():
        return column.cast(pl.Int64)
    if column.dtype != pl.Datetime:
        return column
    if column.dt.date().is_in(_EPOCHS).all():
        return column.dt.time()
    # Over 24 hours in a format without brackets: a duration, not a day in 1900.
    if column.dt.date().is_in(_EPOCHS[:2]).any() and (column.dt.year() <= 1900).all():
        return column - datetime(1899, 12, 31)
    if (column.dt.time() == time()).all():
        return column.dt.date()
    return column.dt.cast_time_unit("us")


def _prepare_workbook(content: bytes) -> bytes:
    """Validate a zip-based workbook, and replace the cells that fastexcel would misread."""
    if not content.startswith(b"PK"):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = archive.namelist()
        if not any(name.startswith("xl/") or name == "content.xml" for name in names):
            raise TableFileError(
                f"The file is a zip archive of {format_names(names)}, not a table; unpack it first."
            )
        check_memory(2 * sum(entry.file_size for entry in archive.infolist()))
        # Libraries that cannot calculate store 0 for each formula, and set this flag.
        workbook_xml = archive.read("xl/workbook.xml") if "xl/workbook.xml" in names else b""
        needs_calculation = b'fullCalcOnLoad="1"' in workbook_xml
        patched_sheets = {}
        for name in names:
            if name.startswith("xl/worksheets/"):
                sheet_xml = archive.read(name)
                if (patched := _replace_valueless_cells(sheet_xml, needs_calculation)) != sheet_xml:
                    patched_sheets[name] = patched
        if not patched_sheets:
            return content
        with zipfile.ZipFile(copy := io.BytesIO(), "w") as writer:
            for name in names:
                writer.writestr(name, patched_sheets.get(name) or archive.read(name))
    return copy.getvalue()


def _replace_valueless_cells(sheet_xml: bytes, needs_calculation: bool) -> bytes:
    """Replace unsupported error values with #N/A, and uncalculated formulas with a placeholder."""
    if b' t="e"' in sheet_xml:
        sheet_xml = _UNSUPPORTED_ERROR_CELL.sub(rb"\1#N/A", sheet_xml)
    if b"</f>" not in sheet_xml:
        return sheet_xml
    has_dummy_zeros = needs_calculation and all(
        cell["value"] in (None, b"", b"0") for cell in _FORMULA_CELL.finditer(sheet_xml)
    )

    def replace_cell(cell: re.Match[bytes]) -> bytes:
        if b't="str"' in cell["attributes"] or (cell["value"] and not has_dummy_zeros):
            return cell[0]
        column = cell["column"]
        is_total = re.fullmatch(_TOTAL_FORMULA % (column, column), cell["formula"] or b"")
        placeholder = (_UNCALCULATED_TOTAL if is_total else _UNCALCULATED).encode()
        return b'<c r="%b%b" t="str"><v>%b</v></c>' % (column, cell["row"], placeholder)

    return _FORMULA_CELL.sub(replace_cell, sheet_xml)


def _remove_uncalculated_totals(table: RawTable, context: ReadContext) -> RawTable:
    """Remove the summary rows that only their formula identifies, since they have no value."""
    masks = (column == _UNCALCULATED_TOTAL for column in table.columns if column.dtype == pl.String)
    line_numbers = table.get_lines(sorted({row for mask in masks for row in mask.arg_true()}))
    context.log.add_lines(SKIPPED_SUMMARY_ROWS, line_numbers)
    return table.drop_lines(line_numbers)


def _mask_uncalculated_formulas(table: RawTable, context: ReadContext) -> RawTable:
    """Replace uncalculated formulas with null, and add an error if a required column has any."""
    columns, locations = list(table.columns), []
    required = context.select_required(table.names)
    for index, (name, column) in enumerate(zip(table.names, table.columns, strict=True)):
        if column.dtype == pl.String and (mask := column.eq_missing(_UNCALCULATED)).any():
            columns[index] = column.set(mask, None)
            if name in required:
                first_row = table.line_numbers.filter(mask)[0]
                locations.append(f"{format_quoted(name)} (from row {first_row})")
    error = (
        f"The formulas in {format_list(locations)} have no calculated value; open the workbook in "
        "a spreadsheet program, recalculate and save it, or leave them out with --drop."
    )
    return replace(table, columns=columns, errors=[error] if locations else [])
