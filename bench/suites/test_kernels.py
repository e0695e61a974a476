"""Single operators at the sizes of SmolLM2-135M. Their data stays in the processor's caches, unlike a step's."""

import pytest
import torch

from lockstep.apps.bench.internals import fused_sampler
from lockstep.apps.bench.samplers import TEMPERATURE, multinomial
from lockstep.kernels.backends import set_compute_threads
from lockstep.kernels.cpu.loading import load_kernels
from lockstep.kernels.formats.matrix import new_matrix
from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.formats.rounding import quantize
from lockstep.kernels.ops.attention import Heads, attention
from lockstep.kernels.ops.linear import linear
from lockstep.support.cores import usable_cores
from lockstep.support.memory import allocate_weights

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def kernels():
    torch.manual_seed(0)
    load_kernels()
    set_compute_threads(usable_cores(), "cpu")


@pytest.mark.parametrize("format", ["fp32", "bf16", "int8", "int6", "int4", "q8_0", "q4_0"])
@pytest.mark.parametrize("rows", [1, 8, 256])
def test_linear(benchmark, rows, format):
    weights, x, matrix = torch.randn(3072, 576), torch.randn(rows, 576), new_matrix(3072, 576, format, "cpu")
    allocate_weights(matrix, CPU)
    matrix.write(range(3072), quantize(weights, format, "weights") if format in SCHEMES else weights)
    benchmark.group = f"linear, {rows} rows"
    assert torch.cosine_similarity(benchmark(linear, x, matrix), x @ weights.T).min() > 0.99


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("length", [128, 2000])
def test_attention(benchmark, length, dtype):
    keys, values = torch.randn(1, 3, 128, 16, 64, dtype=dtype), torch.ones(1, 3, 128, 16, 64, dtype=dtype)
    tables = torch.randperm(128, dtype=torch.int32)[None]
    qkv, places = torch.ones(1, 15 * 64), torch.tensor([[0, length - 1, length]])
    benchmark.group = "attention"
    attended = benchmark(
        attention, qkv, keys, values, tables, 0, places, Heads(9, 64, 0.125), None, None, backend="cpu"
    )
    assert torch.allclose(attended, torch.ones(1, 9 * 64), atol=1e-3)  # A weighted mean of ones.


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "multinomial"])
@pytest.mark.parametrize("settings", [{}, {"top_k": 50}, {"top_p": 0.9}], ids=str)
def test_sampler(benchmark, settings, fused):
    logits = 3 * torch.randn(1, 151_936)
    ours = fused_sampler(1, CPU, usable_cores(), temperature=TEMPERATURE, **settings)
    benchmark.group = f"sampler, {settings}"
    token = benchmark(ours, logits) if fused else benchmark(multinomial, logits, **settings)
    assert logits[0, token] > logits.median()
