"""`linear`, `normalize`, `embed` and the like: C++ against the reference, and the reference against formulas."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.formats.matrix import DENSE_FORMATS, FORMATS
from lockstep.kernels.formats.quantized import OWN_SCHEMES, SCHEMES, Quantized
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import embed, join_columns, select
from lockstep.kernels.ops.norm import Norm, normalize
from tests.kernels.naive_formats import QUANTIZED, random_quantized, scaled_groups, weights_of
from tests.kernels.weights import Weights, matrix_of, random_weights, seeds

pytestmark = pytest.mark.usefixtures("kernels")

SIZES = [1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 47, 48, 49, 64, 65, 72, 95, 97, 130, 200, 290]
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
    return torch.randn(rows, columns), random_weights(outputs, columns, format), options


def norm_formula(x, norm):
    x = x.double()
    if norm.bias is not None:
        x = x - x.mean(1, keepdim=True)
    x = x / (x.square().mean(1, keepdim=True) + norm.eps).sqrt() * norm.weight
    return x if norm.bias is None else x + norm.bias


def linear_formula(x, weights, norm, bias, activation, gated, softcap, residual):
    y = weights.product(x if norm is None else norm_formula(x, norm))
    y = y if bias is None else y + bias
    activate = ACTIVATIONS[activation]
    y = activate(y[:, 0::2]) * y[:, 1::2] if gated else activate(y)
    y = softcap * torch.tanh(y / softcap) if softcap else y
    return (y if residual is None else y + residual).float()


@pytest.mark.parametrize("format", FORMATS)
def test_linear_agrees_with_the_reference_and_that_with_the_formula(format):
    for seed in seeds(80, format):
        rng = seeded(seed)
        x, weights, options = random_case(rng, format, rng.choice([0, 1, 1, 2, 3, 4, 5, 8, 9, 17, 35]))
        cpu, reference = weights.matrix(), weights.matrix("reference")
        actual = linear(x, cpu, **options)
        if format in SCHEMES and (norm := options["norm"]):
            # A last bit of the norm can move an activation by a whole level, so each side gets its own norm's bits.
            own = normalize(x, norm, backend="reference")
            assert torch.equal(linear(x, reference, **options), linear(own, reference, **options | {"norm": None}))
            x, options = normalize(x, norm, backend="cpu"), options | {"norm": None}
        expected = linear(x, reference, **options)
        assert_close(expected, linear_formula(x, weights, **options), atol=2e-5, rtol=2e-5, msg=f"seed {seed}")
        assert_close(actual, expected, atol=2e-5, rtol=2e-5, msg=f"seed {seed}")


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(format, threads):
    for seed in seeds(12, format):
        rng = seeded(seed)
        x, weights, options = random_case(rng, format, rng.choice([37, 70, 150, 270]))
        matrix, residual = weights.matrix(), options.pop("residual")
        whole = linear(x, matrix, residual=residual, **options)
        for rows in (1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 33):
            skips = [None] * len(x) if residual is None else residual.split(rows)
            parts = [linear(part, matrix, residual=skip, **options) for part, skip in zip(x.split(rows), skips)]  # noqa: B905
            assert torch.equal(torch.cat(parts), whole), (seed, rows)
        with threads([2, 3, 4, 32][seed % 4]):  # Many threads share a strip by its panels, or by blocks of rows.
            for rows in 1, 3, 4, 6, 21, len(x):
                skip = None if residual is None else residual[:rows]
                assert torch.equal(linear(x[:rows], matrix, residual=skip, **options), whole[:rows]), (seed, rows)


@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_of_a_real_size(format, threads):
    seeded(0)
    weights = random_weights(1000, 1576, format)
    x, matrix = torch.randn(41, 1576), weights.matrix()
    whole = linear(x, matrix)
    assert_close(whole, weights.product(x).float(), atol=2e-5, rtol=2e-5)
    with threads(3):
        assert torch.equal(torch.cat([linear(part, matrix) for part in x.split([1, 8, 32])]), whole)


@pytest.mark.parametrize("format", FORMATS)
def test_an_input_of_another_width_is_refused_although_it_fits_the_padding(format):
    weights = random_weights(20, 64, format)
    with pytest.raises(ValueError, match="63 columns, but the matrix has 64"):
        linear(torch.ones(1, 63), weights.matrix())


def test_callers_on_several_threads_each_have_a_team_of_their_own():
    seeded(0)
    weights = random_weights(500, 64, "int8")
    matrix, inputs = weights.matrix(), torch.randn(3, 200, 1, 64)

    def run(rows):
        torch.ops.lockstep.set_threads(2)
        return torch.cat([linear(row, matrix) for row in rows])

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, inputs))
    assert torch.equal(torch.cat(results), linear(inputs.view(-1, 64), matrix))


@pytest.mark.parametrize("format", SCHEMES)
def test_extreme_levels_with_extreme_activations_do_not_overflow(format):
    """Both alternate between their extremes in runs of every length, so the products add up in every way."""
    seeded(0)
    bits = torch.arange(256) >> torch.arange(9)[:, None] & 1
    is_high, levels = torch.cat([bits, 1 - bits]).bool(), QUANTIZED[format].levels
    codes = torch.where(is_high, levels.index(max(levels)), levels.index(min(levels)))
    weights = Weights(format, 256, *random_quantized(len(codes), 256, format, codes))
    x = weights_of(torch.where(is_high, 1.0, -1.0).double(), 256, format).float().repeat(4, 1)
    assert (scaled_groups(x, format)[0].abs() == 127).all()
    matrix, expected = weights.matrix(), weights.product(x).float()
    for rows in 1, 3, len(x):
        assert_close(torch.cat([linear(part, matrix) for part in x.split(rows)]), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("format", SCHEMES)
def test_every_row_count_up_to_and_past_that_for_which_a_strip_is_decoded_beforehand(format):
    seeded(0)
    weights, x = random_weights(67, 290, format), torch.randn(70, 290)
    matrix = weights.matrix()
    whole = linear(x, matrix)
    assert_close(whole, weights.product(x).float(), atol=2e-5, rtol=2e-5)
    assert [rows for rows in range(len(x)) if not torch.equal(linear(x[:rows], matrix), whole[:rows])] == []


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_nan_or_infinity_in_any_column_reaches_every_output(format, backend):
    seeded(0)
    matrix = random_weights(20, 101, format).matrix(backend)
    for value in torch.nan, torch.inf, -torch.inf:
        x = torch.randn(101, 101).fill_diagonal_(value)
        assert not torch.cat([linear(part, matrix) for part in x.split([1, 3, 97])]).isfinite().any(), value


@pytest.mark.parametrize("format", [*DENSE_FORMATS, *OWN_SCHEMES, "q4_k"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_spoils_its_own_row_and_no_other(format, activation):
    seeded(0)
    weights = random_weights(20, 40, format)
    x, matrix = torch.randn(4, 40), weights.matrix()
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
def test_embed_gives_the_stored_numbers(format):
    """They are exact unless they have to be rotated back, and even then both back ends have the same bits."""
    tolerance = 1e-6 if format in SCHEMES and SCHEMES[format].rotated else 0
    for seed in seeds(16, format):
        rng = seeded(seed)
        rows, columns = rng.choice(SIZES), rng.choice(SIZES)
        weights, ids = random_weights(rows, columns, format), torch.randint(rows, (rng.choice([0, 1, 30]),))
        expected = weights_of(weights.values, columns, format) if format in SCHEMES else weights.values
        matrix, residual = weights.matrix(), torch.randn(len(ids), columns)
        table = embed(matrix, torch.arange(rows))
        assert_close(table, expected.float(), atol=tolerance, rtol=0)
        assert torch.equal(table, embed(weights.matrix("reference"), torch.arange(rows)))
        assert torch.equal(embed(matrix, ids, 1.5, residual), table[ids] * 1.5 + residual)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_every_finite_power_of_two_is_exact(backend):
    powers = torch.arange(255, dtype=torch.uint8)[:, None]
    ones = Quantized(torch.full((255, 16), 0x11, dtype=torch.uint8), powers)
    actual = embed(matrix_of(ones, (255, 32), "mxfp4", backend), torch.arange(255))
    assert torch.equal(actual.double(), 2 ** (powers.double() - 128).expand(-1, 32))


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


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("rows", "before", "after"), [(0, 2, 3), (1, 0, 3), (1, 2, 0), (40, 17, 5)])
def test_join_columns(backend, rows, before, after, threads):
    whole = torch.randn(rows, before + after)
    with threads(3):
        assert torch.equal(join_columns(whole[:, :before], whole[:, before:], backend=backend), whole)
