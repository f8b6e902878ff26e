import csv
import gzip
import io
import sys
from datetime import date

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from cookoff.io.formats import ReadOptions
from cookoff.io.messages import TableFileError
from cookoff.io.reading import read_file, read_table

CLEAN = """city,sold,rooms,price
Zürich,2020-01-31,3,1200.5
New York,2020-02-01,,80.25
Köln,2021-12-24,2,-3.75
"""
TABLE = pl.DataFrame(
    {
        "city": ["Zürich", "New York", "Köln"],
        "sold": [date(2020, 1, 31), date(2020, 2, 1), date(2021, 12, 24)],
        "rooms": [3, None, 2],
        "price": [1200.5, 80.25, -3.75],
    }
)
DIALECTS = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "pipes": CLEAN.replace(",", "|"),
    "padded": CLEAN.replace(",", " , "),
    "spaces": CLEAN.replace("New York", '"New York"').replace(",,", ",?,").replace(",", " \t "),
    "title": "Sales, by city\n\n" + CLEAN,
    "padded title": "Sales,,,\nExported,2024-01-01,,\n,,,\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\nNew", "\n\n  \nNew") + ",,,\n\n",
    "empty columns": CLEAN.replace(",", ";").replace("\n", ";;,,\n"),
    "separator after data": CLEAN.replace("5\n", "5,\n"),
    "header again": CLEAN.replace("Köln", "city,sold,rooms,price\nKöln"),
    "totals": CLEAN + "Total,,5,1277\n",
    "separate accents": CLEAN.replace("ü", "u\u0308"),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_every_dialect_gives_the_same_table(write_file, name):
    assert_frame_equal(read_table(write_file(DIALECTS[name])), TABLE)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("writer", ["write_csv", "write_parquet", "write_excel"])
def test_standard_input_accepts_every_file_type(monkeypatch, writer, is_compressed):
    getattr(TABLE, writer)(file := io.BytesIO())
    data = gzip.compress(file.getvalue()) if is_compressed else file.getvalue()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert_frame_equal(read_table("-"), TABLE)


def test_every_skipped_line_is_logged(write_file):
    table = read_file(
        write_file('Title\n\na,b,a,\nx,1,2,\n\n"y\nz",3,4,\na,b,a,\nw,5,7,\nTotal,9,13,\n')
    )
    assert table.line_numbers.to_list() == [4, 6, 9]
    assert table.messages[1:] == [
        "Skipped above the header: lines 1, 2.",
        "Renamed repeated columns: 'a' to 'a_2'.",
        "Skipped empty rows: line 5.",
        "Skipped the repeated header: line 8.",
        "Skipped totals or means of the other rows: line 10.",
        "Left out columns with no name and no values: no. 4.",
    ]


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        (",a,b\n0,x,1.5\n1,y,2.5\n", ["column_1", "a", "b"], 2),
        (",a\n0,1.5\n1,2.5\n", ["column_1", "a"], 2),
        ("a,,b\n1,5,2\n4,1,9\n", ["a", "column_2", "b"], 2),
        ("Output\nland,2019,2020\nx,5,4\ny,3,4\n", ["land", "2019", "2020"], 2),
        ("Sizes,,Money,\na,b,c,d\n1,2,3,4\n5,6,7,8\n", ["a", "b", "c", "d"], 2),
        ("0,1,2\n5,3,4\n", ["0", "1", "2"], 1),
        ("price\n1,5\n2,25\n", ["price"], 2),
        ("full name\nAda King\nBo\n", ["full name"], 2),
        ("^a$,*\n1,x\n2,y\n", ["^a$", "*"], 2),
        ("firm,sales\nShell,5\nBP,6\nTotal,7\n", ["firm", "sales"], 3),
        ('size,n\n5" pipe,1\n6" pipe,2\n', ["size", "n"], 2),
        ("a,b,c,d\n1,,,\n2,,,\n", ["a", "b", "c", "d"], 2),
        ("a;b, c\n1;2,5\n3;4,5\n", ["a", "b, c"], 2),
    ],
)
def test_data_is_not_mistaken_for_a_title_or_a_total(write_file, text, columns, rows):
    table = read_table(write_file(text))
    assert (table.columns, table.height) == (columns, rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("\n\n", "no table"),
        ("a,b\n", "no rows"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "Line 3 has 2 cells.*--pad-rows"),
        ('a,b,c\n"1,1",2,3\n4,5\n6,7,8\n', "Line 3 has 2 cells"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 has 3 cells.*--skip-lines 3"),
        ("a,b\n1,2\n3,4\n5,6,7", "Line 4 has 3 cells"),
        ('a,b\nx,1\n"y,2\nz,3\n', "Line 3 opens a quote"),
        ('a,b\nx,1\n"y,2\n"z",3\n', "Line 3 opens a quote"),
        ("5.1,3.5,x\n4.9,3.0,y\n", "Line 1.*--header-line 0"),
        (gzip.compress(CLEAN.encode())[:-12], "Cannot read"),
        (b"PAR1\x15 cut short", "Parquet"),
        (b"PK\x03\x04 cut short", "workbook"),
        (b"\xd0\xcf\x11\xe0 cut short", "workbook"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "Line 1 is not utf-8"),
    ],
)
def test_malformed_file_raises_with_its_cause(write_file, content, message):
    with pytest.raises(TableFileError, match=message):
        read_table(write_file(content))


def test_one_exception_lists_every_error(write_file):
    path = write_file("a,b,day\n1,2,03/04/2020\n1,2\n1,2,3,4\n\n5\n6,7,05/06/2020\n1,2,3,4,5\n")
    with pytest.raises(TableFileError, match="has 3 errors") as error_info:
        read_table(path)
    long, short, dates = error_info.value.faults
    assert long.startswith("Line 4 has 4 cells")
    assert "likewise line 8)" in long
    assert short.startswith("Line 3 has 2 cells")
    assert "likewise line 6)" in short
    assert "--date-order" in dates
    assert read_table(path, skip_lines=[3, 4, 6, 8], date_order="dmy").height == 2


def test_options_named_in_errors_resolve_them(write_file):
    assert read_table(write_file("a,b\n1,2\n3\n"), pad_rows=True).rows() == [(1, 2), (3, None)]
    assert read_table(write_file("a,b\n1,2\n3,4,5\n6,7\n"), skip_lines=[3]).rows() == [
        (1, 2),
        (6, 7),
    ]
    assert read_table(write_file("5,3\n4,2\n"), header_line=0).rows() == [(5, 3), (4, 2)]
    assert read_table(write_file("x,y\na,b\n1,2\n"), header_line=2).columns == ["a", "b"]
    assert read_table(write_file("a:b\n1:2\n"), separator=":").rows() == [(1, 2)]
    assert read_table(write_file("a\nØ\n".encode("cp865")), encoding="cp865").item() == "Ø"


def test_a_wrong_encoding_names_the_line(write_file):
    with pytest.raises(TableFileError, match=r"Line 2 is not utf-8.*--encoding"):
        read_table(write_file(CLEAN.encode("cp1252")), encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_large_file_is_read(write_file, encoding):
    text = "city,n\n" + "Bern,1\n" * 50_000 + "Zürich,2\n"
    assert read_table(write_file(text.encode(encoding)))["city"][-1] == "Zürich"


@pytest.mark.parametrize(
    "options", [{"decimal": ";"}, {"encoding": "zip"}, {"date_order": "x"}, {"separator": "ab"}]
)
def test_invalid_options_raise(options):
    with pytest.raises(TableFileError, match=next(iter(options)).replace("_", "-")):
        ReadOptions(**options)


def test_missing_and_oversized_files_raise(write_file, tmp_path, small_blocks, monkeypatch):
    with pytest.raises(TableFileError, match=r"Cannot read.*none\.csv"):
        read_table(tmp_path / "none.csv")
    monkeypatch.setattr("cookoff.io.sources.get_available_memory", lambda: 10_000)
    with pytest.raises(TableFileError, match="memory"):
        read_table(write_file(gzip.compress(b"a,b\n" + b"1,2\n" * 10_000)))


words = st.text('ab,;"\n é', max_size=8).map(lambda middle: f"x{middle}y")


@given(st.lists(st.tuples(words, st.integers(-99, 99), words), min_size=1), st.sampled_from(",;\t"))
def test_csv_module_output_round_trips(tmp_path, small_blocks, rows, separator):
    path = tmp_path / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("a", "b", "c"), *rows * 30])
    assert read_table(path).rows() == rows * 30


@given(st.text('ab1.,;"\n\r\t -/:%', max_size=40))
def test_any_text_gives_a_table_or_a_one_line_message(write_file, text):
    try:
        assert read_table(write_file(text)).height > 0
    except TableFileError as error:
        assert str(error).isprintable()


@pytest.mark.parametrize("merged", ["3.5 7", "3.5;7", "3.5.7", "3.5 -9"])
def test_padded_line_without_a_separator_raises(write_file, merged):
    lines = ["a,b,c,d", *(f"{k},{k}.5,{k % 7},{k * k}" for k in range(30))]
    lines[10] = f"9,{merged},81,"
    with pytest.raises(ValueError, match=r"Line 11, column 'b'.*two cells.*--skip-lines 11"):
        read_table(write_file("\n".join(lines)))
    lines[10] = f"9,{merged},2,81"
    with pytest.warns(UserWarning, match="invalid values"):
        assert read_table(write_file("\n".join(lines)))["b"].null_count() == 1


@pytest.mark.parametrize(
    ("row", "is_error"),
    [("2 bs,red,", False), ("2 - 5,,", False), ("2 5,red,", False), ("2 red,7,", True)],
)
def test_row_with_empty_last_cells_raises_only_if_a_value_fits_the_next_column(
    write_file, row, is_error
):
    lines = ["year,color,size", *(f"{2000 + k},red,{k % 7}" for k in range(30))]
    lines[10] = row
    if is_error:
        with pytest.raises(TableFileError, match=r"Line 11.*two cells"):
            read_table(write_file("\n".join(lines)))
    else:
        assert read_table(write_file("\n".join(lines))).height == 30
