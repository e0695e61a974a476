"""What a model's passes cost on this machine, learned by timing them."""

import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lockstep.engine.runner.passes import Pass, Run
from lockstep.engine.runner.rows import QueuedRows, Rows
from lockstep.models.sharding.ranks import Ranks

# Costs are kept for these numbers of rows, and joined by straight lines. The first few rise in steps, since a product
# works in tiles. Further on, the difference that one row makes would drown in the noise of the clock.
_SIZES = (1, 2, 3, 4, 5, 6, 7, *(size << power for power in range(24) for size in (8, 12)))
_TRUSTED = 2  # A size's cost is trusted once this many passes have borne it out.
_MEMORY = 16  # After that, its cost is an average over about this many.
_OUTLIER = 1.25  # A pass that is off by more than this factor may have been interrupted, or found the caches cold.


@dataclass(slots=True)
class _Cost:
    seconds: float
    passes: float = 0.0


class PassCosts(dict[int, float]):
    """`costs[rows]` is the expected time of a pass, in seconds. The dict holds what was asked since the last pass."""

    def __init__(self, guess: Callable[[int], float] = float) -> None:
        """`guess` stands in until a pass has been timed."""
        self.sequences = 1  # So many got a token from the last pass. The next is expected to have as many.
        self.planned_rows = 1  # The next pass has a row for each of them, and those of the drafts made so far.
        self._guess, self._costs = guess, dict[int, _Cost]()
        # This scales all the costs. It lets those of unused sizes follow the machine's load and the texts' lengths.
        self._pace = 1.0

    def __missing__(self, rows: int) -> float:
        if not self._costs:
            return self._guess(rows)
        self[rows] = self._pace * sum(share * self._at(size) for size, share in _between(rows))
        return self[rows]

    def timing(self, run: Run, ranks: Ranks | None) -> Run:
        """Learn from each pass of `run`. Ranks must take the same decisions, so all go by the slowest one's time.

        A queued pass is timed up to the arrival of its tokens, and not from before those of the pass ahead of it.
        """
        last_start = last_arrival = 0

        def arrive(rows: int, started: int) -> None:
            nonlocal last_start, last_arrival
            if started >= last_start:  # Otherwise a later pass was waited for first, and this one's time is lost.
                now = time.perf_counter_ns()
                taken, last_start, last_arrival = now - max(started, last_arrival), started, now
                self.note(rows, (max(ranks.confer("time", taken)[0]) if ranks else taken) / 1e9)

        def timed(work: Pass) -> Rows:
            started, inputs = time.perf_counter_ns(), work.inputs
            outputs = run(work)
            if isinstance(outputs, QueuedRows):
                outputs.on_arrival = partial(arrive, len(inputs.ids), started)
            else:
                arrive(len(inputs.ids), started)
            self.sequences = self.planned_rows = len({inputs.places[3 * row] for row in inputs.logit_rows}) or 1
            return outputs

        return timed

    def knows(self, rows: int) -> bool:
        return any(size in self._costs and self._costs[size].passes >= _TRUSTED for size, _ in _between(rows))

    def note(self, rows: int, seconds: float) -> None:
        """Take note of a pass. One that was interrupted must not make its size look too dear to be tried again."""
        surprise, sizes = max(seconds, 1e-9) / self[rows], _between(rows)
        self._costs |= {size: _Cost(self._at(size)) for size, _ in sizes if size not in self._costs}
        usual = min(max(surprise, 1 / _OUTLIER), _OUTLIER)
        if all(self._costs[size].passes >= _TRUSTED for size, _ in sizes):
            self._pace *= usual**0.25
        # A cost that is not yet trusted may fall at once. It may also rise at once if no smaller size vouches for it.
        bold = surprise if surprise < 1 or sizes[0][0] == min(self._costs) else usual
        for size, share in sizes:
            cost = self._costs[size]
            is_trusted = cost.passes >= _TRUSTED
            cost.seconds *= (usual if is_trusted else bold) ** (share / min(cost.passes + share, _MEMORY))
            if is_trusted or surprise == usual:
                cost.passes += share
        self.clear()

    def _at(self, size: int) -> float:
        """A size that was never timed gets a hopeful cost, so that it will be tried if it might pay."""
        costs = self._costs
        if size in costs:
            return costs[size].seconds
        below = max((less for less in costs if less < size), default=0)
        above = min((more for more in costs if more > size), default=0)
        if above:
            return max(costs[below].seconds if below else 0, costs[above].seconds * size / above)
        return costs[below].seconds * (1 + size / below) / 2 if below else self._guess(size)


def _between(rows: int) -> list[tuple[int, float]]:
    """The one or two sizes around `rows`, each with its share."""
    place = bisect_left(_SIZES, rows)
    below, above = _SIZES[place - 1], _SIZES[place]
    if rows == above:
        return [(rows, 1.0)]
    share = (rows - below) / (above - below)
    return [(below, 1 - share), (above, share)]
