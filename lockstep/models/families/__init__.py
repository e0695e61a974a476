"""Model families. Each is a reader that turns `config.json` into a decoder's shape and a table of tensors."""

from collections.abc import Callable
from typing import Any

from lockstep.models.config import Architecture
from lockstep.models.families import gemma, glm, gpt2, lfm2, llama, phi3, qwen
from lockstep.models.families.settings import Settings
from lockstep.support.errors import CheckpointError

_READERS: dict[str, Callable[[Settings], Architecture]] = {
    "gemma2": gemma.read_gemma2,
    "gemma3": gemma.read_gemma3_multimodal,
    "gemma3_text": gemma.read_gemma3,
    "glm": glm.read_glm,
    "gpt2": gpt2.read_gpt2,
    "lfm2": lfm2.read_lfm2,
    "llama": llama.read_llama,
    "mistral": llama.read_mistral,
    "phi3": phi3.read_phi3,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
}


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Read `config.json`'s content. Whatever Lockstep cannot run as written is an error that names it."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _READERS:
        raise CheckpointError(f"config.json: model_type {model_type!r} is not one of {', '.join(_READERS)}")
    settings = Settings(config)
    architecture = _READERS[model_type](settings)
    settings.refuse_ignored(model_type)
    return architecture
