"""What acts on the logits before sampling. Each takes the tokens so far and scores `[1, vocab]`, and leaves both be."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from lockstep.engine.api.params import SamplingParams

Processor = Callable[[list[int], Tensor], Tensor]


def adjustments(params: SamplingParams, prompt_length: int) -> list[Processor]:
    """In transformers' order, with a user's own last."""
    found: list[Processor] = []
    if params.logit_bias:
        found.append(partial(_bias, params.logit_bias))
    if params.repetition_penalty != 1:
        found.append(partial(_penalize_repetition, params.repetition_penalty))
    if params.presence_penalty or params.frequency_penalty:
        found.append(partial(_penalize_counts, params.presence_penalty, params.frequency_penalty, prompt_length))
    return found + [partial(_call_users, processor) for processor in params.logits_processors]


def masks(params: SamplingParams, prompt_length: int, stop_ids: frozenset[int]) -> list[Processor]:
    """Those that rule tokens out."""
    found: list[Processor] = []
    if params.no_repeat_ngram_size:
        found.append(partial(_forbid_repeated_ngrams, params.no_repeat_ngram_size))
    if params.min_tokens and stop_ids:
        found.append(partial(_forbid_until, prompt_length + params.min_tokens, sorted(stop_ids)))
    return found


def apply(processors: list[Processor], tokens: list[int], scores: Tensor) -> Tensor:
    for processor in processors:
        scores = processor(tokens, scores)
    return scores


def as_ids(tokens: list[int], like: Tensor) -> Tensor:
    return torch.tensor(tokens, dtype=torch.int64, device=like.device)


def _bias(biases: Mapping[int, float], tokens: list[int], scores: Tensor) -> Tensor:
    return scores.index_add(1, as_ids(list(biases), scores), scores.new_tensor([list(biases.values())]))


def _penalize_repetition(penalty: float, tokens: list[int], scores: Tensor) -> Tensor:
    seen = as_ids(list(set(tokens)), scores)
    picked = scores[:, seen]
    return scores.index_copy(1, seen, torch.where(picked < 0, picked * penalty, picked / penalty))


def _penalize_counts(
    presence: float, frequency: float, prompt_length: int, tokens: list[int], scores: Tensor
) -> Tensor:
    counts = Counter(tokens[prompt_length:])
    return _bias({token: -presence - frequency * count for token, count in counts.items()}, tokens, scores)


def _forbid_repeated_ngrams(size: int, tokens: list[int], scores: Tensor) -> Tensor:
    if len(tokens) < size:
        return scores
    ngrams = as_ids(tokens, scores).unfold(0, size, 1)
    matches = (ngrams[:, :-1] == ngrams[-1, 1:]).all(dim=1)
    return scores.index_fill(1, ngrams[matches, -1], -torch.inf)


def _forbid_until(length: int, forbidden: list[int], tokens: list[int], scores: Tensor) -> Tensor:
    return scores if len(tokens) >= length else scores.index_fill(1, as_ids(forbidden, scores), -torch.inf)


def _call_users(processor: Callable[[Tensor, Tensor], Tensor], tokens: list[int], scores: Tensor) -> Tensor:
    result = processor(as_ids(tokens, scores)[None], scores.clone())
    if not isinstance(result, Tensor) or result.shape != scores.shape:
        raise TypeError(f"a logits processor must return scores of shape {list(scores.shape)}")
    return result.detach().to(scores)
