"""Calls of every Triton op at the sizes of real models, on tensors without values, for `bench.triton_resources`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from lockstep.kernels.formats.matrix import FORMATS, Matrix
from lockstep.kernels.ops.adapters import Adapters
from lockstep.kernels.ops.attention import Heads, attention, page_shape, query_scales, rotation
from lockstep.kernels.ops.convolution import convolution
from lockstep.kernels.ops.delta_rule import DeltaHeads, delta_rule, snapshot_size
from lockstep.kernels.ops.experts import Routing, experts
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import embed
from lockstep.kernels.ops.norm import Norm, normalize
from lockstep.kernels.ops.resample import RowEdits, mask_bytes, resample, resample_inputs
from lockstep.kernels.ops.sample import Sampling, sample


def run_sample(vocab: int, dtype: torch.dtype, explicit: bool = False) -> None:
    logits, q = torch.empty(1, vocab, dtype=dtype), torch.empty(1, vocab) if explicit else None
    sample(logits, torch.empty(1, 3), torch.empty(1, 3, dtype=torch.int64), q, backend="triton")


def run_resample(vocab: int, masked: bool) -> None:
    logits, edits = torch.empty(1, vocab), RowEdits(bytes(mask_bytes(vocab)) if masked else None)
    resample(logits, torch.empty(1, 5), *resample_inputs([0], [(Sampling(), 0)], [edits], logits), backend="triton")


def run_attention(
    tokens: int, queries: int, kv_heads: int, size: int, dtype: torch.dtype,
    rope: bool = True, norms: bool = False, masked: bool = False, **options: Any,
) -> None:  # fmt: skip
    cache = torch.empty(1, kv_heads, 2048, *page_shape(size, dtype), dtype=dtype)
    norm = torch.empty(size) if norms else None
    attention(
        torch.empty(tokens, (queries + 2 * kv_heads) * size), cache, cache, torch.empty(8, 256, dtype=torch.int32), 0,
        torch.empty(tokens, 3, dtype=torch.int64),
        Heads(queries, size, size**-0.5, query_norm=norm, key_norm=norm, eps=1e-6, **options),
        torch.empty(tokens, size) if rope else None,
        torch.empty(tokens, 1001, dtype=torch.bool) if masked else None,
        backend="triton",
    )  # fmt: skip


def run_positions() -> None:
    positions = torch.empty(1, dtype=torch.int64)
    rotation(positions, torch.empty(64), 1.2, backend="triton")
    query_scales(positions, 16_384, 0.1, backend="triton")


def empty_matrix(rows: int, columns: int, format: str) -> Matrix:
    return Matrix(rows, columns, format, "triton").to_empty(device="cpu")


def run_product(
    rows: int, outputs: int, columns: int, format: str, gated: bool = False, adapted: bool = False,
    invariant: bool = True,
) -> None:  # fmt: skip
    """A gated product has a norm before it, and any other a residual after it."""
    matrix, norm = empty_matrix(outputs, columns, format), Norm(torch.empty(columns), None, 1e-6)
    matrix.invariant = invariant
    options = {"norm": norm, "activation": "silu"} if gated else {"residual": torch.empty(rows, outputs)}
    adapters = empty_adapters(rows) if adapted else None
    linear(torch.empty(rows, columns), matrix, gated=gated, adapters=adapters, **options)


def run_embedding(vocab: int, columns: int, format: str, adapted: bool = False) -> None:
    ids, adapters = torch.empty(1, dtype=torch.int64), empty_adapters(1) if adapted else None
    embed(empty_matrix(vocab, columns, format), ids, adapters=adapters)


def empty_adapters(rows: int) -> Adapters:
    slots, table = torch.empty(rows, dtype=torch.int64), torch.empty(8, 100, 4, 7, dtype=torch.int64)
    return Adapters(slots, table, None, torch.empty(1), 64)


def run_experts(tokens: int, count: int, chosen: int, dim: int, hidden: int, format: str) -> None:
    x, norm = torch.empty(tokens, dim), Norm(torch.empty(dim), None, 1e-6)
    stacks = empty_matrix(count * 2 * hidden, dim, format), empty_matrix(count * dim, hidden, format)
    experts(x, torch.empty(tokens, count + 1), Routing(count, chosen), *stacks, norm=norm, shared=x, residual=x)


def product_cases() -> Iterator[tuple[str, Callable[[], None]]]:
    for rows, format in product((1, 16, 64, 2048), FORMATS):
        yield f"product {format}, gated, {rows} x 24,576 x 4096", partial(run_product, rows, 24_576, 4096, format, True)
        yield f"product {format}, {rows} x 576 x 1536", partial(run_product, rows, 576, 1536, format)
    for rows, format in product((1, 16, 64, 2048), ("fp32", "bf16", "int4")):
        yield f"adapted {format}, {rows} rows", partial(run_product, rows, 24_576, 4096, format, True, adapted=True)
        yield f"experts {format}, {rows} tokens", partial(run_experts, rows, 128, 8, 2048, 768, format)
    yield "vendor's product", partial(run_product, 1, 512, 256, "bf16", True, adapted=True, invariant=False)
    for format in FORMATS:
        yield f"embedding {format} 49,152 x 576", partial(run_embedding, 49_152, 576, format)
    yield "adapted embedding", partial(run_embedding, 49_152, 576, "bf16", adapted=True)


def run_norm(columns: int, size: int, bias: bool = False, **options: int) -> None:
    x, norm = torch.empty(1, columns), Norm(torch.empty(size), torch.empty(size) if bias else None, 1e-6)
    normalize(x, norm, x, torch.empty(1), **options, backend="triton")


def run_convolution(tokens: int, channels: int, taps: int) -> None:
    x, weights = torch.empty(tokens, 3 * channels), (torch.empty(channels, 1, taps), torch.empty(channels))
    state, handovers = torch.empty(1, 2, taps - 1, channels), torch.empty(tokens, 2, dtype=torch.int64)
    convolution(x, *weights, state, 0, handovers, backend="triton")


def run_delta_rule(tokens: int, key_heads: int, count: int, size: int) -> None:
    channels = (2 * key_heads + count) * size
    weights = torch.empty(channels, 1, 4), torch.empty(count), torch.empty(count), torch.empty(size)
    heads, x = DeltaHeads(*weights, 1e-6, key_heads, size), torch.empty(tokens, channels + count * (size + 2))
    state, handovers = torch.empty(1, 2, snapshot_size(heads)), torch.empty(tokens, 2, dtype=torch.int64)
    delta_rule(x, heads, state, 0, handovers, backend="triton")


def cases() -> Iterator[tuple[str, Callable[[], None]]]:
    yield "sample 50,257 fp16, given q", partial(run_sample, 50_257, torch.float16, explicit=True)
    yield "sample 151,936 fp32", partial(run_sample, 151_936, torch.float32)
    yield "sample 262,144 bf16", partial(run_sample, 262_144, torch.bfloat16)
    yield "resample 49,152", partial(run_resample, 49_152, masked=False)
    yield "resample 262,144, masked", partial(run_resample, 262_144, masked=True)
    yield "norm of a layer, 768", partial(run_norm, 768, 768, bias=True)
    yield "norm RMS, 5376", partial(run_norm, 5376, 5376)
    yield "norm RMS, 16,384", partial(run_norm, 16_384, 16_384)
    yield "norm of layer inputs, 35 x 256", partial(run_norm, 35 * 256, 256, groups=35)
    yield "norm of value heads, 4 x 512", partial(run_norm, 40 * 512, 512, start=36 * 512, groups=4)
    yield "positions", run_positions
    for phase, tokens in ("decode", 1), ("prefill", 512):
        yield f"{phase} convolution LFM2-1.2B", partial(run_convolution, tokens, 2048, 3)
        yield f"{phase} delta rule Qwen3.5-9B", partial(run_delta_rule, tokens, 16, 32, 128)
        run, bf16 = partial(run_attention, tokens), torch.bfloat16
        yield f"{phase} GPT-2 fp32", partial(run, 12, 12, 64, torch.float32, rope=False)
        yield f"{phase} GPT-2 fp16, masked", partial(run, 12, 12, 64, torch.float16, rope=False, masked=True)
        yield f"{phase} SmolLM2-135M bf16", partial(run, 9, 3, 64, bf16)
        yield f"{phase} Phi-3-mini fp16", partial(run, 32, 32, 96, torch.float16, window=2047)
        yield f"{phase} Qwen3-8B bf16", partial(run, 32, 8, 128, bf16, norms=True)
        yield f"{phase} Llama-3-8B bf16, masked", partial(run, 32, 8, 128, bf16, masked=True)
        yield (
            f"{phase} Mistral-7B fp16, masked",
            partial(run, 32, 8, 128, torch.float16, masked=True, window=4096),
        )
        yield f"{phase} Llama-3-8B fp32", partial(run, 32, 8, 128, torch.float32)
        yield f"{phase} Gemma-2-9B bf16", partial(run, 16, 8, 256, bf16, window=4096, softcap=50.0)
        yield (
            f"{phase} Gemma-2-9B fp32, masked",
            partial(run, 16, 8, 256, torch.float32, masked=True, softcap=50.0),
        )
        yield f"{phase} Gemma-4-31B bf16", partial(run, 32, 4, 512, bf16, norms=True)
        yield f"{phase} gpt-oss-20b bf16", partial(run, 64, 8, 64, bf16, window=128, sinks=torch.empty(64))
        yield f"{phase} Qwen3-8B, int8 cache", partial(run, 32, 8, 128, torch.int8, norms=True)
        yield f"{phase} SmolLM2-1.7B, int8 cache", partial(run, 32, 32, 64, torch.int8)
        yield f"{phase} Gemma-4-31B, int8 cache", partial(run, 32, 4, 512, torch.int8, norms=True)
    yield from product_cases()
