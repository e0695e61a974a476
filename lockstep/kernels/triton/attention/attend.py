"""The second launch of attention, which does the tasks of the plan.

A run with one share walks all its spans and writes the result. Otherwise its spans become parts, whose sums are
stored. Each part is one span, except that the first also takes the leading spans that have no slot of their own.
The last share to finish folds the parts in order, so no program ever waits for another.
"""

import triton
import triton.language as tl

from lockstep.kernels.formats.int8_pages import SCALE_BYTES
from lockstep.kernels.ops import attention as contract
from lockstep.kernels.triton.arithmetic import add_product, loop_bound
from lockstep.kernels.triton.attention.plan import read_task, seen_keys, starts_run
from lockstep.kernels.triton.attention.prepare import scales_at
from lockstep.kernels.triton.attention.softmax import add_block, average, fold, no_sums, to_scores
from lockstep.kernels.triton.attention.spans import first_key, span_of

_TABLE, _PAGE, _SCALE_BYTES = map(tl.constexpr, (contract.TABLE, contract.PAGE, SCALE_BYTES))


@triton.jit
def _products_in_steps(
    queries: tl.tensor, present: tl.tensor, keys: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Multiply the float32 rows at two columns of addresses. Whole rows would not fit in a thread's registers."""
    products = tl.full((queries.shape[0], keys.shape[0]), 0, tl.float32)
    for done in range(0, SIZE, STEP):
        lanes = done + tl.arange(0, STEP)[None, :]
        query = tl.load(queries + lanes, present[:, None] & (lanes < SIZE), 0.0)
        key = tl.load(keys + lanes, live[:, None] & (lanes < SIZE), 0.0)
        products = add_product(query, tl.trans(key), products)
    return products


@triton.jit
def _walk(
    query: tl.tensor, query_at: tl.tensor, present: tl.tensor, query_units: tl.tensor,
    keys: tl.tensor, values: tl.tensor, table: tl.tensor,
    mask: tl.tensor, mask_rows: tl.tensor, begins: tl.tensor, ends: tl.tensor, begin: tl.tensor, end: tl.tensor,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The folded sums over one head's keys from `begin` to `end`. Each row sees those from `begins` to `ends`."""
    ROWS: tl.constexpr = query.shape[0]
    LANES: tl.constexpr = query.shape[1]
    INT8: tl.constexpr = keys.dtype.element_ty == tl.int8
    columns, lanes = tl.arange(0, KEYS), tl.arange(0, LANES)[None, :]
    peak, total, output = no_sums(ROWS, LANES)
    span_peak, span_total, span_output = no_sums(ROWS, LANES)
    units = tl.full((ROWS,), 0, tl.float32)
    # This is one loop for all spans, so that the loads run ahead across their ends.
    for block in tl.range(loop_bound(begin // KEYS), loop_bound((end + KEYS - 1) // KEYS), disable_licm=True):
        start = tl.cast(block, tl.int32) * KEYS
        # At the loop's end, Triton would let this branch read a product that an H100 is still computing.
        if (start > begin) & (start == first_key(span_of(start, WINDOW), WINDOW)):
            in_ones = span_output * units[:, None] if INT8 else span_output
            peak, total, output = fold(peak, total, output, span_peak, span_total, in_ones)
            span_peak = no_sums(ROWS, LANES)[0]  # Under this peak the span's other sums count for nothing.
        live = columns < end - start
        if WINDOW:
            live &= columns >= begin - start
        pages = tl.load(table + block * (KEYS // _PAGE) + columns // _PAGE, live, 0)
        pages = pages.to(tl.int64) * (_PAGE * (WIDTH + INT8 * _SCALE_BYTES))
        entries, held = (pages + columns % _PAGE * WIDTH)[:, None], live[:, None] & (lanes < SIZE)
        if query.dtype == tl.float32:
            products = _products_in_steps(
                query_at, present, keys + entries, live, SIZE, 128 if LANES >= 128 else min(LANES, 32)
            )
        else:
            key = tl.load(keys + (entries + lanes), held, 0.0).to(query.dtype)
            products = add_product(query, tl.trans(key), tl.full((ROWS, KEYS), 0, tl.float32))
        value = tl.load(values + (entries + lanes), held, 0.0).to(query.dtype)
        scales = None
        if INT8:
            products *= query_units[:, None] * tl.load(scales_at(keys + pages, columns, WIDTH), live, 0.0)[None, :]
            scales = tl.load(scales_at(values + pages, columns, WIDTH), live, 0.0)
        visible = columns[None, :] < (ends - start)[:, None]
        if WINDOW:
            visible &= columns[None, :] >= (begins - start)[:, None]
        if mask is not None:
            visible &= tl.load(mask + (mask_rows + start)[:, None] + columns[None, :], visible, False)
            # A mask may hide entries that were never written, and 0 * NaN is NaN.
            value = tl.where(tl.abs(value.to(tl.float32)) < float("inf"), value, 0.0)
        scores = tl.where(visible, to_scores(products, SCALE, SOFTCAP), float("-inf"))
        span_peak, span_total, span_output, units = add_block(
            span_peak, span_total, span_output, units, scores, value, scales
        )
    return fold(peak, total, output, span_peak, span_total, span_output * units[:, None] if INT8 else span_output)


@triton.jit
def _heads(rows: tl.tensor, GROUP: tl.constexpr, QUERIES: tl.constexpr) -> tl.tensor:
    """Where the query heads of a tile's rows lie in `[tokens * queries]`, counted from that of its first row."""
    return rows // GROUP * QUERIES + rows % GROUP


@triton.jit
def _store_results(
    outputs: tl.tensor, sinks: tl.tensor, first_head: tl.tensor, rows: tl.tensor, height: tl.tensor,
    peak: tl.tensor, total: tl.tensor, output: tl.tensor,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.arange(0, output.shape[1])[None, :]
    output = average(peak, total, output, sinks, first_head % QUERIES + rows % GROUP)
    entries = _heads(rows, GROUP, QUERIES)[:, None] * SIZE + lanes
    tl.store(outputs + first_head.to(tl.int64) * SIZE + entries, output, (rows < height)[:, None] & (lanes < SIZE))


@triton.jit
def _fold_parts(
    part_outputs: tl.tensor, part_sums: tl.tensor, room: tl.tensor, rows: tl.tensor, height: tl.tensor,
    parts: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr, PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold some rows of a run's parts. Other programs wrote them, so they are read past the L1 cache."""
    lanes = tl.arange(0, LANES)[None, :]
    peak, total, output = no_sums(rows.shape[0], LANES)
    for done in range(0, loop_bound(parts), PARTS):
        for ahead in tl.static_range(PARTS):
            own, stored = room + (done + ahead) * height + rows, rows < tl.where(done + ahead < parts, height, 0)
            peak, total, output = fold(
                peak, total, output,
                tl.load(part_sums + 2 * own, stored, -1e30, cache_modifier=".cg"),
                tl.load(part_sums + 2 * own + 1, stored, 0.0, cache_modifier=".cg"),
                tl.load(
                    part_outputs + (own[:, None] * SIZE + lanes), stored[:, None] & (lanes < SIZE), 0.0,
                    cache_modifier=".cg",
                ),
            )  # fmt: skip
    return peak, total, output


@triton.jit(do_not_specialize=["tokens", "layer", "pages", "table_width", "mask_width", "slots"])
def attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tables: tl.tensor, places: tl.tensor, mask: tl.tensor,
    outputs: tl.tensor, query_units: tl.tensor, sinks: tl.tensor, plan: tl.tensor, arrivals: tl.tensor,
    part_outputs: tl.tensor, part_sums: tl.tensor,
    tokens: tl.tensor, layer: tl.tensor, pages: tl.tensor, table_width: tl.tensor, mask_width: tl.tensor,
    slots: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, KEYS: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, FOLDED_ROWS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """The parts of a run and key head are `[slots, rows, SIZE]` outputs and `[slots, rows, 2]` sums."""
    LONGEST: tl.constexpr = ROWS // GROUP
    QUERIES: tl.constexpr = GROUP * KV_HEADS
    PAGE_SIZE: tl.constexpr = _PAGE * (WIDTH + (keys.dtype.element_ty == tl.int8) * _SCALE_BYTES)
    kv_head, programs = tl.program_id(0) % KV_HEADS, tl.num_programs(0) // KV_HEADS
    base = (kv_head + tl.cast(layer, tl.int64) * KV_HEADS) * pages * PAGE_SIZE
    rows, lanes = tl.arange(0, ROWS), tl.arange(0, LANES)[None, :]
    # A program has more than one task only if the tokens of some sequence lie scattered over the pass.
    for task in tl.range(
        loop_bound(tl.program_id(0) // KV_HEADS), loop_bound(tl.load(plan)), loop_bound(programs), disable_licm=True
    ):
        first, share, shares = read_task(plan, task)
        token, first_head = first + rows // GROUP, first * QUERIES + kv_head * GROUP
        table = tables + tl.load(places + 3 * first + _TABLE) * table_width
        begins, ends = seen_keys(places, token, token < tokens, WINDOW)
        is_next = (token > first) & starts_run(places, token, token < tokens, LONGEST)
        height = tl.min(tl.where(is_next, rows, LONGEST * GROUP))  # So many rows belong to the run.
        ends = tl.where(rows < height, ends, 0)
        begin, end = seen_keys(places, first, True, WINDOW)[0], tl.max(ends)
        heads = _heads(rows, GROUP, QUERIES)
        query_at = queries + first_head.to(tl.int64) * SIZE + heads[:, None] * SIZE
        query = tl.load(query_at + lanes, (token < tokens)[:, None] & (lanes < SIZE), 0.0)
        units = None if query_units is None else tl.load(query_units + first_head + heads, token < tokens, 0.0)

        last_span = span_of(tl.maximum(end - 1, begin), WINDOW)
        parts = tl.where(shares == 1, 1, tl.minimum(last_span - span_of(begin, WINDOW) + 1, slots)).to(tl.int32)
        room = (first * QUERIES + kv_head * height) * slots  # The run's parts start at this row of the scratch.
        for part in tl.range(loop_bound(share), loop_bound(parts), loop_bound(shares), disable_licm=True):
            span = last_span - (parts - 1 - part)
            peak, total, output = _walk(
                query, query_at, token < tokens, units, keys + base, values + base, table,
                mask, token.to(tl.int64) * mask_width, begins, ends,
                tl.where(part == 0, begin, first_key(span, WINDOW)), tl.minimum(first_key(span + 1, WINDOW), end),
                SIZE, WIDTH, SCALE, WINDOW, SOFTCAP, KEYS,
            )  # fmt: skip
            if shares == 1:
                _store_results(outputs, sinks, first_head, rows, height, peak, total, output, GROUP, QUERIES, SIZE)
            else:
                own = room + part * height
                tl.store(part_sums + 2 * (own + rows), peak, rows < height)
                tl.store(part_sums + 2 * (own + rows) + 1, total, rows < height)
                entries = part_outputs + own * SIZE + (rows[:, None] * SIZE + lanes)
                tl.store(entries, output, (rows < height)[:, None] & (lanes < SIZE))

        if shares > 1:
            tl.debug_barrier()  # One thread announces the stores of all, so they must have been made.
            if tl.atomic_add(arrivals + first_head, 1, sem="acq_rel", scope="gpu") == shares - 1:
                for done in tl.range(0, loop_bound(height), FOLDED_ROWS, disable_licm=True):
                    some = done + tl.arange(0, FOLDED_ROWS)
                    sums = _fold_parts(part_outputs, part_sums, room, some, height, parts, SIZE, LANES, PARTS)
                    _store_results(
                        outputs, sinks, first_head, some, height, sums[0], sums[1], sums[2], GROUP, QUERIES, SIZE
                    )
