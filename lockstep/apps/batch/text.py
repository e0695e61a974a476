"""Reads text however an editor saved it: UTF-8, -16 or -32, with or without a byte-order mark, with any line ends."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lockstep.apps.batch.streams import name_of, open_bytes

MAX_LINE_LENGTH = 1 << 24  # It counts characters.

# Bytes that could not be decoded are kept as lone surrogates. NUL means binary data, or UTF-16 taken for UTF-8.
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")


class Line(NamedTuple):
    number: int
    text: str  # It includes the newline.
    fault: str | None

    @property
    def is_blank(self) -> bool:
        return not (self.fault or self.text.strip())


def encoding_of(file: io.BufferedReader) -> str:
    return json.detect_encoding(file.peek()[:4])


def read_lines(file: io.BufferedReader, name: str) -> Iterator[Line]:
    """Yield the lines in constant memory. A damaged line has a `fault`, and does not hide the next."""
    encoding, number = encoding_of(file), 0
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    with io.TextIOWrapper(file, encoding, errors) as decoded:
        try:
            while text := decoded.readline(MAX_LINE_LENGTH + 1):
                number, fault = number + 1, None
                if len(text.removesuffix("\n")) > MAX_LINE_LENGTH:
                    fault = f"longer than the limit of {MAX_LINE_LENGTH} characters"
                    while (rest := decoded.readline(MAX_LINE_LENGTH)) and not rest.endswith("\n"):
                        pass
                elif _NOT_TEXT.search(text):
                    fault = f"not valid {encoding.upper().removesuffix('-SIG')} text: save the file as UTF-8"
                # Files that were joined have a byte-order mark at the start of each part.
                yield Line(number, text.removeprefix("\ufeff"), fault)
        except UnicodeDecodeError as error:
            raise ValueError(f"{name}, after line {number}: not valid {error.encoding.upper()}") from None


def sound_texts(lines: Iterable[Line], name: str) -> Iterator[str]:
    """Yield each line's text, and raise at a damaged one. This is for readers that cannot do without a line."""
    for line in lines:
        if line.fault:
            raise ValueError(f"{name}, line {line.number}: {line.fault}")
        yield line.text


def sound_lines(path: Path) -> Iterator[str]:
    with open_bytes(path) as file:
        yield from sound_texts(read_lines(file, name_of(path)), name_of(path))


def read_text(path: Path) -> str:
    """Return the whole text without its final newlines, which editors add and drop unasked."""
    return "".join(sound_lines(path)).rstrip("\n")
