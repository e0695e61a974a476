"""Writes a folder so that it appears whole or not at all."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


@contextmanager
def whole_folder(target: Path, overwrite: bool) -> Iterator[Path]:
    """A folder beside `target` that takes its place once it is whole. What a killed run left is cleared first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}.partial-"
    for stale in target.parent.glob(f"{glob.escape(prefix)}*"):
        owner = stale.name.removeprefix(prefix)
        # In a container, each run tends to get the same process id.
        if owner.isdecimal() and (int(owner) == os.getpid() or not psutil.pid_exists(int(owner))):
            shutil.rmtree(stale, ignore_errors=True)
    workshop = target.with_name(f"{prefix}{os.getpid()}")
    new, old = workshop / "new", workshop / "old"
    try:
        new.mkdir(parents=True)
        yield new
        if overwrite and target.exists():
            target.rename(old)
        elif target.exists():
            target.rmdir()  # This fails if something was put there meanwhile.
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(workshop, ignore_errors=True)
