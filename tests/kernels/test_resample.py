"""Sampling after edits, against `sample` on logits that were edited one number at a time."""

import random
from array import array

import numpy
import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.ops.resample import Edits, RowEdits, mask_bytes, resample
from lockstep.kernels.ops.sample import MODES, log_probabilities, sample
from lockstep.support.uploads import in_one_copy

pytestmark = pytest.mark.usefixtures("kernels")
ROWS = [7, 0, 3, 3, 8, 1, 2, 5]


def random_edits(rng, vocab):
    """Masks that allow everything, a half, or one stretch, with or without changes."""
    size, start = mask_bytes(vocab), rng.randrange(vocab) // 8
    allowed = rng.choice([None, rng.randbytes(size), (bytes(start) + b"\xff" * 3 + bytes(size))[:size]])
    ids = rng.sample(range(vocab), rng.choice([0, vocab // 50 + 1]))
    changes = [value for _ in ids for value in (rng.gauss(0, 5), rng.uniform(0.5, 2), rng.gauss(0, 2))]
    return RowEdits(allowed, array("q", ids), array("f", changes))


def naively_edited(logits, edits):
    scores = logits.numpy().copy()
    if edits.allowed:
        scores[[not edits.allowed[token // 8] >> token % 8 & 1 for token in range(len(scores))]] = -numpy.inf
    for token, (bias, penalty, offset) in zip(edits.ids, numpy.float32(edits.changes).reshape(-1, 3), strict=True):
        scores[token] += bias
        scores[token] = scores[token] * penalty if scores[token] < 0 else scores[token] / penalty
        scores[token] += offset
    return torch.from_numpy(scores)


@pytest.mark.parametrize(("backend", "team"), [("reference", 1), ("cpu", 1), ("cpu", 3)])
@pytest.mark.parametrize("vocab", [1, 31, 64, 1003, 20_001])
def test_the_bits_are_those_of_sampling_from_edited_logits(backend, team, vocab, threads):
    torch.manual_seed(vocab)
    rng, logits = random.Random(vocab), torch.randn(9, vocab) * 3
    settings, counters = torch.rand(9, 3) * torch.tensor([2, 1.5, 0.1]), torch.randint(0, 60, (9, 3))
    settings[0, 0], settings[1, 0], settings[2, 1:], counters[2, 0] = 0, 1, torch.tensor([1.0, 0.0]), 0
    summary, before = sample(logits, settings, counters, backend=backend).summary, logits.clone()
    edits = [random_edits(rng, vocab) for _ in ROWS[1:]] + [RowEdits(bytes(mask_bytes(vocab)))]

    def drawn(rows, edits):
        together = Edits.of(edits, vocab, logits.device)
        return resample(logits, summary, torch.tensor(rows), settings[rows], counters[rows], together, backend=backend)

    with threads(team):
        tokens, logprobs = drawn(ROWS, edits)
        alone = [drawn([row], [own]) for row, own in zip(ROWS, edits, strict=True)]
    scores = torch.stack([naively_edited(logits[row], own) for row, own in zip(ROWS, edits, strict=True)])
    expected = sample(scores, settings[ROWS], counters[ROWS], backend=backend)
    for place, (row, token) in enumerate(zip(ROWS, expected.tokens, strict=True)):
        for column, mode in enumerate(MODES[:2]):
            unedited = log_probabilities(logits[row, token].view(1, 1), summary[[row]], settings[row, 0].item(), mode)
            expected.logprobs[place, column] = unedited.item()
    assert torch.equal(logits, before) and logprobs[-1, 2].isnan()
    assert_close((tokens, logprobs), expected[:2], atol=0, rtol=0, equal_nan=True)
    if backend == "cpu":
        assert_close(tuple(map(torch.cat, zip(*alone, strict=True))), expected[:2], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_changes_past_the_last_start_are_ignored(backend):
    logits, settings, counters = torch.zeros(1, 4), torch.zeros(1, 3), torch.zeros(1, 3, dtype=torch.int64)
    edits = Edits(None, torch.tensor([0, 1]), torch.tensor([2, 3, -9]), torch.tensor([[1.0, 1, 0], *[[5, 1, 0]] * 2]))
    tokens, _ = resample(logits, torch.zeros(1, 5), torch.tensor([0]), settings, counters, edits, backend=backend)
    assert tokens.tolist() == [2]


def test_arrays_that_travel_together_arrive_whole_and_aligned():
    arrays = [
        numpy.arange(3, dtype=numpy.int32),
        numpy.zeros((0, 3), numpy.float32),
        numpy.arange(6).reshape(2, 3) << 40,
    ]
    arrays += [numpy.float32([0.5]), numpy.zeros(0, numpy.int64)]
    tensors = in_one_copy(arrays, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    assert_close(tensors, list(map(torch.from_numpy, arrays)), atol=0, rtol=0, check_device=False)
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    assert not any(tensor.data_ptr() % 16 for tensor in tensors)
