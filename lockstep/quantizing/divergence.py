"""Measures how far a quantised model is from the exact one."""

import torch
from torch import Tensor

from lockstep.models.checkpoint.source import Checkpoint
from lockstep.quantizing.sweep import Sweep

_ROWS_AT_ONCE = 64


@torch.inference_mode(False)
def mean_divergence(original: Checkpoint, saved: Checkpoint, tokens: Tensor) -> float:
    """The mean over `tokens` of the KL divergence from the exact model's prediction to the other's, in nats."""
    exact, other = Sweep(original, "exact"), Sweep(saved, "exact")
    ours, theirs = (
        sweep.run(tokens, f"Running the {name} model").split(_ROWS_AT_ONCE)
        for name, sweep in (("exact", exact), ("quantised", other))
    )
    sums = []
    for pair in zip(ours, theirs, strict=True):
        true, near = (
            sweep.model.head(x, sweep.model.norm).log_softmax(1) for sweep, x in zip((exact, other), pair, strict=True)
        )
        sums.append((true.exp() * (true - near)).sum(dim=1))
    return torch.cat(sums).mean().item()
