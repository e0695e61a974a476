"""Pieces of kernels that read a quantised matrix in any format of `formats.quantized`.

Each takes `rows`, a column of row numbers within the matrix, and gives a tile with a row for each.
"""

import triton
import triton.language as tl

from lockstep.kernels.formats.quantized import Scheme


def constants_of(scheme: Scheme, columns: int) -> dict[str, int]:
    """A format as a kernel's compile-time arguments. `WIDTH` is the number of columns with their padding."""
    low, high = scheme.table or (0, 0)
    return {
        "WIDTH": scheme.padded(columns), "BITS": scheme.bits, "OFFSET": scheme.offset, "LOW_TABLE": low,
        "HIGH_TABLE": high, "GROUP": scheme.group, "BLOCK": scheme.block, "FLOORS": scheme.scaling == "floors",
    }  # fmt: skip


@triton.jit
def load_levels(
    codes: tl.tensor, rows: tl.tensor, start: tl.tensor, COUNT: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, OFFSET: tl.constexpr, LOW_TABLE: tl.constexpr, HIGH_TABLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The int8 levels of `COUNT` columns from `start` on, both multiples of 32. Those past `WIDTH` mean nothing."""
    code = _load_codes(codes + rows * (WIDTH * BITS // 8), start, COUNT, WIDTH, BITS)
    if LOW_TABLE:
        eight_levels = tl.where(code < 8, tl.full((), LOW_TABLE, tl.int64), tl.full((), HIGH_TABLE, tl.int64))
        levels = eight_levels >> (code % 8 * 8).to(tl.int64)
    else:
        levels = code - OFFSET
    return levels.to(tl.int8)


@triton.jit
def load_factors(
    scales: tl.tensor, steps: tl.tensor, rows: tl.tensor, groups: tl.tensor, WHICH: tl.constexpr,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, FLOORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What the levels of `groups` are multiplied by if `WHICH` is 0, or the floors that they lose if it is 1."""
    GROUPS: tl.constexpr = WIDTH // GROUP
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    PAIR: tl.constexpr = 2 if FLOORS else 1
    factors = tl.load(scales + (rows * BLOCKS + groups // (BLOCK // GROUP)) * PAIR + WHICH, groups < GROUPS, 0)
    if scales.dtype.element_ty == tl.uint8:  # A power's byte is the exponent field of twice its value.
        factors = tl.maximum(factors.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True) * 0.5
    factors = factors.to(tl.float32)
    if steps is not None:
        factors *= tl.load(steps + (rows * GROUPS + groups) * PAIR + WHICH, groups < GROUPS, 0).to(tl.float32)
    return factors


@triton.jit
def _load_codes(
    row_starts: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Undo `formats.codes.pack_codes`. A place is a byte, or in 6 bits three, from which several codes come."""
    ROWS: tl.constexpr = row_starts.shape[0]
    first = row_starts + start // 32 * (4 * BITS)
    if BITS == 8:
        places = tl.arange(0, COUNT)[None, :]
        codes = tl.load(first + places, places < WIDTH - start, 0)
    elif BITS == 6:
        places = tl.arange(0, COUNT // 4)[None, :]
        at, inside = first + (places // 4 * 12 + places % 4), places // 4 * 16 < WIDTH - start
        a, b, c = tl.load(at, inside, 0), tl.load(at + 4, inside, 0), tl.load(at + 8, inside, 0)
        d = a >> 6 | b >> 6 << 2 | c >> 6 << 4
        codes = tl.join(tl.join(a & 63, c & 63), tl.join(b & 63, d)).reshape(ROWS, COUNT // 16, 4, 4).trans(0, 1, 3, 2)
    else:
        places = tl.arange(0, COUNT // 2)[None, :]
        runs, inside = first + places // 16 * (4 * BITS), places // 16 * 32 < WIDTH - start
        halves = tl.load(runs + places % 16, inside, 0)
        low, high = halves & 15, halves >> 4
        if BITS == 5:
            fifths = tl.load(runs + 16 + places % 4, inside, 0) >> (places % 16 // 4).to(tl.uint8)
            low, high = low | fifths << 4 & 16, high | fifths & 16
        codes = tl.join(low, high).reshape(ROWS, COUNT // 32, 16, 2).trans(0, 1, 3, 2)
    return codes.reshape(ROWS, COUNT)
