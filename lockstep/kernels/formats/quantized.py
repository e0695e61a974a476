"""The quantised number formats. docs/quantization.md describes them for people who read our files.

A row is padded with zeros and cut into groups of columns. Each weight is a code, which stands for a small integer,
its level. In the simplest formats a group has one float16 scale, and `weight = scale * level`. GGUF's K types give
a scale to a block of several groups, and each group an integer step, and some subtract a floor that is made likewise:

    weight = (scale of the block * step of the group) * level - (second scale * second step)
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.formats.codes import RUN, unpack_codes
from lockstep.kernels.formats.rotation import ROTATION, rotate, rotate_back
from lockstep.support.sizes import divide_up, round_up


class Quantized(NamedTuple):
    """Some rows of a matrix. Each tensor's first dimension runs over the rows."""

    codes: Tensor  # This is uint8, as `codes.pack_codes` lays it out.
    scales: Tensor  # Each block has a float16, or two side by side with floors. A power of two is one uint8.
    steps: Tensor | None = None  # Each group has an int8, or two side by side with floors.


@dataclass(frozen=True)
class Scheme:
    """One quantised format. It is `Scheme` in csrc/schemes.h."""

    bits: int
    levels: range | tuple[int, ...]  # What each code stands for.
    group: int = 32  # So many columns are summed as integers. Activations are rounded in the same groups.
    block: int = 32  # So many columns share a scale.
    scaling: Literal["plain", "steps", "floors", "powers"] = "plain"  # A power's byte b stands for 2 ** (b - 128).
    rotated: bool = False  # True if the codes stand for `rotation.rotate(weights)`.

    @property
    def offset(self) -> int:
        """Adding this makes every level an unsigned byte."""
        return -min(self.levels)

    @property
    def table(self) -> tuple[int, int] | None:
        """Uneven levels as the bytes of two int64s, lowest first. A GPU gets those with no copy from the host."""
        if isinstance(self.levels, range):
            return None
        low, high = (sum((level & 255) << 8 * i for i, level in enumerate(self.levels[at : at + 8])) for at in (0, 8))
        return low - (low >> 63 << 64), high - (high >> 63 << 64)

    @property
    def unit(self) -> int:
        """A matrix can be cut at multiples of so many columns."""
        return ROTATION if self.rotated else self.block

    def padded(self, columns: int) -> int:
        return round_up(columns, ROTATION if self.rotated else RUN)

    def layout(self, columns: int) -> dict[str, tuple[int, torch.dtype]]:
        """The width and the type of each tensor of `Quantized` that a matrix with so many columns has."""
        columns, pair = self.padded(columns), 2 if self.scaling == "floors" else 1
        layout = {
            "codes": (columns * self.bits // 8, torch.uint8),
            "scales": (divide_up(columns, self.block) * pair, torch.uint8 if self.scaling == "powers" else torch.half),
        }
        if self.scaling in ("steps", "floors"):
            layout["steps"] = columns // self.group * pair, torch.int8
        return layout

    def spans(self, start: int, stop: int) -> dict[str, slice]:
        """Where each of those tensors has the columns from `start`, a multiple of `unit`, to `stop`."""
        before, through = self.layout(start), self.layout(stop)
        return {name: slice(before[name][0], through[name][0]) for name in through}


# These levels were fitted by Lloyd's algorithm to groups of 64 normal values, each with its best scale.
_NORMAL_LEVELS = (-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# Lockstep rounds weights to these formats.
OWN_SCHEMES = {
    "int8": Scheme(8, range(-128, 128), 64, 64, rotated=True),
    "int8_32": Scheme(8, range(-128, 128), rotated=True),
    "int6": Scheme(6, range(-32, 32), 64, 64, rotated=True),
    "int4": Scheme(4, _NORMAL_LEVELS, 64, 64, rotated=True),
}
_LONG_BLOCKS = {
    "q4_k": Scheme(4, range(16), 32, 256, "floors"),
    "q5_k": Scheme(5, range(32), 32, 256, "floors"),
    "q6_k": Scheme(6, range(-32, 32), 16, 256, "steps"),
    "iq4_xs": Scheme(4, _IQ4_LEVELS, 32, 256, "steps"),
}
# The others hold the values of GGUF's types of the same names. They are in the order of `Format` in csrc/schemes.h.
SCHEMES = {
    **OWN_SCHEMES,
    "q8_0": Scheme(8, range(-128, 128)),
    "q5_0": Scheme(5, range(-16, 16)),
    "q4_0": Scheme(4, range(-8, 8)),
    "iq4_nl": Scheme(4, _IQ4_LEVELS),
    "mxfp4": Scheme(4, _FP4_LEVELS, scaling="powers"),
    **_LONG_BLOCKS,
    # These repeat a block's scales for every 32 columns, so that the columns can be reordered or cut more finely.
    **{f"{name}_split": replace(scheme, block=RUN) for name, scheme in _LONG_BLOCKS.items()},
}


def dequantize(quantized: Quantized, scheme: Scheme, columns: int) -> Tensor:
    """The float32 weights `[rows, columns]`."""
    values = _stored_values(quantized, scheme)
    return (rotate_back(values) if scheme.rotated else values)[:, :columns]


def multiply(x: Tensor, quantized: Quantized, scheme: Scheme) -> Tensor:
    """The product of `x` `[rows, columns]` with the weights' transpose, once `x` has been rounded to int8 groups."""
    groups = in_groups(x, scheme)
    scales = groups.abs().amax(dim=2, keepdim=True) / 127
    rounded = (groups / scales.clamp(min=1e-30)).round() * scales
    return functional.linear(rounded.flatten(1), _stored_values(quantized, scheme))


def in_groups(values: Tensor, scheme: Scheme) -> Tensor:
    """`[rows, columns]`, padded and rotated as the format asks, as float32 `[rows, groups, columns of a group]`."""
    values = functional.pad(values.float(), (0, scheme.padded(values.shape[1]) - values.shape[1]))
    return (rotate(values) if scheme.rotated else values).unflatten(1, (-1, scheme.group))


def _stored_values(quantized: Quantized, scheme: Scheme) -> Tensor:
    codes = unpack_codes(quantized.codes, scheme.bits).unflatten(1, (-1, scheme.group))
    if table := scheme.table:  # A CUDA graph could not capture `torch.tensor(scheme.levels)`.
        every_code = torch.arange(16, device=codes.device)
        levels = (torch.where(every_code < 8, *table) >> every_code % 8 * 8).to(torch.int8).float()[codes.int()]
    else:
        levels = codes.float() - scheme.offset
    scales = quantized.scales
    if scheme.scaling == "powers":
        scales = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32) / 2
    scales = scales.float().unflatten(1, (-1, 2 if scheme.scaling == "floors" else 1))
    if quantized.steps is not None:
        steps = quantized.steps.unflatten(1, (codes.shape[1], -1))
        scales = scales.repeat_interleave(scheme.block // scheme.group, dim=1)[:, : codes.shape[1]] * steps
    values = levels * scales[..., :1]
    return (values - scales[..., 1:] if scheme.scaling == "floors" else values).flatten(1)
