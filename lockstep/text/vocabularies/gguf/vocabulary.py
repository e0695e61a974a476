"""Puts a GGUF file's tokens, its added tokens and the encoder for its kind together."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from lockstep.text.vocabularies.gguf.added import AddedTokens
from lockstep.text.vocabularies.gguf.merging import ByteLevelEncoder, LineEncoder
from lockstep.text.vocabularies.gguf.scored import ScoredEncoder
from lockstep.text.vocabularies.gguf.table import TokenTable, TokenType


class Encoder(Protocol):
    """Turns plain text, which holds no added token, into ids."""

    adds_space: bool  # True if a space goes before the text, and before whatever follows an added token.
    adds_bos: bool

    def encode(self, text: str) -> list[int]: ...

    def token_bytes(self, token: str) -> bytes: ...


# The keys are the values of `tokenizer.ggml.model`.
_ENCODERS: dict[str, Callable[[TokenTable], Encoder]] = {
    "gpt2": ByteLevelEncoder,
    "llama": ScoredEncoder,
    "gemma4": LineEncoder,
}
_ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # The format spells it so.
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
_LLAMA_ROLES = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class GgufVocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._table = table = TokenTable(metadata)
        kind = table.choice("model", _ENCODERS)
        self._encoder, self._added = _ENCODERS[kind](table), AddedTokens(table)
        self._is_byte_level = kind == "gpt2"

        assumed = _LLAMA_ROLES if kind == "llama" else {}
        named = {role: table.token_id(key, assumed.get(role)) for role, key in _ROLE_KEYS.items()}
        ids = {role: token_id for role, token_id in named.items() if token_id is not None}
        # Padding at the end is left out, as it is in the original tokenizer, so that no grammar allows it.
        self.size = 1 + max((index for index, type_ in enumerate(table.types) if type_ != TokenType.UNUSED), default=-1)
        self.roles = {role: table.tokens[token_id] for role, token_id in ids.items()}
        self.special = self._added.special | {ids[role] for role in ids if self.roles[role] in self._added.ids}
        self.prefix = [ids["bos_token"]] if self._encoder.adds_bos and "bos_token" in ids else []
        self.suffix = [ids["eos_token"]] if table.flag("add_eos_token", False) and "eos_token" in ids else []

    def encode(self, text: str, *, first: bool) -> list[int]:
        space, ids = " " if first and self._encoder.adds_space else "", []
        for part in self._added.split(text):
            ids += [part] if isinstance(part, int) else self._encoder.encode(space + part)
        return ids

    def token_bytes(self, token_id: int, *, first: bool) -> bytes:
        token, kind = self._table.tokens[token_id], self._table.types[token_id]
        if token_id in self.special or (self._is_byte_level and token in self._added.ids):
            return token.encode()
        if kind == TokenType.UNUSED:
            return b""
        byte = None if self._is_byte_level else _BYTE_TOKEN.fullmatch(token)
        data = bytes.fromhex(byte[1]) if byte else self._encoder.token_bytes(token)
        return data.removeprefix(b" ") if first and self._encoder.adds_space else data

    def token_id(self, token: str) -> int | None:
        return self._table.ids.get(token)
