"""The files that hold a checkpoint's tensors: safetensors, or else PyTorch's pickles."""

import mmap
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path, PurePath
from typing import Any

import safetensors
import torch
from torch import Tensor

from lockstep.models.checkpoint.source import Entry
from lockstep.support.errors import CheckpointError, first_line
from lockstep.support.files import read_json

# They are in order of preference, which is that of transformers.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")

_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def choose_weight_file(exists: Callable[[str], bool]) -> str | None:
    """The preferred one of `WEIGHT_FILES` in a folder or a repository, which `exists` stands for."""
    return next(filter(exists, WEIGHT_FILES), None)


def is_adapter_alone(exists: Callable[[str], bool]) -> bool:
    return not choose_weight_file(exists) and exists(ADAPTER_CONFIG)


def shard_names(folder: Path, weight_file: str) -> list[str]:
    """The files that an index lists, or `weight_file` itself if it is no index."""
    if not weight_file.endswith(".json"):
        return [weight_file]
    index = folder / weight_file
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise CheckpointError(f"{index} has no weight_map")
    for name in weight_map.values():
        # A name is judged by its spelling, since the hub's cache is made of links that lead out of the folder.
        if not isinstance(name, str) or PurePath(name).anchor or ".." in PurePath(name).parts:
            raise CheckpointError(f"{index} lists {name!r}, which is not a file inside its folder")
    return sorted(set(weight_map.values()))


class SafetensorsFile:
    """Each read maps one tensor, so its pages leave this process when the caller drops it.

    The library checks and parses the header, once. Its own reads share one mapping of the whole file, whose
    pages would stay resident beside the loaded model.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
                names = file.offset_keys()
                self.entries = {name: self._describe(name, file.get_slice(name)) for name in names}
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path} is truncated or damaged ({first_line(error)})") from None
        except (OSError, MemoryError) as error:
            raise CheckpointError(f"cannot read {path}: {first_line(error)}") from None
        # In a valid file the tensors follow one another without gaps, up to its end.
        sizes = [entry.nbytes for entry in self.entries.values()]
        starts = accumulate(sizes, initial=path.stat().st_size - sum(sizes))
        self._starts = dict(zip(names, starts, strict=False))

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        entry, start = self.entries[name], self._starts[name]
        if entry.nbytes == 0:
            return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")[index]
        lead = start % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb") as file:
                pages = mmap.mmap(file.fileno(), lead + entry.nbytes, access=mmap.ACCESS_COPY, offset=start - lead)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {name} from {self.path}: {first_line(error)}") from None
        return torch.frombuffer(pages, dtype=entry.dtype, offset=lead).view(entry.shape)[index]

    def _describe(self, name: str, stored: Any) -> Entry:
        if stored.get_dtype() not in _DTYPES:
            raise CheckpointError(f"{self.path}: {name} has the unsupported type {stored.get_dtype()}")
        return Entry(tuple(stored.get_shape()), _DTYPES[stored.get_dtype()])


class PickleFile:
    """This reads a file from `torch.save`. Only tensors are unpickled, so none of its code can run."""

    # Unpickling is too slow to repeat for every read, so a mapping serves this much before it is dropped.
    _BYTES_PER_MAPPING = 64 << 20

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        with self._explaining():
            self._mappable = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 can only be read whole.
        self._tensors: dict[str, Tensor] = {}
        self._bytes_served = 0
        self.entries = {name: Entry(tuple(value.shape), value.dtype) for name, value in self._load().items()}

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        self._tensors = self._tensors or self._load()
        tensor = self._tensors[name][index]
        self._bytes_served += tensor.nbytes
        if self._mappable and self._bytes_served > self._BYTES_PER_MAPPING:
            self._tensors, self._bytes_served = {}, 0
        return tensor

    def verify(self) -> None:
        """Check the CRCs of the archive, which PyTorch writes unless it is told not to, and never reads."""
        if not self._mappable:
            return
        with self._explaining(), zipfile.ZipFile(self.path) as archive:
            for member in archive.infolist():
                if member.CRC:
                    archive.read(member)

    def _load(self) -> dict[str, Tensor]:
        with self._explaining():
            content = torch.load(self.path, map_location="cpu", weights_only=True, mmap=self._mappable)
        if not isinstance(content, dict):
            raise CheckpointError(f"{self.path} does not hold a dictionary of tensors")
        return {name: value.detach() for name, value in content.items() if isinstance(value, Tensor)}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except pickle.UnpicklingError:
            raise CheckpointError(f"{self.path} is damaged, or holds code as well as tensors") from None
        except Exception as error:  # A damaged pickle can raise anything.
            raise CheckpointError(f"{self.path} is truncated or damaged ({first_line(error)})") from None


WeightFile = SafetensorsFile | PickleFile


def open_weight_files(folder: Path) -> list[WeightFile]:
    weight_file = choose_weight_file(lambda name: (folder / name).exists())
    if weight_file is None:
        raise CheckpointError(f"{folder} has no weights: expected one of {', '.join(WEIGHT_FILES)}")
    paths = [folder / name for name in shard_names(folder, weight_file)]
    for path in paths:
        check_present(path)
    reader = SafetensorsFile if "safetensors" in weight_file else PickleFile
    return [reader(path) for path in paths]


def open_adapter_weights(path: Path) -> WeightFile:
    check_present(path)
    if path.suffix == ".safetensors":
        return SafetensorsFile(path)
    file = PickleFile(path)
    file.verify()  # An adapter is small enough to be read twice.
    return file


def check_present(path: Path) -> None:
    """Refuse a file that is missing, cannot be read, or is only Git LFS's pointer to the real one."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise CheckpointError(f"the weight file {path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    if start == _LFS_POINTER:
        raise CheckpointError(f"{path} only points to the weights: run `git lfs pull` in its folder")
