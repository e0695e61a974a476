"""Speculation by shared noise.

A token's noise depends only on the seed, its position and its id. So the model can sample every drafted
position at once, and a draft is kept exactly as far as it equals those samples. The output cannot change.
"""

from typing import Protocol

from lockstep.engine.methods.generation import Generation
from lockstep.engine.scheduling.jobs import Feed, Steps
from lockstep.engine.slots import Slot, common_prefix


class Drafter(Protocol):
    def propose(self, tokens: list[int], most: int) -> Steps[list[int]]: ...
    def learn(self, drafted: int, accepted: int) -> None: ...


def speculate(generation: Generation, slots: list[Slot]) -> Steps[None]:
    [slot], runtime = slots, generation.runtime
    drafter: Drafter = (
        NgramDrafter() if runtime.draft is None else ModelDrafter(generation, runtime.draft.slots[slot.number])
    )
    draft: list[int] = []
    while True:
        feed = generation.next_feed(slot)
        feed.tokens += draft
        feed.wanted += len(draft)
        feed.inspected *= feed.wanted
        [rows] = yield [feed]
        accepted = 0
        for row in range(feed.wanted):
            generation.accept(generation.choose(slot, rows, row))
            agrees = generation.tokens[-1:] == draft[row : row + 1]
            accepted += agrees
            if generation.finish_reason or not agrees:
                break
        runtime.counts.update(drafted=len(draft), accepted=accepted)
        if generation.finish_reason:
            return
        if draft:
            drafter.learn(len(draft), accepted)
        draft = yield from drafter.propose(generation.tokens, generation.room - 1)


class NgramDrafter:
    """Proposes what followed the latest tokens when they last occurred."""

    SIZES = (4, 2)  # Of the n-grams looked up.
    LONGEST = 15  # With the token before them, two full tiles of `linear`.

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self._length = 2

    def propose(self, tokens: list[int], most: int) -> Steps[list[int]]:
        yield from ()
        for end in range(self._indexed, len(tokens)):
            self._after.update((tuple(tokens[end - size : end]), end) for size in self.SIZES if end >= size)
        self._indexed = len(tokens)
        for size in self.SIZES:
            if start := self._after.get(tuple(tokens[-size:])):
                # A match near the end is a repeating pattern, which is likely to go on repeating.
                period = len(tokens) - start
                length = max(self._length, size - 1) if size == self.SIZES[0] else min(self._length, 3)
                return [tokens[start + offset % period] for offset in range(min(length, most))]
        return []

    def learn(self, drafted: int, accepted: int) -> None:
        self._length = min(2 * drafted + 1, self.LONGEST) if accepted == drafted else max(1, (drafted + accepted) // 2)


class ModelDrafter:
    """Samples from a smaller model with the request's own settings and noise, which is why the two often agree."""

    LONGEST = 7

    def __init__(self, generation: Generation, slot: Slot) -> None:
        self._sampling, self._slot = generation.chooser.sampling, slot
        self._begun = False
        self._acceptance = 0.7  # A running estimate for one token.

    def propose(self, tokens: list[int], most: int) -> Steps[list[int]]:
        slot, draft = self._slot, list[int]()
        # Go on while the whole draft has a fair chance to be kept.
        length = max(1, sum(self._acceptance**count > 0.4 for count in range(1, self.LONGEST + 1)))
        start = min(common_prefix(slot.tokens, tokens), len(tokens) - 1) if self._begun else 0
        new = tokens[start:]
        for _ in range(min(length, most, slot.lane.capacity - len(tokens))):
            [rows] = yield [Feed(slot, start, new, sampling=self._sampling)]
            self._begun = True
            start, new = start + len(new), [rows.drawn(0)[0]]
            draft += new
        return draft

    def learn(self, drafted: int, accepted: int) -> None:
        for outcome in [1] * accepted + [0] * (accepted < drafted):
            self._acceptance += 0.1 * (outcome - self._acceptance)
