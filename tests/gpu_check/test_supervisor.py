"""No stage's trouble costs another its results."""

import math
import os
import time
from contextlib import suppress

import psutil

from bench.gpu_check.records import Record
from bench.gpu_check.stages import Stage, pick
from bench.gpu_check.supervisor import supervise
from tests.engine.support import PATIENCE


def stage(name, *arguments, seconds=PATIENCE, gigabytes=1):
    return Stage(name, f"tests.gpu_check.troubles.{name}", seconds, gigabytes, tuple(map(str, arguments)))


def endings(stages, folder, **limits):
    return supervise(
        stages, folder, "cpu", dict(os.environ), **{"jobs": 2, "gigabytes": 2, "deadline": math.inf} | limits
    )


def run(stages, folder, **limits):
    records = {each.name: record for each, record in endings(stages, folder, **limits)}
    assert records == {each.name: Record.read(folder / f"{each.name}.json") for each in stages}
    return records


def test_a_crash_keeps_its_rows_and_later_stages_run_if_they_fit(tmp_path):
    records = run([stage("crash"), stage("hang", gigabytes=3), stage("fail_twice", gigabytes=2)], tmp_path)
    assert list(records) == ["hang", "crash", "fail_twice"]  # The last had to wait for the first one's memory.
    assert (records["crash"].status, records["crash"].rows) == ("crashed", [{"figure": 1}])
    assert (records["hang"].status, records["hang"].reason) == ("skipped", "it needs 3 GB, and 2 are free")
    assert (records["fail_twice"].status, records["fail_twice"].reason) == ("failed", "raising; NaN")
    assert "ZeroDivisionError" in (tmp_path / "fail_twice.log").read_text()


def test_a_stage_is_timed_while_the_others_are_suspended(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    records = run([stage("wait_for", first, second), stage("time_beside", second, first)], tmp_path)
    assert [(name, record.status) for name, record in records.items()] == [
        ("time_beside", "passed"),
        ("wait_for", "passed"),
    ]


def test_a_stage_can_share_the_machine_again_between_its_timings(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    records = run([stage("wait_for", first, second), stage("time_twice", second, first)], tmp_path)
    assert (records["wait_for"].status, records["time_twice"].rows) == ("passed", [{"figure": 4}] * 2)


def test_a_stage_ends_at_its_own_limit(tmp_path):
    assert run([stage("hang", tmp_path / "ids", seconds=0.2)], tmp_path)["hang"].status == "timed out"


def test_the_deadline_ends_a_stage_with_its_children_and_starts_no_other(tmp_path, monkeypatch):
    def clock():
        """The time is up once the stage has written its row."""
        with suppress(FileNotFoundError):
            return float(len(Record.read(tmp_path / "hang.json").rows))
        return 0.0

    monkeypatch.setattr("bench.gpu_check.supervisor.time", type("", (), {"monotonic": clock, "sleep": time.sleep}))
    records = run([stage("hang", tmp_path / "ids"), stage("crash")], tmp_path, jobs=1, deadline=1)
    assert [(record.status, record.rows) for record in records.values()] == [
        ("timed out", [{"figure": 2}]),
        ("not run", []),
    ]
    for number in map(int, (tmp_path / "ids").read_text().split()):
        with suppress(psutil.NoSuchProcess):
            process, limit = psutil.Process(number), time.monotonic() + PATIENCE
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < limit, "a process outlived its stage"
                time.sleep(0.05)


def test_stages_are_picked_by_name_or_first_words_and_keep_their_order():
    picked = [each.name for each in pick(["modes-torchtune", "decode-8B", "values"])]
    assert picked == ["values", "decode-8B", "modes-torchtune-default", "modes-torchtune-reduce-overhead"]
