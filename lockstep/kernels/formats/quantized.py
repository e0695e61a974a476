"""The int8 and int4 number formats.

A row is cut into groups of 32 values, the last one padded with zeros. A group has one float16 scale, and a
value is `scale * (code - 2 ** (bits - 1))` with an unsigned code. In int4, byte i of a group holds value i in
its low half and value 16 + i in its high half.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32
BITS = {"int8": 8, "int4": 4}


class Quantized(NamedTuple):
    codes: Tensor  # uint8 [rows, groups * 4 * bits]
    scales: Tensor  # float16 [rows, groups]


def in_groups(values: Tensor) -> Tensor:
    """`[rows, columns]` as float32 `[rows, groups, 32]`."""
    return functional.pad(values.float(), (0, -values.shape[1] % GROUP)).unflatten(1, (-1, GROUP))


def dequantize(codes: Tensor, scales: Tensor, bits: int, columns: int) -> Tensor:
    """The float32 values `[rows, columns]`."""
    codes = codes.unflatten(1, (scales.shape[1], -1))
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=2)
    levels = codes.float() - 2 ** (bits - 1)
    return (levels * scales.float()[..., None]).flatten(1)[:, :columns]


def round_activations(x: Tensor) -> Tensor:
    """Round `x` `[rows, columns]` to int8 groups with float32 scales, as a quantised `linear` does first."""
    groups = in_groups(x)
    scales = groups.abs().amax(dim=2, keepdim=True) / 127
    levels = (groups / scales.clamp(min=1e-30)).round()
    return (levels * scales).flatten(1)[:, : x.shape[1]]
