"""gpt-oss: experts with biases and a clamped gate, attention with sinks, and a short window in every other layer."""

from dataclasses import replace

from lockstep.models.config import Architecture
from lockstep.models.families import llama
from lockstep.models.families.names import ExpertNames, list_tensors
from lockstep.models.families.rope import rope_parameters
from lockstep.models.families.settings import Settings

_DEFAULTS = llama.Defaults(
    vocab_size=201088,
    hidden_size=2880,
    intermediate_size=2880,
    num_hidden_layers=36,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
)
_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_MODULES = llama.MODULES | {"layers.{}.self_attn.sinks": "sinks", "layers.{}.mlp.router": "router"}
_EXPERTS = ExpertNames(("layers.{}.mlp.experts",), as_computed=True)


def read_gpt_oss(settings: Settings) -> Architecture:
    config = llama.read_shape(
        settings,
        _DEFAULTS,
        window=settings.window(128),
        slides=lambda layer: layer % 2 == 0,
        rope_of=lambda kind: rope_parameters(settings, kind, theta=150_000, default=_ROPE),
    )
    bias = settings.flag("attention_bias", True)
    mixture = llama.read_mixture(settings, 128, 4, settings.size("intermediate_size", _DEFAULTS.intermediate_size))
    clamp = settings.number("swiglu_limit", 7.0), settings.number("swiglu_alpha", 1.702)
    config = config.with_attention(qkv_bias=bias, output_bias=bias, sinks=True)
    config = config.with_feed_forward(replace(mixture, clamp=clamp, bias=True))
    return Architecture(config, list_tensors(settings, config, _MODULES, experts=_EXPERTS))
