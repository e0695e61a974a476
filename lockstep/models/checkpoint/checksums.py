"""The checksums by which a saved folder shows that it is as it was written. docs/quantization.md defines them."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from lockstep.support.errors import CheckpointError

CHECKSUMS = "lockstep_checksums"
# The length of a row is a prime number of words, so that disk blocks which changed places fall on other columns.
_WORDS_IN_ROW = 4093


def tensor_checksum(tensor: Tensor) -> int:
    """A CRC of all the bytes would slow loading. So they are added up as rows, and the CRC is that of their sum."""
    data = tensor.flatten().view(torch.uint8).numpy()
    rows, rest = np.split(data, [len(data) - len(data) % (8 * _WORDS_IN_ROW)])
    total = rows.view("<u8").reshape(-1, _WORDS_IN_ROW).sum(axis=0, dtype=np.uint64)
    return zlib.crc32(str(tensor.dtype).removeprefix("torch.").encode() + total.tobytes() + rest.tobytes())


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
