"""Dates and timestamps, encoded as calendar parts."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Annotated, Any, Literal, Self, get_args

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace

from cookoff.columns.cells import EPOCH, format_cell, to_label, to_seconds
from cookoff.columns.kinds.base import ColumnEncoder, Exclusion, Feature, TrainingColumn
from cookoff.columns.kinds.number import ParsedEncoder, summarize_values
from cookoff.columns.parsing.fast_paths import parse_date_cell
from cookoff.columns.series import DEFAULT_FORMAT, read_seconds, sample_series

DatePart = Literal["epoch", "month", "day", "weekday", "day_of_year", "hour"]

_DATE_PARTS: tuple[DatePart, ...] = get_args(DatePart)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_CYCLE_DAYS = {"month": 365, "day_of_year": 365, "day": 28}
_SECONDS_PER_DAY = 86_400
_SAMPLE_ROWS = 20_000


class DateEncoder(ParsedEncoder, frozen=True):
    """`low`, `high` and the part "epoch" are seconds since 1970 in the local time of `zone`."""

    type_name = "date"
    parsed_kind = "date"

    parts: Annotated[tuple[DatePart, ...], msgspec.Meta(min_length=1)]
    zone: str | None

    @classmethod
    def infer_encoder(cls, column: TrainingColumn) -> ColumnEncoder | Exclusion | None:
        return cls.fit(column) if column.values.dtype == pl.Datetime else None

    @classmethod
    def fit(cls, column: TrainingColumn) -> ColumnEncoder | Exclusion:
        zone = getattr(column.values.dtype, "time_zone", None)
        seconds = read_seconds(column.values, zone)[0]
        if isinstance(summary := summarize_values(seconds), Exclusion):
            return summary
        sample = sample_series(pl.Series(seconds).drop_nans(), _SAMPLE_ROWS).to_numpy()
        parts = tuple(
            part
            for part, values in zip(_DATE_PARTS, compute_date_parts(sample), strict=True)
            if part == "epoch" or values.min() < values.max()
        )
        return cls(column.name, *summary, column.has_invalid, column.format, parts, zone)

    def make_ordinal(self, series: pl.Series) -> Self:
        return replace(self, parts=("epoch",))  # The other parts are cyclic.

    def select_features(self, *, has_time: bool, learns_tokens: bool) -> Self:
        """Drop a part whose cycle is incomplete: it would model the trend, and then wrap around."""
        if not has_time:
            return self
        days = (self.high - self.low) / _SECONDS_PER_DAY
        return replace(self, parts=tuple(p for p in self.parts if days >= _CYCLE_DAYS.get(p, 0)))

    @property
    def features(self) -> list[Feature]:
        features = make_date_features(self.column, self.parts, allows_missing=self.has_missing)
        return [f._replace(low=self.low, high=self.high) if f.is_timestamp else f for f in features]

    def transform(self, series: pl.Series) -> list[np.ndarray]:
        return compute_date_parts(self._read(series, warns=True), self.parts)

    def transform_cell(self, value: Any) -> Sequence[float] | None:
        parse_format = self.format or DEFAULT_FORMAT
        if isinstance(value, str) and value in parse_format.na:
            value = None
        if (seconds := to_seconds(value, self.zone, parse_format.utc_offset)) is None:
            text = to_label(value) or ""
            if text in parse_format.na or (date := parse_date_cell(text, parse_format)) is None:
                return None
            return self.transform_cell(date)
        return [part[0] for part in compute_date_parts(np.array([seconds]), self.parts)]

    def parse(self, series: pl.Series) -> pl.Series:
        microseconds = pl.Series(self._read(series, warns=False), nan_to_null=True) * 1e6
        return microseconds.round().cast(pl.Int64).cast(pl.Datetime("us"))

    def describe(self) -> str:
        first, last = (format_cell(EPOCH + timedelta(0, end)) for end in (self.low, self.high))
        parts = ", ".join(part.replace("epoch", "time").replace("_", " ") for part in self.parts)
        return f"{first} to {last}; used as {parts}"

    @property
    def is_valid(self) -> bool:
        try:
            pl.Series([0], dtype=pl.Datetime("us", self.zone))
        except pl.exceptions.PolarsError:  # An unknown time zone.
            return False
        return super().is_valid and len(set(self.parts)) == len(self.parts)

    def _convert(self, series: pl.Series) -> tuple[np.ndarray, pl.Series]:
        return read_seconds(series, self.zone, self.format)


def make_date_features(column: str, parts: Sequence[str], *, allows_missing: bool) -> list[Feature]:
    return [
        Feature(
            f"{column} ({part})",
            column,
            allows_missing=allows_missing,
            labels=_WEEKDAYS if part == "weekday" else (),
            is_timestamp=part == "epoch",
        )
        for part in parts
    ]


def compute_date_parts(seconds: np.ndarray, parts: Sequence[str] = _DATE_PARTS) -> list[np.ndarray]:
    """Return one array for each of `parts`. Monday is weekday 0, and the hour is fractional."""
    is_missing = np.isnan(seconds)
    days = np.floor(np.where(is_missing, 0, seconds) / _SECONDS_PER_DAY).astype(np.int64)
    # Calendar arithmetic is slow, so a long column looks each day up in a table.
    first, last = days.min(), days.max()
    uses_table = last - first + 1 < len(days)
    dates = (np.arange(first, last + 1) if uses_table else days).view("datetime64[D]")
    lookup = days - first if uses_table else slice(None)
    calendar_parts: dict[str, Callable[[], np.ndarray]] = {
        "month": lambda: dates.astype("datetime64[M]").view(np.int64) % 12 + 1,
        "day": lambda: (dates - dates.astype("datetime64[M]")).view(np.int64) + 1,
        "weekday": lambda: (dates.view(np.int64) + 3) % 7,
        "day_of_year": lambda: (dates - dates.astype("datetime64[Y]")).view(np.int64) + 1,
    }
    values = []
    for part in parts:
        if part in calendar_parts:
            values.append(calendar_parts[part]().astype(np.float32)[lookup])
            values[-1][is_missing] = np.nan
        else:
            values.append(
                seconds if part == "epoch" else (seconds - days * _SECONDS_PER_DAY) / 3600
            )
    return values
