"""The input of a forward pass."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """A flat run of tokens from any number of sequences. Every tensor is int64.

    Prefill, decoding, scoring and checking a draft differ only in what these hold. Position and cache index are
    separate because left padding and blank filling make them differ.
    """

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    second_positions: Tensor  # [tokens], for a model with two position tables
    places: Tensor  # [tokens, 3]: cache slot, cache index, and the index that the token sees up to
    wanted: Tensor  # The tokens whose logits are wanted.
    inspected: Tensor  # The tokens whose hidden states are wanted.
