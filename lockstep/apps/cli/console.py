"""Results go to standard output and all else to standard error, as plain text. Under torchrun, rank 0 alone prints."""

import codecs
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TextIO

from lockstep.apps.batch.records import to_json

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NOT_ASCII = re.compile(r"[^ -~]")


def is_first_rank() -> bool:
    # Other launchers set RANK too, for processes that each have a job of their own. Only torchrun sets both.
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def show(text: str, end: str = "\n", file: TextIO | None = None) -> None:
    """Print a result. A terminal would obey a model's control characters, so there they are spelled out."""
    if is_first_rank():
        file = file or sys.stdout
        if file.isatty():
            text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
        encoding = file.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, file=file, flush=True)


def show_json(record: dict[str, Any], file: TextIO | None = None) -> None:
    """Print one line of JSON. JSON is UTF-8, so a stream with another encoding gets escapes for all but ASCII."""
    file = file or sys.stdout
    escaped = _CONTROL if codecs.lookup(file.encoding or "utf-8").name == "utf-8" else _NOT_ASCII
    show(escaped.sub(lambda match: json.dumps(match[0])[1:-1], to_json(record)), file=file)


def note(message: str, any_rank: bool = False) -> None:
    """Print one line that is not a result."""
    if any_rank or is_first_rank():
        print("lockstep:", *(line.strip() for line in message.splitlines()), file=sys.stderr, flush=True)


def describe(stats: Mapping[str, Any]) -> str:
    """Say what "auto" came to, from `Engine.stats`."""
    return "compile {compile}, backend {backend}, weights {weights}, threads {threads}".format_map(stats)


@contextmanager
def progress_bar(
    description: str, count: Callable[[], int | None] = lambda: None, beside_results: bool = False
) -> Iterator[Callable[[int, int | None], None]]:
    """Yield `update(done, total)`. The bar needs a terminal where no results scroll. Only then is `count` called."""
    if not (is_first_rank() and sys.stderr.isatty()) or beside_results:
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(description, total=count())
        yield lambda done, total: display.update(task, completed=done, total=total)
