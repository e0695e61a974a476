"""Checkpoints as GGUF files. They take token ids, so they hold no tokenizer."""

import subprocess
import sys
from pathlib import Path

import llama_cpp

from bench.material import converted, folder, text_config

# llama.cpp wants vectors in float32, and these matrices too: learned positions, routers and convolutions.
FLOAT32_MATRICES = ("position_embd.weight", "ffn_gate_inp.weight", "ssm_conv1d.weight")


def gguf_file(model: str, weights: str) -> Path:
    """F16, or what llama.cpp's quantiser makes of it by default for a file type, such as Q8_0, Q4_K_M or IQ4_XS."""
    path = converted(model, f"{weights}.gguf")
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    if weights == "F16":  # In another process, to keep torch and its OpenMP runtime out of llama.cpp's.
        subprocess.run([sys.executable, "-m", __name__, folder(model), partial], check=True)
    else:
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weights}")
        if llama_cpp.llama_model_quantize(bytes(gguf_file(model, "F16")), bytes(partial), params):
            raise RuntimeError(f"llama.cpp could not quantise {model} to {weights}")
    return partial.rename(path)


def write_f16(checkpoint: Path, path: Path) -> None:
    import gguf
    from safetensors.torch import load_file

    from bench.peers.gguf_architectures import ARCHITECTURES

    config = text_config(str(checkpoint))
    if (family := config["model_type"]) not in ARCHITECTURES:
        raise ValueError(f"{family} is not converted to GGUF; only {', '.join(ARCHITECTURES)} are")
    architecture, describe = ARCHITECTURES[family]
    names = gguf.get_tensor_name_map(architecture, config.get("num_hidden_layers") or config["n_layer"])
    stored = {
        name: value for shard in checkpoint.glob("model*.safetensors") for name, value in load_file(shard).items()
    }
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    for name, tensor in describe(writer, config, stored):
        target = name if name.startswith("blk.") else names.get_name(name, try_suffixes=(".weight", ".bias"))
        if target is None:
            raise ValueError(f"llama.cpp has no place for the tensor {name}")
        narrow = tensor.ndim > 1 and not target.endswith(FLOAT32_MATRICES)
        writer.add_tensor(target, (tensor.half() if narrow else tensor.float()).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write_f16(Path(sys.argv[1]), Path(sys.argv[2]))
