"""A gated causal convolution over the last few tokens, one channel at a time.

A sequence's recurrent state is its last `taps - 1` inputs, and a stored copy of that is a snapshot. `handovers`, int64
`[tokens, 2]`, says for each token which snapshot to READ its state from, and which to WRITE the state after it to:

    (ZEROS, NONE)    The first token of a sequence.
    (NONE, 4)        This one carries on from the token before it, and its state is kept as snapshot 4.
    (NONE, 7)        The sequence's last token in this pass leaves snapshot 7.
    (2, 3)           Another sequence's one token. Snapshot 2 stays as it is, so forks can share it.

A pass writes a snapshot at most once, and no later run of that pass reads it. A run may write the snapshot that it
started from. It may also write one that earlier runs read, if every run from those up to itself ends without writing
any, as the pads before a row's tokens do.
"""

import torch
from torch import Tensor

from lockstep.kernels.library import Backend, call, declare, library

READ, WRITE = range(2)
NONE, ZEROS = -1, -2


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, layer: int, handovers: Tensor, *, backend: Backend
) -> Tensor:
    """`after * convolve(before * value)`, float32 `[tokens, channels]`. The three lie side by side in `x`.

    `weight` is `[channels, 1, taps]`, oldest tap first, and `state` is `[layers, snapshots, taps - 1, channels]`.
    """
    op = getattr(torch.ops.lockstep, f"{backend}_convolution")
    return call(op.default, x, weight, bias, state, layer, handovers)


def check_state(state: Tensor, layer: int, snapshot_shape: tuple[int, ...]) -> None:
    """Refuse a state that a GPU kernel would write out of bounds, since it cannot be copied into shape."""
    if state.dtype != torch.float32 or state.shape[2:] != snapshot_shape or not state.is_contiguous():
        raise ValueError(f"state must be contiguous float32, with snapshots of shape {list(snapshot_shape)}")
    if not 0 <= layer < state.shape[0]:
        raise ValueError(f"layer must be from 0 to {state.shape[0] - 1}, not {layer}")


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, layer: int, handovers: Tensor) -> Tensor:
    before, after, value = x.chunk(3, dim=1)
    inputs, past = before * value, state.new_zeros(state.shape[2:])
    windows = x.new_empty(len(x), weight.shape[2], len(weight))  # Each token's inputs, oldest first.
    for token, (read, write) in enumerate(handovers.tolist()):
        if read != NONE:
            past = torch.zeros_like(past) if read == ZEROS else state[layer, read]
        windows[token] = torch.cat([past, inputs[token, None]])
        past = windows[token, 1:]
        if write != NONE:
            state[layer, write] = past
    total = torch.zeros_like(after) if bias is None else bias.expand_as(after)
    for tap in range(weight.shape[2]):
        total = total + weight[:, 0, tap] * windows[:, tap]
    return after * total


def empty_output(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


ARGUMENTS = "(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state, int layer, Tensor handovers) -> Tensor"
declare("cpu_convolution" + ARGUMENTS)(empty_output)
declare("reference_convolution" + ARGUMENTS)(empty_output)
library.impl("reference_convolution", _reference, "CompositeExplicitAutograd")
