"""The smallest logit that top-k and top-p keep, found exactly and without sorting.

Both filters ask for the largest threshold such that the logits which reach it weigh at least a target. For
top-k each weighs 1; for top-p, its probability. Weights are integers, so no sum depends on its order.

A row's tiles work in parallel to narrow a bracket around the threshold, twice by a factor of 16, and to copy
the logits inside it to a shortlist. One program finishes the search there. The shortlist has room for the
whole row, so a row that defeats the narrowing is only slower.
"""

import triton
import triton.language as tl

from lockstep.kernels.triton.arithmetic import loop_bound

PIVOTS = tl.constexpr(16)
ROUNDS = tl.constexpr(2)
# A row's int64 `tallies` are the weight at each pivot of each round, and then the shortlist's length.
LISTED = tl.constexpr(ROUNDS.value * PIVOTS.value)
TALLIES = tl.constexpr(2 * LISTED.value)


@triton.jit
def load_tile(logits: tl.tensor, row: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tuple:
    """This program's columns and their float32 logits, which are -inf past the end of the row."""
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    return columns, tl.load(logits + row * VOCAB + columns, columns < VOCAB, float("-inf")).to(tl.float32)


@triton.jit
def load_peak(extremes: tl.tensor, row: tl.tensor, TILES: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """The row's largest logit. It is finite if and only if the row is valid."""
    tiles = tl.arange(0, LANES)
    return tl.max(tl.load(extremes + 2 * row * TILES + tiles, tiles < TILES, float("-inf")))


@triton.jit
def _reaches(extremes: tl.tensor, row: tl.tensor, low: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Whether this program's tile has a logit of at least `low`. Once a row is narrowed, few of its tiles do."""
    return tl.load(extremes + 2 * row * TILES + tl.program_id(1)) >= low


@triton.jit
def _load_filters(settings: tl.tensor, counters: tl.tensor, row: tl.tensor, VOCAB: tl.constexpr) -> tuple:
    """Temperature, top-k and top-p, and whether each of the two filters is on."""
    temperature = tl.load(settings + 3 * row)
    top_k, top_p = tl.load(counters + 3 * row), tl.load(settings + 3 * row + 1)
    sampled = temperature != 0
    return temperature, top_k, top_p, sampled & (top_k > 0) & (top_k < VOCAB), sampled & (top_p < 1)


@triton.jit
def _weigh(x: tl.tensor, pivots: tl.tensor, peak: tl.tensor, temperature: tl.tensor, count: tl.tensor) -> tl.tensor:
    """For each pivot, how many of `x` reach it or, unless `count`, their mass in units of 2 ** -44 peaks."""
    weights = tl.where(count, 1.0, tl.exp(tl.div_rn(x - peak, temperature)) * 17592186044416.0).to(tl.int64)
    return tl.sum(tl.where(x[None, :] >= pivots[:, None], weights[None, :], 0), 1)


@triton.jit
def _nucleus(top_p: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """The target of top-p. It is never 0, so the peak always survives."""
    return tl.maximum(tl.ceil(top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def _bracket(
    extremes: tl.tensor, tallies: tl.tensor, row: tl.tensor, peak: tl.tensor,
    temperature: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, count: tl.tensor,
    DONE: tl.constexpr, TILES: tl.constexpr, LANES: tl.constexpr,
) -> tuple:  # fmt: skip
    """What the first `DONE` rounds tell about the row's first filter.

    Its threshold is in [low, high), and the logits in there must supply `missing` of its target. Also returns
    the next round's pivots.
    """
    tiles, steps = tl.arange(0, LANES), tl.arange(0, PIVOTS)
    least = tl.min(tl.load(extremes + (2 * row + 1) * TILES + tiles, tiles < TILES, float("inf")))
    # Masked logits must not stretch the pivots apart, and thresholds further down than this are rare.
    floor = tl.maximum(least, peak - 32 * tl.where(count, 1.0, tl.minimum(temperature, 1024.0)))
    low, high = tl.full((), float("-inf"), tl.float32), tl.full((), float("inf"), tl.float32)
    target, above = top_k, tl.full((), 0, tl.int64)
    for index in tl.static_range(DONE + 1):
        start = tl.maximum(low, floor)
        stride = tl.maximum(tl.minimum(high, peak) - start, 0.0) * (1 / PIVOTS)
        # Several kernels compute these and must get the same bits, so fusing is not left to the compiler.
        pivots = tl.where(steps == 0, low, tl.fma(steps.to(tl.float32), stride, start))
        if index < DONE:
            weights = tl.load(tallies + row * TALLIES + index * PIVOTS + steps)
            if index == 0:
                target = tl.where(count, top_k, _nucleus(top_p, tl.max(weights)))
            enough = weights >= target
            low = tl.max(tl.where(enough, pivots, low))
            high = tl.min(tl.where(enough, high, pivots))
            above = tl.max(tl.where(enough, above, weights))
    return low, high, target - above, pivots


@triton.jit
def narrow(
    logits: tl.tensor, settings: tl.tensor, counters: tl.tensor, extremes: tl.tensor, tallies: tl.tensor,
    ROUND: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Add one tile's weight at this round's pivots to the row's tallies."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p, has_k, has_p = _load_filters(settings, counters, row, VOCAB)
    if has_k | has_p:
        peak = load_peak(extremes, row, TILES, LANES)
        bracket = _bracket(extremes, tallies, row, peak, temperature, top_k, top_p, has_k, ROUND, TILES, LANES)
        if _reaches(extremes, row, bracket[0], TILES):
            _, x = load_tile(logits, row, VOCAB, TILE)
            weights = _weigh(x, bracket[3], peak, temperature, has_k)
            tl.atomic_add(tallies + row * TALLIES + ROUND * PIVOTS + tl.arange(0, PIVOTS), weights, sem="relaxed")


@triton.jit
def collect(
    logits: tl.tensor, settings: tl.tensor, counters: tl.tensor, extremes: tl.tensor, tallies: tl.tensor,
    shortlist: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Shortlist one tile's logits in the bracket; if top-p follows top-k, those above it too."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p, has_k, has_p = _load_filters(settings, counters, row, VOCAB)
    if has_k | has_p:
        peak = load_peak(extremes, row, TILES, LANES)
        bracket = _bracket(extremes, tallies, row, peak, temperature, top_k, top_p, has_k, ROUNDS, TILES, LANES)
        low, high = bracket[0], tl.where(has_k & has_p, float("inf"), bracket[1])
        if _reaches(extremes, row, low, TILES):
            _, x = load_tile(logits, row, VOCAB, TILE)
            listed = (x > float("-inf")) & (x >= low) & (x < high)
            flags = listed.to(tl.int32)
            start = tl.atomic_add(tallies + row * TALLIES + LISTED, tl.sum(flags).to(tl.int64), sem="relaxed")
            tl.store(shortlist + row * VOCAB + start + (tl.cumsum(flags) - 1), x, listed)


@triton.jit
def _mirror(bits: tl.tensor) -> tl.tensor:
    """Maps the int32 bits of floats to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _weigh_list(
    values: tl.tensor, length: tl.tensor, pivots: tl.tensor, peak: tl.tensor, temperature: tl.tensor,
    count: tl.tensor, AT_ONCE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    weights = tl.full((PIVOTS,), 0, tl.int64)
    for start in range(0, loop_bound(length), AT_ONCE):
        columns = start + tl.arange(0, AT_ONCE)
        x = tl.load(values + columns, columns < length, float("-inf")).to(tl.float32)
        weights += _weigh(x, pivots, peak, temperature, count)
    return weights


@triton.jit
def _search(
    values: tl.tensor, length: tl.tensor, low: tl.tensor, high: tl.tensor, target: tl.tensor,
    peak: tl.tensor, temperature: tl.tensor, count: tl.tensor, AT_ONCE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The largest float32 in [low, high] at which `values` weigh at least `target`, or else `low`."""
    first = _mirror(low.to(tl.int32, bitcast=True)).to(tl.int64)
    last = _mirror(high.to(tl.int32, bitcast=True)).to(tl.int64)
    while first < last:
        stride = (last - first) // PIVOTS + 1
        ranks = tl.minimum(first + stride * tl.arange(0, PIVOTS), last)
        pivots = _mirror(ranks.to(tl.int32)).to(tl.float32, bitcast=True)
        weights = _weigh_list(values, length, pivots, peak, temperature, count, AT_ONCE)
        first = tl.max(tl.where(weights >= target, ranks, first))
        last = tl.minimum(first + stride - 1, last)
    return _mirror(first.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def settle(
    shortlist: tl.tensor, settings: tl.tensor, counters: tl.tensor, extremes: tl.tensor, tallies: tl.tensor,
    thresholds: tl.tensor, VOCAB: tl.constexpr, AT_ONCE: tl.constexpr, TILES: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Write the row's threshold, -inf without filters. A row of one tile is its own shortlist."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p, has_k, has_p = _load_filters(settings, counters, row, VOCAB)
    low = tl.full((), float("-inf"), tl.float32)
    if has_k | has_p:
        values = shortlist + row * VOCAB
        peak = load_peak(extremes, row, TILES, LANES)
        if tl.abs(peak) < float("inf"):
            length, high, target = tl.full((), VOCAB, tl.int32), peak, top_k
            if TILES > 1:
                low, high, missing, _ = _bracket(
                    extremes, tallies, row, peak, temperature, top_k, top_p, has_k, ROUNDS, TILES, LANES
                )
                length = tl.load(tallies + row * TALLIES + LISTED).to(tl.int32)
                high, target = tl.minimum(high, peak), tl.where(has_k & has_p, top_k, missing)
            if has_k | (TILES > 1):
                low = _search(values, length, low, high, target, peak, temperature, has_k, AT_ONCE)
            if has_p & (has_k | (TILES == 1)):  # The list holds all that is left, so it gives the whole mass.
                mass = _weigh_list(values, length, tl.broadcast_to(low, PIVOTS), peak, temperature, False, AT_ONCE)
                target = _nucleus(top_p, tl.max(mass))
                low = _search(values, length, low, peak, target, peak, temperature, False, AT_ONCE)
    tl.store(thresholds + row, low)
