"""Turns a function that launches Triton kernels into an operator.

Such a function is traced with a symbolic token count. It may compute with that count but never branch on it,
except through `statically_known_true`, which adds no guard. A launch with an empty grid does nothing.

In kernels, a scalar condition meets a tile only in `tl.where`: the interpreter breaks on other broadcasts.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy
import torch
import triton
from torch._library.triton import is_wrap_triton_enabled, set_wrap_triton_enabled

from lockstep.kernels.library import declare, library
from lockstep.kernels.old_torch import shorten_op_descriptions

# Under TRITON_INTERPRET=1, kernels run on CPU tensors through NumPy. That costs by the program, not by the
# element, so launchers then choose fewer and larger tiles.
INTERPRETED: bool = triton.knobs.runtime.interpret

# PyTorch 2.11 refuses to wrap an interpreted kernel. Its caches find an op's kernels by this very name.
wrap_triton: Callable[[Any], Any] = (lambda kernel: kernel) if INTERPRETED else torch.library.wrap_triton

_Function = TypeVar("_Function", bound=Callable[..., object])
_interpreter = threading.Lock()  # It keeps the running program's id in a global.


def operator(
    name: str, arguments: str, shapes: Callable[..., object], mutates: tuple[str, ...] = ()
) -> Callable[[_Function], _Function]:
    """Register `lockstep::name`. The compiler sees its kernels, or one opaque op if they are interpreted."""

    def register(launch: _Function) -> _Function:
        def interpret(*values: Any) -> object:
            with _interpreter, numpy.errstate(all="ignore"):  # The kernels count on infinities and NaN.
                return launch(*values)

        def launch_on_own_gpu(first: torch.Tensor, *rest: Any) -> object:
            """Triton launches on the thread's current GPU, wherever the tensors are."""
            with torch.cuda.device(first.device), set_wrap_triton_enabled(False):
                return launch(first, *rest)

        if INTERPRETED:
            declare(name + arguments)(shapes)
            library.impl(name, interpret, "CompositeExplicitAutograd")
        else:
            shorten_op_descriptions()
            op: Any = torch.library.triton_op(f"lockstep::{name}", launch, mutates_args=mutates)
            op.register_kernel("cuda", launch_on_own_gpu)
        return launch

    return register


def contiguous(*tensors: torch.Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def target_architecture() -> int | str:
    """Such as 90 or "gfx942". The interpreter takes an H100's tiles."""
    return 90 if INTERPRETED else triton.runtime.driver.active.get_current_target().arch


def targets_nvidia() -> bool:
    """Whether kernels may hold PTX."""
    return not INTERPRETED and triton.runtime.driver.active.get_current_target().backend == "cuda"


def targets_amd() -> bool:
    return not (INTERPRETED or targets_nvidia())


def all_registers(warps: int) -> dict[str, int]:
    """A launch option that stops NVIDIA's assembler from spilling a few bytes to make room for one more program.

    `torch.compile` cannot pass it on.
    """
    return {"maxnreg": min(255, 2048 // warps)} if targets_nvidia() and not is_wrap_triton_enabled() else {}


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
