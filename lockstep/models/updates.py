"""Checks a trainer's tensors before any of them is copied into a decoder."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from lockstep.kernels.formats.matrix import Matrix
from lockstep.models.checkpoint.source import Entry, Tensors
from lockstep.models.config import StoredTensor
from lockstep.models.layers.builder import Part
from lockstep.models.transfers import Transfer

# Masks and rope frequencies that older checkpoints store beside the weights. They follow from the config.
_CONSTANTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


class _StateDict(Tensors):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.name, self._tensors = "the state dict", tensors
        self.entries = {name: Entry(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}

    def _read(self, tensor_name: str, index: tuple[slice, ...]) -> Tensor:
        return self._tensors[tensor_name].detach()[index]


def plan_update(
    state_dict: Mapping[str, Tensor], known: Iterable[StoredTensor], parts: Mapping[str, Part]
) -> list[Transfer]:
    """Check every tensor of an update, so that running the transfers cannot stop half-way."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping of names to tensors, not {type(state_dict).__name__}")
    stored_as = {name: stored for stored in known for name in stored.names}
    named: dict[StoredTensor, str] = {}
    for name, tensor in state_dict.items():
        if name not in stored_as:
            if str(name).endswith(_CONSTANTS):
                continue
            raise ValueError(f"the model has no tensor named {name!r}")
        if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor with data")
        if not tensor.isfinite().all():
            raise ValueError(f"tensor {name} holds NaN or infinity")
        twin = named.setdefault(stored_as[name], name)
        if twin != name and not torch.equal(state_dict[twin], tensor.to(state_dict[twin])):
            raise ValueError(f"{twin} and {name} are one tensor in this model, but their values differ")
    given = _StateDict({name: state_dict[name] for name in named.values()})
    transfers = [Transfer(given, stored, parts) for stored in named]
    for transfer in transfers:
        target = transfer.parts[0].target
        narrow = isinstance(target, Matrix) and target.format not in ("fp32", "bf16")
        if state_dict[transfer.name].abs().max().item() > torch.finfo(torch.float16 if narrow else torch.bfloat16).max:
            raise ValueError(f"tensor {transfer.name} holds values too large for this model's weight format")
    return transfers
