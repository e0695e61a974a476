"""Causal convolutions over runs of tokens, for both kinds of recurrent layer.

`kernels.ops.convolution` describes the handovers. A snapshot's history is its last inputs, `[TAPS - 1, CHANNELS]`,
oldest first. All tokens are convolved side by side, and a pass may overwrite a snapshot that it reads. So `convolve`
writes no snapshot: it leaves each new history in a `pending` tensor, `[tokens, TAPS - 1, CHANNELS]`. Once all the
reading is over, `keep_histories` copies those to their snapshots.

In both, `token` is an int64 column, `channels` is a tile or a row, and `present` is a tile that masks them. `histories`
points at the history of the layer's first snapshot, and `SNAPSHOT` is the distance to the next one.
"""

import triton
import triton.language as tl

from lockstep.kernels.ops import convolution as contract

READ, WRITE, NONE = map(tl.constexpr, (contract.READ, contract.WRITE, contract.NONE))


@triton.jit
def convolve(
    x: tl.tensor, factors: tl.tensor, weight: tl.tensor, total: tl.tensor, histories: tl.tensor, pending: tl.tensor,
    handovers: tl.tensor, token: tl.tensor, tokens: tl.tensor, channels: tl.tensor, present: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, SNAPSHOT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total` plus the convolution of `x`, or of `x * factors`, from the newest tap on. Both have rows of `WIDTH`."""
    PAST: tl.constexpr = TAPS - 1
    writes = tl.load(handovers + 2 * token + WRITE, token < tokens, NONE) != NONE
    # Once the taps have gone back past the start of a token's run, these are its snapshot and a row of that history.
    snapshot, row = tl.full(token.shape, NONE, tl.int64), tl.full(token.shape, PAST, tl.int64)
    for age in tl.static_range(TAPS):
        source = token - age
        in_run = present & (snapshot == NONE) & (source >= 0)
        inputs = tl.load(x + source * WIDTH + channels, in_run, 0.0)
        if factors is not None:
            inputs *= tl.load(factors + source * WIDTH + channels, in_run, 0.0)
        if age > 0:
            stored = tl.load(histories + snapshot * SNAPSHOT + row * CHANNELS + channels, present & (snapshot >= 0))
            inputs = tl.where(snapshot >= 0, stored, inputs)
        total = tl.fma(tl.load(weight + channels * TAPS + (PAST - age), channels < CHANNELS, 0.0), inputs, total)
        if age < PAST:
            tl.store(pending + (token * PAST + (PAST - 1 - age)) * CHANNELS + channels, inputs, present & writes)
            read = tl.load(handovers + 2 * source + READ, (token < tokens) & (source >= 0), NONE)
            snapshot = tl.where(snapshot == NONE, read, snapshot)
            row = tl.where(snapshot == NONE, row, row - 1)
    return total


@triton.jit
def keep_histories(
    histories: tl.tensor, pending: tl.tensor, handovers: tl.tensor, token: tl.tensor, tokens: tl.tensor,
    channels: tl.tensor, present: tl.tensor, CHANNELS: tl.constexpr, TAPS: tl.constexpr, SNAPSHOT: tl.constexpr,
) -> None:  # fmt: skip
    """Copy the `pending` history of each token that writes a snapshot."""
    snapshot = tl.load(handovers + 2 * token + WRITE, token < tokens, NONE)
    wanted = present & (snapshot != NONE)
    for row in tl.static_range(TAPS - 1):
        inputs = tl.load(pending + (token * (TAPS - 1) + row) * CHANNELS + channels, wanted)
        tl.store(histories + snapshot * SNAPSHOT + row * CHANNELS + channels, inputs, wanted)
