"""Taking turns, and what is made of the rounds."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

Result = TypeVar("Result")
PAUSE = 0.25  # Seconds. The last side's threads spin for up to 0.2 s before they sleep.
TIMES = ("s", "ms")


def pause() -> None:
    time.sleep(PAUSE)


def take_turns(sides: Mapping[str, Callable[[int], Result]], rounds: int) -> dict[str, list[Result]]:
    """Call each side with the round's number. Round 0 warms up and is dropped; each round has another order."""
    names = list(sides)
    results: dict[str, list[Result]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            pause()
            results[name].append(sides[name](turn))
    return {name: values[1:] for name, values in results.items()}


@dataclass(frozen=True)
class Figure:
    """Lockstep's value and a peer's in each round, and the bounds that a target sets on their ratio."""

    measure: str
    unit: str
    ours: list[float]
    peer: str
    theirs: list[float]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratios(self) -> list[float]:
        """Ours to theirs. For times it is the reverse, so that it says how many times as fast Lockstep is."""
        pairs = zip(self.ours, self.theirs, strict=True)
        return [theirs / ours if self.unit in TIMES else ours / theirs for ours, theirs in pairs]

    @property
    def ratio(self) -> float:
        return median(self.ratios)

    @property
    def target(self) -> str:
        bounds = [f"{sign} {bound:g}×" for sign, bound in (("≥", self.at_least), ("≤", self.at_most)) if bound]
        return ", ".join(bounds)

    @property
    def verdict(self) -> str:
        if not self.target:
            return ""
        return "met" if (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf")) else "missed"
