"""Finds a peer's best settings, and remembers them for this processor and this version of the peer."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from bench import turns
from bench.sides import Side

Settings = dict[str, Any]
ROUNDS, SECONDS = 5, 4  # A duel ends after this many rounds, or with the first that ends after this long.
MARGIN = 1.02  # A smaller gain than this is taken for noise.


def best_settings(
    start: Callable[..., Side], speed: Callable[[Side, int], float], first: Settings, changes: Iterable[Settings]
) -> Settings:
    """Try each of `changes` on top of the best settings so far, and keep it if it wins a duel against them."""
    best, tried, holder = first, [first], start(**first)
    speed(holder, 0)
    for change in changes:
        if (settings := best | change) not in tried:
            tried.append(settings)
            challenger = start(**settings)
            if _wins(challenger, holder, speed):
                best, holder, challenger = settings, challenger, holder
            challenger.close()
    holder.close()
    return best


def _wins(challenger: Side, holder: Side, speed: Callable[[Side, int], float]) -> bool:
    speed(challenger, 0)
    ratios, start = [], perf_counter()
    while len(ratios) < ROUNDS and perf_counter() - start < SECONDS:
        speeds = {}
        for side in (challenger, holder) if len(ratios) % 2 else (holder, challenger):
            turns.pause()
            speeds[side] = speed(side, 1 + len(ratios))
        ratios.append(speeds[challenger] / speeds[holder])
    return median(ratios) > MARGIN


def remembered(path: Path, key: str, find: Callable[[], Settings]) -> Settings:
    """The settings that the file has under `key`. If it has none, they are found and added."""
    known = json.loads(path.read_bytes()) if path.exists() else {}
    if key not in known:
        known[key] = find()
        path.with_suffix(".partial").write_text(json.dumps(known, indent=1))
        path.with_suffix(".partial").replace(path)
    return known[key]
