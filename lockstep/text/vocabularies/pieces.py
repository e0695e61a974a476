"""Vocabularies that the sentencepiece library runs, with a checkpoint's added tokens on top."""

import re
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from lockstep.support.errors import CheckpointError, first_line
from lockstep.text.vocabularies.base import AddedToken, TokenizerSettings

# `normalizer_spec { add_dummy_prefix: false, remove_extra_whitespaces: false }` as a protocol buffer.
# Appended to a model, it overrides those two fields, for which not every release of the library has a call.
LEAVE_SPACES_ALONE = bytes([0x1A, 4, 0x18, 0, 0x20, 0])


class SentencePieceVocabulary:
    """It loads the model twice: as it is, and without the space that it may put before a text."""

    def __init__(self, path: Path, settings: TokenizerSettings) -> None:
        try:
            model = path.read_bytes()
            self._pieces, self._spaceless = SentencePieceProcessor(), SentencePieceProcessor()
            self._pieces.load_from_serialized_proto(model)
            self._spaceless.load_from_serialized_proto(model + LEAVE_SPACES_ALONE)
            self._spellings = self._pieces.id_to_piece(list(range(len(self._pieces))))  # It checks their UTF-8.
        except (OSError, RuntimeError, ValueError) as error:
            raise CheckpointError(f"{path} is not a valid sentencepiece model: {first_line(error)}") from None
        self._adds_space = self._pieces.normalize("a") != "a" and settings.options.get("add_prefix_space") is not False
        self._keeps_spaces = bool(self._pieces.normalize(" "))
        self._space_after_added = bool(settings.options.get("legacy"))

        pieces = self._pieces
        own = {"bos_token": pieces.bos_id(), "eos_token": pieces.eos_id(), "unk_token": pieces.unk_id()}
        self.roles = {role: self._spellings[index] for role, index in own.items() if index >= 0} | settings.roles
        self.size = len(pieces)
        self._added_ids: dict[str, int] = {}
        controls = [index for index in range(len(pieces)) if pieces.is_control(index) or pieces.is_unknown(index)]
        builtin = [AddedToken(self._spellings[index], special=True) for index in controls]
        self._added = {self._place(token): token for token in [*builtin, *settings.added] if token.content}
        self.special = frozenset(controls + [index for index, token in self._added.items() if token.special])
        longest_first = sorted(self._added.values(), key=lambda token: -len(token.content))
        self._added_pattern = re.compile("({})".format("|".join(map(_pattern, longest_first))))
        self.prefix, self.suffix = settings.wrapping(self.roles, self.token_id)

    def encode(self, text: str, *, first: bool) -> list[int]:
        parts = self._added_pattern.split(text)  # Plain text and added tokens alternate.
        added = [self._added_ids[content] for content in parts[1::2]]
        ids = []
        for index, plain in enumerate(parts[::2]):
            if index > 0 and self._added[added[index - 1]].rstrip:
                plain = plain.lstrip()
            if index < len(added) and self._added[added[index]].lstrip:
                plain = plain.rstrip()
            ids += self._encode_plain(plain, spaced=first and (index == 0 or self._space_after_added))
            ids += added[index : index + 1]
        return ids

    def token_bytes(self, token_id: int, *, first: bool) -> bytes:
        if token_id in self._added:
            data = self._added[token_id].content.replace("▁", " ").encode()
        elif token_id >= len(self._pieces):
            data = b""
        elif self._pieces.is_byte(token_id):
            data = bytes.fromhex(self._spellings[token_id][3:5])
        else:
            data = self._spellings[token_id].replace("▁", " ").encode()
        return data.removeprefix(b" ") if first and self._adds_space else data

    def token_id(self, token: str) -> int | None:
        index = self._pieces.piece_to_id(token)
        return index if self._spellings[index] == token else self._added_ids.get(token)

    def _encode_plain(self, text: str, spaced: bool) -> list[int]:
        if not (spaced and self._adds_space):
            return self._spaceless.encode(text)
        # As in transformers, a space that is already there serves as the added one.
        if text.startswith(" ") and self._keeps_spaces:
            return self._spaceless.encode(text)
        return self._pieces.encode(text)

    def _place(self, token: AddedToken) -> int:
        """Give an added token the id that it has, or the one that it asks for, or the next free one."""
        index = self.token_id(token.content)
        if index is None:
            index = self.size if token.id is None else token.id
        self._added_ids[token.content] = index
        self.size = max(self.size, index + 1)
        return index


def _pattern(token: AddedToken) -> str:
    return rf"(?<!\w){re.escape(token.content)}(?!\w)" if token.single_word else re.escape(token.content)
