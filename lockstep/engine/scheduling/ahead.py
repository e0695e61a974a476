"""The step ahead, which keeps a device busy while the host deals with the tokens of the pass before.

A runner may only queue a pass. The jobs whose feeds say that they continue are then not served at once. First the next
pass is queued, with a guess for each of them: that its sequence will go on with the token that is on the device.

    device    | pass 1             | redraw 1 | pass 2                                   | redraw 2 | pass 3
    host        queue 2, then wait for 1        serve the jobs, settle guesses, queue redraw 2 and pass 3

A job's next feed settles its guess, and brings the edits for the guessed row while that is being computed. Each guess
is kept or dropped by itself, and new feeds join the next pass beside the guesses. A job whose next feed cannot be
guessed is served before the next pass is chosen, so it too has a row in every pass.

The cache needs no care, since the device does its work in the order of the queue: a queued pass counts as computed.
"""

from dataclasses import dataclass
from typing import NamedTuple

from lockstep.engine.runner.passes import Carried, Pass
from lockstep.engine.runner.rows import QueuedRows
from lockstep.engine.scheduling.batching import Batcher, Shares
from lockstep.engine.scheduling.jobs import Feed


@dataclass(slots=True)
class Flight:
    """A pass that is queued, with the shares of the feeds that are still to be served."""

    outputs: QueuedRows
    shares: Shares

    def take_urgent(self) -> Shares:
        """Remove the shares that must be served before the next pass is chosen.

        A job that gets hidden states may go on to read the cache, which the next pass could change.
        """
        urgent = [feed for feed in self.shares if feed.state_rows or not (feed.continues or feed.is_last)]
        return {feed: self.shares.pop(feed) for feed in urgent}

    def token(self, row: int) -> int:
        """The final token of a logit row, once the pass has been waited for."""
        redrawn = self.outputs.redrawn(row)
        return redrawn.token if redrawn else self.outputs.tokens[row]


class _Guess(NamedTuple):
    feed: Feed  # The feed that is expected to continue.
    row: int  # Its logit row.
    handovers: list[int]


class Guesses:
    """The guesses for the pass after `flight`. Making them reserves their memory, but preempts nothing."""

    def __init__(self, flight: Flight) -> None:
        self._flight = flight
        self._guesses = [
            _Guess(feed, logit_rows.start, handovers)
            for feed, (logit_rows, _) in flight.shares.items()
            if feed.continues and feed.logit_rows == 1 and (handovers := feed.sequence.place_guess())
        ]

    def start_pass(self) -> Pass:
        """A pass of the guesses whose sequences have not been preempted since."""
        self._guesses = [guess for guess in self._guesses if guess.feed.sequence.is_ahead]
        if not self._guesses:
            return Pass()
        tokens, places = self._flight.outputs.on_device([guess.row for guess in self._guesses])
        work = Pass(carried=Carried(tokens, len(places)))
        for (feed, _, handovers), place in zip(self._guesses, places, strict=True):
            sequence, start = feed.sequence, feed.sequence.computed
            work.add_tokens([place], sequence.table(), start, handovers, sequence.layout, sequence.adapter.slot)
            work.add_rows(1, 0, feed.sampling, start + 1)
        return work

    def settle(self, batcher: Batcher, have_run: bool) -> Shares:
        """Once the jobs have been served, take the feeds that were guessed right from `batcher`, with their shares."""
        following, kept = {feed.sequence: feed for feed in batcher.decoding}, Shares()
        for row, guess in enumerate(self._guesses):
            if (sequence := guess.feed.sequence).is_ahead:
                feed = following.get(sequence)
                if have_run and feed and self._foresaw(guess, feed):
                    batcher.discard(feed)
                    kept[feed] = slice(row, row + 1), slice(0, 0)
                sequence.settle_guess(was_right=feed in kept)
        return kept

    def _foresaw(self, guess: _Guess, feed: Feed) -> bool:
        asked = feed.left, feed.logit_rows, feed.state_rows, feed.sampling
        return asked == (1, 1, 0, guess.feed.sampling) and feed.sequence.tokens[-1] == self._flight.token(guess.row)
