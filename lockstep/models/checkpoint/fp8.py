"""Reads FP8 matrices as the wider floats that they stand for.

A matrix is cut into tiles, and each tile has one scale. A tile is the whole matrix, one row, or of a size that the
config declares, and those at the edges may be smaller. With tiles of 128 × 128, a `[300, 256]` matrix has `[3, 2]`
scales. A stack of experts has such a grid for each expert.

As in transformers, a value is multiplied by its scale in float32, and the product is rounded to the model's type.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.models.checkpoint.source import Entry, Read
from lockstep.models.families.quantization import Tile, read_quantization
from lockstep.support.errors import CheckpointError
from lockstep.support.sizes import divide_up

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WIDE_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# One of these follows a matrix's name. Despite its spelling, the first is a multiplier like the others.
_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale")
# Lockstep rounds neither activations nor cached keys to FP8, and symmetric formats have zero points of 0.
_NEEDLESS = re.compile(r".*[._]((activation|input|output|q|k|v|kv|prob)_scale(_ub)?|zero_point)")


class _Scales(NamedTuple):
    name: str
    tile: Tile
    grid: tuple[int, ...]  # This is `[*experts, row tiles, column tiles]`, whatever shape they are stored in.


class Fp8Weights:
    """`entries` are the `stored` ones, with each FP8 matrix and its scales replaced by one float matrix."""

    def __init__(self, stored: Mapping[str, Entry], config: dict[str, Any]) -> None:
        tiles = read_quantization(config)
        matrices = [name for name, entry in stored.items() if entry.dtype in _FP8 and _is_matrix(name, entry)]
        self._scales = {name: _find_scales(name, stored, tiles) for name in matrices}
        self.entries = dict(stored)
        if matrices or config.get("quantization_config"):
            dropped = {scales.name for scales in self._scales.values()} | set(filter(_NEEDLESS.fullmatch, stored))
            self.entries = {name: entry for name, entry in stored.items() if name not in dropped}
            dtype = _model_dtype(config, self.entries)
            self.entries |= {name: Entry(stored[name].shape, dtype) for name in matrices}

    def read(self, read_stored: Read, name: str, index: tuple[slice, ...]) -> Tensor:
        """Read `tensor[index]`, and no more of it. A tensor that is not FP8 comes as it is stored."""
        values = read_stored(name, index)
        if name not in self._scales:
            return values
        (shape, dtype, _), scales = self.entries[name], self._scales[name]
        *experts, rows, columns = (*index, *[slice(None)] * (len(shape) - len(index)))
        factors = read_stored(scales.name, ()).reshape(scales.grid)[tuple(experts)]
        for axis, span in (-2, rows), (-1, columns):
            if factors.shape[axis] > 1:  # A single scale is broadcast.
                places = torch.arange(shape[axis], device=factors.device)[span]
                factors = factors.index_select(axis, places // scales.tile[axis])
        return values.float().mul_(factors).to(dtype)


def _is_matrix(name: str, entry: Entry) -> bool:
    return name.endswith((".weight", "_proj")) and len(entry.shape) >= 2


def _find_scales(name: str, stored: Mapping[str, Entry], declared: list[Tile]) -> _Scales:
    """Find the scales of a matrix. Their shape tells which tiles it has."""
    found = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in stored), None)
    if found is None:
        raise CheckpointError(f"tensor {name} is FP8, but the checkpoint has no {name}_scale_inv or {name}_scale")
    shape, dtype, _ = stored[found]
    if dtype not in WIDE_TYPES.values():
        raise CheckpointError(f"tensor {found} is {dtype}, but scales must be floats of 16 or 32 bits")
    *experts, rows, columns = stored[name].shape
    tiles = [(rows, columns), (1, columns), *declared]
    if name.endswith("gate_up_proj"):  # The gate and the up matrix may each have kept a scale of their own.
        tiles.append((rows // 2, columns))
    for height, width in filter(all, tiles):
        grid = *experts, divide_up(rows, height), divide_up(columns, width)
        if _is_spelling(shape, grid):
            return _Scales(found, (height, width), grid)
    raise CheckpointError(
        f"tensor {found} has shape {list(shape)}, which is not one scale for each matrix, row or declared block "
        f"of {list(stored[name].shape)}"
    )


def _is_spelling(shape: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    """Whether scales of this shape are that grid. Tools leave out axes of length 1, or add some."""
    if len(shape) == len(grid):
        return shape == grid
    return [size for size in shape if size != 1] == [size for size in grid if size != 1]


def _model_dtype(config: dict[str, Any], entries: Mapping[str, Entry]) -> torch.dtype:
    """The type that the config names, or else that of the largest tensor that was left wide."""
    for level in config, config.get("text_config") or {}:
        if named := WIDE_TYPES.get(str(level.get("dtype") or level.get("torch_dtype"))):
            return named
    wide = [entry for entry in entries.values() if entry.dtype in WIDE_TYPES.values()]
    return max(wide, key=lambda entry: entry.nbytes).dtype if wide else torch.bfloat16
