"""What a pass gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lockstep.kernels.library import Backend
from lockstep.kernels.ops.resample import RowEdits, resample, resample_inputs
from lockstep.kernels.ops.sample import PEAK, Draw, Sampling, log_probabilities, sample_rows

# It starts to copy tensors to the host. The function returned waits for that, but not for work queued after it.
Fetch = Callable[[Sequence[Tensor]], Callable[[], Sequence[Tensor]]]


class Redraw(NamedTuple):
    """Asks that a row's token be drawn again, after edits to its logits."""

    edits: RowEdits
    sampling: Sampling
    position: int  # The index that the token will have in its sequence.
    backend: Backend


class Redrawn(NamedTuple):
    position: int
    token: int
    logprobs: list[float]  # See `resample`.


class Logits:
    """All the logit rows of a pass, `[rows, vocab]`, with the sampler's `summary` of each."""

    def __init__(self, values: Tensor, summary: Tensor) -> None:
        self.values, self.summary = values, summary
        self.redrawn: dict[int, Redrawn] = {}  # The answers to the `redraws` of the pass's feeds, by row.

    def read(self, rows: slice) -> Tensor:
        return self.values[rows]

    def redraw(self, redraws: Mapping[int, Redraw]) -> dict[int, Redrawn]:
        """Draw from each of the rows that are the keys of `redraws`, in one call. The logits stay as they are."""
        return _answers(redraws, *self.queue_redraw(redraws))

    def queue_redraw(self, redraws: Mapping[int, Redraw]) -> tuple[Tensor, Tensor]:
        """The tokens and log-probabilities of `redraw`, left on the device."""
        logits, summary, rows = self._whole(list(redraws))
        edits, samplings, positions, (backend, *_) = zip(*redraws.values(), strict=True)
        inputs = resample_inputs(rows, list(zip(samplings, positions, strict=True)), edits, logits)
        return resample(logits, summary, *inputs, backend=backend)

    def _whole(self, rows: list[int]) -> tuple[Tensor, Tensor, list[int]]:
        """Logits and their summary that have all the columns of `rows`, and the places of those rows in them."""
        return self.values, self.summary, rows

    def score(self, rows: slice, tokens: Tensor, temperature: float) -> tuple[Tensor, bool]:
        """The log-probability of one token for each of `rows`, and whether each token is the likeliest of its row."""
        picked, summary = self.values[rows].gather(1, tokens[:, None]), self.summary[rows]
        logprobs = log_probabilities(picked, summary, temperature, "tempered")[:, 0]
        return logprobs, torch.equal(picked[:, 0], summary[:, PEAK])


@dataclass(slots=True)
class Rows:
    """The outputs of a pass, or one feed's share of them. Slicing a tensor is slow, so it is done only on demand."""

    tokens: list[int]  # The token that was sampled from each logit row.
    logprobs: list[list[float]]  # That token's log-probability in each of the sampler's modes.
    source: Logits
    hidden: Tensor | None = None  # The hidden states, `[state rows, layers + 1, dim]`.
    first: int = 0  # The row of `source` at which these start.

    @classmethod
    def sampled_from(
        cls, logits: Tensor, sampling: Sampling, position: int, backend: Backend, hidden: Tensor | None = None
    ) -> Self:
        """Rows for `logits` that were computed outside the step. They are for consecutive positions."""
        draw = sample_rows(logits, [(sampling, position + row) for row in range(len(logits))], backend)
        return cls(draw.tokens.tolist(), draw.logprobs.tolist(), Logits(logits, draw.summary), hidden)

    def share(self, logit_rows: slice, state_rows: slice) -> "Rows":
        hidden = self.hidden[state_rows] if self.hidden is not None and state_rows.stop > state_rows.start else None
        return Rows(self.tokens[logit_rows], self.logprobs[logit_rows], self.source, hidden, logit_rows.start)

    def replace(self, rows: Tensor, draw: Draw) -> None:
        """Put `draw` in place of the step's own for these rows of a whole pass, before anything has read them."""
        self.source.summary[rows] = draw.summary
        for row, token, logprobs in zip(rows.tolist(), draw.tokens.tolist(), draw.logprobs.tolist(), strict=True):
            self.tokens[row], self.logprobs[row] = token, logprobs

    def redraw(self, redraws: Mapping[int, Redraw]) -> None:
        """Fill `source.redrawn` for these rows of a whole pass."""
        self.source.redrawn = self.source.redraw(redraws)

    def redrawn(self, row: int) -> Redrawn | None:
        """The answer to the `Redraw` that a feed brought for one of these rows, if it brought one."""
        return self.source.redrawn.get(self.first + row)

    def redraw_now(self, row: int, redraw: Redraw) -> Redrawn:
        """Draw one of these rows again, by itself."""
        return self.source.redraw({self.first + row: redraw})[self.first + row]

    @property
    def logits(self) -> Tensor:
        return self.source.read(self._own)

    @property
    def summary(self) -> Tensor:
        return self.source.summary[self._own]

    def score(self, tokens: list[int], temperature: float) -> tuple[list[float], bool]:
        """The log-probability of one of `tokens` for each row, and whether each is the likeliest of its row."""
        ids = self.source.summary.new_tensor(tokens, dtype=torch.int64)
        logprobs, is_greedy = self.source.score(self._own, ids, temperature)
        return logprobs.tolist(), is_greedy

    @property
    def _own(self) -> slice:
        return slice(self.first, self.first + len(self.tokens))


class QueuedRows(Rows):
    """The outputs of a pass that the device may still be running. Reading `tokens` or `logprobs` waits for it."""

    def __init__(self, tokens: Tensor, logprobs: Tensor, source: Logits, hidden: Tensor | None, fetch: Fetch) -> None:
        self.source, self.hidden, self.first = source, hidden, 0
        self.on_arrival: Callable[[], None] | None = None  # It is called when the host has first waited for the pass.
        self._drawn, self._fetch = (tokens, logprobs), fetch
        self._await_drawn = fetch(self._drawn)
        self._redraw: _QueuedRedraw | None = None
        self._arrived: Sequence[Tensor] = ()

    @cached_property
    def tokens(self) -> list[int]:  # type: ignore[override]
        return self.wait()[0].tolist()

    @cached_property
    def logprobs(self) -> list[list[float]]:  # type: ignore[override]
        return self.wait()[1].tolist()

    def wait(self) -> Sequence[Tensor]:
        """Wait for the pass and for its redraw. The result has the step's tokens and log-probabilities."""
        if not self._arrived:
            self._arrived = self._await_drawn()
            if self._redraw:
                self.source.redrawn = _answers(self._redraw.redraws, *self._redraw.wait())
            if self.on_arrival:
                self.on_arrival()
        return self._arrived

    def replace(self, rows: Tensor, draw: Draw) -> None:
        for own, new in zip((*self._drawn, self.source.summary), draw, strict=True):
            own.index_copy_(0, rows, new)
        self._await_drawn = self._fetch(self._drawn)

    def redraw(self, redraws: Mapping[int, Redraw]) -> None:
        """Queue it behind the pass, which nothing may have waited for yet. Its answers come with `wait`."""
        tokens, logprobs = self.source.queue_redraw(redraws)
        self._redraw = _QueuedRedraw(redraws, tokens, self._fetch([tokens, logprobs]))

    def on_device(self, rows: list[int]) -> tuple[Tensor, list[int]]:
        """A vector on the device that has the final token of each of `rows`, and the places of those in it."""
        if self._redraw is None:
            return self._drawn[0], rows
        places, tokens = {row: place for place, row in enumerate(self._redraw.redraws)}, self._redraw.tokens
        if any(row not in places for row in rows):
            tokens = torch.cat([tokens, self._drawn[0]])
        return tokens, [places.get(row, len(places) + row) for row in rows]


class _QueuedRedraw(NamedTuple):
    redraws: Mapping[int, Redraw]
    tokens: Tensor
    wait: Callable[[], Sequence[Tensor]]


def _answers(redraws: Mapping[int, Redraw], tokens: Tensor, logprobs: Tensor) -> dict[int, Redrawn]:
    answers = zip(redraws.items(), tokens.tolist(), logprobs.tolist(), strict=True)
    return {row: Redrawn(redraw.position, token, own) for (row, redraw), token, own in answers}
