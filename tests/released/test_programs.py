"""`test_docs.py` and `test_examples.py` are given every pinned program, or a newer one that runs all of it."""

import pytest

from tests.released.programs import VERSIONS
from tests.released.support import RELEASES, label


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_every_program_of_a_release_is_run(release):
    pinned = {file.stem: file.read_text(encoding="utf-8") for file in (release / "programs").iterdir()}
    assert {"README.md", "api.md", "beams.py"} <= pinned.keys()
    for name, source in pinned.items():
        assert any(run.startswith(source) for run in VERSIONS[name].values()), name
