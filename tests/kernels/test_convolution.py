"""`convolution` on both back ends, against PyTorch's `conv1d` on whole sequences."""

import random

import pytest
import torch
from torch.nn import functional

from lockstep.kernels.ops.convolution import NONE, ZEROS, convolution

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.parametrize("backend", ["cpu", "reference"])]


def random_case(seed, length):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    channels, taps = rng.choice([1, 7, 16, 300]), rng.choice([2, 3, 4])
    weights = torch.randn(channels, 1, taps), rng.choice([None, torch.randn(channels)])
    return torch.randn(length, 3 * channels), weights, torch.full((2, 6, taps - 1, channels), torch.nan)


def run(backend, x, weights, state, read=ZEROS, writes=()):
    handovers = torch.full((len(x), 2), NONE)
    handovers[0, 0] = read
    for token, snapshot in dict(writes).items():
        handovers[token, 1] = snapshot
    return convolution(x, *weights, state, 1, handovers, backend=backend)


def test_it_is_a_causal_depthwise_convolution_between_two_gates(backend):
    for seed in range(20):
        x, (weight, bias), state = random_case(seed, 1 + seed)
        before, after, value = x.T.chunk(3)
        padded = functional.pad(before * value, (weight.shape[2] - 1, 0))
        expected = after * functional.conv1d(padded, weight, bias, groups=len(weight))
        torch.testing.assert_close(run(backend, x, (weight, bias), state), expected.T)


def test_a_run_goes_on_from_any_snapshot_with_the_same_bits_and_leaves_it_alone(backend, threads):
    for seed in range(20):
        x, weights, state = random_case(seed, 12)
        whole = run(backend, x, weights, state, writes={0: 0, 6: 1})
        kept = state.clone()
        with threads(2):
            assert torch.equal(run(backend, x[7:], weights, state, read=1), whole[7:])
            for index in range(1, 12):  # One token at a time, in place after the first.
                step = run(backend, x[index, None], weights, state, read=0 if index == 1 else 2, writes={0: 2})
                assert torch.equal(step[0], whole[index]), (seed, index)
        assert torch.equal(state[1, :2], kept[1, :2])
        assert state[0].isnan().all() and state[1, 3:5].isnan().all()


def test_runs_in_one_call_do_not_see_each_other(backend):
    x, weights, state = random_case(3, 7)
    first = run(backend, x[:3], weights, state, writes={1: 4})
    alone = [first, run(backend, x[3:4], weights, state, read=4), run(backend, x[4:], weights, state)]
    handovers = torch.tensor([[read, NONE] for read in (ZEROS, NONE, NONE, 4, ZEROS, NONE, NONE)])
    assert torch.equal(convolution(x, *weights, state, 1, handovers, backend=backend), torch.cat(alone))
    assert convolution(x[:0], *weights, state, 1, handovers[:0], backend=backend).shape == (0, len(weights[0]))
