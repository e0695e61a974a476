"""Reads text however an editor saved it: UTF-8, -16 or -32, with or without a byte-order mark, with any line ends."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

STANDARD_INPUT = Path("-")
MAX_LINE_LENGTH = 1 << 24  # It counts characters.

# Bytes that could not be decoded are kept as lone surrogates. NUL means binary data, or UTF-16 taken for UTF-8.
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")


class Line(NamedTuple):
    number: int
    text: str
    fault: str | None


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_lines(path: Path) -> Iterator[Line]:
    """Each line with its newline, in constant memory. A damaged line has a `fault` and does not hide the next."""
    with _open(path) as file:
        number = 0
        try:
            while text := file.readline(MAX_LINE_LENGTH + 1):
                number, fault = number + 1, None
                if len(text.removesuffix("\n")) > MAX_LINE_LENGTH:
                    fault = f"longer than the limit of {MAX_LINE_LENGTH} characters"
                    while (rest := file.readline(MAX_LINE_LENGTH)) and not rest.endswith("\n"):
                        pass
                elif _NOT_TEXT.search(text):
                    fault = f"not valid {file.encoding.upper().removesuffix('-SIG')} text: save the file as UTF-8"
                # Files that were joined have a byte-order mark at the start of each part.
                yield Line(number, text.removeprefix("\ufeff"), fault)
        except UnicodeDecodeError as error:
            raise ValueError(f"{name_of(path)}, after line {number}: not valid {error.encoding.upper()}") from None


def sound_lines(path: Path) -> Iterator[str]:
    """`read_lines` for readers that cannot do without a line."""
    for line in read_lines(path):
        if line.fault:
            raise ValueError(f"{name_of(path)}, line {line.number}: {line.fault}")
        yield line.text


def read_text(path: Path) -> str:
    """The whole text without its final newlines, which editors add and drop unasked."""
    return "".join(sound_lines(path)).rstrip("\n")


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    source = sys.stdin.fileno() if path == STANDARD_INPUT else path
    with open(source, "rb", closefd=path != STANDARD_INPUT) as binary:
        encoding = json.detect_encoding(binary.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        with io.TextIOWrapper(binary, encoding, errors) as file:
            yield file
