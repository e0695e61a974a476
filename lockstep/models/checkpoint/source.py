"""What loading needs from a checkpoint, wherever it comes from: a config, tensors and a tokenizer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.kernels.formats.quantized import Quantized
from lockstep.support.errors import CheckpointError
from lockstep.text.tokenizer import Tokenizer

Read = Callable[[str, tuple[slice, ...]], Tensor]  # This is the type of `Tensors.read`.


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    # A quantised matrix names its format here. If that is one of `SCHEMES`, `read_quantized` gives it as it is.
    format: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Tensors(ABC):
    """Named tensors whose shapes and types are known at once, and whose values are read on demand."""

    name: str  # Errors and statistics call the source by this.
    entries: Mapping[str, Entry]
    checksums: Mapping[str, int] | None = None  # Only a folder that Lockstep saved has them.

    def __contains__(self, tensor_name: str) -> bool:
        return tensor_name in self.entries

    def shape(self, tensor_name: str) -> tuple[int, ...]:
        return self._entry(tensor_name).shape

    def dtype(self, tensor_name: str) -> torch.dtype:
        return self._entry(tensor_name).dtype

    def read(self, tensor_name: str, index: tuple[slice, ...] = ()) -> Tensor:
        """Read `tensor[index]`. It may be a view of a mapped file, so copy from it and drop it to keep memory low."""
        self._entry(tensor_name)
        return self._read(tensor_name, index)

    def read_quantized(self, tensor_name: str, index: tuple[slice, ...]) -> Quantized:
        """Read part of a matrix or of a stack, without rounding it. Its tensors have the same leading dimensions.

        `index` has a slice with a start and a stop for each of `[experts,] outputs, inputs`, in that order even if the
        tensor is stored transposed. The inputs start at a block.
        """
        raise NotImplementedError

    def verify(self, tensor_name: str) -> None:  # noqa: B027  # Most sources have no checksums.
        """Raise an error if the source has a checksum for this tensor, and the tensor does not match it."""

    def refusal(self, problem: str, kind: type[Exception] = ValueError) -> Exception:
        """The error for a tensor that cannot be used. A caller's own tensors get the built-in `kind`."""
        return kind(problem)

    @abstractmethod
    def _read(self, tensor_name: str, index: tuple[slice, ...]) -> Tensor: ...

    def _entry(self, tensor_name: str) -> Entry:
        if tensor_name not in self.entries:
            raise CheckpointError(f"{self.name} has no tensor {tensor_name}")
        return self.entries[tensor_name]


class Checkpoint(Tensors):
    """A whole model. Its config and its tensors' names are spelled as transformers spells them."""

    config: dict[str, Any]
    metadata: Mapping[str, str]
    commit: str | None = None  # Only a model from the hub has one.
    chooses_types = False  # True if its matrices differ in type on purpose. Otherwise all take the widest among them.

    def refusal(self, problem: str, kind: type[Exception] = ValueError) -> Exception:
        return CheckpointError(f"{self.name}: {problem}")

    def generation_config(self) -> dict[str, Any]:
        return {}

    def tokenizer(self) -> Tokenizer | None:
        return None
