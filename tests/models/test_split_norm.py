"""The sum that a norm over ranks takes on a GPU. tests/engine/test_parallel.py covers the norm itself."""

import pytest
import torch

from lockstep.models.sharding.norm import _sum_by_halves


@pytest.mark.parametrize("columns", [1, 2, 5, 64, 2560])
def test_every_column_counts_once(columns):
    x = torch.arange(1, columns + 1).double() * torch.tensor([[1], [-2]])
    assert _sum_by_halves(x).tolist() == [[columns * (columns + 1) / 2], [-columns * (columns + 1)]]
