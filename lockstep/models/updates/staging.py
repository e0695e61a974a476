"""Checks a trainer's tensors and copies them aside in the decoder's formats, before any weight is overwritten."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import Quantized
from lockstep.models.checkpoint.source import Entry, Tensors
from lockstep.models.config import Architecture, StoredTensor
from lockstep.models.inventory import is_spare
from lockstep.models.layers.builder import Part
from lockstep.models.transfers import Transfer, matrices_of
from lockstep.models.updates.trainers import unwrapped
from lockstep.support.memory import release_freed_memory


class Update:
    """`add` does all that can be refused, and keeps nothing of the trainer's. Only `apply` changes the decoder."""

    def __init__(self, architecture: Architecture, parts: Mapping[str, Part]) -> None:
        self._architecture, self._parts = architecture, parts
        self._known = defaultdict[str, list[StoredTensor]](list)
        for stored in (each for whole in architecture.tensors for each in (whole, *whole.unstacked)):
            for name in stored.names:
                self._known[name].append(stored)
        self._staged: dict[str, _StagedTransfer] = {}  # It has an entry for each part that will be written.
        self._names: set[str] = set()
        self._originals: dict[str, str] = {}

    def add(self, name: str, value: object) -> None:
        plain = unwrapped(name)
        self._names.add(plain)
        if ".original_module." in plain:  # PEFT keeps this frozen beside a copy in `modules_to_save`, which it trains.
            self._originals[plain.replace(".original_module.", ".")] = name
        elif plain in self._known:
            for stored in self._known[plain]:
                self._keep(_StagedTransfer(plain, _plain_tensor(name, value), stored, self._parts))
        elif not is_spare(plain, self._architecture):
            raise ValueError(f"the model has no tensor named {name!r}: {_advice(plain)}")

    def check_complete(self) -> None:
        for plain, name in self._originals.items():
            if plain not in self._names:
                raise ValueError(f"{name} is PEFT's frozen original: give its trained copy in modules_to_save too")

    @property
    def rounded(self) -> Transfer | None:
        """A transfer that loses bits on its way into a matrix of 16-bit floats, if there is one."""
        return next((transfer for transfer in self._staged.values() if transfer.is_rounded), None)

    @property
    def digest(self) -> int:
        """A checksum of which weights will be written."""
        return zlib.crc32(" ".join(sorted(self._staged)).encode())

    def apply(self) -> None:
        transfers = dict.fromkeys(self._staged.values())
        for transfer in transfers:
            transfer.run()
        for matrix in matrices_of(transfers):
            matrix.pack()

    def release(self) -> None:
        """Give the copies' memory back to the system. The allocator would keep it, and a trainer needs it."""
        self._staged.clear()
        release_freed_memory()

    def _keep(self, new: "_StagedTransfer") -> None:
        for old in {self._staged[part] for part in new.stored.parts if part in self._staged}:
            if old.stored != new.stored:
                raise ValueError(f"{old.name} and {new.name} both hold one expert's weights: give only one")
            if old.name == new.name and not old.equals(new):
                raise ValueError(f"{new.name} is given twice, with values that differ")
            if not old.equals(new):
                raise ValueError(
                    f"{old.name} and {new.name} are one tensor in this model, but their values differ: "
                    "keep them tied in training, or load the engine from a model in which they are not"
                )
        self._staged |= dict.fromkeys(new.stored.parts, new)


class _StagedTransfer(Transfer):
    """A transfer that reads its tensor at once. It holds this rank's share on the host, rounded or quantised."""

    def __init__(self, name: str, tensor: Tensor, stored: StoredTensor, parts: Mapping[str, Part]) -> None:
        super().__init__(_OneTensor(name, tensor), stored, parts)
        self.is_rounded = False
        self._copies = [(target, rows, self._copy(target, values)) for target, rows, values in super()._pieces()]
        del self.tensors  # A gathered or merged tensor can now be freed.

    def equals(self, other: "_StagedTransfer") -> bool:
        return all(map(torch.equal, self._flattened(), other._flattened()))

    def _pieces(self) -> Iterator[tuple[Matrix | Tensor, range, Tensor | Quantized]]:
        return iter(self._copies)

    def _copy(self, target: Matrix | Tensor, values: Tensor | Quantized) -> Tensor | Quantized:
        if isinstance(values, Quantized):  # Quantising has made a copy, and has checked it.
            return Quantized(*(tensor.cpu() for tensor in values if tensor is not None))
        copy = values.to(target.data.dtype, copy=True)
        if not copy.isfinite().all():
            raise ValueError(f"tensor {self.name} holds NaN or values too large for {self.format} weights")
        if self.format != "fp32" and copy.dtype != values.dtype and not self.is_rounded:
            self.is_rounded = not torch.equal(copy.to(values.dtype), values)
        return copy.cpu()

    def _flattened(self) -> list[Tensor]:
        """All its values, joined. How they are cut into pieces depends on the type that they came in."""
        pieces = [(values,) if isinstance(values, Tensor) else values for _, _, values in self._copies]
        return [
            torch.cat([each.flatten() for each in kind]) for kind in zip(*pieces, strict=True) if kind[0] is not None
        ]


class _OneTensor(Tensors):
    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self._tensor = "the update", tensor
        self.entries = {name: Entry(tuple(tensor.shape), tensor.dtype)}

    def _read(self, tensor_name: str, index: tuple[slice, ...]) -> Tensor:
        return self._tensor[index]


def _plain_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.is_meta:
        raise TypeError(f"{name} is on the meta device, so it has no data: bring offloaded weights into memory first")
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(value).__name__}, which stores its values its own way: give a plain tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    return value.detach().as_subclass(Tensor)


def _advice(name: str) -> str:
    if ".lora_" in name:
        return (
            "a LoRA's tensors do not say how it is scaled, nor whether it is merged already. "
            "Pass the PEFT model itself, and its adapters are merged on the way"
        )
    if name.endswith("_flat_param"):
        return "this is one of FSDP's shards. Pass the model itself, or its full state_dict()"
    return "leave out whatever is not a part of the language model, such as a value head"
