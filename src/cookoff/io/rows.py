"""Remove the rows and columns below the header that are not data, and log each removal."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from cookoff.columns.cells import PADDING
from cookoff.io.cells import RawTable, ReadContext, is_blank, is_filled, is_label
from cookoff.io.footer import Footer, find_footer
from cookoff.io.header import Header
from cookoff.io.messages import MessageLog, format_quoted

SKIPPED_EMPTY_ROWS = "Skipped empty rows"
SKIPPED_SUMMARY_ROWS = "Skipped totals or means of the other rows"
_PREDICTED_FOOTER_ROWS = (
    "Predicted but did not check or score rows that look like totals, means or footnotes "
    "(--skip-lines omits them)"
)


def remove_skipped_lines(table: RawTable, context: ReadContext) -> RawTable:
    """Return `table` without the rows of `--skip-lines`."""
    if not context.options.skip_lines:
        return table
    is_skipped = table.line_numbers.is_in(list(context.options.skip_lines))
    line_numbers = table.line_numbers.filter(is_skipped).to_list()
    context.log.add_lines("Skipped as requested", line_numbers)
    return table.drop_lines(line_numbers)


def remove_non_data(
    table: RawTable,
    header: Header,
    context: ReadContext,
    *,
    is_whole: bool,
    short_lines: Collection[int] = (),
) -> RawTable:
    """Return `table` without empty rows, repeated headers, its footer and unnamed empty columns.

    The last two require `is_whole`, since another batch may add rows and values. For prediction,
    every row that may be a record stays: empty rows, and also summary rows and uncertain footnotes
    unless they are among `short_lines`. They are listed in `non_data_lines`.
    """
    table, log = remove_skipped_lines(table, context), context.log
    empty_lines = table.get_lines(_find_rows(table, lambda _, cells: is_blank(cells)))
    body = table.drop_lines(empty_lines)
    header_lines = _find_repeated_headers(body, header)
    body = body.drop_lines(header_lines)
    footer = find_footer(body) if is_whole else Footer()
    footnote_lines = body.line_numbers.tail(footer.footnote_count).to_list()
    summary_lines = body.get_lines(footer.summary_rows)
    if context.fitted:
        footer_lines = {*summary_lines, *footnote_lines}
        certain_lines = body.line_numbers.tail(footer.certain_footnote_count).to_list()
        footnote_lines = [n for n in footnote_lines if n in certain_lines or n in short_lines]
        summary_lines = [n for n in summary_lines if n in short_lines]
        if footnote_lines:  # The empty rows between the table and its footnotes go with them.
            last_line = body.line_numbers.filter(~body.line_numbers.is_in(footnote_lines))[-1]
            footnote_lines = sorted({*footnote_lines, *(n for n in empty_lines if n > last_line)})
        predicted_lines = sorted(footer_lines.difference(summary_lines, footnote_lines))
        # In a table of one column, an empty row is a missing value.
        unpredicted_lines = sorted({*empty_lines} - {*footnote_lines}) if table.names[1:] else []
        non_data_lines, empty_lines = predicted_lines + unpredicted_lines, []
        table = replace(table, non_data_lines=non_data_lines, empty_lines=unpredicted_lines)
        log.add_lines(_PREDICTED_FOOTER_ROWS, predicted_lines)
        log.add_lines("Gave empty rows no prediction", unpredicted_lines)
    log.add_lines(SKIPPED_EMPTY_ROWS, empty_lines)
    log.add_lines("Skipped the repeated header", header_lines)
    log.add_lines("Skipped below the table", footnote_lines)
    log.add_lines(SKIPPED_SUMMARY_ROWS, summary_lines)
    table = table.drop_lines([*empty_lines, *header_lines, *footnote_lines, *summary_lines])
    return _remove_unnamed_empty_columns(table, header, log) if is_whole else table


def _remove_unnamed_empty_columns(table: RawTable, header: Header, log: MessageLog) -> RawTable:
    columns = dict(zip(table.names, table.columns, strict=True))
    for number, (label, name) in enumerate(zip(header.labels, table.names, strict=True), 1):
        if is_filled(label):
            continue
        if is_blank(columns[name]).all():
            log.add("Left out columns with no name and no values", f"no. {number}")
            del columns[name]
        else:
            log.add("Named columns that had no name", format_quoted(name))
    return replace(table, names=list(columns), columns=list(columns.values()))


def _find_repeated_headers(table: RawTable, header: Header) -> list[int]:
    """Return the lines of later copies of the header, and of the titles above them."""
    rows: set[int] = set()
    for record in header.records if len(table.names) > 1 else ():
        copies = _find_rows(table, partial(_match_header_cell, record.cells))
        rows.update(copies, (row - 1 for row in copies if row > 1 and _is_title(table, row - 1)))
    return table.get_lines(sorted(rows))


def _match_header_cell(header_cells: Sequence[str], index: int, cells: pl.Series) -> pl.Series:
    """Return the mask of the `cells` of column `index` that equal its header cell."""
    if index >= len(header_cells) or not is_filled(header_cells[index]):
        return is_blank(cells)
    if cells.dtype != pl.String:
        return pl.repeat(False, len(cells), eager=True)
    return cells.str.strip_chars(PADDING).eq_missing(header_cells[index].strip(PADDING))


def _is_title(table: RawTable, row: int) -> bool:
    """Return whether `row` has only its first cell, with a label where the row above has none."""
    first, *others = table.columns
    if first.dtype != pl.String or not first[row] or not first[row - 1]:
        return False
    has_other_cells = any(cells[row] is not None and is_filled(str(cells[row])) for cells in others)
    return is_label(first[row]) and not is_label(first[row - 1]) and not has_other_cells


def _find_rows(table: RawTable, predicate: Callable[[int, pl.Series], pl.Series]) -> list[int]:
    """Return the rows in which `predicate(column_index, cells)` is true for every column."""
    rows = None
    # Typed columns are cheaper to test, and the first column usually eliminates all rows.
    for index, cells in sorted(enumerate(table.columns), key=lambda p: p[1].dtype == pl.String):
        if rows is None:
            rows = predicate(index, cells).arg_true()
        else:
            rows = rows.filter(predicate(index, cells.gather(rows)))
        if rows.is_empty():
            break
    return [] if rows is None else rows.to_list()
