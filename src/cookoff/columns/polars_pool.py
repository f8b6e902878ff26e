"""Whether Polars can run queries in this process.

`fork` copies Polars' thread pool without its threads, and Polars cannot restart it. If the parent
had started the pool, a query in the child waits forever. Constructing a series or a frame, and
converting it to Python values or to NumPy, does not use the pool.
"""

import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock

import polars as pl
lazy import psutil

_IMPORT_PID = os.getpid()
_PROCESS_DIRECTORY = Path("/proc/self")
# In Linux's process flags, the ninth field of `stat`: forked, and no `exec` since.
_PF_FORKNOEXEC = 0x40
_MAX_THREAD_NAME_LENGTH = 15
# A new thread sets its own name when it is first scheduled.
_NAMING_TIMEOUT_SECONDS = 1.0
# By process ID, since a lock that was held during `fork` is never released in the child.
_locks: dict[int, Lock] = {}


def is_polars_usable() -> bool:
    """Return False if this process inherited a started thread pool through `fork`."""
    pid = os.getpid()
    with _locks.setdefault(pid, Lock()):
        return _detect_usable_pool(pid)


def require_polars(operation: str, alternative: str = "") -> None:
    """Raise RuntimeError if `operation` would deadlock. `alternative` is a further remedy."""
    if not is_polars_usable():
        raise RuntimeError(
            f"{operation} requires Polars, which would deadlock: this process was forked after its "
            "parent had started Polars' thread pool. Start processes with the 'spawn' or "
            "'forkserver' method, or fork before the parent uses Polars or cookoff (in Gunicorn, "
            f"omit --preload). {alternative}".rstrip()
        )


def check_polars_input(X: object) -> None:
    """Call `require_polars` if X is a Polars frame, before scikit-learn converts or indexes it."""
    if isinstance(X, pl.DataFrame):
        require_polars("Converting a Polars X", "Or pass a NumPy array.")


@cache
def _detect_usable_pool(pid: int) -> bool:
    """Inspect the child only: a fork hook would miss servers that fork before importing cookoff."""
    if pid == _IMPORT_PID and not _has_fork_flag():
        return True
    process = psutil.Process(pid)
    thread_count = process.num_threads()
    pl.thread_pool_size()  # Starts the pool unless this process or an ancestor already has.
    has_new_threads = process.num_threads() > thread_count
    if not (_PROCESS_DIRECTORY / "task").is_dir():
        return has_new_threads
    deadline = time.monotonic() + _NAMING_TIMEOUT_SECONDS * has_new_threads
    while not (has_pool := _has_pool_thread()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return has_pool


def _has_fork_flag() -> bool:
    try:
        fields_after_name = (_PROCESS_DIRECTORY / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:  # Not Linux.
        return False
    return bool(int(fields_after_name[6]) & _PF_FORKNOEXEC)


def _has_pool_thread() -> bool:
    expected = os.fsencode(f"{os.environ.get('POLARS_THREAD_NAME', 'polars')}-0")
    for thread_directory in (_PROCESS_DIRECTORY / "task").iterdir():
        with suppress(OSError):  # The thread has exited.
            name = (thread_directory / "comm").read_bytes().rstrip()
            if name == expected[:_MAX_THREAD_NAME_LENGTH]:
                return True
    return False
