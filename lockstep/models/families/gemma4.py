"""Gemma 4. Its small models have per-layer embeddings and share keys between layers, and one large one has experts."""

from dataclasses import replace
from functools import cache
from typing import Any

from lockstep.models.config import (
    Architecture,
    AttentionConfig,
    BlockConfig,
    DecoderConfig,
    LayerInputsConfig,
    MixtureConfig,
    MlpConfig,
    SideBySideConfig,
    StoredTensor,
)
from lockstep.models.families import gemma, llama
from lockstep.models.families.llama import FULL, SLIDING
from lockstep.models.families.names import ExpertNames, list_tensors
from lockstep.models.families.rope import read_rope
from lockstep.models.families.settings import MAX_HEAD_DIM, Settings
from lockstep.support.exact import power

_HEADS = llama.Defaults(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_MODULES = {
    **gemma.MODULES,
    **llama.QK_NORMS,
    "layers.{}.layer_scalar": "scale",
    "embed_tokens_per_layer": "layer_embedding",
    "per_layer_model_projection": "layer_projection",
    "per_layer_projection_norm": "layer_projection_norm",
    "layers.{}.per_layer_input_gate": "input_gate",
    "layers.{}.per_layer_projection": "input_output",
    "layers.{}.post_per_layer_input_norm": "input_post_norm",
    "layers.{}.router.scale": "router_norm.weight",
    "layers.{}.router.proj": "router",
    "layers.{}.router.per_expert_scale": "expert_scales",
    "layers.{}.post_feedforward_layernorm_1": "dense_post_norm",
    "layers.{}.pre_feedforward_layernorm_2": "mixture_norm",
    "layers.{}.post_feedforward_layernorm_2": "mixture_post_norm",
}


def read_gemma4(settings: Settings) -> Architecture:
    settings.choice("use_bidirectional_attention", "vision", ["vision"])
    layers, dim = settings.layers("num_hidden_layers", 30), settings.size("hidden_size", 2304)
    kinds = settings.layer_types(layers, (FULL, SLIDING)) or [SLIDING if (n + 1) % 6 else FULL for n in range(layers)]
    kinds = [*kinds[:-1], FULL]  # transformers makes the last layer a full one, whatever the config says.
    attentions, max_positions = _read_attentions(settings, kinds, dim)
    activation = settings.activation("hidden_activation", "gelu_pytorch_tanh")
    mlp = MlpConfig(hidden_dim=settings.size("intermediate_size", 9216), activation=activation, gated=True)
    wide = replace(mlp, hidden_dim=2 * mlp.hidden_dim) if settings.flag("use_double_wide_mlp", False) else mlp
    mixture, vocab_size = _read_mixture(settings, mlp), settings.size("vocab_size", 262144)
    blocks = []
    for attention in attentions:
        dense = mlp if attention.keys_from is None else wide
        blocks.append(BlockConfig(attention, SideBySideConfig(dense, mixture) if mixture else dense))
    config = DecoderConfig(
        vocab_size=vocab_size,
        dim=dim,
        max_positions=max_positions,
        layers=tuple(blocks),
        tied=settings.flag("tie_word_embeddings", True),
        norm="rms",
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        post_norms=True,
        block_scales=True,
        layer_inputs=_read_layer_inputs(settings, vocab_size, mlp),
        embedding_scale=power(dim, 0.5),
        logit_softcap=settings.number_or_zero("final_logit_softcapping", None),
    )
    config = llama.with_attention_bias(settings, config)
    tensors = list_tensors(settings, config, _MODULES, experts=ExpertNames(("layers.{}.experts",)))
    if settings.flag("attention_k_eq_v", False):
        tensors = tuple(_with_keys_as_values(stored, kinds) for stored in tensors)
    # Published checkpoints keep the keys and values of the layers that read those of others.
    sharing = (layer for layer, attention in enumerate(attentions) if attention.keys_from is not None)
    return Architecture(config, tensors, spare=tuple(f"*layers.{layer}.self_attn.[kv]_*" for layer in sharing))


def _read_attentions(settings: Settings, kinds: list[str], dim: int) -> tuple[list[AttentionConfig], int]:
    usual, window = llama.read_heads(settings, _HEADS, dim), settings.length("sliding_window", 512)
    ropes = Settings(settings.section("rope_parameters") or _ROPES, "rope_parameters.")
    for key in ropes.unread():
        if key not in _ROPES:
            ropes.fail(key, f"belongs under {FULL} or {SLIDING}")
    length = settings.length("max_position_embeddings", 131072)
    rope_of = cache(lambda kind, head_dim: read_rope(settings, ropes.section(kind), head_dim, length))
    writers = len(kinds) - settings.count("num_kv_shared_layers", 0)  # The layers after these share their keys.
    attentions, limits, last_writers = list[AttentionConfig](), [], dict[str, int]()
    for layer, kind in enumerate(kinds):
        if layer >= writers:
            if kind not in last_writers:
                settings.fail("num_kv_shared_layers", f"leaves no {kind} layer with keys of its own")
            attentions.append(replace(attentions[last_writers[kind]], keys_from=last_writers[kind]))
            continue
        last_writers[kind], (head_dim, kv_heads) = layer, _read_layer_heads(settings, layer, kind, usual)
        rope, limit = rope_of(kind, head_dim)
        own = replace(usual, head_dim=head_dim, kv_heads=kv_heads, scale=1.0, qk_norm="head", value_norm=True)
        attentions.append(replace(own, rope=rope, window=window * (kind == SLIDING)))
        limits.append(limit)
    return attentions, min(limits)


def _read_layer_heads(settings: Settings, layer: int, kind: str, usual: AttentionConfig) -> tuple[int, int]:
    """A layer's head size and key heads. Published configs state them for full layers, and newer ones by layer."""
    own: dict[str, Any] = {}
    if settings.get("per_layer_config") is not None:
        listed = {str(key).lstrip("0") or "0": value for key, value in settings.section("per_layer_config").items()}
        own = Settings(listed, "per_layer_config.").section(str(layer))
    elif kind == FULL:
        own["head_dim"] = settings.size("global_head_dim", 512, MAX_HEAD_DIM)
        if settings.flag("attention_k_eq_v", False):
            own["num_key_value_heads"] = settings.size("num_global_key_value_heads", usual.kv_heads)
    options = Settings(own, f"per_layer_config.{layer}.")
    head_dim = options.size("head_dim", usual.head_dim, MAX_HEAD_DIM)
    kv_heads = options.size("num_key_value_heads", usual.kv_heads)
    if usual.heads % kv_heads:
        options.fail("num_key_value_heads", f"must divide the {usual.heads} attention heads")
    for key in options.unread():
        options.fail(key, "cannot differ from layer to layer")
    return head_dim, kv_heads


def _read_mixture(settings: Settings, mlp: MlpConfig) -> MixtureConfig | None:
    settings.accept("num_experts")
    if not settings.flag("enable_moe_block", False):
        return None
    experts, chosen = settings.size("num_experts"), settings.size("top_k_experts")
    if chosen > experts:
        settings.fail("top_k_experts", f"is more than the {experts} experts")
    width = settings.size("moe_intermediate_size", settings.get("expert_intermediate_size"))
    return MixtureConfig(
        experts=experts,
        chosen=chosen,
        hidden_dim=width,
        activation=mlp.activation,
        expert_scales=True,
        router_norm=True,
    )


def _read_layer_inputs(settings: Settings, vocab_size: int, mlp: MlpConfig) -> LayerInputsConfig | None:
    if not settings.get("hidden_size_per_layer_input", 256):
        return None
    if (rows := settings.size("vocab_size_per_layer_input", 262144)) < vocab_size:
        settings.fail("vocab_size_per_layer_input", f"must cover all {vocab_size} tokens")
    width = settings.size("hidden_size_per_layer_input", 256)
    return LayerInputsConfig(dim=width, vocab_size=rows, activation=mlp.activation)


def _with_keys_as_values(stored: StoredTensor, kinds: list[str]) -> StoredTensor:
    """In a full layer, one projection gives both. They then differ only in their norms and in rope."""
    path = stored.parts[0].split(".")
    if path[2:3] != ["value"] or kinds[int(path[1])] != FULL:
        return stored
    return replace(stored, names=tuple(name.replace("v_proj", "k_proj") for name in stored.names))
