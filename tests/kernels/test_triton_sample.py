"""The Triton sampler against the reference: on the GPU if there is one, otherwise interpreted."""

import pytest
import torch

from lockstep.kernels.ops.noise import exponential_noise
from lockstep.kernels.ops.sample import CUTOFF, MODES, Draw, log_probabilities, sample

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED

INF, NAN = torch.inf, torch.nan
# Temperature, top-k, top-p and min-p.
GREEDY, PLAIN = (0, 3, 0.5, 0.5), (0.7, 0, 1, 0)
TOP_K, TOP_P, MIN_P, ALL = (1.3, 40, 1, 0), (0.8, 0, 0.9, 0), (1.5, 0, 1, 0.05), (1.1, 50, 0.8, 0.01)


@pytest.fixture
def device():
    return "cpu" if INTERPRETED else "cuda"


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[-1]))


def check(device, logits, filters, q=None, first_token=0, seed=-(2**40) - 7, position=2**31 + 5):
    """Row i of `logits`, or its only row, is drawn with `filters[i]`."""
    logits = logits.expand(len(filters), -1)
    settings = torch.tensor([(t, p, m) for t, _, p, m in filters], dtype=torch.float32).reshape(-1, 3)
    counters = [(k, seed + row, position) for row, (_, k, _, _) in enumerate(filters)]
    counters = torch.tensor(counters, dtype=torch.int64).reshape(-1, 3)
    expected = sample(logits, settings, counters, q, first_token, backend="reference")
    inputs = (None if tensor is None else tensor.to(device) for tensor in (logits, settings, counters, q))
    actual = Draw(*(tensor.cpu() for tensor in sample(*inputs, first_token, backend="triton")))

    torch.testing.assert_close(actual.tokens, expected.tokens)
    close = {"atol": 3e-6, "rtol": 1e-6, "equal_nan": True}
    torch.testing.assert_close(actual.logprobs, expected.logprobs, **close)
    torch.testing.assert_close(actual.summary[:, :CUTOFF], expected.summary[:, :CUTOFF], **close)
    assert torch.equal(actual.summary[:, CUTOFF].isnan(), expected.summary[:, CUTOFF].isnan())
    kept, expected_kept = (logits >= draw.summary[:, CUTOFF, None] for draw in (actual, expected))
    assert torch.equal(kept & (logits > -INF), expected_kept & (logits > -INF))
    for row, (temperature, *_) in enumerate(filters):
        logit = logits[row, actual.tokens[row]].float().reshape(1, 1)
        scored = [log_probabilities(logit, actual.summary[row, None], temperature, mode) for mode in MODES]
        torch.testing.assert_close(torch.cat(scored)[:, 0], actual.logprobs[row], atol=0, rtol=0, equal_nan=True)
    return actual


@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [(1, torch.float32), (321, torch.float16), (1025, torch.bfloat16), (2500, torch.float32)],
)
def test_each_row_follows_its_own_settings(device, vocab, dtype):
    check(device, (3 * randn(6, vocab)).to(dtype), [GREEDY, PLAIN, TOP_K, TOP_P, MIN_P, ALL], first_token=77)


def test_the_largest_vocabulary(device):
    logits = 4 * randn(3, 262_144)
    logits[0, -1] = 40
    assert check(device, logits, [PLAIN, TOP_P, ALL]).tokens[0] == 262_143


@pytest.mark.parametrize("vocab", [33, 1100])
def test_ties_are_kept_and_greedy_takes_the_first(device, vocab):
    logits = randn(4, vocab).round().clamp(max=1)
    logits[3] = torch.where(logits[3] > 0, 0.0, -0.0)
    check(device, logits, [GREEDY, (1, 2, 1, 0), (1, 0, 0.7, 0), (1, 1, 0.1, 1)])


@pytest.mark.parametrize("vocab", [32, 1030])
def test_extreme_settings(device, vocab):
    filters = [(1, vocab - 1, 1, 0), (1, vocab, 1, 0), (1, 10**12, 1, 1), (1, 0, 1e-9, 0), (1e-40, 5, 0.9, 0)]
    check(device, randn(1, vocab), filters)


@pytest.mark.parametrize("vocab", [100, 1500])
def test_masked_logits_are_never_drawn(device, vocab):
    logits = randn(4, vocab)
    logits[:3, :-7] = -INF
    logits[3, ::2] = torch.finfo(torch.float32).min
    assert (check(device, logits, [PLAIN, TOP_P, ALL, TOP_K]).tokens[:3] >= vocab - 7).all()


def test_thresholds_that_narrowing_cannot_isolate(device):
    logits = randn(3, 1300)
    logits[0] *= 1000
    logits[1:] = 5 + logits[1:] * 1e-4
    logits[1:, 9] = -20
    check(device, logits, [(500, 900, 0.9, 0), (1, 0, 0.5, 0), (1, 700, 1, 0)])


@pytest.mark.parametrize("vocab", [5, 1200])
def test_invalid_rows_leave_the_others_alone(device, vocab):
    logits = randn(5, vocab)
    logits[0, -1], logits[1, 2], logits[2], logits[3] = NAN, INF, -INF, NAN
    draw = check(device, logits, [ALL, PLAIN, TOP_P, GREEDY, PLAIN])
    assert draw.logprobs.isnan().all(dim=1).tolist() == [True, True, True, True, False]


def test_explicit_noise(device):
    logits, q = randn(3, 1111), randn(1111, 3).T.abs()
    logits[:, 4], q[:, 4] = -INF, 0
    q[0, 1100] = 1e-30
    assert check(device, logits, [PLAIN, TOP_K, GREEDY], q).tokens[0] == 1100


def test_the_far_tail_is_drawn_with_the_reference_noise(device):
    # This token's uniform is below 2 ** -24. It must win or lose by the last bits of that noise.
    seed, position, token = 0, 0, 102639581
    noise = exponential_noise(torch.tensor(seed), torch.tensor(position), torch.tensor([token, token + 1]))
    level = float(noise[0].log() - noise[1].log())
    assert level < -18
    for margin, winner in (1e-4, 0), (-1e-4, 1):
        logits = torch.tensor([[level + margin, 0]])
        assert check(device, logits, [(1, 0, 1, 0)], None, token, seed, position).tokens == winner


def test_no_rows(device):
    assert check(device, randn(0, 2000), []).summary.shape == (0, 5)


@pytest.mark.cuda
def test_offsets_past_int32():
    rows, vocab = 8200, 262_144
    if torch.cuda.mem_get_info()[0] < 5 * rows * vocab:
        pytest.skip("needs 11 GB of GPU memory")
    logits = torch.zeros(rows, vocab, dtype=torch.bfloat16, device="cuda")
    best = torch.arange(rows, device="cuda")
    logits[best, best] = 9
    settings, counters = torch.tensor([1.0, 1, 0]).cuda(), torch.tensor([1, 0, 0]).cuda()
    draw = sample(logits, settings.expand(rows, 3), counters.expand(rows, 3), backend="triton")
    assert torch.equal(draw.tokens, best)
