"""Tells what an input holds, from its name and its start. Whatever could be read in two ways is refused."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from lockstep.apps.batch.columns import PROMPT_FLAG, Columns
from lockstep.apps.batch.delimited import ONE_COLUMN, SEPARATORS, separator_of
from lockstep.apps.batch.text import Line

InputFormat = Literal["auto", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "text"]

_COLUMNAR_STARTS: dict[InputFormat, bytes] = {"parquet": rb"PAR1\x15", "arrow": rb"ARROW1\0|\xff{4}"}
_COLUMNAR_SUFFIXES: dict[str, InputFormat] = {".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow"}
_UNREAD_STARTS = {
    "an Excel or OpenDocument workbook": rb"PK\x03\x04.*(xl/|opendocument\.spreadsheet)",
    "a Word document": rb"PK\x03\x04.*word/",
    "a ZIP archive": rb"PK\x03\x04",
    "an Excel or Word file of the old kind": rb"\xd0\xcf\x11\xe0",
    "a tar archive": rb".{257}ustar[\0 ][0 ]",
    "an xz archive": rb"\xfd7zXZ",
    "a PDF document": rb"%PDF-\d",
    "an SQLite database": rb"SQLite format 3\0",
    "a pickle": rb"\x80[\x02-\x05]",
    "a NumPy array": rb"\x93NUMPY",
    "a Feather file of version 1": rb"FEA1\0",
}
_UNREAD_SUFFIXES = ".yaml", ".yml", ".toml", ".xml", ".html", ".htm", ".rtf", ".xls", ".xlsx", ".ods"
_SAVE = "save the prompts as CSV, Parquet, JSON Lines or UTF-8 text"
_AS_TEXT = "pass --input-format text if each line is a prompt"

_OBJECT_START = re.compile(r'\s*\{\s*"')
# A document starts with an array that is empty or holds objects or strings, or with a bracket on a line of its own.
_DOCUMENT_START = re.compile(r'\s*(\[\s*[{"]|(\[\s*\]?|\{)\s*$)')
_COLUMN_NAME = re.compile(r'"?([^\W\d][\w.-]*)?"?')


def columnar_format(start: bytes, suffix: str) -> InputFormat | None:
    found = (format for format, pattern in _COLUMNAR_STARTS.items() if re.match(pattern, start))
    return next(found, _COLUMNAR_SUFFIXES.get(suffix))


def refuse_binary(start: bytes, text: str, name: str, format: InputFormat) -> None:
    """Raise unless the input is text. `text` is its `start`, decoded with replacement characters."""
    if columnar := columnar_format(start, ""):
        raise ValueError(f"{name} is {columnar.title()}, not text: leave out --input-format {format}")
    for kind, pattern in _UNREAD_STARTS.items():
        if re.match(pattern, start, re.DOTALL):
            raise ValueError(f"{name} is {kind}, which is not read: {_SAVE}")
    if format == "text" and not re.search("[\0\ufffd]", text[:-1]):  # The last character may be cut in two.
        return
    # Random bytes are a tenth control characters. A text with a few of them keeps its other lines.
    odd = [char for char in text if unicodedata.category(char) in ("Cc", "Co") and char not in "\t\n\v\f\r\x1b"]
    starts_with_number = text[:16].count("\0") > 2  # A safetensors file does, and goes on with much JSON.
    if starts_with_number or len(odd) > 2 + len(text) // 50:
        raise ValueError(f"{name} is a binary file: {_SAVE}")


def text_format(lines: Sequence[Line], suffix: str, name: str, columns: Columns) -> InputFormat:
    """Choose among the formats that are text. `lines` are the first few that are not blank."""
    first = lines[0].text
    if _OBJECT_START.match(first):
        return "jsonl"
    if suffix in (".csv", ".tsv"):
        return "csv"
    if _DOCUMENT_START.match(first):
        return "json"
    if suffix in (".jsonl", ".ndjson", ".json"):
        return "jsonl"
    if suffix in _UNREAD_SUFFIXES:
        raise ValueError(f"{name}: {suffix} files are not read: {_SAVE}, or {_AS_TEXT}")
    separator = separator_of(first, columns)
    if "prompt" not in columns.prompts or (separator and f"{separator} " not in first):
        return "csv"  # A column was asked for by name, or the first line is plainly a header.
    _refuse_lookalikes(lines, name, columns)
    return "text"


def _refuse_lookalikes(lines: Sequence[Line], name: str, columns: Columns) -> None:
    """Raise if lines that would run as prompts may be a table or JSON Lines, perhaps under a title."""

    def doubt(line: Line, kind: str, flag: str) -> ValueError:
        where = f"{name}, line {line.number}: {line.text.strip()[:60]!r}"
        return ValueError(f"{where} looks like {kind}: if it is, pass {flag}, or {_AS_TEXT}")

    json_row = re.compile(rf"""\s*\[?\{{.*["']({"|".join(map(re.escape, columns.prompts))})["']\s*:""")
    for line in lines:
        if separator_of(line.text, columns) not in (None, ONE_COLUMN):
            raise doubt(line, "a table's header", "--input-format csv")
        if json_row.match(line.text):
            raise doubt(line, "a row of JSON Lines", "--input-format jsonl")
    first, *others = lines
    for separator in SEPARATORS:
        names = first.text.rstrip("\n").split(separator)
        are_names = len(names) > 1 and all(names[1:]) and all(map(_COLUMN_NAME.fullmatch, names))
        if are_names and others and others[0].text.count(separator) >= len(names) - 1:
            raise doubt(first, "a table's header", f"{PROMPT_FLAG} with the name of the prompt's column")
