"""The ops on quantised matrices against naive ones: on the GPU if there is one, otherwise interpreted."""

import random

import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import SCHEMES, Quantized, dequantize
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import embed
from tests.kernels.naive_formats import ROTATION, naive_product, random_quantized, scaled_groups, weights_of

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED
from lockstep.kernels.triton.decoding import lookup_instructions
from lockstep.kernels.triton.operands import stage

DEVICE = "cpu" if INTERPRETED else "cuda"
every_format = pytest.mark.parametrize("format", SCHEMES)
every_kind_of_group = pytest.mark.parametrize("format", ["int4", "q8_0", "q5_k", "q6_k"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def matrix_of(stored, columns, format):
    matrix = Matrix(len(stored.codes), columns, format, "triton").to_empty(device=DEVICE)
    matrix.write(range(matrix.rows), stored)
    return matrix


def check_product(x, outputs, format):
    stored, values = random_quantized(outputs, x.shape[1], format)
    actual = linear(x.to(DEVICE), matrix_of(stored, x.shape[1], format)).cpu()
    assert_close(actual, naive_product(x, values, format).float(), atol=2e-5, rtol=1e-5, equal_nan=True)
    return actual


@every_format
@pytest.mark.parametrize(("rows", "outputs", "columns"), [(1, 20, 530), (3, 33, 300), (17, 7, 70)])
def test_every_tile_with_a_partial_block(rows, outputs, columns, format):
    check_product(torch.randn(rows, columns), outputs, format)


@every_kind_of_group
@pytest.mark.parametrize(("rows", "outputs", "columns"), [(0, 8, 64), (1, 1, 1), (16, 530, 100), (70, 515, 33)])
def test_odd_sizes(rows, outputs, columns, format):
    check_product(torch.randn(columns, rows).T, outputs, format)


@every_kind_of_group
def test_activations_are_rounded_with_the_bits_of_the_definition(format):
    x = torch.randn(40, 1000) * torch.randn(40, 1000).exp()
    levels, scales, _ = stage(x.to(DEVICE), None, SCHEMES[format])
    groups, expected_scales = scaled_groups(x, format)
    assert torch.equal(levels.cpu().float(), groups.round().flatten(1))
    assert torch.equal(scales.cpu(), expected_scales[..., 0])


@every_kind_of_group
def test_halves_round_to_even_and_zeros_stay_zero(format):
    x = torch.zeros(2, 64)
    x[0] = torch.arange(64) - 31.5
    x[0, ::16] = 127
    x = x @ ROTATION.T.float() if SCHEMES[format].rotated else x
    assert not check_product(x / 64, 9, format)[1].any()


@every_kind_of_group
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_nan_and_infinity_spoil_their_own_row(format):
    x = torch.ones(3, 70)
    x[0, 40], x[2, 69] = torch.nan, torch.inf
    assert check_product(x, 5, format).isnan().all(dim=1).tolist() == [True, False, True]


@every_format
def test_an_embedding_has_the_bits_of_the_reference(format):
    stored, values = random_quantized(9, 590, format)
    ids = torch.tensor([8, 0])
    actual = embed(matrix_of(stored, 590, format), ids.to(DEVICE)).cpu()
    assert torch.equal(actual, dequantize(stored, SCHEMES[format], 590)[ids])
    assert_close(actual, weights_of(values, 590, format)[ids].float(), atol=1e-7, rtol=0)


def test_an_embedding_that_the_matrix_lacks_is_nan():
    matrix = matrix_of(random_quantized(3, 40, "int8")[0], 40, "int8")
    rows = embed(matrix, torch.tensor([-1, 2, 3, 2**40], device=DEVICE))
    assert rows.isnan().all(dim=1).tolist() == [True, False, True, True]
    assert embed(matrix, torch.zeros(0, dtype=torch.int64, device=DEVICE)).shape == (0, 40)


def test_powers_of_two_down_to_the_smallest():
    powers = torch.tensor([[0, 1, 2, 128, 254]], dtype=torch.uint8)
    ones = Quantized(torch.full((1, 5 * 16), 0x11, dtype=torch.uint8), powers)
    actual = embed(matrix_of(ones, 5 * 32, "mxfp4"), torch.tensor([0], device=DEVICE)).cpu()
    assert torch.equal(actual.double(), 2 ** (powers.double() - 128).repeat_interleave(32, dim=1))


def run_ptx(code, word):
    """The two outputs of some PTX, by the definitions of its four instructions in NVIDIA's manual."""

    def permute(low, high, selector):
        assert not selector & 0x8888, "a nibble's top bit asks for a sign, not for a byte"
        source = (low | high << 32).to_bytes(8, "little")
        return int.from_bytes(bytes(source[selector >> shift & 7] for shift in range(0, 16, 4)), "little")

    operations = {"and.b32": int.__and__, "or.b32": int.__or__, "shr.u32": int.__rshift__, "prmt.b32": permute}
    registers = {"$2": word}
    for statement in code.strip("{ };").split(";")[1:]:
        name, target, *sources = statement.replace(",", " ").split()
        registers[target] = operations[name](*(int(s, 0) if s[0].isdigit() else registers[s] for s in sources))
    return registers["$0"], registers["$1"]


@pytest.mark.parametrize("format", [name for name, scheme in SCHEMES.items() if scheme.table])
def test_the_ptx_that_the_interpreter_cannot_run_looks_up_every_level(format):
    scheme, rng = SCHEMES[format], random.Random(0)
    code = lookup_instructions(*scheme.table)
    for word in (rng.randbytes(4) for _ in range(300)):
        for shift, found in zip((0, 4), run_ptx(code, int.from_bytes(word, "little")), strict=True):
            assert found.to_bytes(4, "little") == bytes(scheme.levels[byte >> shift & 15] & 255 for byte in word)
