"""Decoding by a strategy: an object that sees each step's logits and says which sequences go on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from lockstep.engine.scheduling.jobs import Rows
from lockstep.engine.tokens.sampler import Choice
from lockstep.kernels.ops.sample import log_probabilities
from lockstep.support.checks import integer

if TYPE_CHECKING:
    from lockstep.engine.methods.search import Search


@dataclass(frozen=True)
class Candidate:
    """A sequence of new tokens. `StrategyStep.extend` makes them, and sets `finish_reason` at a stop or the limit."""

    token_ids: tuple[int, ...] = ()
    score: float = 0.0
    finish_reason: str | None = None
    _choices: tuple[Choice, ...] = field(default=(), repr=False, compare=False)

    def finished(self, score: float | None = None) -> Self:
        """This candidate, ended here, with a new score if one is given."""
        return replace(self, finish_reason=self.finish_reason or "stop", score=self.score if score is None else score)


@runtime_checkable
class Strategy(Protocol):
    """All state travels in the candidates, so one strategy can serve many requests at once."""

    @property
    def width(self) -> int:
        """The most unfinished candidates that it keeps. Each takes one of the engine's `max_batch` slots."""

    def advance(self, step: "StrategyStep") -> Sequence[Candidate]:
        """The candidates to keep, best first. Once all are finished, they are the result."""


class StrategyStep:
    """What a strategy sees. Row i of the tensors is for the token after `running[i]`."""

    def __init__(self, search: "Search", rows: Sequence[Rows]) -> None:
        self._search, self._rows = search, rows
        self.running = [candidate for candidate in search.candidates if not candidate.finish_reason]
        self.finished = [candidate for candidate in search.candidates if candidate.finish_reason]
        self.prompt_token_ids: Sequence[int] = search.prompt
        self.stop_token_ids = search.request.stop_ids

    @cached_property
    def logits(self) -> Tensor:
        """`[rows, vocab]`."""
        return torch.cat([rows.logits for rows in self._rows])

    @cached_property
    def logprobs(self) -> Tensor:
        """The model's own log-probabilities, `[rows, vocab]`."""
        return torch.cat([log_probabilities(rows.logits, rows.summary, 0, "raw") for rows in self._rows])

    def process(self, scores: Tensor) -> Tensor:
        """Apply the request's penalties, masks and logits processors to `scores` `[rows, vocab]`."""
        choosers = self._search.choosers
        return torch.cat(
            [choosers[row].process(self._tokens(row), scores[row, None]) for row in range(len(self.running))]
        )

    def sample(self, row: int) -> Candidate:
        """`running[row]`, extended by sampling with the request's settings. Each row has its own noise."""
        row = self._row(row)
        return self._append(row, self._search.choosers[row].choose(self._tokens(row), self._rows[row], 0), None)

    def extend(self, row: int, token: int, score: float | None = None) -> Candidate:
        """`running[row]`, extended by `token`. By default its log-probability is added to the score."""
        row = self._row(row)
        token = integer("token", token, 0, self._search.runtime.vocab_size - 1)
        return self._append(row, self._search.choosers[row].force(self._tokens(row), self._rows[row], 0, token), score)

    def _row(self, row: object) -> int:
        return integer("row", row, 0, len(self.running) - 1)

    def _tokens(self, row: int) -> list[int]:
        return [*self.prompt_token_ids, *self.running[row].token_ids]

    def _append(self, row: int, choice: Choice, score: float | None) -> Candidate:
        parent = self.running[row]
        ids = (*parent.token_ids, choice.token)
        score = parent.score + choice.logprob if score is None else float(score)
        return Candidate(ids, score, self._search.reason_to_finish(ids, choice), (*parent._choices, choice))


@dataclass(frozen=True)
class SamplingStrategy:
    """Ordinary sampling as a strategy. It gives the tokens that `generate` gives without one."""

    width = 1

    def advance(self, step: StrategyStep) -> Sequence[Candidate]:
        return [step.sample(0)]
