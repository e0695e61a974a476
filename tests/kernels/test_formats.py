"""The reference's codes and rotation against their descriptions, and that a CUDA graph could capture it."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.kernels.formats.codes import pack_codes, unpack_codes
from lockstep.kernels.formats.quantized import SCHEMES, dequantize, multiply
from lockstep.kernels.formats.rotation import rotate, rotate_back
from tests.kernels.naive_formats import ROTATION, packed, random_quantized


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_codes_lie_in_bytes_as_described(bits):
    codes = torch.randint(2**bits, (5, 96), dtype=torch.uint8)
    assert torch.equal(pack_codes(codes, bits), packed(codes, bits))
    assert torch.equal(unpack_codes(packed(codes, bits), bits), codes)


def test_the_rotation_is_signs_and_then_a_hadamard_matrix():
    expected = torch.block_diag(ROTATION, ROTATION).float()
    assert_close((rotate(torch.eye(128)), rotate_back(torch.eye(128))), (expected, expected.T), atol=0, rtol=0)


@pytest.mark.parametrize("format", SCHEMES)
def test_the_reference_copies_nothing_from_or_to_the_host(format):
    stored, x, ops = random_quantized(3, 70, format)[0], torch.ones(2, 70), set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            ops.add(op.overloadpacket)
            return op(*arguments, **keywords or {})

    with Recording():
        multiply(x, stored, SCHEMES[format])
        dequantize(stored, SCHEMES[format], 70)
    aten = torch.ops.aten
    assert aten.mm in ops
    assert not ops & {aten.lift_fresh, aten._local_scalar_dense}, "these are `torch.tensor` and `Tensor.item`"
