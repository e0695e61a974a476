"""A report as text and as a picture."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Columns = Mapping[str, tuple[str, Callable[[Any], str]]]  # A row's key, then its heading and its format.

_DECODING: Columns = {
    "weights": ("weights", str),
    "compile": ("compile", str),
    "batch": ("batch", str),
    "context": ("context", str),
    "first_token_ms": ("first ms", "{:.1f}".format),
    "inter_token_p50_ms": ("p50 ms", "{:.2f}".format),
    "inter_token_p99_ms": ("p99 ms", "{:.2f}".format),
    "tokens_per_second": ("tokens/s", "{:.1f}".format),
    "gigabytes_per_second": ("GB/s", "{:.1f}".format),
    "bandwidth_share": ("share", "{:.0%}".format),
    "cold_compile_seconds": ("cold s", "{:.1f}".format),
    "cached_compile_seconds": ("cached s", "{:.2f}".format),
    "peak_memory_bytes": ("peak MB", lambda size: f"{size / 1e6:.0f}"),
}
_SAMPLING: Columns = {"batch": ("batch", str), "filter": ("filter", str)} | {
    f"{name}_ms": (f"{name} ms", "{:.3f}".format) for name in ("fused", "eager", "compiled", "multinomial")
}


def as_text(report: dict[str, Any]) -> str:
    title = "{model} on {device}, threads {threads}, memory reads {read_gigabytes_per_second:.1f} GB/s"
    parts = [title.format_map(report), _table(report["decoding"], _DECODING)]
    if report["sampling"]:
        parts.append(_table(report["sampling"], _SAMPLING))
    return "\n\n".join(parts)


def _table(rows: list[dict[str, Any]], columns: Columns) -> str:
    lines = [[heading for heading, _ in columns.values()]]
    lines += [["-" if row[key] is None else spell(row[key]) for key, (_, spell) in columns.items()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def check_plot(path: Path) -> None:
    """Refuse now what `save_plot` would refuse after the measuring."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib: install Lockstep's `plot` extra") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot needs a picture's name, such as speed.png or speed.svg, not {path.name}")


def save_plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = report["decoding"]
    labels = ["{weights}, {compile}, batch {batch}, context {context}".format_map(row) for row in rows]
    figure = Figure(figsize=(11, 1.5 + 0.3 * len(rows)), layout="constrained")
    figure.suptitle("{model} on {device}".format_map(report), parse_math=False)
    colors = [f"C{list(dict.fromkeys(each['weights'] for each in rows)).index(row['weights'])}" for row in rows]
    panels = {"tokens_per_second": "tokens a second", "first_token_ms": "ms to the first token"}
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        axes.bar_label(axes.barh(labels, [row[key] for row in rows], color=colors), fmt="%.1f", padding=3)
        axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.15)
    figure.savefig(path)
