"""Shares a cluster's cores and GPUs out among the workers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray


@dataclass(frozen=True)
class Placement:
    workers: int
    threads: int  # Each worker's engine computes with this many.
    cores: int  # Each worker reserves this many. It is 0 if there are more workers than cores.
    gpus: int


def place(workers: int | None, options: Mapping[str, Any], spare_cores: int = 0) -> Placement:
    """Ask only for what the nodes can give, since Ray would wait for ever for more. `options` are `Engine.load`'s."""
    if workers is not None and (type(workers) is not int or workers < 1):
        raise ValueError(f"workers must be a whole number of at least 1, not {workers!r}")
    if options.get("tensor_parallel"):
        raise ValueError("each Ray worker holds a whole model, so tensor_parallel cannot be used")
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    on_cpu = "cpu" in (str(options.get("device")), options.get("backend"))
    gpus = 0 if on_cpu else sum(int(node.get("GPU", 0)) for node in nodes)
    workers = workers or gpus or 2
    if 0 < gpus < workers:
        raise ValueError(f"{workers} workers need a GPU each, but the cluster has {gpus}")

    usable = [node for node in nodes if node.get("GPU") or not gpus]
    cores = sorted(int(node.get("CPU", 0)) for node in usable)
    cores[-1] = max(cores[-1] - spare_cores, 0)
    if gpus:
        share = min(int(node.get("CPU", 0) // node["GPU"]) for node in usable) // 2
    else:
        sizes = range(1, max(cores) + 1)
        share = max((size for size in sizes if sum(count // size for count in cores) >= workers), default=0)
    threads = max(share, 1) if options.get("threads") is None else options["threads"]
    return Placement(workers, threads, max(min(threads, share), 0), int(gpus > 0))
