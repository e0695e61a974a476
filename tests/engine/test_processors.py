"""Masks, biases and penalties, against a naive chain of PyTorch calls that looks at the whole history afresh."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from lockstep import SamplingParams
from lockstep.engine.runner import rows
from lockstep.engine.tokens.processors import Editor
from lockstep.engine.tokens.sampler import largest
from lockstep.kernels.ops.resample import Edits
from lockstep.kernels.ops.sample import MODES
from tests.engine.support import PROMPT, assert_idle, seeded
from tests.extras import needs

STOPS = [5, 8]
SETTINGS = {
    "logit_bias": {5: 7.1, 6: 6.5, 33: -3.3, 9: -math.inf},
    "repetition_penalty": 1.3,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.1,
    "no_repeat_ngram_size": 3,
    "min_tokens": 4,
}


def naive(params, prompt_length, tokens, scores):
    scores, size = scores[0].clone(), params.no_repeat_ngram_size
    for start in range(len(tokens) - size + 1) if size else ():
        if tokens[start : start + size - 1] == tokens[len(tokens) - size + 1 :]:
            scores[tokens[start + size - 1]] = -torch.inf
    if len(tokens) < prompt_length + params.min_tokens:
        scores[STOPS] = -torch.inf
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    seen, penalty = list(set(tokens)), params.repetition_penalty
    scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    for token, count in Counter(tokens[prompt_length:]).items():
        scores[token] += -params.presence_penalty - params.frequency_penalty * count
    return scores[None]


@pytest.mark.parametrize("size", [1, 2, 3, 12])
def test_histories_that_grow_and_that_are_swapped_for_others(size):
    rng, scores = random.Random(size), torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    params = SamplingParams(**SETTINGS | {"no_repeat_ngram_size": size})
    editor, tokens, forbade = Editor(params, 3, frozenset(STOPS), None, 40), [1, 2, 1], 0
    for _ in range(300):
        edits = Edits.of([editor.edits_after(tokens)], 40, scores.device)
        result = edits.change(edits.mask(scores))
        assert torch.equal(result, naive(params, 3, tokens, scores))
        forbade += bool(result[0, 1].isinf())
        if rng.random() < 0.2:
            tokens = tokens[: max(3, len(tokens) - rng.randint(0, 8))]
        tokens += rng.choices([1, rng.randrange(40)], [9, 1], k=rng.randint(0, 3))
    assert forbade > 10


@pytest.mark.parametrize("options", [{}, {"threads": 3, "draft": "ngram"}, {"backend": "reference"}], ids=str)
def test_a_batch_has_the_bits_of_the_naive_chain(load, options):
    def as_processor(params):
        def process(ids, scores):
            return naive(params, len(PROMPT), ids[0].tolist(), scores)

        return replace(params, logits_processors=[process], **{name: getattr(seeded(), name) for name in SETTINGS})

    rng, filters = random.Random(0), {"top_k": 20, "top_p": 0.8, "min_p": 0.02, "top_logprobs": 2}
    chosen = [{name: value} for name, value in SETTINGS.items()] + [SETTINGS, {}]
    batch = [
        seeded(12, seed=rng.getrandbits(64), temperature=rng.choice([0, 0.7, 1, 2]), logprobs_mode=mode, **fields)
        for mode in MODES
        for own in chosen
        for fields in (own | {"stop_token_ids": STOPS}, own | dict(rng.sample(list(filters.items()), 2)))
        if "stop_token_ids" in fields or "min_tokens" not in own
    ]
    engine, prompts = load(max_batch=64, enable_prefix_caching=False, **options), [PROMPT] * len(batch)
    assert engine.generate_batch(prompts, batch) == engine.generate_batch(prompts, list(map(as_processor, batch)))


def test_a_pass_draws_its_rows_in_one_call_and_keeps_the_raw_logits(load, monkeypatch):
    sizes, resample = [], rows.resample
    monkeypatch.setattr(
        rows, "resample", lambda *given, **named: sizes.append(len(given[2])) or resample(*given, **named)
    )
    engine, batch = load(enable_prefix_caching=False), [seeded(3, return_logits=True)]
    batch += [seeded(3, return_logits=True, **SETTINGS | {"min_tokens": 0})] * 4
    plain, *edited = engine.generate_batch([PROMPT] * 5, batch)
    assert sizes == [4, 4, 4]
    assert all(torch.equal(out.logits[0], plain.logits[0]) for out in edited)


@needs("constrained")
def test_a_row_that_is_left_no_token_ends_only_its_own_request(engine):
    good = seeded(regex="[a-z ]+", repetition_penalty=1.2)
    bad = seeded(logit_bias=dict.fromkeys(range(1, 320), -torch.inf), no_repeat_ngram_size=1)
    first, failed, last = engine.generate_batch([PROMPT] * 3, [good, bad, good])
    assert first == last == engine.generate(PROMPT, good)
    assert failed.token_ids == [0] and "left no token" in str(failed.error)


def test_a_failed_draw_ends_only_the_requests_in_it(engine, monkeypatch):
    monkeypatch.setattr(rows, "resample", lambda *_, **__: 1 / 0)
    plain, edited = engine.generate_batch([PROMPT] * 2, [seeded(), seeded(repetition_penalty=1.2)])
    assert plain == engine.generate(PROMPT, seeded()) and isinstance(edited.error, ZeroDivisionError)
    assert_idle(engine)


@pytest.mark.parametrize("seed", range(20))
def test_equal_scores_are_ranked_by_their_ids(seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(2 ** (seed % 10 + 1), (200,), generator=generator).float().log()
    ranked = sorted(range(200), key=lambda token: (-scores[token].item(), token))
    for count in 1, 2, 7, 199, 200:
        assert largest(scores, count).tolist() == ranked[:count]
