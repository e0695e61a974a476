"""From a row of logits to a token, with the log-probabilities and tensors that its request asked for."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engine.api.params import SamplingParams
from lockstep.engine.api.results import TopLogprobs
from lockstep.engine.runner.rows import Redraw, Redrawn, Rows
from lockstep.engine.runtime import Runtime
from lockstep.engine.tokens.processors import Editor, Processor, call_users
from lockstep.kernels.ops.resample import Edits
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
    """The step samples from the raw logits. If something changes those, the token is drawn again in one of two ways.

    A request's own settings are edits, which one op makes for all the rows of a pass. Only where Python needs the
    edited scores, as for a user's processor, are they made and sampled row by row. Both ways give the same bits.
    """

    def __init__(self, params: SamplingParams, sampling: Sampling, editor: Editor, runtime: Runtime) -> None:
        self.params, self.sampling, self.runtime, self._editor = params, sampling, runtime, editor
        self.takes_step_token = editor.is_idle and not params.logits_processors
        self._mode = MODES.index(params.logprobs_mode)
        self._keeps_scores = params.return_scores or bool(params.stopping_criteria)
        self._has_extras = bool(params.top_logprobs or params.return_logits or params.return_hidden_states)
        processes = bool(params.logits_processors) or params.dola_layers is not None
        self._needs_scores = processes or self._keeps_scores or (self._has_extras and MODES[self._mode] == "processed")
        # True if the token is the step's or the pass's redrawn one, so that the next pass can take it from the device.
        self.draws_on_device = self.takes_step_token or not self._needs_scores

        # If its token is to be replaced, the step need only sum the raw logits, with no search for a cutoff and no
        # noise. Across ranks, though, the filters decide the order of that sum.
        self.summing = Sampling(sampling.temperature, min_p=1.0) if MODES[self._mode] == "tempered" else Sampling()
        if runtime.model.shard.ranks > 1:
            self.summing = sampling

    def redraw_after(self, tokens: list[int]) -> Redraw | None:
        """How to draw the token after `tokens` again, if edits alone set it apart from the step's."""
        if self._needs_scores or self._editor.is_idle or (edits := self._editor.edits_after(tokens)) is None:
            return None
        return Redraw(edits, self.sampling, len(tokens), self.runtime.backend)

    def redraws_along(self, tokens: list[int], draft: list[int]) -> list[Redraw]:
        """`redraw_after` for each prefix of `draft` but the empty one, as far as there are edits and they allow it."""
        text, redraws = list(tokens), []
        redraw = self.redraw_after(text)
        for token in draft:
            if redraw is None or not redraw.edits.allows(token):
                break
            text.append(token)
            if redraw := self.redraw_after(text):
                redraws.append(redraw._replace(edits=redraw.edits.frozen()))
        return redraws

    def edits_after(self, tokens: list[int]) -> Edits | None:
        edits = self._editor.edits_after(tokens)
        return Edits.of([edits], self.runtime.vocab_size, self.runtime.model.device) if edits else None

    def process(self, tokens: list[int], scores: Tensor) -> Tensor:
        if edits := self.edits_after(tokens):
            scores = edits.change(edits.mask(scores))
        return call_users(self.params, tokens, scores)

    def sample(self, tokens: list[int], rows: Rows, row: int, process: Processor | None = None) -> Token:
        """Sample the token after `tokens`. A method can put its own `process` in place of the usual one."""
        token, logprobs = rows.tokens[row], rows.logprobs[row]
        self.runtime.check_finite(logprobs[0])
        if process or self._needs_scores:
            logits, summary = rows.logits[row, None], rows.summary[row, None]
            scores = (process or self.process)(tokens, logits)
            if scores is not logits:
                token, summary = self._draw_from(tokens, scores)
            return self._describe(token, rows, row, (scores, summary))
        if not self.takes_step_token and (redrawn := self._redrawn(tokens, rows, row)):
            _, token, logprobs = redrawn
            _check_drawn(logprobs[-1])
        return self._describe(token, rows, row, None) if self._has_extras else Token(token, logprobs[self._mode])

    def force(self, tokens: list[int], rows: Rows, row: int, token: int) -> Token:
        """Describe a token that a strategy has picked."""
        if self.params.logprobs_mode != "processed" and not self._keeps_scores:
            return self._describe(token, rows, row, None)
        scores = self.process(tokens, rows.logits[row, None])
        return self._describe(token, rows, row, (scores, self._draw_from(tokens, scores)[1]))

    def _redrawn(self, tokens: list[int], rows: Rows, row: int) -> Redrawn | None:
        """A row that its feed brought no edits for, such as a later one of a draft, is drawn by itself."""
        if (redrawn := rows.redrawn(row)) and redrawn.position == len(tokens):
            return redrawn
        redraw = self.redraw_after(tokens)
        return rows.redraw_now(row, redraw) if redraw else None

    def _draw_from(self, tokens: list[int], scores: Tensor) -> tuple[int, Tensor]:
        draw = sample_rows(scores, [(self.sampling, len(tokens))], self.runtime.backend)
        _check_drawn(draw.logprobs[0, 0].item())
        return int(draw.tokens), draw.summary

    def _describe(self, token: int, rows: Rows, row: int, processed: tuple[Tensor, Tensor] | None) -> Token:
        """`processed` has the scores that were sampled and their summary, unless the request needs neither."""
        params, temperature, mode = self.params, self.sampling.temperature, self.params.logprobs_mode
        logits, kept = rows.logits[row, None], None
        source, summary = processed if processed and mode == "processed" else (logits, rows.summary[row, None])
        if processed and self._keeps_scores:
            scores, cutoff = processed[0][0], processed[1][0, CUTOFF]
            kept = (scores / (temperature or 1)).masked_fill(scores < cutoff, -torch.inf)
        return Token(
            token,
            log_probabilities(source[:, token, None], summary, temperature, mode).item(),
            top_logprobs(source, summary, params.top_logprobs, temperature, mode)[0] if params.top_logprobs else None,
            logits[0].clone() if params.return_logits else None,
            kept,
            rows.hidden[row].clone() if params.return_hidden_states and rows.hidden is not None else None,
        )


def _check_drawn(logprob: float) -> None:
    if math.isnan(logprob):
        raise FloatingPointError("the penalties, masks and processors left no token, or made a score NaN")
