"""The program that runs one stage: `worker RECORD DEVICE DEADLINE MODULE.FUNCTION [ARGUMENT ...]`."""

import faulthandler
import importlib
import os
import sys
import traceback
from pathlib import Path

from bench.gpu_check.records import FAILED, PASSED, READY, RUNNING, SHARING, SKIPPED, Record
from bench.gpu_check.setting import ALONE, SHARED, Setting, Unavailable, describe_error


def run(path: Path, device: str, deadline: str, work: str, *arguments: str) -> None:
    record, (module, function) = Record(), work.rsplit(".", 1)
    try:
        stage = getattr(importlib.import_module(module), function)
        for row in stage(Setting.on(device, float(deadline)), *arguments):
            if row is ALONE or row is SHARED:
                record.status = READY if row is ALONE else SHARING
                record.write(path)
                input()
                record.status = RUNNING
            else:
                print(row)
                record.rows.append(row)
            record.write(path)
        failed = [row["check"] for row in record.rows if not row.get("passed", True)]
        record.status, record.reason = FAILED if failed else PASSED, "; ".join(failed)
    except Unavailable as error:
        record.status, record.reason = SKIPPED, str(error)
    except Exception as error:
        traceback.print_exc()
        record.status, record.reason = FAILED, describe_error(error)
    record.write(path)


if __name__ == "__main__":
    faulthandler.enable()
    run(Path(sys.argv[1]), *sys.argv[2:])
    os._exit(0)  # Other stages are suspended until this one ends, and tidying up would take seconds.
