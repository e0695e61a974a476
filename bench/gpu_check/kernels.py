"""Every Triton kernel against its reference, which runs on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from bench.gpu_check import workloads
from bench.gpu_check.records import Row
from bench.gpu_check.setting import Setting, judge
from bench.gpu_check.workloads import Work
from lockstep.kernels.formats.matrix import DENSE_FORMATS
from lockstep.kernels.formats.quantized import SCHEMES

# Attention is judged by its largest difference. With a 16-bit cache the kernel rounds queries and attention weights
# to its type too, and with an int8 one a last bit can round a new key or value to the next level.
_ATTENTION_TOLERANCES = {"bf16": 1.6e-2, "fp16": 2e-3, "fp32": 1e-5, "int8": 1.6e-2}
# The others are judged by that difference as a share of the largest result. One that was rounded to 16 bits is off by
# more than `_EXACT`. `_ROUNDED` is for an input that the kernel makes and rounds, while the reference does not.
_EXACT, _ROUNDED = 1e-4, 1e-2


def check_dense(setting: Setting) -> Iterator[Row]:
    check = partial(_check, setting, counts=_counts(setting))
    real, odd = setting.size(((4096, 4096), (3002, 600)), ((40, 300),) * 2)
    for format, shape in product(DENSE_FORMATS, dict.fromkeys([real, odd])):
        yield from check(f"product, {format}, {shape[1]} x {shape[0]}", _EXACT, workloads.product, format, *shape)
    for format, shape, parts in [
        ("bf16", real, "norm gated"),
        ("int4", real, "norm gated"),
        ("fp16", odd, "layer-norm bias gelu cap times residual"),
        ("bf16", odd, "norm gated adapters"),
        ("int8", odd, "bias residual adapters"),
    ]:
        yield from check(f"product, {format}, {parts}", _ROUNDED, workloads.product, format, *shape, parts)
    yield from _check(setting, "embedding, bf16", 0.0, workloads.embedding, 5, "bf16", *odd)
    yield from _check(setting, "embedding, fp32, adapters", _EXACT, workloads.embedding, 5, "fp32", *odd, True)


def check_quantized(setting: Setting, half: str) -> Iterator[Row]:
    """Each format has kernels of its own to compile, so two stages take every other one."""
    for format in list(SCHEMES)[int(half) :: 2]:
        for shape in (shapes := setting.size([(4096, 4096), (3001, 600)], [(40, 300)])):
            name = f"product, {format}, {shape[1]} x {shape[0]}"
            yield from _check(setting, name, _EXACT, workloads.product, format, *shape, counts=_counts(setting))
        yield from _check(setting, f"embedding, {format}", 0.0, workloads.embedding, 2, format, *shapes[-1])


def check_attention(setting: Setting) -> Iterator[Row]:
    """The long sequence has several spans of keys, and the prefill runs from one span into the next."""
    size, long = setting.size, setting.size(2000, 300)
    usual = size((32, 8, 128), (2, 1, 16))
    mixed = [(1, size(30, 240), size(300, 34)), (-1, 0, 1), (3, long, 1)]
    passes = {"decode": [(0, long, 1), (2, 17, 1)], "mixed": mixed}
    cases = [(name, runs, dtype, usual, {}) for name, runs in passes.items() for dtype in _ATTENTION_TOLERANCES] + [
        ("window and cap", mixed, "bf16", size((16, 8, 256), (2, 1, 24)), {"window": 100, "softcap": 5.0}),
        ("mask", mixed, "fp16", size((9, 3, 64), (3, 1, 16)), {"masked": True}),
        ("sinks", passes["decode"], "bf16", size((8, 2, 512), (2, 1, 16)), {"sinks": True}),
    ]
    for name, runs, dtype, heads, options in cases:
        make = partial(workloads.attention, runs, dtype, *heads, **options)
        yield from _check(setting, f"attention, {name}, {dtype}", _ATTENTION_TOLERANCES[dtype], make, relative=False)


def check_others(setting: Setting) -> Iterator[Row]:
    size, check = setting.size, partial(_check, setting)
    for vocab, dtype, edited in size(
        [(151_936, "fp32", False), (50_257, "bf16", False), (151_936, "fp32", True)],
        [(1100, "fp32", False), (1100, "fp32", True)],
    ):
        name = f"sample, {vocab:,} {dtype} logits{', edited' * edited}"
        yield from check(name, 1e-4, workloads.sampling, 6, vocab, dtype, edited, relative=False)
    for format, ornate in ("bf16", False), ("int4", False), ("mxfp4", True):
        name, shape = f"experts, {format}{', every option' * ornate}", size((32, 8, 2048, 768), (3, 2, 64, 32))
        yield from check(name, _ROUNDED, workloads.mixture, format, *shape, ornate, counts=_counts(setting))
    for name, lengths in {"decode": [1] * 3, "mixed": [1, size(300, 18), 2]}.items():
        yield from check(f"convolution, {name}", _EXACT, workloads.short_convolution, lengths, size(2048, 40))
        yield from check(
            f"delta rule, {name}", _EXACT, workloads.delta_network, lengths, *size((16, 32, 128), (1, 2, 16))
        )
    yield from check("norm", _EXACT, workloads.norm, size(2560, 40), counts=_counts(setting))
    yield from check("layer norm in groups", _EXACT, workloads.norm, 70, size(256, 24), 3, True)
    yield from check("rope's angles", _EXACT, workloads.rotation, 300, 64)
    yield from check("query scales", _EXACT, workloads.query_scales, 300)


def _counts(setting: Setting) -> tuple[int, ...]:
    """Numbers of rows that take different tiles."""
    return setting.size((1, 13, 70, 600), (1, 17))


def _check(
    setting: Setting, name: str, tolerance: float, make: Callable[..., Work], *arguments: object,
    counts: Sequence[int] = (), relative: bool = True,
) -> Iterator[Row]:  # fmt: skip
    """With `counts`, `make` is first given the last of them. Fewer rows must then keep the bits that they had."""

    @cache
    def results() -> tuple[Tensor, list[Tensor]]:
        torch.manual_seed(0)
        work = make(*counts[-1:], *arguments)
        run = work.on("triton", setting.device)
        return work.on("reference", torch.device("cpu"))(), [run(rows).cpu() for rows in counts or [None]]

    def error() -> float:
        return _largest_difference(*results()) / (results()[0].abs().max().item() if relative else 1)

    yield judge(name, error, tolerance)
    if counts:
        yield judge(f"{name}: few rows beside many", lambda: _largest_difference(results()[1][-1], results()[1]), 0.0)


def _largest_difference(whole: Tensor, beginnings: Sequence[Tensor]) -> float:
    return torch.stack([(rows.double() - whole[: len(rows)]).abs().max() for rows in beginnings]).max().item()
