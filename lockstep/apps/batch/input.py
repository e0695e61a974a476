"""The input of a job, as rows, whichever format it has."""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

from lockstep.apps.batch.columns import Columns
from lockstep.apps.batch.delimited import HEADER_LINES, delimited_rows
from lockstep.apps.batch.formats import InputFormat, columnar_format, refuse_binary, text_format
from lockstep.apps.batch.json_rows import json_document, json_lines
from lockstep.apps.batch.rows import Entry, Row
from lockstep.apps.batch.streams import STANDARD_INPUT, name_of, open_bytes, suffix_of
from lockstep.apps.batch.text import Line, encoding_of, read_lines

_QUOTED_LENGTH = 200  # A bad row's result repeats this much of it.


class InputFile:
    """A file or standard input. Reading the first row turns a `format` of "auto" into the one that was found."""

    def __init__(self, path: Path, columns: Columns, format: InputFormat = "auto") -> None:
        self.path, self.name, self.format, self._columns = path, name_of(path), format, columns

    def rows(self) -> Iterator[Row]:
        """Yield the rows that are not empty. Only a JSON document is held in memory."""
        for number, entry in enumerate(self._entries()):
            try:
                fields, fault = {} if entry.fault else entry.parse(), entry.fault
            except ValueError as error:
                fault = str(error)
            if fault:
                fields = {"input": entry.text[:_QUOTED_LENGTH].encode(errors="replace").decode()}
            yield Row(number, entry.place, fields, fault)

    def count(self) -> int | None:
        """Count the rows, unless they come through a pipe, which can be read only once."""
        if self.path != STANDARD_INPUT and self.path.is_file():
            with suppress(ValueError):  # The job does the rows before the fault, and then reports it.
                return sum(1 for _ in self._entries())
        return None

    def _entries(self) -> Iterator[Entry]:
        with open_bytes(self.path) as file:
            if self.format == "auto":
                self.format = columnar_format(file.peek(), suffix_of(self.path)) or "auto"
            if self.format in ("parquet", "arrow"):
                from lockstep.apps.batch.columnar import columnar_rows  # Importing pyarrow takes a while.

                yield from columnar_rows(file, self.format, self.name, self._columns)
            else:
                yield from self._text_entries(file)

    def _text_entries(self, file: io.BufferedReader) -> Iterator[Entry]:
        start = file.peek().decode(encoding_of(file), "replace")
        refuse_binary(file.peek(), start, self.name, self.format)
        lines, prompt_key = read_lines(file, self.name), self._columns.prompts[0]
        if self.format == "auto":
            head = _head(lines, arrived=len(io.StringIO(start, newline=None).readlines()))
            if not (filled := [line for line in head if not line.is_blank]):
                return
            self.format = text_format(filled, suffix_of(self.path), self.name, self._columns)
            lines = chain(head, lines)
        if self.format == "jsonl":
            yield from json_lines(lines)
        elif self.format == "json":
            yield from json_document(lines, self.name, prompt_key)
        elif self.format == "text":
            for line in lines:
                if not line.is_blank:
                    text = line.text.removesuffix("\n")
                    yield Entry(f"line {line.number}", text, partial(dict, {prompt_key: text}), line.fault)
        else:
            yield from delimited_rows(lines, self.name, self._columns)


def _head(lines: Iterator[Line], arrived: int) -> list[Line]:
    """Take the first lines. This waits only for one that is not blank, since a pipe's writer may await its result."""
    head = list(islice(lines, min(arrived, HEADER_LINES)))
    if all(line.is_blank for line in head):
        head += islice((line for line in lines if not line.is_blank), 1)
    return head
