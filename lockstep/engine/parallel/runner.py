"""Runs a pass on every rank at once."""

import torch

from lockstep.engine.parallel.logits import SplitLogits
from lockstep.engine.runner.inputs import Pass
from lockstep.engine.runner.runner import Outputs, Run
from lockstep.kernels.library import Backend
from lockstep.kernels.ops.sample import sample
from lockstep.models.sharding.ranks import Ranks


class SplitRunner:
    """Makes the outputs of a shard's step look like those of the whole model's."""

    def __init__(self, run: Run, ranks: Ranks, first_token: int, backend: Backend) -> None:
        self._run, self._ranks, self._first_token, self._backend = run, ranks, first_token, backend

    def __call__(self, work: Pass) -> Outputs:
        self._ranks.confer(work)  # Sums over different passes would be nonsense, and nothing else would show it.
        try:
            return self._compute(work)
        except Exception as error:  # The others may be waiting in the middle of the step.
            raise self._ranks.leave(error) from error

    def _compute(self, work: Pass) -> Outputs:
        filtered = [row for row in range(len(work.wanted)) if _has_filter(work, row)]
        work.continues &= not filtered
        outputs = self._run(work)
        own = outputs.logits[:]
        if filtered:  # A cutoff depends on the whole row.
            settings = own.new_tensor(work.settings).view(-1, 3)[filtered]
            counters = own.new_tensor(work.counters, dtype=torch.int64).view(-1, 3)[filtered]
            draw = sample(self._ranks.concatenate(own[filtered], dim=1), settings, counters, backend=self._backend)
            outputs.summary[filtered] = draw.summary
            for row, token, logprobs in zip(filtered, draw.tokens.tolist(), draw.logprobs.tolist(), strict=True):
                outputs.tokens[row], outputs.logprobs[row] = token, logprobs
        return outputs._replace(logits=SplitLogits(own, self._first_token, self._ranks))


def _has_filter(work: Pass, row: int) -> bool:
    temperature, top_p, min_p = work.settings[3 * row : 3 * row + 3]
    return temperature > 0 and (top_p < 1 or min_p > 0 or work.counters[3 * row] > 0)
