"""Loads the C++ kernels for this CPU: those that a wheel brought, or else ones that are built on first use."""

import ctypes
import os
import shlex
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from lockstep.kernels.cpu.build import FLAGS, SOURCES, build_kernels, compiler_name, find_compiler, shipped_library
from lockstep.kernels.cpu.isas import ISAS, Isa, isas_of_this_architecture
from lockstep.kernels.formats import matrix, rounding  # noqa: F401  # These and the ops declare the operators.
from lockstep.kernels.library import library
from lockstep.kernels.ops import attention, convolution, divergence, linear, lookup, norm, resample, sample  # noqa: F401
from lockstep.support.checks import check_choice
from lockstep.support.errors import BuildError
from lockstep.support.store import Artifact, cache_folder, fingerprint

Announce = Callable[[str], AbstractContextManager[object]]

library.define("set_threads(int threads) -> ()")
# csrc/program.h describes a program, and `open_program` in csrc/torch/library.cpp the order of its constants.
library.define(
    "open_program(Tensor[] tensors, int[] integers, float[] numbers, int inputs, str[] ops, int[] operands,"
    " int[] outputs) -> int"
)
library.define("run_program(int program, Tensor[] inputs) -> Tensor[]")
library.define("close_program(int program) -> ()")

_lock = threading.Lock()
_loaded: str | None = None


def load_kernels(cache_dir: str | os.PathLike[str] | None = None, announce: Announce = nullcontext) -> None:
    """Make the `cpu` back end's operators callable, or raise `BuildError`. A build runs inside `announce`."""
    global _loaded
    with _lock:
        if _loaded is None:
            _loaded = _open(_find_or_build(allowed_isas(), cache_dir, announce))


def loaded_isa() -> str | None:
    """The instruction set of the kernels, once they are loaded. A process has only one."""
    return _loaded


def runnable_isas() -> list[Isa]:
    """Those that this CPU has, with the fastest first."""
    return [isa for isa in isas_of_this_architecture() if isa.runs_on(torch.cpu.get_capabilities())]


def allowed_isas() -> list[Isa]:
    """Those that this CPU has, or the one of them that LOCKSTEP_ISA names."""
    runnable = runnable_isas()
    if not (name := os.environ.get("LOCKSTEP_ISA")):
        return runnable
    check_choice("LOCKSTEP_ISA", name, tuple(ISAS))
    if ISAS[name] not in runnable:
        raise ValueError(f"LOCKSTEP_ISA is {name}, but this CPU has only {', '.join(isa.name for isa in runnable)}")
    return [ISAS[name]]


def extra_flags() -> list[str]:
    return shlex.split(os.environ.get("LOCKSTEP_CXXFLAGS", ""))


def open_library(path: Path, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path), mode)
    except OSError as error:  # Such as a cache on a file system that forbids running code.
        raise BuildError(f"compiled code could not be loaded: {error}") from error


def _find_or_build(isas: list[Isa], cache_dir: str | os.PathLike[str] | None, announce: Announce) -> Path:
    isa, flags = isas[0], extra_flags()
    shipped = [path for path in map(shipped_library, isas) if path.exists()]  # An old compiler may have left one out.
    if shipped and not flags:
        return shipped[0]
    sources = [*SOURCES.rglob("*.cpp"), *SOURCES.rglob("*.h")]
    key = fingerprint(sources, compiler_name(), FLAGS, isa.flags, flags)
    artifact = Artifact(cache_folder(cache_dir), f"kernels-{key}", ".so")
    if path := artifact.find():
        return path
    find_compiler()
    with announce("Building the C++ kernels for this CPU (once)"):
        return artifact.find_or_build(lambda target: build_kernels(isa, target, flags))


def _open(path: Path) -> str:
    kernels = open_library(path, ctypes.RTLD_GLOBAL)  # Global, so that compiled steps can link to the kernels.
    kernels.lockstep_open.restype = kernels.lockstep_instruction_set.restype = ctypes.c_char_p
    if failure := kernels.lockstep_open(ctypes.c_void_p(ctypes.CDLL(torch._C.__file__)._handle)):
        raise BuildError(f"the C++ kernels could not be loaded: {failure.decode()}")
    return kernels.lockstep_instruction_set().decode()
