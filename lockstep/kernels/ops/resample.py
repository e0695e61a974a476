"""Sampling again from logits that masks, biases and penalties have edited. The edits are data, for all rows at once."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import numpy
import torch
from torch import Tensor

from lockstep.kernels.library import Backend, call, declare
from lockstep.kernels.ops.sample import PEAK, Sampling, sample
from lockstep.support.sizes import divide_up
from lockstep.support.uploads import to_device


def mask_bytes(vocab: int) -> int:
    """The size of a row's bitmask, which is a whole number of 32-bit words."""
    return 4 * divide_up(vocab, 32)


class RowEdits(NamedTuple):
    """One row of `Edits`, in plain memory, where it is cheap to keep up to date."""

    allowed: bytes | bytearray | None = None
    ids: "array[int]" = array("q")
    changes: "array[float]" = array("f")

    def allows(self, token: int) -> bool:
        return not self.allowed or bool(self.allowed[token // 8] >> token % 8 & 1)

    def frozen(self) -> Self:
        """A copy that stays as it is when the arrays are brought up to date."""
        return self._replace(ids=self.ids[:], changes=self.changes[:])


class Edits(NamedTuple):
    """A bitmask for each row, and then a change to the logits of a few different tokens. For example:

        allowed   row 0: ...1111    row 1: ...0110       Row 1 may only take token 1 or 2.
        starts    0                 2                 3
        ids       7        3        2                    Row 0 changes tokens 7 and 3, and row 1 token 2.

    Each change has a bias, a penalty and an offset. The bias is added; a negative result is multiplied by the penalty
    and any other divided by it; and the offset is added. Changes past the last start are ignored, so the tensors can
    be buffers of a fixed size.
    """

    allowed: Tensor | None  # int32 [rows, ceil(vocab / 32)]: token t is bit t % 32 of word t // 32. None allows all.
    starts: Tensor  # int64 [rows + 1]
    ids: Tensor  # int64 [changes]
    changes: Tensor  # float32 [changes, 3]

    @classmethod
    def of(cls, rows: Sequence[RowEdits], vocab: int, device: torch.device) -> Self:
        return cls._from(to_device(_arrays(rows, vocab), device))

    @classmethod
    def _from(cls, tensors: Sequence[Tensor]) -> Self:
        starts, ids, changes, *allowed = tensors
        return cls(allowed[0] if allowed else None, starts, ids, changes)

    def mask(self, scores: Tensor) -> Tensor:
        """`scores` `[rows, vocab]`, with -inf for the tokens that are not allowed."""
        if self.allowed is None:
            return scores
        bits = self.allowed.view(torch.uint8)[:, :, None] & (1 << torch.arange(8, device=scores.device)).byte()
        return scores.where(bits.flatten(1)[:, : scores.shape[1]].bool(), -torch.inf)

    def change(self, scores: Tensor) -> Tensor:
        """`scores` `[rows, vocab]`, with the changes made."""
        rows = torch.repeat_interleave(self.starts.diff())
        ids, (bias, penalty, offset) = self.ids[: len(rows)], self.changes[: len(rows)].unbind(1)
        biased = scores[rows, ids] + bias
        changed = torch.where(biased < 0, biased * penalty, biased / penalty) + offset
        return scores.index_put((rows, ids), changed.to(scores))


def _arrays(rows: Sequence[RowEdits], vocab: int) -> list[numpy.ndarray]:
    """The starts, ids and changes of `Edits`, and then the bitmasks if any row has one."""

    def joined(parts: Iterable["bytes | bytearray | array[int] | array[float]"], dtype: type) -> numpy.ndarray:
        return numpy.frombuffer(bytearray().join(parts), dtype)

    starts = joined([array("q", accumulate((len(row.ids) for row in rows), initial=0))], numpy.int64)
    ids = joined((row.ids for row in rows), numpy.int64)
    arrays = [starts, ids, joined((row.changes for row in rows), numpy.float32).reshape(len(ids), 3)]
    if any(row.allowed for row in rows):
        everything = b"\xff" * mask_bytes(vocab)
        arrays.append(joined((row.allowed or everything for row in rows), numpy.int32).reshape(len(rows), -1))
    return arrays


def row_arrays(rows: Sequence[int], samplings: Sequence[tuple[Sampling, int]]) -> list[numpy.ndarray]:
    """The numbers, settings and counters of rows that are to be sampled again, from their arguments and positions."""
    return [
        numpy.array(rows, numpy.int64),
        numpy.array([sampling.settings for sampling, _ in samplings], numpy.float32),
        numpy.array([sampling.counters(position) for sampling, position in samplings], numpy.int64),
    ]


def resample_inputs(
    rows: Sequence[int], samplings: Sequence[tuple[Sampling, int]], edits: Sequence[RowEdits], logits: Tensor
) -> tuple[Tensor, Tensor, Tensor, Edits]:
    """The last four arguments of `resample`. A GPU gets them in one copy."""
    arrays = row_arrays(rows, samplings) + _arrays(edits, logits.shape[1])
    sources, settings, counters, *rest = to_device(arrays, logits.device)
    return sources, settings, counters, Edits._from(rest)


def resample(
    logits: Tensor, summary: Tensor, rows: Tensor, settings: Tensor, counters: Tensor, edits: Edits, *, backend: Backend
) -> tuple[Tensor, Tensor]:
    """Draw a token from each of the `rows` of float32 `logits` as `sample` would after `edits`. The logits stay intact.

    The result has the tokens, and their log-probabilities in each mode. The processed one is NaN if the edits left
    nothing to draw. The raw and tempered ones are those of the unedited logits, and are read off the `summary` that
    `sample` gave for all of `logits`. So the tempered one is right only if that call had the same temperature.
    """
    if backend != "reference":
        op = getattr(torch.ops.lockstep, f"{backend}_resample").default
        return call(op, logits, summary, rows, settings, counters, *edits)
    draw = sample(edits.change(edits.mask(logits[rows])), settings, counters, backend=backend)
    shifted, temperature = logits[rows, draw.tokens] - summary[rows, PEAK], settings[:, 0]
    unedited = torch.stack([shifted, shifted / temperature.masked_fill(temperature == 0, 1)], dim=1) - summary[rows, :2]
    return draw.tokens, torch.cat([unedited, draw.logprobs[:, 2:]], dim=1)


ARGUMENTS = (
    "(Tensor logits, Tensor summary, Tensor rows, Tensor settings, Tensor counters, Tensor? allowed,"
    " Tensor starts, Tensor ids, Tensor changes) -> (Tensor, Tensor)"
)


@declare("cpu_resample" + ARGUMENTS)
def resample_shapes(logits: Tensor, summary: Tensor, rows: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape[0]), logits.new_empty(rows.shape[0], 3)
