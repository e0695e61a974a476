"""Where a sequence's keys are cut into spans and blocks. These sizes fix the order of attention's sums.

The first 32 spans have `SPAN` keys each. After that their length doubles every 16 spans, so that 128k keys are only
96 spans to store and to fold:

    span       0 ... 31    32 ... 47    48 ... 63    64 ... 79
    first key  0           8192         16384        32768
    length     256         512          1024         2048

Under a window of up to 8192 keys all spans stay short, or the whole window would soon lie in one.
"""

import torch
import triton
import triton.language as tl

SPAN = 256
_SPAN, _SHORT_WINDOW = tl.constexpr(SPAN), tl.constexpr(32 * SPAN)


def block_size(lanes: int, dtype: torch.dtype) -> int:
    """How many keys are weighed at once, for heads padded to `lanes`. It divides `SPAN`."""
    # Float32 goes without tensor cores, which would round it, and int8 levels are widened in registers.
    numbers = {torch.float32: 1024, torch.int8: 4096}.get(dtype, 8192)
    return min(64, max(16, numbers // lanes))


@triton.jit
def span_of(key: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The span that holds the key at an int32 index."""
    span = key // _SPAN
    if WINDOW == 0 or WINDOW > _SHORT_WINDOW:
        # The exponent of a float counts the doublings, and the next four bits count the 16 spans of each.
        span = tl.where(span < 16, span, (span.to(tl.float32).to(tl.int32, bitcast=True) >> 19) - 130 * 16)
    return span


@triton.jit
def first_key(span: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    if WINDOW == 0 or WINDOW > _SHORT_WINDOW:
        span = tl.where(span < 16, span, (16 + span % 16) << tl.maximum(span // 16 - 1, 0))
    return span * _SPAN
