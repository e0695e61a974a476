"""Collects a request's tokens into chunks and a completion."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.engine.api.params import SamplingParams
from lockstep.engine.api.results import Chunk, Completion, Timings
from lockstep.engine.runtime import Runtime
from lockstep.engine.tokens.sampler import Choice
from lockstep.engine.tokens.stopping import VisibleText


class Transcript:
    def __init__(self, runtime: Runtime, params: SamplingParams, text: VisibleText, started: float) -> None:
        self._runtime, self._params, self._text, self._started = runtime, params, text, started
        self._choices: list[Choice] = []
        self._pieces: list[str] = []
        self._told = 0  # How many choices the listener has had.
        self._text_told_at = -math.inf
        self.interval = 0.0  # Seconds after a chunk with text in which tokens are gathered for the next.
        self.first_token_at: float | None = None
        self.listener: Callable[[Chunk], None] | None = None

    def __len__(self) -> int:
        return len(self._choices)

    def add(self, choice: Choice, last: bool) -> bool:
        """Whether the token is a stop. A `last` or stopping token goes out with the completion."""
        now = time.perf_counter()
        self.first_token_at = self.first_token_at or now
        self._choices.append(
            choice if self._params.return_scores or choice.scores is None else choice._replace(scores=None)
        )
        self._pieces.append(self._text.add(choice.token))
        if self.listener and not (last or self._text.stopped) and now - self._text_told_at >= self.interval:
            self.listener(chunk := self._chunk())
            if chunk.text:
                self._text_told_at = now
        return self._text.stopped

    def finish(self, reason: str, **fields: Any) -> Completion:
        self._pieces.append(self._text.finish())
        choices, now, first = self._choices, time.perf_counter(), self.first_token_at
        timings = Timings(
            time_to_first_token=None if first is None else first - self._started,
            total=now - self._started,
            tokens_per_second=(len(choices) - 1) / (now - first)
            if first and len(choices) > 1 and now > first
            else None,
        )
        completion = Completion(
            text="".join(self._pieces),
            token_ids=[choice.token for choice in choices],
            logprobs=[choice.logprob for choice in choices],
            top_logprobs=[choice.top_logprobs for choice in choices if choice.top_logprobs],
            finish_reason="stop" if self._text.stopped and reason == "length" else reason,
            weights_version=self._runtime.weights_version,
            timings=timings,
            **self._tensors(),
            **fields,
        )
        if self.listener:
            self.listener(self._chunk(completion))
        return completion

    def _chunk(self, completion: Completion | None = None) -> Chunk:
        new, text = self._choices[self._told :], "".join(self._pieces[self._told :])
        self._told = len(self._choices)
        top = [choice.top_logprobs for choice in new if choice.top_logprobs]
        return Chunk(text, [choice.token for choice in new], [choice.logprob for choice in new], top, completion)

    def _tensors(self) -> dict[str, Any]:
        config = self._runtime.model._config
        shapes = {
            "logits": (config.vocab_size,),
            "scores": (config.vocab_size,),
            "hidden_states": (len(config.layers) + 1, config.dim),
            "attentions": (len(config.layers), config.heads * self._runtime.ranks, 0),
        }
        return {
            name: self._stack([getattr(choice, name) for choice in self._choices], shape)
            for name, shape in shapes.items()
            if getattr(self._params, f"return_{name}")
        }

    def _stack(self, rows: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        if not rows:
            return torch.empty(0, *shape, dtype=torch.float32, device=self._runtime.device)
        return torch.stack([functional.pad(row, (0, rows[-1].shape[-1] - row.shape[-1])) for row in rows])
