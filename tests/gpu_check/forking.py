"""`python -m bench.gpu_check`, except that each stage's process is a fork of this one and not a new interpreter.

In a rehearsal, importing PyTorch's compiler takes longer than most stages. A fork has that done already.
"""

import os

# The supervisor gives its stages these too, but by then the libraries have read them.
os.environ.update(TRITON_INTERPRET="1", TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")

import gc
import runpy
import subprocess
import sys
import traceback
from types import SimpleNamespace

import pytest
from torch._inductor import codecache, compile_fx, cpu_vec_isa  # noqa: F401

from bench.gpu_check import supervisor
from tests.interpreter import hasten


class Fork:
    """As much of a `Popen` of `python -u -m MODULE ARGUMENT...` as the supervisor uses."""

    def __init__(self, command, *, cwd, env, process_group, stdin, stdout, stderr, bufsize):
        assert command[:3] == [sys.executable, "-u", "-m"] and stdin == subprocess.PIPE
        reader, writer = os.pipe()
        self.pid, self.returncode = os.fork(), None
        os.setpgid(self.pid, process_group)  # Both sides do it, since either may run first.
        if self.pid:
            os.close(reader)
            self.stdin = os.fdopen(writer, "wb", bufsize)
            return
        try:
            os.close(writer)
            for number, file in enumerate([reader, stdout.fileno(), stderr.fileno()]):
                os.dup2(file, number)
            os.chdir(cwd)
            os.environ.update(env)
            sys.stdout.reconfigure(write_through=True, line_buffering=True)
            sys.argv[1:] = map(str, command[4:])
            runpy.run_module(command[3], run_name="__main__")
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # A worker that ends well exits by itself.

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def communicate(self):
        self.stdin.close()
        self.poll(0)


if __name__ == "__main__":
    codecache.torch_key()  # Each stage that compiles would hash PyTorch's sources and try the compiler's vector types.
    cpu_vec_isa.pick_vec_isa()
    hasten(pytest.MonkeyPatch())
    supervisor.subprocess = SimpleNamespace(Popen=Fork, PIPE=subprocess.PIPE)
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        runpy.run_module("bench.gpu_check", run_name="__main__")
    finally:
        gc.unfreeze()
