"""The errors and informational messages of the reader, safe to print. It imports no library."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

#: Includes the Unicode controls that reverse the direction of text.
CONTROL_CHARACTERS = "".join(
    map(chr, [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)])
)
_UNPRINTABLE = re.compile(f"[{CONTROL_CHARACTERS}\u2028\u2029\ud800-\udfff]")
_MAX_QUOTED_LENGTH = 60
_MAX_LIST_ITEMS = 5
_MAX_LOGGED_LINES = 100


class TableFileError(ValueError):
    """A table file cannot be read or written.

    The message is a single line without control characters. It lists every error that was found,
    each with its line number and the option that resolves it.

    Parameters
    ----------
    *faults : str
        The description of each error.

    Attributes
    ----------
    faults : tuple of str
        The description of each error, with control characters escaped.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import cookoff
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "sales.csv")
    ...     _ = path.write_text("city,price\\nBern,5\\nRome,6,7\\nOslo,8\\n")
    ...     try:
    ...         cookoff.read_table(path)
    ...     except cookoff.TableFileError as error:
    ...         print(error.faults[0].partition(";")[0])
    Line 3 has 3 cells where the header has 2: 'Rome,6,7'
    """

    def __init__(self, *faults: str) -> None:
        self.faults = tuple(map(escape_for_terminal, faults))
        numbered = [f"({number}) {message}" for number, message in enumerate(self.faults, 1)]
        summary = " ".join([f"The file has {len(faults):,} errors.", *numbered])
        super().__init__(self.faults[0] if len(faults) == 1 else summary)


def escape_for_terminal(text: object) -> str:
    """Return `text` on one line, with its control characters escaped, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def format_quoted(value: object) -> str:
    """Return a cell or a name in quotes, truncated if it is long."""
    text = str(value)
    return f"'{text}'" if len(text) <= _MAX_QUOTED_LENGTH else f"'{text[:_MAX_QUOTED_LENGTH]}...'"


def format_list(
    items: Sequence[object], total_count: int | None = None, max_items: int = _MAX_LIST_ITEMS
) -> str:
    """Return the first `max_items` of `items`, and how many of `total_count` are omitted."""
    shown = items[:max_items]
    omitted_count = (total_count or len(items)) - len(shown)
    return ", ".join(map(str, shown)) + (f" and {omitted_count:,} more" if omitted_count else "")


def format_names(names: Sequence[str]) -> str:
    """Return the first few of `names`, in quotes."""
    return format_list([format_quoted(name) for name in names])


class MessageLog:
    """Records each decision of the reader. Messages with the same topic are merged."""

    def __init__(self) -> None:
        self._items_by_topic: dict[str, dict[object, None]] = {}
        self._line_counts: Counter[str] = Counter()
        self._row_counts: Counter[str] = Counter()

    def add(self, topic: str, *items: object, row_count: int = 0) -> None:
        """Record `topic`, with the columns or values that it concerns. `row_count` accumulates."""
        self._row_counts[topic] += row_count
        self._items_by_topic.setdefault(topic, {}).update(dict.fromkeys(items))

    def add_lines(self, topic: str, line_numbers: Iterable[int]) -> None:
        """Record `topic` unless `line_numbers` is empty. Only the first lines are stored."""
        if numbers := list(line_numbers):
            is_full = self._line_counts[topic] > _MAX_LOGGED_LINES
            self.add(topic, *([] if is_full else numbers[:_MAX_LOGGED_LINES]))
            self._line_counts[topic] += len(numbers)

    def format_messages(self) -> list[str]:
        """Return one printable line per topic."""
        messages = []
        for topic, items in self._items_by_topic.items():
            line_count, row_count = self._line_counts[topic], self._row_counts[topic]
            label = {0: "", 1: "line "}.get(line_count, "lines ")
            details = f": {label}{format_list(list(items), line_count)}" if items else ""
            extent = f" in {row_count:,} row{'s' * (row_count > 1)}" if row_count else ""
            messages.append(escape_for_terminal(f"{topic}{extent}{details}."))
        return messages
