"""Copies a checkpoint's tensors, or a trainer's, into a decoder."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import SCHEMES, Quantized, dequantize
from lockstep.kernels.formats.rounding import ROUNDED_FORMATS, quantize
from lockstep.models.checkpoint.source import Tensors
from lockstep.models.config import StoredTensor
from lockstep.models.layers.builder import Part
from lockstep.support.sizes import round_up

# A saved folder holds these two in place of a matrix, never transposed.
CODES, SCALES = ".codes", ".scales"

_VALUES_PER_READ = 1 << 18  # The allocator keeps several times this for each loading thread, for good.
_VALUES_PER_COPY = 1 << 21  # Values that go straight from their file into a matrix need no memory on the way.


def stored_name(tensors: Tensors, stored: StoredTensor) -> str | None:
    return next((name for name in stored.names if name in tensors or name + CODES in tensors), None)


def require_name(tensors: Tensors, stored: StoredTensor) -> str:
    if (name := stored_name(tensors, stored)) is None:
        raise tensors.refusal(f"there is no tensor {stored.names[0]}")
    return name


def shape_of(stored: StoredTensor, parts: Mapping[str, Part]) -> tuple[int, ...]:
    """The tensor's shape with its outputs before its inputs, however it is stored."""
    shapes = [parts[name].shape for name in stored.parts[: len(stored.parts) // (stored.stack or 1)]]
    return *[stored.stack] * bool(stored.stack), sum(shape[0] for shape in shapes), *shapes[0][1:]


def transpose(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]


class Transfer:
    """One stored tensor on its way into the decoder. Making it checks the tensor; `run` copies it."""

    def __init__(self, tensors: Tensors, stored: StoredTensor, parts: Mapping[str, Part]) -> None:
        self.tensors, self.stored, self.name = tensors, stored, require_name(tensors, stored)
        self.parts = [parts[name] for name in stored.parts]
        self.is_saved = self.name not in tensors  # True if it is stored as codes and scales.
        self.shape = shape = shape_of(stored, parts)
        target = self.parts[0].target
        self.format = format = target.format if isinstance(target, Matrix) else "fp32"
        if self.is_saved:
            if format not in ROUNDED_FORMATS:
                raise tensors.refusal(f"tensor {self.name} is stored quantised, but no metadata gives its format")
            for kind, (width, dtype) in SCHEMES[format].layout(shape[-1]).items():
                self._check(f"{self.name}.{kind}", (*shape[:-1], width), dtype)
            return
        self._check(self.name, transpose(shape) if stored.transposed else shape)
        if format in SCHEMES and format not in (*ROUNDED_FORMATS, tensors.entries[self.name].format):
            raise ValueError(
                f"tensor {self.name} cannot be rounded to {format}, which this model has from its file: "
                "load the model with weights of int8, int6, int4 or a floating-point format"
            )

    def _check(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
        if name not in self.tensors:
            raise self.tensors.refusal(f"there is no tensor {name}")
        own_shape, own_dtype, _ = self.tensors.entries[name]
        if own_shape != shape:
            raise self.tensors.refusal(f"tensor {name} has shape {list(own_shape)}, but the model needs {list(shape)}")
        if not (own_dtype == dtype if dtype else own_dtype.is_floating_point and own_dtype.itemsize > 1):
            needed = dtype or "floats of 16 bits or more"
            raise self.tensors.refusal(f"tensor {name} is {own_dtype}, but the model needs {needed}", TypeError)

    def run(self) -> None:
        for target, rows, values in self._pieces():
            if isinstance(target, Matrix):
                target.write(rows, values)
            else:
                assert isinstance(values, Tensor)
                target[rows.start : rows.stop : rows.step] = values.float() + self.stored.offset

    def _pieces(self) -> Iterator[tuple[Matrix | Tensor, range, Tensor | Quantized]]:
        for name in [self.name + CODES, self.name + SCALES] if self.is_saved else [self.name]:
            self.tensors.verify(name)
        for number, part in enumerate(self.parts):
            at_once = _VALUES_PER_COPY if self._is_a_plain_copy(part) else _VALUES_PER_READ
            step = round_up(max(1, at_once // part.shape[-1]), 32 * (self.stored.turns or 1))
            for done in range(0, len(part.rows), step):
                rows, first = part.rows[done : done + step], part.first_row + done
                yield part.target, rows, self._read(number, range(first, first + len(rows)))

    def _is_a_plain_copy(self, part: Part) -> bool:
        matrix = part.target
        if not isinstance(matrix, Matrix) or matrix.columns < part.shape[-1] or self.stored.turns:
            return False
        if self.is_saved:
            return True
        entry = self.tensors.entries[self.name]
        return entry.dtype == matrix.data.dtype and entry.format is None and not self.stored.transposed

    def read_floats(self, number: int) -> Tensor:
        """Read all of the matrix `self.parts[number]`, as `[outputs, inputs]`."""
        index, pick = self._locate(number, range(self.parts[number].shape[0]))
        return pick(self._floats(index, slice(None)))

    def stored_rows(self, number: int) -> Tensor:
        """The stored matrix's rows that belong to `self.parts[number]`. A stack's are numbered as if it were flat."""
        index, pick = self._locate(number, range(self.parts[number].shape[0]))
        return pick(torch.arange(math.prod(self.shape[:-1])).view(self.shape[:-1])[index])

    def _read(self, number: int, rows: range) -> Tensor | Quantized:
        """Read some `rows` of `self.parts[number]`, in the form that its target takes."""
        part, (index, pick) = self.parts[number], self._locate(number, rows)
        if not isinstance(matrix := part.target, Matrix):
            return pick(self.tensors.read(self.name, index))
        columns = slice(part.first_column, part.first_column + matrix.columns)
        if self.is_saved:
            scheme = SCHEMES[matrix.format]
            lead = columns.start % scheme.unit
            spans = scheme.spans(columns.start - lead, columns.stop).items()
            saved = Quantized(*(pick(self.tensors.read(f"{self.name}.{kind}", (*index, span))) for kind, span in spans))
            if not self.tensors.checksums:  # The scales were finite when they were saved.
                self._check_scales(saved.scales)
            if not lead:
                return saved
            values = dequantize(saved, scheme, lead + matrix.columns)[:, lead:]
        elif self.tensors.entries[self.name].format == matrix.format:
            stored = self.tensors.read_quantized(self.name, (*index, columns))
            self._check_scales(stored.scales)
            return Quantized(*(pick(tensor) for tensor in stored if tensor is not None))
        else:
            values = pick(self._floats(index, columns))
        if matrix.format not in SCHEMES:
            return values
        return quantize(values.to(matrix.data.device), matrix.format, self.name, matrix.backend)

    def _check_scales(self, scales: Tensor) -> None:
        if not scales.sum(dtype=torch.float32).isfinite():  # One sum is several times quicker than a test of each.
            raise self.tensors.refusal(f"tensor {self.name} has a scale that is NaN or infinite")

    def _floats(self, index: tuple[slice, ...], columns: slice) -> Tensor:
        if self.stored.transposed:
            return self.tensors.read(self.name, (*index[:-1], columns, index[-1])).mT
        return self.tensors.read(self.name, (*index, columns))

    def _locate(self, number: int, rows: range) -> tuple[tuple[slice, ...], Callable[[Tensor], Tensor]]:
        """The index of a part's `rows` in the stored tensor, and a function that picks them from what it gives."""
        stack, turns = self.stored.stack, self.stored.turns
        together = len(self.parts) // (stack or 1)
        entry, place = divmod(number, together)
        if turns:  # The other parts' rows lie in between, and are read too.
            span = slice(rows.start * together, rows.stop * together)
        else:
            start = sum(part.shape[0] for part in self.parts[number - place : number])
            span = slice(start + rows.start, start + rows.stop)

        def pick(values: Tensor) -> Tensor:
            values = values[0] if stack else values
            return values.unflatten(0, (-1, together, turns))[:, place].flatten(0, 1) if turns else values

        return (slice(entry, entry + 1), span) if stack else (span,), pick


def matrices_of(transfers: Iterable[Transfer]) -> set[Matrix]:
    """The matrices that `transfers` write. Several can share one, so it is packed after them all."""
    return {part.target for transfer in transfers for part in transfer.parts if isinstance(part.target, Matrix)}
