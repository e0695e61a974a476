"""A stored tensor as transformers would hold it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lockstep.kernels.formats.codes import RUN
from lockstep.kernels.formats.quantized import SCHEMES, Quantized
from lockstep.models.checkpoint.gguf.blocks import convert
from lockstep.models.checkpoint.gguf.ggml import FLOAT_TYPES, GgmlTensor, Selection, block_size
from lockstep.models.checkpoint.source import Entry
from lockstep.support.sizes import divide_up


@dataclass(frozen=True, eq=False)
class View:
    """This stands for `restore(stored[rows][:, columns])`, or for its transpose. What is not set changes nothing."""

    stored: GgmlTensor
    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    restore: Callable[[Tensor], Tensor] | None = None  # This works on each value. It is only for `read`.
    transposed: bool = False

    @property
    def entry(self) -> Entry:
        shape = self.stored.shape
        return Entry(shape[::-1] if self.transposed else shape, self.stored.dtype, self._format)

    def read(self, index: tuple[slice, ...]) -> Tensor:
        index = (*index, *[slice(None)] * (len(self.stored.shape) - len(index)))
        rows, *others = index[::-1] if self.transposed else index
        values = self.stored.read(self._stored_rows(rows))
        values = values if self.columns is None else values[:, self.columns]
        values = values[slice(None), *others]
        values = self.restore(values) if self.restore else values
        return values.T if self.transposed else values

    def read_quantized(self, rows: slice, columns: slice) -> Quantized:
        """Read a part of the matrix `[outputs, inputs]`, in the format of its entry."""
        stored, (block, size) = self.stored.read_bytes(self._stored_rows(rows)), block_size(self.stored.type)
        if self.columns is None:
            wanted = slice(columns.start // block * size, divide_up(columns.stop, block) * size)
            return convert(stored[:, wanted], self.stored.type)
        codes, scales, steps = convert(stored, self.stored.type)
        runs, count = self.columns[columns][::RUN] // RUN, len(self.columns) // RUN
        # Each run of columns takes a copy of its block's scales with it.
        scales = scales.unflatten(1, (len(self.columns) // block, -1))[:, runs * RUN // block].flatten(1)

        def reorder(field: Tensor) -> Tensor:
            return field.unflatten(1, (count, -1))[:, runs].flatten(1)

        return Quantized(reorder(codes), scales, None if steps is None else reorder(steps))

    @property
    def _format(self) -> str | None:
        if self.stored.type in FLOAT_TYPES:
            return None
        name = self.stored.type.lower()
        if self.columns is None or name not in SCHEMES:
            return name
        if (np.diff(self.columns.reshape(-1, RUN)) != 1).any():  # No format can move less than a run of columns.
            return f"reordered {name}"
        return name if SCHEMES[name].block == RUN else f"{name}_split"

    def _stored_rows(self, rows: slice) -> Selection:
        return rows if self.rows is None else self.rows[rows]
