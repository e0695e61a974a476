"""What a stage has found so far, as a JSON file that its process and the supervisor both read."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

Row = dict[str, Any]  # One check or one figure. A check fails if its "passed" is false.

# A stage's process sets these. The supervisor sets "crashed", "timed out", "not run" and, for memory, "skipped".
RUNNING, READY, PASSED, FAILED, SKIPPED = "running", "ready", "passed", "failed", "skipped"
SHARING = "sharing"  # It has been timed, and waits for the others to be resumed.


@dataclass
class Record:
    status: str = RUNNING
    reason: str = ""
    seconds: float = 0.0
    rows: list[Row] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_bytes()))

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))


def write_json(path: Path, content: object) -> None:
    """A reader, or a crash, finds either the old file or the new one."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)
