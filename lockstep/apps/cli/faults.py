"""Turns whatever ends a command early into one line and an exit status."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import typer

from lockstep import BuildError
from lockstep.apps.cli.console import note

# A shell reports death by SIGINT and by SIGPIPE with these statuses.
INTERRUPTED, BROKEN_PIPE = 130, 141
_EXPECTED = (ValueError, TypeError, OSError, ImportError, MemoryError, FloatingPointError, RuntimeError, BuildError)


@contextmanager
def reporting_faults() -> Iterator[None]:
    """Report errors and warnings as one line each. It works as a decorator too."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        try:
            yield
        except (typer.Exit, typer.Abort):
            raise
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        except BrokenPipeError:
            _drop_unwritten_output()
            raise typer.Exit(BROKEN_PIPE) from None
        except _EXPECTED as error:
            if os.environ.get("LOCKSTEP_TRACEBACK"):
                raise
            _drop_unwritten_output()
            # Every rank sees a mistake in the arguments, but a fault of its machine may be its own.
            note(f"error: {_cause(error)}", any_rank=not isinstance(error, ValueError | TypeError))
            raise typer.Exit(1) from None


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def _drop_unwritten_output() -> None:
    """Python flushes standard output at exit, and would complain of a closed pipe or a full disk again."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
