"""A report as Markdown."""

from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from bench.gpu_check.records import PASSED, Row
from bench.gpu_check.targets import judge_targets
from bench.markdown import table

Columns = dict[str, tuple[str, Callable[[Any], str]]]  # A row's key, then its heading and its format.

_SPEED: Columns = {
    "tokens_per_second": ("Tokens/s", "{:,.0f}".format),
    "bandwidth_share": ("Share of bandwidth", "{:.0%}".format),
}
_SAMPLERS = {"fused": "Fused", "eager": "Eager PyTorch", "compiled": "Compiled PyTorch", "multinomial": "`multinomial`"}
# A row belongs to the table whose first column it has.
_TABLES: dict[str, Columns] = {
    "Laws that broke": {
        "law": ("Law", str),
        "shape": ("Model", str),
        "weights": ("Weights", str),
        "holds": ("Holds", lambda holds: "yes" if holds else "no"),
        "same_tokens": ("Same tokens", lambda same: "yes" if same else "no"),
        "difference": ("Largest difference in a log-probability", "{:.2g}".format),
    },
    "Sampling, in microseconds": {
        "vocab": ("Vocabulary", "{:,}".format),
        "batch": ("Batch", str),
        "filter": ("Filter", str),
    }
    | {f"{key}_ms": (heading, lambda time: f"{1e3 * time:,.1f}") for key, heading in _SAMPLERS.items()},
    "Decoding and prefill": {
        "engine": ("Engine", str),
        "shape": ("Shape", str),
        "weights": ("Weights", str),
        "work": ("Work", str),
    }
    | _SPEED,
    "Compile modes, at batch 1 in bf16": {"loop": ("Loop", str), "mode": ("Mode", str), "shape": ("Shape", str)}
    | _SPEED,
}


def describe_report(report: dict[str, Any]) -> Iterator[str]:
    """Paragraphs and tables. A stage that did not pass is named, so that no figure goes missing in silence."""
    stages = report["stages"]
    rows = [row for stage in stages.values() for row in stage["rows"]]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    opening = "Rehearsed, at tiny sizes and with no GPU, on" if report["rehearsal"] else "Measured on"
    yield f"{opening} {report['device']} on {report['date']}, with {versions}."
    if rates := [row["read_gigabytes_per_second"] for row in rows if "read_gigabytes_per_second" in row]:
        yield f"Its memory read {median(rates):,.0f} GB/s."
    targets = [(row["target"], row["figure"] or "", row["verdict"]) for row in judge_targets(report)]
    yield table(("Target on an H100", "Figure", "Verdict"), targets)
    tallies = []
    for name, stage in stages.items():
        if checks := [row["passed"] for row in stage["rows"] if "check" in row]:
            tallies.append(f"{sum(checks)} of {len(checks)} in `{name}`")
    if tallies:
        yield f"Checks that passed: {', '.join(tallies)}."
    if better := better_tiles(report):
        gain = max(row["gain"] for row in better)
        yield (
            f"Quicker tiles were found for {len(better)} bands, by up to {gain:.2f} times. "
            "The figures here are from before them: `python -m bench.apply_tiles REPORT` enters them."
        )
    if others := [
        (name, stage["status"], stage["reason"]) for name, stage in stages.items() if stage["status"] != PASSED
    ]:
        yield table(("Stage", "Result", "Cause"), others)
    for title, columns in _TABLES.items():
        if own := [row for row in rows if next(iter(columns)) in row and not row.get("holds")]:
            yield f"### {title}"
            yield table([heading for heading, _ in columns.values()], [_cells(row, columns) for row in own])


def better_tiles(report: dict[str, Any]) -> list[Row]:
    """The last row of each band whose tile the tuning has changed."""
    rows = (row for stage in report["stages"].values() for row in stage["rows"] if "entry" in row)
    latest = {(row["entry"], row["most_rows"]): row for row in rows}
    return [row for row in latest.values() if row["tile"] != row["before"]]


def _cells(row: Row, columns: Columns) -> list[str]:
    return ["" if row[key] is None else spell(row[key]) for key, (_, spell) in columns.items()]
