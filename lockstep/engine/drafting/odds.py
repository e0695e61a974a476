"""How often each kind of guess has been right."""

import math
from bisect import bisect_left
from typing import Self

# A kind of guess is its source, and a grade: the size of the n-gram that matched, or the draft model's confidence.
Kind = tuple[str, int]
UNSEEN: Kind = "model", -1  # This stands for any token of the draft model, as one that it has yet to draw.

_GRADES = [math.log(probability) for probability in (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92)]
_AT_FIRST: dict[Kind, float] = {
    UNSEEN: 0.8,
    **{("model", grade): 0.4 + 0.08 * grade for grade in range(len(_GRADES) + 1)},
    **{("ngram", size): chance for size, chance in {1: 0.15, 2: 0.3, 4: 0.6, 8: 0.85}.items()},
}


def model_kind(logprob: float) -> Kind:
    return "model", bisect_left(_GRADES, logprob)


class Odds:
    """Running averages. A request's own start as those of the engine, its `parent`, and both learn from its guesses."""

    def __init__(self, parent: Self | None = None) -> None:
        self._parent = parent
        self.chances: dict[Kind, float] = dict(parent.chances if parent else _AT_FIRST)
        # An average counts as this many guesses. The fewer they are, the further the next guess moves it.
        self._weights: dict[Kind, int] = {
            kind: min(parent._weights[kind], 16) if parent else 4 for kind in self.chances
        }
        self._heaviest = 48 if parent else 128

    def learn(self, kind: Kind, was_right: bool) -> None:
        self._weights[kind] = weight = min(self._weights[kind] + 1, self._heaviest)
        self.chances[kind] += (was_right - self.chances[kind]) / weight
        if self._parent:
            self._parent.learn(kind, was_right)
