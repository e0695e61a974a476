"""Guesses from the text itself."""

from lockstep.engine.drafting.odds import Kind, Odds

_SIZES = (1, 2, 4, 8)


class Ngrams:
    """Remembers which token followed each n-gram when it last occurred."""

    def __init__(self, prompt: list[int], odds: Odds) -> None:
        self._odds, self._next = odds, dict[tuple[int, ...], int]()
        for size in _SIZES:
            ngrams = zip(*(prompt[start:] for start in range(size)), strict=False)
            self._next.update(zip(ngrams, prompt[size:], strict=False))
        self._last = tuple(prompt[-_SIZES[-1] :])

    def guess(self, draft: list[int]) -> tuple[int, Kind] | None:
        """The token after the text and `draft`, by the longest n-gram that has occurred before."""
        last, found = (*self._last, *draft), None
        for size in _SIZES:
            if size > len(last) or (token := self._next.get(last[-size:])) is None:
                break
            found = token, ("ngram", size)
        return found

    def add(self, token: int) -> None:
        """Extend the text. That shows for free whether a guess would have been right, drafted or not."""
        if guess := self.guess([]):
            self._odds.learn(guess[1], guess[0] == token)
        for size in _SIZES:
            self._next[self._last[-size:]] = token
        self._last = (*self._last[1 - _SIZES[-1] :], token)
