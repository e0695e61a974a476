"""Decoding by a strategy: an object that sees each step's logits and says which sequences go on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from lockstep.engine.methods.generation import Decoding
from lockstep.engine.runner.rows import Rows
from lockstep.engine.tokens.sampler import Token, TokenSampler
from lockstep.engine.tokens.stopping import VisibleText
from lockstep.kernels.ops.sample import log_probabilities
from lockstep.support.checks import integer


@dataclass(frozen=True, eq=False, slots=True)
class Trail:
    """How a candidate came about: its last token, and the trail before it. Candidates share their common past."""

    token: Token
    before: "Trail | None"
    text: VisibleText | None  # It is kept only if a stop string or stop sequence may end the candidate.

    def tokens(self) -> list[Token]:
        trails: list[Trail] = [self]
        while before := trails[-1].before:
            trails.append(before)
        return [trail.token for trail in reversed(trails)]


@dataclass(frozen=True)
class Candidate:
    """A sequence of new tokens. `StrategyStep.extend` makes them, and sets `finish_reason` at a stop or the limit."""

    token_ids: tuple[int, ...] = ()
    score: float = 0.0
    finish_reason: str | None = None
    _trail: Trail | None = field(default=None, repr=False, compare=False)
    _made_with: tuple[int, ...] = field(default=(), repr=False, compare=False)  # The `token_ids` that it was given.

    def finished(self, score: float | None = None) -> Self:
        """This candidate, ended here, with a new score if one is given."""
        return replace(self, finish_reason=self.finish_reason or "stop", score=self.score if score is None else score)


@runtime_checkable
class Strategy(Protocol):
    """All state travels in the candidates, so one strategy can serve many requests at once."""

    @property
    def width(self) -> int:
        """The most unfinished candidates that it keeps. Each counts towards the engine's `max_batch`."""

    def advance(self, step: "StrategyStep") -> Sequence[Candidate]:
        """The candidates to keep, best first. Once all are finished, they are the result."""


class StrategyStep:
    """What a strategy sees. Row i of the tensors is for the token after `running[i]`."""

    def __init__(
        self, job: Decoding[Any], samplers: Sequence[TokenSampler], candidates: list[Candidate], rows: Sequence[Rows]
    ) -> None:
        self._job, self._samplers, self._rows = job, samplers, rows
        self.running = [candidate for candidate in candidates if not candidate.finish_reason]
        self.finished = [candidate for candidate in candidates if candidate.finish_reason]
        self.prompt_token_ids: Sequence[int] = job.prompt
        self.stop_token_ids = job.request.stop_ids
        self._histories = [[*job.prompt, *candidate.token_ids] for candidate in self.running]

    @cached_property
    def logits(self) -> Tensor:
        """The raw logits, `[rows, vocab]`."""
        return torch.cat([rows.logits for rows in self._rows])

    @cached_property
    def logprobs(self) -> Tensor:
        """The model's own log-probabilities, `[rows, vocab]`."""
        return torch.cat([log_probabilities(rows.logits, rows.summary, 0, "raw") for rows in self._rows])

    def process(self, scores: Tensor) -> Tensor:
        """Apply the request's penalties, masks and logits processors to `scores` `[rows, vocab]`."""
        samplers = self._samplers
        return torch.cat([samplers[row].process(own, scores[row, None]) for row, own in enumerate(self._histories)])

    def sample(self, row: int) -> Candidate:
        """`running[row]`, extended by sampling with the request's settings. Each row has its own noise."""
        row = self._row(row)
        return self._append(row, self._samplers[row].sample(self._histories[row], self._rows[row], 0), None)

    def extend(self, row: int, token: int, score: float | None = None) -> Candidate:
        """`running[row]`, extended by `token`. By default its log-probability is added to the score."""
        row = self._row(row)
        token = integer("token", token, 0, self._job.runtime.vocab_size - 1)
        return self._append(row, self._samplers[row].force(self._histories[row], self._rows[row], 0, token), score)

    def _row(self, row: object) -> int:
        return integer("row", row, 0, len(self.running) - 1)

    def _append(self, row: int, token: Token, score: float | None) -> Candidate:
        parent, job, params, text = self.running[row], self._job, self._job.params, None
        stopped = token.id in self.stop_token_ids
        if params.stopping_criteria and not stopped:
            stopped = job.halts([*self._histories[row], token.id], token)
        if params.stop or params.stop_sequences:
            text = parent._trail.text.fork() if parent._trail and parent._trail.text else job.new_text()
            text.add(token.id)
            stopped |= text.stopped
        ids, score = (*parent.token_ids, token.id), parent.score + token.logprob if score is None else float(score)
        reason = "stop" if stopped else "length" if len(ids) >= job.request.limit else None
        return Candidate(ids, score, reason, Trail(token, parent._trail, text), ids)


@dataclass(frozen=True)
class SamplingStrategy:
    """Ordinary sampling as a strategy. It gives the tokens that `generate` gives without one."""

    width = 1

    def advance(self, step: StrategyStep) -> Sequence[Candidate]:
        return [step.sample(0)]
