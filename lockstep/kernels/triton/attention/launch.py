"""The attention op: it sizes the grids and the scratch memory from shapes alone."""

import torch
import triton
from torch import Tensor

from lockstep.kernels.ops import attention as contract
from lockstep.kernels.triton.attention.attend import attend
from lockstep.kernels.triton.attention.prepare import prepare
from lockstep.kernels.triton.attention.spans import SPAN, block_size
from lockstep.kernels.triton.ops import (
    INTERPRETED,
    all_registers,
    operator,
    power_of_two,
    target_architecture,
    targets_amd,
    wrap_triton,
)
from lockstep.kernels.triton.tiles import Tile, tiles
from lockstep.support.sizes import divide_up, round_up

# The parts of a pass take at most so many float32 numbers, and those of one head so many slots. Neither changes a bit.
_SCRATCH, _MOST_SLOTS = 2**23, 128


def _tiles(tokens: int, group: int, size: int, lanes: int, dtype: torch.dtype, masked: bool) -> list[tuple[Tile, int]]:
    """As `tiles`, with room for the query heads of at least one token, and with changes that avoid spills."""
    gpu = target_architecture()
    if dtype == torch.float32 or masked:  # These need many registers: each byte of a mask has its own address.
        entry = "attention, float32 or masked"
    elif lanes > 128:
        entry = "attention, heads of 256" if lanes == 256 else "attention, wider heads"
    elif gpu == 90:
        entry = "attention"
    else:  # Those tiles fit only an H100, whose tensor cores read the queries from shared memory.
        entry = "attention, other GPUs"

    def fit(tile: Tile) -> Tile:
        warps = tile["num_warps"]
        if (masked and lanes <= 64) or (dtype == torch.int8 and targets_amd()):  # More warps get fewer registers each.
            warps = min(warps, 4)
        elif gpu == 100 and triton.__version__.startswith("3.6."):  # With fewer, its prefill runs out of registers.
            warps = max(warps, 8)
        fitted = tile | {"ROWS": max(tile["ROWS"], power_of_two(group)), "num_warps": warps}
        if dtype in (torch.float32, torch.int8) or size < lanes:
            fitted |= all_registers(warps)
        return fitted

    return [(fit(tile), chosen) for tile, chosen in tiles(entry, tokens)]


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
    queries, size, kv_heads, window = int(queries), int(size), int(keys.shape[1]), int(window)
    group, lanes, is_int8 = queries // kv_heads, max(16, power_of_two(size)), keys.dtype == torch.int8
    sizes = {"SIZE": size, "WIDTH": round_up(size, contract.PAGE), "LANES": lanes, "WINDOW": window}

    choices = _tiles(tokens, group, size, lanes, keys.dtype, mask is not None)
    longest = sum(chosen * (tile["ROWS"] // group) for tile, chosen in choices)
    programs = sum(chosen * divide_up(tile["PROGRAMS"], kv_heads) for tile, chosen in choices)
    # Nested minima of symbolic sizes take long to trace, so no size or grid is worked out from `slots`.
    most_slots = min(_MOST_SLOTS, window // SPAN + 2) if window else _MOST_SLOTS
    spans = torch.sym_min(divide_up(torch.sym_max(1, table_width), SPAN // contract.PAGE), most_slots)
    most_parts = _SCRATCH // size
    slots = torch.sym_min(spans, most_parts // (tokens * queries + 1))
    parts = torch.sym_min(tokens * queries * most_slots, most_parts)

    prepared = qkv.new_empty(tokens * queries * size, dtype=torch.float16 if is_int8 else keys.dtype)
    query_units = qkv.new_empty(tokens * queries) if is_int8 else None
    most_tasks = tokens + max(divide_up(tile["PROGRAMS"], kv_heads) for tile, _ in choices)
    plan, arrivals = tables.new_empty(1 + 3 * most_tasks), tables.new_empty(tokens * queries)
    new_heads = kv_heads if writes else 0
    for tile, chosen in tiles("attention, preparing", tokens):
        rows = 256 if INTERPRETED else max(1, tile["NUMBERS"] // lanes)
        wrap_triton(prepare)[(chosen * (1 + divide_up(tokens * (queries + 2 * new_heads), rows)),)](
            qkv, places, rotation, query_norm, key_norm, query_scales, prepared, query_units, keys, values, tables,
            plan, arrivals, tokens, layer, pages, table_width, longest, programs, slots,
            QUERIES=queries, KV_HEADS=new_heads, HALF=0 if rotation is None else int(rotation.shape[1]) // 2,
            EPS=float(eps), ROWS=rows, num_warps=tile["num_warps"], **sizes,
        )  # fmt: skip

    outputs = qkv.new_empty(tokens, queries * size)
    part_outputs, part_sums = qkv.new_empty(parts * size), qkv.new_empty(parts * 2)
    for tile, chosen in choices:
        runs = torch.sym_min(tokens, divide_up(tokens, tile["ROWS"] // group) + sequences)
        tasks = runs + torch.sym_min(tokens * (spans - 1), divide_up(tile["PROGRAMS"], kv_heads))
        # While folding, each thread loads 32 numbers at once.
        folded_rows = min(tile["ROWS"], max(1, 1024 * tile["num_warps"] // (tile["PARTS"] * lanes)))
        wrap_triton(attend)[(chosen * tasks * kv_heads,)](
            prepared, keys, values, tables, places, mask, outputs, query_units, sinks, plan, arrivals,
            part_outputs, part_sums, tokens, layer, pages, table_width, 0 if mask is None else mask.shape[1], slots,
            GROUP=group, KV_HEADS=kv_heads, SCALE=float(scale), SOFTCAP=float(softcap),
            KEYS=block_size(lanes, keys.dtype), ROWS=tile["ROWS"], FOLDED_ROWS=folded_rows, PARTS=tile["PARTS"],
            **{option: value for option, value in tile.items() if option.islower()}, **sizes,
        )  # fmt: skip
    return outputs
