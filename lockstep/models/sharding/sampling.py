"""Sampling from a vocabulary that is split over ranks.

Noise is keyed by token id, so the winner of the whole vocabulary is the best of the shards' winners.
"""

import torch
from torch import Tensor

from lockstep.kernels.library import Backend, declare, library
from lockstep.kernels.ops.noise import exponential_noise
from lockstep.kernels.ops.sample import PEAK, Draw, sample
from lockstep.models.sharding.ranks import Ranks


def sample_shards(logits: Tensor, settings: Tensor, counters: Tensor, first_token: int, backend: Backend) -> Draw:
    """`sample`, given this rank's columns of the logits. It does not hold for a row with a filter."""
    tokens, _, summary = sample(logits, settings, counters, first_token=first_token, backend=backend)
    # As an operator it has the same bits in every compile mode, which ranks may enter at different times.
    return Draw(*torch.ops.lockstep.merge_draws.default(logits, tokens, summary, settings, counters, first_token))


def _merge_draws(
    logits: Tensor, tokens: Tensor, summary: Tensor, settings: Tensor, counters: Tensor, first_token: int
) -> tuple[Tensor, Tensor, Tensor]:
    own = [
        tokens + first_token,
        logits.gather(1, tokens[:, None])[:, 0],
        summary[:, 0],
        summary[:, 1],
        summary[:, PEAK],
    ]
    # Each is [ranks, rows].
    winners, values, raw, tempered, peaks = Ranks.current().stack(torch.stack([x.double() for x in own])).unbind(1)
    greedy = settings[:, 0] == 0
    temperature, peak = settings[:, 0].masked_fill(greedy, 1), peaks.amax(dim=0)

    noise = exponential_noise(counters[:, 1], counters[:, 2], winners.long()).double()
    best = torch.where(greedy, values, (values - peak) / temperature - noise.log()).argmax(dim=0, keepdim=True)
    raw, tempered = (raw + (peaks - peak)).logsumexp(dim=0), (tempered + (peaks - peak) / temperature).logsumexp(dim=0)
    no_cutoff = torch.full_like(peak, torch.finfo(torch.float32).min)
    summary = torch.stack([raw, tempered, tempered, peak, no_cutoff], dim=1).float()

    shifted = values.gather(0, best)[0].float() - summary[:, PEAK]
    logprobs = torch.stack([shifted, shifted / temperature, shifted / temperature], dim=1) - summary[:, :PEAK]
    return winners.gather(0, best)[0].long(), logprobs, summary


@declare(
    "merge_draws(Tensor logits, Tensor tokens, Tensor summary, Tensor settings, Tensor counters, int first_token)"
    " -> (Tensor, Tensor, Tensor)"
)
def _merge_shapes(logits: Tensor, tokens: Tensor, summary: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return tokens.new_empty(tokens.shape), summary.new_empty(tokens.shape[0], 3), summary.new_empty(summary.shape)


library.impl("merge_draws", _merge_draws, "CompositeExplicitAutograd")
