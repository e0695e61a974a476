"""The models that the check runs, as `config.json` contents. The two that are timed have the sizes of Qwen3's."""

from typing import Any

_QWEN3 = {
    "model_type": "qwen3", "dtype": "bfloat16", "vocab_size": 151_936, "max_position_embeddings": 40_960,
    "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-6,
}  # fmt: skip


def _shape(layers: int, dim: int, hidden_dim: int, heads: int, *, tied: bool, **others: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": dim, "intermediate_size": hidden_dim}
    return _QWEN3 | sizes | {"num_attention_heads": heads, "tie_word_embeddings": tied} | others


SHAPES = {
    "0.6B": _shape(28, 1024, 3072, 16, tied=True),
    "8B": _shape(36, 4096, 12_288, 32, tied=False),
    # Two blocks of the 0.6B shape, which a CPU can run as the judge.
    "judged": _shape(2, 1024, 3072, 16, tied=False, vocab_size=50_257),
    # It stands in for all of them in a rehearsal.
    "tiny": _shape(1, 64, 96, 4, tied=False, vocab_size=300, num_key_value_heads=2, head_dim=16),
}
