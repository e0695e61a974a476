"""What acts on the logits before sampling. Each takes the tokens so far and scores `[1, vocab]`, and leaves both be."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping
from functools import partial

import numpy
import torch
from torch import Tensor

from lockstep.engine.api.params import SamplingParams
from lockstep.engine.cache.prefixes import common_prefix

Processor = Callable[[list[int], Tensor], Tensor]


def adjustments(params: SamplingParams, prompt_length: int) -> list[Processor]:
    """The processors that change scores, in the order of transformers. A user's own come last."""
    found: list[Processor] = []
    if params.logit_bias:
        found.append(partial(_bias, params.logit_bias))
    if params.repetition_penalty != 1:
        found.append(partial(_penalize_repetition, params.repetition_penalty, _Counts(0)))
    if params.presence_penalty or params.frequency_penalty:
        counts = _Counts(prompt_length)
        found.append(partial(_penalize_counts, params.presence_penalty, params.frequency_penalty, counts))
    return found + [partial(_call_users, processor) for processor in params.logits_processors]


def masks(params: SamplingParams, prompt_length: int, stop_ids: frozenset[int]) -> list[Processor]:
    """The processors that rule tokens out."""
    found: list[Processor] = []
    if params.no_repeat_ngram_size:
        found.append(_RepeatedNgrams(params.no_repeat_ngram_size))
    if params.min_tokens and stop_ids:
        found.append(partial(_forbid_until, prompt_length + params.min_tokens, sorted(stop_ids)))
    return found


def apply(processors: list[Processor], tokens: list[int], scores: Tensor) -> Tensor:
    for processor in processors:
        scores = processor(tokens, scores)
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


class _Counts(Follower):
    """The different tokens from index `start` on, in order of first use, and how often each was used."""

    def __init__(self, start: int) -> None:
        super().__init__(start)
        self.ids, self.counts = array("q"), array("q")
        self._places: dict[int, int] = {}

    def _add(self, tokens: list[int], indices: range) -> None:
        for token in tokens[indices.start : indices.stop]:
            if token not in self._places:
                self._places[token] = len(self.ids)
                self.ids.append(token)
                self.counts.append(0)
            self.counts[self._places[token]] += 1

    def _remove(self, tokens: list[int], indices: range) -> None:
        for token in tokens[indices.start : indices.stop]:
            self.counts[self._places[token]] -= 1
        while self.counts and not self.counts[-1]:
            self.counts.pop()
            del self._places[self.ids.pop()]

    def ids_after(self, tokens: list[int], like: Tensor) -> Tensor:
        self.follow(tokens)
        return torch.from_numpy(numpy.array(self.ids)).to(like.device)


class _RepeatedNgrams(Follower):
    """Forbids each token that would complete an n-gram which the history already has."""

    _LONGEST_KEY = 8  # Longer n-grams are looked up by their ends, so that the table's size does not depend on n.

    def __init__(self, size: int) -> None:
        super().__init__(size - 1)
        self._before = size - 1
        self._indices: dict[tuple[int, ...], dict[int, list[int]]] = {}  # Where each token has followed each key.

    def __call__(self, tokens: list[int], scores: Tensor) -> Tensor:
        if len(tokens) <= self._before:
            return scores
        self.follow(tokens)
        last = tokens[len(tokens) - self._before :]
        forbidden = [
            token
            for token, indices in self._indices.get(self._key(tokens, len(tokens)), {}).items()
            if any(tokens[index - self._before : index] == last for index in indices)
        ]
        return scores.index_fill(1, as_ids(forbidden, scores), -torch.inf)

    def _key(self, tokens: list[int], index: int) -> tuple[int, ...]:
        return tuple(tokens[index - min(self._before, self._LONGEST_KEY) : index])

    def _add(self, tokens: list[int], indices: range) -> None:
        for index in indices:
            self._indices.setdefault(self._key(tokens, index), {}).setdefault(tokens[index], []).append(index)

    def _remove(self, tokens: list[int], indices: range) -> None:
        for index in indices:
            self._indices[self._key(tokens, index)][tokens[index]].pop()


def _bias(biases: Mapping[int, float], tokens: list[int], scores: Tensor) -> Tensor:
    return scores.index_add(1, as_ids(list(biases), scores), scores.new_tensor([list(biases.values())]))


def _penalize_repetition(penalty: float, history: _Counts, tokens: list[int], scores: Tensor) -> Tensor:
    seen = history.ids_after(tokens, scores)
    picked = scores[:, seen]
    return scores.index_copy(1, seen, torch.where(picked < 0, picked * penalty, picked / penalty))


def _penalize_counts(presence: float, frequency: float, history: _Counts, tokens: list[int], scores: Tensor) -> Tensor:
    seen, counts = history.ids_after(tokens, scores), torch.from_numpy(numpy.array(history.counts, numpy.float64))
    return scores.index_add(1, seen, (-presence - frequency * counts).to(scores)[None])


def _forbid_until(length: int, forbidden: list[int], tokens: list[int], scores: Tensor) -> Tensor:
    return scores if len(tokens) >= length else scores.index_fill(1, as_ids(forbidden, scores), -torch.inf)


def _call_users(processor: Callable[[Tensor, Tensor], Tensor], tokens: list[int], scores: Tensor) -> Tensor:
    result = processor(as_ids(tokens, scores)[None], scores.clone())
    if not isinstance(result, Tensor) or result.shape != scores.shape:
        raise TypeError(f"a logits processor must return scores of shape {list(scores.shape)}")
    return result.detach().to(scores)
