"""The fused sampler beside the usual ways to sample in PyTorch."""

from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch
from torch import Tensor

from lockstep.apps.bench.internals import compile_apart, fused_sampler
from lockstep.apps.bench.meters import time_calls
from lockstep.apps.bench.plan import Plan

TEMPERATURE = 0.8
FILTERS: dict[str, dict[str, Any]] = {"none": {}, "top-k 50": {"top_k": 50}, "top-p 0.9": {"top_p": 0.9}}
WARM_UP, CALLS = 3, 10  # Each round makes `CALLS` calls.


def measure(plan: Plan, vocab_size: int) -> list[dict[str, Any]]:
    """One row for each batch size and filter. It expects a new process."""
    device, compiled = torch.device(plan.load["device"]), set(plan.modes) != {"eager"}
    return [
        Lineup(batch, vocab_size, name, device, plan.load["threads"], plan.load["backend"], compiled).time(plan.rounds)
        for batch, name in product(plan.batches, FILTERS)
    ]


class Lineup:
    """The samplers for one batch size and one of `FILTERS`. They have all compiled once it is made."""

    def __init__(
        self, batch: int, vocab_size: int, name: str, device: torch.device, threads: int, backend: str, compiled: bool
    ) -> None:
        settings = FILTERS[name]
        self._row = {"batch": batch, "filter": name, "compiled_ms": None}
        self._logits = 3 * torch.randn(batch, vocab_size, device=device)
        self._samplers: dict[str, Callable[[Tensor], Tensor]] = {
            "fused_ms": fused_sampler(batch, device, threads, temperature=TEMPERATURE, backend=backend, **settings),
            "eager_ms": partial(race, **settings),
            "multinomial_ms": partial(multinomial, **settings),
        }
        if compiled:
            self._samplers["compiled_ms"] = partial(compile_apart(race), **settings)
        for draw in self._samplers.values():
            draw(self._logits)

    def time(self, rounds: int) -> dict[str, Any]:
        def milliseconds(draw: Callable[[Tensor], Tensor]) -> float:
            times = time_calls(partial(draw, self._logits), self._logits.device, WARM_UP + CALLS * rounds)
            return 1e3 * median(times[WARM_UP:])

        return self._row | {column: milliseconds(draw) for column, draw in self._samplers.items()}


def race(logits: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """The argmax of p / q with exponential q, which needs no host sync."""
    probabilities = _probabilities(logits, top_k, top_p)
    return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(dim=1)


def multinomial(logits: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    return torch.multinomial(_probabilities(logits, top_k, top_p), 1)[:, 0]


def _probabilities(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    logits = logits / TEMPERATURE
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(min(top_k, logits.shape[1])).values[:, -1:], -torch.inf)
    if top_p < 1:
        ranked = logits.sort(dim=1, descending=True).values
        weights = ranked.softmax(dim=1)
        least = ranked.masked_fill(weights.cumsum(dim=1) - weights >= top_p, torch.inf).amin(dim=1, keepdim=True)
        logits = logits.masked_fill(logits < least, -torch.inf)
    return logits.softmax(dim=1)
