"""The Triton sampler against the reference: on the GPU if there is one, otherwise interpreted."""

import random
from array import array

import pytest
import torch

from lockstep.kernels.ops.noise import exponential_noise
from lockstep.kernels.ops.resample import RowEdits, mask_bytes, resample, resample_inputs
from lockstep.kernels.ops.sample import CUTOFF, MODES, Draw, Sampling, log_probabilities, sample, sample_rows
from tests.kernels.test_resample import naively_edited, random_edits

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED
from lockstep.kernels.triton.tiles import ANY, TILES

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


def samplings(filters):
    return [(Sampling(t, p, m, k, seed=row), 7) for row, (t, k, p, m) in enumerate(filters)]


def assert_same(actual, expected):
    torch.testing.assert_close(tuple(actual), tuple(expected), atol=0, rtol=0, equal_nan=True)


def test_a_row_has_the_same_bits_alone_and_in_other_tiles(device, monkeypatch):
    # Every other row of this width starts off the 16 bytes that wide loads need.
    logits, rows = (3 * randn(4, 2002)).to(device), samplings([GREEDY, PLAIN, TOP_P, ALL])
    together = sample_rows(logits, rows, "triton")
    for row, step in enumerate([512, 2048, 512, 1024]):
        monkeypatch.setitem(TILES, "sample", {ANY: {"STEP": step, "num_warps": 4}})
        assert_same(sample_rows(logits[row, None], [rows[row]], "triton"), (own[row, None] for own in together))


@pytest.mark.parametrize(("vocab", "masks"), [(31, True), (1100, True), (1100, False)])
def test_an_edited_draw_has_the_bits_of_a_plain_one_from_edited_logits(device, vocab, masks):
    rng, logits = random.Random(vocab), (3 * randn(4, vocab)).to(device)
    before, rows = logits.clone(), samplings([GREEDY, PLAIN, TOP_P, ALL])
    summary = sample_rows(logits, rows, "triton").summary
    many = array("f", [value for _ in range(vocab) for value in (rng.gauss(0, 3), rng.uniform(0.5, 2), rng.random())])
    edits = [
        RowEdits(rng.randbytes(mask_bytes(vocab)), array("q", rng.sample(range(vocab), vocab)), many),
        random_edits(rng, vocab), RowEdits(), RowEdits(bytes(mask_bytes(vocab))),
    ]  # fmt: skip
    edits, sources = edits if masks else [own._replace(allowed=None) for own in edits], [1, 3, 0, 1]
    chosen = [rows[source] for source in sources]
    tokens, logprobs = resample(logits, summary, *resample_inputs(sources, chosen, edits, logits), backend="triton")

    scores = torch.stack([naively_edited(logits[row].cpu(), own) for row, own in zip(sources, edits, strict=True)])
    expected = sample_rows(scores.to(device), chosen, "triton")
    for place, (row, token) in enumerate(zip(sources, expected.tokens, strict=True)):
        for column, mode in enumerate(MODES[:2]):
            unedited = log_probabilities(logits[row, token].view(1, 1), summary[[row]], rows[row][0].temperature, mode)
            expected.logprobs[place, column] = unedited.item()
    assert_same((tokens, logprobs, logits), (*expected[:2], before))
    assert logprobs[:, 2].isnan().tolist() == [False, False, False, masks]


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
