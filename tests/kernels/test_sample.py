"""The sampler and its noise, on the C++ and reference back ends."""

import math
import random

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from lockstep.kernels.ops.noise import exponential_noise, philox
from lockstep.kernels.ops.sample import MODES, log_probabilities, sample

pytestmark = pytest.mark.usefixtures("kernels")
both_backends = pytest.mark.parametrize("backend", ["cpu", "reference"])
UNLIKELY = 1e-4  # The p-value below which a seeded statistical test fails.
# Seeds and token ids whose uniform at position 0 is tiny, found by search.
RARE = [(87, 87586), (255, 174283), (322, 237869), (1083, 226315), (1244, 221533)]


def draw(logits, backend, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=None, position=0, **options):
    """Unless told otherwise, each row has its number as its seed."""
    rows = len(logits)
    settings = torch.tensor([temperature, top_p, min_p]).repeat(rows, 1)
    counters = torch.empty(rows, 3, dtype=torch.int64)
    counters[:, 0], counters[:, 1], counters[:, 2] = top_k, torch.arange(rows) if seed is None else seed, position
    return sample(logits, settings, counters, backend=backend, **options)


def processed(logits, result, temperature=1.0):
    return log_probabilities(logits, result.summary, temperature, "processed")


def warped(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The log-probabilities that transformers samples from, in float64."""
    from transformers.generation import logits_process as warpers

    scores = warpers.TemperatureLogitsWarper(temperature)(None, logits.double())
    if top_k:
        scores = warpers.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = warpers.TopPLogitsWarper(top_p)(None, scores)
    return warpers.MinPLogitsWarper(min_p)(None, scores).log_softmax(1)


def random_case(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    vocab = rng.choice([1, 2, 7, 16, 17, 33, 100, 257, 1023, 1025, 3001])
    logits = torch.randn(3, vocab) * rng.choice([0.1, 3, 10]) + rng.choice([0, -100, 20])
    logits[1, 1::3] = -torch.inf
    return logits, {
        "temperature": rng.choice([0.3, 0.7, 1.0, 2.5]),
        "top_k": rng.choice([0, 0, 1, 5, 50, vocab - 1, vocab, vocab + 1, 10**12]),
        "top_p": rng.choice([1.0, 1.0, 1e-9, 0.3, 0.9, 0.99]),
        "min_p": rng.choice([0.0, 0.0, 0.001, 0.2, 1.0]),
    }


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # From kat_vectors of Random123, by the generator's authors.
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_its_published_vectors(counter, key, expected):
    seed = torch.tensor(key[1] << 32 | key[0], dtype=torch.uint64).view(torch.int64)
    assert [int(word) for word in philox(tuple(torch.tensor(counter)), seed)] == expected


@pytest.mark.parametrize("varied", range(3))
def test_noise_is_exponential_along_seeds_positions_and_tokens(varied):
    arguments = [torch.tensor([5])] * 3
    arguments[varied] = torch.arange(20000)
    assert stats.kstest(exponential_noise(*arguments), "expon").pvalue > UNLIKELY


@both_backends
def test_filters_and_log_probabilities_are_those_of_transformers(backend):
    for seed in range(150):
        logits, settings = random_case(seed)
        result, temperature = draw(logits, backend, **settings), settings["temperature"]
        expected = warped(logits), warped(logits, temperature), warped(logits, **settings)
        for column, mode in enumerate(MODES):
            actual = log_probabilities(logits, result.summary, temperature, mode)
            assert_close(actual, expected[column].float(), msg=f"seed {seed}, {mode}")
            assert torch.equal(actual.gather(1, result.tokens[:, None])[:, 0], result.logprobs[:, column])
        assert result.logprobs.isfinite().all()


@both_backends
def test_the_token_is_the_argmax_of_probability_over_noise(backend):
    for seed in range(100):
        logits, settings = random_case(seed)
        seeds, first = torch.randint(-(2**63), 2**63 - 1, (3,)), seed % 3 * 1001
        keyed = exponential_noise(seeds[:, None], torch.tensor(seed), torch.arange(logits.shape[1]) + first)
        given, probabilities = torch.empty_like(logits).exponential_(), warped(logits, **settings).exp()
        for noise, options in [(keyed, {"first_token": first}), (given, {"q": given})]:
            result = draw(logits, backend, seed=seeds, position=seed, **settings, **options)
            assert torch.equal(result.tokens, (probabilities / noise).argmax(1)), seed


@both_backends
@pytest.mark.parametrize(
    ("varied", "settings"),
    [
        ("seed", {}),
        ("position", {"temperature": 0.6}),
        ("seed", {"top_k": 9, "temperature": 1.5}),
        ("position", {"top_p": 0.8}),
        ("seed", {"min_p": 0.1}),
        ("position", {"temperature": 2.0, "top_k": 15, "top_p": 0.9, "min_p": 0.2}),
    ],
)
def test_draws_follow_the_exact_distribution(backend, varied, settings):
    torch.manual_seed(0)
    logits, rows = torch.randn(1, 21), 10000
    tokens = draw(logits.expand(rows, -1), backend, **{"seed": 3, varied: torch.arange(rows)}, **settings).tokens
    counts, expected = tokens.bincount(minlength=21), warped(logits, **settings)[0].exp() * rows
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > UNLIKELY


def test_the_far_tail_is_drawn_at_its_true_rate():
    """Tokens 18 to 20 nats down, 262,143 of them, win one draw in 600: too few to count in a quick test.

    But a draw takes the least q / p, so given the tail's noise, its chance of beating the likely token is
    exp(-least q / p) exactly. That least value is exponential at the tail's rate, which every row measures. It
    comes from uniforms near 2^-18, and the next test goes on to those below 2^-24.
    """
    vocab, rows = 262144, 600
    logits = torch.linspace(-18, -20, vocab)[None]
    weights = logits[0].double().exp()
    winners = torch.cat([draw(logits, "cpu", seed=seed).tokens for seed in range(rows)])
    least = exponential_noise(torch.arange(rows), torch.tensor(0), winners) / weights[winners]
    assert stats.kstest(least * weights.sum(), "expon").pvalue > UNLIKELY
    shares = weights.view(4, -1).sum(1) / weights.sum()
    assert stats.chisquare((winners * 4 // vocab).bincount(), shares * rows).pvalue > UNLIKELY


@both_backends
def test_tokens_18_to_20_nats_down_win_exactly_when_their_uniform_says_so(backend):
    """Each row has such a uniform, below 2^-24. With 24 bits it would be 0 or too large, and the test would fail."""
    for seed, token in RARE:
        zero = torch.tensor(0)
        words = [philox((torch.tensor(id), zero, zero, zero), torch.tensor(seed)) for id in (token - 1, token)]
        likely, rare = (-math.log1p(-(int(high) << 32 | int(low)) / 2**64) for high, low, _, _ in words)
        depth = math.log(likely / rare)  # The rare token wins if it lies less than this far down.
        assert 18 < depth < 20
        assert rare < 2**-24
        logits = torch.tensor([[0, -depth + 1e-4], [0, -depth - 1e-4]])
        assert draw(logits, backend, seed=seed, first_token=token - 1).tokens.tolist() == [1, 0]


@both_backends
@pytest.mark.parametrize("temperature", [0.0, 1e-3, 1e-7, 1e-40])
def test_cold_rows_are_greedy_with_finite_log_probabilities(backend, temperature):
    logits = torch.randperm(300).float().view(4, 75)
    result = draw(logits, backend, temperature, top_p=0.9)
    assert torch.equal(result.tokens, logits.argmax(1))
    assert result.logprobs.isfinite().all()
    assert_close(result.logprobs[:, 0], logits.log_softmax(1).amax(1))


@both_backends
def test_ties_stay_together(backend):
    logits = torch.tensor([[-9.0, 2, 0, 2, -0.0, 2, -9, 0]]).repeat(200, 1)
    assert draw(logits, backend, 0.0).tokens.unique().tolist() == [1]
    for settings in ({"top_k": 1}, {"top_k": 2}, {"top_p": 1e-9}, {"min_p": 1.0}):
        assert draw(logits, backend, **settings).tokens.unique().tolist() == [1, 3, 5]
    assert draw(logits, backend, top_k=4).tokens.unique().tolist() == [1, 2, 3, 4, 5, 7]
    flat = torch.zeros(1, 5000)
    assert_close(processed(flat, draw(flat, backend, top_k=3, top_p=0.1)), flat - math.log(5000))


@both_backends
@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {}, {"top_k": 3, "top_p": 0.5, "min_p": 0.1}])
def test_invalid_rows_give_token_0_and_nan_and_leave_the_others_alone(backend, settings):
    logits = torch.randn(5, 37)
    clean = draw(logits, backend, **settings)
    logits[0, 36], logits[1, 20], logits[3] = torch.nan, torch.inf, -torch.inf
    result = draw(logits, backend, **settings)
    assert result.tokens[[0, 1, 3]].tolist() == [0, 0, 0]
    assert all(tensor[[0, 1, 3]].isnan().all() for tensor in result[1:])
    assert all(torch.equal(new[[2, 4]], old[[2, 4]]) for new, old in zip(result, clean, strict=True))


@both_backends
def test_extreme_logits(backend):
    largest = torch.finfo(torch.float32).max
    logits = torch.tensor([[-largest, largest, 0], [-torch.inf, -largest, -torch.inf], [-1e30, 1e-45, -1e30]])
    for settings in ({}, {"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.5}):
        result = draw(logits, backend, **settings)
        assert result.tokens.tolist() == [1, 1, 1]
        assert not result.logprobs.any()


def test_no_setting_gives_a_token_out_of_range():
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, -1, 0, 1e-45, 0.5, 1, 2, 3e38])
    settings = torch.cartesian_prod(odd, odd, odd)
    torch.manual_seed(0)
    counters = torch.randint(-3, 40, (len(settings), 3))
    tokens = sample(torch.randn(len(settings), 35), settings, counters, backend="cpu").tokens
    assert ((tokens >= 0) & (tokens < 35)).all()


@both_backends
@pytest.mark.parametrize(("rows", "vocab"), [(0, 5), (2, 1), (1, 262144)])
def test_the_smallest_and_largest_sizes(backend, rows, vocab):
    torch.manual_seed(0)
    logits, settings = torch.randn(rows, vocab) * 4, {"temperature": 0.8, "top_k": 1000, "top_p": 0.9}
    logits[:, -1] = 19
    result = draw(logits, backend, **settings)
    assert [tensor.shape for tensor in result] == [(rows,), (rows, 3), (rows, 5)]
    assert_close(processed(logits, result, 0.8), warped(logits, **settings).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_row_follows_its_own_settings_with_the_same_bits_as_alone(dtype, threads):
    torch.manual_seed(0)
    logits, settings = (torch.randn(24, 1500) * 3).to(dtype), torch.rand(24, 3) * torch.tensor([2, 1.5, 0.1])
    settings[::5, 0] = 0
    counters = torch.randint(0, 60, (24, 3))
    with threads(3):
        together = sample(logits, settings, counters, backend="cpu")
    alone = [sample(logits[[row]].float(), settings[[row]], counters[[row]], backend="cpu") for row in range(24)]
    assert all(map(torch.equal, together, map(torch.cat, zip(*alone, strict=True))))
    expected = sample(logits, settings, counters, backend="reference")
    assert torch.equal(together.tokens, expected.tokens)
    assert_close(together.logprobs, expected.logprobs)


@pytest.mark.parametrize(("vocab", "team", "rows"), [(8193, 3, 1), (40_001, 3, 1), (49_152, 32, 2)])
def test_a_long_row_shared_by_threads_has_the_bits_that_it_has_in_a_batch(vocab, team, rows, threads):
    torch.manual_seed(0)
    logits, settings = torch.randn(16, vocab) * 3, torch.rand(16, 3) * torch.tensor([2, 1.5, 0.1])
    logits[::2, 1000:-1] = -torch.inf
    logits[::3, [5, -1]] = 20  # A tie between the first segment and the last.
    logits[1, -1] = torch.nan
    settings[::5, 0], settings[::4, 1:] = 0, torch.tensor([1.0, 0.0])
    counters = torch.randint(0, 60, (16, 3))
    counters[:, 0] = torch.tensor([0, 1, 50, 700]).repeat(4)
    together = sample(logits, settings, counters, backend="cpu")
    with threads(team):
        parts = zip(logits.split(rows), settings.split(rows), counters.split(rows), strict=True)
        alone = [sample(*part, backend="cpu") for part in parts]
    assert_close(tuple(together), tuple(map(torch.cat, zip(*alone, strict=True))), atol=0, rtol=0, equal_nan=True)
    expected = sample(logits, settings, counters, backend="reference")
    assert torch.equal(together.tokens, expected.tokens)
    assert_close(together.logprobs, expected.logprobs, equal_nan=True)
