"""Converts a checkpoint's weights to GGUF, for the benchmarks and the tests. It needs no llama.cpp.

`python -m bench.peers.gguf_writer FOLDER FILE` writes an F16 file, which has no tokenizer.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from bench.material import text_config
from bench.peers.gguf_architectures import ARCHITECTURES

# llama.cpp wants vectors in float32, and these matrices too: learned positions, routers and convolutions.
FLOAT32_MATRICES = ("position_embd.weight", "ffn_gate_inp.weight", "conv1d.weight", "conv.weight", ".bias")

Encode = Callable[[str, np.ndarray], tuple[np.ndarray, gguf.GGMLQuantizationType]]


def as_type(name: str) -> Encode:
    """Store every matrix in a type to which the `gguf` package can round."""
    kind = gguf.GGMLQuantizationType[name]
    return lambda _, values: (gguf.quantize(values, kind), kind)


class Conversion:
    """The metadata is in `writer`, and `tensors` have llama.cpp's names. Both can be changed before `write`."""

    def __init__(self, checkpoint: Path) -> None:
        config = text_config(str(checkpoint))
        if (family := config["model_type"]) not in ARCHITECTURES:
            raise ValueError(f"{family} is not converted to GGUF; only {', '.join(ARCHITECTURES)} are")
        architecture, describe = ARCHITECTURES[family]
        names = gguf.get_tensor_name_map(architecture, config.get("num_hidden_layers") or config["n_layer"])
        shards = checkpoint.glob("model*.safetensors")
        stored = {name: value for shard in shards for name, value in load_file(shard).items()}
        self.writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture])
        self.writer.add_tokenizer_model("none")
        self.writer.add_vocab_size(config["vocab_size"])
        self.tensors: dict[str, Tensor] = {}
        for name, tensor in describe(self.writer, config, stored):
            is_final = name.startswith(("blk.", "rope_f"))
            target = name if is_final else names.get_name(name, try_suffixes=(".weight", ".bias"))
            if target is None:
                raise ValueError(f"llama.cpp has no place for the tensor {name}")
            self.tensors[target] = tensor

    def write(self, path: Path, encode: Encode, tensors_per_file: int = 0) -> Path:
        """Return the path of the first file, which has a number in its name if the model is split."""
        self.writer.split_max_tensors = tensors_per_file
        for name, tensor in self.tensors.items():
            values = tensor.float().contiguous().numpy()
            is_narrowed = values.ndim > 1 and not name.endswith(FLOAT32_MATRICES)
            data, kind = encode(name, values) if is_narrowed else (values, None)
            self.writer.add_tensor(name, data, raw_dtype=kind)
        self.writer.write_header_to_file(path)
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()
        return self.writer.format_shard_names(path)[0]


def write_f16(checkpoint: Path, path: Path) -> None:
    conversion = Conversion(checkpoint)
    conversion.writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    conversion.write(path, as_type("F16"))


if __name__ == "__main__":
    write_f16(Path(sys.argv[1]), Path(sys.argv[2]))
