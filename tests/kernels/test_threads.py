import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from lockstep.support.cores import set_torch_threads, usable_cores

VERSION_1 = {"cpu/job/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def cores_given(tmp_path, monkeypatch):
    """`cores_given(allowed, files)` counts them on Linux with that affinity and sysfs. psutil finds 16 cores."""
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32 if logical else 16)

    def count(allowed, files):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return usable_cores(tmp_path, tmp_path / "membership")

    return count


@pytest.mark.parametrize(
    ("allowed", "membership", "files", "expected"),
    [
        (32, None, {}, 16),
        (3, None, {}, 3),
        (32, "0::/", {"cpu.max": "max 100000\n"}, 16),
        (32, None, {"cpu.max": "250000 100000\n"}, 2),
        (32, "0::/", {"cpu.max": "50000 100000\n"}, 1),
        (2, "0::/", {"cpu.max": "800000 100000\n"}, 2),
        (32, "0::/a/b", {"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "600000 100000\n"}, 4),
        (32, "0::/a", {"other/cpu.max": "100000 100000\n"}, 16),
        (32, "4:cpu,cpuacct:/job", VERSION_1 | {"cpu/job/cpu.cfs_quota_us": "500000\n"}, 5),
        (32, "4:cpu,cpuacct:/job", VERSION_1 | {"cpu/job/cpu.cfs_quota_us": "-1\n"}, 16),
    ],
)
def test_usable_cores_on_a_machine_with_16(cores_given, allowed, membership, files, expected):
    files = {f"fs/cgroup/{name}": text for name, text in files.items()}
    assert cores_given(range(allowed), files | ({"membership": membership} if membership else {})) == expected


def processor(siblings, capacities=()):
    """The files of a processor whose CPUs have these siblings and capacities."""
    columns = {"topology/thread_siblings_list": siblings, "cpu_capacity": capacities}
    return {
        f"devices/system/cpu/cpu{cpu}/{name}": f"{value}\n"
        for name, values in columns.items()
        for cpu, value in enumerate(values)
    }


TWO_THREADS_A_CORE = processor(["0,4", "1,5", "2,6", "3,7"] * 2, [1024] * 8)
INTEL = processor(["0-1", "0-1", "2-3", "2-3", *range(4, 12)]) | {"devices/cpu_core/cpus": "0-3\n"}
ARM = processor(range(8), [261] * 4 + [871] * 3 + [1024])


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (TWO_THREADS_A_CORE, range(8), 4),
        (TWO_THREADS_A_CORE, [0, 1, 2], 3),
        (TWO_THREADS_A_CORE, [0, 1, 4, 5], 2),
        (TWO_THREADS_A_CORE | {"fs/cgroup/cpu.max": "300000 100000\n"}, range(8), 3),
        (INTEL, range(12), 2),
        (INTEL, range(2, 8), 1),
        (INTEL, range(4, 12), 8),
        (INTEL | {"devices/cpu_core/cpus": "\n"}, range(12), 10),
        (processor(range(14)) | {"devices/cpu_core/cpus": "0-1,6,10-13\n"}, range(14), 7),
        (ARM, range(8), 4),
        (ARM, range(6), 2),
        (ARM, range(3), 3),
    ],
)
def test_only_physical_performance_cores_count(cores_given, files, allowed, expected):
    assert cores_given(allowed, files) == expected


@pytest.mark.parametrize(("known", "expected"), [({b"hw.perflevel0.physicalcpu": 6}, 6), ({}, 16)])
def test_a_mac_counts_its_performance_cores(cores_given, monkeypatch, known, expected):
    def sysctlbyname(name, value, *_):
        if name in known:
            value[0] = known[name]

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert cores_given(range(32), {}) == expected


def test_a_thread_count_stays_with_its_thread():
    def on_a_new_thread(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    before = torch.get_num_threads(), on_a_new_thread(torch.get_num_threads)
    assert on_a_new_thread(lambda: set_torch_threads(7) or torch.get_num_threads()) == 7
    assert (torch.get_num_threads(), on_a_new_thread(torch.get_num_threads)) == before
