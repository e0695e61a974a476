"""Runs `lockstep quantize` in this process, which sends itself a signal at a chosen moment."""

import os
import signal
import sys
from itertools import count

from lockstep.apps.cli import main
from lockstep.quantizing import calibration, samples, saving, weight_file

# The signal follows the first call of the function that is named here.
STAGES = {
    "sampling": (samples, "track"),
    "calibrating": (calibration, "Feedback"),
    "rounding": (saving, "track"),
    "writing": (weight_file, "save_file"),
    "measuring": (saving, "FolderCheckpoint"),
}
_CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "shutil.copyfile")


def quantize_until(model, target, flags, stage, number):
    """`stage` is one of `STAGES`, or the number of a change to the disk that is not to be reached, or None."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell makes its background jobs ignore it.
    if stage in STAGES:
        _signal_after(*STAGES[stage], number)
    elif stage is not None:
        changes = count()
        sys.addaudithook(lambda event, _: event in _CHANGES and next(changes) == stage and signal.raise_signal(number))
    main(["quantize", "--model", str(model), "--output", str(target), *flags])


def _signal_after(module, name, number):
    function = getattr(module, name)

    def interrupted(*arguments):
        function(*arguments)
        if name == "save_file":  # Python cannot stop the library half-way, so the file is cut as if it had.
            os.truncate(arguments[1], os.path.getsize(arguments[1]) // 2)
        signal.raise_signal(number)

    setattr(module, name, interrupted)
