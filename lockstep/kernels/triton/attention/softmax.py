"""The arithmetic of attention's softmax, which no tile and no sharing of the spans changes.

The sums over some keys are three values for each row: the `peak` of its scores, which are logarithms to base 2, the
`total` of its weights `2 ** (score - peak)`, and the `output`, which is the values times those weights. Keys that a
row does not see leave all three as they are, to the bit, because they multiply by exactly 1 and add exactly 0.
"""

import math

import triton
import triton.language as tl

from lockstep.kernels.triton.arithmetic import add_product, round_to

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def no_sums(ROWS: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sums over no keys. The peak is finite, so that a row which sees nothing stays 0 and not NaN."""
    return tl.full((ROWS,), -1e30, tl.float32), tl.full((ROWS,), 0, tl.float32), tl.full((ROWS, LANES), 0, tl.float32)


@triton.jit
def to_scores(products: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP != 0:
        below_cap = 1 / (tl.exp2(products * (2 * SCALE * _LOG2_E / SOFTCAP)) + 1)
        scores = tl.fma(below_cap, -2 * SOFTCAP * _LOG2_E, SOFTCAP * _LOG2_E)
    else:
        scores = products * (SCALE * _LOG2_E)
    return scores


@triton.jit
def _sum_by_halves(x: tl.tensor) -> tl.tensor:
    """The sums of rows of up to 64 columns, in a fixed order: each step adds the right half to the left.

    A thread holds every eighth column of a tensor core's result, so threads exchange less than in `ordered_sum`.
    """
    for _ in tl.static_range(6):
        if x.shape[1] > 1:
            x = tl.sum(x.reshape(x.shape[0], 2, x.shape[1] // 2), 1)
    return x.reshape(x.shape[0])


@triton.jit
def add_block(
    peak: tl.tensor, total: tl.tensor, output: tl.tensor, units: tl.tensor,
    scores: tl.tensor, values: tl.tensor, scales: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Add a block of keys to a span's sums. Hidden keys score minus infinity, and their values are finite.

    Int8 values come with `scales`. The weights take those on and are divided by the row's `units`, the largest such
    weight so far, so that they fit in float16. The output is then a multiple of the units.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = tl.fma(total, decay, _sum_by_halves(weights))
    if scales is not None:
        weights, kept = tl.where(weights > 0, weights * scales[None, :], 0.0), decay * units
        units = tl.maximum(tl.maximum(kept, tl.max(weights, 1)), 1e-30)
        # A GPU's quick division need not give 1 for equal numbers.
        weights, decay = weights * (1 / units)[:, None], tl.where(kept == units, 1.0, kept / units)
    return new_peak, total, add_product(round_to(weights, values.dtype), values, output * decay[:, None]), units


@triton.jit
def fold(
    peak: tl.tensor, total: tl.tensor, output: tl.tensor,
    next_peak: tl.tensor, next_total: tl.tensor, next_output: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Join the sums over some spans with those over the next one. Folding with `no_sums` changes nothing."""
    new_peak = tl.maximum(peak, next_peak)
    decay, weight = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    output = tl.fma(output, decay[:, None], next_output * weight[:, None])
    return new_peak, tl.fma(total, decay, next_total * weight), output


@triton.jit
def average(peak: tl.tensor, total: tl.tensor, output: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The result of attention, from the sums over all keys of rows that belong to the query heads `head`."""
    if sinks is not None:
        total += tl.exp2(tl.fma(tl.load(sinks + head).to(tl.float32), _LOG2_E, -peak))
    return output * (1 / tl.where(total == 0, 1.0, total))[:, None]
