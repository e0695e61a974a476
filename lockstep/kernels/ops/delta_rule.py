"""The gated delta rule (Yang et al. 2024), with the short convolution before it and the gated norm after it.

Each value head has a `memory` `[key size, value size]`, which maps keys to values. For each token:

    memory *= exp(-exp(log_rate) * softplus(step + step_bias))
    memory += outer(key, value - key @ memory) * sigmoid(strength)
    output = rms_norm(query @ memory) * silu(gate)

Prefill goes token by token too. The usual chunked form is quicker on a GPU, but its bits depend on where chunks fall.

A snapshot holds the memories, in an order that is up to the back end, and then the convolution's last inputs.
`kernels.ops.convolution` says how handovers name the snapshots.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.library import Backend, call, declare, library
from lockstep.kernels.ops.convolution import NONE, ZEROS
from lockstep.support.sizes import round_up

_VALUE_UNIT = 64  # This is `DeltaRule::kValueUnit` in csrc/kernels.h.


class DeltaHeads(NamedTuple):
    """One layer's weights and sizes. Neighbouring value heads share a key head."""

    weight: Tensor  # `[channels, 1, taps]`, for the channels of the queries, the keys and the values.
    log_rates: Tensor  # `[value heads]`
    step_bias: Tensor  # `[value heads]`
    norm_weight: Tensor  # `[value size]`
    eps: float
    key_heads: int
    key_size: int


def snapshot_size(heads: DeltaHeads) -> int:
    channels, _, taps = heads.weight.shape
    memories = len(heads.log_rates) * heads.key_size * round_up(len(heads.norm_weight), _VALUE_UNIT)
    return memories + (taps - 1) * channels


def delta_rule(
    x: Tensor, heads: DeltaHeads, state: Tensor, layer: int, handovers: Tensor, *, backend: Backend
) -> Tensor:
    """The outputs, float32 `[tokens, value heads * value size]`. `state` is `[layers, snapshots, snapshot size]`.

    A row of `x` has all the heads' queries, and then their keys, values, gates, strengths and steps.
    """
    op = getattr(torch.ops.lockstep, f"{backend}_delta_rule")
    return call(op.default, x, *heads, state, layer, handovers)


def _reference(
    x: Tensor, weight: Tensor, log_rates: Tensor, step_bias: Tensor, norm_weight: Tensor, eps: float, key_heads: int,
    key_size: int, state: Tensor, layer: int, handovers: Tensor,
) -> Tensor:  # fmt: skip
    (channels, _, taps), heads, size = weight.shape, len(log_rates), len(norm_weight)
    inputs, gates, strengths, steps = x.split([channels, heads * size, heads, heads], dim=1)
    decays, strengths = (-log_rates.exp() * functional.softplus(steps + step_bias)).exp(), strengths.sigmoid()
    snapshots, own, outputs = state[layer], state.new_zeros(state.shape[2]), x.new_empty(len(x), heads, 1, size)
    memory = own[: heads * key_size * size].view(heads, key_size, size)
    past = own[len(own) - (taps - 1) * channels :].view(taps - 1, channels)
    for token, (read, write) in enumerate(handovers.tolist()):
        if read != NONE:
            own[:] = 0 if read == ZEROS else snapshots[read]
        window = torch.cat([past, inputs[token, None]])
        past.copy_(window[1:])
        convolved = functional.silu((window * weight[:, 0].T).sum(dim=0))
        pair = convolved[: 2 * key_heads * key_size].view(2, key_heads, 1, key_size)
        pair = pair * (pair.square().sum(dim=3, keepdim=True) + 1e-6).rsqrt()
        query, key = pair[:, :, None].expand(-1, -1, heads // key_heads, -1, -1).flatten(1, 2)
        memory *= decays[token, :, None, None]
        error = convolved[2 * key_heads * key_size :].view(heads, 1, size) - key @ memory
        memory += key.mT * (error * strengths[token, :, None, None])
        outputs[token] = query @ memory * key_size**-0.5
        if write != NONE:
            snapshots[write] = own
    return functional.rms_norm(outputs, (size,), norm_weight, eps).flatten(1) * functional.silu(gates)


def empty_output(
    x: Tensor, weight: Tensor, log_rates: Tensor, step_bias: Tensor, norm_weight: Tensor, *_: object
) -> Tensor:
    return x.new_empty(x.shape[0], log_rates.shape[0] * norm_weight.shape[0])


ARGUMENTS = (
    "(Tensor x, Tensor weight, Tensor log_rates, Tensor step_bias, Tensor norm_weight, float eps, int key_heads,"
    " int key_size, Tensor(a!) state, int layer, Tensor handovers) -> Tensor"
)
declare("cpu_delta_rule" + ARGUMENTS)(empty_output)
declare("reference_delta_rule" + ARGUMENTS)(empty_output)
library.impl("reference_delta_rule", _reference, "CompositeExplicitAutograd")
