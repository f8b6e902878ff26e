"""The cores and memory available to this process, within the limits of its control groups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path, PurePosixPath

lazy import joblib
lazy import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def resolve_n_jobs(n_jobs: int | None, *, default: int = 1) -> int:
    """Return the thread count for `n_jobs`, where -1 is all cores that affinity and quota allow."""
    if n_jobs is None:
        n_jobs = default
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or a non-zero integer, got {n_jobs!r}.")
    if n_jobs > 0:
        return int(n_jobs)
    return max(1, int(min(joblib.cpu_count(), _get_cpu_quota()) + 1 + n_jobs))


def get_total_memory() -> int:
    """Return the machine's memory in bytes, or the container's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for _, limit in _iter_memory_limits())])


def get_available_memory() -> int:
    """Return the number of bytes that this process can still allocate."""
    memory = psutil.virtual_memory()
    unused = [
        limit - _read_memory_usage(cgroup)
        for cgroup, limit in _iter_memory_limits()
        if limit < memory.total
    ]
    return max(0, min([memory.available, *unused]))


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, whose limits all apply."""
    for line in _read_existing(_CGROUP_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        # Version 2 has one hierarchy and names no controller. Version 1 has one per controller.
        if not controllers or controller in controllers.split(","):
            root = _CGROUP_ROOT / (controllers and controller)
            cgroup = PurePosixPath(name.lstrip("/"))
            yield from (root / path for path in (cgroup, *cgroup.parents))


@cache
def _get_cpu_quota() -> float:
    n_cores = math.inf
    for cgroup in _iter_cgroups("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        fields = _read_existing(*(cgroup / name for name in names)).split()
        if len(fields) == 2 and fields[0].isdigit():  # an unlimited quota is "max" or -1
            n_cores = min(n_cores, math.ceil(int(fields[0]) / int(fields[1])))
    return n_cores


def _iter_memory_limits() -> Iterator[tuple[Path, int]]:
    for cgroup in _iter_cgroups("memory"):
        limit = _read_existing(cgroup / "memory.max", cgroup / "memory.limit_in_bytes")
        if limit.isdigit():
            yield cgroup, int(limit)


def _read_memory_usage(cgroup: Path) -> int:
    """Return the bytes used by all processes of `cgroup`, without the reclaimable file cache."""
    usage = int(_read_existing(cgroup / "memory.current", cgroup / "memory.usage_in_bytes") or 0)
    counts = dict(line.split() for line in _read_existing(cgroup / "memory.stat").splitlines())
    caches = ("active_file", "inactive_file")
    return usage - sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in caches)


def _read_existing(*paths: Path) -> str:
    """Return the contents of the files that exist, joined by spaces."""
    texts = []
    for path in paths:
        with suppress(OSError):
            texts.append(path.read_text().strip())
    return " ".join(texts)
