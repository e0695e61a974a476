"""The program that builds a package. It reads a pickled `Recipe` and its `Artifact` from standard input."""

import pickle
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package
from torch._subclasses import FakeTensorMode
from torch.export import Dim

from lockstep.engine.runner.package import Recipe
from lockstep.engine.runner.passes import Buffers
from lockstep.engine.runner.step import Step
from lockstep.engine.runner.traced import EXAMPLE_SIZE, INDUCTOR_OPTIONS
from lockstep.kernels.backends import resolve_backend
from lockstep.models.adapters.bank import AdapterBank, Room
from lockstep.models.decoder import Decoder
from lockstep.models.inputs import FIELDS, Size
from lockstep.models.state import CacheSize, CacheTensors, PagedState

_SHIMMED = (
    "attention", "columns", "convolution", "delta_rule", "embed", "experts", "linear", "norm", "query_scales",
    "rotation", "sample", "select",
)  # fmt: skip
_C_TYPES = {
    "Tensor": "AtenTensorHandle",
    "Optional[Tensor]": "AtenTensorHandle*",
    "int": "int64_t",
    "float": "double",
    "bool": "int32_t",
}


class _WeightsAsInputs(nn.Module):
    """A step that takes its weights as inputs. As constants, small ones would be baked in and go unchecked."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._steps = [step]  # Export does not look for state inside a list.
        self._names = [name for name, _ in step.named_buffers()]

    def forward(self, buffers: list[Tensor], inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.func.functional_call(self._steps[0], dict(zip(self._names, buffers, strict=True)), tuple(inputs))


def export(recipe: Recipe, target: Path) -> None:
    if recipe.storage.backend == "triton":
        resolve_backend("triton", recipe.device, None)
    model = Decoder(recipe.config, recipe.storage, recipe.shard)
    step, larger = (_example_step(model, recipe, extra) for extra in (0, 1))
    buffers, inputs = list(step.buffers()), Buffers(EXAMPLE_SIZE, torch.device("cpu")).tensors
    sizes = {name: Dim(name, min=0) for name in Size._fields}
    shapes = (
        [  # What grows with the size of the cache, or with max_loras, stays open.
            {dim: Dim.DYNAMIC for dim, size in enumerate(own.shape) if size != other.shape[dim]} or None
            for own, other in zip(buffers, larger.buffers(), strict=True)
        ],
        [{0: sizes[field.rows]} for field in FIELDS],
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


def _example_step(model: Decoder, recipe: Recipe, extra: int) -> Step:
    """Its sizes differ from each other and from those of the example inputs, so that none is taken for another."""
    kinds = [state for state in model.states if isinstance(state, PagedState)]
    pages = {kind: 19 + number + extra for number, kind in enumerate(kinds)}
    cache = CacheTensors(model.states, CacheSize(pages, 12 + extra, 2 + extra, 11 + extra), recipe.cache_dtype)
    bank = AdapterBank(model, Room(9 + extra, recipe.max_lora_rank)) if recipe.max_lora_rank else None
    return Step(model, cache, bank)


def _declaration(op: torch._ops.OpOverload) -> str:
    """The declaration of the op's C entry point in csrc/ops.cpp."""
    schema = op._schema
    parameters = [_C_TYPES[str(argument.type)] for argument in schema.arguments]
    parameters += ["AtenTensorHandle*"] * len(schema.returns)
    return f"AOTITorchError aoti_torch_cpu_{schema.name.split('::')[1]}({', '.join(parameters)})"


def main() -> None:
    recipe, artifact = pickle.load(sys.stdin.buffer)
    artifact.find_or_build(lambda target: export(recipe, target))


if __name__ == "__main__":
    main()
