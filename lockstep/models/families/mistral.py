"""Mistral: Llama with a sliding window."""

from lockstep.models.config import Architecture
from lockstep.models.families import llama
from lockstep.models.families.names import list_sources
from lockstep.models.families.settings import Settings

_DEFAULTS = llama.Defaults(intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072)


def read_mistral(settings: Settings) -> Architecture:
    config = llama.read_shape(settings, _DEFAULTS, window=settings.window(4096))
    return Architecture(config, list_sources(settings, config, llama.MODULES, prefixes=llama.PREFIXES))
