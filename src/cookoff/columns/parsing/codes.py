"""Recognize codes: strings that identify something, and are neither numbers nor free text."""

import operator
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

#: Leading zeros, or more digits than a float holds: parsing would merge distinct cells.
NUMERIC_CODE_PATTERN = r"^(?:0[0-9]+|[0-9]{16,})$"
#: Codes of equal width between commas, such as 4411,4412.
CODE_LIST = re.compile(
    "|".join(f"[0-9]{{{width}}}(?:, ?[0-9]{{{width}}})+" for width in range(3, 11))
)
#: By position, where a string may have its serial number. Group 1 is the text before it.
SERIAL_PATTERNS = {
    position: re.compile(f"(?s)^({prefix})([0-9]+)")
    for position, prefix in (
        ("first", "[^0-9]*"),
        ("last", ".*[^0-9]|"),
        ("second", "[^0-9]*[0-9]+[^0-9]+"),
    )
}

_SEGMENT = re.compile(r"[A-Za-z0-9]+|[^\W\x00-\x7f]+")
_DIGIT = re.compile("[0-9]")
# Words such as "B12" or "7AA". Several in a cell are a list, not one code.
_ALPHANUMERIC_WORD = re.compile(r"(?:^|[\s|,;])(?=[^\s|,;]*[A-Za-z])[^\s|,;]*[0-9]")
_TOKEN = re.compile(r"[-+/=\w]+", re.ASCII)
# Below 1, because a segment of a hash may lack digits by chance, and then looks like a word.
_MIN_SAME_WORDS_FRACTION = 0.8
_MAX_MEAN_CODE_LENGTH = 256
# Postcodes and sizes repeat more often than this, even in a sample.
_MAX_SERIAL_DUPLICATE_FRACTION = 0.01
# The two parts of a decimal share one leading digit too often by chance.
_MIN_PREFIX_DIGITS = 2


def are_codes(cells: Sequence[str]) -> bool:
    """Return whether `cells` are serial codes or hashes, which differ only in numeric segments."""
    if sum(map(len, cells)) > _MAX_MEAN_CODE_LENGTH * len(cells):
        return False
    if sum(len(_ALPHANUMERIC_WORD.findall(cell)) > 1 for cell in cells) > len(cells) / 2:
        return False
    word_counts = Counter(
        tuple(segment for segment in _SEGMENT.findall(cell) if not _DIGIT.search(segment))
        for cell in cells
    )
    has_same_words = max(word_counts.values()) >= _MIN_SAME_WORDS_FRACTION * len(cells)
    return has_same_words or _are_random_keys(cells)


def _are_random_keys(cells: Sequence[str]) -> bool:
    """Random alphanumeric keys have a fixed length, but not always a digit."""
    has_digits = sum(bool(_DIGIT.search(cell)) for cell in cells) > len(cells) / 4
    return has_digits and len(set(map(len, cells))) == 1 and are_tokens(cells)


def are_tokens(cells: Sequence[str]) -> bool:
    """Return whether every cell consists of ASCII letters, digits and the characters -+/=_."""
    return all(map(_TOKEN.fullmatch, cells))


def find_serial_position(distinct_cells: Sequence[str]) -> str | None:
    """Return the key of `SERIAL_PATTERNS` at which nearly every cell has a unique number."""
    max_duplicate_count = _MAX_SERIAL_DUPLICATE_FRACTION * len(distinct_cells)
    for position, pattern in SERIAL_PATTERNS.items():
        numbers = set()
        for cell_count, cell in enumerate(distinct_cells, 1):
            if match := pattern.match(cell):
                numbers.add(match[2])
            if cell_count - len(numbers) > max_duplicate_count:
                break
        else:
            return position
    return None


def split_code_lists(cells: Sequence[str]) -> list[list[str]]:
    """Return the codes of each cell with a comma, if all such cells match `CODE_LIST`."""
    if not all(CODE_LIST.fullmatch(cell) for cell in cells if "," in cell):
        return []
    code_lists = [re.split(", ?", cell) for cell in cells if "," in cell]
    # With three digits, the comma may be a thousands separator.
    return code_lists if any(len(codes[0]) > 3 for codes in code_lists) else []


def are_code_lists(cells: Sequence[str]) -> bool:
    """Return whether `cells` prove that their commas separate codes, and not decimals.

    Either each listed code is also a cell, or each list ascends with a common prefix.
    """
    code_lists = split_code_lists(cells)
    if code_lists and {code for codes in code_lists for code in codes} <= set(cells):
        return True
    prefix_lengths = [
        sum(takewhile(bool, map(operator.eq, first, last, strict=True))) if first < last else 0
        for first, *_, last in code_lists
    ]
    return all(prefix_lengths) and sum(prefix_lengths) >= _MIN_PREFIX_DIGITS
