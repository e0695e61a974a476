"""The bits do not depend on the number of threads, even if there are many more of them than cores."""

import pytest
import torch

from tests.engine.support import greedy, random_ids, seeded

# Every product has several work items, the vocabulary two of the sampler's segments, and a prompt two spans of keys.
SIZES = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 8300, "max_position_embeddings": 320}
PROMPTS = [random_ids(length, seed=length) for length in (270, 1, 19)]
PARAMS = [
    seeded(6, return_logits=True),  # It outlasts the others, so the last passes have one row.
    seeded(3, top_p=0.9, repetition_penalty=1.3, logprobs_mode="processed", return_logits=True),
    greedy(3, seed=0, return_logits=True),
]


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("llama", "exact"),
        ("llama", "int4"),
        ("qwen3_moe", "exact"),
        ("qwen3_moe", "int8"),
        ("qwen3_5", "exact"),
        ("qwen3_5", "int6"),
    ],
)
def test_prefill_and_decoding_on_1_to_64_threads(load, tiny, family, weights):
    def run(threads):
        with load(tiny(family, dtype=torch.bfloat16, **SIZES), weights=weights, threads=threads) as engine:
            assert engine.stats()["threads"] == threads
            outs = engine.generate_batch(PROMPTS, PARAMS)
        return [(out.token_ids, out.logprobs, out.logits.numpy().tobytes()) for out in outs]

    expected = run(1)
    assert [threads for threads in (2, 7, 64) if run(threads) != expected] == []
