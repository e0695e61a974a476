"""The lowest versions that pyproject.toml allows, for `make oldest`.

`python tests/floors.py` prints them as constraints for pip. With `--check`, it fails unless they are what is installed.
"""

import re
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

TOOLS = ("test", "dev", "bench")  # These extras are for work on Lockstep, and only they may leave a floor out.


def floors():
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
    groups = settings["project"]["optional-dependencies"]
    groups |= {"build": settings["build-system"]["requires"], "core": settings["project"]["dependencies"]}
    del groups["chat"]  # Its transformers refuses the floor of huggingface_hub, so the oldest environment lacks it.
    for group, requirements in groups.items():
        for requirement in requirements:
            if match := re.match(r"([\w.-]+)[^;]*>=\s*([\d.]+)", requirement):
                yield match.groups()
            elif group not in TOOLS:
                sys.exit(f"{requirement} has no floor in pyproject.toml")


def check():
    from packaging.specifiers import Specifier

    wrong = [
        f"{name} {version(name)} is installed, but its floor is {floor}"
        for name, floor in floors()
        if version(name) not in Specifier(f"=={floor}")
    ]
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check()
    else:
        print(*(f"{name}=={floor}" for name, floor in floors()), sep="\n")
