"""Decoders that share the weights of a loaded one. The triton and reference back ends read one layout."""

import copy
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.library import Backend
from lockstep.models.decoder import Decoder
from lockstep.models.layers.basic import Linear, Normalization

_WEIGHTS_AT_ONCE = 1 << 24
_Module = TypeVar("_Module", bound=nn.Module)


def twin(model: Decoder, backend: Backend) -> Decoder:
    other = Decoder(model.config, replace(model.storage, backend=backend), model.shard)
    for own, given in zip(other.modules(), model.modules(), strict=True):
        for name, buffer in given.named_buffers(recurse=False):
            setattr(own, name, buffer)
    return other.eval()


def abridged(model: Decoder, backend: Backend) -> Decoder:
    """A twin with only the first block of each kind, which launches all the kernels that the whole model does."""
    other, kinds = twin(model, backend), dict[object, int]()
    for number, (config, block) in enumerate(zip(model.config.layers, other.blocks, strict=True)):
        formats = tuple(module.format for module in block.modules() if isinstance(module, Matrix))
        kinds.setdefault((config, formats), number)
    lenders = {getattr(model.config.layers[number].mixer, "keys_from", None) for number in kinds.values()}
    for number in set(range(len(other.blocks))) - set(kinds.values()) - lenders:
        other.blocks[number] = _Skipped()  # The others keep their numbers, by which a warning names them.
    if backend == "reference":
        for module in other.modules():
            if isinstance(module, Linear):
                module.forward = partial(_in_slabs, copy.copy(module))  # type: ignore[method-assign]
    return other


class _Skipped(nn.Module):
    def forward(self, x: Tensor, context: object) -> Tensor:
        return x


def _in_slabs(
    linear: Linear, x: Tensor, norm: Normalization | None = None, residual: Tensor | None = None,
    times: Tensor | None = None, *, adapters: None = None,
) -> Tensor:  # fmt: skip
    """The product, a few outputs at a time. The reference widens its whole matrix, which could take many gigabytes."""
    matrix, outputs = linear.matrix, []
    step = 2 * max(1, _WEIGHTS_AT_ONCE // (2 * matrix.columns))  # A gate stays with its value.
    for start in range(0, matrix.rows, step):
        rows = slice(start, min(start + step, matrix.rows))
        slab, own = _sliced(linear, rows), slice(*(end // (1 + linear.gated) for end in (rows.start, rows.stop)))
        slab.matrix = _sliced(matrix, rows)
        slab.matrix.rows = rows.stop - rows.start
        outputs.append(slab.forward(x, norm, *(None if each is None else each[:, own] for each in (residual, times))))
    return torch.cat(outputs, dim=1)


def _sliced(module: _Module, rows: slice) -> _Module:
    part = copy.copy(module)
    part._buffers = {name: None if buffer is None else buffer[rows] for name, buffer in module._buffers.items()}
    part._modules = dict(module._modules)
    return part
