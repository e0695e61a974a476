"""A step's logits, left where they were computed until a request needs whole rows."""

import torch
from torch import Tensor

from lockstep.engine.parallel.loss import vocab_parallel_cross_entropy
from lockstep.models.sharding.ranks import Ranks


class SplitLogits:
    """`own` is this rank's columns `[rows, width]`, from `first_token` on. Slicing gathers whole rows."""

    def __init__(self, own: Tensor, first_token: int, ranks: Ranks) -> None:
        self._own, self._first_token, self._ranks = own, first_token, ranks
        self._gathered: dict[tuple[int, int], Tensor] = {}

    def __len__(self) -> int:
        return len(self._own)

    def __getitem__(self, rows: slice) -> Tensor:
        if (key := (rows.start, rows.stop)) not in self._gathered:
            self._gathered[key] = self._ranks.concatenate(self._own[rows], dim=1)
        return self._gathered[key]

    def narrow(self, rows: range) -> "SplitLogits":
        return SplitLogits(self._own[rows.start : rows.stop], self._first_token, self._ranks)

    def score(self, tokens: Tensor, peaks: Tensor, temperature: float) -> tuple[Tensor, bool]:
        """The log-probabilities of `tokens` `[rows]`, and whether the logit of each is its row's peak."""
        self._ranks.confer(("score", tokens.tolist(), temperature))
        shifted = self._own - peaks[:, None]
        losses = vocab_parallel_cross_entropy(shifted / (temperature or 1), tokens, self._ranks)
        ids = torch.arange(shifted.shape[1], device=tokens.device) + self._first_token
        [beaten] = self._ranks.confer("greedy", int(shifted[ids == tokens[:, None]].any()))
        return -losses, not any(beaten)
