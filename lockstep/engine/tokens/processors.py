"""What acts on the logits before sampling: a request's own settings, as data, and then its user's processors."""

import math
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy
import torch
from torch import Tensor

from lockstep.engine.api.params import SamplingParams
from lockstep.engine.cache.prefixes import common_prefix
from lockstep.kernels.ops.resample import RowEdits, mask_bytes
from lockstep.support.errors import blaming

Processor = Callable[[list[int], Tensor], Tensor]  # It maps the tokens so far and `[1, vocab]` scores to new scores.
Mask = Callable[[list[int]], bytes]  # It gives the bitmask of the tokens that may follow the tokens so far.


class Editor:
    """Works out the edits that a request's settings make to one sequence's logits, in the order of transformers."""

    def __init__(
        self, params: SamplingParams, prompt_length: int, stop_ids: frozenset[int], grammar: Mask | None, vocab: int
    ) -> None:
        self._grammar, self._vocab = grammar, vocab
        self._stop_ids, self._stops_from = stop_ids, prompt_length + params.min_tokens
        self._ngrams = _RepeatedNgrams(params.no_repeat_ngram_size) if params.no_repeat_ngram_size else None
        penalizes = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        self._changes = _Changes(params, prompt_length) if penalizes or params.logit_bias else None
        self._banned = [token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf]
        self.is_idle = not (grammar or self._ngrams or self._changes or (params.min_tokens and stop_ids))

    def edits_after(self, tokens: list[int]) -> RowEdits | None:
        """The edits for the token after `tokens`, if there are any. They are good until the next call."""
        allowed: bytes | bytearray | None = self._grammar(tokens) if self._grammar else None
        repeats = self._ngrams.completions(tokens) if self._ngrams else []
        stops = list(self._stop_ids) if len(tokens) < self._stops_from else []
        if allowed and (repeats or stops or self._banned):
            allowed = self._within_grammar(allowed, repeats, stops)
        elif repeats or stops:
            allowed = _without(b"\xff" * mask_bytes(self._vocab), repeats + stops)
        if self._changes:
            self._changes.follow(tokens)
            return RowEdits(allowed, self._changes.ids, self._changes.values)
        return RowEdits(allowed) if allowed or self._ngrams else None

    def _within_grammar(self, allowed: bytes | bytearray, repeats: list[int], stops: list[int]) -> bytearray:
        """A grammar comes first. Where the other rules would leave it no token, the text may end early, or repeat."""
        for forbidden in (repeats + stops, repeats, stops, []):
            if (left := _without(allowed, forbidden + self._banned)).count(0) < len(left):
                return left
        with blaming("logit_bias"):
            raise ValueError("logit_bias bans every token that the grammar allows here")


def _without(mask: bytes | bytearray, tokens: list[int]) -> bytearray:
    left = bytearray(mask)
    for token in tokens:
        left[token // 8] &= ~(1 << token % 8)
    return left


def call_users(params: SamplingParams, tokens: list[int], scores: Tensor) -> Tensor:
    for processor in params.logits_processors:
        result = processor(as_ids(tokens, scores)[None], scores.clone())
        if not isinstance(result, Tensor) or result.shape != scores.shape:
            raise TypeError(f"a logits processor must return scores of shape {list(scores.shape)}")
        scores = result.detach().to(scores)
    return scores


def as_ids(tokens: list[int], like: Tensor) -> Tensor:
    return torch.from_numpy(numpy.array(tokens, dtype=numpy.int64)).to(like.device)


class Follower(ABC):
    """Keeps a summary of a history up to date, at a cost that depends on what has changed and not on its length.

    A list that it is shown twice in a row must only have grown. Another list may differ anywhere, as when a strategy
    has put another candidate in this row.
    """

    def __init__(self, start: int) -> None:
        self._start, self._tokens, self._length = start, list[int](), start

    def follow(self, tokens: list[int]) -> None:
        if tokens is not self._tokens:
            shared = max(self._start, min(self._length, common_prefix(self._tokens, tokens)))
            self._remove(self._tokens, range(shared, self._length))
            self._tokens, self._length = tokens, shared
        self._add(tokens, range(self._length, len(tokens)))
        self._length = max(self._start, len(tokens))

    @abstractmethod
    def _add(self, tokens: list[int], indices: range) -> None: ...

    @abstractmethod
    def _remove(self, tokens: list[int], indices: range) -> None:
        """Undo `_add` for the last tokens."""


class _Changes(Follower):
    """The bias, penalty and offset of each token that has a bias or has been used. A new token rewrites its own."""

    def __init__(self, params: SamplingParams, prompt_length: int) -> None:
        super().__init__(prompt_length if params.repetition_penalty == 1 else 0)
        self._params, self._biases, self._prompt_length = params, params.logit_bias or {}, prompt_length
        self._uses, self._generated = defaultdict[int, int](int), defaultdict[int, int](int)
        self._places: dict[int, int] = {}
        self.ids, self.values = array("q"), array("f")
        self._write(self._biases)

    def _add(self, tokens: list[int], indices: range) -> None:
        self._count(tokens, indices, 1)

    def _remove(self, tokens: list[int], indices: range) -> None:
        self._count(tokens, indices, -1)

    def _count(self, tokens: list[int], indices: range, step: int) -> None:
        for index in indices:
            self._uses[tokens[index]] += step
            if index >= self._prompt_length:
                self._generated[tokens[index]] += step
        self._write(set(tokens[indices.start : indices.stop]))

    def _write(self, tokens: Iterable[int]) -> None:
        params = self._params
        for token in tokens:
            if (place := self._places.setdefault(token, len(self.ids))) == len(self.ids):
                self.ids.append(token)
            bias, count = self._biases.get(token, -0.0), self._generated.get(token)  # Adding -0.0 changes no bit.
            penalty = params.repetition_penalty if self._uses.get(token) else 1
            offset = -params.presence_penalty - params.frequency_penalty * count if count else -0.0
            self.values[3 * place : 3 * place + 3] = array("f", (bias, penalty, offset))


class _RepeatedNgrams(Follower):
    """Finds each token that would complete an n-gram which the history already has."""

    _LONGEST_KEY = 8  # Longer n-grams are looked up by their ends, so that the table's size does not depend on n.

    def __init__(self, size: int) -> None:
        super().__init__(size - 1)
        self._before = size - 1
        self._indices: dict[tuple[int, ...], dict[int, list[int]]] = {}  # Where each token has followed each key.

    def completions(self, tokens: list[int]) -> list[int]:
        if len(tokens) <= self._before:
            return []
        self.follow(tokens)
        last = tokens[len(tokens) - self._before :]
        return [
            token
            for token, indices in self._indices.get(self._key(tokens, len(tokens)), {}).items()
            if any(tokens[index - self._before : index] == last for index in indices)
        ]

    def _key(self, tokens: list[int], index: int) -> tuple[int, ...]:
        return tuple(tokens[index - min(self._before, self._LONGEST_KEY) : index])

    def _add(self, tokens: list[int], indices: range) -> None:
        for index in indices:
            self._indices.setdefault(self._key(tokens, index), {}).setdefault(tokens[index], []).append(index)

    def _remove(self, tokens: list[int], indices: range) -> None:
        for index in indices:
            self._indices[self._key(tokens, index)][tokens[index]].pop()
