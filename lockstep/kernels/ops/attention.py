"""Attention over a paged cache, with the head norms, rope and the cache write folded in.

Keys and values are each `[layers, kv_heads, pages, PAGE, width]`, where width is the head size rounded up to a
multiple of `PAGE`. The CPU back end stores each page of keys transposed, as `[width, PAGE]`. An int8 page holds its
scales too (`formats/int8_pages.py`), and the CPU back end keeps its levels in pairs (`csrc/attention/pages.h`).

`tables` is int32 `[tables, pages of a sequence]`, and each of its rows lists one sequence's pages in order. With the
row `[7, 2, 9]`, the token at index 20 lies at offset 4 of page 2. Entries that no token can see are never read.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.formats.int8_pages import SCALE_BYTES, levels_and_scales, round_to_levels, spread_outliers
from lockstep.kernels.formats.matrix import DENSE_FORMATS
from lockstep.kernels.library import Backend, call, declare, library
from lockstep.support.sizes import divide_up, round_up

PAGE = 16  # Tokens per page.
CACHE_FORMATS = DENSE_FORMATS | {"int8": torch.int8}

# The columns of `places`, int64 [tokens, 3]. A token is written to INDEX of the sequence whose pages row TABLE lists,
# and it sees the keys before END. A negative TABLE marks filler, which writes nothing and gives zeros.
TABLE, INDEX, END = range(3)


class Heads(NamedTuple):
    """How one layer attends."""

    queries: int
    size: int
    scale: float
    window: int = 0  # Keys at or before INDEX - window are hidden; 0 is no limit.
    softcap: float = 0.0
    query_norm: Tensor | None = None  # RMS norm weights, float32 [size]: both or neither.
    key_norm: Tensor | None = None
    eps: float = 0.0
    sinks: Tensor | None = None  # For each query head, a score that joins its softmax and has no value.
    query_scales: Tensor | None = None  # For each token, a factor for its queries.
    writes: bool = True  # If False, `qkv` has only queries, and another layer has written the keys and values.


def page_shape(size: int, dtype: torch.dtype) -> tuple[int, int]:
    """The shape of one head's keys or values in a page."""
    return PAGE, round_up(size, PAGE) + SCALE_BYTES * (dtype == torch.int8)


def rotation(positions: Tensor, frequencies: Tensor, scale: float, *, backend: Backend) -> Tensor:
    """Rope's scaled cosines and then sines, float32 `[tokens, 2 * frequencies]`."""
    if backend != "reference":
        return call(getattr(torch.ops.lockstep, f"{backend}_rotation").default, positions, frequencies, scale)
    angles = positions[:, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale


def query_scales(positions: Tensor, period: int, growth: float, *, backend: Backend) -> Tensor:
    """`1 + growth * log(1 + positions // period)`, by which Ministral 3 sharpens attention in a long context."""
    if backend != "reference":
        return call(getattr(torch.ops.lockstep, f"{backend}_query_scales").default, positions, period, growth)
    return 1 + growth * (positions.clamp(min=0) // period).float().log1p()


def attention(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    layer: int,
    places: Tensor,
    heads: Heads,
    rotation: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    backend: Backend,
) -> Tensor:
    """Write every token's key and value to the cache, then attend: float32 `[tokens, queries * size]`.

    `qkv` is float32 `[tokens, (queries + 2 * kv_heads) * size]`. A boolean `mask` `[tokens, at least END]` hides
    further keys. What a hidden key or value holds, NaN included, has no effect; a token that sees none gives zeros.
    A token that sees a key or value too large for the cache's type gives no finite result.
    """
    op = getattr(torch.ops.lockstep, f"{backend}_attention").default
    return call(op, qkv, keys, values, tables, layer, places, rotation, mask, *heads)


def split_heads(qkv: Tensor, heads: Heads, rotation: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Queries, keys and values `[tokens, heads, size]`, ready to be rounded for a cache of `dtype`."""
    kv_heads = (qkv.shape[1] // heads.size - heads.queries) // 2
    query, key, value = qkv.unflatten(1, (-1, heads.size)).split([heads.queries, kv_heads, kv_heads], dim=1)

    def prepare(x: Tensor, norm: Tensor | None) -> Tensor:
        if norm is not None:
            x = functional.rms_norm(x, norm.shape, norm, heads.eps)
        if rotation is None:
            return x
        cos, sin = rotation[:, None].chunk(2, dim=2)
        half = cos.shape[2]
        first, second, rest = x.split([half, half, heads.size - 2 * half], dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)

    query = prepare(query, heads.query_norm)
    if heads.query_scales is not None:
        query = query * heads.query_scales[:, None, None]
    key = prepare(key, heads.key_norm)
    return (spread_outliers(query), spread_outliers(key), value) if dtype == torch.int8 else (query, key, value)


def probabilities(query: Tensor, keys: Tensor, places: Tensor, heads: Heads, mask: Tensor | None) -> Tensor:
    """Attention weights `[tokens, queries, length]` on one sequence's `keys` `[kv_heads, length, size]`."""
    columns = torch.arange(keys.shape[1], device=keys.device)
    visible = columns < places[:, END, None]
    if heads.window:
        visible &= columns > places[:, INDEX, None] - heads.window
    if mask is not None:
        visible &= mask[:, : keys.shape[1]]
    grouped = query.unflatten(1, (keys.shape[0], -1))
    scores = torch.einsum("tkgd,kld->tkgl", grouped, keys.float()).flatten(1, 2) * heads.scale
    if heads.softcap:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)
    hidden = ~visible[:, None]
    scores = scores.masked_fill(hidden, -torch.inf)
    if heads.sinks is not None:
        scores = torch.cat([scores, heads.sinks[:, None].expand(len(scores), -1, 1)], dim=2)
    return scores.softmax(dim=2)[..., : keys.shape[1]].masked_fill(hidden, 0)


def read_pages(pages: Tensor, numbers: Tensor, length: int, size: int, transposed: bool = False) -> Tensor:
    """A sequence's first keys or values, `[kv_heads, length, size]`, from one layer's `pages` and its page table."""
    # A page that a sliding layer has given back is -1. Any other can stand in for it, since the window hides it.
    held = pages.index_select(1, numbers[: divide_up(length, PAGE)].clamp(min=0))
    held, scales = levels_and_scales(held) if held.dtype == torch.int8 else (held, None)
    if transposed:
        held = held.view(*held.shape[:2], -1, PAGE, 1 if scales is None else 2).transpose(2, 3).flatten(3)
    if scales is not None:
        held = held * scales[..., None]
    return held.flatten(1, 2)[:, :length, :size]


def _write_pages(pages: Tensor, numbers: Tensor, indices: Tensor, new: Tensor) -> None:
    """Put a sequence's `new` keys or values, `[kv_heads, tokens, size]`, at its `indices`."""
    own, offsets = numbers[indices // PAGE], indices % PAGE
    if pages.dtype == torch.int8:
        pages, scales = levels_and_scales(pages)
        new, scales[:, own, offsets] = round_to_levels(new)
    pages[:, own, offsets, : new.shape[2]] = new


def _reference(
    qkv: Tensor, keys: Tensor, values: Tensor, tables: Tensor, layer: int, places: Tensor,
    rotation: Tensor | None, mask: Tensor | None, *options: object,
) -> Tensor:  # fmt: skip
    heads = Heads._make(options)
    query, key, value = split_heads(qkv, heads, rotation, keys.dtype)
    if keys.is_floating_point():
        key, value = key.to(keys.dtype), value.to(values.dtype)
    # An overflow must reach the logits to be reported. An infinite key could score -inf or be capped, and a value
    # that is not finite is cleared below. So either makes the key NaN.
    key = key.masked_fill(~(key.isfinite() & value.isfinite()), torch.nan)
    output = query.new_zeros(query.shape)
    for table in places[:, TABLE][places[:, TABLE] >= 0].unique().tolist():
        own = places[:, TABLE] == table
        indices, live = places[own, INDEX], int(places[own, END].max())
        for cache, new in [(keys[layer], key[own]), (values[layer], value[own])] if heads.writes else []:
            _write_pages(cache, tables[table], indices, new.transpose(0, 1))
        own_keys, own_values = (read_pages(cache[layer], tables[table], live, heads.size) for cache in (keys, values))
        weights = probabilities(query[own], own_keys, places[own], heads, None if mask is None else mask[own])
        # 0 * NaN is NaN, so hidden values are cleared; a visible one has already spoilt its key's score.
        finite = own_values.float().nan_to_num(0, 0, 0)
        output[own] = torch.einsum("tkgl,kld->tkgd", weights.unflatten(1, (len(finite), -1)), finite).flatten(1, 2)
    return output.flatten(1)


def attention_shape(
    qkv: Tensor, keys: Tensor, values: Tensor, tables: Tensor, layer: int, places: Tensor,
    rotation: Tensor | None, mask: Tensor | None, queries: int, size: int, *_: object,
) -> Tensor:  # fmt: skip
    return qkv.new_empty(qkv.shape[0], queries * size)


ARGUMENTS = (
    "(Tensor qkv, Tensor(a!) keys, Tensor(b!) values, Tensor tables, int layer, Tensor places, Tensor? rotation,"
    " Tensor? mask, int queries, int size, float scale, int window, float softcap, Tensor? query_norm,"
    " Tensor? key_norm, float eps, Tensor? sinks, Tensor? query_scales, bool writes) -> Tensor"
)
declare("cpu_attention" + ARGUMENTS)(attention_shape)
# Traced, the reference would have to read the whole cache under a mask. As an op it reads the live part.
declare("reference_attention" + ARGUMENTS)(attention_shape)
library.impl("reference_attention", _reference, "CompositeExplicitAutograd")

ROTATION_ARGUMENTS = "(Tensor positions, Tensor frequencies, float scale) -> Tensor"
QUERY_SCALES_ARGUMENTS = "(Tensor positions, int period, float growth) -> Tensor"


@declare("cpu_rotation" + ROTATION_ARGUMENTS)
def rotation_shape(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    return frequencies.new_empty(positions.shape[0], 2 * frequencies.shape[0])


@declare("cpu_query_scales" + QUERY_SCALES_ARGUMENTS)
def query_scales_shape(positions: Tensor, *_: object) -> Tensor:
    return positions.new_empty(positions.shape, dtype=torch.float32)
