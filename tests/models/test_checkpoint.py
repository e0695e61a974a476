import json
import os
import pickle

import psutil
import pytest
import safetensors.torch
import torch

from lockstep.models.checkpoint.folder import open_folder
from lockstep.support.errors import CheckpointError
from tests.checkpoints import update_json

TENSORS = {
    "matrix": torch.arange(6000.0).view(100, 60),
    "narrow": torch.arange(35).view(5, 7).bfloat16(),
    "half": torch.arange(3).half(),
    "bytes": torch.arange(9, dtype=torch.int8).view(3, 3),
    "scalar": torch.tensor(2.5),
    "empty": torch.zeros(0, 4),
}
FORMATS = {
    "safetensors": ("model.safetensors", safetensors.torch.save_file),
    "pickle": ("pytorch_model.bin", torch.save),
    "old pickle": (
        "pytorch_model.bin",
        lambda *given: torch.save(*given, _use_new_zipfile_serialization=False),
    ),
}


def write(folder, form="safetensors", sharded=False, tensors=TENSORS):
    filename, save = FORMATS[form]
    folder.mkdir(exist_ok=True)
    update_json(folder / "config.json", model_type="llama")
    files = {name: f"{index % 2}-{filename}" if sharded else filename for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    if sharded:
        update_json(folder / f"{filename}.index.json", weight_map=files)
    return folder


def refusal(model):
    with pytest.raises(CheckpointError) as caught:
        open_folder(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_saved_tensors(tmp_path, form, sharded):
    checkpoint = open_folder(write(tmp_path / "mon modèle", form, sharded))
    for name, tensor in TENSORS.items():
        assert name in checkpoint
        assert (checkpoint.shape(name), checkpoint.dtype(name)) == (tensor.shape, tensor.dtype)
        torch.testing.assert_close(checkpoint.read(name), tensor, rtol=0, atol=0)
    for index in [(slice(30, 41),), (slice(None), slice(5, 9)), (slice(90, 200),)]:
        assert torch.equal(checkpoint.read("matrix", index), TENSORS["matrix"][index])
    assert "other" not in checkpoint
    with pytest.raises(CheckpointError, match="no tensor other"):
        checkpoint.read("other")


def test_metadata(tmp_path):
    assert open_folder(write(tmp_path)).metadata == {}
    safetensors.torch.save_file(TENSORS, tmp_path / "model.safetensors", metadata={"version": "1"})
    assert open_folder(tmp_path).metadata == {"version": "1"}


def test_changing_a_tensor_leaves_the_file_alone(tmp_path):
    checkpoint = open_folder(write(tmp_path))
    checkpoint.read("matrix").zero_()
    assert torch.equal(checkpoint.read("matrix"), TENSORS["matrix"])


@pytest.mark.parametrize("form", ["safetensors", "pickle"])
def test_what_was_read_does_not_stay_resident(tmp_path, form):
    tensors = {str(index): torch.ones(1 << 20) for index in range(40)}  # 160 MiB.
    checkpoint = open_folder(write(tmp_path, form, tensors=tensors))
    before = psutil.Process().memory_info().rss
    for name in tensors:
        assert checkpoint.read(name).sum() == 1 << 20
        assert psutil.Process().memory_info().rss - before < 100 << 20


def test_safetensors_win_over_a_pickle(tmp_path):
    write(tmp_path, "pickle", tensors={"pickled": torch.ones(1)})
    checkpoint = open_folder(write(tmp_path, sharded=True))
    assert "matrix" in checkpoint
    assert "pickled" not in checkpoint


@pytest.mark.parametrize("form", ["pickle", "old pickle"])
def test_code_in_a_pickle_does_not_run(tmp_path, form):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "holds code" in refusal(write(tmp_path, form, tensors={"weight": MakesFolder()}))
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(MakesFolder()))
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 5, 60, -1000, -1])
@pytest.mark.parametrize("form", FORMATS)
def test_a_truncated_shard_is_named(tmp_path, form, kept):
    shard = write(tmp_path, form, sharded=True) / f"0-{FORMATS[form][0]}"
    shard.write_bytes(shard.read_bytes()[:kept])
    assert str(shard) in refusal(tmp_path)


def test_a_shard_truncated_after_opening_is_named(tmp_path):
    checkpoint = open_folder(write(tmp_path))
    os.truncate(tmp_path / "model.safetensors", 1000)
    with pytest.raises(CheckpointError, match=r"cannot read matrix from .*model\.safetensors"):
        checkpoint.read("matrix")


def test_a_git_lfs_pointer_is_explained(tmp_path):
    (write(tmp_path) / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(tmp_path)


def test_missing_files_are_named(tmp_path):
    (write(tmp_path, sharded=True) / "1-model.safetensors").unlink()
    assert "1-model.safetensors is missing" in refusal(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert "has no weights" in refusal(tmp_path)
    assert "is a file" in refusal(tmp_path / "config.json")
    (tmp_path / "config.json").unlink()
    assert "has no config.json" in refusal(tmp_path)


def test_a_shard_must_lie_inside_the_folder(tmp_path):
    outside = write(tmp_path) / "model.safetensors"
    folder = write(tmp_path / "inner", sharded=True)
    for spelling in ["../model.safetensors", str(outside), 7]:
        update_json(folder / "model.safetensors.index.json", weight_map={"matrix": spelling})
        assert "not a file inside its folder" in refusal(folder)


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path):
    for path in [tmp_path / "gtp2", str(tmp_path / "gtp2"), "./gtp2", "~/gtp2", "a/b/c", "my model", ""]:
        assert "there is no folder" in refusal(path)
    with pytest.raises(TypeError, match="hub name or a folder"):
        open_folder(None)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    config = {"name": "modèle 🦉", "sizes": [1, 2]}
    text = "\n" + json.dumps(config, indent=1, ensure_ascii=False)
    (write(tmp_path) / "config.json").write_text(text, encoding=encoding, newline=newline)
    checkpoint = open_folder(tmp_path)
    assert checkpoint.config == config
    assert checkpoint.generation_config() == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": 1,\n"b" 2}', "config.json, line 3: not valid JSON"),
        ('{\n"a": "é"}'.encode("latin-1"), "config.json, line 2: not valid UTF-8"),
        (b"", "config.json, line 1: not valid JSON"),
        (b"[1]", "expected a JSON object"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_json_names_the_file_and_line(tmp_path, content, message):
    (write(tmp_path) / "config.json").write_bytes(content)
    assert message in refusal(tmp_path)
