"""Builds a decoder from a checkpoint."""

from concurrent.futures import ThreadPoolExecutor

import torch

from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.config import Architecture
from lockstep.models.decoder import Decoder, build_decoder
from lockstep.models.inventory import as_stored, warn_of_unused
from lockstep.models.layers.builder import Storage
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
    transfers = [Transfer(checkpoint, stored, model.parts) for stored in as_stored(checkpoint, architecture)]
    warn_of_unused(checkpoint, architecture, (transfer.stored for transfer in transfers))
    allocate_weights(model, device)
    model.fill_constants()
    run_transfers(transfers, threads, "Loading weights")
    return model.eval()


def run_transfers(transfers: list[Transfer], threads: int, description: str | None = None) -> None:
    """Fill the weights and pack them. If there is a `description`, progress is shown under that name."""
    # Each thread takes whole tensors. Sharing each of the many small operations would stall on a busy machine.
    with ThreadPoolExecutor(threads, initializer=set_torch_threads, initargs=(1,)) as pool:
        done = pool.map(Transfer.run, transfers)
        list(track(done, len(transfers), description) if description else done)
        list(pool.map(lambda matrix: matrix.pack(), matrices_of(transfers)))
    release_freed_memory()
