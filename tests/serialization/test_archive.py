import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from cookoff.atomic import atomic_write
from cookoff.serialization.archive import (
    FORMAT_VERSION,
    ModelFileError,
    read_model_file,
    write_model_file,
)


@pytest.fixture
def path(tmp_path):
    write_model_file(tmp_path / "model", {"k": 1}, {"a": np.arange(5.0)})
    return tmp_path / "model"


@given(hnp.arrays(hnp.floating_dtypes() | hnp.integer_dtypes(), hnp.array_shapes(min_side=0)))
def test_loaded_arrays_are_ready_for_compiled_code(path, array):
    write_model_file(path, {}, {"a": array.T})
    loaded = read_model_file(path)[1]["a"]
    np.testing.assert_array_equal(loaded, array.T)
    assert loaded.flags.carray and loaded.dtype.isnative


@settings(max_examples=200)
@given(st.integers(0, 999), st.integers(1, 255))
def test_damage_is_rejected_or_harmless(path, position, flip):
    data, damaged = bytearray(path.read_bytes()), path.with_name("damaged")
    damaged.write_bytes(data[: position % len(data)])
    with pytest.raises(ModelFileError):
        read_model_file(damaged)
    data[position % len(data)] ^= flip
    damaged.write_bytes(data)
    try:
        document, arrays = read_model_file(damaged)
    except ModelFileError:
        return
    assert (document, arrays["a"].tolist()) == ({"k": 1}, [0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("version", "message"),
    [(1, "claims"), (FORMAT_VERSION, "claims"), (FORMAT_VERSION + 1, "newer")],
)
def test_a_false_header_or_a_newer_format_is_named(path, version, message):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.json", f'{{"format":{version},"arrays":["a"],"document":{{}}}}')
        archive.writestr("arrays/0.npy", header.getvalue())
    with pytest.raises(ModelFileError, match=message):
        read_model_file(path)


def test_an_oversized_file_is_rejected(path, monkeypatch):
    monkeypatch.setattr("cookoff.serialization.archive.MAX_UNPACKED_BYTES", 100)
    with pytest.raises(ModelFileError, match="limit"):
        read_model_file(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [entry.read_bytes() for entry in path.parent.iterdir()] == [before]
