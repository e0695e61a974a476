"""Finds the other ranks, and connects an engine to them."""

import functools
import itertools
import os
import socket
import zlib
from datetime import timedelta
from random import Random

import torch
from torch import distributed

from lockstep.models.sharding.ranks import Ranks

# This limits the wait for a silent rank, as while it loads or compiles. One that dies is noticed at once.
_TIMEOUT = timedelta(minutes=30)
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_engines = itertools.count()


def own_device(device: str | torch.device, backend: str) -> str | torch.device:
    """Unless a GPU is named, each rank takes the one of its local rank."""
    any_gpu = str(device) == "cuda" or (device == "auto" and backend != "cpu" and torch.cuda.is_available())
    return f"cuda:{os.environ['LOCAL_RANK']}" if any_gpu and "LOCAL_RANK" in os.environ else device


def join_ranks(device: torch.device) -> Ranks:
    """Connect to every rank of the default process group, or else of torchrun.

    The groups made here are the engine's alone and are registered nowhere. So its thread's collectives cannot
    mix with the program's, and torch.distributed is left as it was.
    """
    if not distributed.is_available():
        raise ValueError("tensor_parallel needs torch.distributed, which this build of PyTorch lacks")
    if world := distributed.group.WORLD:
        store, rank, size = world.get_group_store(), world.rank(), world.size()
    else:
        store, rank, size = _meet()
    # torchrun's store outlives the ranks that it restarts.
    prefix = f"lockstep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_engines)}"
    hosts = distributed.ProcessGroupGloo(distributed.PrefixStore(f"{prefix}/gloo", store), rank, size, _TIMEOUT)
    if device.type == "cpu":
        return Ranks(hosts)
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    gpus = distributed.ProcessGroupNCCL(distributed.PrefixStore(f"{prefix}/nccl", store), rank, size, options)
    return Ranks(gpus, hosts)


def count_local_ranks(ranks: Ranks) -> int:
    """How many ranks share this machine's cores."""
    own = zlib.crc32(socket.gethostname().encode())
    [machines] = ranks.confer("machines", own)
    return int(os.environ.get("LOCAL_WORLD_SIZE", machines.count(own)))


def shared_seeds(ranks: Ranks) -> Random:
    """A fresh generator in the same state on every rank."""
    [seeds] = ranks.confer("seeds", Random().getrandbits(63))
    return Random(seeds[0])


@functools.cache  # Without torchrun the first rank serves the store, which must last for later engines.
def _meet() -> tuple["distributed.Store", int, int]:
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        raise ValueError(
            "tensor_parallel needs a process for each rank: start the program with `torchrun --nproc-per-node N` "
            f"({', '.join(missing)} not set)"
        )
    return next(distributed.rendezvous("env://", timeout=_TIMEOUT))
