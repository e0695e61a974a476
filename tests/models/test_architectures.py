"""Reading configs. `test_families.py` checks the logits that come of them."""

import copy
import json

import pytest
import safetensors
import torch
import transformers

from lockstep.models.checkpoint.folder import open_folder
from lockstep.models.decoder import Decoder
from lockstep.models.families import read_architecture
from lockstep.models.inventory import as_stored
from lockstep.models.layers.builder import Storage
from lockstep.models.random_weights import stored_shapes
from lockstep.support.errors import CheckpointError
from tests.checkpoints import FAMILIES, RECENT, model_type_of, require_transformers_5, write_tiny_glm

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
LONGROPE = {"short_factor": [1 + index / 10 for index in range(48)], "long_factor": [4.0] * 48}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 512}
CONFIGS = [
    *(
        {"model_type": "gemma3_text" if family == "gemma3" else family}
        for family in FAMILIES
        if family not in ("gpt2", "lfm2", *RECENT)
    ),
    {"model_type": "llama", "num_key_value_heads": None, "head_dim": None, "rope_scaling": None},
    {"model_type": "llama", "rope_theta": 100000, "rope_interleaved": False, "notes": {"by": "a tool"}},
    {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"rope_type": "default"}},
    {"model_type": "llama", "rope_theta": 1.0, "rope_parameters": {"rope_theta": 5e5}},
    {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 3.0}},
    {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3"} | LLAMA3},
    {"model_type": "llama", "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | LLAMA3},
    {"model_type": "llama", "rope_scaling": YARN},
    {"model_type": "llama", "rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}},
    {"model_type": "llama", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    {"model_type": "llama", "rope_scaling": YARN | {"attention_factor": 1.5, "factor": None}},
    {"model_type": "qwen2", "sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 0},
    {"model_type": "qwen2", "use_sliding_window": True, "num_key_value_heads": None},
    {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0},
    {"model_type": "mistral", "sliding_window": None},
    {"model_type": "gemma2", "num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]},
    {"model_type": "gemma2", "attn_logit_softcapping": None, "final_logit_softcapping": None},
    {"model_type": "gemma3_text", "sliding_window_pattern": 3, "rope_theta": 5e5, "rope_local_base_freq": 50},
    {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_theta": 70}},
    },
    {"model_type": "phi3", "partial_rotary_factor": 0.75, "sliding_window": 2047, "attention_bias": False},
    {
        "model_type": "phi3",
        "max_position_embeddings": 131072,
        "rope_scaling": {"type": "longrope"} | LONGROPE,
    },
    {
        "model_type": "phi3",
        "max_position_embeddings": 8192,
        ORIGINAL: 2048,
        "rope_scaling": {"type": "su"} | LONGROPE,
    },
]


class RoundedPowers(torch.overrides.TorchFunctionMode):
    """PyTorch's float32 power has a last bit that depends on the CPU. This rounds it rightly, as Lockstep does."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.__rpow__:
            exponents, base = arguments
            return (exponents.new_tensor(base).double() ** exponents.double()).to(exponents.dtype)
        return function(*arguments, **keywords or {})


def rotary_embedding(config):
    family = type(config).__name__.removesuffix("Config").removesuffix("Text")
    module = getattr(getattr(transformers.models, family.lower()), f"modeling_{family.lower()}")
    with RoundedPowers():
        return getattr(module, f"{family}RotaryEmbedding")(config)


@pytest.mark.parametrize("settings", CONFIGS, ids=lambda settings: "-".join([settings["model_type"], *settings]))
def test_defaults_and_spellings_are_those_of_transformers(settings):
    if settings["model_type"] in ("mistral", "gemma3_text"):
        require_transformers_5("keeps this family's head size or rope under other names")
    if "rope_parameters" in settings or "truncate" in (settings.get("rope_scaling") or {}):
        require_transformers_5("ignores these rope settings")
    ours = read_architecture(settings).config
    theirs = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    assert (ours.vocab_size, ours.dim) == (theirs.vocab_size, theirs.hidden_size)
    assert {layer.feed_forward.hidden_dim for layer in ours.layers} == {theirs.intermediate_size}
    assert (ours.tied, ours.norm_eps) == (theirs.tie_word_embeddings, theirs.rms_norm_eps)
    assert ours.logit_softcap == (getattr(theirs, "final_logit_softcapping", 0) or 0)

    rotary = rotary_embedding(theirs)
    layer_types = getattr(theirs, "layer_types", ["sliding_attention"] * theirs.num_hidden_layers)
    for layer, layer_type in zip(ours.attentions, layer_types, strict=True):
        assert (layer.heads, layer.kv_heads) == (theirs.num_attention_heads, theirs.num_key_value_heads)
        assert layer.head_dim == getattr(theirs, "head_dim", ours.dim // layer.heads)
        assert layer.softcap == (getattr(theirs, "attn_logit_softcapping", 0) or 0)
        window = getattr(theirs, "sliding_window", None) if layer_type == "sliding_attention" else None
        assert layer.window == (window or 0)
        assert layer.scale == getattr(theirs, "query_pre_attn_scalar", layer.head_dim) ** -0.5
        prefix = f"{layer_type}_" if theirs.model_type == "gemma3_text" else ""
        assert torch.equal(torch.tensor(layer.rope.frequencies), getattr(rotary, f"{prefix}inv_freq"))
        assert layer.rope.scale == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))

    # What transformers writes back is the newest spelling of the same model.
    assert read_architecture(json.loads(theirs.to_json_string())).config == ours


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"full_attn_idxs": [2, 5], "block_ff_dim": 6656, "hidden_size": 1024, "num_attention_heads": 16},
        {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "conv_L_cache": 4, "tie_embedding": False},
        {"block_auto_adjust_ff_dim": False, "intermediate_size": 1000, "rope_theta": 5e5},
        {"block_ffn_dim_multiplier": 1.3, "block_multiple_of": 100, "conv_bias": True},
    ],
    ids=str,
)
def test_an_lfm2_config_gives_the_tensors_of_transformers(settings):
    require_transformers_5("does not have this family")
    architecture = read_architecture({"model_type": "lfm2"} | settings)
    theirs = transformers.AutoConfig.for_model("lfm2", **copy.deepcopy(settings))
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(theirs).named_parameters()
    ours = {tensor.names[0]: shape for tensor, shape in stored_shapes(architecture).items()}
    assert ours == {name: tuple(weight.shape) for name, weight in expected}
    frequencies = torch.tensor(architecture.config.attentions[0].rope.frequencies)
    assert torch.equal(frequencies, rotary_embedding(theirs).inv_freq)
    assert read_architecture(json.loads(theirs.to_json_string())).config == architecture.config


# These are the spellings of published configs, which are older than those that transformers writes.
PUBLISHED = [
    {"model_type": "gemma4_text", "num_hidden_layers": 12, "num_kv_shared_layers": 6, "use_double_wide_mlp": True},
    {
        "model_type": "gemma4_text",
        "attention_k_eq_v": True,
        "global_head_dim": 128,
        "num_global_key_value_heads": 2,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 704,
    },
    {"model_type": "olmo3", "rope_theta": 5e5, "rope_scaling": YARN | {"attention_factor": 1.2}},
    {"model_type": "gpt_oss", "num_local_experts": 4, "rope_theta": 1e5, "rope_scaling": YARN | {"truncate": False}},
    {"model_type": "qwen3_moe", "num_experts": 8, "decoder_sparse_step": 2, "max_window_layers": 48, "head_dim": 128},
    {
        "model_type": "qwen3_5_text",
        "attn_output_gate": True,
        "full_attention_interval": 3,
        "rope_parameters": {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_theta": 1e7},
    },
]


@pytest.mark.parametrize(
    "settings",
    [*({"model_type": model_type_of(family), "num_hidden_layers": 6} for family in RECENT), *PUBLISHED],
    ids=lambda settings: "-".join([settings["model_type"], *settings]),
)
def test_a_recent_config_gives_the_tensors_and_the_settings_of_transformers(settings):
    require_transformers_5("does not have these families")
    if settings["model_type"] == "lfm2_moe":  # transformers has no default for this.
        settings = settings | {"layer_types": ["conv", "full_attention"] * 3}
    architecture, theirs = read_architecture(settings), transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(theirs).state_dict()
    if theirs.tie_word_embeddings:
        del expected["lm_head.weight"]
    ours = {
        next(filter(expected.__contains__, each.names)): shape for each, shape in stored_shapes(architecture).items()
    }
    assert ours == {name: tuple(weight.shape) for name, weight in expected.items()}
    assert read_architecture(json.loads(theirs.to_json_string())).config == architecture.config


def test_yarn_follows_transformers_in_ignoring_attn_factor():
    with pytest.warns(UserWarning, match="attn_factor is ignored"):
        ours = read_architecture({"model_type": "qwen3", "rope_scaling": YARN | {"attn_factor": 0.9}}).config
    assert ours == read_architecture({"model_type": "qwen3", "rope_scaling": YARN}).config


def test_an_option_that_acts_only_past_a_length_is_refused_only_there():
    settings = {"model_type": "llama", "sliding_window": 1000}
    assert read_architecture(settings, 600).config.max_positions == 1000
    with pytest.raises(CheckpointError, match=r"sliding_window .* unless max_seq_len"):
        read_architecture(settings, 1001)


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"model_type": "llama", "sliding_window": 4096}, 2048),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 9000, "local_size": 1000}}, 9000),
        ({"model_type": "gpt2"}, 1024),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2.0}}, 2048),
        ({"model_type": "qwen2", "rope_scaling": YARN | {ORIGINAL: 32768}}, 131072),
        (
            {
                "model_type": "phi3",
                "max_position_embeddings": 131072,
                "rope_scaling": {"type": "su"} | LONGROPE,
            },
            4096,
        ),
    ],
)
def test_positions_end_where_the_frequencies_stop_holding(settings, limit):
    assert read_architecture(settings).config.max_positions == limit


@pytest.mark.parametrize("family", [*FAMILIES, "glm"])
def test_each_stored_tensor_is_read_and_each_part_is_filled_once(tiny, tmp_path, family):
    write_tiny_glm(tmp_path)
    checkpoint = open_folder(tmp_path if family == "glm" else tiny(family).folder)
    sources = list(as_stored(checkpoint, read_architecture(checkpoint.config)))
    read = {next(name for name in source.names if name in checkpoint) for source in sources}
    assert sorted(read) == safetensors.safe_open(checkpoint.folder / "model.safetensors", "pt").keys()
    parts = [part for source in sources for part in source.parts]
    assert sorted(parts) == sorted(Decoder(read_architecture(checkpoint.config).config, Storage()).parts)


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("mamba", {}, "model_type 'mamba'"),
        (None, {}, "model_type None"),
        ("glm", {"num_key_value_heads": 2}, "GLM-4"),
        ("glm", {"relative_encoding": True}, "relative_encoding"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "quick_gelu"}, "quick_gelu"),
        ("gpt2", {"n_head": 7}, "7 heads"),
        ("gpt2", {"n_layer": 10**9}, "n_layer"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"rope_scaling": {"type": "spiral", "factor": 2}}, "spiral"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "needs a rope_type"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"hidden_size": "64"}, "hidden_size"),
        ("llama", {"num_key_value_heads": 5}, "num_key_value_heads"),
        ("llama", {"head_dim": 15}, "head_dim"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("qwen2", {"rope_scaling": {"type": "default", "alpha": 8}}, "alpha"),
        ("qwen3_moe", {"num_experts": 4}, "num_experts_per_tok"),
        ("mixtral", {"num_local_experts": 10**30}, "at most 65536"),
        ("llama", {"head_dim": 10**8}, "at most 4096"),
        ("gemma4_text", {"global_head_dim": 10**8}, "at most 4096"),
        ("gemma4_text", {"rope_parameters": {"rope_theta": 1e4}}, "belongs under"),
        ("qwen3_moe", {"mlp_only_layers": 3}, "mlp_only_layers"),
        ("qwen3_5_text", {"linear_num_value_heads": 24}, "linear_num_key_heads"),
        ("qwen3_5", {"text_config": {"attn_output_gate": False}}, "text_config.attn_output_gate"),
        ("gemma4_text", {"num_kv_shared_layers": 28}, "num_kv_shared_layers"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"05": {"sliding_window": 3}}}, "per_layer_config.5.sliding_window"),
        ("gemma4_text", {"enable_moe_block": True}, "num_experts"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("mistral3", {"text_config": {"model_type": "mamba"}}, "text_config.model_type"),
        ("mistral3", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("qwen2", {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, "no window"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "32 layers"),
        ("mistral", {"mlp_bias": True}, "mlp_bias"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"rope_type": "linear", "factor": 2}}, "belongs under"),
        ("gemma3", {"text_config": {"attn_logit_softcapping": 50.0}}, "text_config.attn_logit_softcapping"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1.0]}}, "short_factor"),
    ],
)
def test_what_cannot_be_run_as_written_is_named(model_type, settings, named):
    with pytest.raises(CheckpointError, match=rf"\A.*{named}.*\Z"):
        read_architecture({"model_type": model_type} | settings)
