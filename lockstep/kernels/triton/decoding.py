"""Pieces of kernels that read a quantised matrix in any format of `formats.quantized`.

Each takes `rows`, a column of row numbers within the matrix, and gives a tile with a row for each.
"""

import torch
import triton
import triton.language as tl

from lockstep.kernels.formats.quantized import Scheme
from lockstep.kernels.triton.arithmetic import within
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

    This undoes `formats.codes.pack_codes` on whole words, each of which holds the codes of four columns.
    """
    ROWS: tl.constexpr = rows.shape[0]
    first = codes.to(tl.pointer_type(tl.uint32)) + rows * (WIDTH * BITS // 32) + start // 16 * BITS // 2
    if BITS == 8:
        places = tl.arange(0, COUNT // 4)[None, :]
        words = tl.load(first + places, within(start // 4 + places, WIDTH // 4), 0)
    elif BITS == 6:
        places = tl.arange(0, COUNT // 16)[None, :]
        at, inside = first + 3 * places, within(start // 16 + places, WIDTH // 16)
        a, b, c = tl.load(at, inside, 0), tl.load(at + 1, inside, 0), tl.load(at + 2, inside, 0)
        d = a >> 6 & 0x03030303 | b >> 4 & 0x0C0C0C0C | c >> 2 & 0x30303030
        words = _side_by_side(a & 0x3F3F3F3F, b & 0x3F3F3F3F, c & 0x3F3F3F3F, d)
    else:
        places = tl.arange(0, COUNT // 8)[None, :]
        runs, inside = first + places // 4 * BITS, within(start // 8 + places, WIDTH // 8)
        halves = tl.load(first + places if BITS == 4 else runs + places % 4, inside, 0)
        low, high = halves & 0x0F0F0F0F, halves >> 4 & 0x0F0F0F0F
        if BITS == 5:
            fifths = tl.load(runs + 4, inside, 0) >> (places % 4).to(tl.uint32)
            low, high = low | fifths << 4 & 0x10101010, high | fifths & 0x10101010
        if PTX and LOW_TABLE:
            CODE: tl.constexpr = lookup_instructions(LOW_TABLE, HIGH_TABLE)
            low, high = tl.inline_asm_elementwise(CODE, "=r,=r,r", [halves], (tl.uint32, tl.uint32), True, 1)
        words = tl.join(low, high).reshape(ROWS, COUNT // 32, 4, 2).trans(0, 1, 3, 2).reshape(ROWS, COUNT // 4)
    if OFFSET and not LOW_TABLE:  # This takes the offset from each byte, and none borrows from its neighbour.
        words = (words + (128 - OFFSET) * 0x01010101) ^ 0x80808080
    levels = _side_by_side(
        words.to(tl.int8), (words >> 8).to(tl.int8), (words >> 16).to(tl.int8), (words >> 24).to(tl.int8)
    )
    if LOW_TABLE and not PTX:
        eight_levels = tl.where(levels < 8, tl.full((), LOW_TABLE, tl.int64), tl.full((), HIGH_TABLE, tl.int64))
        levels = (eight_levels >> (levels % 8 * 8).to(tl.int64)).to(tl.int8)
    return levels


@triton.jit
def load_factors(
    scales: tl.tensor, steps: tl.tensor, rows: tl.tensor, groups: tl.tensor, WHICH: tl.constexpr,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, FLOORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What the levels of `groups` are multiplied by if `WHICH` is 0, or the floors that they lose if it is 1."""
    GROUPS: tl.constexpr = WIDTH // GROUP
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    PAIR: tl.constexpr = 2 if FLOORS else 1
    inside = within(groups, GROUPS)
    factors = tl.load(scales + (rows * BLOCKS + groups // (BLOCK // GROUP)) * PAIR + WHICH, inside, 0)
    if scales.dtype.element_ty == tl.uint8:  # A power's byte is the exponent field of twice its value.
        factors = tl.maximum(factors.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True) * 0.5
    factors = factors.to(tl.float32)
    if steps is not None:
        factors *= tl.load(steps + (rows * GROUPS + groups) * PAIR + WHICH, inside, 0).to(tl.float32)
    return factors


@triton.jit
def _side_by_side(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """A column of each in turn."""
    return tl.join(tl.join(a, c), tl.join(b, d)).reshape(a.shape[0], 4 * a.shape[1])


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
