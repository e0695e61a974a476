"""What becomes of a background build when its process ends. A shell script stands in for the exporter."""

import os
import select
import subprocess
import sys

import pytest

PROGRAM = """
import sys
from lockstep import Engine
from lockstep.kernels.cpu.build import load_kernels

load_kernels()  # From the user's cache, which saves building them again.
model, cache, sys.executable = sys.argv[1:]
with Engine.load(model, device="cpu", threads=1, cache_dir=cache):
    input()
"""
# It speaks once it has its recipe, and again if it lives to be answered.
EXPORTER = """#!/bin/sh
cat > /dev/null
exec 3< "$0.in" > "$0.out"
echo started
read line <&3
echo finished
"""


def read_line(pipe):
    assert select.select([pipe], [], [], 120)[0]
    return os.read(pipe, 100)


@pytest.mark.parametrize(("usable", "last_words"), [(True, b"finished\n"), (False, b"")])
def test_a_build_outlives_its_process_only_if_its_result_can_be_kept(tiny, tmp_path, usable, last_words):
    exporter, cache = tmp_path / "exporter", tmp_path / "cache"
    exporter.write_text(EXPORTER)
    exporter.chmod(0o700)
    cache.mkdir() if usable else cache.touch()
    for pipe in ("exporter.in", "exporter.out"):
        os.mkfifo(tmp_path / pipe)
    with (
        open(tmp_path / "exporter.in", "r+b", buffering=0) as ask,
        open(os.open(tmp_path / "exporter.out", os.O_RDONLY | os.O_NONBLOCK), "rb") as hear,
    ):
        command = [sys.executable, "-c", PROGRAM, tiny().folder, cache, exporter]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
            assert read_line(hear.fileno()) == b"started\n"
            _, errors = run.communicate(b"\n", timeout=120)  # It would hang if the build held these pipes.
        assert run.returncode == 0, errors
        ask.write(b"\n")
        assert read_line(hear.fileno()) == last_words
