"""A row of a job's input, before and after it is parsed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

Fields = dict[str, Any]


@dataclass(frozen=True)
class Row:
    number: int  # It starts at 0. Headers and empty rows are not counted, so they change no seed.
    place: str  # Messages name the row by this, as in "line 3".
    fields: Fields
    fault: str | None = None


class Entry(NamedTuple):
    """A row as the reader of a format finds it. Parsing is put off, so that counting the rows of a file is quick."""

    place: str
    text: str  # If the row is at fault, its result repeats the start of this.
    parse: Callable[[], Fields]  # It raises a ValueError if the row is at fault.
    fault: str | None = None  # This is set if the text was too damaged to parse.
