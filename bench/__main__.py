"""Lockstep beside its peers. With no arguments, every comparison without a star runs on its default models."""

import argparse
import sys
import time
import traceback
from collections import defaultdict
from pathlib import Path

import psutil
import torch

import bench.comparisons  # noqa: F401
from bench import results
from bench.contest import COMPARISONS, Contest
from bench.material import HUB_NAMES, RANDOM_MODELS
from bench.sides import Side


def parse_arguments() -> argparse.Namespace:
    listing = [
        f"{'*' * each.by_name:>1} {name:14}{each.run.__doc__} [{' '.join(each.models)}]"
        for name, each in COMPARISONS.items()
    ]
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, epilog="\n".join(["comparisons:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    parser.add_argument("names", nargs="*", metavar="COMPARISON")
    models = ", ".join([*HUB_NAMES, *RANDOM_MODELS])
    parser.add_argument("--model", action="append", help=f"{models}, a hub name or a folder; may be repeated")
    parser.add_argument("--rounds", type=int, help="by default five, or three for the slowest comparisons")
    parser.add_argument("--threads", type=int, default=min(psutil.cpu_count(logical=False), torch.get_num_threads()))
    parser.add_argument("--compile", default="auto", help="Lockstep's compile mode")
    parser.add_argument("--results", type=Path, default=results.RESULTS, help="the JSON file to merge into")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in COMPARISONS]:
        parser.error(f"there is no comparison {unknown[0]}; there are {', '.join(COMPARISONS)}")
    if arguments.threads < 1 or (arguments.rounds is not None and arguments.rounds < 1):
        parser.error("--rounds and --threads must be at least 1")
    try:
        results.check_processor(arguments.results)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def run_one(name: str, model: str, arguments: argparse.Namespace, kept: dict[str, Side]) -> None:
    figures, rounds = [], arguments.rounds or COMPARISONS[name].rounds
    with Contest(model, arguments.threads, rounds, arguments.compile, kept) as contest:
        for figure in COMPARISONS[name].run(contest):
            figures.append(figure)
            line = "{} [{}]: {}; {}: {}; {}".format(*results.cells(model, figure))
            print(f"{line}  {figure.target} {figure.verdict}".rstrip(), flush=True)
    results.merge(arguments.results, name, contest, figures)


def main() -> None:
    arguments, failed, began = parse_arguments(), [], time.perf_counter()
    torch.set_num_threads(arguments.threads)
    by_model = defaultdict(list)  # A model's comparisons run one after another, so that they can share its engines.
    for name in arguments.names or [name for name, each in COMPARISONS.items() if not each.by_name]:
        for model in arguments.model or COMPARISONS[name].models:
            by_model[model].append(name)
    for model, names in by_model.items():
        kept: dict[str, Side] = {}
        for name in names:
            start = time.perf_counter()
            try:
                run_one(name, model, arguments, kept)
            except Exception:  # One broken peer must not cost the other comparisons.
                traceback.print_exc()
                failed.append(f"{name} on {model}")
                _close(kept)  # The fault may lie in one of these.
            print(f"({name} on {model} took {time.perf_counter() - start:.0f} s)", file=sys.stderr)
        _close(kept)
    print(f"(the run took {(time.perf_counter() - began) / 60:.1f} minutes)", file=sys.stderr)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


def _close(sides: dict[str, Side]) -> None:
    while sides:
        sides.popitem()[1].close()


if __name__ == "__main__":
    main()
