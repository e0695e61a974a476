"""Qwen3.5: most layers are gated delta networks, and the others have attention with a gate on its output."""

from dataclasses import replace

from lockstep.models.config import (
    Architecture,
    AttentionConfig,
    BlockConfig,
    DecoderConfig,
    DeltaNetConfig,
    MixtureConfig,
    MlpConfig,
)
from lockstep.models.families import llama, qwen
from lockstep.models.families.names import list_tensors
from lockstep.models.families.rope import read_rope, rope_parameters
from lockstep.models.families.settings import Settings

_DENSE = llama.Defaults(num_attention_heads=16, num_key_value_heads=4, head_dim=256)
_MIXTURE = replace(_DENSE, hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2)
_QUERIES = "layers.{}.self_attn.q_proj"  # Each head's queries are followed by its gates.
_MODULES = {
    **llama.MODULES,
    **llama.QK_NORMS,
    _QUERIES: "query attention_gate",
    "layers.{}.linear_attn.in_proj_qkv": "delta_query delta_key delta_value",
    "layers.{}.linear_attn.in_proj_z": "delta_gate",
    "layers.{}.linear_attn.in_proj_b": "delta_strength",
    "layers.{}.linear_attn.in_proj_a": "delta_step",
    "layers.{}.linear_attn.conv1d": "delta_query_taps delta_key_taps delta_value_taps",
    "layers.{}.linear_attn.A_log": "log_rates",
    "layers.{}.linear_attn.dt_bias": "step_bias",
    "layers.{}.linear_attn.norm": "delta_gain",  # Unlike the norms, it is not stored less one.
    "layers.{}.linear_attn.out_proj": "delta_output",
    "layers.{}.mlp.gate": "router",
    "layers.{}.mlp.shared_expert_gate": "shared_gate",
    "layers.{}.mlp.shared_expert.gate_proj": "shared.gate",
    "layers.{}.mlp.shared_expert.up_proj": "shared.up",
    "layers.{}.mlp.shared_expert.down_proj": "shared.down",
}


def read_qwen3_5(settings: Settings) -> Architecture:
    return _read(settings, _DENSE, _mlp(settings.size("intermediate_size", 12288)))


def read_qwen3_5_moe(settings: Settings) -> Architecture:
    mixture = llama.read_mixture(settings, 256, 8, settings.size("moe_intermediate_size", 512))
    shared = _mlp(settings.size("shared_expert_intermediate_size", 512))
    return _read(settings, _MIXTURE, replace(mixture, shared=shared))


def _mlp(width: int) -> MlpConfig:
    return MlpConfig(hidden_dim=width, activation="silu", gated=True)


def _read(settings: Settings, defaults: llama.Defaults, feed_forward: MlpConfig | MixtureConfig) -> Architecture:
    for key in "hidden_act", "output_gate_type":
        settings.choice(key, "silu", ("silu", "swish"))
    if not settings.flag("attn_output_gate", True):
        settings.fail("attn_output_gate", "must be true")
    dim, length = settings.size("hidden_size", defaults.hidden_size), settings.length("max_position_embeddings", 32768)
    attention = llama.read_heads(settings, defaults, dim)
    parameters = {"partial_rotary_factor": settings.number("partial_rotary_factor", 0.25)} | rope_parameters(settings)
    rope, max_positions = read_rope(settings, parameters, attention.head_dim, length, partial=True)
    mixers: dict[str, AttentionConfig | DeltaNetConfig] = {
        llama.FULL: replace(attention, rope=rope, qk_norm="head", gated=True),
        "linear_attention": _delta_net(settings),
    }
    layers = settings.layers("num_hidden_layers", defaults.num_hidden_layers)
    period = settings.size("full_attention_interval", 4)
    kinds = settings.layer_types(layers, tuple(mixers))
    kinds = kinds or ["linear_attention" if (layer + 1) % period else llama.FULL for layer in range(layers)]
    config = DecoderConfig(
        vocab_size=settings.size("vocab_size", 248320),
        dim=dim,
        max_positions=max_positions,
        layers=tuple(BlockConfig(mixers[kind], feed_forward) for kind in kinds),
        tied=settings.flag("tie_word_embeddings", False),
        norm="rms",
        norm_eps=settings.number("rms_norm_eps", 1e-6),
    )
    config, turns = llama.with_attention_bias(settings, config), {_QUERIES: attention.head_dim}
    tensors = list_tensors(settings, config, _MODULES, norm_offset=1.0, turns=turns, experts=qwen.EXPERTS)
    return Architecture(config, tensors, spare=("*mtp.*",))  # That is the head that predicts several tokens.


def _delta_net(settings: Settings) -> DeltaNetConfig:
    key_heads, value_heads = settings.size("linear_num_key_heads", 16), settings.size("linear_num_value_heads", 32)
    if value_heads % key_heads:
        settings.fail("linear_num_key_heads", f"must divide the {value_heads} value heads")
    return DeltaNetConfig(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=settings.size("linear_key_head_dim", 128),
        value_dim=settings.size("linear_value_head_dim", 128),
        taps=settings.size("linear_conv_kernel_dim", 4),
    )
