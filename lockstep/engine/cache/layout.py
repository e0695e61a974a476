"""The positions of a sequence's tokens, and what each of them sees."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The default is causal, with a token's index as its position.

    Otherwise the first `context` tokens see each other. Those after them take the position `blank`, counting up
    from it if `advancing`, and second positions from 1. `methods.blanks` lays out GLM's sequences in this way.
    """

    context: int = 0
    blank: int = 0
    advancing: bool = True

    def position(self, index: int) -> int:
        if index < self.context:
            return index
        return self.blank + index - self.context if self.advancing else self.blank

    def second_position(self, index: int) -> int:
        return index - self.context + 1 if index >= self.context > 0 else 0

    def end(self, index: int) -> int:
        """The token at `index` sees the tokens before this."""
        return max(index + 1, self.context)


CAUSAL = Layout()
