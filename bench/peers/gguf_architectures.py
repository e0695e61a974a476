"""What llama.cpp expects of each family of checkpoints.

Each function here gives the model's sizes to a `gguf.GGUFWriter`, and yields its tensors in llama.cpp's layout. A
tensor keeps the checkpoint's name, which the `gguf` package translates, unless it is yielded under llama.cpp's.
The layouts are those that llama.cpp's own converter writes with its default options.
"""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from gguf import MODEL_ARCH, ExpertGatingFuncType, GGUFWriter, RopeScalingType
from torch import Tensor

Config = dict[str, Any]
Tensors = Iterator[tuple[str, Tensor]]

_ROPE_KEYS = {"rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}


def _gpt2(writer: GGUFWriter, config: Config, stored: dict[str, Tensor]) -> Tensors:
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_block_count(config["n_layer"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    for name, tensor in stored.items():
        if not name.endswith((".attn.bias", ".attn.masked_bias")):  # These are causal masks.
            name = name.removeprefix("transformer.")
            yield name, tensor.T if name.startswith("h.") and tensor.ndim == 2 else tensor


def _decoder(writer: GGUFWriter, config: Config, stored: dict[str, Tensor]) -> Tensors:
    """What all the families but GPT-2 share. A key that is added again later replaces the one from here."""
    head_dim = _head_dim(config)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config.get("intermediate_size", 0))
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps") or config["norm_eps"])
    if experts := config.get("num_local_experts") or config.get("num_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config.get("num_experts_per_tok") or config["top_k_experts"])
    if width := config.get("moe_intermediate_size"):
        writer.add_expert_feed_forward_length(width)
    return iter([*_rope(writer, config), *_with_stacked_experts(stored)])


def _rope(writer: GGUFWriter, config: Config) -> Tensors:
    rope = {key: config[key] for key in config.keys() & _ROPE_KEYS}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    if "sliding_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    kind, share = rope.get("rope_type", "default"), rope.get("partial_rotary_factor", 1)
    channels, original = int(_head_dim(config) * share), rope.get("original_max_position_embeddings")
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(_head_dim(config) if kind == "proportional" else channels)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if "truncate" in rope:
        writer.add_bool(f"{writer.arch}.rope.scaling.yarn_truncate", rope["truncate"])
    if kind == "longrope":
        stretch = config["max_position_embeddings"] / original
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch, original)))
        yield from ((f"rope_factors_{own}.weight", torch.tensor(rope[f"{own}_factor"])) for own in ("long", "short"))
    elif kind == "proportional":  # A huge divisor stops a pair of channels.
        yield "rope_freqs.weight", torch.where(torch.arange(_head_dim(config) // 2) < channels // 2, 1.0, 1e30)
    elif kind == "llama3":
        turns = original / (2 * math.pi) / rope["rope_theta"] ** (torch.arange(0, channels, 2) / channels)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        yield "rope_freqs.weight", 1 / (kept + (1 - kept) / rope["factor"])


def _with_stacked_experts(stored: dict[str, Tensor]) -> Tensors:
    """Experts that have a tensor each become stacks `[experts, rows, columns]`."""
    stacks: dict[str, dict[int, Tensor]] = {}
    for name, tensor in stored.items():
        if match := re.fullmatch(r"model\.layers\.(\d+)\..*experts\.(\d+)\.(\w+)\.weight", name):
            stacks.setdefault(f"blk.{match[1]}.ffn_{_PROJECTIONS[match[3]]}_exps.weight", {})[int(match[2])] = tensor
        else:
            yield name, tensor
    for name, experts in stacks.items():
        yield name, torch.stack([experts[number] for number in sorted(experts)])


def _llama(writer: GGUFWriter, config: Config, stored: dict[str, Tensor]) -> Tensors:
    for name, tensor in _decoder(writer, config, stored):
        if ".q_proj." in name or ".k_proj." in name:
            # transformers rotates a head's first half against its second; llama.cpp rotates neighbours.
            tensor = tensor.unflatten(0, (-1, 2, _head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
        yield name, tensor


def _ministral3(writer: GGUFWriter, config: Config, stored: dict[str, Tensor]) -> Tensors:
    writer.add_rope_scaling_yarn_log_mul(config["rope_parameters"]["mscale_all_dim"])
    writer.add_attn_temperature_scale(config["rope_parameters"]["llama_4_scaling_beta"])
    return _llama(writer, config, stored)


def _granite(writer: GGUFWriter, config: Config, stored: dict[str, Tensor]) -> Tensors:
    """This is Llama with four constant factors. Its experts are already stacked, gates above values."""
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])  # In both engines, the logits are divided by it.
    for name, tensor in _llama(writer, config, stored):
        if ".input_linear." in name:
            gate, up = tensor.chunk(2, dim=1)
            yield _in_block(name, "ffn_gate_exps.weight"), gate
            yield _in_block(name, "ffn_up_exps.weight"), up
        else:
            yield name, tensor


def _sliding(writer: GGUFWriter, config: Config, stored: dict[str, Tensor], period: int = 0) -> Tensors:
    """The sliding layers are listed, unless the last of each `period` is full, as llama.cpp assumes."""
    slides = [kind == "sliding_attention" for kind in config.get("layer_types", ())]
    if config["sliding_window"] and (any(slides) or not slides):
        writer.add_sliding_window(config["sliding_window"])
    if any(slides) and not (period and slides == [(layer + 1) % period > 0 for layer in range(len(slides))]):
        writer.add_sliding_window_pattern(slides)
    return _decoder(writer, config, stored)


def _gemma(writer: GGUFWriter, config: Config, stored: dict[str, Tensor], period: int) -> Tensors:
    if softcap := config.get("attn_logit_softcapping"):
        writer.add_attn_logit_softcapping(softcap)
    if softcap := config.get("final_logit_softcapping"):
        writer.add_final_logit_softcapping(softcap)
    for name, tensor in _sliding(writer, config, stored, period):
        yield name, _with_whole_gains(name, tensor)


def _gemma4(writer: GGUFWriter, config: Config, stored: dict[str, Tensor]) -> Tensors:
    """The plain keys describe the heads of the full layers, and those of the sliding layers have their own."""
    depth, sharing = config["num_hidden_layers"], config["num_kv_shared_layers"]
    layers = [config | config["per_layer_config"].get(str(layer), {}) for layer in range(depth)]
    width, factor = config["intermediate_size"], 1 + config["use_double_wide_mlp"]
    tensors = _sliding(writer, layers[-1], stored)
    writer.add_head_count_kv([layer["num_key_value_heads"] for layer in layers])
    writer.add_feed_forward_length([width] * (depth - sharing) + [factor * width] * sharing)
    writer.add_key_length_swa(config["head_dim"])
    writer.add_value_length_swa(config["head_dim"])
    writer.add_rope_dimension_count_swa(config["head_dim"])
    writer.add_shared_kv_layers(sharing)
    writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"])
    writer.add_final_logit_softcapping(config["final_logit_softcapping"] or 0)
    for name, tensor in tensors:
        if name.endswith("router.scale"):
            yield _in_block(name, "ffn_gate_inp.scale"), tensor
        elif name.endswith("per_expert_scale"):
            yield _in_block(name, "ffn_down_exps.scale"), tensor
        else:
            yield name.removesuffix(".weight") + ".weight", tensor


def _gpt_oss(writer: GGUFWriter, config: Config, stored: dict[str, Tensor]) -> Tensors:
    """The checkpoint's experts are `[experts, columns, rows]`, and their gates and values alternate."""
    writer.add_expert_feed_forward_length(config["intermediate_size"])
    for name, tensor in _sliding(writer, config, stored, period=2):
        if ".experts." not in name:
            yield name + ".weight" * name.endswith("sinks"), tensor
            continue
        kind, tensor = ("bias", tensor) if name.endswith("_bias") else ("weight", tensor.mT)
        parts = {"down": tensor} if ".down_proj" in name else {"gate": tensor[:, ::2], "up": tensor[:, 1::2]}
        yield from ((_in_block(name, f"ffn_{part}_exps.{kind}"), values) for part, values in parts.items())


def _lfm2(writer: GGUFWriter, config: Config, stored: dict[str, Tensor]) -> Tensors:
    tensors, heads = _decoder(writer, config, stored), config["num_key_value_heads"]
    writer.add_head_count_kv([0 if kind == "conv" else heads for kind in config["layer_types"]])
    writer.add_feed_forward_length(len(stored["model.layers.0.feed_forward.w1.weight"]))
    writer.add_shortconv_l_cache(config["conv_L_cache"])
    if "num_dense_layers" in config:
        writer.add_leading_dense_block_count(config["num_dense_layers"])
        writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)
    for name, tensor in tensors:
        yield name + ".bias" * name.endswith("expert_bias"), tensor.squeeze(1) if ".conv.conv." in name else tensor


def _qwen35(writer: GGUFWriter, config: Config, stored: dict[str, Tensor]) -> Tensors:
    """Only the text model is written, without the vision tower and the layer that predicts further tokens."""
    writer.add_rope_dimension_sections([*config["rope_parameters"].get("mrope_section", [11, 11, 10]), 0])
    if shared := config.get("shared_expert_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(shared)
    # llama.cpp describes a delta-net layer with the keys that it has for Mamba.
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    recurrent = [kind == "linear_attention" for kind in config["layer_types"]]
    writer.add_array(f"{writer.arch}.attention.recurrent_layers", recurrent)

    delta_nets: dict[str, dict[str, Tensor]] = {}
    text = {
        name.replace("model.language_model.", "model."): tensor
        for name, tensor in stored.items()
        if not name.startswith(("model.visual.", "mtp."))
    }
    for name, tensor in _decoder(writer, config, text):
        if match := re.fullmatch(r"model\.layers\.(\d+)\.linear_attn\.(.+)", name):
            delta_nets.setdefault(match[1], {})[match[2]] = tensor
        else:
            yield name, tensor[0] if ".shared_expert_gate." in name else _with_whole_gains(name, tensor)
    for layer, tensors in delta_nets.items():
        for name, tensor in _delta_net(config, tensors, joined=not shared).items():
            yield f"blk.{layer}.{name}", tensor


def _delta_net(config: Config, stored: dict[str, Tensor], joined: bool) -> dict[str, Tensor]:
    """Arrange one gated delta-net layer. In a model without experts, its four input projections are `joined` as two.

    Where value heads share a key head, the engines pair them differently. With two key heads and six value heads:

        value head                  0 1 2 3 4 5
        transformers' key head      0 0 0 1 1 1
        llama.cpp's key head        0 1 0 1 0 1

    So everything that belongs to a value head is written in the order 0 3 1 4 2 5.
    """
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    order = torch.arange(value_heads).view(key_heads, -1).T.flatten()
    query_and_key_rows = 2 * key_heads * config["linear_key_head_dim"]

    def reorder(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (value_heads, -1))[order].flatten(0, 1)

    def reorder_values(qkv: Tensor) -> Tensor:
        return torch.cat([qkv[:query_and_key_rows], reorder(qkv[query_and_key_rows:])])

    qkv, gate, beta, alpha = (stored[f"in_proj_{part}.weight"] for part in ("qkv", "z", "b", "a"))
    qkv, gate, beta, alpha = reorder_values(qkv), reorder(gate), reorder(beta), reorder(alpha)
    inputs = {"attn_qkv": qkv, "attn_gate": gate, "ssm_beta": beta, "ssm_alpha": alpha}
    if joined:
        inputs = {"attn_qkv_gate": torch.cat([qkv, gate]), "ssm_beta_alpha": torch.cat([beta, alpha])}
    return {f"{name}.weight": tensor for name, tensor in inputs.items()} | {
        "ssm_conv1d.weight": reorder_values(stored["conv1d.weight"].squeeze(1)),
        "ssm_a": -reorder(stored["A_log"]).float().exp(),
        "ssm_dt.bias": reorder(stored["dt_bias"]),
        "ssm_norm.weight": stored["norm.weight"],
        "ssm_out.weight": reorder(stored["out_proj.weight"].T).T,
    }


def _with_whole_gains(name: str, tensor: Tensor) -> Tensor:
    """This is for checkpoints that hold their norms' gains less one."""
    return tensor.float() + 1 if name.endswith("norm.weight") else tensor


def _in_block(name: str, own_name: str) -> str:
    """llama.cpp's name for a tensor in the same block as `model.layers.N...`."""
    return f"blk.{name.split('.')[2]}.{own_name}"


def _head_dim(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


# The keys are the `model_type` of a checkpoint's text model.
ARCHITECTURES: dict[str, tuple[MODEL_ARCH, Callable[[GGUFWriter, Config, dict[str, Tensor]], Tensors]]] = {
    "gemma2": (MODEL_ARCH.GEMMA2, partial(_gemma, period=2)),
    "gemma3_text": (MODEL_ARCH.GEMMA3, partial(_gemma, period=6)),
    "gemma4_text": (MODEL_ARCH.GEMMA4, _gemma4),
    "gpt2": (MODEL_ARCH.GPT2, _gpt2),
    "gpt_oss": (MODEL_ARCH.GPT_OSS, _gpt_oss),
    "granite": (MODEL_ARCH.GRANITE, _granite),
    "granitemoe": (MODEL_ARCH.GRANITE_MOE, _granite),
    "lfm2": (MODEL_ARCH.LFM2, _lfm2),
    "lfm2_moe": (MODEL_ARCH.LFM2MOE, _lfm2),
    "llama": (MODEL_ARCH.LLAMA, _llama),
    "ministral3": (MODEL_ARCH.MISTRAL3, _ministral3),
    "mistral": (MODEL_ARCH.LLAMA, _llama),
    "mixtral": (MODEL_ARCH.LLAMA, _llama),
    "olmo3": (MODEL_ARCH.OLMO2, partial(_sliding, period=4)),
    "phi3": (MODEL_ARCH.PHI3, _sliding),
    "qwen2": (MODEL_ARCH.QWEN2, _decoder),
    "qwen3": (MODEL_ARCH.QWEN3, _decoder),
    "qwen3_5_moe_text": (MODEL_ARCH.QWEN35MOE, _qwen35),
    "qwen3_5_text": (MODEL_ARCH.QWEN35, _qwen35),
    "qwen3_moe": (MODEL_ARCH.QWEN3MOE, _decoder),
    "smollm3": (MODEL_ARCH.SMOLLM3, _llama),
}
