"""Builds a family's table of tensors from the names of its modules."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from lockstep.models.config import DecoderConfig, StoredTensor
from lockstep.models.decoder import Decoder
from lockstep.models.families.settings import MAX_EXPERTS, Settings
from lockstep.models.layers.builder import Storage
from lockstep.support.errors import CheckpointError

# A multimodal checkpoint holds its text model under one of the last three.
PREFIXES = ("model.", "", "model.language_model.", "language_model.model.", "language_model.")
HEADS = ("lm_head.weight", "language_model.lm_head.weight")


@dataclass(frozen=True)
class ExpertNames:
    """How checkpoints name a block's experts: as two stacks, or as three matrices for each expert."""

    modules: tuple[str, ...]  # The spellings of the module that holds them, with `{}` for the block's number.
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    other_stacks: tuple[str, str] | None = None  # Other names of `gate_up_proj` and `down_proj`, in full.
    as_computed: bool = False  # True if a stack is [experts, inputs, outputs], with gates and values alternating.


def list_tensors(
    settings: Settings,
    config: DecoderConfig,
    modules: Mapping[str, str],
    *,
    prefixes: Sequence[str] = PREFIXES,
    heads: Sequence[str] = HEADS,
    transposed: bool = False,
    norm_offset: float = 0.0,
    turns: Mapping[str, int] | None = None,
    experts: ExpertNames | None = None,
) -> tuple[StoredTensor, ...]:
    """Spell out each weight and bias that the decoder declares.

    `modules` maps the name of a module or of a bare tensor, with `{}` for a block's number, to the parts that it
    holds, separated by spaces. Modules that hold the same parts are spellings of each other. `prefixes` are what may
    stand before those names, and `heads` the names of the output layer. `transposed` says that the blocks' matrices
    are stored as [inputs, outputs], and `turns` gives `StoredTensor.turns` for some of the modules.
    """
    if (count := sum(mixture.experts for mixture in config.mixtures)) > MAX_EXPERTS:
        raise CheckpointError(f"config.json: its layers have {count} experts, and can have at most {MAX_EXPERTS}")
    # With no flag either way, a checkpoint that stores only one of the two matrices can only be a tied one.
    unstated = settings.get("tie_word_embeddings") is None
    declared, tensors = Decoder(config, Storage()).parts, dict[tuple[str, ...], StoredTensor]()
    for module, held in modules.items():
        parts = held.split()
        in_block, is_norm = "{}" in module, parts[0].endswith("norm")
        for layer, kind in product(range(len(config.layers) if in_block else 1), (".weight", ".bias", "")):
            filled = tuple(f"blocks.{layer}.{part}{kind}" if in_block else part + kind for part in parts)
            if filled[0] not in declared:
                continue
            names = tensors[filled].names if filled in tensors else ()
            names += tuple(prefix + module.format(layer) + kind for prefix in prefixes)
            if parts == ["embedding"]:
                embeddings = names
                names += tuple(heads) if config.tied or unstated else ()
            is_matrix, own_turns = in_block and not is_norm and kind == ".weight", (turns or {}).get(module, 0)
            tensors[filled] = StoredTensor(names, filled, transposed and is_matrix, norm_offset * is_norm, 0, own_turns)
    listed = list(tensors.values())
    if not config.tied:
        listed.append(StoredTensor((*heads, *embeddings) if unstated else tuple(heads), ("head.weight",)))
    for layer in range(len(config.layers)):
        if experts and (router := declared.get(f"blocks.{layer}.router.weight")):
            listed += _list_experts(experts, layer, router.shape[0], declared, prefixes)
    return tuple(listed)


def _list_experts(
    experts: ExpertNames, layer: int, count: int, declared: Container[str], prefixes: Sequence[str]
) -> Iterator[StoredTensor]:
    modules = [prefix + module.format(layer) for module in experts.modules for prefix in prefixes]
    own_names = dict(zip(("gate", "up", "down"), experts.matrices, strict=True))
    stacks = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
    for (number, (stack, parts)), kind in product(enumerate(stacks.items()), ("weight", "bias")):
        if f"blocks.{layer}.experts.0.{parts[0]}.{kind}" not in declared:
            continue
        unstacked = tuple(
            StoredTensor(
                tuple([f"{module}.{expert}.{own_names[part]}.{kind}" for module in modules]),
                (f"blocks.{layer}.experts.{expert}.{part}.{kind}",),
            )
            for expert, part in product(range(count), parts)
        )
        names = [f"{module}.{stack}" + "_bias" * (kind == "bias") for module in modules]
        if experts.other_stacks:
            names += [prefix + experts.other_stacks[number].format(layer) for prefix in prefixes]
        stored = StoredTensor(
            tuple(names), tuple(each.parts[0] for each in unstacked), stack=count, unstacked=unstacked
        )
        yield replace(stored, transposed=kind == "weight", turns=len(parts) - 1) if experts.as_computed else stored
