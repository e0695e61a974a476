"""One reply to a chat. The compute thread only notes its text, and whoever asks for a message parses it."""

import copy
import hashlib
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from lockstep.text.chat.messages import Message
from lockstep.text.chat.parser import Piece, ReplyParser
from lockstep.text.chat.reading import Reading
from lockstep.text.detokenizer import Part


class Reply:
    """`steps` has the text of each token. When the reply ends, it gets what was held back and then None.

    The parser is always fed step by step, so the pieces are the same however a stream's chunks fall.
    """

    def __init__(
        self, reading: Reading, prompt: Sequence[int], seed: int, steps: list[Sequence[Part] | None] | None = None
    ) -> None:
        self._reading, self._prompt, self._seed, self.steps = reading, prompt, seed, steps or []
        self._lock, self._calls = threading.Lock(), 0
        self._parser: ReplyParser | None = None
        self._pieces: list[list[Piece]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Reply, (self._reading, self._prompt, self._seed, self.steps)

    def message(self) -> Message:
        return {"role": "assistant", "content": ""} | self.delta(0, len(self.steps))

    def delta(self, start: int, stop: int) -> Message:
        """What those steps add to the message."""
        with self._lock:
            self._parser = parser = self._parser or ReplyParser(self._reading)
            for parts in self.steps[len(self._pieces) : stop]:
                pieces = parser.finish() if parts is None else parser.feed(parts)
                self._pieces.append([(key, self._call(new) if key == "tool_calls" else new) for key, new in pieces])
        return _joined(piece for pieces in self._pieces[start:stop] for piece in pieces)

    def _call(self, function: dict[str, Any]) -> dict[str, Any]:
        """The id repeats with the request, and differs between turns. Mistral's templates demand nine characters."""
        self._calls += 1
        digest = hashlib.sha256(repr((self._prompt, self._seed, self._calls)).encode()).hexdigest()
        return {"id": digest[:9], "type": "function", "function": function}


def _joined(pieces: Iterable[Piece]) -> Message:
    lists: dict[str, list[Any]] = {}
    for key, new in pieces:
        if new:
            lists.setdefault(key, []).append(new)
    return {key: copy.deepcopy(values) if key == "tool_calls" else "".join(values) for key, values in lists.items()}
