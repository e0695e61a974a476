"""Which format each matrix gets when a model is quantised. docs/quantization.md has the measurements behind this."""

from collections.abc import Mapping

from lockstep.models.config import StoredTensor

_TABLES = {"int8": "int8", "int6": "int8", "int4": "int6"}


def recipe(weights: str, sizes: Mapping[StoredTensor, int]) -> dict[StoredTensor, str]:
    return {stored: weights if stored.parts[0].startswith("blocks.") else _TABLES[weights] for stored in sizes}
