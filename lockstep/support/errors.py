"""The errors that a caller may want to tell apart. Each is also the built-in error that one would expect."""

from collections.abc import Iterator
from contextlib import contextmanager


class ArgumentError(Exception):
    """The base of the errors that blame one argument of a request. `param` is its name, if that is known."""

    param: str | None = None


class InvalidValueError(ArgumentError, ValueError):
    """An argument has a value that cannot be used."""


class InvalidTypeError(ArgumentError, TypeError):
    """An argument has the wrong type."""


class PromptTooLongError(InvalidValueError):
    """A prompt, or a text to score, does not fit `max_seq_len`."""

    param = "prompt"


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or unsupported. The message is one line that names the cause."""


class OutOfMemoryError(ValueError):
    """A model or cache is larger than the memory that is free."""


class BuildError(RuntimeError):
    """Native code could not be compiled."""


class EngineClosedError(RuntimeError):
    """The engine takes no more requests."""


class EngineFailedError(EngineClosedError):
    """The engine's compute thread has failed, which closed it. The fault is this error's `__cause__`."""


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turn a plain `ValueError` or `TypeError` into an `ArgumentError` that names `param`."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) not in (ValueError, TypeError):
            raise
        blamed = (InvalidValueError if isinstance(error, ValueError) else InvalidTypeError)(*error.args)
        blamed.param = param
        raise blamed.with_traceback(error.__traceback__) from error.__cause__


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
