"""What every vocabulary offers, and the settings that a checkpoint keeps beside it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from lockstep.support.errors import CheckpointError, first_line
from lockstep.support.files import read_json
from lockstep.text.vocabularies.classes import SAVED_CLASS, choose_class

MAX_TOKENS = 1 << 22  # Some work grows with the highest id, so a damaged one has to be refused.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class Vocabulary(Protocol):
    """A vocabulary never changes once it is loaded, so threads can share it."""

    size: int
    special: frozenset[int]
    roles: dict[str, str]  # An example is {"bos_token": "<s>"}.
    # These special tokens go before and after a whole text.
    prefix: list[int]
    suffix: list[int]

    def encode(self, text: str, *, first: bool) -> list[int]:
        """Encode with no prefix or suffix. Many vocabularies put a space before the `first` text of a sequence."""

    def token_bytes(self, token_id: int, *, first: bool) -> bytes:
        """What a token adds to the text. A `first` token loses the space that `encode` put there."""

    def token_id(self, token: str) -> int | None: ...


@dataclass(frozen=True)
class AddedToken:
    """A string that is cut out of the text, as one token, before the vocabulary sees the rest."""

    content: str
    special: bool = False
    lstrip: bool = False  # True if it swallows the white space on its left.
    rstrip: bool = False  # True if it swallows the white space on its right.
    single_word: bool = False
    normalized: bool = False
    id: int | None = None


@dataclass(frozen=True)
class TokenizerSettings:
    """`tokenizer_config.json`, and the two files that older checkpoints have instead of parts of it."""

    class_name: str  # transformers would use this class.
    options: dict[str, Any]
    roles: dict[str, str]
    added: tuple[AddedToken, ...]  # Those with an id come first, in its order.

    @classmethod
    def read(cls, folder: Path, model_config: Mapping[str, Any]) -> "TokenizerSettings":
        options = read_json(folder / "tokenizer_config.json")
        numbered = {}
        if "added_tokens_decoder" not in options:
            options |= read_json(folder / "special_tokens_map.json")
            numbered = read_json(folder / "added_tokens.json")
        declared = options.get("tokenizer_class") or model_config.get("tokenizer_class")
        class_name = str(options.get(SAVED_CLASS) or choose_class(model_config.get("model_type"), declared))
        try:
            return cls(class_name, options, *_read_tokens(options, numbered))
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise CheckpointError(f"{folder}: a tokenizer's added token is malformed ({first_line(error)})") from None

    def wrapping(self, roles: dict[str, str], token_id: Callable[[str], int | None]) -> tuple[list[int], list[int]]:
        """The prefix and suffix of a vocabulary whose own file does not state them."""

        def ids(role: str, wanted: Any) -> list[int]:
            found = token_id(roles[role]) if wanted and role in roles else None
            return [] if found is None else [found]

        if self.class_name.startswith("GLM"):
            return ids("cls_token", True), ids("eos_token", True)
        return ids("bos_token", self.options.get("add_bos_token")), ids("eos_token", self.options.get("add_eos_token"))


def _read_tokens(options: dict[str, Any], numbered: dict[str, int]) -> tuple[dict[str, str], tuple[AddedToken, ...]]:
    """The token of each role, and all the added tokens."""
    listed = [_token(entry, int(key)) for key, entry in (options.get("added_tokens_decoder") or {}).items()]
    listed += [_token(content, int(token_id)) for content, token_id in numbered.items()]
    added = {token.content: token for token in sorted(listed, key=lambda token: token.id or 0)}

    named = {role: options[role] for role in _ROLES if options.get(role)}
    # A model can have roles of its own, such as Gemma's "image_token".
    named |= {key: value for key, value in options.items() if key.endswith("_token") and value and type(value) is str}
    unnamed: list[Any] = []
    for key in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(extra := options.get(key) or [], dict):
            named |= extra
        else:
            unnamed += extra
    for token in map(_token, [*named.values(), *unnamed]):
        added[token.content] = replace(added.get(token.content, token), special=True)
    roles = {role: _token(entry).content for role, entry in named.items()}
    return roles, tuple(added.values())


def _token(entry: str | dict[str, Any], token_id: int | None = None) -> AddedToken:
    fields = {"content": entry} if isinstance(entry, str) else entry
    if not isinstance(fields["content"], str):
        raise TypeError(f"{fields['content']!r} is not a string")
    fields["content"].encode()  # JSON can spell a lone surrogate, which no tokenizer takes.
    if token_id is not None and not 0 <= token_id < MAX_TOKENS:
        raise ValueError(f"no vocabulary has the id {token_id}")
    flags = ("special", "lstrip", "rstrip", "single_word", "normalized")
    return AddedToken(fields["content"], id=token_id, **{flag: bool(fields.get(flag)) for flag in flags})
