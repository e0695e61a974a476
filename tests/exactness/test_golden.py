"""One result on every CPU: from a checkout, from a wheel, from another compiler and from Arm's kernels."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from lockstep.kernels.cpu.build import SOURCES, build
from lockstep.kernels.cpu.isas import ARM, isas_of_this_architecture
from lockstep.kernels.cpu.loading import runnable_isas
from tests.exactness import golden

ROOT = Path(__file__).parents[2]
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
# These make PyTorch and the C library take the paths that they would take on an old processor.
OLD_PROCESSOR = {"ATEN_CPU_CAPABILITY": "default", "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-AVX512F"}


def python(*arguments, cwd=ROOT, **variables):
    own = {name: value for name, value in os.environ.items() if name not in ("LOCKSTEP_ISA", "LOCKSTEP_CXXFLAGS")}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=own | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")


@pytest.mark.parametrize("options", [{"compile": "eager", "threads": 1}, {"threads": 3, "prefill_chunk": 50}], ids=str)
@pytest.mark.parametrize("case", golden.CASES)
def test_this_checkout(case, options):
    assert golden.compute(case, **options)[0] == json.loads(golden.GOLDEN.read_bytes())[case]


@pytest.mark.builds
def test_another_compiler():
    require("clang++")
    assert python(golden.__file__, CXX="clang++").stdout.split() == [runnable_isas()[0].name, "replay"]


@pytest.mark.builds
@pytest.mark.parametrize("isa", ARM, ids=lambda isa: isa.name)
def test_arm_under_emulation(isa, tmp_path):
    require(CROSS_COMPILER, EMULATOR)
    sources, server = [*SOURCES.glob("*.cpp"), Path(__file__).with_name("op_server.cpp")], tmp_path / "server"
    build("the server", sources, server, [*isa.flags, f"-I{SOURCES}"], ["-static"], CROSS_COMPILER)
    processor = {"neon": "cortex-a53", "neon-dotprod": "cortex-a76"}[isa.name]  # Neither has much more than it must.
    printed = python("-m", "tests.exactness.emulated", EMULATOR, "-cpu", processor, server).stdout
    assert printed.split() == [isa.name, "eager"]


class Installed:
    """A wheel that is built from a copy of the sources, and run far from them with no compiler and an empty cache."""

    def __init__(self, folder, **variables):
        self.folder, source = folder, folder / "source"
        shutil.copytree(ROOT / "lockstep", source / "lockstep")
        for name in "pyproject.toml", "setup.py", "README.md", "LICENSE":
            shutil.copy(ROOT / name, source)
        python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source, **variables)
        shutil.rmtree(source)
        [self.wheel] = folder.glob("*.whl")
        python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder / "site", self.wheel)

    def libraries(self):
        return {Path(name).stem for name in zipfile.ZipFile(self.wheel).namelist() if name.endswith(".so")}

    def python(self, *arguments, **variables):
        own = {"PYTHONPATH": self.folder / "site", "LOCKSTEP_CACHE_DIR": self.folder / "cache", "PATH": self.folder}
        return python(*arguments, cwd=self.folder, CXX="", **own | variables)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("wheel"))


def on_the_wheel(test):
    """One worker runs all of these, so that the wheel is built once."""
    return pytest.mark.builds(pytest.mark.xdist_group("wheel")(test))


@on_the_wheel
def test_a_wheel_has_every_instruction_set_and_suits_any_python(installed):
    assert installed.libraries() == {f"kernels-{isa.name}" for isa in isas_of_this_architecture()}
    *_, interpreter, abi, platform = installed.wheel.stem.split("-")
    assert (interpreter, abi) == ("py3", "none") and platform != "any"


@on_the_wheel
def test_a_wheel_has_the_sources_that_it_may_have_to_build(installed):
    sources = {
        path.relative_to(ROOT).as_posix() for kind in ("cpp", "h") for path in ROOT.glob(f"lockstep/**/*.{kind}")
    }
    assert sources and sources <= set(zipfile.ZipFile(installed.wheel).namelist())


@on_the_wheel
@pytest.mark.parametrize("isa", isas_of_this_architecture(), ids=lambda isa: isa.name)
@pytest.mark.parametrize(
    "flags", [pytest.param([], id="tiny"), pytest.param(["--real"], id="real", marks=pytest.mark.hub)]
)
def test_a_wheel_on_each_instruction_set(installed, isa, flags):
    if isa not in runnable_isas():
        pytest.skip(f"this CPU has no {isa.name}")
    variables = {} if isa == runnable_isas()[0] else {"LOCKSTEP_ISA": isa.name}
    done = installed.python(golden.__file__, *flags, **variables, **OLD_PROCESSOR if isa.name == "generic" else {})
    assert done.stdout.split() == [isa.name, "replay"]
    assert not (installed.folder / "cache").exists()


def test_without_a_compiler_an_install_succeeds_and_warns_at_load(tiny, tmp_path):
    installed = Installed(tmp_path, CXX="absent++")
    assert installed.libraries() == set()
    script = (
        "import sys, lockstep; print(*map(lockstep.Engine.load(sys.argv[1], device='cpu').stats().get, sys.argv[2:]))"
    )
    done = installed.python("-c", script, tiny().folder, "backend", "isa")
    assert done.stdout.split() == ["reference", "None"]
    assert "reference back end, because no C++ compiler was found" in done.stderr
