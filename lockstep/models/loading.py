"""Builds a decoder from a checkpoint."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from lockstep.kernels.formats.matrix import DENSE_FORMATS, FORMATS
from lockstep.kernels.formats.quantized import BITS
from lockstep.kernels.library import Backend
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.config import Architecture, StoredTensor
from lockstep.models.decoder import Decoder, build_decoder
from lockstep.models.families import read_architecture
from lockstep.models.layers.basic import Rotary
from lockstep.models.layers.builder import Part, Storage
from lockstep.models.sharding.shard import WHOLE, Shard
from lockstep.models.transfers import CODES, Transfer, matrices_of, require_name
from lockstep.support.cores import set_torch_threads
from lockstep.support.memory import allocate_weights, release_freed_memory
from lockstep.support.progress import track

WEIGHTS = ("exact", *FORMATS)
FORMAT_VERSION = 1  # The version of the quantised checkpoints that this code reads and writes.
VERSION_KEY, WEIGHTS_KEY = "lockstep_format_version", "lockstep_weights"


@torch.inference_mode(False)  # Whatever the caller's mode, the weights must be writable on other threads.
def load_decoder(
    checkpoint: Checkpoint, architecture: Architecture, storage: Storage, device: torch.device, threads: int,
    shard: Shard = WHOLE,
) -> Decoder:  # fmt: skip
    """The whole decoder, or one `shard` of it, for which only that shard's slices are read."""
    model = build_decoder(architecture.config, storage, shard)
    allocate_weights(model, device)
    for rotary in model.modules():
        if isinstance(rotary, Rotary):
            rotary.frequencies.copy_(rotary.frequencies.new_tensor(rotary.rope.frequencies))
    _fill_parts(checkpoint, architecture, model.parts, threads)
    return model.eval()


def _fill_parts(checkpoint: Checkpoint, architecture: Architecture, parts: dict[str, Part], threads: int) -> None:
    transfers = [Transfer(checkpoint, stored, parts) for stored in architecture.tensors]
    # A tensor to a thread: these are many small operations, whose barriers would stall on a busy machine.
    with ThreadPoolExecutor(threads, initializer=set_torch_threads, initargs=(1,)) as pool:
        for _ in track(pool.map(Transfer.run, transfers), len(transfers), "Loading weights"):
            pass
        list(pool.map(lambda matrix: matrix.pack(), matrices_of(transfers)))
    release_freed_memory()


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    """The config's architecture, but untied if an output layer is stored that is not the embedding."""
    architecture = read_architecture(checkpoint.config)
    embedding = _stored_embedding(architecture)
    head = embedding.names[-1]
    if architecture.config.tied and "head" in head and _differ(checkpoint, require_name(checkpoint, embedding), head):
        others = [stored for stored in architecture.tensors if stored is not embedding]
        untied = replace(embedding, names=embedding.names[:-1]), StoredTensor((head,), ("head.weight",))
        return Architecture(replace(architecture.config, tied=False), (*others, *untied))
    return architecture


def _differ(checkpoint: Checkpoint, embedding: str, head: str) -> bool:
    if head == embedding:
        return False
    if head + CODES in checkpoint:  # A quantised checkpoint stores a tied matrix once.
        return True
    return head in checkpoint and not torch.equal(checkpoint.read(embedding), checkpoint.read(head))


def _stored_embedding(architecture: Architecture) -> StoredTensor:
    return next(stored for stored in architecture.tensors if stored.parts == ("embedding.weight",))


def choose_storage(
    checkpoint: Checkpoint, architecture: Architecture, weights: str, backend: Backend, device: torch.device
) -> Storage:
    if saved := _saved_format(checkpoint):
        if weights not in ("exact", saved):
            raise ValueError(f"{checkpoint.name} holds {saved} weights, which cannot be loaded as {weights}")
        weights = saved
    names = [require_name(checkpoint, stored) for stored in architecture.tensors]
    dtypes = {checkpoint.dtype(name) for name in names if name in checkpoint and len(checkpoint.shape(name)) == 2}
    own = next((name for name, dtype in DENSE_FORMATS.items() if dtypes == {dtype}), "fp32")
    if weights == "exact":  # On a CPU the reference would have to widen 16-bit weights again at every call.
        weights = "fp32" if backend == "reference" and device.type == "cpu" else own
    if weights in BITS:
        # Four bits in the output layer would cost more accuracy than in all the blocks together.
        return Storage(backend, weights, (("embedding", "int8"), ("head", "int8"), ("positions.*", own)))
    return Storage(backend, weights)


def _saved_format(checkpoint: Checkpoint) -> str | None:
    version = checkpoint.metadata.get(VERSION_KEY)
    if version is None:
        return None
    if version != str(FORMAT_VERSION) or checkpoint.metadata.get(WEIGHTS_KEY) not in BITS:
        raise ValueError(
            f"{checkpoint.name} has quantised format {version}, and this Lockstep reads {FORMAT_VERSION}: upgrade it"
        )
    return checkpoint.metadata[WEIGHTS_KEY]
