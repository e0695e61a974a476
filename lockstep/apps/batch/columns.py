"""The columns that a task reads: how a table's header names them, and what their cells mean."""

import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from lockstep.apps.batch.json_rows import parse_json
from lockstep.apps.batch.rows import Fields

PROMPT_FLAG = "--prompt-column"

_LISTED_NAMES = 12


@dataclass(frozen=True)
class Columns:
    """All other columns are only repeated in the results."""

    # A table needs a column from each of these groups. A group's key is the flag that names another column for it.
    needed: Mapping[str, Sequence[str]]
    optional: Sequence[str]
    structured: Sequence[str]  # These are among the above. If a table keeps text in one, the text is JSON.

    @property
    def prompts(self) -> Sequence[str]:
        return self.needed[PROMPT_FLAG]

    @property
    def names(self) -> list[str]:
        return [*chain(*self.needed.values()), *self.optional]

    def has_prompt(self, header: Iterable[str]) -> bool:
        return not {*map(_fold, header)}.isdisjoint(map(_fold, self.prompts))

    def keys(self, header: Sequence[str], where: str) -> list[str]:
        """Return the rows' key for each column. ` Prompt` becomes `prompt`, unless the table has that one too."""
        header = [name.strip() for name in header]
        spellings = {_fold(name): name for name in self.names if name not in header}
        keys = [spellings.get(_fold(name), name) for name in header]
        for key, count in Counter(keys).items():
            if key and count > 1:
                raise ValueError(f"{where}: {count} columns are named {key!r}: rename all but one")
        for flag, group in self.needed.items():
            if set(group).isdisjoint(keys):
                raise ValueError(f"{where}: {missing(group, header)}: name the column with {flag}")
        return keys

    def decode(self, cells: Fields) -> Fields:
        """Return a table's row as JSON Lines would have it."""
        return cells | {name: _decode(name, cells[name]) for name in self.structured if name in cells}


def missing(wanted: Iterable[str], found: Iterable[str]) -> str:
    """Say that none of the wanted columns or keys is there, and which are."""
    others = ", ".join(f'"{name[:40]}"' for name in islice(found, _LISTED_NAMES))
    return "there is no " + " or ".join(f'"{name}"' for name in wanted) + (f", only {others}" if others else "")


def _fold(name: str) -> str:
    return name.strip().casefold()


def _decode(name: str, cell: Any) -> Any:
    if not isinstance(cell, str):
        return _without_gaps(cell)
    text = cell.strip()
    if name == "tool_choice" and not text.startswith("{"):  # Its words, such as auto, need no quotes.
        return text or None
    try:
        return parse_json(text.lower() if text.lower() in ("true", "false") else text or "null")
    except ValueError as error:
        raise ValueError(f'"{name}" must hold a number or other JSON, not {reprlib.repr(cell)}: {error}') from None


def _without_gaps(value: Any) -> Any:
    """Drop the nulls with which Arrow gives all objects of a column the same keys. A message keeps its content."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None or key == "content"}
    return [_without_gaps(item) for item in value] if isinstance(value, list) else value
