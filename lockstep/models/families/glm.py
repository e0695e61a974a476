"""GLM (Du et al. 2022): GPT-2's block, trained to fill blanks, with a second table of positions."""

from lockstep.models.config import Architecture, AttentionConfig, BlockConfig, DecoderConfig, MlpConfig
from lockstep.models.families.names import list_tensors
from lockstep.models.families.settings import Settings
from lockstep.support.errors import CheckpointError
from lockstep.support.exact import power

_MODULES = {
    "word_embeddings": "embedding",
    "transformer.position_embeddings": "positions.0",
    "transformer.layers.{}.input_layernorm": "mixer_norm",
    "transformer.layers.{}.attention.query_key_value": "query key value",
    "transformer.layers.{}.attention.dense": "attention_output",
    "transformer.layers.{}.post_attention_layernorm": "feed_forward_norm",
    "transformer.layers.{}.mlp.dense_h_to_4h": "up",
    "transformer.layers.{}.mlp.dense_4h_to_h": "down",
    "transformer.final_layernorm": "norm",
}
_SECOND_POSITIONS = {"transformer.block_position_embeddings": "positions.1"}


def read_glm(settings: Settings) -> Architecture:
    if settings.get("rms_norm_eps") or settings.get("num_key_value_heads"):
        raise CheckpointError("config.json: this is GLM-4, which shares only its model_type with the supported GLM")
    dim, heads = settings.size("hidden_size", 1024), settings.size("num_attention_heads", 16)
    head_dim = settings.head_dim(dim, heads)
    length = settings.size("max_sequence_length", 512)
    two_dimensional = settings.flag("block_position_encoding", True)
    # The config's attention_scale guards float16 against overflow and cancels out.
    attention = AttentionConfig(
        heads=heads, kv_heads=heads, head_dim=head_dim, scale=power(head_dim, -0.5), qkv_bias=True, output_bias=True
    )
    layer = BlockConfig(attention, MlpConfig(hidden_dim=4 * dim, activation="gelu", gated=False, bias=True))
    config = DecoderConfig(
        vocab_size=settings.size("vocab_size", 30592),
        dim=dim,
        max_positions=length,
        layers=(layer,) * settings.layers("num_hidden_layers", settings.layers("num_layers", 24)),
        tied=True,
        norm="layer",
        norm_eps=1e-5,
        position_tables=(length + 1, length + 1) if two_dimensional else (length,),
        prefix_lm=True,
        unified_multitask_encoding=settings.flag("unified_multitask_encoding", False),
    )
    modules = _MODULES | _SECOND_POSITIONS if two_dimensional else _MODULES
    return Architecture(config, list_tensors(settings, config, modules, prefixes=("", "glm."), heads=()))
