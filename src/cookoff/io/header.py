"""Find the header in the first rows of a file.

A header is one *name row*. It may have *group rows* above it (merged cells that span columns) and
*subheader rows* below it (units, or further names). Together they give one name per column.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from cookoff.columns.parsing.formats import ParseOptions
from cookoff.columns.parsing.numbers import CURRENCY_WORDS
from cookoff.io.cells import (
    ReadContext,
    Record,
    compute_label_fraction,
    get_signature,
    is_filled,
    is_label,
    make_unique_names,
    normalize_name,
)
from cookoff.io.messages import MessageLog, TableFileError, format_quoted

#: The number of rows in which the header is searched.
HEAD_ROWS = 200
# More than a model accepts, since columns may be dropped.
_MAX_COLUMNS = 50_000
# Applies to group rows and to subheader rows separately.
_MAX_EXTRA_ROWS = 4
_DATA_SAMPLE_ROWS = 50
_MAX_UNIT_LENGTH = 3
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
# "<5" and "USD 5" are values, while "m2", "1/s", "in 1000" and "2015=100" are units.
_AMOUNT = re.compile(rf"(?i)^\W*(({CURRENCY_WORDS}) ?)?(\d(\d|[^\w=])*|inf(inity)?)$")
# The unit "thousands". Only the other cells of its row distinguish it from a value.
_THOUSANDS = re.compile(r"(1[ ,.]?|['’])000")
_UNIT_SYMBOL = re.compile("[$€£¥%°²³]")
# What statistical tables write for a suppressed or missing value, such as "(S)", "x" or "..".
_MISSING_FLAG = re.compile(r"\([A-Z]{1,2}\)|[xX]|[.:…*]+")
_YEAR = re.compile(r"(19|20)\d\d")


@dataclass(frozen=True)
class Header:
    #: One per column, as in the file: possibly empty or repeated.
    labels: list[str]
    #: `labels`, cleaned and unique.
    names: list[str]
    #: The rows that the header spans.
    records: list[Record]
    has_subheader: bool

    @property
    def last_line(self) -> int:
        """The line after which the data starts."""
        return self.records[-1].last_line if self.records else 0


def find_header(head: Sequence[Record], context: ReadContext) -> Header:
    """Return the header in `head`, using `--header-line` and the names that a model knows."""
    options = context.options
    rows = [row for row in head if row.line not in options.skip_lines and row.filled_count]
    if not rows:
        raise TableFileError("The file holds no table: its first lines are all empty.")
    if options.header_line == 0:
        width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
        labels = [f"column_{number}" for number in range(1, width + 1)]
        records: list[Record] = []
        has_subheader = False
    else:
        labels, records, has_subheader = _locate_header(rows, context)
    if len(labels) > _MAX_COLUMNS:
        raise TableFileError(
            f"The header has {len(labels):,} columns; at most {_MAX_COLUMNS:,} are read."
        )
    return Header(labels, make_unique_names(labels, context.log), records, has_subheader)


def _locate_header(
    rows: list[Record], context: ReadContext
) -> tuple[list[str], list[Record], bool]:
    """Return the fields `labels`, `records` and `has_subheader` of the header."""
    fitted, header_line = context.fitted, context.options.header_line
    known_keys = set(map(normalize_name, fitted.columns if fitted else ()))
    if header_line:
        rows = [row for row in rows if row.line >= header_line]
        if not rows or rows[0].line != header_line:
            raise TableFileError(f"--header-line {header_line} is empty or not in the file.")
    known_row = rows[0] if header_line else _find_row_with_known_names(rows, known_keys)
    index = rows.index(known_row or _infer_name_row(rows))
    expects_data = bool(known_row and fitted and not fitted.expects_subheader)
    last = index + _count_subheader_rows(rows[index], rows[index + 1 :], expects_data)
    while not known_row and index < last and _is_title(*rows[index : index + 3]):
        index += 1
    first, name_row = index - _count_group_rows(rows[: index + 1]), rows[index]
    labels = _merge_header_rows(rows[first : last + 1], name_row)
    if not known_keys <= set(map(normalize_name, labels)):
        # The header of the training file may have been the name row alone.
        labels = max(labels, name_row.cells, key=lambda cells: _count_known(cells, known_keys))
    if labels == name_row.cells:
        first = index
    context.log.add_lines("Skipped above the header", range(1, rows[first].line))
    if first < last:
        span = f"{rows[first].line} to {rows[last].last_line}"
        context.log.add(f"Read lines {span} as the header, with the names in line {name_row.line}")
    return labels, rows[first : last + 1], index < last


def _count_known(labels: Sequence[str], known_keys: set[str]) -> int:
    names = make_unique_names(labels, MessageLog())
    return len(known_keys.intersection(map(normalize_name, names)))


def _find_row_with_known_names(rows: Sequence[Record], known_keys: set[str]) -> Record | None:
    for row in rows if known_keys else ():
        if len(known_keys.intersection(map(normalize_name, row.cells))) > len(known_keys) / 2:
            return row
    return None


def _infer_name_row(rows: Sequence[Record]) -> Record:
    """Return the first row that spans the table. Titles and export metadata are narrower."""
    filled_counts_by_column = Counter(
        index for row in rows for index, cell in enumerate(row.cells) if is_filled(cell)
    )
    # Only columns that many rows fill count, so that one overlong row is not taken for the header.
    width = sum(count >= max(2, len(rows) / 10) for count in filled_counts_by_column.values())
    counts = [row.filled_count for row in rows]
    index = next(index for index, count in enumerate(counts) if count >= min(width, max(counts)))
    # A header with unnamed columns is narrower than its data, so this row may be data.
    cells = rows[index].cells
    has_values = compute_label_fraction(cells) < 1 and not _is_numeric_sequence(cells)
    for earlier in reversed(range(index)):
        cells = rows[earlier].cells
        has_unnamed_index = not is_filled(cells[0]) and counts[earlier] == width - 1
        is_wide = counts[earlier] >= max(2, width / 2) and len(cells) >= width - 1
        if (has_unnamed_index and not _is_data_row(cells)) or (
            has_values and is_wide and compute_label_fraction(cells) == 1
        ):
            index = earlier
            break
    for row in rows[: index + 1]:
        if row.filled_count > width / 2 and _is_data_row(row.cells):
            example = format_quoted(_find_numbers(row.cells)[0])
            raise TableFileError(
                f"Line {row.line} holds numbers such as {example} where column names were "
                "expected; name the header's line with --header-line, or give --header-line 0 if "
                "the file has none."
            )
    return rows[index]


def _find_numbers(cells: Sequence[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if _NUMBER.fullmatch(cell)]


def _is_numeric_sequence(cells: Sequence[str]) -> bool:
    """Return whether the numbers in a row are monotonic, like years, positions or wavelengths."""
    numbers = [float(cell.replace(",", ".")) for cell in _find_numbers(cells)]
    steps = [after - before for before, after in pairwise(numbers)]
    if not steps:
        return any(1900 <= number <= 2100 for number in numbers)
    is_monotonic = min(steps) > 0 or max(steps) < 0
    are_years = min(numbers) >= 1900 and max(numbers) <= 2100
    return is_monotonic and (are_years or len(steps) > 8 or (numbers[0] == 0 and set(steps) == {1}))


def _is_data_row(cells: Sequence[str]) -> bool:
    is_numeric = len(_find_numbers(cells)) > sum(map(is_filled, cells)) / 2
    return is_numeric and not _is_numeric_sequence(cells)


def _is_title(row: Record, second: Record, third: Record) -> bool:
    """Return whether `row`, though as wide as the table, is a title above the name row `second`."""
    is_constant = len(set(filter(is_filled, row.cells))) == 1
    is_separated = second.line - row.last_line > third.line - second.last_line
    return (is_constant or is_separated) and second.filled_count >= row.filled_count


def _count_group_rows(rows: Sequence[Record]) -> int:
    """Count the rows directly above the last of `rows` that may name groups of its columns."""
    pairs = reversed(list(pairwise(rows[-_MAX_EXTRA_ROWS - 1 :])))
    is_attached = (
        upper.last_line + 1 == lower.line
        and len(upper.cells) == len(lower.cells)
        and any(map(is_filled, upper.cells[1:]))
        for upper, lower in pairs
    )
    return sum(takewhile(bool, is_attached))


def _count_subheader_rows(name_row: Record, rows: Sequence[Record], expects_data: bool) -> int:
    """Count the first of `rows` that have words where the data has numbers or dates.

    With `expects_data`, one word without a unit symbol is not enough: it may mark a missing value.
    """
    if len(name_row.cells) < 2:
        return 0
    # The name of a group, such as "Sales", is repeated or merged. Years may name its columns.
    name_counts = Counter(name_row.cells)
    group_mask = [name_counts[cell] > 1 or not is_filled(cell) for cell in name_row.cells]

    def has_no_values(row: Record) -> bool:
        numbers = _find_numbers(row.cells)
        are_years = len(numbers) > 1 and any(group_mask[1:]) and all(map(_YEAR.fullmatch, numbers))
        are_units = all(map(_THOUSANDS.fullmatch, numbers)) and not _find_numbers(row.cells[:1])
        return are_units or are_years

    candidates = list(takewhile(has_no_values, rows[: min(_MAX_EXTRA_ROWS, len(rows) - 1)]))
    if not candidates:
        return 0
    header_cells = [row.cells for row in (name_row, *candidates)]
    sample_rows = rows[len(candidates) :][:_DATA_SAMPLE_ROWS]
    sample = [row.cells for row in sample_rows if row.cells not in header_cells]
    columns = [
        {row[index].strip() for row in sample if index < len(row) and is_filled(row[index])}
        for index in range(len(group_mask))
    ]
    is_subheader = (_is_subheader(row, columns, group_mask, expects_data) for row in candidates)
    return sum(takewhile(bool, is_subheader))


def _is_subheader(
    row: Record, columns: Sequence[Collection[str]], group_mask: list[bool], expects_data: bool
) -> bool:
    """Compare `row` with `columns`, the distinct cells of a sample of the data."""
    is_missing = ParseOptions().is_missing
    words, may_be_data = set(), expects_data and not _UNIT_SYMBOL.search("".join(row.cells))
    cells = map(str.strip, row.cells)
    for cell, column, is_grouped in zip(cells, columns, group_mask, strict=False):
        if is_missing(cell) or not is_filled(cell) or _THOUSANDS.fullmatch(cell):
            continue
        if cell in column:
            return False
        values = [other for other in column if not is_label(other)]
        if len(values) <= sum(not is_missing(other) for other in column) / 2:  # A text column.
            may_be_data |= not is_grouped and cell[0] not in "(["
        elif _YEAR.fullmatch(cell):
            if any(map(_YEAR.fullmatch, values)):
                return False
            words.add(cell)
        elif get_signature(cell) in map(get_signature, values) or (
            _AMOUNT.search(cell) and not is_grouped
        ):
            return False
        else:
            words.add(cell)
            may_be_data |= len(cell) > _MAX_UNIT_LENGTH and cell.isalpha() and not is_grouped
    # pandas and pivot tables put the name of the first column in a separate row.
    if not (expects_data or any(map(is_filled, row.cells[1:]))):
        is_index_name = group_mask[0] and any(group_mask[1:]) and get_signature(row.cells[0]) == "a"
        return bool(words) or is_index_name
    # "Ann,(S),(D)" and "Ann,absent,absent" are data, but "name,kg,cm" is not.
    if may_be_data and all(map(_MISSING_FLAG.fullmatch, words)):
        return False
    return len(words) > may_be_data


def _merge_header_rows(rows: Sequence[Record], name_row: Record) -> list[str]:
    """Return the cells of `name_row`, the empty and repeated ones extended from the other rows."""
    if len(rows) == 1:
        return name_row.cells
    width = len(name_row.cells)
    grid = [
        [cell.strip() if is_filled(cell) else "" for cell in (row.cells + [""] * width)[:width]]
        for row in rows
    ]
    # A merged cell is saved in its first column, and spans the columns that have a cell below.
    for depth, cells in enumerate(grid):
        for index in range(1, width):
            is_same_group = all(upper[index] == upper[index - 1] for upper in grid[:depth])
            has_children = any(lower[index] and lower[index - 1] for lower in grid[depth + 1 :])
            if not cells[index] and is_same_group and has_children:
                cells[index] = cells[index - 1]
    name_cells = grid[rows.index(name_row)]
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(name_cells):
        indices_by_name.setdefault(name, []).append(index)
    labels = list(name_row.cells)
    for name, indices in indices_by_name.items():
        if len(indices) > 1 or not name:
            distinguishing_rows = [
                cells
                for cells in grid
                if cells is name_cells or not name or len({cells[i] for i in indices}) > 1
            ]
            for index in indices:
                labels[index] = " ".join(filter(None, (row[index] for row in distinguishing_rows)))
    return labels
