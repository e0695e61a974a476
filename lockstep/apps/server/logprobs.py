"""Tokens and their log-probabilities, as each endpoint shows them."""

import codecs
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

from lockstep import Chunk, Completion, Engine, Score

Tokens = Chunk | Completion  # Some of a sequence's new tokens, or all of them.
_IMPOSSIBLE = -9999.0  # The protocol's stand-in for minus infinity, which JSON lacks.


class Token(NamedTuple):
    data: bytes
    name: str
    special: bool


class Vocabulary:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.token = lru_cache(maxsize=1 << 14)(self._look_up)

    def _look_up(self, token_id: int) -> Token:
        data = self._engine.token_bytes(token_id)
        try:
            name = data.decode()
        except UnicodeDecodeError:
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        special = self._engine.decode([token_id], skip_special_tokens=True) != self._engine.decode([token_id])
        return Token(data, name, special)

    def offsets(self, text: str, token_ids: Sequence[int]) -> list[int]:
        """Where each token of a prompt starts in its text. A BOS, or a space, that the tokenizer added is not there."""
        data, position, cursor, offsets = text.encode(), 0, Cursor(), []
        for token in map(self.token, token_ids):
            shown = token.data
            if not data.startswith(shown, position):
                shown = b"" if token.special else shown.removeprefix(b" ")
            offsets.append(min(cursor.advance(shown), len(text)))
            position += len(shown)
        return offsets


class Cursor:
    """Counts the characters of a text that comes as bytes."""

    def __init__(self, start: int = 0) -> None:
        self._position, self._utf8 = start, codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, data: bytes) -> int:
        """The index of the character in which `data` starts."""
        start = self._position
        self._position += len(self._utf8.decode(data))
        return start


def for_chat(vocabulary: Vocabulary, scored: Tokens) -> list[dict[str, Any]]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        token = vocabulary.token(token_id)
        return {"token": token.name, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(token.data)}

    return [
        entry(token_id, logprob) | {"top_logprobs": [entry(*pair) for pair in top or ()]}
        for token_id, logprob, top in zip_longest(scored.token_ids, scored.logprobs, scored.top_logprobs)
    ]


def for_text(vocabulary: Vocabulary, scored: Tokens | Score, offsets: list[int]) -> dict[str, list[Any]]:
    def named(pairs: list[tuple[int, float]]) -> dict[str, float]:
        found: dict[str, float] = {}
        for token_id, logprob in pairs:  # Where two ids have one name, the likelier keeps it.
            found.setdefault(vocabulary.token(token_id).name, max(logprob, _IMPOSSIBLE))
        return found

    rows = zip_longest(scored.token_ids, scored.logprobs, scored.top_logprobs)
    return {
        "tokens": [vocabulary.token(token_id).name for token_id in scored.token_ids],
        "token_logprobs": [max(logprob, _IMPOSSIBLE) for logprob in scored.logprobs],
        "top_logprobs": [named([*(top or ()), (token_id, logprob)]) for token_id, logprob, top in rows],
        "text_offset": offsets,
    }


def for_echo(vocabulary: Vocabulary, text: str, first_id: int, rest: Score, alternatives: int) -> dict[str, list[Any]]:
    """Nothing comes before the first token, so it has no log-probability."""
    rest = replace(rest, top_logprobs=[top[:alternatives] for top in rest.top_logprobs])
    start, *offsets = vocabulary.offsets(text, [first_id, *rest.token_ids])
    first = {"tokens": vocabulary.token(first_id).name, "text_offset": start}
    return {key: [first.get(key), *values] for key, values in for_text(vocabulary, rest, offsets).items()}


def for_prompt(vocabulary: Vocabulary, rest: Score, alternatives: int) -> list[dict[int, Any] | None]:
    """vLLM's `prompt_logprobs`: None for the first token, and then each token with its likeliest alternatives."""

    def entry(token_id: int, logprob: float, rank: int) -> dict[str, Any]:
        return {"logprob": max(logprob, _IMPOSSIBLE), "rank": rank, "decoded_token": vocabulary.token(token_id).name}

    rows: list[dict[int, Any] | None] = [None]
    for token_id, logprob, rank, top in zip(rest.token_ids, rest.logprobs, rest.ranks, rest.top_logprobs, strict=True):
        others = {other: entry(other, value, place) for place, (other, value) in enumerate(top[:alternatives], 1)}
        rows.append({token_id: entry(token_id, logprob, rank)} | others)
    return rows
