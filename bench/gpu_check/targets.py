"""What the GPU path is meant to reach on an H100, and whether a report shows it."""

from collections.abc import Iterator
from typing import Any

from bench.gpu_check.records import PASSED, Row
from bench.gpu_check.stages import pick

MET, MISSED, NOT_MEASURED = "met", "missed", "not measured"
_BATCH_1 = "decode, batch 1"


def judge_targets(report: dict[str, Any]) -> list[Row]:
    """Another GPU gets its figures but no verdict, and a rehearsal gets neither."""
    stages, is_h100 = {} if report["rehearsal"] else report["stages"], "H100" in report["device"]
    return [
        {
            "target": target,
            "figure": figure,
            "verdict": NOT_MEASURED if is_met is None or not is_h100 else MET if is_met else MISSED,
        }
        for target, figure, is_met in _findings(stages)
    ]


def _findings(stages: dict[str, Any]) -> Iterator[tuple[str, str | None, bool | None]]:
    """A target with several figures is missed if one misses it, but met only if all of its stages ran to their end."""

    def rows(*names: str) -> list[Row]:
        return [row for name in names for row in stages.get(name, {}).get("rows", [])]

    def finding(target: str, figure: str | None, is_met: bool, *names: str) -> tuple[str, str | None, bool | None]:
        is_whole = all(stages.get(name, {}).get("status") == PASSED for name in names)
        return target, figure, is_met if figure and (is_whole or not is_met) else None

    def ratios(name: str, other: str, work: str) -> list[float]:
        rates = {row["work"]: row["tokens_per_second"] for row in rows(other)}
        own = [row for row in rows(name) if row["work"].startswith(work) and row["work"] in rates]
        return [row["tokens_per_second"] / rates[row["work"]] for row in own]

    names = [stage.name for stage in pick(["laws"])]
    held = [row["holds"] for row in rows(*names) if "holds" in row]
    yield finding("The five laws hold", f"{sum(held)} of {len(held)}" if held else None, all(held), *names)

    for shape, least in ("8B", 0.85), ("0.6B", 0.55):
        share = next((row["bandwidth_share"] for row in rows(f"decode-{shape}") if row["work"] == _BATCH_1), 0)
        target = f"Decoding {shape} in bf16 at batch 1 reaches {least:.0%} of the bandwidth"
        yield finding(target, f"{share:.1%}" if share else None, share >= least)

    ratio = min(ratios("decode-8B-int4", "decode-8B", _BATCH_1), default=0)
    yield finding("int4 decodes 8B 2.2 times as fast as bf16", f"{ratio:.2f} times" if ratio else None, ratio >= 2.2)

    pairs = [(f"decode-{shape}", f"vendor-{shape}") for shape in ("8B", "0.6B")]
    for work, noun, most in ("decode", "decoding", 0.05), ("prefill", "prefill", 0.2):
        costs = [1 - ratio for pair in pairs for ratio in ratios(*pair, work)]
        figure, is_met = f"{max(costs):.1%} at worst" if costs else None, all(cost < most for cost in costs)
        yield finding(f"Exactness costs under {most:.0%} of the speed of {noun}", figure, is_met, *sum(pairs, ()))

    gains = [row["compiled_ms"] / row["fused_ms"] for row in rows("sampler") if row["filter"].startswith("top-p")]
    figure, is_met = f"{min(gains):.2f} times at worst" if gains else None, all(gain >= 3 for gain in gains)
    yield finding("The fused sampler is 3 times as fast as compiled PyTorch with top-p", figure, is_met, "sampler")
