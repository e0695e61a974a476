"""Plain decoding: one token a step."""

from lockstep.engine.layout import CAUSAL
from lockstep.engine.methods.generation import Generation
from lockstep.engine.scheduling.jobs import Steps
from lockstep.engine.slots import Slot


def decode(generation: Generation, slots: list[Slot]) -> Steps[None]:
    [slot] = slots
    predictable = generation.chooser.takes_step_token and generation.layout is CAUSAL
    while generation.finish_reason is None:
        feed = generation.next_feed(slot)
        feed.continues = predictable and generation.room > 1
        [rows] = yield [feed]
        generation.accept(generation.choose(slot, rows))
