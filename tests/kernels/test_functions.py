"""The kernels' own sines, logarithms and error function, against float64."""

import math

import pytest
import torch
from torch.nn import functional

from lockstep.kernels.formats.matrix import PanelMatrix
from lockstep.kernels.ops.attention import rotation
from lockstep.kernels.ops.divergence import divergences
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.sample import log_softmax
from lockstep.support import exact
from lockstep.support.memory import allocate_weights

pytestmark = pytest.mark.usefixtures("kernels")


def test_sines_and_cosines_are_rightly_rounded_at_any_position():
    positions = torch.cat([torch.arange(-9, 400), torch.arange(1, 400) * 99_991])
    frequencies = torch.tensor([1, math.pi / 2, math.pi / 4, 0.71, 1e-3, 1e-9])
    angles = (positions[:, None].float() * frequencies).double()
    expected = torch.cat([angles.cos(), angles.sin()], dim=1).float()
    assert torch.equal(rotation(positions, frequencies, 1.0, backend="cpu"), expected)


def test_gelu_keeps_its_relative_accuracy_far_into_the_tail():
    one = PanelMatrix(1, 1, "fp32")
    allocate_weights(one, torch.device("cpu"))
    one.write(range(1), torch.ones(1, 1))
    x = torch.cat([torch.linspace(-12, 12, 20_001), torch.tensor([1e-20, 1e30, 3e38])])[:, None]
    wide = x.double()
    expected = wide * torch.special.erfc(-wide / math.sqrt(2)) / 2
    # Rounding x^2 / 2 costs the tail a share that grows with it.
    allowed = expected.abs() * (6e-7 + 2**-25 * wide.clamp(max=0) ** 2)
    assert ((linear(x, one, activation="gelu") - expected).abs() <= allowed).all()
    assert linear(torch.tensor([[-20.0], [-3e38]]), one, activation="gelu").eq(0).all()


def test_the_logarithm_of_a_sum_is_rightly_rounded():
    counts = torch.arange(1, 2001)
    logits = torch.zeros(2000, 2000).masked_fill(counts > counts[:, None], -torch.inf)
    assert torch.equal(log_softmax(logits, "cpu")[:, 0], -counts.double().log().float())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("vocab", "spread"), [(1, 1), (13, 1), (1001, 5), (49_152, 3), (100, 60)])
def test_divergences(backend, vocab, spread):
    logprobs = (spread * torch.randn(4, vocab, generator=torch.Generator().manual_seed(0))).log_softmax(dim=1)
    first, others = logprobs.double()[:1], logprobs.double()[1:]
    mean = (first.exp() + others.exp()) / 2
    expected = sum(functional.kl_div(side, mean, reduction="none") for side in (first, others)).sum(dim=1)
    torch.testing.assert_close(divergences(logprobs, backend=backend).double(), expected, rtol=2e-5, atol=1e-6)


def test_decimal_functions_agree_with_the_c_librarys():
    for x in (1e-300, 0.1, 1, 2.5, 500):
        assert exact.log(x) == pytest.approx(math.log(x), rel=2**-52, abs=0)
        assert exact.exp(x) == pytest.approx(math.exp(x), rel=2**-52, abs=0)
        assert exact.power(x, -0.7) == pytest.approx(x**-0.7, rel=2**-52, abs=0)
    assert (exact.power(64, -0.5), exact.exp(710), exact.exp(1e9), exact.exp(math.inf)) == (0.125, *[math.inf] * 3)
