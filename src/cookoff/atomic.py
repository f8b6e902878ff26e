"""Write a file so that a reader finds either the old content or all of the new."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_TOKEN_LENGTH = 12


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` if the block ends without an error.

    A replaced file keeps its permissions, and a symbolic link keeps pointing at it.
    """
    with describe_write_errors(path):
        if (target := _resolve_target(Path(path))) is None:
            with Path(path).open("wb") as stream:
                yield stream
            return
        token = uuid.uuid4().hex[:_TOKEN_LENGTH]
        temporary = target.with_name(_get_temporary_name(target, token))
        try:
            with temporary.open("xb") as file:
                with suppress(OSError):  # A new file, or a file system without permissions.
                    shutil.copymode(target, temporary)
                yield file
            # Reopened, since a wrapper such as TextIOWrapper may have closed the file.
            with suppress(PermissionError), temporary.open("r+b") as file:
                os.fsync(file.fileno())
            _replace_file(temporary, target)
        except BaseException:
            with suppress(OSError):
                temporary.unlink()
            raise


def check_replaceable(path: Path) -> None:
    """Raise the OSError that `atomic_write(path)` would, except for a full disk."""
    with describe_write_errors(path):
        if (target := _resolve_target(path)) is not None:
            tempfile.TemporaryFile(dir=target.parent).close()
            if target.exists():  # Windows rejects even this rename while the file is open.
                _replace_file(target, target)


def delete_temporary_files(path: Path) -> None:
    """Delete what `atomic_write(path)` left behind in a process that was killed."""
    for temporary in path.parent.glob(_get_temporary_name(path, "[0-9a-f]" * _TOKEN_LENGTH)):
        temporary.unlink()


@contextmanager
def describe_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Re-raise an OSError with the same type and `errno`, and a message that names `path`."""
    try:
        yield
    except OSError as error:
        described = type(error)(f"Cannot write '{path}': {error.strerror or error}.")
        described.errno = error.errno
        raise described from error


def _resolve_target(path: Path) -> Path | None:
    """Return the file to replace, or None for a pipe or a device, which is written directly."""
    if path.is_dir():
        raise IsADirectoryError("it is a directory. Give the name of a file")
    if path.exists() and not path.is_file():
        return None
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the directory {target.parent} does not exist")
    return target


def _get_temporary_name(target: Path, token: str) -> str:
    return f".{target.name[:40]}.{token}.tmp"


def _replace_file(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except PermissionError as error:
        reason = f"{error.strerror}. If another program has the file open, close it there"
        raise PermissionError(error.errno, reason) from error
