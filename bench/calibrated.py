"""Calibrated folders, which take minutes to make. They are kept until they are deleted, whatever code changes."""

import json
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import lockstep
from bench.material import converted, folder


class Calibrated(NamedTuple):
    folder: Path
    seconds: float  # This is how long it took to make, on all usable cores.


def calibrated(model: str, weights: str) -> Calibrated:
    target, record = converted(model, f"calibrated-{weights}"), converted(model, f"calibrated-{weights}.json")
    if not (target.exists() and record.exists()):
        record.unlink(missing_ok=True)
        start = perf_counter()
        lockstep.save_quantized(folder(model), target, weights=weights, calibrate=True, overwrite=True)
        record.write_text(json.dumps({"seconds": perf_counter() - start}))
    return Calibrated(target, json.loads(record.read_bytes())["seconds"])
