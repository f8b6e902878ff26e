"""Open a path or standard input, identify its file type, and decode text into blocks of lines."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from pathlib import Path
from typing import IO, cast

lazy import chardet

from cookoff.io.cells import ReadContext
from cookoff.io.messages import TableFileError, format_quoted
from cookoff.machine import get_available_memory

BLOCK_BYTES = 4 << 20
#: For prediction, a text file below this size is read whole, and a larger one in batches.
HEAD_BYTES = 32 << 20
MAX_ROW_BYTES = 64 << 20
# For a CSV of short numbers: the bytes, a 16-byte view of each cell, and the typed columns.
_MEMORY_PER_BYTE = 6


class FileType(Enum):
    TEXT = auto()
    EXCEL = auto()
    PARQUET = auto()


_GZIP_SIGNATURE = b"\x1f\x8b"
_SIGNATURES = {
    b"PAR1\x15": FileType.PARQUET,
    b"PK\x03\x04": FileType.EXCEL,
    b"\xd0\xcf\x11\xe0": FileType.EXCEL,
}
# By remedy, the signatures of the file types that would otherwise be reported as malformed text.
_UNSUPPORTED_SIGNATURES = {
    "save the table as CSV, Parquet or .xlsx": {
        "an ARFF file": rb"(?i)(?:\s*+%[^\n]*+\n)*+\s*+@relation\s",
        "JSON": rb'\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*\[',
        "HTML": rb"(?i)\s*<(?:!doctype html|!--|(?:html|head|meta|table)[\s>])",
        "XML": rb"\s*<\?xml",
        "a PDF": rb"%PDF-",
        "a Feather (Arrow) file": rb"ARROW1\0|FEA1[\0-\x08]|\xff{4}..\0\0",
        "an ORC file": rb"ORC[\0-\x08\n\x11].{0,40}\0",
        "an Avro file": rb"Obj\x01",
        "a SAS file": rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}",
        "a Stata file": rb"<stata_dta>|[\x6e-\x73][\x01\x02]\x01\0",
        "an SPSS file": rb"\$FL[23]@",
        "an R data file": rb"RD[AX][23]\n|X\n\0\0\0",
        "a MATLAB file": rb"MATLAB \d\.\d MAT-file",
        "an HDF5 file": rb"\x89HDF",
        "a NumPy array": rb"\x93NUMPY",
        "a Python pickle": rb"\x80[\x02-\x05]",
        "an SQLite database": rb"SQLite format 3\0",
    },
    "unpack it first": {
        "a tar archive": rb"(?s).{257}ustar[\0 ][0 ][0\0]",
        "a bzip2 archive": rb"BZh\d1AY",
        "an xz archive": rb"\xfd7zXZ",
        "a Zstandard archive": rb"\x28\xb5\x2f\xfd",
        "a 7z archive": rb"7z\xbc\xaf",
        "a RAR archive": rb"Rar!\x1a",
    },
}
# An ARFF file may start with pages of comments.
_SIGNATURE_BYTES = 1 << 16
_UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# A table has little prose. With Thai, Baltic or Big5 as candidates, chardet selects them for many
# Western files, because the bytes of "°C" are a letter there.
_LEGACY_ENCODINGS = [*(f"cp{page}" for page in range(1250, 1257)), "cp932", "cp949", "gb18030"]


@dataclass(frozen=True)
class Source:
    """An open file, decompressed if it was gzip."""

    stream: IO[bytes]
    #: From the content, because suffixes are often wrong.
    file_type: FileType
    #: Set for an uncompressed regular file, which a library can open itself.
    path: Path | None

    def check_size(self) -> None:
        """Raise `TableFileError` if the size of `path` shows that the table exceeds the memory."""
        check_memory(self.path.stat().st_size * _MEMORY_PER_BYTE if self.path else 0)

    def read_all(self) -> bytes:
        """Return the content. Raise `TableFileError` if the table would exceed the memory."""
        if self.path:
            self.check_size()
            return self.path.read_bytes()
        content = io.BytesIO()
        while content.write(self.stream.read(HEAD_BYTES)):
            check_memory(content.tell() * _MEMORY_PER_BYTE)
        return content.getvalue()


def check_memory(required_bytes: int) -> None:
    """Raise `TableFileError` if `required_bytes` exceeds the available memory."""
    if required_bytes > HEAD_BYTES and required_bytes > (free_bytes := get_available_memory()):
        raise TableFileError(
            f"Reading this file takes at least {required_bytes / 1e6:,.0f} MB of memory, and "
            f"{free_bytes / 1e6:,.0f} MB are free; use a sample of its rows, or a larger machine."
        )


@contextmanager
def open_source(path: str | os.PathLike[str]) -> Iterator[Source]:
    """Open `path`, or standard input for "-". I/O errors in the block become `TableFileError`."""
    name = "standard input" if path == "-" else f"'{path}'"
    try:
        with ExitStack() as stack:
            file = None if path == "-" else Path(path).expanduser()
            stream = sys.stdin.buffer if file is None else stack.enter_context(file.open("rb"))
            prefix, stream = _read_prefix(stream)
            if prefix.startswith(_GZIP_SIGNATURE):
                file = None
                prefix, stream = _read_prefix(cast(IO[bytes], gzip.GzipFile(fileobj=stream)))
            file_type = _detect_file_type(prefix, name)
            yield Source(stream, file_type, file if file and file.is_file() else None)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise TableFileError(f"Cannot read {name}: {cause}.") from error


def _detect_file_type(prefix: bytes, name: str) -> FileType:
    if not prefix:
        raise TableFileError(f"Cannot read {name}: it is empty.")
    for remedy, signatures in _UNSUPPORTED_SIGNATURES.items():
        for description, pattern in signatures.items():
            if re.match(pattern, prefix.removeprefix(codecs.BOM_UTF8)):
                raise TableFileError(f"Cannot read {name}: it is {description}; {remedy}.")
    matches = (file_type for magic, file_type in _SIGNATURES.items() if prefix.startswith(magic))
    return next(matches, FileType.TEXT)


class _PrefixedStream(io.RawIOBase):
    """Reads `prefix` and then `stream`. It replaces seeking back, which a pipe cannot do."""

    def __init__(self, prefix: bytes, stream: IO[bytes]) -> None:
        self._prefix, self._stream = io.BytesIO(prefix), cast(io.BufferedIOBase, stream)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: bytearray | memoryview) -> int:  # type: ignore[override]
        return self._prefix.readinto(buffer) or self._stream.readinto(buffer)


def _read_prefix(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """Return the first bytes of `stream`, and a stream that still includes them."""
    prefix = stream.read(_SIGNATURE_BYTES)
    return prefix, io.BufferedReader(_PrefixedStream(prefix, stream))


@dataclass(frozen=True)
class TextBlocks:
    """The content of a text file."""

    #: Complete lines, in UTF-8.
    blocks: Iterator[bytes]
    encoding: str
    #: False if the file is to be processed in batches.
    is_whole: bool


def open_text(source: Source, context: ReadContext) -> TextBlocks:
    """Decode `source` in the user's encoding, or in the one that chardet detects."""
    fitted, encoding, head = context.fitted, context.options.encoding, b""
    if fitted:
        head = source.stream.read(HEAD_BYTES)
    elif encoding and source.path:  # Without detection, the bytes can be streamed.
        source.check_size()
    else:
        head = source.read_all()
    if encoding is None:
        encoding = _detect_encoding(head, fitted.encoding if fitted else None)
        context.log.add(f"Encoding: {_describe_encoding(head, encoding)} (--encoding overrides)")
    is_whole = fitted is None or len(head) < HEAD_BYTES
    streams = [io.BytesIO(head)] if is_whole and head else [io.BytesIO(head), source.stream]
    chunks: Iterable[bytes] = chain.from_iterable(map(_iterate_chunks, streams))
    # The CSV parser takes UTF-8, and validates it.
    if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
        chunks = _convert_to_utf8(chunks, encoding)
    return TextBlocks(_align_to_lines(chunks), encoding, is_whole)


def _detect_encoding(content: bytes, fitted_encoding: str | None) -> str:
    """If `fitted_encoding` is a legacy encoding, it is the only legacy candidate."""
    fitted_encoding = fitted_encoding and codecs.lookup(fitted_encoding).name
    legacy = [fitted_encoding] if fitted_encoding in _LEGACY_ENCODINGS else _LEGACY_ENCODINGS
    encoding = chardet.detect(
        content,
        max_bytes=len(content),
        compat_names=False,
        include_encodings=["ascii", *_UNICODE_ENCODINGS, *legacy],
    )["encoding"]
    # A stream that starts as ASCII may continue as UTF-8. ASCII with control codes gives None.
    return "utf-8" if encoding in (None, "ascii") else str(encoding)


def _describe_encoding(content: bytes, encoding: str) -> str:
    """Return `encoding`, and for a legacy one a decoded word by which the user can verify it."""
    match = None if encoding in _UNICODE_ENCODINGS else re.search(rb"[\x80-\xff]", content)
    if match is None:
        return encoding
    offset = match.start()
    before = re.split(rb"\W", content[max(0, offset - 15) : offset])[-1]
    after = re.split(rb'[\s,;"]', content[offset : offset + 16])[0]
    return f"{encoding}, which reads {format_quoted((before + after).decode(encoding, 'ignore'))}"


def _iterate_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(BLOCK_BYTES), b"")


def _convert_to_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    line = 1
    try:
        for text in codecs.iterdecode(chunks, encoding):
            line += text.count("\n")
            yield text.encode()
    except UnicodeDecodeError as error:
        raise make_decode_error(error, encoding, line) from None
    except UnicodeError as error:
        message = f"--encoding {format_quoted(encoding)} cannot decode the file: {error}."
        raise TableFileError(message) from None


def make_decode_error(error: UnicodeDecodeError, encoding: str, first_line: int) -> TableFileError:
    """Return the user's error for `error`, raised in a block that starts on `first_line`."""
    line = first_line + error.object[: error.start].decode(encoding, "replace").count("\n")
    return TableFileError(
        f"Line {line} is not {encoding} text (byte 0x{error.object[error.start]:02x}); "
        f"name the file's encoding, as in --encoding {'utf-8' if '125' in encoding else 'cp1252'}."
    )


def _align_to_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of `chunks` in blocks that end where a line ends."""
    remainder = b""
    for chunk in chunks:
        # A final carriage return may be the first half of a Windows line ending.
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
        if end:
            yield b"".join([remainder, memoryview(chunk)[:end]])
            remainder = b""
        remainder += chunk[end:]
        if len(remainder) > MAX_ROW_BYTES:
            raise TableFileError(f"A line is over {MAX_ROW_BYTES >> 20} MB long: not a table.")
    if remainder:
        yield remainder
