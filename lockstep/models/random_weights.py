"""A checkpoint of random weights that takes no disk, so that any shape can be timed without a download."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import OWN_SCHEMES, SCHEMES
from lockstep.models.checkpoint.fp8 import WIDE_TYPES
from lockstep.models.checkpoint.source import Checkpoint, Entry
from lockstep.models.config import Architecture, StoredTensor
from lockstep.models.decoder import Decoder
from lockstep.models.families import read_architecture
from lockstep.models.layers.builder import Storage
from lockstep.models.saved_formats import saved_metadata
from lockstep.models.storage import choose_storage
from lockstep.models.transfers import CODES, SCALES, shape_of, transpose


def stored_shapes(architecture: Architecture) -> dict[StoredTensor, tuple[int, ...]]:
    """The shape that a checkpoint gives each of its tensors."""
    parts = Decoder(architecture.config, Storage()).parts
    shapes = {}
    for stored in architecture.tensors:
        shape = shape_of(stored, parts)
        shapes[stored] = transpose(shape) if stored.transposed else shape
    return shapes


class RandomCheckpoint(Checkpoint):
    """Its weights have the config's dtype, or else bfloat16. They are made on `device`, and are the same on any.

    Drawing billions of numbers would take minutes. So each tensor has a short run of them, and its row r starts
    r places into that run. With `weights` of int8, int6 or int4 the checkpoint passes for a quantised one, which saves
    quantising it; its values are then other ones.
    """

    def __init__(self, config: dict[str, Any], device: torch.device, weights: str = "exact") -> None:
        self.name, self.config, self.metadata = "random weights", config, {}
        architecture = read_architecture(config)
        dtype = WIDE_TYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.bfloat16)
        self.entries: dict[str, Entry] = {}
        self._spreads: dict[str, tuple[float, float]] = {}  # It has each tensor's mean and standard deviation.
        for stored, shape in stored_shapes(architecture).items():
            name = stored.names[0]
            self.entries[name] = Entry(shape, dtype)
            if len(shape) - bool(stored.stack) == 2:  # A product then keeps the size of its input.
                self._spreads[name] = 0, shape[-2 if stored.transposed else -1] ** -0.5
            else:
                self._spreads[name] = (0 if name.endswith("bias") else 1 - stored.offset), 0.1
        if weights in OWN_SCHEMES:
            self._pass_for_quantized(architecture, weights, device)
        *starts, size = accumulate((sum(entry.shape) for entry in self.entries.values()), initial=0)
        self._starts = dict(zip(self.entries, starts, strict=True))
        self._numbers = torch.randn(size, generator=torch.Generator().manual_seed(0), device="cpu").to(device)

    def _pass_for_quantized(self, architecture: Architecture, weights: str, device: torch.device) -> None:
        storage = choose_storage(self, architecture, weights, "reference", device)
        parts = Decoder(architecture.config, storage).parts
        formats = {}
        for stored in architecture.tensors:
            name, matrix = stored.names[0], parts[stored.parts[0]].target
            if isinstance(matrix, Matrix) and matrix.scales is not None:
                self.entries.pop(name, None)
                rows = shape_of(stored, parts)[:-1]
                self.entries[name + CODES] = Entry((*rows, matrix.data.shape[1]), torch.uint8)
                self.entries[name + SCALES] = Entry((*rows, matrix.scales.shape[1]), torch.float16)
                self._spreads[name + CODES] = 128, 32
                self._spreads[name + SCALES] = 0, matrix.columns**-0.5 * 4 / SCHEMES[matrix.format].offset
                formats[name] = matrix.format
        self.metadata = saved_metadata(weights, formats)

    def _read(self, tensor_name: str, index: tuple[slice, ...]) -> Tensor:
        (shape, dtype, _), (mean, deviation) = self.entries[tensor_name], self._spreads[tensor_name]
        numbers = self._numbers.as_strided(shape, [1] * len(shape), self._starts[tensor_name])[index]
        values = numbers * deviation + mean
        return (values.clamp_(0, 255) if dtype == torch.uint8 else values).to(dtype)
