"""Copies what a saved model needs beside its weights: its configs, its tokenizer and its other text files."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from lockstep.models.checkpoint.folder import FolderCheckpoint
from lockstep.models.checkpoint.hub import Token
from lockstep.models.checkpoint.tokenizer_sources import TokenizerSource, tokenizer_folder, tokenizer_revision
from lockstep.models.checkpoint.weight_files import ADAPTER_CONFIG
from lockstep.support.files import read_json
from lockstep.text.files import TOKENIZER_FILES
from lockstep.text.vocabularies.base import TokenizerSettings
from lockstep.text.vocabularies.classes import SAVED_CLASS

_PATTERNS = ("*.json", "*.jinja", "*.model", "*.txt")


def copy_companions(
    checkpoint: FolderCheckpoint, target: Path, tokenizer: TokenizerSource | None, token: Token
) -> None:
    """Copy them to `target`. If a `tokenizer` is given, its files replace all those of the checkpoint's own."""
    own = {file for pattern in _PATTERNS for file in checkpoint.folder.glob(pattern)}
    left_out = (ADAPTER_CONFIG, *(() if tokenizer is None else TOKENIZER_FILES))
    _copy((file for file in own if file.name not in left_out and not file.name.endswith(".index.json")), target)
    if tokenizer is None:
        _copy_templates(checkpoint.folder, target)
    else:
        revision = tokenizer_revision(tokenizer, checkpoint.name, checkpoint.commit)
        with tokenizer_folder(tokenizer, revision, token) as folder:
            _copy((folder / name for name in TOKENIZER_FILES), target)
            _copy_templates(folder, target)
            # The model's type could otherwise impose other rules on it than those that it has in its own folder.
            own_class = TokenizerSettings.read(folder, read_json(folder / "config.json")).class_name
        options = read_json(target / "tokenizer_config.json") | {SAVED_CLASS: own_class}
        (target / "tokenizer_config.json").write_text(json.dumps(options, indent=2), encoding="utf-8")


def _copy_templates(folder: Path, target: Path) -> None:
    """transformers keeps a tokenizer's named chat templates, such as the one for tools, in a subfolder."""
    for template in folder.glob("additional_chat_templates/*.jinja"):
        (subfolder := target / template.parent.name).mkdir(exist_ok=True)
        _copy([template], subfolder)


def _copy(files: Iterable[Path], target: Path) -> None:
    for file in files:
        if file.is_file():
            shutil.copyfile(file, target / file.name)
