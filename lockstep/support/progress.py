"""Tells the user, on standard error, about work that takes a while."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

_Item = TypeVar("_Item")
_shown = ContextVar("shown", default=True)


@contextmanager
def showing_progress(shown: bool) -> Iterator[None]:
    """Turns this thread's progress output on or off."""
    previous = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(previous)


@contextmanager
def activity(description: str) -> Iterator[None]:
    """A spinner with the time spent so far, or one line where standard error is not a terminal."""
    if not _shown.get():
        yield
        return
    if not _is_terminal():
        print(f"lockstep: {description} ...", file=sys.stderr, flush=True)
        yield
        return
    from rich.progress import SpinnerColumn, TimeElapsedColumn

    started = time.perf_counter()
    with _display(SpinnerColumn(), "{task.description}", TimeElapsedColumn()) as display:
        display.add_task(description, total=None)
        yield
    print(f"lockstep: {description}: {time.perf_counter() - started:.0f} s", file=sys.stderr)


def track(items: Iterable[_Item], total: int, description: str) -> Iterable[_Item]:
    """`items`, with a progress bar if standard error is a terminal."""
    if not (_shown.get() and _is_terminal()):
        yield from items
        return
    with _display() as display:
        yield from display.track(items, total, description=description)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _display(*columns: "str | ProgressColumn") -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    return Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False
    )
