"""Lockstep and llama.cpp read a GGUF file as the same model.

The tests in tests/models/gguf use files from our own writer. These show that the writer follows llama.cpp's
conventions, and they add files that llama.cpp's quantiser made.
"""

import pytest
import torch

pytest.importorskip("llama_cpp", reason="needs the bench extra")

from bench import material
from bench.peers.gguf_writer import Conversion, as_type
from bench.peers.llamacpp import LlamaCpp
from lockstep import load_model
from tests.checkpoints import VOCAB_SIZE, write_tiny
from tests.gguf_models import MODELS, family_of

IDS = torch.randint(VOCAB_SIZE, (100,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The folder for a checkpoint, whose GGUF files go beside it."""
    monkeypatch.setattr(material, "CACHE", tmp_path / "cache")
    (tmp_path / "model").mkdir()
    return str(tmp_path / "model")


@torch.no_grad()
def ours(path, weights="exact"):
    return load_model(path, weights=weights, max_seq_len=len(IDS))(torch.tensor([IDS]))[0]


def theirs(model, file_type):
    return torch.from_numpy(LlamaCpp(model, 1, file_type, capacity=128).logits(IDS))


def errors(logits, expected):
    """The relative error of each position's logits."""
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("name", MODELS)
def test_both_give_the_same_logits_in_float32(model, name):
    write_tiny(family_of(name), model, **MODELS[name])
    path = Conversion(material.folder(model)).write(material.converted(model, "F32.gguf"), as_type("F32"))
    # llama.cpp keeps its keys and values in float16, so a router's near tie may go the other way at a position or two.
    assert errors(theirs(model, "F32"), ours(path)).quantile(0.95) < 0.005
