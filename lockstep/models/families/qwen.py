"""Qwen2, which adds biases to Llama's queries, keys and values, and Qwen3, which normalises their heads."""

from dataclasses import replace

from lockstep.models.config import Architecture, DecoderConfig
from lockstep.models.families import llama
from lockstep.models.families.names import list_tensors
from lockstep.models.families.settings import Settings

_DEFAULTS = llama.Defaults(
    vocab_size=151936, intermediate_size=22016, num_key_value_heads=32, max_position_embeddings=32768
)


def read_qwen2(settings: Settings) -> Architecture:
    settings.accept("attention_bias")  # Qwen2 has its biases whatever this says.
    config = _read_shape(settings, _DEFAULTS).with_attention(qkv_bias=True)
    return Architecture(config, list_tensors(settings, config, llama.MODULES, prefixes=llama.PREFIXES))


def read_qwen3(settings: Settings) -> Architecture:
    config = _read_shape(settings, replace(_DEFAULTS, head_dim=128))
    config = llama.with_attention_bias(settings, config).with_attention(qk_norm=True)
    modules = llama.MODULES | llama.QK_NORMS
    return Architecture(config, list_tensors(settings, config, modules, prefixes=llama.PREFIXES))


def _read_shape(settings: Settings, defaults: llama.Defaults) -> DecoderConfig:
    window = settings.window(4096)
    first_sliding = settings.count("max_window_layers", 28)
    return llama.read_shape(
        settings,
        defaults,
        window=window if settings.flag("use_sliding_window", False) else 0,
        slides=lambda layer: layer >= first_sliding,
    )
