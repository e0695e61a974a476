"""Attention over the paged cache, for any mix of prefill and decoding.

`_prepare` applies the norms and rope and writes the cache. `_attend` is flash attention on a tile whose rows
are the query heads of one key head, for neighbouring tokens of one sequence. With few tokens the live keys
are split over programs, and `_merge` averages their results. Grids depend on shapes alone.

With an int8 cache the products are in float16, which holds the levels exactly. The other factor is divided by its
largest value, so that it fits, and all scales are applied outside the products.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lockstep.kernels.formats.int8_pages import MOST_LEVEL, SCALE_BYTES
from lockstep.kernels.formats.rotation import ROTATION
from lockstep.kernels.ops import attention as contract
from lockstep.kernels.triton.arithmetic import add_product, loop_bound, round_to
from lockstep.kernels.triton.ops import INTERPRETED, Tile, operator, power_of_two, tiles_by_rows, wrap_triton
from lockstep.kernels.triton.rotation import rotate
from lockstep.support.sizes import divide_up, round_up

_TABLE, _INDEX, _END, _PAGE = map(tl.constexpr, (contract.TABLE, contract.INDEX, contract.END, contract.PAGE))
_MOST_LEVEL, _SCALE_BYTES, _ROTATION = map(tl.constexpr, (MOST_LEVEL, SCALE_BYTES, ROTATION))

_PROGRAMS = 8 if INTERPRETED else 1024  # Keys are split until there are about this many programs.
_MOST_SPLITS = 32
_CAPACITY_PER_SPLIT = 128


@triton.jit
def _fits(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Whether `x` is finite when rounded to `dtype`."""
    return tl.abs(round_to(x, dtype).to(tl.float32)) < float("inf")


@triton.jit
def _round_to_levels(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The int8 levels of each row, and its scale. See `formats.int8_pages`."""
    largest = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1, keep_dims=True)
    is_finite = largest < float("inf")
    scales = tl.div_rn(largest, _MOST_LEVEL * 1.0)
    # Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the sum.
    shifted = tl.where(is_finite, x, 0.0) * tl.div_rn(1.0, tl.maximum(scales, 1e-30)) + 12582912.0
    return shifted.to(tl.int32, bitcast=True).to(tl.int8), tl.where(is_finite, scales, float("nan"))


@triton.jit
def _scales_at(page: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Where the scale of the token at `index` lies, given the address of its int8 page."""
    return (page + _PAGE * WIDTH).to(tl.pointer_type(tl.float32)) + index % _PAGE


@triton.jit(do_not_specialize=["tokens", "layer", "pages", "table_width"])
def _prepare(
    qkv: tl.tensor, places: tl.tensor, rotation: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    query_scales: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tables: tl.tensor,
    tokens: tl.tensor, layer: tl.tensor, pages: tl.tensor, table_width: tl.tensor,
    QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    HALF: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of the tile is one head of one token: a query, a key or a value. `KV_HEADS` may be 0."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = rows // (QUERIES + 2 * KV_HEADS), rows % (QUERIES + 2 * KV_HEADS)
    is_query, is_value = head < QUERIES, head >= QUERIES + KV_HEADS
    lanes = tl.arange(0, LANES)[None, :]
    present = (token < tokens) & (lanes < SIZE)
    rotated = present & ~is_value & (lanes < 2 * HALF)
    partners = tl.where(lanes < HALF, lanes + HALF, lanes - HALF)
    x = tl.load(qkv + rows * SIZE + lanes, present, 0.0)
    partner = tl.load(qkv + rows * SIZE + partners, rotated, 0.0)
    if query_norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPS)
        weight = tl.where(is_query, tl.load(query_norm + lanes, lanes < SIZE), tl.load(key_norm + lanes, lanes < SIZE))
        x = tl.where(is_value, x, x * factor * weight)
        paired = lanes < 2 * HALF
        weight = tl.where(is_query, tl.load(query_norm + partners, paired), tl.load(key_norm + partners, paired))
        partner = partner * factor * weight
    if rotation is not None:
        angles = rotation + token * (2 * HALF) + tl.minimum(lanes, partners)
        cos, sin = tl.load(angles, rotated), tl.load(angles + HALF, rotated)
        x = tl.where(rotated, x * cos + tl.where(lanes < HALF, -partner, partner) * sin, x)
    if query_scales is not None:
        x *= tl.load(query_scales + token, (token < tokens) & is_query, 1.0)
    # A query or key that overflows its type becomes NaN, and so does the key of such a value: see the reference.
    dtype: tl.constexpr = queries.dtype.element_ty
    INT8: tl.constexpr = keys.dtype.element_ty == tl.int8
    own_value = tl.load(qkv + (rows + KV_HEADS) * SIZE + lanes, present & ~is_query & ~is_value, 0.0)
    x = round_to(tl.where(is_value | (_fits(x, dtype) & _fits(own_value, dtype)), x, float("nan")), dtype)
    if INT8 and SIZE >= _ROTATION:
        x = tl.where(is_value | (lanes >= SIZE // _ROTATION * _ROTATION), x, rotate(x))

    table = tl.load(places + 3 * token + _TABLE, token < tokens, -1)
    index = tl.load(places + 3 * token + _INDEX, token < tokens, 0)
    kv_head = head - QUERIES - tl.where(is_value, KV_HEADS, 0)
    page = tl.load(tables + table * table_width + index // _PAGE, table >= 0, 0)
    start = ((kv_head + tl.cast(layer, tl.int64) * KV_HEADS) * pages + page) * (_PAGE * (WIDTH + INT8 * _SCALE_BYTES))
    tl.store(queries + (token * QUERIES + head) * SIZE + lanes, x, present & is_query)
    writes_key, writes_value = (table >= 0) & ~is_query & ~is_value, (table >= 0) & is_value
    if INT8:
        x, scales = _round_to_levels(tl.where(present, x, 0.0))
        tl.store(_scales_at(keys + start, index, WIDTH), scales, writes_key)
        tl.store(_scales_at(values + start, index, WIDTH), scales, writes_value)
    entries = start + index % _PAGE * WIDTH + lanes
    tl.store(keys + entries, x, present & writes_key)
    tl.store(values + entries, x, present & writes_value)


@triton.jit(do_not_specialize=["tokens", "layer", "pages", "table_width", "mask_width"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tables: tl.tensor, places: tl.tensor, mask: tl.tensor,
    outputs: tl.tensor, log_sums: tl.tensor,
    tokens: tl.tensor, layer: tl.tensor, pages: tl.tensor, table_width: tl.tensor, mask_width: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Write one split's `outputs` `[tokens, queries, splits, size]` and the logs of its softmax sums."""
    TOKENS: tl.constexpr = ROWS // GROUP
    first, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    # The host does not know where one sequence's tokens end, so every token gets a program. The first of a run
    # with one page table serves the run, up to the next multiple of TOKENS, and the others leave.
    table = tl.load(places + 3 * first + _TABLE)
    if tl.load(places + 3 * (first - 1) + _TABLE, first % TOKENS != 0, table + 1) == table:
        return
    rows, lanes = tl.arange(0, ROWS), tl.arange(0, LANES)
    token = first + rows // GROUP
    limit = tl.minimum(first - first % TOKENS + TOKENS, tokens)
    same = tl.load(places + 3 * token + _TABLE, token < limit, table + 1) == table
    served = token < tl.min(tl.where(same, limit, token))
    heads = (token * KV_HEADS + kv_head) * GROUP + rows % GROUP
    in_head = (lanes < SIZE)[None, :]
    query = tl.load(queries + heads[:, None] * SIZE + lanes[None, :], served[:, None] & in_head, 0.0)
    INT8: tl.constexpr = keys.dtype.element_ty == tl.int8
    if INT8:
        query_units = tl.maximum(tl.max(tl.abs(query), 1, keep_dims=True), 1e-30)
        query = (query / query_units).to(tl.float16)
        units = tl.full((ROWS,), 0, tl.float32)  # The output is kept as a multiple of these.

    ends = tl.load(places + 3 * token + _END, served, 0).to(tl.int32)
    ends = tl.where(table >= 0, ends, 0)
    begin, end = 0, tl.max(ends)
    if WINDOW:
        begins = tl.load(places + 3 * token + _INDEX, served, 0).to(tl.int32) - (WINDOW - 1)
        begin = tl.maximum(tl.min(tl.where(served, begins, end)), 0)
    share = ((end - begin + splits * KEYS - 1) // (splits * KEYS)) * KEYS
    begin += split * share
    end = tl.minimum(begin + share, end)

    PAGE_SIZE: tl.constexpr = _PAGE * (WIDTH + INT8 * _SCALE_BYTES)
    base = (kv_head + tl.cast(layer, tl.int64) * KV_HEADS) * pages * PAGE_SIZE
    peak = tl.full((ROWS,), -1e30, tl.float32)  # Finite, so that a row which sees nothing stays 0, not NaN.
    total = tl.full((ROWS,), 0, tl.float32)
    output = tl.full((ROWS, LANES), 0, tl.float32)
    for start in range(loop_bound(begin), loop_bound(end), KEYS):
        columns = start + tl.arange(0, KEYS)
        page = tl.load(tables + table * table_width + columns // _PAGE, columns < end, 0)
        starts = page.to(tl.int64) * PAGE_SIZE
        offsets = starts + columns % _PAGE * WIDTH
        entries, live = offsets[:, None] + lanes[None, :], (columns < end)[:, None] & in_head
        key = tl.load(keys + base + entries, live, 0.0).to(query.dtype)
        scores = add_product(query, tl.trans(key), tl.full((ROWS, KEYS), 0, tl.float32)) * SCALE
        if INT8:
            scores *= query_units * tl.load(_scales_at(keys + base + starts, columns, WIDTH), columns < end, 0.0)
        if SOFTCAP != 0:
            scores = SOFTCAP - 2 * SOFTCAP / (tl.exp(scores * (2 / SOFTCAP)) + 1)
        visible = columns[None, :] < ends[:, None]
        if WINDOW:
            visible &= columns[None, :] >= begins[:, None]
        if mask is not None:
            in_mask = served[:, None] & (columns < end)[None, :]
            visible &= tl.load(mask + token[:, None] * mask_width + columns[None, :], in_mask, False)
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        value = tl.load(values + base + entries, live, 0.0).to(query.dtype)
        # 0 * NaN is NaN, so hidden values are cleared; a visible one has already spoilt its key's score.
        if INT8:
            scales = tl.load(_scales_at(values + base + starts, columns, WIDTH), columns < end, 0.0)
            weights, decay = tl.where(weights > 0, weights * scales, 0.0), decay * units
            units = tl.maximum(tl.maximum(decay, tl.max(weights, 1)), 1e-30)
            weights, decay = weights / units[:, None], decay / units
        else:
            value = tl.where(tl.abs(value.to(tl.float32)) < float("inf"), value, 0.0)
        output = add_product(round_to(weights, value.dtype), value, output * decay[:, None])

    parts = heads * splits + split
    if INT8:
        output *= units[:, None]
    output /= tl.where(total == 0, 1.0, total)[:, None]
    tl.store(outputs + parts[:, None] * SIZE + lanes[None, :], output, served[:, None] & in_head)
    tl.store(log_sums + parts, peak + tl.log(total), served)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    outputs: tl.tensor, log_sums: tl.tensor, sinks: tl.tensor, merged: tl.tensor, splits: tl.tensor,
    QUERIES: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Average one head's splits, each weighted by its softmax sum."""
    head, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    parts, present = head * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    logs = tl.load(log_sums + parts, present, float("-inf"))
    peak = tl.maximum(tl.max(logs), -1e30)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head % QUERIES) - peak)
    output = tl.load(outputs + parts[:, None] * SIZE + lanes[None, :], present[:, None] & (lanes < SIZE), 0.0)
    output = tl.sum(output * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(merged + head * SIZE + lanes, output, lanes < SIZE)


def _tile(group: int, lanes: int, dtype: torch.dtype, masked: bool, decoding: bool) -> Tile:
    """A tile of `_attend` that stays in registers and in 64 KiB of shared memory."""
    # Float32 goes without tensor cores, which would round it, and each byte of a mask needs its own address.
    if dtype == torch.float32 or masked or lanes > 256:
        rows, keys = 16, 16
    elif lanes > 128:
        rows, keys = 16 if decoding else 32, 32
    else:
        rows, keys = 16 if decoding else 64, 64 if dtype != torch.int8 and (decoding or lanes <= 64) else 32
    return {
        "ROWS": max(rows, power_of_two(group)),
        "KEYS": 64 if INTERPRETED else keys,
        "num_warps": 8 if lanes > 128 else 4,
        "num_stages": 1 if lanes > 128 and dtype == torch.float32 else 2,
    }


@operator("triton_attention", contract.ARGUMENTS, contract.attention_shape, mutates=("keys", "values"))
def attention(
    qkv: Tensor, keys: Tensor, values: Tensor, tables: Tensor, layer: int, places: Tensor,
    rotation: Tensor | None, mask: Tensor | None, queries: int, size: int, scale: float, window: int,
    softcap: float, query_norm: Tensor | None, key_norm: Tensor | None, eps: float, sinks: Tensor | None,
    query_scales: Tensor | None, writes: bool,
) -> Tensor:  # fmt: skip
    if not (keys.is_contiguous() and values.is_contiguous() and tables.is_contiguous()):
        raise ValueError("the cache must be contiguous")
    if keys.shape[3:] != (shape := contract.page_shape(size, keys.dtype)):
        raise ValueError(f"pages of {keys.dtype} must have the shape {shape}, not {tuple(keys.shape[3:])}")
    qkv, places = qkv.contiguous(), places.contiguous()
    optional = rotation, mask, query_norm, key_norm, sinks, query_scales
    rotation, mask, query_norm, key_norm, sinks, query_scales = (
        None if tensor is None else tensor.contiguous() for tensor in optional
    )
    tokens, pages, (sequences, table_width) = qkv.shape[0], keys.shape[2], tables.shape
    # What belongs to the architecture is compiled in, so it must not stay symbolic.
    queries, size, kv_heads = int(queries), int(size), int(keys.shape[1])
    lanes = max(16, power_of_two(size))
    sizes = {"SIZE": size, "WIDTH": round_up(size, contract.PAGE), "LANES": lanes}

    prepared = (keys if keys.is_floating_point() else qkv).new_empty(tokens, queries, size)
    rows = 256 if INTERPRETED else max(1, 512 // lanes)
    new_heads = kv_heads if writes else 0
    wrap_triton(_prepare)[(divide_up(tokens * (queries + 2 * new_heads), rows),)](
        qkv, places, rotation, query_norm, key_norm, query_scales, prepared, keys, values, tables,
        tokens, layer, pages, table_width, QUERIES=queries, KV_HEADS=new_heads,
        HALF=0 if rotation is None else int(rotation.shape[1]) // 2, EPS=float(eps), ROWS=rows, **sizes,
    )  # fmt: skip

    most_splits = torch.sym_min(divide_up(table_width * contract.PAGE, _CAPACITY_PER_SPLIT), _MOST_SPLITS)
    splits = torch.sym_min(most_splits, torch.sym_max(1, _PROGRAMS // torch.sym_max(1, tokens * kv_heads)))
    parts = tokens * queries * splits  # Flat, or tracing would guard on whether a dimension `splits` is 1.
    outputs, log_sums = qkv.new_empty(parts * size), qkv.new_empty(parts)
    group = queries // kv_heads
    few, many = (_tile(group, lanes, keys.dtype, mask is not None, decoding) for decoding in (True, False))
    for tile, chosen in tiles_by_rows(tokens, sequences, few, many):
        wrap_triton(_attend)[(chosen * tokens, kv_heads, splits)](
            prepared, keys, values, tables, places, mask, outputs, log_sums,
            tokens, layer, pages, table_width, 0 if mask is None else mask.shape[1],
            GROUP=group, KV_HEADS=kv_heads, SCALE=float(scale), WINDOW=int(window), SOFTCAP=float(softcap),
            **sizes, **tile,
        )  # fmt: skip
    if sinks is None and statically_known_true(splits == 1):
        return outputs.view(tokens, queries * size)
    merged = qkv.new_empty(tokens, queries * size)
    wrap_triton(_merge)[(tokens * queries,)](
        outputs, log_sums, sinks, merged, splits, QUERIES=queries, SIZE=size, SPLITS=_MOST_SPLITS, LANES=lanes
    )
    return merged
