"""Many unruly clients against `lockstep serve`: `python -m bench.soak --seconds 600 [--model NAME]`.

It passes if every token that arrives has the bits that it has when its request runs alone, no page is held at the end,
the server's memory has stopped growing, and SIGTERM ends the server cleanly.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from lockstep import Engine, SamplingParams

GROWTH_LIMIT = 16e6  # Bytes, from the second quarter of the run to the last.
PATIENCE = 300  # Seconds for any one reply.


@dataclass
class Output:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, reply: dict[str, Any]) -> None:
        [choice] = reply["choices"]
        self.text += choice["text"]
        self.token_ids += choice["token_ids"]
        self.logprobs += choice["logprobs"]["token_logprobs"]
        self.finish_reason = choice["finish_reason"]

    def begins(self, whole: "Output") -> bool:
        count = len(self.token_ids)
        same_tokens = (self.token_ids, self.logprobs) == (whole.token_ids[:count], whole.logprobs[:count])
        return same_tokens and whole.text.startswith(self.text)


@dataclass(frozen=True)
class Case:
    body: dict[str, Any]
    alone: Output


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    preempted: int = 0
    faults: list[str] = field(default_factory=list)
    resident: list[int] = field(default_factory=list)  # The server's memory, at even intervals.
    latency: float = 1.0  # Of the last request that finished.

    @property
    def growth(self) -> float:
        quarter = max(1, len(self.resident) // 4)
        return median(self.resident[-quarter:]) - median(self.resident[quarter : 2 * quarter] or self.resident)


def make_cases(engine: Engine, count: int, seed: int) -> list[Case]:
    """Requests of mixed lengths and settings, many with a common prefix, each run alone."""
    chance, cases = random.Random(seed), []
    prose, room = engine.encode(topics["types"][:20_000]), engine.stats()["max_seq_len"]
    for _ in range(count):
        start, length = 100 * chance.randrange(8), round(min(room - 1, 400) ** chance.random())
        settings = {
            "max_tokens": round(96 ** chance.random()),
            "temperature": chance.choice([0, 0.7, 1]),
            "top_k": chance.choice([0, 0, 20]),
            "top_p": chance.choice([1, 1, 0.9]),
            "repetition_penalty": chance.choice([1, 1, 1.2]),
            "stop": chance.choice([[], [], [".", " of the"]]),
            "seed": chance.getrandbits(32),
        }
        prompt = prose[start : start + length]
        out = engine.generate(prompt, SamplingParams(**settings))
        body = settings | {"prompt": prompt, "logprobs": 0, "return_token_ids": True}
        cases.append(Case(body, Output(out.text, out.token_ids, out.logprobs, out.finish_reason)))
    return cases


@contextmanager
def serving(flags: Sequence[str]) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """A server on a free loopback port, and its URL."""
    command = [sys.executable, "-c", "from lockstep.apps.cli import main; main()", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            while "serving" not in (line := server.stderr.readline()):
                if not line:
                    raise RuntimeError("the server did not start")
                sys.stderr.write(line)
            threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
            yield server, line.split()[-1].removesuffix("/v1")
        finally:
            server.kill()


async def ask(http: httpx.AsyncClient, case: Case, stream: bool, output: Output, most_tokens: float) -> None:
    async with http.stream("POST", "/v1/completions", json=case.body | {"stream": stream}) as response:
        response.raise_for_status()
        if not stream:
            output.add(json.loads(await response.aread()))
            return
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                output.add(json.loads(line.removeprefix("data: ")))
                if len(output.token_ids) >= most_tokens:
                    return


async def client(url: str, cases: list[Case], seed: str, requests: int, deadline: float, tally: Tally) -> None:
    """Of its requests, 60% are read to the end, 20% cancelled after some tokens and 20% dropped at any moment."""
    chance = random.Random(seed)
    # Plain HTTP on loopback needs no certificates, and loading them for each client is slow.
    async with httpx.AsyncClient(base_url=url, timeout=PATIENCE, trust_env=False, verify=False) as http:
        for _ in range(requests):
            if (started := time.monotonic()) > deadline:
                return
            case, output = chance.choice(cases), Output()
            plan = chance.choices(["finished", "cancelled", "dropped"], [3, 1, 1])[0]
            stream, share = chance.random() < 0.5 or plan == "cancelled", chance.random()
            most_tokens = share * len(case.alone.token_ids) if plan == "cancelled" else float("inf")
            try:
                async with asyncio.timeout(share * tally.latency if plan == "dropped" else None):
                    await ask(http, case, stream, output, most_tokens)
            except TimeoutError:
                pass
            except (httpx.HTTPError, KeyError) as error:
                tally.faults.append(f"a request failed: {error!r}")
                return
            if output.finish_reason:
                plan, tally.latency = "finished", time.monotonic() - started
            if not (output == case.alone if plan == "finished" else output.begins(case.alone)):
                tally.faults.append(f"request {cases.index(case)} differs from its result alone")
            tally.outcomes[plan] += 1
            tally.tokens += len(output.token_ids)


async def crowd(url: str, server: psutil.Process, cases: list[Case], options: argparse.Namespace) -> Tally:
    tally, deadline = Tally(), time.monotonic() + options.seconds
    clients = [
        asyncio.create_task(client(url, cases, f"{options.seed} {number}", options.requests, deadline, tally))
        for number in range(options.clients)
    ]
    while not all(task.done() for task in clients):
        await asyncio.wait(clients, timeout=options.seconds / 100)
        tally.resident.append(server.memory_info().rss)
    await asyncio.gather(*clients)
    return tally


def metrics(url: str) -> dict[str, float]:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    return {family.name: family.samples[0].value for family in families if family.samples}


def is_idle(url: str, max_batch: int) -> bool:
    """A dropped request takes a moment to be noticed."""
    held = "running", "queued", "admitted", "kv_cache_used_bytes"
    idle = {"lockstep_free_slots": max_batch} | {f"lockstep_{name}": 0 for name in held}
    for _ in range(100):
        if idle.items() <= metrics(url).items():
            return True
        time.sleep(0.1)
    return False


def soak(options: argparse.Namespace) -> Tally:
    shared = {"weights": options.weights, "threads": options.threads}
    with Engine.load(options.model, compile="eager", max_batch=1, enable_prefix_caching=False, **shared) as engine:
        cases = make_cases(engine, options.cases, options.seed)
        stats = engine.stats()
    settings = shared | {"model": options.model, "compile": options.compile, "max-batch": options.max_batch}
    if options.pool_share:
        lengths = sorted(len(case.body["prompt"]) + len(case.alone.token_ids) for case in cases)
        tokens = max(options.pool_share * sum(lengths[-options.max_batch :]), lengths[-1] + 16)
        settings["kv-cache-memory-bytes"] = round(stats["kv_cache_memory_bytes"] * tokens / stats["max_seq_len"])
    with serving([f"--{name}={value}" for name, value in settings.items() if value]) as (server, url):
        tally = asyncio.run(crowd(url, psutil.Process(server.pid), cases, options))
        if not is_idle(url, options.max_batch):
            tally.faults.append("pages or places in the queue are still held")
        tally.preempted = int(metrics(url)["lockstep_preempted"])
        if options.pool_share and not tally.preempted:
            tally.faults.append("the pool was never full, so preemption went untested")
        server.terminate()
        if status := server.wait(PATIENCE):
            tally.faults.append(f"the server ended with status {status}")
    if tally.growth > GROWTH_LIMIT:
        tally.faults.append(f"memory grew by more than {GROWTH_LIMIT / 1e6:.0f} MB")
    if not tally.outcomes["finished"]:
        tally.faults.append("no request finished")
    return tally


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="no request starts after this")
    parser.add_argument("--requests", type=int, default=2000, help="the most that one client makes")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--cases", type=int, default=96, help="how many different requests there are")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="exact")
    parser.add_argument("--compile", default="replay", help="the server's; requests run alone are always eager")
    parser.add_argument("--max-batch", type=int, default=8)
    parser.add_argument(
        "--pool-share", type=float, help="shrink the KV cache to this share of what a batch of the longest cases needs"
    )
    parser.add_argument("--threads", type=int)
    return parser.parse_args(arguments)


def main() -> None:
    tally = soak(parse())
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in tally.outcomes.most_common())
    print(f"requests: {outcomes}; {tally.tokens} tokens compared; {tally.preempted} preemptions")
    print(f"memory: {max(tally.resident) / 1e6:.0f} MB at most; {tally.growth / 1e6:+.1f} MB from quarter 2 to 4")
    for fault, count in Counter(tally.faults).most_common(10):
        print(f"FAULT: {fault} ({count} times)")
    if tally.faults:
        sys.exit(1)
    print("passed: the same bits as alone, no page held, memory flat")


if __name__ == "__main__":
    main()
