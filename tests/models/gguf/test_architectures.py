"""A file gives the logits that transformers computes from the checkpoint that it was converted from.

bench/suites/test_gguf.py shows that llama.cpp reads these same files as those models too.
"""

import gguf
import pytest
import torch

from lockstep import CheckpointError, load_model
from lockstep.models.checkpoint.folder import open_checkpoint
from tests.checkpoints import FAMILIES, VOCAB_SIZE
from tests.gguf_models import MODELS, family_of

pytestmark = pytest.mark.filterwarnings("error")

TOKENS = torch.randint(VOCAB_SIZE, (1, 40), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def assert_same_model(path, model, length=40):
    tokens = TOKENS[:, :length]
    torch.testing.assert_close(load_model(path, max_seq_len=length)(tokens), model(tokens).logits, atol=2e-4, rtol=0)


def test_every_family_is_covered():
    assert set(map(family_of, MODELS)) == set(FAMILIES)


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers(tiny, convert, write, name):
    assert_same_model(write(convert(name)), tiny(family_of(name), **MODELS[name]).model)


def test_longrope_has_its_short_factors_for_short_sequences(tiny, convert, write):
    name = "phi3 with LongRoPE"
    assert_same_model(write(convert(name)), tiny("phi3", **MODELS[name]).model, length=32)


def test_a_window_that_llama_cpp_ignores_is_kept(tiny, convert, write):
    assert_same_model(write(convert("phi3", sliding_window=4)), tiny("phi3", sliding_window=4).model)


def test_gpt_oss_has_its_own_yarn_if_the_file_does_not_say(tiny, convert, write):
    rope = MODELS["gpt_oss"]["rope_parameters"] | {"truncate": False}
    conversion = convert("gpt_oss", rope_parameters=rope)
    del conversion.writer.kv_data[0]["gpt-oss.rope.scaling.yarn_truncate"]
    assert_same_model(write(conversion), tiny("gpt_oss", **MODELS["gpt_oss"] | {"rope_parameters": rope}).model)


@pytest.mark.parametrize(("name", "depth"), [("gemma2", 46), ("gemma3", 62)])
def test_the_27b_gemmas_scale_their_scores_by_the_width_of_the_model(convert, write, name, depth):
    conversion = convert(name)
    conversion.writer.add_block_count(depth)
    assert open_checkpoint(write(conversion)).config["query_pre_attn_scalar"] == 64 // 4


@pytest.mark.parametrize("name", ["granite", "qwen3_5_moe"])
def test_joined_matrices_are_taken_apart(tiny, convert, write, name):
    conversion = convert(name)
    tensors = conversion.tensors
    for whole, parts in {"attn_qkv": "attn_q attn_k attn_v", "ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}.items():
        first = f".{parts.split()[0]}."
        for own in [own for own in tensors if first in own]:
            pieces = [tensors.pop(own.replace(first, f".{part}.")) for part in parts.split()]
            tensors[own.replace(first, f".{whole}.")] = torch.cat(pieces, dim=int("exps" in whole))
    assert_same_model(write(conversion), tiny(name, **MODELS[name]).model)


def test_layers_that_predict_further_tokens_are_left_out(tiny, convert, write):
    conversion = convert("qwen3_5")
    conversion.writer.add_block_count(4)
    conversion.writer.add_nextn_predict_layers(1)
    conversion.tensors["blk.3.nextn.eh_proj.weight"] = torch.ones(64, 128)
    assert_same_model(write(conversion), tiny("qwen3_5", **MODELS["qwen3_5"]).model)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "attention.causal", False),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "attention.value_length", 8),
        ("llama", "attention.head_count_kv", [2, 1]),
        ("llama", "block_count", 1 << 30),
        ("llama", "embedding_length", "wide"),
        ("llama", "logit_scale", 0.5),
        ("llama", "rope.scaling.type", "ntk"),
        ("llama", "rope.scaling.type", "longrope"),
        ("llama with YaRN", "rope.scaling.attn_factor", 1.5),
        ("llama with Llama 3's rope", "rope.scaling.type", "yarn"),
        ("granite", "rope.scaling.finetuned", False),
        ("mixtral", "expert_gating_func", 2),
        ("lfm2_moe", "expert_gating_func", 1),
        ("gemma4", "attention.sliding_window_pattern", [True] * 4),
    ],
)
def test_metadata_that_cannot_be_obeyed_is_an_error_that_names_it(convert, write, name, key, value):
    conversion = convert(name)
    key = f"{conversion.writer.arch}.{key}"
    conversion.writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    with pytest.raises(CheckpointError, match=rf"model0\.gguf: {key} = "):
        open_checkpoint(write(conversion))


def test_a_yarn_factor_with_two_meanings_draws_a_warning(convert, write):
    conversion = convert("llama with YaRN")
    conversion.writer.add_rope_scaling_yarn_attn_factor(0.8)
    with pytest.warns(UserWarning, match="yarn_attn_factor = 0.8 is ignored"):
        open_checkpoint(write(conversion))


@pytest.mark.parametrize("name", ["blk.0.ffn_up_shexp.weight", "blk.0.attn_q.scale", "blk.2.attn_q.weight", "cls.bias"])
def test_a_tensor_with_no_place_is_an_error(convert, write, name):
    conversion = convert()
    conversion.tensors[name] = torch.ones(64)
    with pytest.raises(CheckpointError, match=f"tensor {name} has no place in this llama model"):
        open_checkpoint(write(conversion))
