"""For prediction, the reader returns one row for each input row."""

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cookoff.columns.parsing.formats import ParseFormat
from cookoff.io.formats import ColumnFormat, FileFormat
from cookoff.io.reading import read_batches, read_file

HEADER = "city,area,rooms\n"
ROWS = "Leeds,30.5,1\nYork,41.25,2\nYork,55,2\nHull,72.5,4\n"


@pytest.fixture
def fitted_format(write_file):
    return read_file(write_file(HEADER + ROWS)).format


def read_rows(path, fitted_format):
    return pl.concat(batch.frame for batch in read_batches(path, fitted_format))


@pytest.mark.parametrize(
    "rows",
    [
        ROWS + "Bath,199.25,9\n",
        ROWS + "Total,199.25,9\n",
        ROWS + ",49.8125,2.25\n",
        "Bath,199.25,9\n" + ROWS,
        ROWS + "Sum,199.25,9\n" + "Ely,13.75,1\nRye,88.5,5\nSum,102.25,6\n",
        ROWS + ",,\n" + ROWS + ",,\n",
        ",,\n" + ROWS,
        ROWS + ",,\nBath,,\n",
        ROWS + "Newcastle upon Tyne,,\n",
        ",(S),(S)\n" + ROWS,
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_every_complete_row_is_kept(write_file, tmp_path, fitted_format, rows, suffix):
    path = write_file(HEADER + rows + "Leeds,1,1\n" * (suffix == "xlsx" and rows.endswith(",,\n")))
    expected = pl.read_csv(path, infer_schema=False)
    if suffix == "xlsx":
        expected.write_excel(path := tmp_path / "table.xlsx")
    assert read_rows(path, fitted_format)["city"].equals(expected["city"])


@pytest.mark.parametrize(
    "footer",
    ["\n\n", "Source: survey\n", "\nConfidential\n", ",,\nLegend,,\n:,not available,\n", HEADER],
)
def test_blank_lines_footers_and_repeated_headers_are_not_rows(write_file, fitted_format, footer):
    (batch,) = read_batches(write_file(HEADER + ROWS + footer), fitted_format)
    assert batch.line_numbers.to_list() == [2, 3, 4, 5]
    assert any(message.startswith("Skipped") for message in batch.messages)


def test_a_unit_row_is_not_a_row(write_file, fitted_format):
    assert read_rows(write_file(HEADER + ",m2,count\n" + ROWS), fitted_format).height == 4
    assert read_rows(write_file(HEADER + ",m²,-\n" + ROWS), fitted_format).height == 4
    path = write_file(HEADER + ",m2,\n" + ROWS)
    assert read_rows(path, read_file(path).format).height == 4


def test_a_total_is_predicted_but_not_scored(write_file, fitted_format):
    path = write_file(HEADER + ROWS + "Total,199.25,9\n")
    (batch,) = read_batches(path, fitted_format, optional=["rooms"])
    assert batch.frame.row(-1) == ("Total", 199.25, 9)
    assert batch.is_data.to_list() == [True] * 4 + [False]
    assert any("totals" in message and message.endswith("line 6.") for message in batch.messages)


def test_missing_markers_do_not_prevent_scoring(write_file, fitted_format):
    path = write_file(HEADER + ROWS + "Ely,20,:\n" * 3)
    (batch,) = read_batches(path, fitted_format, optional=["rooms"])
    assert batch.frame["rooms"].to_list() == [1, 2, 2, 4, None, None, None]


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(*[st.none() | st.sampled_from([1, 2, 3, 1250, 1251, 2501])] * 3), min_size=1
    ),
    st.integers(1, 3),
    st.sampled_from(["polars", "pandas"]),
)
def test_written_rows_are_read_back(write_file, rows, column_count, library):
    table = pl.DataFrame(rows, dict.fromkeys("abc", pl.Float64), orient="row")[:, :column_count]
    text = table.write_csv() if library == "polars" else table.to_pandas().to_csv(index=False)
    fitted_format = FileFormat(
        {name: ColumnFormat("number", ParseFormat(".")) for name in table.columns}
    )
    assert read_rows(write_file(text), fitted_format).equals(table)


def test_empty_rows_are_kept_in_batches(write_file, fitted_format, small_blocks):
    assert read_rows(write_file(HEADER + (ROWS + ",,\n\n") * 100), fitted_format).height == 500
