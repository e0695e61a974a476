"""Triton attention against the reference: on the GPU if there is one, otherwise interpreted."""

import pytest
import torch

from bench.gpu_check.pages import scatter_pages
from lockstep.kernels.formats.int8_pages import levels_and_scales
from lockstep.kernels.ops.attention import INDEX, PAGE, TABLE, Heads, attention, page_shape, rotation
from lockstep.support.sizes import round_up

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED

# With a 16-bit cache, queries and weights are rounded to its type too.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
FILLER = [(-1, 0, 0)]


@pytest.fixture
def device():
    return "cpu" if INTERPRETED else "cuda"


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def causal(table, start, count=1):
    return [(table, index, index + 1) for index in range(start, start + count)]


def check(
    device, places, *, queries=4, kv_heads=2, size=16, rotated=None, capacity=96, dtype=torch.float32,
    mask=None, spoil=None, **options,
):  # fmt: skip
    """All of the cache is NaN, except for the history of each table. `spoil` may edit `qkv` and the cache."""
    places = torch.tensor(places, dtype=torch.int64).reshape(-1, 3)
    heads = Heads(queries, size, size**-0.5, **options)
    qkv = torch.randn(len(places), (queries + 2 * kv_heads * heads.writes) * size)
    cache = torch.full((2, 2, 4, kv_heads, capacity, round_up(size, PAGE)), torch.nan, dtype=dtype)
    for table in range(4):
        own = places[places[:, TABLE] == table]
        if len(own):
            cache[:, 1, table, :, : own[:, INDEX].min() if heads.writes else capacity, :size].normal_()
    if spoil:
        spoil(qkv, cache[:, 1])
    half = (size if rotated is None else rotated) // 2
    angles = rotation(places[:, INDEX], torch.rand(half), 1.0, backend="reference") if half else None

    paged, tables = scatter_pages(cache)

    def run(backend, device):
        def move(value):
            return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value

        keys, values = map(move, paged)
        rest = move(places), Heads(*map(move, heads)), move(angles), move(mask)
        return (
            attention(move(qkv), keys, values, move(tables), 1, *rest, backend=backend).cpu(),
            keys.cpu(),
            values.cpu(),
        )

    actual, expected = run("triton", device), run("reference", "cpu")
    torch.testing.assert_close(actual[1], expected[1], equal_nan=True)
    written = torch.zeros(paged.shape[1:], dtype=torch.bool)
    for table, index, _ in places[places[:, TABLE] >= 0] if heads.writes else []:
        written[1, :, tables[table, index // PAGE], index % PAGE, :size] = True
    # Values are rounded to nearest, and one that is then not finite is stored as 0.
    values = expected[2].masked_fill(written & ~expected[2].isfinite(), 0)
    torch.testing.assert_close(actual[2], values, atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(actual[0], expected[0], atol=TOLERANCE[dtype], rtol=0, equal_nan=True)
    return actual[0]


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_mixed_batch(device, dtype):
    places = causal(2, 70) + causal(0, 0, 37) + FILLER + causal(3, 60, 5) + causal(1, 0) + 2 * FILLER
    output = check(device, places, dtype=dtype)
    assert output.isfinite().all()
    assert not output[-2:].any()


@pytest.mark.parametrize(
    ("queries", "kv_heads", "size", "rotated"), [(3, 3, 8, 0), (6, 2, 20, 20), (7, 1, 80, 32), (20, 1, 6, 2)]
)
def test_odd_heads_with_norms(device, queries, kv_heads, size, rotated):
    norms = {"query_norm": torch.rand(size) + 0.5, "key_norm": torch.rand(size) + 0.5, "eps": 0.01}
    places = causal(1, 3, 7) + causal(0, 9)
    check(device, places, queries=queries, kv_heads=kv_heads, size=size, rotated=rotated, **norms)


@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize("capacity", [96, 400])
def test_sinks_and_scaled_queries_with_or_without_new_keys(device, writes, capacity):
    places = causal(1, capacity - 9, 3) + FILLER + causal(0, 0, 2)
    options = {"sinks": torch.randn(4) * 3, "query_scales": torch.rand(6) + 1, "writes": writes}
    assert check(device, places, capacity=capacity, **options).isfinite().all()


@pytest.mark.parametrize(
    ("size", "magnitude", "options"),
    [(20, 1, {"softcap": 2.0}), (64, 1e6, {"window": 70}), (80, 1e-6, {"sinks": torch.tensor([-1.0, 0, 1, 2])})],
)
def test_an_int8_cache(device, size, magnitude, options):
    """Queries and values may be of any magnitude. One value is infinite, and the cache starts out as NaN."""
    places = torch.tensor(causal(1, 0, 150) + FILLER + causal(0, 0, 9))
    qkv, heads = torch.randn(len(places), 8 * size), Heads(4, size, size**-0.5 / magnitude, **options)
    qkv[:, : 4 * size] *= magnitude
    qkv[:, 6 * size :] *= magnitude
    qkv[-3, -1] = torch.inf

    def run(backend, device):
        cache = torch.full((2, 2, 2, 20, *page_shape(size, torch.int8)), -1, dtype=torch.int8, device=device)
        tables = torch.arange(19, -1, -1, dtype=torch.int32, device=device).view(2, 10)
        own = heads._replace(sinks=None if heads.sinks is None else heads.sinks.to(device))
        outputs = [
            attention(qkv[part].to(device), *cache, tables, 1, places[part].to(device), own, backend=backend)
            for part in (slice(149), slice(149, 150), slice(150, None))
        ]
        levels, scales = levels_and_scales(cache.cpu())
        return torch.cat(outputs).cpu() / magnitude, levels * scales[..., None]

    actual, expected = run("triton", device), run("reference", "cpu")
    torch.testing.assert_close(actual[1], expected[1], atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(actual[0], expected[0], atol=TOLERANCE[torch.float16], rtol=0, equal_nan=True)
    assert actual[0].isfinite().all(1).tolist() == [True] * 157 + [False] * 3


def test_sequences_may_alternate(device):
    check(device, causal(0, 5) + causal(1, 8) + causal(0, 6, 2) + causal(1, 9))


@pytest.mark.parametrize("window", [1, 4, 70])
def test_window_and_softcap(device, window):
    def spoil(qkv, cache):
        cache[:, 1, :, : 81 - window] = torch.nan

    output = check(device, causal(0, 0, 11) + causal(1, 80, 3), window=window, softcap=1.5, spoil=spoil)
    assert output.isfinite().all()


def test_a_mask_hides_keys_and_may_hide_all(device):
    def spoil(qkv, cache):
        cache[:, 0, :, 3], cache[:, 0, :, 66] = torch.nan, torch.inf

    mask = torch.rand(5, 77) < 0.6
    mask[:, [3, 66]] = mask[2] = False
    output = check(device, [(0, index, 75) for index in range(70, 75)], mask=mask, spoil=spoil)
    assert output.isfinite().all()
    assert not output[2].any()


@pytest.mark.parametrize("capacity", [96, 512])
def test_nan_reaches_only_the_tokens_that_see_it(device, capacity):
    def spoil(qkv, cache):
        qkv[1] = torch.nan

    output = check(device, causal(0, 4, 3), queries=2, kv_heads=1, capacity=capacity, spoil=spoil)
    assert output.isnan().any(dim=1).tolist() == [False, True, True]


@pytest.mark.parametrize("number", [1e5, -1e5])
@pytest.mark.parametrize("column", [16, 32], ids=["key", "value"])
def test_one_number_beyond_fp16_spoils_exactly_the_tokens_that_see_it(device, column, number):
    def spoil(qkv, cache):
        qkv[1, column] = number

    options = {"queries": 1, "kv_heads": 1, "rotated": 0, "window": 2, "softcap": 2.0}
    output = check(device, causal(0, 0, 4), dtype=torch.float16, spoil=spoil, **options)
    assert output.isnan().any(dim=1).tolist() == [False, True, True, False]


def test_a_query_beyond_fp16_is_not_capped_into_a_number(device):
    qkv, cache = torch.ones(1, 48, device=device), torch.zeros(2, 1, 1, 1, 16, 16, dtype=torch.float16, device=device)
    qkv[0, 0] = 1e5
    places = torch.tensor(causal(0, 0), device=device)
    assert (
        attention(
            qkv, *cache, places.new_zeros(1, 1).int(), 0, places, Heads(1, 16, 1.0, softcap=2.0), backend="triton"
        )
        .isnan()
        .all()
    )


@pytest.mark.parametrize(
    ("places", "window"), [(causal(3, 700), 0), (causal(0, 2) + FILLER, 0), (causal(1, 500, 2), 200)]
)
def test_keys_split_over_programs(device, places, window):
    check(device, places, queries=3, kv_heads=1, capacity=1024, window=window)


def test_a_gap_in_a_sequence_is_not_read(device):
    def spoil(qkv, cache):
        cache[:, 0, :, 6:76], cache[:, 0, :, 76:80] = torch.nan, 1

    assert check(device, causal(0, 5) + causal(0, 80), window=5, spoil=spoil).isfinite().all()


def test_a_token_may_see_less_than_itself(device):
    assert not check(device, [(0, 5, 0), (0, 6, 3)], capacity=256)[0].any()


def test_no_tokens(device):
    assert check(device, [], capacity=512).shape == (0, 64)


def test_a_strided_cache_is_refused(device):
    cache = torch.zeros(1, 1, 1, 16, 32, device=device)[..., :16]
    qkv, places = torch.zeros(1, 48, device=device), torch.tensor(causal(0, 0), device=device)
    with pytest.raises(ValueError, match="contiguous"):
        attention(qkv, cache, cache, places.new_zeros(1, 1).int(), 0, places, Heads(1, 16, 1.0), backend="triton")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("size", [64, 96, 128, 256])
@pytest.mark.parametrize("places", [causal(0, 4000) + causal(2, 17), causal(1, 100, 300) + causal(3, 2000)])
def test_the_sizes_of_real_models(places, size, dtype):
    check("cuda", places, queries=16, kv_heads=4, size=size, capacity=4096, dtype=dtype)
