"""What the steps of the reader share: the untyped table, the context, and tests on cells."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import polars as pl

from cookoff.columns.cells import PADDING, normalize_text
from cookoff.io.formats import FileFormat, ReadOptions
from cookoff.io.messages import MessageLog, TableFileError, format_names, format_quoted

#: Saving a file again with another separator leaves runs of the old one in its cells.
BLANK_CHARACTERS = PADDING + ",;"
_NUMERIC_PREFIX = re.compile(r"\W*\d")


@dataclass(frozen=True)
class ReadContext:
    """The inputs of one read, and its log."""

    options: ReadOptions
    #: The format of the training file, when reading for prediction.
    fitted: FileFormat | None
    log: MessageLog = field(default_factory=MessageLog)

    def select_required(self, names: Sequence[str]) -> set[str]:
        """Return the columns whose errors count: those that are not dropped, or a model uses."""
        if self.fitted:
            return set(match_names(self.fitted.columns, names).values())
        return set(names) - set(match_names(self.options.drop, names).values())


class Record(NamedTuple):
    """The cells of one row, and the lines of the file that it spans."""

    line: int
    last_line: int
    cells: list[str]

    @property
    def filled_count(self) -> int:
        return sum(map(is_filled, self.cells))


@dataclass(frozen=True)
class RawTable:
    """Columns as the file stores them: strings, or typed if the file has types."""

    names: list[str]
    columns: list[pl.Series]
    #: The line on which each row starts, from 1.
    line_numbers: pl.Series
    #: What messages call that number: "Line" in a text file, and otherwise "Row".
    line_label: str = "Line"
    #: The columns that the CSV parser read as floats, where it could.
    float_columns: Collection[str] = ()
    #: Summary rows, footnotes and empty rows that are kept for prediction.
    non_data_lines: Sequence[int] = ()
    #: The empty rows among `non_data_lines`.
    empty_lines: Sequence[int] = ()
    #: Errors so far. They are raised together with those of the columns.
    errors: Sequence[str] = ()

    @property
    def is_data(self) -> pl.Series:
        return ~self.line_numbers.is_in(self.non_data_lines)

    def drop_lines(self, line_numbers: Collection[int]) -> RawTable:
        """Return the table without the rows that start on `line_numbers`."""
        if not line_numbers:
            return self
        keep_mask = ~self.line_numbers.is_in(list(line_numbers))
        columns = [column.filter(keep_mask) for column in self.columns]
        return replace(self, columns=columns, line_numbers=self.line_numbers.filter(keep_mask))

    def get_lines(self, rows: Sequence[int]) -> list[int]:
        """Return the line numbers of the row indices `rows`."""
        return self.line_numbers.gather(list(rows)).to_list()


def is_filled(cell: str) -> bool:
    return bool(cell.strip(BLANK_CHARACTERS))


def is_blank(column: pl.Series) -> pl.Series:
    """Return the mask of the cells that are null or not `is_filled`."""
    if column.dtype != pl.String:
        return column.is_null()
    return (column.str.strip_chars(BLANK_CHARACTERS) == "").fill_null(True)


def is_label(cell: str) -> bool:
    """Return whether `cell` looks like a name, rather than a number or a date."""
    return not _NUMERIC_PREFIX.match(cell)


def compute_label_fraction(cells: Sequence[str]) -> float:
    """Return the fraction of the non-empty cells that are labels."""
    non_empty = [cell for cell in cells if cell.strip()]
    return sum(map(is_label, non_empty)) / max(1, len(non_empty))


def get_signature(cell: str) -> str:
    """Return the character classes of `cell`: "a-0" for both "AB-12" and "c-7"."""
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", cell))


def clean_name(name: str) -> str:
    """Return a header cell on one line, without padding, in Unicode normal form NFC."""
    return re.sub(r"[\t\r\n\xa0]+", " ", normalize_text(name))


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case or spacing."""
    return " ".join(clean_name(name).casefold().split())


def make_unique_names(labels: Sequence[str], log: MessageLog) -> list[str]:
    """Return a unique, clean column name for each header cell."""
    names = [clean_name(label) if is_filled(label) else "" for label in labels]
    used_names, counts = set(names), Counter[str]()
    for index, name in enumerate(names):
        counts[name] += 1
        if name and counts[name] == 1:
            continue
        new_name = f"{name}_{counts[name]}" if name else f"column_{index + 1}"
        while new_name in used_names:
            new_name += "_"
        used_names.add(new_name)
        names[index] = new_name
        if name:
            change = f"{format_quoted(name)} to {format_quoted(new_name)}"
            log.add("Renamed repeated columns", change)
    return names


def match_names(requested: Collection[str], names: Sequence[str]) -> dict[str, str]:
    """Map each of `requested` to itself in `names`, or else to the only name with the same key.

    The key is `normalize_name`. A name without a match is omitted.
    """
    name_set, requested_set = set(names), set(requested)
    names_by_key: dict[str, list[str]] = {}
    for name in names:
        if name not in requested_set:
            names_by_key.setdefault(normalize_name(name), []).append(name)
    matches = {}
    for name in requested:
        if name in name_set:
            matches[name] = name
        elif len(candidates := names_by_key.pop(normalize_name(name), [])) == 1:
            matches[name] = candidates[0]
    return matches


def find_column(name: str, names: Sequence[str], option: str) -> str:
    """Return the match of `name`, the value of `option`, or raise `TableFileError`."""
    if matches := match_names([name], names):
        return matches[name]
    if similar := difflib.get_close_matches(name, names, n=1):
        hint = f"did you mean {format_quoted(similar[0])}?"
    else:
        hint = f"it has {format_names(names)}."
    raise TableFileError(
        f"{option} names {format_quoted(name)}, but the file has no such column; {hint}"
    )
