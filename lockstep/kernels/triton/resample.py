"""Sampling after edits. `_edit` writes the edited rows, and the plain sampler's own kernels draw from those."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.ops.resample import ARGUMENTS, resample_shapes
from lockstep.kernels.triton.arithmetic import loop_bound
from lockstep.kernels.triton.ops import operator, wrap_triton
from lockstep.kernels.triton.sample import sample, tile_for
from lockstep.support.sizes import divide_up


@triton.jit
def _load_allowed(
    source: tl.tensor, allowed: tl.tensor, row: tl.tensor, ids: tl.tensor, wanted: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """The logits of `ids`, with -inf for those that the row's bitmask rules out."""
    x = tl.load(source + ids, wanted, 0.0)
    if allowed is not None:
        words = tl.load(allowed + row * ((VOCAB + 31) // 32) + (ids >> 5), wanted, 0)
        x = tl.where(((words >> (ids & 31)) & 1) != 0, x, float("-inf"))
    return x


@triton.jit
def _edit(
    logits: tl.tensor, rows: tl.tensor, allowed: tl.tensor, starts: tl.tensor, ids: tl.tensor, changes: tl.tensor,
    edited: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Copy one tile of a row through its bitmask, and then make those of the row's changes that fall in the tile."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    source, target = logits + tl.load(rows + row) * VOCAB, edited + row * VOCAB
    columns = first + tl.arange(0, TILE)
    tl.store(target + columns, _load_allowed(source, allowed, row, columns, columns < VOCAB, VOCAB), columns < VOCAB)
    tl.debug_barrier()  # Another thread may have copied the logit that this one changes.

    stop = tl.load(starts + row + 1)
    for start in range(loop_bound(tl.load(starts + row)), loop_bound(stop), AT_ONCE):
        places = tl.arange(0, AT_ONCE).to(tl.int64) + start
        tokens = tl.load(ids + places, places < stop, -1).to(tl.int32)
        own = (tokens >= first) & (tokens < tl.minimum(first + TILE, VOCAB))
        biased = _load_allowed(source, allowed, row, tokens, own, VOCAB) + tl.load(changes + 3 * places, own, 0.0)
        penalty, offset = tl.load(changes + 3 * places + 1, own, 1.0), tl.load(changes + 3 * places + 2, own, 0.0)
        # One of the two steps is by 1, and changes nothing. In this order no product is left to fuse with the sum.
        grown = biased * tl.where(biased < 0, penalty, 1.0)
        tl.store(target + tokens, tl.div_rn(grown, tl.where(biased < 0, 1.0, penalty)) + offset, own)


@triton.jit
def _restore(
    logits: tl.tensor, summary: tl.tensor, rows: tl.tensor, settings: tl.tensor, tokens: tl.tensor,
    logprobs: tl.tensor, VOCAB: tl.constexpr,
) -> None:  # fmt: skip
    """Replace a token's raw and tempered log-probabilities by those of the unedited logits."""
    row, modes = tl.program_id(0).to(tl.int64), tl.arange(0, 2)
    source, temperature = tl.load(rows + row), tl.load(settings + 3 * row)
    shifted = tl.load(logits + source * VOCAB + tl.load(tokens + row)) - tl.load(summary + 5 * source + 3)
    divisors = tl.where(modes == 0, 1.0, tl.where(temperature == 0, 1.0, temperature))
    tl.store(logprobs + 3 * row + modes, tl.div_rn(shifted, divisors) - tl.load(summary + 5 * source + modes))


@operator("triton_resample", ARGUMENTS, resample_shapes)
def resample(
    logits: Tensor, summary: Tensor, rows: Tensor, settings: Tensor, counters: Tensor, allowed: Tensor | None,
    starts: Tensor, ids: Tensor, changes: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    logits, summary, rows, settings = (tensor.contiguous() for tensor in (logits, summary, rows, settings))
    count, vocab = rows.shape[0], int(logits.shape[1])
    edited, tile = logits.new_empty(count, vocab), tile_for(vocab)
    wrap_triton(_edit)[count, divide_up(vocab, tile)](
        logits, rows, None if allowed is None else allowed.contiguous(), starts.contiguous(), ids.contiguous(),
        changes.contiguous(), edited, VOCAB=vocab, TILE=tile, AT_ONCE=256,
    )  # fmt: skip
    tokens, logprobs, _ = sample(edited, settings, counters, None, 0)
    wrap_triton(_restore)[(count,)](logits, summary, rows, settings, tokens, logprobs, VOCAB=vocab, num_warps=1)
    return tokens, logprobs
