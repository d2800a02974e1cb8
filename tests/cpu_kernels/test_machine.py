"""Threads, memory and kernels on machines that the tests describe, and the build's requirements for each Python."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from pallasite.cpu_kernels import machine
from pallasite.runtime.execution import memory

VERSION_2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
VERSION_1 = (
    "31 24 0:27 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 24 0:28 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "33 24 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    "34 24 8:1 / /mnt/a\\040disk rw - ext4 /dev/sda1 rw"
)


@pytest.fixture
def describe(monkeypatch):
    """Replaces /proc and /sys with those of a Linux machine that has 16 cores of two threads each."""

    def replace_system_files(mounts, membership, cgroups):
        files = {"/proc/self/mountinfo": mounts, "/proc/self/cgroup": membership}
        for cpu in range(32):
            files[f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 16},{cpu % 16 + 16}"
        for folder, contents in cgroups.items():
            files |= {str(Path("/sys/fs/cgroup", folder, name)): f"{text}\n" for name, text in contents.items()}
        read_text = Path.read_text

        def read(path, *arguments, **keywords):
            if not str(path).startswith(("/proc/", "/sys/")):
                return read_text(path, *arguments, **keywords)
            if str(path) not in files:
                raise FileNotFoundError(path)
            return files[str(path)]

        monkeypatch.setattr(Path, "read_text", read)
        monkeypatch.setattr(sys, "platform", "linux")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)), raising=False)

    return replace_system_files


def limits_2(quota="max", limit="max", used=700):
    stats = "anon 1\ninactive_file 100"
    return {"cpu.max": f"{quota} 100000", "memory.max": limit, "memory.current": used, "memory.stat": stats}


def limits_1(group, quota=-1, limit=2**63 - 4096, inherited=None):
    stats = f"total_inactive_file 100\nhierarchical_memory_limit {inherited or limit}"
    return {
        f"cpu,cpuacct/{group}": {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000},
        f"memory/{group}": {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 700, "memory.stat": stats},
    }


MACHINES = {
    "2, a container": (VERSION_2, "0::/", {"": limits_2(250000, 1000)}),
    "2, a parent": (VERSION_2, "0::/job/step", {"job": limits_2(250000, 1000), "job/step": limits_2()}),
    "2, the tightest of several": (
        VERSION_2,
        "0::/job/step",
        {"job": limits_2(800000, 5000, used=4700), "job/step": limits_2(300000, 2000)},
    ),
    "1, a parent": (
        VERSION_1.format("/"),
        "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n1:name=systemd:/other\n0::/",
        limits_1("job", 250000, 1000) | limits_1("job/step", inherited=1000) | limits_1("other", 100000, 800),
    ),
    "1, a group inside a container": (
        VERSION_1.format("/docker/abc"),
        "4:memory:/docker/abc/step\n2:cpu,cpuacct:/docker/abc/step",
        limits_1("") | limits_1("step", 250000, 1000),
    ),
    "1, a parent outside the container": (
        VERSION_1.format("/pod/abc"),
        "4:memory:/pod/abc\n2:cpu,cpuacct:/pod/abc",
        limits_1("", 250000, inherited=1000),
    ),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_limits_of_every_enclosing_cgroup_bound_threads_and_memory(describe, name):
    describe(*MACHINES[name])
    assert (machine.usable_cores(), memory.free_host_bytes()) == (3, 400)


@pytest.mark.parametrize("system", [("", "", {}), (VERSION_2, "0::/job", {"job": limits_2()})])
def test_with_no_limits_every_physical_core_counts(describe, system):
    describe(*system)
    assert machine.usable_cores() == 16 and memory.free_host_bytes() > 2**20


@pytest.mark.parametrize(
    ("levels", "cores"), [({"Performance": 8, "Efficiency": 4}, 8), ({"Standard": 6}, 6), ({}, 12)], ids=str
)
def test_a_macs_efficiency_cores_get_no_threads(monkeypatch, levels, cores):
    lines = ["hw.logicalcpu: 24", "hw.physicalcpu: 12", *([f"hw.nperflevels: {len(levels)}"] if levels else [])]
    for level, (name, count) in enumerate(levels.items()):
        lines += [f"hw.perflevel{level}.physicalcpu: {count}", f"hw.perflevel{level}.name: {name}"]
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 0, "\n".join(lines))
    )
    monkeypatch.setattr(machine, "_mac_performance_cores", machine._mac_performance_cores.__wrapped__)  # uncached
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("python", "published", "chosen"),
    [
        ("3.11", ["0.10.1", "0.10.2"], "0.10.2"),
        ("3.14", ["0.10.2", "0.11.1", "0.12.1"], "0.10.2"),
        ("3.15", ["0.11.1", "0.11.2", "0.12.1"], "0.11.1"),
    ],
)
def test_each_python_builds_on_the_oldest_supported_jaxlib_that_has_a_wheel_for_it(python, published, chosen):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    requirements = [each for each in map(Requirement, project["build-system"]["requires"]) if each.name == "jaxlib"]
    (jaxlib,) = (each for each in requirements if not each.marker or each.marker.evaluate({"python_version": python}))
    assert list(jaxlib.specifier.filter(published)) == [chosen]
