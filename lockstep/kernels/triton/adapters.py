"""The updates of LoRA adapters, which `kernels.ops.adapters` describes. Their weights are float32 here.

`shrink` is a launch that multiplies each row by its adapter's A. The product's own kernel then adds B's part.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lockstep.kernels.ops.adapters import NO_ADAPTER, PANEL, Term
from lockstep.kernels.ops.norm import Norm
from lockstep.kernels.triton.arithmetic import add_product, ordered_sum, round_to
from lockstep.kernels.triton.operands import open_rows, read_rows
from lockstep.kernels.triton.ops import wrap_triton
from lockstep.support.sizes import round_up

_NO_ADAPTER, _PANEL, _FIELDS = map(tl.constexpr, (NO_ADAPTER, PANEL, len(Term._fields)))
_ADDRESS, _INPUTS, _RANK, _STEP, _FIRST_PANEL, _PANELS = (
    tl.constexpr(Term._fields.index(name)) for name in ("offset", "inputs", "rank", "step", "first_panel", "panels")
)
_LANES = tl.constexpr(256)  # A row's inputs are summed in so many lanes.


@triton.jit
def _size(term: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(term + FIELD).to(tl.int32)  # In 64 bits, a tile of indices would take twice the registers.


@triton.jit
def _open_term(term: tl.tensor) -> tuple[tl.tensor, ...]:
    """`Term.hidden`, and the addresses of the scales, A and B."""
    width = (_size(term, _RANK) * _size(term, _STEP) + (_PANEL - 1)) // _PANEL * _PANEL
    scales = tl.load(term + _ADDRESS).to(tl.pointer_type(tl.float32))
    return width, scales, scales + width, scales + width * (1 + tl.load(term + _INPUTS))


@triton.jit(do_not_specialize=["site"])
def _shrink(
    x: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, slots: tl.tensor, table: tl.tensor, hidden: tl.tensor,
    site: tl.tensor, COLUMNS: tl.constexpr, EPS: tl.constexpr, SITES: tl.constexpr, TERMS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies a row by one panel of one term's A. If `COLUMNS` is 0, `x` holds ids."""
    row, number, first = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2).to(tl.int64) * _PANEL
    slot, own = tl.load(slots + row), tl.arange(0, _PANEL)[:, None]
    if slot != _NO_ADAPTER:
        width, scales, a, _ = _open_term(table + ((slot * SITES + site) * TERMS + number) * _FIELDS)
        if first < width:
            if COLUMNS == 0:
                inputs = tl.load(table + ((slot * SITES + site) * TERMS + number) * _FIELDS + _INPUTS)
                sums = tl.load(a + first * inputs + tl.load(x + row) * _PANEL + own)
            else:
                zero = tl.full((1, 1), 0, tl.int64)
                source = open_rows(x + row * COLUMNS + zero, zero == 0, norm_weight, norm_bias, COLUMNS, EPS)
                totals = tl.full((_PANEL, _LANES), 0, tl.float32)
                for start in range(0, COLUMNS, _LANES):
                    columns = start + tl.arange(0, _LANES)[None, :]
                    weights = tl.load(a + first * COLUMNS + columns * _PANEL + own, columns < COLUMNS, 0.0)
                    totals = tl.fma(read_rows(source, norm_weight, norm_bias, start, _LANES, COLUMNS), weights, totals)
                sums = ordered_sum(totals)
            tl.store(hidden + (row * TERMS + number) * HIDDEN + first + own, sums * tl.load(scales + first + own))


@triton.jit
def add_updates(
    totals: tl.tensor, rows: tl.tensor, present: tl.tensor, outputs: tl.tensor, slots: tl.tensor, table: tl.tensor,
    hidden: tl.tensor, site: tl.tensor, SITES: tl.constexpr, TERMS: tl.constexpr, HIDDEN: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add B's part to a tile, for one adapter after another. The factors are rounded to `DTYPE`."""
    own, outputs = tl.load(slots + rows, present, _NO_ADAPTER).to(tl.int32), outputs.to(tl.int32)
    slot = tl.max(own)
    while slot != _NO_ADAPTER:
        for number in range(TERMS):
            term = table + ((slot * SITES + site) * TERMS + number) * _FIELDS
            width, _, _, b = _open_term(term)
            rank, step, panels = _size(term, _RANK), _size(term, _STEP), outputs // _PANEL - _size(term, _FIRST_PANEL)
            inside = (panels >= 0) & (panels < _size(term, _PANELS))
            first = tl.where(tl.max(inside.to(tl.int32)) > 0, 0, width)
            while first < width:
                across, down = first + tl.arange(0, _PANEL)[None, :], first + tl.arange(0, _PANEL)[:, None]
                left = tl.load(hidden + (rows * TERMS + number) * HIDDEN + across, own == slot, 0.0)
                is_used = inside & (down < rank * step) & ((down ^ outputs) & (step - 1) == 0)
                right = tl.load(b + (panels * rank + (down >> (step - 1))) * _PANEL + outputs % _PANEL, is_used, 0.0)
                part = add_product(round_to(left, DTYPE), round_to(right, DTYPE), tl.full(totals.shape, 0, tl.float32))
                totals = tl.where((own == slot) & inside, totals + part, totals)
                first += _PANEL
        slot = tl.max(tl.where(own < slot, own, _NO_ADAPTER))
    return totals


class Updates(NamedTuple):
    """A kernel's arguments for `add_updates`."""

    slots: Tensor | None = None
    table: Tensor | None = None
    hidden: Tensor | None = None
    site: int = 0
    SITES: int = 0
    TERMS: int = 0
    HIDDEN: int = 0


NO_UPDATES = Updates()


def shrink(
    x: Tensor, norm: Norm | None, slots: Tensor | None, table: Tensor | None, in_use: Tensor | None, site: int,
    max_rank: int,
) -> Updates:  # fmt: skip
    """`x` is `[rows, inputs]` or ids. A pass without adapters launches nothing here."""
    if slots is None or table is None or in_use is None or statically_known_true(in_use.shape[0] == 0):
        return NO_UPDATES
    sites, terms, width = int(table.shape[1]), int(table.shape[2]), round_up(2 * int(max_rank), PANEL)
    hidden = x.new_empty(x.shape[0], terms, width, dtype=torch.float32)
    updates, (weight, bias, eps) = Updates(slots, table, hidden, site, sites, terms, width), norm or (None, None, 0.0)
    wrap_triton(_shrink)[x.shape[0] * torch.sym_min(1, in_use.shape[0]), terms, width // PANEL](
        x, weight, bias, COLUMNS=int(x.shape[1]) if x.ndim == 2 else 0, EPS=float(eps), **updates._asdict()
    )
    return updates
