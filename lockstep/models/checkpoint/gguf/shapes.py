"""The parts of a config that many architectures share."""

from typing import Any

from lockstep.models.checkpoint.gguf.hyperparameters import Hyperparameters
from lockstep.models.checkpoint.gguf.rope import rope_parameters
from lockstep.models.families.llama import FULL, SLIDING

Config = dict[str, Any]

KV_HEADS, WIDTH = "attention.head_count_kv", "feed_forward_length"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def read_attention(file: Hyperparameters, *, truncates: bool = True) -> Config:
    """Read the settings that all architectures but GPT-2 have. A family without windows checks the window later."""
    heads = file.size("attention.head_count")
    head_dim = file.size("attention.key_length", file.size("embedding_length") // heads)
    file.expect("attention.value_length", head_dim)
    return {
        "head_dim": head_dim,
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(file, head_dim, truncates=truncates),
        "sliding_window": file.count(WINDOW, 0) or None,
        "attention_bias": file.has_tensor("blk.*.attn_output.bias"),
    }


def read_decoder(file: Hyperparameters, model_type: str, *, truncates: bool = True) -> Config:
    """Read a model like Llama, all of whose layers have the same sizes."""
    return read_attention(file, truncates=truncates) | {
        "model_type": model_type,
        "num_key_value_heads": file.size(KV_HEADS, file.size("attention.head_count")),
        "intermediate_size": file.count(WIDTH, 0) or None,
        "mlp_bias": file.has_tensor("blk.*.ffn_down.bias"),
    }


def read_experts(file: Hyperparameters) -> Config:
    return {
        "num_experts": file.size("expert_count"),
        "num_experts_per_tok": file.size("expert_used_count"),
        "moe_intermediate_size": file.size("expert_feed_forward_length", file.get(WIDTH)),
    }


def read_layer_types(file: Hyperparameters, period: int) -> list[str]:
    """Unless the file lists the sliding layers, the last one of each period is full."""
    if isinstance(file.get(PATTERN), list):
        slides = file.per_layer(PATTERN)
    else:
        period = file.size(PATTERN, period)
        slides = [(layer + 1) % period for layer in range(file.depth)]
    return [SLIDING if flag else FULL for flag in slides]


def with_unscaled_windows(file: Hyperparameters, config: Config, period: int, theta: float | None) -> Config:
    """Add sliding layers, whose rope is never scaled. Without a `theta` they have that of the full ones."""
    full, kinds = config["rope_parameters"], read_layer_types(file, period)
    sliding = {"rope_theta": file.number("rope.freq_base_swa", theta or full["rope_theta"])}
    kinds = kinds if config["sliding_window"] else [FULL] * file.depth
    return config | {"layer_types": kinds, "rope_parameters": {FULL: full, SLIDING: sliding}}
