"""What a model's work needs at the least. These counts hold for models that have attention in every layer."""

import math
from typing import Any

from bench.material import shape
from lockstep.kernels.ops.attention import CACHE_FORMATS
from lockstep.models.random_weights import stored_shapes


def step_bytes(model: str, stats: dict[str, Any], context: float) -> float:
    """The bytes that one decoding step of an engine with these `stats()` reads: weights, keys and values."""
    weights = stats["packed_weight_bytes"] * shape(model).share_read(weights=stats["weights"])
    return weights + cache_bytes(model, stats, context)


def cache_bytes(model: str, stats: dict[str, Any], tokens: float) -> float:
    return tokens * shape(model).cache_values() * CACHE_FORMATS[stats["cache_dtype"]].itemsize


def attention_products(model: str, length: int) -> int:
    """The multiply-adds of one layer's causal attention over a prompt: scores, and then sums of values."""
    layer = next(iter(shape(model).architecture.config.attentions))
    return 2 * layer.heads * layer.head_dim * length * (length + 1) // 2


def prefill_products(model: str, length: int) -> float:
    """The multiply-adds from a prompt of `length` tokens to its first new token.

    Only the last token has to go through the output layer. Of the last block, the others need only keys and values.
    """
    architecture = shape(model).architecture
    config, last = architecture.config, len(architecture.config.layers) - 1
    chosen = next((each.chosen / each.experts for each in config.mixtures), 1)
    total = config.vocab_size * config.dim + attention_products(model, length) * (last + 2 / (length + 1))
    for stored, sizes in stored_shapes(architecture).items():
        if len(sizes) > 1 and (part := stored.parts[0]).startswith("blocks."):
            is_for_all = not part.startswith(f"blocks.{last}.") or part.split(".")[-2] in ("key", "value")
            total += math.prod(sizes) * (chosen if stored.stack else 1) * (length if is_for_all else 1)
    return total
