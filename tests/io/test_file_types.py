import bz2
import gzip
import io
import lzma
import pickle
import zipfile
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from cookoff.io.formats import ReadOptions
from cookoff.io.messages import TableFileError
from cookoff.io.reading import read_batches, read_file, read_table

FRAME = pd.DataFrame({"a": [1, 2], "b": [3.5, 4.5]})


def write_to_bytes(write):
    write(file := io.BytesIO())
    return file.getvalue()


def make_zip(entries):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return file.getvalue()


UNSUPPORTED = [
    ("ARFF", "% a remark\n" * 500 + "\n@RELATION r\n@attribute a real\n@data\n1\n"),
    ("JSON", FRAME.to_json()),
    ("JSON", FRAME.to_json(orient="records", indent=2)),
    ("JSON", gzip.compress(FRAME.to_json(orient="records", lines=True).encode())),
    ("HTML", FRAME.to_html()),
    ("PDF", "%PDF-1.7\n"),
    ("Feather", write_to_bytes(FRAME.to_feather)),
    ("Stata", write_to_bytes(FRAME.to_stata)),
    ("Stata", write_to_bytes(lambda file: FRAME.to_stata(file, version=118))),
    ("pickle", pickle.dumps([1, 2])),
    ("bzip2", bz2.compress(b"a\n1\n")),
    ("xz", lzma.compress(b"a\n1\n")),
    ("zip archive of 'a.csv'", make_zip({"a.csv": "a\n1\n"})),
]


@pytest.mark.parametrize(
    ("file_type", "content"), UNSUPPORTED, ids=[file_type for file_type, _ in UNSUPPORTED]
)
def test_unsupported_file_type_is_named(write_file, file_type, content):
    with pytest.raises(TableFileError, match=f"is (an? )?(Python )?{file_type}"):
        read_table(write_file(content))


@pytest.mark.parametrize("name", ["[id]", "{x}", "% fat", "<5 years", "ORC", "X"])
def test_unusual_first_column_name_is_not_a_file_signature(write_file, name):
    assert read_table(write_file(f"{name},b\n1,2\n")).columns == [name, "b"]


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize(
    ("values", "last"),
    [
        (pd.period_range("1969-11", periods=2, freq="M"), date(1969, 12, 1)),
        (pd.period_range("2020Q2", periods=2, freq="Q"), date(2020, 7, 1)),
        (pd.interval_range(0, 2), "{'left': 1, 'right': 2}"),
        (pd.to_datetime(["2020-01-01 06:00+05:30"] * 2), datetime(2020, 1, 1, 0, 30, tzinfo=UTC)),
    ],
    ids=["months", "quarters", "intervals", "offset"],
)
def test_parquet_types_from_pandas_are_read(write_file, values, last, is_compressed):
    content = pd.DataFrame({"c": values}).to_parquet()
    path = write_file(content := gzip.compress(content) if is_compressed else content)
    assert read_table(path)["c"][-1] == last
    assert path.read_bytes() == content


def test_a_parquet_column_that_cannot_be_read_is_named_and_can_be_dropped(tmp_path):
    wide = pa.array([Decimal(1), Decimal(2)], pa.decimal256(60, 10))
    pq.write_table(pa.table({"wide": wide, "y": [3, 4]}), path := tmp_path / "a.parquet")
    with pytest.raises(TableFileError, match=r"^Column 'wide' cannot be read.*--drop 'wide'"):
        read_table(path)
    table = read_file(path, ReadOptions(drop=["wide"]))
    (batch,) = read_batches(path, table.format)
    assert table.frame.rows() == batch.frame.rows() == [(3,), (4,)]
    assert "'wide'" in batch.messages[0]


def make_workbook(*columns, style=None, value=0):
    """Each formula has the cached result `value`."""
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet, style = book.add_worksheet(), style and book.add_format({"num_format": style})
        for index, column in enumerate(columns):
            for row, cell in enumerate(column):
                extra = [value] if str(cell).startswith("=") else []
                sheet.write(row, index, cell, style, *extra)
    return file.getvalue()


@pytest.mark.parametrize("style", ["[h]:mm", "[h]:mm:ss", "[mm]:ss", "h:mm"])
@pytest.mark.parametrize("missing_cell", [None, "n/a"])
def test_durations_in_a_sheet_are_seconds(write_file, style, missing_cell):
    path = write_file(
        make_workbook(["took", 0.5, missing_cell, 1.25, 2], ["who", *"abcd"], style=style)
    )
    assert read_table(path)["took"].to_list() == [43_200, None, 108_000, 172_800]


@pytest.mark.parametrize("error", [b"#SPILL!", b"#CALC!", b"#DIV/0!"])
def test_error_cell_in_a_sheet_is_missing(write_file, error):
    book = zipfile.ZipFile(
        io.BytesIO(make_workbook(["a", 1, "=X", 3], ["b", 4, 5, 6], value="#REF!"))
    )
    entries = {name: book.read(name).replace(b"#REF!", error) for name in book.namelist()}
    assert read_table(write_file(make_zip(entries)))["a"].to_list() == [1, None, 3]


@pytest.mark.parametrize("value", [0, ""])
def test_uncalculated_formulas_raise(write_file, value):
    path = write_file(make_workbook(["a", 1, 2], ["twice", "=2*A2", "=2*A3"], value=value))
    with pytest.raises(TableFileError, match=r"'twice' \(from row 2\) have no calculated value"):
        read_table(path)
    assert read_table(path, drop=["twice"]).rows() == [(1,), (2,)]


def test_calculated_formulas_are_read(write_file):
    path = write_file(make_workbook(["a", 1, 2], ["b", "=7", "=8-1"], value=7))
    assert read_table(path)["b"].to_list() == [7, 7]


def test_uncalculated_total_is_detected_by_its_formula(write_file):
    table = read_file(
        write_file(make_workbook(["who", *"ab", "All"], ["n", 1.5, 2, "=SUM(B2:B3)"]))
    )
    assert table.frame.rows() == [("a", 1.5), ("b", 2)]
    assert table.messages == ["Skipped totals or means of the other rows: line 4."]
