import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from itertools import chain

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from lockstep.kernels.formats.matrix import Matrix
from lockstep.support.errors import EngineClosedError, EngineFailedError
from tests.checkpoints import FAMILIES
from tests.engine.support import PROMPT, Gate, assert_greedy, greedy, joined, random_ids, seeded

NORM, DOWN, EMBEDDING = "model.norm.weight", "model.layers.0.mlp.down_proj.weight", "model.embed_tokens.weight"


@pytest.mark.filterwarnings("ignore:This engine rounds updates")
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
    learned = [pair for pair in other.model.named_buffers() if pair[0].endswith(("layer_scalar", "expert_bias"))]
    engine.update_weights(chain(other.model.named_parameters(), learned))
    expected = load(other, weights=weights).generate(PROMPT, seeded())
    assert engine.generate(PROMPT, seeded()) == replace(expected, weights_version=1)
    assert engine.stats()["reused_tokens"] == 0
    engine.update_weights(other.model)
    assert engine.generate(PROMPT, seeded()) == replace(expected, weights_version=2)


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


def ones_but(value, dtype=torch.float32):
    """A value for `DOWN` with one weight that stands out."""
    tensor = torch.ones(64, 96, dtype=dtype)
    tensor[-1, 70] = value
    return tensor


@pytest.mark.parametrize(
    ("weights", "bad", "cause"),
    [
        ("exact", {"model.missing": torch.ones(1)}, "model.missing"),
        ("exact", {"v_head.summary.weight": torch.ones(1, 64)}, "v_head.*value head"),
        ("exact", {"_fsdp_wrapped_module._flat_param": torch.ones(9)}, "FSDP"),
        ("exact", {"lm_head.original_module.weight": torch.ones(320, 64)}, "modules_to_save"),
        ("exact", {DOWN: torch.ones(96, 64)}, "shape"),
        ("exact", {DOWN: torch.ones(64, 96).int()}, "int32"),
        ("exact", {DOWN: torch.ones(64, 96, device="meta")}, "meta"),
        ("exact", {DOWN: torch.ones(64, 96).to_sparse()}, "dense"),
        ("exact", {DOWN: TwoTensor(ones_but(1), ones_but(2))}, "TwoTensor"),
        ("exact", {DOWN: [1.0]}, "tensor"),
        ("exact", {3: torch.ones(1)}, "pair"),
        *((weights, {DOWN: ones_but(torch.nan)}, "NaN") for weights in ("exact", "int8", "int4")),
        *((weights, {DOWN: ones_but(-torch.inf)}, "too large") for weights in ("exact", "int8", "int4")),
        ("exact", {DOWN: ones_but(1e300, torch.float64)}, "too large"),
        ("fp16", {DOWN: ones_but(7e4)}, "too large"),
        ("int8", {DOWN: ones_but(1e9)}, "too large"),
        ("exact", {EMBEDDING: torch.ones(320, 64), "lm_head.weight": torch.zeros(320, 64)}, "differ"),
        ("int8", {EMBEDDING: torch.ones(320, 64), "lm_head.weight": torch.zeros(320, 64)}, "differ"),
        ("exact", {f"module.{NORM}": torch.zeros(64)}, "twice"),
    ],
)
def test_a_refused_update_changes_nothing(load, tiny, weights, bad, cause):
    engine = load(tiny(tie_word_embeddings=True), weights=weights)
    before = engine.generate(PROMPT, seeded())
    with pytest.raises((TypeError, ValueError), match=cause):
        engine.update_weights([(NORM, torch.ones(64)), *bad.items()])
    assert_unchanged(engine, before)


def assert_unchanged(engine, before):
    engine.reset_prefix_cache()
    assert engine.generate(PROMPT, seeded()) == before  # This compares the versions too.


def test_what_holds_no_named_tensors_is_refused(engine, model):
    for wrong in None, "model.safetensors", torch.ones(2, 2), model.parameters(), model.state_dict:
        with pytest.raises(TypeError, match="named_parameters"):
            engine.update_weights(wrong)
    engine.update_weights(pairs := model.named_parameters())
    with pytest.raises(ValueError, match="used it up"):
        engine.update_weights(pairs)
    assert engine.stats()["weights_version"] == 1


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_generator_that_raises_changes_nothing(engine, error):
    def pairs():
        yield NORM, torch.ones(64)
        raise error

    before = engine.generate(PROMPT, seeded())
    with pytest.raises(error):
        engine.update_weights(pairs())
    assert_unchanged(engine, before)


@pytest.mark.parametrize("weights", ["exact", "int8"])
def test_a_generator_may_reuse_its_memory(load, tiny, weights):
    def through_a_bucket(pairs):
        bucket = torch.empty(320 * 64)
        for name, tensor in pairs:
            yield name, bucket[: tensor.numel()].view_as(tensor).copy_(tensor)
            bucket.fill_(torch.nan)

    engine, other = load(weights=weights), tiny(seed=1)
    engine.update_weights(through_a_bucket(other.model.named_parameters()))
    expected = load(other, weights=weights).generate(PROMPT, seeded())
    assert engine.generate(PROMPT, seeded()) == replace(expected, weights_version=1)


@pytest.mark.parametrize("weights", ["exact", "fp16"])
def test_the_first_update_that_loses_bits_draws_a_warning(load, tiny, weights):
    checkpoint = tiny(dtype=torch.bfloat16)
    engine, wide = load(checkpoint, weights=weights), load(checkpoint, weights="fp32")
    trained, before = {DOWN: ones_but(1 + 1e-5)}, engine.generate(PROMPT, seeded())
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning):
            engine.update_weights(trained)
        assert_unchanged(engine, before)
        engine.update_weights({DOWN: ones_but(1.5), NORM: torch.rand(64)})  # Norms are always float32.
        wide.update_weights(trained)
    with pytest.warns(UserWarning, match='weights="fp32"') as caught:
        engine.update_weights(trained)
        engine.update_weights(trained)
    assert [warning.filename for warning in caught] == [__file__]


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


def test_a_trainer_may_go_on_while_its_update_waits(engine, tiny):
    gate, other = Gate(), tiny(seed=1).model
    held = deepcopy(other.state_dict())
    running = engine.stream(PROMPT, seeded(logits_processors=[gate]))
    with ThreadPoolExecutor() as pool, gate:
        start_update(engine, pool, held)
        for tensor in held.values():
            tensor.fill_(torch.nan)
    assert joined(running).weights_version == 0
    assert_greedy(other, engine.generate(PROMPT, greedy()))


def test_ctrl_c_withdraws_an_update_that_waits(engine, tiny):
    def interrupt_once_queued():
        while not engine._worker._commands.qsize():
            threading.Event().wait(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    gate, other, before = Gate(), tiny(seed=1).model, engine.generate(PROMPT, seeded())
    running = engine.stream(PROMPT, seeded(logits_processors=[gate]))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    try:
        with gate, pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt_once_queued, daemon=True).start()
            engine.update_weights(other)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert joined(running) == before
    assert_unchanged(engine, before)


def test_a_model_that_is_half_updated_never_answers(engine, tiny, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError

    gate, other = Gate(), tiny(seed=1).model
    running = engine.stream(PROMPT, seeded(logits_processors=[gate]))
    monkeypatch.setattr(Matrix, "write", run_out_of_memory)
    with ThreadPoolExecutor() as pool, gate:
        update = start_update(engine, pool, [(NORM, torch.ones(64)), *other.model.layers.named_parameters("layers")])
        later = engine.submit_choices(PROMPT, [[5]])
    assert joined(running).weights_version == 0
    for future in update, later:
        with pytest.raises(EngineFailedError, match="half-way"):
            future.result()
    with pytest.raises(EngineClosedError):
        engine.generate(PROMPT)
