"""Log-probabilities of given tokens, by the same step and sampler that generate them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep.engine.api.results import Score, TopLogprobs
from lockstep.engine.cache.layout import Layout
from lockstep.engine.cache.sequence import Owner, Sequence
from lockstep.engine.cache.sizing import MOST_ROWS
from lockstep.engine.methods.dola import contrasted_logits
from lockstep.engine.runner.rows import Rows
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import Feed, Job, Steps
from lockstep.engine.tokens.sampler import top_logprobs
from lockstep.kernels.ops.sample import Sampling


class Pair(NamedTuple):
    context: tuple[int, ...]
    layout: Layout
    continuation: list[int]


@dataclass
class _Tally:
    """One continuation's score so far."""

    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)
    top: list[TopLogprobs] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    is_greedy: bool = True

    @property
    def left(self) -> int:
        return len(self.tokens) - len(self.logprobs)


@dataclass(frozen=True)
class Scorer:
    runtime: Runtime
    temperature: float = 1.0
    dola_layers: list[int] | None = None
    top_logprobs: int = 0
    adapter: str | None = None

    def score(self, pairs: list[Pair], owner: Owner, width: int) -> Steps[list[Score]]:
        """Equal contexts are computed once. Their continuations are forks, of which `width` run side by side."""
        tallies = [_Tally(pair.continuation) for pair in pairs]
        by_context: dict[tuple[tuple[int, ...], Layout], list[_Tally]] = {}
        for pair, tally in zip(pairs, tallies, strict=True):
            if tally.left:
                by_context.setdefault((pair.context, pair.layout), []).append(tally)
        for (tokens, layout), group in by_context.items():
            context = Sequence(self.runtime.cache, owner, tokens, layout, self.runtime.adapters.find(self.adapter))
            yield from self._follow({context: group[0]}) if len(group) == 1 else self._fork(context, group, width)
        return [
            Score(
                token_ids=tally.tokens, logprobs=tally.logprobs, total=math.fsum(tally.logprobs),
                is_greedy=tally.is_greedy, top_logprobs=tally.top, _ranks=tally.ranks,
            )
            for tally in tallies
        ]  # fmt: skip

    def _fork(self, context: Sequence, tallies: list[_Tally], width: int) -> Steps[None]:
        # The context's last row scores every first token, and so all of a one-token choice.
        [rows] = yield [self._feed(context, 1)]
        self._count(rows, *tallies)
        tallies = [tally for tally in tallies if tally.left]
        for wave in range(0, len(tallies), width):
            forks = {context.fork(): tally for tally in tallies[wave : wave + width]}
            self.runtime.counts["reused_tokens"] += context.computed * len(forks)
            yield from self._follow(forks)
        context.release()

    def _follow(self, tallies: dict[Sequence, _Tally]) -> Steps[None]:
        """Score the rest of each tally, a few rows at a time, so that memory does not grow with its length."""
        while tallies:
            feeds = []
            for sequence, tally in tallies.items():
                done, count = len(tally.logprobs), min(tally.left, MOST_ROWS, self.runtime.chunk)
                sequence.append(tally.tokens[max(done - 1, 0) : done + count - 1])  # A token scores the one after it.
                feeds.append(self._feed(sequence, count))
            for (sequence, tally), rows in zip(list(tallies.items()), (yield feeds), strict=True):
                self._count(rows, tally)
                if not tally.left:
                    sequence.release()
                    del tallies[sequence]

    @property
    def _sampling(self) -> Sampling:
        # Greedy rows count as T = 1, and draw no noise.
        return Sampling(0.0 if self.temperature == 1 else self.temperature)

    def _feed(self, sequence: Sequence, rows: int) -> Feed:
        logit_rows, state_rows = (0, rows) if self.dola_layers else (rows, 0)
        return Feed(sequence, logit_rows, state_rows, self._sampling, given=True)

    def _count(self, rows: Rows, *tallies: _Tally) -> None:
        """Add `rows` to each of `tallies`."""
        runtime, temperature = self.runtime, self._sampling.temperature
        if self.dola_layers:
            assert rows.hidden is not None
            adapters = runtime.adapters.of_one_row(runtime.adapters.find(self.adapter))
            logits = contrasted_logits(runtime.model, rows.hidden, self.dola_layers, adapters)
            rows = Rows.sampled_from(logits, self._sampling, 0, runtime.backend)
        for tally in tallies:
            done = len(tally.logprobs)
            tokens = tally.tokens[done : done + len(rows.tokens)]
            logprobs, is_greedy = rows.score(tokens, temperature)
            runtime.check_finite(sum(logprobs))
            tally.logprobs += logprobs
            tally.is_greedy &= is_greedy
            if self.top_logprobs:
                logits = rows.logits
                tally.top += top_logprobs(logits, rows.summary, self.top_logprobs, temperature, "tempered")
                tally.ranks += (1 + (logits > logits[range(len(tokens)), tokens, None]).sum(1)).tolist()


class Scoring(Job[list[Score]]):
    def __init__(self, scorer: Scorer, pairs: list[Pair]) -> None:
        # Text can split differently for each choice, which gives contexts that differ only at their ends.
        super().__init__(family=object() if any(pair.context != pairs[0].context for pair in pairs) else None)
        self._scorer, self._pairs = scorer, pairs
        self.most_width = max(1, sum(len(pair.continuation) > 1 for pair in pairs))

    def steps(self) -> Steps[list[Score]]:
        return self._scorer.score(self._pairs, self.owner, self.width)
