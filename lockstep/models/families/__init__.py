"""Model families. Each is a reader that turns `config.json` into a decoder's shape and a table of tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lockstep.models.config import Architecture
from lockstep.models.families import (
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    olmo3,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from lockstep.models.families.quantization import read_quantization
from lockstep.models.families.settings import Settings
from lockstep.support.errors import CheckpointError

_READERS: dict[str, Callable[[Settings], Architecture]] = {
    "gemma2": gemma.read_gemma2,
    "gemma3_text": gemma.read_gemma3,
    "gemma4_text": gemma4.read_gemma4,
    "glm": glm.read_glm,
    "gpt2": gpt2.read_gpt2,
    "gpt_oss": gpt_oss.read_gpt_oss,
    "granite": granite.read_granite,
    "granitemoe": granite.read_granitemoe,
    "lfm2": lfm2.read_lfm2,
    "lfm2_moe": lfm2.read_lfm2_moe,
    "llama": llama.read_llama,
    "ministral3": mistral.read_ministral3,
    "mistral": mistral.read_mistral,
    "mixtral": mistral.read_mixtral,
    "olmo3": olmo3.read_olmo3,
    "phi3": phi3.read_phi3,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
    "qwen3_5_moe_text": qwen3_5.read_qwen3_5_moe,
    "qwen3_5_text": qwen3_5.read_qwen3_5,
    "qwen3_moe": qwen.read_qwen3_moe,
    "smollm3": smollm3.read_smollm3,
}
# For each multimodal model, the type of its text model and whether it is tied, unless the config says otherwise.
_MULTIMODAL = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
}
_TOWERS = (
    "*visual.*",
    "*vision_tower.*",
    "*audio_tower.*",
    "*multi_modal_projector.*",
    "*embed_vision.*",
    "*embed_audio.*",
)


def read_architecture(config: dict[str, Any], max_seq_len: int | None = None) -> Architecture:
    """Read `config.json`'s content. Whatever Lockstep cannot run as written is an error that names it.

    `max_seq_len` is the length that the user has asked for, if any. Some options depend on it.
    """
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _READERS | _MULTIMODAL:
        known = ", ".join(sorted(_READERS | _MULTIMODAL))
        raise CheckpointError(f"config.json: model_type {model_type!r} is not one of {known}")
    read_quantization(config)
    settings = Settings(config, max_seq_len=max_seq_len)
    if model_type in _READERS:
        return _read(settings, model_type)
    text_type, is_tied = _MULTIMODAL[model_type]
    text = settings.section("text_config")
    # The two levels often disagree. An output layer of its own unties a model in any case: see `architecture_of`.
    is_tied = settings.flag("tie_word_embeddings", is_tied) or text.get("tie_word_embeddings", False)
    text_settings = Settings(text | {"tie_word_embeddings": is_tied}, "text_config.", max_seq_len)
    settings.refuse_ignored(model_type)
    architecture = _read(text_settings, text_settings.choice("model_type", text_type, _READERS))
    return replace(architecture, spare=(*architecture.spare, *_TOWERS))


def _read(settings: Settings, model_type: str) -> Architecture:
    architecture = _READERS[model_type](settings)
    config = replace(architecture.config, max_positions=settings.reach(architecture.config.max_positions))
    settings.refuse_ignored(model_type)
    return replace(architecture, config=config)
