from contextlib import ExitStack

import pytest

from lockstep import Engine
from tests.engine.support import GPT2, QUIET, SMOL, in_transformers


@pytest.fixture
def load(tiny):
    """`load(checkpoint, **options)` is a fresh engine, closed after the test. The default is the tiny Llama."""
    with ExitStack() as stack:

        def get(checkpoint=None, **options):
            checkpoint = checkpoint or tiny()
            return stack.enter_context(Engine.load(getattr(checkpoint, "folder", checkpoint), **QUIET | options))

        yield get


@pytest.fixture
def engine(load):
    return load()


@pytest.fixture
def model(tiny):
    """The tiny Llama in transformers."""
    return tiny().model


@pytest.fixture(scope="module")
def gpt2():
    with Engine.load(GPT2, **QUIET) as engine:
        yield engine


@pytest.fixture(scope="module")
def gpt2_model():
    return in_transformers(GPT2)


@pytest.fixture(scope="module")
def smol():
    with Engine.load(SMOL, **QUIET) as engine:
        yield engine
