"""The examples and the manual's Python snippets, as they are today and as each release had them."""

import re
from pathlib import Path

import pytest

from tests.released.support import RELEASES

ROOT = Path(__file__).parents[2]


def programs_in(tree):
    """The source of each example and page in a copy of the repository. A page's snippets run in order, as one."""
    programs = {file.name: file.read_text(encoding="utf-8") for file in sorted(tree.glob("examples/*.py"))}
    for page in (tree / "README.md", *sorted(tree.glob("docs/*.md"))):
        if snippets := re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE):
            programs[page.name] = "\n".join(snippets)
    return programs


def all_versions():
    """For each name, its source in each version that needs a run of its own.

    A release's program needs none if a newer version begins with the same text, since that then runs all of it.
    """
    versions = {name: {"today": source} for name, source in programs_in(ROOT).items()}
    for release in reversed(RELEASES):
        for file in sorted(release.glob("programs/*.txt")):
            source, known = file.read_text(encoding="utf-8"), versions.setdefault(file.stem, {})
            if not any(newer.startswith(source) for newer in known.values()):
                known[release.name] = source
    return versions


VERSIONS = all_versions()


def each_version(*names):
    """Runs a test for each version of these programs, which it gets as `source`."""
    sources = {f"{name}-{version}": source for name in names for version, source in VERSIONS[name].items()}
    return pytest.mark.parametrize("source", sources.values(), ids=sources.keys())
