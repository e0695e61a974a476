"""The step as an AOTInductor package, kept on disk. It holds no weights, so fine-tunes share it."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock, Thread

import torch
from torch import Tensor

import lockstep
from lockstep.engine.runner.step import PLAIN_OUTPUTS, Step
from lockstep.models.config import DecoderConfig
from lockstep.models.inputs import StepInputs
from lockstep.models.layers.builder import Storage
from lockstep.models.sharding.shard import WHOLE, Shard
from lockstep.support.errors import BuildError
from lockstep.support.store import Artifact, fingerprint, is_temporary

_ROOT = Path(lockstep.__file__).parent
_TRACED_SOURCES = ("support/sizes.py", "kernels/**/*.py", "models/**/*.py", "engine/runner/**/*.py")
_one_background_build = Lock()


def traced_sources() -> list[Path]:
    return [path for pattern in _TRACED_SOURCES for path in _ROOT.glob(pattern)]


@dataclass(frozen=True)
class Recipe:
    """All that a package depends on. The sizes of the cache and of the batch are not part of it."""

    config: DecoderConfig
    storage: Storage
    cache_dtype: torch.dtype
    device: torch.device
    folder: Path
    shard: Shard = WHOLE

    def artifact(self) -> Artifact:
        gpu = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None
        key = fingerprint(
            traced_sources(),
            replace(self.config, max_positions=0),
            self.storage,
            self.cache_dtype,
            self.device,
            gpu,
            self.shard,
        )
        return Artifact(self.folder, f"step-{key}", ".pt2")

    def build(self, *, background: bool = False) -> Path:
        """Build in a subprocess, since exporting changes state that other threads can see.

        A `background` build has a low priority, and outlives this process unless its folder does not.
        """
        # The child must find this copy of the package, however it was put on the path.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(_ROOT.parent), *filter(None, sys.path)])}
        command = [sys.executable, "-P", "-m", "lockstep.engine.runner.export"]
        artifact = self.artifact()  # Named once, in case the sources are upgraded during the build.
        with tempfile.TemporaryFile() as log:
            with subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment,
                process_group=0 if background else None,
            ) as child:  # fmt: skip
                if background:
                    with suppress(OSError):
                        os.setpriority(os.PRIO_PROCESS, child.pid, 19)
                    if is_temporary(self.folder):
                        atexit.register(_kill_with_its_compilers, child)
                child.communicate(pickle.dumps((self, artifact)))
            if path := artifact.find():
                return path
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines()
        error = BuildError(
            f"the step could not be compiled: {lines[-1] if lines else f'exit status {child.returncode}'}"
        )
        error.add_note("\n".join(lines[-40:]))
        raise error

    def build_in_background(self) -> Future[Path]:
        """Queue a build. A process runs one at a time. Cancelling the future drops a build that has not begun."""
        built: Future[Path] = Future()

        def build() -> None:
            with _one_background_build:
                if built.set_running_or_notify_cancel():
                    try:
                        built.set_result(self.artifact().find() or self.build(background=True))
                    except Exception as error:
                        built.set_exception(error)

        Thread(target=build, name="lockstep-build", daemon=True).start()
        return built


class PackagedStep:
    """A package bound to one step's weights and cache. It sees updates to them, and checks no input."""

    def __init__(self, path: Path, step: Step) -> None:
        self._number = torch.ops.lockstep.open_package(str(path), list(step.buffers()))
        self._run = torch.ops.lockstep.run_package.default
        weakref.finalize(self, _close, self._number, os.getpid())

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._run(self._number, inputs, sys.maxsize if StepInputs(*inputs).state_rows.numel() else PLAIN_OUTPUTS)


def _kill_with_its_compilers(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def _close(number: int, owner: int) -> None:
    if os.getpid() == owner:  # Closing deletes unpacked files, which a forked child does not own.
        torch.ops.lockstep.close_package(number)
