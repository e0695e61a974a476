"""Writes figures into the manual, between a page's two markers.

python -m bench.render [RESULTS [PAGE]]    the comparisons, into docs/performance.md
python -m bench.render --gpu REPORT        a report of `bench.gpu_check`, into docs/gpu.md
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import bench.comparisons  # noqa: F401
from bench import results
from bench.contest import COMPARISONS, SPEED
from bench.gpu_check.figures import describe_report
from bench.markdown import table
from bench.plots import plot_frontier, plot_ratios
from bench.sides import ROOT
from bench.turns import TIMES, Figure

BEGIN, END = "<!-- figures: written by python -m bench.render -->", "<!-- end of figures -->"
# By the file in bench/comparisons that holds the comparison.
SECTIONS = {
    "decoding": "Decoding and prefill",
    "drafts": "Drafts",
    "adapters": "Adapters",
    "long_context": "Long sequences",
    "formats": "Weight formats and GGUF files",
    "layers": "Experts and recurrent layers",
    "footprint": "Loading, start-up and memory",
    "setups": "Compile modes, kernels and a busy machine",
    "serving": "In an application",
}
SPEED_UNITS = (SPEED, *TIMES)
PERFORMANCE_PAGE, GPU_PAGE = ROOT / "docs" / "performance.md", ROOT / "docs" / "gpu.md"


def render(source: Path = results.RESULTS, page: Path = PERFORMANCE_PAGE) -> None:
    if not (stored := results.read(source)):
        sys.exit(f"there are no results in {source}: run `python -m bench` first")
    everything = [entry for models in stored.values() for entry in models.values()]
    parts = [*_setups(stored), _instruction_sets(everything)]
    for module, title in SECTIONS.items():
        names = [name for name, each in COMPARISONS.items() if each.run.__module__.endswith(module) and name in stored]
        entries = [
            (model, entry) for name in names if name != "frontier" for model, entry in sorted(stored[name].items())
        ]
        if rows := [(model, Figure(**figure)) for model, entry in entries for figure in entry["figures"]]:
            parts += [
                f"### {title}",
                f"`python -m bench {' '.join(names)}`",
                table(results.COLUMNS, [results.cells(*row) for row in rows]),
            ]
            # A ratio of sizes or errors is better when lower, and a share of a limit cannot pass 1. Among the speeds,
            # either would mislead.
            if speeds := [(model, each) for model, each in rows if each.at_most is None and each.unit in SPEED_UNITS]:
                plot_ratios(speeds, page.parent / "plots" / f"{module}.svg")
                parts.append(f"![The ratios of speeds in that table](plots/{module}.svg)")
        for model, entry in stored["frontier"].items() if "frontier" in names else ():
            plot_frontier(
                [Figure(**figure) for figure in entry["figures"]], page.parent / "plots" / f"frontier-{model}.svg"
            )
            parts.append(f"![Speed against KL divergence for every format, on {model}](plots/frontier-{model}.svg)")
    _write(page, parts)


def render_gpu(source: Path, page: Path = GPU_PAGE) -> None:
    report = json.loads(source.read_bytes())
    if report["rehearsal"] and page.resolve() == GPU_PAGE.resolve():
        sys.exit(f"{source} is of a rehearsal on a CPU, so it has no figures for {GPU_PAGE.name}")
    _write(page, describe_report(report))


def _write(page: Path, parts: Iterable[str]) -> None:
    before, rest = page.read_text().split(BEGIN)
    page.write_text("\n\n".join([before + BEGIN, *parts, END + rest.split(END)[1]]))


def _setups(stored: dict[str, dict[str, dict]]) -> list[str]:
    """A sentence for each setup. All but the commonest also name their comparisons."""
    names = defaultdict(dict)
    for name, models in stored.items():
        for entry in models.values():
            names[_describe(entry["setup"])][f"`{name}`"] = None
    usual, *others = sorted(names, key=lambda setup: -len(names[setup]))
    return [usual, *(f"{', '.join(names[setup])}: {setup}" for setup in others)]


def _instruction_sets(entries: list[dict]) -> str:
    used = sorted({pair for entry in entries for pair in entry["instruction_sets"].items()})
    return f"Instruction sets, as each side reports its own: {'; '.join(map(' '.join, used))}."


def _describe(setup: dict) -> str:
    versions = ", ".join(f"{library} {setup[library]}" for library in results.LIBRARIES if setup.get(library))
    return (
        'Measured on {processor} with {threads} threads and `compile="{compile}"`; '.format_map(setup) + f"{versions}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="?", type=Path, default=results.RESULTS)
    parser.add_argument("page", nargs="?", type=Path, default=PERFORMANCE_PAGE)
    parser.add_argument("--gpu", type=Path, metavar="REPORT", help="the report.json that bench.gpu_check wrote")
    arguments = parser.parse_args()
    if arguments.gpu:
        render_gpu(arguments.gpu)
    else:
        render(arguments.results, arguments.page)


if __name__ == "__main__":
    main()
