"""Turns an adapter's modules into the terms of a decoder, which may fuse, interleave, cut or split those modules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.ops.adapters import Term, pack_term
from lockstep.kernels.ops.lookup import embed
from lockstep.models.checkpoint.peft_folder import Lora, PeftFolder
from lockstep.models.config import Architecture, StoredTensor
from lockstep.models.decoder import Decoder
from lockstep.models.families.names import HEADS
from lockstep.models.inventory import is_spare
from lockstep.models.layers.basic import Embedding, Site
from lockstep.models.layers.builder import Part
from lockstep.models.sharding.ranks import Ranks

_ROWS_AT_ONCE = 1024


class _Place(NamedTuple):
    """A part of the decoder, and which of a module's outputs it has."""

    site: Site
    part: Part
    rows: Tensor


class _Share(NamedTuple):
    """What one module adds to one site on this rank. `b` has a row for each of the site's `outputs`."""

    a: Tensor
    b: Tensor
    outputs: Tensor
    scale: float


@dataclass(frozen=True)
class Fitted:
    """An adapter that has been checked against a decoder, in the form that the ops read."""

    source: PeftFolder
    is_split: bool  # True if other ranks hold other shares of it.
    table: dict[int, list[Term]]  # It has the terms of each site. Their offsets are into `weights`.
    weights: Tensor
    copies: list[tuple[str, _Place, Tensor]]  # These are the base weights that were saved with it.

    def check_copies(self) -> None:
        """Refuse copies that are not the model's weights, since PEFT would load them over those.

        This reads the weights, so no update may be running.
        """
        for module, place, copy in self.copies:
            verdicts = [int(_differs(place.site.matrix, copy[place.part.first_row :]))]
            if self.is_split:
                [verdicts] = Ranks.current().confer("adapter", *verdicts)
            if any(verdicts):
                raise self.source.refusal(f"{module}.base_layer.weight is not this model's, and cannot replace it")


def fit(source: PeftFolder, architecture: Architecture, model: Decoder, max_rank: int) -> Fitted:
    modules, shares = _Modules(source, architecture, model), defaultdict[Site, list[_Share]](list)
    taken: dict[Part, str] = {}
    with torch.device("cpu"):
        for lora in source.loras():
            places = modules.find(lora.module, (lora.a.shape[1], len(lora.b)) if lora.is_lookup else _shape(lora))
            if places and len(lora.a) > max_rank:
                raise source.refusal(f"{lora.module} has rank {len(lora.a)}, but max_lora_rank is {max_rank}")
            for site in dict.fromkeys(place.site for place in places):
                if isinstance(site, Embedding) != lora.is_lookup:
                    raise source.refusal(f"{lora.module} is {'not ' * lora.is_lookup}an embedding in this model")
                shares[site].append(_share(lora, [place for place in places if place.site is site]))
            for place in places:
                if (other := taken.setdefault(place.part, lora.module)) != lora.module:
                    raise source.refusal(f"{other} and {lora.module} are two names for one module")
        if not shares:
            raise source.refusal("it has no LoRA factors for this model's text layers")
        copies = []
        for module, copy in source.base_weights():
            if f"{module}.weight" not in HEADS and not modules.is_embedding(module):
                raise source.refusal(f"tensor {module}.base_layer.weight is not a LoRA factor")
            copies += [(module, place, copy) for place in modules.find(module, copy.shape)]
        table, arrays, size = defaultdict[int, list[Term]](list), [], 0
        for site, own in sorted(shares.items(), key=lambda item: item[0].number):  # A pass reads them in this order.
            for term, array in _terms(site, own):
                table[site.number].append(term._replace(offset=size))
                arrays.append(array)
                size += len(array)
        return Fitted(source, model.shard.ranks > 1, table, torch.cat(arrays), copies)


def _shape(lora: Lora) -> tuple[int, int]:
    return len(lora.b), lora.a.shape[1]


class _Modules:
    """Finds PEFT's modules in a decoder. They have the names of a checkpoint's tensors."""

    def __init__(self, source: PeftFolder, architecture: Architecture, model: Decoder) -> None:
        self._source, self._architecture = source, architecture
        shape = model.config.vocab_size, model.config.dim
        # A tied output layer has no weight of its own, but it can have an adapter of its own.
        head = Part(model.head, "matrix", range(len(model.vocabulary)), shape, model.vocabulary.start)
        self._parts = model.parts | {"head.weight": head}
        self._stored = defaultdict[str, list[StoredTensor]](list)
        for stored in architecture.tensors:
            for name in stored.names if stored.parts != ("head.weight",) else ():
                self._stored[name].append(stored)
        self._stored |= dict.fromkeys(HEADS, [StoredTensor(HEADS, ("head.weight",))])  # noqa: RUF024

    def is_embedding(self, module: str) -> bool:
        return any(isinstance(self._parts[own.parts[0]].owner, Embedding) for own in self._stored[f"{module}.weight"])

    def find(self, module: str, shape: Sequence[int]) -> list[_Place]:
        """The places of a module's weight, which must have this shape. A vision tower's modules have none."""
        name, places = f"{module}.weight", []
        if ".experts" in module:
            raise self._source.refusal(f"{module} belongs to a mixture's experts, which Lockstep does not adapt")
        if not self._stored[name] and not is_spare(name, self._architecture):
            raise self._source.refusal(f"this model has no module {module}")
        for stored in self._stored[name]:
            parts = [self._parts[each] for each in stored.parts]
            sizes = [part.shape[0] for part in parts]
            if list(shape) != (needed := [sum(sizes), *parts[0].shape[1:]]):
                raise self._source.refusal(f"it takes {module} to be {list(shape)}, but in this model it is {needed}")
            rows = torch.arange(shape[0])
            if stored.turns:
                rows = rows.view(-1, len(parts), stored.turns).transpose(0, 1).flatten()
            for part, own in zip(parts, rows.split(sizes), strict=True):
                assert isinstance(part.owner, Site)
                places.append(_Place(part.owner, part, own[part.first_row :][: len(part.rows)]))
        return places


def _share(lora: Lora, places: list[_Place]) -> _Share:
    site, part, rows = places[0]
    if lora.is_lookup:
        return _Share(lora.a[:, rows], lora.b, torch.arange(len(lora.b)), lora.scale)
    a = lora.a[:, part.first_column :][:, : site.matrix.columns]
    outputs = [torch.arange(own.part.rows.start, own.part.rows.stop, own.part.rows.step) for own in places]
    return _Share(a, lora.b[torch.cat([place.rows for place in places])], torch.cat(outputs), lora.scale)


def _terms(site: Site, shares: list[_Share]) -> Iterator[tuple[Term, Tensor]]:
    """Each module has a term, but a gate and a value whose outputs alternate have one together."""
    is_paired = getattr(site, "gated", False) and len(shares) == 2
    for group in [sorted(shares, key=lambda share: int(share.outputs[0]))] if is_paired else [[own] for own in shares]:
        outputs, rank = torch.cat([share.outputs for share in group]), max(len(share.a) for share in group)
        first, step = int(outputs.min()), len(group)
        scales = torch.tensor([share.scale for share in group] * rank, dtype=torch.float32)
        a, b = scales.new_zeros(rank, step, group[0].a.shape[1]), scales.new_zeros(int(outputs.max()) + 1 - first, rank)
        for turn, share in enumerate(group):
            a[: len(share.a), turn] = share.a
            b[share.outputs - first, : len(share.a)] = share.b.float()
        dtype = _number_type(torch.cat([a.flatten(), b.flatten()]), site.matrix)
        yield pack_term(scales, a.flatten(0, 1).to(dtype), b.to(dtype), first)


def _number_type(values: Tensor, base: Matrix) -> torch.dtype:
    """The type for an adapter's factors. They take 16 bits if that loses nothing, or less than `base` has lost."""
    if base.backend == "triton":
        return torch.float32
    errors = {dtype: float((values.to(dtype) - values).abs().max()) for dtype in (torch.bfloat16, torch.float16)}
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] == 0 or (base.format in SCHEMES and errors[best] < torch.inf) else torch.float32


def _differs(matrix: Matrix, copy: Tensor) -> bool:
    """Whether some row of `matrix` is further from that of `copy` than a change of number format can take it."""
    tolerance = 0.3 if matrix.format in SCHEMES else 2**-7
    for ids in torch.arange(matrix.rows, device="cpu").split(_ROWS_AT_ONCE):
        own, theirs = embed(matrix, ids.to(matrix.data.device)).cpu(), copy[ids].float()
        if ((own - theirs).norm(dim=1) > tolerance * theirs.norm(dim=1) + 1e-4).any():
            return True
    return False
