"""Which of the tensors that a checkpoint holds go into a decoder, under which names, and which are left over."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from lockstep.models.checkpoint.source import Checkpoint, Tensors
from lockstep.models.config import Architecture, StoredTensor
from lockstep.models.families import read_architecture
from lockstep.models.families.names import HEADS
from lockstep.models.transfers import CODES, SCALES, stored_name

# Older checkpoints store masks and rope frequencies beside the weights. They follow from the config.
_CONSTANTS = ("*.attn.bias", "*.attn.masked_bias", "*.inv_freq")


def architecture_of(checkpoint: Checkpoint, max_seq_len: int | None = None) -> Architecture:
    """The config's architecture, but untied if an output layer is stored that is not the embedding."""
    architecture = read_architecture(checkpoint.config, max_seq_len)
    embedding = next(stored for stored in architecture.tensors if stored.parts == ("embedding.weight",))
    head = StoredTensor(tuple(name for name in embedding.names if name in HEADS), ("head.weight",))
    table = replace(embedding, names=tuple(name for name in embedding.names if name not in HEADS))
    table_name, head_name = stored_name(checkpoint, table), stored_name(checkpoint, head)
    if not table_name or not head_name or (architecture.config.tied and _are_equal(checkpoint, table_name, head_name)):
        return architecture
    others = [stored for stored in architecture.tensors if stored.parts not in (table.parts, head.parts)]
    return replace(architecture, config=replace(architecture.config, tied=False), tensors=(*others, table, head))


def _are_equal(checkpoint: Checkpoint, table: str, head: str) -> bool:
    """Whether the two have the same values. A saved folder stores a tied matrix once, so there they never do."""
    return table in checkpoint and head in checkpoint and torch.equal(checkpoint.read(table), checkpoint.read(head))


def as_stored(checkpoint: Tensors, architecture: Architecture) -> Iterator[StoredTensor]:
    """The tensors to read from this checkpoint, which may have a stack of experts or a tensor for each."""
    for stored in architecture.tensors:
        is_unstacked = any(stored_name(checkpoint, each) for each in stored.unstacked[:1] + stored.unstacked[-1:])
        yield from stored.unstacked if is_unstacked and not stored_name(checkpoint, stored) else [stored]


def is_spare(name: str, architecture: Architecture) -> bool:
    """Whether a tensor of this name can be left out with no effect on text."""
    return any(fnmatchcase(name, pattern) for pattern in (*_CONSTANTS, *architecture.spare))


def warn_of_unused(checkpoint: Tensors, architecture: Architecture, used: Iterable[StoredTensor]) -> None:
    known = {name for stored in used for name in stored.names}
    names = (name.removesuffix(CODES).removesuffix(SCALES) for name in checkpoint.entries)
    if unused := sorted({name for name in names if name not in known and not is_spare(name, architecture)}):
        listed = ", ".join(unused[:6]) + (f" and {len(unused) - 6} more" if len(unused) > 6 else "")
        warnings.warn(
            f"{checkpoint.name} holds tensors for which its config.json has no place, so its output may be wrong. "
            f"These are unused: {listed}",
            stacklevel=2,
        )
