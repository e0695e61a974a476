"""Log-probabilities of given tokens, by the same step and sampler that generate them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.engine.api.results import Score, TopLogprobs
from lockstep.engine.layout import Layout
from lockstep.engine.methods.dola import contrasted_logits
from lockstep.engine.parallel.logits import SplitLogits
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import Feed, Job, Rows, Sampling, Steps
from lockstep.engine.slots import Slot
from lockstep.engine.tokens.sampler import draw_from, top_logprobs
from lockstep.kernels.ops.sample import PEAK, log_probabilities

_MOST_ROWS = 64  # Of logits in a feed. They are reduced before more are made, so memory does not grow with length.


@dataclass(frozen=True)
class Scorer:
    runtime: Runtime
    temperature: float = 1.0
    dola_layers: list[int] | None = None
    top_logprobs: int = 0

    @property
    def sampling(self) -> Sampling:
        # Greedy rows count as T = 1, and draw no noise.
        return Sampling(0.0 if self.temperature == 1 else self.temperature)

    def feed(self, slot: Slot, start: int, tokens: list[int], rows: int, layout: Layout) -> Feed:
        wanted, inspected = (0, rows) if self.dola_layers else (rows, 0)
        return Feed(slot, start, tokens, wanted, self.sampling, inspected, layout, prefill=True)

    def distribution(self, rows: Rows) -> tuple[Tensor | SplitLogits, Tensor]:
        """Logits and their summary."""
        if not self.dola_layers:
            return rows.held_logits, rows.summary
        logits = contrasted_logits(self.runtime.model, rows.states, self.dola_layers)
        return logits, draw_from(logits, self.sampling, 0, self.runtime.backend).summary


@dataclass
class _Tally:
    """One continuation's score so far."""

    scorer: Scorer
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)
    top: list[TopLogprobs] = field(default_factory=list)
    is_greedy: bool = True

    @property
    def left(self) -> int:
        return len(self.tokens) - len(self.logprobs)

    def add(self, logits: Tensor | SplitLogits, summary: Tensor) -> None:
        temperature, done = self.scorer.sampling.temperature, len(self.logprobs)
        tokens = summary.new_tensor(self.tokens[done : done + len(logits)], dtype=torch.int64)
        if isinstance(logits, SplitLogits):
            logprobs, is_greedy = logits.score(tokens, summary[:, PEAK], temperature)
        else:
            picked = logits.gather(1, tokens[:, None])
            logprobs = log_probabilities(picked, summary, temperature, "tempered")[:, 0]
            is_greedy = torch.equal(picked[:, 0], summary[:, PEAK])
        self.logprobs += logprobs.tolist()
        self.scorer.runtime.check_finite(sum(self.logprobs[done:]))
        self.is_greedy &= is_greedy
        if self.scorer.top_logprobs:
            self.top += top_logprobs(logits[:], summary, self.scorer.top_logprobs, temperature, "tempered")

    def score(self) -> Score:
        return Score(
            token_ids=self.tokens,
            logprobs=self.logprobs,
            total=math.fsum(self.logprobs),
            is_greedy=self.is_greedy,
            top_logprobs=self.top,
        )


class Scoring(Job[list[Score]]):
    """Scores continuations of one context. The context is computed once; then they run side by side, each in a
    slot with a copy of it, and so with the bits that it has alone."""

    def __init__(
        self,
        scorer: Scorer,
        context: list[int],
        layout: Layout,
        continuations: Sequence[list[int]],
        group: object = None,
    ) -> None:
        super().__init__(group)
        self.scorer, self.prompt, self.layout = scorer, context, layout
        self._tallies = [_Tally(scorer, tokens) for tokens in continuations]
        self.most_slots = max(1, sum(len(tokens) > 1 for tokens in continuations))

    def steps(self, slots: list[Slot]) -> Steps[list[Score]]:
        unfinished = [tally for tally in self._tallies if tally.left]
        if len(unfinished) > 1:
            # The context's last row scores every first token, and so all of a one-token choice.
            [rows] = yield [self.scorer.feed(slots[0], 0, list(self.prompt), 1, self.layout)]
            first = self.scorer.distribution(rows)
            for tally in unfinished:
                tally.add(*first)
        unfinished = [tally for tally in unfinished if tally.left]
        for wave in range(0, len(unfinished), len(slots)):
            yield from self._score_together(unfinished[wave : wave + len(slots)], slots)
        return [tally.score() for tally in self._tallies]

    def _score_together(self, tallies: list[_Tally], slots: list[Slot]) -> Steps[None]:
        most, begun = min(_MOST_ROWS, self.scorer.runtime.chunk), False
        while active := [(tally, slot) for tally, slot in zip(tallies, slots, strict=False) if tally.left]:
            feeds = []
            for tally, slot in active:
                count = min(tally.left, most)
                stop = len(self.prompt) + len(tally.logprobs) + count - 1  # A token is scored by the one before it.
                start = stop - count if begun else 0
                feeds.append(
                    self.scorer.feed(slot, start, [*self.prompt, *tally.tokens][start:stop], count, self.layout)
                )
            for (tally, _), rows in zip(active, (yield feeds), strict=True):
                tally.add(*self.scorer.distribution(rows))
            begun = True
