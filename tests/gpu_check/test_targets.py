"""The verdicts on made-up reports."""

import pytest

from bench.gpu_check.figures import describe_report
from bench.gpu_check.targets import judge_targets


def stage(*rows):
    return {"status": "passed", "reason": "", "rows": list(rows)}


def speeds(decoding, prefill, share=0.9):
    return stage(
        {"work": "decode, batch 1", "tokens_per_second": decoding, "bandwidth_share": share},
        {"work": "prefill of 512", "tokens_per_second": prefill, "bandwidth_share": None},
    )


def sampler(compiled_ms):
    return stage(
        *(
            {"filter": name, "fused_ms": 1, "compiled_ms": time}
            for name, time in (("none", 1), ("top-p 0.9", compiled_ms))
        )
    )


GOOD = {f"laws-{shape}": stage({"holds": True}) for shape in ("dense", "mixture", "hybrid")} | {
    "decode-8B": speeds(100, 1000, 0.85),
    "decode-0.6B": speeds(960, 8100, 0.55),
    "decode-8B-int4": speeds(221, 1),
    "vendor-8B": speeds(90, 900),
    "vendor-0.6B": speeds(1000, 10_000),
    "sampler": sampler(3),
}


def report(stages, device="NVIDIA H100 80GB HBM3", rehearsal=False):
    return {"rehearsal": rehearsal, "device": device, "date": "a day", "versions": {}, "stages": stages}


def verdicts(*arguments, **options):
    return [row["verdict"] for row in judge_targets(report(*arguments, **options))]


def test_figures_at_their_targets_meet_them():
    assert verdicts(GOOD) == ["met"] * 7
    assert "| Exactness costs under 20% of the speed of prefill | 19.0% at worst | met |" in "\n".join(
        describe_report(report(GOOD))
    )


@pytest.mark.parametrize(
    ("target", "name", "worse"),
    [
        (0, "laws-hybrid", stage({"holds": True}, {"holds": False}) | {"status": "failed"}),
        (1, "decode-8B", speeds(100, 1000, 0.84)),
        (2, "decode-0.6B", speeds(960, 8100, 0.54)),
        (3, "decode-8B-int4", speeds(219, 1)),
        (4, "vendor-8B", speeds(106, 900)),
        (5, "vendor-0.6B", speeds(1000, 10_200)),
        (6, "sampler", sampler(2.9)),
    ],
)
def test_one_worse_figure_misses_one_target(target, name, worse):
    assert verdicts(GOOD | {name: worse}) == ["missed" if number == target else "met" for number in range(7)]


def test_nothing_is_met_without_all_of_its_figures_from_an_h100():
    assert verdicts({}) == verdicts(GOOD, "NVIDIA A100") == verdicts(GOOD, rehearsal=True) == ["not measured"] * 7
    cut_short = GOOD | {name: GOOD[name] | {"status": "timed out"} for name in ("laws-dense", "vendor-8B")}
    assert [number for number, verdict in enumerate(verdicts(cut_short)) if verdict == "not measured"] == [0, 4, 5]
