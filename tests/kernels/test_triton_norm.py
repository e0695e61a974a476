"""The norm's Triton kernel against its formula: on the GPU if there is one, otherwise interpreted."""

import pytest
import torch

from lockstep.kernels.ops.norm import Norm, normalize

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED
from lockstep.kernels.triton.tiles import ANY, TILES

DEVICE = "cpu" if INTERPRETED else "cuda"
# Each is the columns, the norm's size, its start and its groups.
layouts = pytest.mark.parametrize(
    ("columns", "size", "start", "groups"),
    [
        (1, 1, 0, 1),
        (64, 64, 0, 1),
        (2100, 2100, 0, 1),
        (36, 12, 0, 3),
        (100, 70, 0, 1),
        (100, 9, 20, 5),
        (50, 40, 3, 1),
    ],
)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


@layouts
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_follows_the_formula(columns, size, start, groups, has_bias):
    torch.manual_seed(columns)
    x, norm = randn(columns, 5).T + 3, Norm(randn(size), randn(size) if has_bias else None, 0.01)
    expected, residual, factor = x.double(), randn(5, columns), randn(1)
    for first in range(start, start + groups * size, size):
        own = expected[:, first : first + size]
        own -= own.mean(1, keepdim=True) * has_bias
        own[:] = own / (own.square().mean(1, keepdim=True) + 0.01).sqrt() * norm.weight + (norm.bias if has_bias else 0)
    options = {"start": start, "groups": groups, "backend": "triton"}
    torch.testing.assert_close(normalize(x, norm, **options), expected.float())
    torch.testing.assert_close(
        normalize(x, norm, residual, factor, **options), ((residual + expected) * factor).float()
    )
    assert normalize(x[:0], norm, **options).shape == (0, columns)


@layouts
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_row_has_the_same_bits_alone_beside_nan_and_in_any_tile(columns, size, start, groups, monkeypatch):
    torch.manual_seed(columns)
    x, norm = randn(3, columns), Norm(randn(size), randn(size), 1e-5)
    x[1], options = torch.nan, {"start": start, "groups": groups, "backend": "triton"}
    together = normalize(x, norm, **options)
    monkeypatch.setitem(TILES, "norm", {ANY: {"VALUES": 64, "num_warps": 1}})
    for row in 0, 2:
        assert torch.equal(normalize(x[row, None], norm, **options)[0], together[row])
