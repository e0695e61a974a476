"""pyproject.toml gives each dependency a floor. `make oldest` then runs the tests on exactly those versions."""

import pytest
from packaging.version import Version

from tests.floors import floors


@pytest.mark.parametrize(("name", "too_old"), [("safetensors", "0.4.3"), ("llguidance", "1.0")])
def test_every_dependency_has_a_floor_above_the_versions_that_lack_a_call_of_ours(name, too_old):
    declared = dict(floors())  # It exits if a dependency has none.
    assert Version(declared[name]) > Version(too_old)
