"""The Triton ops under PyTorch's compiler, and the kernels under Triton's, with or without a GPU."""

import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from lockstep.kernels.ops import attention, sample
from tests.kernels.triton_step import Step, dynamic, export_step, step_inputs

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED
from lockstep.kernels.triton.tiles import TILES


@pytest.fixture
def device():
    return "cpu" if INTERPRETED else "cuda"


@pytest.fixture
def run_module(pytestconfig):
    """Runs a module in a process of its own, where kernels are not interpreted, and reads its JSON."""

    def run(*arguments, **environment):
        command = [sys.executable, "-m", *arguments]
        done = subprocess.run(
            command, cwd=pytestconfig.rootpath, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def assert_same_as_eager(step, inputs):
    eager_inputs = [tensor.clone() for tensor in inputs]
    actual, expected = step(*inputs), Step()(*eager_inputs)
    assert actual[1].isfinite().all()
    assert inputs[4].any(), "the cache was written in place"
    torch.testing.assert_close((actual, inputs[4:6]), (expected, eager_inputs[4:6]))


def test_one_compiled_graph_serves_any_token_count(device):
    counter = CompileCounterWithBackend("aot_eager" if INTERPRETED else "inductor")
    step = torch.compile(Step(), fullgraph=True, backend=counter)
    for tokens in (2, 3) if INTERPRETED else (2, 3, 17, 200):
        assert_same_as_eager(step, dynamic(step_inputs(tokens, device)))
    assert counter.frame_count == 1


def test_an_exported_step_serves_one_token(device):
    assert_same_as_eager(export_step(device).module(), step_inputs(1, device))


def test_inductor_traces_through_the_kernels(run_module):
    found = run_module("tests.kernels.triton_step", TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")
    layers = {
        "stage": 3,
        "product": 3 * sum(most > 1 for most in TILES["quantized product"]),
        "prepare": 2,
        "attend": 2,
    }
    sampler = {"survey": 1, "narrow": 2, "collect": 1, "settle": 1, "draw": 1, "finish": 1}
    assert Counter(found["launches"]) == layers | sampler
    assert found["generated"] == [], "nothing is copied, above all not the cache"
    assert found["recompiles_at"] == []
    assert found["exported_from"] == [1]
    for schema, declared in zip(found["schemas"], (sample.ARGUMENTS, attention.ARGUMENTS), strict=True):
        inferred = schema[schema.index("(") :].replace("SymInt", "int")
        assert re.sub(r"\(\w+!\)", "!", inferred) == re.sub(r"\(\w+!\)", "!", declared)


@pytest.mark.builds
def test_kernels_compile_for_every_gpu_without_spills(run_module):
    cases = ["sample 262", "decode Qwen3", "prefill Phi-3", "positions", "embedding int6"]
    cases += [
        "product bf16, gated, 1 x",
        "product bf16, 64 x",
        "adapted bf16, 64",
        "adapted bf16, 2048",
        "adapted int4, 1 rows",
        "product q6_k, 16 x",
        "experts int4, 1 tokens",
    ]
    cases += ["norm RMS, 5376", "decode convolution", "prefill delta rule"]
    usages = run_module("bench.triton_resources", "--json", "--case", *cases)
    kernels = {"survey", "narrow", "collect", "settle", "draw", "finish", "edit", "restore"}
    kernels |= {"normalize", "convolution", "convolve_heads", "remember", "gate_heads"}
    kernels |= {"prepare", "attend", "turn", "sharpen"}
    kernels |= {"stage", "product", "shrink", "embed", "route", "enlist", "combine"}
    for target in "sm_80", "sm_90", "sm_100", "gfx942":
        assert {usage["kernel"] for usage in usages if usage["target"] == target} == kernels
    assert [usage for usage in usages if usage["spilled"] or usage["regroups"]] == []


@pytest.mark.cuda
def test_a_cuda_graph_replays_with_new_inputs():
    static = step_inputs(4, "cuda")
    Step()(*static)  # Compiling may not happen during capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = Step()(*static)

    def replay(*_):
        graph.replay()
        return outputs

    for top_k in 20, 0, 3:
        static[0].neg_()
        static[3][:, 0] = top_k
        assert_same_as_eager(replay, static)
