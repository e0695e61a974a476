"""The JSON file that all comparisons merge their figures into."""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from bench.contest import Contest
from bench.sides import library_version
from bench.turns import Figure
from lockstep.apps.bench.meters import processor_name

RESULTS = Path(__file__).with_name("results.json")
COLUMNS = ("Measure", "Model", "Lockstep", "Beside", "Its figure", "Ratio")
LIBRARIES = ("lockstep", "torch", "transformers", "llama-cpp-python", "ctranslate2", "mistralrs")


def read(path: Path) -> dict[str, dict[str, dict[str, Any]]]:
    """Entries by comparison and then by model."""
    return json.loads(path.read_text()) if path.exists() else {}


def check_processor(path: Path) -> None:
    """A file holds the figures of one kind of processor."""
    measured_on = {entry["setup"]["processor"] for models in read(path).values() for entry in models.values()}
    if others := measured_on - {processor_name()}:
        raise ValueError(
            f"{path} holds figures from {others.pop()}, and this is {processor_name()}: "
            "delete that file, or name another with --results"
        )


def merge(path: Path, name: str, contest: Contest, figures: list[Figure]) -> None:
    check_processor(path)
    results = read(path)
    results.setdefault(name, {})[contest.model] = {
        "setup": {"processor": processor_name(), "threads": contest.threads, "compile": contest.compile}
        | {library: library_version(library) for library in LIBRARIES},
        "instruction_sets": contest.instruction_sets,
        "peer_settings": contest.chosen,
        "figures": [asdict(figure) for figure in figures],
    }
    path.with_suffix(".partial").write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    path.with_suffix(".partial").replace(path)


def cells(model: str, figure: Figure) -> tuple[str, ...]:
    """One value for each of `COLUMNS`."""
    ours, theirs = (f"{_number(median(values))} {figure.unit}" for values in (figure.ours, figure.theirs))
    return figure.measure, model, ours, figure.peer, theirs, f"{figure.ratio:.2f}×"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
