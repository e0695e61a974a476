"""Decoding by CUDA graphs: a few batch buckets, each with static inputs, and one step queued ahead of the host."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lockstep.engine.runner.passes import Buffers, Pass, Run
from lockstep.engine.runner.rows import Logits, Rows
from lockstep.engine.runner.step import PLAIN_OUTPUTS, StepFunction
from lockstep.models.inputs import Size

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
    logits: Logits
    wait: Replay


class GraphRunner:
    """Pads small passes to a bucket and replays its graph. Prefill and hidden states go to `fallback`."""

    def __init__(
        self, step: StepFunction, fallback: Run, recorder: Recorder, max_batch: int, chunk: int, device: torch.device
    ) -> None:
        self._fallback, self._recorder, self._max_batch, self._device = fallback, recorder, max_batch, device
        self._ahead: _Launched | None = None
        self._step, self._sizes, self._chunk = step, bucket_sizes(max_batch), chunk
        # Those that launch the adapters' kernels too are captured when they are first needed.
        self._buckets = {size: self._record(size) for size in (Size(rows, rows, 0) for rows in reversed(self._sizes))}

    def _record(self, size: Size) -> tuple[Buffers, Replay]:
        step, buffers = self._step, Buffers(size, self._device)
        buffers.load(Pass.filler(size))
        return buffers, self._recorder.capture(lambda: step(*buffers.tensors)[:PLAIN_OUTPUTS])

    def __call__(self, work: Pass) -> Rows:
        ahead, self._ahead = self._ahead, None
        if work.size.state_rows or work.size.tokens > self._max_batch:
            return self._fallback(work)
        # A wrong guess does no harm: it only wrote to memory that each sequence had reserved for its next token.
        current = ahead if ahead and ahead.work == work else self._launch(work)
        ahead = None if work.next_handovers is None else self._launch(work.following(), current.tokens)
        tokens, logprobs = (tensor.tolist() for tensor in current.wait())
        if ahead:
            ahead.work.inputs.ids[:] = tokens
            self._ahead = ahead
        return Rows(tokens, logprobs, current.logits)

    def _launch(self, work: Pass, ids: Tensor | None = None) -> _Launched:
        """Queue a replay. `ids`, still on the device, take the place of the pass's own."""
        rows = min(rows for rows in self._sizes if rows >= work.size.tokens)
        if (size := Size(rows, rows, 0, work.size.adapted)) not in self._buckets:
            self._buckets[size] = self._record(size)
        buffers, replay = self._buckets[size]
        buffers.load(work.padded(size))
        if ids is not None:
            buffers.tensors.ids[: len(ids)] = ids
        # The next replay overwrites these.
        tokens, logprobs, summary, logits = (output[: work.size.logit_rows].clone() for output in replay())
        return _Launched(work, tokens, Logits(logits, summary), self._recorder.fetch([tokens, logprobs]))
