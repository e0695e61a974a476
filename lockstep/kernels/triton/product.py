"""The one kernel behind `linear` and the experts: a product with all that comes before and after it folded in.

A program makes a tile of rows by outputs, and sums all of their columns itself. No sum is split over programs, so
nothing has to be merged, and the order is the same for one row as for thousands.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.formats.quantized import SCHEMES, Scheme
from lockstep.kernels.ops.norm import Norm
from lockstep.kernels.triton.activations import activate, activate_gated, soft_cap
from lockstep.kernels.triton.adapters import NO_UPDATES, Updates, add_updates
from lockstep.kernels.triton.decoding import constants_of
from lockstep.kernels.triton.operands import open_rows, stage
from lockstep.kernels.triton.ops import (
    INTERPRETED,
    all_registers,
    power_of_two,
    target_architecture,
    targets_amd,
    wrap_triton,
)
from lockstep.kernels.triton.routing import Members, find_members
from lockstep.kernels.triton.sums import dense_sums, quantized_sums
from lockstep.kernels.triton.tiles import Tile, tiles
from lockstep.support.sizes import divide_up

_WIDE = 4096  # A matrix with so many outputs fills a GPU with larger tiles.
_AMD_ROWS = 16  # AMD's matrix cores take no fewer.
_FINISHING: Tile = {"ROWS": 8, "OUTPUTS": 128, "STEP": 0}


@triton.jit(do_not_specialize=["row_count", "site"])
def _product(
    x: tl.tensor, x_scales: tl.tensor, x_sums: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor,
    data: tl.tensor, scales: tl.tensor, steps: tl.tensor, y: tl.tensor, row_count: tl.tensor,
    bias: tl.tensor, times: tl.tensor, residual: tl.tensor,
    slots: tl.tensor, table: tl.tensor, hidden: tl.tensor, site: tl.tensor, members: tl.tensor, counts: tl.tensor,
    OUTPUT_COUNT: tl.constexpr, COLUMNS: tl.constexpr, EPS: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, OFFSET: tl.constexpr, LOW_TABLE: tl.constexpr, HIGH_TABLE: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, FLOORS: tl.constexpr, ROTATED: tl.constexpr, PTX: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr, SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr, SITES: tl.constexpr, TERMS: tl.constexpr, HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr, REPEATS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """With `members`, `row_count` counts tokens. Without `data`, `x` is the product, which only has to be finished."""
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    matrix_rows = tl.minimum(outputs, OUTPUT_COUNT - 1)  # Past the end the last one repeats, and its sums are dropped.
    if members is None:
        rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        present = rows < row_count
    else:
        expert, rows, present = find_members(members, counts, row_count, tl.program_id(0), EXPERTS, ROWS)
        if expert == EXPERTS:
            return
        matrix_rows += expert * OUTPUT_COUNT

    inputs = rows // REPEATS
    if data is None:
        totals = tl.load(x + rows * OUTPUT_COUNT + matrix_rows[None, :], present, 0.0).to(tl.float32)
    else:
        starts = x + inputs * (COLUMNS if x_scales is None else WIDTH)
        source = open_rows(starts, present, norm_weight, norm_bias, COLUMNS, EPS)
        if scales is None:
            totals = dense_sums(source, norm_weight, norm_bias, data, matrix_rows, COLUMNS, STEP)
        else:
            totals = quantized_sums(
                source, norm_weight, norm_bias, inputs, x_scales, x_sums, data, scales, steps, matrix_rows,
                COLUMNS, WIDTH, BITS, OFFSET, LOW_TABLE, HIGH_TABLE, GROUP, BLOCK, FLOORS, ROTATED, PTX, STEP, STAGES,
            )  # fmt: skip

    if slots is not None:
        DTYPE: tl.constexpr = tl.float32 if BITS == 32 else tl.bfloat16
        totals = add_updates(
            totals, rows, present, outputs[None, :], slots, table, hidden, site, SITES, TERMS, HIDDEN, DTYPE
        )
    if bias is not None:  # With a plain sum, Triton would start a product of one step from the bias.
        totals = tl.fma(tl.load(bias + matrix_rows[None, :]), 1.0, totals)
    totals = activate_gated(totals, ACTIVATION, LIMIT, SLOPE) if GATED else activate(totals, ACTIVATION)
    if SOFTCAP != 0:
        totals = soft_cap(totals, SOFTCAP)
    RESULTS: tl.constexpr = OUTPUT_COUNT // (1 + GATED)
    results = tl.program_id(1) * totals.shape[1] + tl.arange(0, totals.shape[1])[None, :]
    at, inside = rows * RESULTS + results, present & (results < RESULTS)
    if times is not None:
        totals *= tl.load(times + at, inside, 0.0)
    # Adding zero rounds a product that has gone before, so that the compiler cannot fuse it with the residual.
    totals = totals * SCALE if residual is None else tl.fma(totals + 0.0, SCALE, tl.load(residual + at, inside, 0.0))
    tl.store(y + at, totals, inside)


class Weights(NamedTuple):
    """The tensors of a `Matrix`, and the name of its format."""

    data: Tensor
    scales: Tensor | None
    steps: Tensor | None
    format: str

    @property
    def form(self) -> Scheme | torch.dtype:
        return SCHEMES.get(self.format, self.data.dtype)


class Finish(NamedTuple):
    """The kernel's arguments for what follows the product. `ops.linear` and `ops.experts` describe them."""

    bias: Tensor | None = None
    times: Tensor | None = None
    residual: Tensor | None = None
    ACTIVATION: str = "none"
    GATED: bool = False
    LIMIT: float = 0.0
    SLOPE: float = 0.0
    SOFTCAP: float = 0.0
    SCALE: float = 1.0


def multiply(
    x: Tensor, norm: Norm | None, weights: Weights, finish: Finish, updates: Updates = NO_UPDATES,
    members: Members | None = None, repeats: int = 1,
) -> Tensor:  # fmt: skip
    """With `members`, `weights` is a stack of experts, and each row of `x` serves `repeats` rows of the result."""
    experts, rows, form = members.experts if members else 1, x.shape[0] * repeats, weights.form
    outputs, columns = int(weights.data.shape[0]) // experts, int(x.shape[1])
    y = x.new_empty(rows, outputs // (1 + finish.GATED))
    # A quantised product's small tiles cannot be padded for AMD's matrix cores, which the adapters' part has to use.
    padding = _AMD_ROWS if isinstance(form, Scheme) and updates.slots is not None and targets_amd() else 0
    chosen = list(tiles(_entry(form, outputs), divide_up(rows, experts) + padding))
    stagers = [factor for tile, factor in chosen if tile.get("STAGED")]
    staged = stage(x, norm, form, sum(stagers)) if stagers else None
    for tile, factor in chosen:
        sizes = _sizes(tile, form, outputs, updates)
        inputs, own_norm = (staged, None) if staged and tile.get("STAGED") else ((x, None, None), norm)
        weight, bias, eps = own_norm or (None, None, 0.0)
        blocks = members.most_blocks(sizes["ROWS"]) if members else divide_up(rows, sizes["ROWS"])
        wrap_triton(_product)[factor * blocks, divide_up(outputs, sizes["OUTPUTS"])](
            *inputs, weight, bias, weights.data, weights.scales, weights.steps, y, members.tokens if members else rows,
            members=members and members.pairs, counts=members and members.counts, EXPERTS=experts, REPEATS=repeats,
            OUTPUT_COUNT=outputs, COLUMNS=columns, EPS=float(eps), **constants_of(form, columns),
            **finish._asdict(), **updates._asdict(), **sizes,
        )  # fmt: skip
    return y


def multiply_by_vendor(x: Tensor, norm: Norm | None, data: Tensor, finish: Finish, updates: Updates) -> Tensor:
    """The same for a dense matrix, through PyTorch's product, which rounds its result to the matrix's type."""
    product = stage(x, norm, data.dtype)[0] @ data.T
    rows, outputs = x.shape[0], int(data.shape[0])
    y, sizes = x.new_empty(rows, outputs // (1 + finish.GATED)), _sizes(_FINISHING, data.dtype, outputs, updates)
    wrap_triton(_product)[divide_up(rows, sizes["ROWS"]), divide_up(outputs, sizes["OUTPUTS"])](
        product, None, None, None, None, None, None, None, y, rows, members=None, counts=None, EXPERTS=1, REPEATS=1,
        OUTPUT_COUNT=outputs, COLUMNS=0, EPS=0.0, **constants_of(data.dtype, 0),
        **finish._asdict(), **updates._asdict(), **sizes,
    )  # fmt: skip
    return y


def _entry(form: Scheme | torch.dtype, outputs: int) -> str:
    if form == torch.float32:
        return "float32 product"
    kind = "quantized" if isinstance(form, Scheme) else "16-bit"
    return f"wide {kind} product" if outputs >= _WIDE else f"{kind} product"


def _sizes(tile: Tile, form: Scheme | torch.dtype, outputs: int, updates: Updates) -> Tile:
    """A tile as arguments of the kernel, fitted to the matrix."""
    sizes = {name: size for name, size in tile.items() if name != "STAGED"} | {"STAGES": tile.get("num_stages", 1)}
    sizes["OUTPUTS"] = min(tile["OUTPUTS"] * (16 if INTERPRETED else 1), max(16, power_of_two(outputs)))
    if isinstance(form, Scheme):
        if not tile.get("STAGED"):  # Rows are rounded in whole units of their padding.
            sizes["STEP"] = max(tile["STEP"], form.padded(1) // form.group)
        elif form.group < 32 and target_architecture() == 80:  # Such levels are widened to float16, and would spill.
            sizes["OUTPUTS"] = min(64, sizes["OUTPUTS"])
    elif targets_amd():  # It also has less shared memory.
        sizes |= {"ROWS": max(_AMD_ROWS, tile["ROWS"]), "STEP": min(128, tile["STEP"])}
    if updates.slots is not None or form == torch.float32:
        sizes |= all_registers(tile.get("num_warps", 4))
    return sizes
