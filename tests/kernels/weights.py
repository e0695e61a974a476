"""Random weights in any format, together with the numbers that they stand for."""

import math
from typing import NamedTuple

import torch

from lockstep.kernels.formats.matrix import DENSE_FORMATS, new_matrix
from lockstep.kernels.formats.quantized import OWN_SCHEMES, SCHEMES, Quantized
from tests.kernels.naive_formats import naive_product, random_quantized


def matrix_of(stored, shape, format, backend):
    matrix = new_matrix(*shape, format, backend).to_empty(device="cpu")
    for buffer in matrix.buffers():  # The rest of the last panel must not reach any result.
        buffer.fill_(torch.nan if buffer.is_floating_point() else 255 if buffer.dtype == torch.uint8 else 127)
    matrix.write(range(shape[0]), stored)
    matrix.pack()
    return matrix


class Weights(NamedTuple):
    format: str
    columns: int
    stored: torch.Tensor | Quantized  # This is what `Matrix.write` takes.
    values: torch.Tensor  # These are the float64 numbers that it stands for, padded and rotated as the format asks.

    def matrix(self, backend="cpu"):
        return matrix_of(self.stored, (len(self.values), self.columns), self.format, backend)

    def product(self, x):
        return naive_product(x, self.values, self.format) if self.format in SCHEMES else x.double() @ self.values.T


def random_weights(rows, columns, format):
    if format in SCHEMES:
        return Weights(format, columns, *random_quantized(rows, columns, format))
    stored = (torch.randn(rows, columns) / math.sqrt(columns)).to(DENSE_FORMATS[format])
    return Weights(format, columns, stored, stored.double())


def seeds(count, format):
    """GGUF's formats share most of their code with Lockstep's own, so each gets a quarter as many cases."""
    return range(count if format in DENSE_FORMATS or format in OWN_SCHEMES else count // 4)
