"""What a pass gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lockstep.kernels.library import Backend
from lockstep.kernels.ops.resample import RowEdits, resample, resample_inputs
from lockstep.kernels.ops.sample import PEAK, Sampling, log_probabilities, sample_rows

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

    def read(self, rows: slice) -> Tensor:
        return self.values[rows]

    def redraw(self, redraws: Mapping[int, Redraw]) -> list[Redrawn]:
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
    redrawn: Redrawn | None = None  # The answer to the feed's `redraw`.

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

    def redraw(self, redraws: Mapping[int, Redraw]) -> Callable[[], list[Redrawn]]:
        """Start `Logits.redraw` on the rows of a whole pass. The function returned gives the answers."""
        return self.source.redraw(redraws).copy

    @property
    def logits(self) -> Tensor:
        return self.source.read(self._own)

    @property
    def summary(self) -> Tensor:
        return self.source.summary[self._own]

    def score(self, tokens: list[int], temperature: float) -> tuple[list[float], bool]:
        """See `Logits.score`."""
        ids = self.source.summary.new_tensor(tokens, dtype=torch.int64)
        logprobs, is_greedy = self.source.score(self._own, ids, temperature)
        return logprobs.tolist(), is_greedy

    @property
    def _own(self) -> slice:
        return slice(self.first, self.first + len(self.tokens))


class QueuedRows(Rows):
    """The outputs of a pass that the device may still be running. Reading `tokens` or `logprobs` waits for it."""

    def __init__(self, tokens: Tensor, logprobs: Tensor, source: Logits, hidden: Tensor | None, fetch: Fetch) -> None:
        self.source, self.hidden, self.first, self.redrawn = source, hidden, 0, None
        self.on_arrival: Callable[[], None] | None = None  # It is called when the host has first waited for the pass.
        self._fetch, self._wait = fetch, fetch([tokens, logprobs])
        self._drawn = tokens
        self._redrawn: tuple[list[int], Tensor] | None = None

    @cached_property
    def tokens(self) -> list[int]:  # type: ignore[override]
        return self.wait()[0].tolist()

    @cached_property
    def logprobs(self) -> list[list[float]]:  # type: ignore[override]
        return self.wait()[1].tolist()

    def wait(self) -> Sequence[Tensor]:
        fetched, on_arrival, self.on_arrival = self._wait(), self.on_arrival, None
        self._wait = lambda: fetched
        if on_arrival:
            on_arrival()
        return fetched

    def redraw(self, redraws: Mapping[int, Redraw]) -> Callable[[], list[Redrawn]]:
        tokens, logprobs = self.source.queue_redraw(redraws)
        wait, self._redrawn = self._fetch([tokens, logprobs]), (list(redraws), tokens)
        return lambda: _answers(redraws, *wait())

    def on_device(self, rows: list[int]) -> tuple[Tensor, list[int]]:
        """A vector on the device that has the final token of each of `rows`, and the places of those in it."""
        if self._redrawn is None:
            return self._drawn, rows
        redrawn_rows, tokens = self._redrawn
        places = {row: place for place, row in enumerate(redrawn_rows)}
        if any(row not in places for row in rows):
            tokens = torch.cat([tokens, self._drawn])
        return tokens, [places.get(row, len(places) + row) for row in rows]


def _answers(redraws: Mapping[int, Redraw], tokens: Tensor, logprobs: Tensor) -> list[Redrawn]:
    return list(map(Redrawn, [redraw.position for redraw in redraws.values()], tokens.tolist(), logprobs.tolist()))
