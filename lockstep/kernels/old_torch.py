"""Ways around two faults in the compiler of PyTorch 2.11. Neither is in 2.13, where these functions do nothing."""

import threading
from functools import cache

import torch

_NEEDED = torch.__version__ < "2.13"


@cache
def shorten_op_descriptions() -> None:
    """Have Inductor describe an op by its name alone.

    It describes each op that it first meets for a log, even with the log off. It prints the arguments as trees of all
    that came before, which takes a time exponential in the number of blocks, so a real model never finishes compiling.
    """
    if _NEEDED:
        from torch._inductor.exc import OperatorIssue

        OperatorIssue.operator_str = staticmethod(lambda target, args, kwargs: f"  target: {target}")  # type: ignore[method-assign]


@cache
def keep_fake_gpu_alive() -> None:
    """Have a thread that never ends make the stand-in for a GPU that tracing uses on a machine without one.

    PyTorch frees it with the thread that traced first, such as a closed engine's, and the next trace crashes.
    """
    made = threading.Event()

    def hold() -> None:
        torch._C._ensureCUDADeviceGuardSet()
        made.set()
        threading.Event().wait()

    if _NEEDED:
        threading.Thread(target=hold, name="fake-gpu", daemon=True).start()
        made.wait()
