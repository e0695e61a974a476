"""Writes a Q4_0 file for a Llama config straight from seeded random blocks, one tensor at a time.

`python -m bench.peers.gguf_random FOLDER FILE` needs only the folder's config.json, and makes no 16-bit copy.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from bench.material import shape, text_config
from bench.peers.gguf_architectures import ARCHITECTURES
from lockstep.models.random_weights import stored_shapes

# For each type: where a block has its fp16 scale, and the standard deviation of random codes before that scale.
_BLOCKS = {Type.Q4_0: (0, 4.6), Type.Q6_K: (208, 18.5 * 74)}


def write_random_q4_0(model: str, path: Path) -> None:
    config = text_config(model)
    architecture, describe = ARCHITECTURES["llama"]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    if list(describe(writer, config, {})):
        raise ValueError(f"{model} has a scaled rope, which a random file cannot have")
    names, tensors = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]), []
    for stored, sizes in stored_shapes(shape(model).architecture).items():
        name = names.get_name(stored.names[0], try_suffixes=(".weight",))
        # llama.cpp's quantiser keeps the output layer of a Q4_0 file in Q6_K.
        kind = Type.F32 if len(sizes) == 1 else Type.Q6_K if name == "output.weight" else Type.Q4_0
        size = int(np.prod(gguf.quant_shape_to_byte_shape(sizes, kind)))
        writer.add_tensor_info(name, sizes, np.dtype(np.float32), size, raw_dtype=kind)
        tensors.append((sizes, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for sizes, kind in tensors:
        writer.write_tensor_data(np.ones(sizes, np.float32) if kind == Type.F32 else _blocks(*sizes, kind, generator))
    writer.close()


def _blocks(rows: int, columns: int, kind: Type, generator: np.random.Generator) -> np.ndarray:
    """Random codes, under scales with which a product keeps the size of its input."""
    (weights, size), (offset, deviation) = gguf.GGML_QUANT_SIZES[kind], _BLOCKS[kind]
    blocks = generator.integers(256, size=(rows * columns // weights, size), dtype=np.uint8)
    signs = generator.choice(np.float16([-1, 1]), len(blocks))
    blocks.view(np.float16)[:, offset // 2] = signs * np.float16(columns**-0.5 / deviation)
    return blocks


if __name__ == "__main__":
    write_random_q4_0(sys.argv[1], Path(sys.argv[2]))
