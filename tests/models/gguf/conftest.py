import itertools

import pytest

from bench.peers.gguf_writer import Conversion, as_type
from tests.checkpoints import require_transformers_5
from tests.gguf_models import MODELS, family_of


@pytest.fixture
def convert(tiny):
    """`convert(name)` is one of `MODELS` on its way to becoming a file."""

    def convert(name="llama", **options):
        if name == "phi3 with LongRoPE":
            require_transformers_5("refuses rope_type for Phi-3")
        return Conversion(tiny(family_of(name), **MODELS[name] | options).folder)

    return convert


@pytest.fixture
def write(tmp_path):
    """`write(conversion)` is the path of a new file, in float32 unless something else is asked for."""
    numbers = itertools.count()

    def write(conversion, encode=None, **options):
        return conversion.write(tmp_path / f"model{next(numbers)}.gguf", encode or as_type("F32"), **options)

    return write
