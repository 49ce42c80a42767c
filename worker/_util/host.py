"""The CPU time and memory that this process may use, which in a container is less than it sees."""

import ctypes
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """How many cores this process can keep busy. More threads spin against each other, or get throttled."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _control_groups("cpu", root):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(int(quota) // int(period))
    return max(1, min(limits))


def free_memory(root: Path = _ROOT) -> int:
    """How many more bytes this process can use."""
    limits = [psutil.virtual_memory().available]
    for group in _control_groups("memory", root):
        version_2 = _words(group / "memory.max", group / "memory.current")
        match version_2 or _words(group / "memory.limit_in_bytes", group / "memory.usage_in_bytes"):
            case [limit, used] if limit.isdigit():
                limits.append(int(limit) - int(used) + _reclaimable(group))
    return max(0, min(limits))


def trim_heap() -> None:
    """Gives freed memory back to the system. glibc keeps what lies between live blocks until it is asked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cpu_features(root: Path = _ROOT) -> frozenset[str]:
    """The words of /proc/cpuinfo, such as `avx2`. Empty on other systems."""
    return frozenset(_words(root / "proc/cpuinfo"))


def _reclaimable(group: Path) -> int:
    """The part of a group's usage that is only cached files, such as a checkpoint that was just read."""
    words = _words(group / "memory.stat")
    stat = dict(zip(words[::2], words[1::2], strict=False))
    return int(stat.get("total_inactive_file") or stat.get("inactive_file") or 0)


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, each of which may set a limit."""
    for line in _words(root / "proc/self/cgroup"):
        match line.split(":", 2):
            # Version 2 has one hierarchy, with an empty list of controllers.
            case [_, controllers, path] if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(path.lstrip("/"))
                yield from (mount / folder for folder in (group, *group.parents))


def _words(*files: Path) -> list[str]:
    try:
        return [word for file in files for word in file.read_text().split()]
    except OSError:
        return []
