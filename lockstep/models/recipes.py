"""Which format each matrix gets when a model is quantised. docs/quantization.md has the measurements behind this.

Only the model's shape counts, so updated weights take the formats that a fresh load would give them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from lockstep.models.config import StoredTensor

# For each choice of `weights`, the next finer format and the share of the blocks' weights that may take it.
# They then stay under 8.35, 6.5 and 4.5 bits.
_FINER = {"int8": ("int8_32", 0.39), "int6": ("int8", 0.12), "int4": ("int6", 0.12)}
QUANTIZED_WEIGHTS = tuple(_FINER)


def recipe(weights: str, sizes: Mapping[StoredTensor, int]) -> dict[StoredTensor, str]:
    """`sizes` counts the weights of each matrix. The embedding and the output layer always get the finer format."""
    in_blocks = [stored for stored in sizes if stored.parts[0].startswith("blocks.")]
    finer, share = _FINER[weights]
    formats = dict.fromkeys(sizes, finer) | dict.fromkeys(in_blocks, weights)
    room = share * sum(sizes[stored] for stored in in_blocks)
    for together in _most_sensitive_first(in_blocks):
        if (size := sum(sizes[stored] for stored in together)) <= room:
            formats |= dict.fromkeys(together, finer)
            room -= size
    return formats


def _most_sensitive_first(matrices: list[StoredTensor]) -> Iterator[list[StoredTensor]]:
    """Attention's values, the feed-forwards' outputs from both ends of the model inwards, and attention's outputs."""
    uses = Counter(stored.names[0] for stored in matrices)  # A tensor that serves as keys too has to stay like them.
    yield from (
        [stored] for stored in matrices if stored.parts[0].endswith(".value.weight") and uses[stored.names[0]] == 1
    )
    downs = defaultdict[int, list[StoredTensor]](list)
    for stored in matrices:
        if stored.parts[0].endswith(".down.weight"):
            downs[int(stored.parts[0].split(".")[1])].append(stored)
    last = max(downs, default=0)
    yield from (downs[block] for block in sorted(downs, key=lambda block: min(last - block, block + 0.5)))
    yield from ([stored] for stored in matrices if stored.parts[0].endswith(".attention_output.weight"))
