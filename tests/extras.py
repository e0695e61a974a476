"""Skips a test where an extra that it needs is not installed. The tests of the core run without any."""

from importlib.metadata import version
from importlib.util import find_spec

import pytest
from packaging.version import Version

MODULES = {
    "chat": [],  # The tests always have transformers, and only its version can fall short.
    "constrained": ["llguidance"],
    "eval": ["lm_eval"],
    "plot": ["matplotlib"],
    "ray": ["ray"],
    "serve": ["fastapi", "prometheus_client", "pydantic", "uvicorn"],
}


def installed(extra):
    if extra == "chat":
        return Version(version("transformers")) >= Version("5.27")
    return all(map(find_spec, MODULES[extra]))


def needs(extra):
    """This is a mark for a test or a parameter, as in `@needs("constrained")`."""
    return pytest.mark.skipif(not installed(extra), reason=f"needs the {extra} extra")


def require(extra):
    """Skip the calling test, or the whole file if this comes before its tests."""
    __tracebackhide__ = True
    if not installed(extra):
        pytest.skip(f"needs the {extra} extra", allow_module_level=True)
