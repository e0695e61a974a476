"""A gated causal convolution over the last few tokens, one channel at a time.

A sequence's recurrent state is its last `taps - 1` inputs, and a stored copy of that is a snapshot. `handovers`, int64
`[tokens, 2]`, says for each token which snapshot to READ its state from, and which to WRITE the state after it to:

    (ZEROS, NONE)    The first token of a sequence.
    (NONE, 4)        This one carries on from the token before it, and its state is kept as snapshot 4.
    (NONE, 7)        The sequence's last token in this pass leaves snapshot 7.
    (2, 3)           Another sequence's one token. Snapshot 2 stays as it is, so forks can share it.

A run of tokens may write the snapshot that it started from, but no snapshot that another run reads. The last one
is scratch, which the reference fills with what nobody asked for.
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
    op = torch.ops.lockstep.cpu_convolution if backend == "cpu" else torch.ops.lockstep.reference_convolution
    return call(op.default, x, weight, bias, state, layer, handovers)


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, layer: int, handovers: Tensor) -> Tensor:
    """It reads nothing back to the host, so a CUDA graph can hold it."""
    before, after, value = x.chunk(3, dim=1)
    past, tokens = state.shape[2], torch.arange(len(x), device=x.device)
    starts = tokens.masked_fill(handovers[:, READ] == NONE, 0).cummax(dim=0).values  # Where each token's run starts.
    snapshots = handovers[starts, READ]
    # For each token and tap, the token whose input it takes. Those before the run's start come from its snapshot.
    sources = tokens[:, None] + torch.arange(-past, 1, device=x.device)
    ages = starts[:, None] - sources
    stored = state[layer, snapshots.clamp(min=0)[:, None], (past - ages).clamp(max=past - 1)]
    stored = stored.masked_fill((snapshots < 0)[:, None, None], 0)
    windows = torch.where((ages > 0)[..., None], stored, (before * value)[sources.clamp(min=0)])
    state[layer, handovers[:, WRITE]] = windows[:, 1:]  # As an index, NONE is the scratch snapshot.
    total = torch.zeros_like(after) if bias is None else bias.expand_as(after)
    for tap in range(past + 1):
        total = total + weight[:, 0, tap] * windows[:, tap]
    return after * total


def _convolution_shape(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


_ARGUMENTS = "(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state, int layer, Tensor handovers) -> Tensor"
declare("cpu_convolution" + _ARGUMENTS)(_convolution_shape)
declare("reference_convolution" + _ARGUMENTS)(_convolution_shape)
library.impl("reference_convolution", _reference, "CompositeExplicitAutograd")
