"""A tokenizer that comes apart from its model: a hub name, a folder, a GGUF file, or another library's object."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from lockstep.models.checkpoint.gguf.files import is_gguf
from lockstep.models.checkpoint.gguf.header import read_headers
from lockstep.models.checkpoint.hub import Repository, Token, local_folder
from lockstep.support.errors import CheckpointError
from lockstep.support.files import read_json
from lockstep.text.tokenizer import Tokenizer, load_gguf_tokenizer, load_tokenizer
from lockstep.text.vocabularies import choose_vocabulary_files


class LiveTokenizer(Protocol):
    """A tokenizer of transformers or of tokenizers."""

    def get_vocab(self) -> dict[str, int]: ...


TokenizerSource = str | os.PathLike[str] | LiveTokenizer


def open_tokenizer(source: TokenizerSource, revision: str | None, token: Token) -> Tokenizer:
    if isinstance(source, str | os.PathLike) and is_gguf(path := Path(os.path.expanduser(source))):
        if (tokenizer := load_gguf_tokenizer(read_headers(path).metadata)) is None:
            raise CheckpointError(f"{path} has no tokenizer")
        return tokenizer
    with tokenizer_folder(source, revision, token) as folder:
        tokenizer = load_tokenizer(folder, read_json(folder / "config.json"))
    assert tokenizer is not None
    return tokenizer


def tokenizer_revision(source: object, model_name: str, revision: str | None) -> str | None:
    """The revision to load the tokenizer at. A model's revision means nothing in another repository."""
    return revision if source == model_name else None


def tokenizer_name(source: TokenizerSource) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "name_or_path", "") or type(source).__name__)


@contextmanager
def tokenizer_folder(source: TokenizerSource, revision: str | None, token: Token) -> Iterator[Path]:
    """A folder that has a vocabulary. A live tokenizer writes a temporary one, so it is copied as it is now."""
    if isinstance(source, str | os.PathLike):
        folder = local_folder(source, "the tokenizer's files")
        yield _checked(source, folder or Repository(os.fspath(source), revision, token).fetch_tokenizer())
        return
    live: Any = source
    if not (hasattr(live, "get_vocab") and (hasattr(live, "save_pretrained") or hasattr(live, "save"))):
        kinds = "a hub name, a folder, or a tokenizer of transformers or tokenizers"
        raise TypeError(f"tokenizer must be {kinds}, not {type(live).__name__}")
    with TemporaryDirectory(prefix="lockstep-tokenizer-") as temporary:
        if hasattr(live, "save_pretrained"):
            live.save_pretrained(temporary)
        else:
            live.save(os.path.join(temporary, "tokenizer.json"))
        yield _checked(source, Path(temporary))


def _checked(source: TokenizerSource, folder: Path) -> Path:
    if not choose_vocabulary_files(lambda name: (folder / name).exists()):
        expected = "tokenizer.json, a sentencepiece model, or vocab.json with merges.txt"
        raise CheckpointError(f"{tokenizer_name(source)} has no tokenizer: expected {expected}")
    return folder
