import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cookoff.search.jobs import Job, JobRecord
from cookoff.search.journal import (
    Journal,
    JournalMismatchError,
    lock_journal,
    open_journal,
    read_header,
    read_journal,
)

HEADER = {"format": 1, "data": "abc"}
HEADER_LINE = b'{"format": 1, "data": "abc"}\n'
RECORD_LINE = (
    b'{"job": {"trial": 1, "rung": 2, "resource": 30, "settings": {"depth": 4}, "family": "trees", '
    b'"plan": {}, "threads": 5}, "loss": null, "started": 6.0, "finished": 7.0, "error": "late", '
    b'"details": {"curve": [Infinity]}, "stopped": true}\n'
)
RECORDS = [
    JobRecord(Job(0, 0, 50, {"depth": 3}, "trees", {"rate": 0.1}), 0.1 + 0.2, 0.0, 1.5),
    JobRecord(Job(1, 0, 50, {"name": "面积\n"}), math.inf, 1.0, 2.0, "ValueError: no", {"a": [1]}),
]


def write_records(path, records):
    with Journal(path, HEADER) as journal:
        for record in records:
            journal.append(record)
        return journal.records


def test_stored_keys_are_those_of_format_version_3(tmp_path):
    job = Job(trial=1, rung=2, resource=30, params={"depth": 4}, family="trees", n_threads=5)
    record = JobRecord(job, math.inf, 6.0, 7.0, "late", {"curve": [math.inf]}, stopped=True)
    write_records(path := tmp_path / "journal", [record])
    assert path.read_bytes() == HEADER_LINE + RECORD_LINE
    assert read_journal(path) == (HEADER, [record])


def test_file_truncated_at_any_byte_keeps_complete_records_and_can_be_appended_to(tmp_path):
    path = tmp_path / "journal"
    write_records(path, RECORDS)
    content = path.read_bytes()
    for length in range(len(content) + 1):
        path.write_bytes(content[:length])
        expected = [*RECORDS[: max(0, content[:length].count(b"\n") - 1)], RECORDS[0]]
        assert write_records(path, RECORDS[:1]) == expected
        assert read_journal(path) == (HEADER, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 1, "data": "other"}\n', "its data differs"),
        (b"a,b\n1,2\n", "Line 1"),
        (b"text without a newline", "Line 1"),
        (b'{"format": 1, "data": "abc"}\n{"loss": 1}\n', "Line 2"),
        (HEADER_LINE + RECORD_LINE.replace(b'"rung": 2', b'"rung": "2"'), "Line 2"),
        (HEADER_LINE + RECORD_LINE + RECORD_LINE.replace(b"{}", b"[]"), "Line 3"),
    ],
)
def test_unrelated_or_invalid_file_is_rejected_and_unchanged(tmp_path, content, message):
    (path := tmp_path / "journal").write_bytes(content)
    with pytest.raises(JournalMismatchError, match=message):
        Journal(path, HEADER)
    assert path.read_bytes() == content


def test_non_json_params_are_stored_as_their_repr(tmp_path):
    write_records(
        tmp_path / "j", [JobRecord(Job(0, 0, 1, {"a": np.int64(2), "b": range(2)}), 1.0, 0, 0)]
    )
    assert read_journal(tmp_path / "j")[1][0].job.params == {"a": 2, "b": "range(0, 2)"}


def test_killed_process_loses_no_record(tmp_path):
    program = (
        "import sys; from cookoff.search.journal import Journal\n"
        "from cookoff.search.jobs import Job, JobRecord\n"
        "journal = Journal(sys.argv[1], {})\n"
        "for n in range(5): journal.append(JobRecord(Job(n, 0, 1, {}), 1.0, 0, 0))\n"
        "print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, tmp_path / "j"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert len(read_journal(tmp_path / "j")[1]) == 5


def test_mismatch_names_derived_keys_only_if_no_other_key_differs(tmp_path):
    def open_with_header(**changes):
        header = {"X": 0, "y": 0, "folds": 0} | changes
        with open_journal(tmp_path / "new" / "j", header, derived_keys=["folds"]):
            return read_header(tmp_path / "new" / "j")

    assert read_header(tmp_path / "new" / "j") == {}
    assert open_with_header() == {"X": 0, "y": 0, "folds": 0}
    with pytest.raises(JournalMismatchError, match="its X and y differ"):
        open_with_header(X=1, y=1, folds=1)
    with pytest.raises(JournalMismatchError, match="its folds differs"):
        open_with_header(folds=1)


def test_old_format_is_migrated_once_and_backed_up_unless_rejected(tmp_path):
    def select_failures(stored_header, stored_records):
        return [record for record in stored_records if record["loss"] is None]

    write_records(path := tmp_path / "j", RECORDS)
    before, header = path.read_bytes(), {"format": 2}
    rejecting_context = open_journal(path, header, migration=lambda *_: None)
    with pytest.raises(JournalMismatchError, match="version"), rejecting_context:
        pass
    assert (path.read_bytes(), (tmp_path / "j.v1").exists()) == (before, False)
    for _ in range(2):
        with open_journal(path, header, migration=select_failures) as journal:
            assert journal.records == RECORDS[1:]
    assert read_journal(path) == (header, RECORDS[1:])
    assert (tmp_path / "j.v1").read_bytes() == before


def test_lock_is_reentrant_and_excludes_other_threads(tmp_path):
    lock = lock_journal(path := tmp_path / "j")
    with open_journal(path, HEADER):
        pass
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ValueError, match="Another run"):
            pool.submit(lock_journal, path).result()
        lock.release()
        pool.submit(lambda: lock_journal(path).release()).result()
