"""What transformers calls each of llama.cpp's modules, by model type.

A key is a module, whose tensors keep their `.weight` and `.bias`, or else one whole tensor. `{}` stands for the
number of an expert.
"""

from typing import NamedTuple


class Names(NamedTuple):
    outer: dict[str, str]  # These are the modules before and after the blocks.
    block: dict[str, str]
    block_prefix: str = "model.layers"


def _experts(module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> dict[str, str]:
    return {f"ffn_{own}_exps": f"{module}.{{}}.{name}" for own, name in (("gate", gate), ("up", up), ("down", down))}


_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_ATTENTION = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
}
_MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
_LLAMA = _ATTENTION | _MLP | {"ffn_norm": "post_attention_layernorm"}
_POST_ATTENTION = _ATTENTION | _MLP | {"post_attention_norm": "post_attention_layernorm"}
_OLMO = _POST_ATTENTION | {"post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA = _OLMO | {"ffn_norm": "pre_feedforward_layernorm"}
_QWEN_EXPERTS = _experts("mlp.experts") | {"ffn_gate_inp": "mlp.gate"}
_MIXTRAL_EXPERTS = _experts("block_sparse_moe.experts", "w1", "w3", "w2") | {"ffn_gate_inp": "block_sparse_moe.gate"}
_GRANITE_EXPERTS = _experts("block_sparse_moe.experts") | {"ffn_gate_inp": "block_sparse_moe.router"}
_GPT_OSS = _experts("mlp.experts") | {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}
_PHI3 = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

_GPT2 = Names(
    {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"},
    {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
    block_prefix="h",
)
_GEMMA4 = Names(
    {
        **_OUTER,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    {
        **_GEMMA,
        **_experts("experts"),
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
)
_LFM2 = Names(
    _OUTER | {"token_embd_norm": "model.embedding_norm"},
    {
        **_ATTENTION,
        **_experts("feed_forward.experts", "w1", "w3", "w2"),
        "attn_norm": "operator_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.conv": "conv.conv",
        "shortconv.out_proj": "conv.out_proj",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    },
)
_QWEN3_5 = Names(
    _OUTER,
    {
        **_POST_ATTENTION,
        **_QWEN_EXPERTS,
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
    },
)

NAMES = {
    **dict.fromkeys(("granite", "llama", "ministral3", "mistral", "qwen2", "qwen3", "smollm3"), Names(_OUTER, _LLAMA)),
    "gemma2": Names(_OUTER, _GEMMA),
    "gemma3_text": Names(_OUTER, _GEMMA),
    "gemma4_text": _GEMMA4,
    "gpt2": _GPT2,
    "gpt_oss": Names(_OUTER, _POST_ATTENTION | _GPT_OSS),
    "granitemoe": Names(_OUTER, _LLAMA | _GRANITE_EXPERTS),
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "mixtral": Names(_OUTER, _LLAMA | _MIXTRAL_EXPERTS),
    "olmo3": Names(_OUTER, _OLMO),
    "phi3": Names(_OUTER, _LLAMA | _PHI3),
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": Names(_OUTER, _LLAMA | _QWEN_EXPERTS),
}
