"""Opens a file or standard input as bytes, whether or not it is compressed."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STANDARD_INPUT = Path("-")

_BUFFER_BYTES = 1 << 16
_CODECS = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh[1-9]1AY&SY", "zstd": rb"\x28\xb5\x2f\xfd"}
_COMPRESSED_SUFFIXES = ".gz", ".bz2", ".zst"


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def suffix_of(path: Path) -> str:
    """Return the suffix that says what a file holds: `Rows.CSV.gz` gives `.csv`."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED_SUFFIXES else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Yield the content. Its `peek` gives the first 64 KiB, or as much of them as a pipe has delivered."""
    source = sys.stdin.fileno() if path == STANDARD_INPUT else path
    with open(source, "rb", _BUFFER_BYTES, closefd=path != STANDARD_INPUT) as file:
        assert isinstance(file, io.BufferedReader)
        codec = next((codec for codec, start in _CODECS.items() if re.match(start, file.peek())), None)
        if codec is None:
            yield file
            return
        import pyarrow as pa

        try:
            with io.BufferedReader(pa.CompressedInputStream(file, codec), _BUFFER_BYTES) as content:
                yield content
        except OSError as error:
            raise ValueError(f"{name_of(path)} cannot be read as {codec}: {error}") from None
