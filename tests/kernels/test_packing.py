"""bf16 matrices packed into 12 bits a weight lose nothing, whatever they hold."""

import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.formats.matrix import new_matrix
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import embed

pytestmark = pytest.mark.usefixtures("kernels")

EVERY_NUMBER = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)


def packed(weights):
    matrix = new_matrix(*weights.shape, "bf16", "cpu").to_empty(device="cpu")
    for buffer in matrix.buffers():
        buffer.zero_()
    matrix.write(range(len(weights)), weights)
    matrix.pack()
    return matrix


def normal(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(columns)).mul(0.02).bfloat16()


def with_outliers(rows, columns):
    """One weight in 100 is far larger or smaller than the rest."""
    weights = normal(rows, columns)
    rare = weights.view(-1)[::100]
    rare *= 2.0 ** (torch.arange(len(rare)) * 7 % 60 - 50)
    return weights


def table_of(matrix):
    return embed(matrix, torch.arange(matrix.rows))


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_normal_weights_of_any_scale_take_about_12_bits(scale):
    matrix = packed(normal(480, 576) * scale)
    assert 0.24 < matrix.spare_bytes / matrix.data.nbytes <= 0.25


def test_every_number_survives_as_an_outlier_and_is_unpacked_again():
    weights = normal(4096, 1600)
    weights[:, ::100] = EVERY_NUMBER.view(4096, 16)
    matrix = packed(weights)
    assert matrix.codebooks[:, -1].all()
    assert_close(table_of(matrix), weights.float(), atol=0, rtol=0, equal_nan=True)
    matrix.write(range(1), weights[:1])
    assert matrix.spare_bytes == 0
    by_row = matrix.data.permute(1, 3, 2, 0, 4).reshape(-1, 1600)
    assert torch.equal(by_row[:4096].view(torch.int16), weights.view(torch.int16))


def test_every_number_survives_under_a_code():
    weights = EVERY_NUMBER.view(-1, 32)  # Each panel has six high bytes.
    matrix = packed(weights)
    assert matrix.codebooks[:, -1].all() and not matrix.codebooks[:, -2].any()
    assert_close(table_of(matrix), weights.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("columns", [24, 56, 64, 72, 200, 1576])
def test_products_count_every_outlier_and_have_the_same_bits_in_any_batch(columns, threads):
    weights = with_outliers(150, columns)
    weights[48:96] *= 2.0 ** -(torch.arange(48 * columns) % 61).view(48, -1)  # Too varied to pack.
    matrix, x = packed(weights), torch.randn(41, columns)
    assert matrix.codebooks[:, -1].tolist()[:3] == [1, 0, 1]
    assert torch.equal(linear(torch.eye(columns), matrix), weights.float().T)
    whole = linear(x, matrix)
    assert_close(whole, (x.double() @ weights.double().T).float(), atol=2e-5, rtol=2e-5)
    with threads(3):
        assert torch.equal(torch.cat([linear(part, matrix) for part in x.split([1, 2, 3, 4, 5, 9, 17])]), whole)


def test_a_width_that_does_not_divide_stays_unpacked():
    weights = normal(50, 20)
    matrix = packed(weights)
    assert matrix.spare_bytes == 0
    assert torch.equal(table_of(matrix), weights.float())


def test_writing_some_rows_keeps_the_others_and_packs_as_a_new_matrix_would():
    weights, x = with_outliers(100, 64), torch.randn(3, 64)
    matrix = packed(weights)
    weights[1::2] *= 300
    matrix.write(range(1, 100, 2), weights[1::2])
    for _ in range(2):
        matrix.pack()
        assert torch.equal(table_of(matrix), weights.float())
        assert torch.equal(linear(x, matrix), linear(x, packed(weights)))


def test_converting_the_module_gives_plain_numbers():
    weights = with_outliers(100, 64)
    matrix = packed(weights)
    assert matrix.to("cpu").spare_bytes > 0
    assert torch.equal(table_of(matrix.float()), weights.float())


def test_a_state_dict_holds_plain_numbers_and_loads_into_any_dense_format():
    weights, other = with_outliers(100, 64), normal(100, 64).flip(0)
    matrix, x = packed(weights), torch.randn(2, 64)
    expected, state = linear(x, matrix), matrix.state_dict()
    wide = new_matrix(100, 64, "fp32", "cpu").to_empty(device="cpu")
    wide.load_state_dict(state)
    assert torch.equal(table_of(wide), weights.float())
    assert torch.equal(linear(x, matrix), expected)

    target = packed(other)
    target.load_state_dict(wide.state_dict())
    assert target.spare_bytes == matrix.spare_bytes > 0
    assert torch.equal(linear(x, target), expected)

    before = state["data"].clone()
    target.load_state_dict(state, assign=True)
    assert torch.equal(table_of(target), weights.float())
    assert torch.equal(state["data"], before)


def test_a_damaged_panel_spoils_no_other():
    """Its count of outliers and their places are arbitrary, and `make sanitize` sees any stray access."""
    weights, x = normal(96, 64), torch.randn(6, 64)
    matrix = packed(weights)
    expected = linear(x, matrix)
    matrix.data[:, 1].view(torch.int16).random_(-(2**15), 2**15)
    matrix.codebooks[1] = -1
    assert torch.equal(linear(x, matrix)[:, :48], expected[:, :48])
    assert torch.equal(table_of(matrix)[:48], weights[:48].float())
