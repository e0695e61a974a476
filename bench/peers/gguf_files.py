"""Llama and GPT-2 checkpoints as GGUF files. They take token ids, so they hold no tokenizer."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp

from bench.material import converted, folder

FILE_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


def gguf_file(model: str, weights: str) -> Path:
    """F16, or what llama.cpp's quantiser makes of it with its defaults."""
    path = converted(model, f"{weights}.gguf")
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    if weights == "F16":  # In another process, to keep torch and its OpenMP runtime out of llama.cpp's.
        subprocess.run([sys.executable, "-m", __name__, folder(model), partial], check=True)
    else:
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = FILE_TYPES[weights]
        if llama_cpp.llama_model_quantize(bytes(gguf_file(model, "F16")), bytes(partial), params):
            raise RuntimeError(f"llama.cpp could not quantise {model} to {weights}")
    return partial.rename(path)


def write_f16(checkpoint: Path, path: Path) -> None:
    import gguf
    from safetensors.torch import load_file

    config = json.loads((checkpoint / "config.json").read_text())
    family = config["model_type"]
    describe, architecture = {"llama": (_llama, gguf.MODEL_ARCH.LLAMA), "gpt2": (_gpt2, gguf.MODEL_ARCH.GPT2)}[family]
    names = gguf.get_tensor_name_map(architecture, config.get("num_hidden_layers") or config["n_layer"])
    stored = {
        name: value for shard in checkpoint.glob("model*.safetensors") for name, value in load_file(shard).items()
    }
    writer = gguf.GGUFWriter(path, family)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    for name, tensor in describe(writer, config, stored):
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        narrow = tensor.ndim == 2 and target != "position_embd.weight"  # llama.cpp adds the rest in float32.
        writer.add_tensor(target, (tensor.half() if narrow else tensor.float()).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama(writer: Any, config: dict[str, Any], stored: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ValueError("scaled rope is not converted to GGUF")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope.get("rope_theta") or config["rope_theta"])
    for name, tensor in stored.items():
        if ".q_proj." in name or ".k_proj." in name:
            # transformers rotates a head's first half against its second; llama.cpp rotates neighbours.
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield name, tensor


def _gpt2(writer: Any, config: dict[str, Any], stored: dict[str, Any]) -> Iterator[tuple[str, Any]]:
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


if __name__ == "__main__":
    write_f16(Path(sys.argv[1]), Path(sys.argv[2]))
