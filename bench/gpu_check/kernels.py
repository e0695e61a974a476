"""Every Triton kernel against its reference, which runs on the CPU."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import lockstep.kernels.triton  # noqa: F401
from bench.gpu_check.pages import scatter_pages
from bench.gpu_check.records import Row
from bench.gpu_check.setting import Setting, judge
from lockstep.kernels.formats.matrix import DENSE_FORMATS
from lockstep.kernels.formats.quantized import BITS, dequantize, round_activations
from lockstep.kernels.formats.rounding import quantize
from lockstep.kernels.ops.attention import INDEX, PAGE, Heads, attention, rotation
from lockstep.kernels.ops.sample import sample
from lockstep.support.sizes import round_up

# With a 16-bit cache the kernel rounds queries and attention weights to its type too.
_ATTENTION_TOLERANCES = {"bf16": 1.6e-2, "fp16": 2e-3, "fp32": 1e-5}
# Temperature, top-p, min-p and top-k: greedy, plain, each filter alone and all of them together.
_FILTERS = [(0, 1, 0, 0), (0.7, 1, 0, 0), (1.3, 1, 0, 40), (0.8, 0.9, 0, 0), (1.5, 1, 0.05, 0), (1.1, 0.8, 0.01, 50)]


def check(setting: Setting) -> Iterator[Row]:
    torch.manual_seed(0)
    device, size = setting.device, setting.size
    for vocab, dtype in size([(151_936, "fp32"), (50_257, "bf16")], [(1100, "fp32")]):
        yield judge(f"sample, {vocab:,} {dtype} logits", partial(_sampling_error, device, vocab, dtype), 1e-4)

    # Each run is a sequence, its first index and its number of tokens. Sequence -1 is filler.
    long = size(2000, 200)
    passes = {"decode": [(0, long, 1), (2, 17, 1)], "mixed": [(1, 30, size(300, 20)), (-1, 0, 1), (3, long, 1)]}
    for (name, runs), (dtype, tolerance) in product(passes.items(), _ATTENTION_TOLERANCES.items()):
        measure = partial(_attention_error, device, runs, dtype, *size((32, 8, 128), (2, 1, 16)))
        yield judge(f"attention, {name}, {dtype}", measure, tolerance)
    for name, dtype, heads, options in [
        ("window and cap", "bf16", size((16, 8, 256), (2, 1, 24)), {"window": 100, "softcap": 5.0}),
        ("mask", "fp16", size((9, 3, 64), (3, 1, 16)), {"masked": True}),
    ]:
        measure = partial(_attention_error, device, passes["mixed"], dtype, *heads, **options)
        yield judge(f"attention, {name}, {dtype}", measure, _ATTENTION_TOLERANCES[dtype])

    shapes = size([(4096, 4096), (3001, 600)], [(40, 300)])
    for weights, (outputs, columns), rows in product([*BITS, "bf16", "fp16"], shapes, (1, 13, 70)):
        measure = partial(_product_error, device, weights, rows, outputs, columns)
        yield judge(f"product, {weights}, {rows} x {columns} x {outputs}", measure, 1e-4)


def _largest_difference(actual: Tensor, expected: Tensor) -> float:
    return (actual.cpu().double() - expected.double()).abs().max().item()


def _sampling_error(device: torch.device, vocab: int, dtype: str) -> float:
    """Of the log-probabilities, if the tokens are the same."""
    logits = (3 * torch.randn(len(_FILTERS), vocab)).to(DENSE_FORMATS[dtype])
    settings = torch.tensor([row[:3] for row in _FILTERS], dtype=torch.float32)
    counters = torch.tensor([(row[3], seed - 2**40, 2**31 + 5) for seed, row in enumerate(_FILTERS)])
    expected = sample(logits, settings, counters, backend="reference")
    actual = sample(logits.to(device), settings.to(device), counters.to(device), backend="triton")
    same = torch.equal(actual.tokens.cpu(), expected.tokens)
    return _largest_difference(actual.logprobs, expected.logprobs) if same else math.inf


def _attention_error(
    device: torch.device, runs: list[tuple[int, int, int]], dtype: str, queries: int, kv_heads: int, size: int,
    masked: bool = False, **options: Any,
) -> float:  # fmt: skip
    """The cache is NaN beyond each sequence's history, so an entry that is read too early or not written shows."""
    places = torch.tensor(
        [(sequence, at, at + 1) for sequence, first, count in runs for at in range(first, first + count)]
    )
    capacity = round_up(int(places[:, INDEX].max()) + 1, PAGE)
    cache = torch.full((2, 2, 4, kv_heads, capacity, round_up(size, PAGE)), torch.nan, dtype=DENSE_FORMATS[dtype])
    for sequence, first, _ in runs:
        cache[:, 1, sequence, :, :first].normal_()
    qkv = torch.randn(len(places), (queries + 2 * kv_heads) * size)
    norms = {"query_norm": torch.rand(size) + 0.5, "key_norm": torch.rand(size) + 0.5, "eps": 1e-6}
    heads = Heads(queries, size, size**-0.5, **norms, **options)
    angles = rotation(places[:, INDEX], torch.rand(size // 2), 1.0, backend="reference")
    mask = torch.rand(len(places), capacity) < 0.7 if masked else None

    def move(value: Any) -> Any:
        return value.to(device, copy=True) if isinstance(value, Tensor) else value

    paged, tables = scatter_pages(cache)
    moved = map(move, (qkv, *paged, tables, 1, places))
    actual = attention(*moved, Heads(*map(move, heads)), move(angles), move(mask), backend="triton")
    return _largest_difference(
        actual, attention(qkv, *paged, tables, 1, places, heads, angles, mask, backend="reference")
    )


def _product_error(device: torch.device, weights: str, rows: int, outputs: int, columns: int) -> float:
    """As a share of the largest result. A result that was rounded to 16 bits is off by more than is allowed."""
    x, matrix = torch.randn(rows, columns), torch.randn(outputs, columns)
    if weights in BITS:
        codes, scales = quantize(matrix.to(device), weights, "the matrix")
        actual = torch.ops.lockstep.triton_quantized_product(x.to(device), codes, scales, BITS[weights])
        expected = (
            round_activations(x).double() @ dequantize(codes.cpu(), scales.cpu(), BITS[weights], columns).double().T
        )
    else:
        matrix = matrix.to(DENSE_FORMATS[weights])
        actual = torch.ops.lockstep.triton_dense_product(x.to(device), matrix.to(device))
        expected = x.to(matrix.dtype).double() @ matrix.double().T
    return _largest_difference(actual, expected) / expected.abs().max().item()
