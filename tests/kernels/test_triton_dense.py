"""The 16-bit product against its definition: on the GPU if there is one, otherwise interpreted."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "outputs", "columns"), [(0, 8, 64), (1, 1, 1), (1, 530, 576), (16, 33, 100), (17, 7, 32), (70, 515, 161)]
)
def test_odd_sizes(rows, outputs, columns, dtype):
    device, generator = "cpu" if INTERPRETED else "cuda", torch.Generator().manual_seed(rows)
    x = torch.randn(columns, rows, generator=generator).T
    weights = (torch.randn(outputs, columns, generator=generator) / columns**0.5).to(dtype)
    actual = torch.ops.lockstep.triton_dense_product(x.to(device), weights.to(device)).cpu()
    torch.testing.assert_close(actual, (x.to(dtype).double() @ weights.double().T).float(), atol=2e-5, rtol=1e-5)
