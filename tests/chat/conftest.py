from tests.engine.conftest import engine, load  # noqa: F401
