"""Writes quantised checkpoints. docs/quantization.md describes the format."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lockstep.kernels.backends import resolve_backend
from lockstep.kernels.formats.quantized import OWN_SCHEMES
from lockstep.kernels.formats.rounding import quantize
from lockstep.kernels.library import Backend
from lockstep.models.checkpoint.companions import copy_companions
from lockstep.models.checkpoint.folder import FolderCheckpoint, open_folder
from lockstep.models.checkpoint.hub import Token
from lockstep.models.checkpoint.tokenizer_sources import TokenizerSource
from lockstep.models.decoder import Decoder
from lockstep.models.inventory import architecture_of, as_stored, warn_of_unused
from lockstep.models.recipes import QUANTIZED_WEIGHTS
from lockstep.models.saved_formats import is_saved, saved_metadata
from lockstep.models.storage import choose_storage
from lockstep.models.transfers import CODES, SCALES, Transfer
from lockstep.quantizing.calibration import Rounded, calibrate_parts
from lockstep.quantizing.divergence import mean_divergence
from lockstep.quantizing.folders import recover_from_kills, whole_folder
from lockstep.quantizing.samples import LENGTH, choose_samples
from lockstep.quantizing.weight_file import write_weight_file
from lockstep.support.checks import check_choice, flag
from lockstep.support.cores import set_torch_threads, usable_cores
from lockstep.support.progress import track

_CPU = torch.device("cpu")


def save_quantized(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    weights: str = "int8",
    overwrite: bool = False,
    revision: str | None = None,
    token: Token = None,
    tokenizer: TokenizerSource | None = None,
    calibrate: bool = False,
    calibration_text: str | None = None,
) -> float | None:
    """Write a folder that `Engine.load` opens with the same bits as `Engine.load(model, weights=weights)`.

    With `calibrate`, the weights are rounded so as to suit `calibration_text`, or else text that the model writes.
    The result is then the mean KL divergence from the exact model in nats, on a part of that text which was kept back.
    """
    check_choice("weights", weights, QUANTIZED_WEIGHTS)
    if not isinstance(calibration_text, str | None):
        raise TypeError(f"calibration_text must be a string, not {type(calibration_text).__name__}")
    if not flag("calibrate", calibrate) and calibration_text is not None:
        raise ValueError("calibration_text has no effect unless calibrate is True")
    checkpoint, target = open_folder(model, revision, token), Path(output).expanduser().resolve()
    recover_from_kills(target)
    _check_paths(checkpoint, target, os.fspath(output), overwrite)
    architecture = architecture_of(checkpoint, max_seq_len=1)  # The length is chosen when the folder is loaded.
    if calibrate and architecture.config.prefix_lm:
        raise ValueError(f"{checkpoint.name} fills blanks, and only a causal model can be calibrated")
    backend = resolve_backend("auto", _CPU, None)
    parts = Decoder(architecture.config, choose_storage(checkpoint, architecture, weights, "cpu", _CPU)).parts
    transfers = [Transfer(checkpoint, stored, parts) for stored in as_stored(checkpoint, architecture)]
    warn_of_unused(checkpoint, architecture, (transfer.stored for transfer in transfers))

    # Neither the caller's default device nor autocast may reach the arithmetic.
    with _CPU, torch.autocast("cpu", enabled=False):
        with whole_folder(target, overwrite) as folder:
            copy_companions(checkpoint, folder, tokenizer, token)
            length = min(LENGTH, architecture.config.max_positions)
            text = choose_samples(checkpoint, folder, weights, calibration_text, length) if calibrate else None
            rounded = calibrate_parts(checkpoint, weights, text.calibration) if text else {}
            _write_weights(transfers, rounded, weights, backend, folder)
        return mean_divergence(checkpoint, FolderCheckpoint(os.fspath(output), target), text.held_out) if text else None


def _check_paths(checkpoint: FolderCheckpoint, target: Path, output: str, overwrite: bool) -> None:
    if is_saved(checkpoint):
        raise ValueError(f"{checkpoint.name} is already quantised")
    if checkpoint.folder.resolve().is_relative_to(target):
        raise ValueError(f"{output} holds the model that is being read, and is never overwritten")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        if not overwrite:
            raise FileExistsError(f"{output} exists already")
        if not (target / "config.json").is_file():
            raise ValueError(f"{output} is not a model's folder, so it is not overwritten")


def _write_weights(transfers: list[Transfer], rounded: Rounded, weights: str, backend: Backend, folder: Path) -> None:
    named = {transfer.name: transfer for transfer in transfers}  # One tensor may fill several parts alike.
    with ThreadPoolExecutor(usable_cores(), initializer=set_torch_threads, initargs=(1,)) as pool:
        converted = pool.map(partial(_convert, rounded, backend), named.values())
        tensors = {
            name: tensor for group in track(converted, len(named), "Quantising") for name, tensor in group.items()
        }
    formats = {name: transfer.format for name, transfer in named.items() if transfer.format in OWN_SCHEMES}
    write_weight_file(folder, tensors, saved_metadata(weights, formats))


def _convert(rounded: Rounded, backend: Backend, transfer: Transfer) -> dict[str, Tensor]:
    """What the file holds for one stored tensor. Its parts are taken out of `rounded`, or else rounded plainly."""
    name, (*rows, columns) = transfer.name, transfer.shape
    if transfer.format not in OWN_SCHEMES:
        return {name: transfer.tensors.read(name).clone(memory_format=torch.contiguous_format)}
    layout = OWN_SCHEMES[transfer.format].layout(columns)
    codes, scales = (torch.empty(*rows, width, dtype=dtype, device=_CPU) for width, dtype in layout.values())
    for number in range(len(transfer.parts)):  # A whole stack could take gigabytes once it is widened.
        part = rounded.pop((transfer.stored, number), None)
        part = part or quantize(transfer.read_floats(number), transfer.format, name, backend)
        own = transfer.stored_rows(number)
        codes.flatten(0, -2)[own], scales.flatten(0, -2)[own] = part.codes, part.scales
    return {name + CODES: codes, name + SCALES: scales}
