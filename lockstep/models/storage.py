"""Chooses the format of each matrix, from what the user asked for and what the checkpoint holds."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping

import torch

from lockstep.kernels.formats.matrix import DENSE_FORMATS, Matrix
from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.library import Backend
from lockstep.models.checkpoint.source import Checkpoint, Entry
from lockstep.models.config import Architecture, StoredTensor
from lockstep.models.decoder import Decoder
from lockstep.models.inventory import as_stored
from lockstep.models.layers.builder import Storage
from lockstep.models.recipes import QUANTIZED_WEIGHTS, recipe
from lockstep.models.saved_formats import read_saved_formats
from lockstep.models.transfers import require_name, shape_of

WEIGHTS = ("exact", *DENSE_FORMATS, *QUANTIZED_WEIGHTS)
_STAND_IN = "int8"  # A quantised matrix that has no kernel is rounded to this.


def choose_storage(
    checkpoint: Checkpoint, architecture: Architecture, weights: str, backend: Backend, device: torch.device
) -> Storage:
    parts = Decoder(architecture.config, Storage()).parts
    matrices = [
        stored for stored in as_stored(checkpoint, architecture) if isinstance(parts[stored.parts[0]].target, Matrix)
    ]
    names = {stored: require_name(checkpoint, stored) for stored in matrices}
    sizes = {stored: math.prod(shape_of(stored, parts)) for stored in matrices}
    entries = {stored: checkpoint.entries[name] for stored, name in names.items() if name in checkpoint}
    routers = _dense_formats({stored: entry for stored, entry in entries.items() if _is_router(stored)})
    others = {stored: size for stored, size in sizes.items() if stored not in routers}
    plain = {stored: entry for stored, entry in entries.items() if stored in others and not entry.format}
    formats = _dense_formats(plain, each_alone=checkpoint.chooses_types)

    if saved := read_saved_formats(checkpoint, names):
        if weights not in ("exact", saved.weights):
            raise ValueError(f"{checkpoint.name} holds {saved.weights} weights, which cannot be loaded as {weights}")
        weights, formats = saved.weights, formats | saved.formats
    elif weights in QUANTIZED_WEIGHTS:
        rounded = {stored: size for stored, size in others.items() if not _is_position_table(stored)}
        formats |= recipe(weights, architecture.config, rounded)
    elif weights != "exact":
        formats = dict.fromkeys(matrices, weights)
    else:
        if backend == "reference" and device.type == "cpu":  # It would widen 16-bit weights again at every call.
            formats = dict.fromkeys(matrices, "fp32")
        formats |= _formats_as_stored(checkpoint.name, entries)
        weights = _most_common(formats, others)
    # A router is small, and a small error in it can change a token's experts. So it is never quantised.
    # On a GPU a product with 16-bit weights would round its input too.
    formats |= routers if backend == "cpu" and weights != "fp32" else dict.fromkeys(routers, "fp32")
    named = {part: formats.get(stored, weights) for stored in matrices for part in _deciding_parts(stored)}
    return Storage(backend, weights, tuple((part, format) for part, format in named.items() if format != weights))


def _formats_as_stored(source: str, entries: Mapping[StoredTensor, Entry]) -> dict[StoredTensor, str]:
    """The formats of the matrices that are stored quantised. Those that cannot keep theirs get a warning."""
    found = {stored: entry.format for stored, entry in entries.items() if entry.format}
    stacks = defaultdict[str, set[object]](set)
    for stored, entry in entries.items():
        stacks[_stack_of(stored)].add(entry.format or entry.dtype)
    # All the matrices of a stack have one format. Floats of several types lose nothing as float32.
    mixed = {stored: stacks[stack] for stored in entries if (stack := _stack_of(stored)) and len(stacks[stack]) > 1}
    changed = [stored for stored, kinds in mixed.items() if any(isinstance(kind, str) for kind in kinds)]
    changed += [stored for stored, format in found.items() if format not in SCHEMES]
    if changed:
        kinds = ", ".join(sorted({found[stored].upper() for stored in changed if stored in found}))
        warnings.warn(
            f"{source} has {kinds} matrices that Lockstep cannot run as they are. They became {_STAND_IN}, "
            "which rounds them slightly and takes more memory than the file",
            stacklevel=2,
        )
    return found | dict.fromkeys(mixed, "fp32") | dict.fromkeys(changed, _STAND_IN)


def _stack_of(stored: StoredTensor) -> str:
    """A name for the stack of experts that this tensor goes into, or "" if there is none."""
    block, _, rest = stored.parts[0].partition(".experts.")
    return rest and f"{block} {'down' if '.down.' in rest else 'up'}"


def _deciding_parts(stored: StoredTensor) -> list[str]:
    """The names that `Storage.format_of` is asked for. The first expert speaks for its stack."""
    return [part.removesuffix(".weight") for part in stored.parts if ".experts." not in part or ".experts.0." in part]


def _most_common(formats: Mapping[StoredTensor, str], sizes: Mapping[StoredTensor, int]) -> str:
    totals = Counter[str]()
    for stored, size in sizes.items():
        totals[formats.get(stored, "fp32")] += size
    return totals.most_common(1)[0][0]


def _dense_formats(entries: Mapping[StoredTensor, Entry], each_alone: bool = False) -> dict[StoredTensor, str]:
    """The narrowest format that holds each of these tensors exactly, or the one that holds them all."""
    names = {dtype: name for name, dtype in DENSE_FORMATS.items()}
    formats = {stored: names.get(entry.dtype, "fp32") for stored, entry in entries.items()}
    return formats if each_alone or len(set(formats.values())) == 1 else dict.fromkeys(formats, "fp32")


def _is_router(stored: StoredTensor) -> bool:
    return stored.parts[0].endswith((".router.weight", ".shared_gate.weight"))


def _is_position_table(stored: StoredTensor) -> bool:
    return stored.parts[0].startswith("positions.")
