import pytest

from tests.apps.server.assistant import helpful, serve_assistant
from tests.extras import require


@pytest.fixture(scope="session")
def serve():
    from tests.apps.server.support import serve  # A conftest file must load without the extra too.

    return serve


@pytest.fixture(scope="module")
def served(tiny, serve):
    with serve(tiny().folder) as served:
        yield served


@pytest.fixture(scope="module")
def _assistant(tiny, serve, tmp_path_factory):
    require("chat")
    with serve_assistant(serve, tiny, tmp_path_factory.mktemp("assistant")) as served:
        yield served


@pytest.fixture
def assistant(_assistant):
    _assistant.script = helpful
    return _assistant
