"""Pieces of kernels that read a quantised matrix in any format of `formats.quantized`.

Each takes `rows`, a column of row numbers within the matrix, and gives a tile with a row for each.
"""

import torch
import triton
import triton.language as tl

from lockstep.kernels.formats.quantized import Scheme
from lockstep.kernels.triton.ops import targets_nvidia


def constants_of(form: Scheme | torch.dtype, columns: int) -> dict[str, int]:
    """A format as a kernel's compile-time arguments. `WIDTH` is the number of columns with their padding."""
    scheme = form if isinstance(form, Scheme) else Scheme(8 * form.itemsize, range(1))  # Of these only `BITS` is used.
    low, high = scheme.table or (0, 0)
    return {
        "WIDTH": scheme.padded(columns), "BITS": scheme.bits, "OFFSET": scheme.offset, "LOW_TABLE": low,
        "HIGH_TABLE": high, "GROUP": scheme.group, "BLOCK": scheme.block, "FLOORS": scheme.scaling == "floors",
        "ROTATED": scheme.rotated, "PTX": scheme.bits <= 8 and targets_nvidia(),
    }  # fmt: skip


@triton.jit
def load_levels(
    codes: tl.tensor, rows: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr,
    OFFSET: tl.constexpr, LOW_TABLE: tl.constexpr, HIGH_TABLE: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The int8 levels of `COUNT` columns from `start` on, both whole groups. Those past `WIDTH` mean nothing.

    This undoes `formats.codes.pack_codes`. A place is a byte, or in 6 bits three, from which several codes come.
    """
    ROWS: tl.constexpr = rows.shape[0]
    first = codes + rows * (WIDTH * BITS // 8) + start // 16 * (2 * BITS)
    if BITS == 8:
        places = tl.arange(0, COUNT)[None, :]
        levels = _level(tl.load(first + places, places < WIDTH - start, 0), OFFSET, 0, 0)
    elif BITS == 6:
        places = tl.arange(0, COUNT // 4)[None, :]
        at, inside = first + (places // 4 * 12 + places % 4), places // 4 * 16 < WIDTH - start
        a, b, c = tl.load(at, inside, 0), tl.load(at + 4, inside, 0), tl.load(at + 8, inside, 0)
        d = a >> 6 | b >> 6 << 2 | c >> 6 << 4
        levels = _level(tl.join(tl.join(a & 63, c & 63), tl.join(b & 63, d)), OFFSET, 0, 0)
        levels = levels.reshape(ROWS, COUNT // 16, 4, 4).trans(0, 1, 3, 2)
    else:
        places = tl.arange(0, COUNT // 2)[None, :]
        runs, inside = first + places // 16 * (4 * BITS), places // 16 * 32 < WIDTH - start
        halves = tl.load(runs + places % 16, inside, 0)
        if PTX and LOW_TABLE:
            CODE: tl.constexpr = lookup_instructions(LOW_TABLE, HIGH_TABLE)
            low, high = tl.inline_asm_elementwise(CODE, "=r,=r,r", [halves], (tl.int8, tl.int8), True, 4)
        else:
            low, high = halves & 15, halves >> 4
            if BITS == 5:
                fifths = tl.load(runs + 16 + places % 4, inside, 0) >> (places % 16 // 4).to(tl.uint8)
                low, high = low | fifths << 4 & 16, high | fifths & 16
            low, high = _level(low, OFFSET, LOW_TABLE, HIGH_TABLE), _level(high, OFFSET, LOW_TABLE, HIGH_TABLE)
        levels = tl.join(low, high).reshape(ROWS, COUNT // 32, 16, 2).trans(0, 1, 3, 2)
    return levels.reshape(ROWS, COUNT)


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
def _level(code: tl.tensor, OFFSET: tl.constexpr, LOW_TABLE: tl.constexpr, HIGH_TABLE: tl.constexpr) -> tl.tensor:
    if LOW_TABLE:
        eight_levels = tl.where(code < 8, tl.full((), LOW_TABLE, tl.int64), tl.full((), HIGH_TABLE, tl.int64))
        level = eight_levels >> (code % 8 * 8).to(tl.int64)
    else:
        level = code - OFFSET
    return level.to(tl.int8)


@triton.constexpr_function
def lookup_instructions(low_table: int, high_table: int) -> str:
    """PTX that looks up the eight codes of the word `$2`. `$0` gets its bytes' low halves' levels, and `$1` the others.

    `prmt` picks four of eight bytes, by four nibbles. So two of them look in both halves of the table, and a third
    chooses between the results by each code's top bit.
    """
    a, b, c, d = [hex(table >> shift & 0xFFFFFFFF) for table in (low_table, high_table) for shift in (0, 32)]
    four = f"prmt.b32 below, {a}, {b}, index; prmt.b32 above, {c}, {d}, index; prmt.b32"
    return (
        "{ .reg .b32 index, side, below, above, early, late;"
        " and.b32 index, $2, 0x77777777; shr.u32 side, $2, 1; and.b32 side, side, 0x44444444;"
        f" or.b32 side, side, 0x32103210; {four} early, below, above, side;"
        f" shr.u32 index, index, 16; shr.u32 side, side, 16; {four} late, below, above, side;"
        " prmt.b32 $0, early, late, 0x6420; prmt.b32 $1, early, late, 0x7531; }"
    )
