"""Every type that the `gguf` package decodes is read with the values that it gives."""

import gguf
import numpy as np
import pytest
import torch

from bench.peers.gguf_writer import as_type
from lockstep import CheckpointError, load_model
from lockstep.kernels.formats.quantized import SCHEMES, dequantize
from lockstep.models.checkpoint.folder import open_checkpoint
from tests.checkpoints import VOCAB_SIZE
from tests.gguf_models import random_blocks

KEPT = ["Q8_0", "Q5_0", "Q4_0", "IQ4_NL", "MXFP4", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
OTHERS = ["Q4_1", "Q5_1", "Q2_K", "Q3_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "NVFP4"]
TOKENS = torch.randint(VOCAB_SIZE, (1, 16), generator=torch.Generator().manual_seed(0))
# These are wide enough for blocks of 256 columns. Between them they have every way of rearranging a matrix.
WIDE = {
    "llama": {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1},
    "gpt2": {"n_embd": 256, "n_layer": 1},
    "mixtral": {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1},
    "qwen3_5": {
        "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64,
        "linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    },
}  # fmt: skip


@pytest.fixture
def pair(convert, write):
    """`pair(name, type_of)` is a file of random blocks, and one with their values in float32."""

    def pair(name, type_of, **options):
        def blocks(tensor_name, values):
            return random_blocks(type_of(tensor_name), values.shape, spread=0.05)

        def floats(tensor_name, values):
            return gguf.dequantize(*blocks(tensor_name, values)), None

        return [write(convert(name, **WIDE[name] | options), encode) for encode in (blocks, floats)]

    return pair


def formats_of(model):
    storage = model._decoder.storage
    return {storage.weights, *dict(storage.exceptions).values()}


def assert_close_logits(model, exact):
    """The weights are the same, so the error is that of rounding activations to int8."""
    assert (model(TOKENS) - exact(TOKENS)).norm() < 0.05 * exact(TOKENS).norm()


@pytest.mark.parametrize("name", ["gpt2", "qwen3_5", "llama"])
@pytest.mark.parametrize("ggml_type", KEPT)
def test_quantised_matrices_are_read_without_a_change(pair, name, ggml_type):
    quantized, floats = map(open_checkpoint, pair(name, lambda _: ggml_type))
    matrices = {tensor: entry for tensor, entry in quantized.entries.items() if entry.format}
    assert {entry.format.removesuffix("_split") for entry in matrices.values()} == {ggml_type.lower()}
    for tensor, entry in matrices.items():
        expected, scheme = floats.read(tensor), SCHEMES[entry.format]
        assert torch.equal(quantized.read(tensor), expected)
        expected = expected.T if tensor.startswith("h.") else expected
        height, width = expected.shape
        for rows, columns in (slice(0, height), slice(0, width)), (slice(3, 7), slice(width - scheme.block, width)):
            part = quantized.read_quantized(tensor, (rows, columns))
            assert torch.equal(dequantize(part, scheme, columns.stop - columns.start), expected[rows, columns])


@pytest.mark.parametrize("ggml_type", KEPT)
def test_huge_and_tiny_scales_are_kept(convert, write, ggml_type):
    path = write(convert(**WIDE["llama"]), lambda _, values: random_blocks(ggml_type, values.shape))
    part = open_checkpoint(path).read_quantized("lm_head.weight", (slice(0, VOCAB_SIZE), slice(0, 256)))
    expected = gguf.dequantize(*random_blocks(ggml_type, (VOCAB_SIZE, 256)))
    assert np.array_equal(dequantize(part, SCHEMES[ggml_type.lower()], 256).numpy(), expected)


@pytest.mark.parametrize("ggml_type", OTHERS)
def test_other_types_are_read_as_floats(pair, ggml_type):
    quantized, floats = map(open_checkpoint, pair("llama", lambda _: ggml_type))
    name, index = "model.layers.0.self_attn.q_proj.weight", (slice(5, 90), slice(30, 200))
    assert quantized.entries[name].format == ggml_type.lower()
    assert torch.equal(quantized.read(name, index), floats.read(name)[index])


def test_nvfp4_matrices_are_multiplied_by_their_scales(convert, write):
    conversion = convert("mixtral", **WIDE["mixtral"])
    scales = {"attn_v.scale": [0.5], "attn_v.input_scale": [9.0], "ffn_up_exps.scale": [1.0, 2.0, 3.0, 4.0]}
    conversion.tensors |= {f"blk.0.{name}": torch.tensor(values) for name, values in scales.items()}
    checkpoint = open_checkpoint(write(conversion, lambda _, values: random_blocks("NVFP4", values.shape)))
    values, experts = (gguf.dequantize(*random_blocks("NVFP4", shape)) for shape in [(128, 256), (4, 256, 256)])
    assert np.array_equal(checkpoint.read("model.layers.0.self_attn.v_proj.weight"), 0.5 * values)
    assert np.array_equal(checkpoint.read("model.layers.0.block_sparse_moe.experts.2.w3.weight"), 3 * experts[2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WIDE)
def test_a_file_of_mixed_types_runs_in_them(pair, name):
    types = {"attn_k": "Q5_K", "attn_v": "Q6_K", "ffn_down": "IQ4_XS", "ffn_down_exps": "MXFP4", "token_embd": "Q8_0"}
    quantized, floats = pair(name, lambda tensor: types.get(tensor.split(".")[-2], "Q4_K"))
    model = load_model(quantized)
    assert {"q4_k", "q8_0"} < formats_of(model) and not formats_of(model) & {"int8", "fp16"}
    assert_close_logits(model, load_model(floats))
    for weights in "fp32", "int8":
        assert torch.equal(load_model(quantized, weights=weights)(TOKENS), load_model(floats, weights=weights)(TOKENS))


@pytest.mark.parametrize(
    ("name", "ggml_type", "options"),
    [("llama", "Q3_K", {}), ("qwen3_5", "Q8_0", {"linear_key_head_dim": 16, "linear_value_head_dim": 16})],
    ids=["a type with no kernel", "value heads narrower than a block"],
)
def test_what_cannot_be_kept_loads_with_a_warning(pair, name, ggml_type, options):
    quantized, floats = pair(name, lambda _: ggml_type, **options)
    with pytest.warns(UserWarning, match=f"{ggml_type} matrices"):
        model = load_model(quantized)
    assert_close_logits(model, load_model(floats))


@pytest.mark.parametrize(("ggml_type", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_16_bit_files_give_the_bits_of_their_checkpoints(tiny, convert, write, ggml_type, dtype):
    model = load_model(write(convert(dtype=dtype), as_type(ggml_type)))
    expected = load_model(tiny(dtype=dtype).folder)
    assert formats_of(model) == formats_of(expected)
    assert torch.equal(model(TOKENS), expected(TOKENS))


def test_a_type_that_cannot_be_decoded_is_named(convert, write):
    path = write(convert(), lambda _, values: (values.astype(np.int8), None))
    with pytest.raises(CheckpointError, match="has the type I8, which cannot be decoded"):
        load_model(path)
