"""Writes quantised checkpoints. docs/quantization.md describes the format."""

import glob
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lockstep.kernels.backends import resolve_backend
from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import OWN_SCHEMES
from lockstep.kernels.formats.rounding import quantize
from lockstep.models.checkpoint.companions import copy_companions
from lockstep.models.checkpoint.folder import open_folder
from lockstep.models.checkpoint.hub import Token
from lockstep.models.checkpoint.tokenizer_sources import TokenizerSource
from lockstep.models.config import StoredTensor
from lockstep.models.decoder import Decoder
from lockstep.models.inventory import architecture_of, as_stored, warn_of_unused
from lockstep.models.saved_formats import is_saved, saved_metadata
from lockstep.models.storage import choose_storage
from lockstep.models.transfers import CODES, SCALES, Transfer
from lockstep.support.checks import check_choice
from lockstep.support.cores import set_torch_threads, usable_cores
from lockstep.support.progress import track


def save_quantized(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    weights: str = "int8",
    overwrite: bool = False,
    revision: str | None = None,
    token: Token = None,
    tokenizer: TokenizerSource | None = None,
) -> None:
    """Write a folder that `Engine.load` opens with the same bits as `Engine.load(model, weights=weights)`."""
    check_choice("weights", weights, tuple(OWN_SCHEMES))
    checkpoint, target = open_folder(model, revision, token), Path(output).expanduser().resolve()
    if is_saved(checkpoint):
        raise ValueError(f"{checkpoint.name} is already quantised")
    if checkpoint.folder.resolve().is_relative_to(target):
        raise ValueError(f"{output} holds the model that is being read, and is never overwritten")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        if not overwrite:
            raise FileExistsError(f"{output} exists already")
        if not (target / "config.json").is_file():
            raise ValueError(f"{output} is not a model's folder, so it is not overwritten")
    architecture = architecture_of(checkpoint, max_seq_len=1)  # The length is chosen when the folder is loaded.
    storage = choose_storage(checkpoint, architecture, weights, "reference", torch.device("meta"))
    parts = Decoder(architecture.config, storage).parts
    names = {Transfer(checkpoint, stored, parts).name: stored for stored in as_stored(checkpoint, architecture)}
    warn_of_unused(checkpoint, architecture, names.values())
    backend = resolve_backend("auto", torch.device("cpu"), None)

    def convert(name: str, stored: StoredTensor) -> dict[str, Tensor]:
        matrix = parts[stored.parts[0]].target
        if not isinstance(matrix, Matrix) or matrix.format not in OWN_SCHEMES:
            return {name: checkpoint.read(name).clone(memory_format=torch.contiguous_format)}
        # A stack goes one expert at a time, since it can take gigabytes once it is widened.
        matrices = (checkpoint.read(name, (slice(entry, entry + 1),))[0] for entry in range(stored.stack))
        pieces = [
            quantize(values.T if stored.transposed else values, matrix.format, name, backend)[:2]
            for values in (matrices if stored.stack else [checkpoint.read(name)])
        ]
        codes, scales = map(torch.stack, zip(*pieces, strict=True)) if stored.stack else pieces[0]
        return {name + CODES: codes, name + SCALES: scales}

    with _whole_folder(target, overwrite) as folder:
        copy_companions(checkpoint, folder, tokenizer, token)
        with ThreadPoolExecutor(usable_cores(), initializer=set_torch_threads, initargs=(1,)) as pool:
            converted = track(pool.map(convert, names, names.values()), len(names), "Quantising")
            tensors = {name: tensor for group in converted for name, tensor in group.items()}
        try:
            formats = {name: storage.format_of(own.parts[0].removesuffix(".weight")) for name, own in names.items()}
            formats = {name: format for name, format in formats.items() if name + CODES in tensors}
            save_file(tensors, folder / "model.safetensors", saved_metadata(weights, formats))
        except SafetensorError as error:
            raise OSError(f"cannot write {output}: {error}") from error
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors ignores the umask.


@contextmanager
def _whole_folder(target: Path, overwrite: bool) -> Iterator[Path]:
    """A folder beside `target` that takes its place once it is whole. What a killed run left is cleared first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}.partial-"
    for stale in target.parent.glob(f"{glob.escape(prefix)}*"):
        owner = stale.name.removeprefix(prefix)
        # In a container, each run tends to get the same process id.
        if owner.isdecimal() and (int(owner) == os.getpid() or not psutil.pid_exists(int(owner))):
            shutil.rmtree(stale, ignore_errors=True)
    workshop = target.with_name(f"{prefix}{os.getpid()}")
    new, old = workshop / "new", workshop / "old"
    try:
        new.mkdir(parents=True)
        yield new
        if overwrite and target.exists():
            target.rename(old)
        elif target.exists():
            target.rmdir()  # This fails if something was put there meanwhile.
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(workshop, ignore_errors=True)
