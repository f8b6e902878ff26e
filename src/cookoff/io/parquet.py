"""Read a Parquet file, including the column types that Polars does not support directly."""

import base64
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import polars as pl

from cookoff.io.cells import RawTable, ReadContext, make_unique_names
from cookoff.io.formats import FileFormat
from cookoff.io.messages import TableFileError, format_quoted
from cookoff.io.rows import remove_skipped_lines
from cookoff.io.sources import Source, check_memory

_BATCH_CELLS = 2_000_000
_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
# Arrow stores a time zone's name after its length. Polars supports only whole-hour offsets.
_FRACTIONAL_HOUR_ZONE = re.compile(rb"\x06\0\0\0[-+]\d\d:(?!00)\d\d")
_UTC_ZONE = b"\x03\0\0\0UTC\0\0\0"
# pandas counts periods from 1970. Those of other frequencies stay counts.
_PERIOD_UNITS = {"Y-DEC": "y", "A-DEC": "y", "Q-DEC": "q", "M": "mo", "D": "d"}


def read_parquet(source: Source, context: ReadContext) -> tuple[FileFormat, Iterator[RawTable]]:
    """Return the format of a Parquet file, without columns, and at least one batch."""
    return FileFormat({}), _iterate_batches(source, context)


def _iterate_batches(source: Source, context: ReadContext) -> Iterator[RawTable]:
    with ExitStack() as stack:
        try:
            path = _prepare_file(source, stack).absolute()
            scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
            row_count, width = scan.select(pl.len()).collect().item(), len(scan.collect_schema())
        except _POLARS_ERRORS as error:
            raise TableFileError(
                f"The schema of the Parquet file cannot be read ({_get_first_line(error)}); give "
                "each column a unique name and a primitive type, or save the table as CSV."
            ) from error
        if context.fitted is None:
            check_memory(8 * row_count * width)
        batch_size = max(1, _BATCH_CELLS // max(1, width) if context.fitted else row_count)
        # Slices, unlike a streaming query, never read ahead of a slow consumer.
        for start in range(0, max(1, row_count), batch_size):
            try:
                frame = scan.slice(start, batch_size).collect()
            except _POLARS_ERRORS:
                frame = _collect_by_column(scan.slice(start, batch_size), context)
            names = make_unique_names(frame.columns, context.log)
            line_numbers = pl.int_range(start + 1, start + frame.height + 1, eager=True)
            table = RawTable(names, list(map(_convert_extension_type, frame)), line_numbers, "Row")
            yield remove_skipped_lines(table, context)


def _prepare_file(source: Source, stack: ExitStack) -> Path:
    """Return the file, or a temporary copy: of a stream, or with UTC for unsupported zones."""

    def copy_stream() -> Path:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "input.parquet"
        with path.open("wb") as copy:
            shutil.copyfileobj(source.stream, copy)
        return path

    path = source.path or copy_stream()  # The metadata is at the end, and a stream cannot seek.
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        if file.read() != b"PAR1":
            raise TableFileError("The Parquet file is damaged or truncated; copy it again.")
        file.seek(0)
        schema = pl.read_parquet_metadata(file).get("ARROW:schema", "").encode()
    patched_schema, patch_count = _FRACTIONAL_HOUR_ZONE.subn(_UTC_ZONE, base64.b64decode(schema))
    if patch_count:
        path = copy_stream() if source.path else path
        with path.open("r+b") as copy:
            copy.seek(-8, os.SEEK_END)
            footer_offset = copy.seek(-8 - int.from_bytes(copy.read(4), "little"), os.SEEK_END)
            footer = copy.read().replace(schema, base64.b64encode(patched_schema))
            copy.seek(footer_offset)
            copy.write(footer)
    return path


def _collect_by_column(scan: pl.LazyFrame, context: ReadContext) -> pl.DataFrame:
    """Read each column separately. An unreadable one is null, or an error if it is required."""
    names = scan.collect_schema().names()
    height = scan.select(pl.len()).collect().item()
    required = context.select_required(names)
    columns, errors = {}, []
    for index, name in enumerate(names):
        try:
            columns[name] = scan.select(pl.nth(index)).collect().to_series()
        except _POLARS_ERRORS as error:
            columns[name], quoted_name = pl.repeat(None, height, eager=True), format_quoted(name)
            context.log.add("Left empty, since their type cannot be read", quoted_name)
            if name in required:
                errors.append(
                    f"Column {quoted_name} cannot be read ({_get_first_line(error)}); save it as "
                    f"floats or text, or leave it out with --drop {quoted_name}."
                )
    if errors:
        raise TableFileError(*errors)
    return pl.DataFrame(columns)


def _get_first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def _convert_extension_type(column: pl.Series) -> pl.Series:
    """Return an extension column as its storage type, and a pandas period as its first day."""
    dtype = column.dtype
    if not isinstance(dtype, pl.BaseExtension):
        return column
    column = column.ext.storage()
    if dtype.ext_name() == "pandas.period" and (
        unit := _PERIOD_UNITS.get(json.loads(dtype.ext_metadata() or "{}").get("freq"))
    ):
        offsets = pl.lit(column.cast(pl.String) + unit)
        return pl.select(pl.date(1970, 1, 1).dt.offset_by(offsets)).to_series()
    return column
