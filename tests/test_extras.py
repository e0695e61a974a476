"""A machine that has none of the extras can still collect every test."""

import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

from tests.extras import MODULES

ROOT = Path(__file__).parents[1]
# The first four come with the extras, and the last is the client in the server's tests.
BLOCKED = ["datasets", "pandas", "pydantic_core", "starlette", "openai", *chain(*MODULES.values())]
PROGRAM = """
import sys
from importlib.machinery import PathFinder

class Without(PathFinder):  # A None in sys.modules would not do: pyarrow's compiled code takes it for the module.
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in sys.argv[1:] else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Without
import pytest
sys.exit(pytest.main(["--collect-only", "-qq", "-p", "no:cacheprovider"]))
"""


def test_every_extra_is_known():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    assert declared.keys() - {"test", "dev", "bench"} == MODULES.keys()


def test_collection_succeeds_without_the_extras():
    done = subprocess.run([sys.executable, "-c", PROGRAM, *BLOCKED], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "needs the serve extra" in done.stdout
