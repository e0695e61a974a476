"""The gated convolution, in one launch. A program takes a few channels through all the tokens, a tile at a time."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.ops import convolution as contract
from lockstep.kernels.triton.arithmetic import loop_bound
from lockstep.kernels.triton.history import convolve, keep_histories
from lockstep.kernels.triton.ops import operator, wrap_triton
from lockstep.kernels.triton.tiles import tiles
from lockstep.support.sizes import divide_up


@triton.jit(do_not_specialize=["tokens", "first_snapshot"])
def _convolution(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, state: tl.tensor, handovers: tl.tensor, pending: tl.tensor,
    y: tl.tensor, tokens: tl.tensor, first_snapshot: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    SNAPSHOT: tl.constexpr = (TAPS - 1) * CHANNELS
    histories = state + tl.cast(first_snapshot, tl.int64) * SNAPSHOT
    rows, channels = (
        tl.arange(0, ROWS).to(tl.int64)[:, None],
        tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :],
    )
    offsets = tl.full((1, OUTPUTS), 0, tl.float32) if bias is None else tl.load(bias + channels, channels < CHANNELS)
    for first in range(0, loop_bound(tokens), ROWS):
        token = rows + first
        present = (token < tokens) & (channels < CHANNELS)
        after = tl.load(x + (3 * token + 1) * CHANNELS + channels, present)
        total = convolve(
            x, x + 2 * CHANNELS, weight, offsets, histories, pending, handovers, token, tokens, channels, present,
            3 * CHANNELS, CHANNELS, TAPS, SNAPSHOT,
        )  # fmt: skip
        tl.store(y + token * CHANNELS + channels, after * total, present)
    tl.debug_barrier()  # No other program has these channels, so after this nobody reads their old histories.
    for first in range(0, loop_bound(tokens), ROWS):
        token = rows + first
        present = (token < tokens) & (channels < CHANNELS)
        keep_histories(histories, pending, handovers, token, tokens, channels, present, CHANNELS, TAPS, SNAPSHOT)


@operator("triton_convolution", contract.ARGUMENTS, contract.empty_output, mutates=("state",))
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, layer: int, handovers: Tensor) -> Tensor:
    """See `kernels.ops.convolution`."""
    tokens, channels, taps = x.shape[0], int(weight.shape[0]), int(weight.shape[2])
    contract.check_state(state, layer, (taps - 1, channels))
    x, weight, handovers = x.contiguous(), weight.contiguous(), handovers.contiguous()
    bias = None if bias is None else bias.contiguous()
    y, pending = contract.empty_output(x, weight), x.new_empty(tokens, taps - 1, channels)
    for tile, chosen in tiles("convolution", tokens):
        wrap_triton(_convolution)[(chosen * divide_up(channels, tile["OUTPUTS"]),)](
            x, weight, bias, state, handovers, pending, y, tokens, layer * state.shape[1], CHANNELS=channels, TAPS=taps,
            **tile,
        )  # fmt: skip
    return y
