"""Runs the command line for tests: in this process, or as a real one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from unittest.mock import patch

import pytest
import typer

from lockstep.apps.cli import main

QUICK = {"compile": "eager", "threads": 1, "device": "cpu"}


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def read_jsonl(path):
    return [strict_json(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path


def on(folder):
    """The flags that load a checkpoint quickly, on the CPU."""
    return "--model", folder, "--compile", "eager", "--threads", 1, "--device", "cpu"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [strict_json(line) for line in self.out.splitlines()]

    def refused(self, cause):
        assert self.status != 0 and self.out == ""
        [line] = self.err.splitlines()
        assert line.startswith("lockstep: error: ") and cause in line, line


def require_typer():
    """In a checkout that was never installed, nothing has enforced the floor of typer."""
    if not hasattr(typer, "TyperException"):
        pytest.skip(f"the command line needs a newer typer than {typer.__version__}")


def run(*arguments, stdin=b""):
    """`stdin` is bytes or an open file."""
    require_typer()
    out, err = StringIO(), StringIO()
    with tempfile.TemporaryFile() as piped:
        if isinstance(stdin, bytes):
            piped.write(stdin)
            piped.seek(0)
            stdin = piped
        with (
            patch("sys.stdin", stdin),
            redirect_stdout(out),
            redirect_stderr(err),
            pytest.raises(SystemExit) as ended,
        ):
            main(list(map(str, arguments)))
    return Outcome(ended.value.code, out.getvalue(), err.getvalue())


def spawn(*arguments, **options):
    require_typer()
    command = [sys.executable, "-m", "lockstep", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **options)


def wait_until(condition, process=None):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.002)


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0
