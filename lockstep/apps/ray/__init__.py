"""Generating and scoring on Ray, with one engine in each actor. docs/ray.md is the manual."""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ImportError("Ray is not installed: install Lockstep's `ray` extra")

from lockstep.apps.ray.cluster import connect
from lockstep.apps.ray.stages import generate, score

__all__ = ["connect", "generate", "score"]
