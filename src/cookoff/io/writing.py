"""Write batches of rows as CSV, Parquet or .xlsx. A string never becomes a formula or markup."""

import codecs
import gzip
import io
import math
import os
import sys
import tempfile
import traceback
from collections.abc import Buffer, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

import polars as pl
lazy import xlsxwriter

from cookoff.atomic import atomic_write, check_replaceable
from cookoff.columns.cells import PADDING
from cookoff.columns.parsing.parser import cast_to_string
from cookoff.io.messages import (
    CONTROL_CHARACTERS,
    TableFileError,
    escape_for_terminal,
    format_quoted,
)

MAX_SHEET_ROWS = 1_048_576
MAX_SHEET_COLUMNS = 16_384
MAX_CELL_LENGTH = 32_767
_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".txt", ".parquet", ".xlsx")
_FORMULA_PREFIX = r"^\s*[-+=@＝＋－＠]|^[\t\r]"
# Not formulas: a signed number, optionally with a currency or a unit, and dashes alone.
_SIGNED_LITERAL = (
    r"^ *(?:-+|[-+] ?\p{Sc}? ?[0-9.,][0-9.,'’\s]*(?:[eE][-+]?[0-9]+)?(?:%|\p{Sc}| \p{L}+)?|-inf) *$"
)
_ESCAPES = {code: escape_for_terminal(code) for code in CONTROL_CHARACTERS if code not in "\t\n\r"}
_SHEET_FORMATS = {pl.Date: "yyyy-mm-dd", pl.Datetime: "yyyy-mm-dd hh:mm:ss", pl.Time: "hh:mm:ss"}
# Excel keeps this many significant digits of a number.
_MAX_SHEET_DIGITS = 15


@dataclass(frozen=True)
class Batch:
    """Rows to write, with typed values for the formats that have types."""

    cells: pl.DataFrame
    #: By name, for some string columns of `cells`: each cell's value, or null to keep its text.
    #: A Parquet column has one type, so a single such cell keeps the whole column as text.
    values: dict[str, pl.Series] = field(default_factory=dict)


def check_destination(destination: str) -> None:
    """Raise if `write_batches` could not write to `destination`."""
    if destination != "-":
        path = Path(destination).expanduser()
        _find_suffix(path)
        check_replaceable(path)


def write_batches(
    frames: Iterable[pl.DataFrame | Batch],
    destination: str | os.PathLike[str] | BinaryIO,
    *,
    separator: str | None = None,
    decimal: str = ".",
) -> None:
    """Write frames that share their columns, in the format that the suffix names.

    A file is replaced atomically. A stream, or "-" for standard output, gets CSV. Pass the
    `separator` and `decimal` of the input, to write numbers in the same format.
    """
    batches = (frame if isinstance(frame, Batch) else Batch(frame) for frame in frames)
    separator = separator if separator and separator != " " else ","
    if not isinstance(destination, str | os.PathLike):
        return _write_csv(batches, destination, separator, decimal)
    if destination == "-":
        sys.stdout.flush()
        return _write_csv(batches, sys.stdout.buffer, separator, decimal)
    path = Path(destination).expanduser()
    suffix = _find_suffix(path)
    try:
        with atomic_write(path) as file:
            if suffix == ".parquet":
                _write_parquet(batches, file)
            elif suffix == ".xlsx":
                _write_workbook(batches, file, decimal)
            elif suffix == ".csv.gz":
                with gzip.GzipFile(path.name, "wb", compresslevel=6, fileobj=file) as compressed:
                    _write_csv(batches, cast(BinaryIO, compressed), separator, decimal)
            else:
                file.write(codecs.BOM_UTF8)  # Otherwise Excel assumes a legacy encoding.
                separators = {".tsv": "\t", ".csv": ";" if separator == ";" else ","}
                _write_csv(batches, file, separators.get(suffix, separator), decimal)
    except OSError as error:
        raise TableFileError(str(error)) from error


def _find_suffix(path: Path) -> str:
    suffix = next((suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)), None)
    if suffix is None:
        raise TableFileError(
            f"Cannot infer the output format of '{path}'; end its name in {', '.join(_SUFFIXES)}."
        )
    return suffix


def _write_csv(batches: Iterable[Batch], stream: BinaryIO, separator: str, decimal: str) -> None:
    for batch_index, frame in enumerate(batch.cells for batch in batches):
        if batch_index == 0:
            names = pl.DataFrame({"name": frame.columns}).select(_escape_text(pl.col("name")))
            stream.write(_encode_csv(names.transpose(), separator, decimal))
        columns = {
            str(index): column if column.dtype.is_numeric() else cast_to_string(column)
            for index, column in enumerate(frame)
        }
        escaped = pl.DataFrame(columns).with_columns(_escape_text(pl.col(pl.String)))
        stream.write(_encode_csv(escaped, separator, decimal))
    stream.flush()


def _encode_csv(frame: pl.DataFrame, separator: str, decimal: str) -> bytes:
    text = frame.write_csv(include_header=False, separator=separator, decimal_comma=decimal == ",")
    return text.encode()


def _escape_text(text: pl.Expr) -> pl.Expr:
    """Escape control characters, and prefix what a spreadsheet would evaluate with a quote."""
    # A lone carriage return would let a cell overwrite its line on a terminal.
    text = text.str.replace_many(_ESCAPES | {"\r": ""})
    is_formula = text.str.contains(_FORMULA_PREFIX) & ~text.str.contains(_SIGNED_LITERAL)
    return pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text).name.keep()


@dataclass
class _Spool:
    """Batches as temporary Parquet files, so that they need not be in memory together.

    Column `i` of the cells is stored as "cell i", and its values as "value i".
    """

    directory: Path
    names: list[str] = field(default_factory=list)
    parts: list[Path] = field(default_factory=list)
    #: The columns in which some non-blank cell has no value.
    text_columns: set[str] = field(default_factory=set)

    def append(self, batch: Batch) -> None:
        self.names, columns = batch.cells.columns, {}
        for index, cells in enumerate(batch.cells):
            columns[f"cell {index}"] = cells
            values = batch.values.get(cells.name)
            if values is not None:
                columns[f"value {index}"] = values
            if (
                values is None
                or (cells.filter(values.is_null()).str.strip_chars(PADDING) != "").any()
            ):
                self.text_columns.add(cells.name)
        self.parts.append(self.directory / f"{len(self.parts)}.parquet")
        content = io.BytesIO()
        pl.DataFrame(columns).write_parquet(content, compression="lz4", statistics=False)
        with _describe_spool_errors():
            self.parts[-1].write_bytes(content.getvalue())


@contextmanager
def _describe_spool_errors() -> Iterator[None]:
    """The temporary directory may be on another disk than the output, so its errors name it."""
    try:
        yield
    except OSError as error:
        reason = f"{error.strerror} in the temporary directory {tempfile.gettempdir()}"
        raise OSError(error.errno, reason) from error


@contextmanager
def _open_spool(batches: Iterable[Batch]) -> Iterator[_Spool]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        spool = _Spool(Path(directory))
        for batch in batches:
            spool.append(batch)
        if not spool.parts:
            raise TableFileError("There is no table to write.")
        yield spool


class _ErrorRecordingWriter(io.RawIOBase):
    """Polars replaces a file's OSError by "File out of specification", so this records it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, content: Buffer) -> int:
        try:
            return self._file.write(content)
        except OSError as error:
            self.error = error
            raise


def _write_parquet(batches: Iterable[Batch], file: BinaryIO) -> None:
    with _open_spool(batches) as spool:
        columns = (
            pl.col(f"{'cell' if name in spool.text_columns else 'value'} {index}").alias(name)
            for index, name in enumerate(spool.names)
        )
        table = pl.scan_parquet(spool.parts, glob=False, hive_partitioning=False)
        writer = _ErrorRecordingWriter(file)
        try:
            table.select(columns).sink_parquet(cast(BinaryIO, writer))
        except pl.exceptions.PolarsError as error:
            raise writer.error or error from None


def _check_sheet_size(batches: Iterable[Batch]) -> Iterator[Batch]:
    row_count = 1  # The header.
    for batch in batches:
        row_count += batch.cells.height
        if row_count > MAX_SHEET_ROWS or batch.cells.width > MAX_SHEET_COLUMNS:
            raise TableFileError(
                f"An .xlsx sheet holds at most {MAX_SHEET_ROWS - 1:,} rows of "
                f"{MAX_SHEET_COLUMNS:,} columns, and this table is larger; write a .csv or "
                ".parquet file."
            )
        yield batch


def _write_workbook(batches: Iterable[Batch], file: BinaryIO, decimal: str) -> None:
    # XlsxWriter leaves its zip archive open after an error, so that must not be on `file`.
    content = io.BytesIO()
    # Writing cells is slow, so a table that is too long is rejected before the first of them.
    with _open_spool(_check_sheet_size(batches)) as spool, _describe_spool_errors():
        options = {"constant_memory": True, "use_zip64": True, "tmpdir": str(spool.directory)}
        try:
            with xlsxwriter.Workbook(content, options) as book:
                _write_sheet(book, spool, decimal)
        except xlsxwriter.exceptions.FileCreateError as error:
            cause = error.args[0]
            traceback.clear_frames(cause.__traceback__)  # Closes the archive before `content`.
            raise cause from None
    file.write(content.getvalue())


def _write_sheet(book: Any, spool: _Spool, decimal: str) -> None:
    sheet = book.add_worksheet()
    sheet.freeze_panes(1, 0)
    styles = {dtype: book.add_format({"num_format": f}) for dtype, f in _SHEET_FORMATS.items()}
    row = 0
    for part in spool.parts:
        frame = pl.read_parquet(part, glob=False, hive_partitioning=False)
        columns, cell_styles = [], []
        for index in range(len(spool.names)):
            cells = frame[f"cell {index}"]
            typed = frame.get_column(f"value {index}", default=cells)
            column = _convert_to_sheet_values(typed, decimal)
            if typed is not cells:
                column = [c if v is None else v for c, v in zip(cells, column, strict=True)]
            columns.append(column)
            cell_styles.append(styles.get(typed.dtype.base_type()))
        rows = list(zip(*columns, strict=True))
        if row == 0:
            rows.insert(0, tuple(spool.names))
            for index, name in enumerate(spool.names):
                sheet.set_column(index, index, 19 if cell_styles[index] else min(40, len(name) + 6))
        for values in rows:
            for index, value in enumerate(values):
                if isinstance(value, str):
                    _write_text(sheet, row, index, value)
                elif value is not None:
                    sheet.write(row, index, value, cell_styles[index])
            row += 1


def _write_text(sheet: Any, row: int, column: int, text: str) -> None:
    if len(text) > MAX_CELL_LENGTH:
        raise TableFileError(
            f"Row {row + 1} has a cell of {len(text):,} characters, {format_quoted(text)}, and "
            f".xlsx holds {MAX_CELL_LENGTH:,}; write a .csv or .parquet file."
        )
    if text.startswith("<r>"):  # XlsxWriter would copy this into the sheet as raw XML.
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
    else:
        sheet.write_string(row, column, text)


def _convert_to_sheet_values(column: pl.Series, decimal: str) -> list[Any]:
    """Return Python values for XlsxWriter. What Excel would alter, such as a long id, is text."""
    column = column.alias("")
    if column.dtype == pl.Boolean or column.dtype == pl.Time:
        return column.to_list()
    if column.dtype in (pl.Float32, pl.Decimal):
        text = column.cast(pl.String).str.replace(r"(\.[0-9]*[1-9])0+$|\.0+$", "$1")
        column = text.cast(pl.Float64) if column.dtype == pl.Float32 else text
        decimal = "."
    if column.dtype.is_float():
        return [v if v is None or math.isfinite(v) else str(v) for v in column.fill_nan(None)]
    if column.dtype == pl.Date or _is_sheet_datetime(column):
        return [v if v is None or v.year > 1900 else str(v) for v in column]
    text = cast_to_string(column)
    decimal = decimal if column.dtype == pl.String else "."
    is_numeral = text.str.contains(rf"^-?[0-9]+(?:[{decimal}][0-9]+)?$")
    digit_counts = text.str.replace(rf"^[-0{decimal}]+", "").str.count_matches("[0-9]")
    has_extra_zeros = text.str.contains(rf"^-?0[0-9]|^-0$|[{decimal}][0-9]*0$")
    if (is_numeral & (has_extra_zeros | (digit_counts > _MAX_SHEET_DIGITS))).any():
        return text.to_list()  # A column of codes, such as 007 or 1.10.
    numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False)
    return [
        number if is_number else cell
        for cell, number, is_number in zip(text, numbers, is_numeral, strict=True)
    ]


def _is_sheet_datetime(column: pl.Series) -> bool:
    """A sheet's datetimes have no time zone, and a precision of milliseconds."""
    is_naive = isinstance(column.dtype, pl.Datetime) and not column.dtype.time_zone
    return is_naive and not (column.dt.nanosecond() % 1_000_000 != 0).any()
