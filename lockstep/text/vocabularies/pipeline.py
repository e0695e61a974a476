"""Vocabularies that the tokenizers library runs: `tokenizer.json`, or `vocab.json` with `merges.txt`."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers

from lockstep.support.errors import CheckpointError, first_line
from lockstep.support.files import read_json, read_text
from lockstep.text.vocabularies.base import MAX_TOKENS, AddedToken, TokenizerSettings
from lockstep.text.vocabularies.classes import DEFAULT_ROLES
from lockstep.text.vocabularies.overrides import follow_transformers

# Byte-level vocabularies spell a visible byte as its Latin-1 character, and the others from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + rank): byte for rank, byte in enumerate(_INVISIBLE)}
_LONG_TEXT = 16_384  # This many characters take about 10 ms to encode.
_FALLBACK_BYTES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(0x80, 0x100)}


class PipelineVocabulary:
    """Some damage shows only for certain texts or tokens. The error then blames `source`, as one at load does."""

    def __init__(self, source: str, pipeline: tokenizers.Tokenizer, settings: TokenizerSettings) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        _add_tokens(pipeline, settings.added)
        # The class fills the roles that the settings do not mention, but never with a token that the model lacks.
        assumed = {
            role: token
            for role, token in DEFAULT_ROLES.get(settings.class_name, {}).items()
            if role not in settings.options and pipeline.token_to_id(token) is not None
        }
        _add_tokens(pipeline, [AddedToken(token, special=True) for token in assumed.values()])
        self._source, self._pipeline = source, pipeline
        self._added = pipeline.get_added_tokens_decoder()
        self._decode = pipeline.decoder.decode if pipeline.decoder else " ".join
        self._byte_level = self._decode(["a", "Ġ"]) == "a "
        self._byte_fallback = self._decode(["<0x41>"]) == "A"

        self.size = max(pipeline.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1)
        self.roles = assumed | settings.roles
        declared = [pipeline.token_to_id(token.content) for token in settings.added if token.special]
        flagged = [token_id for token_id, token in self._added.items() if token.special]
        self.special = frozenset(token_id for token_id in declared + flagged if token_id is not None)
        self.prefix, self.suffix = _wrapping(pipeline)

    def encode(self, text: str, *, first: bool) -> list[int]:
        with _blaming(self._source):
            return encode_with(self._pipeline if first else self._spaceless_pipeline, text)

    def token_bytes(self, token_id: int, *, first: bool) -> bytes:
        token = self._pipeline.id_to_token(token_id) or ""
        if self._byte_level:
            return token.encode() if token_id in self._added else bytes_of(token)
        if self._byte_fallback and token in _FALLBACK_BYTES:
            return _FALLBACK_BYTES[token]
        with _blaming(self._source):
            return (self._decode([token]) if first else self._decode(["a", token])[1:]).encode()

    def token_id(self, token: str) -> int | None:
        return self._pipeline.token_to_id(token)

    @cached_property
    def _spaceless_pipeline(self) -> tokenizers.Tokenizer:
        """The same pipeline, less any step that puts a space before the text."""
        if self.encode("a", first=True) == [self.token_id("a")]:
            return self._pipeline
        if (highest := max(self._pipeline.get_vocab().values(), default=0)) >= MAX_TOKENS:
            raise ValueError(f"no vocabulary has the id {highest}")  # `to_str` would go through all the ids below it.
        description = json.loads(self._pipeline.to_str())
        for stage in ("normalizer", "pre_tokenizer"):
            description[stage] = json.loads(json.dumps(description[stage]), object_hook=_without_space)
        return tokenizers.Tokenizer.from_str(json.dumps(description))


def encode_with(pipeline: tokenizers.Tokenizer, text: str) -> list[int]:
    if len(text) < _LONG_TEXT:
        return pipeline.encode(text, add_special_tokens=False).ids
    # Only the batch call lets go of the GIL, which running streams need. It also starts a thread pool.
    return pipeline.encode_batch_fast([text], add_special_tokens=False)[0].ids


def bytes_of(token: str) -> bytes:
    """The bytes that a token of a byte-level vocabulary spells. One with other characters stands for itself."""
    return bytes(map(_BYTE_OF.__getitem__, token)) if _BYTE_OF.keys() >= set(token) else token.encode()


def from_tokenizer_json(path: Path, settings: TokenizerSettings) -> PipelineVocabulary:
    text = read_text(path)
    with _blaming(str(path)):
        _check_subword_prefix(text)
        pipeline = tokenizers.Tokenizer.from_str(text)
        follow_transformers(pipeline, settings)
        return PipelineVocabulary(str(path), pipeline, settings)


def from_vocab_and_merges(vocab: Path, merges: Path, settings: TokenizerSettings) -> PipelineVocabulary:
    tokens = read_json(vocab)
    lines = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
    pairs = [line.partition(" ")[::2] for line in lines]
    with _blaming(source := f"{vocab} with {merges.name}"):
        pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(tokens, pairs))
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.options.get("add_prefix_space")))
    pipeline.decoder = decoders.ByteLevel()
    follow_transformers(pipeline, settings)
    if "<|endoftext|>" in tokens:
        pipeline.add_special_tokens(["<|endoftext|>"])
    vocabulary = PipelineVocabulary(source, pipeline, settings)
    vocabulary.prefix, vocabulary.suffix = settings.wrapping(vocabulary.roles, vocabulary.token_id)
    return vocabulary


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    """The library raises a plain `Exception`, or it panics. A panic is no `Exception`, and cannot be imported."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise CheckpointError(f"{source} is not a valid tokenizer: {first_line(error)}") from None


def _check_subword_prefix(text: str) -> None:
    """The library cuts this prefix off each merge's second token unseen, and aborts if that splits a character."""
    if not re.search(r'"continuing_subword_prefix"\s*:\s*"[^"]', text):  # Few files have one, and parsing is slow.
        return
    model = json.loads(text)["model"]
    for merge in model.get("merges", ()):
        _, second = merge.split(" ") if isinstance(merge, str) else merge
        if not second.startswith(model["continuing_subword_prefix"]):
            raise ValueError(f"the merge {merge!r} lacks the continuing_subword_prefix")


def _add_tokens(pipeline: tokenizers.Tokenizer, tokens: Iterable[AddedToken]) -> None:
    known = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    pipeline.add_tokens(
        [
            tokenizers.AddedToken(
                token.content,
                special=token.special,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                single_word=token.single_word,
                normalized=token.normalized,
            )
            for token in tokens
            if token.content not in known
        ]
    )


def _wrapping(pipeline: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the post-processor puts before and after a text, found by giving it one."""
    probe = pipeline.encode("a")
    inner = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return (probe.ids[: inner[0]], probe.ids[inner[-1] + 1 :]) if inner else (probe.ids, [])


def _without_space(step: dict[str, Any]) -> dict[str, Any]:
    match step.get("type"):
        case "Prepend":
            return {"type": "Sequence", "normalizers": []}
        case "Metaspace":
            return step | {"prepend_scheme": "never"}
        case "ByteLevel":
            return step | {"add_prefix_space": False}
    return step
