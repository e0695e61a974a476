"""How each kernel's work is cut into programs. Nothing in this table can change a bit of a result, so it can be tuned.

Each entry has a tile for every band of row counts, under the most rows that the band takes. `ROWS`, `OUTPUTS` and
`STEP` are the rows and outputs of a program and the columns that it reads at once. The lower-case names are Triton's
launch options. A size that does decide the order of a sum is a constant beside its kernel, and never appears here.
"""

import sys
from collections.abc import Iterator

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Tile = dict[str, int]
ANY = sys.maxsize

TILES: dict[str, dict[int, Tile]] = {
    # The products.
    #
    #
    # Attention.
    #
    #
    # The recurrent layers.
}


def tiles(entry: str, rows: int) -> Iterator[tuple[Tile, int]]:
    """The tile for so many rows, with a factor of 1 for its grid.

    A graph with a symbolic row count gets every tile, and all of their factors but one come to 0.
    """
    reached = 1
    for most, tile in TILES[entry].items():
        beyond = 0 if most == ANY else torch.sym_min(1, rows // (most + 1))
        if not statically_known_true(reached - beyond == 0):
            yield tile, reached - beyond
        reached = beyond
