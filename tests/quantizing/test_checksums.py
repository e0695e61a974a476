"""What a saved folder's checksums are, and which edits they allow. tests/damage has random damage."""

import json
import struct
import warnings
import zlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load, save_file

from lockstep import CheckpointError, load_model, save_quantized
from tests.checkpoints import update_json

TOKENS = torch.arange(5, 17)[None]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture
def saved(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.models.checkpoint.checksums._ROWS_AT_ONCE", 2)
    save_quantized(tiny(vocab_size=1600).folder, tmp_path)  # Its tables fill three of the checksum's rows, and a rest.
    return tmp_path


def read(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return load((folder / "model.safetensors").read_bytes()), file.metadata()


def test_the_checksums_are_those_that_the_documentation_defines(saved):
    tensors, metadata = read(saved)
    expected = {"lockstep_config": zlib.crc32(metadata["lockstep_config"].encode())}
    for name, tensor in tensors.items():
        data = tensor.numpy().tobytes()
        whole = len(data) // 32_744 * 32_744
        rows = list(struct.iter_unpack("<4093Q", data[:whole]))
        total = struct.pack("<4093Q", *(sum(row[column] for row in rows) % 2**64 for column in range(4093)))
        expected[name] = zlib.crc32(tensor.numpy().dtype.name.encode() + total + data[whole:])
    assert json.loads(metadata["lockstep_checksums"]) == expected
    assert json.loads(metadata["lockstep_config"]) == json.loads((saved / "config.json").read_bytes())


@pytest.mark.parametrize("row", [0, 600, 1599])
def test_one_flipped_bit_is_refused_unless_the_folder_is_from_before_checksums(saved, row):
    (tensors, metadata), expected = read(saved), load_model(saved)(TOKENS)
    tensors["lm_head.weight.codes"][row, 5] ^= 64
    save_file(tensors, saved / "model.safetensors", metadata)
    with pytest.raises(CheckpointError, match=r"safetensors is damaged: tensor lm_head\.weight\.codes does not match"):
        load_model(saved)
    del metadata["lockstep_checksums"], metadata["lockstep_config"]
    save_file(tensors, saved / "model.safetensors", metadata)
    assert (load_model(saved)(TOKENS) != expected).any(dim=1).nonzero()[:, 1].tolist() == [row]


def test_a_length_an_end_token_and_a_note_may_be_edited_freely(saved):
    expected = load_model(saved)(TOKENS)
    update_json(saved / "config.json", "hidden_act", max_position_embeddings=4096, eos_token_id=[1, 2], note="mine")
    with warnings.catch_warnings(action="error"):
        assert torch.equal(load_model(saved, max_seq_len=4096)(TOKENS), expected)


def test_an_edited_rope_takes_effect_with_a_warning(saved):
    before = load_model(saved)(TOKENS)
    update_json(saved / "config.json", rope_scaling=YARN)
    with pytest.warns(UserWarning, match="other settings for positions than it was saved with: rope_scaling$"):
        assert not torch.equal(load_model(saved, max_seq_len=512)(TOKENS), before)


@pytest.mark.parametrize("edit", [{"rms_norm_eps": 0.1}, {"hidden_act": "relu"}, {"num_hidden_layers": 1}])
def test_other_arithmetic_is_refused(saved, edit):
    update_json(saved / "config.json", **edit)
    with pytest.raises(CheckpointError, match=f"config.json describes another model .* differs in {next(iter(edit))}"):
        load_model(saved)
