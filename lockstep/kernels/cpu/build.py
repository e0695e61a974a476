"""Compiles C++. Building a wheel imports this, so it does not use PyTorch."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lockstep.kernels.cpu.isas import GENERIC, Isa
from lockstep.support.errors import BuildError

SOURCES = Path(__file__).with_name("csrc")
FLAGS = ("-std=c++20", "-O2", "-fno-math-errno", "-fPIC", "-fvisibility=hidden", "-pthread")
# Left to itself a compiler fuses multiplies and adds differently in each tile shape, which changes the bits.
_NO_FUSING = "-ffp-contract=off"


def shipped_library(isa: Isa, folder: Path = SOURCES.parent) -> Path:
    """Where a wheel has the kernels for `isa`, given the folder of this module. A checkout has none."""
    return folder / "lib" / f"kernels-{isa.name}.so"


def build_kernels(isa: Isa, target: Path, flags: Sequence[str] = ()) -> None:
    """`flags` can add a sanitizer, for example. If they name a target of their own, that replaces the one of `isa`."""
    has_target = isa is not GENERIC and any(flag.startswith(("-march=", "-mcpu=")) for flag in flags)
    flags = flags if has_target else [*isa.flags, *flags]
    build("the C++ kernels", list(SOURCES.rglob("*.cpp")), target, flags, ["-shared", "-ldl"])


def build(
    what: str, sources: Sequence[Path], target: Path, flags: Sequence[str], linking: Sequence[str],
    compiler: str | None = None,
) -> None:  # fmt: skip
    """Compile `sources` side by side and link them, or raise a `BuildError` that names `what`."""
    command = [compiler or find_compiler(), *FLAGS, *flags, _NO_FUSING]
    with (
        tempfile.TemporaryDirectory(dir=target.parent) as folder,
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
    ):

        def compile_source(source: Path) -> str:
            output = os.path.join(folder, f"{source.stem}.o")
            _run(what, [*command, "-c", str(source), "-o", output])
            return output

        _run(what, [*command, *pool.map(compile_source, sorted(sources)), *linking, "-o", str(target)])


def compiler_name() -> str:
    return os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")


def find_compiler() -> str:
    """The compiler that Inductor uses too."""
    if sys.platform == "win32":
        raise BuildError("the C++ kernels do not build on Windows")
    if not (compiler := shutil.which(compiler_name())):
        raise BuildError(f"no C++ compiler was found: install {compiler_name()}, or set CXX")
    return compiler


def _run(what: str, command: list[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as failure:
        raise BuildError(f"{command[0]} could not be run: {failure}") from failure
    if result.returncode:
        lines = result.stderr.splitlines()
        cause = next((line for line in lines if "error" in line.lower()), f"exit status {result.returncode}")
        error = BuildError(f"{command[0]} could not build {what}: {cause}")
        error.add_note(result.stderr[-4000:])
        raise error
