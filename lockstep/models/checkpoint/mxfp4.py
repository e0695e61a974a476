"""Reads the MXFP4 experts of gpt-oss, as they are or as the bfloat16 stacks that they stand for exactly.

A stack `name` is stored as `name_blocks`, uint8 `[experts, outputs, groups, 16]`, and `name_scales`, uint8
`[experts, outputs, groups]`. A byte holds two 4-bit floats, the earlier in its low half, and a group of 32 of them
is multiplied by `2 ** (scale - 127)`. As in transformers, the widened stack is `[experts, inputs, outputs]`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from lockstep.kernels.formats.codes import pack_codes
from lockstep.kernels.formats.quantized import Quantized
from lockstep.models.checkpoint.source import Entry, Read
from lockstep.support.errors import CheckpointError
from lockstep.support.sizes import divide_up

_BLOCKS, _SCALES, _GROUP = "_blocks", "_scales", 32
_LEVELS = [sign * level for sign in (1.0, -1.0) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_PAIRS = [(low, high) for high in _LEVELS for low in _LEVELS]


def widened_entries(stored: Mapping[str, Entry]) -> dict[str, Entry]:
    """The `stored` entries, with each pair of blocks and scales replaced by its stack."""
    entries = dict(stored)
    for name in [name.removesuffix(_BLOCKS) for name in stored if name.endswith(f"_proj{_BLOCKS}")]:
        blocks, scales = entries.pop(name + _BLOCKS), entries.pop(name + _SCALES, None)
        groups = blocks.shape[:3]
        expected = Entry((*groups, _GROUP // 2), torch.uint8), Entry(groups, torch.uint8)
        if len(groups) < 3 or (blocks, scales) != expected:
            raise CheckpointError(f"{name}{_BLOCKS} and {name}{_SCALES} are not a whole pair of MXFP4 tensors")
        entries[name] = Entry((groups[0], groups[2] * _GROUP, groups[1]), torch.bfloat16, "mxfp4")
    return entries


def read_quantized(read: Read, name: str, index: tuple[slice, ...]) -> Quantized:
    """Read part of a stack as `[experts, outputs, inputs]`. Only the order of the codes differs from our format's."""
    experts, outputs, inputs = index
    stored = experts, outputs, slice(inputs.start // _GROUP, divide_up(inputs.stop, _GROUP))
    blocks = read(name + _BLOCKS, stored)
    codes = torch.stack([blocks & 15, blocks >> 4], dim=4).flatten(2)
    return Quantized(pack_codes(codes.flatten(0, 1), 4).unflatten(0, codes.shape[:2]), read(name + _SCALES, stored))


def read_widened(read: Read, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
    """The values of `stack[index]`. Only the groups that it touches are read."""
    experts, inputs, outputs = (*index, *[slice(None)] * (3 - len(index)))
    start, stop, _ = inputs.indices(shape[1])
    stored = experts, outputs, slice(start // _GROUP, divide_up(stop, _GROUP))
    blocks, scales = read(name + _BLOCKS, stored), read(name + _SCALES, stored)
    levels = torch.tensor(_PAIRS, dtype=torch.float32, device=blocks.device)[blocks.int()].flatten(3)
    powers = torch.tensor([2.0 ** (scale - 127) for scale in range(255)] + [torch.nan]).to(levels)
    values = (levels * powers[scales.int(), None]).flatten(2).bfloat16()
    return values[..., start % _GROUP : start % _GROUP + stop - start].mT
