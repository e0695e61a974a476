"""Rounding to int8, int6 and int4, and models that use them."""

import copy
import math

import pytest
import torch
from scipy.linalg import hadamard
from torch.testing import assert_close

from lockstep import load_model
from lockstep.kernels.cpu.loading import load_kernels
from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import OWN_SCHEMES, SCHEMES, dequantize
from lockstep.kernels.formats.rounding import ROUNDED_FORMATS, quantize
from lockstep.models.decoder import Decoder
from lockstep.models.families import read_architecture
from lockstep.models.layers.builder import Storage
from lockstep.models.random_weights import RandomCheckpoint
from lockstep.models.storage import choose_storage
from tests.checkpoints import FAMILIES

each_format = pytest.mark.parametrize(("format", "bits"), [("int8", 8), ("int6", 6), ("int4", 4)])
TOKENS = torch.arange(5, 25)[None]
# These are as docs/quantization.md gives them. Saved folders depend on them.
LEVELS = -32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27
SIGNS = torch.tensor([-1 if 0x243F6A8885A308D3 >> column & 1 else 1 for column in range(64)])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def decoded(codes, scales, bits, columns):
    """By the description of format version 2, one number at a time."""

    def level(row, column):
        if bits == 8:
            return row[column] - 128
        if bits == 4:
            return LEVELS[row[column // 32 * 16 + column % 16] >> 4 * (column % 32 // 16) & 15]
        run, place = row[column // 16 * 12 :], column % 16
        return (run[place] & 63 if place < 12 else sum(run[place - 12 + 4 * i] >> 6 << 2 * i for i in range(3))) - 32

    levels = [[level(row, column) for column in range(64 * scales.shape[1])] for row in codes.tolist()]
    groups = torch.tensor(levels).unflatten(1, (-1, 64)) * scales.double()[..., None]
    return (groups @ torch.tensor(hadamard(64)).double() * SIGNS / 8).flatten(1)[:, :columns].float()


def round_trip(values, format):
    return dequantize(quantize(values, format, "weight"), SCHEMES[format], values.shape[1])


@pytest.mark.parametrize("format", ROUNDED_FORMATS)
@pytest.mark.parametrize("columns", [1, 31, 64, 65, 576])
def test_the_cpp_kernel_chooses_the_bytes_of_the_reference(format, columns):
    load_kernels()
    sizes = torch.tensor([0, -0.0, 1e-44, 1e-30, 1e-8, 1e-6, 1e-3, 1, 50, 1e5]).repeat_interleave(40)[:, None]
    smooth = normal(400, columns)
    largest_update = smooth.sign() * 65_504
    for values in smooth * sizes, (smooth * sizes).bfloat16(), smooth.round(), smooth.T**5, largest_update:
        ours, reference = (quantize(values, format, "w", backend) for backend in ("cpu", "reference"))
        assert torch.equal(ours.codes, reference.codes)
        assert torch.equal(ours.scales.view(torch.int16), reference.scales.view(torch.int16))


@each_format
@pytest.mark.parametrize("columns", [1, 31, 64, 65, 576])
def test_codes_and_scales_follow_the_format(format, bits, columns):
    values, groups = normal(5, columns), math.ceil(columns / 64)
    codes, scales, _ = quantized = quantize(values, format, "weight")
    assert (codes.dtype, codes.shape) == (torch.uint8, (5, groups * 8 * bits))
    assert (scales.dtype, scales.shape) == (torch.float16, (5, groups))
    assert_close(dequantize(quantized, SCHEMES[format], columns), decoded(codes, scales, bits, columns))
    assert (decoded(codes, scales, bits, columns) - values).abs().max() < values.abs().max() / 2 ** (bits - 2)


@each_format
@pytest.mark.parametrize("spread", [0.02, 1, 30])
@pytest.mark.parametrize(("power", "share"), [(1, 0.97), (5, 0.8)], ids=["normal", "with outliers"])
def test_the_error_is_below_that_of_scaling_by_the_largest_value(format, bits, spread, power, share):
    values = normal(600, 64) ** power * spread
    scales = (values.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)).half().float()
    assert (round_trip(values, format) - values).norm() < share * ((values / scales).round() * scales - values).norm()


@each_format
def test_each_group_is_rounded_on_its_own(format, bits):
    values = normal(300, 576)
    values[7, 40], values[9] = 5000, 0
    whole = round_trip(values, format)
    assert torch.equal(whole[7:10, 64:128], round_trip(values[7:10, 64:128], format))
    assert torch.equal(whole[-1:], round_trip(values[-1:], format))
    assert whole[7, 40] == pytest.approx(5000, rel=1e-2)
    assert not whole[9].any()
    assert round_trip(values * 1e-30, format).abs().max() < 1e-20


@pytest.mark.parametrize("format", ROUNDED_FORMATS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_values_that_no_scale_can_hold_are_refused_by_name(format, backend):
    load_kernels()
    for bad in math.nan, math.inf, -1e9, 3e38:
        for column in 0, 35, 69:
            with pytest.raises(ValueError, match=r"tensor mlp\.weight holds NaN or values too large"):
                quantize(normal(3, 70).index_fill(1, torch.tensor(column), bad), format, "mlp.weight", backend)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_layer_but_a_router_is_quantised(tiny, family):
    model = load_model(tiny(family).folder, weights="int4")
    formats = {name: module.format for name, module in model.named_modules() if isinstance(module, Matrix)}
    in_blocks = [format for name, format in formats.items() if "blocks" in name and "router" not in name]
    assert set(in_blocks) <= {"int4", "int6"} and in_blocks.count("int4") >= 3 * len(model._decoder.blocks)
    assert (
        model.tok_embeddings.matrix.format
        == model._decoder.head.matrix.format
        == ("int8" if family == "gpt2" else "int6")
    )


@pytest.mark.parametrize(("weights", "most_bits"), [("int8", 8.38), ("int6", 6.5), ("int4", 4.5)])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_the_blocks_of_a_real_shape_stay_within_their_bits(family, weights, most_bits):
    config, cpu = {"model_type": family, "num_hidden_layers": 16, "num_experts": 8}, torch.device("cpu")
    architecture = read_architecture(config := config if "moe" in family else config | {"num_experts": 1})
    storage = choose_storage(RandomCheckpoint(config, cpu), architecture, weights, "reference", cpu)
    modules = Decoder(architecture.config, storage).blocks.modules()
    matrices = [module for module in modules if isinstance(module, Matrix) and module.format in OWN_SCHEMES]
    size = sum(buffer.nbytes for matrix in matrices for buffer in matrix.buffers())
    assert most_bits - 0.05 < 8 * size / sum(matrix.rows * matrix.columns for matrix in matrices) <= most_bits


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_int4_on_width_576_is_transformers_with_the_rounded_weights(tiny, backend):
    checkpoint = tiny(hidden_size=576, num_attention_heads=9, num_key_value_heads=3, num_hidden_layers=1)
    rounded = copy.deepcopy(checkpoint.model)
    for name, weight in rounded.named_parameters():
        if weight.ndim == 2:
            weight.copy_(round_trip(weight, "int4" if "layers" in name and "v_proj" not in name else "int6"))
    logits = load_model(checkpoint.folder, weights="int4", backend=backend)(TOKENS)
    # Only the rounding of activations to int8 is left, which is far finer than that of the weights.
    assert (logits - rounded(TOKENS).logits).norm() < 0.2 * (logits - checkpoint.model(TOKENS).logits).norm()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("part", ["query", "key", "value", "gate", "up"])
def test_one_output_of_a_fused_product_can_have_a_format_of_its_own(tiny, monkeypatch, backend, part):
    """The checkpoint's weights are float16, so float32 holds the same numbers."""
    checkpoint = tiny("qwen2", dtype=torch.half)
    expected = load_model(checkpoint.folder, weights="fp32", backend=backend)(TOKENS)
    storage = Storage(backend, "fp32", ((f"blocks.1.{part}", "fp16"),))
    monkeypatch.setattr("lockstep.torchtune.decoder.choose_storage", lambda *_: storage)
    model = load_model(checkpoint.folder)
    assert [module.format for module in model.modules() if isinstance(module, Matrix)].count("fp16") == 1
    assert_close(model(TOKENS), expected, atol=1e-5 * (backend != "cpu"), rtol=0)


@each_format
def test_large_biases_are_kept_exactly(tiny, tmp_path, format, bits):
    original = copy.deepcopy(tiny("qwen2").model)
    attention = original.model.layers[0].self_attn
    attention.k_proj.bias.mul_(1000)
    original.save_pretrained(tmp_path)
    projected = load_model(tmp_path, weights=format)._decoder.blocks[0].mixer.qkv(torch.zeros(1, 64))
    biases = torch.cat([attention.q_proj.bias, attention.k_proj.bias, attention.v_proj.bias])
    assert_close(projected[0], biases, atol=0, rtol=0)
