"""Reaches a Ray cluster or starts a private one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def connect(address: str | None = None) -> Iterator[None]:
    """Use the cluster at `address` or RAY_ADDRESS, or else a new local Ray. An open connection is left as it is."""
    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    try:
        if address == "local":
            _start_local()
        else:
            ray.init(address, **_QUIET)
        yield
    finally:
        ray.shutdown()


def _start_local() -> None:
    """Start a Ray that listens on loopback only and contacts nobody.

    Ray has no public switch for two parts of that. It swaps 127.0.0.1 for the outward address unless clusters are
    off. And even with the dashboard and usage statistics off, it starts an API server that asks the cloud metadata
    addresses where it is running. If a later Ray renames these, `patch` raises before anything starts.
    """
    with (
        patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        # Describing a TPU would ask the metadata server too.
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **_QUIET)
