"""Weighs the tokens that a draft may bring against the time that it takes from the whole batch.

Everything is counted in seconds. A token's `worth` is the time that the batch otherwise spends on one. So a drafted
token that is kept with a chance of 0.6 pays if its row, and its share of the draft model's pass, cost less than
0.6 of that.
"""

from lockstep.engine.drafting.costs import PassCosts
from lockstep.engine.drafting.odds import Odds

_LOOKAHEAD = 8  # A row that does not pay by itself may lead to cheap ones, up to this many further on.
_TRIALS = 0.01  # While drafts do not seem to pay, this share of the time goes into finding out whether they do.


class Policy:
    """What an engine's requests know together. `draft_size` is the draft model's size over the model's."""

    def __init__(self, draft_size: float) -> None:
        self.costs = costs = PassCosts()
        self.draft_costs = PassCosts(guess=lambda rows: draft_size * costs[rows])
        self.greedy_odds, self.sampled_odds = Odds(), Odds()
        self._reply_length = 128.0  # This is a running average.
        self._trial_seconds = 0.0

    @property
    def plain_worth(self) -> float:
        """The time that a token takes without drafts."""
        return self.costs[self.costs.sequences] / self.costs.sequences

    def drafted_worth(self, chance: float) -> float:
        """The least time for a token if the whole batch uses the draft model, which is right with this `chance`."""
        costs, sequences = self.costs, self.costs.sequences
        # The first pass of a draft may have to catch up by a token.
        drafting, each_pass = self.draft_costs[2 * sequences], self.draft_costs[sequences]
        tokens, least = 1.0, costs[sequences]
        for length in range(1, _LOOKAHEAD):
            tokens += chance**length
            seconds = (costs[sequences * (1 + length)] + drafting) / tokens
            if seconds > 1.1 * least:  # The steps in the costs are not large enough to make up for that.
                break
            least, drafting = min(least, seconds), drafting + each_pass
        return least / sequences

    def tokens_to_come(self, written: int, room: int) -> float:
        """How much longer a reply is likely to get. One that is already long is expected to go on as long again."""
        return min(room, max(self._reply_length, written))

    def note_reply(self, length: int) -> None:
        self._reply_length += (length - self._reply_length) / 4

    def affords_trial(self, draft_seconds: float) -> bool:
        """Save up for a draft of one token that is not expected to pay, and say whether it can be made now."""
        costs, rows = self.costs, self.costs.planned_rows
        self._trial_seconds += _TRIALS * self.plain_worth
        if self._trial_seconds < draft_seconds + max(costs[rows + 1] - costs[rows], 0):
            return False
        self._trial_seconds = 0
        return True

    def reward_trial(self) -> None:
        """A trial has saved a token's time, which can go into the next."""
        self._trial_seconds += self.plain_worth


class Draft:
    """A chain of up to `most` guesses. The first `length` of them are worth their rows in the model's next pass."""

    def __init__(self, costs: PassCosts, worth: float, most: int) -> None:
        self.tokens: list[int] = []
        self.length = 0
        self._costs, self._worth, self._most = costs, worth, most
        self._gains = [0.0]  # For each length, the worth of the tokens that it is expected to bring.
        self._chance = 1.0  # This is the chance that all the tokens are right.

    def add(self, token: int, chance: float) -> None:
        """`chance` is that of `token` being right if those before it are."""
        self.tokens.append(token)
        self._chance *= chance
        self._gains.append(self._gains[-1] + self._chance * self._worth)
        rows = self._other_rows
        length = max(range(len(self._gains)), key=lambda length: self._gains[length] - self._costs[rows + length])
        self.length, self._costs.planned_rows = length, rows + length

    def prospect(self, chance: float, seconds: float = 0.0, together: int = 1) -> float:
        """The most that can be gained with further guesses, if each has this `chance` and takes `seconds` to make.

        So many requests share those seconds as are drafting `together`, and each of them is expected to add a row.
        """
        costs, drafted = self._costs, len(self.tokens)
        rows = max(self._other_rows + drafted, costs.sequences + together * drafted)
        gain = self._gains[-1] - self._gains[self.length]
        gain -= costs[self._other_rows + drafted] - costs[self._other_rows + self.length]
        worth, best = self._chance * self._worth, 0.0
        for more in range(1, min(_LOOKAHEAD, self._most - drafted) + 1):
            worth *= chance
            if worth <= seconds / together + 0.02 * self._worth:  # So slight a gain is within the error of the costs.
                break
            gain += worth - seconds / together
            best = max(best, gain - (costs[rows + together * more] - costs[rows]) / together)
        return best

    @property
    def _other_rows(self) -> int:
        return max(self._costs.planned_rows - self.length, self._costs.sequences)
