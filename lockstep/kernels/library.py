"""Declares the `torch.ops.lockstep` operators that the back ends implement."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch

from lockstep.kernels.old_torch import shorten_op_descriptions

Backend = Literal["reference", "cpu", "triton"]
_Function = TypeVar("_Function", bound=Callable[..., object])

# `torch.library.custom_op` would import Dynamo, which costs seconds and is not needed to run a built step.
library = torch.library.Library("lockstep", "FRAGMENT")
_REFUSALS = {"ValueError": ValueError, "TypeError": TypeError}


def call(op: Callable[..., Any], *arguments: object) -> Any:
    """Call an operator that may be in C++, and raise the right type of error if it refuses its arguments.

    PyTorch's stable interface carries only the message of an error, so `refuse` in csrc/tensor.h names the type in it.
    """
    try:
        return op(*arguments)
    except (RuntimeError, ValueError) as error:
        name, _, message = str(error).partition(": ")
        if name in _REFUSALS:
            raise _REFUSALS[name](message) from None
        raise


def declare(schema: str) -> Callable[[_Function], _Function]:
    """Define an operator. The decorated function gives the shapes of its outputs, for tracing."""

    def register(shapes: _Function) -> _Function:
        name = library.define(schema, tags=(torch.Tag.needs_contiguous_strides,))

        def on_meta(*arguments: object) -> object:
            # One meta tensor among real ones is dispatched here too, and would give uninitialised memory.
            if any(isinstance(argument, torch.Tensor) and not argument.is_meta for argument in arguments):
                raise ValueError(f"the tensors of {name} must all be on one device")
            shorten_op_descriptions()  # Here, since a caller's own `torch.compile` needs it too.
            return shapes(*arguments)

        library.impl(name, on_meta, "Meta")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # There are no gradients to record.
        return shapes

    return register
