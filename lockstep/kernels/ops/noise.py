"""Exponential noise as a pure function of (seed, position, token id), the same in every back end.

The generator is Philox4x32-10 (Salmon et al. 2011), with the seed's low and high words as its key and
(token id, position, 0, 0) as its counter. The first two output words are the 64 bits of a uniform.
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def philox(counter: tuple[Tensor, Tensor, Tensor, Tensor], seed: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four random words. Each 32-bit word is held in an int64."""
    a, b, c, d = counter
    low_key, high_key = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # May wrap, which leaves the 64 bits right.
        a, b, c, d = (
            ((second >> 32) & _WORD) ^ b ^ low_key,
            second & _WORD,
            ((first >> 32) & _WORD) ^ d ^ high_key,
            first & _WORD,
        )
        low_key, high_key = (low_key + 0x9E3779B9) & _WORD, (high_key + 0xBB67AE85) & _WORD
    return a, b, c, d


def exponential_noise(seeds: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    """Float32 noise, never 0 or infinite, for int64 arguments that broadcast."""
    zero = torch.zeros_like(token_ids)
    high, low, _, _ = philox((token_ids, positions & _WORD, zero, zero), seeds)
    uniform = (high.float() + (low.float() + 0.5) * 2.0**-32) * 2.0**-32
    # Rare tokens win on small noise, which comes from small uniforms, where float32 is dense.
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))
