"""Loads and uses a model in a child process, which has a cap on its memory and on the time for each model."""

import os
import resource
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from faulthandler import cancel_dump_traceback_later, dump_traceback_later
from typing import NamedTuple

import psutil

from lockstep import Engine
from tests.damage.children import CHILDREN

MEMORY = 1 << 30  # A trial may map so many bytes, beyond those of a process that has run an undamaged model.
CPU_SECONDS, WALL_SECONDS = 5, 120  # The second only ends a deadlock, so a busy machine does not reach it.
TEXT = "The sea is cold<s> and 12 owls 🦉 don't\n\n  mind</s>"
_OPTIONS = {"compile": "eager", "threads": 1, "device": "cpu", "max_batch": 1, "kv_cache_memory_bytes": 1 << 22}


class Failure(NamedTuple):
    kind: str
    message: str
    origin: str = ""


class Outcome(NamedTuple):
    results: dict[str, object]  # It has a value or a `Failure` for each of `USES`, or else a `Failure` for "load".
    warnings: tuple[str, ...] = ()


def _tokens(engine):
    tokenizer = engine.tokenizer
    return tokenizer and (tokenizer.encode(TEXT), tokenizer.encode_continuation(TEXT), tokenizer.decode(range(320)))


USES = {
    "scores": lambda engine: engine.score([1, 2, 3], list(range(4, 20))).logprobs,
    "tokens": _tokens,
    "chat": lambda engine: engine.tokenizer and engine.tokenizer.encode_chat([{"role": "user", "content": TEXT}]),
    "ends": lambda engine: engine.stats()["eos_token_ids"],
}


def observe(options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        if isinstance(engine := _attempt(lambda: Engine.load(**_OPTIONS | options)), Failure):
            return Outcome({"load": engine})
        with engine:
            results = {name: _attempt(use, engine) for name, use in USES.items()}
    return Outcome(results, tuple(str(warning.message) for warning in caught))


def _attempt(function, *arguments):
    try:
        return function(*arguments)
    except BaseException as error:  # A panic in Rust is no `Exception`.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Failure(type(error).__name__, str(error), f"{frame.filename}:{frame.lineno}")


class Child:
    """It runs one trial after another. If a trial kills it, that is the outcome, and a new child takes over."""

    def __init__(self, undamaged):
        self._undamaged, self._pool = undamaged, None

    def run(self, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, CHILDREN, _cap_memory, (self._undamaged,))
        try:
            return self._pool.submit(_within_time, function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            return Outcome({"load": Failure("death", "the process crashed, or ran out of time")})

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _cap_memory(undamaged):
    os.environ["RUST_BACKTRACE"] = "0"
    observe(undamaged)  # The kernels may have to be compiled, which no cap should count.
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_DATA, psutil.Process().memory_info().data + MEMORY)


def _within_time(function, *arguments):
    _limit(resource.RLIMIT_CPU, round(time.process_time()) + CPU_SECONDS)
    dump_traceback_later(WALL_SECONDS, exit=True)
    try:
        return function(*arguments)
    finally:
        cancel_dump_traceback_later()


def _limit(kind, amount):
    resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1]))
