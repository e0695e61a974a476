"""Checks and times Lockstep on a GPU, with no network and no weights. `--device cpu` rehearses it."""

import argparse
import datetime
import math
import os
import platform
import signal
import sys
import time
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil
import torch

from bench.gpu_check.figures import describe_report
from bench.gpu_check.records import PASSED, SKIPPED, write_json
from bench.gpu_check.stages import STAGES, pick
from bench.gpu_check.supervisor import supervise
from bench.gpu_check.targets import judge_targets
from lockstep import __version__
from lockstep.apps.bench.meters import processor_name
from lockstep.kernels.backends import resolve_device
from lockstep.support.cores import usable_cores

_TIME_TO_END = 15  # Seconds that are kept for ending the stages' processes.
_HOST_BYTES_PER_JOB = 4e9


def parse_arguments() -> argparse.Namespace:
    names = ", ".join(stage.name for stage in STAGES)
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__, epilog=f"Stages: {names}.")
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:<index>, or cpu for a rehearsal")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help='stages, or their first words, such as "modes"')
    parser.add_argument("--minutes", type=float, default=8, help="the limit of the whole check (default 8)")
    jobs = max(1, min(usable_cores(), int(psutil.virtual_memory().available / _HOST_BYTES_PER_JOB)))
    parser.add_argument("--jobs", type=int, default=jobs, help=f"how many stages compile at once (default {jobs})")
    arguments = parser.parse_args()
    try:
        arguments.stages = pick(arguments.only) if arguments.only else STAGES
        arguments.device = resolve_device(arguments.device, "triton")
        if arguments.jobs < 1 or not arguments.minutes > 0:
            raise ValueError("--jobs and --minutes must be positive")
        arguments.versions = _versions()
        arguments.output = arguments.output.expanduser().resolve()
        if arguments.output.exists() and any(arguments.output.iterdir()):
            raise ValueError(f"{arguments.output} is not empty, and a report is never overwritten")
        (arguments.output / "stages").mkdir(parents=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return arguments


def _versions() -> dict[str, str]:
    try:
        triton = version("triton")
    except PackageNotFoundError:
        raise ValueError("Triton is not installed") from None
    return {"lockstep": __version__, "torch": torch.__version__, "triton": triton, "Python": platform.python_version()}


def main() -> int:
    started = time.monotonic() - (time.time() - psutil.Process().create_time())  # Importing PyTorch counts too.
    arguments = parse_arguments()
    device, rehearsal = arguments.device, arguments.device.type == "cpu"
    report: dict[str, Any] = {
        "rehearsal": rehearsal,
        "device": processor_name() if rehearsal else torch.cuda.get_device_name(device),
        "host": processor_name(),
        "date": datetime.date.today().isoformat(),
        "versions": arguments.versions,
        "stages": {stage.name: {"status": "not run", "reason": "", "rows": []} for stage in arguments.stages},
    }
    # The stages are the parallel work, so each keeps to one core.
    environment = {"TRITON_INTERPRET": f"{rehearsal:d}", "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    endings = supervise(
        arguments.stages, arguments.output / "stages", str(device), os.environ | environment, jobs=arguments.jobs,
        gigabytes=math.inf if rehearsal else torch.cuda.mem_get_info(device)[0] / 1e9,
        deadline=started + 60 * arguments.minutes - _TIME_TO_END,
    )  # fmt: skip
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Either way the stages' processes are ended.
    with closing(endings):
        for stage, record in endings:
            report["stages"][stage.name], report["seconds"] = asdict(record), round(time.monotonic() - started)
            report["targets"] = judge_targets(report)
            write_json(arguments.output / "report.json", report)
            print(f"{report['seconds']:4} s  {stage.name}: {record.status}  {record.reason}".rstrip(), flush=True)
    print("", *describe_report(report), sep="\n\n")
    return 0 if all(stage["status"] in (PASSED, SKIPPED) for stage in report["stages"].values()) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("interrupted: the stages that had ended are in the report")
