"""`kernels.ops.lookup.embed` for every format, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.triton.adapters import add_updates, shrink
from lockstep.kernels.triton.decoding import constants_of, load_factors, load_levels
from lockstep.kernels.triton.ops import INTERPRETED, contiguous, operator, wrap_triton
from lockstep.kernels.triton.rotation import rotate_back
from lockstep.support.sizes import divide_up

_ROWS, _OUTPUTS = 64 if INTERPRETED else 1, 256


@triton.jit(do_not_specialize=["token_count", "site"])
def _embed(
    ids: tl.tensor, data: tl.tensor, scales: tl.tensor, steps: tl.tensor, residual: tl.tensor, y: tl.tensor,
    token_count: tl.tensor, slots: tl.tensor, table: tl.tensor, hidden: tl.tensor, site: tl.tensor,
    ROW_COUNT: tl.constexpr, COLUMNS: tl.constexpr, SCALE: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, OFFSET: tl.constexpr, LOW_TABLE: tl.constexpr, HIGH_TABLE: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, FLOORS: tl.constexpr, ROTATED: tl.constexpr, PTX: tl.constexpr,
    SITES: tl.constexpr, TERMS: tl.constexpr, HIDDEN: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    tokens, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * OUTPUTS
    columns, present = start + tl.arange(0, OUTPUTS)[None, :], tokens < token_count
    wanted = tl.load(ids + tokens, present, 0)
    rows = tl.minimum(tl.maximum(wanted, 0), ROW_COUNT - 1)
    if scales is None:
        values = tl.load(data + rows * COLUMNS + columns, columns < COLUMNS, 0.0).to(tl.float32)
    else:
        values = load_levels(data, rows, start, OUTPUTS, WIDTH, BITS, OFFSET, LOW_TABLE, HIGH_TABLE, False)
        groups = start // GROUP + tl.arange(0, OUTPUTS // GROUP)[None, :]
        values = values.reshape(ROWS, OUTPUTS // GROUP, GROUP).to(tl.float32)
        factors = load_factors(scales, steps, rows, groups, 0, WIDTH, GROUP, BLOCK, FLOORS)[:, :, None]
        values *= factors  # This is exact.
        if FLOORS:
            values -= load_factors(scales, steps, rows, groups, 1, WIDTH, GROUP, BLOCK, FLOORS)[:, :, None]
        values = values.reshape(ROWS, OUTPUTS)
        if ROTATED:
            values = rotate_back(values)
    if slots is not None:
        values = add_updates(
            values, tokens, present, columns, slots, table, hidden, site, SITES, TERMS, HIDDEN, tl.float32
        )
    at, inside = tokens * COLUMNS + columns, present & (columns < COLUMNS)
    values = values * SCALE if residual is None else tl.fma(values, SCALE, tl.load(residual + at, inside, 0.0))
    tl.store(y + at, tl.where(rows == wanted, values, float("nan")), inside)


def _output(ids: Tensor, columns: int, *_: object) -> Tensor:
    return ids.new_empty(ids.shape[0], columns, dtype=torch.float32)


@operator(
    "triton_embed",
    "(Tensor ids, int columns, Tensor data, Tensor? scales, Tensor? steps, str format, float scale, Tensor? residual,"
    " Tensor? slots, Tensor? table, Tensor? in_use, int site, int max_rank) -> Tensor",
    _output,
)
def embed(
    ids: Tensor, columns: int, data: Tensor, scales: Tensor | None, steps: Tensor | None, format: str, scale: float,
    residual: Tensor | None, slots: Tensor | None, table: Tensor | None, in_use: Tensor | None, site: int,
    max_rank: int,
) -> Tensor:  # fmt: skip
    """A quantised row has the bits of `formats.quantized.dequantize`. A row that the matrix lacks is NaN."""
    ids, columns, tokens = ids.contiguous(), int(columns), ids.shape[0]
    y, updates = _output(ids, columns), shrink(ids, None, slots, table, in_use, site, max_rank)
    wrap_triton(_embed)[divide_up(tokens, _ROWS), divide_up(columns, _OUTPUTS)](
        ids, *contiguous(data, scales, steps, residual), y, tokens, ROW_COUNT=int(data.shape[0]), COLUMNS=columns,
        SCALE=float(scale), **constants_of(SCHEMES.get(format, data.dtype), columns), **updates._asdict(), ROWS=_ROWS,
        OUTPUTS=_OUTPUTS,
    )  # fmt: skip
    return y
