"""The fused softmax-sample op. Each row is cut into tiles, so that a single row fills the GPU.

`_survey` finds the peak, `threshold` applies top-k and top-p, `_draw` sums and draws within each tile, and
`_finish` picks among the tiles. Programs meet only between launches, so none ever waits for another.

A row's weights are added in pairs, within a tile and then over the tiles. That is one tree whatever the tile's size, or
the layout that the compiler picks for it from the alignment of the logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.ops.sample import ARGUMENTS
from lockstep.kernels.triton.arithmetic import ordered_sum
from lockstep.kernels.triton.ops import INTERPRETED, operator, power_of_two, wrap_triton
from lockstep.kernels.triton.threshold import ROUNDS, TALLIES, collect, load_peak, load_tile, narrow, settle
from lockstep.kernels.triton.tiles import ANY, TILES
from lockstep.support.sizes import divide_up

_MOST_TILES = 4 if INTERPRETED else 128  # Every program reads a value from each tile of its row.

# What `_draw` leaves for each tile, as float32: each mode's sum, its smallest kept logit and its best score.
_RAW, _TEMPERED, _PROCESSED, _CUTOFF, _SCORE, _FIELDS = map(tl.constexpr, range(6))


@triton.jit
def _survey(
    logits: tl.tensor, extremes: tl.tensor, tallies: tl.tensor,
    VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile's largest and smallest logit. NaN counts as +inf: either makes the row invalid."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns, x = load_tile(logits, row, VOCAB, TILE)
    x = tl.where(x == x, x, float("inf"))
    tl.store(extremes + 2 * row * TILES + tile, tl.max(x))
    tl.store(extremes + (2 * row + 1) * TILES + tile, tl.min(tl.where(columns < VOCAB, x, float("inf"))))
    if tile == 0:
        tl.store(tallies + row * TALLIES + tl.arange(0, TALLIES), 0)


@triton.jit
def _exponential_noise(seed: tl.tensor, position: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    """The same noise as `lockstep.kernels.ops.noise` computes."""
    zero = tl.full(token_ids.shape, 0, tl.uint32)
    high, low, _, _ = tl.philox(seed, token_ids.to(tl.uint32), zero + position.to(tl.uint32), zero, zero)
    uniform = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * 2.0**-32) * 2.0**-32
    uniform = tl.minimum(uniform, 1 - 2.0**-24)
    # -log1p(-uniform), which Triton lacks: the quotient undoes the rounding of `rest`.
    rest = 1 - uniform
    return tl.where(rest == 1, uniform, tl.log(rest) * (uniform / (rest - 1)))


@triton.jit
def _store_sum(address: tl.tensor, x: tl.tensor, LEVELS: tl.constexpr) -> None:
    """Store the `ordered_sum` of `2 ** LEVELS` values. That function keeps its tile whole, which is too dear here."""
    pairs = tl.reshape(x, [2] * LEVELS)
    for level in tl.static_range(LEVELS):
        pairs = tl.sum(pairs, LEVELS - 1 - level)
    tl.store(address, pairs)


@triton.jit(do_not_specialize=["first_token"])
def _draw(
    logits: tl.tensor, settings: tl.tensor, counters: tl.tensor, q: tl.tensor, first_token: tl.tensor,
    extremes: tl.tensor, thresholds: tl.tensor, partials: tl.tensor, winners: tl.tensor,
    VOCAB: tl.constexpr, TILE: tl.constexpr, LEVELS: tl.constexpr, TILES: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns, x = load_tile(logits, row, VOCAB, TILE)
    temperature = tl.load(settings + 3 * row)
    greedy = temperature == 0
    shifted = x - load_peak(extremes, row, TILES, LANES)
    tempered = tl.div_rn(shifted, tl.where(greedy, 1.0, temperature))
    min_p = tl.where(greedy, 0.0, tl.load(settings + 3 * row + 2))
    kept = (x >= tl.load(thresholds + row)) & (tempered >= tl.log(min_p))
    weights = tl.exp(tempered)
    cutoff = tl.min(tl.where(kept, x, float("inf")))

    scores = tl.where(kept, tempered, float("-inf"))
    if (temperature != 0) & (cutoff < float("inf")):  # Noise is most of the work, and filters leave most tiles empty.
        if q is None:
            seed, position = tl.load(counters + 3 * row + 1), tl.load(counters + 3 * row + 2)
            scores -= tl.log(_exponential_noise(seed, position, columns.to(tl.int64) + first_token))
        else:
            scores -= tl.log(tl.load(q + row * VOCAB + columns, columns < VOCAB, 1.0))
    score, winner = tl.max(tl.where(scores == scores, scores, float("-inf")), 0, return_indices=True)

    fields = partials + row * _FIELDS * TILES + tile
    _store_sum(fields + _RAW * TILES, tl.exp(shifted), LEVELS)
    _store_sum(fields + _TEMPERED * TILES, weights, LEVELS)
    _store_sum(fields + _PROCESSED * TILES, tl.where(kept, weights, 0.0), LEVELS)
    tl.store(fields + _CUTOFF * TILES, cutoff)
    tl.store(fields + _SCORE * TILES, score)
    tl.store(winners + row * TILES + tile, tile * TILE + winner)


@triton.jit
def _finish(
    logits: tl.tensor, settings: tl.tensor, extremes: tl.tensor, partials: tl.tensor, winners: tl.tensor,
    tokens: tl.tensor, logprobs: tl.tensor, summary: tl.tensor,
    VOCAB: tl.constexpr, TILES: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, tiles, modes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.arange(0, 4)
    fields, present = partials + row * _FIELDS * TILES + tiles, tiles < TILES
    peak = load_peak(extremes, row, TILES, LANES)
    valid = tl.abs(peak) < float("inf")
    peak = tl.where(valid, peak, float("nan"))
    best = tl.argmax(tl.load(fields + _SCORE * TILES, present, float("-inf")), 0)
    token = tl.load(winners + row * TILES + best, valid, 0)
    cutoff = tl.min(tl.load(fields + _CUTOFF * TILES, present, float("inf")))
    sums = ordered_sum(tl.load(fields[None, :] + modes[:, None] * TILES, present[None, :], 0.0)).reshape(4)
    log_sums = tl.where(valid, tl.log(sums), float("nan"))

    temperature = tl.load(settings + 3 * row)
    shifted = tl.load(logits + row * VOCAB + token).to(tl.float32) - peak
    divisors = tl.where(modes == _RAW, 1.0, tl.where(temperature == 0, 1.0, temperature))
    tl.store(tokens + row, token)
    tl.store(logprobs + 3 * row + modes, tl.div_rn(shifted, divisors) - log_sums, modes < 3)
    tl.store(summary + 5 * row + modes, tl.where(modes < 3, log_sums, peak))
    tl.store(summary + 5 * row + 4, tl.where(valid, cutoff, float("nan")))


def _outputs(logits: Tensor, settings: Tensor, counters: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    rows = logits.shape[0]
    return counters.new_empty(rows), settings.new_empty(rows, 3), settings.new_empty(rows, 5)


def tile_for(vocab: int) -> int:
    """The columns of a program."""
    return max(TILES["sample"][ANY]["STEP"], power_of_two(vocab) // _MOST_TILES)


@operator("triton_sample", ARGUMENTS, _outputs)
def sample(
    logits: Tensor, settings: Tensor, counters: Tensor, q: Tensor | None, first_token: int
) -> tuple[Tensor, Tensor, Tensor]:
    logits, settings, counters = logits.contiguous(), settings.contiguous(), counters.contiguous()
    q = None if q is None else q.contiguous()
    rows, vocab = logits.shape[0], int(logits.shape[1])
    tile, warps = tile_for(vocab), TILES["sample"][ANY]["num_warps"]
    tiles = divide_up(vocab, tile)
    grid, sizes = (rows, tiles), {"VOCAB": vocab, "TILES": tiles, "LANES": power_of_two(tiles)}

    extremes, tallies = settings.new_empty(rows, 2, tiles), counters.new_empty(rows, TALLIES.value)
    wrap_triton(_survey)[grid](logits, extremes, tallies, VOCAB=vocab, TILE=tile, TILES=tiles)

    state = (settings, counters, extremes, tallies)
    shortlist, thresholds = logits, settings.new_empty(rows)
    if tiles > 1:
        for index in range(ROUNDS.value):
            wrap_triton(narrow)[grid](logits, *state, ROUND=index, TILE=tile, **sizes, num_warps=16)
        shortlist = torch.empty_like(logits)
        wrap_triton(collect)[grid](logits, *state, shortlist, TILE=tile, **sizes, num_warps=warps)
    wrap_triton(settle)[(rows,)](shortlist, *state, thresholds, AT_ONCE=512, **sizes, num_warps=16)

    partials = settings.new_empty(rows, _FIELDS.value, tiles)
    winners = counters.new_empty(rows, tiles, dtype=torch.int32)
    wrap_triton(_draw)[grid](
        logits, settings, counters, q, first_token, extremes, thresholds, partials, winners,
        TILE=tile, LEVELS=tile.bit_length() - 1, **sizes, num_warps=warps,
    )  # fmt: skip
    outputs = _outputs(logits, settings, counters)
    wrap_triton(_finish)[(rows,)](logits, settings, extremes, partials, winners, *outputs, **sizes, num_warps=1)
    return outputs
