"""Builds the C++ kernels into a wheel, once for each instruction set. The rest of the build is in pyproject.toml."""

import os
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# An empty package stands in for lockstep/__init__.py, which imports PyTorch.
sys.modules["lockstep"] = package = ModuleType("lockstep")
package.__path__ = [str(Path(__file__).resolve().with_name("lockstep"))]


class BuildKernels(build_ext):
    def run(self) -> None:
        from lockstep.kernels.cpu.build import build_kernels, shipped_library
        from lockstep.kernels.cpu.isas import isas_of_this_architecture
        from lockstep.support.errors import BuildError

        if self.editable_mode or self.inplace:  # A checkout builds its kernels on first use, and after each change.
            return
        folder = Path(self.build_lib, "lockstep", "kernels", "cpu")
        for isa in isas_of_this_architecture():
            target = shipped_library(isa, folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # It may be left from a build of other sources.
            try:
                build_kernels(isa, target)
            except BuildError as error:
                if os.environ.get("CIBUILDWHEEL"):  # A wheel for publishing has to be whole.
                    raise
                self.warn(f"the {isa.name} kernels are left out, because {error}")


class AnyPythonWheel(bdist_wheel):
    """The kernels are plain shared libraries, so a wheel depends on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(distclass=NativeDistribution, ext_modules=[], cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel})
