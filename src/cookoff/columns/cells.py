"""Convert and display a single value of a table, whichever type its container gave it."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

PADDING = " \t\r\n\0\x1a\xa0\u2009\u200b\u202f\u3000\ufeff"
_SPREADSHEET_ERRORS = "#N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC!"
_NULL_LITERALS = r"NA N/A n/a NaN nan NULL null <NA> \N ?"
#: Missing-value markers in a column of any kind.
MISSING_TEXT = ("", *_NULL_LITERALS.split(), *_SPREADSHEET_ERRORS.split())
# These are missing among numbers and dates, but may be categories among strings.
_MISSING_NUMBERS = ("n.a.", "none", "nat", "nil", "-nan", "-", "--", "–", "—", ".", "..", "***")
MISSING_WORDS = frozenset(word.lower() for word in (*MISSING_TEXT, *_MISSING_NUMBERS))
BOOLEAN_WORDS = {"true": 1.0, "false": 0.0}
EPOCH = datetime(1970, 1, 1)

_TIME_OF_DAY = re.compile(r"(\d\d):(\d\d)(?::(\d\d(?:\.\d+)?))?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def normalize_value(value: Any) -> str | bool | int | float | datetime | None:
    """Convert `value` to a built-in type. Durations and times of day become seconds."""
    value_type = type(value)
    if value_type is str or value_type is int or value_type is bool or value is None:
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if value_type.__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if isinstance(value, np.datetime64):
        return normalize_value(value.astype("datetime64[us]").item())
    if isinstance(value, np.timedelta64 | timedelta):
        return normalize_value(value / np.timedelta64(1, "s"))
    if isinstance(value, np.generic) and not isinstance(value, np.floating):
        return normalize_value(value.item())
    if isinstance(value, Real | Decimal):
        return normalize_value(float(value))
    if isinstance(value, datetime):
        return value
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day)
    if isinstance(value, time):
        return value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, complex):
        raise ValueError(f"Complex data not supported: found {value}.")
    if isinstance(value, dict | list | set | tuple | np.ndarray):
        raise TypeError(
            f"Found a {value_type.__name__} in a cell, where the argument must be a string, a "
            "number or a date. Split it into several columns, or drop the column."
        )
    return str(value)


def to_label(value: Any) -> str | None:
    """Return the category label of `value`. An empty string is missing, as in a CSV file."""
    value = normalize_value(value)
    if value is None or isinstance(value, str):
        return value or None
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def to_number(value: Any) -> float | None:
    """Return `value` as a float, NaN if it is missing, or None if it is not a number."""
    value = normalize_value(value)
    if value is None:
        return math.nan
    if isinstance(value, datetime):
        return None
    if not isinstance(value, str):
        return float(value)
    text = value.strip().lower()
    if text in MISSING_WORDS:
        return math.nan
    if text in BOOLEAN_WORDS:
        return BOOLEAN_WORDS[text]
    if match := _TIME_OF_DAY.fullmatch(text):
        return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3] or 0)
    try:
        return None if "_" in text else float(text)  # Python would parse "1_2" as 12.
    except ValueError:
        return None


def to_seconds(value: Any, zone: str | None, utc_offset: int = 0) -> float | None:
    """Return seconds since 1970 in the local time of `zone`, NaN if missing, or None if invalid.

    Strings must be ISO 8601. If `zone` is None, the local time of `value` is used unchanged. A
    naive `value` is assumed to be `utc_offset` seconds ahead of `zone`.
    """
    value = normalize_value(value)
    if value is None or (isinstance(value, str) and value.strip().lower() in MISSING_WORDS):
        return math.nan
    if isinstance(value, str):
        value = _parse_iso_date(value)
    if not isinstance(value, datetime):
        return None
    if zone and value.tzinfo:
        value, utc_offset = value.astimezone(UTC if zone == "UTC" else ZoneInfo(zone)), 0
    local_time = datetime.combine(value.date(), value.time())
    return (local_time - EPOCH) // timedelta(microseconds=1) / 1e6 - utc_offset


def _parse_iso_date(text: str) -> datetime | None:
    text = text.strip()
    try:
        return datetime.fromisoformat(text) if _ISO_DATE.match(text) else None
    except ValueError:
        return None


def normalize_text(text: str) -> str:
    """Strip padding and apply Unicode NFC, as the file readers do."""
    return unicodedata.normalize("NFC", text.strip(PADDING))


def compute_match_key(label: str) -> object:
    """Return a key that equivalent labels share: "007" and "7.0", or "Ab", "AB " and "ａｂ"."""
    text = " ".join(unicodedata.normalize("NFKC", label.strip(PADDING)).split())
    if text.isdecimal() and len(text) < 100:
        return int(text)
    number = to_number(text)
    if number is None:
        return _parse_iso_date(text) or text.casefold()
    if not math.isfinite(number):
        return text.casefold()
    # Single precision, because a float32 column formats 0.1 as 0.10000000149.
    return number if number.is_integer() else float(np.float32(number))


def quote_values(values: Iterable[Any], max_count: int = 8) -> str:
    """Join the first `max_count` of `values` for a message. `repr` escapes control characters."""
    values = list(values)
    shown = (repr(value[:80] if isinstance(value, str) else value) for value in values[:max_count])
    omitted_count = len(values) - max_count
    return ", ".join(shown) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_cell(value: Any) -> str:
    """Format `value` for display, without digit grouping, since it may be a year or a code."""
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds").removesuffix(" 00:00:00")
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:z.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:z.6g}"
    return "" if value is None or value != value else str(value)


def shorten_text(text: str, length: int) -> str:
    """Truncate `text` to `length` in the middle, since long names often differ only at the end."""
    if len(text) <= length:
        return text
    tail_length = (length - 3) // 3
    return f"{text[: length - 3 - tail_length]}...{text[-tail_length:]}"
