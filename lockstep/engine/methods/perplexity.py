"""Sliding-window perplexity, in which every token that has a predecessor is counted once."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

from lockstep.engine.api.requests import Framing, Text
from lockstep.engine.api.results import Perplexity
from lockstep.engine.methods.scoring import Pair, Scorer
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import Job, Steps
from lockstep.support import exact
from lockstep.support.checks import integer, items, token_ids


class Window(NamedTuple):
    """Tokens from `begin` are the context of those from `first` up to `end`."""

    begin: int
    first: int
    end: int


def windows(length: int, size: int, stride: int) -> Iterator[Window]:
    begin, first = 0, 1
    while first < length:
        end = min(begin + size, length)
        # Where windows do not overlap, a window's first token still needs a context: the token before, or BOS.
        yield Window(min(begin, first - 1), first, end)
        begin, first = begin + stride, end


def _leading_bos(runtime: Runtime, tokens: list[int]) -> list[int]:
    """The text's first token, if it is the BOS that the tokenizer adds. Such a model has seen no text without it."""
    if runtime.tokenizer is None or runtime.model.config.prefix_lm:
        return []
    return tokens[:1] if tuple(tokens[:1]) == runtime.tokenizer.prefix else []


class Measuring(Job[Perplexity]):
    """One job scores all the windows, so that the weights cannot be updated between two of them."""

    def __init__(
        self, runtime: Runtime, frame: Framing, text: Text, window: int | None, stride: int | None,
        loss_mask: Sequence[Any] | None, progress: Callable[[int, int], object] | None, adapter: str | None,
    ) -> None:  # fmt: skip
        super().__init__()
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be a function of (done, total), not {type(progress).__name__}")
        self._runtime, self._frame, self._progress = runtime, frame, progress
        runtime.adapters.find(adapter)
        self._scorer = Scorer(runtime, adapter=adapter)
        default, most = (length - frame.extra_tokens for length in (runtime.default_seq_len, runtime.max_seq_len))
        self._size = integer("window", default if window is None else window, 2, most)
        self._stride = integer("stride", self._size // 2 if stride is None else stride, 1, self._size)
        ids = runtime.require_tokenizer("perplexity").encode_prompt(text) if isinstance(text, str) else text
        self._tokens = token_ids("the text", ids, runtime.vocab_size)
        self._bos = _leading_bos(runtime, self._tokens)
        self._counted = [True] * len(self._tokens) if loss_mask is None else items("loss_mask", loss_mask)
        if len(self._counted) != len(self._tokens):
            raise ValueError(f"loss_mask has {len(self._counted)} entries, but the text has {len(self._tokens)} tokens")
        if not any(self._counted[1:]):
            raise ValueError(
                "there is no token to score: the text needs two, and loss_mask must keep one after the first"
            )

    def steps(self) -> Steps[Perplexity]:
        tokens, total, count = self._tokens, 0.0, sum(map(bool, self._counted[1:]))
        for begin, first, end in windows(len(tokens), self._size, self._stride):
            if any(counted := self._counted[first:end]):
                # BOS takes the place of a window's first token, so the window keeps its size.
                before = [*self._bos, *tokens[begin + len(self._bos) : first]]
                context, layout = self._frame(self._runtime, tokens, before)
                pair = Pair(tuple(context), layout, tokens[first:end])
                [score] = yield from self._scorer.score([pair], self.owner, self.width)
                total += math.fsum(compress(score.logprobs, counted))
            if self._progress:
                self._progress(end, len(tokens))
        nll = -total / count
        return Perplexity(perplexity=exact.exp(nll), nll=nll, tokens=count)
