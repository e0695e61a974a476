"""The models, the text and the folder for converted files."""

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep-bench"


@cache
def folder(model: str) -> Path:
    """The checkpoint's folder, given a key of `MODELS`, a hub name or a folder."""
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import try_to_load_from_cache

    name = MODELS.get(model, model)
    if isinstance(weights := try_to_load_from_cache(name, "model.safetensors"), str):
        return Path(weights).parent
    # This import brings torch, which must not count towards the start-up time and memory of a peer.
    from lockstep.models.checkpoint.hub import fetch

    return fetch(name)


def converted(model: str, name: str) -> Path:
    """Where to keep a file made from this checkpoint."""
    path = CACHE / f"{Path(model).name}-{hashlib.sha256(bytes(folder(model))).hexdigest()[:8]}" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def english() -> str:
    """The prose of the Python language reference, which ships with Python, without its code and tables."""
    from pydoc_data.topics import topics

    paragraphs = [part for name in sorted(topics) for part in topics[name].split("\n\n")]
    prose = [" ".join(part.split()) for part in paragraphs if len(part) > 200 and part[0].isupper()]
    return "\n\n".join(dict.fromkeys(prose))


def tokenizer(model: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder(model) / "tokenizer.json"))


@cache
def english_ids(model: str) -> list[int]:
    return tokenizer(model).encode(english()).ids


def passages(model: str, length: int, count: int = 1, turn: int = 0) -> list[list[int]]:
    """`count` runs of `length` ids, and other ones for each `turn`."""
    ids = english_ids(model)
    starts = [index * 4999 % (len(ids) - length) for index in range(turn * count, (turn + 1) * count)]
    return [ids[start : start + length] for start in starts]
