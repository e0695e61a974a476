"""The checksums by which a saved folder shows that it is as it was written. docs/quantization.md defines them."""

import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from lockstep.support.errors import CheckpointError

CHECKSUMS = "lockstep_checksums"
# The length of a row is a prime number of words, so that disk blocks which changed places fall on other columns.
_WORDS_IN_ROW = 4093
_ROWS_AT_ONCE = 512  # These take 16 MB.


def tensor_checksum(read: Callable[[], Tensor]) -> int:
    """A CRC of all the bytes would slow loading. So they are added up as rows, and the CRC is that of their sum.

    `read` gives the tensor. It is called anew for each piece, so that the pages of a mapped file leave memory again.
    """
    tensor, row_bytes = read(), 8 * _WORDS_IN_ROW
    total, end = np.zeros(_WORDS_IN_ROW, "<u8"), tensor.nbytes // row_bytes * row_bytes
    for start in range(0, end, step := _ROWS_AT_ONCE * row_bytes):
        total += _bytes_of(read())[start : min(start + step, end)].view("<u8").reshape(-1, _WORDS_IN_ROW).sum(axis=0)
    type_name = str(tensor.dtype).removeprefix("torch.")
    return zlib.crc32(type_name.encode() + total.tobytes() + _bytes_of(tensor)[end:].tobytes())


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.flatten().view(torch.uint8).numpy()


def text_checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def read_checksums(source: str, metadata: Mapping[str, str]) -> dict[str, int] | None:
    """The checksum for each name, or None if the metadata has no such table."""
    if CHECKSUMS not in metadata:
        return None
    with suppress(ValueError, RecursionError):
        if isinstance(checksums := json.loads(metadata[CHECKSUMS]), dict):
            return checksums
    raise CheckpointError(f"{source} is damaged: {CHECKSUMS} is not a JSON object")
