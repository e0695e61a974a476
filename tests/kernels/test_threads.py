import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from lockstep.support.cores import set_torch_threads, usable_cores

VERSION_1 = {"cpu/job/cpu.cfs_period_us": "100000\n"}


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
def test_usable_cores_on_a_machine_with_16(tmp_path, monkeypatch, allowed, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32 if logical else 16)
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path, tmp_path / "membership") == expected


def test_a_thread_count_stays_with_its_thread():
    def on_a_new_thread(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    before = torch.get_num_threads(), on_a_new_thread(torch.get_num_threads)
    assert on_a_new_thread(lambda: set_torch_threads(7) or torch.get_num_threads()) == 7
    assert (torch.get_num_threads(), on_a_new_thread(torch.get_num_threads)) == before
