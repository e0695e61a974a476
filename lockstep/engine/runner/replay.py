"""Decoding by CUDA graphs: a few batch buckets, each with static inputs, and one step queued ahead of the host."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lockstep.engine.runner.graph import PLAIN_OUTPUTS, StepFunction
from lockstep.engine.runner.inputs import Buffers, Pass, Size
from lockstep.engine.runner.runner import Outputs, Run

Replay = Callable[[], Sequence[Tensor]]
_one_capture = Lock()  # PyTorch allows one at a time in a process.


class Recorder(Protocol):
    """What replaying needs from a device."""

    def capture(self, run: Replay) -> Replay:
        """A function that does the work of `run` again, on the same inputs and into the same outputs."""

    def fetch(self, tensors: Sequence[Tensor]) -> Replay:
        """Start copying to the host. The function returned waits for that, but not for work queued after it."""


class CudaRecorder:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # Graphs can share it, since outputs are copied at once.
        self._stream = torch.cuda.Stream()  # PyTorch's own stream for capturing stays on the first GPU that used it.

    def capture(self, run: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with _one_capture:
            # Compiling, autotuning and cuBLAS's set-up for a stream may not happen in a capture.
            with torch.cuda.stream(self._stream):
                run()
            with (
                _without_garbage_collection(),
                torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"),
            ):
                outputs = run()

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay

    def fetch(self, tensors: Sequence[Tensor]) -> Replay:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        copied = torch.cuda.Event()
        copied.record()

        def wait() -> Sequence[Tensor]:
            copied.synchronize()
            return copies

        return wait


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection could destroy an old CUDA graph, and doing so spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def bucket_sizes(max_batch: int) -> list[int]:
    """The powers of two below `max_batch`, and `max_batch`."""
    return [1 << power for power in range((max_batch - 1).bit_length())] + [max_batch]


class _Launched(NamedTuple):
    work: Pass
    tokens: Tensor
    summary: Tensor
    logits: Tensor
    wait: Replay
    cache_version: int  # Changes when a prefix is copied between slots, after which equal passes differ in result.


class ReplayRunner:
    """Pads small passes to a bucket and replays its graph. Prefill and hidden states go to `fallback`."""

    def __init__(self, step: StepFunction, fallback: Run, recorder: Recorder, keys: Tensor) -> None:
        """`keys` are those of the step's cache."""
        self._fallback, self._recorder, self._keys, self._max_batch = fallback, recorder, keys, keys.shape[1]
        self._ahead: _Launched | None = None
        self._buckets = {rows: self._record(step, rows) for rows in reversed(bucket_sizes(self._max_batch))}

    def _record(self, step: StepFunction, rows: int) -> tuple[Buffers, Replay]:
        buffers = Buffers(Size(rows, rows, 0), self._keys.device)
        buffers.load(Pass.filler(Size(rows, rows, 0)))
        return buffers, self._recorder.capture(lambda: step(*buffers.tensors)[:PLAIN_OUTPUTS])

    def __call__(self, work: Pass) -> Outputs:
        ahead, self._ahead = self._ahead, None
        if work.inspected or len(work.ids) > self._max_batch:
            return self._fallback(work)
        # A wrong guess does no harm: it only wrote to each slot's next free index.
        guessed = ahead and ahead.work == work and ahead.cache_version == self._keys._version
        current = ahead if ahead and guessed else self._launch(work)
        ahead = self._launch(work.following(work.ids), current.tokens) if work.continues else None
        tokens, logprobs = (tensor.tolist() for tensor in current.wait())
        if ahead:
            ahead.work.ids = tokens
            self._ahead = ahead
        return Outputs(tokens, logprobs, current.summary, current.logits)

    def _launch(self, work: Pass, ids: Tensor | None = None) -> _Launched:
        """Queue a replay. `ids`, still on the device, take the place of the pass's own."""
        rows = min(rows for rows in self._buckets if rows >= len(work.ids))
        buffers, replay = self._buckets[rows]
        buffers.load(work.padded(Size(rows, rows, 0)))
        if ids is not None:
            buffers.tensors[0][: len(ids)] = ids
        # The next replay overwrites these.
        tokens, logprobs, summary, logits = (output[: len(work.wanted)].clone() for output in replay())
        return _Launched(work, tokens, summary, logits, self._recorder.fetch([tokens, logprobs]), self._keys._version)
