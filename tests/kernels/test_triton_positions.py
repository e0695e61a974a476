"""Triton's rope angles and query scales against float64."""

import math

import pytest
import torch

from lockstep.kernels.ops.attention import query_scales, rotation

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED

DEVICE = "cpu" if INTERPRETED else "cuda"


@pytest.mark.parametrize("scale", [1.0, 1.3])
def test_sines_and_cosines_are_rightly_rounded_at_any_position(scale):
    positions = torch.cat([torch.arange(-9, 400), torch.arange(1, 400) * 99_991])
    frequencies = torch.tensor([1, math.pi / 2, math.pi / 4, 0.71, 1e-3, 1e-9])
    angles = (positions[:, None].float() * frequencies).double()
    actual = rotation(positions.to(DEVICE), frequencies.to(DEVICE), scale, backend="triton")
    assert torch.equal(actual.cpu(), torch.cat([angles.cos(), angles.sin()], dim=1).float() * scale)


def test_query_scales_step_up_at_each_period():
    scales = query_scales(torch.tensor([-200, 0, 99, 100, 299, 10**6], device=DEVICE), 100, 0.1, backend="triton")
    torch.testing.assert_close(scales.cpu(), 1 + 0.1 * torch.tensor([1.0, 1, 1, 2, 3, 10001]).log())


def test_no_positions():
    positions = torch.zeros(0, dtype=torch.int64, device=DEVICE)
    assert rotation(positions, torch.ones(3, device=DEVICE), 1.0, backend="triton").shape == (0, 6)
    assert query_scales(positions, 100, 0.1, backend="triton").shape == (0,)
