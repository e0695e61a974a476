"""Decides where a completion stops, and holds back what may turn out to be the start of a stop."""

import copy
from collections.abc import Sequence
from typing import Self, TypeVar

from lockstep.engine.api.params import SamplingParams
from lockstep.text.detokenizer import Detokenizer
from lockstep.text.tokenizer import Tokenizer

_Run = TypeVar("_Run", str, tuple[int, ...])


class VisibleText:
    """The text of a completion as its tokens arrive, without the stop token, stop sequence or stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt: Sequence[int],
        params: SamplingParams,
        stop_ids: frozenset[int],
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt) if tokenizer else None
        self._stop_ids, self._strings = stop_ids, tuple(params.stop)
        self._sequences = tuple(map(tuple, params.stop_sequences))
        self._unstoppable = params.min_tokens
        self._held_ids: tuple[int, ...] = ()
        self._held_text = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain. After a stop, `stopped` is set and nothing is left."""
        self._unstoppable -= 1
        if token in self._stop_ids:
            return self._stop_after(self._held_ids)
        if not self._sequences:
            return self._show((token,))
        ids = (*self._held_ids, token)
        ending = [len(sequence) for sequence in self._sequences if ids[-len(sequence) :] == sequence]
        if ending and self._unstoppable < 0:
            return self._stop_after(ids[: -max(ending)])
        certain = len(ids) - _partial_match(ids, self._sequences)
        self._held_ids = ids[certain:]
        return self._show(ids[:certain])

    def fork(self) -> Self:
        """A copy that can go on with other tokens."""
        other = copy.copy(self)
        other._detokenizer = self._detokenizer and self._detokenizer.fork()
        return other

    def finish(self) -> str:
        """What was held back, when the completion ends for another reason."""
        return "" if self.stopped else self._show(self._held_ids, last=True)

    def _stop_after(self, ids: tuple[int, ...]) -> str:
        text, self.stopped = self._show(ids, last=True), True
        return text

    def _show(self, ids: tuple[int, ...], last: bool = False) -> str:
        if self._detokenizer is None:
            return ""
        text = self._held_text + "".join(map(self._detokenizer.add, ids)) + (self._detokenizer.finish() if last else "")
        if not self._strings:
            return text
        starts = [start for string in self._strings if (start := text.find(string)) >= 0]
        if starts and self._unstoppable < 0:
            self.stopped = True
            return text[: min(starts)]
        certain = len(text) - (0 if last else _partial_match(text, self._strings))
        self._held_text = text[certain:]
        return text[:certain]


def _partial_match(run: _Run, stops: Sequence[_Run]) -> int:
    """The length of the longest end of `run` that is the start of a stop, but not the whole of it."""
    for length in range(min(len(run), max(map(len, stops)) - 1), 0, -1):
        end = run[-length:]
        if any(len(stop) > length and stop[:length] == end for stop in stops):
            return length
    return 0
