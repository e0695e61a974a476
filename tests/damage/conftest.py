import sys
from contextlib import closing
from pathlib import Path

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # These tests need Linux's forks and limits.


@pytest.fixture(scope="module")
def child():
    from tests.damage.trials import Child

    with closing(Child({"model": Path(__file__).parents[1] / "fixtures" / "quantized-v1"})) as child:
        yield child
