"""Two-digit years, and dates inside strings, are resolved from evidence or reported."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff import DataWarning, TableFileError, read_table
from cookoff.columns.schema import Schema
from cookoff.io.reading import read_batches, read_file


def write_dates(path, dates, date_format):
    path.write_text("day,n\n" + "".join(f"{day.strftime(date_format)},1\n" for day in dates))
    return path


def make_dates(start, count, step_days=1):
    return [start + timedelta(step_days * index) for index in range(count)]


@pytest.mark.parametrize(
    "date_format", ["%y.%m.%d", "%y/%m/%d", "%y-%m-%d", "%d.%m.%y", "%d-%m-%y"]
)
@pytest.mark.parametrize("arrange", [list, lambda dates: dates[::-1], lambda dates: dates * 3])
def test_chronological_rows_resolve_a_two_digit_year(tmp_path, date_format, arrange):
    dates = arrange(make_dates(date(2021, 4, 8), 300))
    table = read_file(write_dates(tmp_path / "a.csv", dates, date_format))
    assert table.frame["day"].to_list() == dates
    new_dates = [date(2019, 12, 31), date(2020, 12, 31)]
    (batch,) = read_batches(write_dates(tmp_path / "b.csv", new_dates, date_format), table.format)
    assert batch.frame["day"].to_list() == new_dates


@given(
    st.dates(date(2013, 1, 1), date(2024, 1, 1)),
    st.integers(20, 200),
    st.sampled_from([1, 7, 10]),
    st.sampled_from(["%y.%m.%d", "%d.%m.%y"]),
    st.sampled_from(["chronological", "shuffled", "alphabetical"]),
)
def test_two_digit_year_is_correct_or_raises(tmp_path, start, count, step_days, date_format, order):
    dates = make_dates(start, count, step_days)
    if order == "shuffled":
        np.random.default_rng(0).shuffle(dates)
    elif order == "alphabetical":
        dates.sort(key=lambda day: day.strftime(date_format))
    path = write_dates(tmp_path / "a.csv", dates, date_format)
    try:
        table = read_table(path, encoding="utf-8")
    except TableFileError as error:
        assert "--date-order" in str(error)
        table = read_table(
            path, encoding="utf-8", date_order="ymd" if "y" in date_format[:2] else "dmy"
        )
    assert table["day"].to_list() == dates


@pytest.mark.parametrize(
    ("dates", "date_format"),
    [
        ([date(year, month, 1) for month in range(1, 13) for year in (2021, 2022)], "%y.%m.%d"),
        ([date(year, 12, 31) for year in range(2010, 2024)], "%d.%m.%y"),
        ([date(2021, 4, 8)], "%y.%m.%d"),
        ([date(2020, month, 15) for month in range(1, 13)], "%y.%m.%d"),
        ([date(year, month, 15) for year in (2022, 2023) for month in (1, 5, 9)], "%y.%m.%d"),
        ([date(year, 4, 15) for year in range(2018, 2025)], "%y.%m.%d"),
        ([date(2018 + index * 3 % 7, 1 + index * 5 % 12, 25) for index in range(50)], "%y.%m.%d"),
        (
            [date(2013 + index * 5 % 12, 1 + index % 11, 20 + index % 5) for index in range(50)],
            "%y.%m.%d",
        ),
    ],
)
def test_periodic_and_single_dates_need_the_option(tmp_path, dates, date_format):
    with pytest.raises(TableFileError, match="--date-order"):
        read_table(write_dates(tmp_path / "a.csv", dates, date_format))


def test_a_shuffled_year_and_a_week_of_timestamps_have_the_year_last(tmp_path):
    dates = make_dates(date(2024, 1, 1), 120, 3)
    np.random.default_rng(0).shuffle(dates)
    timestamps = [datetime(2024, 3, day, hour) for day in range(13, 20) for hour in (6, 18)]
    for values, date_format in ((dates, "%d.%m.%y"), (timestamps, "%d.%m.%y %H:%M")):
        table = read_table(write_dates(tmp_path / "a.csv", values, date_format))
        assert table["day"].to_list() == values


SALES = [f"sold {month}/{day}/2023" for month in range(1, 13) for day in range(1, 13)]


def encode_month(schema, cell):
    index = [feature.name for feature in schema.features].index("sale (month)")
    return schema.encode([{"sale": cell, "due": None}])[0, index]


def test_ambiguous_embedded_date_stays_text_with_a_warning():
    schema = Schema.infer({"sale": SALES * 3})
    assert (schema.kinds, schema.embedded) == ({"sale": "category"}, {})
    assert "'sale' stays text, since it is not certain whether '1/2/2023'" in schema.warnings[0]


@pytest.mark.parametrize(
    ("proof", "order", "month"), [("1/20/2023", "mdy", 3), ("20/1/2023", "dmy", 4)]
)
def test_a_date_in_a_string_follows_its_column_then_the_option_then_other_columns(
    proof, order, month
):
    opposite = {"sale": "dmy" if order == "mdy" else "mdy"}
    # The one cell that proves the order is unlikely to be in a sample.
    many_sales = [f"{sale} for ${price}" for sale in SALES for price in range(100, 160)]
    proven = Schema.infer({"sale": [*many_sales, f"sold {proof} for $100"]}, None, opposite)
    assert encode_month(proven, "sold 3/4/2023 for $100") == month
    table = pl.DataFrame({"sale": SALES, "due": proof})
    assert encode_month(Schema.infer(table), "sold 3/4/2023") == month
    assert encode_month(Schema.infer(table, None, opposite), "sold 3/4/2023") == 7 - month


def test_strings_with_both_date_orders_stay_text():
    cells = [
        f"sold {a}/{b}/2023" for day in range(13, 29) for a, b in [(day, 1), (2, day), (3, day)]
    ]
    schema = Schema.infer({"sale": cells * 3})
    assert (schema.kinds, schema.embedded) == ({"sale": "category"}, {})
    assert "written like the others (month first)" in schema.warnings[0]


def test_an_ambiguous_date_is_missing_if_training_showed_no_order():
    schema = Schema.infer({"sale": [f"sold {day}" for day in make_dates(date(2023, 1, 1), 60, 5)]})
    assert encode_month(schema, "sold 3/20/2023") == 3
    with pytest.warns(DataWarning, match="day first or month first"):
        assert np.isnan(encode_month(schema, "sold 3/4/2023"))
