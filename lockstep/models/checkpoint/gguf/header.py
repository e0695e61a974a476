"""Reads the start of a GGUF file, which holds its metadata and says where its tensors lie.

    "GGUF"  version  number of tensors  number of keys
    for each key:     name  type  value
    for each tensor:  name  number of sizes  sizes  type  offset
    padding, and then the tensors

The `gguf` package has a reader too, but it makes arrays for every token of a vocabulary. For one of Qwen's that takes
seconds and hundreds of megabytes. It also trusts the counts in a damaged file.
"""

import os
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn, TypeVar

import numpy as np

from lockstep.models.checkpoint.gguf.files import split_names
from lockstep.models.checkpoint.gguf.ggml import GgmlTensor, block_size
from lockstep.models.checkpoint.weight_files import check_present
from lockstep.support.errors import CheckpointError
from lockstep.support.sizes import round_up

T = TypeVar("T")

_VERSIONS = (2, 3)
# The types of values, by their numbers in the file. All but two are spelled as `struct` spells them.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
# These are far above what any model has, and keep a damaged count from costing minutes or gigabytes.
_MAX_ITEMS, _MAX_STRING_BYTES = 1 << 22, 1 << 27


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgmlTensor]


def read_header(path: Path) -> Header:
    """Read the header of one file, and check that its tensors follow one another up to its end."""
    check_present(path)
    with path.open("rb") as file:
        return _Parser(path, file).header()


def read_headers(path: Path) -> Header:
    """The metadata and all the tensors of the model that this file holds, or holds a part of."""
    paths = [path.with_name(name) for name in split_names(path.name)]
    headers = [read_header(path) for path in paths]
    for number, (path, (metadata, _)) in enumerate(zip(paths, headers, strict=True)):
        own, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if (own, count) != (number, len(paths)):
            raise CheckpointError(
                f"{path} is named as file {number + 1} of {len(paths)}, but has split.no = {own!r} and split.count = "
                f"{count!r}. The files of a split model need their own names, which end like -00001-of-00003.gguf"
            )
    metadata, count = headers[0].metadata, sum(len(header.tensors) for header in headers)
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    if not len(tensors) == count == metadata.get("split.tensors.count", count):
        raise CheckpointError(f"{paths[0]} and the files that follow it are not the parts of one model")
    return Header(metadata, tensors)


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._size = path, file, os.fstat(file.fileno()).st_size

    def header(self) -> Header:
        self._check_version()
        tensor_count, key_count = self._count(), self._count()
        metadata, tensors = self._table(key_count, self._value), self._table(tensor_count, self._tensor)
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            self._damaged("general.alignment is not a power of two")
        first = round_up(self._file.tell(), alignment)
        end = first
        for name, tensor in tensors.items():
            if first + tensor.start != round_up(end, alignment):
                self._damaged(f"tensor {name} is not aligned with the end of the one before it")
            if (end := first + tensor.start + tensor.nbytes) > self._size:
                self._damaged(f"it has {self._size} bytes, but tensor {name} ends at byte {end}")
        # Whatever shortens the header, such as a damaged count, moves every tensor forward and shows only here.
        if self._size > round_up(end, alignment):
            self._damaged(f"it has {self._size} bytes, but its tensors end at byte {end}")
        return Header(metadata, {name: replace(tensor, start=first + tensor.start) for name, tensor in tensors.items()})

    def _check_version(self) -> None:
        if self._file.read(4) != b"GGUF":
            raise CheckpointError(f"{self._path} is not a GGUF file: it does not start with those four letters")
        version = self._bytes(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise CheckpointError(f"{self._path} is big-endian, and only little-endian GGUF files are read")
        if (number := int.from_bytes(version, "little")) not in _VERSIONS:
            raise CheckpointError(f"{self._path} has GGUF version {number}, and only versions 2 and 3 are read")

    def _table(self, count: int, read_item: Callable[[str], T]) -> dict[str, T]:
        table: dict[str, T] = {}
        for _ in range(count):
            name = self._string()
            if not name.isprintable() or not 0 < len(name) <= 1024:
                self._damaged("a name in its header is not text")
            if name in table:
                self._damaged(f"it lists {name} twice")
            table[name] = read_item(name)
        return table

    def _value(self, key: str) -> Any:
        if (kind := self._unsigned(4)) == _ARRAY:
            return self._values(key, self._unsigned(4), self._count())
        [value] = self._values(key, kind, 1)
        # The shortest decimal that rounds to a float32 is what its author wrote: 0.6, and not 0.6000000238.
        return float(np.format_float_scientific(np.float32(value))) if _SCALARS.get(kind) == "f" else value

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _SCALARS:
            self._damaged(f"{key} has values of the unknown type {kind}")
        layout = f"<{count}{_SCALARS[kind]}"
        return list(struct.unpack(layout, self._bytes(struct.calcsize(layout))))

    def _tensor(self, name: str) -> GgmlTensor:
        """Read one entry of the table of tensors. Its `start` is still counted from that of the first tensor."""
        import gguf

        if not 1 <= (dimensions := self._unsigned(4)) <= 4:
            self._damaged(f"tensor {name} has {dimensions} dimensions")
        shape = tuple(reversed([self._unsigned(8) for _ in range(dimensions)]))
        type_number, start = self._unsigned(4), self._unsigned(8)
        try:
            ggml_type = gguf.GGMLQuantizationType(type_number).name
        except ValueError:
            raise CheckpointError(
                f"{self._path}: tensor {name} has type {type_number}, which the installed gguf package does not know"
            ) from None
        if not all(shape) or shape[-1] % block_size(ggml_type)[0]:
            self._damaged(f"tensor {name} of type {ggml_type} cannot have the shape {list(shape)}")
        return GgmlTensor(self._path, start, ggml_type, shape)

    def _string(self) -> str:
        if (length := self._unsigned(8)) > _MAX_STRING_BYTES:
            self._damaged(f"its header has a string of {length} bytes")
        return self._bytes(length).decode(errors="replace")

    def _count(self) -> int:
        if (count := self._unsigned(8)) > _MAX_ITEMS:
            self._damaged(f"its header has a list of {count} items")
        return count

    def _unsigned(self, length: int) -> int:
        return int.from_bytes(self._bytes(length), "little")

    def _bytes(self, length: int) -> bytes:
        if len(content := self._file.read(length)) < length:
            self._damaged("it ends inside its header")
        return content

    def _damaged(self, problem: str) -> NoReturn:
        raise CheckpointError(f"{self._path} is truncated or damaged ({problem})")
