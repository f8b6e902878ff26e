"""Find the footnotes below a table, such as "Source: survey", and its summary rows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from cookoff.columns.cells import PADDING
from cookoff.columns.parsing.parser import cast_to_string
from cookoff.io.cells import RawTable, is_filled, is_label
from cookoff.io.summary_rows import (
    MAX_SUMMARY_ROWS,
    SAMPLE_ROWS,
    count_trailing_summaries,
    find_inner_totals,
    find_numeric_columns,
)

_MAX_FOOTNOTES = 30
# Bounds the cost, together with `SAMPLE_ROWS`.
_MAX_SAMPLE_COLUMNS = 40
# In a column with longer cells, a sentence may be data.
_MAX_LABEL_WORDS = 3
_HORIZONTAL_RULE = re.compile(r"[-_=]{4,}")


class Footer(NamedTuple):
    #: The indices of the totals, means and subtotals.
    summary_rows: Sequence[int] = ()
    #: The number of rows at the end that are footnotes.
    footnote_count: int = 0
    #: How many of the last of those are `_FootnoteCounts.certain`.
    certain_footnote_count: int = 0


class _FootnoteCounts(NamedTuple):
    """Numbers of rows at the end of a table, by increasing evidence that they are footnotes."""

    #: They have a few words and nothing else. They are footnotes if they follow a summary row.
    possible: int
    #: They follow an empty row, or their text is unlike that of their column.
    likely: int = 0
    #: Both of these.
    certain: int = 0


def find_footer(table: RawTable) -> Footer:
    """Find the summary rows of `table`, and the footnotes after them."""
    height = len(table.line_numbers)
    if height < 3:
        return Footer()
    tail_start = max(0, height - _MAX_FOOTNOTES - MAX_SUMMARY_ROWS)
    rows = [*range(0, tail_start, tail_start // SAMPLE_ROWS + 1), *range(tail_start, height)]
    half = _MAX_SAMPLE_COLUMNS // 2  # Labels are on the left, and sums often on the right.
    columns = [
        column.to_physical() if column.dtype == pl.Duration else column
        for column in table.columns[:half] + table.columns[half:][-half:]
    ]
    sample = [cast_to_string(column.gather(rows)).str.strip_chars(PADDING) for column in columns]
    strings = [column.fill_null("").to_list() for column in sample]
    footnotes = _count_footnotes(strings, table.line_numbers.tail(_MAX_FOOTNOTES + 2).to_list())

    end, sample_end = height - footnotes.possible, len(rows) - footnotes.possible
    columns = [column.head(end) for column in columns]
    strings = [cells[:sample_end] for cells in strings]
    for numeric in find_numeric_columns(columns, [column.head(sample_end) for column in sample]):
        if inner_rows := find_inner_totals(list(numeric.values())):
            # Without them, a grand total is the sum of the rows above it.
            footer = find_footer(table.drop_lines(table.get_lines(inner_rows)))
            outer_rows = np.delete(np.arange(height), inner_rows)[list(footer.summary_rows)]
            return footer._replace(summary_rows=[*inner_rows, *outer_rows.tolist()])
        if count := count_trailing_summaries(numeric, strings, end):
            return Footer(range(end - count, end), footnotes.possible, footnotes.certain)
    return Footer((), footnotes.likely, footnotes.certain)


def _count_footnotes(columns: list[list[str]], line_numbers: list[int]) -> _FootnoteCounts:
    """Classify the last rows of `columns`. `line_numbers` ends with the lines of these rows."""
    rows = [
        {index: cell for index, cell in enumerate(row) if is_filled(cell)}
        for row in zip(*columns, strict=True)
    ]
    end, width = len(rows), len(columns)
    # A legend fills both columns of a narrow table, so it is found only below rows of numbers.
    has_text_pairs = any(len(row) == 2 and _is_text_row(row, 2) for row in rows[: end // 2 + 1])
    max_cells = 2 if width > 2 or (width == 2 and not has_text_pairs) else width - 1
    while end > max(2, len(rows) - _MAX_FOOTNOTES) and _is_text_row(rows[end - 1], max_cells):
        end -= 1
    possible = len(rows) - end
    if not possible or _is_text_row(rows[end - 1], max_cells):
        return _FootnoteCounts(possible)
    has_similar_data = any(_is_text_row(row, min(2, width - 1)) for row in rows[:end])
    data_line_step = line_numbers[-possible - 1] - line_numbers[-possible - 2]
    likely = certain = 0
    has_footnote_text = False
    for count in range(1, possible + 1):
        row = rows[-count]
        index, cell = next(iter(row.items()), (0, ""))
        data_cells = columns[index][:end]
        if cell in data_cells:
            continue
        max_word_count = max(len(other.split()) for other in data_cells)
        is_footnote_text = len(cell.split()) > 1 + max_word_count or _has_markup(cell, data_cells)
        has_footnote_text |= is_footnote_text and max_word_count <= _MAX_LABEL_WORDS
        is_separated = line_numbers[-count] - line_numbers[-count - 1] > data_line_step
        if is_separated or (is_footnote_text and len(row) < width and not has_similar_data):
            likely = count
        if is_separated and has_footnote_text:
            certain = count
    return _FootnoteCounts(possible, likely, certain)


def _has_markup(cell: str, data_cells: list[str]) -> bool:
    """Return whether `cell` is a horizontal rule, or has a footnote symbol that the data lacks."""
    new_symbols = set(":：*#©†").intersection(cell).difference(*data_cells)
    return bool(new_symbols or _HORIZONTAL_RULE.fullmatch(cell))


def _is_text_row(row: dict[int, str], max_cells: int) -> bool:
    """Return whether `row` is like "Source: survey", with at most `max_cells` filled cells."""
    cells = list(row.values())
    has_only_words = all(is_label(cell) or len(cell.split()) > 2 for cell in cells)
    return len(cells) <= max_cells and (has_only_words or cells[0].endswith((":", "：")))
