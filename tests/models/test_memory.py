import shutil
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from lockstep import Engine, SamplingParams, load_model
from lockstep.kernels.formats.matrix import Matrix, new_matrix
from lockstep.support import memory
from lockstep.support.memory import allocate_cache, allocate_weights
from tests.checkpoints import update_json

CPU = torch.device("cpu")


def test_weights_are_aligned_zeros_that_do_not_overlap_and_a_tied_matrix_stays_one():
    tied = new_matrix(3, 5, "bf16", "reference")
    module = torch.nn.ModuleList([tied, new_matrix(17, 33, "int4", "cpu"), new_matrix(1, 1, "fp32", "reference"), tied])
    allocate_weights(module, CPU)
    buffers = list(module.buffers())
    assert len(buffers) == 4
    for number, buffer in enumerate(buffers, 1):
        assert buffer.data_ptr() % 64 == 0
        assert not buffer.any()
        buffer.fill_(number)
    assert [buffer.unique().item() for buffer in buffers] == [1, 2, 3, 4]


def test_a_model_larger_than_memory_is_refused_with_both_sizes(tiny, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=200_000))
    with pytest.raises(ValueError, match=r"^the weights need 0.0004\d* GB but cpu has 0.0002 GB free: try int8"):
        load_model(tiny().folder)
    load_model(tiny().folder, weights="int8")


def test_memory_that_pytorch_keeps_for_reuse_counts_as_free_on_a_gpu(monkeypatch):
    for name, value in {"mem_get_info": (1, 80), "memory_reserved": 70, "memory_allocated": 10}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    assert memory.free_memory(torch.device("cuda", 0)) == 61


@pytest.mark.parametrize("length", [2**40, 2**50])
def test_a_cache_larger_than_memory_shrinks_with_a_warning(tiny, tmp_path, length):
    folder = shutil.copytree(tiny().folder, tmp_path / "long")
    update_json(folder / "config.json", max_position_embeddings=length)
    with pytest.warns(UserWarning, match=r"^A KV cache of .* GB does not fit in the .* GB of free memory, so it has"):
        engine = Engine.load(folder, compile="eager", device="cpu", max_batch=4096, max_seq_len=length)
    with engine:
        assert 2**26 < engine.stats()["kv_cache_memory_bytes"] < psutil.virtual_memory().total
        assert engine.generate([1], SamplingParams(max_tokens=2, ignore_eos=True)).finish_reason == "length"


@pytest.mark.skipif(sys.platform != "linux", reason="measures Linux's pages")
def test_a_cache_takes_memory_only_where_it_is_written():
    before = psutil.Process().memory_info().rss
    allocate_cache(matrix := Matrix(256, 2**20, "fp32", "reference"), CPU)
    cache = matrix.data
    cache[:, :16] = 1
    assert psutil.Process().memory_info().rss - before < cache.nbytes / 50
