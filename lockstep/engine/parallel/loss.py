"""Cross-entropy over a vocabulary that is split over ranks."""

import torch
from torch import Tensor, distributed

from lockstep.models.sharding.ranks import Ranks


def vocab_parallel_cross_entropy(
    logits: Tensor, target: Tensor, group: "distributed.ProcessGroup | Ranks | None" = None, *, ignore_index: int = -100
) -> Tensor:
    """The loss `[...]` of each of the token ids `target` `[...]`, the same on every rank of `group`.

    `logits` `[..., width]` are this rank's columns of the vocabulary. The shards lie in the order of the ranks and
    may differ in width. Only three numbers a token are exchanged. Gradients flow to each rank's own logits.
    `group` defaults to the default process group, or to this process alone if there is none.
    """
    if not (isinstance(logits, Tensor) and logits.is_floating_point()):
        raise TypeError("logits must be a tensor of floats")
    if not isinstance(target, Tensor) or target.dtype not in (torch.int32, torch.int64):
        raise TypeError("target must be a tensor of token ids, int32 or int64")
    if not logits.ndim or not logits.shape[-1] or logits.shape[:-1] != target.shape:
        raise ValueError(f"logits {list(logits.shape)} must have target's shape {list(target.shape)} and then a width")
    if group is None and distributed.is_available():
        group = distributed.group.WORLD
    ranks = group if group is None or isinstance(group, Ranks) else Ranks(group)
    rank, width = ranks.rank if ranks else 0, logits.shape[-1]

    def from_each_rank(x: Tensor) -> Tensor:
        stacked = ranks.stack(x.detach()) if ranks else torch.empty_like(x[None])
        stacked[rank] = x  # This rank's own part keeps its gradient.
        return stacked

    widths = from_each_rank(target.new_tensor([width]))[:, 0].tolist()
    counted = target != ignore_index
    if (counted & ((target < 0) | (target >= sum(widths)))).any():
        raise ValueError(f"target holds an id outside the vocabulary of {sum(widths)} tokens")

    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    column = target.long() - sum(widths[:rank])
    held = column.clamp(0, width - 1)
    picked = logits.gather(-1, held[..., None])[..., 0].masked_fill(held != column, 0)
    peak = logits.detach().amax(dim=-1).clamp(min=torch.finfo(logits.dtype).min)  # A shard may be all -inf.
    total = (logits - peak[..., None]).exp().sum(dim=-1)

    peaks, totals, picks = from_each_rank(torch.stack([peak, total, picked])).unbind(1)
    peak = peaks.detach().amax(dim=0)
    loss = (totals * (peaks.detach() - peak).exp()).sum(dim=0).log() - (picks.sum(dim=0) - peak)
    return loss.masked_fill(~counted, 0)
