"""Lockstep's attention op alone, for one layer of a model's shape."""

from time import perf_counter

import torch

from bench.material import shape
from lockstep.kernels.backends import PREFILL_CHUNK, set_compute_threads
from lockstep.kernels.cpu.loading import load_kernels, loaded_isa
from lockstep.kernels.ops.attention import PAGE, Heads, attention, rotation
from lockstep.support.sizes import divide_up


class AttentionOp:
    def __init__(self, model: str, threads: int) -> None:
        load_kernels()
        set_compute_threads(threads, "cpu")
        self.layer = next(iter(shape(model).architecture.config.attentions))

    @staticmethod
    def instruction_set() -> str:
        return loaded_isa().upper()

    def prefill(self, length: int) -> float:
        """The seconds that the op takes over `length` random tokens, in an engine's chunks and with an fp16 cache."""
        layer, size, pages = self.layer, self.layer.head_dim, divide_up(length, PAGE)
        keys, values = torch.zeros(2, 1, layer.kv_heads, pages, PAGE, size, dtype=torch.float16)
        table, heads = torch.arange(pages, dtype=torch.int32)[None], Heads(layer.heads, size, size**-0.5)
        frequencies, seconds = 10_000 ** -(torch.arange(0, size, 2) / size), 0.0
        for indices in torch.arange(length).split(PREFILL_CHUNK):
            qkv = torch.randn(len(indices), (layer.heads + 2 * layer.kv_heads) * size)
            places = torch.stack([torch.zeros_like(indices), indices, indices + 1], dim=1)
            angles, start = rotation(indices, frequencies, 1.0, backend="cpu"), perf_counter()
            attention(qkv, keys, values, table, 0, places, heads, angles, backend="cpu")
            seconds += perf_counter() - start
        return seconds
