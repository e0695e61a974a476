"""Settings that a library reads once, when it is imported. The processes that the tests start inherit them."""

import os

# Workers share the cores, so a thread that spins holds up the one that it waits for. Thread counts stay as they are.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # It serves only NumPy, and has no such policy.

import torch

# Without a GPU, Triton's kernels run in its interpreter.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
