"""CUDA graphs of the plain step, which are held to its launches before they are used."""

import torch
from torch import Tensor

from lockstep.engine.runner.cuda_graphs import GraphRunner, Recorder, Replay
from lockstep.engine.runner.passes import Pass, Run
from lockstep.engine.runner.step import Step
from lockstep.kernels.ops.convolution import ZEROS
from lockstep.kernels.ops.sample import Sampling
from lockstep.models.sharding.ranks import Ranks, shared_cause
from lockstep.models.state import PagedState
from lockstep.support.errors import BuildError, first_line


def checked_graphs(step: Step, launch: Run, recorder: Recorder, chunk: int, ranks: Ranks | None) -> GraphRunner:
    """The step's cache must still be empty. If one rank fails, all of them raise `BuildError`."""
    graphs = GraphRunner(step, launch, _Together(recorder, ranks), step.cache.size.tables, chunk, step.model.device)
    expected, actual = (_outputs(run, step) for run in (launch, graphs))
    is_same = all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))
    cause = None if is_same else "a CUDA graph gives other results than the launches that it was captured from"
    if cause := shared_cause(cause, "the check of the CUDA graphs", ranks):
        raise BuildError(cause)
    return graphs


class _Together:
    """The ranks confer after each capture. Otherwise those that went on would wait for one that has given up."""

    def __init__(self, recorder: Recorder, ranks: Ranks | None) -> None:
        self._recorder, self._ranks, self.fetch = recorder, ranks, recorder.fetch

    def capture(self, run: Replay) -> Replay:
        try:
            replay = self._recorder.capture(run)
        except Exception as error:  # The errors of CUDA and of Triton's compiler share no narrower class.
            cause = f"capturing a CUDA graph failed with {type(error).__name__}: {first_line(error)}"
            raise BuildError(shared_cause(cause, "capturing a CUDA graph", self._ranks)) from error
        if elsewhere := shared_cause(None, "capturing a CUDA graph", self._ranks):
            raise BuildError(elsewhere)
        return replay


def _outputs(run: Run, step: Step) -> list[Tensor]:
    """Decode a few tokens. An empty table leads to page 0, which is wiped afterwards, as is snapshot 0."""
    config, outputs = step.model.config, []
    try:
        for index in range(min(3, config.max_positions)):
            work = Pass()
            work.add_tokens([(index + 1) % config.vocab_size], 0, index, [0 if index else ZEROS, 0])
            work.add_rows(1, 0, Sampling(1.0, seed=index), index + 1)
            rows = run(work)
            outputs += [rows.logits.nan_to_num(), torch.tensor(rows.tokens, device="cpu")]
    finally:
        for state, group in zip(step.cache.states, step.cache.groups(), strict=True):
            if isinstance(state, PagedState):
                group[0][:, :, 0] = group[1][:, :, 0] = 0
            else:
                group[0][:, 0] = 0
    return outputs
