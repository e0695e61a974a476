"""Lockstep inside an application."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection

import numpy as np

from bench.contest import SPEED, Contest, comparison
from bench.material import HEADLINE, english, source, tokenizer
from bench.sides import Side
from bench.turns import Figure, take_turns

CLIENTS, CONTEXT, NEW = 8, 32, 128
KEYS, KEY_INTERVAL, BUDGET = 60, 0.06, 0.1  # Keys in a round, and seconds.
# No reply can finish this list within its few tokens, so constrained and plain requests make equally many.
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
PEOPLE = {
    "type": "array",
    "minItems": 20,
    "items": PERSON | {"required": ["name", "age"], "additionalProperties": False},
}
DEMANDING = {
    "repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2, "top_p": 0.9, "json_schema": PEOPLE,
}  # fmt: skip


@comparison(HEADLINE, "135M")
def sampling(contest: Contest) -> Iterator[Figure]:
    """A batch of 32 in int8 with penalties, top-p and a JSON schema, beside plain sampling."""
    ours, speed = (
        contest.lockstep("int8", max_batch=32),
        partial(contest.throughput, 32, 2, 16, temperature=0.8, seed=0),
    )
    results = take_turns({"all": partial(speed(**DEMANDING), ours), "plain": partial(speed(), ours)}, contest.rounds)
    measure, target = "Batch of 32 with penalties, top-p and a schema, int8", 0.9 if contest.model == HEADLINE else None
    yield Figure(measure, SPEED, results["all"], "plain sampling", results["plain"], target)


@comparison("135M", rounds=3)
def chat_turn(contest: Contest) -> Iterator[Figure]:
    """The first token of a turn of 20 tokens after 1,000 of history, with prefix reuse and without."""
    reusing = contest.lockstep(reuse=True)

    def milliseconds(side: Side, turn: int) -> float:
        [ids] = contest.passages(1020, 1, turn)
        if side is reusing:
            side.call("generate", [ids[:1000]], 1)
        return 1e3 * side.call("generate", [ids], 1)["total"]

    peers = {"no reuse": (contest.shared(), 10)}
    yield from contest.against("First token of a chat turn", "ms", milliseconds, reusing, peers)


@comparison("135M", by_name=True)
def http(contest: Contest) -> Iterator[Figure]:
    """Eight clients of `lockstep serve` on the same machine, beside a batch of eight in a process."""
    model = source(contest.model)
    port = _start_server(contest, model)

    def complete(stream: bool, prompt: list[int]) -> int:
        body = {"model": model, "prompt": prompt, "max_tokens": NEW, "temperature": 0, "ignore_eos": True}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise RuntimeError(f"the server answered {response.status}: {text}")
        last = text.split("\n\n")[-3].removeprefix("data: ") if stream else text  # Then come [DONE] and nothing.
        return json.loads(last)["usage"]["completion_tokens"]

    def clients(stream: bool, turn: int) -> float:
        prompts, start = contest.passages(CONTEXT, CLIENTS, turn), time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            return sum(pool.map(partial(complete, stream), prompts)) / (time.perf_counter() - start)

    sides = {"whole": partial(clients, False), "streamed": partial(clients, True)}
    direct = partial(contest.throughput(CLIENTS, CONTEXT, NEW), contest.shared())
    results = take_turns(sides | {"direct": direct}, contest.rounds)
    for name in sides:
        yield Figure(f"Eight HTTP clients, {name}", SPEED, results[name], "in process", results["direct"], 0.85)


def _start_server(contest: Contest, model: str) -> int:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = f"--port {port} --device cpu --threads {contest.threads} --compile {contest.compile}".split()
    command = [sys.executable, "-m", "lockstep", "serve", "--model", model, "--no-enable-prefix-caching", *flags]
    server = contest.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
    contest.callback(server.terminate)
    while server.poll() is None:
        with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return port
        time.sleep(0.2)
    raise RuntimeError(f"the server ended with exit status {server.returncode}")


@comparison("135M", by_name=True)
def autocomplete(contest: Contest) -> Iterator[Figure]:
    """The first token after a key press that cancels the last suggestion, beside llama.cpp. Both reuse prefixes."""
    text, encode = english(), tokenizer(contest.model).encode

    def waits(side: Side, turn: int, keys: int = KEYS) -> list[float]:
        start = turn * 5000 % (len(text) - 2000)
        opened, *typed = (encode(text[start : start + 1500 + key]).ids for key in range(keys + 1))
        side.call("generate", [opened], 1)
        return side.call("type_keys", typed, KEY_INTERVAL, BUDGET)

    peer = contest.llama_cpp("Q8_0", "typing", lambda side, turn: 1 / np.median(waits(side, turn, 10)), reuse=True)
    results = contest.race(waits, {"ours": contest.lockstep("int8", reuse=True), "theirs": peer})
    for percent in (50, 99):  # Over the keys of all rounds: one round has too few for a p99.
        ours, theirs = (1e3 * float(np.percentile(results[name], percent)) for name in ("ours", "theirs"))
        yield Figure(f"Key press to first token, int8, p{percent}", "ms", [ours], "llama.cpp Q8_0", [theirs])
