"""A checkpoint's text and JSON files, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from lockstep.support.errors import CheckpointError


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and turn CRLF into LF."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise CheckpointError(f"{path}, line {line}: not valid {error.encoding.upper()}") from None
    return text.replace("\r\n", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise CheckpointError(f"{path}: the JSON is nested too deeply") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path}, line 1: expected a JSON object, not {type(content).__name__}")
    return content
