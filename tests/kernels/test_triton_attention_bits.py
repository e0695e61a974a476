"""A token's bits in Triton attention depend on its own sequence's keys and on nothing else."""

import pytest
import torch

from lockstep.kernels.ops.attention import END, INDEX, PAGE, Heads, attention, page_shape, rotation
from lockstep.support.sizes import divide_up

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED
from lockstep.kernels.triton.attention import launch
from lockstep.kernels.triton.tiles import ANY, TILES

DEVICE = "cpu" if INTERPRETED else "cuda"
FILLER = -1


class Sequences:
    """Random tokens of two sequences. Keys and values vary in size, so that peaks and int8 units keep moving."""

    def __init__(self, length, dtype, queries=3, kv_heads=1, size=16, **options):
        generator = torch.Generator().manual_seed(0)
        self.length, self.dtype, self.kv_heads = length, dtype, kv_heads
        self.qkv = torch.randn(2, length, (queries + 2 * kv_heads) * size, generator=generator)
        self.qkv[..., queries * size :] *= 0.5 + torch.rand(2, length, 1, generator=generator)
        self.heads = Heads(queries, size, size**-0.5, **options)
        self.frequencies = torch.rand(size // 2, generator=generator)

    def cache(self, written, capacity=0, seed=0):
        """Shuffled pages that hold so many tokens of each sequence, and NaN after them."""
        width = divide_up(max(capacity, self.length), PAGE)
        pages = 2 * divide_up(self.length, PAGE)
        shape = 2, 1, self.kv_heads, pages, *page_shape(self.heads.size, self.dtype)
        keys, values = torch.full(shape, -1 if self.dtype == torch.int8 else torch.nan, dtype=self.dtype)
        tables = torch.full((2, width), -1, dtype=torch.int32)
        tables[:, : pages // 2] = torch.randperm(pages, generator=torch.Generator().manual_seed(seed)).view(2, -1)
        qkv, places, angles = self._tokens([(0, 0, written), (1, 0, written)])
        places[:, END] = 1
        attention(qkv, keys, values, tables, 0, places, self.heads, angles, backend="reference")
        return keys.to(DEVICE), values.to(DEVICE), tables.to(DEVICE)

    def run(self, cache, *runs, backend="triton", masked=False):
        """One pass, whose runs are each a sequence, a first index and an end. Gives the outputs of each run."""
        qkv, places, angles = (tensor.to(DEVICE) for tensor in self._tokens(runs))
        heads = Heads(*(each.to(DEVICE) if isinstance(each, torch.Tensor) else each for each in self.heads))
        mask = None
        if masked:
            behind = places[:, INDEX, None] - torch.arange(self.length, device=DEVICE)
            mask, heads = (behind >= 0) & (behind < heads.window), heads._replace(window=0)
            places[:, END] = self.length
        outputs = attention(qkv, *cache, 0, places, heads, angles, mask, backend=backend)
        return outputs.split([end - first for _, first, end in runs])

    def _tokens(self, runs):
        places = torch.tensor([(table, at, at + 1) for table, first, end in runs for at in range(first, end)])
        qkv = torch.cat([self.qkv[table, first:end] for table, first, end in runs])
        return qkv, places, rotation(places[:, INDEX], self.frequencies, 1.0, backend="reference")


@pytest.fixture
def use_tile(monkeypatch):
    def use(rows, programs, parts=2):
        tile = {"ROWS": rows, "PROGRAMS": programs, "PARTS": parts, "num_warps": 4, "num_stages": 1}
        for entry in TILES:
            if entry.startswith("attention") and entry != "attention, preparing":
                monkeypatch.setitem(TILES, entry, {ANY: tile})

    return use


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"query_norm": torch.linspace(1, 2, 16), "key_norm": torch.linspace(2, 1, 16), "eps": 0.01}),
        (torch.bfloat16, {"sinks": torch.tensor([-1.0, 2, 6])}),
        (torch.float16, {"window": 250, "softcap": 3.0}),
        (torch.int8, {"window": 250}),
        (torch.int8, {"sinks": torch.tensor([-1.0, 2, 6])}),
    ],
    ids=["fp32 norms", "bf16 sinks", "fp16 window cap", "int8 window", "int8 sinks"],
)
def test_prefill_decoding_and_a_mixed_pass_agree(dtype, options, use_tile):
    """The tokens cross the end of a span, and their windows leave the first span."""
    sequences = Sequences(520, dtype, **options)
    cache = sequences.cache(502, capacity=200_000, seed=1)
    (chunk,) = sequences.run(cache, (0, 502, 510))
    (decoded,) = sequences.run(cache, (0, 510, 511))
    _, _, mixed = sequences.run(cache, (1, 20, 48), (FILLER, 0, 2), (0, 511, 520))
    use_tile(64, programs=1)
    (whole,) = sequences.run(sequences.cache(502), (0, 502, 520))
    assert torch.equal(torch.cat([chunk, decoded, mixed]), whole)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_no_tile_and_no_sharing_of_spans_changes_a_bit(dtype, use_tile, monkeypatch):
    sequences, outputs = Sequences(780, dtype, queries=6), []
    # With two slots, the first part holds three spans.
    for rows, programs, parts, slots in (32, 1, 1, 128), (32, 3, 1, 128), (128, 64, 8, 128), (16, 64, 2, 2):
        use_tile(rows, programs, parts)
        monkeypatch.setattr(launch, "_MOST_SLOTS", slots)
        outputs += sequences.run(sequences.cache(767), (0, 767, 770))
    assert all(torch.equal(output, outputs[0]) for output in outputs[1:])


def test_parts_of_many_heads_and_rows_keep_apart(use_tile):
    sequences = Sequences(280, torch.float16, queries=6, kv_heads=2, size=24)
    runs = (1, 250, 280), (0, 270, 271)
    use_tile(64, programs=1)
    walked = torch.cat(sequences.run(sequences.cache(270), *runs))
    use_tile(64, programs=64, parts=8)  # The rows are then folded 16 at a time.
    assert torch.equal(torch.cat(sequences.run(sequences.cache(270), *runs)), walked)


def test_spans_that_have_grown_are_cut_alike_when_walked_and_when_shared(use_tile):
    sequences, run = Sequences(8800, torch.float32, queries=1), (0, 8799, 8800)
    cache = sequences.cache(8799)
    (shared,) = sequences.run(cache, run)
    torch.testing.assert_close(shared, sequences.run(cache, run, backend="reference")[0], atol=1e-6, rtol=0)
    use_tile(16, programs=1)
    assert torch.equal(sequences.run(cache, run)[0], shared)


def test_a_mask_gives_the_bits_of_the_window_that_it_spells_out():
    sequences = Sequences(330, torch.float16, window=20)
    plain, masked = (sequences.run(sequences.cache(273), (0, 273, 278), masked=each)[0] for each in (False, True))
    assert torch.equal(plain, masked)


def test_more_tokens_than_are_planned_at_once_in_more_runs_than_programs(use_tile):
    sequences = Sequences(300, torch.float16, queries=1, window=3)
    use_tile(256, programs=1)
    whole = torch.cat(sequences.run(sequences.cache(1), (0, 0, 300), (1, 0, 300)))
    runs = [(table, first, first + 50) for first in range(0, 300, 50) for table in (0, 1)]
    scattered = sequences.run(sequences.cache(1), *runs)
    assert torch.equal(torch.cat(scattered[::2] + scattered[1::2]), whole)


@pytest.mark.parametrize(("tokens", "most_programs"), [(1, 520), (32, 768), (512, 768), (8192, 4608)])
def test_two_launches_and_little_memory_serve_a_capacity_of_a_million_tokens(tokens, most_programs, monkeypatch):
    launches = []

    class Recorded:
        def __getitem__(self, grid):
            return lambda *arguments, **_: launches.append((grid, arguments))

    monkeypatch.setattr(launch, "wrap_triton", lambda _: Recorded())
    monkeypatch.setattr(launch, "INTERPRETED", True)  # This takes the tiles of an H100.
    with torch.device("meta"):
        cache = torch.empty(1, 8, 2**16, PAGE, 128, dtype=torch.bfloat16)
        tables, places = torch.empty(32, 2**16, dtype=torch.int32), torch.empty(tokens, 3, dtype=torch.int64)
        launch.attention(torch.empty(tokens, 48 * 128), cache, cache, tables, 0, places, None, None, *Heads(32, 128, 1))
    _, ((programs,), arguments) = launches
    assert programs <= most_programs
    used = sum(each.nbytes for each in arguments if isinstance(each, torch.Tensor) and each is not cache)
    assert used - tables.nbytes < 34 * 2**20 + tokens * 32 * 128 * 7
