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

from lockstep.kernels.ops import declare, library

# Under TRITON_INTERPRET=1, kernels run on CPU tensors through NumPy. That costs by the program, not by the
# element, so launchers then choose fewer and larger tiles.
INTERPRETED: bool = triton.knobs.runtime.interpret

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

        if INTERPRETED:
            declare(name + arguments)(shapes)
            library.impl(name, interpret, "CompositeExplicitAutograd")
        else:
            torch.library.triton_op(f"lockstep::{name}", launch, mutates_args=mutates)
        return launch

    return register


def divide_up(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def power_of_two(size: int) -> int:
    """The smallest one that is at least `size`."""
    return 1 << (size - 1).bit_length()
