"""The step as an AOTInductor package, kept on disk. It holds no weights, so fine-tunes share it."""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock

import torch
from torch import Tensor

import lockstep
from lockstep.engine.runner.step import PLAIN_OUTPUTS, Step
from lockstep.kernels.cpu.build import SOURCES, build, compiler_name
from lockstep.kernels.cpu.loading import extra_flags, open_library
from lockstep.models.config import DecoderConfig
from lockstep.models.inputs import StepInputs
from lockstep.models.layers.builder import Storage
from lockstep.models.sharding.shard import WHOLE, Shard
from lockstep.support.errors import BuildError
from lockstep.support.progress import activity
from lockstep.support.store import Artifact, fingerprint

_ROOT = Path(lockstep.__file__).parent
_TRACED_SOURCES = (
    "support/exact.py", "support/memory.py", "support/sizes.py", "kernels/**/*.py", "models/**/*.py",
    "engine/runner/**/*.py",
)  # fmt: skip
_RUNNER = Path(__file__).with_suffix(".cpp")
_RUNNER_HEADERS = (SOURCES / "registry.h", SOURCES / "tensor.h")
_loading_runner = Lock()


def traced_sources() -> list[Path]:
    return [path for pattern in _TRACED_SOURCES for path in _ROOT.glob(pattern)]


@dataclass(frozen=True)
class Recipe:
    """All that a package depends on. The sizes of the cache and of the batch are not part of it, nor is max_loras."""

    config: DecoderConfig
    storage: Storage
    cache_dtype: torch.dtype
    device: torch.device
    folder: Path
    shard: Shard = WHOLE
    max_lora_rank: int = 0  # It is 0 for a step that takes no adapters.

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
            self.max_lora_rank,
        )
        return Artifact(self.folder, f"step-{key}", ".pt2")

    def build(self) -> Path:
        """Build in a subprocess, since exporting changes state that other threads can see."""
        # The child must find this copy of the package, however it was put on the path.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(_ROOT.parent), *filter(None, sys.path)])}
        command = [sys.executable, "-P", "-m", "lockstep.engine.runner.export"]
        artifact = self.artifact()  # Named once, in case the sources are upgraded during the build.
        request = pickle.dumps((self, artifact))
        with tempfile.TemporaryFile() as log:
            child = subprocess.run(command, input=request, stdout=log, stderr=log, env=environment)
            if path := artifact.find():
                return path
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines()
        error = BuildError(
            f"the step could not be compiled: {lines[-1] if lines else f'exit status {child.returncode}'}"
        )
        error.add_note("\n".join(lines[-40:]))
        raise error


def load_package_runner(folder: Path) -> None:
    """Build package.cpp into `folder` unless it is there, and make its operators callable."""
    flags, torch_folder = extra_flags(), Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
    compiling = ["-O1", f"-I{torch_folder / 'include'}", abi, *flags]  # It is mostly PyTorch's headers.
    linking = ["-shared", f"-L{torch_folder / 'lib'}", "-ltorch_cpu", "-lc10"]

    def build_runner(target: Path) -> None:
        with activity("Building the runner of compiled steps (once)"):
            build("the runner of compiled steps", [_RUNNER], target, compiling, linking)

    with _loading_runner:
        if not hasattr(torch.ops.lockstep, "open_package"):
            key = fingerprint([_RUNNER, *_RUNNER_HEADERS], compiler_name(), flags)
            open_library(Artifact(folder, f"runner-{key}", ".so").find_or_build(build_runner))


class PackagedStep:
    """A package bound to one step's weights and cache. It sees updates to them, and checks no input."""

    def __init__(self, path: Path, step: Step) -> None:
        self._number = torch.ops.lockstep.open_package(str(path), list(step.buffers()))
        self._run = torch.ops.lockstep.run_package.default
        weakref.finalize(self, _close, self._number, os.getpid())

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._run(self._number, inputs, sys.maxsize if StepInputs(*inputs).state_rows.numel() else PLAIN_OUTPUTS)


def _close(number: int, owner: int) -> None:
    if os.getpid() == owner:  # Closing deletes unpacked files, which a forked child does not own.
        torch.ops.lockstep.close_package(number)
