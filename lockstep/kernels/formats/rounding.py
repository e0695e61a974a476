"""Chooses the codes and scales of weights. `formats.quantized` describes the formats.

Every operation here rounds once, and `_total` fixes the order of each sum. So all machines choose the same codes,
and the C++ kernel those of the reference.
"""

from bisect import bisect_right
from itertools import pairwise

import torch
from torch import Tensor

from lockstep.kernels.formats.codes import pack_codes
from lockstep.kernels.formats.matrix import FORMATS
from lockstep.kernels.formats.quantized import SCHEMES, Quantized, Scheme, in_groups
from lockstep.kernels.library import Backend, call, declare

# The eight levels that a group's largest value is tried at. A scale may be negative, so its sign does not matter.
_EIGHT_BITS = (-128, -127.3, -126.6, -126, -125.2, -124.4, -123.6, -122.8)
_EXTREME_LEVELS = {
    "int8": _EIGHT_BITS,
    "int8_32": _EIGHT_BITS,
    "int6": (-33, -32.5, -32, -31.5, -31, -30.5, -30, -29.5),
    "int4": (-34, -32, -30, -28, 25, 27, 29, 31),
    "q8_0": _EIGHT_BITS,
    "q4_0": (-9, -8.7, -8.3, -8, -7.7, -7.3, -7, -6.7),
}
ROUNDED_FORMATS = tuple(_EXTREME_LEVELS)  # The other quantised formats can only be read from a file.
_AT_ONCE = 1 << 22  # So many values are widened together.
_AT_ONCE_IN_CACHE = 1 << 16  # The reference makes many passes over its values.


def quantize(values: Tensor, format: str, name: str, backend: Backend = "reference") -> Quantized:
    """Round `values` `[rows, columns]`. Each group gets the scale, among a few, with the least squared error."""
    at_once = _AT_ONCE if backend == "cpu" or values.is_cuda else _AT_ONCE_IN_CACHE
    search = _native if backend == "cpu" else _reference
    pieces = [search(piece, format) for piece in values.split(max(1, at_once // values.shape[1]))]
    codes, scales = pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True))
    if not scales.isfinite().all():
        raise ValueError(f"tensor {name} holds NaN or values too large for {format} weights")
    return Quantized(codes, scales)


class Levels:
    """Finds the nearest of a format's levels, for values that were divided by their scale."""

    def __init__(self, scheme: Scheme, device: torch.device) -> None:
        self._least, self._most, self._is_even = min(scheme.levels), max(scheme.levels), type(scheme.levels) is range
        if not self._is_even:  # Levels are integers, so the nearest one changes only at a multiple of a half.
            middles = [low + high - 2 * self._least for low, high in pairwise(scheme.levels)]
            codes = [bisect_right(middles, halves) for halves in range(middles[-1] + 1)]
            self._codes = torch.tensor(codes, dtype=torch.uint8, device=device)
            self._levels = torch.tensor([scheme.levels[code] for code in codes], dtype=torch.float32, device=device)

    def codes(self, ratios: Tensor) -> Tensor:
        """NaN counts as the least level. It arises only where the scale is 0, or is refused."""
        if self._is_even:
            return (self.nearest(ratios) - self._least).to(torch.uint8)
        return self._look_up(self._codes, ratios)

    def nearest(self, ratios: Tensor) -> Tensor:
        if self._is_even:
            return ratios.nan_to_num(self._least).clamp_(self._least, self._most).round_()
        return self._look_up(self._levels, ratios)

    def _look_up(self, table: Tensor, ratios: Tensor) -> Tensor:
        return table.take((ratios - self._least).mul_(2).nan_to_num_(0).clamp_(0, len(table) - 1).long())


def _native(values: Tensor, format: str) -> tuple[Tensor, Tensor]:
    wide = values.to("cpu", torch.float32)
    levels = wide.new_tensor(_EXTREME_LEVELS[format])
    return call(torch.ops.lockstep.cpu_quantize.default, wide, FORMATS.index(format), levels)


def _reference(values: Tensor, format: str) -> tuple[Tensor, Tensor]:
    scheme, nearest = SCHEMES[format], Levels(SCHEMES[format], values.device)
    groups = in_groups(values, scheme).flatten(0, 1).T.contiguous()  # With a group to a column, every pass is long.
    least, most = groups.amin(dim=0), groups.amax(dim=0)
    factors = groups.new_tensor(_EXTREME_LEVELS[format])[:, None] / torch.where(most > -least, most, least)
    levels = nearest.nearest(groups[:, None] * factors)
    # These are each candidate's least-squares scale, and how much it takes from the squared error.
    products = _total(levels * groups[:, None])
    candidates = products / levels.square_().sum(dim=0).clamp_(min=1)  # Squares of integers add up exactly.
    scales = candidates.gather(0, (candidates * products).argmax(dim=0, keepdim=True)).half()
    codes = nearest.codes(groups / scales.float()).T.reshape(len(values), -1)
    return pack_codes(codes, scheme.bits), scales.reshape(len(values), -1)


def _total(terms: Tensor) -> Tensor:
    """The sum over the first dimension, by halves and in place. The order of `Tensor.sum` depends on the CPU."""
    while len(terms) > 1:
        terms, second = terms.chunk(2)
        terms.add_(second)
    return terms[0]


@declare("cpu_quantize(Tensor weights, int format, Tensor extreme_levels) -> (Tensor, Tensor)")
def _quantize_shapes(values: Tensor, format: int, extreme_levels: Tensor) -> tuple[Tensor, ...]:
    layout = SCHEMES[FORMATS[format]].layout(values.shape[1])
    return tuple(values.new_empty(values.shape[0], width, dtype=dtype) for width, dtype in layout.values())
