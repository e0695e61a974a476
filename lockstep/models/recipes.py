"""Which format each matrix gets when a model is quantised. docs/quantization.md has the measurements behind this.

Only the model's shape counts, so updated weights take the formats that a fresh load would give them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from lockstep.models.config import DecoderConfig, StoredTensor

# For each choice of `weights`, the next finer format and the share of the blocks' weights that may take it.
# They then stay under 8.38, 6.5 and 4.5 bits.
_FINER = {"int8": ("int8_32", 0.5), "int6": ("int8", 0.12), "int4": ("int6", 0.12)}
QUANTIZED_WEIGHTS = tuple(_FINER)


def recipe(weights: str, config: DecoderConfig, sizes: Mapping[StoredTensor, int]) -> dict[StoredTensor, str]:
    """The format of each matrix, whose weights `sizes` counts. The embedding and output layer get a finer one."""
    in_blocks = [stored for stored in sizes if stored.parts[0].startswith("blocks.")]
    finer, share = _FINER[weights]
    # GPT-2's layer norm gives the output layer huge inputs. Six bits there would cost more than all the blocks do.
    tables = "int8" if finer == "int6" and config.norm == "layer" else finer
    formats = dict.fromkeys(sizes, tables) | dict.fromkeys(in_blocks, weights)
    room = share * sum(sizes[stored] for stored in in_blocks)
    # Values with a format of their own take a product of their own. In int8, the bytes that this saves are too few.
    for together in _most_sensitive_first(in_blocks, ("query", "key") if weights == "int8" else ()):
        if (size := sum(sizes[stored] for stored in together)) <= room:
            formats |= dict.fromkeys(together, finer)
            room -= size
    return formats


def _most_sensitive_first(matrices: list[StoredTensor], with_values: tuple[str, ...]) -> Iterator[list[StoredTensor]]:
    """The order is attention's values, the feed-forwards' outputs from both ends inwards, and attention's outputs."""

    def by_block(*roles: str) -> dict[int, list[StoredTensor]]:
        found = defaultdict[int, list[StoredTensor]](list)
        for stored in matrices:
            if all(part.split(".")[-2] in roles for part in stored.parts):
                found[int(stored.parts[0].split(".")[1])].append(stored)
        return found

    uses = Counter(stored.names[0] for stored in matrices)
    for together in by_block("value", *with_values).values():
        # A tensor that serves as both keys and values has to have one format.
        if with_values or uses[together[0].names[0]] == 1:
            yield together
    downs = by_block("down")
    last = max(downs, default=0)
    yield from (downs[block] for block in sorted(downs, key=lambda block: min(last - block, block + 0.5)))
    yield from by_block("attention_output").values()
