"""Sliding-window perplexity, in which every token that has a predecessor is counted once."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

from lockstep.engine.api.prompts import Text
from lockstep.engine.api.results import Perplexity
from lockstep.engine.layout import CAUSAL
from lockstep.engine.methods import blanks
from lockstep.engine.methods.scoring import Scorer, Scoring
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import Job, Routine, Steps
from lockstep.engine.slots import Slot
from lockstep.support.checks import flag, integer, items, token_ids


class Window(NamedTuple):
    """Tokens from `begin` are the context of those from `first` up to `end`."""

    begin: int
    first: int
    end: int


def windows(length: int, size: int, stride: int) -> Iterator[Window]:
    begin, first = 0, 1
    while first < length:
        end = min(begin + size, length)
        # Where windows do not overlap, a window's first token still gets the one before it as context.
        yield Window(min(begin, first - 1), first, end)
        begin, first = begin + stride, end


def measure_perplexity(
    runtime: Runtime,
    run: Callable[[list[Job[float]]], list[float]],
    text: Text,
    window: int | None,
    stride: int | None,
    loss_mask: Sequence[Any] | None,
    task_mask: bool,
    unidirectional: bool,
    progress: Callable[[int, int], object] | None,
) -> Perplexity:
    fills_blank = (
        flag("task_mask", task_mask) | flag("unidirectional", unidirectional) | runtime.model._config.prefix_lm
    )
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function of (done, total), not {type(progress).__name__}")
    most = runtime.capacity - 2 * fills_blank  # A mask and a start token come on top.
    size = integer("window", most if window is None else window, 2, most)
    stride = integer("stride", size // 2 if stride is None else stride, 1, size)
    ids = runtime.require_tokenizer("perplexity").encode(text) if isinstance(text, str) else text
    tokens = token_ids("the text", ids, runtime.vocab_size)
    counted = [True] * len(tokens) if loss_mask is None else items("loss_mask", loss_mask)
    if len(counted) != len(tokens):
        raise ValueError(f"loss_mask has {len(counted)} entries, but the text has {len(tokens)} tokens")
    if not (count := sum(map(bool, counted[1:]))):
        raise ValueError("there is no token to score: the text needs two, and loss_mask must keep one after the first")

    # One job for all the windows, so that the weights cannot be updated between two of them.
    def sum_windows(slots: list[Slot]) -> Steps[float]:
        total = 0.0
        for begin, first, end in windows(len(tokens), size, stride):
            if any(counted[first:end]):
                context, layout = tokens[begin:first], CAUSAL
                if fills_blank:
                    context, layout = blanks.frame(runtime, context, task_mask, unidirectional)
                [score] = yield from Scoring(Scorer(runtime), context, layout, [tokens[first:end]]).steps(slots)
                total += math.fsum(compress(score.logprobs, counted[first:end]))
            if progress:
                progress(end, len(tokens))
        return total

    [total] = run([Routine(sum_windows)])
    nll = -total / count
    return Perplexity(perplexity=math.exp(nll) if nll < 709 else math.inf, nll=nll, tokens=count)
