"""Finds a model or a tokenizer in the Hugging Face cache, or downloads just the files that Lockstep reads."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.models.checkpoint.gguf.files import choose_model, models_among, split_names
from lockstep.models.checkpoint.weight_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHT_FILES,
    choose_weight_file,
    is_adapter_alone,
    shard_names,
)
from lockstep.models.families import read_architecture
from lockstep.support.errors import CheckpointError, first_line
from lockstep.support.files import read_json
from lockstep.text.files import SETTINGS_FILES, TOKENIZER_FILES, lacking_files
from lockstep.text.vocabularies import choose_vocabulary_files

Token = str | bool | None  # True asks for the token of `hf auth login`, False for none, and None for it if it exists.

_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_GENERATION_CONFIG = "generation_config.json"


def check_revision(name: str, value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if value == "":
        raise ValueError(f"{name} must name a branch, a tag or a commit, but it is empty")
    return value


def check_token(name: str, value: Any) -> Token:
    """Check a secret without quoting it. The HTTP client would quote one that cannot be a header."""
    if not isinstance(value, str | bool | None):
        raise TypeError(f"{name} must be a string, True or False, not {type(value).__name__}")
    if isinstance(value, str) and not re.fullmatch(r"[!-~]+", value := value.strip()):
        raise ValueError(f"{name} must be one word of visible ASCII characters")
    return value


def local_folder(source: str | os.PathLike[str], contents: str) -> Path | None:
    """The folder that `source` names, or None if it is a name on the hub. Errors describe the folder's `contents`."""
    name = os.fspath(source)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(path).absolute()
    if os.path.exists(path):
        raise CheckpointError(f"{name} is a file: pass the folder that holds {contents}")
    if isinstance(source, str) and _NAME.fullmatch(name):
        return None
    raise CheckpointError(f"there is no folder {name!r}")


class _Listing(NamedTuple):
    commit: str | None
    files: set[str]


@dataclass(frozen=True)
class Repository:
    """One revision of a repository on the hub. What is cached is used as it is, without a request."""

    name: str
    revision: str | None = None
    token: Token = field(default=None, repr=False)

    def fetch_model(self) -> Path:
        """The snapshot with the config, the weights and the tokenizer, or else with the only GGUF model or an adapter.

        The folder is named after its commit.
        """
        with self._explaining():
            folder = self._cached_snapshot(["config.json"])
            if folder is None or not _has_weights(folder):
                adapter = self._cached_adapter()
                # Only the cache's markers show that there are no base weights beside it, which would be the model.
                is_alone = all(not isinstance(self._look_up(file), str | None) for file in WEIGHT_FILES)
                return adapter if adapter and is_alone else self._download_model()
        self._complete(folder, [_GENERATION_CONFIG])
        return folder

    def fetch_adapter(self) -> Path:
        """A snapshot with a PEFT adapter's config and weights."""
        with self._explaining():
            return self._cached_adapter() or self._download_adapter(self._list())

    def fetch_gguf(self, file: str) -> Path:
        """A snapshot with this file, and with the others of its model if that is split."""
        with self._explaining():
            cached = self._look_up(file)
            folder = _snapshot_of(cached, file) if isinstance(cached, str) else None
            if folder and all((folder / name).exists() for name in split_names(file)):
                return folder
            return self._download_gguf(self._list(), file)

    def fetch_tokenizer(self) -> Path:
        """A snapshot with the tokenizer, if the repository has one. No weights are downloaded."""
        with self._explaining():
            folder = self._cached_snapshot(["config.json", *TOKENIZER_FILES])
            if folder is None:
                listing = self._list()
                if not (vocabulary := choose_vocabulary_files(listing.files.__contains__)):
                    raise CheckpointError(f"{self.name} has no tokenizer")
                folder = self._download(vocabulary[0]).parent
                self._download_small_files(folder, listing, ["config.json"])
                return folder
        self._complete(folder, ["config.json"])  # The model's type decides how its tokenizer is run.
        return folder

    def _download_model(self) -> Path:
        listing = self._list()
        weight_file = choose_weight_file(listing.files.__contains__)
        if weight_file is None and models_among(listing.files):
            return self._download_gguf(listing, None)
        if is_adapter_alone(listing.files.__contains__):
            folder = self._download_adapter(listing)
            self._download_small_files(folder, listing, list(WEIGHT_FILES))
            return folder
        if weight_file is None or "config.json" not in listing.files:
            raise CheckpointError(f"{self.name} lacks a config.json, or weights as safetensors or pytorch_model.bin")
        folder = self._download("config.json").parent
        # The weights come last, so that a model that would be refused is refused before gigabytes are spent on it.
        read_architecture(read_json(folder / "config.json"), max_seq_len=1)
        index = [weight_file] if weight_file.endswith(".json") else []
        self._download_small_files(folder, listing, [_GENERATION_CONFIG, *index, *listing.files & {ADAPTER_CONFIG}])
        self._add_to_snapshot(folder, listing.files.intersection(shard_names(folder, weight_file)))
        return folder

    def _cached_adapter(self) -> Path | None:
        folder = self._cached_snapshot([ADAPTER_CONFIG])
        return folder if folder and any((folder / file).exists() for file in ADAPTER_WEIGHTS) else None

    def _download_adapter(self, listing: _Listing) -> Path:
        weights = [file for file in ADAPTER_WEIGHTS if file in listing.files]
        if not weights or ADAPTER_CONFIG not in listing.files:
            raise CheckpointError(
                f"{self.name} is not a PEFT adapter: it lacks {ADAPTER_CONFIG} or {ADAPTER_WEIGHTS[0]}"
            )
        folder = self._download(ADAPTER_CONFIG).parent
        self._add_to_snapshot(folder, weights[:1])
        return folder

    def _download_gguf(self, listing: _Listing, wanted: str | None) -> Path:
        first, *others = files = split_names(choose_model(self.name, listing.files, wanted))
        if missing := [file for file in files if file not in listing.files]:
            raise CheckpointError(f"{self.name} lacks {missing[0]}, which is a part of that model")
        folder = _snapshot_of(self._download(first), first)
        self._add_to_snapshot(folder, others)
        return folder

    def _complete(self, folder: Path, wanted: list[str]) -> None:
        """Fetch `wanted` and the tokenizer's files. Other programs share the cache, and may have left them out."""
        commit = self._at(folder)
        unknown = [file for file in [*wanted, *lacking_files(folder)] if commit._look_up(file) is None]
        if not unknown:
            return
        try:
            with commit._explaining():
                self._download_small_files(folder, commit._list(), wanted)
        except CheckpointError:
            warnings.warn(
                f"The cached copy of {self.name} lacks {', '.join(unknown)}, which could not be looked up on the hub: "
                "its tokenizer, end tokens or chat template may be incomplete",
                stacklevel=2,
            )

    def _download_small_files(self, folder: Path, listing: _Listing, wanted: list[str]) -> None:
        """Add `wanted` and the tokenizer to a snapshot, as far as the repository has them."""
        vocabulary = choose_vocabulary_files(listing.files.__contains__)
        self._add_to_snapshot(folder, listing.files & {*wanted, *vocabulary, *SETTINGS_FILES})
        if listing.commit == folder.name and listing.files:
            _note_absent(folder, {*wanted, *TOKENIZER_FILES} - listing.files)

    def _add_to_snapshot(self, folder: Path, files: Iterable[str]) -> None:
        with ThreadPoolExecutor(max_workers=8) as pool:
            list(pool.map(self._at(folder)._download, files))

    def _at(self, folder: Path) -> "Repository":
        """The commit that a snapshot is named after, which stays the same even if the branch moves on."""
        return replace(self, revision=folder.name)

    def _cached_snapshot(self, files: Iterable[str]) -> Path | None:
        return next((Path(found).parent for found in map(self._look_up, files) if isinstance(found, str)), None)

    def _look_up(self, file: str) -> object:
        """The path of a cached file, a marker if the cache knows that there is no such file, or else None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, file, revision=self.revision)

    def _list(self) -> _Listing:
        from huggingface_hub import HfApi, constants

        api, timeout = HfApi(token=self.token), constants.HF_HUB_ETAG_TIMEOUT
        info = api.model_info(self.name, revision=self.revision, timeout=timeout)
        return _Listing(info.sha, {file.rfilename for file in info.siblings or ()})

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, file, revision=self.revision, token=self.token))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn the library's errors into one line."""
        from huggingface_hub import errors

        try:
            yield
            return
        except CheckpointError:
            raise
        except errors.GatedRepoError:
            problem = "is gated: accept its terms on the Hugging Face hub, then log in, set HF_TOKEN or pass a token"
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision!r} on the Hugging Face hub"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = "is neither a folder nor a model on the Hugging Face hub"
            problem += " (a private one needs a login, HF_TOKEN or a token)"
        except errors.OfflineModeIsEnabled:
            problem = f"{self._not_cached}, and HF_HUB_OFFLINE forbids a download"
        except Exception as error:  # The hub's HTTP library, and so its errors, change between versions.
            problem = f"{self._not_cached}, and downloading it failed: {first_line(error)}"
        raise CheckpointError(f"{self.name!r} {problem}") from None

    @property
    def _not_cached(self) -> str:
        return "is neither a folder nor a cached model" + (f" at revision {self.revision!r}" if self.revision else "")


def _snapshot_of(path: str | Path, file: str) -> Path:
    """The snapshot that holds `path`. `file` is its name in the repository, where it may lie in a subfolder."""
    return Path(path).parents[len(Path(file).parts) - 1]


def _has_weights(folder: Path) -> bool:
    weight_file = choose_weight_file(lambda file: (folder / file).exists())
    return weight_file is not None and all((folder / file).exists() for file in shard_names(folder, weight_file))


def _note_absent(snapshot: Path, files: Iterable[str]) -> None:
    """Mark files as absent from a commit, as the library does after a 404, so that later loads need not ask."""
    markers = snapshot.parents[1] / ".no_exist" / snapshot.name
    with suppress(OSError):  # The cache may be read-only.
        markers.mkdir(parents=True, exist_ok=True)
        for file in files:
            (markers / file).touch()
