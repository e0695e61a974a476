import dataclasses
import math
from collections import Counter

import numpy
import pytest
import torch
import transformers
from scipy.stats import chisquare

from lockstep import SamplingParams
from tests.checkpoints import EOS_ID
from tests.engine.support import PROMPT, assert_greedy, assert_near, greedy, logits_of, pick, seeded


def counted_penalty(presence, frequency):
    def process(ids, scores):
        counts = torch.bincount(ids[0, len(PROMPT) :], minlength=scores.shape[1])
        return scores - presence * (counts > 0) - frequency * counts

    return process


BIAS = {5: 7.0, 6: 6.5, 40: -3.0}
_biased = transformers.SequenceBiasLogitsProcessor([[[token], bias] for token, bias in BIAS.items()])
SETTINGS = {
    "temperature": ({"temperature": 0.6}, [transformers.TemperatureLogitsWarper(0.6)]),
    "top_k": ({"top_k": 7}, [transformers.TopKLogitsWarper(7)]),
    "top_p": ({"top_p": 0.6}, [transformers.TopPLogitsWarper(0.6)]),
    "min_p": ({"min_p": 0.1}, [transformers.MinPLogitsWarper(0.1)]),
    "logit_bias": ({"logit_bias": BIAS}, [_biased]),
    "a ban": ({"logit_bias": {9: -math.inf}}, [transformers.SuppressTokensLogitsProcessor([9])]),
    "repetition": ({"repetition_penalty": 1.7}, [transformers.RepetitionPenaltyLogitsProcessor(1.7)]),
    "presence and frequency": (
        {"logit_bias": BIAS, "presence_penalty": 0.7, "frequency_penalty": 0.2},
        [_biased, counted_penalty(0.7, 0.2)],
    ),
    **{
        f"no repeated {size}-gram": (
            {"logit_bias": BIAS, "no_repeat_ngram_size": size},
            [_biased, transformers.NoRepeatNGramLogitsProcessor(size)],
        )
        for size in (1, 2, 3, 9)
    },
    "min_tokens": (
        {"min_tokens": 5, "ignore_eos": False, "stop_token_ids": [8]},
        [transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, [EOS_ID, 8])],
    ),
    "transformers' own": (
        {"logits_processors": transformers.LogitsProcessorList([transformers.TypicalLogitsWarper(0.5)])},
        [transformers.TypicalLogitsWarper(0.5)],
    ),
    "together": (
        {"logit_bias": BIAS, "repetition_penalty": 1.3, "temperature": 1.8, "top_k": 30, "top_p": 0.8, "min_p": 0.05},
        [
            _biased,
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(1.8),
            transformers.TopKLogitsWarper(30),
            transformers.TopPLogitsWarper(0.8),
            transformers.MinPLogitsWarper(0.05),
        ],
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_scores_and_logprobs_in_every_mode(engine, model, name):
    fields, processors = SETTINGS[name]
    out = engine.generate(PROMPT, seeded(14, return_scores=True, return_logits=True, **fields))
    logits = logits_of(model, PROMPT, out.token_ids)
    scores = logits.clone()
    for step in range(len(scores)):
        for processor in processors:
            scores[step] = processor(torch.tensor([PROMPT + out.token_ids[:step]]), scores[step, None])
    assert_near(out.logits, logits)
    assert_near(out.scores, scores)

    sources = {"raw": logits, "tempered": logits / fields.get("temperature", 1), "processed": scores}
    for mode, source in sources.items():
        plain = engine.generate(PROMPT, seeded(14, logprobs_mode=mode, **fields))
        detailed = engine.generate(PROMPT, seeded(14, logprobs_mode=mode, top_logprobs=2, **fields))
        assert plain.token_ids == detailed.token_ids == out.token_ids
        assert plain.logprobs == detailed.logprobs
        assert_near(plain.logprobs, pick(source.log_softmax(1), out.token_ids))
        best = source.log_softmax(1).topk(2)
        assert [top[0][0] for top in detailed.top_logprobs] == best.indices[:, 0].tolist()
        assert_near([[logprob for _, logprob in top] for top in detailed.top_logprobs], best.values)


@pytest.mark.parametrize("fields", [{}, {"repetition_penalty": 1.5}], ids=["in the step", "after processors"])
def test_samples_follow_the_scores(load, fields):
    engine, params = load(max_batch=64), seeded(1, temperature=1.4, top_k=12, **fields)
    probabilities = (
        engine.generate(PROMPT, dataclasses.replace(params, return_scores=True)).scores[0].double().softmax(0)
    )
    counts = Counter(out.token_ids[0] for out in engine.generate_batch([PROMPT], params, n=600))
    kept = probabilities.nonzero()[:, 0].tolist()
    assert chisquare([counts[token] for token in kept], 600 * probabilities[kept]).pvalue > 1e-3


@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
@pytest.mark.parametrize(
    "fields",
    [
        *({"temperature": temperature} for temperature in (0, 1e-3, 1e-7, 1e-40)),
        *({"top_p": top_p} for top_p in (1e-9, 1e-300)),
        {"min_p": 1},
        {"top_k": 1, "temperature": 1e3},
    ],
    ids=str,
)
def test_extremes_are_greedy(engine, fields, mode):
    out = engine.generate(PROMPT, seeded(logprobs_mode=mode, **fields))
    assert out.token_ids == engine.generate(PROMPT, greedy()).token_ids
    assert all(map(math.isfinite, out.logprobs))


def test_top_k_at_and_beyond_the_vocabulary(load, tiny):
    checkpoint = tiny(vocab_size=32, bos_token_id=None, eos_token_id=None, tokenizer=False)
    ks = [31, 32, 33, 10**12, None, -1, 0, 0.0]
    params = [seeded(top_k=k, return_scores=True) for k in ks]
    cut, *uncut, best = load(checkpoint).generate_batch([[1, 2]] * 9, [*params, greedy()])
    assert cut.scores.isinf().sum(1).tolist() == [1] * 8
    assert all(out == uncut[0] and out.scores.isfinite().all() for out in uncut)
    assert_greedy(checkpoint.model, best)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("max_tokens", value) for value in (-1, 2.5, True)),
        ("min_tokens", 129),
        *(("temperature", value) for value in (-0.1, math.nan, math.inf, "1", 10**400)),
        *(("top_k", value) for value in (-2, 1.5)),
        *(("top_p", value) for value in (0, 1.1)),
        ("min_p", 2),
        *(("seed", value) for value in (2**64, 0.5)),
        ("timeout", -1),
        ("truncate_prompt_tokens", 0),
        *(("stop", value) for value in ("", ["a", ""], [1], ["a"] * 257, "a" * 1025)),
        *(("stop_token_ids", value) for value in (5, [-1], "a")),
        *(("stop_sequences", value) for value in ([[]], [1, 2])),
        ("ignore_eos", "no"),
        ("repetition_penalty", 0),
        ("presence_penalty", math.nan),
        *(("logit_bias", value) for value in ([1], {"1": 1}, {1: math.inf}, {1: math.nan})),
        ("no_repeat_ngram_size", -1),
        *(("dola_layers", value) for value in ("middle", [-1], 3)),
        *(("json_schema", value) for value in ("{", "[]", {"enum": {1}}, nested(70), "[" * 100_000)),
        *(("regex", value) for value in (1, "a" * 300_000)),
        *(("logits_processors", value) for value in (len, [1])),
        ("top_logprobs", -1),
        ("logprobs_mode", "scaled"),
        ("best_of", 2),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stop_token_ids", [320]),
        ("stop_sequences", [[1, 320]]),
        ("logit_bias", {320: 1}),
        ("top_logprobs", 321),
        ("dola_layers", [2]),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused_before_any_compute(engine, name, value):
    with pytest.raises(ValueError, match=name):
        engine.generate_batch([PROMPT, PROMPT], [greedy(), greedy(**{name: value})])
    assert engine.stats()["prefill_tokens"] == 0


@pytest.mark.parametrize("form", [numpy.array, torch.tensor])
def test_settings_may_be_arrays_and_their_items(form):
    fields = {"max_tokens": 3, "temperature": 0.5, "top_p": 0.5, "seed": 7, "ignore_eos": True, "stop_token_ids": [1]}
    params = SamplingParams(**{name: form(value) for name, value in fields.items()})
    assert repr(params) == repr(SamplingParams(**fields))
    for name, value in [("max_tokens", 2.5), ("max_tokens", True), ("seed", [1, 2]), ("ignore_eos", 1)]:
        with pytest.raises(TypeError, match=name):
            SamplingParams(**{name: form(value)})


def test_settings_are_frozen_copies():
    ids, bias = [1], {2: 1.0}
    params = SamplingParams(stop_token_ids=ids, logit_bias=bias, top_k=numpy.int64(3), temperature=numpy.float32(0.5))
    ids.clear()
    bias.clear()
    assert params in {SamplingParams(stop_token_ids=(1,), logit_bias={2: 1}, top_k=3, temperature=0.5)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.seed = 1
