"""The models that the check runs, as `config.json` contents. The two that are timed have the sizes of Qwen3's."""

from typing import Any

_QWEN3 = {
    "model_type": "qwen3", "dtype": "bfloat16", "vocab_size": 151_936, "max_position_embeddings": 40_960,
    "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-6,
}  # fmt: skip


def _shape(layers: int, dim: int, hidden_dim: int, heads: int, *, tied: bool, **others: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": dim, "intermediate_size": hidden_dim}
    return _QWEN3 | sizes | {"num_attention_heads": heads, "tie_word_embeddings": tied} | others


def _mixture(experts: int, chosen: int, hidden_dim: int) -> dict[str, Any]:
    sizes = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": hidden_dim}
    return {"model_type": "qwen3_moe", "norm_topk_prob": True} | sizes


def _hybrid(heads: int, size: int) -> dict[str, Any]:
    """A gated delta network, and then attention."""
    return {
        "model_type": "qwen3_5_text", "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": heads, "linear_num_value_heads": heads, "linear_key_head_dim": size,
        "linear_value_head_dim": size,
    }  # fmt: skip


SHAPES = {
    "0.6B": _shape(28, 1024, 3072, 16, tied=True),
    "8B": _shape(36, 4096, 12_288, 32, tied=False),
    # These have two blocks each, so a CPU can run them as the judge.
    "dense": _shape(2, 1024, 3072, 16, tied=False, vocab_size=50_257),
}
SHAPES["mixture"] = SHAPES["dense"] | _mixture(32, 4, 768)
SHAPES["hybrid"] = SHAPES["dense"] | _hybrid(16, 128) | {"head_dim": 256, "num_key_value_heads": 2}

# These stand in for all of them in a rehearsal.
TINY = {"dense": _shape(1, 64, 96, 4, tied=False, vocab_size=300, num_key_value_heads=2, head_dim=16)}
TINY["mixture"] = TINY["dense"] | _mixture(3, 2, 64)
TINY["hybrid"] = TINY["dense"] | _hybrid(2, 16)
