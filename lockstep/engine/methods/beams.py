"""Beam search, with the beams that transformers finds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.engine.methods.strategies import Candidate, StrategyStep
from lockstep.engine.tokens.sampler import largest
from lockstep.support import exact
from lockstep.support.checks import integer, number


@dataclass(frozen=True)
class BeamSearch:
    """A finished beam's score is its summed log-probability over `new tokens ** length_penalty`."""

    beams: int = 4
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "beams", integer("beams", self.beams, 1))
        object.__setattr__(self, "length_penalty", number("length_penalty", self.length_penalty, -50, 50))

    @property
    def width(self) -> int:
        return self.beams

    def advance(self, step: StrategyStep) -> Sequence[Candidate]:
        scores = step.process(step.logprobs)
        totals = (scores + scores.new_tensor([[beam.score] for beam in step.running])).flatten()
        # Enough that `beams` go on even if every beam's best tokens are stop tokens.
        best = largest(totals, min(len(totals), max(2, 1 + len(step.stop_token_ids)) * self.beams))
        divisor = exact.power(len(step.running[0].token_ids) + 1, self.length_penalty)

        running: list[Candidate] = []
        finished = list(step.finished)
        for rank, (total, index) in enumerate(zip(totals[best].tolist(), best.tolist(), strict=True)):
            if len(running) == self.beams or not math.isfinite(total):
                break
            row, token = divmod(index, scores.shape[1])
            beam = step.extend(row, token, total)
            if beam.finish_reason is None:
                running.append(beam)
            elif rank < self.beams:
                finished.append(beam.finished(total / divisor))
        if not running and not finished:
            raise FloatingPointError("the penalties, masks and processors left no token for any beam")

        finished = sorted(finished, key=lambda beam: -beam.score)[: self.beams]
        if len(finished) == self.beams and running and running[0].score / divisor <= finished[-1].score:
            return finished
        return [*finished, *running]
