"""`attention` and `rotation`: C++ against the reference, and the reference against a loop over heads."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.ops.attention import (
    END,
    INDEX,
    PAGE,
    TABLE,
    Heads,
    attention,
    page_shape,
    query_scales,
    read_pages,
    rotation,
)
from lockstep.support.sizes import divide_up

pytestmark = pytest.mark.usefixtures("kernels")

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
BACKENDS = ["cpu", "reference"]


@dataclass(frozen=True)
class Case:
    qkv: torch.Tensor
    places: torch.Tensor
    heads: Heads
    kv_heads: int
    turns: torch.Tensor | None = None
    mask: torch.Tensor | None = None

    def new_cache(self, dtype, seed=0):
        """Keys and values full of NaN, so that any read of an unwritten entry shows, and shuffled page tables."""
        sequences, length = (int(self.places[:, column].max()) + 1 for column in (TABLE, INDEX))
        pages = sequences * divide_up(length, PAGE)
        shape = 2, 2, self.kv_heads, pages, *page_shape(self.heads.size, dtype)
        keys, values = torch.full(shape, -1 if dtype == torch.int8 else torch.nan, dtype=dtype)
        tables = torch.randperm(pages, generator=torch.Generator().manual_seed(seed), dtype=torch.int32)
        return keys, values, tables.view(sequences, -1)

    def run(self, cache, backend, tokens=slice(None)):
        turns, mask = (None if tensor is None else tensor[tokens] for tensor in (self.turns, self.mask))
        return attention(self.qkv[tokens], *cache, 1, self.places[tokens], self.heads, turns, mask, backend=backend)


def random_case(seed, lengths, *, causal=True):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    kv_heads, size = rng.choice([1, 2, 3]), rng.choice([1, 2, 6, 16, 20, 33, 64, 80])
    queries = kv_heads * rng.choice([1, 2, 3, 4, 7])
    norms = (torch.randn(size), torch.randn(size), 1e-3) if rng.random() < 0.3 else ()
    window = rng.choice([0, 0, 0, 1, 4, 17, max(lengths) // 2])
    heads = Heads(queries, size, size**-0.5, window, rng.choice([0.0, 0.0, 2.0]), *norms)
    places = []
    for table, length in zip(rng.sample(range(len(lengths)), len(lengths)), lengths, strict=True):
        prefix = 0 if causal else rng.randint(0, length)
        places += [(table, index, max(index + 1, prefix)) for index in range(length)]
        places += [(-1, 0, 0)] * rng.choice([0, 0, 2])
    half = rng.choice([0, size // 4, size // 2])
    angles = torch.randn(len(places), half) * 3
    turns = torch.cat([angles.cos(), angles.sin()], dim=1) if half else None
    mask = torch.rand(len(places), max(lengths)) < rng.choice([0.1, 0.9]) if rng.random() < 0.3 else None
    qkv = torch.randn(len(places), (queries + 2 * kv_heads) * size)
    if rng.random() < 0.3:
        heads = heads._replace(sinks=torch.randn(queries) * 3)
    return Case(qkv, torch.tensor(places), heads, kv_heads, turns, mask)


def naive(case):
    heads, places = case.heads, case.places.tolist()
    query, key, value = (
        case.qkv.double().unflatten(1, (-1, heads.size)).split([heads.queries, case.kv_heads, case.kv_heads], dim=1)
    )
    if heads.query_norm is not None:
        query = query / (query.square().mean(2, keepdim=True) + heads.eps).sqrt() * heads.query_norm
        key = key / (key.square().mean(2, keepdim=True) + heads.eps).sqrt() * heads.key_norm
    if case.turns is not None:
        half = case.turns.shape[1] // 2
        for x in (query, key):
            turned = torch.complex(x[..., :half], x[..., half : 2 * half])
            turned *= torch.complex(*case.turns[:, None].chunk(2, dim=2))
            x[..., :half], x[..., half : 2 * half] = turned.real, turned.imag
    output = torch.zeros_like(query)
    for token, (table, own, end) in enumerate(places):
        seen = [
            other
            for other, (other_table, index, _) in enumerate(places)
            if other_table == table >= 0 and index < end
            if not heads.window or index > own - heads.window
            if case.mask is None or case.mask[token, index]
        ]
        for head, queries in enumerate(query[token].chunk(case.kv_heads)):
            scores = queries @ key[seen, head].T * heads.scale
            if heads.softcap:
                scores = heads.softcap * torch.tanh(scores / heads.softcap)
            sinks = 0 if heads.sinks is None else heads.sinks.chunk(case.kv_heads)[head][:, None].exp()
            weights = scores.exp() / (scores.exp().sum(1, keepdim=True) + sinks)
            output[token].chunk(case.kv_heads)[head][:] = weights @ value[seen, head]
    return output.flatten(1).float()


def test_the_reference_agrees_with_a_naive_loop():
    for seed in range(30):
        case = random_case(seed, [1, 5, 19], causal=seed % 2)
        assert_close(case.run(case.new_cache(torch.float32), "reference"), naive(case), msg=f"seed {seed}")


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8])
def test_the_kernel_agrees_with_the_reference(dtype):
    tolerance = 3e-4 if dtype == torch.int8 else 2e-5  # There the kernel also rounds queries and weights, to 16 bits.
    for seed in range(60):
        lengths = [[1], [16, 17, 2], [33, 1, 70]][seed % 3] if seed > 7 else [255 + seed % 3, 530]
        case = random_case(seed, lengths, causal=seed % 2)
        if dtype != torch.float32:  # A last bit of a norm could round a key to its neighbour.
            case = replace(case, heads=case.heads._replace(key_norm=None, query_norm=None))
        actual, expected = (case.run(case.new_cache(dtype), backend) for backend in BACKENDS)
        assert_close(actual, expected, atol=tolerance, rtol=tolerance, msg=f"seed {seed}")


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_int8_cache_is_near_the_naive_loop(backend):
    for seed in range(30):
        case = random_case(seed, [1, 5, 19], causal=seed % 2)
        expected = naive(case)
        assert (case.run(case.new_cache(torch.int8), backend) - expected).norm() < 0.015 * expected.norm(), seed


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [64, 144, 512, 1024])
def test_an_int8_cache_spreads_an_outlier_of_the_keys(backend, size):
    """Unrotated, a key's levels would be 0.47 apart, and the error five times as large."""
    torch.manual_seed(0)
    case = Case(
        torch.randn(40, 3 * size), torch.tensor([(0, i, i + 1) for i in range(40)]), Heads(1, size, size**-0.5), 1
    )
    case.qkv[:, size + 5] += 60
    expected = naive(case)
    assert (case.run(case.new_cache(torch.int8), backend) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("size", [512, 1024])
def test_the_largest_sums_of_an_int8_cache_do_not_wrap_around(size):
    """Each 64 channels have one that is not 0. Once rotated, all are at their highest level, as are the weights."""
    qkv = torch.zeros(300, 3 * size)
    qkv[:, : 2 * size : 64], qkv[:, 2 * size :] = 1, 1
    qkv[0, size:] *= -1
    case = Case(qkv, torch.tensor([(0, i, i + 1) for i in range(300)]), Heads(1, size, 0.1), 1)
    assert_close(case.run(case.new_cache(torch.int8), "cpu"), naive(case), atol=1e-4, rtol=0)


def test_both_back_ends_store_the_same_int8_keys():
    for seed in range(12):
        case = random_case(seed, [37])
        case, held = replace(case, heads=case.heads._replace(key_norm=None, query_norm=None)), []
        for backend in BACKENDS:
            case.run(cache := case.new_cache(torch.int8), backend)
            held.append(read_pages(cache[0][1], cache[2][0], 37, case.heads.size, transposed=backend == "cpu"))
        assert torch.equal(*held), seed


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8])
def test_bits_do_not_depend_on_pages_chunks_batch_mates_or_threads(dtype, threads):
    """Single tokens on a long context share their keys among threads; chunks do not."""
    for seed in range(14):
        case, rng = random_case(seed, [600, 40] if seed % 2 else [7, 35, 18]), random.Random(seed)
        tokens = torch.arange(len(case.qkv))
        whole = case.run(case.new_cache(dtype), "cpu")
        by_index = case.places[:, INDEX].argsort(stable=True)
        for count, order, sizes in [(1, tokens, [1, 1, 9]), (3, tokens, [1, 1, 2, 3, 50]), (2, by_index, [1, 3, 64])]:
            cache, start = case.new_cache(dtype, seed=count), 0
            with threads(count):
                while len(chunk := order[start : (start := start + rng.choice(sizes))]):
                    assert torch.equal(case.run(cache, "cpu", chunk), whole[chunk]), (seed, count, start)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize(("queries", "size", "window"), [(4, 128, 0), (1, 272, 0), (7, 48, 300)])
def test_bits_do_not_depend_on_how_work_is_cut_for_many_threads(dtype, queries, size, window, threads):
    """One thread has the largest blocks. Many get small ones, then single spans, and at last single rows."""
    torch.manual_seed(0)
    places = torch.tensor([(0, i, i + 1) for i in range(700)])
    case = Case(torch.randn(700, (queries + 2) * size), places, Heads(queries, size, size**-0.5, window), 1)
    whole = case.run(cache := case.new_cache(dtype), "cpu")
    for count in 2, 32:
        with threads(count):
            for tokens in slice(444, 700), slice(500, 530), slice(690, 698), slice(699, 700), slice(200, 201):
                assert torch.equal(case.run(cache, "cpu", tokens), whole[tokens]), (count, tokens)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_layer_of_scaled_queries_alone_reads_the_cache_of_another(backend, dtype):
    for seed in range(10):
        case = random_case(seed, [21, 3])
        case = replace(case, heads=case.heads._replace(query_norm=None, key_norm=None))
        cache, width = case.new_cache(dtype), case.heads.queries * case.heads.size
        expected, kept = case.run(cache, backend), [tensor.clone() for tensor in cache]
        scales = 2.0 ** torch.randint(-2, 3, (len(case.qkv),))
        heads = case.heads._replace(query_scales=scales, writes=False)
        assert_close(
            replace(case, qkv=case.qkv[:, :width] / scales[:, None], heads=heads).run(cache, backend), expected
        )
        assert_close(list(cache), kept, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_query_scales_step_up_at_each_period(backend):
    scales = query_scales(torch.tensor([0, 99, 100, 299, 10**6]), 100, 0.1, backend=backend)
    assert_close(scales, 1 + 0.1 * torch.tensor([1.0, 1, 2, 3, 10001]).log())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_mask_gives_the_bits_of_the_lengths_and_window_that_it_spells_out(dtype):
    for seed in range(8):
        case = replace(random_case(seed, [300, 21]), mask=None)
        columns, window = torch.arange(300), case.heads.window or 300
        mask = (columns < case.places[:, END, None]) & (columns > case.places[:, INDEX, None] - window)
        places = case.places.clone()
        places[:, END] = 300
        masked = replace(case, places=places, heads=case.heads._replace(window=0), mask=mask)
        assert torch.equal(*(each.run(case.new_cache(dtype), "cpu") for each in (case, masked))), seed


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("hidden_by", ["mask", "window", "length"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_hidden_entries_have_no_effect(backend, poison, hidden_by, dtype):
    for seed in range(6):
        case = random_case(seed, [40])
        case = replace(case, mask=None, heads=case.heads._replace(window=4 if hidden_by == "window" else 0))
        if hidden_by == "mask":
            case = replace(case, mask=(torch.arange(40) != 20).repeat(len(case.qkv), 1))
        clean = case.run(case.new_cache(dtype), backend)
        case.qkv[20, case.heads.queries * case.heads.size :] = poison
        blind = {"mask": slice(None), "window": slice(24, None), "length": slice(20)}[hidden_by]
        assert torch.equal(case.run(case.new_cache(dtype), backend)[blind], clean[blind]), seed


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_visible_nan_is_not_lost(backend, dtype):
    case = Case(torch.randn(600, 24), torch.tensor([(0, i, i + 1) for i in range(600)]), Heads(1, 8, 1.0), 1)
    case.qkv[300] = torch.nan
    assert case.run(case.new_cache(dtype), backend)[300:].isnan().all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize(
    ("dtype", "number"),
    [(torch.float16, 1e5), (torch.float16, -1e5), (torch.int8, -torch.inf), (torch.int8, torch.nan)],
)
@pytest.mark.parametrize("column", [8, 16], ids=["key", "value"])
def test_one_number_beyond_the_cache_spoils_exactly_the_tokens_that_see_it(backend, softcap, dtype, number, column):
    case = Case(torch.ones(5, 24), torch.tensor([(0, i, i + 1) for i in range(5)]), Heads(1, 8, 1.0, 2, softcap), 1)
    case.qkv[1, column] = number
    finite = case.run(case.new_cache(dtype), backend).isfinite().all(dim=1)
    assert finite.tolist() == [True, False, False, True, True]


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_the_given_places_are_written(backend):
    case = Case(torch.randn(3, 48), torch.tensor([(1, 17, 0), (-1, 3, 4), (2, 0, 1)]), Heads(1, 16, 1.0), 1)
    cache = case.new_cache(torch.float32)
    assert case.run(cache, backend, slice(0)).shape == (0, 16)
    assert cache[0].isnan().all() and cache[1].isnan().all()
    assert not case.run(cache, backend)[:2].any()  # One token sees nothing, and one is filler.
    for written in cache[:2]:
        assert not written[0].isfinite().any()
        assert written[1, 0, cache[2]].isfinite().sum((2, 3)).tolist() == [[0, 0], [0, 16], [16, 0]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_pages_outside_the_window_or_past_the_end_need_not_be_listed(backend):
    case = Case(torch.randn(70, 24), torch.tensor([(0, i, i + 1) for i in range(70)]), Heads(1, 8, 1.0, window=5), 1)
    cache = case.new_cache(torch.float32)
    case.run(cache, backend)
    expected = case.run(cache, backend, slice(36, 40))
    cache[2][0, [0, 1, 3, 4]] = -1
    assert torch.equal(case.run(cache, backend, slice(36, 40)), expected)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_narrow_cache_rounds_as_pytorch_does(dtype):
    torch.manual_seed(0)
    exact = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    ties = (exact[:-1] / 2 + exact[1:] / 2)[::7]
    numbers = torch.cat([ties, torch.randint(-(2**31), 2**31, (8000,)).int().view(torch.float32), exact[::64]])
    numbers = numbers[-16384:].view(256, 64)
    case = Case(numbers.repeat(1, 3), torch.tensor([(0, i, 0) for i in range(256)]), Heads(1, 64, 1.0), 1)
    case.run(cache := case.new_cache(dtype), "cpu")
    assert_close(cache[1][1, 0, cache[2][0]].flatten(0, 1), numbers.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("positions", [[], [0], [1, 7, 2047, 131071]])
def test_rotation(backend, positions):
    positions, frequencies = torch.tensor(positions, dtype=torch.int64), 10000 ** -(torch.arange(19) / 19)
    angles = torch.outer(positions.float(), frequencies).double()  # Rounded to float32, as transformers does.
    expected = torch.cat([angles.cos(), angles.sin()], dim=1) * 1.25
    assert_close(rotation(positions, frequencies, 1.25, backend=backend), expected.float(), atol=3e-7, rtol=0)


@pytest.mark.parametrize("sequences", [1, 5, 70])
def test_decoding_one_token_of_each_sequence_gives_the_bits_of_prefill(sequences, threads):
    for seed in range(8):
        case = random_case(seed, [3] * sequences)
        whole, cache = case.run(case.new_cache(torch.float16), "cpu"), case.new_cache(torch.float16)
        for index in range(3):
            step = (case.places[:, INDEX] == index).nonzero()[:, 0]
            with threads(1 + seed % 3):
                assert torch.equal(case.run(cache, "cpu", step), whole[step]), (seed, index)
