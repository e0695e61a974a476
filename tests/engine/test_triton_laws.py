"""The five laws on the triton back end, bit for bit: on the GPU if there is one, otherwise interpreted.

The long request crosses token 256 while it decodes, where both a page and a span of keys end. Between them, the passes
take tiles from every band of the products.
"""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from lockstep import Engine
from tests.engine.support import joined, random_ids, seeded

pytest.importorskip("triton", reason="Triton is not installed")

# Each model has one layer of each of its kinds.
MODELS = {
    "dense": ("qwen3", {"num_hidden_layers": 1, "use_sliding_window": False}),
    "mixture": ("gpt_oss", {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_local_experts": 3,
                            "num_experts_per_tok": 2}),
    "hybrid": ("qwen3_5", {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1}),
}  # fmt: skip
PROMPTS = [[*random_ids(250), 5, 5, 5, 5], random_ids(3, 1)]
# The bias makes the first request go on repeating itself, so that n-gram drafts are right.
PARAMS = [seeded(5, logit_bias={5: 30}), seeded(3, top_p=0.9, repetition_penalty=1.3)]
PARAMS = [replace(params, logprobs_mode="raw") for params in PARAMS]


@dataclass(frozen=True)
class Workload:
    load: object
    engine: Engine
    alone: list  # The engine gave these one at a time, with each prompt in one pass.


@pytest.fixture(
    scope="module",
    params=[
        ("dense", "bf16"),
        ("dense", "int4"),
        ("mixture", "fp16"),
        ("mixture", "int8"),
        ("hybrid", "bf16"),
        ("hybrid", "int6"),
    ],
    ids="-".join,
)
def work(request, tiny):
    (family, config), weights = MODELS[request.param[0]], request.param[1]
    folder = tiny(family, max_position_embeddings=512, num_attention_heads=2, num_key_value_heads=1, **config).folder
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"backend": "triton", "device": device, "compile": "replay" if device == "cuda" else "eager"}
    load = partial(Engine.load, folder, weights=weights, cache_dtype="bf16", max_seq_len=288, threads=1, **options)
    with load(max_batch=1) as engine:
        yield Workload(load, engine, list(map(engine.generate, PROMPTS, PARAMS)))


def test_batched_equals_alone(work):
    with work.load(max_batch=3, prefill_chunk=121) as engine:
        assert engine.generate_batch(PROMPTS, PARAMS) == work.alone


def test_streamed_equals_whole_and_used_equals_fresh(work):
    """The engine has run this prompt before, and takes its state from the cache."""
    assert joined(work.engine.stream(PROMPTS[0], PARAMS[0])) == work.alone[0]
    assert work.engine.stats()["reused_tokens"] > 240


def test_generated_equals_scored(work):
    for prompt, out in zip(PROMPTS, work.alone, strict=True):
        assert work.engine.score(prompt, out.token_ids).logprobs == out.logprobs


def test_with_a_draft_equals_without(work):
    with work.load(max_batch=1, draft="ngram") as engine:
        assert engine.generate(PROMPTS[0], PARAMS[0]) == work.alone[0]
        assert engine.stats()["accepted"] >= 2
