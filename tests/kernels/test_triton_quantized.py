"""The quantised product against its definition: on the GPU if there is one, otherwise interpreted."""

import pytest
import torch

from lockstep.kernels.formats.quantized import dequantize, round_activations

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED

pytestmark = pytest.mark.parametrize("bits", [8, 4])


@pytest.fixture
def device():
    return "cpu" if INTERPRETED else "cuda"


def check(device, x, outputs, bits):
    generator, groups = torch.Generator().manual_seed(outputs), -(-x.shape[1] // 32)
    codes = torch.randint(256, (outputs, groups * 4 * bits), dtype=torch.uint8, generator=generator)
    scales = (torch.randn(outputs, groups, generator=generator) / 2**bits).half()
    expected = round_activations(x).double() @ dequantize(codes, scales, bits, x.shape[1]).double().T
    actual = torch.ops.lockstep.triton_quantized_product(x.to(device), codes.to(device), scales.to(device), bits).cpu()
    torch.testing.assert_close(actual, expected.float(), atol=2e-5, rtol=1e-5, equal_nan=True)
    return actual


@pytest.mark.parametrize(
    ("rows", "outputs", "columns"),
    [(0, 8, 64), (1, 1, 1), (1, 530, 576), (16, 33, 100), (17, 7, 32), (70, 515, 161)],
)
def test_odd_sizes(device, rows, outputs, columns, bits):
    x = torch.randn(columns, rows, generator=torch.Generator().manual_seed(rows)).T
    check(device, x, outputs, bits)


def test_halves_round_to_even_and_zeros_stay_zero(device, bits):
    x = torch.zeros(2, 64)
    x[0, :32] = torch.arange(32) - 15.5
    x[0, 0] = 127
    assert not check(device, x / 64, 9, bits)[1].any()


def test_nan_and_infinity_spoil_their_own_row(device, bits):
    x = torch.ones(3, 70)
    x[0, 40], x[2, 3] = torch.nan, torch.inf
    assert check(device, x, 5, bits).isnan().all(dim=1).tolist() == [True, False, True]
