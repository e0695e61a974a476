"""Calibrated folders, which take minutes to make and are kept until the code that makes them changes."""

import json
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import lockstep
from bench.material import converted, folder
from lockstep.support.store import fingerprint

_SOURCES = ("quantizing/*.py", "kernels/formats/rounding.py", "models/recipes.py")


class Calibrated(NamedTuple):
    folder: Path
    seconds: float  # This is how long it took to make, on all usable cores.


def calibrated(model: str, weights: str) -> Calibrated:
    key = fingerprint([file for pattern in _SOURCES for file in Path(lockstep.__file__).parent.glob(pattern)])
    target, record = converted(model, f"calibrated-{weights}"), converted(model, f"calibrated-{weights}.json")
    if not record.exists() or json.loads(record.read_bytes())["key"] != key:
        record.unlink(missing_ok=True)
        start = perf_counter()
        lockstep.save_quantized(folder(model), target, weights=weights, calibrate=True, overwrite=True)
        record.write_text(json.dumps({"key": key, "seconds": perf_counter() - start}))
    return Calibrated(target, json.loads(record.read_bytes())["seconds"])
