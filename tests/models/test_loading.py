"""Choosing a weight format, and checkpoints whose tensors do not fit their config."""

import re
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from lockstep import load_model, save_quantized

TOKENS = torch.arange(5, 17)[None]
DOWN = "model.layers.1.mlp.down_proj.weight"


def edited(source, target, name, change):
    """A copy of a checkpoint with one tensor changed, or dropped if `change` gives None."""
    file = shutil.copytree(source, target) / "model.safetensors"
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    tensors = load_file(source / file.name)
    tensors[name] = change(tensors[name])
    save_file({key: value.contiguous() for key, value in tensors.items() if value is not None}, file, metadata)
    return target


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_exact_weights_stay_as_narrow_as_the_checkpoint_and_give_float32_results(tiny, dtype):
    checkpoint = tiny(dtype=dtype, tie_word_embeddings=True, hidden_size=96, vocab_size=336)  # Needs no padding.
    model = load_model(checkpoint.folder)
    matrices = sum(weight.numel() for weight in checkpoint.model.parameters() if weight.ndim == 2)
    assert (
        sum(buffer.nbytes for buffer in model.buffers() if buffer.ndim > 1 and buffer.is_floating_point())
        == matrices * dtype.itemsize
    )
    assert_close(model(TOKENS), checkpoint.model(TOKENS).logits, atol=5e-5, rtol=0)


def test_a_checkpoint_of_mixed_types_loses_nothing(tiny, tmp_path):
    folder = edited(tiny(dtype=torch.bfloat16).folder, tmp_path / "mixed", DOWN, lambda weight: weight.float() * 1.001)
    assert torch.equal(load_model(folder)(TOKENS), load_model(folder, weights="fp32")(TOKENS))


@pytest.mark.parametrize(
    ("family", "name", "change", "message"),
    [
        ("llama", DOWN, lambda weight: weight.T, r"has shape \[96, 64\], but the model needs \[64, 96\]"),
        ("llama", DOWN, lambda weight: weight[None], "has shape"),
        ("llama", DOWN, lambda weight: weight.to(torch.int8), "is torch.int8"),
        ("llama", DOWN, lambda weight: None, "$"),
        ("llama", "lm_head.weight", lambda weight: weight[:-1], "has shape"),
        ("llama", "model.norm.weight", lambda weight: weight[:1], "has shape"),
        ("gpt2", "transformer.h.0.attn.c_attn.weight", lambda weight: weight.T, "has shape"),
        ("gpt2", "transformer.h.0.attn.c_attn.bias", lambda weight: weight[:48], "has shape"),
    ],
)
def test_a_wrong_or_missing_tensor_is_named(tiny, tmp_path, family, name, change, message):
    folder = edited(tiny(family).folder, tmp_path / "model", name, change)
    for open_it in (load_model, lambda folder: save_quantized(folder, tmp_path / "out")):
        with pytest.raises((ValueError, TypeError), match=f"tensor {re.escape(name)} ?{message}"):
            open_it(folder)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("part", [".codes", ".scales"])
@pytest.mark.parametrize("change", [lambda tensor: tensor[:, :-1], torch.Tensor.float, lambda tensor: None])
def test_a_wrong_or_missing_quantised_tensor_is_named(tiny, tmp_path, part, change):
    save_quantized(tiny().folder, tmp_path / "saved", weights="int4")
    with pytest.raises((ValueError, TypeError), match=re.escape(DOWN)):
        load_model(edited(tmp_path / "saved", tmp_path / "model", DOWN + part, change))


@pytest.mark.parametrize("option", [{"weights": "int2"}, {"backend": "gpu"}, {"device": "tpu"}, {"device": "meta"}])
def test_an_unknown_choice_is_named(tiny, option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be"):
        load_model(tiny().folder, **option)
