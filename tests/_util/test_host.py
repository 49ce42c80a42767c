import os

import psutil
import pytest

from worker._util import host

V1, V2 = "4:cpu,cpuacct:/pod\n3:memory:/pod", "0::/pod/box"


def machine(root, membership, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"pod/box/cpu.max": "max 100000"}, 48),
        (V2, {"pod/box/cpu.max": "350000 100000"}, 3),
        (V2, {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "200000 100000"}, 2),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 48),
    ],
)
def test_cores_respect_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48), raising=False)
    assert host.usable_cores(machine(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (V2, {"pod/memory.max": "1000", "pod/memory.current": "700", "pod/memory.stat": "inactive_file 200"}),
        (V1, {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "500"}),
    ],
)
def test_free_memory_respects_the_limit_and_counts_cached_files_as_free(tmp_path, membership, files):
    assert host.free_memory(machine(tmp_path, membership, files)) == 500
