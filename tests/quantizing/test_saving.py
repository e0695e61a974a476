"""Quantised checkpoints on disk."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from lockstep import Chat, Engine, load_model, save_quantized
from lockstep.models.checkpoint.folder import open_folder
from lockstep.quantizing import weight_file
from tests.checkpoints import FAMILIES, write_tiny_glm

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "quantized-v1"


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_same_weights(original, saved, weights, backend="cpu"):
    expected = load_model(original, weights=weights, backend=backend).state_dict()
    torch.testing.assert_close(load_model(saved, backend=backend).state_dict(), expected, atol=0, rtol=0)


@pytest.fixture
def saved(tiny, tmp_path):
    save_quantized(tiny().folder, tmp_path / "out", weights="int4")
    return tmp_path / "out"


@pytest.mark.parametrize("weights", ["int6", "int4"])
@pytest.mark.parametrize("family", [*FAMILIES, "glm"])
def test_a_saved_model_has_the_bits_of_one_quantised_at_load(tiny, tmp_path, family, weights):
    original = tmp_path / "glm" if family == "glm" else tiny(family).folder
    if family == "glm":
        write_tiny_glm(original)
    save_quantized(original, tmp_path / "é out", weights=weights)
    assert_same_weights(original, tmp_path / "é out", weights)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"tie_word_embeddings": True}), ("llama", {"max_shard_size": "100KB"}), ("gpt2", {"dtype": torch.half})],
)
def test_tied_sharded_and_narrow_checkpoints(tiny, tmp_path, family, options):
    save_quantized(tiny(family, **options).folder, tmp_path)
    assert_same_weights(tiny(family, **options).folder, tmp_path, "int8", backend="reference")


def test_the_tokenizer_comes_along(tiny, saved):
    chat, options = [{"role": "user", "content": "The sea"}], {"compile": "eager", "threads": 1, "device": "cpu"}
    with Engine.load(saved, **options) as engine, Engine.load(tiny().folder, weights="int4", **options) as original:
        assert engine.score(chat, " is cold") == original.score(chat, " is cold")


@pytest.mark.parametrize("is_replacement", [False, True])
def test_a_template_for_tools_comes_along(tiny, tmp_path, is_replacement):
    source = shutil.copytree(tiny().folder, tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools | length }} tool")
    (source / "chat_template.jinja").write_text("no tools")
    model, tokenizer = (tiny().folder, source) if is_replacement else (source, None)
    save_quantized(model, tmp_path / "out", tokenizer=tokenizer)
    chat = Chat([{"role": "user", "content": "?"}], tools=[{"type": "function", "function": {"name": "f"}}])
    assert open_folder(tmp_path / "out").tokenizer().render_chat(chat) == "1 tool"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_checkpoint_of_format_version_1_still_means_the_same(backend):
    """`expected.json` is from transformers, with the weights decoded and the activations rounded by formula."""
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    tokens = torch.tensor(expected["token_ids"])
    logprobs = load_model(VERSION_1, backend=backend)(tokens[None, :-1])[0].log_softmax(1)
    assert logprobs.gather(1, tokens[1:, None])[:, 0].tolist() == pytest.approx(expected["logprobs"], abs=1e-4)


def test_a_newer_format_is_refused(saved):
    file = saved / "model.safetensors"
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    assert metadata["lockstep_format_version"] == "2"
    save_file(
        {name: t.clone() for name, t in load_file(file).items()}, file, metadata | {"lockstep_format_version": "3"}
    )
    with pytest.raises(ValueError, match=r"format 3, and this Lockstep reads 1 and 2"):
        load_model(saved)


@pytest.mark.parametrize("formats", ["", "[]", '{"lm_head.weight": "int5"}', '{"lm_head.weight": []}', "{}"])
def test_damaged_formats_are_refused(saved, formats):
    file = saved / "model.safetensors"
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata() | {"lockstep_formats": formats}
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file, metadata)
    with pytest.raises(ValueError, match=r"is damaged|codes has shape"):
        load_model(saved)


def test_a_folder_keeps_its_formats_whatever_a_later_release_would_choose(tiny, saved, monkeypatch):
    expected = load_model(saved).state_dict()
    monkeypatch.setattr("lockstep.models.storage.recipe", lambda weights, _, sizes: dict.fromkeys(sizes, weights))
    torch.testing.assert_close(load_model(saved).state_dict(), expected, atol=0, rtol=0)


def test_weights_of_format_version_1_can_be_updated():
    with Engine.load(VERSION_1, compile="eager", threads=1, device="cpu") as engine:
        config, before = json.loads((VERSION_1 / "config.json").read_text()), engine.score([1], [2, 3]).logprobs
        down = torch.zeros(config["hidden_size"], config["intermediate_size"])
        engine.update_weights({"model.layers.0.mlp.down_proj.weight": down})
        assert engine.score([1], [2, 3]).logprobs != before


def test_a_saved_model_is_not_converted_again(saved, tmp_path):
    with pytest.raises(ValueError, match="holds int4 weights, which cannot be loaded as int8"):
        load_model(saved, weights="int8")
    with pytest.raises(ValueError, match="already quantised"):
        save_quantized(saved, tmp_path / "again")


def test_only_a_models_folder_is_overwritten_and_only_when_asked(tiny, saved, tmp_path):
    original = shutil.copytree(tiny().folder, saved / "original")
    (tmp_path / "link").symlink_to(original)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "precious").write_text("text")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError):
        save_quantized(tiny().folder, saved)
    for target in (original, saved, tmp_path / "link", tmp_path / "notes", tmp_path / "notes" / "precious"):
        with pytest.raises(ValueError, match="overwritten"):
            save_quantized(original, target, overwrite=True)
    assert contents(tmp_path) == before
    save_quantized(tiny().folder, saved, overwrite=True)
    assert_same_weights(tiny().folder, saved, "int8")


def test_a_folder_that_appears_meanwhile_is_not_overwritten(tiny, tmp_path, monkeypatch):
    def save_late(*arguments):
        shutil.copytree(tiny().folder, tmp_path / "out")
        save_file(*arguments)

    monkeypatch.setattr(weight_file, "save_file", save_late)
    with pytest.raises(OSError, match="not empty"):
        save_quantized(tiny().folder, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tiny().folder)


@pytest.mark.parametrize("failing", ["weights", "tokenizer", "rename"])
def test_a_full_disk_keeps_the_old_folder_and_leaves_nothing(tiny, saved, tmp_path, monkeypatch, failing):
    before, rename = contents(tmp_path), Path.rename

    def fail(*_):
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        raise SafetensorError(str(full)) if failing == "weights" else full

    patches = {
        "weights": (weight_file, "save_file", fail),
        "tokenizer": (shutil, "copyfile", fail),
        "rename": (Path, "rename", lambda path, target: fail() if path.name == "new" else rename(path, target)),
    }
    monkeypatch.setattr(*patches[failing])
    with pytest.raises(OSError, match="No space left"):
        save_quantized(tiny().folder, saved, overwrite=True)
    assert contents(tmp_path) == before
