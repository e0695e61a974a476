"""How each kernel's work is cut into programs. Nothing in this table can change a bit of a result, so it can be tuned.

Each entry has a tile for every band of row counts, under the most rows that the band takes. `ROWS`, `OUTPUTS` and
`STEP` are the rows and outputs of a program and the columns that it reads at once. The lower-case names are Triton's
launch options. A size that does decide the order of a sum is a constant beside its kernel, and never appears here.
"""

import sys
from collections.abc import Iterator

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lockstep.kernels.triton.ops import INTERPRETED

Tile = dict[str, int]
ANY = sys.maxsize

TILES: dict[str, dict[int, Tile]] = {
    # The products. `STAGED` rounds the rows in a launch of their own, and a quantised `STEP` counts groups.
    "16-bit product": {
        4: {"ROWS": 4, "OUTPUTS": 16, "STEP": 256, "num_warps": 2, "num_stages": 4},
        16: {"ROWS": 16, "OUTPUTS": 16, "STEP": 128, "num_warps": 2, "num_stages": 5},
        128: {"ROWS": 32, "OUTPUTS": 32, "STEP": 128, "STAGED": 1, "num_warps": 4, "num_stages": 4},
        ANY: {"ROWS": 64, "OUTPUTS": 128, "STEP": 64, "STAGED": 1, "num_warps": 4, "num_stages": 3},
    },
    "wide 16-bit product": {
        4: {"ROWS": 4, "OUTPUTS": 32, "STEP": 256, "num_warps": 4, "num_stages": 4},
        16: {"ROWS": 16, "OUTPUTS": 32, "STEP": 128, "num_warps": 4, "num_stages": 4},
        128: {"ROWS": 32, "OUTPUTS": 32, "STEP": 128, "STAGED": 1, "num_warps": 4, "num_stages": 4},
        ANY: {"ROWS": 128, "OUTPUTS": 128, "STEP": 64, "STAGED": 1, "num_warps": 8, "num_stages": 3},
    },
    "float32 product": {
        16: {"ROWS": 4, "OUTPUTS": 32, "STEP": 64, "num_warps": 4, "num_stages": 4},
        ANY: {"ROWS": 32, "OUTPUTS": 64, "STEP": 16, "STAGED": 1, "num_warps": 4, "num_stages": 3},
    },
    "quantized product": {
        1: {"ROWS": 1, "OUTPUTS": 16, "STEP": 8, "num_warps": 4, "num_stages": 4},
        16: {"ROWS": 4, "OUTPUTS": 16, "STEP": 4, "num_warps": 4, "num_stages": 4},
        ANY: {"ROWS": 32, "OUTPUTS": 64, "STEP": 1, "STAGED": 1, "num_warps": 4, "num_stages": 4},
    },
    "wide quantized product": {
        1: {"ROWS": 1, "OUTPUTS": 32, "STEP": 8, "num_warps": 4, "num_stages": 4},
        16: {"ROWS": 4, "OUTPUTS": 32, "STEP": 4, "num_warps": 4, "num_stages": 4},
        ANY: {"ROWS": 64, "OUTPUTS": 128, "STEP": 1, "STAGED": 1, "num_warps": 8, "num_stages": 4},
    },
    # Attention, by the tokens of a pass. `ROWS` are query heads, spans are shared out until there are about `PROGRAMS`,
    # and `PARTS` stored sums are loaded at once. A program that prepares heads takes so many `NUMBERS` of them.
    # The page table and the keys take a stage each, so 3 stages load one block ahead and 5 stages two.
    "attention": {
        128: {"ROWS": 16, "PROGRAMS": 512, "PARTS": 8, "num_warps": 4, "num_stages": 5},
        ANY: {"ROWS": 128, "PROGRAMS": 128, "PARTS": 2, "num_warps": 8, "num_stages": 3},
    },
    "attention, other GPUs": {
        32: {"ROWS": 16, "PROGRAMS": 512, "PARTS": 8, "num_warps": 8, "num_stages": 3},
        ANY: {"ROWS": 32, "PROGRAMS": 256, "PARTS": 2, "num_warps": 4, "num_stages": 3},
    },
    "attention, heads of 256": {
        32: {"ROWS": 16, "PROGRAMS": 256, "PARTS": 8, "num_warps": 8, "num_stages": 3},
        ANY: {"ROWS": 32, "PROGRAMS": 256, "PARTS": 2, "num_warps": 8, "num_stages": 3},
    },
    "attention, wider heads": {ANY: {"ROWS": 16, "PROGRAMS": 256, "PARTS": 4, "num_warps": 8, "num_stages": 3}},
    "attention, float32 or masked": {ANY: {"ROWS": 16, "PROGRAMS": 256, "PARTS": 4, "num_warps": 8, "num_stages": 1}},
    "attention, preparing": {ANY: {"NUMBERS": 512, "num_warps": 4}},
    # The recurrent layers. In "delta heads" a row is one head of one token. In "delta memories" an output is a column
    # of a memory, and four of them fill a warp. Long runs take one warp, which never waits for another.
    "convolution": {
        16: {"ROWS": 16, "OUTPUTS": 512 if INTERPRETED else 32, "num_warps": 4},
        ANY: {"ROWS": 128, "OUTPUTS": 512 if INTERPRETED else 16, "num_warps": 8},
    },
    "delta heads": {ANY: {"ROWS": 512 if INTERPRETED else 4, "num_warps": 4}},
    "delta memories": {
        64: {"ROWS": 64 if INTERPRETED else 1, "OUTPUTS": 1024 if INTERPRETED else 16, "num_warps": 4},
        ANY: {"ROWS": 64 if INTERPRETED else 16, "OUTPUTS": 1024 if INTERPRETED else 4, "num_warps": 1},
    },
    # A norm that stands alone. A program takes as many of its groups as fit in `VALUES` numbers, and at least one.
    "norm": {ANY: {"VALUES": 32768 if INTERPRETED else 1024, "num_warps": 4}},
    # The sampler, which has one band. A large vocabulary may take a larger `STEP`.
    "sample": {ANY: {"STEP": 1024, "num_warps": 8}},
}


def tiles(entry: str, rows: int) -> Iterator[tuple[Tile, int]]:
    """The tile for so many rows, with a factor of 1 for its grid.

    A graph with a symbolic row count gets every tile, and all of their factors but one come to 0.
    """
    reached = 1
    for most, tile in TILES[entry].items():
        beyond = 0 if most == ANY else torch.sym_min(1, rows // (most + 1))
        # Tracing takes a size for at least 2. So a band that is left out hands its rows to the next one.
        if not statically_known_true(reached - beyond == 0):
            yield tile, reached - beyond
            reached = beyond
