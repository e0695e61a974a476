"""Builds a decoder from a checkpoint."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from lockstep.kernels.backends import resolve_backend, resolve_device
from lockstep.kernels.formats.matrix import DENSE_FORMATS, Matrix
from lockstep.kernels.formats.quantized import BITS
from lockstep.kernels.library import Backend
from lockstep.models.checkpoint.folder import Checkpoint
from lockstep.models.config import Architecture, Source
from lockstep.models.decoder import TransformerDecoder
from lockstep.models.families import read_architecture
from lockstep.models.layers import Rotary, Storage
from lockstep.models.parts import Part, find_parts
from lockstep.models.sharding.shard import Shard, apply_shard, shard_config, shard_parts
from lockstep.models.weights import CODES, Transfer, matrices_of, require_name
from lockstep.support.checks import check_choice
from lockstep.support.cores import set_torch_threads, usable_cores
from lockstep.support.memory import allocate_weights, release_freed_memory
from lockstep.support.progress import track

WEIGHTS = ("exact", *DENSE_FORMATS, *BITS)
FORMAT_VERSION = 1  # Of quantised checkpoints.
VERSION_KEY, WEIGHTS_KEY = "lockstep_format_version", "lockstep_weights"


def load_model(
    model: str | os.PathLike[str],
    *,
    weights: str = "exact",
    backend: str = "auto",
    device: str | torch.device = "cpu",
    cache_dir: str | os.PathLike[str] | None = None,
) -> TransformerDecoder:
    """Load a decoder from a hub name or a folder. The options are those of `Engine.load`."""
    check_choice("weights", weights, WEIGHTS)
    resolved = resolve_device(device, backend)
    checkpoint = Checkpoint.open(model)
    architecture = architecture_of(checkpoint)
    storage = choose_storage(checkpoint, architecture, weights, resolve_backend(backend, resolved, cache_dir), resolved)
    decoder, _ = load_decoder(checkpoint, architecture, storage, resolved, usable_cores())
    return decoder


@torch.inference_mode(False)  # Whatever the caller's mode, the weights must be writable on other threads.
def load_decoder(
    checkpoint: Checkpoint, architecture: Architecture, storage: Storage, device: torch.device, threads: int,
    shard: Shard | None = None,
) -> tuple[TransformerDecoder, dict[str, Part]]:  # fmt: skip
    """The whole decoder, or one `shard` of it, for which only that shard's slices are read."""
    config = architecture.config
    model = TransformerDecoder(shard_config(config, storage, shard) if shard else config, storage)
    if shard:
        apply_shard(model, shard)
    allocate_weights(model, device)
    for rotary in model.modules():
        if isinstance(rotary, Rotary):
            rotary.frequencies.copy_(torch.tensor(rotary.rope.frequencies, dtype=torch.float32))
    parts = shard_parts(model, config, shard) if shard else find_parts(model)
    _fill_parts(checkpoint, architecture, parts, threads)
    return model.eval(), parts


def _fill_parts(checkpoint: Checkpoint, architecture: Architecture, parts: dict[str, Part], threads: int) -> None:
    transfers = [Transfer(checkpoint, source, parts) for source in architecture.sources]
    # A tensor to a thread: these are many small operations, whose barriers would stall on a busy machine.
    with ThreadPoolExecutor(threads, initializer=set_torch_threads, initargs=(1,)) as pool:
        for _ in track(pool.map(Transfer.run, transfers), len(transfers), "Loading weights"):
            pass
        list(pool.map(Matrix.pack, matrices_of(transfers)))
    release_freed_memory()


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    """The config's architecture, but untied if an output layer is stored that is not the embedding."""
    architecture = read_architecture(checkpoint.config)
    embedding = _embedding_source(architecture)
    head = embedding.names[-1]
    if architecture.config.tied and "head" in head and _differ(checkpoint, require_name(checkpoint, embedding), head):
        others = [source for source in architecture.sources if source is not embedding]
        untied = replace(embedding, names=embedding.names[:-1]), Source((head,), ("head.weight",))
        return Architecture(replace(architecture.config, tied=False), (*others, *untied))
    return architecture


def _differ(checkpoint: Checkpoint, embedding: str, head: str) -> bool:
    if head == embedding:
        return False
    if head + CODES in checkpoint:  # A quantised checkpoint stores a tied matrix once.
        return True
    return head in checkpoint and not torch.equal(checkpoint.read(embedding), checkpoint.read(head))


def _embedding_source(architecture: Architecture) -> Source:
    return next(source for source in architecture.sources if source.parts == ("embedding.weight",))


def choose_storage(
    checkpoint: Checkpoint, architecture: Architecture, weights: str, backend: Backend, device: torch.device
) -> Storage:
    if saved := _saved_format(checkpoint):
        if weights not in ("exact", saved):
            raise ValueError(f"{checkpoint.name} holds {saved} weights, which cannot be loaded as {weights}")
        weights = saved
    names = [require_name(checkpoint, source) for source in architecture.sources]
    dtypes = {checkpoint.dtype(name) for name in names if name in checkpoint and len(checkpoint.shape(name)) == 2}
    own = next((name for name, dtype in DENSE_FORMATS.items() if dtypes == {dtype}), "fp32")
    if weights == "exact":  # On a CPU the reference would have to widen 16-bit weights again at every call.
        weights = "fp32" if backend == "reference" and device.type == "cpu" else own
    if weights in BITS:
        # Four bits in the output layer would cost more accuracy than in all the blocks together.
        return Storage(backend, blocks=weights, vocabulary="int8", positions=own)
    return Storage(backend, weights, weights, weights)


def _saved_format(checkpoint: Checkpoint) -> str | None:
    version = checkpoint.metadata.get(VERSION_KEY)
    if version is None:
        return None
    if version != str(FORMAT_VERSION) or checkpoint.metadata.get(WEIGHTS_KEY) not in BITS:
        raise ValueError(
            f"{checkpoint.name} has quantised format {version}, and this Lockstep reads {FORMAT_VERSION}: upgrade it"
        )
    return checkpoint.metadata[WEIGHTS_KEY]
