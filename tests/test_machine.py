from types import SimpleNamespace

import pytest

from cookoff import machine

VERSION_2 = {
    "self": "0::/jobs/ours/step",
    "jobs/memory.max": "1000",
    "jobs/memory.current": "900",
    "jobs/memory.stat": "anon 700\nactive_file 50\ninactive_file 150",
    "jobs/ours/memory.max": "600",
    "jobs/ours/memory.current": "100",
    "jobs/ours/step/memory.max": "max",
    "jobs/cpu.max": "250000 100000",
    "jobs/ours/cpu.max": "max 100000",
}
VERSION_1 = {
    "self": "4:memory:/jobs/ours\n2:cpu,cpuacct:/jobs/ours\n1:name=systemd:/",
    "memory/memory.limit_in_bytes": "9223372036854771712",
    "memory/jobs/memory.limit_in_bytes": "600",
    "memory/jobs/memory.usage_in_bytes": "500",
    "memory/jobs/memory.stat": "inactive_file 0\ntotal_inactive_file 200",
    "cpu/jobs/cpu.cfs_quota_us": "300000",
    "cpu/jobs/cpu.cfs_period_us": "100000",
    "cpu/jobs/ours/cpu.cfs_quota_us": "-1",
    "cpu/jobs/ours/cpu.cfs_period_us": "100000",
}
# A container sees its cgroup as the root, but under the name that the host uses.
CONTAINER = {"self": "4:memory:/docker/abc", "memory/memory.limit_in_bytes": "700"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (VERSION_2, (600, 300, 3)),
        (VERSION_1, (600, 300, 3)),
        (CONTAINER, (700, 700, 8)),
        ({}, (9000, 5000, 8)),
    ],
)
def test_the_limits_of_every_ancestor_cgroup_apply(tmp_path, monkeypatch, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_CGROUP_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(machine, "_get_cpu_quota", machine._get_cpu_quota.__wrapped__)
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.setattr(
        "psutil.virtual_memory", lambda: SimpleNamespace(total=9000, available=5000)
    )
    assert (
        machine.get_total_memory(),
        machine.get_available_memory(),
        machine.resolve_n_jobs(-1),
    ) == expected
