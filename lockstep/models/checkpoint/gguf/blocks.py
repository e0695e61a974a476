"""Rearranges the bits of ggml's blocks as `Quantized` has them. No value changes.

The function for a type takes uint8 `[blocks, bytes of a block]`, and gives a `Quantized` with a row for each block.
Its docstring lists the block's fields. The 4-bit codes of most types are already in our order: of each 32, the first
16 are in the low halves of 16 bytes, and the others in the high halves.

The other codes are unpacked and packed again as words, each with four consecutive bytes of a block. Those arrays are
uint32 `[words, blocks]`, since NumPy is several times faster along a long last axis.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.formats.quantized import Quantized
from lockstep.models.checkpoint.gguf.ggml import block_size

_EACH_BYTE = 0x01010101


def convert(rows: np.ndarray, ggml_type: str) -> Quantized:
    """Convert uint8 `[rows, bytes]` of whole blocks. Their format has the name of the type, in lower case."""
    fields = _CONVERSIONS[ggml_type](rows.reshape(-1, block_size(ggml_type)[1]))
    return Quantized(*(field.view(len(rows), -1) for field in fields if field is not None))


def _q8_0(blocks: np.ndarray) -> Quantized:
    """A scale, and 32 signed levels."""
    return Quantized(_tensor(blocks[:, 2:] ^ 128), _halves(blocks[:, :2]))


def _q4_0(blocks: np.ndarray) -> Quantized:
    """A scale, and 32 codes. IQ4_NL differs only in what its codes stand for."""
    return Quantized(_tensor(blocks[:, 2:]), _halves(blocks[:, :2]))


def _q5_0(blocks: np.ndarray) -> Quantized:
    """A scale, a word with the fifth bits of 32 codes, and their low four bits."""
    fifths = _words(blocks[:, 2:6])
    # Bit 4w + b belongs to byte b of word w. We keep it in that byte, as bit w.
    moved = np.bitwise_or.reduce([(fifths >> bit & 1) << (bit % 4 * 8 + bit // 4) for bit in range(32)])
    return Quantized(_bytes(np.concatenate([_words(blocks[:, 6:]), moved])), _halves(blocks[:, :2]))


def _mxfp4(blocks: np.ndarray) -> Quantized:
    """A power of two, and 32 codes."""
    return Quantized(_tensor(blocks[:, 1:]), _tensor(blocks[:, :1]))


def _q4_k(blocks: np.ndarray) -> Quantized:
    """Two scales, two steps for each of 8 groups, and 256 codes."""
    codes = _unpack(blocks[:, 16:], bits=4, run=32)
    return Quantized(_pack(codes, 4), _halves(blocks[:, :4]), _paired_steps(blocks[:, 4:16]))


def _q5_k(blocks: np.ndarray) -> Quantized:
    """Two scales, two steps for each of 8 groups, the fifth bits of 256 codes, and their low four bits."""
    codes = _unpack(blocks[:, 48:], bits=4, run=32) | _unpack(blocks[:, 16:48], bits=1, run=32) << 4
    return Quantized(_pack(codes, 5), _halves(blocks[:, :4]), _paired_steps(blocks[:, 4:16]))


def _q6_k(blocks: np.ndarray) -> Quantized:
    """The low four bits of 256 codes, their top two bits, a signed step for each of 16 groups, and a scale."""
    codes = _unpack(blocks[:, :128], bits=4, run=64) | _unpack(blocks[:, 128:192], bits=2, run=32) << 4
    return Quantized(_pack(codes, 6), _halves(blocks[:, 208:]), _tensor(blocks[:, 192:208].view(np.int8)))


def _iq4_xs(blocks: np.ndarray) -> Quantized:
    """A scale, the top two bits of 8 steps, their low four bits, and 256 codes. The steps have 32 added."""
    groups = np.arange(8, dtype=np.uint32)
    low, top = blocks[:, 4:8].view(np.uint32) >> 4 * groups & 15, blocks[:, 2:4].view(np.uint16) >> 2 * groups & 3
    return Quantized(_tensor(blocks[:, 8:]), _halves(blocks[:, :2]), _tensor((low | top << 4).astype(np.int8) - 32))


def _paired_steps(stored: np.ndarray) -> Tensor:
    """Three words hold two 6-bit steps for each of 8 groups.

    The low six bits of the bytes of one word are the first steps of groups 0 to 3, and those of the next word their
    second steps. The top two bits of those bytes belong to groups 4 to 7, whose other four are in the third word.
    """
    early = _words(stored[:, :8])
    late = _unpack(stored[:, 8:], bits=4, run=4) | _field(early, 6, 2) << 4
    firsts, seconds = map(_bytes, np.stack([_field(early, 0, 6), late], axis=1))
    return torch.stack([firsts, seconds], dim=2).flatten(1).view(torch.int8)


def _unpack(stored: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Give each number a byte. Each `run` of stored bytes gives all its lowest `bits`, then the next, and so on."""
    runs = _words(stored).reshape(-1, run // 4, len(stored))
    return np.stack([_field(runs, first, bits) for first in range(0, 8, bits)], axis=1).reshape(-1, len(stored))


def _pack(codes: np.ndarray, bits: int) -> Tensor:
    """This gives what `pack_codes` would, but from words."""
    if bits == 6:
        fours = codes.reshape(-1, 4, codes.shape[1])
        packed = [fours[:, word] | _field(fours[:, 3], 2 * word, 2) << 6 for word in range(3)]
    else:
        runs = codes.reshape(-1, 8, codes.shape[1])
        packed = [_field(runs[:, word], 0, 4) | _field(runs[:, word + 4], 0, 4) << 4 for word in range(4)]
        if bits == 5:
            packed.append(np.bitwise_or.reduce([_field(runs[:, word], 4, 1) << word for word in range(8)]))
    return _bytes(np.stack(packed, axis=1).reshape(-1, codes.shape[1]))


def _field(words: np.ndarray, first: int, bits: int) -> np.ndarray:
    """Take `bits` bits from each byte, starting at bit `first`."""
    return words >> first & (2**bits - 1) * _EACH_BYTE


def _words(stored: np.ndarray) -> np.ndarray:
    return stored.view(np.uint32).T.copy()


def _bytes(words: np.ndarray) -> Tensor:
    return _tensor(words.T.copy().view(np.uint8))


def _halves(stored: np.ndarray) -> Tensor:
    return _tensor(stored.view(np.float16))


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(values, requirements=["C", "A"]))


_CONVERSIONS: dict[str, Callable[[np.ndarray], Quantized]] = {
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "Q4_0": _q4_0,
    "Q4_K": _q4_k,
    "Q5_0": _q5_0,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "Q8_0": _q8_0,
}
