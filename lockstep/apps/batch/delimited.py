"""Reads the rows of CSV and TSV files. Every cell stays text.

pyarrow splits the rows into cells. It is given one row at a time, because it counts no lines, and because it lets a
stray quotation mark swallow the following rows in silence.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import chain, islice
from typing import Any

from lockstep.apps.batch.columns import PROMPT_FLAG, Columns, missing
from lockstep.apps.batch.rows import Entry, Fields
from lockstep.apps.batch.text import MAX_LINE_LENGTH, Line

SEPARATORS = ",", "\t", ";", "|"
ONE_COLUMN = "\x1f"  # No text holds this control character, so it is the separator of a table that has none.
HEADER_LINES = 50  # The header is looked for in this many lines.

_MAX_HEADER_LENGTH = 1 << 16
_MARKDOWN_RULE = re.compile(r"[\s|:]*---[\s|:-]*")
_QUOTING = 'put the cell in quotation marks, and double those inside it: "Say ""yes"", please"'


def separator_of(text: str, columns: Columns) -> str | None:
    """Return the separator with which a line is a header that names the prompt's column, if there is one."""
    if len(text) > _MAX_HEADER_LENGTH or not any(name.casefold() in text.casefold() for name in columns.prompts):
        return None
    candidates = [*sorted(filter(text.count, SEPARATORS), key=text.count, reverse=True), ONE_COLUMN]
    return next((mark for mark in candidates if columns.has_prompt(_names(text, mark))), None)


def delimited_rows(lines: Iterator[Line], name: str, columns: Columns) -> Iterator[Entry]:
    if (found := _find_header(lines, name, columns)) is None:
        return
    separator, lines = found
    records = _records(lines, separator, name)
    header = next(records)
    if header.fault:
        raise ValueError(f"{name}, line {header.number}: {header.fault}")
    names = _split(header.text, separator, _width(header.text, separator))
    keys = columns.keys(names, f"{name}, line {header.number}")
    padded = any(each.startswith(" ") for each in names[1:])
    for record in records:
        if separator == "|" and _MARKDOWN_RULE.fullmatch(record.text):
            raise ValueError(f"{name} is a Markdown table, which is not read: save it as CSV")
        if record.text == header.text:
            warnings.warn(f"{name}, line {record.number} repeats the header, and is skipped", stacklevel=1)
        elif record.text.replace('""', "").replace(separator, "").strip():
            parse = partial(_parse, record.text, separator, keys, columns, padded)
            yield Entry(f"line {record.number}", record.text, parse, record.fault)


def _find_header(lines: Iterator[Line], name: str, columns: Columns) -> tuple[str, Iterator[Line]] | None:
    """Return the separator and the lines from the header on, or None if the file is empty."""
    filled = (line for line in lines if not line.is_blank)
    above: list[Line] = []
    for line in islice(filled, HEADER_LINES):
        separator, rest = separator_of(line.text, columns), [line]
        if separator == ONE_COLUMN and (below := next(filled, None)):  # A lone "Prompt" may be a title.
            if (wider := separator_of(below.text, columns)) in SEPARATORS:
                above, separator, rest = [*above, line], wider, []
            rest.append(below)
        if separator:
            if above:
                skipped = f"line {above[0].number}, {above[0].text.strip()[:40]!r}"
                more = f", and {len(above) - 1} more" * (len(above) > 1)
                warnings.warn(f"{name}: the header is line {rest[0].number}; skipped {skipped}{more}", stacklevel=1)
            return separator, chain(rest, lines)
        above.append(line._replace(text=line.text[:_MAX_HEADER_LENGTH]))
    if not above:
        return None
    first = above[0]
    cause = first.fault or missing(columns.prompts, _names(first.text, max(SEPARATORS, key=first.text.count)))
    raise ValueError(
        f"{name}, line {first.number}: {cause}. A table needs a header, with commas, tabs, semicolons or bars: "
        f"name the prompt's column with {PROMPT_FLAG}, or pass --input-format text if each line is a prompt"
    )


def _records(lines: Iterator[Line], separator: str, name: str) -> Iterator[Line]:
    """Join the lines that a quoted cell spans, and drop the final newline."""
    for first in lines:
        parts, length, fault, is_open = [], 0, None, False
        for line in chain([first], lines):
            parts.append(line.text)
            length, fault = length + len(line.text), fault or line.fault
            cells = list(_quoted_cell(separator).finditer('"' * is_open + line.text))
            stray, is_open = any(cell["stray"] for cell in cells), bool(cells) and not cells[-1]["end"]
            if stray or not is_open or length > MAX_LINE_LENGTH:
                break
        if is_open or (stray and len(parts) > 1):  # It is no longer known where the next row starts.
            cause = f"is followed by more text on line {line.number}" if stray else "is never closed"
            if length > MAX_LINE_LENGTH:
                cause = f"is not closed within the limit of {MAX_LINE_LENGTH} characters"
            raise ValueError(f"{name}, line {first.number}: a cell in quotation marks {cause}: {_QUOTING}")
        if stray:
            fault = fault or f"a cell goes on after its closing quotation mark: {_QUOTING}"
        yield Line(first.number, "".join(parts).removesuffix("\n"), fault)


def _parse(text: str, separator: str, keys: Sequence[str], columns: Columns, padded: bool) -> Fields:
    if (width := _width(text, separator)) != len(keys):
        raise ValueError(
            f"the header has {len(keys)} cells and this row has {width}: "
            f"a cell that holds {separator!r} or a line break needs quotation marks, and an empty one its {separator!r}"
        )
    cells = _split(text, separator, width)
    if padded and (spaced := next((cell for cell in cells[1:] if cell.startswith(" ")), None)):
        raise ValueError(
            f"the header has spaces after {separator!r}, so the one in {spaced[:40]!r} may not be meant: "
            "remove the spaces that are only padding"
        )
    fields: Fields = {
        key or f"column_{number}": cell
        for number, (key, cell) in enumerate(zip(keys, cells, strict=True), 1)
        if key or cell
    }
    # An empty cell gives no value, except that a continuation can be scored after an empty context.
    absent = [name for name in columns.names if fields.get(name) == "" and name != "context"]
    return columns.decode(fields | dict.fromkeys(absent))


@cache
def _quoted_cell(separator: str) -> re.Pattern[str]:
    """Match a cell that starts with a quotation mark. `stray` is a character that wrongly follows its `end`."""
    return re.compile(rf'(?<![^{separator}])"[^"]*(?:""[^"]*)*(?P<end>"?)(?P<stray>[^{separator}\n]?)')


def _width(text: str, separator: str) -> int:
    return _quoted_cell(separator).sub("", text).count(separator) + 1


def _names(line: str, separator: str) -> list[str]:
    """Split a line that may be a header, or any other text."""
    return [name.strip().strip('"') for name in line.split(separator)]


def _split(text: str, separator: str, width: int) -> list[str]:
    from pyarrow import csv, py_buffer

    table = csv.read_csv(py_buffer(f"{text}\n".encode()), *_options(separator, width))
    return [column[0].as_py() for column in table.columns]


@lru_cache(maxsize=4)
def _options(separator: str, width: int) -> tuple[Any, ...]:
    from pyarrow import csv, string

    names = list(map(str, range(width)))
    return (
        csv.ReadOptions(column_names=names, use_threads=False, block_size=8 * MAX_LINE_LENGTH),
        csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        csv.ConvertOptions(column_types=dict.fromkeys(names, string())),
    )
