"""Measures how far a quantised model is from the exact one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lockstep.models.checkpoint.source import Checkpoint
from lockstep.quantizing.sweep import Sweep

_ROWS_AT_ONCE = 64


@torch.inference_mode(False)
def mean_divergence(original: Checkpoint, saved: Checkpoint, tokens: Tensor) -> float:
    """The mean over `tokens` of the KL divergence from the exact model's prediction to the other's, in nats."""
    exact = _logprobs(original, tokens, "Running the exact model")
    rounded = _logprobs(saved, tokens, "Running the quantised model")
    sums = [(true.exp() * (true - near)).sum(dim=1) for true, near in zip(exact, rounded, strict=True)]
    return torch.cat(sums).mean().item()


def _logprobs(checkpoint: Checkpoint, tokens: Tensor, description: str) -> Iterator[Tensor]:
    """The model's log-probabilities, for a few tokens at a time."""
    sweep = Sweep(checkpoint, "exact")
    for x in sweep.run(tokens, description).split(_ROWS_AT_ONCE):
        yield sweep.model.head(x, sweep.model.norm).log_softmax(1)
