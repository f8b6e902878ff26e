"""Convert a column of any library to a Polars series, and that series to numbers or seconds.

A *normalized* series has an integer dtype, or Float64, Boolean, Datetime("us"), String, Categorical
or Enum (an ordered category).
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from cookoff.columns.cells import normalize_value, to_label, to_number, to_seconds
from cookoff.columns.parsing.fast_paths import get_iso_format
from cookoff.columns.parsing.formats import ParseFormat, ParseOptions, ParseResult
from cookoff.columns.parsing.parser import parse_column
from cookoff.columns.parsing.resolver import FormatResolver
from cookoff.columns.polars_pool import require_polars
from cookoff.columns.rows import sample_rows

DEFAULT_FORMAT = ParseFormat()
_NO_VALUES = pl.Series(dtype=pl.String)
_POLARS_ALTERNATIVE = "Or pass a list or a NumPy array."


def to_series(column: Any) -> pl.Series:
    """Normalize a list, a 1-D array, or a series of Polars, pandas or Arrow."""
    if isinstance(column, pl.Series):
        return _normalize_series(column)
    if isinstance(column, list):
        return _convert_list(column)
    if isinstance(column, np.ndarray):
        return _convert_array(column)
    is_pandas = hasattr(column, "iloc")
    if is_pandas and isinstance(column.dtype, np.dtype):
        return _convert_array(column.to_numpy())
    require_polars(f"Converting a {type(column).__name__}", _POLARS_ALTERNATIVE)
    return _convert_pandas_extension(column) if is_pandas else _convert_arrow(column)


def _normalize_series(series: pl.Series) -> pl.Series:
    dtype = series.dtype
    if dtype in (pl.Float64, pl.String, pl.Boolean, pl.Categorical, pl.Enum):
        return series
    if dtype.is_integer() and dtype not in (pl.Int128, pl.UInt128):
        return series
    require_polars(f"Converting a series of {dtype}", _POLARS_ALTERNATIVE)
    if dtype.is_numeric() or dtype == pl.Null:
        return series.cast(pl.Float64)
    if dtype in (pl.Date, pl.Datetime):
        return series.cast(pl.Datetime("us", getattr(dtype, "time_zone", None)))
    if dtype == pl.Duration:
        return pl.Series(series.dt.total_microseconds().to_numpy() / 1e6)
    if dtype == pl.Time:
        return pl.Series((series.to_physical() // 1000).to_numpy() / 1e6)
    return _convert_list(series.to_list())


def _convert_list(cells: list[Any]) -> pl.Series:
    types = set(map(type, cells)) - {type(None)}
    if not (types <= {str} or types <= {int, float}):
        cells = [cell if type(cell) is str else normalize_value(cell) for cell in cells]
        types = set(map(type, cells)) - {type(None)}
    if types == {str}:
        return pl.Series(cells, dtype=pl.String)
    if types == {bool}:
        return pl.Series(cells, dtype=pl.Boolean)
    if types == {int} and all(cell is None or abs(cell) < 2**63 for cell in cells):
        return pl.Series(cells, dtype=pl.Int64)
    if types <= {int, float}:
        return pl.Series(np.array(cells, dtype=np.float64))
    # This is lossless, since numbers and dates can be parsed from their labels.
    return pl.Series([to_label(cell) for cell in cells], dtype=pl.String)


def _convert_array(array: np.ndarray) -> pl.Series:
    kind = array.dtype.kind
    if np.ma.is_masked(array) or kind not in "biufMm":
        return _convert_list(array.tolist())
    if kind == "M":
        return pl.Series(array.astype("datetime64[us]"))
    if kind == "m":
        return pl.Series(array / np.timedelta64(1, "s"))
    dtype = np.float64 if kind == "f" else array.dtype.newbyteorder("=")
    return pl.Series(np.ascontiguousarray(array, dtype))


def _convert_pandas_extension(column: Any) -> pl.Series:
    """Convert a pandas series with an extension dtype. Polars would require PyArrow for it."""
    kind = column.dtype.kind
    if column.dtype.name == "category":
        labels = [to_label(category) for category in column.cat.categories]
        codes = column.cat.codes.to_numpy().astype(np.int64)  # -1, for missing, selects the None.
        series = pl.Series([*labels, None], dtype=pl.String).gather(codes)
        return _cast_to_enum(series, labels) if column.cat.ordered else series.cast(pl.Categorical)
    if kind in "iuf" and not column.hasnans:
        return _convert_array(np.asarray(column))
    if kind == "f":
        return _convert_array(column.to_numpy(dtype=float, na_value=np.nan))
    if kind in "iu":
        integers = pl.Series(column.to_numpy(dtype=kind + "8", na_value=0))
        return integers.scatter(np.flatnonzero(column.isna()), None)
    if getattr(column.dtype, "storage", None) == "pyarrow":
        return _convert_arrow(column.array)
    if kind != "M":
        return _convert_list(column.tolist())
    utc = _convert_array(column.dt.tz_convert(None).to_numpy()).dt.replace_time_zone("UTC")
    try:
        return utc.dt.convert_time_zone(str(column.dt.tz))
    except pl.exceptions.ComputeError:  # A fixed offset, which has no name.
        return utc


def _convert_arrow(column: Any) -> pl.Series:
    column = column.__arrow_array__() if hasattr(column, "__arrow_array__") else column
    arrow_type = getattr(column, "type", None)
    value_type: Any = column.type.value_type if hasattr(arrow_type, "index_type") else arrow_type
    if (getattr(value_type, "tz", None) or "").startswith(("+", "-")):
        # A fixed offset, for which Polars may have no time zone.
        utc = column.cast(value_type).cast(f"timestamp[{value_type.unit}]")
        return _normalize_series(pl.Series(utc)).dt.replace_time_zone("UTC")
    series = _normalize_series(pl.Series(column))
    if getattr(arrow_type, "ordered", False):  # Polars discards the order of a dictionary.
        array = column.combine_chunks() if hasattr(column, "combine_chunks") else column
        return _cast_to_enum(series.cast(pl.String), array.dictionary.to_pylist())
    return series


def _cast_to_enum(labels: pl.Series, order: Sequence[Any]) -> pl.Series:
    categories = dict.fromkeys(filter(None, map(to_label, order)))
    return labels.cast(pl.Enum(list(categories)), strict=False)


def is_text(series: pl.Series) -> bool:
    return series.dtype in (pl.String, pl.Categorical, pl.Enum)


def is_numeric(series: pl.Series) -> bool:
    return series.dtype.is_numeric() or series.dtype == pl.Boolean


def to_strings(series: pl.Series) -> pl.Series:
    """Cast to strings for a parser. 20240131.0 loses its ".0": pandas has no integer NaN."""
    if series.dtype.is_float():
        return series.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return series.cast(pl.String)


def sample_series(series: pl.Series, max_count: int) -> pl.Series:
    """Return up to `max_count` values, sampled by position with a fixed seed."""
    return series.gather(sample_rows(len(series), max_count)) if len(series) > max_count else series


def sample_strings(strings: pl.Series, max_count: int = 2000) -> list[str]:
    """Return up to `max_count` values, sampled by hash, so that the row order has no effect."""
    if len(strings) > max_count:
        strings = strings.gather(strings.hash().arg_sort().head(max_count))
    return strings.to_list()


def convert_remaining(
    converted: pl.Series, source: pl.Series, convert_cell: Callable[[Any], float | None]
) -> tuple[np.ndarray, pl.Series]:
    """Fill the nulls that a vectorized conversion of `source` left in `converted`.

    `convert_cell` is called once per distinct value. Return the numbers, and the values of
    `source` for which it returned None.
    """
    if converted.null_count() == source.null_count():
        return converted.to_numpy(), source.clear()
    indices = (converted.is_null() & source.is_not_null()).arg_true()
    cells = source.gather(indices)
    distinct = cells.unique()
    results = pl.Series([convert_cell(value) for value in distinct.to_list()], dtype=pl.Float64)
    filled = cells.replace_strict(distinct, results, return_dtype=pl.Float64)
    numbers = converted.cast(pl.Float64).to_numpy(writable=True)
    numbers[indices.to_numpy()] = filled.to_numpy()
    return numbers, cells.filter(filled.is_null())


def read_numbers(
    series: pl.Series, parse_format: ParseFormat | None = DEFAULT_FORMAT, *, any_unit: bool = False
) -> tuple[np.ndarray, pl.Series]:
    """Return the numbers in `series`, with NaN for missing values, and its invalid values.

    The array has any numeric dtype, and may be a view. If `parse_format` is None, strings are
    parsed by `to_number` alone.
    """
    invalid = _NO_VALUES
    if not is_numeric(series):
        text = series.cast(pl.String)
        series = text.cast(pl.Float64, strict=False)
        if parse_format is None:
            return convert_remaining(series, text, to_number)
        if parse_format.decimal == "," or series.null_count() > text.null_count():
            series, invalid = _parse_strings(text, "number", parse_format, any_unit=any_unit)
    numbers = (series.cast(pl.Float64) if series.has_nulls() else series).to_numpy()
    if parse_format and parse_format.na_numbers:
        numbers = np.where(np.isin(numbers, [*parse_format.na_numbers.values()]), np.nan, numbers)
    return numbers, invalid


def read_seconds(
    series: pl.Series, zone: str | None, parse_format: ParseFormat | None = DEFAULT_FORMAT
) -> tuple[np.ndarray, pl.Series]:
    """Return `to_seconds` of each value of `series`, and the values that are not dates.

    If `parse_format` is None, only ISO 8601 strings are parsed.
    """
    offset = parse_format.utc_offset if parse_format else 0
    if isinstance(series.dtype, pl.Datetime):
        if series.dtype.time_zone:
            series, offset = series.dt.convert_time_zone(zone) if zone else series, 0
            series = series.dt.replace_time_zone(None)
        return series.to_physical().to_numpy() / 1e6 - offset, _NO_VALUES
    text = to_strings(series)
    if parse_format and parse_format.na:
        text = text.replace(list(parse_format.na), None)
    iso_format = get_iso_format(text.drop_nulls()[0] if text.count() else "") or "%Y-%m-%d"
    microseconds = text.str.to_datetime(iso_format, time_unit="us", strict=False).to_physical()
    # Polars would accept "03-04-05" as a date in the year 3.
    microseconds = microseconds.set(~text.str.contains(r"^\d{4}-\d\d-\d\d").fill_null(True), None)
    converted = pl.Series(microseconds.to_numpy() / 1e6 - offset, nan_to_null=True)
    seconds, invalid = convert_remaining(converted, text, lambda x: to_seconds(x, zone, offset))
    if len(invalid) and parse_format:
        is_unparsed = text.is_in(invalid.implode()).fill_null(False).to_numpy()
        dates, invalid = _parse_strings(invalid, "date", parse_format)
        seconds[is_unparsed] = read_seconds(_normalize_series(dates), zone, parse_format)[0]
    return seconds, invalid


def _parse_strings(
    text: pl.Series, kind: str, fitted: ParseFormat, *, any_unit: bool = False
) -> tuple[pl.Series, pl.Series]:
    """Return the parsed and the invalid values. `fitted` applies unless `text` contradicts it."""
    options = ParseOptions(
        kind,
        unit=None if any_unit else fitted.unit,
        na=fitted.na,
        date_order=fitted.date_order,
        utc_offset=fitted.utc_offset,
    )
    result = parse_column(text, options)
    if (parse_format := FormatResolver().resolve_format(result, fitted)) is None:
        raise ValueError(describe_ambiguity(text, result))
    return result.get_values(parse_format), get_invalid_values(text, result)


def get_invalid_values(text: pl.Series, result: ParseResult) -> pl.Series:
    """Return the values of `text` that `result` could not parse."""
    return text.gather(result.invalid.rows) if result.invalid else _NO_VALUES


def describe_ambiguity(text: pl.Series, result: ParseResult) -> str:
    """Return why no single format can be chosen for `text`, and the remedy."""
    if result.invalid and result.has_mixed_formats:
        cause = f"{text[result.invalid.rows[0]][:80]!r} is not {result.invalid.expected}"
    else:
        row, values = result.find_ambiguous_row()
        choices = " or ".join(map(str, values.values()))
        cause = f"it is not certain whether {text[row][:80]!r} is {choices}"
    return f"{cause}. Convert the column to {result.kind}s first."
