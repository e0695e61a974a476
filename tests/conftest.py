import atexit
import gc
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from bench.gpu_check.drafts import drafting_freely
from tests.adapters import write_adapter
from tests.checkpoints import write_tiny
from tests.interpreter import hasten

# Workers start with these files, so that none is left with a long one while the others have nothing to do.
LONGEST_FIRST = [
    "tests/gpu_check/test_rehearsal.py",
    "tests/engine/test_step_modes.py",
    "tests/engine/test_parallel.py",
    "tests/test_docs.py",
    "tests/engine/test_laws.py",
    "tests/engine/test_triton_laws.py",
    "tests/engine/test_step_cuda.py",
    "tests/apps/ray/test_workers.py",
    "tests/engine/test_tensors.py",
    "tests/quantizing/test_calibration.py",
    "tests/exactness/test_golden.py",
    "tests/engine/test_cache.py",
    "tests/gpu_check/test_supervisor.py",
    "tests/test_extras.py",
]


@dataclass(frozen=True)
class Tiny:
    folder: Path
    model: torch.nn.Module  # The same weights in transformers.


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **options)` is a checkpoint from `write_tiny`. Tests share it: copy it to change it."""
    written = {}

    def get(family="llama", **options):
        key = repr((family, sorted(options.items())))
        if key not in written:
            folder = tmp_path_factory.mktemp(family)
            written[key] = Tiny(folder, write_tiny(family, folder, **options))
        return written[key]

    return get


@pytest.fixture(scope="session")
def lora(tmp_path_factory):
    """`lora(tiny(...), **options)` is an adapter from `write_adapter`. Tests share it too."""
    written = {}

    def get(base, **options):
        if (key := repr((base.folder, sorted(options.items())))) not in written:
            written[key] = write_adapter(base, tmp_path_factory.mktemp("adapter"), **options)
        return written[key]

    return get


@pytest.fixture(scope="session", autouse=True)
def _drafts_ignore_the_clock():
    with drafting_freely():
        yield


@pytest.fixture(scope="session", autouse=True)
def _a_quicker_interpreter():
    with pytest.MonkeyPatch.context() as monkeypatch:
        hasten(monkeypatch)
        yield


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        places = {name: place for place, name in enumerate(LONGEST_FIRST)}
        items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU, and this machine has none"))


def pytest_collection_finish():
    """The imports have made millions of objects that last, which Python would otherwise keep searching for cycles."""
    gc.freeze()
    gc.set_threshold(20_000)
    atexit.register(gc.unfreeze)  # Otherwise Triton's bindings report them as leaks.
