"""GPT-2: layer norms, learned positions and a bias everywhere."""

from dataclasses import replace

from lockstep.models.config import Architecture, AttentionConfig, BlockConfig, DecoderConfig, MlpConfig
from lockstep.models.families.names import list_tensors
from lockstep.models.families.settings import Settings
from lockstep.support.exact import power

_MODULES = {
    "wte": "embedding",
    "wpe": "positions.0",
    "h.{}.ln_1": "mixer_norm",
    "h.{}.attn.c_attn": "query key value",
    "h.{}.attn.c_proj": "attention_output",
    "h.{}.ln_2": "feed_forward_norm",
    "h.{}.mlp.c_fc": "up",
    "h.{}.mlp.c_proj": "down",
    "ln_f": "norm",
}


def read_gpt2(settings: Settings) -> Architecture:
    dim = settings.size("hidden_size", settings.size("n_embd", 768))
    heads = settings.size("num_attention_heads", settings.size("n_head", 12))
    layers = settings.layers("num_hidden_layers", settings.layers("n_layer", 12))
    length = settings.size("max_position_embeddings", settings.size("n_positions", 1024))
    head_dim = settings.head_dim(dim, heads)
    scale = power(head_dim, -0.5) if settings.flag("scale_attn_weights", True) else 1.0
    by_depth = settings.flag("scale_attn_by_inverse_layer_idx", False)
    attention = AttentionConfig(
        heads=heads, kv_heads=heads, head_dim=head_dim, scale=scale, qkv_bias=True, output_bias=True
    )
    activation = settings.activation("activation_function", "gelu_new")
    mlp = MlpConfig(hidden_dim=settings.size("n_inner", 4 * dim), activation=activation, gated=False, bias=True)
    config = DecoderConfig(
        vocab_size=settings.size("vocab_size", 50257),
        dim=dim,
        max_positions=length,
        layers=tuple(
            BlockConfig(replace(attention, scale=scale / depth) if by_depth else attention, mlp)
            for depth in range(1, layers + 1)
        ),
        tied=settings.flag("tie_word_embeddings", True),
        norm="layer",
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        position_tables=(length,),
    )
    return Architecture(
        config, list_tensors(settings, config, _MODULES, prefixes=("transformer.", ""), transposed=True)
    )
