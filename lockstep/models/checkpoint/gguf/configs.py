"""For each of llama.cpp's architectures, the config that transformers would have for the same model.

llama.cpp's code fixes much that a config can vary, such as the activation. Those values are filled in here, unless
they are the family's defaults.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from lockstep.models.checkpoint.gguf.header import Header
from lockstep.models.checkpoint.gguf.hyperparameters import Hyperparameters
from lockstep.models.checkpoint.gguf.shapes import (
    KV_HEADS,
    PATTERN,
    WIDTH,
    WINDOW,
    Config,
    read_attention,
    read_decoder,
    read_experts,
    read_layer_types,
    with_unscaled_windows,
)
from lockstep.models.families.llama import FULL, SLIDING
from lockstep.support.errors import CheckpointError
from lockstep.support.exact import power

_SIGMOID = 2  # This is llama.cpp's number for that way of scoring experts.


def read_config(header: Header) -> Config:
    architecture = _architecture(header.metadata)
    file = Hyperparameters(header, architecture)
    if "token_embd.weight" not in file.tensors:
        raise CheckpointError("there is no tensor token_embd.weight")
    config = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": file.size("embedding_length"),
        "num_hidden_layers": file.depth,
        "num_attention_heads": file.size("attention.head_count"),
        "max_position_embeddings": file.length("context_length"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    config |= _READERS[architecture](file)
    file.refuse_ignored(architecture)
    return config


def _architecture(metadata: dict[str, Any]) -> str:
    architecture, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if architecture == "clip" or kind == "mmproj":
        raise CheckpointError("this is a projector for images or sound (mmproj): pass the file of the text model")
    if kind == "adapter":
        raise CheckpointError("this is a LoRA adapter, and not a model")
    if kind != "model":
        raise CheckpointError(f"general.type is {kind!r}, so this is not a model")
    if not isinstance(architecture, str) or architecture not in _READERS:
        raise CheckpointError(f"general.architecture {architecture!r} is not one of {', '.join(_READERS)}")
    if "prism.hadamard.version" in metadata:
        raise CheckpointError("prism.hadamard.version says that the weights are rotated, which is not supported")
    return architecture


def _gpt2(file: Hyperparameters) -> Config:
    epsilon = file.number("attention.layer_norm_epsilon")
    return {"model_type": "gpt2", "n_inner": file.size(WIDTH), "layer_norm_epsilon": epsilon}


def _llama(file: Hyperparameters) -> Config:
    if file.count("expert_count", 0):
        return read_decoder(file, "mixtral") | read_experts(file)
    return read_decoder(file, "mistral" if file.count(WINDOW, 0) else "llama")


def _mistral3(file: Hyperparameters) -> Config:
    config = read_decoder(file, "ministral3")
    if growth := file.number_or_zero("attention.temperature_scale", None):
        period = file.length("rope.scaling.original_context_length", file.length("context_length"))
        config["rope_parameters"] |= {"llama_4_scaling_beta": growth, "original_max_position_embeddings": period}
    return config


def _smollm3(file: Hyperparameters) -> Config:
    config = read_decoder(file, "smollm3")
    if file.get("attention.rope_pattern") is not None:
        config["no_rope_layers"] = file.per_layer("attention.rope_pattern")
    return config


def _granite(file: Hyperparameters) -> Config:
    file.expect("rope.scaling.finetuned", True)  # For Granite, False means that the model has no rope.
    config = read_decoder(file, "granite")
    if file.count("expert_count", 0):
        config |= read_experts(file) | {"model_type": "granitemoe"}
    return config | {
        "attention_multiplier": file.number_or_zero("attention.scale", None) or power(config["head_dim"], -0.5),
        "embedding_multiplier": file.number_or_zero("embedding_scale", None) or 1.0,
        "residual_multiplier": file.number_or_zero("residual_scale", None) or 1.0,
        "logits_scaling": file.number("logit_scale"),
    }


def _qwen3moe(file: Hyperparameters) -> Config:
    return read_decoder(file, "qwen3_moe") | read_experts(file) | {"norm_topk_prob": True}


def _qwen35(file: Hyperparameters) -> Config:
    """llama.cpp describes a gated delta network with the keys that it has for Mamba."""
    config, value_heads = read_decoder(file, "qwen3_5_text"), file.size("ssm.time_step_rank")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if file.get("attention.recurrent_layers") is not None:
        recurrent = file.per_layer("attention.recurrent_layers")
        config["layer_types"] = ["linear_attention" if flag else FULL for flag in recurrent]
    return config | {
        "full_attention_interval": file.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.size("ssm.inner_size") // value_heads,
    }


def _qwen35moe(file: Hyperparameters) -> Config:
    shared = file.size("expert_shared_feed_forward_length", file.get(WIDTH))
    config = _qwen35(file) | read_experts(file)
    return config | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}


def _gemma(file: Hyperparameters, model_type: str, depth_of_27b: int) -> Config:
    """No key gives the scale of the scores. The 27B models have an unusual one, and are known by their depth."""
    config = read_decoder(file, model_type)
    unusual = file.size("embedding_length") // file.size("attention.head_count")
    return config | {"query_pre_attn_scalar": unusual if file.depth == depth_of_27b else config["head_dim"]}


def _gemma2(file: Hyperparameters) -> Config:
    return _gemma(file, "gemma2", 46) | {
        "sliding_window": file.length(WINDOW, 4096),
        "layer_types": read_layer_types(file, 2),
        "attn_logit_softcapping": file.number_or_zero("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": file.number_or_zero("final_logit_softcapping", 30.0),
    }


def _gemma3(file: Hyperparameters) -> Config:
    config = with_unscaled_windows(file, _gemma(file, "gemma3_text", 62), period=6, theta=1e4)
    return config | {"final_logit_softcapping": file.number_or_zero("final_logit_softcapping", None)}


def _gemma4(file: Hyperparameters) -> Config:
    config = with_unscaled_windows(file, read_attention(file), period=6, theta=1e4)
    kinds, widths = config["layer_types"], file.per_layer(WIDTH)
    if kinds[-1] != FULL:
        file.fail(PATTERN, "must end with a full layer")
    head_dims = {FULL: config["head_dim"], SLIDING: file.size("attention.key_length_swa")}
    file.expect("attention.value_length_swa", head_dims[SLIDING])
    file.expect("rope.dimension_count_swa", head_dims[SLIDING])
    heads = [
        {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads}
        for kind, kv_heads in zip(kinds, file.per_layer(KV_HEADS), strict=True)
    ]
    layer_table = file.tensors.get("per_layer_token_embd.weight")
    if file.count("expert_count", 0) and file.has_tensor("blk.*.ffn_gate_inp.weight"):
        config |= read_experts(file) | {"enable_moe_block": True, "top_k_experts": file.size("expert_used_count")}
    return config | heads[0] | {
        "model_type": "gemma4_text",
        "per_layer_config": {str(layer): own for layer, own in enumerate(heads)},
        "attention_k_eq_v": not any(file.has_tensor(f"blk.{kinds.index(FULL)}.attn_{part}.*") for part in ("v", "qkv")),
        "num_kv_shared_layers": file.count("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": layer_table.shape[0] if layer_table else None,
        "final_logit_softcapping": file.number_or_zero("final_logit_softcapping", None),
    }  # fmt: skip


def _gpt_oss(file: Hyperparameters) -> Config:
    config = read_decoder(file, "gpt_oss", truncates=False) | read_experts(file)
    return config | {"intermediate_size": config["moe_intermediate_size"], "layer_types": read_layer_types(file, 2)}


def _lfm2(file: Hyperparameters) -> Config:
    """A layer with no key heads is a convolution."""
    config, kv_heads = read_attention(file), file.per_layer(KV_HEADS)
    return config | {
        "model_type": "lfm2",
        "layer_types": [FULL if heads else "conv" for heads in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "intermediate_size": file.size(WIDTH),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": file.size("shortconv.l_cache"),
        "conv_bias": file.has_tensor("blk.*.shortconv.conv.bias"),
    }


def _lfm2moe(file: Hyperparameters) -> Config:
    file.expect("expert_gating_func", _SIGMOID)
    dense_layers = file.count("leading_dense_block_count", 0)
    return _lfm2(file) | read_experts(file) | {"model_type": "lfm2_moe", "num_dense_layers": dense_layers}


def _olmo2(file: Hyperparameters) -> Config:
    """Olmo 2 is Olmo 3 without sliding layers."""
    return with_unscaled_windows(file, read_decoder(file, "olmo3"), period=4, theta=None)


def _phi3(file: Hyperparameters) -> Config:
    """Phi-3's reader would otherwise assume an original length of its own."""
    config = read_decoder(file, "phi3")
    config["rope_parameters"].setdefault("original_max_position_embeddings", file.length("context_length"))
    return config


_READERS: dict[str, Callable[[Hyperparameters], Config]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2moe,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
    "phi3": _phi3,
    "qwen2": partial(read_decoder, model_type="qwen2"),
    "qwen3": partial(read_decoder, model_type="qwen3"),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35moe,
    "qwen3moe": _qwen3moe,
    "smollm3": _smollm3,
}
