"""The journal of a run: its job records, in memory and optionally as a JSON Lines file."""

import json
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NotRequired, Self, TypedDict

import msgspec
from filelock import FileLock, Timeout

from cookoff.atomic import atomic_write, describe_write_errors
from cookoff.search.jobs import Job, JobRecord

_REMEDY = "Use another directory, or delete that one."

#: The first line of the file. Its keys appear in error messages, so they are the user's names.
type Header = dict[str, Any]
#: `migration(stored_header, stored_records)` rewrites the records of an earlier format version, or
#: returns None to reject the file.
type Migration = Callable[[Header, list[StoredRecord]], list[StoredRecord] | None]


class StoredJob(TypedDict):
    trial: int
    rung: int
    resource: int | float
    settings: dict[str, Any]
    family: str
    plan: dict[str, Any]
    threads: NotRequired[int]


class StoredRecord(TypedDict):
    """Every line after the header. These keys, and those of `StoredJob`, are the file format."""

    job: StoredJob
    #: None stands for an infinite loss.
    loss: float | None
    started: float
    finished: float
    error: str | None
    details: dict[str, Any]
    stopped: bool


class JournalMismatchError(ValueError):
    """The file belongs to another run, or is not a journal. It has not been modified."""


class Journal:
    """A list of job records that is mirrored to the file at `path`, unless that is None.

    An existing file must have the same `header` (see `check_header`). Its records are read, and
    new ones are appended. Each record is flushed, so killing the process loses none.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        header: Header | None = None,
        derived_keys: Collection[str] = (),
    ) -> None:
        self.records: list[JobRecord] = []
        self._file: IO[bytes] | None = None
        if path is None:
            return
        path, header = Path(path), header or {}
        content = path.read_bytes() if path.exists() else b""
        # A file that holds only a prefix of the header was truncated while it was being created.
        if _encode_line(header).startswith(content):
            content = b""
        else:
            stored_header, stored_records = _parse_journal(path, content)
            check_header(path, stored_header, header, derived_keys)
            self.records = [deserialize_record(record) for record in stored_records]
        self._file = path.open("ab")
        self._file.truncate(content.rfind(b"\n") + 1)
        if not content:
            _write_line(self._file, header)

    def append(self, record: JobRecord) -> None:
        if self._file is not None:
            _write_line(self._file, serialize_record(record))
        self.records.append(record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            with describe_write_errors(self._file.name):
                self._file.close()


@contextmanager
def open_journal(
    path: str | Path,
    header: Header,
    *,
    migration: Migration | None = None,
    derived_keys: Collection[str] = (),
) -> Iterator[Journal]:
    """Lock, migrate, check and open the journal at `path`.

    A file whose header has another "format" goes through `migration`. The original is kept as
    `<path>.v<N>`, where N is the last word of its "format".
    """
    lock = lock_journal(path)
    try:
        stored_header = read_header(path)
        if migration and stored_header and stored_header.get("format") != header.get("format"):
            _migrate_file(Path(path), header, migration)
        with Journal(path, header, derived_keys) as journal:
            yield journal
    finally:
        lock.release()


def lock_journal(path: str | Path) -> FileLock:
    """Acquire the journal's reentrant lock, or raise ValueError. The caller must release it."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{Path(path).resolve()}.lock", is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"Another run is using {path}. Wait for it to end, or choose another directory."
        ) from None
    return lock


def read_header(path: str | Path | None) -> Header:
    """Return the journal's header, or {} if it has no valid one. Opening it reports the error."""
    if path is None:
        return {}
    try:
        with Path(path).open("rb") as file:
            return _parse_journal(Path(path), file.readline())[0]
    except FileNotFoundError, JournalMismatchError:
        return {}


def read_journal(path: str | Path) -> tuple[Header, list[JobRecord]]:
    """Return the header and the records, without locking, migrating or modifying the file."""
    header, stored_records = _parse_journal(Path(path), Path(path).read_bytes())
    return header, [deserialize_record(record) for record in stored_records]


def check_header(
    path: str | Path, stored: Header, expected: Header, derived_keys: Collection[str] = ()
) -> None:
    """Raise `JournalMismatchError` if the headers differ, naming the keys that do.

    `derived_keys` depend on other keys, so they are named only if no other key differs.
    """
    expected = json.loads(_encode_line(expected))
    keys = [key for key in expected | stored if stored.get(key) != expected.get(key)]
    if "format" in keys:
        raise JournalMismatchError(
            f"{path} is of another kind of run or version of cookoff. {_REMEDY}"
        )
    if keys := [key for key in keys if key not in derived_keys] or keys:
        *others, last = keys
        difference = f"{', '.join(others)} and {last} differ" if others else f"{last} differs"
        raise JournalMismatchError(f"{path} belongs to another run: its {difference}. {_REMEDY}")


def serialize_record(record: JobRecord) -> StoredRecord:
    job = record.job
    return {
        "job": {
            "trial": job.trial,
            "rung": job.rung,
            "resource": job.resource,
            "settings": serialize_params(job.params),
            "family": job.family,
            "plan": job.plan,
            "threads": job.n_threads,
        },
        "loss": record.loss if math.isfinite(record.loss) else None,
        "started": record.start_time,
        "finished": record.end_time,
        "error": record.error,
        "details": record.details,
        "stopped": record.stopped,
    }


def deserialize_record(stored: StoredRecord) -> JobRecord:
    job = stored["job"]
    return JobRecord(
        Job(
            trial=job["trial"],
            rung=job["rung"],
            resource=job["resource"],
            params=job["settings"],
            family=job["family"],
            plan=job["plan"],
            n_threads=job.get("threads", 1),
        ),
        loss=math.inf if stored["loss"] is None else stored["loss"],
        start_time=stored["started"],
        end_time=stored["finished"],
        error=stored["error"],
        details=stored["details"],
        stopped=stored["stopped"],
    )


def serialize_params(params: dict[str, Any]) -> dict[str, Any]:
    """Return `params` as JSON values. Any other value, such as a kernel, becomes its repr."""
    serialized = {}
    for name, value in params.items():
        try:
            serialized[name] = json.loads(_encode_line(value))
        except TypeError:
            serialized[name] = repr(value)
    return serialized


def _migrate_file(path: Path, header: Header, migration: Migration) -> None:
    content = path.read_bytes()
    stored_header, stored_records = _parse_journal(path, content)
    if (records := migration(stored_header, stored_records)) is not None:
        version = str(stored_header["format"]).split()[-1]
        with atomic_write(f"{path}.v{version}") as file:
            file.write(content)
        with atomic_write(path) as file:
            file.writelines(map(_encode_line, [header, *records]))


def _write_line(file: IO[bytes], document: Any) -> None:
    line = _encode_line(document)
    with describe_write_errors(file.name):
        file.write(line)
        file.flush()


def _encode_line(document: Any) -> bytes:
    # The json module, unlike msgspec's codec, preserves NaN and infinity in `details`.
    return json.dumps(document, default=_convert_numpy_value).encode() + b"\n"


def _convert_numpy_value(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"A journal holds only JSON values, got {value!r}.")
    return value.tolist()


def _parse_journal(path: Path, content: bytes) -> tuple[Header, list[StoredRecord]]:
    # The text after the last newline is empty, or a partially written record.
    lines = content.split(b"\n")[:-1] or [b""]
    documents: list[Any] = []
    for number, line in enumerate(lines, start=1):
        try:
            documents.append(msgspec.convert(json.loads(line), StoredRecord if documents else dict))
        except ValueError as error:
            raise JournalMismatchError(
                f"Line {number} of {path} is not a journal record. {_REMEDY}"
            ) from error
    return documents[0], documents[1:]
