"""The parts of transformers that chats use. They are imported only when they are needed, which takes seconds."""

from importlib import import_module
from types import ModuleType

_OLDEST = "5.27.0"  # This is also the floor of the extra, in pyproject.toml.


def from_transformers(module: str, purpose: str) -> ModuleType:
    """A module of `transformers.utils`."""
    try:
        import_module("transformers.utils").check_min_version(_OLDEST)
        return import_module(f"transformers.utils.{module}")
    except ImportError as error:
        raise ValueError(f"{purpose} needs transformers {_OLDEST} or later: install Lockstep's `chat` extra") from error
