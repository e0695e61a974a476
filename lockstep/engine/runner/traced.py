"""The step under `torch.compile`."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.decorators import mark_unbacked
from torch._inductor import compile as compile_graph
from torch._inductor import list_mode_options

from lockstep.engine.runner.step import Step, StepFunction
from lockstep.kernels.old_torch import keep_fake_gpu_alive
from lockstep.models.inputs import FIELDS, Size

# A compiler would take sizes of 0 or 1, or equal ones, for constants.
EXAMPLE_SIZE = Size(tokens=7, logit_rows=5, state_rows=3, adapted=4)
# To decide on padding, Inductor would make a second copy of each matrix on the GPU and time products with it.
INDUCTOR_OPTIONS: dict[str, object] = {"shape_padding": False}


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` to compile. Dynamo keeps at most eight graphs for one code object, whoever owns them."""
    return FunctionType(function.__code__.replace(), function.__globals__, argdefs=function.__defaults__)


def compile_step(step: Step, mode: str, on_compile: Callable[[], None]) -> StepFunction:
    """The first call compiles one graph, which serves passes of every size."""
    keep_fake_gpu_alive()
    # Inductor would record a CUDA graph for every prompt length. `cuda_graphs` pads passes to a few sizes.
    options = list_mode_options(mode) | INDUCTOR_OPTIONS | {"triton.cudagraphs": False}

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        on_compile()
        return compile_graph(graph, inputs, options)

    compiled = torch.compile(with_own_code(Step.forward), backend=backend, fullgraph=True, dynamic=False)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        # Ordinary dynamic sizes would get graphs of their own at 0 and 1.
        for tensor, field in zip(inputs, FIELDS, strict=True):
            mark_unbacked(tensor, 0, shape_id=field.rows)
        return compiled(step, *inputs)

    return run
