"""Lockstep and llama.cpp read a GGUF file as the same model.

The tests in tests/models/gguf use files from our own writer. These show that the writer follows llama.cpp's
conventions, and they add files that llama.cpp's quantiser made.
"""

import pytest
import torch

pytest.importorskip("llama_cpp", reason="needs the bench extra")

from bench import material
from bench.peers.gguf_files import gguf_file
from bench.peers.gguf_writer import Conversion, as_type, write_f16
from bench.peers.llamacpp import LlamaCpp
from lockstep import load_model
from tests.checkpoints import FAMILIES, VOCAB_SIZE, write_tiny
from tests.gguf_models import MODELS, family_of, random_blocks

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


# These are wide enough for blocks of 256 columns. The quantiser mixes types from matrix to matrix and layer to layer.
_WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
WIDE = {
    "llama": _WIDE,
    "qwen3_5": _WIDE | {"linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "qwen3_moe": _WIDE | {"moe_intermediate_size": 256},
}
KEPT = ["BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4_MOE"]


def quantized(model, family, file_type):
    """A file from llama.cpp's quantiser, its logits in float32, and how far llama.cpp's are from those."""
    write_tiny(family, model, **MODELS[family] | WIDE[family])
    write_f16(material.folder(model), material.converted(model, "F16.gguf"))
    exact = ours(path := gguf_file(model, file_type), weights="fp32")
    error = errors(theirs(model, file_type), exact).median()
    assert error < 0.1  # So both have decoded the same weights.
    return path, exact, error


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("file_type", KEPT)
@pytest.mark.parametrize("family", WIDE)
def test_a_kept_type_runs_about_as_close_to_its_exact_values_as_in_llama_cpp(model, family, file_type):
    path, exact, their_error = quantized(model, family, file_type)
    assert errors(ours(path), exact).median() < 1.2 * their_error


@pytest.mark.parametrize("file_type", ["Q4_1", "Q5_1", "Q2_K", "Q3_K_M", "IQ3_S"])
@pytest.mark.parametrize("family", WIDE)
def test_another_type_is_decoded_as_in_llama_cpp_and_rounded_again_with_a_warning(model, family, file_type):
    path, exact, _ = quantized(model, family, file_type)
    with pytest.warns(UserWarning, match="cannot run as they are"):
        assert errors(ours(path), exact).median() < 0.1


def test_both_multiply_nvfp4_matrices_by_their_scales(model):
    write_tiny("qwen3_moe", model, **MODELS["qwen3_moe"] | WIDE["qwen3_moe"])
    conversion, store = Conversion(material.folder(model)), as_type("F32")
    scales = {"blk.0.attn_v": torch.tensor([3.0]), "blk.1.ffn_up_exps": torch.linspace(0.5, 4, 6)}
    conversion.tensors |= {f"{stem}.scale": values for stem, values in scales.items()}

    def encode(name, values):
        is_scaled = name.removesuffix(".weight") in scales
        return random_blocks("NVFP4", values.shape, spread=0.05) if is_scaled else store(name, values)

    path = conversion.write(material.converted(model, "NVFP4.gguf"), encode)
    assert errors(theirs(model, "NVFP4"), ours(path, weights="fp32")).median() < 0.02


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_runs_the_mixture_of_types_that_the_quantiser_gives_it(model, family):
    """At these widths, Q4_K_M stands for a mixture of Q5_0, Q8_0 and F16."""
    write_tiny(family, model, **MODELS[family])
    write_f16(material.folder(model), material.converted(model, "F16.gguf"))
    exact = ours(path := gguf_file(model, "Q4_K_M"), weights="fp32")
    assert errors(ours(path), exact).median() < 0.1
    assert errors(theirs(model, "Q4_K_M"), exact).median() < 0.1
