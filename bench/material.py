"""The models, the text and the folder for converted files."""

import hashlib
import json
import os
import random
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.apps.bench.internals import Shape

HEADLINE = "1.7B"
HUB_NAMES = {
    HEADLINE: "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite-moe": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
SHAPES = Path(__file__).with_name("shapes")
RANDOM_MODELS = {"8B-shape": SHAPES / "llama-8b.json", "qwen3.5-shape": SHAPES / "qwen3.5-0.8b.json"}
WEIGHTLESS = {"8B-shape"}  # Their folders hold only config.json. Each engine makes random weights in its own format.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep-bench"


def source(model: str) -> str:
    """The hub name or folder that a key of `HUB_NAMES` or `RANDOM_MODELS` stands for. Any other name is kept."""
    return str(_random_folder(model)) if model in RANDOM_MODELS else HUB_NAMES.get(model, model)


def _random_folder(model: str) -> Path:
    """The checkpoint of random weights for a shape, which is written when it is first asked for."""
    config = RANDOM_MODELS[model]
    path = CACHE / f"random-{config.stem}-{hashlib.sha256(config.read_bytes()).hexdigest()[:8]}"
    if model in WEIGHTLESS:
        path.mkdir(parents=True, exist_ok=True)
        if not (path / "config.json").exists():
            shutil.copyfile(config, path / "config.json")
    elif not path.exists():
        from bench.random_checkpoints import write_random_checkpoint  # This import brings torch.

        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as partial:
            write_random_checkpoint(json.loads(config.read_bytes()), Path(partial, path.name))
            Path(partial, path.name).rename(path)
    return path


@cache
def folder(model: str) -> Path:
    """The checkpoint's folder, given anything that `source` takes."""
    if Path(name := source(model)).is_dir():
        return Path(name).resolve()
    from huggingface_hub import try_to_load_from_cache

    if isinstance(weights := try_to_load_from_cache(name, "model.safetensors"), str):
        return Path(weights).parent
    # This import brings torch, which must not count towards the start-up time and memory of a peer.
    from lockstep.models.checkpoint.hub import Repository

    return Repository(name).fetch_model()


def text_config(model: str) -> dict[str, Any]:
    """The checkpoint's config.json, or the part of it that describes the text model of a multimodal checkpoint."""
    config = json.loads((folder(model) / "config.json").read_bytes())
    return config.get("text_config", config)


@cache
def shape(model: str) -> "Shape":
    from lockstep.apps.bench.internals import Shape  # This import brings torch.

    return Shape.of(folder(model) / "config.json")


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
def prompt_ids(model: str) -> list[int]:
    """The ids of `english()`, or seeded random ids if the checkpoint has no tokenizer."""
    if not (folder(model) / "tokenizer.json").exists():
        return random.Random(0).choices(range(text_config(model)["vocab_size"]), k=50_000)
    return tokenizer(model).encode(english()).ids


def passages(model: str, length: int, count: int = 1, turn: int = 0) -> list[list[int]]:
    """`count` runs of `length` ids, and other ones for each `turn`."""
    ids = prompt_ids(model)
    starts = [index * 4999 % (len(ids) - length) for index in range(turn * count, (turn + 1) * count)]
    return [ids[start : start + length] for start in starts]
