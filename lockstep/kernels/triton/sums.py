"""The loops of a product, as pieces of kernels. Each output is summed from its first column to its last in any tile.

They take `source` from `operands.open_rows`, and a vector of the matrix's rows. They give float32 `[rows, outputs]`.
"""

import triton
import triton.language as tl

from lockstep.kernels.triton.arithmetic import add_product, round_to, within
from lockstep.kernels.triton.decoding import load_factors, load_levels
from lockstep.kernels.triton.operands import read_rows, round_to_groups


@triton.jit
def dense_sums(
    source: tl.tuple, norm_weight: tl.tensor, norm_bias: tl.tensor, data: tl.tensor, outputs: tl.tensor,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    totals = tl.full((source[0].shape[0], outputs.shape[0]), 0, tl.float32)
    starts = data + outputs[None, :] * COLUMNS
    for start in range(0, COLUMNS, STEP):
        values = read_rows(source, norm_weight, norm_bias, start, STEP, COLUMNS)
        columns = start + tl.arange(0, STEP)[:, None]
        weights = tl.load(starts + columns, within(columns, COLUMNS), 0.0)
        totals = add_product(round_to(values, weights.dtype), weights, totals)
    return totals


@triton.jit
def quantized_sums(
    source: tl.tuple, norm_weight: tl.tensor, norm_bias: tl.tensor, rows: tl.tensor, x_scales: tl.tensor,
    x_sums: tl.tensor, codes: tl.tensor, scales: tl.tensor, steps: tl.tensor, outputs: tl.tensor,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr, OFFSET: tl.constexpr, LOW_TABLE: tl.constexpr,
    HIGH_TABLE: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, FLOORS: tl.constexpr, ROTATED: tl.constexpr,
    PTX: tl.constexpr, GROUPS: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A group's sum is an exact integer, whichever instruction makes it. Only the groups are added as floats.

    If the rows were staged, `x_scales` has their scales. `GROUPS` groups are taken at once.
    """
    ROWS: tl.constexpr = rows.shape[0]
    STEP: tl.constexpr = GROUPS * GROUP
    outputs, present = outputs[:, None], source[1]
    totals = tl.full((outputs.shape[0], ROWS), 0, tl.float32)
    for start in tl.range(0, WIDTH, STEP, num_stages=STAGES):  # Given here, the stages fetch the scales early too.
        groups = start // GROUP + tl.arange(0, GROUPS)[None, :]
        factors = load_factors(scales, steps, outputs, groups, 0, WIDTH, GROUP, BLOCK, FLOORS)[:, None, :]
        if x_scales is None:
            values = read_rows(source, norm_weight, norm_bias, start, STEP, COLUMNS)
            levels, own_scales, own_sums = round_to_groups(values, GROUP, ROTATED)
        else:
            levels = read_rows(source, None, None, start, STEP, WIDTH).reshape(ROWS * GROUPS, GROUP)
            at, inside = rows * (WIDTH // GROUP) + groups, present & within(groups, WIDTH // GROUP)
            own_scales = tl.load(x_scales + at, inside, 0.0)
            if FLOORS:
                own_sums = tl.load(x_sums + at, inside, 0.0)
        weights = load_levels(codes, outputs, start, STEP, WIDTH, BITS, OFFSET, LOW_TABLE, HIGH_TABLE, PTX)
        terms = _group_sums(weights, levels)
        if FLOORS:
            floors = load_factors(scales, steps, outputs, groups, 1, WIDTH, GROUP, BLOCK, FLOORS)[:, None, :]
            terms = tl.fma(terms, factors, -floors * own_sums.reshape(1, ROWS, GROUPS))
        else:
            terms *= factors
        totals = _add_in_order(totals, terms, own_scales.reshape(1, ROWS, GROUPS))
    return tl.trans(totals)


@triton.jit
def _group_sums(weights: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """The sums `[outputs, rows, groups]` for `weights` `[outputs, groups * group]` and `[rows * groups, group]`.

    Every group of the weights meets every group of the rows, and the pairs that match are kept. That gives all of a
    program's warps work though it has few outputs. A batched `tl.dot` would too, but Triton has miscompiled those.
    """
    OUTPUTS: tl.constexpr = weights.shape[0]
    GROUP: tl.constexpr = levels.shape[1]
    GROUPS: tl.constexpr = weights.shape[1] // GROUP
    ROWS: tl.constexpr = levels.shape[0] // GROUPS
    weights = weights.reshape(OUTPUTS * GROUPS, GROUP)
    if GROUP < 32:  # That is too short for an int8 instruction. In float16 the sums are still exact.
        pairs = tl.dot(weights.to(tl.float16), tl.trans(levels.to(tl.float16)))
    else:
        pairs = tl.dot(weights, tl.trans(levels), out_dtype=tl.int32)
    if GROUPS > 1:
        matches = tl.arange(0, GROUPS)[None, :, None, None] == tl.arange(0, GROUPS)[None, None, None, :]
        pairs = tl.sum(tl.where(matches, pairs.reshape(OUTPUTS, GROUPS, ROWS, GROUPS), 0), 3).trans(0, 2, 1)
    return pairs.reshape(OUTPUTS, ROWS, GROUPS).to(tl.float32)


@triton.jit
def _add_in_order(totals: tl.tensor, terms: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Add `terms * scales` to `totals`, for one index of their last axis after another."""
    if terms.shape[2] == 1:
        totals = tl.fma(terms.reshape(totals.shape), scales.reshape(1, totals.shape[1]), totals)
    else:
        early_terms, late_terms = _halves(terms)
        early_scales, late_scales = _halves(scales)
        totals = _add_in_order(_add_in_order(totals, early_terms, early_scales), late_terms, late_scales)
    return totals


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).trans(0, 1, 3, 2).split()
