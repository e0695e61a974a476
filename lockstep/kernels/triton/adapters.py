"""The updates of LoRA adapters, which `kernels.ops.adapters` describes. Their weights are float32 here.

Each program serves one row, so that a row's result does not depend on the others. A term's fields are, by their
places: 0 address, 2 inputs, 3 rank, 4 step, 5 first panel and 6 panels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.ops.adapters import PANEL
from lockstep.kernels.triton.ops import INTERPRETED, operator, wrap_triton
from lockstep.support.sizes import divide_up, round_up

_STEP = 512 if INTERPRETED else 256  # So many inputs, or outputs, are taken at once.


@triton.jit(do_not_specialize=["site"])
def _shrink(
    x: tl.tensor, slots: tl.tensor, table: tl.tensor, hidden: tl.tensor, site: tl.tensor, SITES: tl.constexpr,
    TERMS: tl.constexpr, INPUTS: tl.constexpr, HIDDEN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies a row by one panel of one term's A. If `INPUTS` is 0, `x` holds ids."""
    row, number, first = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2).to(tl.int64) * 16
    slot, lanes = tl.load(slots + row), tl.arange(0, 16)
    if slot >= 0:
        term = table + ((slot * SITES + site) * TERMS + number) * 7
        width = (tl.load(term + 3) * tl.load(term + 4) + 15) // 16 * 16
        if first < width:
            scales = tl.load(term).to(tl.pointer_type(tl.float32))
            panel = scales + width + first * tl.load(term + 2)
            if INPUTS == 0:
                totals = tl.load(panel + tl.load(x + row) * 16 + lanes)
            else:
                totals = tl.full((16,), 0, tl.float32)
                for start in range(0, INPUTS, STEP):
                    columns = start + tl.arange(0, STEP)[:, None]
                    values = tl.load(x + row * INPUTS + columns, columns < INPUTS, 0.0)
                    totals += tl.sum(values * tl.load(panel + columns * 16 + lanes[None, :], columns < INPUTS, 0.0), 0)
            tl.store(hidden + (row * TERMS + number) * HIDDEN + first + lanes, totals * tl.load(scales + first + lanes))


@triton.jit(do_not_specialize=["site"])
def _expand(
    hidden: tl.tensor, slots: tl.tensor, table: tl.tensor, y: tl.tensor, site: tl.tensor, SITES: tl.constexpr,
    TERMS: tl.constexpr, HIDDEN: tl.constexpr, STEP: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums every term's B for some outputs of a row."""
    row, outputs = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * STEP + tl.arange(0, STEP)
    slot = tl.load(slots + row)
    if slot >= 0:
        totals = tl.full((STEP,), 0, tl.float32)
        for number in range(TERMS):
            term = table + ((slot * SITES + site) * TERMS + number) * 7
            rank, step, panels = tl.load(term + 3), tl.load(term + 4), outputs // 16 - tl.load(term + 5)
            width, inside = (rank * step + 15) // 16 * 16, (panels >= 0) & (panels < tl.load(term + 6))
            b = tl.load(term).to(tl.pointer_type(tl.float32)) + width * (1 + tl.load(term + 2))
            b = b + panels * rank * 16 + outputs % 16
            own, k = hidden + (row * TERMS + number) * HIDDEN + (outputs & (step - 1)), rank * 0
            while k < rank:
                totals += tl.load(own + k * step, inside, 0.0) * tl.load(b + k * 16, inside, 0.0)
                k += 1
        tl.store(y + row * OUTPUTS + outputs, totals, outputs < OUTPUTS)


def _output(x: Tensor, *arguments: int) -> Tensor:
    return x.new_empty(x.shape[0], arguments[-2], dtype=torch.float32)


@operator(
    "triton_updates",
    "(Tensor x, Tensor slots, Tensor table, Tensor in_use, int site, int outputs, int max_rank) -> Tensor",
    _output,
)
def updates(x: Tensor, slots: Tensor, table: Tensor, in_use: Tensor, site: int, outputs: int, max_rank: int) -> Tensor:
    """The result's rows are left unwritten where they have no adapter."""
    x, y = x.contiguous(), _output(x, outputs, max_rank)
    rows, terms, width = x.shape[0] * torch.sym_min(1, in_use.shape[0]), int(table.shape[2]), round_up(2 * max_rank, 16)
    hidden = y.new_empty(x.shape[0], terms, width)
    sizes = {"SITES": int(table.shape[1]), "TERMS": terms, "HIDDEN": int(width), "STEP": _STEP}
    inputs = int(x.shape[1]) if x.ndim == 2 else 0
    wrap_triton(_shrink)[rows, terms, width // PANEL](x, slots, table, hidden, site, **sizes, INPUTS=inputs)
    wrap_triton(_expand)[rows, divide_up(outputs, _STEP)](hidden, slots, table, y, site, **sizes, OUTPUTS=int(outputs))
    return y
