"""Passes as CUDA graphs. A pass is padded to one of a few sizes, and each size has a graph with static inputs."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Protocol

import torch
from torch import Tensor

from lockstep.engine.cache.sizing import MOST_ROWS
from lockstep.engine.runner.passes import Buffers, Pass, Run
from lockstep.engine.runner.rows import Logits, QueuedRows, Rows
from lockstep.engine.runner.step import PLAIN_OUTPUTS, StepFunction
from lockstep.models.inputs import Size

Replay = Callable[[], Sequence[Tensor]]
_one_capture = Lock()  # PyTorch allows one at a time in a process.
_FEW_TOKENS = 16  # A graph of no more tokens keeps its own outputs, which saves it a copy.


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
        # If a capture fails, `torch.cuda.graph` alone would leave the thread on its stream.
        with _one_capture, torch.cuda.stream(self._stream):
            run()  # Compiling, autotuning and cuBLAS's set-up for a stream may not happen in a capture.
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


def bucket_sizes(most: int, *exact: int) -> list[int]:
    """The token counts that get a graph, up to `most`. The `exact` ones are common, so they get one of their own.

    While a pass is bound by reading the weights, padding costs little, and the counts double. They then close up, so
    that from 256 tokens on padding adds less than a quarter.
    """
    sizes, size = {most, *exact}, 1
    while size < most:
        sizes.add(size)
        size += (1 << size.bit_length() - 1) // (1 if size < 64 else 2 if size < 256 else 4)
    return sorted(size for size in sizes if 0 < size <= most)


class GraphRunner:
    """Pads a pass to a bucket, and queues a replay of its graph. A pass that fits no bucket goes to `fallback`.

    A bucket has a number of tokens, and logit rows for all of them only up to a limit. The usual limit serves a full
    batch, or a feed that is scored. Those buckets are captured at once, up to a full batch beside a `chunk` of prefill.
    The others are captured when they are first needed: for more rows, for hidden states and for adapters.
    """

    def __init__(
        self, step: StepFunction, fallback: Run, recorder: Recorder, max_batch: int, chunk: int, device: torch.device
    ) -> None:
        self._step, self._fallback, self._recorder, self._device = step, fallback, recorder, device
        self._row_limits = max(max_batch, MOST_ROWS), max(2 * max_batch, 4 * MOST_ROWS)
        self._sizes = bucket_sizes(chunk + self._row_limits[-1], max_batch, chunk, chunk + max_batch)
        self._shared: dict[tuple[int, int], Tensor] = {}
        self._buckets: dict[Size, tuple[Buffers, Replay]] = {}
        for tokens in reversed(self._sizes):  # The largest comes first, so that the others fit in the memory it frees.
            if tokens <= chunk + max_batch:
                self._record(Size(tokens, min(tokens, self._row_limits[0]), 0))

    def __call__(self, work: Pass) -> Rows:
        wanted = work.size
        if (size := self._bucket_for(wanted)) is None:
            return self._fallback(work)
        buffers, replay = self._buckets.get(size) or self._record(size)
        buffers.load(work.padded(size))
        outputs = replay()  # The next replay overwrites these.
        tokens, logprobs, summary, logits = (output[: wanted.logit_rows].clone() for output in outputs[:PLAIN_OUTPUTS])
        hidden = outputs[PLAIN_OUTPUTS][: wanted.state_rows].clone() if wanted.state_rows else None
        return QueuedRows(tokens, logprobs, Logits(logits, summary), hidden, self._recorder.fetch)

    def _bucket_for(self, wanted: Size) -> Size | None:
        place, rows = bisect_left(self._sizes, wanted.tokens), max(wanted.logit_rows, wanted.state_rows)
        if place == len(self._sizes) or rows > self._row_limits[-1]:
            return None
        tokens = self._sizes[place]
        rows = min(tokens, self._row_limit(rows))
        return Size(tokens, rows, rows if wanted.state_rows else 0, wanted.adapted)

    def _row_limit(self, rows: int) -> int:
        return self._row_limits[bisect_left(self._row_limits, rows)]

    def _record(self, size: Size) -> tuple[Buffers, Replay]:
        # `run` must not hold the runner, or only a garbage collection could free the graphs.
        step, buffers, shared = self._step, Buffers(size, self._device), self._shared
        limit = self._row_limit(size.logit_rows)

        def run() -> Sequence[Tensor]:
            results = step(*buffers.tensors)
            outputs = list(results[:PLAIN_OUTPUTS])
            if size.state_rows:
                outputs.append(torch.stack(list(results[PLAIN_OUTPUTS:]), dim=1))
            if size.tokens > _FEW_TOKENS:  # A graph holds its outputs for good, so the large ones lie in shared memory.
                for number, output in list(enumerate(outputs))[PLAIN_OUTPUTS - 1 :]:
                    if (number, limit) not in shared:  # This is the run before the capture.
                        shared[number, limit] = output.new_empty(limit, *output.shape[1:])
                    outputs[number] = shared[number, limit][: len(output)].copy_(output)
            return outputs

        buffers.load(Pass.filler(size))
        self._buckets[size] = buffers, self._recorder.capture(run)
        return self._buckets[size]
