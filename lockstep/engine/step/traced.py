"""The step under `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.decorators import mark_unbacked
from torch._inductor import compile as compile_graph
from torch._inductor import list_mode_options

from lockstep.engine.step.graph import Step, StepFunction

# Which inputs share a first dimension.
SIZE_OF_INPUT = ("tokens", "tokens", "tokens", "tokens", "wanted", "inspected", "wanted", "wanted")


def compile_step(step: Step, mode: str, on_compile: Callable[[], None], *, any_size: bool) -> StepFunction:
    """Compiles at the first call: one graph for `any_size`, or else one for each size."""
    # Inductor would record a CUDA graph for every prompt length. `replay` records them for decoding alone.
    options = list_mode_options(mode) | {"triton.cudagraphs": False}

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        on_compile()
        return compile_graph(graph, inputs, options)

    compiled = torch.compile(  # type: ignore[call-overload]  # Its overloads lack the last two arguments.
        step.forward,
        backend=backend,
        fullgraph=True,
        dynamic=False,
        isolate_recompiles=True,
        recompile_limit=32,
    )
    if not any_size:
        return compiled

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        # Ordinary dynamic sizes would get graphs of their own at 0 and 1.
        for tensor, size in zip(inputs, SIZE_OF_INPUT, strict=True):
            mark_unbacked(tensor, 0, shape_id=size)
        return compiled(*inputs)

    return run
