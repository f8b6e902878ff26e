"""Read a table file, whole or in batches."""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import polars as pl

from cookoff.columns.polars_pool import require_polars
from cookoff.io.cells import RawTable, ReadContext
from cookoff.io.columns import TableParser
from cookoff.io.delimited import read_delimited
from cookoff.io.excel import read_excel
from cookoff.io.formats import FileFormat, ReadOptions
from cookoff.io.messages import TableFileError
from cookoff.io.parquet import read_parquet
from cookoff.io.sources import FileType, Source, open_source

#: Returns the file's format, still without columns, and at least one batch of its rows.
type FileReader = Callable[[Source, ReadContext], tuple[FileFormat, Iterator[RawTable]]]

_READERS: dict[FileType, FileReader] = {
    FileType.TEXT: read_delimited,
    FileType.EXCEL: read_excel,
    FileType.PARQUET: read_parquet,
}


@dataclass(frozen=True)
class FileTable:
    """The rows of a file, or one batch of them."""

    #: The typed columns.
    frame: pl.DataFrame
    #: The line on which each row starts.
    line_numbers: pl.Series
    format: FileFormat
    #: What the reader decided, safe to print. They accumulate, so the last batch has them all.
    messages: list[str]
    #: For prediction, the same rows as the file stores them. Otherwise empty.
    raw_frame: pl.DataFrame
    #: False for the summary rows, footnotes and empty rows that are kept for prediction.
    is_data: pl.Series
    #: True for those empty rows.
    is_empty: pl.Series


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    encoding: str | None = None,
    na: Collection[str | float] = (),
    decimal: str | None = None,
    date_order: str | None = None,
    categorical: Collection[str] = (),
    numeric: Collection[str] = (),
    drop: Collection[str] = (),
    separator: str | None = None,
    header_line: int | None = None,
    skip_lines: Collection[int] = (),
    pad_rows: bool = False,
) -> pl.DataFrame:
    """Read a CSV, TSV, Excel or Parquet file into a data frame with typed columns.

    The file type, encoding, separator and header are detected, as is the format of numbers and
    dates in each column. Titles, empty rows, repeated headers, totals and footnotes are skipped.
    The command line uses the same reader.

    Parameters
    ----------
    path : str or path-like
        The file, which may be compressed with gzip, or "-" for standard input.
    sheet : str or int, optional
        The sheet of a workbook, by name or by number from 1. Required if several hold a table.
    encoding : str, optional
        The encoding of a text file, such as "cp1252". By default it is detected.
    na : collection of str or float, default=()
        Additional missing-value markers, such as -200. They apply to all columns.
    decimal : {".", ","}, optional
        The decimal separator of columns in which it is ambiguous, as in 1,234.
    date_order : {"dmy", "mdy", "ymd"}, optional
        The date order of columns in which it is ambiguous, as in 03/04/2024.
    categorical : collection of str, default=()
        Columns to read as strings.
    numeric : collection of str, default=()
        Columns to read as numbers. Their invalid values become missing values.
    drop : collection of str, default=()
        Columns to omit.
    separator : str, optional
        The field separator: one ASCII character, "tab" or "space". By default it is detected.
    header_line : int, optional
        The line of the column names, from 1, or 0 if there is none. By default it is detected.
    skip_lines : collection of int, default=()
        The numbers of lines to ignore, from 1.
    pad_rows : bool, default=False
        Pad rows that have too few cells with missing values, instead of raising an error.

    Returns
    -------
    table : polars.DataFrame
        Missing values are null. Percentages are fractions, and units are removed.

    Raises
    ------
    TableFileError
        If the file is unreadable or malformed, or a format is ambiguous. The message names the
        line, the cell and the command-line option to use: ``--date-order`` is `date_order` here.

    Warns
    -----
    DataWarning
        If invalid values in a column of numbers or dates are read as missing.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import cookoff
    >>> text = "Sales 2024\\n\\nsold;price\\n31.01.2024;1.200,50\\n01.02.2024;-200\\n"
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "sales.csv")
    ...     _ = path.write_text(text)
    ...     table = cookoff.read_table(path, na=[-200])
    >>> table.columns
    ['sold', 'price']
    >>> table.rows()
    [(datetime.date(2024, 1, 31), 1200.5), (datetime.date(2024, 2, 1), None)]
    """
    options = ReadOptions(
        sheet=sheet,
        encoding=encoding,
        na=na,
        decimal=decimal,
        date_order=date_order,
        categorical=categorical,
        numeric=numeric,
        drop=drop,
        separator=separator,
        header_line=header_line,
        skip_lines=skip_lines,
        pad_rows=pad_rows,
    )
    return read_file(path, options).frame


def read_file(path: str | os.PathLike[str], options: ReadOptions | None = None) -> FileTable:
    """Read a whole file, with the reader's messages and the format to store in a model."""
    (table,) = read_batches(path, None, options)
    return table


def read_batches(
    path: str | os.PathLike[str],
    fitted: FileFormat | None,
    options: ReadOptions | None = None,
    *,
    optional: Collection[str] = (),
) -> Iterator[FileTable]:
    """Read a file of any size in the format `fitted`, in at least one batch, possibly empty.

    Only the columns of `fitted` are parsed. Those in `optional`, such as the target, are omitted
    from a batch where they are absent or have errors. Empty rows and summary rows are kept. If
    `fitted` is None, they are skipped, and the whole file is one batch.
    """
    require_polars("Reading a table file")
    context = ReadContext(options or ReadOptions(), fitted)
    with open_source(path) as source:
        file_format, tables = _READERS[source.file_type](source, context)
        has_dtypes = source.file_type is FileType.PARQUET
        parser = TableParser(file_format, context, optional=optional, has_dtypes=has_dtypes)
        for table in tables:
            if fitted is None and table.line_numbers.is_empty():
                raise TableFileError(
                    *table.errors or ["The file has a header but no rows of data."]
                )
            try:
                frame, table_format = parser.parse_table(table)
            except TableFileError as error:
                raise TableFileError(*table.errors, *error.faults) from None
            if table.errors:
                raise TableFileError(*table.errors)
            raw_columns = dict(zip(table.names, table.columns, strict=True)) if fitted else None
            yield FileTable(
                frame=frame,
                line_numbers=table.line_numbers,
                format=table_format,
                messages=context.log.format_messages(),
                raw_frame=pl.DataFrame(raw_columns),
                is_data=table.is_data,
                is_empty=table.line_numbers.is_in(table.empty_lines),
            )
