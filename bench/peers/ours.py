"""Lockstep, through its public API."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from time import perf_counter
from typing import Any

import torch

from bench.material import WEIGHTLESS, folder, source
from lockstep import Engine, SamplingParams
from lockstep.kernels.cpu.loading import loaded_isa

GREEDY = SamplingParams(temperature=0, ignore_eos=True)


class Lockstep:
    def __init__(self, model: str, threads: int, reuse: bool = False, draft: str | None = None, **options: Any) -> None:
        checkpoint: Any = source(model)
        if model in WEIGHTLESS:
            from lockstep.apps.bench.internals import open_model

            checkpoint = open_model(folder(model) / "config.json", torch.device("cpu"), options["weights"])
        self.engine = Engine.load(
            checkpoint, device="cpu", backend="cpu", threads=threads, enable_prefix_caching=reuse,
            draft=draft and source(draft), **options,
        )  # fmt: skip

    @staticmethod
    def instruction_set() -> str:
        return loaded_isa().upper()

    def stats(self) -> dict[str, Any]:
        return self.engine.stats()

    def load_adapter(self, name: str, source: str) -> None:
        self.engine.load_adapter(name, source)

    def generate(self, prompts: list, new: int, adapters: Sequence[str | None] = (None,), **settings: Any) -> dict:
        """`settings` are fields of `SamplingParams`. The prompts take the `adapters` in turn."""
        own = replace(GREEDY, max_tokens=new, **settings)
        params = [replace(own, adapter=name) for _, name in zip(prompts, cycle(adapters))]
        start = perf_counter()
        completions = self.engine.generate_batch(prompts, params)
        total = perf_counter() - start
        if error := next((each.error for each in completions if each.error), None):
            raise error
        first = completions[0].timings.time_to_first_token
        return {"first": first, "total": total, "tokens": [each.token_ids for each in completions]}

    def op_seconds(self, op: str, token: int, steps: int) -> float:
        """The mean time that a decoding step spends in `torch.ops.lockstep.<op>`.

        The profiler sees single ops only with `compile="eager"`. The prompt is one token, so no pass is a prefill.
        """
        from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile

        all_threads = _ExperimentalConfig(profile_all_threads=True)  # The engine steps on a thread of its own.
        with profile(activities=[ProfilerActivity.CPU], experimental_config=all_threads) as profiler:
            self.generate([[token]], steps)
        microseconds = [event.cpu_time_total for event in profiler.events() if event.name == f"lockstep::{op}"]
        if not microseconds or len(microseconds) % steps:
            raise RuntimeError(f"the profiler saw {len(microseconds)} calls of {op} in {steps} steps")
        return sum(microseconds) / steps / 1e6

    def type_keys(self, prompts: list[list[int]], interval: float, budget: float) -> list[float]:
        """The seconds from each key press to its first token. Generation goes on until the next press."""
        params, waits, pressed = replace(GREEDY, timeout=budget), [], perf_counter()
        for prompt in prompts:
            with self.engine.stream(prompt, params) as stream:
                answered = next(stream).token_ids
                waits.append(perf_counter() - pressed if answered else max(budget, perf_counter() - pressed))
                pressed = max(pressed + interval, perf_counter())
                time.sleep(max(0, pressed - perf_counter()))
        return waits
