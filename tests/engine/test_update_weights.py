from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from tests.checkpoints import FAMILIES
from tests.engine.support import PROMPT, Gate, assert_greedy, greedy, joined, random_ids, seeded

NORM, DOWN, EMBEDDING = "model.norm.weight", "model.layers.0.mlp.down_proj.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        *((family, "exact") for family in FAMILIES),
        ("llama", "bf16"),
        ("gpt2", "int8"),
        ("llama", "int4"),
        ("granitemoe", "int6"),
    ],
)
def test_an_update_equals_loading_those_weights(load, tiny, family, weights):
    engine, other = load(tiny(family), weights=weights), tiny(family, seed=1)
    assert engine.generate(PROMPT, seeded()).weights_version == 0
    engine.update_weights(other.model.state_dict())
    expected = load(other, weights=weights).generate(PROMPT, seeded())
    assert engine.generate(PROMPT, seeded()) == replace(expected, weights_version=1)
    assert engine.stats()["reused_tokens"] == 0


@pytest.mark.parametrize("name", [DOWN, EMBEDDING, "lm_head.weight"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_partial_update_from_a_trainers_parameter(load, tiny, name, tied):
    checkpoint = tiny(tie_word_embeddings=tied)
    engine, trained = load(checkpoint), deepcopy(checkpoint.model)
    parameter = trained.get_parameter(name)
    parameter.copy_(parameter.flip(0))
    engine.update_weights({name: parameter.clone().requires_grad_()})
    assert_greedy(trained, engine.generate(PROMPT, greedy()))


def test_bf16_weights_are_packed_again_after_a_partial_update(load, tiny):
    checkpoint, name = tiny(dtype=torch.bfloat16), "model.layers.0.mlp.gate_proj.weight"  # Half of a fused matrix.
    engine, trained = load(checkpoint), deepcopy(checkpoint.model).float()
    before = engine.stats()
    assert before["packed_weight_bytes"] < 0.78 * before["weight_bytes"]
    weight = trained.get_parameter(name)
    engine.update_weights({name: weight.copy_(weight.flip(0))})
    assert engine.stats()["packed_weight_bytes"] == pytest.approx(before["packed_weight_bytes"], rel=0.001)
    assert_greedy(trained, engine.generate(PROMPT, greedy()))


def test_constants_stored_in_older_checkpoints_are_skipped(load, tiny):
    engine, other = load(tiny("gpt2")), tiny("gpt2", seed=1).model
    engine.update_weights(other.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 128, 128).tril()})
    assert_greedy(other, engine.generate(PROMPT, greedy()))


@pytest.mark.parametrize(
    ("weights", "bad", "cause"),
    [
        ("exact", {"model.missing": torch.ones(1)}, "model.missing"),
        ("exact", {DOWN: torch.ones(96, 64)}, "shape"),
        ("exact", {DOWN: torch.ones(64, 96).int()}, "int32"),
        ("exact", {DOWN: torch.ones(64, 96, device="meta")}, "data"),
        ("exact", {DOWN: [1.0]}, "tensor"),
        ("exact", {DOWN: torch.full((64, 96), torch.nan)}, "NaN"),
        ("exact", {DOWN: torch.full((64, 96), 1e300, dtype=torch.float64)}, "too large"),
        ("int8", {DOWN: torch.full((64, 96), 1e9)}, "too large"),
        ("exact", {EMBEDDING: torch.ones(320, 64), "lm_head.weight": torch.zeros(320, 64)}, "differ"),
    ],
)
def test_a_refused_update_changes_nothing(load, tiny, weights, bad, cause):
    engine = load(tiny(tie_word_embeddings=True), weights=weights)
    before = engine.generate(PROMPT, seeded())
    with pytest.raises((TypeError, ValueError), match=cause):
        engine.update_weights({NORM: torch.ones(64)} | bad)
    assert engine.generate(PROMPT, seeded()) == before


def start_update(engine, pool, state_dict):
    """Returns once the update is in the queue of an engine that is being held."""
    submit, submitted = engine._worker.submit, Gate()

    def announce(jobs):
        submit(jobs)
        submitted(None, None)

    engine._worker.submit = announce
    update = pool.submit(engine.update_weights, state_dict)
    with submitted:
        return update


def test_an_update_waits_for_earlier_requests_and_holds_back_later_ones(load, tiny):
    engine, gate, other = load(), Gate(at=2), tiny(seed=1).model
    before = engine.generate(PROMPT, seeded())
    running = engine.stream(PROMPT, seeded(logits_processors=[gate]))
    with ThreadPoolExecutor() as pool, gate:
        start_update(engine, pool, other.state_dict())
        later = engine.stream(PROMPT, greedy())
    assert joined(running) == before
    assert_greedy(other, joined(later))


def test_a_perplexity_sees_one_version_of_the_weights(engine, tiny):
    ids, gate = random_ids(40), Gate()
    before = engine.perplexity(ids, window=8)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(engine.perplexity, ids, window=8, progress=gate)
        with gate:
            start_update(engine, pool, tiny(seed=1).model.state_dict())
    assert running.result() == before != engine.perplexity(ids, window=8)
