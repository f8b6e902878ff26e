"""Read delimited text: detect the separator, split the records, and report ragged lines.

Polars parses a block if each of its lines provably gave one complete row. Any other block goes
through the `csv` module, which is slower but reports the line and the length of every record.
"""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import polars as pl

from cookoff.columns.parsing.numbers import are_float_literals
from cookoff.columns.parsing.parser import cast_to_string
from cookoff.io.cells import (
    RawTable,
    ReadContext,
    Record,
    compute_label_fraction,
    is_filled,
    match_names,
)
from cookoff.io.formats import FileFormat
from cookoff.io.header import HEAD_ROWS, find_header
from cookoff.io.messages import TableFileError, format_list, format_quoted
from cookoff.io.rows import SKIPPED_EMPTY_ROWS, remove_non_data
from cookoff.io.sources import MAX_ROW_BYTES, Source, make_decode_error, open_text

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\n|\r)|[^\r\n]+")
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=([ -~\t])"?\s*', re.IGNORECASE)
# The head of a wide table ends at this size, before `HEAD_ROWS`, but has at least this many rows.
_MAX_HEAD_BYTES = 200_000
_MIN_HEAD_ROWS = 30
# Enough to paste into --skip-lines. More ragged lines have another cause.
_MAX_LISTED_LINES = 20


def read_delimited(source: Source, context: ReadContext) -> tuple[FileFormat, Iterator[RawTable]]:
    """Return the format of a text file, without columns, and its batches."""
    text = open_text(source, context)
    parser = _BlockParser(text.blocks, context)
    header = parser.header

    def iterate_tables() -> Iterator[RawTable]:
        for table in [parser.parse_all()] if text.is_whole else parser.parse_blocks():
            table = remove_non_data(
                table, header, context, is_whole=text.is_whole, short_lines=parser.short_lines
            )
            yield parser.remove_ragged_lines(table)

    file_format = FileFormat(
        {},
        encoding=text.encoding,
        separator=parser.separator,
        expects_subheader=header.has_subheader,
    )
    return file_format, iterate_tables()


class _BlockParser:
    """Finds the separator and the header in the first block, and then parses each block."""

    def __init__(self, blocks: Iterator[bytes], context: ReadContext) -> None:
        self._context, options = context, context.options
        first_block = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        if len(first_block) < _MAX_HEAD_BYTES:  # An unterminated last line is a separate block.
            first_block += next(blocks, b"")
        header_line = options.header_line or 0
        encoded_head = _split_head(first_block, header_line)
        head = _decode_lines(b"".join(encoded_head), 1)
        self.separator = options.separator or _detect_separator(head[max(0, header_line - 1) :])
        records = list(_split_records(head, self.separator))
        if not records and head:
            raise _make_quote_error(1)
        self.header = header = find_header(records, context)
        for record in records:
            if record.line <= header.last_line and record.last_line > record.line:
                _check_quotes(head[record.line - 1 : record.last_line], self.separator, record.line)

        self._width = len(header.labels)
        # Trailing columns without a name may be absent from a row.
        self._min_width = max(i for i, label in enumerate(header.labels, 1) if is_filled(label))
        self._sample = [record.cells for record in records if record.line > header.last_line]
        self._next_line = header.last_line + 1
        header_bytes = sum(map(len, encoded_head[: header.last_line]))
        self._blocks = chain([first_block[header_bytes:]], blocks)
        #: By line number, the rows with too few and too many cells since `remove_ragged_lines`.
        self.short_lines: dict[int, list[str]] = {}
        self._long_lines: dict[int, list[str]] = {}

    def parse_all(self) -> RawTable:
        """Return all rows below the header."""
        # For prediction, the cells are copied to the output and must stay strings.
        float_columns = set() if self._context.fitted else self._select_float_columns()
        tables = list(self.parse_blocks(float_columns))
        columns = []
        for chunks in zip(*(table.columns for table in tables), strict=True):
            is_mixed = len({chunk.dtype == pl.String for chunk in chunks}) > 1
            columns.append(pl.concat(map(cast_to_string, chunks) if is_mixed else chunks))
        line_numbers = pl.concat(table.line_numbers for table in tables)
        return RawTable(self.header.names, columns, line_numbers, float_columns=float_columns)

    def parse_blocks(self, float_columns: Collection[str] = ()) -> Iterator[RawTable]:
        """Yield the rows of each block. `float_columns` are floats in the blocks that allow it."""
        remainder = b""
        for new_block in self._blocks:
            block, remainder = remainder + new_block, b""
            table = self._parse_with_polars(block, float_columns)
            if table is None and float_columns:
                table = self._parse_with_polars(block, ())
            if table is None:
                table, remainder = self._parse_with_csv(block)
            if len(remainder) > MAX_ROW_BYTES:
                break
            yield table
        if remainder:
            raise _make_quote_error(self._next_line)

    def _select_float_columns(self) -> set[str]:
        """Return the columns to parse directly as floats, which is twice as fast as via strings."""
        rows = [row for row in self._sample if len(row) == self._width]
        if len(rows) < _MIN_HEAD_ROWS - 1:
            return set()
        options, names = self._context.options, self.header.names
        string_columns = match_names([*options.categorical, *options.text, *options.drop], names)
        samples = zip(names, zip(*rows, strict=True), strict=True)
        float_columns = {name for name, sample in samples if are_float_literals(sample)}
        return float_columns.difference(string_columns.values())

    def _parse_with_polars(self, block: bytes, float_columns: Collection[str]) -> RawTable | None:
        """Return None unless each line of `block` is one row with the header's width."""
        separator, has_quotes = self.separator.encode(), b'"' in block
        if separator == b" " or self._width == 1 or (has_quotes and separator + b' "' in block):
            return None
        schema = {
            str(index): pl.Float64 if name in float_columns else pl.String
            for index, name in enumerate(self.header.names)
        }
        try:
            frame = pl.read_csv(block, has_header=False, separator=self.separator, schema=schema)
        except pl.exceptions.PolarsError:
            return None
        columns = frame.get_columns()
        if has_quotes and block.count(b"\n") + (not block.endswith(b"\n")) != frame.height:
            return None
        if columns[-1].has_nulls():  # Polars silently pads short rows with nulls.
            separator_count = frame.height * (self._width - 1)
            if has_quotes:
                in_cells = pl.col(pl.String).str.count_matches(self.separator, literal=True).sum()
                separator_count += sum(map(sum, frame.select(in_cells).rows()))
            if block.count(separator) != separator_count:
                return None
        line_numbers = pl.int_range(self._next_line, self._next_line + frame.height, eager=True)
        self._next_line += frame.height
        return RawTable(self.header.names, columns, line_numbers)

    def _parse_with_csv(self, block: bytes) -> tuple[RawTable, bytes]:
        """Return the complete records, and the bytes of a last one whose quote is still open."""
        first_line = self._next_line
        lines = _decode_lines(block, first_line)
        rows, line_numbers, empty_lines = [], [], []
        for record in _split_records(lines, self.separator, first_line):
            if record.last_line > record.line and self.separator != " ":
                record_lines = lines[record.line - first_line : record.last_line - first_line + 1]
                _check_quotes(record_lines, self.separator, record.line)
            self._next_line = record.last_line + 1
            cells = record.cells or [""]  # In a file of one column, this is a missing value.
            if len(cells) < self._width and not record.filled_count:
                empty_lines.append(record.line)
                continue
            rows.append(cells if len(cells) == self._width else self._pad_or_truncate(record))
            line_numbers.append(record.line)
        self._context.log.add_lines(SKIPPED_EMPTY_ROWS, empty_lines)
        transposed: Sequence[Sequence[str]] = list(zip(*rows, strict=True)) or [()] * self._width
        columns = [pl.Series("", [c or None for c in cells], pl.String) for cells in transposed]
        table = RawTable(self.header.names, columns, pl.Series(line_numbers, dtype=pl.Int64))
        return table, "".join(lines[self._next_line - first_line :]).encode()

    def _pad_or_truncate(self, record: Record) -> list[str]:
        """Return the cells of `record` in the header's width, and remember it if it is ragged."""
        cells, options = record.cells, self._context.options
        if record.line not in options.skip_lines:
            if any(map(is_filled, cells[self._width :])):
                self._long_lines[record.line] = cells
            elif len(cells) < self._min_width and not options.pad_rows:
                self.short_lines[record.line] = cells
        return (cells + [""] * self._width)[: self._width]

    def remove_ragged_lines(self, table: RawTable) -> RawTable:
        """Return `table` without its ragged rows, and with errors that list them.

        A short line that is no longer in `table`, such as a footnote, is not an error.
        """
        if not self._long_lines and not self.short_lines:
            return table
        is_short = table.line_numbers.is_in(list(self.short_lines))
        short_lines = {line: self.short_lines[line] for line in table.line_numbers.filter(is_short)}
        long_lines = self._long_lines
        self.short_lines, self._long_lines = {}, {}
        remedies = [
            (long_lines, f"put quotes around cells that hold {format_quoted(self.separator)}"),
            (short_lines, "give --pad-rows if the last cells are empty"),
        ]
        errors = [self._describe_ragged(lines, remedy) for lines, remedy in remedies if lines]
        return replace(table.drop_lines([*long_lines, *short_lines]), errors=errors)

    def _describe_ragged(self, cells_by_line: dict[int, list[str]], remedy: str) -> str:
        first, *others = cells_by_line
        cells, other_lines = cells_by_line[first], format_list(others, max_items=_MAX_LISTED_LINES)
        return (
            f"Line {first} has {len(cells)} cell{'s' * (len(cells) != 1)} where the header has "
            f"{self._width}: {format_quoted(self.separator.join(cells))}"
            + (f" (likewise line{'s' * (len(others) > 1)} {other_lines})" if others else "")
            + f"; {remedy}, or leave {'each' if others else 'it'} out with --skip-lines {first}."
        )


def _split_head(block: bytes, header_line: int) -> list[bytes]:
    """Return the lines of `block` in which to look for the separator and the header."""
    lines, size = [], 0
    for match in islice(_LINE.finditer(block), header_line + HEAD_ROWS):
        lines.append(match[0])
        size += len(match[0])
        if size > _MAX_HEAD_BYTES and len(lines) >= header_line + _MIN_HEAD_ROWS:
            break
    return lines


def _decode_lines(block: bytes, first_line: int) -> list[str]:
    try:
        return io.StringIO(block.decode(), newline=None).readlines()
    except UnicodeDecodeError as error:
        raise make_decode_error(error, "utf-8", first_line) from None


def _split_records(lines: Sequence[str], separator: str, first_line: int = 1) -> Iterator[Record]:
    """Parse newline-terminated `lines`. A last record whose quote is still open is omitted.

    A space as `separator` matches any run of spaces and tabs.
    """
    if separator == " ":
        lines = [line.replace("\t", " ").strip() + "\n" for line in lines]
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
    # The extra line is a sentinel: a record with an open quote consumes it.
    reader = csv.reader([*lines, "\n"], delimiter=separator, skipinitialspace=True)
    consumed_count = 0
    for cells in reader:
        if reader.line_num > len(lines):
            return
        yield Record(first_line + consumed_count, first_line + reader.line_num - 1, cells)
        consumed_count = reader.line_num


def _check_quotes(lines: Sequence[str], separator: str, first_line: int) -> None:
    """Raise `TableFileError` if a record spans `lines` only because of an unbalanced quote."""
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise _make_quote_error(first_line) from None


def _make_quote_error(line: int) -> TableFileError:
    return TableFileError(
        f'Line {line} opens a quote (") that is not closed at the end of its cell; fix that line.'
    )


def _detect_separator(lines: Sequence[str]) -> str:
    """Return the separator that best gives rows of equal length below a row of labels."""
    if lines and (match := _EXCEL_SEPARATOR_LINE.fullmatch(lines[0])):
        return match[1]
    # A tie goes to the character that is rarer inside cells.
    scores = {separator: _score_separator(lines, separator) for separator in "\t;|, "}
    best = max(scores, key=scores.__getitem__)
    if scores[best] > 0:
        return best
    # The file has one column, so the separator must not occur in it.
    return next((each for each in ",;\t" if not any(each in line for line in lines)), ",")


def _score_separator(lines: Sequence[str], separator: str) -> float:
    """Return a higher score for a more plausible `separator`, and 0 for an impossible one."""
    rows = [cells for *_, cells in _split_records(lines, separator) if "".join(cells).strip()]
    width_counts = Counter(len(row) for row in rows if len(row) > 1)
    if not width_counts:
        return 0
    width = max(width_counts, key=lambda width: (width_counts[width], width))
    title_count = next(index for index, row in enumerate(rows) if len(row) > width / 2)
    body = rows[title_count:]
    label_fraction = compute_label_fraction(body[0])
    regular_fraction = width_counts[width] / len(body)
    if title_count and (width_counts.total() < len(body) / 2 or width_counts.total() == 1):
        return 0
    if len(rows[0]) == 1 and label_fraction < {",": 0.01, " ": 1}.get(separator, 0):
        return 0  # One column of numbers with commas, or of dates with spaces.
    if separator == " ":
        has_numbers = any(compute_label_fraction(row) < 1 for row in body)
        if not has_numbers or regular_fraction < 0.8 or re.search("[,;|]", "".join(body[0])):
            return 0
    score = regular_fraction + label_fraction / 2
    return score - (0.1 if title_count else 0) - (0.05 if separator == " " else 0)
