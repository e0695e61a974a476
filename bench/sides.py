"""Runs each side of a comparison in a process of its own.

In one process the engines would share OpenMP runtimes and allocators, and slow one another. Some peers stay out
of the environment: `make bench` installs each in a folder of its own, which goes first on that side's path.
"""

import importlib
import json
import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import psutil

ROOT = Path(__file__).parent.parent
PEERS = Path(sys.prefix, "peers")


class Side:
    """An instance of `peer`, which is "module.Class" inside `bench.peers`. Arguments and results travel as JSON."""

    def __init__(
        self, peer: str, environment: dict[str, str] | None = None, checkout: Path = ROOT, **arguments: Any
    ) -> None:
        self.peer, self.arguments, self.environment = peer, arguments, environment or {}
        self.engine = peer.split(".")[1]
        self.instruction_set: str | None = None  # It is known once the side has finished.
        shared = {"OMP_NUM_THREADS": str(arguments["threads"]), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, peer], cwd=checkout, env=os.environ | shared | self.environment,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip
        self.load_seconds: float | None = self.call("__init__", **arguments)  # This leaves out start-up and imports.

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

    def finish(self) -> None:
        """Close it after asking for its instruction set, which comes last so that no start-up time includes it."""
        try:
            if self.process.poll() is None:
                self.instruction_set = self.call("instruction_set")
        finally:
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.close() if error else self.finish()


def library_version(name: str) -> str | None:
    """The version of a library in this environment or in a peer's folder of that name, if it is installed."""
    return next((each.version for each in distributions(name=name, path=[str(PEERS / name), *sys.path])), None)


def with_libraries(name: str) -> dict[str, str]:
    """The environment of a peer that has libraries of its own."""
    if not (path := PEERS / name).is_dir():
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
        start = perf_counter()
        result = getattr(instance, method)(*arguments, **keywords)
        print(json.dumps(perf_counter() - start if method == "__init__" else result), file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
