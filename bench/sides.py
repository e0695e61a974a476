"""Runs each side of a comparison in a process of its own.

In one process the engines would share OpenMP runtimes and allocators, and slow one another. Some peers also need
other versions of libraries: `make bench` installs those in folders that go first on the peer's path.
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

import psutil

ROOT = Path(__file__).parent.parent


class Side:
    """An instance of `peer`, which is "module.Class" inside `bench.peers`. Arguments and results travel as JSON."""

    def __init__(
        self, peer: str, environment: dict[str, str] | None = None, checkout: Path = ROOT, **arguments: Any
    ) -> None:
        self.peer, self.arguments, self.environment = peer, arguments, environment or {}
        self.instruction_set: str | None = None  # Known once its `with` block has ended.
        shared = {"OMP_NUM_THREADS": str(arguments["threads"]), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, peer], cwd=checkout, env=os.environ | shared | self.environment,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip
        self.call("__init__", **arguments)

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        print(json.dumps([method, arguments, keywords]), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise RuntimeError(f"{self.peer}.{method} ended with exit status {self.process.wait()}")
        return json.loads(reply)

    def resident_megabytes(self) -> float:
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    def close(self) -> None:
        if self.process.poll() is None:
            self.process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None and self.process.poll() is None:  # Asked last, so that no start-up time includes it.
                self.instruction_set = self.call("instruction_set")
        finally:
            self.close()


def with_libraries(name: str) -> dict[str, str]:
    """The environment of a peer that has libraries of its own."""
    if not (path := Path(sys.prefix, "peers", name)).is_dir():
        raise RuntimeError(f"{path} is missing: `make bench` installs it")
    return {"PYTHONPATH": str(path)}


def _serve(peer: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints must not be taken for a reply.
    module, name = peer.split(".")
    kind = getattr(importlib.import_module(f"bench.peers.{module}"), name)
    instance = kind.__new__(kind)
    for line in sys.stdin:
        method, arguments, keywords = json.loads(line)
        print(json.dumps(getattr(instance, method)(*arguments, **keywords)), file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
