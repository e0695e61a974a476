from dataclasses import dataclass, replace

import pytest
import torch

from lockstep import BeamSearch, Candidate, SamplingParams, SamplingStrategy
from tests.checkpoints import EOS_ID
from tests.engine.support import PROMPT, assert_idle, assert_near, greedy, logits_of, random_ids, seeded, watch_passes


def assert_beams_as_transformers(engine, model, prompt, params, beams, length_penalty, eos):
    ids = torch.tensor([prompt])
    expected = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, num_beams=beams, num_return_sequences=beams,
        max_new_tokens=params.max_tokens, min_new_tokens=params.min_tokens, length_penalty=length_penalty,
        no_repeat_ngram_size=params.no_repeat_ngram_size, repetition_penalty=params.repetition_penalty,
        eos_token_id=eos, pad_token_id=eos[0], return_dict_in_generate=True, output_scores=True,
    )  # fmt: skip
    lengths = (expected.beam_indices >= 0).sum(1).tolist()
    sequences = [row[len(prompt) :][:length] for row, length in zip(expected.sequences.tolist(), lengths, strict=True)]
    outs = engine.beam_search(prompt, params, beams, length_penalty=length_penalty)
    assert [out.token_ids for out in outs] == sequences
    assert_near([out.score for out in outs], expected.sequences_scores, 1e-3)
    assert [out.finish_reason for out in outs] == ["stop" if tokens[-1] in eos else "length" for tokens in sequences]
    return outs


@pytest.mark.parametrize("length_penalty", [1.0, 2.0, 0.0, -0.5])
@pytest.mark.parametrize(
    "fields", [{}, {"min_tokens": 4}, {"no_repeat_ngram_size": 1}, {"repetition_penalty": 1.5}], ids=str
)
def test_beams_as_transformers(load, model, fields, length_penalty):
    engine, stops = load(prefill_chunk=16), list(range(0, 290, 9))  # So many that beams end at different steps.
    params = SamplingParams(max_tokens=8, stop_token_ids=stops, **fields)
    for prompt, beams in [(random_ids(2, 1), 3), (random_ids(40, 2), 5)]:
        assert_beams_as_transformers(engine, model, prompt, params, beams, length_penalty, [EOS_ID, *stops])


@pytest.mark.hub
def test_beams_of_gpt2(gpt2, gpt2_model):
    params = SamplingParams(max_tokens=8, min_tokens=2, no_repeat_ngram_size=2, stop_token_ids=[13])
    assert_beams_as_transformers(gpt2, gpt2_model, gpt2.encode("The sea is"), params, 4, 1.0, [50256, 13])


@pytest.mark.parametrize("length", [2, 40])
def test_beam_scores_and_cost(load, length):
    engine, prompt = load(enable_prefix_caching=False), random_ids(length)
    passes = watch_passes(engine)
    outs = engine.beam_search(prompt, greedy(return_logits=True), beams=3, max_tokens=20, length_penalty=2)
    assert [size.tokens for size in passes] == [length] + [3] * 19
    for out in outs:
        assert engine.score(prompt, out.token_ids).logprobs == out.logprobs
        assert out.score == pytest.approx(sum(out.logprobs) / 20**2, rel=1e-5)
        assert out.logits.shape == (20, 320)
    assert engine.generate(prompt, greedy(20), strategy=BeamSearch(3, 2)).token_ids == outs[0].token_ids


def test_beams_beside_other_requests(load):
    engine, alone = load(max_batch=5, prefill_chunk=3), load().beam_search(PROMPT, seeded(20))
    streams = [engine.stream(random_ids(20, seed), seeded(30)) for seed in range(3)]
    assert engine.beam_search(PROMPT, seeded(20)) == alone
    assert [list(stream)[-1].finish_reason for stream in streams] == ["length"] * 3


def test_one_beam_is_greedy(engine):
    [out] = engine.beam_search(PROMPT, greedy(), beams=1)
    assert out.token_ids == engine.generate(PROMPT, greedy()).token_ids


def test_beams_end_at_stop_strings(engine):
    outs = engine.beam_search(PROMPT, greedy(stop="ab", logit_bias={64: 20, 65: 20}), length_penalty=3)
    assert outs[0].finish_reason == "stop"
    assert outs[0].text + "ab" == engine.decode(outs[0].token_ids)


def test_sampling_as_a_strategy(engine):
    params = seeded(20, temperature=0.8, top_p=0.9, repetition_penalty=1.2, top_logprobs=2, stop="e")
    out = engine.generate(PROMPT, params, strategy=SamplingStrategy())
    assert replace(out, score=None) == engine.generate(PROMPT, params)


@dataclass
class Custom:
    advance: object
    width: int = 1


def test_a_users_strategy(engine, model):
    runner_up = Custom(lambda step: [step.extend(0, step.logits[0].topk(2).indices[1])])
    out = engine.generate(PROMPT, greedy(), strategy=runner_up)
    assert out.token_ids == logits_of(model, PROMPT, out.token_ids).topk(2).indices[:, 1].tolist()
    assert out.score == pytest.approx(engine.score(PROMPT, out.token_ids).total)


def test_a_strategy_that_multiplies_reorders_and_backtracks(engine):
    history = []

    def advance(step):
        history.append(step.running)
        if len(history) == 5:
            return history[2]
        grown = [step.sample(row) for row in range(len(step.running))][::-1]
        return [*grown, step.extend(0, len(history))][-3:]

    out = engine.generate(PROMPT, seeded(), strategy=Custom(advance, width=3))
    assert len(out.token_ids) == 8
    assert engine.score(PROMPT, out.token_ids).logprobs == out.logprobs


@pytest.mark.parametrize(
    ("advance", "cause"),
    [
        (lambda step: [], "at least one"),
        (lambda step: [5], "Candidate"),
        (lambda step: [Candidate((999,))], "extend"),
        (lambda step: [step.extend(0, 320)], "token"),
        (lambda step: [step.sample(1)], "row"),
        (lambda step: [step.sample(0)] * 2, "width"),
        (lambda step: [replace(step.sample(0), finish_reason=None)], "limit"),
    ],
)
def test_a_faulty_strategy_fails_alone(engine, advance, cause):
    mate = engine.stream(PROMPT, seeded(30))
    with pytest.raises((TypeError, ValueError), match=cause):
        engine.generate(PROMPT, greedy(3), strategy=Custom(advance))
    assert list(mate)[-1].completion == engine.generate(PROMPT, seeded(30))
    assert_idle(engine)


def test_bad_arguments(engine):
    for options, cause in [({"beams": 9}, "max_batch"), ({"beams": 0}, "beams"), ({"max_tokens": -1}, "max_tokens")]:
        with pytest.raises(ValueError, match=cause):
            engine.beam_search(PROMPT, **options)
    with pytest.raises(TypeError, match="strategy"):
        engine.generate(PROMPT, strategy="beam")
