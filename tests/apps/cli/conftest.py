import pytest

from lockstep import Engine
from tests.apps.commands import QUICK, on
from tests.checkpoints import write_tiny_glm


@pytest.fixture(scope="module")
def model(tiny):
    return on(tiny().folder)


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine.load(tiny().folder, **QUICK) as engine:
        yield engine


@pytest.fixture
def glm(tmp_path):
    write_tiny_glm(tmp_path / "glm")
    return tmp_path / "glm"
