"""Runs a pass on every rank at once. Its logits stay where they were computed until a request needs whole rows."""

import numpy
import torch
from torch import Tensor

from lockstep.engine.parallel.loss import vocab_parallel_cross_entropy
from lockstep.engine.runner.passes import Pass, Run
from lockstep.engine.runner.rows import Logits, Rows
from lockstep.kernels.library import Backend
from lockstep.kernels.ops.resample import row_arrays
from lockstep.kernels.ops.sample import PEAK, sample
from lockstep.models.sharding.ranks import Ranks
from lockstep.support.uploads import to_device


class SplitLogits(Logits):
    """`values` has only this rank's columns, from `first_token` on. The summary is that of the whole rows."""

    def __init__(self, own: Logits, first_token: int, ranks: Ranks) -> None:
        super().__init__(own.values, own.summary)
        self._first_token, self._ranks = first_token, ranks
        self._gathered: dict[tuple[int, int], Tensor] = {}

    def read(self, rows: slice) -> Tensor:
        if (key := (rows.start, rows.stop)) not in self._gathered:
            self._gathered[key] = self._ranks.concatenate(self.values[rows], dim=1)
        return self._gathered[key]

    def _whole(self, rows: list[int]) -> tuple[Tensor, Tensor, list[int]]:
        [index] = to_device([numpy.array(rows, numpy.int64)], self.values.device)
        return self._ranks.concatenate(self.values[index], dim=1), self.summary[index], list(range(len(rows)))

    def score(self, rows: slice, tokens: Tensor, temperature: float) -> tuple[Tensor, bool]:
        self._ranks.confer(("score", tokens.tolist(), temperature))
        shifted = self.values[rows] - self.summary[rows, PEAK, None]
        losses = vocab_parallel_cross_entropy(shifted / (temperature or 1), tokens, self._ranks)
        ids = torch.arange(shifted.shape[1], device=tokens.device) + self._first_token
        [beaten] = self._ranks.confer("greedy", int(shifted[ids == tokens[:, None]].any()))
        return -losses, not any(beaten)


class SplitRunner:
    """Makes the outputs of a shard's step look like those of the whole model's."""

    def __init__(self, run: Run, ranks: Ranks, first_token: int, backend: Backend) -> None:
        self._run, self._ranks, self._first_token, self._backend = run, ranks, first_token, backend

    def __call__(self, work: Pass) -> Rows:
        self._ranks.confer(work)  # Sums over different passes would be nonsense, and nothing else would show it.
        try:
            return self._compute(work)
        except Exception as error:  # The others may be waiting in the middle of the step.
            raise self._ranks.leave(error) from error

    def _compute(self, work: Pass) -> Rows:
        samplings = {row: own for row in range(work.size.logit_rows) if (own := work.sampling(row))[0].filters}
        rows = self._run(work)
        if samplings:  # A cutoff depends on the whole row, so these rows are sampled again.
            arrays = row_arrays(list(samplings), list(samplings.values()))
            index, settings, counters = to_device(arrays, rows.source.values.device)
            whole = self._ranks.concatenate(rows.source.values[index], dim=1)
            rows.replace(index, sample(whole, settings, counters, backend=self._backend))
        rows.source = SplitLogits(rows.source, self._first_token, self._ranks)
        return rows
