"""Builds a decoder from a checkpoint."""

from concurrent.futures import ThreadPoolExecutor

import torch

from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.config import Architecture
from lockstep.models.decoder import Decoder, build_decoder
from lockstep.models.inventory import as_stored, warn_of_unused
from lockstep.models.layers.builder import Part, Storage
from lockstep.models.sharding.shard import WHOLE, Shard
from lockstep.models.transfers import Transfer, matrices_of
from lockstep.support.cores import set_torch_threads
from lockstep.support.memory import allocate_weights, release_freed_memory
from lockstep.support.progress import track


@torch.inference_mode(False)  # Whatever the caller's mode, the weights must be writable on other threads.
def load_decoder(
    checkpoint: Checkpoint, architecture: Architecture, storage: Storage, device: torch.device, threads: int,
    shard: Shard = WHOLE,
) -> Decoder:  # fmt: skip
    """The whole decoder, or one `shard` of it, for which only that shard's slices are read."""
    model = build_decoder(architecture.config, storage, shard)
    allocate_weights(model, device)
    for owner, attribute, values in model.constants:
        buffer = getattr(owner, attribute)
        buffer.copy_(buffer.new_tensor(values))
    _fill_parts(checkpoint, architecture, model.parts, threads)
    return model.eval()


def _fill_parts(checkpoint: Checkpoint, architecture: Architecture, parts: dict[str, Part], threads: int) -> None:
    transfers = [Transfer(checkpoint, stored, parts) for stored in as_stored(checkpoint, architecture)]
    warn_of_unused(checkpoint, architecture, (transfer.stored for transfer in transfers))
    # A tensor to a thread: these are many small operations, whose barriers would stall on a busy machine.
    with ThreadPoolExecutor(threads, initializer=set_torch_threads, initargs=(1,)) as pool:
        for _ in track(pool.map(Transfer.run, transfers), len(transfers), "Loading weights"):
            pass
        list(pool.map(lambda matrix: matrix.pack(), matrices_of(transfers)))
    release_freed_memory()
