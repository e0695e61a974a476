"""From a row of logits to a token, with the log-probabilities and tensors that its request asked for."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engine.api.params import SamplingParams
from lockstep.engine.api.results import TopLogprobs
from lockstep.engine.runner.rows import Rows
from lockstep.engine.runtime import Runtime
from lockstep.engine.tokens import processors
from lockstep.engine.tokens.processors import Processor
from lockstep.kernels.ops.sample import CUTOFF, MODES, Sampling, log_probabilities, sample_rows


class Token(NamedTuple):
    """A chosen token, with whatever its request asked to know about it."""

    id: int
    logprob: float
    top_logprobs: TopLogprobs | None = None
    logits: Tensor | None = None
    scores: Tensor | None = None
    hidden_states: Tensor | None = None
    attentions: Tensor | None = None


def sampling_for(params: SamplingParams, seed: int, vocab_size: int) -> Sampling:
    top_k = params.top_k if params.top_k and 0 < params.top_k < vocab_size else 0
    signed_seed = (seed + 2**63) % 2**64 - 2**63
    return Sampling(safe_temperature(params.temperature), params.top_p, params.min_p, top_k, signed_seed)


def safe_temperature(temperature: float) -> float:
    """The nearest temperature at which logits / T stays finite in float32. Going further would change nothing."""
    return temperature and min(max(temperature, 1e-30), 1e30)


def largest(scores: Tensor, count: int) -> Tensor:
    """The indices of a vector's `count` largest scores, in order. Of equal scores the first comes first.

    `topk` alone leaves ties to the sorting routine that PyTorch was built with.
    """
    values, indices = scores.topk(min(count + 1, len(scores)))
    if (values[1:] == values[:-1]).any():
        least = values[count - 1]
        contenders = torch.cat([(~(scores <= least)).nonzero(), (scores == least).nonzero()[:count]])[:, 0]
        indices = contenders[scores[contenders].sort(descending=True, stable=True).indices]
    return indices[:count]


def top_logprobs(logits: Tensor, summary: Tensor, count: int, temperature: float, mode: str) -> list[TopLogprobs]:
    best = torch.stack([largest(row, count) for row in logits])
    values = log_probabilities(logits.gather(1, best), summary, temperature, mode)
    return [list(zip(*row, strict=True)) for row in zip(best.tolist(), values.tolist(), strict=True)]


class TokenSampler:
    """The step has already sampled from the raw logits. This samples again only if something changes them."""

    def __init__(
        self,
        params: SamplingParams,
        sampling: Sampling,
        masks: list[Processor],
        prompt_length: int,
        runtime: Runtime,
    ) -> None:
        self.params, self.sampling, self.runtime = params, sampling, runtime
        self.masks, self.adjustments = masks, processors.adjustments(params, prompt_length)
        self._mode = MODES.index(params.logprobs_mode)
        self._keeps_scores = params.return_scores or bool(params.stopping_criteria)
        extras = params.top_logprobs or params.return_logits or params.return_hidden_states or self._keeps_scores
        self.takes_step_token = not (self.masks or self.adjustments)
        self._plain = self.takes_step_token and not extras

    def process(self, tokens: list[int], scores: Tensor) -> Tensor:
        return processors.apply(self.adjustments, tokens, processors.apply(self.masks, tokens, scores))

    def sample(self, tokens: list[int], rows: Rows, row: int, process: Processor | None = None) -> Token:
        """Sample the token after `tokens`. A method can put its own `process` in place of the usual one."""
        token, logprobs = rows.tokens[row], rows.logprobs[row]
        self.runtime.check_finite(logprobs[0])
        if self._plain and process is None:
            return Token(token, logprobs[self._mode])
        logits, summary = rows.logits[row, None], rows.summary[row, None]
        scores = (process or self.process)(tokens, logits)
        if scores is not logits:
            token, summary = self._draw_again(tokens, scores)
        return self._describe(token, rows, row, lambda: (scores, summary))

    def force(self, tokens: list[int], rows: Rows, row: int, token: int) -> Token:
        """Describe a token that a strategy has picked."""

        def processed() -> tuple[Tensor, Tensor]:
            scores = self.process(tokens, rows.logits[row, None])
            return scores, self._draw_again(tokens, scores)[1]

        return self._describe(token, rows, row, processed)

    def _draw_again(self, tokens: list[int], scores: Tensor) -> tuple[int, Tensor]:
        draw = sample_rows(scores, [(self.sampling, len(tokens))], self.runtime.backend)
        if math.isnan(draw.logprobs[0, 0].item()):
            raise FloatingPointError("the penalties, masks and processors left no token, or made a score NaN")
        return int(draw.tokens), draw.summary

    def _describe(self, token: int, rows: Rows, row: int, processed: Callable[[], tuple[Tensor, Tensor]]) -> Token:
        params, temperature, mode = self.params, self.sampling.temperature, self.params.logprobs_mode
        logits, summary, scores = rows.logits[row, None], rows.summary[row, None], None
        source = logits
        if mode == "processed" or self._keeps_scores:
            scores, processed_summary = processed()
            if mode == "processed":
                source, summary = scores, processed_summary
            scores = (scores / (temperature or 1)).masked_fill(scores < processed_summary[0, CUTOFF], -torch.inf)[0]
        return Token(
            token,
            log_probabilities(source[:, token, None], summary, temperature, mode).item(),
            top_logprobs(source, summary, params.top_logprobs, temperature, mode)[0] if params.top_logprobs else None,
            logits[0].clone() if params.return_logits else None,
            scores if self._keeps_scores else None,
            rows.hidden[row].clone() if params.return_hidden_states and rows.hidden is not None else None,
        )
