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
from lockstep.kernels.formats.matrix import DENSE_FORMATS, Matrix
from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.formats.rounding import ROUNDED_FORMATS, quantize
from lockstep.kernels.ops.adapters import NO_ADAPTER, Adapters, adapt, pack_term
from lockstep.kernels.ops.attention import INDEX, PAGE, Heads, attention, rotation
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import embed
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
    for dtype, (outputs, columns), rows in product(["bf16", "fp16"], shapes, (1, 13, 70)):
        measure = partial(_dense_error, device, dtype, rows, outputs, columns)
        yield judge(f"product, {dtype}, {rows} x {columns} x {outputs}", measure, 1e-4)
    for format in SCHEMES:
        for outputs, columns in shapes:
            measure = partial(_quantized_error, device, format, size((1, 13, 70), (1, 17)), outputs, columns)
            yield judge(f"product, {format}, few and many rows x {columns} x {outputs}", measure, 1e-4)
        yield judge(f"embedding, {format}", partial(_embedding_error, device, format, *shapes[-1]), 0.0)
    for kind in "product", "embedding":
        yield judge(f"adapters, {kind}", partial(_adapter_error, device, kind == "embedding", *shapes[-1]), 1e-4)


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


def _relative_difference(actual: Tensor, expected: Tensor) -> float:
    """As a share of the largest result. A result that was rounded to 16 bits is off by more than is allowed."""
    return _largest_difference(actual, expected) / expected.abs().max().item()


def _dense_error(device: torch.device, dtype: str, rows: int, outputs: int, columns: int) -> float:
    x, matrix = torch.randn(rows, columns), torch.randn(outputs, columns).to(DENSE_FORMATS[dtype])
    actual = torch.ops.lockstep.triton_dense_product(x.to(device), matrix.to(device))
    return _relative_difference(actual, x.to(matrix.dtype).double() @ matrix.double().T)


def _quantized_error(device: torch.device, format: str, counts: tuple[int, ...], outputs: int, columns: int) -> float:
    """The worst of a product for each number of rows in `counts`."""
    x, (ours, reference) = torch.randn(sum(counts), columns), _quantized_pair(device, format, outputs, columns)
    actual = torch.cat([linear(part, ours) for part in x.to(device).split(counts)])
    return _relative_difference(actual, linear(x, reference))


def _embedding_error(device: torch.device, format: str, rows: int, columns: int) -> float:
    ids, (ours, reference) = torch.tensor([rows - 1, 0]), _quantized_pair(device, format, rows, columns)
    return _largest_difference(embed(ours, ids.to(device)), embed(reference, ids))


def _adapter_error(device: torch.device, has_ids: bool, outputs: int, columns: int) -> float:
    """One adapter pairs gates and values, the other leaves out the first outputs, and one row has neither."""
    slots, y = torch.tensor([1, NO_ADAPTER, 0, 1]), torch.randn(4, outputs)
    x = torch.randint(columns, (4,)) if has_ids else torch.randn(4, columns)
    first, weights = pack_term(torch.rand(38), torch.randn(38, columns), torch.randn(outputs, 19), 0)
    second, more = pack_term(torch.rand(4), torch.randn(4, columns), torch.randn(outputs - 20, 4), 20)
    table = torch.tensor([[[first]], [[second._replace(offset=len(weights))]]])
    weights = torch.cat([weights, more])
    expected = adapt(y, x, Adapters(slots, table, weights, slots, 19), "reference")
    y, x, slots, table, weights = (tensor.to(device) for tensor in (y, x, slots, table, weights))
    table[..., 0] += weights.data_ptr()
    return _relative_difference(adapt(y, x, Adapters(slots, table, None, slots, 19), "triton"), expected)


def _quantized_pair(device: torch.device, format: str, rows: int, columns: int) -> tuple[Matrix, Matrix]:
    """The same random matrix for Triton on the device, and for the reference on the CPU."""
    ours = Matrix(rows, columns, format, "triton").to_empty(device=device)
    if format in ROUNDED_FORMATS:
        ours.write(range(rows), quantize(torch.randn(rows, columns, device=device), format, "the matrix"))
    else:
        _randomize(ours)
    reference = Matrix(rows, columns, format, "reference").to_empty(device="cpu")
    reference.load_state_dict(ours.state_dict())
    return ours, reference


def _randomize(matrix: Matrix) -> None:
    """Any bytes are valid codes and steps. The scales then make the weights about as large as 1."""
    scheme = SCHEMES[matrix.format]
    for buffer in matrix.buffers():
        buffer.random_()
    if scheme.scaling == "powers":
        matrix.scales.random_(124, 128)
    else:
        matrix.scales.normal_(std=2 / max(scheme.levels) / (1 if matrix.steps is None else 64))
