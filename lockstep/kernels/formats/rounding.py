"""Chooses the codes and scales of int8 and int4 weights. `formats.quantized` describes the formats.

Every operation here rounds once, and `_total` fixes the order of each sum. So all machines choose the same codes,
and the C++ kernel those of the reference.
"""

import torch
from torch import Tensor

from lockstep.kernels.formats.quantized import BITS, GROUP, Quantized, in_groups
from lockstep.kernels.library import Backend, call, declare
from lockstep.support.sizes import divide_up

# The levels that a group's largest value is tried at. It goes to the negative side, which has one level more.
_EXTREME_LEVELS = {
    "int8": (128, 127, 126, 125, 124, 123),
    "int4": (8, 7, 7.5, 8.5, 9),
}
_GROUPS_AT_ONCE = 8192  # Small enough that the search runs in cache.


def quantize(values: Tensor, format: str, name: str, backend: Backend = "reference") -> Quantized:
    """Round `values` `[rows, columns]`. Each group gets the scale, among a few, with the least squared error."""
    if backend == "cpu":
        wide = values.to("cpu", torch.float32)
        levels = wide.new_tensor(_EXTREME_LEVELS[format])
        codes, scales = call(torch.ops.lockstep.cpu_quantize.default, wide, BITS[format], levels)
    else:
        codes, scales = _reference(values, format)
    if not scales.isfinite().all():
        raise ValueError(f"tensor {name} holds NaN or values too large for {format} weights")
    return Quantized(codes, scales)


def _reference(values: Tensor, format: str) -> tuple[Tensor, Tensor]:
    pieces = [_search(piece, format) for piece in in_groups(values).reshape(-1, GROUP).split(_GROUPS_AT_ONCE)]
    codes, scales = (torch.cat(tensors) for tensors in zip(*pieces, strict=True))
    if format == "int4":
        codes = codes[:, : GROUP // 2] | codes[:, GROUP // 2 :] << 4
    return codes.reshape(len(values), -1), scales.reshape(len(values), -1)


def _search(rows: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The codes `[groups, 32]` and scales `[groups]` of `rows` `[groups, 32]`."""
    offset, groups = 2 ** (BITS[format] - 1), rows.T.contiguous()  # With a group to a column, every pass is long.

    def levels_for(scales: Tensor) -> Tensor:
        return (groups / scales).nan_to_num_(0).round_().clamp_(-offset, offset - 1)

    least, most = groups.amin(dim=0), groups.amax(dim=0)
    extreme = torch.where(most > -least, most, least)
    best_scales, best_errors = torch.full_like(extreme, torch.nan), torch.full_like(extreme, torch.inf)
    for level in _EXTREME_LEVELS[format]:
        levels = levels_for(extreme / -level)
        # The least-squares scale for these levels, as float16 will hold it. Their squares add up exactly.
        scales = (_total(groups * levels) / levels.square().sum(dim=0).clamp_(min=1)).half().float()
        errors = _total(levels.mul_(scales).sub_(groups).square_())
        is_better = errors < best_errors
        best_scales, best_errors = scales.where(is_better, best_scales), errors.where(is_better, best_errors)
    return levels_for(best_scales).add_(offset).to(torch.uint8).T, best_scales.half()


def _total(terms: Tensor) -> Tensor:
    """The sum of each column, by halves and in place. The order of `Tensor.sum` depends on the CPU's vectors."""
    while len(terms) > 1:
        terms, second = terms.chunk(2)
        terms.add_(second)
    return terms[0]


@declare("cpu_quantize(Tensor weights, int bits, Tensor extreme_levels) -> (Tensor, Tensor)")
def _quantize_shapes(values: Tensor, bits: int, extreme_levels: Tensor) -> tuple[Tensor, Tensor]:
    rows, groups = values.shape[0], divide_up(values.shape[1], GROUP)
    codes = values.new_empty(rows, groups * GROUP * bits // 8, dtype=torch.uint8)
    return codes, values.new_empty(rows, groups, dtype=torch.float16)
