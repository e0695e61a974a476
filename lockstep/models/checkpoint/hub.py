"""Finding a model in the Hugging Face cache, or downloading just the files that Lockstep reads."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lockstep.models.checkpoint.weight_files import choose_weight_file, shard_names
from lockstep.models.families import read_architecture
from lockstep.support.errors import CheckpointError, first_line
from lockstep.support.files import read_json
from lockstep.text.vocabularies import choose_vocabulary_files

SETTINGS_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def fetch(name: str) -> Path:
    """The folder of a hub model. A cached one is used as it is, without a request."""
    cached = _cached_model(name)
    if cached and _has_tokenizer(cached):
        return cached
    try:
        return _download(name)
    except CheckpointError:
        if cached:  # Only the tokenizer is missing, and the model may never have had one.
            return cached
        raise


def _cached_model(name: str) -> Path | None:
    """The cached snapshot of the main branch, if it holds the config and all the weights."""
    # The library's own look-up would import its whole HTTP client.
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None
    weight_file = choose_weight_file(lambda file: (folder / file).exists())
    if weight_file is None:
        return None
    needed = ["config.json", *shard_names(folder, weight_file)]
    return folder if all((folder / file).exists() for file in needed) else None


def _has_tokenizer(folder: Path) -> bool:
    """Other programs share the cache, and may have fetched the weights alone."""
    vocabulary = choose_vocabulary_files(lambda file: (folder / file).exists())
    return bool(vocabulary) and (folder / "tokenizer_config.json").exists()


def _download(name: str) -> Path:
    from huggingface_hub import HfApi, constants, errors, hf_hub_download

    try:
        listing = HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        files = {file.rfilename for file in listing.siblings or ()}
        weight_file = choose_weight_file(files.__contains__)
        if weight_file is None or "config.json" not in files:
            raise CheckpointError(f"{name} lacks a config.json, or weights as safetensors or pytorch_model.bin")
        folder = Path(hf_hub_download(name, "config.json")).parent
        # The weights come last, so that a snapshot which has them is whole, and a model that
        # would be refused is refused before gigabytes are spent on it.
        read_architecture(read_json(folder / "config.json"))
        index = [weight_file] if weight_file.endswith(".json") else []
        small_files = [*SETTINGS_FILES, *choose_vocabulary_files(files.__contains__), *index]
        _add_to_snapshot(name, folder, files.intersection(small_files))
        _add_to_snapshot(name, folder, files.intersection(shard_names(folder, weight_file)))
        return folder
    except CheckpointError:
        raise
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on the Hugging Face hub, then log in or set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model on the Hugging Face hub (a private one needs a login or HF_TOKEN)"
    except errors.OfflineModeIsEnabled:
        problem = "is neither a folder nor a cached model, and HF_HUB_OFFLINE forbids a download"
    except Exception as error:  # The hub's HTTP library, and so its errors, change between versions.
        problem = f"is neither a folder nor a cached model, and downloading it failed: {first_line(error)}"
    raise CheckpointError(f"{name!r} {problem}")


def _add_to_snapshot(name: str, folder: Path, files: Iterable[str]) -> None:
    """Download files from the commit that the folder is named after, even if the branch has moved on since."""
    from huggingface_hub import hf_hub_download

    with ThreadPoolExecutor(max_workers=8) as pool:
        list(pool.map(lambda file: hf_hub_download(name, file, revision=folder.name), files))
