"""The pictures in docs/performance.md."""

from math import isclose
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import NullFormatter

from bench.turns import Figure

Rows = list[tuple[str, Figure]]  # Each with its model.
_LEAST_KL = 1e-4


def plot_ratios(rows: Rows, path: Path) -> None:
    canvas = Canvas(figsize=(10, 0.9 + 0.24 * len(rows)), layout="constrained")
    axes = canvas.subplots()
    for place, (_, figure) in enumerate(rows):
        axes.barh(place, figure.ratio - 1, left=1, color="tab:blue", alpha=0.7)
        axes.plot([min(figure.ratios), max(figure.ratios)], [place, place], color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [f"{each.measure}, {model} / {each.peer}" for model, each in rows], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="Times as fast. The line spans all rounds.")
    _save(canvas, path)


def plot_frontier(figures: list[Figure], path: Path) -> None:
    """Each format's speed against its KL divergence, from the figures of the comparison `frontier`."""
    canvas = Canvas(figsize=(9, 6), layout="constrained")
    axes = canvas.subplots()
    for engine, name_of, values_of in ("Lockstep", "measure", "ours"), ("llama.cpp", "peer", "theirs"):
        errors, speeds = (
            {getattr(each, name_of): median(getattr(each, values_of)) for each in figures if each.unit == unit}
            for unit in ("nats", "tokens/s")
        )
        points = {name: (max(error, _LEAST_KL), speeds[name]) for name, error in errors.items()}
        axes.scatter(*zip(*points.values(), strict=True), label=engine)
        labels: dict[tuple[float, float], list[str]] = {}  # Points that lie close together share a label.
        for name, point in sorted(points.items(), key=lambda item: -item[1][1]):
            near = (each for each in labels if isclose(each[0], point[0], rel_tol=0.3) and each[1] < 1.1 * point[1])
            labels.setdefault(next(near, point), []).append(name)
        for point, names in labels.items():
            axes.annotate("\n".join(names), point, xytext=(0, 6), textcoords="offset points", ha="center", fontsize=8)
    axes.set(xscale="log", ylim=(0, 1.05 * axes.get_ylim()[1]), ylabel="Decoding, tokens a second")
    axes.set_xlabel(f"Mean KL divergence from float32, in nats. Anything less is drawn at {_LEAST_KL:g}.")
    axes.margins(x=0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    _save(canvas, path)


def _save(canvas: Canvas, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lockstep"}):  # Small, and the same each time.
        canvas.savefig(path, metadata={"Date": None})
