"""The quantised formats, written out again from their descriptions. Nothing here calls Lockstep's own decoders."""

import math
from typing import NamedTuple

import scipy.linalg
import torch

from lockstep.kernels.formats.quantized import Quantized


class Format(NamedTuple):
    bits: int
    levels: range | list
    group: int = 32
    block: int = 32
    scaling: str = "plain"
    rotated: bool = False


_IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_FP4 = [sign * int(2 * size) for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
QUANTIZED = {
    "int8": Format(8, range(-128, 128), 64, 64, rotated=True),
    "int8_32": Format(8, range(-128, 128), rotated=True),
    "int6": Format(6, range(-32, 32), 64, 64, rotated=True),
    "int4": Format(4, [-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27], 64, 64, rotated=True),
    "q8_0": Format(8, range(-128, 128)),
    "q5_0": Format(5, range(-16, 16)),
    "q4_0": Format(4, range(-8, 8)),
    "iq4_nl": Format(4, _IQ4),
    "mxfp4": Format(4, _FP4, scaling="powers"),
    "q4_k": Format(4, range(16), 32, 256, "floors"),
    "q5_k": Format(5, range(32), 32, 256, "floors"),
    "q6_k": Format(6, range(-32, 32), 16, 256, "steps"),
    "iq4_xs": Format(4, _IQ4, 32, 256, "steps"),
}
QUANTIZED |= {f"{name}_split": own._replace(block=32) for name, own in QUANTIZED.items() if own.block == 256}

_SIGNS = torch.tensor([-1.0 if 0x243F6A8885A308D3 >> column & 1 else 1.0 for column in range(64)])
ROTATION = _SIGNS[:, None] * torch.from_numpy(scipy.linalg.hadamard(64)).double() / 8  # A row times it is rotated.


def _place_of_bit(bits, word, bit):
    """Which stored word has this bit of the codes of word A to H, and at which bit of each byte."""
    if bits == 8:
        return word, bit
    if bits == 6:
        first = word // 4 * 3
        return (first + bit // 2, 6 + bit % 2) if word % 4 == 3 else (first + word % 4, bit)
    return (4, word) if bit == 4 else (word % 4, word // 4 * 4 + bit)


def packed(codes, bits):
    words = codes.byte().numpy().reshape(len(codes), -1, 8, 4)
    stored = words[:, :, :bits] * 0
    for word in range(8):
        for bit in range(bits):
            target, place = _place_of_bit(bits, word, bit)
            stored[:, :, target] |= (words[:, :, word] >> bit & 1) << place
    return torch.from_numpy(stored).flatten(1)


def padded_width(columns, format):
    unit = 64 if QUANTIZED[format].rotated else 32
    return math.ceil(columns / unit) * unit


def random_quantized(rows, columns, format, codes=None):
    """A matrix with random scales and steps, and the float64 values that it stores, still padded and rotated."""
    own, width = QUANTIZED[format], padded_width(columns, format)
    codes = torch.randint(2**own.bits, (rows, width)) if codes is None else codes
    pair, column = 2 if own.scaling == "floors" else 1, torch.arange(width)
    size = 1 / max(map(abs, own.levels)) / math.sqrt(columns)
    steps = None
    if own.scaling in ("steps", "floors"):
        steps, size = torch.randint(-128, 128, (rows, width // own.group, pair), dtype=torch.int8), size / 128
    shape = rows, math.ceil(width / own.block), pair
    if own.scaling == "powers":
        scales = (128 + round(math.log2(size)) + torch.randint(-2, 2, shape)).byte()
        factors = 2 ** (scales.double() - 128)
    else:
        scales = (torch.randn(shape) * size).half()
        factors = scales.double()
    factors = factors[:, column // own.block] * (1 if steps is None else steps[:, column // own.group])
    values = factors[..., 0] * torch.tensor(own.levels)[codes] - (factors[..., 1] if pair == 2 else 0)
    return Quantized(packed(codes, own.bits), scales.flatten(1), None if steps is None else steps.flatten(1)), values


def weights_of(values, columns, format):
    """The float64 weights that stored values stand for."""
    if QUANTIZED[format].rotated:
        values = (values.unflatten(1, (-1, 64)) @ ROTATION.T).flatten(1)
    return values[:, :columns]


def _rotated(x):
    """`x @ ROTATION` by the usual butterflies in float32, since a last bit can decide which level a value gets."""
    x = x.unflatten(1, (-1, 64)) * _SIGNS / 8
    for apart in 1, 2, 4, 8, 16, 32:
        partners = x[..., torch.arange(64) ^ apart]
        x = torch.where(torch.arange(64) & apart == 0, x + partners, partners - x)
    return x.flatten(1)


def scaled_groups(x, format):
    """Activations as `[rows, groups, columns of a group]`, each group from -127 to 127, and the groups' scales."""
    own = QUANTIZED[format]
    x = torch.cat([x.float(), torch.zeros(len(x), padded_width(x.shape[1], format) - x.shape[1])], dim=1)
    groups = (_rotated(x) if own.rotated else x).unflatten(1, (-1, own.group))
    scales = groups.abs().amax(2, keepdim=True) / 127
    return (groups / scales).nan_to_num(), scales


def naive_product(x, values, format):
    """The float64 product of `x`, once it is rounded, with the stored values of a matrix."""
    groups, scales = scaled_groups(x, format)
    return (groups.round().double() * scales).flatten(1) @ values.T
