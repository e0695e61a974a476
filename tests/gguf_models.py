"""Options that make the tiny checkpoints into models that GGUF can describe, and that llama.cpp runs rightly."""

from functools import cache

import gguf
import numpy as np

_ORIGINAL = {"original_max_position_embeddings": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0} | _ORIGINAL
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _ORIGINAL
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 6.0, 9.0]}
_SHARPENED = _YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
_NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}

# Each name begins with a family.
MODELS = {
    "gemma2": {"query_pre_attn_scalar": 24},
    "gemma3": {
        "query_pre_attn_scalar": 24, "num_hidden_layers": 6, "sliding_window_pattern": 6,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": {},
    "gemma4 with plain layers": {
        "enable_moe_block": False, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0,
        "num_global_key_value_heads": 1,
    },
    "gemma4 with values of its own": {"attention_k_eq_v": False, "enable_moe_block": False},
    "gpt2": {},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": _YARN | {"rope_theta": 1e4, "truncate": True}},
    "granite": {"attention_bias": True, "mlp_bias": True},
    "granitemoe": {"tie_word_embeddings": True},
    "lfm2": {"conv_bias": False},
    "lfm2_moe": {},
    "llama": {},
    "llama with Llama 3's rope": {"rope_scaling": _LLAMA3, "tie_word_embeddings": True, "head_dim": 32},
    "llama with YaRN": {"rope_scaling": _YARN},
    "ministral3": {"rope_parameters": _SHARPENED},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "olmo3": {"rope_scaling": _YARN},
    "olmo3 without a window": {"layer_types": ["full_attention"] * 2},
    "phi3": {"sliding_window": None},
    "phi3 with LongRoPE": {"sliding_window": None, "partial_rotary_factor": 0.5, "rope_scaling": _LONGROPE} | _ORIGINAL,
    "qwen2": _NO_WINDOW,
    "qwen3": _NO_WINDOW,
    "qwen3_5": _DELTA_NET | {"linear_num_value_heads": 6},
    "qwen3_5 with a key head for each value head": _DELTA_NET | {"linear_num_value_heads": 2},
    "qwen3_5_moe": _DELTA_NET,
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "smollm3": _NO_WINDOW | {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
}  # fmt: skip


def family_of(name):
    return name.split()[0]


def random_blocks(ggml_type, shape, spread=None):
    """Random bytes for a tensor of this shape, and their type. The `gguf` package cannot round to most types.

    Every value is finite. With a `spread`, none is more than four times as large as that.
    """
    kind = gguf.GGMLQuantizationType[ggml_type]
    blocks, shape = _blocks_below(kind, 4 * spread if spread else 1e30), gguf.quant_shape_to_byte_shape(shape, kind)
    chosen = np.random.default_rng(shape).integers(len(blocks), size=np.prod(shape) // blocks.shape[1])
    return blocks[chosen].reshape(shape), kind


@cache
def _blocks_below(kind, limit):
    blocks = np.random.default_rng(0).integers(0, 256, (8000, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        return blocks[np.abs(gguf.dequantize(blocks, kind)).max(axis=1) < limit]
