"""The code that runs only on CUDA, with fake tensors or with stand-ins for the device."""

import gc
import json
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lockstep import BuildError
from lockstep.engine.runner.cuda_graphs import CudaRecorder
from lockstep.kernels.backends import resolve_backend

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import ops

GPU = torch.device("cuda:1")
EVERY_STEP = {"prepare", "attend", "turn", "survey", "narrow", "collect", "settle", "draw", "finish", "generated"}
EVERY_STEP |= {"embed", "stage", "product"}


def trace(root, *flags):
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.cuda_tracing", *flags], cwd=root, capture_output=True, text=True,
        env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_FX_GRAPH_CACHE": "0"},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def traces(pytestconfig):
    return trace(pytestconfig.rootpath)


@pytest.mark.parametrize("path", ["bf16", "quantized", "torchtune", "package"])
def test_the_cuda_branch_is_one_graph_that_reads_nothing_back_and_gives_float32_logits(traces, path):
    found = traces[path]
    for_adapters_and_hidden_states = set() if path == "torchtune" else {"shrink", "normalize"}
    assert set(found["launches"]) == EVERY_STEP | for_adapters_and_hidden_states
    assert found["products"] == 0, "no product is left to the vendor"
    assert found["host_reads"] == found["cache_copies"] == []
    assert found["logit_types"] == ["float32"]


@pytest.mark.builds
def test_every_kernel_of_the_traced_step_compiles_for_an_h100(pytestconfig):
    traces = trace(pytestconfig.rootpath, "--compile")
    for weights in "bf16", "quantized":
        assert traces[weights]["compiled"] == traces[weights]["launches"]


def test_auto_takes_the_reference_if_triton_cannot_reach_the_gpu(monkeypatch):
    driver = mock.Mock(**{"active.get_current_target.side_effect": RuntimeError("Failed to find C compiler")})
    monkeypatch.setattr("lockstep.kernels.triton.INTERPRETED", False)
    monkeypatch.setattr("triton.runtime.driver", driver)
    with pytest.warns(UserWarning, match="reference back end, because Triton cannot reach the GPU: Failed to find C"):
        assert resolve_backend("auto", GPU, None) == "reference"
    with pytest.raises(BuildError, match="Triton cannot reach the GPU"):
        resolve_backend("triton", GPU, None)


def test_an_op_launches_on_the_gpu_of_its_tensors(monkeypatch):
    current = []

    @contextmanager
    def make_current(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(ops, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "device", make_current)
    monkeypatch.setattr(torch.library, "triton_op", triton_op := mock.Mock())
    ops.operator("probe", "", None)(lambda tensor: list(current))
    device_type, launch = triton_op.return_value.register_kernel.call_args.args
    assert (device_type, launch(SimpleNamespace(device=GPU))) == ("cuda", [GPU])


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    for name in "graph_pool_handle", "Stream", "CUDAGraph", "current_stream":
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    for name in "stream", "graph":
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    collecting = []
    CudaRecorder().capture(lambda: collecting.append(gc.isenabled()))
    assert collecting == [True, False] and gc.isenabled()
    with pytest.raises(KeyError):
        CudaRecorder().capture(mock.Mock(side_effect=[None, KeyError]))
    assert gc.isenabled()
