"""The job that runs a strategy. Each unfinished candidate has a sequence, which is its parent's or a fork of it."""

import time

from lockstep.engine.api.requests import Request
from lockstep.engine.api.results import Completion
from lockstep.engine.api.streams import Outlet
from lockstep.engine.cache.sequence import Sequence
from lockstep.engine.methods.generation import Decoding, Grammar, derive_seed
from lockstep.engine.methods.strategies import Candidate, Strategy, StrategyStep, Trail
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import Feed, Steps


class Search(Decoding[list[Completion]]):
    """A job whose result has the candidates that were kept to the end, best first. Only the best is streamed."""

    def __init__(
        self, runtime: Runtime, request: Request, grammar: Grammar | None, seed: int, strategy: Strategy, width: int
    ) -> None:
        super().__init__(runtime, request, grammar, seed)
        self.least_width = self.most_width = width
        self._samplers = [self.new_sampler(derive_seed(seed, row)) for row in range(width)]
        self._candidates = [Candidate()]
        self._strategy = strategy
        self._first_token_at: float | None = None

    def steps(self) -> Steps[list[Completion]]:
        if not self.request.limit:
            return self.complete("length")
        held: list[tuple[Trail | None, Sequence]] = []
        while running := [candidate for candidate in self._candidates if not candidate.finish_reason]:
            held = self._follow(running, held)
            rows = yield [
                Feed(sequence, 1, int(self.params.return_hidden_states), sampler.sampling, given=trail is None)
                for (trail, sequence), sampler in zip(held, self._samplers, strict=False)
            ]
            self._first_token_at = self._first_token_at or time.perf_counter()
            for row in rows:
                self.runtime.check_finite(row.logprobs[0][0])
            step = StrategyStep(self, self._samplers, self._candidates, rows)
            self._candidates = self._checked(list(self._strategy.advance(step)))
        return self.complete("stop")

    def complete(self, reason: str, error: Exception | None = None) -> list[Completion]:
        completions: list[Completion] = []
        for candidate in self._candidates:
            transcript = self.new_transcript(Outlet() if completions else self.outlet)
            transcript.first_token_at = self._first_token_at
            for token in candidate._trail.tokens() if candidate._trail else ():
                transcript.add(token, last=True)
            own_reason = reason if error else candidate.finish_reason or reason
            completions.append(transcript.finish(own_reason, score=candidate.score, error=error, **self.origin()))
        return completions

    def _follow(
        self, running: list[Candidate], held: list[tuple[Trail | None, Sequence]]
    ) -> list[tuple[Trail | None, Sequence]]:
        """A parent's first child takes over its sequence, and the others fork it. A parent with no child is dropped."""
        parents, unclaimed = dict(held), {sequence: None for _, sequence in held}
        sequences = []
        for candidate in running:
            parent = parents.get(candidate._trail.before) if candidate._trail else None
            if parent in unclaimed:
                del unclaimed[parent]
                sequences.append(parent)
            else:
                sequences.append(self.new_sequence() if parent is None else parent.fork())
        for sequence in unclaimed:
            sequence.release(keep=False)
        for candidate, sequence in zip(running, sequences, strict=True):
            sequence.append(candidate.token_ids[len(sequence) - len(self.prompt) :])
        return [(candidate._trail, sequence) for candidate, sequence in zip(running, sequences, strict=True)]

    def _checked(self, kept: list[Candidate]) -> list[Candidate]:
        """What a strategy keeps goes into a pass shared with other requests, so it must be sound."""
        if not kept or not all(isinstance(candidate, Candidate) for candidate in kept):
            raise TypeError("a strategy must return at least one Candidate, and nothing else")
        if any(own.token_ids is not own._made_with and own.token_ids != own._made_with for own in kept):
            raise ValueError("a candidate's tokens must come from `extend` or `sample`")
        lengths = [len(candidate.token_ids) for candidate in kept if not candidate.finish_reason]
        if len(lengths) > self.width:
            raise ValueError(f"a strategy of width {self.width} kept {len(lengths)} unfinished candidates")
        if max(lengths, default=0) >= self.request.limit:
            raise ValueError(f"a strategy kept a candidate unfinished at the limit of {self.request.limit} tokens")
        return kept
