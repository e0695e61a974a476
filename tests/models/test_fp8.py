"""FP8 checkpoints, as the tools that publishers use would write them."""

import itertools
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lockstep import load_model, save_quantized
from lockstep.models.checkpoint.folder import open_folder
from lockstep.models.families import read_architecture
from lockstep.support.errors import CheckpointError
from tests.checkpoints import VOCAB_SIZE, require_transformers_5, update_json
from tests.engine.support import in_transformers

TOKENS = torch.randint(VOCAB_SIZE, (2, 24), generator=torch.Generator().manual_seed(0))
DOWN = "model.layers.1.mlp.down_proj.weight"
pytestmark = pytest.mark.filterwarnings("error:.*holds tensors for which")


def fine_grained(tile, **options):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": tile} | options


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def to_fp8(matrix, height, width):
    """The FP8 values, their scales and the products of the two, worked out one tile at a time."""
    height, width = height or len(matrix), width or matrix.shape[1]
    tops, lefts = range(0, len(matrix), height), range(0, matrix.shape[1], width)
    values, products = torch.empty(matrix.shape), torch.empty(matrix.shape)
    scales = torch.empty(len(tops), len(lefts))
    for top, left in itertools.product(tops, lefts):
        tile = slice(top, top + height), slice(left, left + width)
        scale = scales[top // height, left // width] = matrix[tile].float().abs().max() / 448
        values[tile] = (matrix[tile].float() / scale).to(torch.float8_e4m3fn)
        products[tile] = values[tile] * scale
    return values.to(torch.float8_e4m3fn), scales, products.to(matrix.dtype)


def write(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    update_json(folder / "config.json", **config)
    return folder


def write_pair(source, root, config, tile, suffix="_scale_inv", spell=lambda scales: scales, tensors=None, extras=()):
    """An FP8 folder, and an ordinary one with the weights that it stands for."""
    wide = dict(tensors or load_file(source / "model.safetensors"))
    narrow = dict(wide)
    for name, tensor in wide.items():
        if name.endswith(("_proj", "_proj.weight")):
            each = [to_fp8(matrix, *tile) for matrix in tensor.reshape(-1, *tensor.shape[-2:])]
            parts = [torch.stack(part) if tensor.ndim == 3 else part[0] for part in zip(*each, strict=True)]
            narrow[name], narrow[name + suffix], wide[name] = parts[0], spell(parts[1]), parts[2]
            narrow |= {name.removesuffix("weight") + extra: torch.tensor(0.5) for extra in extras}
    return write(source, root / "fp8", narrow, quantization_config=config), write(source, root / "wide", wide)


def assert_same_tensors(folder, expected):
    checkpoint, tensors = open_folder(folder), load_file(expected / "model.safetensors")
    assert checkpoint.entries == open_folder(expected).entries
    for name, tensor in tensors.items():
        for index in (), (slice(1, 3), slice(19, 61), slice(7, 50))[-tensor.ndim :]:
            torch.testing.assert_close(checkpoint.read(name, index), tensor[index], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "dtype", "tile"),
    [
        ("qwen3", torch.bfloat16, [16, 32]),
        ("qwen3", torch.float16, [16, 32]),
        ("qwen3_moe", torch.bfloat16, [16, 32]),
        ("ministral3", torch.bfloat16, None),
    ],
)
def test_the_weights_are_those_to_which_transformers_dequantises(tiny, tmp_path, family, dtype, tile):
    require_transformers_5("cannot dequantise FP8")
    config = fine_grained(tile, activation_scheme="dynamic" if tile else "static")
    options = {} if tile else {"spell": lambda scales: scales.squeeze().bfloat16(), "extras": ["activation_scale"]}
    folder, _ = write_pair(tiny(family, dtype=dtype).folder, tmp_path, config, tile or (0, 0), **options)
    dequantising = transformers.FineGrainedFP8Config(dequantize=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=dequantising)
    assert {parameter.dtype for parameter in reference.parameters()} == {dtype}
    model, expected = load_model(folder), load_model(reference)
    assert model._decoder.storage == expected._decoder.storage
    assert torch.equal(model(TOKENS), expected(TOKENS))


MODELOPT = {"quant_method": "modelopt"}
LAYOUTS = {
    "ragged blocks": (fine_grained([40, 28]), (40, 28), "_scale_inv", torch.clone),
    "a scalar": (fine_grained(None), (0, 0), "_scale", torch.squeeze),
    "compressed by matrix": (compressed(strategy="tensor"), (0, 0), "_scale", torch.flatten),
    "compressed by row": (compressed(strategy="channel"), (1, 0), "_scale", torch.clone),
    "compressed by group": (compressed(strategy="group", group_size=32), (1, 32), "_scale", torch.clone),
    "compressed by block": (compressed(strategy="block", block_structure=[24, 40]), (24, 40), "_scale", torch.clone),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, (1, 0), "_scale", torch.clone),
    "modelopt by row": (MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (1, 0), "_scale", torch.flatten),
    "modelopt by block": (MODELOPT | {"quant_algo": "FP8_PB_WO"}, (128, 128), "_scale", lambda s: s[:, None, :, None]),
    "modelopt without a config": (None, (0, 0), "_scale", torch.squeeze),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_slice_of_each_layout_is_widened_and_other_scales_are_passed_over(tiny, tmp_path, layout):
    source = tiny(dtype=torch.bfloat16, intermediate_size=160, num_hidden_layers=1).folder
    extras = "input_scale", "input_scale_ub", "k_scale", "weight_zero_point"
    assert_same_tensors(*write_pair(source, tmp_path, *LAYOUTS[layout], extras=extras))


@pytest.mark.parametrize(("declared", "tile"), [([48, 24], (48, 24)), (None, (0, 0)), (None, (64, 0))])
def test_stacks_of_experts_have_scales_for_each_expert(tiny, tmp_path, declared, tile):
    checkpoint = tiny("qwen3_moe", dtype=torch.bfloat16)
    stacked = {name: tensor.bfloat16() for name, tensor in checkpoint.model.state_dict().items()}
    if not declared:  # Tiles of 64 rows are the two halves of `gate_up_proj`, and would not fit the other matrices.
        stacked = {name: tensor for name, tensor in stacked.items() if ".experts." in name}
    assert_same_tensors(*write_pair(checkpoint.folder, tmp_path, fine_grained(declared), tile, tensors=stacked))


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    source = tiny(dtype=torch.bfloat16).folder
    return write_pair(source, tmp_path_factory.mktemp("pair"), fine_grained([32, 32]), (32, 32))


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_fp8_is_quantised_and_saved_like_its_widened_weights(pair, tmp_path, weights):
    save_quantized(pair[0], tmp_path / "saved", weights=weights)
    expected = load_model(pair[1], weights=weights)(TOKENS)
    assert torch.equal(load_model(pair[0], weights=weights)(TOKENS), expected)
    assert torch.equal(load_model(tmp_path / "saved")(TOKENS), expected)


def test_a_model_in_memory_may_hold_fp8(pair):
    model = in_transformers(pair[1], torch.bfloat16)
    tensors = load_file(pair[0] / "model.safetensors")
    model.config.quantization_config = fine_grained([32, 32])
    layer = model.get_submodule(DOWN.removesuffix(".weight"))
    layer.weight = torch.nn.Parameter(tensors[DOWN], requires_grad=False)
    layer.register_buffer("weight_scale_inv", tensors[DOWN + "_scale_inv"])
    assert torch.equal(load_model(model)(TOKENS), load_model(pair[1])(TOKENS))


def test_without_a_type_in_the_config_the_embedding_decides(tiny, tmp_path):
    folder, expected = write_pair(tiny(dtype=torch.float16).folder, tmp_path, fine_grained(None), (0, 0))
    update_json(folder / "config.json", "dtype", "torch_dtype")
    assert_same_tensors(folder, expected)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (None, f"has no {DOWN}_scale_inv"),
        (torch.ones(3, 2), r"_scale_inv has shape \[3, 2\], which is not .* of \[64, 96\]"),
        (torch.ones(1, 64), r"_scale_inv has shape \[1, 64\]"),
        (torch.ones(2, 3, dtype=torch.uint8), "scales must be floats"),
    ],
)
def test_missing_or_misshapen_scales_are_named(pair, tmp_path, scales, message):
    tensors = load_file(pair[0] / "model.safetensors") | {DOWN + "_scale_inv": scales}
    folder = write(pair[0], tmp_path / "model", {name: each for name, each in tensors.items() if each is not None})
    with pytest.raises(CheckpointError, match=message):
        load_model(folder)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "mxfp4"}, "quant_method = 'mxfp4' is not supported"),
        ({"bits": 4}, "quant_method is not supported"),
        (fine_grained([128]), "weight_block_size"),
        (fine_grained([128, 0]), "weight_block_size"),
        (fine_grained(None, expert_dtype="fp4"), "expert_dtype"),
        (MODELOPT | {"quant_algo": "NVFP4"}, "quant_algo"),
        (compressed(type="int"), "config_groups.group_0.weights.type"),
        (compressed(num_bits=4), "config_groups.group_0.weights.num_bits"),
        (compressed(symmetric=False), "config_groups.group_0.weights.symmetric"),
        (compressed(strategy="group", group_size=32, actorder="group"), "config_groups.group_0.weights.actorder"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_other_quantisations_are_refused_by_name(config, named):
    with pytest.raises(CheckpointError, match=f"json: quantization_config.{named}"):
        read_architecture({"model_type": "llama", "quantization_config": config})
    with pytest.raises(CheckpointError, match=f"text_config.quantization_config.{named}"):
        read_architecture({"model_type": "mistral3", "text_config": {"quantization_config": config}})
