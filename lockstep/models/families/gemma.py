"""Gemma 2 and 3: a norm on both sides of each branch, and sliding layers between the full ones."""

from dataclasses import replace
from typing import Any

from lockstep.models.config import Architecture, DecoderConfig
from lockstep.models.families import llama
from lockstep.models.families.names import list_tensors
from lockstep.models.families.settings import Settings
from lockstep.support.exact import power

_GEMMA2 = llama.Defaults(
    vocab_size=256000,
    hidden_size=2304,
    intermediate_size=9216,
    num_hidden_layers=26,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
_GEMMA3 = replace(_GEMMA2, vocab_size=262208, max_position_embeddings=131072)
_MODULES = llama.MODULES | {
    "layers.{}.post_attention_layernorm": "mixer_post_norm",
    "layers.{}.pre_feedforward_layernorm": "feed_forward_norm",
    "layers.{}.post_feedforward_layernorm": "feed_forward_post_norm",
}


def read_gemma2(settings: Settings) -> Architecture:
    config = _read_shape(settings, _GEMMA2, slides=lambda layer: layer % 2 == 0)
    config = config.with_attention(softcap=settings.softcap("attn_logit_softcapping", 50.0))
    config = replace(config, logit_softcap=settings.softcap("final_logit_softcapping", 30.0))
    return Architecture(config, list_tensors(settings, config, _MODULES, prefixes=llama.PREFIXES, norm_offset=1.0))


def read_gemma3(
    settings: Settings,
    prefixes: tuple[str, ...] = llama.PREFIXES,
    heads: tuple[str, ...] = ("lm_head.weight",),
) -> Architecture:
    period = settings.size("sliding_window_pattern", 6)
    config = _read_shape(settings, _GEMMA3, slides=lambda layer: (layer + 1) % period != 0, rope_of=_gemma3_rope)
    config = replace(
        config.with_attention(qk_norm=True), logit_softcap=settings.softcap("final_logit_softcapping", None)
    )
    modules = _MODULES | llama.QK_NORMS
    return Architecture(
        config, list_tensors(settings, config, modules, prefixes=prefixes, heads=heads, norm_offset=1.0)
    )


def read_gemma3_multimodal(settings: Settings) -> Architecture:
    """Read the text model and leave out the vision tower."""
    tied = settings.flag("tie_word_embeddings", True)
    text = Settings(settings.section("text_config") | {"tie_word_embeddings": tied}, "text_config.")
    architecture = read_gemma3(
        text,
        prefixes=("language_model.model.", "model.language_model.", "language_model."),
        heads=("language_model.lm_head.weight", "lm_head.weight"),
    )
    text.refuse_ignored("gemma3")
    return architecture


def _read_shape(settings: Settings, defaults: llama.Defaults, **options: Any) -> DecoderConfig:
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    config = llama.read_shape(settings, defaults, window=settings.window(4096), activation=activation, **options)
    scale = power(settings.number("query_pre_attn_scalar", 256), -0.5)
    config = llama.with_attention_bias(settings, config).with_attention(scale=scale)
    return replace(config, post_norms=True, embedding_scale=power(config.dim, 0.5))


def _gemma3_rope(settings: Settings, layer_type: str) -> dict[str, Any]:
    """Sliding layers have a base of their own, and `rope_scaling` is for the full ones only."""
    by_type = Settings(settings.section("rope_parameters"), "rope_parameters.")
    full = {"rope_theta": settings.number("rope_theta", 1e6)} | by_type.section(llama.FULL)
    full |= settings.section("rope_scaling")
    sliding = {"rope_theta": settings.number("rope_local_base_freq", 1e4)} | by_type.section(llama.SLIDING)
    for key in by_type.unread():
        by_type.fail(key, f"belongs under {llama.FULL} or {llama.SLIDING}")
    return sliding if layer_type == llama.SLIDING else full
