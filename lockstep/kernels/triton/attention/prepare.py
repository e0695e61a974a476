"""The first launch of attention: head norms, rope and the cache write, and the plan for the second."""

import triton
import triton.language as tl

from lockstep.kernels.formats.int8_pages import MOST_LEVEL, SCALE_BYTES
from lockstep.kernels.formats.rotation import ROTATION
from lockstep.kernels.ops import attention as contract
from lockstep.kernels.triton.arithmetic import ordered_sum, round_to
from lockstep.kernels.triton.attention.plan import write_plan
from lockstep.kernels.triton.rotation import rotate

_TABLE, _INDEX, _PAGE = map(tl.constexpr, (contract.TABLE, contract.INDEX, contract.PAGE))
_MOST_LEVEL, _SCALE_BYTES, _ROTATION = map(tl.constexpr, (MOST_LEVEL, SCALE_BYTES, ROTATION))


@triton.jit
def scales_at(page: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Where the scale of the token at `index` lies, given the address of its int8 page."""
    return (page + _PAGE * WIDTH).to(tl.pointer_type(tl.float32)) + index % _PAGE


@triton.jit
def _fits(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Whether `x` is finite when rounded to `dtype`."""
    return tl.abs(round_to(x, dtype).to(tl.float32)) < float("inf")


@triton.jit
def _rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A product that the compiler cannot fuse with the sum that takes it."""
    return tl.fma(a, b, 0.0)


@triton.jit
def _round_to_levels(x: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The int8 levels of each row, and its scale. See `formats.int8_pages`."""
    is_finite = largest < float("inf")
    scales = tl.div_rn(largest, _MOST_LEVEL * 1.0)
    # Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the sum.
    shifted = _rounded_product(tl.where(is_finite, x, 0.0), tl.div_rn(1.0, tl.maximum(scales, 1e-30))) + 12582912.0
    return shifted.to(tl.int32, bitcast=True).to(tl.int8), tl.where(is_finite, scales, float("nan"))


@triton.jit(do_not_specialize=["tokens", "layer", "pages", "table_width", "longest", "programs", "slots"])
def prepare(
    qkv: tl.tensor, places: tl.tensor, rotation: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    query_scales: tl.tensor, queries: tl.tensor, query_units: tl.tensor, keys: tl.tensor, values: tl.tensor,
    tables: tl.tensor, plan: tl.tensor, arrivals: tl.tensor,
    tokens: tl.tensor, layer: tl.tensor, pages: tl.tensor, table_width: tl.tensor,
    longest: tl.tensor, programs: tl.tensor, slots: tl.tensor,
    QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr,
    HALF: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of the tile is one head of one token: a query, a key or a value. `KV_HEADS` may be 0.

    With an int8 cache the products are in float16, which holds the levels exactly. A query is then divided by its
    largest value, so that it fits, and that divisor goes to `query_units`.
    """
    if tl.program_id(0) == 0:
        write_plan(plan, places, tokens, longest, programs, slots, WINDOW)
        return
    rows = (tl.program_id(0) - 1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = rows // (QUERIES + 2 * KV_HEADS), rows % (QUERIES + 2 * KV_HEADS)
    is_query, is_value = head < QUERIES, head >= QUERIES + KV_HEADS
    table = tl.load(places + 3 * token + _TABLE, token < tokens, -1)
    index = tl.load(places + 3 * token + _INDEX, token < tokens, 0)
    page = tl.load(tables + table * table_width + index // _PAGE, (table >= 0) & ~is_query, 0)

    lanes = tl.arange(0, LANES)[None, :]
    present = (token < tokens) & (lanes < SIZE)
    rotated = present & ~is_value & (lanes < 2 * HALF)
    partners = tl.where(lanes < HALF, lanes + HALF, lanes - HALF)
    x = tl.load(qkv + rows * SIZE + lanes, present, 0.0)
    partner = tl.load(qkv + rows * SIZE + partners, rotated, 0.0)
    own_value = tl.load(qkv + (rows + KV_HEADS) * SIZE + lanes, present & ~is_query & ~is_value, 0.0)
    if query_norm is not None:
        factor = tl.rsqrt(tl.fma(ordered_sum(_rounded_product(x, x)), 1 / SIZE, EPS))
        weight = tl.where(is_query, tl.load(query_norm + lanes, lanes < SIZE), tl.load(key_norm + lanes, lanes < SIZE))
        x = tl.where(is_value, x, x * factor * weight)
        paired = lanes < 2 * HALF
        weight = tl.where(is_query, tl.load(query_norm + partners, paired), tl.load(key_norm + partners, paired))
        partner = partner * factor * weight
    if rotation is not None:
        angles = rotation + token * (2 * HALF) + tl.minimum(lanes, partners)
        cos, sin = tl.load(angles, rotated), tl.load(angles + HALF, rotated)
        x = tl.where(rotated, tl.fma(x, cos, tl.where(lanes < HALF, -partner, partner) * sin), x)
    if query_scales is not None:
        x *= tl.load(query_scales + token, (token < tokens) & is_query, 1.0)
    # A query or key that overflows its type becomes NaN, and so does the key of such a value: see the reference.
    INT8: tl.constexpr = keys.dtype.element_ty == tl.int8
    dtype: tl.constexpr = tl.float32 if INT8 else keys.dtype.element_ty
    fits = _fits(x, dtype)
    x = tl.where(is_value | (fits & _fits(own_value, dtype)), x, float("nan"))

    own_query, stores_query = token * QUERIES + head, (token < tokens) & is_query
    kv_head = head - QUERIES - tl.where(is_value, KV_HEADS, 0)
    start = ((kv_head + tl.cast(layer, tl.int64) * KV_HEADS) * pages + page) * (_PAGE * (WIDTH + INT8 * _SCALE_BYTES))
    writes_key, writes_value = (table >= 0) & ~is_query & ~is_value, (table >= 0) & is_value
    if INT8:
        if SIZE >= _ROTATION:
            x = tl.where(is_value | (lanes >= SIZE // _ROTATION * _ROTATION), x, rotate(x))
        x = tl.where(present, x, 0.0)
        largest = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1, keep_dims=True)
        units = tl.maximum(largest, 1e-30)
        query = (x / units).to(tl.float16)
        x, scales = _round_to_levels(x, largest)
        tl.store(query_units + own_query, units, stores_query)
        tl.store(scales_at(keys + start, index, WIDTH), scales, writes_key)
        tl.store(scales_at(values + start, index, WIDTH), scales, writes_value)
    else:
        # Such a value is stored as 0. A token that does not see it then weighs it by 0 without getting NaN.
        x = round_to(tl.where(is_value & ~fits, 0.0, x), dtype)
        query = x
    tl.store(arrivals + own_query, 0, stores_query)
    tl.store(queries + own_query * SIZE + lanes, query, present & is_query)
    entries = start + index % _PAGE * WIDTH + lanes
    tl.store(keys + entries, x, present & writes_key)
    tl.store(values + entries, x, present & writes_value)
