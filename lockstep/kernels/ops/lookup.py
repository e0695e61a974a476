"""Picking the rows of a weight matrix by token id, and the rows or columns of activations by index."""

import torch
from torch import Tensor

from lockstep.kernels.formats.matrix import Matrix, PanelMatrix
from lockstep.kernels.formats.quantized import SCHEMES, Quantized, dequantize
from lockstep.kernels.library import Backend, call, declare
from lockstep.kernels.ops.adapters import Adapters, adapt, operands, triton_operands


def embed(
    matrix: Matrix, ids: Tensor, scale: float = 1.0, residual: Tensor | None = None, adapters: Adapters | None = None
) -> Tensor:
    """`residual + scale * matrix[ids]` as float32 `[tokens, columns]`, for int64 `ids` `[tokens]`."""
    if isinstance(matrix, PanelMatrix):
        op = torch.ops.lockstep.cpu_embed.default
        return call(op, ids, *matrix.operands(), matrix.columns, scale, residual, *operands(adapters))
    if matrix.backend == "triton":
        weights = matrix.data, matrix.scales, matrix.steps, matrix.format
        op = torch.ops.lockstep.triton_embed.default
        return op(ids, matrix.columns, *weights, scale, residual, *triton_operands(adapters))
    rows = adapt(_rows(matrix, ids), ids, adapters) * scale
    return rows if residual is None else residual + rows


def _rows(matrix: Matrix, ids: Tensor) -> Tensor:
    if matrix.scales is None:
        return matrix.data.index_select(0, ids).float()
    steps = None if matrix.steps is None else matrix.steps.index_select(0, ids)
    quantized = Quantized(matrix.data.index_select(0, ids), matrix.scales.index_select(0, ids), steps)
    return dequantize(quantized, SCHEMES[matrix.format], matrix.columns)


def select(x: Tensor, rows: Tensor, *, backend: Backend) -> Tensor:
    """`x[rows]`. As an op of our own it leaves Inductor no loop to generate, which shortens the build."""
    return call(torch.ops.lockstep.cpu_select.default, x, rows) if backend == "cpu" else x.index_select(0, rows)


def select_columns(x: Tensor, start: int, count: int, *, backend: Backend) -> Tensor:
    """`x[:, start : start + count]`, in a form that a replay can hold."""
    return (
        call(torch.ops.lockstep.cpu_columns.default, x, start, count) if backend == "cpu" else x.narrow(1, start, count)
    )


def join_columns(left: Tensor, right: Tensor, *, backend: Backend) -> Tensor:
    """The two side by side, in a form that a replay can hold."""
    return call(torch.ops.lockstep.cpu_join.default, left, right) if backend == "cpu" else torch.cat([left, right], 1)


@declare(
    "cpu_embed(Tensor ids, Tensor data, Tensor? scales, Tensor? extras, int format, int rows, int columns,"
    " float scale, Tensor? residual, Tensor? slots, Tensor? table, Tensor? adapted, int site) -> Tensor"
)
def _embed_shape(
    ids: Tensor,
    data: Tensor,
    scales: Tensor | None,
    extras: Tensor | None,
    format: int,
    rows: int,
    columns: int,
    *_: object,
) -> Tensor:
    return ids.new_empty(ids.shape[0], columns, dtype=torch.float32)


@declare("cpu_select(Tensor x, Tensor rows) -> Tensor")
def _select_shape(x: Tensor, rows: Tensor) -> Tensor:
    return x.new_empty(rows.shape[0], x.shape[1])


@declare("cpu_columns(Tensor x, int start, int count) -> Tensor")
def _columns_shape(x: Tensor, start: int, count: int) -> Tensor:
    return x.new_empty(x.shape[0], count)


@declare("cpu_join(Tensor left, Tensor right) -> Tensor")
def _join_shape(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], left.shape[1] + right.shape[1])
