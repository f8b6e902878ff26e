"""Output files keep the input's cells, and a write that fails gets one line."""

import errno
import os
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff.cli.predict import select_exact_values
from cookoff.columns.parsing.parser import cast_to_string
from cookoff.io.writing import _convert_to_sheet_values

SUFFIXES = ["csv", "csv.gz", "parquet", "xlsx"]
needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="Needs /dev/full.")


def read_output(path):
    if path.endswith("parquet"):
        return pl.read_parquet(path)
    return pl.read_excel(path, infer_schema_length=0)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
@pytest.mark.parametrize("block_bytes", [2_000, 2**20])
def test_no_input_cell_is_lost(cli, model_file, houses, monkeypatch, suffix, block_bytes):
    for name in ("HEAD_BYTES", "BLOCK_BYTES"):
        monkeypatch.setattr(f"cookoff.io.sources.{name}", block_bytes)
    table = houses.select(map(cast_to_string, houses))
    table = table.with_columns(
        table["area_m2"].scatter(298, "unknown"),
        table["built"].scatter(5, "NA"),
        table["price"].scatter(7, "on request"),
        table["rooms"].scatter(9, "-999"),
        section=pl.Series(["1.1", "1.10", "1.2b"] * 100),
        code=pl.Series(["007", "12", "0.1234567890123456789"] * 100),
        account=pl.Series(["12345678901234567", "5", "-0"] * 100),
    )
    table.write_csv("new.csv")
    assert cli("predict", model_file, "new.csv", "--na", -999, "--out", f"out.{suffix}").code == 0
    output = read_output(f"out.{suffix}").drop("prediction")
    assert output.select(map(cast_to_string, output)).rows() == table.rows()
    if suffix == "parquet":
        assert output["rooms"].dtype.is_numeric() and output["garden"].dtype == pl.Boolean


@pytest.mark.parametrize(
    ("cell", "value", "is_exact"),
    [
        (" 1.234,50", 1234.5, True),
        ("0.30000000000000004", 0.1 + 0.2, True),
        ("12 kg", 12, False),
        ("007", 7, False),
        ("12345678901234567890", 1.2345678901234567e19, False),
        ("3 Feb 2024", date(2024, 2, 3), True),
        ("2024-Q1", date(2024, 1, 1), False),
        ("2024-02-03T10:00+02:00", datetime.fromisoformat("2024-02-03T08:00Z"), False),
        ("TRUE", True, True),
        ("yes", True, False),
    ],
)
def test_cell_is_typed_only_if_its_value_is_exact(cell, value, is_exact):
    values = select_exact_values(pl.Series([cell]), pl.Series([value]))
    assert values.to_list() == [value if is_exact else None]


@given(
    st.sampled_from(["", "-"]),
    st.lists(st.text("0019", min_size=1, max_size=18), min_size=1, max_size=2),
)
def test_numeral_in_a_sheet_reads_as_it_was_written(sign, parts):
    cell = sign + ".".join(parts)
    (value,) = _convert_to_sheet_values(pl.Series([cell]), ".")
    assert cell == (value if isinstance(value, str) else f"{Decimal(f'{value:.15g}'):f}")


def test_typed_numbers_stay_numbers_in_a_sheet():
    assert _convert_to_sheet_values(pl.Series([Decimal("1.10"), Decimal("20.00")]), ",") == [
        1.1,
        20,
    ]
    assert _convert_to_sheet_values(pl.Series([0.1], dtype=pl.Float32), ".") == [0.1]


@needs_full_device
@pytest.mark.usefixtures("houses")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_full_disk_is_one_line(cli, model_file, suffix):
    Path(f"out.{suffix}").symlink_to("/dev/full")
    error = cli("predict", model_file, "houses.csv", "--out", f"out.{suffix}").error
    assert error.startswith(f"Error: Cannot write 'out.{suffix}': No space left on device")


@pytest.mark.usefixtures("houses")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_file_size_limit_is_one_line_and_keeps_the_old_file(cli, model_file, suffix):
    resource = pytest.importorskip("resource")
    (path := Path(f"out.{suffix}")).write_text("old")
    cli("predict", model_file, "houses.csv")  # Any compiled code is cached before the limit.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000, limits[1]))
    try:
        result = cli("predict", model_file, "houses.csv", "--out", path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.error.startswith(f"Error: Cannot write '{path}': File too large")
    assert path.read_text() == "old"


@needs_full_device
def test_full_standard_output_is_one_line(model_file, houses):
    houses.head(3).write_csv("new.csv")
    command = [sys.executable, "-m", "cookoff", "predict", model_file, "new.csv"]
    with Path("/dev/full").open("wb") as device:
        environment = os.environ | {"PYTHONUNBUFFERED": ""}
        process = subprocess.run(command, stdout=device, stderr=subprocess.PIPE, env=environment)
    assert process.returncode == 1
    assert process.stderr == b"Error: Cannot write '<stdout>': No space left on device.\n"


def test_failed_save_of_a_refit_leaves_only_the_model(fit, cli, monkeypatch):
    fit("--out", "out")
    before = {path: path.read_bytes() for path in Path("out").glob("*.*")}
    disk_full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr("numpy.lib.format.write_array", Mock(side_effect=disk_full))
    assert "model.cookoff': No space" in cli("refit", "out", "houses.csv").error
    assert {path: path.read_bytes() for path in Path("out").glob("*.*")} == before


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("scored.xlsx", "predict out absent.csv --out out/scored.xlsx"),
        ("model.cookoff", "refit out absent.csv"),
        ("report.html", "refit out absent.csv"),
        ("model.cookoff", "fit absent.csv --target price --out out --force"),
        ("report.html", "fit absent.csv --target price --out out --force"),
    ],
)
def test_locked_output_is_rejected_before_the_input_is_read(fit, cli, monkeypatch, name, command):
    fit("--out", "out")
    Path("out", name).touch()
    replace = os.replace

    def replace_as_on_windows(source, destination):
        if Path(destination).name == name:
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_as_on_windows)
    error = cli(*command.split()).error
    assert f"Cannot write '{Path('out', name)}'" in error and "close it" in error
