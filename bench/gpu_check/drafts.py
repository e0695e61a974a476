"""Drafts that ignore the clock. An engine's own come and go with the machine's load, and seldom pay on a tiny model."""

from contextlib import AbstractContextManager
from unittest.mock import patch

from lockstep.engine.drafting.costs import PassCosts
from lockstep.engine.drafting.policy import Policy


class KnownCosts(PassCosts):
    """Its guess is right from the start."""

    def knows(self, rows: int) -> bool:
        return True

    def note(self, rows: int, seconds: float) -> None:
        pass


def cheap_drafts(draft_size: float) -> Policy:
    """A policy for which nearly every guess is worth a row."""
    policy = Policy(draft_size)
    policy.costs, policy.draft_costs = KnownCosts(lambda rows: 1 + rows / 1000), KnownCosts(lambda rows: rows / 1000)
    return policy


def drafting_freely() -> AbstractContextManager[object]:
    """Engines that are loaded inside this have that policy."""
    return patch("lockstep.engine.startup.Policy", cheap_drafts)
