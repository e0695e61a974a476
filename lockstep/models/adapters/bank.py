"""The memory of the loaded adapters. Its addresses are fixed, so a compiled step sees what is written there later."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lockstep.kernels.ops.adapters import PANEL, Adapters, Term
from lockstep.models.decoder import Decoder
from lockstep.models.layers.basic import Site
from lockstep.support.memory import HUGE_PAGE, allocate_lazily, discard
from lockstep.support.sizes import round_up

_MOST_TERMS = 4  # No product fuses more modules than a delta network's input does.


class Room(NamedTuple):
    slots: int
    max_rank: int


class AdapterBank(nn.Module):
    """A slot for each adapter. It starts without memory, and on a CPU a slot takes none until it is written.

    The Triton kernels follow addresses, so for them each adapter is a tensor of its own, made when it is loaded.
    """

    table: Tensor
    weights: Tensor | None

    def __init__(self, model: Decoder, room: Room) -> None:
        super().__init__()
        self.room, self._slot_bytes = room, _most_bytes(model, room.max_rank)
        self._tensors: dict[int, Tensor] = {}
        shape = room.slots, model.sites, _MOST_TERMS, len(Term._fields)
        weights = torch.empty(room.slots * self._slot_bytes, dtype=torch.uint8, device="meta")
        self.register_buffer("table", torch.empty(shape, dtype=torch.int64, device="meta"))
        self.register_buffer("weights", None if model.storage.backend == "triton" else weights)

    @torch.inference_mode(False)  # Whatever the caller's mode, the compute thread must be able to write to them.
    def allocate(self, device: torch.device) -> None:
        allocate_lazily(self, device, "the room for max_loras adapters")

    def adapters(self, slots: Tensor, in_use: Tensor) -> Adapters:
        return Adapters(slots, self.table, self.weights, in_use, self.room.max_rank)

    def write(self, slot: int, sites: Mapping[int, list[Term]], weights: Tensor) -> None:
        """Fill a slot that no running sequence uses. Whatever can fail comes before it changes."""
        assert len(weights) <= self._slot_bytes
        own = weights.to(self.table.device)
        origin = own.data_ptr() if self.weights is None else slot * self._slot_bytes
        table = torch.zeros_like(self.table[slot], device="cpu")
        for site, terms in sites.items():
            table[site, : len(terms)] = table.new_tensor([term._replace(offset=origin + term.offset) for term in terms])
        self.clear(slot)
        self.table[slot] = table
        if self.weights is None:
            self._tensors[slot] = own
        else:
            self.weights[origin : origin + len(own)] = own

    def clear(self, slot: int) -> None:
        """Empty a slot, and hand its memory back."""
        self.table[slot] = 0
        self._tensors.pop(slot, None)
        if self.weights is not None:
            discard(self.weights[slot * self._slot_bytes :][: self._slot_bytes])

    def close(self) -> None:
        self._tensors.clear()


def _most_bytes(model: Decoder, rank: int) -> int:
    """The size of a slot. No adapter of this rank takes more, even in float32 and on every part."""
    parts = (part for name, part in model.parts.items() if part.attribute == "matrix" and ".experts." not in name)
    numbers = 0
    for site, terms in (Counter(part.owner for part in parts) | Counter([model.head])).items():
        assert isinstance(site, Site)
        numbers += terms * round_up(rank, PANEL) * (site.matrix.rows + site.matrix.columns + 2 * PANEL + 1)
    return round_up(4 * numbers, HUGE_PAGE)
