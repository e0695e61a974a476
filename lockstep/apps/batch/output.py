"""The output file of a job. It grows by whole lines, and is all that a later run needs to resume."""

import json
import os
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lockstep.apps.batch.records import is_record_of
from lockstep.apps.batch.rows import Row
from lockstep.apps.batch.streams import STANDARD_INPUT


class OutputFile:
    """Nothing is changed before `appending`, so that a model that fails to load costs no earlier results."""

    def __init__(self, path: Path, inputs: Iterable[Path], *, may_exist: bool) -> None:
        self.path = path
        self.rows = self.failures = 0  # These count only the results that are kept.
        self._kept_bytes = 0
        self._found_bytes = path.stat().st_size if path.is_file() else 0
        if path.is_dir():
            raise ValueError(f"{path} is a folder, not a file")
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_file() and any(_is_same_file(source, path) for source in inputs):
            raise ValueError(f"{path} is an input, and is never overwritten")
        if self._found_bytes and not may_exist:
            raise ValueError(f"{path} exists already: pass --resume to continue it, or --force to replace it")

    def resume(self, rows: Iterator[Row], result_keys: Collection[str]) -> None:
        """Keep the whole lines, and take from `rows` the rows that they answer."""
        if not self._found_bytes:
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and line.rstrip(b"\0")[:2] in (b"", b"{", b'{"'):
                    break  # A kill tore this line, or a power cut left it as zeros.
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                if not (isinstance(record, dict) and record.keys() & result_keys):
                    raise ValueError(f"cannot resume: line {number} of {self.path} is not a result of this command")
                if (row := next(rows, None)) is None:
                    raise ValueError(f"cannot resume: {self.path} has more rows than the input, which has {self.rows}")
                if not is_record_of(record, row, result_keys):
                    raise ValueError(
                        f"cannot resume: line {number} of {self.path} comes from a different input "
                        f"than {row.place} of this one"
                    )
                self.rows += 1
                self.failures += "error" in record
                self._kept_bytes += len(line)

    @contextmanager
    def appending(self) -> Iterator[Callable[[str], None]]:
        """Yield a function that writes a line through to the system."""
        with self.path.open("ab", buffering=0) as file:
            regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)  # It is false for a pipe or a device.
            if regular:
                self._claim(file.fileno())

            def write(line: str) -> None:
                data = rest = f"{line}\n".encode()
                try:
                    while rest:
                        rest = rest[file.write(rest) :]
                except OSError as error:
                    if not regular:
                        raise
                    with suppress(OSError):
                        file.truncate(self._kept_bytes)
                    raise OSError(
                        f"cannot write {self.path}: {error.strerror}. Its {self.rows} rows are whole: "
                        "continue with --resume"
                    ) from None
                self.rows += 1
                self._kept_bytes += len(data)

            yield write
            if regular:
                os.fsync(file.fileno())

    def _claim(self, descriptor: int) -> None:
        busy = ValueError(f"another job is writing {self.path}")
        try:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except (ImportError, OSError):
            pass  # Windows and some network file systems have no such locks.
        if os.fstat(descriptor).st_size != self._found_bytes:
            raise busy
        os.ftruncate(descriptor, self._kept_bytes)


def _is_same_file(source: Path, target: Path) -> bool:
    found = os.fstat(sys.stdin.fileno()) if source == STANDARD_INPUT else source.stat()
    return os.path.samestat(found, target.stat())
