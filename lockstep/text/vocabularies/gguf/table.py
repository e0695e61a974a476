"""Checked access to the tokenizer's keys in a GGUF file."""

import reprlib
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any, NoReturn

from lockstep.support.errors import CheckpointError

PREFIX = "tokenizer.ggml."


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5  # Converters pad the vocabulary to the embedding's size with these.
    BYTE = 6


class TokenTable:
    """A file's tokens and their types. The methods read its other keys, which are named without `PREFIX`."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.model_name = str(metadata.get("general.name", ""))
        self.tokens = self.strings("tokens")
        if not self.tokens:
            self.fail("tokens", "is empty")
        self.types = self.numbers("token_type", TokenType.NORMAL)
        self.ids = {token: token_id for token_id, token in enumerate(self.tokens) if token}

    def strings(self, key: str) -> list[str]:
        values = self._metadata.get(PREFIX + key)
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            self.fail(key, "must be a list of strings")
        return values

    def numbers(self, key: str, default: float) -> list[float]:
        """One number for each token."""
        values = self._metadata.get(PREFIX + key, [default] * len(self.tokens))
        if not isinstance(values, list) or not all(isinstance(value, int | float) for value in values):
            self.fail(key, "must be a list of numbers")
        if len(values) < len(self.tokens):
            self.fail(key, f"has {len(values)} entries for {len(self.tokens)} tokens")
        return values[: len(self.tokens)]

    def flag(self, key: str, default: bool) -> bool:
        value = self._metadata.get(PREFIX + key, default)
        return value if isinstance(value, bool) else self.fail(key, "must be true or false")

    def token_id(self, key: str, default: int | None) -> int | None:
        """As in llama.cpp, an id that is not in the vocabulary counts as absent. Some converters write -1 for none."""
        value = self._metadata.get(PREFIX + key)
        if value is not None and type(value) is not int:
            self.fail(key, "must be an integer")
        return next((each for each in (value, default) if each is not None and 0 <= each < len(self.tokens)), None)

    def choice(self, key: str, choices: Iterable[str], default: str | None = None) -> str:
        value = self._metadata.get(PREFIX + key) or default
        if not isinstance(value, str):
            self.fail(key, "must be a string")
        if value not in choices:
            raise CheckpointError(
                f"Lockstep cannot run this GGUF file's tokenizer, whose {PREFIX}{key} is {reprlib.repr(value)}: "
                "pass the original model's hub name or folder as the `tokenizer` option"
            )
        return value

    def fail(self, key: str, problem: str) -> NoReturn:
        problem = problem if PREFIX + key in self._metadata else "is missing"
        raise CheckpointError(f"the GGUF file's tokenizer is damaged: {PREFIX}{key} {problem}")
