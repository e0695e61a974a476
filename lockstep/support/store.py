"""The per-user cache of compiled code. Everything in it can be rebuilt, so it is safe to delete."""

import atexit
import functools
import hashlib
import os
import platform
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch

from lockstep.support.errors import BuildError


class Artifact:
    """One built file. Its name holds a checksum of its bytes, so that a damaged file is never loaded."""

    def __init__(self, folder: Path, name: str, suffix: str) -> None:
        self.folder, self.name, self.suffix = folder, name, suffix

    def find(self) -> Path | None:
        for path in self._files():
            with suppress(OSError):  # Another process may be clearing a damaged file.
                if path == self._path_for(path):
                    return path
        return None

    def find_or_build(self, build: Callable[[Path], None]) -> Path:
        """Return the file. If it is missing, one process calls `build(path)` while the others wait."""
        try:
            return self.find() or self._build_once(build)
        except OSError as error:  # The disk may be full, for example.
            raise BuildError(f"compiled code could not be written to {self.folder}: {error}") from error

    def _build_once(self, build: Callable[[Path], None]) -> Path:
        from filelock import FileLock

        with FileLock(self.folder / f"{self.name}.lock"):
            if path := self.find():
                return path
            # A killed build's compiler may still be writing to its own folder, so each build gets a new one.
            for stale in self.folder.glob(f"{self.name}.building-*"):
                shutil.rmtree(stale, ignore_errors=True)
            for damaged in self._files():
                damaged.unlink()
            with tempfile.TemporaryDirectory(prefix=f"{self.name}.building-", dir=self.folder) as workshop:
                built = Path(workshop, f"built{self.suffix}")
                build(built)
                return built.replace(self._path_for(built))

    def _files(self) -> list[Path]:
        return list(self.folder.glob(f"{self.name}.*{self.suffix}"))

    def _path_for(self, file: Path) -> Path:
        return self.folder / f"{self.name}.{_digest([file.read_bytes()])}{self.suffix}"


def fingerprint(sources: Iterable[Path], *details: object) -> str:
    """Names what `sources` and `details` build into on this CPU with this PyTorch."""
    machine = (torch.__version__, torch.version.git_version, _describe_cpu(), details)
    return _digest([repr(machine).encode(), *(source.read_bytes() for source in sorted(sources))])


def cache_folder(requested: str | os.PathLike[str] | None = None) -> Path:
    """A folder that only this user can write to: the cache if possible, otherwise a temporary one."""
    home_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(requested or os.environ.get("LOCKSTEP_CACHE_DIR") or Path(home_cache, "lockstep"))
    folder = root.expanduser().absolute() / "compiled"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise PermissionError("other users can write to it")
        if not os.access(folder, os.W_OK):
            raise PermissionError("it is read-only")
    except OSError as error:
        # Raised from this one line, so that it is shown once and not once for each caller.
        warnings.warn(f"Cannot keep compiled code in {folder} ({error}); using a temporary folder", stacklevel=1)
        return _temporary_folder()
    return folder


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="lockstep-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@functools.cache
def _describe_cpu() -> tuple[str, ...]:
    identity = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        # Without a list of features, trust compiled code only on the machine that built it.
        return platform.machine(), platform.processor(), platform.node()
    return platform.machine(), *sorted({line for line in lines if line.startswith(identity)})


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:20]
