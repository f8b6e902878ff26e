import gzip
import json
import subprocess
import sys
from datetime import date, datetime

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from cookoff.io.formats import FileFormat, ReadOptions
from cookoff.io.messages import TableFileError
from cookoff.io.reading import read_batches, read_file

TRAINING_CSV = "code;size;day;share;y\n007;1,5;31/01/2020;5%;1\n012;-200;01/02/2020;7%;2\n"


@pytest.fixture
def fitted_format(write_file):
    file_format = read_file(write_file(TRAINING_CSV), ReadOptions(na=[-200])).format
    restored = FileFormat.from_json(json.loads(json.dumps(file_format.to_json())))
    assert restored == file_format
    return restored


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("code;size;day;share\n12;1,234;03/04/2020;1%", ("12", 1.234, date(2020, 4, 3), 0.01)),
        ("code;size;day;share\n12;1.234;03/04/2020;1%", ("12", 1234.0, date(2020, 4, 3), 0.01)),
        ("code,size,day,share\n12,1.234,2020-04-03,0.01", ("12", 1.234, date(2020, 4, 3), 0.01)),
        ("code;size;day;share\n12;1.234;12/31/2020;0.5", ("12", 1.234, date(2020, 12, 31), 0.5)),
        ("Share;DAY;size ;code\n;;-200;1", ("1", None, None, None)),
    ],
)
def test_one_row_is_parsed_in_the_fitted_format(write_file, fitted_format, text, row):
    (batch,) = read_batches(write_file(text), fitted_format, optional=["y"])
    assert batch.frame.rows() == [row]
    assert batch.frame.dtypes == [pl.String, pl.Float64, pl.Date, pl.Float64]


def test_only_used_columns_can_fail(write_file, fitted_format):
    path = write_file("size;day;y\n1;soon;unknown\n")
    (batch,) = read_batches(path, fitted_format.select(["size", "y"]), optional=["y"])
    assert batch.frame.columns == ["size"]
    assert batch.raw_frame.rows() == [("1", "soon", "unknown")]
    with pytest.raises(TableFileError, match=r"Line 2.*'soon' is not a date"):
        list(read_batches(path, fitted_format.select(["day"])))
    with pytest.raises(TableFileError, match="needs the columns 'code', 'share'"):
        list(read_batches(path, fitted_format))


def test_header_only_file_gives_an_empty_batch(write_file, fitted_format):
    (batch,) = read_batches(write_file("code;size;day;share;y\n"), fitted_format)
    assert batch.frame.shape == batch.raw_frame.shape == (0, 5)


@pytest.mark.parametrize("writer", ["write_parquet", "write_excel"])
def test_typed_files_are_cast_to_the_fitted_kinds(tmp_path, fitted_format, writer):
    new = pl.DataFrame({"code": [12.0], "size": [-200], "day": ["03/04/2020"], "share": [0.5]})
    getattr(new, writer)(tmp_path / "new.xlsx")
    (batch,) = read_batches(tmp_path / "new.xlsx", fitted_format, optional=["y"])
    assert batch.frame.rows() == [("12", None, date(2020, 4, 3), 0.5)]


def test_short_file_uses_the_fitted_legacy_encoding(write_file):
    fitted_format = read_file(
        write_file("a\nñ\n".encode("cp1252")), ReadOptions(encoding="windows-1252")
    ).format
    for encoding in ("cp1252", "utf-8"):
        (batch,) = read_batches(write_file("a\nã\n".encode(encoding)), fitted_format)
        assert batch.frame.item() == "ã"


@pytest.mark.parametrize("kind", ["csv", "gzip", "utf-16", "parquet"])
def test_concatenated_batches_equal_the_whole_file(write_file, small_blocks, monkeypatch, kind):
    monkeypatch.setattr("cookoff.io.parquet._BATCH_CELLS", 200)
    table = pl.DataFrame(
        [
            (f"line\n{n}" if n % 50 else None, n / 8, datetime(2020, 1, 1, n % 24))
            for n in range(300)
        ],
        schema=["note", "x", "at"],
        orient="row",
    )
    text = table.write_csv()
    path = write_file(
        {"gzip": gzip.compress(text.encode()), "utf-16": text.encode("utf-16")}.get(kind, text)
    )
    if kind == "parquet":
        table.write_parquet(path)
    whole = read_file(path)
    batches = list(read_batches(path, whole.format))
    assert len(batches) > 3
    assert_frame_equal(whole.frame, table)
    assert_frame_equal(pl.concat(batch.frame for batch in batches), table)
    assert pl.concat(batch.line_numbers for batch in batches).equals(whole.line_numbers)
    assert pl.concat(batch.raw_frame for batch in batches).write_csv() == text


def test_a_later_batch_cannot_contradict_an_earlier_one(write_file, fitted_format, small_blocks):
    path = write_file("day;n\n" + "03/04/2020;1\n" * 300 + "12/31/2020;1\n")
    with pytest.raises(TableFileError, match=r"Line 302.*day first.*--date-order"):
        list(read_batches(path, fitted_format.select(["day"])))
    batches = read_batches(path, fitted_format.select(["day"]), ReadOptions(date_order="mdy"))
    assert next(batches).frame["day"][0] == date(2020, 3, 4)


@given(
    st.sampled_from(["columns", "na", "encoding", "separator", "other", "kind", "unit", "decimal"]),
    st.one_of(st.integers(), st.lists(st.integers(), min_size=1), st.just({"a": 1})),
)
def test_invalid_stored_format_raises(fitted_format, key, value):
    document = fitted_format.to_json()
    (document["columns"]["size"] if key in ("kind", "unit", "decimal") else document)[key] = value
    with pytest.raises(TableFileError, match="damaged"):
        FileFormat.from_json(document)


def test_libraries_are_imported_lazily():
    script = (
        "import sys, cookoff.io.messages; assert 'polars' not in sys.modules;"
        "import cookoff.io.reading, cookoff.io.writing;"
        "assert not {'chardet', 'fastexcel', 'xlsxwriter'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_stored_format_keeps_its_keys():
    column = {"kind": "number", "decimal": ",", "date_order": None, "unit": "%", "utc_offset": 60}
    document = {
        "columns": {"x": column | {"has_strays": True}},
        "na": ["-200"],
        "encoding": "cp1252",
        "separator": ";",
        "sheet": None,
        "expects_subheader": False,
    }
    file_format = FileFormat.from_json(document)
    assert file_format.columns["x"].has_invalid_values
    assert file_format.to_json() == document


@pytest.mark.parametrize("writer", ["write_csv", "write_excel", "write_parquet"])
def test_every_file_reader_names_numbers_and_skips_rows(tmp_path, writer):
    table = pl.DataFrame({" a ": ["x", "y", "z"], "b": [1.5, 7.25, 4.0]})
    getattr(table, writer)(path := tmp_path / "table.xlsx")
    first_line = 1 if writer == "write_parquet" else 2  # Parquet has no header row.
    options = ReadOptions(skip_lines=[first_line + 1])
    whole = read_file(path, options)
    (batch,) = read_batches(path, whole.format, options)
    for result in (whole, batch):
        assert result.frame.to_dict(as_series=False) == {"a": ["x", "z"], "b": [1.5, 4.0]}
        assert result.line_numbers.to_list() == [first_line, first_line + 2]
        assert f"Skipped as requested: line {first_line + 1}." in result.messages
