"""The compile modes."""

import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from lockstep.engine.runner.cuda_graphs import CudaRecorder, GraphRunner
from lockstep.engine.runner.package import PackagedStep, Recipe
from lockstep.engine.runner.passes import Pass, Run, Runner
from lockstep.engine.runner.rows import Rows
from lockstep.engine.runner.step import Step
from lockstep.kernels.cpu.build import find_compiler, load_kernels
from lockstep.support.memory import release_buffers
from lockstep.support.progress import activity
from lockstep.support.store import cache_folder

COMPILE_MODES = ("auto", "eager", "default", "reduce-overhead", "max-autotune", "aot")


class CompiledStep:
    """Runs passes in one compile mode. It is ready when made, and from then on nothing compiles in a pass."""

    def __init__(self, step: Step, mode: str, cache_dir: Path | None) -> None:
        self._step, self._cache_dir, self._device = step, cache_dir, step.model.device
        self._run: Run = Runner(step, self._device)
        self._build: Future[Path] | None = None
        self._build_started = 0.0
        self.mode, self.compilations, self.seconds = "eager", 0, 0.0
        if mode == "auto":
            self._choose()
        elif mode == "aot":
            self._open(self._recipe().artifact().find() or self._build_now())
        elif mode != "eager":
            self._trace(mode)

    def __call__(self, work: Pass) -> Rows:
        if self._build is not None and self._build.done():
            self._switch(self._build)
        return self._run(work)

    def close(self) -> None:
        """Free the weights and the cache. No pass may be running."""
        if self._build is not None:
            self._build.cancel()
        del self._run  # It holds the CUDA graphs and their memory, or the open package.
        release_buffers(self._step)

    def _choose(self) -> None:
        if self._step.backend == "triton" and self._device.type == "cuda":
            with _or_stay_eager():
                self._trace("reduce-overhead")
        elif self._step.backend == "cpu":
            recipe = self._recipe()
            if path := recipe.artifact().find():
                with _or_stay_eager():
                    self._open(path)
            else:  # Eager steps run the same kernels and give the same bits, so they can serve meanwhile.
                self._build, self._build_started = recipe.build_in_background(), time.perf_counter()

    def _switch(self, build: Future[Path]) -> None:
        self._build = None
        with _or_stay_eager():
            self._open(build.result())
            self.compilations, self.seconds = 1, time.perf_counter() - self._build_started

    def _recipe(self) -> Recipe:
        model, folder = self._step.model, cache_folder(self._cache_dir)
        return Recipe(model.config, model.storage, self._step.cache.dtype, self._device, folder, model.shard)

    def _build_now(self) -> Path:
        find_compiler()
        with self._timed(), activity("Compiling the step with AOTInductor (once for this architecture)"):
            self._count()
            return self._recipe().build()

    def _open(self, path: Path) -> None:
        load_kernels(self._cache_dir, activity)  # The package loader is part of that library.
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
            if device.type == "cuda" and mode != "default" and step.backend == "triton":
                run = GraphRunner(compiled, run, CudaRecorder(), step.cache.size.tables, device)
        self._run, self.mode = run, mode

    def _count(self) -> None:
        self.compilations += 1

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


@contextmanager
def _or_stay_eager() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The compilers' errors share no narrower class.
        warnings.warn(f"Staying in eager mode, because {error}", stacklevel=1)
