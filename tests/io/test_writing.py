import csv
import io
from datetime import date, datetime, time

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from cookoff.io.messages import TableFileError, escape_for_terminal
from cookoff.io.reading import read_batches, read_file, read_table
from cookoff.io.writing import write_batches

TABLE = pl.DataFrame(
    {
        "city": ["Zürich", 'a "b", c', None],
        "code": ["007", "12", "9007199254740993"],
        "day": [date(2020, 1, 2), None, date(1850, 1, 1)],
        "at": [datetime(2020, 1, 2, 3, 4, 5), datetime(2021, 1, 1), None],
        "clock": [time(3, 4), None, time(23)],
        "sold": [True, False, None],
        "n": [1, -2, 3],
        "prediction": [-1.5, 1e-12, None],
    }
)
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "-1|x!A1", "{=1}", "<r>&</r>"]


def write_and_read_csv(frame):
    write_batches([frame], stream := io.BytesIO())
    return list(csv.reader(io.StringIO(stream.getvalue().decode(), newline="")))


@pytest.mark.parametrize("suffix", [".csv", ".CSV", ".tsv", ".csv.gz", ".parquet", ".xlsx"])
def test_written_batches_are_read_as_one_table(tmp_path, suffix):
    write_batches([TABLE[:1], TABLE[:0], TABLE[1:]], path := tmp_path / f"out{suffix}")
    assert_frame_equal(read_table(path), TABLE)


def test_output_preserves_the_input_format(write_file, tmp_path):
    path = write_file("größe;day\n1.234,50;31/01/2020\n-2,0;NA\n")
    (batch,) = read_batches(path, read_file(path).format)
    predicted = batch.raw_frame.with_columns(prediction=-0.5)
    output_path = tmp_path / "out.csv"
    write_batches(
        [predicted], output_path, separator=batch.format.separator, decimal=batch.format.decimal
    )
    expected = "größe;day;prediction\n1.234,50;31/01/2020;-0,5\n-2,0;NA;-0,5\n"
    assert output_path.read_bytes() == expected.encode("utf-8-sig")


def test_formulas_stay_text_in_csv_and_numbers_stay_numbers():
    numbers = ["-5", "-1,5", "+3", "-1e-3", "-5%", "-$4.50", "-", "-3 kg"]
    rows = write_and_read_csv(pl.DataFrame({"=head": FORMULAS[:7] + numbers}))
    assert [cell for (cell,) in rows] == ["'" + f for f in ["=head", *FORMULAS[:7]]] + numbers


def test_formulas_stay_text_in_a_workbook(tmp_path):
    write_batches([pl.DataFrame({"=head": FORMULAS})], path := tmp_path / "out.xlsx")
    assert read_table(path).to_dict(as_series=False) == {"=head": [f.strip() for f in FORMULAS]}


@given(st.text(st.sampled_from('=+-@\t\r\n\x1b\x07\x9b\u202e a(",'), min_size=1))
def test_no_text_becomes_a_formula_or_an_escape_code(text):
    frame = pl.DataFrame({text: [text], "kind": pl.Series([text], dtype=pl.Categorical)})
    for cell in (cell for row in write_and_read_csv(frame) for cell in row):
        assert cell.replace("\n", "").replace("\t", "").isprintable()
        assert not cell.lstrip().startswith(tuple("=+-@")) or set(cell) <= set("-+ ,\t\na")
    assert escape_for_terminal(text).isprintable()


def test_escaping_preserves_printable_characters():
    assert escape_for_terminal("Zürich 東京 \x1b[31m\n") == "Zürich 東京 \\x1b[31m\\n"


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
def test_failure_preserves_the_existing_file(write_file, suffix):
    def iterate_frames():
        yield TABLE
        raise KeyboardInterrupt

    path = write_file("old", f"out{suffix}")
    with pytest.raises(KeyboardInterrupt):
        write_batches(iterate_frames(), path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


@pytest.mark.parametrize(
    ("frame", "name", "message"),
    [
        (pl.DataFrame({"n": pl.int_range(1_048_576, eager=True)}), "out.xlsx", "1,048,575 rows"),
        (pl.DataFrame({"text": ["x" * 40_000]}), "out.xlsx", "40,000 characters"),
        (TABLE, "out.xls", "end its name in"),
        (TABLE, "none/out.csv", "does not exist"),
    ],
)
def test_unwritable_table_raises(tmp_path, frame, name, message):
    with pytest.raises(TableFileError, match=message):
        write_batches([frame], tmp_path / name)
    assert not list(tmp_path.iterdir())
