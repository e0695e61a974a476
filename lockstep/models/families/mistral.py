"""Mistral, which is Llama with a sliding window; Mixtral, which adds experts; and Ministral 3."""

from dataclasses import replace

from lockstep.models.config import Architecture
from lockstep.models.families import llama
from lockstep.models.families.names import ExpertNames, list_tensors
from lockstep.models.families.rope import rope_parameters
from lockstep.models.families.settings import Settings

_MISTRAL = llama.Defaults(intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072)
_MIXTRAL = replace(_MISTRAL, rms_norm_eps=1e-5, rope_theta=1e6)
_MINISTRAL3 = replace(
    _MISTRAL, vocab_size=131072, num_hidden_layers=34, head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5
)
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_ROUTERS = {"layers.{}.block_sparse_moe.gate": "router", "layers.{}.mlp.gate": "router"}
_EXPERTS = ExpertNames(("layers.{}.block_sparse_moe.experts", "layers.{}.mlp.experts"), ("w1", "w3", "w2"))


def read_mistral(settings: Settings) -> Architecture:
    config = llama.read_shape(settings, _MISTRAL, window=settings.window(4096))
    return Architecture(config, list_tensors(settings, config, llama.MODULES))


def read_mixtral(settings: Settings) -> Architecture:
    config = llama.read_shape(settings, _MIXTRAL, window=settings.window(None))
    mixture = llama.read_mixture(settings, 8, 2, settings.size("intermediate_size", _MIXTRAL.intermediate_size))
    config = config.with_feed_forward(mixture)
    return Architecture(config, list_tensors(settings, config, llama.MODULES | _ROUTERS, experts=_EXPERTS))


def read_ministral3(settings: Settings) -> Architecture:
    """Its queries grow each time that the position passes a multiple of the length that it was first trained on."""
    rope = rope_parameters(settings, default=_MINISTRAL3_ROPE)
    options = Settings(dict(rope), "rope option ")
    growth = options.number_or_zero("llama_4_scaling_beta", None)
    rope.pop("llama_4_scaling_beta", None)
    config = llama.read_shape(settings, _MINISTRAL3, window=settings.window(None), rope_of=lambda kind: rope)
    if growth:
        config = config.with_attention(sharpening=(options.length("original_max_position_embeddings"), growth))
    return Architecture(config, list_tensors(settings, config, llama.MODULES))
