"""Writes a folder so that it appears whole or not at all, however the process ends.

The work is done in a hidden folder beside the target, the workshop:

    .TARGET.partial-RANDOM/lock    is held for as long as the process lives
                          /new     is being written, and is then renamed to TARGET
                          /old     is the former TARGET, from just before that renaming
"""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


@contextmanager
def whole_folder(target: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder to write in, which takes the place of `target` unless the block raises an error."""
    target.parent.mkdir(parents=True, exist_ok=True)
    workshop = Path(tempfile.mkdtemp(prefix=_prefix(target), dir=target.parent))
    new = workshop / "new"
    try:
        with FileLock(workshop / "lock"):
            new.mkdir()
            yield new
            _flush(new)
            if overwrite and target.exists():
                target.rename(workshop / "old")
            elif target.exists():
                target.rmdir()  # This fails if something was put there meanwhile.
            new.rename(target)
    finally:
        _clear(workshop, target)


def recover_from_kills(target: Path) -> None:
    """Do what the runs that were killed while they wrote `target` had no chance to do."""
    for workshop in target.parent.glob(f"{glob.escape(_prefix(target))}*"):
        with suppress(OSError):  # Its process still holds the lock, or it is another user's.
            with FileLock(workshop / "lock", timeout=0):
                pass
            _clear(workshop, target)


def _clear(workshop: Path, target: Path) -> None:
    """Delete a workshop. If its run ended between the two renamings, the former target goes back first."""
    if (workshop / "old").exists() and (workshop / "new").exists() and not target.exists():
        (workshop / "old").rename(target)
    shutil.rmtree(workshop, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Without this, a power cut could keep the renaming and lose the contents."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _prefix(target: Path) -> str:
    return f".{target.name}.partial-"
