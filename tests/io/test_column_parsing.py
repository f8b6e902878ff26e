from datetime import UTC, date, datetime, time, timedelta
from unittest import mock

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from cookoff import DataWarning
from cookoff.columns.schema import Schema
from cookoff.columns.table import read_target
from cookoff.io.formats import ReadOptions
from cookoff.io.messages import TableFileError
from cookoff.io.reading import read_batches, read_file, read_table


@pytest.fixture
def read_column(write_file):
    def read(cells, **options):
        return read_table(write_file(format_tsv(cells)), **options)["x"].to_list()

    return read


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "NA", "?", "-", "#DIV/0!", "NaN", "2"], [1, None, None, None, None, None, 2]),
        (["1,5", "1.234,25"], [1.5, 1234.25]),
        (["4411,4412", "17,5", "3"], [4411.4412, 17.5, 3.0]),
        (["4411,0375", "5210,9982"], [4411.0375, 5210.9982]),
        (["1,234.5", "1,234,567", "12,34,567"], [1234.5, 1234567.0, 1234567.0]),
        (["1\xa0234,5", "1'000"], [1234.5, 1000.0]),
        (["$1,200.50", "-$3", "($4.00)", "$-2", "5"], [1200.5, -3.0, -4.0, -2.0, 5.0]),
        (["12,5 €", "3 €"], [12.5, 3.0]),
        (["12.3%", "-7 %", "0"], [0.123, -0.07, 0.0]),
        (["−1.5", "2.5-", "１２"], [-1.5, -2.5, 12.0]),
        (["12 kg", "3 kg"], [12, 3]),
        (["1e3", ".5", "3504.", "inf"], [1000.0, 0.5, 3504.0, float("inf")]),
        (["$81,000", "$950", "***"], [81000, 950, None]),
        (["23:10", "25:00:30"], [83400.0, 90030.0]),
        (["1.234", "5"], [1.234, 5.0]),
        (["TRUE", "false", ""], [True, False, None]),
        (["31/01/2024", "1/2/2024"], [date(2024, 1, 31), date(2024, 2, 1)]),
        (["1/31/24", "1/2/99"], [date(2024, 1, 31), date(1999, 1, 2)]),
        (["31 Jan 2024", "March 1st, 2024"], [date(2024, 1, 31), date(2024, 3, 1)]),
        (["03-Apr-24", "2024/1/2"], [date(2024, 4, 3), date(2024, 1, 2)]),
        (["1/31/2024 12:05 AM", "2/1/2024"], [datetime(2024, 1, 31, 0, 5), datetime(2024, 2, 1)]),
        (["2024-01-31T10:00:00-01:30"], [datetime(2024, 1, 31, 11, 30, tzinfo=UTC)]),
        (["18.00.00", "09.30.15"], [time(18), time(9, 30, 15)]),
        (["1:05 pm", "23:59:01.5"], [time(13, 5), time(23, 59, 1, 500_000)]),
        (["None", " red ", "NA"], ["None", "red", None]),
    ],
)
def test_formats_are_parsed(read_column, cells, expected):
    actual = read_column(cells)
    assert actual == expected
    assert list(map(type, actual)) == list(map(type, expected))


@pytest.mark.parametrize(
    "cells",
    [
        ["10115"] * 300 + ["01067"],
        ["9007199254740993", "9007199254740992"],
        ["123456789012345678901234", "1"],
        ["12A", "13A", "14B"],
        ["1.2.10", "1.3.11", "2.1.12"],
        ["1", "2", "3", "4+"] * 5,
        ["1 Main", "2 High", "3 Low", "4 Mill"],
        ["true", "false", "maybe"],
        ["441", "4411,4412", "44111", "442,443"],
        [*map(str, range(4000, 5500)), "4411,5412"],
        ["4411,4412", "5221,5223"],
        ["*", "**", "***"],
        ["1", "2", "3"] * 30 + ["4+"] * 5,
    ],
)
def test_codes_and_categories_stay_strings(read_column, cells):
    assert read_column(cells) == cells


@pytest.mark.parametrize(
    ("separator", "cell", "other", "options", "expected"),
    [
        (";", "1350,2500", "7", {}, 1350.25),
        (";", "1523,4567", "7", {}, 1523.4567),
        (";", "1350,1500", "7", {}, 1350.15),
        ("\t", "1350,2500", "7,5", {}, 1350.25),
        ("\t", "1350,2500", "7", {"decimal": ","}, 1350.25),
        (";", "1350,2500", "7.5", {}, "1350,2500"),
        (";", "4411,4412", "7,5", {}, "4411,4412"),
        (";", "1200,3100", "7,5", {}, "1200,3100"),
        (",", "1350,2500", "7", {}, "1350,2500"),
    ],
)
def test_file_distinguishes_a_decimal_from_a_code_list(
    write_file, separator, cell, other, options, expected
):
    table = pl.DataFrame({"x": ["1200", cell, "980", "3100"], "other": other})
    assert (
        read_table(write_file(table.write_csv(separator=separator)), **options)["x"][1] == expected
    )


def test_a_decimal_or_code_list_without_evidence_needs_an_option(write_file):
    with pytest.raises(TableFileError, match=r"Line 3.*'1350,2500'.*--decimal.*--categorical"):
        read_table(write_file("x\tn\n1200\t1\n1350,2500\t5\n980\t2\n"))


@pytest.mark.parametrize(("other", "kind"), [("7,5", "number"), ("7", "category")])
def test_other_columns_of_a_frame_distinguish_a_decimal_from_a_code_list(other, kind):
    schema = Schema.infer({"x": ["1200", "1350,2500", "980"], "other": [other, "1", "2"]})
    assert schema.kinds["x"] == kind


INVALID_COLUMNS = [
    (["1.5"] * 300 + ["14.6 9"], r"Line 302, column 'x': '14\.6 9' is not a number"),
    (["1", "2", "2-3"], "Line 4.*'2-3'.*--na.*--numeric"),
    ([*map(str, range(30)), *["code 9"] * 200], r"Line 32.*'code 9' \(line 33\).* 194 more"),
    (["1.5", "2.5", "3,5"], "Line 4.*decimal point"),
    (["1 kg", "2 kg", "500 g"], "Line 4.*in kg"),
    (["10%", "20%", "5"], "Line 4.*in %"),
    (["2024-01-31", "2024-02-01", "2024-02-30"], "Line 4.*not a date"),
    (["2024-01-31", "2024-02-01", "week 9"], "Line 4.*not a date"),
    (["31/01/2024", "30/01/2024", "01/29/2024"], "Line 4.*day first"),
    (["1", "2", "\x1b[2J3"], r"\\x1b\[2J3"),
]
AS_TARGET = ReadOptions(targets=["X"])


def format_tsv(cells):
    return "key\tx\n" + "".join(f"k\t{cell}\n" for cell in cells)


@pytest.mark.parametrize(("cells", "message"), INVALID_COLUMNS)
def test_invalid_values_are_missing_in_a_feature_and_an_error_in_the_target(
    read_column, write_file, cells, message
):
    with pytest.warns(DataWarning, match=r"invalid values of 'x'.*\(line \d+\)"):
        values = read_column(cells)
    assert values[-1] is None
    assert not isinstance(values[0], str | None)
    with pytest.raises(TableFileError, match=message):
        read_file(write_file(format_tsv(cells)), AS_TARGET)


def test_numeric_option_reads_all_invalid_values_as_missing(write_file):
    path = write_file(format_tsv(["1", "ask", "2", "sold", "tba"]))
    with pytest.raises(TableFileError, match=r"Line 3.*'ask'.*'sold' \(line 5\)"):
        read_file(path, AS_TARGET)
    table = read_file(path, ReadOptions(targets=["x"], numeric=["x"]))
    assert table.frame["x"].to_list() == [1, None, 2, None, None]
    assert "'tba' (line 6)" in " ".join(table.messages)
    with pytest.raises(TableFileError, match="'k' is not a number"):
        read_table(path, numeric=["key"])


@pytest.mark.parametrize("marker", [":", "(S)", "...", "x", "Ask for price", "秘"])
@pytest.mark.parametrize("marker_count", [1, 3, 200])
def test_target_cells_without_a_digit_are_missing_and_counted(write_file, marker, marker_count):
    cells = ["1,5", "2,25", "-3", "NA", *[marker] * marker_count]
    expected = [1.5, 2.25, -3, *[None] * (1 + marker_count)]
    table = read_file(write_file(format_tsv(cells)), AS_TARGET)
    assert table.frame["x"].to_list() == expected
    assert f"missing in {marker_count} row{'s' * (marker_count > 1)}: '{marker}'." in " ".join(
        table.messages
    )
    with pytest.warns(DataWarning, match=f"missing in {marker_count} of {len(cells)} rows"):
        assert pl.Series(read_target(cells), nan_to_null=True).to_list() == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["low", "high"],
        ["low", "mid", "high"] * 20 + ["1", "2", "3"],
        ["true", "false", "maybe"],
        ["A1", "B2", "none of them"],
    ],
)
def test_target_of_class_labels_raises(write_file, cells):
    with pytest.raises(ValueError, match=r"must hold numbers|is not"):
        read_target(read_file(write_file(format_tsv(cells)), AS_TARGET).frame["x"])
    with pytest.raises(ValueError, match="must hold numbers"):
        read_target(cells)


def test_an_infinite_target_is_not_a_missing_marker():
    with pytest.raises(ValueError, match="infinity"):
        read_target(["1", "2", ":", "inf"])


def test_a_target_may_have_its_unit_attached(write_file):
    table = read_file(write_file(format_tsv(["5.3万円", "***", "12万円"])), AS_TARGET)
    assert table.frame["x"].to_list() == [5.3, None, 12]
    with pytest.raises(TableFileError, match=r"Line 4.*in 万円"):
        read_file(write_file(format_tsv(["5.3万円", "6万円", "1.2億円"])), AS_TARGET)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["5", "1,234"], "Line 3.*'1,234'.*--decimal"),
        (["01/01/2020", "03/04/2020"], "Line 3.*'03/04/2020'.*--date-order"),
        (["31/01/2024"] * 9 + ["01/29/2024"] * 4, "Line 11.*day first"),
    ],
)
def test_ambiguity_names_the_line_the_cell_and_the_option(read_column, cells, message):
    with pytest.raises(TableFileError, match=message):
        read_column(cells)


def test_one_exception_lists_the_errors_of_all_columns(write_file):
    path = write_file("a\tb\tx\n1,234\t03/04/2020\t1\n5\t01/01/2020\t2\n6\t01/01/2020\t3-4\n")
    with pytest.raises(TableFileError, match=r"'a'.*--decimal.*'b'.*--date-order.*'x': '3-4'"):
        read_file(path, AS_TARGET)


def test_later_file_may_have_many_invalid_values_only_if_the_training_file_had_any(write_file):
    def read_after_fit(training_cells, cells):
        fitted_format = read_file(
            write_file(format_tsv(training_cells)), ReadOptions(targets=["key"])
        ).format
        return next(read_batches(write_file(format_tsv(cells)), fitted_format)).frame["x"].to_list()

    assert read_after_fit(["1", "2"], ["3", "4", "ask"]) == [3, 4, None]
    assert read_after_fit(["1", "2", "tba"], ["ask"]) == [None]
    with pytest.raises(TableFileError, match="'ask' is not a number"):
        read_after_fit(["1", "2"], ["ask"])


def test_options_resolve_the_format(read_column):
    assert read_column(["1,234"], decimal=",") == [1.234]
    assert read_column(["1,234"], decimal=".") == [1234]
    assert read_column(["03/04/2020"], date_order="mdy") == [date(2020, 3, 4)]
    assert read_column(["20/03/04"], date_order="ymd") == [date(2020, 3, 4)]
    assert read_column(["-200,0", "1,5", "-200", "x"], na=[-200, "x"]) == [None, 1.5, None, None]
    assert read_column(["9999-12-31", "2020-01-01"], na="9999-12-31") == [None, date(2020, 1, 1)]
    assert read_column(["1.50"] * 40 + ["two"], categorical=["X"]) == ["1.50"] * 40 + ["two"]
    assert read_column(["007", "8"], numeric="x") == [7, 8]


def test_other_columns_resolve_the_format(write_file):
    text = "a;b;c;d\n1.234;0,5;03/04/2020;31/12/2020\n"
    assert read_table(write_file(text)).row(0)[:3] == (1234, 0.5, date(2020, 4, 3))
    with pytest.raises(TableFileError, match="--decimal"):
        read_table(write_file("a;b\n1.234;x\n"))


def test_a_dropped_column_causes_no_error_and_a_misspelt_one_does(write_file):
    path = write_file('bad,worse,y\n1,"1,234",1\n2,5,2\nx,6,3\n')
    assert read_table(path, drop=["bad", "worse"]).columns == ["y"]
    with pytest.raises(TableFileError, match="did you mean 'worse'"):
        read_table(path, drop=["wors"])


def test_missing_value_late_in_a_large_file_changes_no_other_value(read_column, small_blocks):
    expected = [index / 7 for index in range(1, 400)]
    assert read_column([*expected, "NA", 1e-9]) == [*expected, None, 1e-9]


@given(st.lists(st.integers(-(10**11), 10**11)), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_with_thousands_separators_round_trip(read_column, cents, separators):
    expected = [amount / 100 for amount in [1, *cents]]
    assert (
        read_column([f"{v:,.2f}".translate(str.maketrans(",.", separators)) for v in expected])
        == expected
    )


@given(
    st.lists(st.dates(date(1970, 1, 1), date(2060, 1, 1))),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%y", "%d.%m.%y", "%Y-%m-%d", "%d %B %Y", "%a, %b %d, %Y"]),
)
def test_formatted_dates_round_trip(read_column, days, date_format):
    days = [*days, date(1999, 12, 31)]
    assert read_column([day.strftime(date_format) for day in days]) == days


def test_parquet_keeps_its_types(tmp_path):
    path = tmp_path / "[a].parquet"
    table = pl.DataFrame({"code": ["1", "2"], "n": [-200, 5], "day": [date(2020, 1, 2), None]})
    table.write_parquet(path)
    assert_frame_equal(read_table(path), table)
    assert read_table(path, na=[-200], categorical=["day"]).row(0) == ("1", None, "2020-01-02")


def test_parquet_keeps_categorical_dtype_and_microsecond_durations(tmp_path):
    shop = pl.Series(["7", "12", "NA"], dtype=pl.Categorical)
    wait = [timedelta(microseconds=3), None, timedelta(days=1)]
    pl.DataFrame({"shop": shop, "wait": wait}).write_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    assert table["shop"].dtype == pl.Categorical
    assert table.rows() == [("7", 3e-6), ("12", None), (None, 86400)]


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 1, row)
    return path


def test_a_sheet_keeps_digits_codes_and_row_numbers(tmp_path, capfd):
    rows = [[], ["Title"], ["x", "code", "at", "none"], [1.23456789012e-7, "007", time(3, 4)]]
    rows += [["?", "12", time(5)], [1e-12, 5, time(6)]]
    table = read_file(write_workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=rows))
    assert table.frame.rows() == [
        (1.23456789012e-7, "007", time(3, 4), None),
        (None, "12", time(5), None),
        (1e-12, "5", time(6), None),
    ]
    assert table.line_numbers.to_list() == [4, 5, 6]
    assert capfd.readouterr().err == ""


def test_several_table_sheets_require_the_sheet_option(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", old=[["a", "b"], [1, 2]], new=[["a", "b"], [3, 4]])
    with pytest.raises(TableFileError, match=r"'old', 'new'.*--sheet"):
        read_table(path)
    assert read_table(path, sheet="new").rows() == read_table(path, sheet=2).rows() == [(3, 4)]
    with pytest.raises(TableFileError, match="not among"):
        read_table(path, sheet="other")


amounts = st.from_regex(r"\A-?[0-9]{1,3}([.,][0-9]{3})?([.,][0-9]{1,3})?\Z")


@pytest.mark.filterwarnings("ignore::cookoff.DataWarning")
@settings(max_examples=100)
@given(st.lists(amounts | st.just("NA"), min_size=1, max_size=3), st.sampled_from(["", "%", " €"]))
def test_fast_path_equals_the_general_parser(read_column, cells, unit):
    def read_or_get_error():
        try:
            return read_column([cell if cell == "NA" else cell + unit for cell in cells])
        except TableFileError as error:
            return str(error)

    fast_result = read_or_get_error()
    with mock.patch("cookoff.columns.parsing.parser.try_cast_column", return_value=None):
        assert read_or_get_error() == fast_result


def test_native_number_in_a_sheet_ignores_the_decimal_separator_of_other_columns(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", data=[["a", "b"], [1.234, "2,5"], ["?", "3,5"]])
    with pytest.raises(TableFileError, match="--decimal"):
        read_table(path)


def test_long_columns_are_typed_like_short_ones(write_file):
    table = read_table(write_file("a;b;c\n" + "1,5;31/01/2020;007\n" * 25_000))
    assert table.unique().rows() == [(1.5, date(2020, 1, 31), "007")]
