"""The job that runs a strategy, and keeps a cache slot in step with each of its unfinished candidates."""

import time
from collections.abc import Sequence

from lockstep.engine.api.results import Completion
from lockstep.engine.methods.generation import Generation, Request, derive_seed
from lockstep.engine.methods.strategies import Candidate, Strategy, StrategyStep
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import Feed, Steps
from lockstep.engine.slots import Slot
from lockstep.engine.tokens.sampler import Choice
from lockstep.engine.tokens.transcript import Transcript


class Search(Generation):
    """Its result is the best candidate, and `completions` has them all."""

    def __init__(self, runtime: Runtime, request: Request, seed: int, strategy: Strategy) -> None:
        super().__init__(runtime, request, seed, lambda _, slots: self._search(slots))
        self.strategy = strategy
        self.least_slots = self.most_slots = strategy.width
        self.choosers = [self.new_chooser(derive_seed(seed, row)) for row in range(strategy.width)]
        self.candidates: Sequence[Candidate] = [Candidate()]
        self.completions: list[Completion] = []

    def reason_to_finish(self, ids: tuple[int, ...], choice: Choice) -> str | None:
        stopped = choice.token in self.request.stop_ids or self.halts([*self.prompt, *ids], choice)
        if not stopped and (self.params.stop or self.params.stop_sequences):
            text = self.new_text()
            for token in ids:
                text.add(token)
            stopped = text.stopped
        return "stop" if stopped else "length" if len(ids) >= self.request.limit else None

    def _search(self, slots: list[Slot]) -> Steps[None]:
        holders: dict[tuple[int, ...], Slot] = {}
        while running := [candidate.token_ids for candidate in self.candidates if not candidate.finish_reason]:
            feeds = self._feeds(running, holders, slots)
            holders = {ids: feed.slot for ids, feed in zip(running, feeds, strict=True)}
            rows = yield feeds
            self.transcript.first_token_at = self.transcript.first_token_at or time.perf_counter()
            for row in rows:
                self.runtime.check_finite(row.drawn(0)[1][0])
            self.candidates = self._checked(list(self.strategy.advance(StrategyStep(self, rows))))
        self.finish_reason = "stop"

    def _checked(self, kept: list[Candidate]) -> list[Candidate]:
        """What a strategy keeps goes into a pass shared with other requests, so it must be sound."""
        if not kept or not all(isinstance(candidate, Candidate) for candidate in kept):
            raise TypeError("a strategy must return at least one Candidate, and nothing else")
        if any(candidate.token_ids != tuple(choice.token for choice in candidate._choices) for candidate in kept):
            raise ValueError("a candidate's tokens must come from `extend` or `sample`")
        lengths = [len(candidate.token_ids) for candidate in kept if not candidate.finish_reason]
        if len(lengths) > self.most_slots:
            raise ValueError(f"a strategy of width {self.most_slots} kept {len(lengths)} unfinished candidates")
        if max(lengths, default=0) >= self.request.limit:
            raise ValueError(f"a strategy kept a candidate unfinished at the limit of {self.request.limit} tokens")
        return kept

    def _feeds(
        self, running: list[tuple[int, ...]], holders: dict[tuple[int, ...], Slot], slots: list[Slot]
    ) -> list[Feed]:
        """A parent's first child stays in its slot. Others take a spare one, and copy only where that differs."""
        inherited = [holders.pop(ids[:-1], None) for ids in running]
        spare = (slot for slot in slots if slot not in inherited)
        feeds = []
        for ids, slot, chooser in zip(running, inherited, self.choosers, strict=False):
            tokens = [*self.prompt, *ids]
            start = len(tokens) - 1 if slot else 0
            inspected = int(self.params.return_hidden_states)
            slot = slot or next(spare)
            feeds.append(Feed(slot, start, tokens[start:], 1, chooser.sampling, inspected, self.layout, not ids))
        return feeds

    def complete(self, reason: str, error: Exception | None = None) -> Completion:
        first_token_at, listener = self.transcript.first_token_at, self.transcript.listener
        for candidate in self.candidates:
            transcript = Transcript(self.runtime, self.params, self.new_text(), self.started)
            transcript.first_token_at, transcript.listener, listener = first_token_at, listener, None
            for choice in candidate._choices:
                transcript.add(choice, last=True)
            own_reason = reason if error else candidate.finish_reason or reason
            fields = {
                "prompt_token_ids": list(self.prompt),
                "seed": self.seed,
                "error": error,
                "score": candidate.score,
            }
            self.completions.append(transcript.finish(own_reason, **fields))
        return self.completions[0]
