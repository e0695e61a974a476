"""Stages that go wrong, for the supervisor's tests."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from bench.gpu_check.setting import ALONE, SHARED, judge


def crash(setting):
    yield {"figure": 1}
    os.kill(os.getpid(), signal.SIGKILL)


def fail_twice(setting):
    yield judge("raising", lambda: 1 / 0, 1)
    yield judge("NaN", lambda: float("nan"), 1)
    yield judge("sound", lambda: 1, 1)


def hang(setting, file):
    compiler = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(file).write_text(f"{os.getpid()} {compiler.pid}")
    yield {"figure": 2}
    time.sleep(600)


def wait_for(setting, file, other):
    """It ends only if it is resumed after `time_beside` has had its turn."""
    Path(file).write_text(str(os.getpid()))
    while not Path(other).exists():
        time.sleep(0.05)
    yield {"figure": 3}


def time_beside(setting, file, other):
    while not (Path(other).exists() and Path(other).read_text()):
        time.sleep(0.05)
    yield ALONE
    neighbour = psutil.Process(int(Path(other).read_text()))
    while neighbour.status() != psutil.STATUS_STOPPED:  # A signal takes a moment to arrive.
        time.sleep(0.05)
    Path(file).touch()
    yield {"figure": 4}


def time_twice(setting, file, other):
    """Between its turns it waits for its neighbour to run again."""
    for _ in range(2):
        yield from time_beside(setting, f"{file}.unseen", other)
        yield SHARED
        while psutil.Process(int(Path(other).read_text())).status() == psutil.STATUS_STOPPED:
            time.sleep(0.05)
    Path(file).touch()
