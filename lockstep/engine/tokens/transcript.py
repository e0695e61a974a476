"""Collects a request's tokens into chunks and a completion."""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.engine.api.params import SamplingParams
from lockstep.engine.api.results import Chunk, Completion, Timings
from lockstep.engine.api.streams import Outlet
from lockstep.engine.runtime import Runtime
from lockstep.engine.tokens.sampler import Token
from lockstep.engine.tokens.stopping import VisibleText
from lockstep.text.chat.reply import Reply
from lockstep.text.detokenizer import Part


class Transcript:
    """Takes one sequence's new tokens, sends chunks of them to its outlet, and makes its completion."""

    def __init__(
        self, runtime: Runtime, params: SamplingParams, text: VisibleText, started: float, outlet: Outlet,
        reply: Reply | None,
    ) -> None:  # fmt: skip
        self._outlet, self._reply = outlet, reply
        self._runtime, self._params, self._text, self._started = runtime, params, text, started
        self._tokens: list[Token] = []
        self._pieces: list[str] = []
        self._told = 0  # How many tokens the outlet has had.
        self._text_told_at = -math.inf
        self.first_token_at: float | None = None

    def __len__(self) -> int:
        return len(self._tokens)

    def add(self, token: Token, last: bool) -> bool:
        """Add a token, and say whether it is a stop. A `last` or stopping token goes out with the completion."""
        now = time.perf_counter()
        self.first_token_at = self.first_token_at or now
        self._tokens.append(
            token if self._params.return_scores or token.scores is None else token._replace(scores=None)
        )
        self._write(self._text.add(token.id))
        if self._outlet.send and not (last or self._text.stopped) and now - self._text_told_at >= self._outlet.interval:
            self._outlet.send(chunk := self._chunk())
            if chunk.text:
                self._text_told_at = now
        return self._text.stopped

    def finish(self, reason: str, **fields: Any) -> Completion:
        self._write(self._text.finish())
        if self._reply:
            self._reply.steps.append(None)
        tokens, now, first = self._tokens, time.perf_counter(), self.first_token_at
        timings = Timings(
            time_to_first_token=None if first is None else first - self._started,
            total=now - self._started,
            tokens_per_second=(len(tokens) - 1) / (now - first) if first and len(tokens) > 1 and now > first else None,
        )
        completion = Completion(
            text="".join(self._pieces),
            token_ids=[token.id for token in tokens],
            logprobs=[token.logprob for token in tokens],
            top_logprobs=[token.top_logprobs for token in tokens if token.top_logprobs],
            finish_reason="stop" if self._text.stopped and reason == "length" else reason,
            weights_version=self._runtime.weights_version,
            timings=timings,
            _reply=self._reply,
            **self._tensors(),
            **fields,
        )
        if self._outlet.send:
            self._outlet.send(self._chunk(completion))
        return completion

    def _write(self, parts: Sequence[Part]) -> None:
        self._pieces.append("".join([part.text for part in parts if part.shown]))
        if self._reply:
            self._reply.steps.append(parts)

    def _chunk(self, completion: Completion | None = None) -> Chunk:
        new, text = self._tokens[self._told :], "".join(self._pieces[self._told :])
        delta = partial(self._reply.delta, self._told, len(self._reply.steps)) if self._reply else None
        self._told = len(self._tokens)
        top = [token.top_logprobs for token in new if token.top_logprobs]
        return Chunk(text, [token.id for token in new], [token.logprob for token in new], top, completion, delta)

    def _tensors(self) -> dict[str, Any]:
        config = self._runtime.model.config
        shapes = {
            "logits": (config.vocab_size,),
            "scores": (config.vocab_size,),
            "hidden_states": (len(config.layers) + 1, config.dim),
            "attentions": (len(config.attentions), max((layer.heads for layer in config.attentions), default=0), 0),
        }
        return {
            name: self._stack([getattr(token, name) for token in self._tokens], shape)
            for name, shape in shapes.items()
            if getattr(self._params, f"return_{name}")
        }

    def _stack(self, rows: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        if not rows:
            return torch.empty(0, *shape, dtype=torch.float32, device=self._runtime.model.device)
        return torch.stack([functional.pad(row, (0, rows[-1].shape[-1] - row.shape[-1])) for row in rows])
