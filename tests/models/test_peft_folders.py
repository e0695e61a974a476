"""What an adapter's folder may hold. Anything that PEFT would compute differently is refused by name."""

import dataclasses
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep import Engine
from lockstep.models.checkpoint import peft_folder
from lockstep.support.errors import CheckpointError
from tests.checkpoints import update_json
from tests.engine.support import PROMPT, QUIET

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
NOT_COMPUTED = {
    "peft_type": "IA3",
    "task_type": "SEQ_CLS",
    "bias": "lora_only",
    "init_lora_weights": "pissa_niter_4",
    "modules_to_save": ["norm"],
    "use_dora": True,
    "lora_bias": True,
    "use_qalora": True,
    "alora_invocation_tokens": [0],
    "trainable_token_indices": [0],
    "target_parameters": ["mlp.experts.down_proj"],
    "layer_replication": [[0, 2], [1, 2]],
    "a_field_of_a_later_release": 0.5,
} | {
    name: {"size": 1}
    for name in ("use_bdlora", *(f"{kind}_config" for kind in "megatron loftq velora monteclora arrow kasa".split()))  # noqa: SIM905
}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine.load(tiny().folder, **QUIET) as engine:
        yield engine


@pytest.fixture
def folder(tiny, lora, tmp_path):
    return shutil.copytree(lora(tiny()).folder, tmp_path / "adapter")


def assert_refused(engine, source, message):
    with pytest.raises(CheckpointError, match=message) as raised:
        engine.load_adapter("refused", source)
    assert "\n" not in str(raised.value) and "refused" not in engine.stats()["adapters"]


def scores(engine, folder):
    engine.load_adapter("a", folder)
    return engine.score(PROMPT, [1, 2, 3], adapter="a")


def test_an_option_that_is_not_computed_is_named(engine, folder):
    original = (folder / CONFIG).read_bytes()
    changing_the_base = [("init_lora_weights", kind) for kind in ("olora", "corda", "loftq", "lora_ga", "astra")]
    for option, value in [*NOT_COMPUTED.items(), *changing_the_base]:
        (folder / CONFIG).write_bytes(original)
        update_json(folder / CONFIG, **{option: value})
        assert_refused(engine, folder, f"sets {option} to")


def test_every_field_of_peft_has_been_considered():
    fields = {field.name for field in dataclasses.fields(pytest.importorskip("peft").LoraConfig)}
    assert fields <= peft_folder._READ | peft_folder._WITHOUT_EFFECT | NOT_COMPUTED.keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 8}, r"gives .*_proj rank 8, but its factors have shapes \[4, "),
        ({"r": 0}, "r must be at least 1"),
        ({"lora_alpha": "6"}, "lora_alpha must be a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a finite number"),
        ({"use_rslora": "no"}, "use_rslora must be True or False"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern must map"),
        ({"alpha_pattern": {"q_(proj": 1}}, "alpha_pattern holds an invalid regular expression"),
    ],
    ids=str,
)
def test_a_config_that_makes_no_sense(engine, folder, change, message):
    update_json(folder / CONFIG, **change)
    assert_refused(engine, folder, message)


def pair(module, inputs=64, outputs=64):
    return {f"{module}.lora_A.weight": torch.ones(4, inputs), f"{module}.lora_B.weight": torch.ones(outputs, 4)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({B: None}, "q_proj needs lora_A.weight and lora_B.weight, but it has lora_A.weight"),
        ({A: torch.ones(4, 63)}, r"q_proj to be \[64, 63\], but in this model it is \[64, 64\]"),
        ({A: torch.ones(4)}, "not a matrix of floats"),
        ({A: torch.ones(4, 64, dtype=torch.int32)}, "not a matrix of floats"),
        ({B: torch.full((64, 4), torch.nan)}, "lora_B.weight holds NaN"),
        ({B: torch.full((64, 4), 1e300, dtype=torch.float64)}, "lora_B.weight holds NaN or infinity"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector is not a LoRA factor"),
        ({f"{QUERY}.base_layer.weight": torch.ones(64, 64)}, "base_layer.weight is not a LoRA factor"),
        ({"base_model.model.lm_head.weight": torch.ones(321, 64)}, "lm_head.weight is not a LoRA factor"),
        ({"base_model.model.lm_head.base_layer.weight": torch.ones(321, 64)}, r"lm_head to be \[321, 64\]"),
        (pair("model.layers.2.self_attn.q_proj"), "has no module model.layers.2.self_attn.q_proj"),
        (pair("layers.0.self_attn.q_proj"), "two names for one module"),
        (pair("model.layers.0.mlp.experts.0.up_proj"), "a mixture's experts"),
        (pair("model.norm"), r"in this model it is \[64\]"),
        (pair("model.embed_tokens", 64, 320), "embed_tokens is an embedding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_do_not_fit(engine, folder, change, message):
    tensors = load_file(folder / WEIGHTS) | change
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)
    assert_refused(engine, folder, message)


def test_damaged_and_missing_files(engine, folder, tiny):
    weights = (folder / WEIGHTS).read_bytes()
    for content, message in (weights[:-9], "truncated"), (b"version https://git-lfs.github.com", "git lfs pull"):
        (folder / WEIGHTS).write_bytes(content)
        assert_refused(engine, folder, message)
    save_file({}, folder / WEIGHTS)
    assert_refused(engine, folder, "no LoRA factors")
    (folder / WEIGHTS).unlink()
    assert_refused(engine, folder, "has no weights: expected adapter_model.safetensors")
    (folder / CONFIG).write_text("{")
    assert_refused(engine, folder, "not valid JSON")
    assert_refused(engine, folder / CONFIG, "is a file: pass the folder")
    assert_refused(engine, folder / "gone", "there is no folder")
    assert_refused(engine, tiny().folder, "has no adapter_config.json")


def test_an_old_folder_with_a_pickle_and_few_fields(engine, folder):
    expected = scores(engine, folder)
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    (folder / CONFIG).write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 6, "enable_lora": null}')
    assert scores(engine, folder) == expected
