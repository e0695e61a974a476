"""What a benchmark needs and the public API does not offer. No other file of this app looks inside the package."""

import math
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lockstep import BuildError
from lockstep.engine.runner.cuda_graphs import CudaRecorder
from lockstep.engine.runner.modes import COMPILE_MODES
from lockstep.kernels.backends import PREFILL_CHUNK, resolve_backend, resolve_device, set_compute_threads
from lockstep.kernels.cpu.build import find_compiler
from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.ops.sample import sample
from lockstep.models.checkpoint.folder import open_checkpoint
from lockstep.models.checkpoint.gguf.files import is_gguf
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.config import Architecture
from lockstep.models.families import read_architecture
from lockstep.models.inventory import architecture_of
from lockstep.models.random_weights import RandomCheckpoint, stored_shapes
from lockstep.models.recipes import QUANTIZED_WEIGHTS, recipe
from lockstep.models.storage import WEIGHTS
from lockstep.support.checks import check_choice
from lockstep.support.cores import set_torch_threads, usable_cores
from lockstep.support.files import read_json
from lockstep.support.store import Artifact, cache_folder, fingerprint

__all__ = [
    "COMPILE_MODES",
    "PREFILL_CHUNK",
    "WEIGHTS",
    "CudaRecorder",
    "Shape",
    "build_library",
    "check_choice",
    "compile_apart",
    "fused_sampler",
    "open_model",
    "resolve_device",
    "usable_cores",
]


def open_model(model: str | Path, device: torch.device, weights: str = "exact", **access: Any) -> Checkpoint:
    """A model as `open_checkpoint` finds it with `access`, or random `weights` on `device` for a config file."""
    if _is_config(Path(model)):
        return RandomCheckpoint(read_json(Path(model)), device, weights)
    return open_checkpoint(model, **access)


def _is_config(path: Path) -> bool:
    return path.is_file() and not is_gguf(path)


@dataclass(frozen=True)
class Shape:
    """The sizes of a model, without its weights."""

    architecture: Architecture

    @classmethod
    def of(cls, model: str | Path, max_seq_len: int | None = None, **access: Any) -> Self:
        """Read a model as `open_checkpoint` finds it with `access`, or a config file."""
        if _is_config(Path(model)):
            return cls(read_architecture(read_json(Path(model)), max_seq_len))
        return cls(architecture_of(open_checkpoint(model, **access), max_seq_len))

    @property
    def vocab_size(self) -> int:
        return self.architecture.config.vocab_size

    @property
    def max_positions(self) -> int:
        return self.architecture.config.max_positions

    @property
    def parameters(self) -> int:
        return sum({each.names: math.prod(shape) for each, shape in stored_shapes(self.architecture).items()}.values())

    def share_read(self, batch: int = 1, weights: str = "exact") -> float:
        """The share of the weights' bytes that a step reads. Of a table that is only looked up, it reads one row.

        Of a mixture it reads the chosen experts. The tokens of a `batch` are taken to choose those at random.
        """
        config = self.architecture.config
        unread: float = (sum(config.position_tables) + (0 if config.tied else config.vocab_size)) * config.dim
        if inputs := config.layer_inputs:
            unread += inputs.vocab_size * inputs.dim * len(config.layers)
        unread *= self._width_of_tables(weights)
        for each in config.mixtures:
            unread += each.experts * (1 - each.chosen / each.experts) ** batch * 3 * each.hidden_dim * config.dim
        return 1 - unread / self.parameters

    def _width_of_tables(self, weights: str) -> float:
        """Quantised tables get a finer format than the blocks. This is their bits a weight over the model's mean."""
        if weights not in QUANTIZED_WEIGHTS:
            return 1
        sizes = {each: math.prod(shape) for each, shape in stored_shapes(self.architecture).items() if len(shape) > 1}
        formats = recipe(weights, self.architecture.config, sizes)
        bits = {each: SCHEMES[name].bits + 16 / SCHEMES[name].block for each, name in formats.items()}
        table = next(each for each in sizes if not each.parts[0].startswith("blocks."))
        return bits[table] * sum(sizes.values()) / sum(bits[each] * size for each, size in sizes.items())

    def cache_values(self) -> int:
        """How many numbers the KV cache holds for a token."""
        layers = self.architecture.config.attentions
        return sum(2 * layer.kv_heads * layer.head_dim for layer in layers if layer.keys_from is None)


def fused_sampler(
    rows: int, device: torch.device, threads: int, *, temperature: float, top_k: int = 0, top_p: float = 1.0,
    backend: str = "auto",
) -> Callable[[Tensor], Tensor]:  # fmt: skip
    """The engine's sampler, from logits `[rows, vocab]` to tokens `[rows]`, for use on this thread."""
    resolved = resolve_backend(backend, device, None)
    set_compute_threads(threads, resolved)
    set_torch_threads(threads)  # PyTorch's samplers take their turns on this thread too.
    settings = torch.tensor([[temperature, top_p, 0.0]] * rows, device=device)
    counters = torch.tensor([[top_k, seed, 0] for seed in range(rows)], device=device)
    return lambda logits: sample(logits, settings, counters, backend=resolved).tokens


def compile_apart(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile `function` for fixed sizes, however often it has been compiled before."""
    from lockstep.engine.runner.traced import (
        with_own_code,  # It imports Dynamo, which would count in every peak memory.
    )

    return torch.compile(with_own_code(function), fullgraph=True, dynamic=False)


def build_library(source: Path, flags: Sequence[str] = ()) -> Path:
    """Compile one C++ file once, for the target that `flags` name, or else for this CPU."""

    def build(target: Path) -> None:
        for tuning in [flags] if flags else [["-march=native"], ["-mcpu=native"]]:
            command = [find_compiler(), "-O3", *tuning, "-shared", "-fPIC", str(source), "-o", str(target)]
            if subprocess.run(command, capture_output=True).returncode == 0:
                return
        raise BuildError(f"{source.name} could not be compiled")

    return Artifact(cache_folder(), f"{source.stem}-{fingerprint([source], flags)}", ".so").find_or_build(build)
