"""The cores and memory that this process may use: the machine's, within the limits of its container or job."""

import ctypes
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """Physical cores that this process may run on, within every quota that applies to it."""
    if sys.platform == "darwin":
        return _mac_performance_cores()
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in cpus}
    return min([len(cores), *_cpu_quotas()])


def return_freed_memory() -> None:
    """glibc keeps what was freed in the middle of its heaps, where it still counts against the process."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # musl has none
        trim(ctypes.c_size_t(0))


def memory_left_in_cgroups() -> Iterator[int]:
    """For each memory limit that applies to this process, the bytes left under it. Idle file cache counts as left."""
    for folder in _cgroup_folders("memory"):
        stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        if usage := _read(folder / "memory.current"):  # version 2
            limit, idle_cache = _read(folder / "memory.max"), stats.get("inactive_file", 0)
        else:
            usage, idle_cache = _read(folder / "memory.usage_in_bytes"), stats.get("total_inactive_file", 0)
            # The first also covers the parents that a container cannot see.
            limit = stats.get("hierarchical_memory_limit") or _read(folder / "memory.limit_in_bytes")
        if usage and limit.isdigit():  # with no limit it is "max"
            yield int(limit) - int(usage) + int(idle_cache)


def _cpu_quotas() -> Iterator[int]:
    for folder in _cgroup_folders("cpu"):
        version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        quota, period = _read(folder / "cpu.max").split() or version_1
        if quota.isdigit():  # with no limit it is "max" or -1
            yield math.ceil(int(quota) / int(period))


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and all its visible parents, since each one's limit applies. Covers both versions."""
    # By controller; version 2 has one group for all controllers, under the name "".
    own_groups: dict[str, PurePosixPath] = {}
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        own_groups |= dict.fromkeys(controllers.split(","), PurePosixPath(group))
    for line in _read(Path("/proc/self/mountinfo")).splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if kind == "cgroup2":
            own_group = own_groups.get("")
        elif kind == "cgroup" and controller in options.split(","):
            own_group = own_groups.get(controller)
        else:
            continue
        mounted_group, mount_point = mount.split()[3:5]  # a container often mounts only its own part of the tree
        inside = PurePosixPath()
        if own_group and own_group.is_relative_to(mounted_group):
            inside = own_group.relative_to(mounted_group)
        yield from (Path(mount_point, group) for group in (inside, *inside.parents))


@cache  # a load asks once a tensor, and each answer starts a process
def _mac_performance_cores() -> int:
    """A kernel ends when its slowest thread does, so a thread on an efficiency core would hold up the others."""
    report = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True, check=False).stdout
    values = dict(line.split(": ", 1) for line in report.splitlines() if ": " in line)
    levels = [f"hw.perflevel{level}" for level in range(int(values.get("hw.nperflevels", 0)))]
    fast = [int(values[f"{level}.physicalcpu"]) for level in levels if values.get(f"{level}.name") != "Efficiency"]
    return sum(fast) or int(values.get("hw.physicalcpu") or os.cpu_count() or 1)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
