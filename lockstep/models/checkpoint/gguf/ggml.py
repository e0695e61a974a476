"""A tensor as a GGUF file stores it: rows of floats, or rows of blocks of one of ggml's quantised types."""

import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lockstep.support.errors import CheckpointError, first_line

Selection = slice | np.ndarray

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


@cache
def block_size(ggml_type: str) -> tuple[int, int]:
    """How many values a block of this type holds, and in how many bytes."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml_type]]


@cache
def can_decode(ggml_type: str) -> bool:
    if ggml_type in FLOAT_TYPES:
        return True
    try:
        _decode(np.zeros((1, block_size(ggml_type)[1]), np.uint8), ggml_type)
    except NotImplementedError:
        return False
    return True


def _decode(blocks: np.ndarray, ggml_type: str) -> np.ndarray:
    import gguf

    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[ggml_type])


@dataclass(frozen=True)
class GgmlTensor:
    """A tensor's place in a file. Each read maps it anew, so its pages leave memory when the caller drops them."""

    path: Path
    start: int
    type: str  # This is ggml's name, such as "Q4_K".
    shape: tuple[int, ...]  # This is in PyTorch's order, the reverse of the file's.

    @property
    def nbytes(self) -> int:
        values, size = block_size(self.type)
        return math.prod(self.shape) // values * size

    @property
    def dtype(self) -> torch.dtype:
        return FLOAT_TYPES.get(self.type, torch.float32)

    def narrow(self, first: int, length: int) -> Self:
        """The place of `tensor[first : first + length]`."""
        start = self.start + first * self.nbytes // self.shape[0]
        return replace(self, start=start, shape=(length, *self.shape[1:]))

    def unbind(self) -> list[Self]:
        """The places of `tensor[0]`, `tensor[1]` and so on."""
        return [replace(self.narrow(number, 1), shape=self.shape[1:]) for number in range(self.shape[0])]

    def read_bytes(self, rows: Selection) -> np.ndarray:
        """The bytes of `tensor[rows]`, as uint8 `[rows, bytes]`."""
        try:
            pages = np.memmap(self.path, mode="c", offset=self.start, shape=self.nbytes)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {self.path}: {first_line(error)}") from None
        return np.asarray(pages).reshape(self.shape[0], -1)[rows]

    def read(self, rows: Selection = slice(None)) -> Tensor:
        """The values of `tensor[rows]`. No other rows are decoded."""
        stored = self.read_bytes(rows)
        if not stored.size:
            return torch.empty((0, *self.shape[1:]), dtype=self.dtype, device="cpu")
        values = torch.from_numpy(stored if self.type in FLOAT_TYPES else _decode(stored, self.type))
        return values.view(self.dtype).view(-1, *self.shape[1:])
