"""The parser for one date, which needs no Polars, agrees with the parser for a column."""

from datetime import date, datetime
from random import Random

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from cookoff.columns.parsing.dates import expand_periods, parse_dates, parse_datetime


def parse_as_column(cells, date_order="dmy"):
    dates_by_order, _ = parse_dates(expand_periods(pl.Series(cells)))
    return dates_by_order[date_order].cast(pl.Datetime).to_list()


@given(st.dates(date(1900, 1, 1), date(2100, 1, 1)))
def test_month_names_parse_equally_by_cell_and_by_column(day):
    cells = [day.strftime(each) for each in ("%b %d %Y", "%B %d, %Y", "%d %B %Y", "%d-%b-%Y")]
    expected = [datetime(day.year, day.month, day.day)] * len(cells)
    assert [parse_datetime(cell, None) for cell in cells] == parse_as_column(cells) == expected


@given(st.dates(date(1900, 1, 1), date(2100, 1, 1)))
def test_year_first_dates_and_periods_parse_equally_by_cell_and_by_column(day):
    formats = ["%Y/%m/%d", "%Y.%m.%d %H:%M", "%Y%m%d", "%Y-%m", "%YM%m", "%b %Y", "%Y-Q3"]
    cells = [day.strftime(each) for each in formats]
    expected = parse_as_column(cells)
    assert None not in expected
    assert [parse_datetime(cell, None) for cell in cells] == expected


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from(["dmy", "mdy"]))
def test_any_cell_is_deferred_or_parsed_as_in_a_column(seed, date_order):
    random = Random(seed)
    fields = ["2020", "1999", "3", "04", "12", "13th", "31", "003", "0", "Feb", "march"]
    times = ["", "", " 9:05", "T23.59.59", " 24:00", " 1:05 pm", " 10:00:00.5"]
    cells = [
        random.choice(["-", "/", ".", " ", ", "]).join(random.choices(fields, k=3))
        + random.choice(times)
        for _ in range(300)
    ]
    cells.append("13/12/2020" if date_order == "dmy" else "12/13/2020")
    parsed = {cell: value for cell in cells if (value := parse_datetime(cell, date_order))}
    assert list(parsed.values()) == parse_as_column(list(parsed), date_order)
