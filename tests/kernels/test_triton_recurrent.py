"""The recurrent layers' Triton kernels: on the GPU if there is one, otherwise interpreted."""

from itertools import pairwise

import pytest
import torch

from lockstep.kernels.ops.convolution import NONE, ZEROS, convolution
from lockstep.kernels.ops.delta_rule import DeltaHeads, delta_rule, snapshot_size
from tests.kernels.test_delta_rule import naive

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED
from lockstep.kernels.triton.tiles import ANY, TILES

DEVICE = "cpu" if INTERPRETED else "cuda"
SNAPSHOTS = 6


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


class Convolution:
    def __init__(self, channels, taps, has_bias):
        self.weights = randn(channels, 1, taps), randn(channels) if has_bias else None
        self.width, self.shape = 3 * channels, (taps - 1, channels)

    def __call__(self, x, state, handovers, backend="triton", layer=1):
        return convolution(x, *self.weights, state, layer, as_tensor(handovers), backend=backend)


class DeltaRule:
    def __init__(self, key_heads, key_size, count, size, taps):
        channels = 2 * key_heads * key_size + count * size
        weights = randn(channels, 1, taps), randn(count) * 2 - 2, randn(count) * 9, randn(size)
        self.heads = DeltaHeads(*weights, 1e-3, key_heads, key_size)
        self.width, self.shape = channels + count * (size + 2), (snapshot_size(self.heads),)

    def __call__(self, x, state, handovers, backend="triton", layer=1):
        return delta_rule(x, self.heads, state, layer, as_tensor(handovers), backend=backend)


@pytest.fixture(params=[(Convolution, 21, 4, True), (DeltaRule, 2, 37, 4, 12, 4)], ids=["convolution", "delta rule"])
def mixer(request):
    torch.manual_seed(0)
    kind, *sizes = request.param
    return kind(*sizes)


def as_tensor(handovers):
    return torch.tensor(handovers, dtype=torch.int64, device=DEVICE).view(-1, 2)


def new_state(mixer):
    return torch.full((2, SNAPSHOTS, *mixer.shape), torch.nan, device=DEVICE)


def run(length, read=ZEROS, write=NONE):
    """The handovers of one run."""
    return [(read if token == 0 else NONE, write if token == length - 1 else NONE) for token in range(length)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("channels", "taps", "has_bias"), [(1, 2, False), (7, 1, True), (600, 3, False), (16, 4, True)]
)
def test_the_convolution_follows_its_formula(channels, taps, has_bias):
    torch.manual_seed(channels)
    mixer, x = Convolution(channels, taps, has_bias), randn(3 * channels, 140).T
    before, after, value = x.T.double().chunk(3)
    weights = [None if each is None else each.double() for each in mixer.weights]
    padded = torch.nn.functional.pad(before * value, (taps - 1, 0))
    expected = after * torch.nn.functional.conv1d(padded, *weights, groups=channels)
    torch.testing.assert_close(mixer(x, new_state(mixer), run(140)), expected.T.float())


@pytest.mark.parametrize("sizes", [(1, 3, 1, 5, 1), (3, 21, 6, 40, 2), (1, 70, 3, 16, 4), (2, 128, 4, 128, 4)])
def test_the_delta_rule_follows_its_formula(sizes):
    torch.manual_seed(sizes[1])
    mixer, length = DeltaRule(*sizes), 6 if INTERPRETED else 300
    x = randn(mixer.width, length).T
    expected = naive(x.cpu(), DeltaHeads(*(each.cpu() for each in mixer.heads[:4]), *mixer.heads[4:]))
    torch.testing.assert_close(mixer(x, new_state(mixer), run(length)).cpu(), expected, atol=1e-4, rtol=1e-4)


def test_bits_do_not_depend_on_where_passes_end(mixer):
    """The chunks work in place, and some are shorter than the convolution's history."""
    x, state = randn(10, mixer.width), new_state(mixer)
    whole = mixer(x, state, run(10, write=0))
    for start, stop in pairwise([0, 1, 3, 4, 9, 10]):
        assert torch.equal(mixer(x[start:stop], state, run(stop - start, 2 if start else ZEROS, 2)), whole[start:stop])
    assert_same_bits(state[1, 2], state[1, 0])
    assert state[0].isnan().all() and state[1, [1, 3, 4, 5]].isnan().all()
    assert mixer(x[:0], state, []).shape == (0, whole.shape[1])


# Each run goes on from snapshot 0, 1 or 2, or starts afresh.
RUNS = [
    [(0, 3), (NONE, 4), (NONE, NONE)],  # A draft keeps a snapshot for each token.
    [(1, NONE)],  # A pad reads the snapshot that its row then overwrites.
    [(ZEROS, NONE)],
    [(1, NONE), (NONE, 1)],
    [(0, 5)],  # A fork shares the first run's start.
    [(2, 2), (NONE, NONE), (NONE, NONE)],  # This one overwrites its start while it still needs that history.
    [(ZEROS, NONE)],
]
SMALL_TILES = {
    "convolution": {"ROWS": 2, "OUTPUTS": 16, "num_warps": 1},
    "delta heads": {"ROWS": 32, "num_warps": 8},
    "delta memories": {"ROWS": 1, "OUTPUTS": 32, "num_warps": 1},
}


def backwards(monkeypatch):
    """Make the interpreter run a grid's programs from last to first, as a GPU might."""
    from triton.runtime.interpreter import InterpreterBuilder

    forwards = InterpreterBuilder.set_grid_idx
    monkeypatch.setattr(
        InterpreterBuilder, "set_grid_idx", lambda own, x, *rest: forwards(own, own.grid_dim[0] - 1 - x, *rest)
    )


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_runs_in_one_pass_have_the_bits_that_they_have_alone_in_any_tile_and_order(mixer, monkeypatch):
    prompts, starts = randn(6, mixer.width), [*run(3, write=0), *run(2, write=1), *run(1, write=2)]
    handovers = [handover for own in RUNS for handover in own]
    x, first, reference = randn(len(handovers), mixer.width), new_state(mixer), new_state(mixer)
    x[4] = torch.nan  # Nothing of a filler may reach its neighbours.
    mixer(prompts, first, starts)
    state, apart = first.clone(), first.clone()
    together = mixer(x, state, handovers)

    mixer(prompts, reference, starts, "reference")
    expected = mixer(x, reference, handovers, "reference")
    torch.testing.assert_close(together, expected, atol=1e-4, rtol=1e-4, equal_nan=True)
    probe = randn(SNAPSHOTS, mixer.width), [(snapshot, NONE) for snapshot in range(SNAPSHOTS)]
    expected = mixer(probe[0], reference, probe[1], "reference")
    torch.testing.assert_close(mixer(probe[0], state, probe[1]), expected, atol=1e-4, rtol=1e-4)

    alone = [mixer(rows, apart, own) for rows, own in zip(x.split([len(own) for own in RUNS]), RUNS, strict=True)]
    assert_same_bits((torch.cat(alone), apart), (together, state))

    for entry, tile in SMALL_TILES.items():
        monkeypatch.setitem(TILES, entry, {ANY: tile})
    if INTERPRETED:
        backwards(monkeypatch)
    assert_same_bits((mixer(x, first, handovers), first), (together, state))


def test_a_state_that_does_not_fit_is_refused(mixer):
    x, state = randn(1, mixer.width), new_state(mixer)
    for wrong in state[:, ::2], state.half(), state[..., 1:].contiguous():
        with pytest.raises(ValueError, match="state must be contiguous float32"):
            mixer(x, wrong, run(1))
    with pytest.raises(ValueError, match="layer must be from 0 to 1, not 2"):
        mixer(x, state, run(1), layer=2)
