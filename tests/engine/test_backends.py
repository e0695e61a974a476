import pytest
import torch

from tests.checkpoints import FAMILIES
from tests.engine.support import PROMPT, assert_greedy, assert_near, greedy, random_ids, seeded

TRITON = {
    "backend": "triton",
    "device": "cuda" if torch.cuda.is_available() else "cpu",
    "max_seq_len": 16,
    "max_batch": 2,
    "cache_dtype": "fp32",
}


@pytest.mark.parametrize("options", [{"backend": "reference"}, TRITON], ids=lambda options: options["backend"])
def test_back_ends_draw_the_same_seeded_tokens(load, options):
    if options is TRITON:
        pytest.importorskip("triton")
    prompts = [PROMPT, [9]]
    params = [seeded(3, temperature=1.5), seeded(3, top_k=20, top_p=0.9, logprobs_mode="processed")]
    engine = load(**options)
    assert engine.stats()["backend"] == options["backend"]
    expected = load(backend="cpu").generate_batch(prompts, params)
    for out, on_cpu in zip(engine.generate_batch(prompts, params), expected, strict=True):
        assert out.token_ids == on_cpu.token_ids
        assert_near(out.logprobs, on_cpu.logprobs)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_past_its_window_on_triton(load, tiny, family):
    pytest.importorskip("triton")
    assert_greedy(tiny(family).model, load(tiny(family), **TRITON).generate(random_ids(6), greedy(2)))
