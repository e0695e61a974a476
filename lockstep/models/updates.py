"""Checks a trainer's tensors before any of them is copied into a decoder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.formats.matrix import Matrix
from lockstep.models.config import Source
from lockstep.models.parts import Part
from lockstep.models.weights import Transfer

# Masks and rope frequencies that older checkpoints store beside the weights. They follow from the config.
_CONSTANTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


@dataclass(frozen=True)
class StateDict:
    """`Tensors` held in memory."""

    tensors: Mapping[str, Tensor]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensors[name].shape)

    def dtype(self, name: str) -> torch.dtype:
        return self.tensors[name].dtype

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        return self.tensors[name].detach()[index]


def plan_update(
    state_dict: Mapping[str, Tensor], sources: Iterable[Source], parts: Mapping[str, Part]
) -> list[Transfer]:
    """Check every tensor of an update, so that running the transfers cannot stop half-way."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping of names to tensors, not {type(state_dict).__name__}")
    source_of = {name: source for source in sources for name in source.names}
    named: dict[Source, str] = {}
    for name, tensor in state_dict.items():
        if name not in source_of:
            if str(name).endswith(_CONSTANTS):
                continue
            raise ValueError(f"the model has no tensor named {name!r}")
        if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor with data")
        if not tensor.isfinite().all():
            raise ValueError(f"tensor {name} holds NaN or infinity")
        twin = named.setdefault(source_of[name], name)
        if twin != name and not torch.equal(state_dict[twin], tensor.to(state_dict[twin])):
            raise ValueError(f"{twin} and {name} are one tensor in this model, but their values differ")
    transfers = [Transfer(StateDict(state_dict), source, parts) for source in named]
    for transfer in transfers:
        target = transfer.parts[0].target
        narrow = isinstance(target, Matrix) and target.format not in ("fp32", "bf16")
        if state_dict[transfer.name].abs().max().item() > torch.finfo(torch.float16 if narrow else torch.bfloat16).max:
            raise ValueError(f"tensor {transfer.name} holds values too large for this model's weight format")
    return transfers
