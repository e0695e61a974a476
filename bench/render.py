"""Writes the figures into docs/performance.md, between its two markers: `python -m bench.render [RESULTS [PAGE]]`."""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import NullFormatter

import bench.comparisons  # noqa: F401
from bench import results
from bench.contest import COMPARISONS
from bench.sides import ROOT
from bench.turns import Figure

BEGIN, END = "<!-- figures: written by python -m bench.render -->", "<!-- end of figures -->"
# By the file in bench/comparisons that holds the comparison.
SECTIONS = {
    "decoding": "Decoding, prefill and quantisation",
    "footprint": "Start-up and memory",
    "methods": "Scoring and decoding methods",
    "serving": "In an application",
}
COLORS = {"met": "tab:green", "missed": "tab:red", "": "tab:gray"}
Rows = list[tuple[str, Figure]]  # Each with its model.


def render(source: Path = results.RESULTS, page: Path = ROOT / "docs" / "performance.md") -> None:
    if not (stored := results.read(source)):
        sys.exit(f"there are no results in {source}: run `python -m bench` first")
    before, rest = page.read_text().split(BEGIN)
    setups = {_describe(entry["setup"]) for models in stored.values() for entry in models.values()}
    parts = sorted(setups)
    for module, title in SECTIONS.items():
        names = [name for name, (run, _) in COMPARISONS.items() if run.__module__.endswith(module) and name in stored]
        entries = [(model, entry) for name in names for model, entry in sorted(stored[name].items())]
        if rows := [(model, Figure(**figure)) for model, entry in entries for figure in entry["figures"]]:
            parts += [f"### {title}", f"`python -m bench {' '.join(names)}`", _table(rows)]
            # A ratio of sizes or errors is better when lower, and would mislead among the speeds.
            if speeds := [(model, figure) for model, figure in rows if figure.at_most is None]:
                _plot(speeds, page.parent / "plots" / f"{module}.svg")
                parts.append(f"![The ratios of speeds in that table](plots/{module}.svg)")
    page.write_text("\n\n".join([before + BEGIN, *parts, END + rest.split(END)[1]]))


def _describe(setup: dict) -> str:
    versions = ", ".join(f"{library} {setup[library]}" for library in results.LIBRARIES if setup[library])
    return (
        'Measured on {processor} with {threads} threads and `compile="{compile}"`; '.format_map(setup) + f"{versions}."
    )


def _table(rows: Rows) -> str:
    lines = [results.COLUMNS, ["---"] * len(results.COLUMNS), *(results.cells(*row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plot(rows: Rows, path: Path) -> None:
    canvas = Canvas(figsize=(10, 0.9 + 0.24 * len(rows)), layout="constrained")
    axes = canvas.subplots()
    for place, (_, figure) in enumerate(rows):
        axes.barh(place, figure.ratio - 1, left=1, color=COLORS[figure.verdict], alpha=0.7)
        axes.plot([min(figure.ratios), max(figure.ratios)], [place, place], color="black", linewidth=0.8)
        if figure.at_least:
            axes.plot(figure.at_least, place, "kd", markersize=4)
    axes.set_yticks(range(len(rows)), [f"{each.measure}, {model} / {each.peer}" for model, each in rows], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="Times as fast. Line: all rounds. Diamond: the target.")
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lockstep"}):  # Small, and the same each time.
        canvas.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    render(*map(Path, sys.argv[1:]))
