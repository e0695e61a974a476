"""The processors that keep a summary of the history, against a fresh look at all of it."""

import random
from collections import Counter

import pytest
import torch

from lockstep import SamplingParams
from lockstep.engine.tokens import processors
from lockstep.engine.tokens.sampler import largest

PROMPT_LENGTH = 3


def naive(tokens, scores, size):
    scores, counts = scores[0].clone(), Counter(tokens[PROMPT_LENGTH:])
    for start in range(len(tokens) - size + 1):
        if tokens[start : start + size - 1] == tokens[len(tokens) - size + 1 :]:
            scores[tokens[start + size - 1]] = -torch.inf
    for token in set(tokens):
        scores[token] = scores[token] * 1.5 if scores[token] < 0 else scores[token] / 1.5
        scores[token] += -0.25 - 0.1 * counts[token] if counts[token] else 0
    return scores[None]


@pytest.mark.parametrize("size", [1, 2, 3, 12])
def test_histories_that_grow_and_that_are_swapped_for_others(size):
    rng, scores = random.Random(size), torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    params = SamplingParams(
        repetition_penalty=1.5, presence_penalty=0.25, frequency_penalty=0.1, no_repeat_ngram_size=size
    )
    chain = processors.masks(params, PROMPT_LENGTH, frozenset()) + processors.adjustments(params, PROMPT_LENGTH)
    tokens, forbade = [1, 2, 1], 0
    for _ in range(300):
        result = processors.apply(chain, tokens, scores)
        assert torch.equal(result, naive(tokens, scores, size))
        forbade += bool(result.isinf().any())
        if rng.random() < 0.2:
            tokens = tokens[: max(PROMPT_LENGTH, len(tokens) - rng.randint(0, 8))]
        tokens += rng.choices([1, rng.randrange(40)], [9, 1], k=rng.randint(0, 3))
    assert forbade > 10


@pytest.mark.parametrize("seed", range(20))
def test_equal_scores_are_ranked_by_their_ids(seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(2 ** (seed % 10 + 1), (200,), generator=generator).float().log()
    ranked = sorted(range(200), key=lambda token: (-scores[token].item(), token))
    for count in 1, 2, 7, 199, 200:
        assert largest(scores, count).tolist() == ranked[:count]
