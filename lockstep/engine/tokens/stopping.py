"""Decides where a completion stops, and holds back what may turn out to be the start of a stop."""

import copy
from collections.abc import Sequence
from typing import Self, TypeVar

from lockstep.engine.api.params import SamplingParams
from lockstep.text.detokenizer import Detokenizer, Part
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
        self._tokenizer, self._shows_special = tokenizer, not params.skip_special_tokens
        self._detokenizer = Detokenizer(tokenizer, prompt) if tokenizer else None
        self._stop_ids, self._strings = stop_ids, tuple(params.stop)
        self._sequences = tuple(map(tuple, params.stop_sequences))
        self._unstoppable = params.min_tokens
        self._held_ids: tuple[int, ...] = ()
        self._held: Sequence[Part] = ()
        self.stopped = False

    def add(self, token: int) -> Sequence[Part]:
        """The text that is now certain. After a stop, `stopped` is set and nothing is left."""
        self._unstoppable -= 1
        if token in self._stop_ids:
            # A reply's parser may be waiting for this token, to close a region.
            end = [part._replace(shown=False, stops=True) for part in self._special(token)]
            return [*self._stop_after(self._held_ids), *end]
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

    def finish(self) -> Sequence[Part]:
        """What was held back, when the completion ends for another reason."""
        return () if self.stopped else self._show(self._held_ids, last=True)

    def _stop_after(self, ids: tuple[int, ...]) -> Sequence[Part]:
        parts, self.stopped = self._show(ids, last=True), True
        return parts

    def _show(self, ids: tuple[int, ...], last: bool = False) -> Sequence[Part]:
        if self._detokenizer is None:
            return ()
        parts: list[Part] = []
        for token in ids:
            text = self._detokenizer.add(token)
            parts += [Part(text, token)] if text else self._special(token)
        if last:
            parts.append(Part(self._detokenizer.finish()))
        if not self._strings:
            return parts
        parts, new = [*self._held, *parts], parts
        first_chance = self._unstoppable == -1  # A stop that `min_tokens` overruled may still be in the held text.
        if self._held and not (last or first_chance or any(part.text and self._is_searched(part) for part in new)):
            self._held = parts  # There is nothing new to search, however long a run of special tokens grows.
            return ()
        text = "".join(part.text for part in parts if self._is_searched(part))
        starts = [start for string in self._strings if (start := text.find(string)) >= 0]
        if starts and self._unstoppable < 0:
            self.stopped = True
            return self._split(parts, min(starts))[0]
        certain, self._held = self._split(parts, len(text) - (0 if last else _partial_match(text, self._strings)))
        return certain

    def _special(self, token: int) -> list[Part]:
        if self._tokenizer is None or self._tokenizer.is_text(token):
            return []
        return [Part(self._tokenizer.token_bytes(token).decode(errors="replace"), token, self._shows_special)]

    def _is_searched(self, part: Part) -> bool:
        """A stop string passes over a hidden special token, unless one of them spells that token out."""
        return part.shown or any(part.text in string for string in self._strings)

    def _split(self, parts: list[Part], length: int) -> tuple[list[Part], list[Part]]:
        """The parts before and after the first `length` characters that are searched."""
        for index, part in enumerate(parts):
            if not self._is_searched(part):
                continue
            if length < len(part.text):
                if not (length and part.shown):
                    return parts[:index], parts[index:]
                return [*parts[:index], Part(part.text[:length])], [Part(part.text[length:]), *parts[index + 1 :]]
            length -= len(part.text)
        return parts, []


def _partial_match(run: _Run, stops: Sequence[_Run]) -> int:
    """The length of the longest end of `run` that is the start of a stop, but not the whole of it."""
    for length in range(min(len(run), max(map(len, stops)) - 1), 0, -1):
        end = run[-length:]
        if any(len(stop) > length and stop[:length] == end for stop in stops):
            return length
    return 0
