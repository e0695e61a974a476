"""Attention weights, worked out again from hidden states, since the fused kernels never store them."""

import torch
from torch import Tensor

from lockstep.kernels.ops.attention import probabilities, split_heads
from lockstep.models.cache import KVCache
from lockstep.models.decoder import Block, TransformerDecoder
from lockstep.models.sharding.shard import join_shards


def attention_maps(
    model: TransformerDecoder, cache: KVCache, states: Tensor, slot: int, index: int, position: int
) -> Tensor:
    """`[layers, heads, index + 1]` for the token at `index` of `slot`, from its `states` `[layers + 1, dim]`."""
    places, positions = (
        states.new_tensor(values, dtype=torch.int64) for values in ([[slot, index, index + 1]], [position])
    )
    maps = []
    for layer, (block, rotation) in enumerate(zip(model._blocks, model._rotations(positions), strict=True)):
        assert isinstance(block, Block)
        heads = block.heads()
        query, _, _ = split_heads(block.qkv(states[layer, None], norm=block.attention_norm), heads, rotation)
        keys = cache.read_keys(layer, slot, index + 1, block.backend)[:, :, : heads.size]
        maps.append(probabilities(query, keys, places, heads, None)[0])
    return join_shards(model, torch.stack(maps), dim=1)
