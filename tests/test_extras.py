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
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # None makes a module look as if it were not installed.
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
