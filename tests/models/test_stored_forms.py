"""How checkpoints and trainers hold the recent families: stacked, by expert, in MXFP4 or beside towers."""

import copy
import shutil
import warnings
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lockstep import Engine, load_model, save_quantized
from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import SCHEMES, Quantized, dequantize
from lockstep.models.checkpoint.folder import open_folder
from lockstep.support.errors import CheckpointError
from tests.checkpoints import VOCAB_SIZE, update_json
from tests.engine.support import PROMPT, QUIET, seeded

TOKENS = torch.randint(VOCAB_SIZE, (2, 24), generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error:.*holds tensors for which")


def rewritten(checkpoint, folder, tensors):
    shutil.copytree(checkpoint.folder, folder)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def stored(checkpoint):
    return load_file(checkpoint.folder / "model.safetensors")


def by_expert(stacked, gate="gate_proj", up="up_proj", down="down_proj"):
    tensors = {name: tensor for name, tensor in stacked.items() if ".experts." not in name}
    for name in stacked.keys() - tensors.keys():
        module, _, stack = name.rpartition(".")
        for expert, weight in enumerate(stacked[name]):
            own = {down: weight} if stack == "down_proj" else dict(zip((gate, up), weight.chunk(2), strict=True))
            tensors |= {f"{module}.{expert}.{matrix}.weight": values for matrix, values in own.items()}
    return tensors


@pytest.mark.parametrize("weights", ["exact", "int4"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe", "gemma4"])
def test_experts_load_save_and_update_stacked_or_one_by_one(tiny, tmp_path, family, weights):
    checkpoint, results = tiny(family), []
    stacked = checkpoint.model.state_dict()
    forms = stacked, by_expert(stacked, *("w1", "w3", "w2") * (family == "mixtral"))
    for number, tensors in enumerate(forms):
        folder = rewritten(checkpoint, tmp_path / str(number), tensors)
        if weights != "exact":
            save_quantized(folder, folder := tmp_path / f"saved {number}", weights=weights)
        with Engine.load(folder, **QUIET) as engine:
            results.append(engine.generate(PROMPT, seeded()))
        with Engine.load(tiny(family, seed=1).folder, weights=weights, **QUIET) as engine:
            engine.update_weights(tensors)
            results.append(replace(engine.generate(PROMPT, seeded()), weights_version=0))
    with Engine.load(checkpoint.folder, weights=weights, **QUIET) as engine:
        assert results == [engine.generate(PROMPT, seeded())] * 4
        with pytest.raises(ValueError, match="give only one"):
            engine.update_weights(forms[0] | forms[1])


def test_an_update_of_one_expert_in_a_packed_stack(tiny, tmp_path):
    checkpoint = tiny("qwen3_moe", dtype=torch.bfloat16)
    tensors, name = stored(checkpoint), "model.layers.2.mlp.experts.3.up_proj.weight"
    tensors[name] = tensors[name].flip(0)
    with Engine.load(checkpoint.folder, **QUIET) as engine:
        before = engine.score(PROMPT, TOKENS[0].tolist()).logprobs
        engine.update_weights({name: tensors[name]})
        with Engine.load(rewritten(checkpoint, tmp_path / "new", tensors), **QUIET) as expected:
            assert (
                before
                != engine.score(PROMPT, TOKENS[0].tolist()).logprobs
                == expected.score(PROMPT, TOKENS[0].tolist()).logprobs
            )


@pytest.mark.parametrize("expert", [0, 2, 5])
def test_a_missing_expert_is_named(tiny, tmp_path, expert):
    tensors, name = stored(tiny("qwen3_moe")), f"model.layers.0.mlp.experts.{expert}.down_proj.weight"
    del tensors[name]
    with pytest.raises(ValueError, match=name):
        load_model(rewritten(tiny("qwen3_moe"), tmp_path / "model", tensors))


@pytest.mark.parametrize(
    ("weights", "others"), [("exact", {"bf16"}), ("int8", {"int8", "int8_32"}), ("fp16", {"fp16"})]
)
def test_a_float32_router_stays_so_and_widens_nothing_else(tiny, tmp_path, weights, others):
    checkpoint = tiny("qwen3_5_moe", dtype=torch.bfloat16)
    wide = ("mlp.gate.weight", "A_log", "linear_attn.norm.weight")
    tensors = {name: each.float() if name.endswith(wide) else each for name, each in stored(checkpoint).items()}
    model = load_model(rewritten(checkpoint, tmp_path / "model", tensors), weights=weights)
    formats = {name: module.format for name, module in model.named_modules() if isinstance(module, Matrix)}
    assert {format for name, format in formats.items() if "router" in name} == {"fp32"}
    assert {format for name, format in formats.items() if "router" not in name} == others


@pytest.fixture(scope="module")
def mxfp4(tiny, tmp_path_factory):
    """A gpt-oss with random MXFP4 experts, and the model to which transformers widens it."""
    checkpoint, generator = tiny("gpt_oss", dtype=torch.bfloat16), torch.Generator().manual_seed(0)
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, model = stored(checkpoint), copy.deepcopy(checkpoint.model)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
        scales = torch.randint(120, 124, blocks.shape[:3], generator=generator).byte()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    folder = rewritten(checkpoint, tmp_path_factory.mktemp("mxfp4") / "model", tensors)
    update_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})
    return replace(checkpoint, folder=folder, model=model)


def test_mxfp4_experts_are_widened_exactly(mxfp4, tmp_path):
    model, name = load_model(mxfp4.folder, weights="bf16"), "model.layers.1.mlp.experts.down_proj"
    torch.testing.assert_close(model(TOKENS), mxfp4.model(TOKENS).logits, atol=1e-4, rtol=0)
    for index in (), (slice(2, 4), slice(45, 70), slice(3, 9)):  # A rank's share can start inside a group.
        assert torch.equal(open_folder(mxfp4.folder).read(name, index).float(), mxfp4.model.get_parameter(name)[index])
    save_quantized(mxfp4.folder, tmp_path / "saved", weights="int4")
    widened = copy.deepcopy(mxfp4.model).bfloat16()
    assert torch.equal(load_model(tmp_path / "saved")(TOKENS), load_model(widened, weights="int4")(TOKENS))


def test_mxfp4_experts_run_as_they_are(mxfp4):
    model, name = load_model(mxfp4.folder), "model.layers.1.mlp.experts.down_proj"
    assert model._decoder.storage.format_of("blocks.1.experts.0.down") == "mxfp4"
    codes, scales, _ = open_folder(mxfp4.folder).read_quantized(name, (slice(2, 3), slice(3, 9), slice(32, 96)))
    values = dequantize(Quantized(codes[0], scales[0]), SCHEMES["mxfp4"], 64)
    assert torch.equal(values, mxfp4.model.get_parameter(name)[2, 32:96, 3:9].T)
    expected = mxfp4.model(TOKENS).logits  # Only the experts' activations are rounded.
    assert ((model(TOKENS) - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.02


def test_mxfp4_blocks_without_their_scales_are_named(mxfp4, tmp_path):
    tensors = stored(mxfp4)
    del tensors["model.layers.0.mlp.experts.down_proj_scales"]
    with pytest.raises(CheckpointError, match="down_proj_scales are not a whole pair"):
        load_model(rewritten(mxfp4, tmp_path / "model", tensors))


_VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 16}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("family", "model_type", "vision"),
    [
        ("qwen3_5", "qwen3_5", _QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe", _QWEN_VISION),
        ("gemma4", "gemma4", _VISION | {"num_key_value_heads": 1}),
        ("ministral3", "mistral3", _VISION),
    ],
)
def test_a_multimodal_checkpoint_loads_as_its_text_model(tiny, tmp_path, family, model_type, vision, tied):
    text = tiny(family, tie_word_embeddings=tied).model
    settings = {"text_config": text.config.to_dict(), "vision_config": dict(vision), "tie_word_embeddings": tied}
    whole = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(model_type, **settings)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    for source in tmp_path, whole:
        torch.testing.assert_close(load_model(source)(TOKENS), text(TOKENS).logits, atol=1e-4, rtol=0)
    with Engine.load(tmp_path, **QUIET) as engine:
        engine.update_weights(whole.state_dict())


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_5", "mtp.layers.0.mlp.up_proj.weight"), ("gemma4", "model.layers.3.self_attn.k_proj.weight")],
)
def test_what_published_checkpoints_hold_to_spare_is_no_cause_for_a_warning(tiny, tmp_path, family, name):
    folder = rewritten(tiny(family), tmp_path / "model", stored(tiny(family)) | {name: torch.ones(2, 2)})
    assert torch.equal(load_model(folder)(TOKENS), load_model(tiny(family).folder)(TOKENS))


def test_tensors_that_have_no_place_are_named_in_a_warning(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2", use_sliding_window=False).folder, tmp_path / "model")
    update_json(folder / "config.json", model_type="llama")
    for use in load_model, lambda folder: save_quantized(folder, tmp_path / "saved"):
        with warnings.catch_warnings(record=True, action="always") as caught:
            use(folder)
        assert "unused: model.layers.0.self_attn.k_proj.bias, " in str(caught[-1].message)
