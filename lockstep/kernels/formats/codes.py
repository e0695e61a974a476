"""How codes of 4, 5, 6 or 8 bits lie in bytes.

A kernel takes four consecutive columns at a time, as a word with a code in each byte. So 32 columns are eight
such words, A to H, and they are stored in as many words as a code has bits:

    8 bits    A B C D E F G H
    4 bits    E|A F|B G|C H|D, with the later word in the high half of each byte
    5 bits    the low four bits in that way, and then a word whose bytes have the fifth bits of A to H, lowest first
    6 bits    A B C E F G in the low six bits. The top two bits of A, B and C are D's, lowest first. Those of E, F
              and G are H's.
"""

import torch
from torch import Tensor

RUN = 32  # Rows are padded to a multiple of this many columns.


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 `[rows, columns]` as uint8 `[rows, columns * bits / 8]`."""
    if bits == 8:
        return codes
    if bits == 6:
        first, last = codes.unflatten(1, (-1, 4, 4)).split(3, dim=2)
        return (first | last >> _shifts(codes, 3, 2) << 6).flatten(1)
    words = codes.unflatten(1, (-1, 8, 4))
    halves = words[:, :, :4] & 15 | words[:, :, 4:] << 4
    if bits == 4:
        return halves.flatten(1)
    fifths = (words >> 4 << _shifts(codes, 8, 1)).sum(dim=2, keepdim=True, dtype=torch.uint8)
    return torch.cat([halves, fifths], dim=2).flatten(1)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    if bits == 6:
        words = packed.unflatten(1, (-1, 3, 4))
        last = (words >> 6 << _shifts(packed, 3, 2)).sum(dim=2, keepdim=True, dtype=torch.uint8)
        return torch.cat([words & 63, last], dim=2).flatten(1)
    words = packed.unflatten(1, (-1, bits, 4))
    codes = torch.cat([words[:, :, :4] & 15, words[:, :, :4] >> 4], dim=2)
    return (codes if bits == 4 else codes | (words[:, :, 4:] >> _shifts(packed, 8, 1) & 1) << 4).flatten(1)


def _shifts(like: Tensor, words: int, bits: int) -> Tensor:
    return torch.arange(0, words * bits, bits, dtype=torch.uint8, device=like.device)[:, None]
