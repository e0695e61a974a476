"""Runs each stage in a process of its own.

Compiling takes most of the time and one core for each stage, so several stages prepare at once. When one is ready
to be timed, all the others are suspended until it has ended, or says that it will share the machine again.
"""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bench.gpu_check.records import FAILED, PASSED, READY, SHARING, SKIPPED, Record
from bench.gpu_check.stages import Stage

ROOT = Path(__file__).parents[2]
_TICK = 0.1  # Seconds between looks at the stages.


class _Process:
    """A stage that has begun, with the compilers that it starts."""

    def __init__(self, stage: Stage, folder: Path, device: str, environment: dict[str, str], deadline: float) -> None:
        self.stage, self.seconds, self._path = stage, 0.0, folder / f"{stage.name}.json"
        Record().write(self._path)
        command = [sys.executable, "-u", "-m", "bench.gpu_check.worker", self._path, device, str(deadline)]
        with (folder / f"{stage.name}.log").open("wb") as log:
            self._process = subprocess.Popen(
                [*command, stage.work, *stage.arguments], cwd=ROOT, env=environment, process_group=0,
                stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0,
            )  # fmt: skip

    @property
    def status(self) -> str:
        return Record.read(self._path).status

    @property
    def is_over(self) -> bool:
        return self._process.poll() is not None or self.seconds > self.stage.seconds

    def go(self) -> None:
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def end(self) -> Record:
        """Kill what is left of it. The rows that it has written are kept, however it ended."""
        status = self._process.poll()
        self.send(signal.SIGKILL)
        self._process.communicate()
        record = replace(Record.read(self._path), seconds=round(self.seconds, 1))
        if record.status not in (PASSED, FAILED, SKIPPED):
            record.status = "timed out" if status is None else "crashed"
            record.reason = f"stopped after {self.seconds:.0f} s" if status is None else f"exit status {status}"
        record.write(self._path)
        return record


def supervise(
    stages: Sequence[Stage], folder: Path, device: str, environment: dict[str, str], *,
    jobs: int, gigabytes: float, deadline: float,
) -> Iterator[tuple[Stage, Record]]:  # fmt: skip
    """Yield each stage as it ends. They begin in order, as `jobs` and the GPU's `gigabytes` allow."""
    waiting, running = deque(stages), []
    timed: _Process | None = None

    def unstarted(stage: Stage, status: str, reason: str) -> tuple[Stage, Record]:
        (record := Record(status, reason)).write(folder / f"{stage.name}.json")
        return stage, record

    try:
        while (waiting or running) and (now := time.monotonic()) < deadline:
            while waiting and not timed and len(running) < jobs:
                if waiting[0].gigabytes > gigabytes:
                    stage = waiting.popleft()
                    yield unstarted(stage, SKIPPED, f"it needs {stage.gigabytes:g} GB, and {gigabytes:.0f} are free")
                elif waiting[0].gigabytes + sum(each.stage.gigabytes for each in running) <= gigabytes:
                    running.append(_Process(waiting.popleft(), folder, device, environment, deadline))
                else:
                    break
            if not timed and (timed := next((each for each in running if each.status == READY), None)):
                for other in set(running) - {timed}:
                    other.send(signal.SIGSTOP)
                timed.go()
            time.sleep(_TICK)
            for process in [timed] if timed else list(running):
                process.seconds += time.monotonic() - now
                if process.is_over:
                    running.remove(process)
                    yield process.stage, process.end()
            if timed and (timed not in running or timed.status == SHARING):
                if timed in running:
                    timed.go()
                timed = None
                for other in running:
                    other.send(signal.SIGCONT)
        while running:
            process = running.pop(0)
            yield process.stage, process.end()
        for stage in waiting:
            yield unstarted(stage, "not run", "the time was up")
    finally:
        for process in running:
            process.end()
