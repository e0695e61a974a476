"""The program that builds a package. It reads a pickled `Recipe` and its `Artifact` from standard input."""

import pickle
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package
from torch._subclasses import FakeTensorMode
from torch.export import Dim

from lockstep.engine.runner.graph import Step
from lockstep.engine.runner.inputs import Buffers, Size
from lockstep.engine.runner.package import Recipe
from lockstep.engine.runner.traced import INDUCTOR_OPTIONS, SIZE_OF_INPUT
from lockstep.kernels.backends import resolve_backend
from lockstep.kernels.ops.attention import BLOCK
from lockstep.models.cache import KVCache
from lockstep.models.decoder import TransformerDecoder
from lockstep.models.sharding.shard import apply_shard

_SHIMMED = ("attention", "embed", "linear", "norm", "rotation", "sample", "select")
_C_TYPES = {
    "Tensor": "AtenTensorHandle",
    "Optional[Tensor]": "AtenTensorHandle*",
    "int": "int64_t",
    "float": "double",
    "bool": "int32_t",
}


class _WeightsAsInputs(nn.Module):
    """As constants, small tensors would be baked into the package and wrong shapes accepted."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._steps = [step]  # In a list, where export does not look for state.
        self._names = [name for name, _ in step.named_buffers()]

    def forward(self, buffers: list[Tensor], inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.func.functional_call(self._steps[0], dict(zip(self._names, buffers, strict=True)), tuple(inputs))


def export(recipe: Recipe, target: Path) -> None:
    if recipe.storage.backend == "triton":
        resolve_backend("triton", recipe.device, None)
    model = TransformerDecoder(recipe.config, recipe.storage)
    if recipe.shard:
        apply_shard(model, recipe.shard)
    # Sizes of 0 or 1, or equal ones, would be taken for constants.
    cache = torch.empty(KVCache.shape(recipe.config, 2, 3 * BLOCK), dtype=recipe.cache_dtype, device="meta")
    step = Step(model, KVCache(cache, cache.clone()), recipe.shard)
    size = Size(tokens=7, wanted=5, inspected=3)
    inputs = Buffers(size, torch.device("cpu")).tensors

    buffers, cache_sizes = list(step.buffers()), {1: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    sizes = {name: Dim(name, min=0) for name in Size._fields}
    shapes = (
        [cache_sizes if buffer is step.keys or buffer is step.values else None for buffer in buffers],
        [{0: sizes[name]} for name in SIZE_OF_INPUT],
    )
    with FakeTensorMode():  # The engine that waits for this package holds the weights, and a copy may not fit.
        arguments = tuple(
            [torch.empty(tensor.shape, dtype=tensor.dtype, device=recipe.device) for tensor in tensors]
            for tensors in (buffers, inputs)
        )
    program = torch.export.export(_WeightsAsInputs(step), arguments, dynamic_shapes=shapes)
    options = INDUCTOR_OPTIONS | {"size_asserts": False, "alignment_asserts": False}
    if recipe.storage.backend == "cpu":
        ops = (getattr(torch.ops.lockstep, f"cpu_{name}").default for name in _SHIMMED)
        options["aot_inductor.custom_ops_to_c_shims"] = {op: [_declaration(op)] for op in ops}
    aoti_compile_and_package(program, package_path=str(target), inductor_configs=options)


def _declaration(op: torch._ops.OpOverload) -> str:
    """Of the op's C entry point in csrc/ops.cpp."""
    schema = op._schema
    parameters = [_C_TYPES[str(argument.type)] for argument in schema.arguments]
    parameters += ["AtenTensorHandle*"] * len(schema.returns)
    return f"AOTITorchError aoti_torch_cpu_{schema.name.split('::')[1]}({', '.join(parameters)})"


def main() -> None:
    recipe, artifact = pickle.load(sys.stdin.buffer)
    artifact.find_or_build(lambda target: export(recipe, target))


if __name__ == "__main__":
    main()
