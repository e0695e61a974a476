"""This checkout's speed beside that of an earlier commit, on one machine in one run.

Each side is a process that runs its own commit's code, in this environment. Where a process's weights happen to lie
moves its speed by a few percent, so the rounds are spread over several pairs of processes.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from bench.material import folder, passages
from bench.sides import ROOT, Side
from bench.turns import take_turns
from lockstep.apps.bench.internals import usable_cores


def decoding(batch: int, context: int, new: int, model: str, side: Side, turn: int) -> float:
    """New tokens a second. At batch 1 the prefill is left out, and in a larger batch it is a small part."""
    reply = side.call("generate", passages(model, context, batch, turn), new)
    return (new - 1) / (reply["total"] - reply["first"]) if batch == 1 else batch * new / reply["total"]


def prefill(length: int, model: str, side: Side, turn: int) -> float:
    return length / side.call("generate", passages(model, length, 1, turn), 1)["total"]


WORK: dict[str, Callable[[str, Side, int], float]] = {
    "decode": partial(decoding, 1, 32, 64),
    "batch": partial(decoding, 8, 8, 48),
    "prefill": partial(prefill, 256),
}


def compare(earlier: Path, weights: str, options: argparse.Namespace) -> dict[str, list[tuple[float, float]]]:
    """For each kind of work, the earlier and the present speed in each round."""
    model = str(folder(options.model))  # An earlier commit may not know the model by its short name.
    settings = {"model": model, "threads": options.threads, "weights": weights, "compile": options.compile}
    start = partial(Side, "ours.Lockstep", **settings)
    speeds = defaultdict(list)
    for _ in range(options.pairs):
        with closing(start(checkout=earlier)) as then, closing(start()) as now:
            for name in options.work:
                sides = {"then": partial(WORK[name], model, then), "now": partial(WORK[name], model, now)}
                speeds[name] += zip(*take_turns(sides, options.rounds).values(), strict=True)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.regression", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--model", default="135M", help="135M, 1.7B, a hub name or a folder")
    parser.add_argument("--weights", nargs="+", default=["exact", "int8"])
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK), help="at batch 1, at 8, and 256 tokens")
    parser.add_argument("--compile", default="auto", help="a mode that both commits have")
    parser.add_argument("--pairs", type=int, default=6, help="how often both sides are started anew")
    parser.add_argument("--rounds", type=int, default=6, help="for each pair")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--at-least", type=float, default=0.97, help="the least median ratio that passes")
    options, slower = parser.parse_args(), []
    if options.pairs < 1 or options.rounds < 2:
        parser.error("--pairs must be at least 1, and --rounds at least 2")
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", options.commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        for weights in options.weights:
            for name, speeds in compare(Path(earlier), weights, options).items():
                then, now = map(median, zip(*speeds, strict=True))
                low, ratio, high = quantiles(new / old for old, new in speeds)
                line = f"{then:.0f} then and {now:.0f} tokens/s now, {ratio:.3f}× (quartiles {low:.2f} and {high:.2f})"
                print(f"{name}, {weights}: {line}", flush=True)
                slower += [f"{name}, {weights}"] * (ratio < options.at_least)
    if slower:
        sys.exit(f"below {options.at_least}×: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
