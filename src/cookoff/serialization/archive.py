"""The model file's container: one zip of versioned JSON and numeric arrays, with no pickle.

`model.json` holds the format's version, the arrays' names and the document. Array number `i` is
`arrays/i.npy`. What the document and the arrays mean is for the caller to check.
"""

import io
import json
import math
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from cookoff.atomic import atomic_write

type FilePath = str | os.PathLike[str]
type Document = dict[str, Any]
type Arrays = dict[str, np.ndarray]

FORMAT_VERSION = 4
MAX_UNPACKED_BYTES = 4 * 2**30
MAX_DOCUMENT_BYTES = 256 * 2**20

_DOCUMENT_ENTRY = "model.json"
_NUMERIC_KINDS = "biuf"


class ModelFileError(ValueError):
    """The file is not a model that this release can load."""


def write_model_file(path: FilePath, document: Document, arrays: Arrays) -> None:
    """Save atomically. The same content always gives the same bytes."""
    for name, array in arrays.items():
        if array.dtype.kind not in _NUMERIC_KINDS:
            raise TypeError(f"Array {name!r} holds {array.dtype}; only numbers can be saved.")
    content = {"format": FORMAT_VERSION, "arrays": list(arrays), "document": document}
    text = json.dumps(content, separators=(",", ":"), default=convert_to_builtin).encode()
    # A file that could not be loaded again is not written. An array's header takes 128 bytes.
    _check_size(path, len(text), len(text) + sum(array.nbytes + 128 for array in arrays.values()))
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(
            zipfile.ZipInfo(_DOCUMENT_ENTRY), text, zipfile.ZIP_DEFLATED, compresslevel=1
        )
        for index, array in enumerate(arrays.values()):
            # Not compressed: deflate would make saving and loading many times slower.
            entry = zipfile.ZipInfo(_get_entry_name(index))
            entry.file_size = array.nbytes  # Lets zipfile see when it needs 64-bit sizes.
            with archive.open(entry, "w") as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), version=(1, 0))


def read_model_file(path: FilePath) -> tuple[Document, Arrays]:
    """Return the document and the arrays as they are stored, without migration."""
    return read_archive(path)[:2]


def read_archive(path: FilePath) -> tuple[Document, Arrays, int]:
    """Return the document, the arrays and the format version.

    The arrays are writable, aligned, in C order and in native byte order.
    """
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_entries(path, archive)
        except ModelFileError, MemoryError:
            raise
        except Exception as error:  # zipfile, zlib, json and NumPy each have several of their own.
            raise ModelFileError(
                f"{path} is damaged, or is not a cookoff model ({str(error)[:200]!r}). "
                "Copy the file again, or fit a new model."
            ) from error


def _read_entries(path: FilePath, archive: zipfile.ZipFile) -> tuple[Document, Arrays, int]:
    unpacked = sum(entry.file_size for entry in archive.infolist())
    _check_size(path, archive.getinfo(_DOCUMENT_ENTRY).file_size, unpacked)
    content = json.loads(_read_entry(archive, _DOCUMENT_ENTRY))
    version = content["format"]
    if type(version) is not int or version < 1:
        raise ValueError(f"unknown format {version!r}")
    if version > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} was saved by a newer cookoff, in format {version}; this release reads up to "
            f"format {FORMAT_VERSION}. Upgrade cookoff to load it."
        )
    document, names = content["document"], content["arrays"]
    if not isinstance(document, dict) or not isinstance(names, list):
        raise ValueError(f"{_DOCUMENT_ENTRY} has the wrong layout")
    arrays = {
        name: _parse_array(name, _read_entry(archive, _get_entry_name(index)))
        for index, name in enumerate(names)
    }
    return document, arrays, version


def _read_entry(archive: zipfile.ZipFile, name: str) -> bytes:
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} has an unknown compression")
    with archive.open(entry) as member:
        # Bounded by the size that was checked. Reaching the end makes zipfile compare the CRC.
        return member.read(entry.file_size + 1)


def _parse_array(name: str, data: bytes) -> np.ndarray:
    stream = io.BytesIO(data)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError(f"array {name} has an unknown header")
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.kind not in _NUMERIC_KINDS or fortran_order:
        raise ValueError(f"array {name} is not numeric and in C order")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError(f"array {name} does not hold the {shape} values that it claims")
    stored = np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape)
    return stored.astype(dtype.newbyteorder("="))


def _get_entry_name(index: int) -> str:
    return f"arrays/{index}.npy"


def _check_size(path: FilePath, document_bytes: int, total_bytes: int) -> None:
    for part, size, limit in (
        ("model", total_bytes, MAX_UNPACKED_BYTES),
        ("model's JSON", document_bytes, MAX_DOCUMENT_BYTES),
    ):
        if size > limit:
            raise ModelFileError(
                f"{path}: the {part} takes {size:,} bytes unpacked, and the limit is {limit:,}."
            )


def convert_to_builtin(value: object) -> Any:
    """Return a NumPy value as a JSON value."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be saved in a model's JSON.")
