"""Which format each matrix gets when a model is quantised. docs/quantization.md has the measurements behind this.

Only the model's shape counts, so updated weights take the formats that a fresh load would give them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from lockstep.models.config import StoredTensor

_FINER = {"int8": "int8", "int6": "int8", "int4": "int6"}
_FINER_SHARE = 0.12  # With this share of them two bits finer, the blocks' weights stay under 4.5 and 6.5 bits.


def recipe(weights: str, sizes: Mapping[StoredTensor, int]) -> dict[StoredTensor, str]:
    """`sizes` counts the weights of each matrix. The embedding and the output layer always get the finer format."""
    in_blocks = [stored for stored in sizes if stored.parts[0].startswith("blocks.")]
    formats = dict.fromkeys(sizes, _FINER[weights]) | dict.fromkeys(in_blocks, weights)
    room = _FINER_SHARE * sum(sizes[stored] for stored in in_blocks)
    for together in _most_sensitive_first(in_blocks):
        if (size := sum(sizes[stored] for stored in together)) <= room:
            formats |= dict.fromkeys(together, _FINER[weights])
            room -= size
    return formats


def _most_sensitive_first(matrices: list[StoredTensor]) -> Iterator[list[StoredTensor]]:
    """Attention's values, and then the feed-forwards' outputs, going inwards from the last block and the first."""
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
