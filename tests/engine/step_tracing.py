"""Traces a checkpoint's whole step with the real Triton kernels, as on a GPU, and prints what it finds as JSON.

It stops at the code that Inductor writes, so nothing is launched and the tensors can stay on the CPU.
"""

from bench.triton_resources import TARGETS, AbsentGPU  # It turns the interpreter off, so it comes first.

# isort: split
import json
import re
import sys

import torch
import triton

from lockstep.engine.step.graph import Step
from lockstep.engine.step.inputs import Buffers, Size
from lockstep.engine.step.traced import compile_step
from lockstep.models.cache import KVCache
from lockstep.models.checkpoint import Checkpoint
from lockstep.models.decoder import TransformerDecoder
from lockstep.models.layers import Storage
from lockstep.models.loading import architecture_of
from lockstep.models.memory import allocate_weights
from tests.kernels.triton_step import Written, inspecting_instead_of_loading

CPU = torch.device("cpu")


def trace(config, weights, size, any_size):
    model = TransformerDecoder(config, Storage("triton", weights, weights, "fp32"))
    allocate_weights(model, CPU)
    step, found = Step(model, KVCache.allocate(config, 3, 48, torch.float16, CPU)), {}

    def inspect(graph):
        call = graph.codegen()[0].value.partition("def call(")[2]
        found["launches"] = sorted(set(re.findall(r"_?([a-z]+)_\d+\.run\(", call)))
        found["host_reads"] = re.findall(r"\.(?:item|tolist|cpu)\(|nonzero|synchronize", call)
        found["cache_copies"] = re.findall(rf"empty_strided\w*\(\({', '.join(map(str, step.keys.shape))}\)", call)
        raise Written

    with inspecting_instead_of_loading(inspect):
        compile_step(step, "reduce-overhead", lambda: None, any_size=any_size)(*Buffers(size, CPU).tensors)
    return found


if __name__ == "__main__":
    torch._inductor.config.cpp.vec_isa_ok = True  # Saves the trial builds: no C++ is compiled here.
    triton.runtime.driver.set_active(AbsentGPU(TARGETS["sm_90"]))
    config = architecture_of(Checkpoint.open(sys.argv[1])).config
    found = {
        "decode": trace(config, "bf16", Size(2, 2, 0), any_size=False),
        "any size": trace(config, "int8", Size(7, 5, 3), any_size=True),
    }
    print(json.dumps(found))
