"""The compile modes."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lockstep.engine.runner.checked_graphs import checked_graphs
from lockstep.engine.runner.cuda_graphs import CudaRecorder, GraphRunner
from lockstep.engine.runner.package import PackagedStep, Recipe, load_package_runner
from lockstep.engine.runner.passes import Pass, Run, Runner
from lockstep.engine.runner.replay import ReplayedStep
from lockstep.engine.runner.rows import Rows
from lockstep.engine.runner.step import Step
from lockstep.kernels import backends
from lockstep.kernels.cpu.build import find_compiler
from lockstep.models.sharding.ranks import Ranks
from lockstep.support.errors import BuildError
from lockstep.support.memory import release_buffers
from lockstep.support.progress import activity
from lockstep.support.store import cache_folder

COMPILE_MODES = ("auto", "eager", "replay", "default", "reduce-overhead", "max-autotune", "aot")


class CompiledStep:
    """Runs passes in one compile mode. It is ready when made, and from then on nothing compiles in a pass."""

    def __init__(self, step: Step, mode: str, cache_dir: Path | None, chunk: int, ranks: Ranks | None = None) -> None:
        """`chunk` is the most prompt tokens in a pass. `ranks` are those that share the step's model."""
        self._step, self._device, self._chunk = step, step.model.device, chunk
        self._run: Run = Runner(step, self._device)
        self.mode, self.compilations, self.seconds = "eager", 0, 0.0
        if mode in ("auto", "replay"):
            if step.backend == "cpu":
                self._record()
            elif backends.launches_on_gpu(step.backend, self._device):
                self._capture(ranks, may_fall_back=mode == "auto")
        elif mode == "aot":
            self._open_package(cache_folder(cache_dir))
        elif mode != "eager":
            self._trace(mode)

    def __call__(self, work: Pass) -> Rows:
        return self._run(work)

    def close(self) -> None:
        """Free the weights and the cache. No pass may be running."""
        del self._run  # It holds the CUDA graphs and their memory, or the open program or package.
        release_buffers(self._step)
        if self._step.bank:
            self._step.bank.close()

    def _record(self) -> None:
        with self._timed():
            self._run, self.mode = Runner(ReplayedStep(self._step), self._device), "replay"

    def _capture(self, ranks: Ranks | None, may_fall_back: bool) -> None:
        try:
            with self._timed(), activity("Capturing CUDA graphs"):
                self._run = checked_graphs(self._step, self._run, CudaRecorder(), self._chunk, ranks)
            self.mode = "replay"
        except BuildError as error:
            if not may_fall_back:
                raise
            warnings.warn(f"Staying in eager mode, because {error}", stacklevel=1)

    def _open_package(self, folder: Path) -> None:
        model, rank = self._step.model, self._step.bank.room.max_rank if self._step.bank else 0
        recipe = Recipe(model.config, model.storage, self._step.cache.dtype, self._device, folder, model.shard, rank)
        if not (path := recipe.artifact().find()):
            find_compiler()
            with self._timed(), activity("Compiling the step with AOTInductor (once for this architecture)"):
                self._count()
                path = recipe.build()
        load_package_runner(folder)
        with self._timed():
            self._run, self.mode = Runner(PackagedStep(path, self._step), self._device), "aot"

    def _trace(self, mode: str) -> None:
        from lockstep.engine.runner.traced import EXAMPLE_SIZE, compile_step

        step, device = self._step, self._device
        if device.type == "cpu":
            find_compiler()
        with self._timed(), activity(f"Compiling the step with torch.compile ({mode})"):
            compiled = compile_step(step, mode, self._count)
            run: Run = Runner(compiled, device)
            run(Pass.filler(EXAMPLE_SIZE))
            if mode != "default" and backends.launches_on_gpu(step.backend, device):
                run = GraphRunner(compiled, run, CudaRecorder(), step.cache.size.tables, self._chunk, device)
        self._run, self.mode = run, mode

    def _count(self) -> None:
        self.compilations += 1

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started
