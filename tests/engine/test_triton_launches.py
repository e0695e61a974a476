"""What one pass of the triton back end launches, which is what a CUDA graph of it holds. No kernel is run."""

import math
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.engine.runner.passes import Buffers, Pass
from lockstep.engine.runner.step import Step
from lockstep.models.adapters.bank import AdapterBank, Room
from lockstep.models.decoder import Decoder
from lockstep.models.families import read_architecture
from lockstep.models.inputs import Size
from lockstep.models.layers.builder import Storage
from lockstep.models.state import CacheSize, CacheTensors, PagedState
from tests.checkpoints import FAMILIES

triton = pytest.importorskip("triton", reason="Triton is not installed")
from triton.runtime.interpreter import InterpretedFunction  # noqa: E402

from lockstep.kernels.triton import INTERPRETED  # noqa: E402

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="it counts the launches of the interpreter")


class Launches(TorchDispatchMode):
    """Counts our kernels by name, and PyTorch's operators that would launch one or read a value, inside ours too."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.counts = Counter()
        monkeypatch.setattr(InterpretedFunction, "run", lambda kernel, *_, grid, **__: self._launch(kernel, grid))
        for name in "tolist", "numpy":  # On a CPU, these two call no operator.
            monkeypatch.setattr(torch.Tensor, name, lambda _: pytest.fail("the step read a tensor"))

    def _launch(self, kernel, grid):
        self.counts[kernel.fn.__name__.strip("_")] += math.prod(grid) > 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "lockstep":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        is_empty = isinstance(result, torch.Tensor) and result.numel() == 0
        self.counts[str(op)] += not (op.is_view or is_empty or "empty" in op.__name__)
        return result


@pytest.fixture
def launches(tiny):
    def count(family, tokens=1, weights="bf16", adapted=0, **config):
        model = Decoder(
            read_architecture(tiny(family).model.config.to_dict() | config).config, Storage("triton", weights)
        )
        pages = {state: 4 for state in model.states if isinstance(state, PagedState)}
        cache = CacheTensors(model.states, CacheSize(pages, 2, 8, 256), torch.bfloat16)
        step = Step(model, cache, AdapterBank(model, Room(2, 16))).to_empty(device="cpu")
        (buffers := Buffers(size := Size(tokens, 1, 0, adapted), torch.device("cpu"))).load(Pass.filler(size))
        with pytest.MonkeyPatch.context() as patch, Launches(patch) as seen:
            step(*buffers.tensors)
        return +seen.counts

    return count


def per_layer(launches, *arguments, family="llama", **options):
    layers = "n_layer" if family == "gpt2" else "num_hidden_layers"
    return launches(family, *arguments, **options, **{layers: 2}) - launches(
        family, *arguments, **options, **{layers: 1}
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("weights", ["fp32", "bf16", "int8", "int4", "q4_k"])
def test_a_dense_layer_takes_six_launches(launches, family, weights):
    for tokens in 1, 2, 8, 16:
        assert per_layer(launches, tokens, weights, family=family) == {"product": 4, "prepare": 1, "attend": 1}


def test_a_larger_pass_rounds_each_products_rows_first_and_adapters_add_their_first_factor(launches):
    plain = per_layer(launches, 16)
    assert per_layer(launches, 17) - plain == per_layer(launches, 2048) - plain == {"stage": 4}
    assert per_layer(launches, 16, adapted=1) - plain == {"shrink": 4}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_reads_nothing_back_and_leaves_pytorch_only_copying(launches, family):
    theirs = {name for name in launches(family, tokens=3) if name.startswith("aten.")}
    assert theirs <= {"aten.index_select.default", "aten.clone.default"}
