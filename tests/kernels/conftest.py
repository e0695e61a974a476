from contextlib import contextmanager

import pytest
import torch

from lockstep.kernels.cpu.loading import load_kernels


@pytest.fixture(scope="session")
def kernels():
    load_kernels()
    torch.ops.lockstep.set_threads(1)


@pytest.fixture
def threads(kernels):
    """`with threads(3):` runs the C++ kernels on that many."""

    @contextmanager
    def use(count):
        torch.ops.lockstep.set_threads(count)
        try:
            yield
        finally:
            torch.ops.lockstep.set_threads(1)

    return use
