"""What LoRA adapters add to a product or to an embedding: `(x @ A.T * scales) @ B.T`, for each row with its own.

Each product and each embedding is a site, with a number, and each loaded adapter has a slot. `table[slot, site]` lists
that adapter's terms there, such as one for the queries and one for the values. So loading one changes only data.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.formats.matrix import DENSE_FORMATS
from lockstep.kernels.library import declare, library
from lockstep.support.sizes import round_up

NO_ADAPTER = -1  # This is the slot of a row that has none.
PANEL = 16
_DTYPES = list(DENSE_FORMATS.values())


class Term(NamedTuple):
    """One row of the table. From `offset` on, the weights hold three arrays:

        scales   [hidden]                   float32
        A        [hidden / 16, inputs, 16]  in `format`
        B        [panels, rank, 16]         in `format`, for the outputs from `16 * first_panel` on

    Output j sums `B[j, k] * h[step * k + j % step]` over k. A step of 2 serves gates and values that alternate.
    """

    offset: int  # It counts bytes. On the Triton back end it is an address, so that no memory need be set aside.
    format: int
    inputs: int
    rank: int  # It is 0 in a row that is not used.
    step: int
    first_panel: int
    panels: int

    @property
    def hidden(self) -> int:
        return round_up(self.rank * self.step, PANEL)


class Adapters(NamedTuple):
    """The loaded adapters, and which of them each row of a product has."""

    slots: Tensor  # It is int64 `[rows]`.
    table: Tensor  # It is int64 `[slots, sites, terms, 7]`.
    weights: Tensor | None  # They are bytes. The Triton back end has none.
    in_use: Tensor  # If this is empty, no row has an adapter, and a GPU launches nothing for them.
    max_rank: int
    site: int = 0


def operands(adapters: Adapters | None) -> tuple[Tensor | None, Tensor | None, Tensor | None, int]:
    """The arguments by which a C++ op is given adapters."""
    return (adapters.slots, adapters.table, adapters.weights, adapters.site) if adapters else (None, None, None, 0)


def triton_operands(adapters: Adapters | None) -> tuple[Tensor | None, Tensor | None, Tensor | None, int, int]:
    """The arguments by which a Triton op is given adapters."""
    if adapters is None:
        return None, None, None, 0, 0
    return adapters.slots, adapters.table, adapters.in_use, adapters.site, adapters.max_rank


def pack_term(scales: Tensor, a: Tensor, b: Tensor, first_output: int) -> tuple[Term, Tensor]:
    """A term at offset 0, and its bytes. `a` is `[rank * step, inputs]`, and `b` is `[outputs, rank]` of its type."""
    (first_panel, lead), rank = divmod(first_output, PANEL), b.shape[1]
    b = functional.pad(b, (0, 0, lead, -(lead + len(b)) % PANEL))
    term = Term(0, _DTYPES.index(a.dtype), a.shape[1], rank, len(a) // rank, first_panel, len(b) // PANEL)
    spare = term.hidden - len(a)
    panels = (each.unflatten(0, (-1, PANEL)).mT for each in (functional.pad(a, (0, 0, 0, spare)), b))
    arrays = functional.pad(scales.float(), (0, spare)), *panels
    return term, torch.cat([array.contiguous().flatten().view(torch.uint8) for array in arrays])


def adapt(y: Tensor, x: Tensor, adapters: Adapters | None) -> Tensor:
    """`y` plus the updates for `x`, which is `[rows, inputs]` or ids. The other back ends do this inside their ops."""
    if adapters is None:
        return y
    slots, table, weights, in_use, _, site = adapters
    update = torch.ops.lockstep.updates.default(x, slots, table, weights, in_use, site, y.shape[1])
    return torch.where(slots[:, None] == NO_ADAPTER, y, y + update)


def _updates(
    x: Tensor, slots: Tensor, table: Tensor, weights: Tensor, in_use: Tensor, site: int, outputs: int
) -> Tensor:
    """The reference. It is an operator, since which weights it reads depends on the values in the table."""
    y = x.new_zeros(len(x), round_up(outputs, PANEL), dtype=torch.float32)
    for slot in set(slots.tolist() if len(in_use) else ()) - {NO_ADAPTER}:
        rows = slots == slot
        for term in (Term(*row) for row in table[slot, site].tolist() if Term(*row).rank):
            scales, a, b = _unpack_term(term, weights)
            hidden = (x[rows] @ a.T if x.is_floating_point() else a.T[x[rows]]) * scales
            for turn in range(term.step):
                own = slice(term.first_panel * PANEL + turn, (term.first_panel + term.panels) * PANEL, term.step)
                y[rows, own] += hidden[:, turn :: term.step][:, : term.rank] @ b[turn :: term.step].T
    return y[:, :outputs].contiguous()


def _unpack_term(term: Term, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dtype, start, sizes = _DTYPES[term.format], term.offset + 4 * term.hidden, (term.inputs, term.rank)
    counts = [term.hidden * term.inputs, term.panels * PANEL * term.rank]
    arrays = weights[start : start + sum(counts) * dtype.itemsize].view(dtype).float().split(counts)
    a, b = (array.view(-1, size, PANEL).mT.flatten(0, 1) for array, size in zip(arrays, sizes, strict=True))
    return weights[term.offset : start].view(torch.float32), a, b


@declare(
    "updates(Tensor x, Tensor slots, Tensor table, Tensor weights, Tensor in_use, int site, int outputs) -> Tensor"
)
def _updates_shape(x: Tensor, *arguments: int) -> Tensor:
    return x.new_empty(x.shape[0], arguments[-1], dtype=torch.float32)


library.impl("updates", _updates, "CompositeExplicitAutograd")
