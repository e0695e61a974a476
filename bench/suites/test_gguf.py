"""The GGUF files hold the same models as their checkpoints, which transformers runs as the reference."""

import json

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

pytest.importorskip("llama_cpp", reason="needs the bench extra")

from bench import material
from bench.peers.gguf_files import gguf_file
from bench.peers.gguf_random import write_random_q4_0
from bench.peers.gguf_writer import write_f16
from bench.peers.llamacpp import LlamaCpp
from bench.random_checkpoints import write_random_checkpoint
from lockstep import load_model

SIZES = {"vocab_size": 160, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
GRANITE = SIZES | HEADS | {
    "model_type": "granitemoe", "num_local_experts": 6, "num_experts_per_tok": 2, "tie_word_embeddings": True,
    "attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0,
}  # fmt: skip
QWEN = SIZES | HEADS | {
    "model_type": "qwen3_5_text", "head_dim": 32, "tie_word_embeddings": True,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}  # fmt: skip
CONFIGS = {
    "granitemoe": GRANITE,
    "qwen3_5": QWEN,
    "qwen3_5 with shared key heads": QWEN | {"linear_num_value_heads": 6, "tie_word_embeddings": False},
}
IDS = torch.randint(SIZES["vocab_size"], (100,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Give a function that writes a config's checkpoint and its F16 file, and returns the checkpoint's folder."""
    monkeypatch.setattr(material, "CACHE", tmp_path / "cache")

    def write(config):
        write_random_checkpoint(config, tmp_path / "model")
        write_f16(tmp_path / "model", material.converted(str(tmp_path / "model"), "F16.gguf"))
        return str(tmp_path / "model")

    return write


@torch.no_grad()
def expected_logits(model, ids):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([ids])).logits[0]


def errors(peer, expected):
    """The relative error of each position's logits."""
    return (torch.from_numpy(peer.logits(IDS)) - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("settings", [{}, {"flash_attention": True, "micro_batch": 32}], ids=["plain", "flash"])
@pytest.mark.parametrize("name", CONFIGS)
def test_f16_gives_the_logits_of_transformers(write, name, settings):
    model = write(CONFIGS[name])
    # A router's near tie may go the other way at a position or two.
    assert errors(LlamaCpp(model, 1, "F16", **settings), expected_logits(model, IDS)).quantile(0.95) < 0.01


@pytest.mark.parametrize("name", CONFIGS)
def test_q8_0_quantises_all_matrices_but_routers_and_convolutions(write, name):
    model = write(CONFIGS[name])
    assert errors(LlamaCpp(model, 1, "Q8_0"), expected_logits(model, IDS)).median() < 0.1
    for tensor in gguf.GGUFReader(gguf_file(model, "Q8_0")).tensors:
        exempt = len(tensor.shape) == 1 or "ffn_gate_inp" in tensor.name or "conv1d" in tensor.name
        assert tensor.tensor_type.name == ("F32" if exempt else "Q8_0"), tensor.name


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_decoding_is_greedy_and_forgets_the_request_before(write, name, reuse):
    model = write(CONFIGS[name])
    peer, prompt = LlamaCpp(model, 1, "F16", reuse=reuse), IDS[:5] + IDS[50:55]
    peer.generate([IDS], 4)
    [tokens] = peer.generate([prompt], 12)["tokens"]
    assert tokens == expected_logits(model, prompt + tokens[:-1])[len(prompt) - 1 :].argmax(1).tolist()


def test_a_multimodal_checkpoint_gives_the_file_of_its_text_model(write, tmp_path):
    text, whole = material.folder(write(QWEN)), tmp_path / "whole"
    whole.mkdir()
    config = {"model_type": "qwen3_5", "text_config": material.text_config(str(text))}
    (whole / "config.json").write_text(json.dumps(config))
    stored = load_file(text / "model.safetensors")
    stored = {"model.language_model." + name.split("model.")[-1]: tensor for name, tensor in stored.items()}
    others = {name: torch.ones(4, 4) for name in ("model.visual.pos_embed.weight", "mtp.fc.weight")}
    save_file(stored | others, whole / "model.safetensors")
    write_f16(whole, whole / "F16.gguf")
    assert (whole / "F16.gguf").read_bytes() == gguf_file(str(text), "F16").read_bytes()


def test_another_family_is_refused(write):
    with pytest.raises(ValueError, match="olmo is not converted to GGUF"):
        write(SIZES | HEADS | {"model_type": "olmo"})


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_sequence_of_a_batch_gets_its_own_tokens(write, name, unified):
    model, prompts = write(CONFIGS[name]), [IDS[:5], IDS[10:19], IDS[30:31]]
    peer = LlamaCpp(model, 1, "F16", sequences=3, unified=unified, mmap=False)
    peer.generate(prompts[::-1], 2)
    for prompt, tokens in zip(prompts, peer.generate(prompts, 4)["tokens"], strict=True):
        assert tokens == expected_logits(model, prompt + tokens[:-1])[len(prompt) - 1 :].argmax(1).tolist()


def test_both_engines_read_a_file_of_random_blocks_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(material, "CACHE", tmp_path)
    config = json.loads(material.RANDOM_MODELS["8B-shape"].read_bytes()) | SIZES | HEADS | {"hidden_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_random_q4_0(str(tmp_path), path := material.converted(str(tmp_path), "Q4_0.gguf"))
    ours = load_model(path)(torch.tensor([IDS]))[0]
    assert 0.5 < ours.std() < 2  # Activations keep an ordinary size, so no denormal changes a timing.
    assert errors(LlamaCpp(str(tmp_path), 1, "Q4_0"), ours).median() < 0.05
