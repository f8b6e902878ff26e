"""The grammar of dates, times of day and durations.

`parse_dates` applies it to a column with Polars, and `parse_datetime` to one cell without Polars.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from typing import cast

import polars as pl

DATE_ORDERS = ("dmy", "mdy", "ymd")
YEAR_LAST_ORDERS = ("dmy", "mdy")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_NAME = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)

_MONTH_NUMBERS = {name: f"{number:02}" for number, name in enumerate(MONTHS, 1)}
_TIME = (
    r"(?P<hour>[0-9]{1,2})[:.](?P<minute>[0-9]{2})"
    r"(?:[:.](?P<second>[0-9]{2})(?:[.,](?P<fraction>[0-9]{1,9}))?)?"
    r" ?(?:(?P<meridiem>[ap])\.?m\.?)?"
)
_DATETIME = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<first>[0-9]{{1,4}}|{MONTH_NAME})(?:st|nd|rd|th)?(?P<separator>[-/年]|\.? |\.)"
    rf"(?P<middle>[0-9]{{1,2}}|{MONTH_NAME})(?:st|nd|rd|th)?(?:[-/月]|[.,]? |\.)"
    r"(?P<last>[0-9]{1,4})日?"
    rf"(?:(?:t|,? +){_TIME} ?(?P<zone>z|utc|gmt|[-+][0-9]{{2}}(?::?[0-9]{{2}})?)?)?$"
)
_DATETIME_REGEX = re.compile(_DATETIME)
_DURATION = r"^([0-9]{1,4}):([0-9]{2})(?::([0-9]{2}(?:\.[0-9]+)?))?$"
# Each period, and the template of its first day. Unless a date is expected, they are codes.
_PERIODS = {
    r"^(\d{4})(\d\d)(\d\d)$": "$1-$2-$3",
    r"^(\d{4})(?:[-/]?(\d\d)|[-/ ]?M(\d\d?))$": "$1-$2$3-01",
    rf"(?i)^({MONTH_NAME})[-/ ](\d{{4}})$": "1 $1 $2",
} | {rf"^(\d{{4}})[-/ ]?Q{quarter}$": f"$1-{3 * quarter - 2}-01" for quarter in (1, 2, 3, 4)}
# POSIX reads 69 as 1969 and 68 as 2068.
_CENTURY_PIVOT = "69"
# So many distinct dates are sorted by chance in one table of 20,000.
_MIN_SORTED_DATES = 8
# Days of the month that are misread as years span up to 30 years. True years seldom span these.
_MIN_MISREAD_SPAN_DAYS = 24.5 * 365


def parse_times(cells: pl.Series) -> pl.Series:
    """Return each cell's time of day, or null."""
    groups = cells.str.to_lowercase().str.extract_groups(f"^{_TIME}$").struct.unnest()
    times = groups.select(_build_microseconds().mul(1000).cast(pl.Time)).to_series()
    # 18.00.00 is a time, but 18.00 is a number.
    is_number = cells.str.contains(r"^[0-9]+\.[0-9]+$").fill_null(True)
    return times.set(is_number, None)


def parse_durations(cells: pl.Series) -> pl.Series:
    """Return the seconds of each cell such as 25:10 or 100:05:30, or null."""
    hours, minutes, seconds = cells.str.extract_groups(_DURATION).struct.unnest().cast(pl.Float64)
    return hours * 3600 + minutes * 60 + seconds.fill_null(0)


def expand_periods(cells: pl.Series) -> pl.Series:
    """Replace cells such as 20240131, 2024-01, Jan 2024 and 2024-Q1 with their first day."""
    for pattern, template in _PERIODS.items():
        cells = cells.str.replace(pattern, template)
    return cells


def are_periods(cells: pl.Series) -> bool:
    """Return whether `expand_periods` makes a plausible date of every cell."""
    if not cells.str.contains("|".join(f"(?:{pattern})" for pattern in _PERIODS)).all():
        return False
    years = parse_dates(expand_periods(cells))[0]["ymd"].dt.year()
    if years.has_nulls() or not years.is_between(1800, 2199).all():
        return False
    # Within a single year, 202401 may be a week.
    return years.n_unique() > 1 or not cells.str.contains(r"^\d{6}$").all()


def parse_dates(cells: pl.Series, utc_offset: int = 0) -> tuple[dict[str, pl.Series], pl.Series]:
    """Return the timestamps by date order (null where invalid), and each cell's UTC offset.

    A leading four-digit year or a month name gives the same value in every order. If any cell has
    an offset, the timestamps are in UTC, and `utc_offset` (in seconds) applies to the other cells.
    """
    groups = cells.str.to_lowercase().str.extract_groups(_DATETIME).struct.unnest()
    first, middle, last = pl.col("first"), pl.col("middle"), pl.col("last")
    # 1.2.10 is a version and 1 2 10 a list, unless the year has four digits or fields are padded.
    is_short = pl.concat_str(first, middle, last).str.contains("^[0-9]{1,5}$")
    is_version = is_short & pl.col("separator").is_in([".", " "])
    hhmm = pl.col("zone").str.replace(":", "").str.pad_end(5, "0").cast(pl.Int64, strict=False)
    offset = (hhmm.sign() * (hhmm.abs() // 100 * 60 + hhmm.abs() % 100) * 60).fill_null(0)
    offset = pl.when(pl.col("zone").is_not_null()).then(offset)
    default_offset = utc_offset if groups["zone"].count() else 0
    microseconds = pl.when(pl.col("hour").is_null()).then(0).otherwise(_build_microseconds())
    fields = (
        groups.lazy()
        .select(
            dmy=_build_midnight(last, middle, first),
            mdy=_build_midnight(last, first, middle),
            ymd=_build_midnight(first, middle, last),
            known_order=pl.when(first.str.contains("^[0-9]{4}$"))
            .then(pl.lit("ymd"))
            .when(first.str.contains("^[a-z]"))
            .then(pl.lit("mdy"))
            .when(middle.str.contains("^[a-z]"))
            .then(pl.lit("dmy")),
            time=pl.when(~is_version)
            .then(microseconds - offset.fill_null(default_offset) * 1_000_000)
            .cast(pl.Duration("us")),
            has_time=pl.col("hour").is_not_null(),
            offset=offset,
        )
        .collect()
    )
    known_order = pl.col("known_order")
    known_day = pl.coalesce(pl.when(known_order == order).then(order) for order in DATE_ORDERS)
    timestamps = fields.select(
        (pl.when(known_order.is_null()).then(order).otherwise(known_day) + pl.col("time"))
        .dt.replace_time_zone("UTC" if fields["offset"].count() else None)
        .alias(order)
        for order in DATE_ORDERS
    )
    if not fields["has_time"].any():
        timestamps = timestamps.cast(pl.Date)
    return timestamps.to_dict(), fields["offset"]


def _build_midnight(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
    century = pl.when(year >= _CENTURY_PIVOT).then(pl.lit("19")).otherwise(pl.lit("20"))
    digit_count = year.str.len_bytes()
    year = pl.when(digit_count == 4).then(year).when(digit_count == 2).then(century + year)
    month = month.str.replace_many(_MONTH_NUMBERS).str.extract("^([0-9]+)")
    iso_date = pl.concat_str(year, month, day, separator="-")
    return iso_date.str.to_date("%Y-%m-%d", strict=False).cast(pl.Datetime("us"))


def _build_microseconds() -> pl.Expr:
    """Return the microseconds since midnight from the groups of `_TIME`, or null if invalid."""
    hour, minute = pl.col("hour").cast(pl.Int64), pl.col("minute").cast(pl.Int64)
    second = pl.col("second").cast(pl.Int64).fill_null(0)
    fraction = pl.col("fraction").str.pad_end(6, "0").str.slice(0, 6).cast(pl.Int64).fill_null(0)
    meridiem = pl.col("meridiem")
    max_hour = pl.when(meridiem.is_null()).then(23).otherwise(12)
    is_valid = (hour <= max_hour) & (minute < 60) & (second < 60)
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "p"))
    return pl.when(is_valid).then(((hour * 60 + minute) * 60 + second) * 1_000_000 + fraction)


def parse_datetime(cell: str, date_order: str | None) -> datetime | None:
    """Parse one date or period as `parse_dates` does, without Polars.

    Return None if `cell` is invalid or ambiguous in `date_order`, and if it has a two-digit year,
    a time zone, a 12-hour time or fractional seconds.
    """
    if (match := _DATETIME_REGEX.fullmatch(cell.lower())) is None:
        for pattern, template in _PERIODS.items():
            if period := re.fullmatch(pattern, cell):
                first_day = period.expand(template.replace("$", "\\"))
                match = _DATETIME_REGEX.fullmatch(first_day.lower())
                break
    if match is None or any(match.group("zone", "meridiem", "fraction")):
        return None
    if (day := build_date(match.group("first", "middle", "last"), date_order)) is None:
        return None
    hour, minute, second = (int(field or 0) for field in match.group("hour", "minute", "second"))
    try:
        return datetime.combine(day, time(hour, minute, second))
    except ValueError:
        return None


def build_date(fields: Sequence[str], date_order: str | None) -> date | None:
    """Return the date of one to three lowercase `fields`, or None if it is invalid or ambiguous.

    The year has four digits and is first or last. An absent month or day is 1.
    """
    is_year_first = len(fields[0]) == 4 and fields[0].isdigit()
    year, others = (fields[0], fields[1:]) if is_year_first else (fields[-1], fields[:-1])
    first, second, *_ = *others, "1", "1"
    if is_year_first or first.isalpha() or (date_order == "mdy" and second.isdigit()):
        month, day = first, second
    elif second.isalpha() or date_order == "dmy":
        day, month = first, second
    else:
        return None
    try:
        return date.fromisoformat(f"{year}-{_MONTH_NUMBERS.get(month[:3], month):0>2}-{day:0>2}")
    except ValueError:
        return None


def select_year_position(dates_by_order: Mapping[str, pl.Series]) -> Sequence[str]:
    """Return the plausible orders of dates such as 21.04.08: all, if the evidence is weak.

    `dates_by_order` holds a column in row order, parsed as "ymd" and in each other valid order.
    Days that are misread as years break the chronological order, and spread over decades.
    """
    days = {
        order: dates.cast(pl.Date).drop_nulls().unique(maintain_order=True)
        for order, dates in dates_by_order.items()
    }
    year_first = days.pop("ymd")
    is_first_sorted = _is_monotonic(year_first)
    is_last_sorted = any(map(_is_monotonic, days.values()))
    first_span, last_span = _count_span_days(year_first), min(map(_count_span_days, days.values()))
    if is_first_sorted and not is_last_sorted and len(year_first) >= _MIN_SORTED_DATES:
        return ("ymd",) if first_span < last_span else DATE_ORDERS
    # Monthly and annual dates have a fixed day, so misreading them shortens the span. A shorter
    # span therefore counts only against an implausible one, or where a day has several timestamps.
    has_timestamps = dates_by_order["ymd"].drop_nulls().n_unique() > len(year_first)
    is_last_shorter = last_span < first_span and (
        first_span > _MIN_MISREAD_SPAN_DAYS or has_timestamps
    )
    is_periodic = ((year_first.dt.day() == 1) | (year_first == year_first.dt.month_end())).all()
    if not is_periodic and (is_last_shorter or (is_last_sorted and not is_first_sorted)):
        return YEAR_LAST_ORDERS
    return DATE_ORDERS


def _is_monotonic(days: pl.Series) -> bool:
    return days.is_sorted() or days.is_sorted(descending=True)


def _count_span_days(days: pl.Series) -> int:
    numbers = days.to_physical()
    return cast(int, numbers.max() or 0) - cast(int, numbers.min() or 0)
