"""Copies a checkpoint's tensors, or a trainer's, into a decoder."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import BITS, GROUP, Quantized
from lockstep.kernels.formats.rounding import quantize
from lockstep.models.checkpoint.source import Tensors
from lockstep.models.config import StoredTensor
from lockstep.models.layers.builder import Part
from lockstep.support.sizes import round_up

# A quantised checkpoint holds these two in place of a matrix, never transposed.
CODES, SCALES = ".codes", ".scales"

_VALUES_PER_READ = 1 << 18  # The allocator keeps several times this for each loading thread, for good.


def stored_name(tensors: Tensors, stored: StoredTensor) -> str | None:
    return next((name for name in stored.names if name in tensors or name + CODES in tensors), None)


def require_name(tensors: Tensors, stored: StoredTensor) -> str:
    if (name := stored_name(tensors, stored)) is None:
        raise ValueError(f"the checkpoint has no tensor {stored.names[0]}")
    return name


class Transfer:
    """One stored tensor on its way into the decoder. Making it checks the tensor; `run` copies it."""

    def __init__(self, tensors: Tensors, stored: StoredTensor, parts: Mapping[str, Part]) -> None:
        self.tensors, self.stored, self.name = tensors, stored, require_name(tensors, stored)
        self.parts = [parts[name] for name in stored.parts]
        self.prequantized = self.name not in tensors
        shape = (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])
        if self.prequantized:
            groups = round_up(shape[-1], GROUP) // GROUP
            self._check(self.name + CODES, (shape[0], groups * self._bytes_per_group()), torch.uint8)
            self._check(self.name + SCALES, (shape[0], groups), torch.float16)
        else:
            self._check(self.name, shape[::-1] if stored.transposed else shape)

    def _bytes_per_group(self) -> int:
        target = self.parts[0].target
        if not isinstance(target, Matrix) or target.format not in BITS:
            raise ValueError(f"tensor {self.name} is stored quantised, which this model cannot take")
        return GROUP * BITS[target.format] // 8

    def _check(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
        if name not in self.tensors:
            raise ValueError(f"the checkpoint has no tensor {name}")
        if self.tensors.shape(name) != shape:
            raise ValueError(
                f"tensor {name} has shape {list(self.tensors.shape(name))}, but the model needs {list(shape)}"
            )
        found = self.tensors.dtype(name)
        if not (found == dtype if dtype else found.is_floating_point and found.itemsize > 1):
            raise TypeError(f"tensor {name} is {found}, but the model needs {dtype or 'floats of 16 bits or more'}")

    def run(self) -> None:
        for target, rows, values in self._pieces():
            if isinstance(target, Matrix):
                target.write(rows, values)
            else:
                assert isinstance(values, Tensor)
                target[rows.start : rows.stop : rows.step] = values.float() + self.stored.offset

    def _pieces(self) -> Iterator[tuple[Matrix | Tensor, range, Tensor | Quantized]]:
        start = 0
        for part in self.parts:
            step = round_up(max(1, _VALUES_PER_READ // part.shape[-1]), 32)
            for done in range(0, len(part.rows), step):
                rows, first = part.rows[done : done + step], start + part.first_row + done
                yield part.target, rows, self._read(part, slice(first, first + len(rows)))
            start += part.shape[0]

    def _read(self, part: Part, rows: slice) -> Tensor | Quantized:
        matrix = part.target
        if not isinstance(matrix, Matrix):
            return self.tensors.read(self.name, (rows,))
        columns = slice(part.first_column, part.first_column + matrix.columns)
        if self.prequantized:
            groups, size = (
                slice(columns.start // GROUP, round_up(columns.stop, GROUP) // GROUP),
                self._bytes_per_group(),
            )
            return Quantized(
                self.tensors.read(self.name + CODES, (rows, slice(groups.start * size, groups.stop * size))),
                self.tensors.read(self.name + SCALES, (rows, groups)),
            )
        transposed = self.stored.transposed
        values = (
            self.tensors.read(self.name, (columns, rows)).T
            if transposed
            else self.tensors.read(self.name, (rows, columns))
        )
        return quantize(values, matrix.format, self.name, matrix.backend) if matrix.format in BITS else values


def matrices_of(transfers: Iterable[Transfer]) -> set[Matrix]:
    """The matrices that `transfers` write. Several can share one, so it is packed after them all."""
    return {part.target for transfer in transfers for part in transfer.parts if isinstance(part.target, Matrix)}
