"""Builds the C++ kernels for this CPU on first use, and loads them."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

# These declare the operators that the library implements.
from lockstep.kernels.ops import attention, convolution, linear, lookup, norm, sample  # noqa: F401
from lockstep.support.errors import BuildError
from lockstep.support.store import Artifact, cache_folder, fingerprint

SOURCES = Path(__file__).with_name("csrc")
# Left to itself a compiler fuses multiplies and adds differently in each tile shape, which changes the bits.
FLAGS = (
    "-std=c++20",
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fPIC",
    "-fvisibility=hidden",
    "-pthread",
)

_lock = threading.Lock()
_loaded = False


def load_kernels(
    cache_dir: str | os.PathLike[str] | None = None,
    announce: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Make the `cpu` back end's operators callable, or raise `BuildError`. A build runs inside `announce`."""
    global _loaded
    with _lock:
        if _loaded:
            return
        artifact = Artifact(cache_folder(cache_dir), f"kernels-{fingerprint(SOURCES.iterdir(), _flags())}", ".so")
        if not (path := artifact.find()):
            find_compiler()
            with announce("Building the C++ kernels for this CPU (once)"):
                path = artifact.find_or_build(_build)
        try:
            # Global, so that compiled steps can link to the kernels. Nothing else in the library is visible.
            ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
        except OSError as error:  # Such as a cache on a file system that forbids running code.
            raise BuildError(f"the C++ kernels could not be loaded: {error}") from error
        _loaded = True


def is_loaded() -> bool:
    return _loaded


def find_compiler() -> str:
    """The compiler that Inductor uses too."""
    name = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    if sys.platform == "win32":
        raise BuildError("the C++ kernels do not build on Windows")
    if not (compiler := shutil.which(name)):
        raise BuildError(f"no C++ compiler was found: install {name}, or set CXX")
    return compiler


def _flags() -> list[str]:
    """Later flags win, so LOCKSTEP_CXXFLAGS can choose another instruction set or add a sanitizer."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    return [*FLAGS, native, *shlex.split(os.environ.get("LOCKSTEP_CXXFLAGS", ""))]


def _build(target: Path) -> None:
    torch_folder = Path(torch.__file__).parent
    compiler = [find_compiler(), *_flags()]
    # The bindings are mostly PyTorch's headers, and take a third less time at -O1.
    bindings = [
        "-O1",
        f"-I{torch_folder / 'include'}",
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
    ]

    def compile_source(source: Path) -> str:
        output = str(target.with_name(f"{source.stem}.o"))
        _run([*compiler, *(bindings if source.name == "ops.cpp" else []), "-c", str(source), "-o", output])
        return output

    slowest_first = sorted(SOURCES.glob("*.cpp"), key=lambda source: source.name != "ops.cpp")
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        objects = list(pool.map(compile_source, slowest_first))
    libraries = [f"-L{torch_folder / 'lib'}", "-ltorch_cpu", "-lc10"]
    _run([*compiler, "-shared", *objects, *libraries, "-o", str(target)])


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if result.returncode:
        lines = result.stderr.splitlines()
        cause = next((line for line in lines if "error" in line.lower()), f"exit status {result.returncode}")
        error = BuildError(f"{command[0]} could not build the C++ kernels: {cause}")
        error.add_note(result.stderr[-4000:])
        raise error
