import pytest


@pytest.fixture(scope="session")
def serve():
    from tests.apps.server.support import serve  # A conftest file must load without the extra too.

    return serve


@pytest.fixture(scope="module")
def served(tiny, serve):
    with serve(tiny().folder) as served:
        yield served
