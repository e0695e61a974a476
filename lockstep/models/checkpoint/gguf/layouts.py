"""Undoes what llama.cpp's converter does to a checkpoint's tensors. Here they still have llama.cpp's names."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from lockstep.models.checkpoint.gguf.ggml import GgmlTensor
from lockstep.models.checkpoint.gguf.views import View
from lockstep.models.config import AttentionConfig, BlockConfig, DeltaNetConfig
from lockstep.support.errors import CheckpointError
from lockstep.support.exact import log

_ROTATING_NEIGHBOURS = {"granite", "granitemoe", "llama", "ministral3", "mistral", "mixtral", "smollm3"}
_NORMS_LESS_ONE = {"gemma2", "gemma3_text", "qwen3_5_moe_text", "qwen3_5_text"}
_FUSING_QKV = {"gpt2", "phi3"}  # These have one matrix for the three in transformers too.


def unfuse(model_type: str, block: BlockConfig, module: str, tensor: GgmlTensor) -> Iterator[tuple[str, GgmlTensor]]:
    """The modules whose rows a tensor holds. The converter may join matrices that have the same input."""
    mixer, rows = block.mixer, tensor.shape[0]
    if module == "attn_qkv" and isinstance(mixer, AttentionConfig) and model_type not in _FUSING_QKV:
        keys = mixer.kv_heads * mixer.head_dim
        lengths = {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}
    elif module == "attn_qkv_gate" and isinstance(mixer, DeltaNetConfig):
        values = mixer.value_heads * mixer.value_dim
        lengths = {"attn_qkv": rows - values, "attn_gate": values}
    elif module == "ssm_beta_alpha":
        lengths = {"ssm_beta": rows // 2, "ssm_alpha": rows - rows // 2}
    elif module == "ffn_gate_up_exps":
        lengths = {"ffn_gate_exps": rows // 2, "ffn_up_exps": rows - rows // 2}
    else:
        lengths = {module: rows}
    _require(min(lengths.values()) > 0, module, tensor)
    first = 0
    for part, length in lengths.items():
        yield part, tensor.narrow(first, length)
        first += length


def view_of(model_type: str, block: BlockConfig | None, module: str, tensor: GgmlTensor) -> View:
    """Undo the converter's changes to one tensor. `block` is None for the tensors before and after the blocks."""
    mixer = block.mixer if block else None
    if module.endswith("norm") and module != "ssm_norm" and model_type in _NORMS_LESS_ONE:
        return View(tensor, restore=lambda gains: gains - 1)
    if model_type == "gpt2":
        return View(tensor, transposed=block is not None and len(tensor.shape) == 2)
    if module in ("attn_q", "attn_k") and isinstance(mixer, AttentionConfig) and model_type in _ROTATING_NEIGHBOURS:
        _require(tensor.shape[0] % mixer.head_dim == 0, module, tensor)
        # llama.cpp rotates channel 2i of a head against 2i + 1, and transformers its first half against its second.
        return View(tensor, rows=np.arange(tensor.shape[0]).reshape(-1, mixer.head_dim // 2, 2).swapaxes(1, 2).ravel())
    if module in ("shortconv.conv", "ssm_conv1d") and len(tensor.shape) == 2:
        tensor = replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[1]))
    if module == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
        tensor = replace(tensor, shape=(1, *tensor.shape))
    return _delta_net_view(mixer, module, tensor) if isinstance(mixer, DeltaNetConfig) else View(tensor)


def _delta_net_view(mixer: DeltaNetConfig, module: str, tensor: GgmlTensor) -> View:
    """Where value heads share a key head, the two programs pair them differently. With two and six of them:

        value head                  0 1 2 3 4 5
        transformers' key head      0 0 0 1 1 1
        llama.cpp's key head        0 1 0 1 0 1

    So whatever belongs to a value head is read in the order 0 2 4 1 3 5.
    """

    def order(length: int, width: int, others: int = 0) -> np.ndarray | None:
        """Of `length` indices, `others` stay in place, and the rest are value heads of this `width`."""
        _require(length == others + mixer.value_heads * width, module, tensor)
        if mixer.key_heads in (1, mixer.value_heads):
            return None
        heads = np.arange(others, length).reshape(-1, mixer.key_heads, width)
        return np.concatenate([np.arange(others), heads.swapaxes(0, 1).ravel()])

    rows = tensor.shape[0]
    match module:
        case "attn_qkv" | "ssm_conv1d":
            return View(tensor, order(rows, mixer.value_dim, others=2 * mixer.key_heads * mixer.key_dim))
        case "attn_gate":
            return View(tensor, order(rows, mixer.value_dim))
        case "ssm_alpha" | "ssm_beta" | "ssm_dt":
            return View(tensor, order(rows, 1))
        case "ssm_a":
            return View(tensor, order(rows, 1), restore=_log_of_negated)
        case "ssm_out":
            return View(tensor, columns=order(tensor.shape[-1], mixer.value_dim))
    return View(tensor)


def _log_of_negated(rates: Tensor) -> Tensor:
    """The file holds `-exp(A_log)`."""
    return rates.new_tensor([log(-rate) for rate in rates.flatten().tolist()]).view(rates.shape)


def _require(fits: bool, module: str, tensor: GgmlTensor) -> None:
    if not fits:
        raise CheckpointError(f"a tensor {module} has the shape {list(tensor.shape)}, which does not fit the metadata")
