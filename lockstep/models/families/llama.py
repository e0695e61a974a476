"""Llama, and what its descendants share: RMS norms, rope, grouped queries and a gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lockstep.models.config import Architecture, AttentionConfig, BlockConfig, DecoderConfig, MixtureConfig, MlpConfig
from lockstep.models.families.names import list_tensors
from lockstep.models.families.rope import read_rope, rope_parameters
from lockstep.models.families.settings import MAX_EXPERTS, MAX_HEAD_DIM, Settings
from lockstep.support.exact import power

FULL, SLIDING = "full_attention", "sliding_attention"

MODULES = {
    "embed_tokens": "embedding",
    "layers.{}.input_layernorm": "mixer_norm",
    "layers.{}.self_attn.q_proj": "query",
    "layers.{}.self_attn.k_proj": "key",
    "layers.{}.self_attn.v_proj": "value",
    "layers.{}.self_attn.o_proj": "attention_output",
    "layers.{}.post_attention_layernorm": "feed_forward_norm",
    "layers.{}.mlp.gate_proj": "gate",
    "layers.{}.mlp.up_proj": "up",
    "layers.{}.mlp.down_proj": "down",
    "norm": "norm",
}
QK_NORMS = {"layers.{}.self_attn.q_norm": "query_norm", "layers.{}.self_attn.k_norm": "key_norm"}


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What transformers assumes when a key is absent. These are Llama's; a family lists its differences."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 1e4


def read_llama(settings: Settings) -> Architecture:
    config = with_attention_bias(settings, read_shape(settings, Defaults(), mlp_bias=settings.flag("mlp_bias", False)))
    return Architecture(config, list_tensors(settings, config, MODULES))


def read_shape(
    settings: Settings,
    defaults: Defaults,
    *,
    window: int = 0,
    slides: Callable[[int], bool] = lambda layer: True,
    rope_of: Callable[[str], dict[str, Any]] | None = None,
    partial_rope: bool = False,
    activation: tuple[str, str] = ("hidden_act", "silu"),
    mlp_bias: bool = False,
) -> DecoderConfig:
    """Read a Llama-like model whose attention has no biases.

    `slides` says which layers have the window if the config does not list them. `rope_of` gives the rope
    settings of a layer type, and `activation` is a key and its default.
    """
    dim = settings.size("hidden_size", defaults.hidden_size)
    attention = read_heads(settings, defaults, dim)
    length = settings.length("max_position_embeddings", defaults.max_position_embeddings)
    layer_types = _read_layer_types(settings, defaults, window, slides)
    rope_of = rope_of or partial(rope_parameters, settings, theta=defaults.rope_theta)
    ropes = {
        kind: read_rope(settings, rope_of(kind), attention.head_dim, length, partial=partial_rope)
        for kind in sorted(set(layer_types))
    }
    hidden_dim = settings.size("intermediate_size", defaults.intermediate_size)
    mlp = MlpConfig(hidden_dim=hidden_dim, activation=settings.activation(*activation), gated=True, bias=mlp_bias)
    return DecoderConfig(
        vocab_size=settings.size("vocab_size", defaults.vocab_size),
        dim=dim,
        max_positions=min(scaled.max_positions for scaled in ropes.values()),
        layers=tuple(
            BlockConfig(replace(attention, rope=ropes[kind].rope, window=window * (kind == SLIDING)), mlp)
            for kind in layer_types
        ),
        tied=settings.flag("tie_word_embeddings", defaults.tie_word_embeddings),
        norm="rms",
        norm_eps=settings.number("rms_norm_eps", defaults.rms_norm_eps),
    )


def read_heads(settings: Settings, defaults: Defaults, dim: int) -> AttentionConfig:
    heads = settings.size("num_attention_heads", defaults.num_attention_heads)
    grouped = settings.get("num_key_value_heads", defaults.num_key_value_heads) is not None
    kv_heads = settings.size("num_key_value_heads", defaults.num_key_value_heads) if grouped else heads
    if heads % kv_heads:
        settings.fail("num_key_value_heads", f"must divide the {heads} attention heads")
    head_dim = settings.size("head_dim", defaults.head_dim or dim // heads, MAX_HEAD_DIM)
    return AttentionConfig(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=power(head_dim, -0.5))


def read_mixture(settings: Settings, experts: int, chosen: int, hidden_dim: int) -> MixtureConfig:
    """`experts` and `chosen` are the family's defaults. transformers spells the first in two ways."""
    experts = settings.size("num_experts", settings.size("num_local_experts", experts, MAX_EXPERTS), MAX_EXPERTS)
    if (chosen := settings.size("num_experts_per_tok", chosen)) > experts:
        settings.fail("num_experts_per_tok", f"is more than the {experts} experts")
    activation = settings.activation("hidden_act", "silu")
    return MixtureConfig(experts=experts, chosen=chosen, hidden_dim=hidden_dim, activation=activation)


def ropes_by_layer_type(settings: Settings, full_theta: float, sliding_theta: float) -> dict[str, dict[str, Any]]:
    """The rope settings of a family in which `rope_scaling` is for the full layers only."""
    by_type = Settings(settings.section("rope_parameters"), "rope_parameters.")
    full = {"rope_theta": full_theta} | by_type.section(FULL) | settings.section("rope_scaling")
    sliding = {"rope_theta": sliding_theta} | by_type.section(SLIDING)
    for key in by_type.unread():
        by_type.fail(key, f"belongs under {FULL} or {SLIDING}")
    return {FULL: full, SLIDING: sliding}


def with_attention_bias(settings: Settings, config: DecoderConfig) -> DecoderConfig:
    bias = settings.flag("attention_bias", False)
    return config.with_attention(qkv_bias=bias, output_bias=bias)


def _read_layer_types(settings: Settings, defaults: Defaults, window: int, slides: Callable[[int], bool]) -> list[str]:
    layers = settings.layers("num_hidden_layers", defaults.num_hidden_layers)
    listed = settings.layer_types(layers, (FULL, SLIDING))
    if listed is None:
        return [SLIDING if window and slides(layer) else FULL for layer in range(layers)]
    if SLIDING in listed and not window:
        settings.fail("layer_types", "has sliding layers, but the model has no window")
    return listed
