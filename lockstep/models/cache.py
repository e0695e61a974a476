"""The KV cache: allocated once, with one slot for each sequence that runs at the same time."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from lockstep.kernels.library import Backend
from lockstep.kernels.ops.attention import BLOCK
from lockstep.models.config import DecoderConfig
from lockstep.support.memory import allocate_cache
from lockstep.support.sizes import round_up


class KVCache(NamedTuple):
    """Both tensors are `[layers, slots, kv_heads, capacity, width]`; see `kernels.attention`."""

    keys: Tensor
    values: Tensor

    @staticmethod
    def shape(config: DecoderConfig, slots: int, capacity: int) -> tuple[int, ...]:
        return (
            len(config.layers),
            slots,
            config.kv_heads,
            round_up(capacity, BLOCK),
            round_up(config.head_dim, BLOCK),
        )

    @classmethod
    def allocate(
        cls, config: DecoderConfig, slots: int, capacity: int, dtype: torch.dtype, device: torch.device
    ) -> Self:
        shape = cls.shape(config, slots, capacity)
        return cls(allocate_cache(shape, dtype, device), allocate_cache(shape, dtype, device))

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        """Copy indices `start` to `stop` between slots that agree before `start`. Whole blocks move."""
        blocks = slice(start - start % BLOCK, round_up(stop, BLOCK))
        for tensor in self:
            tensor[:, target, :, blocks] = tensor[:, source, :, blocks]

    def read_keys(self, layer: int, slot: int, length: int, backend: Backend) -> Tensor:
        """One slot's first keys, `[kv_heads, length, width]`."""
        keys = self.keys[layer, slot, :, : round_up(length, BLOCK)]
        if backend == "cpu":
            keys = keys.reshape(len(keys), -1, keys.shape[2], BLOCK).transpose(2, 3).flatten(1, 2)
        return keys[:, :length]


def overflow_advice(cache_dtype: torch.dtype | None) -> str:
    """What an error about logits that are not finite should add. An fp16 cache is a cause that callers can change."""
    advice = "; keys or values may be too large for the fp16 cache, so try a cache_dtype of bf16 or fp32"
    return advice if cache_dtype == torch.float16 else ""
