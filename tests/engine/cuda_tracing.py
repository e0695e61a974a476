"""Takes the CUDA branch of every compiled path on fake tensors, and prints what Inductor makes of it as JSON.

The model is one block of an 8B shape. Nothing is allocated or launched. With --compile it traces only the engine's
steps, and compiles their kernels for an H100, Inductor's own included.
"""

from bench.triton_resources import TARGETS, AbsentGPU  # It turns the interpreter off, so it comes first.

# isort: split
import ctypes
import gc
import json
import re
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from bench.gpu_check.shapes import SHAPES
from lockstep import generate_next_token
from lockstep.engine.runner.export import export
from lockstep.engine.runner.package import Recipe
from lockstep.engine.runner.passes import Buffers
from lockstep.engine.runner.step import Step
from lockstep.engine.runner.traced import EXAMPLE_SIZE, compile_step
from lockstep.models.adapters.bank import AdapterBank, Room
from lockstep.models.decoder import Decoder
from lockstep.models.families import read_architecture
from lockstep.models.layers.builder import Storage
from lockstep.models.state import CacheSize, CacheTensors
from lockstep.torchtune.decoder import TransformerDecoder
from tests.kernels.triton_step import Written, translate_each_kernel_once

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
CONFIG = read_architecture(SHAPES["8B"] | {"num_hidden_layers": 1}).config
CACHE_SHAPE = (1, 8, 1024, 16, 128)
# Between them these have codes of every length and every kind of scale, also within one fused product.
FORMATS = {"embedding": "int6", "blocks.0.value": "q6_k", "blocks.0.attention_output": "mxfp4", "blocks.0.down": "q5_k"}
QUANTIZED = Storage("triton", "int4", (*FORMATS.items(), ("head", "int8")))
BF16 = Storage("triton", "bf16")
H100 = SimpleNamespace(
    name="H100", gcnArchName="H100", major=9, minor=0, multi_processor_count=132, warp_size=32, total_memory=80 << 30,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    shared_memory_per_block_optin=232448, shared_memory_per_multiprocessor=233472, L2_cache_size=50 << 20,
)  # fmt: skip


def symbols_as_if_real(shapes, sizes, strides, offset, source, **options):
    """PyTorch 2.13 ignores `mark_unbacked` on a fake tensor, so the trace would be for one token count alone."""
    create = shapes._create_symbolic_sizes_strides_storage_offset
    return create(sizes, strides, offset, [False] * len(sizes), source, **options)


def pretend_to_have_a_gpu(stack):
    triton.runtime.driver.set_active(AbsentGPU(TARGETS["sm_90"]))
    for patch in (
        mock.patch("torch.cuda.get_device_properties", return_value=H100),
        torch._inductor.config.patch(joint_graph_constant_folding=False),  # It computes on the device.
        mock.patch.object(ShapeEnv, "transfer_symbols_from_foreign_shape_env", symbols_as_if_real, create=True),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch._C._cuda_getCurrentRawStream", create=True),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        mock.patch.object(CudaInterface, "get_device_properties", return_value=H100),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", return_value=H100),
        mock.patch.object(CudaInterface, "is_available", return_value=True),
        mock.patch.object(CudaInterface, "is_bf16_supported", return_value=True),
    ):
        stack.enter_context(patch)
    # Indexing takes a device guard, and a CPU build of PyTorch has none for CUDA. That of the meta device will do.
    guards = (ctypes.c_void_p * 15).in_dll(ctypes.CDLL(torch._C.__file__), "_ZN3c104impl26device_guard_impl_registryE")
    cuda, meta = 1, 14
    guards[cuda] = guards[cuda] or guards[meta]


def on_a_fake_gpu(module, inputs):
    """Move `module` there, and return such `inputs`."""

    def fake(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=GPU)

    with FakeTensorMode():
        for owner in module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                setattr(owner, name, fake(buffer))
        return [fake(tensor) for tensor in inputs]


def first_graph(run):
    """The Python code that Inductor writes for the first graph that `run` compiles."""
    written = []

    def write(graph):
        graph.cpp_wrapper = graph.aot_mode = False  # A package's C++ is written while its kernels run.
        written.append(graph.codegen()[0].value)
        raise Written

    with (
        mock.patch("torch._inductor.graph.GraphLowering.compile_to_module", write),
        mock.patch("torch._inductor.graph.GraphLowering.codegen_with_cpp_wrapper", write),
        mock.patch("torch._inductor.codegen.wrapper.PythonWrapperCodegen.generate_and_run_autotune_block"),
        suppress(Written),
    ):
        run()
    return written[0]


def kind(name):
    """The name of one of our kernels, or "generated" for any of Inductor's."""
    return "generated" if name.startswith("triton_") else name.strip("_")


def compile_kernels(code):
    """The names of the kernels in `code` that became binaries."""
    names = []

    def compile_only(kernel, *_, **__):
        assert kernel._precompile_config(kernel.configs[0]).kernel is not None
        names.append(kind(kernel.fn.__name__))

    with mock.patch.object(CachingAutotuner, "precompile", compile_only):
        PyCodeCache.load(code)
    return sorted(set(names))


def describe(code):
    call = code.partition("def call(")[2]
    return {
        "launches": sorted({kind(name) for name in re.findall(r"(\w+)_\d+\.run\(", call)}),
        "products": len(re.findall(r"extern_kernels\.(?:mm|addmm)\(", call)),
        "host_reads": re.findall(r"\.(?:item|tolist|cpu)\(|nonzero|synchronize|empty_strided_cpu", call),
        "cache_copies": re.findall(rf"empty_strided\w*\({re.escape(str(CACHE_SHAPE))}", call),
        "logit_types": sorted(
            set(re.findall(rf"empty_strided_cuda\(\(\w+, {CONFIG.vocab_size}\).*torch\.(\w+)", call))
        ),
    }


def trace_step(storage, mode, compiles):
    model = Decoder(CONFIG, storage)
    cache = CacheTensors(model.states, CacheSize(dict.fromkeys(model.states, 1024), 0, 32, 32), torch.bfloat16)
    step = Step(model, cache, AdapterBank(model, Room(8, 64)))
    assert step.cache.groups()[0][0].shape == CACHE_SHAPE
    inputs = on_a_fake_gpu(step, Buffers(EXAMPLE_SIZE, CPU).tensors)
    code = first_graph(lambda: compile_step(step, mode, lambda: None)(*inputs))
    return describe(code) | {"compiled": compile_kernels(code) if compiles else None}


def trace_torchtune_step():
    model = TransformerDecoder(Decoder(CONFIG, BF16))
    model.setup_caches(32, torch.bfloat16, decoder_max_seq_len=512)
    ids = torch.zeros(32, 1, dtype=torch.int64)
    positions, tokens, mask = on_a_fake_gpu(model, [ids, ids, torch.zeros(32, 1, 512, dtype=torch.bool)])
    step = torch.compile(generate_next_token, fullgraph=True)
    return describe(first_graph(lambda: step(model, positions, tokens, mask=mask, temperature=0.8, top_k=50)))


def trace_package():
    """With no GPU here, this would raise if exporting allocated anything on one."""
    storage = Storage("triton", "bf16", (("embedding", "int4"), ("blocks.0.down", "q4_k")))
    recipe = Recipe(CONFIG, storage, torch.bfloat16, GPU, Path(), max_lora_rank=64)
    return describe(first_graph(lambda: export(recipe, Path("unwritten.pt2"))))


if __name__ == "__main__":
    compiles = sys.argv[1:] == ["--compile"]
    gc.set_threshold(20_000)
    translate_each_kernel_once()
    with ExitStack() as stack:
        pretend_to_have_a_gpu(stack)
        traces = {
            "bf16": trace_step(BF16, "reduce-overhead", compiles),
            "quantized": trace_step(QUANTIZED, "max-autotune", compiles),
        }
        if not compiles:
            traces |= {"torchtune": trace_torchtune_step(), "package": trace_package()}
    print(json.dumps(traces))
