"""The errors that a bad checkpoint or option raises."""


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or unsupported. The message is one line that names the cause."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


class BuildError(RuntimeError):
    """Native code could not be compiled."""


class OutOfMemoryError(ValueError):
    """A model or cache is larger than the memory that is free."""
