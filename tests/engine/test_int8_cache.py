"""`cache_dtype="int8"` in an engine. test_laws.py holds it to the five laws."""

import sys

import pytest
import torch
from safetensors.torch import load_file

from lockstep import load_model
from lockstep.kernels.formats.int8_pages import spread_outliers
from tests.engine.support import PROMPT, assert_idle, assert_near, greedy, random_ids, seeded

INT8 = {"cache_dtype": "int8", "device": "cpu"}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("family", "sizes"), [("llama", {"head_dim": 80}), ("gemma4", {}), ("gpt_oss", {})], ids=str)
def test_against_transformers_with_rounded_keys_and_values(load, tiny, monkeypatch, family, sizes, backend):
    """Between them, these have rotated channels, windows, shared keys and sinks."""
    checkpoint, prompt = tiny(family, **sizes), random_ids(20)
    module = sys.modules[type(checkpoint.model).__module__]
    attend = module.eager_attention_forward

    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return (x / scale).round() * scale

    def attend_in_int8(layer, query, key, value, *rest, **options):
        return attend(layer, spread_outliers(query), rounded(spread_outliers(key)), rounded(value), *rest, **options)

    monkeypatch.setattr(module, "eager_attention_forward", attend_in_int8)
    params = greedy(4, return_logits=True, return_attentions=True)
    out = load(checkpoint, backend=backend, **INT8).generate(prompt, params)
    expected = checkpoint.model(torch.tensor([prompt + out.token_ids[:-1]]), output_attentions=True)
    # A last bit can round a channel to its neighbouring level. Without any rounding, the error is above 0.013.
    assert (out.logits - expected.logits[0, 19:]).norm() < 0.006 * out.logits.norm()
    assert_near(out.attentions, torch.cat(expected.attentions).permute(2, 0, 1, 3)[19:], 0.01)


def test_triton_agrees_with_the_reference(load, tiny):
    pytest.importorskip("triton")
    options = INT8 | {"device": "cuda" if torch.cuda.is_available() else "cpu", "max_seq_len": 16, "max_batch": 1}
    engines = [load(tiny(head_dim=80), backend=backend, **options) for backend in ("triton", "reference")]
    assert_near(*(engine.score([1], [2, 3, 4]).logprobs for engine in engines), 0.02)


def test_the_same_memory_holds_more_tokens(load, tiny):
    """A page has 2 layers of keys and values, for 2 heads of 16 tokens, each with 80 levels and a scale."""
    page = 2 * 2 * 2 * 16 * (80 + 4)
    engines = [load(tiny(head_dim=80), cache_dtype=dtype, kv_cache_memory_bytes=4 * page) for dtype in ("int8", "fp16")]
    narrow, wide = (engine.stats() for engine in engines)
    assert (narrow["cache_dtype"], narrow["kv_cache_memory_bytes"]) == ("int8", 4 * page)
    assert (narrow["max_seq_len"], wide["max_seq_len"]) == (64, 32)


def test_forks_and_preemption_change_no_bit(load, tiny):
    """The samples part in a half-filled page, which they copy with its scales."""
    checkpoint, prompts = tiny(head_dim=80), [random_ids(21)] * 4
    params = [seeded(30, seed=seed, ignore_eos=True) for seed in range(4)]
    engine = load(checkpoint, kv_cache_memory_bytes=60_000, **INT8)
    alone = load(checkpoint, max_batch=1, enable_prefix_caching=False, **INT8)
    assert engine.generate_batch(prompts, params) == alone.generate_batch(prompts, params)
    assert engine.stats()["preempted"] and engine.stats()["reused_tokens"]
    assert_idle(engine)


@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_an_overflow_is_reported(load, tiny, projection):
    engine, weights = load(**INT8), load_file(tiny().folder / "model.safetensors")
    weights[f"model.layers.0.self_attn.{projection}.weight"][0] = 3e38
    engine.update_weights(weights)
    with pytest.raises(FloatingPointError, match=r"NaN or infinity$"):
        engine.generate(PROMPT, greedy(1))


def test_torchtunes_cache_refuses_it(tiny):
    with pytest.raises(TypeError, match=r"float32, bfloat16 or float16, not torch\.int8"):
        load_model(tiny().folder).setup_caches(1, torch.int8, decoder_max_seq_len=16)
