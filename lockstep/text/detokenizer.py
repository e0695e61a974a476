"""Turning tokens into text as they arrive."""

import codecs
import copy
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, Self

from lockstep.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MAX_UNFINISHED_BYTES = 3


class Part(NamedTuple):
    """The text of one token, or some of it. A special token is spelled out, even if the completion does not show it."""

    text: str
    token: int | None = None  # It is None unless this is the token's whole text.
    shown: bool = True
    stops: bool = False  # True for the token that ends the completion, which is no part of its text.


class Detokenizer:
    """The text that tokens add to a prompt, special tokens left out.

    The decoded prompt and these pieces join to the decoding of all the ids. Bytes are held back only while
    they may yet become a character. One that the prompt leaves unfinished comes out whole.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._utf8 = _Utf8Decoder(errors="replace")
        tail = list(islice(filter(tokenizer.is_text, reversed(prompt_ids)), _MAX_UNFINISHED_BYTES))
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, reversed(tail))))
        self._first = not tail
        # How the prompt's own decoding shows the bytes that are now held back.
        self._shown_in_prompt = self._utf8.getstate()[0].decode(errors="replace")

    def add(self, token_id: int) -> str:
        if not self._tokenizer.is_text(token_id):
            return ""
        data = self._tokenizer.token_bytes(token_id, self._first)
        self._first = False
        return self._release(self._utf8.decode(data))

    def fork(self) -> Self:
        other = copy.copy(self)
        other._utf8 = copy.copy(self._utf8)
        return other

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character, and otherwise nothing."""
        return self._release(self._utf8.decode(b"", final=True))

    def _release(self, text: str) -> str:
        if text and self._shown_in_prompt:
            text, self._shown_in_prompt = text.removeprefix(self._shown_in_prompt), ""
        return text
