"""Chooses the codes and scales of int8 and int4 weights. `kernels.quantized` describes the formats."""

import torch
from torch import Tensor

from lockstep.kernels.formats.quantized import BITS, GROUP, Quantized, in_groups

# The levels that a group's largest value is tried at. It goes to the negative side, which has one level more.
_EXTREME_LEVELS = {
    "int8": (128, 127, 126, 125, 124, 123),
    "int4": (8, 7, 7.5, 8.5, 9),
}
_GROUPS_AT_ONCE = 4096  # Small enough that the search runs in cache.


def quantize(values: Tensor, format: str, name: str) -> Quantized:
    """Round `values` `[rows, columns]`. Each group gets the scale, among a few, with the least squared error."""
    groups = in_groups(values)
    pieces = [_search(piece, format) for piece in groups.reshape(-1, GROUP).split(_GROUPS_AT_ONCE)]
    codes, scales = (torch.cat(tensors) for tensors in zip(*pieces, strict=True))
    if not scales.isfinite().all():
        raise ValueError(f"tensor {name} holds NaN or values too large for {format} weights")
    if format == "int4":
        codes = codes[:, : GROUP // 2] | codes[:, GROUP // 2 :] << 4
    return Quantized(codes.reshape(len(values), -1), scales.reshape(len(values), -1))


def _search(groups: Tensor, format: str) -> tuple[Tensor, Tensor]:
    offset = 2 ** (BITS[format] - 1)

    def levels_for(scales: Tensor) -> Tensor:
        return (groups / scales).nan_to_num_(0).round_().clamp_(-offset, offset - 1)

    least, most = groups.aminmax(dim=1, keepdim=True)
    extreme = torch.where(most > -least, most, least)
    best_scales, best_errors = torch.full_like(extreme, torch.nan), torch.full_like(extreme, torch.inf)
    for level in _EXTREME_LEVELS[format]:
        levels = levels_for(extreme / -level)
        # The least-squares scale for these levels, as float16 will hold it.
        fit = (groups * levels).sum(1, keepdim=True) / (levels * levels).sum(1, keepdim=True).clamp_(min=1)
        scales = fit.half().float()
        errors = levels.mul_(scales).sub_(groups).square_().sum(1, keepdim=True)
        best_scales = torch.where(errors < best_errors, scales, best_scales)
        best_errors = torch.minimum(errors, best_errors)
    return levels_for(best_scales).add_(offset).to(torch.uint8), best_scales.half()
