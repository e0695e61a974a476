"""LFM2: most layers mix tokens by a short gated convolution, and a few by attention. Its larger models have experts."""

from dataclasses import replace

from lockstep.models.config import Architecture, BlockConfig, ConvolutionConfig, DecoderConfig, MixtureConfig, MlpConfig
from lockstep.models.families import llama
from lockstep.models.families.names import ExpertNames, list_tensors
from lockstep.models.families.rope import read_rope, rope_parameters
from lockstep.models.families.settings import MAX_SIZE, Settings
from lockstep.support.sizes import round_up

_MODULES = {
    "embed_tokens": "embedding",
    "layers.{}.operator_norm": "mixer_norm",
    "layers.{}.self_attn.q_proj": "query",
    "layers.{}.self_attn.k_proj": "key",
    "layers.{}.self_attn.v_proj": "value",
    "layers.{}.self_attn.q_layernorm": "query_norm",
    "layers.{}.self_attn.k_layernorm": "key_norm",
    "layers.{}.self_attn.out_proj": "attention_output",
    "layers.{}.conv.in_proj": "gate_before gate_after convolution_input",
    "layers.{}.conv.conv": "convolution",
    "layers.{}.conv.out_proj": "convolution_output",
    "layers.{}.ffn_norm": "feed_forward_norm",
    "layers.{}.feed_forward.w1": "gate",
    "layers.{}.feed_forward.w3": "up",
    "layers.{}.feed_forward.w2": "down",
    "layers.{}.feed_forward.gate": "router",
    "layers.{}.feed_forward.expert_bias": "preferences",
    "embedding_norm": "norm",
}
_EXPERTS = ExpertNames(("layers.{}.feed_forward.experts",), ("w1", "w3", "w2"))


def read_lfm2(settings: Settings) -> Architecture:
    return _read(settings, 2560, _hidden_dim(settings))


def read_lfm2_moe(settings: Settings) -> Architecture:
    mixture = replace(
        llama.read_mixture(settings, 32, 4, settings.size("moe_intermediate_size", 1792)),
        sigmoid=True,
        normalized=settings.flag("norm_topk_prob", True),
        preferences=settings.flag("use_expert_bias", True),
        scale=settings.number("routed_scaling_factor", 1.0),
    )
    return _read(
        settings, 2048, settings.size("intermediate_size", 7168), mixture, settings.count("num_dense_layers", 2)
    )


def _read(
    settings: Settings, default_dim: int, hidden_dim: int, mixture: MixtureConfig | None = None, dense_layers: int = 0
) -> Architecture:
    dim, length = settings.size("hidden_size", default_dim), settings.length("max_position_embeddings", 128_000)
    attention = llama.read_heads(settings, llama.Defaults(num_key_value_heads=8), dim)
    rope, max_positions = read_rope(settings, rope_parameters(settings, theta=1e6), attention.head_dim, length)
    attention = replace(attention, rope=rope, qk_norm="head")
    convolution = ConvolutionConfig(taps=settings.size("conv_L_cache", 3), bias=settings.flag("conv_bias", False))
    if convolution.taps < 2:
        settings.fail("conv_L_cache", "must be at least 2")
    mlp = MlpConfig(hidden_dim=hidden_dim, activation="silu", gated=True)
    config = DecoderConfig(
        vocab_size=settings.size("vocab_size", 65536),
        dim=dim,
        max_positions=max_positions,
        layers=tuple(
            BlockConfig(attention if attends else convolution, mixture if mixture and layer >= dense_layers else mlp)
            for layer, attends in enumerate(_attends(settings))
        ),
        tied=settings.flag("tie_embedding", settings.flag("tie_word_embeddings", True)),
        norm="rms",
        norm_eps=settings.number("norm_eps", 1e-5),
    )
    return Architecture(config, list_tensors(settings, config, _MODULES, experts=_EXPERTS))


def _attends(settings: Settings) -> list[bool]:
    """Whether each layer has attention. The first releases list the numbers of those that do."""
    layers = settings.layers("num_hidden_layers", 32)
    if listed := settings.layer_types(layers, (llama.FULL, "conv")):
        return [kind == llama.FULL for kind in listed]
    numbers = settings.get("full_attn_idxs")
    if not isinstance(numbers, list | None):
        settings.fail("full_attn_idxs", "must be a list of layers")
    return [numbers is None or layer in numbers for layer in range(layers)]


def _hidden_dim(settings: Settings) -> int:
    """The config gives the width of a feed-forward without a gate, and a recipe to shrink it."""
    width = settings.size("block_ff_dim", settings.size("intermediate_size", 12288))
    if not settings.flag("block_auto_adjust_ff_dim", True):
        return width
    if settings.get("block_ffn_dim_multiplier", 1.0) is None:
        return 2 * width // 3
    scaled = int(settings.number("block_ffn_dim_multiplier", 1.0) * (2 * width // 3))
    if not 0 < scaled <= MAX_SIZE:
        settings.fail("block_ffn_dim_multiplier", f"gives the feed-forward a width of {scaled}")
    return round_up(scaled, settings.size("block_multiple_of", 256))
