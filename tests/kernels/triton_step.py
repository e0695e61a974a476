"""A two-layer step of Triton ops, for the tests of tracing.

Run as a program, it traces the real kernels as it would on a GPU, up to the code that Inductor writes, and
prints what it found as JSON. Nothing is launched.
"""

import contextlib
import json
import re
from typing import NamedTuple
from unittest import mock

import torch

from lockstep.kernels.ops.attention import Heads, attention
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.sample import sample


class Weights(NamedTuple):
    """As much of a `Matrix` as `linear` needs, from a step's inputs."""

    data: torch.Tensor
    scales: torch.Tensor
    steps: torch.Tensor | None
    format: str
    columns: int = 64
    backend: str = "triton"
    invariant: bool = True


class Step(torch.nn.Module):
    def forward(self, x, places, settings, counters, keys, values, tables, codes, scales, steps):
        """The same bytes serve as two formats: one with a table, and one with steps and floors."""
        for layer in range(2):
            qkv = linear(x, Weights(codes[:128], scales[:128], None, "iq4_nl"))
            x = attention(qkv, keys, values, tables, layer, places, Heads(4, 16, 0.25), backend="triton")
        logits = linear(x, Weights(codes, scales, steps, "q4_k"))
        return tuple(sample(logits, settings, counters, backend="triton"))


def step_inputs(tokens, device="cpu"):
    """Fresh copies of the same inputs. The first four have one row per token."""
    generator, index = torch.Generator().manual_seed(tokens), torch.arange(tokens)
    inputs = (
        torch.randn(tokens, 64, generator=generator),
        torch.stack([index * 0, index, index + 1], dim=1),
        torch.tensor([0.8, 0.9, 0.0]).repeat(tokens, 1),
        torch.stack([index * 0 + 20, index, index], dim=1),
        torch.zeros(2, 2, 48, 16, 16),
        torch.zeros(2, 2, 48, 16, 16),
        torch.arange(48, dtype=torch.int32).view(16, 3).T.contiguous(),
        torch.randint(256, (1100, 32), dtype=torch.uint8, generator=generator),
        torch.full((1100, 2), 0.002, dtype=torch.float16),
        torch.randint(-8, 8, (1100, 4), dtype=torch.int8, generator=generator),
    )
    return tuple(tensor.to(device) for tensor in inputs)


def dynamic(inputs):
    for tensor in inputs[:4]:
        torch._dynamo.mark_dynamic(tensor, 0)
    return inputs


def export_step(device="cpu"):
    tokens = {0: torch.export.Dim("tokens", min=1)}
    return torch.export.export(Step(), step_inputs(5, device), dynamic_shapes=(tokens,) * 4 + (None,) * 6)


class Written(BaseException):
    """Stops Inductor before it loads its code, which only a GPU could."""


def translate_each_kernel_once():
    """To see what a launch writes, PyTorch translates its kernel anew in each pass over a graph."""
    from torch._higher_order_ops import triton_kernel_wrap
    from triton.compiler import code_generator

    generate, translate, translated = triton_kernel_wrap.generate_ttir, code_generator.ast_to_ttir, {}

    def remembered(kernel, source, *, context, **options):
        if (key := source.hash()) not in translated:  # A module lasts only as long as its context.
            translated[key] = translate(kernel, source, context=context, **options), context
        return translated[key][0]

    triton_kernel_wrap.generate_ttir = mock.patch.object(code_generator, "ast_to_ttir", remembered)(generate)


@contextlib.contextmanager
def inspecting_instead_of_loading(inspect):
    from triton.compiler.compiler import make_backend
    from triton.runtime import driver

    backend = make_backend(driver.active.get_current_target())
    with (
        mock.patch("torch._inductor.graph.GraphLowering.compile_to_module", inspect),
        # The tensors are on the CPU, for which PyTorch 2.14 looks for a Triton back end.
        mock.patch("triton.compiler.compiler.make_backend", return_value=backend),
        mock.patch("torch._dynamo.device_interface.CpuInterface.raise_if_triton_unavailable"),
        contextlib.suppress(Written),
    ):
        yield


def trace_without_a_gpu():
    from bench.triton_resources import TARGETS, AbsentGPU  # It turns the interpreter off, so it comes first.

    # isort: split
    import triton

    found = {}

    def inspect(graph):
        call = graph.codegen()[0].value.partition("def call(")[2]
        found["launches"] = re.findall(r"_?([a-z]+)_\d+\.run\(", call)
        found["generated"] = re.findall(r"cpp_fused_(\w+)_\d+\(", call)
        guards = [guard.expr for guard in graph.sizevars.shape_env.guards]
        found["recompiles_at"] = [
            tokens
            for tokens in (2, 3, 4, 16, 17, 64, 256, 257, 513, 8192)
            if not all(guard.subs(dict.fromkeys(guard.free_symbols, tokens)) for guard in guards)
        ]
        raise Written

    triton.runtime.driver.set_active(AbsentGPU(TARGETS["sm_90"]))
    translate_each_kernel_once()
    with inspecting_instead_of_loading(inspect):
        torch.compile(Step(), fullgraph=True)(*dynamic(step_inputs(5)))
    found["exported_from"] = [int(limits.lower) for limits in export_step().range_constraints.values()]
    ops = torch.ops.lockstep
    found["schemas"] = [str(op.default._schema) for op in (ops.triton_sample, ops.triton_attention)]
    return found


if __name__ == "__main__":
    print(json.dumps(trace_without_a_gpu()))
