"""`linear`, `normalize`, `embed` and `select`: C++ against the reference, and the reference against formulas."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.formats.matrix import DENSE_FORMATS, new_matrix
from lockstep.kernels.formats.quantized import BITS, Quantized
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import embed, select
from lockstep.kernels.ops.norm import Norm, normalize

pytestmark = pytest.mark.usefixtures("kernels")

FORMATS = [*DENSE_FORMATS, *BITS]
SIZES = [1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 47, 48, 49, 64, 65, 72, 95, 97, 130, 200]
ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: x.clamp(min=0),
    "silu": lambda x: x / (1 + torch.exp(-x)),
}


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def random_weights(rows, columns, format, level=None):
    """What `Matrix.write` takes, and the float64 numbers that it stands for."""
    if format in DENSE_FORMATS:
        stored = (torch.randn(rows, columns) / math.sqrt(columns)).to(DENSE_FORMATS[format])
        return stored, stored.double()
    groups, offset = math.ceil(columns / 32), 2 ** (BITS[format] - 1)
    levels = torch.randint(-offset, offset, (rows, groups, 32))
    if level is not None:
        levels.fill_(level)
    scales = (torch.randn(rows, groups) / offset / math.sqrt(columns)).half()
    codes = levels + offset
    if format == "int4":
        codes = codes[..., :16] + 16 * codes[..., 16:]
    values = (levels * scales.double()[..., None]).flatten(1)[:, :columns]
    return Quantized(codes.flatten(1).to(torch.uint8), scales), values


def matrix_of(stored, shape, format, backend):
    matrix = new_matrix(*shape, format, backend).to_empty(device="cpu")
    for buffer in matrix.buffers():  # The rest of the last panel must not reach any result.
        buffer.fill_(torch.nan if buffer.is_floating_point() else 255)
    matrix.write(range(shape[0]), stored)
    matrix.pack()
    return matrix


def random_norm(rng, size):
    return Norm(torch.randn(size), rng.choice([None, torch.randn(size)]), rng.choice([1e-5, 0.1]))


def random_case(rng, format, rows):
    gated = rng.random() < 0.4
    width, columns = rng.choice(SIZES), rng.choice(SIZES)
    outputs = width * (1 + gated)
    options = {
        "norm": rng.choice([None, random_norm(rng, columns)]),
        "bias": rng.choice([None, torch.randn(outputs)]),
        "activation": rng.choice(list(ACTIVATIONS)),
        "gated": gated,
        "softcap": rng.choice([0.0, 0.0, 1.5, 30.0]),
        "residual": rng.choice([None, torch.randn(rows, width)]),
    }
    return torch.randn(rows, columns), *random_weights(outputs, columns, format), options


def norm_formula(x, norm):
    x = x.double()
    if norm.bias is not None:
        x = x - x.mean(1, keepdim=True)
    x = x / (x.square().mean(1, keepdim=True) + norm.eps).sqrt() * norm.weight
    return x if norm.bias is None else x + norm.bias


def rounded_to_int8(x):
    scaled = [(group, group.abs().amax(1, keepdim=True) / 127) for group in x.split(32, dim=1)]
    return torch.cat([(group / scale).nan_to_num().round().double() * scale for group, scale in scaled], dim=1)


def linear_formula(x, weights, format, norm, bias, activation, gated, softcap, residual):
    x = x if norm is None else norm_formula(x, norm)
    y = (rounded_to_int8(x) if format in BITS else x.double()) @ weights.T
    y = y if bias is None else y + bias
    activate = ACTIVATIONS[activation]
    y = activate(y[:, 0::2]) * y[:, 1::2] if gated else activate(y)
    y = softcap * torch.tanh(y / softcap) if softcap else y
    return (y if residual is None else y + residual).float()


@pytest.mark.parametrize("format", FORMATS)
def test_linear_agrees_with_the_reference_and_that_with_the_formula(format):
    for seed in range(80):
        rng = seeded(seed)
        x, stored, weights, options = random_case(rng, format, rng.choice([0, 1, 1, 2, 3, 4, 5, 8, 9, 17, 35]))
        cpu, reference = (matrix_of(stored, weights.shape, format, backend) for backend in ("cpu", "reference"))
        actual = linear(x, cpu, **options)
        if format in BITS and (norm := options["norm"]):
            # A last bit of the norm can move an activation by a whole level, so each side gets its own norm's bits.
            own = normalize(x, norm, backend="reference")
            assert torch.equal(linear(x, reference, **options), linear(own, reference, **options | {"norm": None}))
            x, options = normalize(x, norm, backend="cpu"), options | {"norm": None}
        expected = linear(x, reference, **options)
        assert_close(expected, linear_formula(x, weights, format, **options), atol=2e-5, rtol=2e-5, msg=f"seed {seed}")
        assert_close(actual, expected, atol=2e-5, rtol=2e-5, msg=f"seed {seed}")


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(format, threads):
    for seed in range(12):
        rng = seeded(seed)
        x, stored, weights, options = random_case(rng, format, rng.choice([37, 70, 150]))
        matrix, residual = matrix_of(stored, weights.shape, format, "cpu"), options.pop("residual")
        whole = linear(x, matrix, residual=residual, **options)
        for rows in (1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 33):
            skips = [None] * len(x) if residual is None else residual.split(rows)
            parts = [linear(part, matrix, residual=skip, **options) for part, skip in zip(x.split(rows), skips)]  # noqa: B905
            assert torch.equal(torch.cat(parts), whole), (seed, rows)
        with threads(2 + seed % 3):
            assert torch.equal(linear(x, matrix, residual=residual, **options), whole), seed


@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_of_a_real_size(format, threads):
    seeded(0)
    stored, weights = random_weights(1000, 1576, format)
    x, matrix = torch.randn(41, 1576), matrix_of(stored, weights.shape, format, "cpu")
    whole = linear(x, matrix)
    assert_close(whole, linear_formula(x, weights, format, None, None, "none", False, 0, None), atol=2e-5, rtol=2e-5)
    with threads(3):
        assert torch.equal(torch.cat([linear(part, matrix) for part in x.split([1, 8, 32])]), whole)


@pytest.mark.parametrize("format", FORMATS)
def test_an_input_of_another_width_is_refused_although_it_fits_the_padding(format):
    stored, weights = random_weights(20, 64, format)
    with pytest.raises(ValueError, match="63 columns, but the matrix has 64"):
        linear(torch.ones(1, 63), matrix_of(stored, weights.shape, format, "cpu"))


def test_callers_on_several_threads_each_have_a_team_of_their_own():
    seeded(0)
    stored, weights = random_weights(500, 64, "int8")
    matrix, inputs = matrix_of(stored, weights.shape, "int8", "cpu"), torch.randn(3, 200, 1, 64)

    def run(rows):
        torch.ops.lockstep.set_threads(2)
        return torch.cat([linear(row, matrix) for row in rows])

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, inputs))
    assert torch.equal(torch.cat(results), linear(inputs.view(-1, 64), matrix))


@pytest.mark.parametrize(("format", "level"), [("int8", -128), ("int8", 127), ("int4", -8), ("int4", 7)])
def test_the_largest_codes_do_not_saturate(format, level):
    stored, weights = random_weights(20, 256, format, level)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    assert_close(linear(x, matrix_of(stored, weights.shape, format, "cpu")), (x.double() @ weights.T).float())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_spoils_its_own_row_and_no_other(format, activation):
    seeded(0)
    stored, weights = random_weights(20, 40, format)
    x, matrix = torch.randn(4, 40), matrix_of(stored, weights.shape, format, "cpu")
    x[3] = 0
    clean = linear(x, matrix, activation=activation, softcap=5.0)
    x[1, 35] = torch.nan
    spoilt = linear(x, matrix, activation=activation, softcap=5.0)
    assert spoilt[1].isnan().all()
    assert torch.equal(spoilt[[0, 2, 3]], clean[[0, 2, 3]])
    assert not clean[3].any()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(activation):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e10, -1e4, -100, -88, 88, 100, 1e4, 1e10])])[:, None]
    actual = linear(x, matrix_of(torch.ones(1, 1), (1, 1), "fp32", "cpu"), activation=activation)
    assert_close(actual, ACTIVATIONS[activation](x.double()).float(), atol=5e-7, rtol=1e-6)


def test_normalize(threads):
    for seed in range(60):
        rng = seeded(seed)
        x = torch.randn(rng.choice([0, 1, 3, 40]), rng.choice(SIZES)) + rng.choice([0, 3])
        norm, residual = random_norm(rng, x.shape[1]), rng.choice([None, torch.randn_like(x)])
        expected, actual = (normalize(x, norm, residual, backend=backend) for backend in ("reference", "cpu"))
        formula = norm_formula(x, norm) + (0 if residual is None else residual)
        assert_close(expected, formula.float(), atol=1e-4, rtol=1e-5, msg=f"seed {seed}")
        assert_close(actual, expected, atol=1e-4, rtol=1e-5, msg=f"seed {seed}")
        with threads(3):
            assert torch.equal(normalize(x, norm, backend="cpu")[-1:], normalize(x[-1:], norm, backend="cpu"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_embed_gives_the_stored_numbers_exactly(format, backend):
    for seed in range(15):
        rng = seeded(seed)
        stored, weights = random_weights(rng.choice(SIZES), rng.choice(SIZES), format)
        matrix = matrix_of(stored, weights.shape, format, backend)
        ids = torch.randint(len(weights), (rng.choice([0, 1, 30]),))
        residual = torch.randn(len(ids), weights.shape[1])
        assert torch.equal(embed(matrix, torch.arange(len(weights))), weights.float())
        assert torch.equal(embed(matrix, ids, 1.5, residual), weights.float()[ids] * 1.5 + residual)


@pytest.mark.parametrize("format", ["bf16", "fp16"])
def test_every_16_bit_number_widens_exactly(format):
    stored = torch.arange(-(2**15), 2**15).short().view(DENSE_FORMATS[format]).view(64, -1)
    actual = embed(matrix_of(stored, stored.shape, format, "cpu"), torch.arange(64))
    assert_close(actual, stored.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_rows_can_be_written_in_turns(backend):
    weights = torch.randn(38, 5)
    matrix = matrix_of(torch.zeros(38, 5), weights.shape, "fp32", backend)
    for first in (0, 1):
        matrix.write(range(first, 38, 2), weights[first::2])
    assert torch.equal(embed(matrix, torch.arange(38)), weights)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("rows", [[], [4], [2, 0, 2, 4]])
def test_select(backend, rows):
    x = torch.randn(5, 7)
    assert torch.equal(select(x, torch.tensor(rows, dtype=torch.int64), backend=backend), x[rows])
