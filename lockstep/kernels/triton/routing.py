"""Chooses each token's experts, and lists each expert's tokens, so that a tile of a product has one expert.

A pair is a token with one of its choices, numbered `token * chosen + choice`. Pairs 1, 2 and 5 chose expert 1 here:

    choices   token 0: 2 1    token 1: 1 0    token 2: 2 1
    pairs     expert 0: 3     expert 1: 1 2 5    expert 2: 0 4
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.ops.experts import Routing
from lockstep.kernels.triton.activations import sigmoid
from lockstep.kernels.triton.arithmetic import loop_bound, ordered_sum
from lockstep.kernels.triton.ops import INTERPRETED, power_of_two, wrap_triton
from lockstep.support.sizes import divide_up

_ROUTED_TOKENS, _LISTED_PAIRS = 64 if INTERPRETED else 1, 1024


@triton.jit(do_not_specialize=["token_count"])
def _route(
    logits: tl.tensor, preferences: tl.tensor, scales: tl.tensor, choices: tl.tensor, weights: tl.tensor,
    token_count: tl.tensor, COLUMNS: tl.constexpr, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, PLACES: tl.constexpr,
) -> None:  # fmt: skip
    """Write each token's experts from its best to its worst, and their weights."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes, places = tl.arange(0, LANES)[None, :], tl.arange(0, PLACES)[None, :]
    scores = tl.load(logits + tokens * COLUMNS + lanes, (tokens < token_count) & (lanes < EXPERTS), 0.0)
    scores = tl.where(lanes < EXPERTS, scores, float("-inf"))
    if SIGMOID:
        scores = sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores = tl.div_rn(scores, ordered_sum(scores))
    ranks = scores if preferences is None else scores + tl.load(preferences + lanes, lanes < EXPERTS, 0.0)
    ranks = tl.where(ranks == ranks, ranks, float("inf"))  # NaN is chosen, so that it reaches the logits.
    is_left = tl.broadcast_to(lanes < EXPERTS, ROWS, LANES)
    own, own_weights = tl.full((ROWS, PLACES), 0, tl.int32), tl.full((ROWS, PLACES), 0, tl.float32)
    for place in range(CHOSEN):
        peak = tl.max(tl.where(is_left, ranks, float("-inf")), 1, keep_dims=True)
        best = tl.min(tl.where(is_left & (ranks == peak), lanes, LANES), 1, keep_dims=True)
        weight = tl.sum(tl.where(lanes == best, scores, 0.0), 1, keep_dims=True)
        own, own_weights = tl.where(places == place, best, own), tl.where(places == place, weight, own_weights)
        is_left &= lanes != best
    if NORMALIZED:
        own_weights = tl.div_rn(own_weights, ordered_sum(own_weights) + 1e-20)
    if scales is not None:
        own_weights *= tl.load(scales + own)
    inside = (tokens < token_count) & (places < CHOSEN)
    tl.store(choices + tokens * CHOSEN + places, own, inside)
    tl.store(weights + tokens * CHOSEN + places, own_weights, inside)


@triton.jit(do_not_specialize=["token_count"])
def _enlist(
    choices: tl.tensor, members: tl.tensor, counts: tl.tensor, token_count: tl.tensor, CHOSEN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """List the pairs of one expert."""
    expert, count = tl.program_id(0).to(tl.int64), tl.full((), 0, tl.int32)
    for start in range(0, loop_bound(token_count * CHOSEN), STEP):
        pairs = start + tl.arange(0, STEP)
        is_own = (tl.load(choices + pairs, pairs < token_count * CHOSEN, -1) == expert).to(tl.int32)
        tl.store(members + expert * token_count + count + tl.cumsum(is_own, 0) - 1, pairs, is_own > 0)
        count += tl.sum(is_own)
    tl.store(counts + expert, count)


@triton.jit
def find_members(
    members: tl.tensor, counts: tl.tensor, token_count: tl.tensor, block: tl.tensor, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Every expert's list is cut into blocks of `ROWS`. This gives one block's expert, its pairs, and which exist.

    Past the last block, the expert is `EXPERTS`.
    """
    experts = tl.arange(0, _power_of_two(EXPERTS))
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    blocks = (sizes + (ROWS - 1)) // ROWS
    is_before = (tl.cumsum(blocks, 0) <= block) & (experts < EXPERTS)
    expert = tl.sum(is_before.to(tl.int32)).to(tl.int64)
    places = (block - tl.sum(tl.where(is_before, blocks, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
    present = places < tl.sum(tl.where(experts == expert, sizes, 0))
    return expert, tl.load(members + expert * token_count + places, present, 0).to(tl.int64), present


@triton.constexpr_function
def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Members(NamedTuple):
    pairs: Tensor  # It is int32 `[experts * tokens]`, with room for every token in each expert's list.
    counts: Tensor  # These are the lengths of the lists.
    tokens: int
    chosen: int

    @property
    def experts(self) -> int:
        return int(self.counts.shape[0])

    def most_blocks(self, rows: int) -> int:
        """However the tokens choose, the lists make no more blocks of so many rows."""
        pairs = self.tokens * self.chosen
        return torch.sym_min(pairs, pairs // rows + self.experts)


def route(logits: Tensor, routing: Routing) -> tuple[Members, Tensor]:
    """The experts' lists, and the weight of each pair."""
    tokens, experts, chosen = logits.shape[0], int(routing.experts), int(routing.chosen)
    choices, weights = logits.new_empty(tokens, chosen, dtype=torch.int32), logits.new_empty(tokens, chosen)
    wrap_triton(_route)[(divide_up(tokens, _ROUTED_TOKENS),)](
        logits, routing.preferences, routing.scales, choices, weights, tokens, COLUMNS=int(logits.shape[1]),
        EXPERTS=experts, CHOSEN=chosen, SIGMOID=routing.sigmoid, NORMALIZED=routing.normalized, ROWS=_ROUTED_TOKENS,
        LANES=power_of_two(experts), PLACES=power_of_two(chosen), num_warps=1,
    )  # fmt: skip
    members = Members(choices.new_empty(experts * tokens), choices.new_empty(experts), tokens, chosen)
    wrap_triton(_enlist)[(experts,)](choices, members.pairs, members.counts, tokens, CHOSEN=chosen, STEP=_LISTED_PAIRS)
    return members, weights
